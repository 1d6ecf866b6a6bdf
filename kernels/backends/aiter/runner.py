"""Measures AITER's kernels through `fused_moe`, each selected by a row of a real table."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from moetune.kernels import aiter_patch, buckets
from moetune.kernels.backends.aiter import (
    calls,
    catalog,
    dispatch,
    names,
    pairing,
    rounding,
    rows,
    shipped,
)
from moetune.kernels.backends.aiter.build_locks import guard_build_locks
from moetune.kernels.backends.aiter.installed import CK_LISTS, Aiter, installed_aiter
from moetune.kernels.backends.aiter.locate import require_aiter
from moetune.kernels.candidates import Candidate, Group, Space, frozen_params
from moetune.kernels.errors import BackendUnavailable, InputError, InvalidCandidate, MoetuneError
from moetune.kernels.harness.gpu import describe_gpu
from moetune.kernels.harness.problems import Routing, problem_for
from moetune.kernels.harness.runner import Launcher, TorchRunner
from moetune.kernels.reference import MoeInputs, MoeWeights, Numerics
from moetune.kernels.results import Device
from moetune.kernels.shapes import FP4, SWIGLU, MoeShape, Shape
from moetune.kernels.table import TableRow

# Each of these makes AITER tune by itself, ignore rows, or bend its heuristic.
UNSET_VARIABLES = ("AITER_ONLINE_TUNE", "AITER_BYPASS_TUNE_CONFIG", "AITER_KSPLIT", "AITER_USE_NT")


class AiterRunner(TorchRunner):
    """With the setting `patched`, it also offers what `aiter_patch` can launch."""

    @cached_property
    def aiter(self) -> Aiter:
        for name in UNSET_VARIABLES:
            os.environ.pop(name, None)
        guard_build_locks(require_aiter())
        aiter = installed_aiter()
        if aiter.source_module(CK_LISTS) is None:
            raise BackendUnavailable(f"AITER lacks {CK_LISTS} in {aiter.core.AITER_CSRC_DIR}")
        # The dispatcher logs every question that is put to it.
        logging.getLogger("aiter").addFilter(lambda record: record.module != "fused_moe")
        return aiter

    def gpu(self) -> Device:
        if not torch.version.hip:
            reason = f"AITER is installed, but torch {torch.__version__} is not built for ROCm"
            raise BackendUnavailable(reason)
        return describe_gpu()

    def device(self) -> Device:
        gpu = self.gpu()
        # Rows are looked up by AITER's own idea of the device, which CU_NUM can change.
        software = f"{gpu.software} {self.aiter.software()}"
        return replace(gpu, arch=self.aiter.gfx, cu_num=self.aiter.cu_num, software=software)

    def shipped_table(self) -> str:
        return self._shipped_text

    def space(self, shape: Shape) -> Space:
        assert isinstance(shape, MoeShape)
        self._require_tunable(shape)
        heuristic = self._ask(shape, None)
        # gpt-oss has biases, and some launchers drop them without a word.
        needs_bias = shape.act_type == SWIGLU and heuristic.adds_bias
        groups = [
            group
            for group in pairing.stock_groups(self.aiter, shape)
            if self._is_honoured(shape, group, needs_bias)
        ]
        starts = shipped.starts(self._shipped_rows, shape, groups)
        if self.settings.get("patched"):
            groups += pairing.patched_groups(self.aiter, shape, groups)
        marked = frozen_params({**dict(heuristic.candidate.params), rows.HEURISTIC: True})
        default = replace(heuristic.candidate, params=marked)
        today = self._shipped_launch(shape)
        return Space(
            tuple(groups), default, None if today == heuristic.candidate else today, starts
        )

    def arrange(self, shape: Shape, weights: MoeWeights) -> MoeWeights:
        assert isinstance(shape, MoeShape)
        return calls.shuffled(self.aiter, shape, weights)

    def numerics(self, shape: Shape, candidate: Candidate) -> Numerics:
        assert isinstance(shape, MoeShape)
        return rounding.numerics(self.aiter, shape, candidate)

    def odd_token(self, shape: Shape) -> int:
        """Where the activations' dtype changes at a fixed token count, a key may have no other."""
        assert isinstance(shape, MoeShape)
        odd = super().odd_token(shape)
        try:
            self._ask(shape.with_token(odd), None)
        except InputError:
            return shape.token
        return odd

    def compile(self, device: Device, shape: Shape, candidate: Candidate) -> None:
        """AITER builds what a call needs during that call, so this one launches."""
        self._load(shape)
        inputs = problem_for(shape, self.torch_device).inputs(shape.token, Routing.EQUAL)
        with self.launcher(shape, candidate) as launcher:
            launcher.run(self._copies[0], inputs).cpu()

    @contextmanager
    def launcher(self, shape: Shape, candidate: Candidate) -> Iterator[Launcher]:
        assert isinstance(shape, MoeShape)
        self._require_listed(shape, candidate)
        call = calls.LayerCall(self.aiter, shape)

        def verified(metadata: Any) -> Any:
            if difference := dispatch.launch_of(shape, metadata).differs_from(candidate):
                raise InvalidCandidate(difference)
            return metadata

        def first_stage(metadata: Any) -> Any:
            stage2 = verified(metadata).stage2
            return replace(metadata, stage2=_Skipped(stage2.func, **stage2.keywords))

        def run(see: Callable[[Any], Any], weights: MoeWeights, inputs: MoeInputs) -> Any:
            with _invalid_if_aiter_refuses(), dispatch.watching(self.aiter, shape, see):
                return call(weights, inputs)

        one_stage = rows.one_stage_flags(candidate)["run_1stage"]
        with (
            dispatch.one_row_table(self.aiter, shape, candidate) as table,
            self._reading(table, candidate),
        ):
            yield Launcher(
                partial(run, verified), None if one_stage else partial(run, first_stage)
            )

    def _make_cycle(self, shape: Shape) -> list[tuple[Any, Any]]:
        assert isinstance(shape, MoeShape)
        cycle, call = super()._make_cycle(shape), calls.LayerCall(self.aiter, shape)
        for _, inputs in cycle:
            call.routes(inputs)  # an engine has its mask ready, so no graph may capture this
        return cycle

    def _reading(self, table: Path, candidate: Candidate) -> AbstractContextManager[Any]:
        if not rows.needs_patch(candidate):
            return self.aiter.table(table)
        if not self.settings.get("patched"):
            raise InvalidCandidate("stock AITER cannot read this from a row; it needs --patched")
        return aiter_patch.apply(table)

    def _ask(self, shape: MoeShape, candidate: Candidate | None) -> dispatch.Launch:
        with (
            dispatch.one_row_table(self.aiter, shape, candidate) as table,
            self.aiter.table(table),
        ):
            return dispatch.ask(self.aiter, shape)

    def _is_honoured(self, shape: MoeShape, group: Group, needs_bias: bool) -> bool:
        """The dispatcher branches on families, so one member speaks for its group."""
        sample = next(iter(group))
        launch = self._ask(shape, sample)
        return not launch.differs_from(sample) and (launch.adds_bias or not needs_bias)

    def _require_tunable(self, shape: MoeShape) -> None:
        if not shape.use_g1u1:
            raise InputError("AITER has no named kernels for an ungated layer, so no row to tune")
        if shape.q_dtype_a == FP4 and self.aiter.gfx == "gfx942":
            raise InputError("gfx942 has no matrix instruction for MXFP4 activations")
        if (bucket := self.aiter.fmoe.get_padded_M(shape.token)) != buckets.round_up(shape.token):
            raise InputError(f"this AITER serves {shape.token} tokens from the row for {bucket}")

    def _require_listed(self, shape: MoeShape, candidate: Candidate) -> None:
        """Given a name that it lacks, CK only prints a line and runs another kernel."""
        pair = (candidate.kernel_name1, candidate.kernel_name2)
        unknown = {name for name in pair if names.family_of(name) is names.Family.CK}
        if unknown:
            listed = catalog.ck_kernels(self.aiter, shape, split=candidate.ksplit > 1)
            unknown -= {kernel.name for kernel in listed}
        # A shipped row is what runs today, whatever it is called.
        if unknown and candidate != self._shipped_launch(shape):
            raise InvalidCandidate(f"this AITER has no kernel {min(unknown)} for the shape")

    def _shipped_launch(self, shape: MoeShape) -> Candidate | None:
        """What the shipped tables make AITER launch, which need not be what their row says."""
        with tempfile.NamedTemporaryFile("w", suffix=".csv", encoding="utf-8") as file:
            file.write(self._shipped_text)
            file.flush()
            try:
                with self.aiter.table(Path(file.name)), _invalid_if_aiter_refuses():
                    return dispatch.ask(self.aiter, shape).candidate
            except InvalidCandidate:
                return None

    @cached_property
    def _shipped_frame(self) -> pd.DataFrame:
        return shipped.merged_table(self.aiter.package)

    @cached_property
    def _shipped_text(self) -> str:
        return self._shipped_frame.to_csv(index=False, lineterminator="\n")

    @cached_property
    def _shipped_rows(self) -> list[TableRow]:
        return shipped.rows_for(self._shipped_frame, self.aiter.cu_num)


class _Skipped(partial):
    """A stage that AITER can inspect as usual, and that launches nothing."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None


@contextmanager
def _invalid_if_aiter_refuses() -> Iterator[None]:
    """AITER refuses with exceptions of every type. Only trouble on the device is a crash."""
    try:
        yield
    except (MoetuneError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        if "HIP error" in str(error):
            raise
        raise InvalidCandidate(f"{type(error).__name__}: {str(error).strip()[-400:]}") from error
