"""Winners as the JSON files that vLLM's loader asks for."""

import json
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from moetune.kernels.backends.formats import Export, ExportRequest, Format
from moetune.kernels.backends.vllm import TOKENS
from moetune.kernels.backends.vllm.configs import Config, config_of
from moetune.kernels.backends.vllm.untuned import Untuned
from moetune.kernels.buckets import nearest_bucket
from moetune.kernels.errors import MoetuneError
from moetune.kernels.results import Device
from moetune.kernels.shapes import Shape

INSTALL = (
    "vLLM reads these files, and only under its Triton MoE backend: "
    "VLLM_TUNED_CONFIG_FOLDER={path} vllm serve MODEL --moe-backend triton. "
    "A file's name holds neither hidden size nor top-k, so keep one folder for each model."
)
DOWN_FILE = (
    "vLLM has a _down file beside {}. A server may run the second GEMM from it, "
    "which the measured call never does: compare in serving before you keep this file"
)

Tuned = tuple[Device, Shape]  # a layer, and where it was measured


class VllmFormat(Format):
    name = "vllm"
    file_name = "vllm.zip"
    install = INSTALL
    writes_folder = True
    names_cards = True

    def write(self, request: ExportRequest) -> Export:
        layers: dict[Tuned, dict[int, Config]] = defaultdict(dict)
        notes: dict[Tuned, str | None] = {}
        for winner in request.winners:
            tuned = (winner.device, winner.shape.layer())
            layers[tuned][winner.shape.token] = config_of(winner.candidate)
            notes.setdefault(tuned, winner.layer_notes)

        files: dict[str, bytes] = {}
        owners: dict[str, Tuned] = {}
        warnings: list[str] = []
        for tuned, winners in layers.items():
            if (noted := notes[tuned]) is None:
                raise MoetuneError(f"no sweep recorded what vLLM ran before on {tuned[1]}")
            untuned = Untuned.from_json(noted)
            owner = owners.setdefault(untuned.file_name, tuned)
            if owner == tuned:
                text = json.dumps(entries(winners, untuned), indent=4)
                files[untuned.file_name] = f"{text}\n".encode()
                warnings += [DOWN_FILE.format(untuned.file_name)] * untuned.has_down_file
            else:
                warnings.append(_collision(untuned.file_name, owner, tuned))
        return Export(dict(sorted(files.items())), INSTALL, tuple(warnings))


def entries(winners: Mapping[int, Config], untuned: Untuned) -> dict[int, Config]:
    """A file that changes what runs only around the token counts where something else won.

    vLLM takes the nearest key and never falls back. So the usual token counts all get a key,
    and so do both sides of any step in its old choice that those keys would move. A winner
    stays on its own side of where vLLM starts to sort, since it was timed only there.
    """
    grid = sorted({*TOKENS, *untuned.shipped_tokens, *winners})
    gains = {token: config for token, config in winners.items() if config != untuned.at(token)}

    def wanted(token: int) -> Config:
        tuned = nearest_bucket(token, grid) or token
        is_alike = (token < untuned.sorts_from) == (tuned < untuned.sorts_from)
        return gains[tuned] if tuned in gains and is_alike else untuned.at(token)

    def misserved(token: int) -> bool:
        return table[nearest_bucket(token, table) or token] != wanted(token)

    table = {token: wanted(token) for token in grid}
    midpoints = ((low + high) // 2 + 1 for low, high in pairwise(grid))
    starts = {*untuned.starts, untuned.sorts_from, *midpoints} - {1}
    edges = [(start - 1, start) for start in sorted(starts)]
    while edge := next((edge for edge in edges if any(map(misserved, edge))), None):
        table.update({token: wanted(token) for token in edge})
    return dict(sorted(table.items()))


def _collision(file_name: str, written: Tuned, left_out: Tuned) -> str:
    ours, theirs = (
        {**vars(layer), "device": device.name, "software": device.software}
        for device, layer in (written, left_out)
    )
    differing = [name for name in ours if ours[name] != theirs[name]]
    first, second = (
        ", ".join(f"{name}={columns[name]}" for name in differing) for columns in (ours, theirs)
    )
    return (
        f"two layers share the file name {file_name}: it holds the newest ({first}), "
        f"which vLLM would also run on the other ({second}); choose with --sweep or --label"
    )
