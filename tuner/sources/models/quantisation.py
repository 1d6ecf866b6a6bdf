"""How a checkpoint's routed experts are quantised, from each toolkit's own description."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP8, INT4, PER_1X32, QUANTS, Quant
from moetune.tuner.sources.models.config import Config

Settings = Mapping[str, Any]

_UNQUANTISED = QUANTS["bf16"]


class _Tensor(NamedTuple):
    """A number format, and what shares a scale: a tensor, a channel, or a group of that size."""

    format: str
    scaling: str

    def __str__(self) -> str:
        return f"{self.format} per {self.scaling}"


# By weights, then the activations' format. None is 16 bits. AITER has keys for the last two,
# so they can be listed, though no backend tunes them.
_SCHEMES: dict[tuple[_Tensor, str | None], Quant] = {
    (_Tensor("fp8", "128x128"), "fp8"): QUANTS["fp8_block"],
    (_Tensor("fp8", "channel"), "fp8"): QUANTS["fp8_token"],
    (_Tensor("fp8", "tensor"), "fp8"): QUANTS["fp8_tensor"],
    (_Tensor("int8", "channel"), "int8"): QUANTS["int8_token"],
    (_Tensor("fp4", "32"), "fp4"): QUANTS["mxfp4"],
    (_Tensor("fp4", "32"), "fp8"): QUANTS["mxfp4_a8"],
    (_Tensor("fp4", "32"), None): QUANTS["mxfp4_w"],
    (_Tensor("fp8", "32"), "fp8"): Quant(FP8, FP8, PER_1X32),
    (_Tensor("int4", "32"), None): Quant(None, INT4, PER_1X32),
}
_MODELOPT_ALGORITHMS = {
    "FP8": QUANTS["fp8_tensor"],
    "FP8_PER_CHANNEL_PER_TOKEN": QUANTS["fp8_token"],
    "FP8_PB_WO": QUANTS["fp8_block"],
    "MXFP4": QUANTS["mxfp4"],
    "W4A8_MXFP4_FP8": QUANTS["mxfp4_a8"],
    "MXFP8": _SCHEMES[_Tensor("fp8", "32"), "fp8"],
}
_ROUTED_EXPERTS = re.compile(
    r"(?<![a-z_])experts|(?<![a-z_])moe[.\\]+(?:up|down|gate)_proj|(?<!Shared)Experts$|^FusedMoE$"
)
# A routed expert's weight, as the common layouts name it.
_SAMPLE_WEIGHTS = tuple(
    f"{root}.layers.5.{block}.experts.0.{projection}"
    for root in ("model", "language_model.model", "model.language_model")
    for block, projection in (("mlp", "down_proj"), ("block_sparse_moe", "w2"))
)


class _Unnamed(Exception):
    """A quantisation that AITER's columns cannot spell."""


def read_quantisation(config: Config) -> tuple[Quant, str] | None:
    """The experts' quantisation and the key that states it, or None if no key does."""
    entry = config.inherited(["quantization_config", "compression_config", "quantization"])
    if not entry or not entry.value:
        return None
    settings = _mapping(entry.value)
    settings = {**settings, **_mapping(settings.get("quantization"))}
    if expert_dtype := config.inherited(["expert_dtype"]):
        settings.setdefault("expert_dtype", expert_dtype.value)
    method = str(settings.get("quant_method", "")).lower()
    if settings.get("quant_algo") or settings.get("moe_quant_algo"):
        method = "modelopt"
    elif settings.get("qformat_weight"):
        method = "mistral"
    try:
        if method not in _READERS:
            raise _Unnamed(method or "a method that it does not name")
        quant = _UNQUANTISED if _skips_experts(settings) else _READERS[method](settings)
    except _Unnamed as scheme:
        raise InputError(
            f"the experts are quantised with {scheme!s:.100}, which no backend tunes; "
            f"--quant picks one of {', '.join(QUANTS)}",
            entry.path,
        ) from None
    return quant, f"{entry.path}: {method}"


def _fp8(settings: Settings) -> Quant:
    stored = settings.get("expert_dtype") or settings.get("store_dtype")
    if stored in ("fp4", "mxfp4"):
        return QUANTS["mxfp4_a8"]
    return _scheme(_Tensor("fp8", _block(settings.get("weight_block_size")) or "tensor"), "fp8")


def _mistral(settings: Settings) -> Quant:
    if settings["qformat_weight"] != "fp8_e4m3":
        raise _Unnamed(settings["qformat_weight"])
    block = [settings.get("block_size_out"), settings.get("block_size_in")]
    return _fp8(
        {"weight_block_size": block if settings.get("qscheme_weight") == "BLOCK" else None}
    )


def _modelopt(settings: Settings) -> Quant:
    algorithm = str(settings.get("moe_quant_algo") or settings.get("quant_algo")).upper()
    if algorithm == "MIXED_PRECISION":
        layers = _mapping(settings.get("quantized_layers"))
        used = {
            str(_mapping(layers[name]).get("quant_algo")).upper()
            for name in layers
            if _ROUTED_EXPERTS.search(name)
        }
        if layers and not used:
            return _UNQUANTISED
        algorithm = " and ".join(sorted(used)) or algorithm
    if algorithm not in _MODELOPT_ALGORITHMS:
        raise _Unnamed(algorithm)
    return _MODELOPT_ALGORITHMS[algorithm]


