"""Who may ask, and how much: tokens, foreign pages, parameters and the size of a body."""

import asyncio
from collections import Counter
from urllib.parse import urlsplit

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moetune.api.http.access import Tokens, bears, is_own_user
from moetune.api.http.errors import problem
from moetune.api.service.hosts import is_loopback
from moetune.kernels.errors import InputError
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES

MAX_BODY_BYTES = MAX_DOCUMENT_BYTES
# An export is a POST only because it may bring tables to merge.
_READING_POSTS = ("/v1/export",)
# A backup is the private file itself, and takes the server's disk while it is made.
_BACKUP = "/v1/backup"

_SAFETY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


class Guard:
    """Turns a request away before it is routed, so that no route can forget to."""

    def __init__(self, app: ASGIApp, token: str | None, read_token: str | None = None) -> None:
        self._app, self._tokens = app, Tokens(token, read_token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        has_answered = False

        async def send_safely(message: Message) -> None:
            nonlocal has_answered
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SAFETY_HEADERS)
                has_answered = True
            await send(message)

        try:
            refusal = await self._refusal(scope)
            await (refusal or self._app)(scope, receive, send_safely)
        except asyncio.CancelledError:
            # Only a server that is stopping cancels a request, and it would log a traceback.
            if not has_answered:
                await problem(503, "the server is stopping")(scope, receive, send_safely)

    async def _refusal(self, scope: Scope) -> Response | None:
        path, headers = scope["path"], Headers(scope=scope)
        # A foreign name that resolves to loopback would make its page same-origin with ours.
        # Such a page cannot know a token, so with one the server may go by any name.
        if not self._tokens.full and not is_loopback(_host_name(headers.get("host", ""))):
            return problem(403, "without MOETUNE_TOKEN, the Host must be localhost or its address")
        if _is_foreign(headers):
            return problem(403, "a page from another Origin may not use this server")
        if f"{path}/".startswith("/v1/") and (refusal := await self._lack_of_rights(scope)):
            return refusal
        if "\0" in path:  # Older Starlettes would pass it on to the file system, which raises.
            return problem(404, "Not Found")
        return None

    async def _lack_of_rights(self, scope: Scope) -> Response | None:
        tokens, sent = self._tokens, Headers(scope=scope).get("authorization", "")
        only_reads = scope["method"] in ("GET", "HEAD") or scope["path"] in _READING_POSTS
        only_reads &= scope["path"] != _BACKUP
        if bears(sent, tokens.full) or (only_reads and tokens == Tokens()):
            return None
        if bears(sent, tokens.read):
            detail = "MOETUNE_READ_TOKEN allows no change and no backup; that needs MOETUNE_TOKEN"
            challenge = {"WWW-Authenticate": 'Bearer error="insufficient_scope"'}
            return None if only_reads else problem(403, detail, challenge if tokens.full else None)
        if not tokens.full and await _is_from_own_user(scope):
            return None
        if tokens == Tokens():
            detail = (
                "only the user who runs this server may change or back up anything; "
                "to let others, start it with MOETUNE_TOKEN"
            )
            return problem(403, detail)
        variable = "MOETUNE_TOKEN" if tokens.full else "MOETUNE_READ_TOKEN"
        detail = f"send the server's {variable} as `Authorization: Bearer TOKEN`"
        return problem(401, detail, {"WWW-Authenticate": "Bearer"})


async def _is_from_own_user(scope: Scope) -> bool:
    """Whether the server's own user sent a request, and not a proxy on behalf of another."""
    # Uvicorn also takes the client's address from such a header, so it proves nothing then.
    if {"forwarded", "x-forwarded-for"} & set(Headers(scope=scope)):
        return False
    return await run_in_threadpool(is_own_user, scope.get("client"), scope.get("server"))


async def known_parameters(request: Request) -> None:
    """Refuses a query parameter that is unknown or repeated, so that none is ever ignored."""
    if not request.query_params:
        return
    operations = request.app.openapi()["paths"][request.scope["route"].path]
    declared = operations[request.method.lower().replace("head", "get")].get("parameters", ())
    known = {each["name"] for each in declared if each["in"] == "query"}
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in known:
            raise InputError("is not known here", name[:80])
        if count > 1:
            raise InputError("is given more than once", name)


async def limited_body(request: Request) -> bytes:
    """The body. One that is too large is refused as soon as that is known."""
    too_large = HTTPException(413, f"a body may have at most {MAX_BODY_BYTES // 2**20} MB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def _host_name(host: str) -> str:
    try:
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_foreign(headers: Headers) -> bool:
    """Whether another site's page sent the request, by headers that no page can set.

    Following a link is allowed, since the linking page cannot read the answer.
    """
    site = headers.get("sec-fetch-site")
    if site == "same-origin":  # Holds behind a proxy too, which may have changed the Host.
        return False
    if "origin" in headers:
        return headers["origin"].partition("://")[2].lower() != headers.get("host", "").lower()
    return site in ("cross-site", "same-site") and headers.get("sec-fetch-mode") != "navigate"
