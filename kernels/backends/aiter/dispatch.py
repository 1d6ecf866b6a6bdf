"""What AITER's dispatcher makes of a row. Its log can name kernels that never run."""

import csv
import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from moetune.kernels import buckets
from moetune.kernels.backends.aiter import names, rows
from moetune.kernels.backends.aiter.calls import LayerCall, hollow_call
from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.backends.aiter.names import Family
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import PER_1X128, MoeShape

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
}
_NAME_KEYWORDS = ("kernelName", "kernelName1", "kernelName2")


@dataclass(frozen=True)
class Launch:
    """`candidate` is the row that would say this. `misrouted` names have the wrong launcher."""

    candidate: Candidate
    misrouted: tuple[str, ...]
    adds_bias: bool

    def differs_from(self, candidate: Candidate) -> str | None:
        """Why this launch is not `candidate`, if it is not."""
        if self.misrouted:
            return f"AITER hands {self.misrouted[0]} to a launcher that cannot run it"
        if _essence(self.candidate) != _essence(candidate):
            return f"AITER launches {self.candidate} instead"
        return None


class _Chosen(Exception):
    """The dispatcher has answered, and nothing has been launched yet."""


def launch_of(shape: MoeShape, metadata: Any) -> Launch:
    """Reads AITER's MOEMetadata."""
    kernel_names, misrouted = ["", ""], []
    for index, stage in enumerate(filter(None, (metadata.stage1, metadata.stage2))):
        families = next((f for word, f in _LAUNCHERS.items() if word in stage.func.__name__), ())
        name = next((stage.keywords[key] for key in _NAME_KEYWORDS if key in stage.keywords), "")
        name = names.CKTILE_LABELS[index] if Family.CKTILE in families else str(name)
        kernel_names[index] = name
        if families and name and names.family_of(name) not in families:
            misrouted.append(name)
    keywords = metadata.stage1.keywords
    # Some of CK-tile's branches report the row's ksplit, and launch without it.
    is_cktile = kernel_names[0] == names.CKTILE_LABELS[0]
    ksplit = keywords.get("split_k", 1) if is_cktile else metadata.ksplit
    flags = {"run_1stage": int(bool(metadata.run_1stage))}
    flags |= {name: int(keywords.get(name, 0)) for name in ("xbf16", "flat")}
    candidate = Candidate(
        kernel_names[0],
        kernel_names[1],
        int(metadata.block_m),
        int(ksplit) if ksplit > 1 else 0,
        # CK's other templates accept the flag and drop it.
        shape.q_type == PER_1X128 and bool(keywords.get("use_non_temporal_load")),
        rows.flag_params(kernel_names[0], **flags),
    )
    adds_bias = metadata.has_bias and getattr(metadata, "stage2_has_bias", True)
    return Launch(candidate, tuple(misrouted), bool(adds_bias))


def ask(aiter: Aiter, shape: MoeShape) -> Launch:
    """What `fused_moe` would launch for `shape` with the current table. Needs no GPU."""
    answers = []

    def stop(metadata: Any) -> None:
        answers.append(launch_of(shape, metadata))
        raise _Chosen

    try:
        with watching(aiter, shape, stop):
            LayerCall(aiter, shape)(*hollow_call(shape))
    except _Chosen:
        return answers[0]
    raise InputError("this AITER serves the shape without reading tuned_fmoe.csv")


@contextmanager
def watching(aiter: Aiter, shape: MoeShape, see: Callable[[Any], Any]) -> Iterator[None]:
    """Calls on `shape` look up its own key, and run what `see` makes of the answer."""
    bind = inspect.signature(aiter.stock_dispatcher).bind

    def watched(dispatcher: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        derived = str(bind(*args, **kwargs).arguments["q_dtype_a"])
        if derived != shape.q_dtype_a:
            reason = f"this AITER looks up {derived} for {shape}, and never {shape.q_dtype_a}"
            raise InputError(reason, "q_dtype_a")
        return see(dispatcher(*args, **kwargs))

    with (
        aiter.keyed_as(shape),
        aiter.wrapped("get_2stage_cfgs", lambda dispatcher: partial(watched, dispatcher)),
    ):
        yield


@contextmanager
def one_row_table(aiter: Aiter, shape: MoeShape, candidate: Candidate | None) -> Iterator[Path]:
    """A table that holds only `candidate`. For the heuristic, or None, it holds no row."""
    cells = rows.dispatch_cells(shape, candidate or Candidate(), aiter.gfx, aiter.cu_num)
    cells["token"] = str(buckets.round_up(shape.token))
    with tempfile.NamedTemporaryFile("w", suffix=".csv", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(cells))
        writer.writeheader()
        if candidate is not None and not rows.is_heuristic(candidate):
            writer.writerow(cells)
        file.flush()
        yield Path(file.name)


def _essence(candidate: Candidate) -> Candidate:
    """The candidate less what no dispatch shows: labels, marks and a ksplit of 1."""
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
        kernel_name2="" if flags["run_1stage"] else name2,
        ksplit=candidate.ksplit if candidate.ksplit > 1 else 0,
        params=tuple(flags.items()),
    )
