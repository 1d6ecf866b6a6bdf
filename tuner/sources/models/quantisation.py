"""How a checkpoint's routed experts are quantised, from each toolkit's own description."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import ELEMENT_DTYPES, PER_TOKEN, MoeShape, q_types_by_block
from moetune.kernels.specs import FORMATS
from moetune.tuner.sources.models.config import Config
from moetune.tuner.sources.models.patterns import (
    covering_every_layer,
    covering_some_layer,
    covering_typical_layer,
    naming_experts,
)

Settings = Mapping[str, Any]


class Scheme(NamedTuple):
    """A quantisation's columns, and what else changes its kernels. None is the layer's dtype."""

    q_dtype_a: str | None
    q_dtype_w: str | None
    q_type: str
    zero_points: bool = False
    reorders: bool = False  # GPTQ's activation ordering


class Quantisation(NamedTuple):
    """The routed experts' scheme, the toolkit that wrote it, and the key that states it."""

    scheme: Scheme
    method: str
    origin: str
    shared_differs: bool = False

    @property
    def is_quantised(self) -> bool:
        return self.scheme != _UNQUANTISED

    def applied_to(self, layer: MoeShape) -> MoeShape:
        return replace(
            layer,
            q_dtype_a=self.scheme.q_dtype_a or layer.dtype,
            q_dtype_w=self.scheme.q_dtype_w or layer.dtype,
            q_type=self.scheme.q_type,
            zero_points=int(self.scheme.zero_points),
        )


class _Tensor(NamedTuple):
    """A number format, and what shares a scale: a tensor, a channel, or a group of that size."""

    format: str
    scaling: str

    def __str__(self) -> str:
        return f"{self.format} per {self.scaling}"


def _format_schemes() -> Iterator[tuple[tuple[_Tensor, str | None], Scheme]]:
    """Each quantised format in each of its blocks, in the words that toolkits use for it."""
    for name, each in FORMATS.items():
        activations = each.activations if each.quantises_activations else None
        for block, q_type in q_types_by_block(name).items() if each.scaling else ():
            words = {"tensor": "tensor", "tile": f"{block}x{block}"}
            scaling = words.get(str(each.scaling), str(block or "channel"))
            scheme = _NAMED[name]._replace(q_type=q_type)
            yield (_Tensor(str(each.weights), scaling), activations), scheme


_NAMED = {
    name: Scheme(
        q_dtype_a=ELEMENT_DTYPES.get(each.activations),
        q_dtype_w=ELEMENT_DTYPES.get(each.weights),
        q_type=q_types_by_block(name)[each.usual_block],
    )
    for name, each in FORMATS.items()
}
_UNQUANTISED = _NAMED["bf16"]
# By weights, then the activations' format. None is 16 bits.
_SCHEMES: dict[tuple[_Tensor, str | None], Scheme] = {
    **dict(_format_schemes()),
    (_Tensor("fp8", "1x32"), "fp8"): _NAMED["mxfp8"],
    # Only Blackwell quantises NVFP4's activations; other cards serve the weights alone.
    (_Tensor("fp4", "16"), "fp4"): _NAMED["nvfp4_w"],
}
_MODELOPT_ALGORITHMS = {
    "FP8": _NAMED["fp8_tensor"],
    "FP8_PER_CHANNEL_PER_TOKEN": _NAMED["fp8_token"],
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), _NAMED["fp8_block"]),
    "MXFP4": _NAMED["mxfp4"],
    "W4A8_MXFP4_FP8": _NAMED["mxfp4_a8"],
    "MXFP8": _NAMED["mxfp8"],
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"), _NAMED["nvfp4_w"]),
}
_MODELOPT_INTEGERS = {"INT4_AWQ": 4, "W4A16_AWQ": 4, "INT8_PB_WO": 8}
_METHOD_ALIASES = {
    **dict.fromkeys(("auto_awq", "awq_marlin"), "awq"),
    **dict.fromkeys(("auto_gptq", "gptq_marlin"), "gptq"),
    **dict.fromkeys(("auto_round", "inc"), "auto-round"),
    "compressed_tensors": "compressed-tensors",
    "deepseek_v4_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
}


class _Unnamed(Exception):
    """A quantisation that AITER's columns cannot spell."""


