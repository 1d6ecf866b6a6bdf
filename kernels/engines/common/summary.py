"""What a plug-in logs at start-up: which layers it serves, and from which rows."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from moetune.kernels.backends.triton.logs import summary_line, table_note
from moetune.kernels.engines.common.layer import PluginLayer


def summary_lines(
    engine: str, layers: Sequence[PluginLayer | None], device: torch.device
) -> Iterator[str]:
    """A line for each set of equal layers. None stands for a layer that the engine runs."""
    counts = Counter(filter(None, layers))
    if not counts:
        yield f"moetune: serving none of the {len(layers)} MoE layers"
    for layer, count in counts.items():
        notes = ["routed by " + (engine if layer.routing is None else "moetune")]
        if not layer.deterministic:
            notes.append("sums in any order")
        notes.append(table_note(layer.table))
        yield summary_line(layer.shape(1), count, len(layers), layer.row_sources(device), notes)
