"""Replays a recorded sweep of vLLM's Triton kernel, with no GPU and no torch."""

from collections.abc import Collection, Sequence

from moetune.kernels import buckets
from moetune.kernels.backends.formats import Format
from moetune.kernels.backends.protocol import Dialect, Settings
from moetune.kernels.shapes import Shape
from moetune.kernels.specs import FORMATS


class ReplayDialect(Dialect):
    name = "replay"
    runner_path = "moetune.kernels.backends.replay.runner:ReplayRunner"
    quants = tuple(FORMATS)
    has_own_inputs = True
    needs_gpu = False
    compiles = False

    def formats(self) -> list[Format]:
        """No engine reads a replayed winner, so there is no table to write."""
        return []

    def read_inputs(self, paths: Sequence[str]) -> tuple[Sequence[Shape], Settings]:
        from moetune.kernels.backends.replay.landscape import replay_inputs

        return replay_inputs(paths)

    def bucket(self, token: int) -> int:
        return token

    def serving_bucket(self, token: int, tuned: Collection[int]) -> int | None:
        return buckets.nearest_bucket(token, tuned)

    def refusal(self, shape: Shape) -> str | None:
        return None if shape.kind in self.kinds else super().refusal(shape)


DIALECT = ReplayDialect()