def read_quantisation(config: Config) -> Quantisation | None:
    """The routed experts' quantisation, or None if no key states one."""
    entry = config.inherited(["quantization_config", "compression_config", "quantization"])
    if not entry or not entry.value:
        return None
    settings = _mapping(entry.value)
    settings = {**settings, **_mapping(settings.get("quantization"))}
    if expert_dtype := config.inherited(["expert_dtype"]):
        settings.setdefault("expert_dtype", expert_dtype.value)
    method = str(settings.get("quant_method", "")).lower()
    method = _METHOD_ALIASES.get(method, method)
    if settings.get("quant_algo") or settings.get("moe_quant_algo"):
        method = "modelopt"
    elif settings.get("qformat_weight"):
        method = "mistral"
    try:
        if method not in _READERS:
            raise _Unnamed(method or "a method that it does not name")
        scheme = _UNQUANTISED if _skips_experts(settings) else _READERS[method](settings)
    except _Unnamed as unnamed:
        reason = f"the experts are quantised with {unnamed!s:.100}, which no backend tunes"
        raise InputError(reason, entry.path) from None
    except InputError as error:
        raise InputError(error.reason, entry.path) from None
    origin = f"{entry.path}: {method}"
    main, draft = _mixed_algorithms(settings)
    if main and draft - main:
        origin += "; the MTP layer's are in another format, and are left out"
    return Quantisation(scheme, method, origin)


def _fp8(settings: Settings) -> Scheme:
    stored = settings.get("expert_dtype") or settings.get("store_dtype")
    if stored in ("fp4", "mxfp4"):
        return _NAMED["mxfp4_a8"]
    if stored == "nvfp4":
        return _NAMED["nvfp4_w"]
    return _scheme(_Tensor("fp8", _block(settings.get("weight_block_size")) or "tensor"), "fp8")


def _mistral(settings: Settings) -> Scheme:
    if settings["qformat_weight"] != "fp8_e4m3":
        raise _Unnamed(settings["qformat_weight"])
    block = [settings.get("block_size_out"), settings.get("block_size_in")]
    return _fp8({"weight_block_size": block} if settings.get("qscheme_weight") == "BLOCK" else {})


def _modelopt(settings: Settings) -> Scheme:
    algorithm = str(settings.get("moe_quant_algo") or settings.get("quant_algo")).upper()
    if algorithm == "MIXED_PRECISION":
        used, _ = _mixed_algorithms(settings)
        if _mapping(settings.get("quantized_layers")) and not used:
            return _UNQUANTISED
        algorithm = " and ".join(sorted(used)) or algorithm
        if len({_MODELOPT_ALGORITHMS.get(name, name) for name in used}) == 1:
            algorithm = min(used)
    if algorithm in _MODELOPT_INTEGERS:
        scheme = _integers(_MODELOPT_INTEGERS[algorithm], settings.get("group_size") or 128)
        return scheme._replace(zero_points=bool(settings.get("has_zero_point")))
    if algorithm not in _MODELOPT_ALGORITHMS:
        raise _Unnamed(algorithm)
    return _MODELOPT_ALGORITHMS[algorithm]


def _mixed_algorithms(settings: Settings) -> tuple[set[str], set[str]]:
    """ModelOpt's algorithms for the model's own experts, and for its draft (MTP) layer's."""
    layers = _mapping(settings.get("quantized_layers"))
    main: set[str] = set()
    draft: set[str] = set()
    for name in naming_experts(layers):
        algorithm = str(_mapping(layers[name]).get("quant_algo")).upper()
        (draft if "mtp" in name.split(".") else main).add(algorithm)
    return main, draft


def _compressed_tensors(settings: Settings) -> Scheme:
    groups = [_mapping(group) for group in _mapping(settings.get("config_groups")).values()]
    if not groups and "quantized" in str(settings.get("format")):
        raise _Unnamed(f"{settings['format']} and no config_groups")
    targets = [target for group in groups for target in _texts(group.get("targets"))]
    experts = set(naming_experts(targets))
    experts.update(covering_some_layer(set(targets) - experts))
    chosen = [group for group in groups if experts.intersection(_texts(group.get("targets")))]
    chosen = chosen or [group for group in groups if "Linear" in _texts(group.get("targets"))]
    if not chosen and any(not group.get("targets") for group in groups):
        chosen = groups
    schemes = set(map(_compressed_group, chosen))
    if len(schemes) > 1:
        raise _Unnamed("several schemes")
    return schemes.pop() if schemes else _UNQUANTISED


def _compressed_group(group: Settings) -> Scheme:
    def number_format(spec: Settings) -> str:
        return f"{'fp' if spec.get('type') == 'float' else 'int'}{spec.get('num_bits')}"

    weights, activations = _mapping(group.get("weights")), _mapping(group.get("input_activations"))
    if not weights:
        return _UNQUANTISED
    scaling = _block(weights.get("block_structure"))
    if "group" in str(weights.get("strategy") or "group"):
        scaling = scaling or _block(weights.get("group_size"))
    tensor = _Tensor(number_format(weights), scaling or str(weights.get("strategy") or "tensor"))
    scheme = _scheme(tensor, number_format(activations) if activations else None)
    if tensor.format.startswith("int") and not activations:
        reorders = weights.get("actorder") in ("group", "dynamic", True)
        return scheme._replace(zero_points=weights.get("symmetric") is False, reorders=reorders)
    return scheme


