"""A shape's search space: the listed kernels that the dispatcher honours, and the baselines."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from moetune.kernels import buckets
from moetune.kernels.backends.aiter import (
    callers,
    calls,
    dispatch,
    kernel_lists,
    keys,
    pairing,
    rows,
    shipped,
)
from moetune.kernels.backends.aiter.dispatch import Launch
from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.backends.aiter.kernel_lists import Kernel
from moetune.kernels.backends.aiter.names import Family
from moetune.kernels.candidates import Candidate, Group, Space, frozen_params
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP4, SWIGLU, MoeShape, counted


class SpaceBuilder:
    """Makes spaces for one AITER, whose merged tables are `shipped_table`, under an engine."""

    def __init__(
        self, aiter: Aiter, shipped_table: pd.DataFrame, engine: str | None = None
    ) -> None:
        self._aiter, self._table, self._engine = aiter, shipped_table, engine
        self._rows = shipped.rows_for(shipped_table, aiter.cu_num)

    def build(
        self,
        shape: MoeShape,
        *,
        patched: bool,
        may_be_masked: bool = False,
        may_be_clamped: bool = False,
    ) -> Space:
        """The shape's space. Raises InputError for a key that this AITER never looks up.

        A key from a log shows neither expert parallelism nor a clamp. If the server may have
        one, no kernel is offered that would then be wrong.
        """
        aiter = self._aiter
        if (bucket := aiter.fmoe.get_padded_M(shape.token)) != buckets.round_up(shape.token):
            tokens = counted(shape.token, "token")
            raise InputError(f"this AITER serves {tokens} from the row for {bucket}")
        heuristic = dispatch.ask_row(aiter, shape, None)
        if shape.swiglu_limit and not heuristic.clamps:
            raise InputError(_why_unclamped(shape, heuristic))
        kernels, warnings = kernel_lists.kernels_for(aiter, shape)
        try:
            today = self._shipped_launch(shape)
        except InputError as error:
            warnings.append(f"AITER's shipped row for {shape} is no baseline: {error}")
            today = heuristic
        # Some launchers drop biases without a word. A model other than gpt-oss may have them too,
        # unless its shipped row drops them. No launcher adds any for a row of MXFP8 weights.
        may_have_bias = shape.act_type == SWIGLU and shape.q_dtype_w == FP4 and today.adds_bias
        needs_bias = heuristic.adds_bias and (may_have_bias or callers.has_biases(shape))
        needs_clamp = heuristic.clamps and (shape.swiglu_limit > 0 or may_be_clamped)

        def is_honoured(candidate: Candidate) -> bool:
            lacks_mask = may_be_masked and rows.sorts_itself(candidate)
            if lacks_mask or rows.why_unfit(shape, candidate):
                return False
            try:
                launch = dispatch.ask_row(aiter, shape, candidate)
            except InputError as error:
                warnings.append(f"some of AITER's {shape.quant} kernels are not tuned: {error}")
                return False
            is_whole = (launch.adds_bias or not needs_bias) and (launch.clamps or not needs_clamp)
            return is_whole and not launch.differs_from(candidate)

        groups = []
        for group in pairing.stock_groups(aiter, shape, kernels):
            if len(group.stages) == 1:  # Each of these rows has flags of its own.
                kept = tuple(o for o in group.stages[0] if is_honoured(group.candidate(o)))
                groups += [replace(group, stages=(kept,))] if kept else []
            elif is_honoured(next(iter(group))):  # The dispatcher branches on families.
                groups.append(group)
        starts = shipped.starts(self._rows, shape, groups, is_honoured)

        warnings += _untuned_families(shape, groups, "heuristic", heuristic)
        if today != heuristic:
            warnings += _untuned_families(shape, groups, "shipped row", today)
        warnings += self._surprises(shape, kernels)
        warnings += callers.untimed_paths(self._engine, shape, aiter.gfx)

        if patched:
            policy = callers.sorting_policy(self._engine)
            groups += pairing.patched_groups(aiter, shape, kernels, groups, policy)
        marked = frozen_params({**dict(heuristic.candidate.params), rows.HEURISTIC: True})
        return Space(
            tuple(groups),
            default=replace(heuristic.candidate, params=marked),
            shipped=None if today.candidate == heuristic.candidate else today.candidate,
            starts=starts,
            warnings=tuple(dict.fromkeys(warnings)),
        )

    def shipped_candidate(self, shape: MoeShape) -> Candidate | None:
        try:
            return self._shipped_launch(shape).candidate
        except InputError:
            return None

    def _shipped_launch(self, shape: MoeShape) -> Launch:
        """What the shipped tables make AITER launch, which need not be what their row says.

        Raises InputError if that fails, or cannot compute the layer.
        """
        # AITER parses the whole file at each question, so other layers' rows are left out.
        layer = self._table[pd.to_numeric(self._table["expert"], "coerce") == shape.expert]
        is_clamped = shipped.is_for_limit_table(layer)
        with tempfile.TemporaryDirectory() as folder:
            ordinary, clamped = Path(folder, "ordinary.csv"), Path(folder, "clamped.csv")
            _write_table(layer[~is_clamped], ordinary)
            _write_table(layer[is_clamped], clamped)
            with self._aiter.table(ordinary, clamped):
                launch = dispatch.ask(self._aiter, shape)
        if shape.swiglu_limit and not launch.clamps:
            raise InputError(f"its {_first_family(launch)} kernel drops the clamp")
        if shape.ep > 1 and rows.sorts_itself(launch.candidate):
            raise InputError(f"its {_first_family(launch)} kernel takes no expert mask")
        return launch

    def _surprises(self, shape: MoeShape, kernels: Sequence[Kernel]) -> Iterator[str]:
        if self._table.empty:
            yield (
                f"found no tuned_fmoe.csv in {self._aiter.package / 'configs'}, so AITER's own "
                "rows are neither raced nor exported"
            )
        if calls.static_scale(shape) and any(k.family is Family.WHOLE_LAYER for k in kernels):
            yield (
                "fp8_tensor is tuned with static activation scales, as most checkpoints have, and "
                "with those AITER runs no whole-layer kernel. A model with dynamic scales may be "
                "faster on a shipped one, so confirm this table with `moetune bench`"
            )
        if shape.ep > 1 and keys.drops_ep_slot() != bool(dispatch.dropped_ep_slots(self._aiter)):
            yield (
                "this AITER counts an expert-parallel call's top-k in a way that moetune did not "
                "foresee, so keys made from a model may be one off: sweep the server's log instead"
            )


def _write_table(table: pd.DataFrame, path: Path) -> None:
    # AITER would read a column of nothing but placeholders as numbers, and fail to fill it.
    unused = [name for name in ("gfx", rows.TAG) if set(table[name]) <= {"", "0"}]
    table.drop(columns=unused).to_csv(path, index=False)


def _why_unclamped(shape: MoeShape, heuristic: Launch) -> str:
    reason = (
        f"this AITER cannot apply swiglu_limit={shape.swiglu_limit:g} to {shape.quant}: its "
        f"heuristic runs {_first_family(heuristic)} kernels, which drop the clamp"
    )
    if shape.quant == "mxfp4_w" and shape.gate_mode == "interleave":
        return f"{reason}. Sweep and serve with {keys.FP8_BOUND}=0, for FP8 activations"
    is_newer = shape.quant == "bf16" or shape.format.weights == "fp8"
    return f"{reason}. That needs AITER v0.1.30" if is_newer else reason


def _first_family(launch: Launch) -> str:
    return launch.families[0].value if launch.families[0] else "unknown"


def _untuned_families(
    shape: MoeShape, groups: Sequence[Group], source: str, launch: Launch
) -> Iterator[str]:
    """Warns of each family that a baseline launches, and of which the space has no kernel."""
    untuned = defaultdict(list)
    for stage, family in enumerate(launch.families):
        tuned = {g.family.split("+")[-stage] for g in groups if len(g.stages) > stage}
        if family is None or family.value not in tuned:
            untuned[family.value if family else "unknown"].append(stage + 1)
    for name, stages in untuned.items():
        where = f"stage {stages[0]}" if len(stages) == 1 else "both stages"
        yield (
            f"AITER's {source} for {shape.quant} runs {name} kernels in {where}, "
            "and the search has none of those to try"
        )
