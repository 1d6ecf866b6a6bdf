from dataclasses import replace

import pytest

from moetune.kernels.engines.vllm import ENGINE, peer
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.shapes import PER_1X64, PER_64X64, SWIGLU, MoeShape, RouterShape

SHAPE = MoeShape(2, 128, 128, 4, 2)


@pytest.mark.parametrize(
    "shape",
    [
        SHAPE,
        pytest.param(replace(SHAPE, ep=2), marks=pytest.mark.gpu),
        pytest.param(SHAPE.with_quant("fp8_block"), marks=pytest.mark.gpu),
        pytest.param(SHAPE.with_quant("fp8_token"), marks=pytest.mark.gpu),
        pytest.param(
            MoeShape(16, 512, 256, 32, 4, SWIGLU).with_quant("mxfp4_w"), marks=pytest.mark.gpu
        ),
    ],
    ids=str,
)
def test_the_class_that_vllm_picks_is_named_and_timed(device, stock_vllm, shape):
    stock = peer.VllmPeer(device)
    candidate = stock.candidate(shape)
    assert stock.owns(candidate)
    assert "Experts" in candidate.kernel_name1
    assert [timing.us > 0 for timing in stock.time(shape, 2)] == [True, True]


@pytest.mark.parametrize(
    "shape",
    [
        *map(SHAPE.with_quant, ("fp8_tensor", "int8_token", "int4_w")),
        replace(SHAPE.with_quant("int4_w"), zero_points=1),
        replace(SHAPE.with_quant("int8_w"), q_type=PER_1X64),
        replace(SHAPE.with_quant("fp8_block"), inter_dim=192, q_type=PER_64X64),
    ],
    ids=str,
)
def test_the_less_usual_quantisations_compute_the_same_layer(device, stock_vllm, shape):
    """`time` holds the peer's output to the reference. A CPU can run only vLLM's Triton class."""
    stock = peer.VllmPeer(device, "triton" if device == "cpu" else "auto")
    assert "Experts" in stock.candidate(shape).kernel_name1
    assert stock.time(shape, 1)[0].us > 0


def test_a_peer_that_computes_another_layer_is_not_timed(device, stock_vllm, monkeypatch):
    monkeypatch.setattr(peer, "_call", lambda layer, inputs: inputs.x.clone)
    with pytest.raises(InvalidCandidate, match="not the reference's"):
        peer.VllmPeer(device).time(SHAPE, 1)


def test_a_vllm_that_cannot_build_the_layer_gives_no_peer(device, stock_vllm, monkeypatch):
    monkeypatch.setattr("moetune.kernels.engines.vllm.stock.FusedMoEFactory", None)
    assert peer.VllmPeer(device).candidate(SHAPE) is None


@pytest.mark.parametrize(
    "shape",
    [RouterShape(4, 64, 8), SHAPE.with_quant("mxfp4"), replace(SHAPE, shared_experts=1)],
    ids=str,
)
def test_a_layer_that_vllm_lacks_has_no_peer(shape):
    assert peer.VllmPeer().candidate(shape) is None


def test_a_winner_is_held_to_the_batches_that_vllm_runs_in_its_bucket():
    graphs = {1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)}
    for bucket in (2**power for power in range(10)):
        inside = sorted(size for size in graphs if bucket // 2 < size < bucket)
        assert set(ENGINE.padded_batches(bucket)) == set(
            inside[:1] + inside[len(inside) // 2 :][:1]
        )
