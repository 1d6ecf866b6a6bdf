"""The one form that every error takes."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from moetune.api.schema.problems import Problem
from moetune.api.schema.shapes import as_json
from moetune.db import Refused, StorageError, SweepBusy, UnknownSweep, WritesStopped
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.matches import NothingFound
from moetune.tuner.sweep.options import input_error

# The first class that fits gives the status. Any other error is the server's, and may pass.
_STATUSES = (
    (UnknownSweep, 404),
    (NothingFound, 404),
    (Refused, 409),
    (InputError, 422),
    (SweepBusy, 409),
    (WritesStopped, 503),
    (StorageError, 507),
    (MoetuneError, 503),
)
_MEANINGS = {
    401: "The bearer token is missing or wrong.",
    403: "The caller may only read, or the request came from a foreign page or host.",
    404: "Nothing was found.",
    409: "The sweep is running, or the label refuses the change.",
    413: "The body is too large.",
    422: "The input cannot be used.",
    429: "The queue is full.",
    503: "The server cannot work until it is restarted.",
}


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _MEANINGS[status]} for status in statuses}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """The answer to a request that is refused before any operation raises an error."""
    kind = {404: UnknownSweep, 413: InputError}.get(status, MoetuneError)
    return json_response(status, as_json(Problem.of(kind(detail))), headers)


def json_response(status: int, body: Any, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON answer in ASCII, since it may quote a surrogate that UTF-8 cannot hold."""
    text = json.dumps(body, separators=(",", ":"))
    return Response(text, status, headers, media_type="application/json")


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(MoetuneError)
    async def ours(_: Request, error: MoetuneError) -> Response:
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        return json_response(status, as_json(Problem.of(error)))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        if error.errors()[0]["loc"][0] == "path":
            return problem(404, "there is no such sweep or import; ids are whole numbers")
        return await ours(request, input_error(error.errors()))

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        return problem(error.status_code, error.detail, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def gone(_: Request, __: ClientDisconnect) -> Response:
        return problem(400, "the body was cut short")

    @app.exception_handler(Exception)
    async def defect(_: Request, error: Exception) -> Response:
        return problem(500, f"a defect in moetune ({type(error).__name__}); see the server's log")
