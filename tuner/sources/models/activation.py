"""The activation of a model's routed experts, with its clamp and its other constants."""

import math
from collections.abc import Mapping
from dataclasses import replace

from moetune.kernels.errors import InputError
from moetune.kernels.specs import ACTIVATIONS, Activation
from moetune.tuner.sources.models import families
from moetune.tuner.sources.models.config import Config, Entry


def read_activation(config: Config) -> tuple[Activation, str]:
    """One layer's activation, and the keys that give it."""
    family, family_key = config.family()
    kind, origin = _kind(config, family, family_key)
    constants = {
        name: entry
        for name, keys in families.ACTIVATION_CONSTANTS.items()
        if (entry := config.first(keys)) and _constant(entry) is not None
    }
    if family.limit and not config.first(families.ACTIVATION_CONSTANTS["limit"]):
        constants["limit"] = Entry(family.limit, "its family's swiglu_limit")
    if kind == "silu" and "limit" in constants and family.clamps_last:
        kind = "swiglustep"
    usual = ACTIVATIONS[kind]
    if kind == "relu2" and (cap := config.first(["activation_clamp_value"])) and _constant(cap):
        raise InputError("no backend tunes relu2 with a soft clamp", cap.path)
    used = {name: entry for name, entry in constants.items() if name in usual.constants}
    values = {name: _constant(entry) for name, entry in used.items()}
    if "gate_cap" in values:
        values.setdefault("up_cap", None)
    origins = [origin, *(str(entry) for entry in used.values())]
    return replace(usual, **values), ", ".join(origins)  # type: ignore[arg-type]


def shared_limit_differs(config: Config, routed: Activation) -> bool:
    """Whether a model that lists limits by layer gives this layer's shared expert another."""
    entry = config.first(families.SHARED_LIMIT)
    return entry is not None and _constant(entry) != routed.limit


def _kind(config: Config, family: families.Family, family_key: str) -> tuple[str, str]:
    entry = config.first(families.ACTIVATION)
    # The family goes first, since gpt-oss says `silu` and runs a clamped SwiGLU.
    if family.activation and not (entry and entry.path.endswith("mlp_hidden_act")):
        return family.activation, family_key
    # Only the clamped SwiGLU has a slope of its own. Some plain ones have a `swiglu_limit` too.
    if sign := config.first(families.ACTIVATION_CONSTANTS["alpha"]):
        return "swiglu", sign.path
    if (cap := config.first([families.GATE_SOFTCAP])) and _constant(cap):
        return "situv2", cap.path
    if entry is None:
        return "silu", "no key names another"
    name = entry.value.get("name", "silu") if isinstance(entry.value, Mapping) else entry.value
    if str(name).lower() not in families.ACTIVATION_NAMES:
        known = ", ".join(families.ACTIVATION_NAMES)
        raise InputError(f"the activation {name!r:.40} is not one of {known}", entry.path)
    return families.ACTIVATION_NAMES[str(name).lower()], entry.path


def _constant(entry: Entry) -> float | None:
    """A key's number. Configs switch a clamp off with 0, a negative number or infinity."""
    try:
        value = math.nan if isinstance(entry.value, bool) else float(entry.value)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if math.isnan(value):
        raise InputError(f"must be a number, not {entry.value!r:.40}", entry.path)
    if entry.path.endswith("swiglu_beta"):
        return value
    return value if 0 < value < math.inf else None
