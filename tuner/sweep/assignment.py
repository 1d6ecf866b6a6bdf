"""Which GPU measures which shapes. A shape stays on its GPU, so that its times compare."""

from collections.abc import Sequence
from math import ceil

from moetune.kernels.shapes import Shape
from moetune.tuner.pools import Slot
from moetune.tuner.sweep.layer_job import LayerJob

# While a layer waits for its compiles, its GPU opens further layers, up to this many in all.
MOST_OPEN_LAYERS = 4

Shares = dict[LayerJob, list[Shape]]


class Assignment:
    """Assigns layers to GPUs, and splits one only if a GPU would idle. The caller locks it."""

    def __init__(self, jobs: Sequence[LayerJob]) -> None:
        self._unclaimed: Shares = {job: list(job.undecided) for job in jobs}
        self._shares: dict[Slot, Shares] = {}
        self._unclaimed_count = sum(map(len, self._unclaimed.values()))

    @property
    def has_unclaimed(self) -> bool:
        return bool(self._unclaimed)

    @property
    def open_jobs(self) -> list[LayerJob]:
        claimed = (job for shares in self._shares.values() for job in shares if job.undecided)
        return list(dict.fromkeys(claimed))

    def join(self, slot: Slot) -> None:
        """Add a GPU to those that share the work, even if its worker is still starting."""
        self._shares.setdefault(slot, {})

    def leave(self, slot: Slot) -> None:
        """Remove a GPU. Its undecided shapes are the first to be assigned again."""
        for job, shapes in self.shares(slot).items():
            self._unclaimed = {job: shapes + self._unclaimed.pop(job, []), **self._unclaimed}
            self._unclaimed_count += len(shapes)
        self._shares.pop(slot, None)

    def shares(self, slot: Slot) -> Shares:
        """A GPU's undecided shapes, by layer, oldest first."""
        shares = self._shares.get(slot, {})
        for job, shapes in list(shares.items()):
            shares[job] = [shape for shape in shapes if shape in job.undecided]
            if not shares[job]:
                del shares[job]
        return dict(shares)

    def claim(self, slot: Slot, *, one_more: bool = False) -> LayerJob | None:
        """Give shapes to a GPU that has none, or that is idle and could open `one_more` layer."""
        if not self._unclaimed:
            return None
        own, job = self.shares(slot), next(iter(self._unclaimed))
        free, ways = sum(not self.shares(other) for other in self._shares), 1
        if not own:
            fair = round(free * len(self._unclaimed[job]) / self._unclaimed_count)
            ways = max(min(fair, free - len(self._unclaimed) + 1), 1)
        elif free:
            return None
        elif stalled := own.keys() & self._unclaimed.keys():
            job = stalled.pop()  # Its search waits for shapes that no other GPU will take.
        elif not one_more or job in self.open_jobs or len(own) >= self._most_layers():
            return None
        # Token counts are taken at a stride, so that no GPU gets all the large ones.
        taken = self._unclaimed[job][::ways]
        self._shares[slot].setdefault(job, []).extend(taken)
        self._unclaimed_count -= len(taken)
        del self._unclaimed[job][::ways]
        if not self._unclaimed[job]:
            del self._unclaimed[job]
        return job

    def time_share(self, slot: Slot) -> float:
        """The part of the remaining time by which a GPU's present layers should be searched."""
        own = sum(map(len, self.shares(slot).values()))
        if not self._unclaimed_count:
            return 1
        return min(own * len(self._shares) / (own + self._unclaimed_count), 1)

    def _most_layers(self) -> int:
        layers = len(self._unclaimed) + len(self.open_jobs)
        return min(ceil(layers / len(self._shares)), MOST_OPEN_LAYERS)
