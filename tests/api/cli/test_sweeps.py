import io
import os
import pty
import signal
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

from moetune.kernels.table import read_rows
from tests.api.servers import MOETUNE, until

SHAPES = "token,model_dim,inter_dim,expert,topk\n3,64,32,4,2\n"
SWEEP = "sweep shapes.csv --backend cpu"
LOG = (
    "[aiter] [fused_moe] using 2stage default for (256, 16, 7168, 256, 257, 9, "
    "'ActivationType.Silu', 'torch.bfloat16', 'torch.bfloat16', 'torch.bfloat16', "
    "'QuantType.No', True, False)\n"
)


@pytest.fixture(autouse=True)
def _shapes_and_a_shared_pool(moetune, monkeypatch, pool):
    Path("shapes.csv").write_text(SHAPES)
    monkeypatch.setattr("moetune.tuner.pools.open_pool", lambda *_: nullcontext(pool))


def test_shapes_reads_a_log_from_stdin(moetune, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LOG.encode())))
    _, *rows = moetune("shapes - --tokens 64").out.splitlines()
    assert [row[:17] for row in rows] == ["16,7168,256,257,9", "64,7168,256,257,9"]


def test_shapes_for_an_engine_are_its_keys_and_keep_their_routers(moetune):
    ran = moetune("shapes shapes.csv --backend aiter --with-router")
    _, moe, router = ran.out.splitlines()
    assert (moe[:11], router[:9]) == ("4,64,32,4,2", "4,64,,4,2")
    assert "3 to 4" in ran.err


def test_a_dry_run_prints_keys_and_devices_and_stores_nothing(moetune):
    ran = moetune(f"{SWEEP} --dry-run --budget all -o table.csv")
    assert "# on the CPU" in ran.out
    assert "\n4,64,32,4,2," in ran.out
    assert [path.name for path in Path().iterdir()] == ["shapes.csv"]


@pytest.mark.parametrize("flag", ["", " --deterministic", " --no-deterministic"])
def test_a_sweep_is_in_fixed_order_unless_told_otherwise_and_its_command_says_so(moetune, flag):
    ended = moetune(f"{SWEEP} --budget 1{flag} --json").json()
    assert ended["command"] == f"moetune {SWEEP} --budget 1{flag}"
    assert ended["winners"][0]["kernelName2"].endswith("atomic" if "no-" in flag else "reduce")


def test_a_sweep_writes_both_tables_which_verify_and_seed_another(moetune):
    sweep = moetune(f"{SWEEP} --with-router --budget 3 --label a -o out/table.csv --json").json()
    assert (sweep["id"], sweep["status"], sweep["failed_shapes"]) == (1, "done", 0)
    (moe,), (router,) = read_rows("out/table.csv"), read_rows("out/tuned_router.csv")
    assert (moe.gfx, moe.cu_num, moe.shape.token) == ("cpu", 0, 4)
    names = [row.candidate.kernel_name1 for row in (moe, router)]
    assert [winner["kernelName1"] for winner in sweep["winners"]] == names
    assert len(moetune("export --format trials").out.splitlines()) - 1 == sweep["trials"] <= 6

    (listed,) = moetune("sweeps --json").json()
    assert "winners" not in listed
    assert listed.items() <= sweep.items()
    assert moetune("resume 1 --json").json() == sweep
    assert "already ended" in moetune("cancel 1").out

    again = moetune(f"{SWEEP} --fresh --budget 2 --try out/table.csv")
    assert again.out.split()[:7] == ["shape", "gain", "over", "its", "us", "best", "us"]
    assert moe.candidate.kernel_name1 in moetune("export --format trials --sweep 2").out

    Path("dead.csv").write_text(Path("out/table.csv").read_text().replace("cpu,0,4,", "cpu,0,3,"))
    verified = moetune("verify dead.csv --json")
    assert (verified.status, verified.json()[0]["verdict"]) == (1, "ignored")


def test_doctor_reports_each_backend(moetune):
    ran = moetune("doctor")
    subjects = [line.partition(":")[0] for line in ran.out.splitlines() if ": " in line[:9]]
    assert subjects == ["machine", "aiter", "vllm", "sglang", "triton", "cpu"]
    assert "cpu: works" in ran.out


def test_a_terminal_sees_a_bar_and_sigterm_leaves_a_sweep_to_resume(moetune):
    screen, terminal = pty.openpty()
    command = [*MOETUNE, *SWEEP.split(), "--budget", "all"]
    environment = {**os.environ, "TERM": "xterm"}
    shown = bytearray()

    def shows(text):
        with suppress(OSError):  # The terminal has closed.
            shown.extend(os.read(screen, 4096))
        return text.encode() in shown

    with subprocess.Popen(command, stderr=terminal, env=environment) as process:
        os.close(terminal)
        until(lambda: shows("0 of 1 shape tuned"))
        process.send_signal(signal.SIGTERM)
        until(lambda: shows("moetune resume 1"))
    os.close(screen)
    assert process.returncode == 1
    assert "━".encode() in shown
    assert moetune("sweeps --json").json()[0]["status"] == "cancelled"
