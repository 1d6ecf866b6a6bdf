"""A reader for each toolkit's description of a checkpoint.

A reader gives the schemes that some modules have in the model's own layers, the commonest first.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import PER_TOKEN
from moetune.tuner.sources.models.patterns import Modules, is_understood
from moetune.tuner.sources.models.schemes import (
    NAMED,
    UNQUANTISED,
    Scheme,
    Tensor,
    Unnamed,
    scheme_of,
)

Settings = Mapping[str, Any]
Reader = Callable[[Settings, Modules], list[Scheme]]

_MODELOPT_ALGORITHMS = {
    "FP8": NAMED["fp8_tensor"],
    "FP8_PER_CHANNEL_PER_TOKEN": NAMED["fp8_token"],
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), NAMED["fp8_block"]),
    "MXFP4": NAMED["mxfp4"],
    "W4A8_MXFP4_FP8": NAMED["mxfp4_a8"],
    "MXFP8": NAMED["mxfp8"],
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"), NAMED["nvfp4_w"]),
}
_REGEX_MARKS = set("*+?^$()[]{}|\\")
_MODELOPT_INTEGERS = {"INT4_AWQ": 4, "W4A16_AWQ": 4, "INT8_PB_WO": 8}


def _fp8(settings: Settings, modules: Modules) -> list[Scheme]:
    stored = (
        None if modules.shared else settings.get("expert_dtype") or settings.get("store_dtype")
    )
    if stored in ("fp4", "mxfp4"):
        return [NAMED["mxfp4_a8"]]
    if stored == "nvfp4":
        return [NAMED["nvfp4_w"]]
    return [scheme_of(Tensor("fp8", _block(settings.get("weight_block_size")) or "tensor"), "fp8")]


def _mistral(settings: Settings, modules: Modules) -> list[Scheme]:
    if settings["qformat_weight"] != "fp8_e4m3":
        raise Unnamed(settings["qformat_weight"])
    block = [settings.get("block_size_out"), settings.get("block_size_in")]
    has_blocks = settings.get("qscheme_weight") == "BLOCK"
    return _fp8({"weight_block_size": block} if has_blocks else {}, modules)


def _modelopt(settings: Settings, modules: Modules) -> list[Scheme]:
    own = None if modules.shared else settings.get("moe_quant_algo")
    algorithm = str(own or settings.get("quant_algo")).upper()
    layers = mapping(settings.get("quantized_layers"))
    if algorithm != "MIXED_PRECISION" or not layers:
        return [_modelopt_scheme(algorithm, settings)]
    named = (name for name in layers if modules.named_by(name) and not modules.is_drafts(name))
    used = Counter(str(mapping(layers[name]).get("quant_algo")).upper() for name in named)
    return [_modelopt_scheme(name, settings) for name, _ in used.most_common()]


def _modelopt_scheme(algorithm: str, settings: Settings) -> Scheme:
    if algorithm in _MODELOPT_INTEGERS:
        scheme = _integers(_MODELOPT_INTEGERS[algorithm], settings.get("group_size") or 128)
        return scheme._replace(zero_points=bool(settings.get("has_zero_point")))
    if algorithm not in _MODELOPT_ALGORITHMS:
        raise Unnamed(algorithm)
    return _MODELOPT_ALGORITHMS[algorithm]


def _compressed_tensors(settings: Settings, modules: Modules) -> list[Scheme]:
    groups = [mapping(group) for group in mapping(settings.get("config_groups")).values()]
    if not groups and "quantized" in str(settings.get("format")):
        raise Unnamed(f"{settings['format']} and no config_groups")
    layers: dict[Scheme, set[int]] = {}
    for group in groups:
        targets = [each for each in texts(group.get("targets")) if not modules.is_drafts(each)]
        if (covered := modules.covered(targets, rare=True)) or any(map(modules.named_by, targets)):
            layers.setdefault(_compressed_group(group), set()).update(covered or modules.layers)
    if not layers:
        layers = {_compressed_group(each): set(modules.layers) for each in _general_groups(groups)}
    elif rest := set(modules.moe_layers).difference(*layers.values()):
        linear = (group for group in groups if "Linear" in texts(group.get("targets")))
        layers.setdefault(_compressed_group(next(linear, {})), set()).update(rest)
    if sum(map(len, layers.values())) > len(set().union(*layers.values())):
        raise Unnamed("several schemes in one layer")
    return sorted(layers, key=lambda scheme: -len(layers[scheme]))


def _general_groups(groups: list[Settings]) -> list[Settings]:
    """The groups that apply to experts which no group names."""
    if linear := [group for group in groups if "Linear" in texts(group.get("targets"))]:
        return linear
    if any(not group.get("targets") for group in groups):
        return groups
    for target in (target for group in groups for target in texts(group.get("targets"))):
        if not is_understood(target):
            raise InputError(f"cannot tell whether the target {target!r:.100} covers the experts")
    return []


def _compressed_group(group: Settings) -> Scheme:
    def number_format(spec: Settings) -> str:
        return f"{'fp' if spec.get('type') == 'float' else 'int'}{spec.get('num_bits')}"

    weights, activations = mapping(group.get("weights")), mapping(group.get("input_activations"))
    if not weights:
        return UNQUANTISED
    scaling = _block(weights.get("block_structure"))
    if "group" in str(weights.get("strategy") or "group"):
        scaling = scaling or _block(weights.get("group_size"))
    tensor = Tensor(number_format(weights), scaling or str(weights.get("strategy") or "tensor"))
    scheme = scheme_of(tensor, number_format(activations) if activations else None)
    if tensor.format.startswith("int") and not activations:
        reorders = weights.get("actorder") in ("group", "dynamic", True)
        return scheme._replace(zero_points=weights.get("symmetric") is False, reorders=reorders)
    return scheme


def _quark(settings: Settings, modules: Modules) -> list[Scheme]:
    overrides = mapping(settings.get("layer_quant_config"))
    if not (settings.get("global_quant_config") or overrides):
        raise Unnamed("Quark and no global_quant_config")
    return _by_layer(overrides, settings.get("global_quant_config"), _quark_layer, modules)


def _quark_layer(described: object) -> Scheme:
    layer = mapping(described)
    if isinstance(stages := layer.get("weight"), list):
        first = mapping(stages[0] if stages else None)
        if (first.get("dtype"), first.get("group_size")) == ("fp4", 16):
            return NAMED["nvfp4_w"]  # The second stage quantises its scales.
        raise Unnamed("Quark's two-stage weights")
    weights, activations = mapping(layer.get("weight")), mapping(layer.get("input_tensors"))
    if not weights:
        return UNQUANTISED
    scaling = str(weights.get("qscheme") or "per_group").removeprefix("per_")
    size = _block(weights.get(f"{scaling}_size"))
    tensor = Tensor(_quark_format(weights), size or scaling)
    scheme = scheme_of(tensor, _quark_format(activations) if activations else None)
    is_asymmetric = str(weights.get("dtype")).startswith("u") or weights.get("symmetric") is False
    return scheme._replace(
        zero_points=is_asymmetric and "int" in tensor.format and not activations
    )


def _quark_format(spec: Settings) -> str:
    return str(spec.get("dtype")).removesuffix("_e4m3").removeprefix("u")


def _awq(settings: Settings, _: Modules) -> list[Scheme]:
    bits = settings.get("bits", settings.get("w_bit", 4))
    group = settings.get("group_size", settings.get("q_group_size", 128))
    return [_integers(bits, group)._replace(zero_points=bool(settings.get("zero_point", True)))]


def _gptq(settings: Settings, modules: Modules) -> list[Scheme]:
    """GPTQ's schemes. `dynamic` maps patterns to overrides, and `-:` excludes the modules."""
    overrides = {
        f"re:{rule.removeprefix('-:').removeprefix('+:')}": (
            None if rule.startswith("-:") else {**settings, **mapping(override)}
        )
        for rule, override in mapping(settings.get("dynamic")).items()
    }
    return _by_layer(overrides, settings, _gptq_layer, modules)


