from types import SimpleNamespace

import pytest

from moetune.kernels.backends.json_configs.precompile import compile_launches, load_kernels
from moetune.kernels.errors import InvalidCandidate, MoetuneError


def test_a_kernel_with_new_parameters_is_left_to_the_worker():
    parameters = [SimpleNamespace(name=name, has_default=False) for name in ("N", "novelty")]
    kernel = SimpleNamespace(params=parameters, arg_names=["N", "novelty"])
    with pytest.raises(MoetuneError, match="also takes novelty") as raised:
        compile_launches(kernel, [{"N": 1}], "sm_90")
    assert not isinstance(raised.value, InvalidCandidate)


def test_kernels_and_their_helpers_are_loaded_without_running_their_modules(tmp_path):
    (tmp_path / "helpers.py").write_text(
        "raise SystemExit\n@triton.jit\ndef helper(x):\n    pass\n"
    )
    (tmp_path / "moe.py").write_text(
        "from helpers import helper\nraise SystemExit\n"
        "@triton.jit\ndef kernel(x):\n    helper(x)\n\ndef host():\n    pass\n"
    )
    loaded = load_kernels(tmp_path, "moe")
    assert "host" not in loaded
    assert loaded["helper"].fn.__name__ == "helper"
    assert loaded["kernel"].fn.__code__.co_firstlineno == 3  # part of Triton's cache key
