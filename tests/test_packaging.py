"""The package as users install it, run from outside the checkout."""

import csv
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PACKAGES = ("api", "db", "kernels", "tuner")
WHERE_KERNELS_IS = (
    "import importlib.util as u; print(getattr(u.find_spec('kernels'), 'origin', ''))"
)


def run(*command, cwd):
    unset = ("PYTHONPATH", "MOETUNE_DB")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    ran = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout.strip()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what a build reads."""
    copy = tmp_path_factory.mktemp("source")
    caches = shutil.ignore_patterns("__pycache__")
    for name in (*PACKAGES, ".dev"):
        shutil.copytree(CHECKOUT / name, copy / name, symlinks=True, ignore=caches)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built by way of the source distribution, which is thereby tested too."""
    built = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", built, cwd=source)
    return next(built.glob("*.whl"))


@pytest.fixture
def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (("init",), ("add", "."), (*author, "commit", "--no-gpg-sign", "-m", "Test")):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


def test_the_wheel_holds_every_source_file_under_moetune_alone(source, wheel):
    files = (path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file())
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    moved = {
        "api/package.py": "__init__.py",
        "api/cli/__main__.py": "__main__.py",
        "api/py.typed": "py.typed",
    }
    names = (str(path.relative_to(source)) for path in files)
    assert packed == {f"moetune/{moved.get(name, name)}" for name in names}


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_once_installed_it_runs_the_demo_and_leaves_kernels_to_others(origin, request, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python, packages = home / "bin" / "python", next(home.glob("lib/*/site-packages"))
    # Borrows the dependencies. Python reads no .pth file there, so the checkout stays unseen.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *offline, request.getfixturevalue(origin), cwd=tmp_path)

    found = run(python, "-c", "import moetune.tuner as t; print(t.__file__)", cwd=tmp_path)
    assert Path(found).is_relative_to(packages)
    assert (
        run(python, "-c", "import moetune; print(moetune.Client.__name__)", cwd=tmp_path)
        == "Client"
    )
    for folder in (tmp_path, CHECKOUT):
        kernels = Path(run(python, "-c", WHERE_KERNELS_IS, cwd=folder))
        assert kernels.parent not in (CHECKOUT / "kernels", packages / "kernels")

    version = run(python, "-m", "moetune", "--version", cwd=tmp_path)
    assert version == run(home / "bin" / "moetune", "--version", cwd=tmp_path)

    demo = ("sweep", "demo", "--backend", "cpu", "--budget", "2", "-o", "tuned_fmoe.csv")
    program = [python, "-m", "moetune"] if origin == "wheel" else [home / "bin" / "moetune"]
    run(*program, *demo, cwd=tmp_path)
    for name, count in (("tuned_fmoe.csv", 5), ("tuned_router.csv", 1)):
        rows = csv.DictReader((tmp_path / name).read_text().splitlines())
        assert [row["gfx"] for row in rows] == ["cpu"] * count
