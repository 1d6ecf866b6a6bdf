"""Keeps barred configs out of the entries with which a layer's file repeats its engine's own.

The engine takes the nearest key, so leaving such an entry out would bring in an unchosen one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from moetune.db import Winner, engine_rows
from moetune.db.bar_rules import BarSet
from moetune.kernels.backends.json_configs.configs import Config
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.shapes import LARGEST_SIZE, MoeShape
from moetune.tuner.results.ambiguity import file_of
from moetune.tuner.results.grouping import grouped


def with_stand_ins(
    winners: Sequence[Winner], bars: BarSet, warn: Callable[[str], None] = lambda _: None
) -> list[Winner]:
    """The winners, with notes in which the nearest sound config stands in for each barred one."""
    mended: dict[int, Winner] = {}
    for file, own in grouped(winners, file_of).items():
        if file and (notes := _mended_notes(own, bars, warn)):
            # The newest winner's notes fill the file.
            mended[own[0].id] = replace(own[0], layer_notes=notes)
    return [mended.get(winner.id, winner) for winner in winners]


def _mended_notes(own: Sequence[Winner], bars: BarSet, warn: Callable[[str], None]) -> str | None:
    target, layer, notes = own[0].target, own[0].shape.layer(), own[0].layer_notes or ""
    if not (barred := dict(engine_rows.in_notes(bars, target, layer, notes))):
        return None
    untuned, table_format = Untuned.from_json(notes), engine_rows.config_format(target.backend)
    assert table_format is not None
    assert isinstance(layer, MoeShape)
    ends = [*untuned.starts[1:], LARGEST_SIZE + 1]
    spans = list(map(range, untuned.starts, ends))
    choices = {spans[at]: each for at, each in enumerate(untuned.configs) if at not in barred}
    for winner in own:
        config, token = table_format.entry_of(winner.candidate, layer), winner.shape.token
        if not engine_rows.on_entry(bars, target, layer, config):
            choices[range(token, token + 1)] = config
    configs = list(untuned.configs)
    for place, failure in barred.items():
        fault = (
            f"the engine's own config from {spans[place].start} tokens up in {untuned.file_name} "
            f"has failed a check ({failure})"
        )
        if choices:
            configs[place] = _nearest(choices, spans[place])
            warn(f"{fault}, so the nearest other config of that file takes its place")
        else:
            warn(f"{fault}, and the file has no other. Sweep the token count that failed")
    return replace(untuned, configs=configs).to_json()


def _nearest(choices: Mapping[range, Config], span: range) -> Config:
    """A winner within the span comes first, since it has passed its checks on this layer."""
    return choices[min(choices, key=lambda own: max(own[0] - span[-1], span[0] - own[-1], 0))]
