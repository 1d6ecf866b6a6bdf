"""Tunes a layer for the installed vLLM on this GPU, and measures what that was worth.

    python -m tests.bench.vllm_live OUT_DIR

Each part runs in a process of its own, so a failed one costs only its own figures. They are
printed and added to OUT_DIR/figures.jsonl as they come. It ends within `--seconds`.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, mean, median, stdev

from moetune.kernels.backends.json_configs.configs import TOKENS
from moetune.kernels.backends.replay.landscape import CONFIG_COLUMNS, read_landscape
from moetune.kernels.engines.vllm.backend import DIALECT
from moetune.tuner.measure.compile_pool import usable_cores

LANDSCAPE = Path(__file__).parents[1] / "data/landscapes/qwen3-30b.csv.gz"
MOETUNE = (sys.executable, "-m", "moetune")
# A sweep that overruns its goal of 120 s should still leave winners for the later parts.
SWEEP_LIMIT_S = 125
ROUTINGS = 16
ROUNDS = 15
PEER_SECONDS = 45
# vLLM's benchmark_moe.py: calls in a graph, replays to warm up, and replays to time.
PEER_CALLS, PEER_WARM_UPS, PEER_REPLAYS = 10, 5, 20


class Bench:
    """What the parts share. `scratch` holds the database, the caches and the export."""

    def __init__(self, arguments, scratch):
        self.out, self.scratch, self.tokens = arguments.out, scratch, arguments.tokens
        self.deadline = time.time() + arguments.seconds
        self.recordings = read_landscape([arguments.landscape]).recordings
        self.layer = next(iter(self.recordings)).layer()
        self.export = scratch / "export"

    def report(self, figure, **values):
        values = {k: round(v, 4) if isinstance(v, float) else v for k, v in values.items()}
        with (self.out / "figures.jsonl").open("a") as file:
            print(json.dumps({"figure": figure, **values}), file=file)
        shown = (f"{k}={v}" for k, v in values.items() if not isinstance(v, dict | list))
        print(f"{figure}:", *shown, flush=True)

    def reported(self, figure):
        lines = map(json.loads, (self.out / "figures.jsonl").read_text().splitlines())
        return [line for line in lines if line["figure"] == figure]

    def use_cache(self, name):
        os.environ["TRITON_CACHE_DIR"] = str(self.scratch / name)

    def run(self, part):
        """Whether the part ended well. Nothing that it started outlives it."""
        process = multiprocessing.get_context("spawn").Process(target=_alone, args=(part, self))
        start = time.time()
        process.start()
        try:
            process.join(max(self.deadline - start, 0))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        self.report("part", name=part.__name__, status=process.exitcode, s=time.time() - start)
        return process.exitcode == 0


def _alone(part, bench):
    os.setsid()
    os.environ.pop("VLLM_TUNED_CONFIG_FOLDER", None)
    part(bench)
    os._exit(0)  # Unloading vLLM takes seconds.


def warm_up(bench):
    """Leaves Python's bytecode and the disk's cache as on a machine in use. Compiles nothing."""
    bench.use_cache("unused")
    coordinator = (
        "import moetune.api.cli, moetune.tuner.sweep.scheduler, moetune.api.service.local"
    )
    with subprocess.Popen([sys.executable, "-c", coordinator]):
        runner = DIALECT.runner({})
        device, untuned = runner.device(), runner.vllm.untuned(bench.layer)
    bench.report(
        "machine",
        device=device.name,
        arch=device.arch,
        software=device.software,
        cores=usable_cores(),
        layer=str(bench.layer),
        ships_a_file=bool(untuned.shipped_tokens),
    )


def sweep(bench):
    """The real command, from an empty database and an empty compile cache to the export."""
    bench.use_cache("kernels")
    shapes, database = bench.scratch / "shapes.csv", ("--db", bench.scratch / "moetune.db")
    rows = [bench.layer.with_token(token).key() for token in bench.tokens]
    lines = [rows[0].keys(), *(map(str, row.values()) for row in rows)]
    shapes.write_text("".join(",".join(line) + "\n" for line in lines))
    options = ("--backend", "vllm", "--time-limit", str(SWEEP_LIMIT_S), "-o", bench.export)
    start = time.perf_counter()
    done = subprocess.run(
        [*MOETUNE, "sweep", shapes, *options, "--json", *database], stdout=subprocess.PIPE
    )
    wall_s = time.perf_counter() - start
    trials = ("--format", "trials", "-o", bench.out / "trials.csv")
    subprocess.run([*MOETUNE, "export", *trials, *database], stderr=subprocess.DEVNULL)
    result = json.loads(done.stdout)
    bench.report(
        "sweep",
        wall_s=wall_s,
        **{name: result[name] for name in ("status", "trials", "failed_trials", "failed_shapes")},
        kernels=len(list(bench.scratch.glob("kernels/*/*.ttir"))),
    )
    bench.report("seconds", **result["seconds"])
    for winner in result["winners"]:
        bench.report("winner", **{k: winner[k] for k in ("token", "us", "default_us", "params")})
    done.check_returncode()


def side_by_side(bench):
    """Re-times the sweep's results on routings that it has not seen."""
    bench.use_cache("kernels")
    runner = DIALECT.runner({})
    # Forked before the GPU is touched.
    with multiprocessing.get_context("fork").Pool(usable_cores()) as compilers:
        stage = Stage(bench.layer, runner, compilers)
        failures = []
        for comparison in (beside_the_exhaustive_best, through_the_loader):
            try:
                comparison(bench, stage)
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)
                failures.append(comparison.__name__)
    if failures:
        sys.exit(f"failed: {', '.join(failures)}")


