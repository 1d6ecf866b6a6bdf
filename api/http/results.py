"""Winners, exports and imports."""

import hashlib
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from moetune.api import views
from moetune.api.http.errors import Problem, documented
from moetune.api.http.requests import (
    TABLE_EXAMPLE,
    Filters,
    ImportQuery,
    MoeQuery,
    RouterQuery,
    TableQuery,
    request_body,
)
from moetune.api.http.service import RawBody, ServiceOf
from moetune.api.views import WinnerView
from moetune.tuner.best import find_best
from moetune.tuner.formats import files
from moetune.tuner.formats.aiter_import import import_table
from moetune.tuner.formats.export import export
from moetune.tuner.formats.protocol import Export

PIECE_BYTES = 2**20
IN_MEMORY_BYTES = 16 * 2**20
# Proxies commonly refuse more than 4 kB of headers.
MAX_WARNINGS_CHARS = 2000

router = APIRouter(prefix="/v1", tags=["results"], responses=documented(401, 403, 404, 422))


@router.get("/best")
def best_moe(query: Annotated[MoeQuery, Query()], service: ServiceOf) -> WinnerView:
    """The winner of a token count's bucket. 404 says what is tuned nearby; 422 lists matches."""
    filters = query.selection("moe")
    winner = find_best(service.database, filters, query.call(), patched=query.patched)
    return views.winner_view(winner)


@router.get("/routers/best")
def best_router(query: Annotated[RouterQuery, Query()], service: ServiceOf) -> WinnerView:
    """The same for a router size."""
    return views.winner_view(find_best(service.database, query.selection("router"), query.call()))


class ImportView(BaseModel):
    rows: int = Field(description="The sound rows, which are stored.")
    is_new: bool = Field(description="False if the same table was stored before.")
    devices: list[str] = Field(examples=[["gfx950/256"]])
    skipped: list[Problem] = Field(description="One for each damaged row.")
    warnings: list[str]


@router.post(
    "/imports",
    responses=documented(413),
    response_model_exclude_unset=True,
    openapi_extra=request_body("text/csv", {"type": "string"}, {"table": TABLE_EXAMPLE}),
)
def import_aiter_table(
    query: Annotated[ImportQuery, Query()], content: RawBody, service: ServiceOf
) -> ImportView:
    """Store the AITER table that is the body. A damaged row is skipped, and the rest load."""
    imported = import_table(service.database, query.name, content)
    return ImportView(
        rows=imported.rows,
        is_new=imported.is_new,
        devices=list(imported.devices),
        skipped=[Problem(detail=str(e), field=e.field, line=e.line) for e in imported.skipped],
        warnings=list(imported.warnings),
    )


def _export_route(name: str) -> Any:
    headers = {
        "ETag": "The SHA-256 of the content.",
        "Moetune-Install": "Who reads the file and how to install it, percent-encoded.",
        "Moetune-Warnings": "Warnings, one a line, percent-encoded.",
    }
    answer = {
        "description": f"What `moetune export` writes, as {name}.",
        "content": {_media_type(name): {}},
        "headers": {
            header: {"description": text, "schema": {"type": "string"}}
            for header, text in headers.items()
        },
    }
    responses: dict[int | str, Any] = {200: answer, 304: {"description": "The ETag still holds."}}
    return router.get(f"/export/{name}", response_class=Response, responses=responses)


def _media_type(name: str) -> str:
    return "application/zip" if name.endswith(".zip") else "text/csv"


@_export_route("tuned_fmoe.csv")
def export_moe_table(
    query: Annotated[TableQuery, Query()], service: ServiceOf, request: Request
) -> Response:
    """The table for AITER or for `runtime.fused_moe`, whichever backend's winners it holds."""
    written = export(
        service.database,
        "tuned_fmoe",
        query.selection(),
        patched=query.patched,
        shipped=not query.no_shipped,
    )
    return _download(request, written)


@_export_route("tuned_router.csv")
def export_router_table(
    query: Annotated[Filters, Query()], service: ServiceOf, request: Request
) -> Response:
    """The table for `runtime.grounded_top2` and `runtime.route`."""
    return _download(request, export(service.database, "router", query.selection()))


@_export_route("trials.csv")
def export_trials(
    query: Annotated[Filters, Query()], service: ServiceOf, request: Request
) -> Response:
    """One row per trial."""
    return _download(request, export(service.database, "trials", query.selection()))


@_export_route("vllm.zip")
def export_vllm_files(
    query: Annotated[Filters, Query()], service: ServiceOf, request: Request
) -> Response:
    """vLLM's JSON files, under the names that its loader asks for."""
    return _download(request, export(service.database, "vllm", query.selection()))


def _download(request: Request, written: Export) -> Response:
    """The ETag goes ahead of the content, so a large export waits on disk and not in memory."""
    name = request.url.path.rpartition("/")[2]
    spool = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115 (the response closes it)
    digest = hashlib.sha256()
    for piece in files.pieces(files.zipped(written) if written.folder else written.files[name]):
        digest.update(piece)
        spool.write(piece)
    etag = f'"{digest.hexdigest()}"'

    known = request.headers.get("if-none-match", "").replace("W/", "").replace(",", " ").split()
    if etag in known or "*" in known:
        spool.close()
        return Response(status_code=304, headers={"ETag": etag})
    headers = {
        "ETag": etag,
        "Content-Length": str(spool.tell()),
        "Content-Disposition": f'attachment; filename="{name}"',
        "Moetune-Install": _encoded(written.install_line(f"$PWD/{name.removesuffix('.zip')}")),
    }
    if written.warnings:
        headers["Moetune-Warnings"] = _encoded("\n".join(written.warnings)[:MAX_WARNINGS_CHARS])
    return StreamingResponse(_read(spool), headers=headers, media_type=_media_type(name))


def _encoded(text: str) -> str:
    return quote(text.strip(), safe=" $/=:,;()`'-", errors="replace")


def _read(spool: IO[bytes]) -> Iterator[bytes]:
    with spool:
        spool.seek(0)
        while piece := spool.read(PIECE_BYTES):
            yield piece
