"""Checks and times the survey's trials in a child process, which may crash or hang."""

import multiprocessing
import time
from contextlib import suppress
from functools import cache, partial
from statistics import median

import torch

from moetune.kernels.harness.accuracy import check_routes, poisoned_allocations
from moetune.kernels.ops.router.launch import new_choices
from tests.bench import graphs, router, router_sizes
from tests.bench.router_trials import H100, TORCH

DEVICE = "cuda"
FEWEST_CALLS, MOST_CALLS, REPLAYS = 3, 12, 3
CHECKED_ROWS = 256
# The longest wait for a result. A process's first also waits for CUDA to start.
PATIENCE_S, FIRST_PATIENCE_S = 10, 25


class Timer:
    """`entrants` has a function like `run_router` for each entrant but torch."""

    def __init__(self, entrants, deadline):
        self._entrants, self._deadline = entrants, deadline
        self._start()

    def results(self, method, trials):
        """Each trial with its cells. A crash fails the trial in hand, and skips those after it."""
        with suppress(OSError):  # Reading reports a process that has died.
            self._pipe.send((method, trials))
        for trial in trials:
            left = self._deadline - time.monotonic()
            try:
                if not self._pipe.poll(max(min(self._patience, left), 0)):
                    raise TimeoutError("no result")
                cells = self._pipe.recv()
            except (EOFError, OSError) as error:
                if time.monotonic() < self._deadline:
                    yield trial, {"failure": f"the timing process was lost: {error!r}"}
                    self.stop()
                    self._start()
                return
            self._patience = PATIENCE_S
            yield trial, cells

    def stop(self):
        self._process.kill()
        self._pipe.close()

    def _start(self):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._entrants), daemon=True)
        self._process.start()
        self._patience = FIRST_PATIENCE_S
        theirs.close()


def as_router(trial, entrants):
    """A function of a call's logits, hidden, ground and alpha, which gives its weights and ids."""
    if trial.entrant == TORCH:
        return partial(router.with_torch, trial.shape.topk)

    def run(logits, hidden, ground, alpha):
        choices = new_choices(logits, trial.shape.topk)
        entrants[trial.entrant](trial.plan, H100, logits, hidden, ground, alpha, choices)
        return choices.weights, choices.ids

    return run


def _serve(pipe, entrants):
    _flush_cache()
    while True:
        method, trials = pipe.recv()
        for cells in {"screen": _screen, "race": _race}[method](trials, entrants):
            pipe.send(cells)


def _screen(trials, entrants):
    """A quick timing of each trial that gives right answers."""
    for trial in trials:
        try:
            run, calls = as_router(trial, entrants), _calls(trial.shape)
            # torch rounds 16-bit scores, so it would fail the check.
            error = "" if trial.entrant == TORCH else f"{_error(run, *calls[0]):.1e}"
            replay_us = graphs.capture([partial(run, *call) for call in calls])
            times = []
            for _ in range(1 + REPLAYS):
                _flush_cache()
                times.append(replay_us())
            yield {"us": round(median(times[1:]), 2), "error": error}
        except Exception as failure:
            # If the context is poisoned, this ends the process, and a new one takes over.
            torch.cuda.synchronize()
            yield {"failure": repr(failure)[:200]}


def _race(trials, entrants):
    """Times one size's trials side by side, as the benchmark does."""
    routers = {trial: as_router(trial, entrants) for trial in trials}
    times = router.race(trials[0].shape, routers, DEVICE)
    return [{"us": times[trial]} for trial in trials]


def _error(run, logits, hidden, ground, alpha):
    with poisoned_allocations():
        weights, ids = run(logits, hidden, ground, alpha)
    # An odd stride meets every row of a tile.
    rows = slice(None, None, len(logits) // CHECKED_ROWS | 1)
    hidden = None if hidden is None else hidden[rows]
    return check_routes(weights[rows], ids[rows], logits[rows], hidden, ground, alpha)


@cache
def _calls(shape):
    count = router_sizes.copies_to_outlast_the_cache(shape)
    return router_sizes.distinct_calls(shape, min(max(count, FEWEST_CALLS), MOST_CALLS), DEVICE)


def _flush_cache():
    """Flushes the cache by reading, since dirty lines would slow the next kernel."""
    _filler().sum()


@cache
def _filler():
    return torch.zeros(torch.cuda.get_device_properties(0).L2_cache_size, device=DEVICE)
