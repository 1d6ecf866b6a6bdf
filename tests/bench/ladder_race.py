"""Checks our kernels and vLLM's on one layer's weights, and times them in turns."""

from functools import partial

from moetune.kernels.engines.common.peer import ERROR_LIMIT
from moetune.kernels.harness.problems import MoeProblem, as_checkpointed, torch_dtype
from moetune.kernels.reference import moe_reference
from moetune.kernels.runtime import fused_moe, prepare
from tests.bench import graphs
from tests.bench.ladder_cases import as_vllm_runs, our_numerics

# Our one entrant that admits atomic sums.
ANY_ORDER = "moetune_any_order"


class LayerRace:
    """`tables` gives the table of each of our entrants, and `peers` is from `peers.entrants`."""

    def __init__(self, layer, device, tables, peers):
        self._tables, self._peers = tables, peers
        self._problem = MoeProblem(layer, device)
        self._plain = plain = as_checkpointed(self._problem.weights(), layer)
        scales = {"w1_scale": plain.w1_scale, "w2_scale": plain.w2_scale}
        w1, w2 = prepare(plain.w1, plain.w2, quant=layer.quant, **scales)
        self._arguments = {"w1": w1, "w2": w2, "activation": layer.activation}
        if layer.activation == "swiglu":  # vLLM's gpt-oss layer pays for biases, so ours does too.
            zeros = partial(plain.w1.new_zeros, dtype=torch_dtype(layer.dtype))
            self._arguments["w1_bias"] = zeros(layer.expert, 2 * layer.inter_dim)
            self._arguments["w2_bias"] = zeros(layer.expert, layer.model_dim)

    def run(self, shape, cycle, clock):
        """Each entrant's `us` and `error`, or a peer's `failure`. If ours is wrong, it raises."""
        results, calls = {}, {}
        # vLLM may move its workspace in a call, so every peer runs before any is captured.
        for name, make_calls in self._peers.items():
            try:
                peer_calls = make_calls(as_vllm_runs(shape), cycle)
                peer_calls[0]()
                calls[name] = peer_calls
            except Exception as error:  # vLLM's kernels and compilers raise errors of every kind
                results[name] = {"failure": f"{error!r:.200}"}
        for name, table in self._tables.items():
            ours = partial(
                fused_moe, **self._arguments, table=table, deterministic=name != ANY_ORDER
            )
            calls[name] = [partial(ours, **inputs._asdict()) for inputs in cycle]

        our_error, peer_error = (
            self._our_judge(shape, cycle[-1]),
            self._peer_judge(shape, cycle[-1]),
        )
        stopwatches = {}
        for name, cycle_calls in calls.items():
            judge = our_error if name in self._tables else peer_error
            try:
                stopwatch, error = _judged_stopwatch(clock, cycle_calls, judge)
            except Exception as fault:  # A peer that runs may still refuse a graph's capture.
                if name in self._tables:
                    raise
                results[name] = {"failure": f"{fault!r:.200}"}
                continue
            results[name] = {"error": round(error, 4)}
            if name in self._tables or error <= ERROR_LIMIT:
                stopwatches[name] = stopwatch
            else:
                results[name]["failure"] = "its output is not the reference's"
        for name, us in graphs.race(stopwatches).items():
            results[name]["us"] = us
        return results

    def _our_judge(self, shape, inputs):
        return self._problem.judge(self._plain, inputs, our_numerics(shape))

    def _peer_judge(self, shape, inputs):
        """Checks a peer only by its relative L2 error, since each rounds in its own way."""
        weights = self._plain._replace(quant=as_vllm_runs(shape).quant)
        expected = moe_reference(weights, inputs, activation=shape.act, block=shape.quant_block)
        return lambda out: float((out[:, : shape.model_dim] - expected).norm() / expected.norm())


def _judged_stopwatch(clock, calls, judge):
    """The stopwatch, and the error of the very output that it times."""
    errors = []
    stopwatch = clock.stopwatch(calls, lambda out: errors.append(judge(out)))
    stopwatch()
    return stopwatch, errors[0]
