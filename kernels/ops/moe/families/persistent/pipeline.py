"""Device code: the barriers by which the producer hands a ring of buffers to the consumers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language import debug_barrier


class Pipeline(NamedTuple):
    """Two barriers for each slot. The producer signals `full`, and both consumers `empty`."""

    full: Any
    empty: Any


class PipelineState(NamedTuple):
    """A place in a pipeline: the slot, and a bit that flips each time that the ring wraps."""

    index: Any
    phase: Any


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
def new_pipeline(SLOTS: gl.constexpr, PRODUCERS: gl.constexpr) -> Pipeline:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), PRODUCERS)
        mbarrier.init(empty.index(slot), 2)
    return Pipeline(full, empty)


@gluon.jit
def initial_state() -> PipelineState:
    return PipelineState(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def advance(pipeline: Pipeline, state: PipelineState) -> PipelineState:
    wraps = state.index == pipeline.full.shape[0] - 1
    return PipelineState(gl.where(wraps, 0, state.index + 1), state.phase ^ wraps)


@gluon.jit
def await_full(pipeline: Pipeline, state: PipelineState) -> None:
    mbarrier.wait(pipeline.full.index(state.index), state.phase)


@gluon.jit
def await_empty(pipeline: Pipeline, state: PipelineState) -> None:
    mbarrier.wait(pipeline.empty.index(state.index), state.phase ^ 1)


@gluon.jit
def signal(barriers: gl.shared_memory_descriptor, slot: gl.tensor) -> None:
    """Arrives at a barrier. One thread does so for the warpgroup, once all have got here."""
    debug_barrier()
    mbarrier.arrive(barriers.index(slot))


@gluon.jit
def await_tensor_cores(P: gl.constexpr) -> None:
    """Ping-pong schedule: waits until the other warpgroup has issued its MMAs.

    The two then never end a step together, so the tensor cores never idle.
    """
    if P.is_ping_pong:
        _meet(_barrier_ptx("sync", P.consumer))


@gluon.jit
def pass_tensor_cores(P: gl.constexpr) -> None:
    if P.is_ping_pong:
        _meet(_barrier_ptx("arrive", 1 - P.consumer))


@gluon.jit
def _meet(PTX: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _barrier_ptx(operation: str, consumer: int) -> str:
    # Triton numbers its own barriers from 0.
    return f"bar.{operation} {12 + consumer}, 256; // $0"
