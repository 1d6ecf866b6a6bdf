"""The activations between a layer's two GEMMs.

A new one needs a record here, a torch twin in reference.py, and a device function in
ops/moe/device/activations.py.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Activation:
    """`f(min(gate, limit)) * (clip(up, -limit, limit) + up_offset)`; ungated, `f(...)` alone.

    `kind` names the function `f`. `alpha` is the slope of its sigmoid, where it is
    `g * sigmoid(alpha * g)`. Nothing is clamped if `limit` is None.
    `gate_cap` and `up_cap` are soft clamps: a cap `c` turns `x` into `c * tanh(x / c)`.
    """

    kind: str
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None

    @property
    def act_type(self) -> str:
        """Its spelling in tables: AITER's, or one in AITER's pattern."""
        return f"ActivationType.{self.kind.title().replace('_', '')}"

    @property
    def clamps_last(self) -> bool:
        """Whether the gate is `min(f(gate), limit)`, clamped after its function."""
        return self.kind == "swiglustep"

    @property
    def constants(self) -> tuple[str, ...]:
        """The fields that this kind lets a model set."""
        if self.kind in ("silu", "swiglu"):
            return "limit", "alpha", "up_offset"
        return ("limit", "gate_cap", "up_cap") if self.kind == "situv2" else ("limit",)


# Every kind, by name, with the constants that it has unless a model sets others.
ACTIVATIONS = {
    each.kind: each
    for each in (
        Activation("silu"),
        Activation("gelu"),
        Activation("gelu_tanh"),  # GELU's tanh approximation, as in Gemma.
        Activation("swiglu", alpha=1.702, limit=7.0, up_offset=1.0),  # As in gpt-oss.
        Activation("swiglustep", limit=7.0),  # SiLU and then the clamp, as in Step 3.5.
        Activation("relu2"),  # Squared ReLU, as in Nemotron.
        Activation("situv2", gate_cap=4.0, up_cap=25.0),  # `cap(g) * sigmoid(g)`, as in Kimi K3.
    )
}
