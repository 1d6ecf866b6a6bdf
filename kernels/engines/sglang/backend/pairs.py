"""SGLang's configs, which come in pairs: one for the up GEMM, one for the down. Imports no torch.

A pair is one flat config, in which the down GEMM's settings start with `down.`. The two GEMMs
share one sort, and so one BLOCK_SIZE_M.
"""

from collections.abc import Mapping

from moetune.kernels.backends.json_configs.configs import KERNEL, REQUIRED_KEYS, Config
from moetune.kernels.candidates import Candidate, frozen_params
from moetune.kernels.engines.sglang.file_names import finer_block
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.shapes import MoeShape

DOWN = "down."
TMA = "USE_TMA"
_LEADING_KEYS = (*REQUIRED_KEYS, "num_warps", "num_stages")


def pair_of(up: Mapping[str, int], down: Mapping[str, int], layer: MoeShape) -> Config:
    """Two entries as SGLang launches them, so that equal kernels compare equal."""
    up, down = ({**entry, TMA: bool(entry.get(TMA))} for entry in (up, down))
    if (block := finer_block(layer)) != layer.quant_block:
        down = {**down, "BLOCK_SIZE_K": min(down["BLOCK_SIZE_K"], block)}
    return {**up, **as_down(down)}


def as_down(entry: Mapping[str, int]) -> Config:
    """An entry as the down half of a pair."""
    return {DOWN + key: value for key, value in entry.items() if key != "BLOCK_SIZE_M"}


def entries_of(pair: Mapping[str, int]) -> tuple[Config, Config]:
    """A pair as the entries of the up file and of the `_down` file."""
    up = {key: value for key, value in pair.items() if not key.startswith(DOWN)}
    down = {key.removeprefix(DOWN): value for key, value in pair.items() if key not in up}
    return _in_order(up), _in_order({**down, "BLOCK_SIZE_M": up["BLOCK_SIZE_M"]})


def candidate_of(pair: Mapping[str, int]) -> Candidate:
    return Candidate(KERNEL, KERNEL, pair["BLOCK_SIZE_M"], params=frozen_params(pair))


def config_of(candidate: Candidate) -> Config:
    """A candidate's pair. Raises InvalidCandidate for another backend's."""
    pair = {key: value for key, value in candidate.params if isinstance(value, int)}
    required = (*REQUIRED_KEYS, *as_down(dict.fromkeys(REQUIRED_KEYS, 1)))
    if missing := [key for key in required if pair.get(key, 0) < 1]:
        raise InvalidCandidate(f"an SGLang config needs {', '.join(missing)}")
    return pair


def within_block(entry: Mapping[str, int], block: int) -> Config:
    """An entry whose K tile is no deeper than the weights' `block`, if they have blocks."""
    is_deeper = 0 < block < entry.get("BLOCK_SIZE_K", 0)
    return {**entry, "BLOCK_SIZE_K": block} if is_deeper else dict(entry)


def scale_block(layer: MoeShape) -> int:
    """The depth that a K tile must not exceed, or 0. The grouped kernel reads every scale."""
    return layer.quant_block if layer.quant == "fp8_block" else 0


def _in_order(entry: Config) -> Config:
    return {key: entry[key] for key in (*_LEADING_KEYS, *sorted(entry)) if key in entry}
