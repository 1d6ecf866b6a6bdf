"""The query parameters that routes share. `guards.known_parameters` refuses any other."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from moetune.api.service.orders import Device, Quant
from moetune.db import Selection
from moetune.kernels.shapes import LARGEST_SIZE

MAX_PAGE = 10_000

Size = Annotated[int, Field(ge=1, le=LARGEST_SIZE)]
Count = Annotated[int, Field(ge=0, le=2**53)]
Column = Annotated[str | None, Field(description="Only shapes with this column.")]
Patched = Annotated[bool, Field(description="The best for an engine with moetune's patches.")]


class Filters(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    backend: str | None = Field(None, examples=["triton"])
    device: Device = None
    cu_num: Count | None = Field(None, description="Only devices with this many CUs or SMs.")
    sweep: Count | None = Field(None, description="Only this sweep's results.")
    label: str | None = Field(None, description="Only sweeps with this label.")
    software: str | None = Field(None, description="Only this software, as winners spell it.")

    def selection(self, kind: str | None = None) -> Selection:
        return Selection(
            self.backend, self.device, self.cu_num, self.software, self.sweep, self.label, kind
        )

    def call(self) -> dict[str, Any]:
        """The columns that a subclass adds."""
        return self.model_dump(exclude={*Filters.model_fields, "patched"})


class TableQuery(Filters):
    patched: Patched = False
    no_shipped: bool = Field(False, description="Leave out the rows that came with the engine.")


class RouterQuery(Filters):
    token: Size = Field(examples=[16])
    model_dim: Size = Field(examples=[7168])
    expert: Size = Field(examples=[256])
    topk: Size | None = None
    dtype: Column = None
    grounded: Column = None


class MoeQuery(Filters):
    token: Size = Field(examples=[16])
    model_dim: Size = Field(examples=[7168])
    inter_dim: Size = Field(examples=[256])
    expert: Size = Field(examples=[257])
    topk: Size = Field(examples=[9])
    quant: Quant = None
    act_type: Column = None
    dtype: Column = None
    q_dtype_a: Column = None
    q_dtype_w: Column = None
    q_type: Column = None
    use_g1u1: Column = None
    doweight_stage1: Column = None
    shared_experts: Column = None
    ep: Column = None
    hidden_pad: Column = None
    intermediate_pad: Column = None
    gate_mode: Column = None
    patched: Patched = False


class TrialsQuery(BaseModel):
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    after: Count = Field(0, description="Only trials with a higher id: the last page's `next`.")
    offset: Count = Field(0, description="Skip this many trials.")
    shape: Count | None = Field(None, description="Only this entry of `progress`, from 0.")
