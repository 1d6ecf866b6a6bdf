"""What can be known of the images without building them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
DOCKER = CHECKOUT / "docker"
SECRETS = {"MOETUNE_TOKEN": "one", "RAY_AUTH_TOKEN": "two"}


def compose_config(variables):
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version", "--short"], capture_output=True)
            if version.returncode == 0 and not version.stdout.startswith(b"1."):
                command += ["-f", DOCKER / "compose.yaml", "--profile", "*", "config"]
                environment = {**os.environ, **variables}
                return subprocess.run(
                    [*command, "--format", "json"], env=environment, capture_output=True, text=True
                )
    pytest.skip("Docker Compose 2 or later is not installed")


def test_the_server_image_gets_every_dependency_but_torch():
    tomllib = pytest.importorskip("tomllib", reason="the image's Python is 3.11 or later")
    project = CHECKOUT / "pyproject.toml"
    command = [sys.executable, DOCKER / "server_requirements.py", project]
    printed = subprocess.check_output(command, text=True).splitlines()
    declared = tomllib.loads(project.read_text())["project"]["dependencies"]
    assert set(declared) ^ set(printed) == {"torch"}


def test_the_images_agree_on_ray_and_copy_only_what_the_context_holds():
    server, worker = ((DOCKER / name).read_text() for name in ("Dockerfile", "Dockerfile.worker"))
    assert re.search(r"ARG RAY=.+", server)[0] == re.search(r"ARG RAY=.+", worker)[0]
    context = set(re.findall(r"^!(.+)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE))
    copied = {name for line in re.findall(r"COPY (.+) ", server + worker) for name in line.split()}
    assert context >= {"README.md", "api", "db", "kernels", "tuner", *copied} - {"."}
    assert all((CHECKOUT / name).exists() for name in context)


def test_compose_keeps_the_database_in_a_volume_and_publishes_on_loopback_only():
    services = json.loads(compose_config({**SECRETS, "MOETUNE_ADDRESS": ""}).stdout)["services"]
    (volume,) = services["server"]["volumes"]
    assert (volume["type"], volume["target"]) == ("volume", "/data")
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [(port["host_ip"], port["target"]) for port in ports] == [("127.0.0.1", 8000)]
    builds = [service["build"] for service in services.values()]
    assert [Path(b["context"], b["dockerfile"]).is_file() for b in builds] == [True] * 3


@pytest.mark.parametrize("secret", SECRETS)
def test_compose_refuses_to_start_without_a_secret(secret):
    assert f"set {secret}" in compose_config({**SECRETS, secret: ""}).stderr


def test_each_image_keeps_aiters_builds_in_a_folder_of_its_own(tmp_path):
    package = tmp_path / "site/aiter"
    for name in ("__init__.py", "fused_moe.py", "jit/sort.so", "jit/flydsl_cache/gemm/a.pkl"):
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(name)

    def started():
        variables = {"PYTHONPATH": str(package.parent), "MOETUNE_CACHE": str(tmp_path / "cache")}
        show = ["printenv", "AITER_JIT_DIR", "FLYDSL_RUNTIME_CACHE_DIR"]
        command = [sys.executable, DOCKER / "with_caches.py", *show]
        printed = subprocess.check_output(command, env=os.environ | variables, text=True)
        return list(map(Path, printed.splitlines()))

    modules, flydsl = started()
    assert (modules / "sort.so").read_text() == "jit/sort.so"
    assert (flydsl / "gemm/a.pkl").is_file()
    assert started() == [modules, flydsl]
    os.utime(package / "fused_moe.py", (0, 0))  # as in another image
    assert started()[0] != modules
    assert "!docker/with_caches.py" in (CHECKOUT / ".dockerignore").read_text()
