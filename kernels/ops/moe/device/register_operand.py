"""Device code: how decoded weights reach the tensor cores without leaving their registers."""

import triton
import triton.language as tl


@triton.jit
def load_order(ROWS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """The order in which to ask for a tile's rows of prepacked weights.

    A load deals out rows eight to a warp, and the tensor cores want sixteen. This order spares
    the decoded weights a trip through shared memory.
    """
    return _swap_axes(tl.arange(0, ROWS)[:, None], WARPS, 2).reshape(ROWS)


@triton.jit
def from_load_order(tile: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    return _swap_axes(tile, 2, WARPS)


@triton.jit
def await_earlier_mmas(TILE: tl.constexpr, CHIP: tl.constexpr) -> None:
    """Waits until the tensor cores have read the last step's decoded weights from registers.

    Triton leaves an MMA running into the next step, whose decoding then overwrites its operand
    (triton-lang/triton#9433). That gives wrong results when the tensor cores are busy.
    """
    if CHIP.has_wgmma and TILE.warps >= 4:  # Fewer warps multiply synchronously.
        tl.inline_asm_elementwise(
            "wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def _swap_axes(tile: tl.tensor, OUTER: tl.constexpr, INNER: tl.constexpr) -> tl.tensor:
    """Sees the rows as `[..., OUTER, INNER, 8]`, and swaps the two."""
    REST: tl.constexpr = tile.shape[0] // (8 * OUTER * INNER)
    parts = tile.reshape(REST, OUTER, INNER, 8, tile.shape[1])
    return parts.permute(0, 2, 1, 3, 4).reshape(tile.shape)