def _compressed_tensors(settings: Settings) -> Quant:
    groups = [_mapping(group) for group in _mapping(settings.get("config_groups")).values()]
    if not groups and "quantized" in str(settings.get("format")):
        raise _Unnamed(f"{settings['format']} and no config_groups")
    chosen = [group for group in groups if _any_names_experts(group.get("targets"))]
    chosen = chosen or [group for group in groups if "Linear" in _texts(group.get("targets"))]
    if not chosen and any(not group.get("targets") for group in groups):
        chosen = groups
    return _agreed(_compressed_group(group) for group in chosen)


def _compressed_group(group: Settings) -> Quant:
    def number_format(spec: Settings) -> str:
        return f"{'fp' if spec.get('type') == 'float' else 'int'}{spec.get('num_bits')}"

    weights, activations = _mapping(group.get("weights")), _mapping(group.get("input_activations"))
    if not weights:
        return _UNQUANTISED
    scaling = _block(weights.get("block_structure"))
    if "group" in str(weights.get("strategy") or "group"):
        scaling = scaling or _block(weights.get("group_size"))
    tensor = _Tensor(number_format(weights), scaling or str(weights.get("strategy") or "tensor"))
    return _scheme(tensor, number_format(activations) if activations else None)


def _quark(settings: Settings) -> Quant:
    layers = _mapping(settings.get("layer_quant_config"))
    chosen = [layers[pattern] for pattern in layers if _covers_experts(pattern)]
    chosen = chosen[:1] or [settings.get("global_quant_config")]
    if not (chosen[0] or layers):
        raise _Unnamed("Quark and no global_quant_config")
    return _quark_layer(_mapping(chosen[0]))


def _quark_layer(layer: Settings) -> Quant:
    if isinstance(layer.get("weight"), list):
        raise _Unnamed("Quark's two-stage weights")
    weights, activations = _mapping(layer.get("weight")), _mapping(layer.get("input_tensors"))
    if not weights:
        return _UNQUANTISED
    scaling = str(weights.get("qscheme") or "per_group").removeprefix("per_")
    size = _block(weights.get(f"{scaling}_size"))
    tensor = _Tensor(_quark_format(weights), size or scaling)
    return _scheme(tensor, _quark_format(activations) if activations else None)


def _quark_format(spec: Settings) -> str:
    return str(spec.get("dtype")).removesuffix("_e4m3")


_READERS: dict[str, Callable[[Settings], Quant]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: QUANTS["fp8_token"],
    "w8a8_int8": lambda _: QUANTS["int8_token"],
    "mxfp4": lambda _: QUANTS["mxfp4_w"],
    "gpt_oss_mxfp4": lambda _: QUANTS["mxfp4_w"],
    "mxfp8": lambda _: _MODELOPT_ALGORITHMS["MXFP8"],
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
    "quark": _quark,
    "modelopt": _modelopt,
    "mistral": _mistral,
}


def _scheme(weights: _Tensor, activations: str | None) -> Quant:
    if (weights, activations) not in _SCHEMES:
        raise _Unnamed(f"{weights} weights and {activations or '16-bit'} activations")
    return _SCHEMES[weights, activations]


def _agreed(quants: Iterable[Quant]) -> Quant:
    found = set(quants)
    if len(found) > 1:
        raise _Unnamed("several schemes")
    return found.pop() if found else _UNQUANTISED


def _skips_experts(settings: Settings) -> bool:
    """Whether the routed experts of every layer are left out. One layer's often are."""
    lists = ("ignore", "exclude", "exclude_modules", "modules_to_not_convert", "ignored_layers")
    patterns = (pattern for name in lists for pattern in _texts(settings.get(name)))
    return any(
        not re.search(r"\d|mtp", pattern) and _covers_experts(pattern) for pattern in patterns
    )


def _covers_experts(pattern: str) -> bool:
    """Patterns come from the user's file, so they are matched as globs and never compiled."""
    if pattern.startswith("re:"):
        pattern = pattern[3:].strip("^$")
        for regex, glob in ((".*", "*"), ("\\d+", "*"), ("\\.", ".")):
            pattern = pattern.replace(regex, glob)
    # A module's name covers what is inside it.
    return any(_starts_like(f"{name}.", f"{pattern}.") for name in _SAMPLE_WEIGHTS)


def _starts_like(name: str, glob: str) -> bool:
    first, *others = glob.split("*")
    found, rest = name.startswith(first), name[len(first) :]
    for part in filter(None, others):
        if not found:
            break
        _, match, rest = rest.partition(part)
        found = bool(match)
    return found


def _any_names_experts(targets: object) -> bool:
    return any(_ROUTED_EXPERTS.search(name) or _covers_experts(name) for name in _texts(targets))


def _block(size: object) -> str | None:
    sides = size if isinstance(size, list) else [size]
    return "x".join(str(side).removesuffix(".0") for side in sides) if size else None


def _mapping(value: object) -> Settings:
    return value if isinstance(value, Mapping) else {}


def _texts(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []
