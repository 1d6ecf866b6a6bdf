"""Measures AITER's kernels through `fused_moe`, each selected by a row of a real table."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pandas as pd
import torch

from moetune.kernels.backends.aiter import (
    DIALECT,
    callers,
    calls,
    dispatch,
    kernel_lists,
    keys,
    limits,
    names,
    precompile,
    rounding,
    rows,
    shipped,
)
from moetune.kernels.backends.aiter.build_locks import guard_build_locks
from moetune.kernels.backends.aiter.failures import Builds
from moetune.kernels.backends.aiter.installed import CK_LISTS, Aiter, installed_aiter
from moetune.kernels.backends.aiter.locate import require_aiter
from moetune.kernels.backends.aiter.patches.table import patched_table
from moetune.kernels.backends.aiter.space import SpaceBuilder
from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.errors import BackendUnavailable, InputError, InvalidCandidate
from moetune.kernels.harness.gpu import describe_gpu
from moetune.kernels.harness.problems import MoeProblem, Routes, problem_for
from moetune.kernels.harness.runner import Launcher, TorchRunner
from moetune.kernels.reference import MoeInputs, MoeWeights, Numerics
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape, Shape


class AiterRunner(TorchRunner):
    """AITER's runner. With the setting `patched`, it also offers what `aiter_patch` adds.

    The setting `engine` names the server whose way of calling AITER it follows.
    """

    @cached_property
    def aiter(self) -> Aiter:
        for name in keys.OVERRIDING_VARIABLES:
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
        if policy := callers.sorting_policy(self._engine):  # Times under two policies differ.
            software += f" sorting_policy={policy}"
        return replace(gpu, arch=self.aiter.gfx, cu_num=self.aiter.cu_num, software=software)

    def shipped_table(self) -> str:
        return self._shipped.to_csv(index=False, lineterminator="\n")

    def space(self, shape: Shape) -> Space:
        assert isinstance(shape, MoeShape)
        if reason := DIALECT.refusal(shape) or DIALECT.arch_refusal(shape, self.aiter.gfx):
            raise InputError(reason)
        return self._spaces.build(
            shape,
            patched=bool(self.settings.get("patched")),
            may_be_masked=bool(self.settings.get("may_be_masked")),
            may_be_clamped=bool(self.settings.get("may_be_clamped")),
        )

    def plain_weights(self, shape: Shape) -> MoeWeights:
        assert isinstance(shape, MoeShape)
        problem = MoeProblem(shape, self.torch_device)
        return calls.as_served(problem, problem.weights())

    def arrange(self, shape: Shape, weights: MoeWeights) -> MoeWeights:
        assert isinstance(shape, MoeShape)
        return calls.shuffled(self.aiter, shape, weights)

    def numerics(self, shape: Shape, candidate: Candidate) -> Numerics:
        assert isinstance(shape, MoeShape)
        return rounding.numerics(self.aiter, shape, candidate)

    def odd_token(self, shape: Shape) -> int:
        """An odd token count with the same key. A change of activation dtype may leave none."""
        assert isinstance(shape, MoeShape)
        odd = super().odd_token(shape)
        try:
            dispatch.ask_row(self.aiter, shape.with_token(odd), None)
        except InputError:
            return shape.token
        return odd

    def prepare_to_compile(self) -> None:
        """Does nothing: each compiler imports AITER, since that needs the architecture."""

    def compile(
        self, device: Device, shape: Shape, candidate: Candidate, stage: int | None = None
    ) -> None:
        """The pool compiles a stage's FlyDSL kernels. AITER builds all others as it launches."""
        assert isinstance(shape, MoeShape)
        if stage is None:
            self._launch_once(shape, candidate)
            return
        name = (candidate.kernel_name1, candidate.kernel_name2)[stage - 1]
        if names.family_of(name) in names.FLYDSL_FAMILIES:
            with precompile.without_gpu(device.arch), self._selecting(shape, candidate):
                precompile.compile_stage(self.aiter, shape, stage)

    @contextmanager
    def launcher(self, shape: Shape, candidate: Candidate) -> Iterator[Launcher]:
        assert isinstance(shape, MoeShape)
        if reason := rows.why_unfit(shape, candidate):
            raise InvalidCandidate(reason)
        self._require_listed(shape, candidate)
        self._require_right_either_way(shape, candidate)
        call = dispatch.layer_call(self.aiter, shape, callers.sorting_policy(self._engine))

        def run(weights: MoeWeights, inputs: MoeInputs, *, second_stage: bool = True) -> Any:
            answers = []

            def verified(metadata: Any) -> Any:
                answers.append(dispatch.launch_of(shape, metadata).differs_from(candidate))
                # The heuristic is whatever AITER settles on, which need not be its first answer.
                if answers[-1] and not rows.is_heuristic(candidate):
                    raise InvalidCandidate(answers[-1])
                if second_stage or metadata.stage2 is None:
                    return metadata
                skipped = _Skipped(metadata.stage2.func, **metadata.stage2.keywords)
                return replace(metadata, stage2=skipped)

            with self._builds.explaining(), dispatch.watching(self.aiter, shape, verified):
                out = call(weights, inputs)
            if not answers and not rows.is_heuristic(candidate):
                raise InvalidCandidate(dispatch.UNASKED)
            return out

        first_stage = None if rows.is_one_kernel(candidate) else partial(run, second_stage=False)
        with self._selecting(shape, candidate):
            try:
                yield Launcher(run, first_stage)
            finally:
                self.aiter.forget_tensors()

    def _launch_once(self, shape: MoeShape, candidate: Candidate) -> None:
        self._load(shape)
        inputs = problem_for(shape, self.torch_device).inputs(shape.token, Routes.EQUAL)
        with self.launcher(shape, candidate) as launcher:
            launcher.run(self._copies[0], inputs).cpu()

    def _make_cycle(self, shape: Shape) -> list[tuple[Any, Any]]:
        assert isinstance(shape, MoeShape)
        cycle, call = super()._make_cycle(shape), dispatch.layer_call(self.aiter, shape)
        for _, inputs in cycle:
            call.routes(inputs)  # An engine has its mask ready, so no graph may capture this.
        return cycle

    @contextmanager
    def _selecting(self, shape: MoeShape, candidate: Candidate) -> Iterator[None]:
        """Makes AITER read a table whose only row is `candidate`, patched if the row needs it."""
        reads_nt = candidate.use_non_temporal_load and dispatch.reads_nt(self.aiter)
        needs_patch = rows.needs_patch(candidate, reads_nt=reads_nt)
        if needs_patch and not self.settings.get("patched"):
            raise InvalidCandidate("stock AITER cannot read this from a row; it needs --patched")
        if needs_patch and limits.has_own_table(shape):
            raise InvalidCandidate("the patch does not read AITER's table for clamped SiLU")
        with (
            dispatch.one_row_table(self.aiter, shape, candidate) as table,
            patched_table(self.aiter, table) if needs_patch else self.aiter.table(table, table),
        ):
            yield

    def _require_listed(self, shape: MoeShape, candidate: Candidate) -> None:
        """Refuses a name that CK lacks, for which CK would print a line and run another kernel."""
        pair = (candidate.kernel_name1, candidate.kernel_name2)
        unknown = {name for name in pair if names.family_of(name) is names.Family.CK}
        if unknown:
            listed = kernel_lists.ck_kernels(self.aiter, shape, split=candidate.ksplit > 1)
            unknown -= {kernel.name for kernel in listed}
        # A shipped row is what runs today, whatever it is called.
        if unknown and candidate != self._spaces.shipped_candidate(shape):
            raise InvalidCandidate(f"this AITER has no kernel {min(unknown)} for the shape")

    def _require_right_either_way(self, shape: MoeShape, candidate: Candidate) -> None:
        """Holds earlier winners and `--try` rows to the limits that an unknown fact sets."""
        if not (self.settings.get("may_be_masked") or self.settings.get("may_be_clamped")):
            return
        if rows.is_heuristic(candidate) or candidate == self._spaces.shipped_candidate(shape):
            return  # The server runs this without moetune.
        if self.settings.get("may_be_masked") and rows.sorts_itself(candidate):
            raise InvalidCandidate("it takes no expert mask, and the server may have one (--ep)")
        if self.settings.get("may_be_clamped") and self._drops_clamp(shape, candidate):
            raise InvalidCandidate("it cannot clamp, and the model may (--swiglu-limit)")

    def _drops_clamp(self, shape: MoeShape, candidate: Candidate) -> bool:
        ask = partial(dispatch.ask_row, self.aiter, shape)
        return ask(None).clamps and not ask(candidate).clamps

    @property
    def _engine(self) -> str | None:
        return self.settings.get("engine")

    @cached_property
    def _shipped(self) -> pd.DataFrame:
        return shipped.merged_table(self.aiter.package, callers.own_tables(self._engine))

    @cached_property
    def _spaces(self) -> SpaceBuilder:
        return SpaceBuilder(self.aiter, self._shipped, self._engine)

    @cached_property
    def _builds(self) -> Builds:
        return Builds(self.aiter.core)


class _Skipped(partial):
    """A stage that AITER can inspect as usual, and that launches nothing."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None
