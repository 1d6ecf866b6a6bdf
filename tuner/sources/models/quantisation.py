"""How a checkpoint's routed experts are quantised."""

from dataclasses import replace
from typing import NamedTuple

from moetune.kernels.errors import InputError
from moetune.tuner.sources.models.config import Config
from moetune.tuner.sources.models.depth import layer_count, moe_layers
from moetune.tuner.sources.models.patterns import BLOCKS, Modules
from moetune.tuner.sources.models.schemes import UNQUANTISED, Scheme, Unnamed
from moetune.tuner.sources.models.toolkits import READERS, Settings, mapping, texts

_METHOD_ALIASES = {
    **dict.fromkeys(("auto_awq", "awq_marlin"), "awq"),
    **dict.fromkeys(("auto_gptq", "gptq_marlin"), "gptq"),
    **dict.fromkeys(("auto_round", "inc"), "auto-round"),
    "compressed_tensors": "compressed-tensors",
    "deepseek_v4_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
}
_EXCLUSIONS = ("ignore", "exclude", "exclude_modules", "modules_to_not_convert", "ignored_layers")


class Quantisation(NamedTuple):
    """The routed experts' scheme, the toolkit that wrote it, and the key that states it.

    `others` are the schemes that fewer of the layers have, or that leave some unquantised.
    """

    scheme: Scheme
    method: str
    origin: str
    others: tuple[Scheme, ...] = ()
    shared_differs: bool = False

    @property
    def is_quantised(self) -> bool:
        return self.scheme != UNQUANTISED


def read_quantisation(config: Config) -> Quantisation | None:
    """The routed experts' quantisation, or None if no key states one."""
    entry = config.inherited(["quantization_config", "compression_config", "quantization"])
    if not entry or not entry.value:
        return None
    settings = mapping(entry.value)
    settings = {**settings, **mapping(settings.get("quantization"))}
    if expert_dtype := config.inherited(["expert_dtype"]):
        settings.setdefault("expert_dtype", expert_dtype.value)
    method = str(settings.get("quant_method", "")).lower()
    method = _METHOD_ALIASES.get(method, method)
    if settings.get("quant_algo") or settings.get("moe_quant_algo"):
        method = "modelopt"
    elif settings.get("qformat_weight"):
        method = "mistral"
    layers = tuple(sorted(moe_layers(config) or ()))
    modules = Modules(layers, layer_count(config), config.family()[0].blocks)
    try:
        scheme, *others = _schemes(method, settings, modules)
    except Unnamed as unnamed:
        reason = f"the experts are quantised with {unnamed!s:.100}, which no backend tunes"
        raise InputError(reason, entry.path) from None
    except InputError as error:
        raise InputError(error.reason, entry.path) from None
    try:
        shared = _schemes(method, settings, replace(modules, shared=True))
    except (Unnamed, InputError):
        shared = []
    origin = f"{entry.path}: {method}"
    if _names_draft_experts(settings, modules):
        origin += "; the MTP layer's are described apart, and are left out"
    return Quantisation(scheme, method, origin, tuple(others), {scheme, *others} != set(shared))


def _schemes(method: str, settings: Settings, modules: Modules) -> list[Scheme]:
    """The schemes of some modules in the model's own layers: the commonest first, 16 bits last."""
    if method not in READERS:
        raise Unnamed(method or "a method that it does not name")
    excluded = modules.covered(_exclusions(settings))
    if excluded.issuperset(modules.layers):
        return [UNQUANTISED]
    found = READERS[method](settings, modules)
    quantised = [scheme for scheme in dict.fromkeys(found) if scheme != UNQUANTISED]
    return (
        [*quantised, UNQUANTISED] if excluded or UNQUANTISED in found or not found else quantised
    )


def _exclusions(settings: Settings) -> list[str]:
    patterns = [pattern for name in _EXCLUSIONS for pattern in texts(settings.get(name))]
    # A name in this list may be some parts of a module's, such as `mlp` or `mlp.experts`.
    names = texts(settings.get("modules_to_not_convert"))
    parts = (name for name in names if name in BLOCKS or "expert" in name)
    return patterns + [f"*.{name}" for name in parts if "layers" not in name]


def _names_draft_experts(settings: Settings, modules: Modules) -> bool:
    groups = mapping(settings.get("config_groups")).values()
    targets = (target for group in groups for target in texts(mapping(group).get("targets")))
    patterns = (*mapping(settings.get("quantized_layers")), *targets)
    return any(modules.named_by(each) and modules.is_drafts(each) for each in patterns)
