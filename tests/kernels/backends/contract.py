"""What every backend promises.

A backend's tests subclass `BackendContract` and supply two fixtures: `runner`, and `shape`,
a small shape that it can tune. `DialectContract` alone needs no runner.
"""

import math
import pickle
import random
import subprocess
import sys

import pytest

from moetune.kernels import backends
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate, WrongResult
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.kernels.specs import FORMATS

TOKENS = (1, 2, 3, 24, 100, 4096, 5000, 40_000, 200_000)
LAYER = MoeShape(1, 2048, 768, 128, 8)


class DialectContract:
    backend: str

    @pytest.fixture
    def dialect(self):
        return backends.dialect(self.backend)

    def test_the_dialect_is_registered_under_its_name(self, dialect):
        assert dialect.name == self.backend
        assert set(dialect.quants) <= set(FORMATS)

    def test_the_dialect_imports_no_torch(self):
        script = (
            "import sys; from moetune.kernels.backends import dialect;"
            f"dialect({self.backend!r}); sys.exit('torch' in sys.modules)"
        )
        assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0

    def test_a_call_is_served_by_the_bucket_tuned_for_it(self, dialect):
        tuned = {dialect.bucket(token) for token in TOKENS}
        for token in TOKENS:
            assert dialect.serving_bucket(token, tuned) == dialect.bucket(token)
            assert dialect.serving_bucket(token, ()) is None

    def test_the_default_token_counts_are_buckets(self, dialect):
        assert tuple(map(dialect.bucket, dialect.default_tokens)) == dialect.default_tokens

    @pytest.mark.parametrize("arch", [None, "sm_90", "gfx942", "gfx950"])
    def test_an_engine_shape_is_its_own_engine_shape(self, dialect, arch):
        for quant in dialect.quants:
            for token in TOKENS:
                key = dialect.engine_shape(LAYER.with_quant(quant).with_token(token), arch)
                assert dialect.engine_shape(key, arch) == key

    def test_a_refusal_names_what_is_lacking(self, dialect):
        for quant in set(FORMATS) - set(dialect.quants):
            assert quant in dialect.refusal(LAYER.with_quant(quant))
        if "router" not in dialect.kinds:
            assert "router" in dialect.refusal(RouterShape(1, 64, 8))


class BackendContract(DialectContract):
    sample_size = 3  # of the candidates that are run, beside the baselines

    @pytest.fixture
    def space(self, runner, shape):
        return runner.space(shape)

    def test_the_dialect_accepts_the_shape(self, dialect, runner, shape):
        assert dialect.refusal(dialect.engine_shape(shape, runner.device().arch)) is None

    def test_the_device_is_described_in_plain_data(self, runner):
        device = runner.device()
        assert all([device.arch, device.name, device.software])
        assert pickle.loads(pickle.dumps(device)) == runner.device()

    def test_the_space_is_plain_data_and_stays_the_same(self, runner, shape, space):
        assert len(space) > 1
        assert pickle.loads(pickle.dumps(space)) == runner.space(shape)

    def test_no_candidate_is_listed_twice(self, space):
        assert len(set(space)) == len(space)

    def test_options_have_finite_features(self, space):
        stages = {stage for group in space.groups for stage in group.stages}
        assert all(len(group.stages) in (1, 2) and len(group) for group in space.groups)
        assert all(
            math.isfinite(value)
            for stage in stages
            for option in stage
            for value in option.features.values()
        )

    def test_candidates_survive_their_columns(self, space):
        for candidate in self._sample(space):
            assert Candidate.from_columns(candidate.columns()) == candidate

    def test_the_default_passes_a_winners_checks(self, runner, shape, space):
        runner.compile(runner.device(), shape, space.default)
        error = runner.check(shape, space.default, thorough=True)
        assert error is None or 0 <= error <= 0.05

    def test_a_candidate_is_right_and_timed_or_else_invalid(self, runner, shape, space):
        timed = []
        for candidate in self._sample(space):
            try:
                runner.check(shape, candidate)
            except InvalidCandidate:
                continue
            timed.append(runner.time(shape, candidate, 2))
        assert timed
        for timings in timed:
            assert len(timings) == 2
            assert all(0 < timing.us < math.inf for timing in timings)

    def test_a_foreign_candidate_is_turned_down_and_does_no_harm(self, runner, shape, space):
        with pytest.raises((InvalidCandidate, WrongResult)):
            runner.check(shape, Candidate("no_such_kernel", "no_such_kernel", block_m=32))
        runner.check(shape, space.default)

    def test_more_tokens_need_no_less_memory(self, runner, shape):
        larger = shape.with_token(4 * shape.token)
        assert 0 <= runner.memory_needed(shape) <= runner.memory_needed(larger)

    def _sample(self, space):
        chance = random.Random(0)
        groups = chance.choices(space.groups, k=self.sample_size)
        drawn = [group.candidate(*map(chance.choice, group.stages)) for group in groups]
        return [*filter(None, [space.default, space.shipped]), *drawn]
