"""Downloads of what `moetune export` writes."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from moetune.api.http.errors import documented
from moetune.api.http.requests import (
    Filters,
    TableQuery,
)
from moetune.api.http.service import ServiceOf
from moetune.kernels.errors import MoetuneError
from moetune.tuner.best import named_filters
from moetune.tuner.formats import files
from moetune.tuner.formats.export import export, offered
from moetune.tuner.formats.protocol import Export

FILE_NAMES = {
    "tuned_fmoe": "tuned_fmoe.csv",
    "router": "tuned_router.csv",
    "vllm": "vllm.zip",
    "trials": "trials.csv",
}
PIECE_BYTES = 2**20
IN_MEMORY_BYTES = 16 * 2**20
# Proxies commonly refuse more than 4 kB of headers.
MAX_WARNINGS_CHARS = 2000

router = APIRouter(prefix="/v1/export", tags=["exports"], responses=documented(401, 403, 404, 422))


class FileView(BaseModel):
    name: str = Field(examples=["tuned_fmoe.csv"])
    backend: str
    patched: bool
    url: str = Field(examples=["/v1/export/tuned_fmoe.csv?backend=triton&sweep=1"])
    install: str = Field(description="Who reads it and how to install it. Empty if it is refused.")
    warnings: list[str] = Field(description="What to know of it, or why it would be refused.")


@router.get("")
def list_exports(query: Annotated[Filters, Query()], service: ServiceOf) -> list[FileView]:
    """The files that can be downloaded under these filters, and how to install each."""
    listed = []
    for format_name, backend, patched in offered(service.database, query.selection()):
        name, filters = FILE_NAMES[format_name], replace(query.selection(), backend=backend)
        try:
            written = export(service.database, format_name, filters, patched=patched)
            install, warnings = _install_line(written, name), list(written.warnings)
        except MoetuneError as refusal:
            install, warnings = "", [str(refusal)]
        asked = named_filters(filters) | ({"patched": "true"} if patched else {})
        url = f"{router.prefix}/{name}?{urlencode(asked)}"
        listed.append(
            FileView(
                name=name,
                backend=backend,
                patched=patched,
                url=url,
                install=install,
                warnings=warnings,
            )
        )
    return listed


_Route = Callable[..., Response]


def _export_route(name: str) -> Callable[[_Route], _Route]:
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

    def register(route: _Route) -> _Route:
        router.head(f"/{name}", include_in_schema=False)(route)
        return router.get(f"/{name}", response_class=Response, responses=responses)(route)

    return register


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
        "Moetune-Install": _encoded(_install_line(written, name)),
    }
    if written.warnings:
        headers["Moetune-Warnings"] = _encoded("\n".join(written.warnings)[:MAX_WARNINGS_CHARS])
    return StreamingResponse(_read(spool), headers=headers, media_type=_media_type(name))


def _install_line(written: Export, name: str) -> str:
    """For a file that is saved in the current folder."""
    folder = name.removesuffix(".zip")
    unpack = f"Unpack it with: unzip {name} -d {folder}. " * written.folder
    return unpack + written.install_line(f"$PWD/{folder}")


def _encoded(text: str) -> str:
    return quote(text.strip(), safe=" $/=:,;()`'-", errors="replace")


def _read(spool: IO[bytes]) -> Iterator[bytes]:
    with spool:
        spool.seek(0)
        while piece := spool.read(PIECE_BYTES):
            yield piece
