"""The query parameters that routes share. `guards.known_parameters` refuses any other."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, create_model

from moetune.api.schema.filters import Count, Filters
from moetune.kernels.shapes import LARGEST_SIZE
from moetune.kernels.specs import FORMATS
from moetune.kernels.table import MOE_COLUMNS, ROUTER_COLUMNS

MAX_PAGE = 10_000

Size = Annotated[int, Field(ge=1, le=LARGEST_SIZE)]
Column = Annotated[str | None, Field(description="Only shapes with this column.")]
Patched = Annotated[bool, Field(description="The best for an engine with moetune's patches.")]


class TableQuery(Filters):
    patched: Patched = False
    no_shipped: bool = Field(False, description="Leave out the rows that came with the engine.")


class _CallQuery(Filters):
    def call(self) -> dict[str, Any]:
        """The shape's columns."""
        return self.model_dump(exclude={*Filters.model_fields, "patched"})


def _query(name: str, columns: tuple[str, ...], sizes: dict[str, int], **others: Any) -> Any:
    """A query with a parameter for each column. The `sizes`, given with examples, are required."""
    fields: dict[str, Any] = dict.fromkeys(columns, (Column, None))
    fields.update({size: (Size, Field(examples=[example])) for size, example in sizes.items()})
    return create_model(name, __base__=_CallQuery, **fields | others)


RouterQuery: Any = _query(
    "RouterQuery",
    ROUTER_COLUMNS,
    {"token": 16, "model_dim": 7168, "expert": 256},
    topk=(Size | None, None),
)
MoeQuery: Any = _query(
    "MoeQuery",
    MOE_COLUMNS,
    {"token": 16, "model_dim": 7168, "inter_dim": 256, "expert": 257, "topk": 9},
    quant=(str | None, Field(None, description="A quantisation.", examples=[*FORMATS])),
    patched=(Patched, False),
)


class TrialsQuery(BaseModel):
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    after: Count = Field(0, description="Only trials with a higher id: the last page's `next`.")
    offset: Count = Field(0, description="Skip this many trials.")
    shape: Count | None = Field(None, description="Only this entry of `progress`, from 0.")
