"""A shape's search space: the listed kernels that the dispatcher honours, and the baselines."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from moetune.kernels import buckets
from moetune.kernels.backends.aiter import dispatch, kernel_lists, keys, pairing, rows, shipped
from moetune.kernels.backends.aiter.dispatch import Launch
from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.candidates import Candidate, Group, Space, frozen_params
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP4, SWIGLU, MoeShape, counted


class SpaceBuilder:
    """Makes spaces for one AITER, whose merged tables are `shipped_table`."""

    def __init__(self, aiter: Aiter, shipped_table: pd.DataFrame) -> None:
        self._aiter, self._table = aiter, shipped_table
        self._rows = shipped.rows_for(shipped_table, aiter.cu_num)

    def build(self, shape: MoeShape, *, patched: bool) -> Space:
        """The shape's space. Raises InputError for a key that this AITER never looks up."""
        aiter = self._aiter
        if (bucket := aiter.fmoe.get_padded_M(shape.token)) != buckets.round_up(shape.token):
            tokens = counted(shape.token, "token")
            raise InputError(f"this AITER serves {tokens} from the row for {bucket}")
        heuristic = dispatch.ask_row(aiter, shape, None)
        kernels, warnings = kernel_lists.kernels_for(aiter, shape)
        try:
            today = self._shipped_launch(shape)
        except InputError as error:
            warnings.append(f"AITER's shipped row for {shape} is no baseline: {error}")
            today = heuristic
        # gpt-oss has biases, and some launchers drop them without a word. A model whose shipped
        # row drops them has none, and no launcher adds any for a row of MXFP8 weights.
        may_have_bias = shape.act_type == SWIGLU and shape.q_dtype_w == FP4
        needs_bias = may_have_bias and heuristic.adds_bias and today.adds_bias
        is_honoured = partial(self._is_honoured, shape, needs_bias, warnings)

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
        warnings += self._surprises(shape)

        if patched:
            groups += pairing.patched_groups(aiter, shape, kernels, groups)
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
        """What the shipped tables make AITER launch, which need not be what their row says."""
        # AITER parses the whole file at each question, so other layers' rows are left out.
        layer = self._table[pd.to_numeric(self._table["expert"], "coerce") == shape.expert]
        # AITER would read a column of nothing but placeholders as numbers, and fail to fill it.
        unused = [name for name in ("gfx", rows.TAG) if set(layer[name]) <= {"", "0"}]
        layer = layer.drop(columns=unused)
        with tempfile.NamedTemporaryFile("w", suffix=".csv", encoding="utf-8") as file:
            layer.to_csv(file.name, index=False)
            with self._aiter.table(Path(file.name)):
                return dispatch.ask(self._aiter, shape)

    def _is_honoured(
        self, shape: MoeShape, needs_bias: bool, warnings: list[str], candidate: Candidate
    ) -> bool:
        try:
            launch = dispatch.ask_row(self._aiter, shape, candidate)
        except InputError as error:
            warnings.append(f"some of AITER's {shape.quant} kernels are not tuned: {error}")
            return False
        return not launch.differs_from(candidate) and (launch.adds_bias or not needs_bias)

    def _surprises(self, shape: MoeShape) -> Iterator[str]:
        if self._table.empty:
            yield (
                f"found no tuned_fmoe.csv in {self._aiter.package / 'configs'}, so AITER's own "
                "rows are neither raced nor exported"
            )
        if shape.ep > 1 and keys.drops_ep_slot() != bool(dispatch.dropped_ep_slots(self._aiter)):
            yield (
                "this AITER counts an expert-parallel call's top-k in a way that moetune did not "
                "foresee, so keys made from a model may be one off: sweep the server's log instead"
            )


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
