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
    token: Size = Field(examples=[16])
    model_dim: Size = Field(examples=[7168])
    expert: Size = Field(examples=[257])

    def call(self) -> dict[str, Any]:
        """The shape's columns."""
        return self.model_dump(exclude={*Filters.model_fields, "patched"})


class _RouterQuery(_CallQuery):
    topk: Size | None = None


class _MoeQuery(_CallQuery):
    inter_dim: Size = Field(examples=[256])
    topk: Size = Field(examples=[9])
    quant: str | None = Field(
        None, description=f"One of {', '.join(FORMATS)}.", examples=[*FORMATS]
    )
    patched: Patched = False


def _with_columns(base: type[BaseModel], columns: tuple[str, ...]) -> Any:
    """A query that also takes each of a shape's other columns."""
    others: Any = {name: (Column, None) for name in columns if name not in base.model_fields}
    return create_model(base.__name__.lstrip("_"), __base__=base, **others)


RouterQuery: Any = _with_columns(_RouterQuery, ROUTER_COLUMNS)
MoeQuery: Any = _with_columns(_MoeQuery, MOE_COLUMNS)


class TrialsQuery(BaseModel):
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    after: Count = Field(0, description="Only trials with a higher id: the last page's `next`.")
    offset: Count = Field(0, description="Skip this many trials.")
    shape: Count | None = Field(None, description="Only this entry of `progress`, from 0.")
