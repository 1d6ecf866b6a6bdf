"""The requests that a bench sends to one server."""

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import httpx

from moetune.kernels.engines.common.server import (
    BATCH_HEADER,
    LOOPBACK,
    PAUSE_HEADER,
    Scores,
    Server,
    Tokens,
)
from moetune.kernels.errors import MoetuneError
from moetune.tuner.bench.process import ServerProcess

# SGLang answers only once it has generated a token.
HEALTH_TIMEOUT_S = 30.0
# How long a server that has dropped a connection gets to write its last words.
DYING_S = 2.0


class NotANumber(MoetuneError):
    """A server's log-probabilities hold a NaN."""


class Mark(NamedTuple):
    """A sequence had this many `tokens`, so many `seconds` after its batch was sent."""

    seconds: float
    tokens: int


class ServerClient:
    """Raises ServerFailed, with the end of the server's log, for whatever goes wrong."""

    def __init__(
        self, api: Server, process: ServerProcess, port: int, key: str | None, timeout_s: float
    ) -> None:
        self.process = process
        self._api, self._timeout_s = api, timeout_s
        self._http = httpx.Client(
            base_url=f"http://{LOOPBACK}:{port}",
            headers={b"Authorization": os.fsencode(f"Bearer {key}")} if key else {},
            timeout=timeout_s,
            # A server closes an idle connection after 5 s, perhaps just as we use it.
            limits=httpx.Limits(max_keepalive_connections=0),
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()
        self.process.stop()

    def is_ready(self) -> bool:
        if ending := self.process.ending():
            raise self.process.failure(f"{ending} as it started")
        try:
            if self._http.get(
                "/health", timeout=min(HEALTH_TIMEOUT_S, self._timeout_s)
            ).is_success:
                return True
        except httpx.TransportError:
            pass
        if time.monotonic() > self.process.started_at + self._timeout_s:
            raise self.process.failure(f"did not start within {self._timeout_s:g} s (--timeout)")
        return False

    def expect_answers_within(self, seconds: float) -> None:
        """Shortens the time after which a request counts as hung."""
        self._http.timeout = self._timeout_s = min(self._timeout_s, seconds)

    def tokenise(self, text: str) -> list[int]:
        with self._failing_clearly():
            reply = self._http.post("/tokenize", json={"prompt": text}).raise_for_status()
            return reply.json()["tokens"]

    def stream(
        self, prompts: Sequence[Tokens], new_tokens: int, interval: int
    ) -> list[list[Mark]]:
        """Generates one batch, and gives each sequence's progress."""
        body = self._api.timed_request(prompts, new_tokens, interval)
        route, headers = self._api.generate_route, {BATCH_HEADER: str(len(prompts))}
        request = self._http.build_request("POST", route, json=body, headers=headers)
        marks: list[list[Mark]] = [[] for _ in prompts]
        with self._failing_clearly():
            for seconds, event in _events(self._arrivals(request)):
                if "error" in event:
                    raise self.process.failure(f"failed a request: {event['error']!s:.300}")
                if progress := self._api.progress(event):
                    index, tokens = progress
                    marks[index].append(Mark(seconds, tokens))
        if (fewest := min(each[-1].tokens if each else 0 for each in marks)) < new_tokens:
            raise self.process.failure(f"ended a sequence after {fewest} of {new_tokens} tokens")
        return marks

    def score(
        self, prompts: Sequence[Tokens], tail: int, new_tokens: int, temperature: float
    ) -> list[Scores]:
        """Generates one batch, and scores it from each prompt's last `tail` tokens on."""
        body = self._api.scored_request(prompts, tail, new_tokens, temperature)
        with self._failing_clearly():
            reply = self._http.post(self._api.generate_route, json=body)
            # These are the words with which Python's encoder refuses a NaN.
            if reply.is_error and "not JSON compliant" in reply.text:
                raise NotANumber
            found = self._api.scores(reply.raise_for_status().json(), prompts, tail)
            for prompt, scores in zip(prompts, found, strict=True):
                if any(math.isnan(each.logprob) for each in (*scores.prompt, *scores.generated)):
                    raise NotANumber
                counts = len(scores.prompt), len(scores.generated)
                if counts != (wanted := (min(tail, len(prompt) - 1), new_tokens)):
                    raise ValueError(f"it scored {sum(counts)} tokens, and not {sum(wanted)}")
        return found

    def _arrivals(self, request: httpx.Request) -> list[tuple[float, bytes]]:
        """The reply's pieces and their times. Parsing waits, so that it delays no piece."""
        pieces, sent = [], time.perf_counter()
        reply = self._http.send(request, stream=True)
        try:
            if reply.is_error:
                reply.read()
                reply.raise_for_status()
            sent += float(reply.headers.get(PAUSE_HEADER, 0))
            for piece in reply.iter_bytes():
                pieces.append((seconds := time.perf_counter() - sent, piece))
                if seconds > self._timeout_s:  # A hung server may still send keep-alives.
                    raise httpx.ReadTimeout("the reply does not end")
        finally:
            reply.close()
        return pieces

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException:
            raise self.process.failure(f"did not answer within {self._timeout_s:.0f} s") from None
        except httpx.HTTPStatusError as error:
            said = " ".join(error.response.text.split())
            what = f"answered {error.request.url.path} with {error.response.status_code}"
            raise self.process.failure(f"{what}: {said:.300}") from None
        except httpx.RequestError as error:
            ending = self.process.ending(DYING_S) or f"dropped a connection ({error})"
            raise self.process.failure(ending) from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            what = f"gave a reply that moetune cannot read ({type(error).__name__}: {error})"
            raise self.process.failure(what) from None


def _events(pieces: Sequence[tuple[float, bytes]]) -> Iterator[tuple[float, dict]]:
    """The JSON events of a server-sent stream, each with the time at which it was whole."""
    rest = b""
    for seconds, piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield seconds, json.loads(line.removeprefix(b"data: "))
