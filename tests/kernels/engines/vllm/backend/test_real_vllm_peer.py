"""The less usual quantisations load into stock vLLM's layer, as its peer."""

from dataclasses import replace

import pytest

from moetune.kernels.engines.vllm.peer import VllmPeer
from moetune.kernels.shapes import PER_1X64, PER_64X64, MoeShape
from tests.kernels.engines.vllm.layers import running_vllm

pytestmark = pytest.mark.engines

SMALL = MoeShape(2, 128, 128, 4, 2)


@pytest.mark.parametrize(
    "shape",
    [
        *map(SMALL.with_quant, ("fp8_tensor", "int8_token", "int4_w")),
        replace(SMALL.with_quant("int4_w"), zero_points=1),
        replace(SMALL.with_quant("int8_w"), q_type=PER_1X64),
        replace(SMALL.with_quant("fp8_block"), inter_dim=192, q_type=PER_64X64),
    ],
    ids=str,
)
def test_the_peer_computes_the_same_layer(device, monkeypatch, shape):
    """`time` holds the peer's output to the reference. A CPU can run only vLLM's Triton class."""
    with running_vllm(device):
        from vllm.platforms import current_platform

        if device == "cpu":
            monkeypatch.setattr(type(current_platform), "supports_fp8", staticmethod(lambda: True))
        peer = VllmPeer(device, "triton" if device == "cpu" else "auto")
        assert "Experts" in peer.candidate(shape).kernel_name1
        assert peer.time(shape, 1)[0].us > 0
