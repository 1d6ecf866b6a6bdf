"""How AITER's exceptions become verdicts. None of this needs AITER."""

from types import SimpleNamespace
from unittest import mock

import pytest

from moetune.kernels.backends.aiter.failures import Builds
from moetune.kernels.errors import BuildFailed, InvalidCandidate

COMPILER_OUTPUT = "\n".join(
    [
        "Error building extension 'module_ck'",
        *["[1/90] hipcc -O3 -c instance.cu"] * 500,
        "gemm.cuh:3:10: \x1b[31mfatal error:\x1b[0m 'ck/ck.hpp' file not found",
        *["ninja: build stopped"] * 500,
    ]
)


def failing_build(name):
    raise RuntimeError(f"[aiter] build [{name}] failed !!!!!!") from RuntimeError(COMPILER_OUTPUT)


def verdict(builds, action):
    with pytest.raises(InvalidCandidate) as caught, builds.explaining():
        action()
    return caught.value


def raising_in(module, error):
    return lambda: exec("raise error", {"__name__": module, "error": error})


def test_a_failed_build_names_its_cause_and_is_not_repeated():
    core = SimpleNamespace(build_module=mock.Mock(side_effect=failing_build))
    builds = Builds(core)
    first, second = (verdict(builds, lambda: core.build_module("module_ck")) for _ in range(2))
    assert (type(first), str(second)) == (BuildFailed, str(first))
    assert "fatal error: 'ck/ck.hpp' file not found" in str(first)
    assert len(str(first)) < 400
    assert core.build_module.call_count == 1


@pytest.mark.parametrize(
    ("module", "message", "kind"),
    [
        ("flydsl.compiler.jit_function", "lld invocation failed\n" + "ir\n" * 999, BuildFailed),
        ("flydsl.compiler.jit_function", "local memory (9) exceeds limit (8)", InvalidCandidate),
        ("aiter.fused_moe", "Invalid FlyDSL kernel name", InvalidCandidate),
    ],
    ids=["no linker", "too large", "refused"],
)
def test_only_what_may_be_the_machines_fault_is_a_failed_build(module, message, kind):
    found = verdict(Builds(mock.Mock()), raising_in(module, RuntimeError(message)))
    assert type(found) is kind
    assert str(found).endswith(message.partition("\n")[0])


def test_trouble_on_the_device_is_no_verdict():
    with pytest.raises(RuntimeError, match="HIP error"), Builds(mock.Mock()).explaining():
        raise RuntimeError("HIP error: an illegal memory access was encountered")
