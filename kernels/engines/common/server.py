"""What `moetune bench` must know of an engine's HTTP server. Nothing here sends a request."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

LOOPBACK = "127.0.0.1"
# A timed request gives its number of prompts. The reply may give seconds that are not to count.
BATCH_HEADER, PAUSE_HEADER = "x-moetune-batch", "x-moetune-pause"

Tokens = Sequence[int]
Json = Mapping[str, Any]


@dataclass(frozen=True)
class ServerSetup:
    """One start of a server. `arguments` are the user's own.

    The KV cache must hold `cache_tokens`. A server that shares its GPUs with another is given
    `cache_bytes` on each for that. `name` is the same in every bench, and is None for the stock
    baseline. `scratch` is an empty folder.
    """

    model: str
    arguments: Sequence[str]
    port: int
    largest_batch: int
    cache_tokens: int
    cache_bytes: int | None
    name: str | None
    scratch: Path

    @property
    def shares_gpus(self) -> bool:
        return self.cache_bytes is not None


class Score(NamedTuple):
    """A token of a sequence, its log-probability, and the likeliest token in its place."""

    token: int
    logprob: float
    top_token: int


class Scores(NamedTuple):
    """One sequence's scores: those of its prompt's last tokens, and of the generated ones."""

    prompt: list[Score]
    generated: list[Score]


class Server(ABC):
    """An engine's command line and HTTP API. Its `server.py` holds one, as `SERVER`."""

    generate_route: ClassVar[str]
    # The variable that names a folder of JSON configs, and where in it a lone file must lie.
    config_variable: ClassVar[str]
    config_subfolder: ClassVar[str]
    # The log line for a config file that was read. Its group is the file's path.
    config_hit: ClassVar[re.Pattern[str]]
    # What makes the engine run its Triton kernel, and AITER's kernels.
    triton_switch: ClassVar[str]
    aiter_switch: ClassVar[str]
    # How it says that memory is short, besides torch's words; and that it shrank its KV cache.
    out_of_memory: ClassVar[re.Pattern[str]]
    shrunk_cache: ClassVar[re.Pattern[str] | None] = None
    cache_option: ClassVar[str]
    tokenizer_option: ClassVar[str]
    api_key_variable: ClassVar[str | None] = None

    @abstractmethod
    def command(self, setup: ServerSetup) -> list[str]:
        """The server on loopback, with no prefix cache, and logging which configs it reads."""

    @abstractmethod
    def environment(self, setup: ServerSetup) -> dict[str, str]:
        """The variables to add. They keep its ranks on loopback, and its usage reports off."""

    @abstractmethod
    def gpu_count(self, arguments: Sequence[str]) -> int | None:
        """How many GPUs it takes, or None if the arguments do not tell."""

    @abstractmethod
    def timed_request(self, prompts: Sequence[Tokens], new_tokens: int, interval: int) -> Json:
        """Streams one batch greedily, with an event for a sequence's every `interval` tokens."""

    @abstractmethod
    def progress(self, event: Json) -> tuple[int, int] | None:
        """The index of an event's sequence and its tokens so far, if it is about a sequence."""

    @abstractmethod
    def scored_request(
        self, prompts: Sequence[Tokens], tail: int, new_tokens: int, temperature: float
    ) -> Json:
        """Generates one batch, and scores the new tokens and the last `tail` of each prompt."""

    @abstractmethod
    def scores(self, reply: Any, prompts: Sequence[Tokens], tail: int) -> list[Scores]:
        """The reply to `scored_request`, by sequence. A prompt's first token has no score."""


def option(arguments: Sequence[str], *names: str) -> str | None:
    """An option's last value, or None if it is absent. As for vLLM, `_` may stand for `-`."""
    found = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = argument.partition("=")
        if name.replace("_", "-") in names:
            found = value if equals else following
    return found


def size_option(arguments: Sequence[str], *names: str) -> int:
    """A parallel size. One that is no number counts as 1, and the server then refuses it."""
    value = option(arguments, *names) or ""
    return max(int(value), 1) if value.isdecimal() else 1


def defaults(arguments: Sequence[str], values: Mapping[str, object]) -> list[str]:
    """Those options and their values that the arguments lack."""
    missing = {name: value for name, value in values.items() if option(arguments, name) is None}
    return [str(word) for pair in missing.items() for word in pair]
