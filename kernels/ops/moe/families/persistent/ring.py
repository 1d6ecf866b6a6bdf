"""Device code: rings of buffers in shared memory, which the producer fills for the consumers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language import debug_barrier


class Ring(NamedTuple):
    """Barriers for each slot: `filled` by the producer, and `drained` by both consumers."""

    filled: Any
    drained: Any


@gluon.constexpr_function
def unswizzled(rank: int = 1) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.constexpr_function
def by_thread() -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.constexpr_function
def by_row(width: int, run: int) -> gl.BlockedLayout:
    """Rows of `width` values, of which a thread has `run` side by side."""
    return gl.BlockedLayout([1, run], [32 * run // width, width // run], [4, 1], [1, 0])


@gluon.jit
def new_ring(SLOTS: gl.constexpr, FILLERS: gl.constexpr) -> Ring:
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), FILLERS)
        mbarrier.init(drained.index(slot), 2)
    return Ring(filled, drained)


@gluon.jit
def first_turn() -> gl.tuple:
    """A place in a ring: the slot, and the parity of the laps so far."""
    return gl.to_tensor(0), gl.to_tensor(0)


@gluon.jit
def next_turn(ring: Ring, turn: gl.tuple) -> gl.tuple:
    slot, lap = turn
    wraps = slot == ring.filled.shape[0] - 1
    return gl.where(wraps, 0, slot + 1), lap ^ wraps


@gluon.jit
def await_filled(ring: Ring, turn: gl.tuple) -> None:
    mbarrier.wait(ring.filled.index(turn[0]), turn[1])


@gluon.jit
def await_drained(ring: Ring, turn: gl.tuple) -> None:
    mbarrier.wait(ring.drained.index(turn[0]), turn[1] ^ 1)


@gluon.jit
def signal(barriers: gl.shared_memory_descriptor, slot: gl.tensor) -> None:
    """One thread arrives for the warpgroup, so the others must have got here first."""
    debug_barrier()
    mbarrier.arrive(barriers.index(slot))


@gluon.jit
def await_tensor_cores(P: gl.constexpr) -> None:
    """Consumers that take turns cannot both be at the end of a step, with no MMA running."""
    if P.takes_turns:
        _meet(_barrier_ptx("sync", P.consumer))


@gluon.jit
def pass_tensor_cores(P: gl.constexpr) -> None:
    if P.takes_turns:
        _meet(_barrier_ptx("arrive", 1 - P.consumer))


@gluon.jit
def _meet(PTX: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _barrier_ptx(operation: str, consumer: int) -> str:
    # Triton numbers its own barriers from 0.
    return f"bar.{operation} {12 + consumer}, 256; // $0"
