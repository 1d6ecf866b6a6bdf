"""A model's MoE layers, whole: before they are split over ranks or quantised."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import BF16, FP16, MoeShape
from moetune.tuner.sources.models import families
from moetune.tuner.sources.models.activation import read_activation, shared_limit_differs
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
    places, is_counted = _places(config)
    found: Counter[Experts] = Counter()
    for layer, weight in places:
        if (count := layer.number(families.EXPERTS)) and count.value > 1:
            found[_layer(layer, count)] += weight
    if found:
        return [
            replace(kind, layers=count if is_counted else None) for kind, count in found.items()
        ]
    if count := places[0][0].number(families.EXPERTS):
        raise InputError(f"is a dense model, with no experts to tune: {count}")
    sign = config.first(families.TOPK + families.EXPERT_WIDTH[:-1])
    if sign and sign.value:
        raise InputError(f"has {sign}, but {_lacks('expert count', families.EXPERTS)}")
    what = "a dense model" if config.first(families.HIDDEN_SIZE) else "no MoE model's config"
    raise InputError(f"is {what}: it has {_lacks('expert count', families.EXPERTS)}")


def read_drafts(config: Config) -> list[Experts]:
    """The MoE layers of the checkpoint's own draft model, where their sizes are their own."""
    with suppress(InputError):  # A draft is optional, so its keys must not refuse the model.
        return read_experts(draft) if (draft := config.draft()) else []
    return []


def _places(config: Config) -> tuple[list[tuple[Config, int]], bool]:
    """Configs that stand for some layers each, with how many; and whether those counts are known.

    Sizes may be listed by MoE block, layer or modality. Limits are listed by layer.
    """
    sized, indices = config.per_layer(), moe_layers(config)
    is_by_block = config.first(["block_configs"]) is not None
    if not is_by_block and indices and 2 < len(sized) > max(indices):
        return [(sized[index].at_layer(index), 1) for index in sorted(indices)], True
    limits = list(config.listed_limits().values())
    if not limits:
        count = 1 if is_by_block else len(indices or ())
        return [(each, count) for each in sized], count > 0
    if is_by_block or len(sized) > 2:
        reason = "lists limits by layer, but no key says which sizes those layers have"
        raise InputError(reason, limits[0].path)
    layers = sorted(indices or range(max(len(entry.value) for entry in limits)))
    return [(each.at_layer(index), 1) for each in sized for index in layers], bool(indices)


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
    act, act_origin = read_activation(config)
    dtype, dtype_origin = _dtype(config)
    is_gated = family.is_gated and act.kind != "relu2"
    on_input = config.first(["moe_apply_router_weight_on_input"])
    weights_input = bool(on_input.value) if on_input else family.weights_input
    routed = MoeShape(
        token=1,
        model_dim=model_dim.value,
        inter_dim=width.value,
        expert=experts.value,
        topk=topk.value,
        dtype=dtype,
        q_dtype_a=dtype,
        q_dtype_w=dtype,
        use_g1u1=int(is_gated),
        doweight_stage1=int(weights_input),
    ).with_act(act)
    shared, shared_origin, unfusable = _shared(config, family, family_key, width)
    if shared_limit_differs(config, act):
        shared = 0  # Engines then keep it apart in this layer, and may fuse it in the others.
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
    if not config.first(families.EXPERT_WIDTH) and (both := config.first(family.gate_and_up)):
        if isinstance(both.value, list):  # Layers without experts have 0 there.
            both = Entry(next(filter(None, both.value), 0), both.path)
        width = _required(Config({"width": both}), "experts' width", ("width",))
        return Entry(width.value // 2, f"half of {both.path}")
    if config.first(families.EXPERT_WIDTH) or not (mlp := config.first(families.MLP_WIDTH)):
        return _required(config, "experts' width", families.EXPERT_WIDTH)
    sign = config.first(families.SIGNS_OF_DENSE_LAYERS)
    has_dense_layers = sign and sign.value and not config.first(families.DENSE_WIDTH)
    if (family.mlp_width or ("dense" if has_dense_layers else "experts")) == "dense":
        lack = _lacks("experts' width", families.EXPERT_WIDTH)
        raise InputError(f"has {lack}; in this kind of model, {mlp} is the dense MLP's")
    return _required(config, "experts' width", families.MLP_WIDTH)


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