def _quark(settings: Settings) -> Scheme:
    layers = _mapping(settings.get("layer_quant_config"))
    chosen = [layers[pattern] for pattern in covering_typical_layer(layers)]
    chosen = chosen[:1] or [settings.get("global_quant_config")]
    if not (chosen[0] or layers):
        raise _Unnamed("Quark and no global_quant_config")
    layer = _mapping(chosen[0])
    if isinstance(stages := layer.get("weight"), list):
        first = _mapping(stages[0] if stages else None)
        if (first.get("dtype"), first.get("group_size")) == ("fp4", 16):
            return _NAMED["nvfp4_w"]  # The second stage quantises its scales.
        raise _Unnamed("Quark's two-stage weights")
    weights, activations = _mapping(layer.get("weight")), _mapping(layer.get("input_tensors"))
    if not weights:
        return _UNQUANTISED
    scaling = str(weights.get("qscheme") or "per_group").removeprefix("per_")
    size = _block(weights.get(f"{scaling}_size"))
    tensor = _Tensor(_quark_format(weights), size or scaling)
    scheme = _scheme(tensor, _quark_format(activations) if activations else None)
    is_asymmetric = str(weights.get("dtype")).startswith("u") or weights.get("symmetric") is False
    return scheme._replace(
        zero_points=is_asymmetric and "int" in tensor.format and not activations
    )


def _quark_format(spec: Settings) -> str:
    return str(spec.get("dtype")).removesuffix("_e4m3").removeprefix("u")


def _awq(settings: Settings) -> Scheme:
    bits = settings.get("bits", settings.get("w_bit", 4))
    group = settings.get("group_size", settings.get("q_group_size", 128))
    return _integers(bits, group)._replace(zero_points=bool(settings.get("zero_point", True)))


def _gptq(settings: Settings) -> Scheme:
    """GPTQ's scheme. `dynamic` maps patterns to overrides, and `-:` excludes the modules."""
    dynamic = _mapping(settings.get("dynamic"))
    rules = {f"re:{rule.removeprefix('-:').removeprefix('+:')}": rule for rule in dynamic}
    if covering := covering_every_layer(rules):
        if (rule := rules[covering[0]]).startswith("-:"):
            return _UNQUANTISED
        settings = {**settings, **_mapping(dynamic[rule])}
    scheme = _integers(settings.get("bits", 4), settings.get("group_size", 128))
    reorders = bool(settings.get("desc_act")) and scheme.q_type != PER_TOKEN
    return scheme._replace(zero_points=not settings.get("sym", True), reorders=reorders)


def _auto_round(settings: Settings) -> Scheme:
    kind, bits = str(settings.get("data_type", "int")), settings.get("bits")
    if kind.startswith("int"):
        return _gptq(settings)
    quantises_activations = settings.get("act_bits") == bits
    weights = _Tensor(f"fp{bits}", _block(settings.get("group_size")) or "tensor")
    return _scheme(weights, f"fp{bits}" if quantises_activations else None)


def _integers(bits: object, group: object) -> Scheme:
    """Integer weights with 16-bit activations. A group of -1 is a whole row."""
    scaling = "channel" if group == -1 else _block(group) or "channel"
    return _scheme(_Tensor(f"int{bits}", scaling), None)


def _always(quant: str) -> Callable[[Settings], Scheme]:
    return lambda _: _NAMED[quant]


_READERS: dict[str, Callable[[Settings], Scheme]] = {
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


def _scheme(weights: _Tensor, activations: str | None) -> Scheme:
    if (weights, activations) not in _SCHEMES:
        raise _Unnamed(f"{weights} weights and {activations or '16-bit'} activations")
    return _SCHEMES[weights, activations]


def _skips_experts(settings: Settings) -> bool:
    """Whether the routed experts of every layer are left out. One layer's do not count."""
    lists = ("ignore", "exclude", "exclude_modules", "modules_to_not_convert", "ignored_layers")
    patterns = (pattern for name in lists for pattern in _texts(settings.get(name)))
    return bool(covering_every_layer(patterns))


def _block(size: object) -> str | None:
    sides = size if isinstance(size, list) else [size]
    return "x".join(str(side).removesuffix(".0") for side in sides) if size else None


def _mapping(value: object) -> Settings:
    return value if isinstance(value, Mapping) else {}


def _texts(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []
