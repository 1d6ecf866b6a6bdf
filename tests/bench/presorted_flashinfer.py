"""FlashInfer's CuTe-DSL kernels for bf16 on Hopper, at their best tactic, with no download.

Its sort is built from headers on NVIDIA's servers. So the tokens are sorted here, before the
timing, which leaves the sort out of FlashInfer's time.
"""

from functools import cache, partial
from unittest.mock import patch

import torch

from moetune.kernels.harness.problems import MoeProblem
from tests.bench import graphs


class PresortedFlashInfer:
    def __init__(self, device):
        self._device, self._weights = device, cache(self._interleaved)

    def calls(self, shape, cycle):
        from flashinfer.fused_moe.cute_dsl.sm90_tuner import CuteDslFusedMoESm90Runner

        weights = self._weights(shape.layer())
        sorts = [cache(partial(padded_sort, each.topk_ids, shape.expert)) for each in cycle]

        def with_tactic(tactic):
            return [
                partial(_run, shape, weights, inputs, sort(tactic[0]), tactic)
                for inputs, sort in zip(cycle, sorts, strict=True)
            ]

        runner = CuteDslFusedMoESm90Runner(None, shape.expert, shape.topk, shape.expert)
        _default, *tactics = runner.get_valid_tactics([cycle[0].x, None, None, *weights], None)
        return with_tactic(best_tactic(tactics, lambda each: _time_us(with_tactic(each)[:2])))

    def _interleaved(self, layer):
        from flashinfer.fused_moe.cute_dsl import sm90_contiguous_gather_grouped_gemm_act_fusion

        plain = MoeProblem(layer, self._device).weights()
        interleave = sm90_contiguous_gather_grouped_gemm_act_fusion.interleave_up_gate_sm90
        return interleave(plain.w1), plain.w2


def best_tactic(tactics, time_us):
    """A tactic is (tile height, first GEMM, second GEMM). The GEMMs' times add up."""
    time_us, finalists = cache(time_us), []
    for height, _, usual in {tactic[0]: tactic for tactic in tactics}.values():
        first = min((each for each in tactics if each[::2] == (height, usual)), key=time_us)
        finalists.append(min((each for each in tactics if each[:2] == first[:2]), key=time_us))
    return min(finalists, key=time_us)


def padded_sort(ids, experts, height):
    """What FlashInfer's `moe_sort` gives: each expert's slots, in whole tiles."""
    chosen, slots = ids.flatten().long().sort(stable=True)
    counts = chosen.bincount(minlength=experts)
    tiles = -(-counts // height)
    starts = (tiles.cumsum(0) - tiles) * height
    most_tiles = min(len(slots), (len(slots) + experts * (height - 1)) // height)
    ranks = torch.arange(len(slots), device=ids.device) - (counts.cumsum(0) - counts)[chosen]
    padded = slots.new_zeros(most_tiles * height).index_put_((starts[chosen] + ranks,), slots)
    ends = torch.arange(1, most_tiles + 1, device=ids.device) * height
    owners = torch.searchsorted(starts + tiles * height, ends).clamp(max=experts - 1)
    limits = ends.minimum((starts + counts)[owners])
    return owners.int(), limits.int(), None, padded.int(), None, tiles.sum(0, keepdim=True).int()


def _run(shape, weights, inputs, sort, tactic):
    from flashinfer.fused_moe.cute_dsl import sm90_fused_moe

    stand_ins = {"moe_sort": lambda **_: sort, "moe_output_memset_inplace": torch.Tensor.zero_}
    with patch.multiple(sm90_fused_moe, **stand_ins):
        return sm90_fused_moe.cute_dsl_fused_moe_bf16(
            inputs.x,
            inputs.topk_ids,
            inputs.topk_weights,
            *weights,
            shape.expert,
            shape.topk,
            tactic=tactic,
        )


def _time_us(calls):
    replay_us = graphs.capture(calls)
    return min(replay_us() for _ in range(3))
