"""Downloads of what `moetune export` writes."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from pathlib import PurePath
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from moetune.api.http.bodies import parsed, request_body
from moetune.api.http.errors import documented
from moetune.api.http.service import RawBody, Service, ServiceOf
from moetune.api.schema import export_archive
from moetune.api.schema.filters import Filters, Patched
from moetune.api.schema.uploads import MOST_UPLOADS, Unpacker, Upload
from moetune.api.service.raw_request import Table
from moetune.kernels.backends.formats import Export
from moetune.tuner.formats import files
from moetune.tuner.formats.catalog import DATABASE_FORMATS, file_names
from moetune.tuner.formats.downloads import previews
from moetune.tuner.results.active import named_filters

IN_MEMORY_BYTES = 16 * 2**20
# Proxies commonly refuse more than 4 kB of headers.
MAX_WARNINGS_CHARS = 2000

NOT_EXAMINED = (
    "this table is too large to examine in a list: its warnings, and any further variables "
    "that it needs, come with the download"
)
PREFIX = "/v1/export"
_MEDIA_TYPES = {".csv": "text/csv", ".json": "application/json", ".zip": "application/zip"}
_HEADERS = {
    "ETag": "The SHA-256 of the content.",
    "Moetune-Install": "Who reads the file and how to install it, percent-encoded.",
    "Moetune-Warnings": "Warnings, one a line, percent-encoded.",
}


class FileView(BaseModel):
    name: str = Field(examples=["tuned_fmoe.csv"])
    backend: str
    patched: bool
    url: str = Field(examples=["/v1/export/tuned_fmoe.csv?backend=triton&sweep=1"])
    install: str = Field(description="Who reads it and how to install it. Empty if it is refused.")
    warnings: list[str] = Field(description="What to know of it, or why it would be refused.")
    is_whole: bool = Field(description="False if only the download has its full install line.")


class ListQuery(Filters):
    all: bool = Field(False, description="Beside the trials, list bundles and Optuna studies too.")


class TableQuery(Filters):
    patched: Patched = False
    no_shipped: bool = Field(False, description="Leave out the rows that came with the engine.")

    def export(self, service: Service, format_name: str | None, merge: Table = ()) -> Export:
        options = {"merge": merge, "patched": self.patched, "shipped": not self.no_shipped}
        return service.operations.export(format_name, self.selection(), **options)


class ExportQuery(TableQuery):
    format: str | None = Field(
        None, description="As `--format`. The default is the backend's own."
    )


class ExportBody(BaseModel):
    merge: list[Upload] = Field(
        default=[], max_length=MOST_UPLOADS, description="Tables whose rows fill other keys."
    )


def export_routes() -> APIRouter:
    """The list of files, and a route for each format that the installed backends have."""
    router = APIRouter(prefix=PREFIX, tags=["exports"], responses=documented(401, 403, 404, 422))
    router.get("")(list_exports)
    router.post(
        "",
        response_class=Response,
        responses={200: {"content": {"application/zip": {}}}, **documented(413)},
        openapi_extra=request_body(
            "application/json", ExportBody.model_json_schema(), {"plain": {"merge": []}}
        ),
    )(export_with_notes)
    for format_name, name in file_names().items():
        route = _download_route(format_name, name)
        router.head(f"/{name}", include_in_schema=False)(route)
        router.get(
            f"/{name}",
            name=f"export_{format_name}",
            description=f"What `moetune export --format {format_name}` writes.",
            response_class=Response,
            responses=_answers(name),
        )(route)
    return router


def list_exports(query: Annotated[ListQuery, Query()], service: ServiceOf) -> list[FileView]:
    """The files that can be downloaded under these filters, and how to install each."""
    listed, names, selection = [], file_names(), query.selection()
    for offer, written, is_whole in previews(service.database, selection, every_format=query.all):
        name, filters = names[offer.format_name], replace(selection, backend=offer.backend)
        asked = named_filters(filters) | ({"patched": "true"} if offer.patched else {})
        listed.append(
            FileView(
                name=name,
                backend=offer.backend,
                patched=offer.patched,
                url=f"{PREFIX}/{name}?{urlencode(asked)}",
                install=written.install and _install_line(written, name),
                warnings=list(written.warnings) if is_whole else [NOT_EXAMINED],
                is_whole=is_whole,
            )
        )
    return listed


def export_with_notes(
    query: Annotated[ExportQuery, Query()], content: RawBody, service: ServiceOf
) -> Response:
    """All that `moetune export` writes and says, with tables merged in, as one zip archive.

    `export.json` in it has the install line and every warning, and the files lie under `files/`.
    """
    merge = list(map(Unpacker(), parsed(ExportBody, content).merge))
    written = query.export(service, query.format, merge)
    spool = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115 (the response closes it)
    export_archive.pack(written, spool)
    return StreamingResponse(read_and_close(spool), media_type="application/zip")


def _answers(name: str) -> dict[int | str, Any]:
    headers = {
        header: {"description": text, "schema": {"type": "string"}}
        for header, text in _HEADERS.items()
    }
    answer = {"description": name, "content": {_media_type(name): {}}, "headers": headers}
    return {200: answer, 304: {"description": "The ETag still holds."}}


def _media_type(name: str) -> str:
    return _MEDIA_TYPES.get(PurePath(name).suffix, "application/octet-stream")


def _download_route(format_name: str, name: str) -> Callable[..., Response]:
    def table(
        query: Annotated[TableQuery, Query()], service: ServiceOf, request: Request
    ) -> Response:
        def release() -> Hashable:
            return service.database.labels.stamp(query.label) if query.label else None

        key = (format_name, *dict(query).values(), stamp := release())
        if (etag := service.tags.get(key)) and _is_known(request, etag):
            return Response(status_code=304, headers={"ETag": etag})
        answer = _download(request, name, query.export(service, format_name))
        if stamp and stamp == release():  # The label may have moved while it was exported.
            service.tags.put(key, answer.headers["ETag"])
        return answer

    def records(
        query: Annotated[Filters, Query()], service: ServiceOf, request: Request
    ) -> Response:
        return _download(request, name, service.operations.export(format_name, query.selection()))

    return records if format_name in DATABASE_FORMATS else table


def _download(request: Request, name: str, written: Export) -> Response:
    """A download with its ETag. The hash must be sent first, so a large one spools to disk."""
    spool = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115 (the response closes it)
    digest = hashlib.sha256()
    for piece in files.pieces(files.as_one_file(written)):
        digest.update(piece)
        spool.write(piece)
    etag = f'"{digest.hexdigest()}"'

    if _is_known(request, etag):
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
    return StreamingResponse(read_and_close(spool), headers=headers, media_type=_media_type(name))


def _is_known(request: Request, etag: str) -> bool:
    known = request.headers.get("if-none-match", "").replace("W/", "").replace(",", " ").split()
    return etag in known or "*" in known


def _install_line(written: Export, name: str) -> str:
    """The install line for a download that is saved in the current folder."""
    folder = name.removesuffix(".zip")
    unpack = f"Unpack it with: unzip {name} -d {folder}. " if written.folder else ""
    return unpack + written.install_line(f"$PWD/{folder}")


def _encoded(text: str) -> str:
    return quote(text.strip(), safe=" $/=:,;()`'-", errors="replace")


def read_and_close(spool: IO[bytes]) -> Iterator[bytes]:
    with spool:
        spool.seek(0)
        while piece := spool.read(export_archive.PIECE_BYTES):
            yield piece