def _gptq_layer(settings: Settings | None) -> Scheme:
    if settings is None:
        return UNQUANTISED
    scheme = _integers(settings.get("bits", 4), settings.get("group_size", 128))
    reorders = bool(settings.get("desc_act")) and scheme.q_type != PER_TOKEN
    return scheme._replace(zero_points=not settings.get("sym", True), reorders=reorders)


def _auto_round(settings: Settings, modules: Modules) -> list[Scheme]:
    """AutoRound's schemes. A key of `extra_config` is a name, or an expression to search for."""
    overrides = {
        f"re:.*?(?:{key})" if _REGEX_MARKS & set(key) else key: {**settings, **mapping(own)}
        for key, own in mapping(settings.get("extra_config")).items()
    }
    return _by_layer(overrides, settings, _auto_round_layer, modules)


def _auto_round_layer(settings: Settings) -> Scheme:
    kind, bits = str(settings.get("data_type", "int")), settings.get("bits")
    if bits in (16, 32):
        return UNQUANTISED
    if kind.startswith("int"):
        return _gptq_layer(settings)
    quantises_activations = settings.get("act_bits") == bits
    weights = Tensor(f"fp{bits}", _block(settings.get("group_size")) or "tensor")
    return scheme_of(weights, f"fp{bits}" if quantises_activations else None)


def _by_layer(
    overrides: Settings, default: object, read: Callable[[Any], Scheme], modules: Modules
) -> list[Scheme]:
    """Each layer's scheme, from the first pattern that covers its modules or else the default."""
    left, counts = set(modules.layers), Counter[Scheme]()
    for pattern, described in overrides.items():
        if covered := modules.covered([pattern]) & left:
            counts[read(described)] += len(covered)
            left -= covered
    if left:
        counts[read(default)] += len(left)
    return [scheme for scheme, _ in counts.most_common()]


def _integers(bits: object, group: object) -> Scheme:
    """Integer weights with 16-bit activations. A group of -1 is a whole row."""
    scaling = "channel" if group == -1 else _block(group) or "channel"
    return scheme_of(Tensor(f"int{bits}", scaling), None)


def _always(quant: str) -> Reader:
    return lambda *_: [NAMED[quant]]


READERS: dict[str, Reader] = {
    "fp8": _fp8,
    "fbgemm_fp8": _always("fp8_token"),
    "w8a8_fp8": _always("fp8_token"),
    "w8a8_int8": _always("int8_token"),
    "experts_int8": _always("int8_w"),
    "mxfp4": _always("mxfp4_w"),
    "mxfp8": _always("mxfp8"),
    "modelopt_mxfp8": _always("mxfp8"),
    "modelopt_fp4": _always("nvfp4_w"),
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "modelopt": _modelopt,
    "mistral": _mistral,
}


def _block(size: object) -> str | None:
    sides = size if isinstance(size, list) else [size]
    return "x".join(str(side).removesuffix(".0") for side in sides) if size else None


def mapping(value: object) -> Settings:
    return value if isinstance(value, Mapping) else {}


def texts(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []
