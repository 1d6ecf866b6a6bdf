"""What a server's log shows of expert parallelism, which AITER's lines leave out."""

import re
from dataclasses import dataclass, field

# The ends of a line's prefix: vLLM's `(Worker_TP4_EP4 pid=7)`, and SGLang's `[... TP4 EP4]`.
_EP_RANK = re.compile(rb"EP(?<=[_ ]EP)(\d{1,4})(?: pid=|\])")
_TP_RANK = re.compile(rb"TP(?:(?<=_TP)\d{1,4} pid=|(?<= TP)\d{1,4}\])")
# What each logs once as it starts: vLLM's `[EP Rank 0/8]`, and SGLang's `ep_size=8`.
_EP_SIZES = (
    re.compile(rb"\[EP Rank \d{1,4}/([1-9]\d{0,3})\]"),
    re.compile(rb"""ep_size(?<!\wep_size)\\{0,7}['"]?[=:] ?([1-9]\d{0,3})\b"""),
)


@dataclass
class LoggedRanks:
    """`ep_ranks` wrote some line, and `ep_size` is stated in one. Without EP, ranks are TP's."""

    ep_ranks: set[int] = field(default_factory=set)
    ep_size: int = 0
    has_tp_ranks: bool = False

    def read(self, text: bytes) -> None:
        self.ep_ranks.update(map(int, set(_EP_RANK.findall(text))))
        sizes = (int(size) for line in _EP_SIZES for size in line.findall(text))
        self.ep_size = max([self.ep_size, *sizes])
        self.has_tp_ranks = self.has_tp_ranks or bool(_TP_RANK.search(text))

    @property
    def least_ep(self) -> int:
        """The engines name an EP rank only where there are several."""
        return max(*self.ep_ranks, 1) + 1 if self.ep_ranks else 1

    @property
    def certain_ep(self) -> int | None:
        if self.ep_size >= self.least_ep:
            return self.ep_size
        return 1 if self.has_tp_ranks and not self.ep_ranks else None

    @property
    def likely_ep(self) -> int | None:
        """None if the log shows no rank. With some ranks missing, the next power of two."""
        if self.certain_ep or not self.ep_ranks:
            return self.certain_ep
        least = self.least_ep
        return least if len(self.ep_ranks) == least else 2 ** (least - 1).bit_length()

    def allows(self, ep: int) -> bool:
        return ep == self.certain_ep if self.certain_ep else ep >= self.least_ep
