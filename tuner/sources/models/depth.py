"""Which of a model's layers are MoE layers, from each family's way of saying so."""

import re
from collections.abc import Collection

from moetune.tuner.sources.limits import MAX_LAYERS
from moetune.tuner.sources.models.config import Config
from moetune.tuner.sources.models.families import LEADING_DENSE_LAYERS

_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layers")
_FIRST_MOE_LAYER = (*LEADING_DENSE_LAYERS, "moe_layer_start_index")
# Layer i is a MoE layer where i + 1 is a multiple of one of these.
_STEPS = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")
_KINDS = ("mlp_layer_types", "layers_block_type", "hybrid_override_pattern", "moe_layer_freq")
_MOE_KINDS = ("sparse", "moe", "E", 1)


def moe_layers(config: Config) -> Collection[int] | None:
    """The MoE layers' indices, or None if the config does not say."""
    for key in _KINDS:
        kinds = _value(config, key)
        if isinstance(kinds, list | str) and any(kind in _MOE_KINDS for kind in kinds):
            return [index for index, kind in enumerate(kinds[:MAX_LAYERS]) if kind in _MOE_KINDS]
    listed = _value(config, "moe_layers", "moe_layers_enum")
    if isinstance(listed, list | str):
        return {int(index) for index in re.findall(r"\d{1,4}", str(listed))}
    count = layer_count(config)
    if count is None:
        return None
    last = _number(config, "moe_layer_end_index") or count - 1
    step = _number(config, *_STEPS) or 1
    period = _number(config, "moe_layer_freq", "expert_layer_period") or 1
    offset = _number(config, "expert_layer_offset")
    dense = _value(config, "mlp_only_layers")
    return [
        index
        for index in range(_number(config, *_FIRST_MOE_LAYER), min(last + 1, count))
        if (index + 1) % step == 0 and index % period == offset
        if not (isinstance(dense, list) and index in dense)
    ]


def layer_count(config: Config) -> int | None:
    count = _number(config, *_LAYER_COUNTS)
    return count if 0 < count <= MAX_LAYERS else None


def _value(config: Config, *keys: str) -> object:
    entry = config.first(keys)
    return entry.value if entry else None


def _number(config: Config, *keys: str) -> int:
    """The count that the keys hold, or 0. A list has one for each modality, so take the first."""
    value = _value(config, *keys)
    value = value[0] if isinstance(value, list) else value
    return max(value, 0) if type(value) is int else 0
