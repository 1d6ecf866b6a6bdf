import inspect
import io
import subprocess
import sys
from pathlib import Path

import pytest

from moetune.api.cli import app
from moetune.tuner.sweep.options import SweepOptions
from tests.tuner import stock

COMMANDS = [command.name for command in app.registered_commands]
HEADER = "token,model_dim,inter_dim,expert,topk"
BEST = "best --token 16 --model-dim 256 --expert 8"
FILES = {
    "zero.csv": f"{HEADER}\n16,256,128,8,2\n0,256,128,8,2\n",
    "topk.csv": f"{HEADER}\n16,256,128,8,9\n",
    "dtype.csv": f"{HEADER},dtype\n16,256,128,8,2,float7\n",
    "column.csv": "token,model_dim,inter_dim,expert\n16,256,128,8\n",
    "shapes.csv": f"{HEADER}\n16,256,128,8,2\n",
    "aiter.csv": stock.AITER_TABLE,
}


def imported_by(arguments):
    script = (
        "import sys; from moetune.api.cli import main\n"
        f"try: main({arguments!r})\n"
        "except SystemExit: print(*sys.modules, file=sys.stderr)"
    )
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stdout
    return set(ran.stderr.split())


@pytest.mark.parametrize("arguments", [["--help"], ["shapes", "demo", "--backend", "aiter"]])
def test_a_light_command_imports_nothing_heavy(arguments):
    heavy = {"fastapi", "numpy", "pandas", "sqlalchemy", "torch"}
    assert not heavy & imported_by(arguments)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_takes_a_database(moetune, command):
    ran = moetune(f"{command} --help")
    assert (ran.status, ran.err) == (0, "")
    assert "--db PATH" in ran.out


def test_sweep_has_a_parameter_for_each_option_with_the_same_default():
    run_sweep = app.registered_commands[COMMANDS.index("sweep")].callback
    defaults = {name: p.default for name, p in inspect.signature(run_sweep).parameters.items()}
    inputs = {"context", "sources", "tries", "baseline"}
    running = {"ray", "dry_run", "no_wait", "output", "merge", "json", "server", "db"}
    options = {name: defaults[name] for name in defaults.keys() - inputs - running}
    assert options.keys() == SweepOptions.model_fields.keys()
    assert SweepOptions.parse(options).changed() == {}


@pytest.mark.parametrize(
    ("command", "headings"),
    [("", ["Tune:", "Deploy:", "  Examples:"]), ("sweep", ["Shapes:", "Search:", "  Examples:"])],
)
def test_help_comes_in_groups_and_with_examples(moetune, command, headings):
    lines = moetune(f"{command} --help").out.splitlines()
    assert [line for line in lines if line in headings] == headings


def test_the_manual_names_every_command_and_option(moetune):
    manual = (Path(__file__).parents[3] / "docs" / "cli.md").read_text()
    for command in COMMANDS:
        lines = moetune(f"{command} --help").out.splitlines()
        options = [line.split()[0].rstrip(",") for line in lines if line.startswith("  -")]
        assert [name for name in [f"moetune {command}", *options] if name not in manual] == []


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("sweep zero.csv", "zero.csv: line 3: token"),
        ("sweep topk.csv", "line 2: topk"),
        ("sweep dtype.csv", "line 2: dtype"),
        ("sweep column.csv", "topk: the column is missing"),
        ("sweep dmeo", "did you mean demo?"),
        ("sweep demo --backend cuda", "'cuda' is not one of"),
        ("sweep demo --backend cpu --patched", "patched: is for the aiter backend"),
        ("sweep demo --budget 0", "budget"),
        ("sweep demo --budget lots", "budget"),
        ("sweep demo --time-limit nan", "time_limit"),
        ("sweep demo --seed -1", "seed"),
        ("sweep demo --tokens 1,x", "tokens"),
        ("sweep demo --quant int3", "quant"),
        ("sweep demo --try shapes.csv", "not a tuned table"),
        ("sweep demo -o moetune.db", "is the database"),
        ("sweep demo -o shapes.csv/table.csv", "is not a folder"),
        ("sweep demo -o shapes.csv/", "is a file, not a folder"),
        ("sweep demo -o ~no-such-user/table.csv", "no usable path"),
        ("sweep demo --db shapes.csv", "is not a moetune database"),
        ("shapes demo --tp 2", "tp: applies to models"),
        ("shapes absent.csv", "no such file"),
        ("shapes absent.csv.gz --backend replay --tp 2", "tp: cannot change"),
        ("sweeps --db ~no-such-user/moetune.db", "no usable path"),
        ("resume 7", "there is no sweep 7"),
        ("cancel 99999999999999999999999", "there is no sweep"),
        ("cancel first", "Invalid value for 'ID'"),
        (BEST, "give --inter-dim and --topk, or --router"),
        (f"{BEST} --inter-dim 128 --topk 9", "topk"),
        (f"{BEST} --inter-dim 128 --router", "inter_dim"),
        (f"{BEST} --router --backend cuda", "backend"),
        ("export --format xml", "format"),
        ("export --merge absent.csv", "absent.csv: cannot be read"),
        ("import absent.csv --db other.db", "absent.csv: cannot be read"),
        ("check shapes.csv", "not a tuned table"),
        ("verify shapes.csv", "not a tuned table"),
        ("serve --host 192.0.2.1", "set MOETUNE_TOKEN"),
        ("serve --port 70000", "--port"),
        ("tune demo", "No such command"),
    ],
)
def test_bad_input_exits_with_2_names_its_cause_and_queues_nothing(moetune, command, cause):
    for name, content in FILES.items():
        Path(name).write_text(content)
    ran = moetune(command)
    assert (ran.status, ran.out) == (2, "")
    assert cause in ran.err
    assert not Path("moetune.db").exists()
    assert {name: Path(name).read_text() for name in FILES} == FILES


def test_the_variable_names_the_database_unless_the_option_does(moetune, database, monkeypatch):
    stock.store_sweep(database)
    monkeypatch.setenv("MOETUNE_DB", "other.db")
    assert moetune("sweeps --json").json() == []
    assert len(moetune("sweeps --json --db moetune.db").json()) == 1


def test_a_label_cannot_steer_the_terminal(moetune, database):
    stock.store_sweep(database, label="\x1b[2Jtwo\nlines")
    assert moetune("sweeps").out.splitlines()[1].endswith("?[2Jtwo lines")


def test_odd_streams_give_no_traceback(moetune, database, monkeypatch):
    stock.store_sweep(database, label="caf\xe9")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", None)
        patch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
        assert "stdin: is empty" in moetune("check -").err
        moetune("sweeps")
        sys.stdout.flush()
        assert rb"caf\xe9" in printed.getvalue()
