"""Winners: asking for one, listing those that serve, comparing, and importing more."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, create_model

from moetune.api.http.bodies import request_body
from moetune.api.http.errors import documented
from moetune.api.http.examples import TABLE_EXAMPLE
from moetune.api.http.service import OperationsOf, RawBody, ServiceOf
from moetune.api.schema.changes import ChangeView
from moetune.api.schema.filters import Count, FilterChoices, Filters, Patched
from moetune.api.schema.uploads import ImportView
from moetune.api.schema.winners import MOST_WINNERS, WinnerList, WinnerView
from moetune.db import Selection, StoredImport
from moetune.kernels.errors import InputError
from moetune.kernels.matches import CALL_COLUMNS
from moetune.kernels.shapes import LARGEST_SIZE
from moetune.kernels.specs import FORMATS
from moetune.kernels.table import ROUTER_COLUMNS
from moetune.kernels.table.text import decode, unpacked

router = APIRouter(prefix="/v1", tags=["results"], responses=documented(401, 403, 404, 422))

Size = Annotated[int, Field(ge=1, le=LARGEST_SIZE)]
Column = Annotated[str | None, Field(description="Only shapes with this column.")]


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
    CALL_COLUMNS,
    {"token": 16, "model_dim": 7168, "inter_dim": 256, "expert": 257, "topk": 9},
    quant=(str | None, Field(None, description="A quantisation.", examples=[*FORMATS])),
    patched=(Patched, False),
)


class WinnersQuery(Filters):
    patched: Patched = False
    limit: int = Field(1000, ge=1, le=MOST_WINNERS)


class DiffQuery(BaseModel):
    old: str | None = Field(
        None, description="As `new`. Without it, all rows are listed.", examples=["label:prod"]
    )
    new: str = Field(
        description="`sweep:ID`, `import:N`, `label:L`, or `label:L@N` for release N.",
        examples=["sweep:1"],
    )
    backend: str | None = None
    device: str | None = None
    cu_num: Count | None = None
    patched: Patched = False


class ImportQuery(BaseModel):
    name: str = Field("body", max_length=4096, description="What messages call the file.")
    dry_run: bool = Field(False, description="Report on a table, and store nothing.")


class Decoded(BaseModel):
    text: str


@router.get("/best")
def best_moe(query: Annotated[MoeQuery, Query()], service: ServiceOf) -> WinnerView:
    """The winner of a token count's bucket. 404 says what is tuned nearby; 422 lists matches."""
    return service.operations.best(query.selection("moe"), query.call(), query.patched)


@router.get("/routers/best")
def best_router(query: Annotated[RouterQuery, Query()], service: ServiceOf) -> WinnerView:
    """The winner for a router size, with the same errors as `/v1/best`."""
    return service.operations.best(query.selection("router"), query.call(), patched=False)


@router.get("/winners")
def list_winners(query: Annotated[WinnersQuery, Query()], service: ServiceOf) -> WinnerList:
    """What serves now: the measured winners, newest first, and then the imported ones."""
    return service.operations.winners(query.selection(), query.limit, query.patched)


@router.get("/filters")
def list_filters(service: ServiceOf) -> FilterChoices:
    """The values that each filter can take, and the sweeps that each label serves."""
    return service.operations.filter_choices()


@router.get("/diff")
def diff(query: Annotated[DiffQuery, Query()], service: ServiceOf) -> list[ChangeView]:
    """The keys whose winners differ between two sweeps, imports or labels."""
    filters = Selection(query.backend, query.device, query.cu_num)
    return service.operations.diff(query.old, query.new, filters, query.patched)


@router.post(
    "/imports",
    responses=documented(413),
    response_model_exclude_unset=True,
    openapi_extra=request_body("text/csv", {"type": "string"}, {"table": TABLE_EXAMPLE}),
)
def import_file(
    query: Annotated[ImportQuery, Query()], content: RawBody, operations: OperationsOf
) -> ImportView:
    """Store the tuned table or the bundle that is the body, which may be gzipped.

    A table's damaged rows are skipped, and the rest load. A damaged bundle is refused whole.
    """
    return operations.store(query.name, content, query.dry_run)


@router.get("/imports")
def list_imports(service: ServiceOf) -> list[StoredImport]:
    """The imported tables, newest first."""
    return service.operations.imports()


@router.post(
    "/text",
    responses=documented(413),
    openapi_extra=request_body("text/plain", {"type": "string"}, {"file": "token;expert"}),
)
def decode_file(content: RawBody) -> Decoded:
    """A file's text as the command line reads it, whatever its encoding. It may be gzipped."""
    try:
        return Decoded(text=decode(unpacked(content)))
    except InputError as error:
        raise error.at(source="the file") from None
