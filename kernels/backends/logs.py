"""What a backend finds in its engine's server log: the MoE lookups that missed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape

# The words with which a logged key names its device, if it does.
LoggedDevice = tuple[str, ...]


@dataclass(frozen=True)
class MissingFile:
    """A config file that an engine did not find. A model must supply what its name leaves out.

    `quants` are the quantisations that the name may stand for, the likeliest first, and
    `quant_words` is how the name spells them. `block` is the name's quant block, if it has one,
    and `backend` is the one whose files are of this kind. `stand_in` is the tuned file that the
    engine read in its place, in words, if it did not fall back on its default.
    """

    engine: str
    expert: int
    inter_dim: int
    quants: tuple[str, ...]
    quant_words: str
    block: int = 0
    backend: str = ""
    stand_in: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"E={self.expert},N={self.inter_dim}"


@dataclass
class Log:
    """What has been found in one log. `misses` are whole keys, and `missing_files` parts of some.

    Each maps to its line, where that is known. `damaged` counts the lines that could not be read.
    `engine` names the server that wrote the log, if it shows that, and `backend` is the one whose
    lines gave the `misses`. The `clamped_layers` have a clamp, whose limit no line gives.
    """

    source: str
    misses: dict[tuple[LoggedDevice, MoeShape], int | None] = field(default_factory=dict)
    missing_files: dict[MissingFile, int | None] = field(default_factory=dict)
    clamped_layers: set[MoeShape] = field(default_factory=set)
    has_hits: bool = False
    damaged: int = 0
    first_damage: InputError | None = None
    engine: str | None = None
    backend: str | None = None


class LogLines(ABC):
    """One engine's lines. The text is ASCII, with its colour codes removed."""

    example: str  # for the message that a log has no such line

    @abstractmethod
    def occur_in(self, text: bytes) -> bool:
        """Whether any of them does, a hit or a miss."""

    @abstractmethod
    def read(self, log: Log, text: bytes, end: int, lines_before: int) -> None:
        """Add one window of the text to `log`. The next window repeats this one from `end` on."""
