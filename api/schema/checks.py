"""The checks of one run of `verify`, as it tells them to a server, and what became of them."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field
from typing_extensions import Self

from moetune.api.schema.shapes import CandidateColumns
from moetune.db import Check, Target
from moetune.db.bars import Recorded
from moetune.kernels.candidates import ParamValue
from moetune.kernels.results import Device
from moetune.kernels.shapes import SHAPE_KINDS, counted
from moetune.kernels.table import parse_shape

Name = Annotated[str, Field(min_length=1, max_length=1000)]


class CheckView(BaseModel):
    backend: Name
    device: Name = Field(description="The architecture.")
    cu_num: int = Field(ge=0, lt=2**31)
    device_name: Name
    software: str
    kind: Literal["moe", "router"]
    shape: dict[str, ParamValue] = Field(description="The shape's columns.")
    candidate: CandidateColumns
    failure: str | None = Field(None, min_length=1, description="Null if it passed.")

    @classmethod
    def of(cls, check: Check) -> Self:
        device = check.target.device
        return cls.model_validate(
            {
                "backend": check.target.backend,
                "device": device.arch,
                "cu_num": device.cu_num,
                "device_name": device.name,
                "software": device.software,
                "kind": check.shape.kind,
                "shape": check.shape.columns(),
                "candidate": check.candidate.columns(),
                "failure": check.failure,
            }
        )

    def check(self) -> Check:
        """Raises InputError for a shape that cannot be."""
        device = Device(self.device, self.cu_num, self.device_name, self.software)
        cells = {name: str(value) for name, value in self.shape.items()}
        shape = parse_shape(cells, SHAPE_KINDS[self.kind])
        return Check(Target(self.backend, device), shape, self.candidate.candidate, self.failure)


class ChecksBody(BaseModel):
    started_at: float = Field(
        ge=0, lt=2**33, description="When the run began, in Unix time. A run is stored once."
    )
    checks: list[CheckView]

    @classmethod
    def of(cls, checks: Sequence[Check], started_at: float) -> Self:
        return cls(started_at=started_at, checks=list(map(CheckView.of, checks)))


def sentences(recorded: Recorded) -> list[str]:
    """What a run's checks have changed, for its user to read."""
    said = [
        f"{move.label} is now at release {move.release}, "
        f"with {counted(len(move.changes), 'row')} changed"
        for move in recorded.moves
    ]
    if recorded.failures:
        barred = "What failed is barred from every export for this card"
        said.insert(0, f"{barred}; `moetune withdraw {recorded.subject}` lifts that")
    return said
