"""What each serving engine does to a layer before its kernels look a tuned row up.

An engine pads widths, picks block sizes and activation types, and may add a slot to top-k. Its
rules are in one file, taken from its source. Nothing here imports an engine, or torch.
"""

from moetune.kernels.engines.base import ONLINE, Checkpoint, Engine, Layer
from moetune.kernels.engines.sglang.keys import SglangRules
from moetune.kernels.engines.vllm.keys import VllmRules

__all__ = ["ENGINES", "ENGINE_NAMES", "NO_ENGINE", "ONLINE", "Checkpoint", "Engine", "Layer"]

ENGINES: dict[str, Engine] = {rules.name: rules for rules in (VllmRules(), SglangRules())}
NO_ENGINE = "none"
ENGINE_NAMES = (*ENGINES, NO_ENGINE)
