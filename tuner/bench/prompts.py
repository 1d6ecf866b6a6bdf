"""The text that a bench sends: moetune's own prompts, or those of `--prompts`."""

import random
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from moetune.kernels.engines.common.server import Tokens
from moetune.kernels.errors import InputError
from moetune.kernels.table.text import decode, parse_json, read_document

BUILT_IN = Path(__file__).with_name("prompts.json")
# Each prompt costs a request to the tokenizer, and more would not change the result.
MOST_PROMPTS = 1024
# Every vocabulary is larger than this.
STAND_IN_TOKENS = range(10, 1000)
BYTES_PER_TOKEN = 3
CUT_TOKENS = 3


def read_prompts(path: Path | None) -> list[str]:
    """A line each, or in a .json or .jsonl file a string or an object each."""
    path = path or BUILT_IN
    try:
        text, entries = decode(read_document(path)), list[object]()
        lines = [
            (n, line) for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()
        ]
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix == ".json":
            document = parse_json(text)
            entries = document if isinstance(document, list) else [document]
        elif suffix == ".jsonl":
            entries = [_json_line(line, number) for number, line in lines]
        else:
            entries = [line for _, line in lines]
        prompts = [prompt for prompt in map(_text_of, entries) if prompt.strip()]
        if not prompts:
            raise InputError("holds no prompt")
    except InputError as error:
        raise error.at(source=str(path)) from None
    return random.Random(0).sample(prompts, MOST_PROMPTS) if prompts[MOST_PROMPTS:] else prompts


def _json_line(line: str, number: int) -> object:
    try:
        return parse_json(line)
    except InputError as error:
        raise InputError(error.reason, line=number) from None


def _text_of(entry: object) -> str:
    match entry:
        case str(text) | {"prompt": str(text)} | {"text": str(text)} | {"content": str(text)}:
            return text.encode(errors="replace").decode()
        case {"messages": list(parts)} | {"content": list(parts)}:
            return "\n".join(map(_text_of, parts))
    raise InputError(f"has an entry with no `prompt`, `text` or `messages`: {entry!r:.60}")


def estimated_tokens(text: str) -> int:
    """A generous guess, for sizing the KV cache before any tokenizer has loaded."""
    return len(text.encode()) // BYTES_PER_TOKEN + 1


def stand_in_tokens(text: str) -> list[int]:
    """For a model with no tokenizer: a token for each word or sign, the same wherever it is."""
    words = re.findall(r"[A-Za-z]+|\S", text)
    return [STAND_IN_TOKENS[zlib.crc32(word.encode()) % len(STAND_IN_TOKENS)] for word in words]


class Prompts:
    """Tokenised prompts, from which every entrant draws the same batches."""

    def __init__(self, tokenised: Sequence[Tokens]) -> None:
        self._tokenised = tokenised

    def draw(self, count: int, seed: str, longest: int | None = None) -> list[Tokens]:
        """A batch. A prompt that comes up again is cut a little shorter each time.

        Equal prompts would decode equal tokens and choose the same experts, so the batch would
        read far fewer weights than real traffic does.
        """
        order = random.Random(seed).sample(self._tokenised, len(self._tokenised))
        batch = []
        for number in range(count):
            repeat, place = divmod(number, len(order))
            prompt = order[place][:longest]
            cut = repeat * CUT_TOKENS % (len(prompt) // 2 + 1)
            batch.append(prompt[: max(len(prompt) - cut, 1)])
        return batch
