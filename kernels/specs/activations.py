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
    """

    kind: str
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    @property
    def act_type(self) -> str:
        """Its spelling in tables: AITER's, or one in AITER's pattern."""
        return f"ActivationType.{self.kind.capitalize()}"


_IMPLEMENTED = (
    Activation("silu"),
    Activation("gelu"),
    Activation("swiglu", alpha=1.702, limit=7.0, up_offset=1.0),  # As in gpt-oss.
    Activation("relu2"),  # Squared ReLU, as in Nemotron.
)
# The activations that moetune's own kernels and the torch reference compute, by name.
KERNEL_ACTIVATIONS = {each.kind: each for each in _IMPLEMENTED}
# Every activation that a shape may have. Only AITER computes situv2.
ACTIVATIONS = {**KERNEL_ACTIVATIONS, "situv2": Activation("situv2")}