def beside_the_exhaustive_best(bench, stage):
    winners = {line["token"]: line["params"] for line in bench.reported("winner")}
    pairs = {}
    for shape, recording in bench.recordings.items():
        best = min(recording.samples, key=lambda config: recording.samples[config].true_us)
        if shape.token in winners:
            pairs[shape] = (winners[shape.token], dict(zip(CONFIG_COLUMNS, best, strict=True)))
    stage.compile([(shape, config) for shape, pair in pairs.items() for config in pair])
    ratios = []
    for shape, (ours, best) in pairs.items():
        us, best_us = stage.race(stage.stopwatch(shape, ours), stage.stopwatch(shape, best))
        ratios.append(us / best_us)
        times = {"token": shape.token, "us": us, "best_us": best_us, "ratio": ratios[-1]}
        bench.report("beside the best", **times, config=ours, best_config=best)
    summary = {"counts": len(ratios), "geomean": geometric_mean(ratios), "worst": max(ratios)}
    bench.report("winner / exhaustive best", **summary)


def through_the_loader(bench, stage):
    """With no config forced. The counts between the tuned ones are where a winner serves last."""
    from tests.bench.peers import use_tuned_folder

    between = {(low + high) // 2 + side for low, high in pairwise(bench.tokens) for side in (0, 1)}
    between = sorted({*between, 5, 2 * bench.tokens[-1]} - set(bench.tokens))  # 5 is first to sort
    shapes = [bench.layer.with_token(token) for token in (*bench.tokens, *between)]
    (file,) = bench.export.iterdir()
    table = {int(token): config for token, config in json.loads(file.read_text()).items()}
    chosen = {}
    for folder in (None, bench.export):
        use_tuned_folder(folder)
        chosen[folder] = {shape: stage.vllm.chosen(shape) for shape in shapes}
    loaded = all(stage.vllm.chosen(bench.layer.with_token(t)) == table[t] for t in table)
    bench.report("loader", file=file.name, keys=len(table), picked_up=loaded, table=table)
    stage.compile([job for configs in chosen.values() for job in configs.items()])
    for kind, tokens in (("tuned", bench.tokens), ("between", between)):
        ratios = []
        for shape in map(bench.layer.with_token, tokens):
            stopwatches = []
            for folder in chosen:
                use_tuned_folder(folder)
                stopwatches.append(stage.stopwatch(shape))
            without_us, us = stage.race(*stopwatches)
            ratios.append(us / without_us)
            same = chosen[None][shape] == chosen[bench.export][shape]
            times = {"token": shape.token, "us": us, "without_us": without_us}
            bench.report(f"{kind} count", **times, ratio=ratios[-1], same_config=same)
        summary = {"geomean": geometric_mean(ratios), "best": min(ratios), "worst": max(ratios)}
        bench.report(f"with / without the file, {kind} counts", counts=len(ratios), **summary)


class Stage:
    """One layer's weights on the GPU, and a pool that compiles for it."""

    def __init__(self, layer, runner, compilers):
        from moetune.kernels.harness.problems import problem_for
        from moetune.kernels.harness.timing import GraphClock

        self.vllm, self._device, self._compilers = runner.vllm, runner.device(), compilers
        self._problem, self._clock = problem_for(layer, "cuda"), GraphClock()
        self._weights = runner.arrange(layer, self._problem.weights())

    def compile(self, jobs):
        self._compilers.starmap(partial(_compile, self._device.arch), jobs, chunksize=1)

    def stopwatch(self, shape, config=None):
        from moetune.kernels.harness.problems import Routes

        seeds = range(100, 100 + ROUTINGS)
        first, *others = (self._problem.inputs(shape.token, Routes.UNEQUAL, s) for s in seeds)
        inputs = [first, *(other._replace(x=first.x) for other in others)]
        calls = [partial(self.vllm.fused_experts, shape, self._weights, each) for each in inputs]
        with self.vllm.forcing(config) if config else nullcontext():
            stopwatch = self._clock.stopwatch(calls)
        return lambda inputs=inputs: stopwatch()  # A graph holds addresses, not tensors.

    def race(self, *stopwatches):
        """Median times. They take turns at going first, so that drift touches them alike."""
        times = {stopwatch: [] for stopwatch in stopwatches}
        for turn in range(ROUNDS):
            for stopwatch in stopwatches[:: -1 if turn % 2 else 1]:
                times[stopwatch].append(stopwatch())
        return [median(taken) for taken in times.values()]


def _compile(arch, shape, config):
    from moetune.kernels.engines.vllm.backend.precompile import precompile

    precompile(shape, config, arch)


def vllms_method(bench):
    """Configs drawn from vLLM's grid, each tried cold and then warm at one token count."""
    from moetune.kernels.engines.vllm.backend.precompile import specialisation

    bench.use_cache("peer")
    runner, chance = DIALECT.runner({}), random.Random(0)
    shapes, arch = [bench.layer.with_token(t) for t in bench.tokens], runner.device().arch
    variants = {specialisation(shape, 16, arch): shape for shape in shapes}
    for shape in variants.values():  # What is paid only once must not be multiplied.
        seconds_to_try(runner.vllm, shape, runner.vllm.default(shape))
    grid = list(next(iter(bench.recordings.values())).samples)
    chance.shuffle(grid)
    chance.shuffle(shapes)
    end = min(time.time() + PEER_SECONDS, bench.deadline - 5)
    for index, values in enumerate(grid):
        if index > 1 and time.time() > end:
            break
        config, shape = dict(zip(CONFIG_COLUMNS, values, strict=True)), shapes[index % len(shapes)]
        (cold_s, runs), (warm_s, _) = (seconds_to_try(runner.vllm, shape, config) for _ in "12")
        bench.report(
            "vLLM's method",
            token=shape.token,
            runs=runs,
            compile_s=cold_s - warm_s,
            timing_s=warm_s,
            grid=len(grid),
            variants=len(variants),
            config=config,
        )


def seconds_to_try(engine, shape, config):
    """What vLLM's tuner spends on one config at one token count, and whether it runs.

    Like that tuner it draws new weights each time. It leaves out the top-k kernel.
    """
    import torch

    from moetune.kernels.backends.json_configs.weights import LoadedWeights
    from moetune.kernels.errors import InvalidCandidate
    from moetune.kernels.harness.compiling import invalid_if_triton_refuses
    from moetune.kernels.reference import MoeInputs

    start = time.perf_counter()
    draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    w1 = draw(shape.expert, 2 * shape.inter_dim, shape.model_dim)
    w2 = draw(shape.expert, shape.model_dim, shape.inter_dim)
    scores, ids = draw(PEER_REPLAYS, shape.token, shape.expert).float().topk(shape.topk)
    inputs = MoeInputs(draw(shape.token, shape.model_dim), scores[0].softmax(-1), ids[0].int())
    call = partial(engine.fused_experts, shape, LoadedWeights(w1, w2), inputs)
    try:
        with engine.forcing(config), invalid_if_triton_refuses():
            call()
            torch.cuda.synchronize()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                for _ in range(PEER_CALLS):
                    call()
    except InvalidCandidate:
        torch.cuda.synchronize()
        return time.perf_counter() - start, False
    for _ in range(PEER_WARM_UPS):
        graph.replay()
    for routing in ids:
        inputs.topk_ids.copy_(routing)
        torch.cuda.synchronize()
        graph.replay()
        torch.cuda.synchronize()
    return time.perf_counter() - start, True


def extrapolate(bench):
    """Triton compiles each config once for each variant that the token counts make of it."""
    samples, sweeps = bench.reported("vLLM's method"), bench.reported("sweep")
    if len(samples) < 2:
        return
    grid, variants = samples[0]["grid"], samples[0]["variants"]
    for compiles in sorted({1, variants}):
        totals = [
            grid * (compiles * sample["compile_s"] + len(bench.tokens) * sample["timing_s"])
            for sample in samples
        ]
        bench.report(
            "vLLM's method, extrapolated",
            compiles_per_config=compiles,
            sample=len(samples),
            s=mean(totals),
            standard_error_s=stdev(totals) / len(totals) ** 0.5,
            times_our_sweep=mean(totals) / sweeps[0]["wall_s"] if sweeps else None,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("--landscape", type=Path, default=LANDSCAPE, help="of a bf16 layer")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS, help="ascending")
    parser.add_argument("--seconds", type=float, default=230)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "figures.jsonl").write_text("")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        bench = Bench(arguments, Path(scratch))
        passed = [bench.run(part) for part in (warm_up, sweep, side_by_side, vllms_method)]
        extrapolate(bench)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
