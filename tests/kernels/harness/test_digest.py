import ast
import shutil
from pathlib import Path

import pytest

from moetune.kernels.backends.cpu import runner as cpu
from moetune.kernels.backends.triton import runner as triton
from moetune.kernels.errors import MoetuneError
from moetune.kernels.harness import digest
from moetune.kernels.results import Device

KERNELS = Path(digest.__file__).parents[1]
# These hold nothing that a kernel computes with.
NOT_COMPILED = {"candidates.py", "errors.py"}


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the kernels' folder, which the digest then reads."""
    copy = shutil.copytree(KERNELS, tmp_path / "kernels", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(digest, "_KERNELS", copy)
    monkeypatch.setattr(triton, "describe_gpu", lambda _: Device("sm_90", 132, "H100", "triton=3"))
    return copy


@pytest.mark.parametrize(
    ("runner", "file", "counts"),
    [
        (triton.TritonRunner, "ops/moe/families/tiled/down.py", True),
        (triton.TritonRunner, "ops/moe/families/persistent/consumer.py", True),
        (triton.TritonRunner, "ops/router/selection.py", True),
        (triton.TritonRunner, "reference.py", True),
        (triton.TritonRunner, "quant/__init__.py", True),
        (triton.TritonRunner, "specs/activations.py", True),
        (triton.TritonRunner, "ops/chips.py", True),
        (triton.TritonRunner, "ops/cpu/moe.py", False),
        (cpu.CpuRunner, "ops/cpu/moe.py", True),
        (cpu.CpuRunner, "quant/mx.py", True),
        (cpu.CpuRunner, "specs/formats.py", True),
        (cpu.CpuRunner, "ops/moe/families/tiled/down.py", False),
    ],
)
def test_the_software_changes_with_a_backends_own_source(sources, runner, file, counts):
    before = runner({}).device().software
    with (sources / file).open("a") as source:
        source.write("CHANGED = 1\n")
    assert (runner({}).device().software != before) == counts


def test_a_moved_folder_is_an_error_and_not_a_frozen_digest(sources):
    (sources / "ops/router").rename(sources / "routing")
    with pytest.raises(MoetuneError, match=r"no kernel source matches .*router"):
        triton.TritonRunner({}).device()


def imported_files(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("moetune.kernels"):
            module = KERNELS.joinpath(*node.module.split(".")[2:])
            named = [module, *(module / alias.name for alias in node.names)]
            yield from filter(Path.is_file, (each.with_suffix(".py") for each in named))


@pytest.mark.parametrize("backend", [triton, cpu], ids=["triton", "cpu"])
def test_the_digest_covers_all_that_the_kernels_import(backend):
    covered = set(digest.source_files(*backend.KERNEL_SOURCES))
    kernels = [path for path in covered if path.name not in ("__init__.py", "runner.py")]
    uncovered = {file for path in kernels for file in imported_files(path)} - covered
    assert {str(path.relative_to(KERNELS)) for path in uncovered} <= NOT_COMPILED
