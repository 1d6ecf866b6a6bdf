"""A model's MoE layers, whole: before they are split over ranks or quantised."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import BF16, FP16, RELU2, SILU, SWIGLU, MoeShape
from moetune.tuner.sources.models import families
from moetune.tuner.sources.models.config import Config, Entry
from moetune.tuner.sources.models.depth import moe_layers


@dataclass(frozen=True)
class Experts:
    """One kind of MoE layer.

    `routed` has one token, every routed expert and 16-bit operands. `hidden_size` is what the
    router reads, which is wider than `routed.model_dim` where the experts run in a latent space.
    `unfusable` says why the shared experts cannot join the routed ones, if they cannot.
    `layers` is how many of the model's layers are of this kind, if its config says.
    """

    routed: MoeShape
    hidden_size: int
    shared: int
    unfusable: str | None = field(compare=False)
    evidence: str = field(compare=False)
    layers: int | None = field(default=None, compare=False)


def read_experts(config: Config) -> list[Experts]:
    """Each kind of MoE layer once. Raises InputError, naming keys that are missing or conflict."""
    switch = config.first(families.MOE_SWITCHES)
    if switch and switch.value is False:
        raise InputError(f"is a dense model, with no experts to tune: {switch}")
    layers = config.per_layer()
    counts = [layer.number(families.EXPERTS) for layer in layers]
    found = {
        index: _layer(layer, count)
        for index, (layer, count) in enumerate(zip(layers, counts, strict=True))
        if count and count.value > 1
    }
    if found:
        kinds = dict.fromkeys(found.values())
        return [replace(kind, layers=_count(kind, found, len(layers), config)) for kind in kinds]
    if counts[0]:
        raise InputError(f"is a dense model, with no experts to tune: {counts[0]}")
    sign = config.first(families.TOPK + families.EXPERT_WIDTH[:-1])
    if sign and sign.value:
        raise InputError(f"has {sign}, but {_lacks('expert count', families.EXPERTS)}")
    what = "a dense model" if config.first(families.HIDDEN_SIZE) else "no MoE model's config"
    raise InputError(f"is {what}: it has {_lacks('expert count', families.EXPERTS)}")


def _count(kind: Experts, found: Mapping[int, Experts], listed: int, config: Config) -> int | None:
    """How many layers are of one kind. Sizes may be `listed` by MoE block, layer or modality."""
    places = [place for place, each in found.items() if each == kind]
    if config.first(["block_configs"]):
        return len(places)
    indices = moe_layers(config)
    if indices and 2 < listed > max(indices):
        return sum(place in indices for place in places)
    return len(indices) if indices else None


def _layer(config: Config, experts: Entry) -> Experts:
    family, family_key = config.family()
    hidden = _required(config, "hidden size", families.HIDDEN_SIZE)
    latent = config.number(families.LATENT_SIZE)
    model_dim = latent if latent and latent.value else hidden
    width = _width(config, family)
    topk = _required(config, "top-k", families.TOPK)
    if topk.value > experts.value:
        raise InputError(
            f"the keys {topk} and {experts} conflict: top-k is above the expert count"
        )
    act_type, act_origin = _activation(config, family, family_key)
    dtype, dtype_origin = _dtype(config)
    is_gated = family.is_gated and act_type != RELU2
    on_input = config.first(["moe_apply_router_weight_on_input"])
    weights_input = bool(on_input.value) if on_input else family.weights_input
    routed = MoeShape(
        token=1,
        model_dim=model_dim.value,
        inter_dim=width.value,
        expert=experts.value,
        topk=topk.value,
        act_type=act_type,
        dtype=dtype,
        q_dtype_a=dtype,
        q_dtype_w=dtype,
        use_g1u1=int(is_gated),
        doweight_stage1=int(weights_input),
    )
    shared, shared_origin, unfusable = _shared(config, family, family_key, width)
    if shared and model_dim.value != hidden.value:
        unfusable = f"it runs at {hidden}, and the routed experts at {model_dim}"
    sizes = {"model_dim": model_dim, "width": width, "experts": experts, "top-k": topk}
    evidence = [f"{name} {entry.value} ({entry.path})" for name, entry in sizes.items()]
    if shared:
        evidence.append(f"shared experts {shared} ({shared_origin})")
    evidence.append(f"{'' if is_gated else 'ungated '}{routed.activation} ({act_origin})")
    if weights_input:
        evidence.append("routing weight on the input")
    evidence.append(f"dtype {routed.quant} ({dtype_origin})")
    return Experts(routed, hidden.value, shared, unfusable, ", ".join(evidence))


def _lacks(what: str, keys: tuple[str, ...]) -> str:
    return f"no key for the {what} ({', '.join(keys)})"


def _required(config: Config, what: str, keys: tuple[str, ...]) -> Entry:
    entry = config.number(keys)
    if entry is None:
        raise InputError(f"has {_lacks(what, keys)}")
    if entry.value == 0:
        raise InputError(f"the {what} must be above 0", entry.path)
    return entry


def _width(config: Config, family: families.Family) -> Entry:
    if config.first(families.EXPERT_WIDTH) or not (mlp := config.first(families.MLP_WIDTH)):
        return _required(config, "experts' width", families.EXPERT_WIDTH)
    sign = config.first(families.SIGNS_OF_DENSE_LAYERS)
    has_dense_layers = sign and sign.value and not config.first(families.DENSE_WIDTH)
    if (family.mlp_width or ("dense" if has_dense_layers else "experts")) == "dense":
        lack = _lacks("experts' width", families.EXPERT_WIDTH)
        raise InputError(f"has {lack}; in this kind of model, {mlp} is the dense MLP's")
    return _required(config, "experts' width", families.MLP_WIDTH)


def _activation(config: Config, family: families.Family, family_key: str) -> tuple[str, str]:
    """The activation, and the key that names it."""
    entry = config.first(families.ACTIVATION)
    # The family goes first, since gpt-oss says `silu` and runs a clamped SwiGLU.
    if family.act_type and not (entry and entry.path.endswith("mlp_hidden_act")):
        return family.act_type, family_key
    if sign := config.first(families.SIGNS_OF_SWIGLU):
        return SWIGLU, sign.path
    if entry is None:
        return SILU, "no key names another"
    name = entry.value.get("name", "silu") if isinstance(entry.value, Mapping) else entry.value
    if str(name).lower() not in families.ACTIVATION_NAMES:
        known = ", ".join(families.ACTIVATION_NAMES)
        raise InputError(f"the activation {name!r:.40} is not one of {known}", entry.path)
    return families.ACTIVATION_NAMES[str(name).lower()], entry.path


def _dtype(config: Config) -> tuple[str, str]:
    entry = config.inherited(families.DTYPE)
    if entry is None:
        return BF16, "no key names another"
    name = str(entry.value).removeprefix("torch.")
    if name in ("float16", "fp16", "half"):
        return FP16, entry.path
    return BF16, entry.path if name in ("bfloat16", "bf16") else f"served in place of {entry}"


def _shared(
    config: Config, family: families.Family, family_key: str, width: Entry
) -> tuple[int, str, str | None]:
    """How many shared experts there are, what says so, and why they cannot be fused."""
    try:
        count = config.number(families.SHARED_EXPERTS)
        shared_width = config.number(family.shared_width)
    except InputError as error:
        return 1, "unclear", str(error)  # Only fusing needs these keys.
    switch = config.first(["use_mixed_mlp_moe"])
    if (switch and not switch.value) or (shared_width and shared_width.value == 0):
        return 0, "", None
    if count is None and shared_width and not family.shared_experts:
        count = Entry(1, shared_width.path)
    count = count or Entry(family.shared_experts, family_key)
    # Some configs give the width of one shared expert, and some that of all together.
    if shared_width and shared_width.value not in (width.value, width.value * count.value):
        return count.value, count.path, f"{shared_width} differs from the routed experts' {width}"
    return count.value, count.path, None
