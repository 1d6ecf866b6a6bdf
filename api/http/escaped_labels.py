"""Lets a label with a slash, sent as `%2F`, name a sweep in a route."""

from urllib.parse import quote, unquote

from starlette.types import ASGIApp, Receive, Scope, Send

_PREFIX = "/v1/sweeps/label:"


class EscapedLabels:
    """Routes match the decoded path, so this escapes the label's segment again."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith(_PREFIX) and scope.get("raw_path"):
            segments = scope["raw_path"].partition(b"?")[0].decode("latin-1").split("/")
            # In place, since the metrics read the matched route from the same scope.
            scope["path"] = "/".join(quote(unquote(each), safe=":") for each in segments)
        await self._app(scope, receive, send)
