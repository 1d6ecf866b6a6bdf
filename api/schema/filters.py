"""The filters that pick winners and trials, under the names that users know."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from moetune.db import Selection

Count = Annotated[int, Field(ge=0, le=2**53)]
Patched = Annotated[bool, Field(description="The best for an engine with moetune's patches.")]


class Filters(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    backend: str | None = Field(None, examples=["triton"])
    device: str | None = Field(
        None, description="An architecture (gfx950, sm_90, cpu) or a device's name."
    )
    cu_num: Count | None = Field(None, description="Only devices with this many CUs or SMs.")
    sweep: Count | None = Field(None, description="Only this sweep's results.")
    import_id: Count | None = Field(None, description="Only this import's rows.")
    label: str | None = Field(None, description="Only the rows of this label's release.")
    software: str | None = Field(None, description="Only this software, as winners spell it.")

    def selection(self, kind: str | None = None) -> Selection:
        named = {name: getattr(self, name) for name in Filters.model_fields}
        return Selection(sweep_id=named.pop("sweep"), kind=kind, **named)


class FilterChoices(BaseModel):
    """The values that each filter can take."""

    backend: list[str]
    device: list[str]
    cu_num: list[int]
    software: list[str]
    label: dict[str, list[int]] = Field(description="The sweeps that each serves, newest first.")
