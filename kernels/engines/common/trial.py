"""Tells `doctor` whether a plug-in would serve, by starting it on one small layer."""

import json
import os
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import NamedTuple

import torch

from moetune.kernels.backends.triton.logs import table_note
from moetune.kernels.engines.common.plugin import Plugin, Unsupported, Untuned
from moetune.kernels.errors import InputError
from moetune.kernels.runtime.tables import SHIPPED, table_path
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import TABLE_VARIABLES, read_rows

SAMPLE = MoeShape(token=16, model_dim=256, inter_dim=128, expert=4, topk=2)


class Findings(NamedTuple):
    serves: bool
    summary: str
    details: list[str]


class Trial(NamedTuple):
    """The engine finds plug-ins in `entry_point_group`, and `list_variable` may name a subset.

    `serve_sample` raises if the plug-in would not serve.
    """

    plugin: Plugin
    entry_point_group: str
    list_variable: str
    serve_sample: Callable[[torch.device], None]

    def main(self) -> None:
        """Prints the findings as JSON, on a line of their own."""
        gpu = torch.device("cuda", 0) if torch.cuda.is_available() else None
        print("\n" + json.dumps(self.examine(gpu)), flush=True)

    def examine(self, device: torch.device | None) -> Findings:
        """Runs the trial. `device` is None where no GPU can be used."""
        details = []
        try:
            details.append(_table(device))
            self._require_entry_point()
            if device is None:
                raise Unsupported("no GPU is visible")
            os.environ[self.plugin.variable] = "strict"
            self.serve_sample(device)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, Unsupported) else None
            if isinstance(cause, Untuned):
                return Findings(True, "would serve only layers that have tuned rows", details)
            reason = self.plugin.reason_of(cause if isinstance(cause, Exception) else error)
            return Findings(False, f"would not serve: {reason}", details)
        passed = "a small bf16 layer passed the self-check; a server checks its own layers too"
        return Findings(True, "would serve", [*details, passed])

    def _require_entry_point(self) -> None:
        if "moetune" not in entry_points(group=self.entry_point_group).names:
            engine = self.plugin.title
            raise Unsupported(f"{engine} finds no entry point, as moetune is not installed by pip")
        if "moetune" not in os.environ.get(self.list_variable, "moetune").split(","):
            raise InputError("leaves moetune out", self.list_variable)


def _table(device: torch.device | None) -> str:
    path = table_path("moe", None)
    rows = read_rows(path)
    source = "shipped" if path == os.fspath(SHIPPED["moe"]) else f"from {TABLE_VARIABLES['moe']}"
    said = f"{table_note(path)} ({source}): {len(rows)} rows"
    if device is None:
        return said
    chip = chip_of(device)
    own = sum((row.gfx, row.cu_num) == (chip.arch, chip.cu_num) for row in rows)
    return f"{said}, {own} of them for this GPU"
