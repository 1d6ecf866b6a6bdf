"""Starts the plug-in on one small layer, as a server would, to tell `doctor` whether it serves.

Run as a module, it prints its findings as JSON on its last line.
"""

import json
import os
from importlib.metadata import entry_points
from typing import NamedTuple

import torch

from moetune.kernels.backends.triton.logs import table_note
from moetune.kernels.engines.vllm import plugin
from moetune.kernels.errors import InputError
from moetune.kernels.harness.problems import MoeProblem
from moetune.kernels.runtime.tables import SHIPPED, VARIABLES, table_path
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import read_rows

SAMPLE = MoeShape(token=16, model_dim=256, inter_dim=128, expert=4, topk=2)


class Findings(NamedTuple):
    serves: bool
    summary: str
    details: list[str]


def examine(device: torch.device | None) -> Findings:
    """`device` is None where no GPU can be used."""
    details = []
    try:
        details.append(_table(device))
        _require_found_by_vllm()
        if device is None:
            raise plugin.Unsupported("no GPU is visible")
        _serve_sample(device)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, plugin.Unsupported) else None
        if isinstance(cause, plugin.Untuned):
            return Findings(True, "would serve only layers that have tuned rows", details)
        reason = plugin.reason_of(cause if isinstance(cause, Exception) else error)
        return Findings(False, f"would not serve: {reason}", details)
    details.append("a small bf16 layer passed the self-check; a server checks its own layers too")
    return Findings(True, "would serve", details)


def _table(device: torch.device | None) -> str:
    path = table_path("moe", None)
    rows = read_rows(path)
    source = "shipped" if path == os.fspath(SHIPPED["moe"]) else f"from {VARIABLES['moe']}"
    said = f"{table_note(path)} ({source}): {len(rows)} rows"
    if device is None:
        return said
    chip = chip_of(device)
    own = sum((row.gfx, row.cu_num) == (chip.arch, chip.cu_num) for row in rows)
    return f"{said}, {own} of them for this GPU"


def _require_found_by_vllm() -> None:
    if "moetune" not in entry_points(group="vllm.general_plugins").names:
        raise plugin.Unsupported("vLLM finds no entry point, as moetune is not installed by pip")
    if "moetune" not in os.environ.get("VLLM_PLUGINS", "moetune").split(","):
        raise InputError("leaves moetune out", "VLLM_PLUGINS")


def _serve_sample(device: torch.device) -> None:
    """Raises Unsupported unless the layer is served."""
    os.environ[plugin.VARIABLE] = "strict"
    plugin.register()

    from vllm.config import SchedulerConfig, set_current_vllm_config

    from moetune.kernels.engines.vllm import stock

    tokens = SAMPLE.token
    batches = SchedulerConfig.default_factory(
        max_model_len=tokens, max_num_batched_tokens=tokens, max_num_seqs=1
    )
    with set_current_vllm_config(stock.server_config(device.type, scheduler_config=batches)):
        with device:
            runner = stock.build_layer(SAMPLE)
        stock.load_weights(runner.routed_experts, MoeProblem(SAMPLE, device.type).weights())


if __name__ == "__main__":
    gpu = torch.device("cuda", 0) if torch.cuda.is_available() else None
    print("\n" + json.dumps(examine(gpu)), flush=True)
