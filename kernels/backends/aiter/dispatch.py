"""Asks AITER's dispatcher what it would launch for a row.

Its answer is read from the MOEMetadata that it returns, since its log can name kernels that
never run. Asking with a made-up row also shows which columns a version reads.
"""

import csv
import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from moetune.kernels import buckets
from moetune.kernels.backends.aiter import limits, names, rows
from moetune.kernels.backends.aiter.calls import LayerCall, hollow_call
from moetune.kernels.backends.aiter.failures import summary
from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.backends.aiter.names import Family
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.shapes import PER_1X128, MoeShape, counted

UNASKED = "this AITER serves the shape without reading tuned_fmoe.csv"
# AITER's function that resolves a whole-layer kernel's name. Its result does not keep the name.
_RESOLVER = "resolve_fused_moe_impl"
# A word in the name of each launcher, and the families of kernel names that it can run.
_LAUNCHERS = {
    "fused_moe_1stage": (Family.ASM_ONE_STAGE,),
    "asm_stage1": (Family.ASM,),
    "cktile_moe": (Family.CKTILE,),
    "ck_moe": (Family.CK,),
    "flydsl_v2": (Family.FLYDSL_V2,),
    "flydsl_stage": (Family.FLYDSL,),
    "mxfp4_a4w4": (Family.MXMOE, Family.FLYDSL_V2),
    "opus": (Family.OPUS,),
    _RESOLVER: (Family.WHOLE_LAYER,),
}
_NAME_KEYWORDS = ("kernelName", "kernelName1", "kernelName2")
# A row that any version hands to CK as it is, and that is never launched.
_PROBE_ROW = Candidate("moe_ck2stages_gemm1_probe", "moe_ck2stages_gemm2_probe", block_m=32)
_PROBE_SHAPE = MoeShape(1024, 512, 256, 4, 2)


@dataclass(frozen=True)
class Launch:
    """The dispatcher's answer for one call.

    `candidate` is the row that would say it, and `families` has each stage's, or None for one
    that moetune does not know. `misrouted` names went to a launcher that cannot run them.
    `clamps` says whether stage 1 applies the call's `swiglu_limit`.
    """

    candidate: Candidate
    families: tuple[Family | None, ...]
    misrouted: tuple[str, ...] = ()
    adds_bias: bool = False
    clamps: bool = False

    def differs_from(self, candidate: Candidate) -> str | None:
        """Why this launch is not `candidate`, if it is not."""
        if self.misrouted:
            return f"AITER hands {self.misrouted[0]} to a launcher that cannot run it"
        if _as_dispatched(self.candidate) != _as_dispatched(candidate):
            return f"AITER launches {self.candidate} instead"
        return None


class _Chosen(Exception):
    """Carries the dispatcher's answer out of `fused_moe`, before anything is launched."""


def launch_of(shape: MoeShape, metadata: Any) -> Launch:
    """Reads AITER's MOEMetadata."""
    if metadata.stage1 is None:
        whole_layer = Candidate(vars(metadata).get(_RESOLVER, ""), block_m=int(metadata.block_m))
        return Launch(whole_layer, (Family.WHOLE_LAYER,), clamps=True)
    kernel_names, launched, misrouted = ["", ""], [], []
    for index, stage in enumerate(filter(None, (metadata.stage1, metadata.stage2))):
        families = next((f for word, f in _LAUNCHERS.items() if word in stage.func.__name__), ())
        name = next((stage.keywords[key] for key in _NAME_KEYWORDS if key in stage.keywords), "")
        name = names.CKTILE_LABELS[index] if Family.CKTILE in families else str(name)
        kernel_names[index] = name
        launched.append(names.family_of(name) or next(iter(families), None))
        # An unknown name may be of a new grammar, unless it fell through to CK or to asm.
        is_new = not names.family_of(name) and families not in ((Family.CK,), (Family.ASM,))
        if families and name and not is_new and names.family_of(name) not in families:
            misrouted.append(name)
    keywords = metadata.stage1.keywords
    # Some of CK-tile's branches report the row's ksplit, and launch without it.
    is_cktile = kernel_names[0] == names.CKTILE_LABELS[0]
    ksplit = keywords.get("split_k", 1) if is_cktile else metadata.ksplit
    flags = {"run_1stage": int(bool(metadata.run_1stage))}
    flags |= {name: int(keywords.get(name, 0)) for name in ("xbf16", "flat")}
    candidate = Candidate(
        kernel_name1=kernel_names[0],
        kernel_name2=kernel_names[1],
        block_m=int(metadata.block_m),
        ksplit=int(ksplit) if ksplit > 1 else 0,
        # CK's other templates accept the flag and drop it.
        use_non_temporal_load=shape.q_type == PER_1X128 and bool(keywords.get(rows.NON_TEMPORAL)),
        params=rows.flag_params(kernel_names[0], **flags),
    )
    adds_bias = metadata.has_bias and getattr(metadata, "stage2_has_bias", True)
    clamps = _clamps(shape, launched[0], metadata.stage1.func)
    return Launch(candidate, tuple(launched), tuple(misrouted), bool(adds_bias), clamps)


def _clamps(shape: MoeShape, family: Family | None, launcher: Callable[..., Any]) -> bool:
    # These two launchers take a limit in order to raise, except for CK on FP8.
    if family is Family.ASM or (family is Family.CK and not limits.has_own_table(shape)):
        return False
    return "swiglu_limit" in inspect.signature(launcher).parameters


