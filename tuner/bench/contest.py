"""The order in which a bench starts, checks and times its servers."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from moetune.tuner.bench import answers, gains
from moetune.tuner.bench.client import NotANumber, ServerClient
from moetune.tuner.bench.entrants import Entrant, Launcher
from moetune.tuner.bench.process import ServerFailed
from moetune.tuner.bench.prompts import Prompts, stand_in_tokens
from moetune.tuner.bench.request import BenchRequest
from moetune.tuner.bench.timing import time_batch

# Without --rounds. Side by side, a batch size stops once its gains are precise, and all
# stop once the rounds have taken TIMING_S.
FEWEST_ROUNDS, MOST_ROUNDS, TIMING_S = 8, 96, 210.0
ROUNDS_BY_RESTARTS = 16
POLL_S = 0.1
# A warm server has hung if a request takes this much longer than twice its whole warm-up.
PATIENCE_S = 300.0

_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|(CUDA|HIP|Cuda)\b.{0,20}out of memory|OUT_OF_MEMORY|STATUS_ALLOC_FAILED"
)


class Crowded(Exception):
    """The servers that share the GPUs do not fit in their memory."""


@dataclass(frozen=True)
class Display:
    """`notice` takes a line to keep, and `status` what is going on and the share that is done."""

    notice: Callable[[str], None] = lambda _: None
    status: Callable[[str, float], None] = lambda _, __: None


class Contest:
    """Fills in the entrants, of which the first is the baseline. Leaving it ends their servers.

    An `--against` entrant that fails is dropped. Any other raises ServerFailed.
    """

    def __init__(
        self,
        request: BenchRequest,
        entrants: Sequence[Entrant],
        launcher: Launcher,
        display: Display,
    ) -> None:
        self._request, self._launcher, self._display = request, launcher, display
        self._entrants, self._baseline = entrants, entrants[0]
        self._cache_bytes: int | None = None
        self._tokenised: Prompts | None = None
        self._stock_log = ""

    def __enter__(self) -> "Contest":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop(self._entrants)

    def run_side_by_side(self, servers: int, cache_bytes: int) -> None:
        """The baseline stays up, and as many others join it as fit. Raises Crowded."""
        self._cache_bytes, others = cache_bytes, self._entrants[1:]
        for stint, first in enumerate(range(0, len(others), servers - 1)):
            wave = others[first : first + servers - 1]
            self._start(wave if stint else [self._baseline, *wave])
            if any(entrant.competes for entrant in wave):
                self._compare_answers([self._baseline, *wave])
                self._time_in_turns([self._baseline, *wave], stint, self._request.rounds)
            self._stop(wave)

    def run_by_restarts(self) -> None:
        """One server at a time, there and back again, so that a steady drift cancels out."""
        rounds = self._request.rounds or ROUNDS_BY_RESTARTS
        there = (self._entrants, rounds - rounds // 2)
        back = (self._entrants[::-1], rounds // 2)
        for stint, (order, count) in enumerate((there, back)):
            for entrant in order:
                if not any(other.competes for other in self._entrants[1:]):
                    return
                if entrant.competes and entrant.client is None:
                    self._stop(self._entrants)
                    self._start([entrant])
                if entrant.competes:
                    self._time_in_turns([entrant], stint, count)
        self._compare_answers(self._entrants)

    def _start(self, entrants: Sequence[Entrant]) -> None:
        """Starts the servers together, warms each up, and reads whether it used its table."""
        for entrant in entrants:
            entrant.client = self._launcher.start(entrant, self._cache_bytes)
        starting = list(entrants)
        while starting := [entrant for entrant in starting if self._is_starting(entrant)]:
            self._display.status(f"starting {', '.join(each.name for each in starting)}", 0)
            time.sleep(POLL_S)
        for entrant in entrants:
            if entrant.competes:
                with self._asking(entrant) as client:
                    self._warm_up(entrant, client)
            if not entrant.competes:
                self._stop([entrant])

    def _is_starting(self, entrant: Entrant) -> bool:
        with self._asking(entrant) as client:
            if not client.is_ready():
                return True
            shrunk = self._launcher.server.shrunk_cache
            if self._cache_bytes and shrunk and shrunk.search(client.process.log()):
                raise Crowded
            seconds = time.monotonic() - client.process.started_at
            self._display.notice(f"{entrant.name} is up after {seconds:.0f} s")
        return False

    def _warm_up(self, entrant: Entrant, client: ServerClient) -> None:
        """Engines compile and look up kernels at the first call of each size."""
        prompts, began = self._prompts(client), time.monotonic()
        batches = answers.checked_batches(self._request.batches, self._launcher.largest_batch)
        samples = []
        for done, batch in enumerate(batches):
            self._display.status(f"sampling the answers of {entrant.name}", done / len(batches))
            samples.append(answers.take_sample(client, prompts, batch))
        entrant.samples, entrant.repeatable = samples, answers.is_repeatable(client, prompts)
        for batch in self._request.batches:
            self._display.status(f"warming up {entrant.name}", 0)
            time_batch(client, prompts.draw(batch, seed="warm-up"))
        client.expect_answers_within(PATIENCE_S + 2 * (time.monotonic() - began))
        log = client.process.log()
        if entrant is self._baseline and entrant.is_stock:
            self._stock_log = log
        entrant.use = entrant.table.use(log, self._stock_log)

    def _compare_answers(self, entrants: Sequence[Entrant]) -> None:
        for entrant in entrants:
            if entrant.competes and entrant.comparison is None:
                self._display.status(f"checking the answers of {entrant.name}", 0)
                with self._asking(self._baseline) as baseline:
                    if any(sample.scores is None for sample in self._baseline.samples):
                        raise NotANumber
                    entrant.comparison = answers.compare(baseline, entrant.samples)

    def _time_in_turns(self, rivals: Sequence[Entrant], stint: int, rounds: int | None) -> None:
        """Each round starts with the next entrant, and all get that round's prompts."""
        batches, most = list(self._request.batches), rounds or MOST_ROUNDS
        began, share_of_time = time.monotonic(), 0.0
        for number in range(most):
            first, share = number % len(rivals), max(number / most, share_of_time)
            for batch in batches:
                names = ", ".join(entrant.name for entrant in rivals if entrant.competes)
                self._display.status(f"timing {names}: round {number + 1}", share)
                for entrant in [*rivals[first:], *rivals[:first]]:
                    if entrant.competes:
                        self._time(entrant, gains.Round(stint, batch, number))
            if rounds:
                continue
            seconds = time.monotonic() - began
            is_late = seconds >= TIMING_S
            share_of_time = 1.0 if is_late else seconds / TIMING_S
            if number + 1 >= FEWEST_ROUNDS and first + 1 == len(rivals):
                batches = [] if is_late else self._imprecise_batches(rivals[1:])

    def _time(self, entrant: Entrant, key: gains.Round) -> None:
        with self._asking(entrant) as client:
            prompts = self._prompts(client).draw(key.batch, seed=f"{key.stint} {key.number}")
            entrant.rounds[key] = time_batch(client, prompts)

    def _imprecise_batches(self, entrants: Sequence[Entrant]) -> list[int]:
        results = (
            result
            for entrant in entrants
            if entrant.competes
            for result in gains.batch_results(entrant.rounds, self._baseline.rounds)
        )
        return sorted({each.batch for each in results if not gains.is_precise(*each.gains())})

    def _prompts(self, client: ServerClient) -> Prompts:
        if self._tokenised is None:
            tokenise = client.tokenise if self._launcher.has_tokenizer else stand_in_tokens
            self._tokenised = Prompts([tokenise(text) for text in self._request.prompts])
        return self._tokenised

    @contextmanager
    def _asking(self, entrant: Entrant) -> Iterator[ServerClient]:
        """A running entrant's client. Decides what its failure means."""
        assert entrant.client is not None
        process = entrant.client.process
        try:
            yield entrant.client
        except NotANumber:
            raise process.failure("gives NaNs, so nothing can be compared with it") from None
        except ServerFailed as error:
            log, patterns = process.log(), (_OUT_OF_MEMORY, self._launcher.server.out_of_memory)
            if any(pattern.search(log) for pattern in patterns):
                if self._cache_bytes:
                    raise Crowded from error
                error = process.failure("ran out of GPU memory")
            if entrant.role != "against":
                raise error from None
            self._display.notice(f"warning: {error}")
            entrant.failure = error.reason
            self._stop([entrant])

    def _stop(self, entrants: Sequence[Entrant]) -> None:
        clients = [entrant.client for entrant in entrants if entrant.client]
        for client in clients:
            client.process.begin_to_stop()
        for client in clients:
            client.close()
        for entrant in entrants:
            entrant.client = None
