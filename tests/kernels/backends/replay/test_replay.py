import gzip
import subprocess
import sys

import pytest

from moetune.kernels.backends.replay.landscape import read_landscape, replay_inputs
from moetune.kernels.backends.replay.runner import ReplayRunner, candidate_of, config_of
from moetune.kernels.errors import InputError, InvalidCandidate
from moetune.kernels.shapes import MoeShape
from tests.kernels.backends.contract import BackendContract
from tests.tuner.search.driver import tune
from tests.tuner.search.recorded import LANDSCAPES

HEADER = (
    "token,model_dim,inter_dim,expert,topk,quant,BLOCK_SIZE_M,BLOCK_SIZE_N,BLOCK_SIZE_K,"
    "GROUP_SIZE_M,num_warps,num_stages,is_default,compile_s,us1,us2"
)
DEFAULT, FAST, BROKEN, HUGE = CONFIGS = (
    (16, 64, 128, 1, 4, 4),
    (16, 32, 64, 1, 4, 3),
    (32, 32, 64, 1, 8, 2),
    (256, 256, 256, 1, 8, 5),
)
SHAPE = MoeShape(8, 512, 256, 16, 2)


def row(config, us1, us2, token=8, default=None):
    is_default = int(config == DEFAULT) if default is None else default
    return ",".join(map(str, [token, 512, 256, 16, 2, "bf16", *config, is_default, 1, us1, us2]))


ROWS = (
    row(DEFAULT, "30 31 32", "10 20"),
    row(FAST, "20", "9"),
    row(BROKEN, "", ""),
    row(HUGE, "", ""),
)


@pytest.fixture
def write(tmp_path):
    def write(*rows, header=HEADER, name="layer.csv.gz"):
        path = tmp_path / name
        path.write_bytes(gzip.compress("\n".join([header, *rows]).encode()))
        return path

    return write


def runner_of(*paths):
    return ReplayRunner(replay_inputs(paths)[1])


class TestReplay(BackendContract):
    backend = "replay"
    sample_size = 10

    @pytest.fixture
    def runner(self, write):
        return runner_of(write(*ROWS))

    @pytest.fixture
    def shape(self):
        return SHAPE

    def test_timings_cycle_through_the_samples(self, runner):
        timings = [t for count in (1, 3) for t in runner.time(SHAPE, candidate_of(DEFAULT), count)]
        assert [timing.stage_us for timing in timings] == [(30, 10), (31, 20), (32, 10), (30, 20)]
        assert [timing.us for timing in timings] == [40, 51, 42, 50]

    def test_params_hold_the_six_columns(self, space):
        assert dict(space.default.params) == dict(
            zip(HEADER.split(",")[6:], DEFAULT, strict=False)
        )

    def test_a_failure_that_no_rule_foretells_is_found_only_by_trying(self, runner, space):
        assert set(map(config_of, space)) == {DEFAULT, FAST, BROKEN}
        with pytest.raises(InvalidCandidate, match="could not run"):
            runner.check(SHAPE, candidate_of(BROKEN))

    def test_a_shape_that_was_not_recorded_is_named(self, runner):
        with pytest.raises(InputError, match="does not hold 9 tokens"):
            runner.space(SHAPE.with_token(9))


def test_a_tile_that_ran_is_never_ruled_out(write):
    runner = runner_of(write(*ROWS[:3], row(HUGE, "1", "1")))
    assert config_of(tune(runner, [SHAPE], budget=None).decisions[0].candidate) == HUGE


def test_rows_that_were_not_asked_for_have_no_say_in_the_search(write):
    lines = gzip.decompress(LANDSCAPES[0].read_bytes()).decode().splitlines()
    rows = [line.split(",") for line in lines[1:] if line.startswith(("64,", "512,"))]

    def asked(rows):
        shapes, settings = replay_inputs([write(*map(",".join, rows))])
        lab = tune(ReplayRunner(settings), sorted(shapes, key=lambda shape: shape.token), 10)
        return [(p.shape.token, *config_of(p.candidate)) for p in lab.proposals]

    def disguised(cells):
        is_secret = tuple(map(int, (cells[0], *cells[6:12]))) not in first and cells[-1]
        return [*cells[:-3], "99", "1 1 1 1", "1"] if is_secret else cells

    first = asked(rows)
    assert asked(map(disguised, reversed(rows))) == first


def test_two_recordings_of_one_shape_are_different_software(write):
    one, copy = (runner_of(write(*ROWS, name=name)) for name in ("one.gz", "copy.gz"))
    other = runner_of(write(*ROWS[:2]))
    assert one.device() == copy.device() != other.device()


def test_a_plain_csv_from_a_spreadsheet_is_read(tmp_path, write):
    path = tmp_path / "layer.csv"
    path.write_bytes("\r\n".join([HEADER, *ROWS, "", ""]).encode("utf-8-sig"))
    assert read_landscape([path]).recordings == read_landscape([write(*ROWS)]).recordings


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ((), "has no rows"),
        (ROWS[1:], "marks no default for 8 tokens"),
        ((*ROWS, ROWS[1]), "line 6: repeats an earlier row"),
        ((ROWS[0], row(FAST, "1", "1", default=1)), "line 3: is_default: marks a second"),
        ((row(DEFAULT, "fast", "1"),), "line 2: us1: 'fast' is no list"),
        ((row(DEFAULT, "1", "nan"),), "line 2: us2"),
        ((row(DEFAULT, "-1", "1"),), "line 2: us1"),
        ((row((0, *DEFAULT[1:]), "1", "1"),), "line 2: BLOCK_SIZE_M"),
        ((row(DEFAULT, "1", "1", token=0),), "line 2: token"),
        ((ROWS[0].replace("bf16", "bf17"),), "line 2: quant"),
        ((ROWS[0] + ",1",), "line 2: has 17 cells, not 16"),
    ],
)
def test_a_fault_is_reported_with_its_place(write, rows, message):
    with pytest.raises(InputError, match=rf"layer\.csv\.gz: .*{message}"):
        read_landscape([write(*rows)])


def test_a_file_that_is_no_landscape_is_refused(write, tmp_path):
    cut = write(*ROWS, name="cut.gz")
    cut.write_bytes(cut.read_bytes()[:-20])
    faults = {
        "damaged gzip": [cut],
        "lacks the columns quant": [write(header="token,model_dim,inter_dim,expert,topk")],
        "No such file": [tmp_path / "absent.csv.gz"],
        "an earlier landscape also holds": [write(*ROWS, name=name) for name in "ab"],
    }
    for message, paths in faults.items():
        with pytest.raises(InputError, match=message):
            read_landscape(paths)


def test_the_runner_imports_no_torch():
    script = "import sys, moetune.kernels.backends.replay.runner; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
