"""Markdown for a pull request, in which users' text stays text."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence

_MARKUP = re.compile(r"([\\`*_\[\]<>|&#@~$!])")


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numbers: Container[int] = ()
) -> Iterator[str]:
    """A table's lines, and a blank one. The columns at `numbers` are aligned right."""
    rule = ["--:" if place in numbers else "---" for place in range(len(header))]
    for cells in (header, rule, *rows):
        yield "| " + " | ".join(re.sub(r"(?<!\\)\|", r"\\|", str(cell)) for cell in cells) + " |"
    yield ""


def text(value: object) -> str:
    """Text on one line, escaped so that Markdown makes no link, mention or markup of it."""
    return _MARKUP.sub(r"\\\1", " ".join(str(value).split()))


def code(value: object) -> str:
    words = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    return f"{fence} {words} {fence}" if "`" in words or not words else f"`{words}`"
