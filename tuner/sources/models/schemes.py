"""Our weight formats, looked up by the words that quantisation toolkits use for them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from moetune.kernels.shapes import ELEMENT_DTYPES, MoeShape, q_types_by_block
from moetune.kernels.specs import FORMATS


class Scheme(NamedTuple):
    """A quantisation's columns, and what else changes its kernels. None is the layer's dtype."""

    q_dtype_a: str | None
    q_dtype_w: str | None
    q_type: str
    zero_points: bool = False
    reorders: bool = False  # GPTQ's activation ordering

    def applied_to(self, layer: MoeShape) -> MoeShape:
        return replace(
            layer,
            q_dtype_a=self.q_dtype_a or layer.dtype,
            q_dtype_w=self.q_dtype_w or layer.dtype,
            q_type=self.q_type,
            zero_points=int(self.zero_points),
        )


class Unnamed(Exception):
    """A quantisation that AITER's columns cannot spell."""


class Tensor(NamedTuple):
    """A number format, and what shares a scale: a tensor, a channel, or a group of that size."""

    format: str
    scaling: str

    def __str__(self) -> str:
        return f"{self.format} per {self.scaling}"


def _format_schemes() -> Iterator[tuple[tuple[Tensor, str | None], Scheme]]:
    """Each quantised format in each of its blocks, in the words that toolkits use for it."""
    for name, each in FORMATS.items():
        activations = each.activations if each.quantises_activations else None
        for block, q_type in q_types_by_block(name).items() if each.scaling else ():
            words = {"tensor": "tensor", "tile": f"{block}x{block}"}
            scaling = words.get(str(each.scaling), str(block or "channel"))
            scheme = NAMED[name]._replace(q_type=q_type)
            yield (Tensor(str(each.weights), scaling), activations), scheme


NAMED = {
    name: Scheme(
        q_dtype_a=ELEMENT_DTYPES.get(each.activations),
        q_dtype_w=ELEMENT_DTYPES.get(each.weights),
        q_type=q_types_by_block(name)[each.usual_block],
    )
    for name, each in FORMATS.items()
}
UNQUANTISED = NAMED["bf16"]
# By weights, then the activations' format. None is 16 bits.
_SCHEMES: dict[tuple[Tensor, str | None], Scheme] = {
    **dict(_format_schemes()),
    (Tensor("fp8", "1x32"), "fp8"): NAMED["mxfp8"],
    # Only Blackwell quantises NVFP4's activations; other cards serve the weights alone.
    (Tensor("fp4", "16"), "fp4"): NAMED["nvfp4_w"],
}


def scheme_of(weights: Tensor, activations: str | None) -> Scheme:
    if (weights, activations) not in _SCHEMES:
        raise Unnamed(f"{weights} weights and {activations or '16-bit'} activations")
    return _SCHEMES[weights, activations]
