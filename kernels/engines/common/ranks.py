"""Brings the ranks that share a MoE layer to one verdict on it.

They vote through their group's key-value store. A collective would be left half done by a rank
that lacks the plug-in, and would then be matched with the engine's next one.
"""

import time
from collections import Counter
from typing import NamedTuple

from torch.distributed import Store

from moetune.kernels.engines.common.plugin import Plugin, Unsupported

# Ranks build a model in step, so one that is this late has no plug-in.
BUILD_PATIENCE_S = 120.0
# They load weights, and compile, each at its own pace.
LOAD_PATIENCE_S = 3600.0
POLL_S = 0.005
AGREED = "agreed"

_ballots: Counter[str] = Counter()
# Why a vote has timed out, if one has. No later vote waits for that rank again.
_absence: list[str] = []


class Voters(NamedTuple):
    """The `size` ranks that share a layer: their group's store, and this one's number."""

    store: Store
    rank: int
    size: int


def agree(
    plugin: Plugin,
    voters: Voters,
    subject: str,
    objection: Exception | None,
    patience_s: float,
    terms: str = "",
) -> Exception | None:
    """This rank's objection, or else another's, or None if all have voted for `subject`.

    A rank whose `terms` are not those of the first to vote objects.
    """
    store = voters.store
    _ballots[subject] += 1
    key = f"moetune/{subject}/{_ballots[subject]}"

    def conclude(verdict: str) -> Exception | None:
        """The first verdict to be written stands, so that a late vote cannot split the ranks."""
        verdict = store.compare_set(key, "", verdict).decode()
        return objection or (None if verdict == AGREED else Unsupported(verdict))

    if terms and not objection and store.compare_set(f"{key}/terms", "", terms).decode() != terms:
        objection = Unsupported("its table differs from another rank's")
    if objection is not None:
        return conclude(f"on rank {voters.rank}, {plugin.reason_of(objection)}")
    if _absence:
        return conclude(_absence[0])
    if store.add(f"{key}/ayes", 1) == voters.size:
        return conclude(AGREED)
    deadline = time.monotonic() + patience_s
    while not store.check([key]) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    absence = f"a rank did not answer in {patience_s:g} s; set {plugin.variable} on every node"
    verdict = conclude(absence)
    if str(verdict) == absence:
        _absence.append(absence)
    return verdict
