"""Brings the ranks that share a MoE layer to one verdict on it.

They vote through their group's key-value store. A collective would be left half done by a rank
that lacks the plug-in, and would then be matched with vLLM's next one.
"""

import time
from collections import Counter

import torch
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from moetune.kernels.engines.vllm.plugin import VARIABLE, Unsupported, reason_of

# Ranks build a model in step, so one that is this late has no plug-in.
BUILD_PATIENCE_S = 120.0
# They load weights, and compile, each at its own pace.
LOAD_PATIENCE_S = 3600.0
POLL_S = 0.005
AGREED = "agreed"

_ballots: Counter[str] = Counter()
# Why a vote has timed out, if one has. No later vote waits for that rank again.
_absence: list[str] = []


def agree(
    config: FusedMoEConfig, subject: str, objection: Exception | None, patience_s: float
) -> Exception | None:
    """This rank's objection, or else another's, or None if all have voted for `subject`."""
    verdict = _vote(config, subject, objection, patience_s)
    return objection or (None if verdict == AGREED else Unsupported(verdict))


def _vote(
    config: FusedMoEConfig, subject: str, objection: Exception | None, patience_s: float
) -> str:
    if config.tp_size * config.ep_size == 1 or not torch.distributed.is_initialized():
        return AGREED
    group = get_ep_group() if config.dp_size * config.pcp_size > 1 else get_tp_group()
    store = group.cpu_group.get_group_store()
    _ballots[subject] += 1
    key = f"moetune/{subject}/{_ballots[subject]}"

    def conclude(verdict: str) -> str:
        """The first verdict to be written stands, so that a late vote cannot split the ranks."""
        return store.compare_set(key, "", verdict).decode()

    if objection is not None:
        return conclude(f"on rank {group.rank}, {reason_of(objection)}")
    if _absence:
        return conclude(_absence[0])
    if store.add(f"{key}/ayes", 1) == group.world_size:
        return conclude(AGREED)
    deadline = time.monotonic() + patience_s
    while not store.check([key]) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    absence = f"a rank did not answer in {patience_s:g} s; set {VARIABLE} on every node"
    verdict = conclude(absence)
    if verdict == absence:
        _absence.append(absence)
    return verdict
