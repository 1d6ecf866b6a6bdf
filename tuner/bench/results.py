"""What a bench found. `--json` prints these records, and a sweep stores them."""

from enum import Enum
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

Role = Literal["baseline", "table", "against"]
Positive = Annotated[float, Field(gt=0, lt=1e12)]
NotNegative = Annotated[float, Field(ge=0, lt=1e12)]
Share = Annotated[float, Field(ge=0, le=1)]


class Verdict(str, Enum):
    FASTER = "faster"
    NO_DIFFERENT = "no different"
    SLOWER = "slower"
    ANSWERS_DIFFER = "answers differ"
    NOT_USED = "not used"

    @property
    def passes(self) -> bool:
        return self in (Verdict.FASTER, Verdict.NO_DIFFERENT)


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Gain(_Record):
    """How many times faster than the baseline, with its 99% confidence interval."""

    value: Positive
    low: Positive
    high: Positive


class BatchResult(_Record):
    """The medians of one entrant's rounds at one batch size. The baseline has no gains."""

    batch: int = Field(ge=1)
    rounds: int = Field(ge=1)
    tpot_ms: Positive = Field(description="Time per output token, once the whole batch decodes.")
    ttft_ms: Positive = Field(description="Time to first token, as the mean of the batch.")
    throughput: Positive = Field(description="Output tokens a second, the prefill included.")
    tpot_gain: Gain | None = None
    ttft_gain: Gain | None = None
    throughput_gain: Gain | None = None

    def gains(self) -> list[Gain]:
        return [gain for gain in (self.tpot_gain, self.ttft_gain, self.throughput_gain) if gain]


class Answers(_Record):
    """An entrant's log-probabilities beside the baseline's, on the same text."""

    gap: NotNegative = Field(description="The mean absolute difference, in nats.")
    agreement: Share = Field(description="The share of positions with the same top token.")
    limit: NotNegative = Field(description="Answers differ where the gap is above this.")
    differ_in: list[str] = Field(description="Where it is, such as `decode at batch 8`.")


class EntrantResult(_Record):
    """One server. The baseline's `answers` compare it with itself, batched in another way."""

    name: str
    role: Role
    verdict: Verdict | None = Field(
        default=None, description="Null for the baseline, and if it failed."
    )
    evidence: list[str] = Field(default=[], description="What its log says about its table.")
    failure: str | None = Field(
        default=None, description="Why an `--against` entrant has no result."
    )
    batches: list[BatchResult] = []
    answers: Answers | None = None
    repeatable: bool | None = Field(
        default=None, description="Whether a repeat gave the same bits."
    )


class Bench(_Record):
    """One run of `moetune bench`. The entrants are the baseline, the table, and the rest."""

    verdict: Verdict = Field(description="The table's, against the baseline.")
    gain: dict[int, Positive] = Field(description="In time per output token, by batch size.")
    model: str
    engine: str
    engine_version: str | None = None
    gpus: list[str] = []
    server_args: list[str] = Field(default=[], description="The user's own, with secrets hidden.")
    side_by_side: bool = Field(description="False if the servers took turns by restarting.")
    entrants: list[EntrantResult] = Field(min_length=1)
    notes: list[str] = []
    created_at: AwareDatetime
    seconds: NotNegative