def has_launcher(aiter: Aiter, family: Family) -> bool:
    """Whether `aiter.fused_moe` has a function for this family's kernels."""
    words = [word for word, families in _LAUNCHERS.items() if families[0] is family]
    return any(word in name for word in words for name in vars(aiter.fmoe))


def ask(aiter: Aiter, shape: MoeShape, call: LayerCall | None = None) -> Launch:
    """What `fused_moe` would launch for `shape` with the current table. Needs no GPU.

    Raises InputError where AITER gives no answer.
    """
    call = call or layer_call(aiter, shape)

    def stop(metadata: Any) -> None:
        raise _Chosen(launch_of(shape, metadata))

    try:
        with watching(aiter, shape, stop):
            call(*hollow_call(aiter, shape))
    except _Chosen as chosen:
        return chosen.args[0]
    except MoetuneError:
        raise
    except Exception as error:  # AITER refuses with exceptions of every type.
        raise InputError(f"AITER's dispatcher fails: {summary(error)}") from error
    raise InputError(UNASKED)


def ask_row(
    aiter: Aiter, shape: MoeShape, candidate: Candidate | None, call: LayerCall | None = None
) -> Launch:
    """Like `ask`, with a table that holds only `candidate`, or with None no row."""
    with one_row_table(aiter, shape, candidate) as table, aiter.table(table, table):
        return ask(aiter, shape, call)


def layer_call(aiter: Aiter, shape: MoeShape, sorting_policy: int = 0) -> LayerCall:
    """The call that makes this AITER look up the shape's key."""
    dummy_slots = dropped_ep_slots(aiter) if shape.ep > 1 else 0
    dummy_slots -= shape.extra_routes
    if dummy_slots < 0 or (dummy_slots and shape.ep == 1):
        routes = counted(shape.routes, "route")
        reason = f"this AITER never looks up top-{shape.topk} for a call with {routes}"
        raise InputError(reason, "topk")
    return LayerCall(aiter, shape, dummy_slots, sorting_policy)


@cache
def dropped_ep_slots(aiter: Aiter) -> int:
    """What AITER subtracts from an expert-parallel call's top-k, taking it for a dummy slot."""
    shape = replace(_PROBE_SHAPE, ep=2)
    for slots in (0, 1):
        launch = ask_row(aiter, shape, _PROBE_ROW, LayerCall(aiter, shape, slots))
        if launch.candidate.kernel_name1 == _PROBE_ROW.kernel_name1:
            return slots
    raise InputError("this AITER finds no row for an expert-parallel call, with or without a slot")


@cache
def reads_nt(aiter: Aiter) -> bool:
    """Whether AITER takes CK's non-temporal flag from a row's `nt` column."""
    shape = _PROBE_SHAPE.with_quant("fp8_block").with_fp8_of(aiter.gfx)
    launch = ask_row(aiter, shape, replace(_PROBE_ROW, use_non_temporal_load=True))
    return launch.candidate.use_non_temporal_load


@contextmanager
def watching(aiter: Aiter, shape: MoeShape, see: Callable[[Any], Any]) -> Iterator[None]:
    """Passes each of the dispatcher's answers for `shape` to `see`, whose result AITER runs."""
    bind = inspect.signature(aiter.stock_dispatcher).bind
    resolved: list[str] = []

    def watched(dispatcher: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        derived = str(bind(*args, **kwargs).arguments["q_dtype_a"])
        if derived != shape.q_dtype_a:
            reason = f"this AITER looks up {derived} for {shape}, and never {shape.q_dtype_a}"
            raise InputError(reason, "q_dtype_a")
        metadata = dispatcher(*args, **kwargs)
        if resolved and metadata.stage1 is None:
            vars(metadata)[_RESOLVER] = resolved[-1]  # AITER's cache keeps it for later calls.
        return see(metadata)

    def noting(resolve: Callable[[str], Any], name: str) -> Any:
        resolved.append(name)
        return resolve(name)

    with ExitStack() as stack:
        stack.enter_context(aiter.keyed_as(shape))
        stack.enter_context(aiter.wrapped("get_2stage_cfgs", lambda real: partial(watched, real)))
        if hasattr(aiter.fmoe, _RESOLVER):
            stack.enter_context(aiter.wrapped(_RESOLVER, lambda real: partial(noting, real)))
        yield


@contextmanager
def one_row_table(aiter: Aiter, shape: MoeShape, candidate: Candidate | None) -> Iterator[Path]:
    """A table that holds only `candidate`. For the heuristic, or None, it holds no row.

    A clamped shape's row has its tag, so the file can stand for both of AITER's tables.
    """
    cells = rows.dispatch_cells(shape, candidate or Candidate(), aiter.gfx, aiter.cu_num)
    cells["token"] = str(buckets.round_up(shape.token))
    with tempfile.NamedTemporaryFile("w", suffix=".csv", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(cells))
        writer.writeheader()
        if candidate is not None and not rows.is_heuristic(candidate):
            writer.writerow(cells)
        file.flush()
        yield Path(file.name)


def _as_dispatched(candidate: Candidate) -> Candidate:
    """The candidate without what the dispatcher cannot show: labels, marks and a ksplit of 1."""
    flags = rows.one_stage_flags(candidate)
    name1, name2 = (
        label if names.family_of(name) is Family.CKTILE else name
        for name, label in zip(
            (candidate.kernel_name1, candidate.kernel_name2), names.CKTILE_LABELS, strict=True
        )
    )
    return replace(
        candidate,
        kernel_name1=name1,
        kernel_name2="" if rows.is_one_kernel(candidate) else name2,
        ksplit=candidate.ksplit if candidate.ksplit > 1 else 0,
        params=tuple(flags.items()),
    )
