"""`Operations` on a server. Each method is one request, and raises the errors that it would."""

import gzip
import io
import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import httpx
from pydantic import TypeAdapter

from moetune.api.schema import export_archive
from moetune.api.schema.result_views import (
    ChangeView,
    EventView,
    FilterChoices,
    ImportView,
    Problem,
    StoredImport,
    WinnerList,
)
from moetune.api.schema.uploads import Upload
from moetune.api.schema.views import SweepView, WinnerView
from moetune.api.service.hosts import is_loopback
from moetune.api.service.report import Report
from moetune.db import Selection, SweepBusy, UnknownSweep
from moetune.db.values import storable
from moetune.kernels.backends.formats import Export
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.matches import NothingFound, SeveralMatches
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES
from moetune.tuner.formats.bundle import is_bundle
from moetune.tuner.results.active import named_filters

if TYPE_CHECKING:
    from moetune.api.service.launchers import RemoteLauncher

# Planning a sweep may have to start workers, and an export is built before it is sent.
TIMEOUT = httpx.Timeout(600.0, connect=10.0)
RETRY_PAUSES_S = (0.5, 2.0)
# What a proxy answers when it has lost the server.
_GATEWAY_STATUSES = (502, 504)
_STOPPING = b"the server is stopping"

_T = TypeVar("_T")


class ServerUnreachable(MoetuneError):
    """No answer came from the server."""


class RemoteOperations:
    """Every request may be repeated without harm, so one that gets no answer is sent again."""

    def __init__(self, url: str, token: str | None = None) -> None:
        address = _address(url)
        self.url = str(address.copy_with(username=None, password=None))
        token = (token or os.environ.get("MOETUNE_TOKEN", "")).strip()
        if not token.isprintable():
            raise InputError("holds a character that no header can carry", "MOETUNE_TOKEN")
        self._http = httpx.Client(
            base_url=address,
            headers={b"Authorization": os.fsencode(f"Bearer {token}")} if token else {},
            timeout=TIMEOUT,
            trust_env=not is_loopback(address.host),  # A proxy cannot reach our loopback.
        )

    def close(self) -> None:
        self._http.close()

    def launcher(self, ray: str | None = None) -> "RemoteLauncher":
        from moetune.api.service.launchers import RemoteLauncher

        if ray:
            raise InputError("a server measures on its own cluster; give this to `serve`", "ray")
        return RemoteLauncher(self)

    def sweeps(
        self, label: str | None = None, before: int | None = None, limit: int | None = None
    ) -> list[SweepView]:
        query = {"label": label, "before": before, "limit": limit, "progress": "false"}
        return self.ask(list[SweepView], "GET", "sweeps", query)

    def sweep(self, sweep_id: int) -> SweepView:
        return self.ask(SweepView, "GET", f"sweeps/{sweep_id}")

    def cancel(self, sweep_id: int) -> SweepView:
        return self.ask(SweepView, "POST", f"sweeps/{sweep_id}/cancel")

    def report(self, sweep_id: int) -> Report:
        return self.ask(Report, "GET", f"sweeps/{sweep_id}/report")

    def best(
        self, filters: Selection, call: Mapping[str, Any], patched: bool = False
    ) -> WinnerView:
        route = "routers/best" if filters.kind == "router" else "best"
        query = {**named_filters(filters), **call, "patched": patched and route == "best"}
        return self.ask(WinnerView, "GET", route, query)

    def winners(self, filters: Selection, limit: int, patched: bool = False) -> WinnerList:
        query = {**named_filters(filters), "limit": limit, "patched": patched}
        return self.ask(WinnerList, "GET", "winners", query)

    def filter_choices(self) -> FilterChoices:
        return self.ask(FilterChoices, "GET", "filters")

    def export(
        self,
        format_name: str | None,
        filters: Selection,
        merge: Sequence[tuple[str, bytes]] = (),
        patched: bool = False,
        shipped: bool = True,
    ) -> Export:
        query = {"format": format_name, "patched": patched, "no_shipped": not shipped}
        tables = [vars(Upload.of(*table)) for table in merge]
        answer = self._send(
            "POST", "export", query | named_filters(filters), json={"merge": tables}
        )
        return export_archive.unpack(io.BytesIO(answer.content))

    def diff(
        self, old: str, new: str, filters: Selection, patched: bool = False
    ) -> list[ChangeView]:
        query = {"old": old, "new": new, "patched": patched, **named_filters(filters)}
        return self.ask(list[ChangeView], "GET", "diff", query)

    def store(self, name: str, content: bytes, dry_run: bool = False) -> ImportView:
        if is_bundle(content) or len(content) > MAX_DOCUMENT_BYTES:
            content = content if content.startswith(b"\x1f\x8b") else gzip.compress(content, 6)
        query = {"name": name, "dry_run": dry_run}
        return self.ask(ImportView, "POST", "imports", query, content=content)

    def imports(self) -> list[StoredImport]:
        return self.ask(list[StoredImport], "GET", "imports")

    def promote(self, sweep_id: int, label: str) -> SweepView:
        body = {"to": storable(label)}
        return self.ask(SweepView, "POST", f"sweeps/{sweep_id}/promote", json=body)

    def withdraw_sweep(self, sweep_id: int, withdrawn: bool = True) -> SweepView:
        action = "withdraw" if withdrawn else "restore"
        return self.ask(SweepView, "POST", f"sweeps/{sweep_id}/{action}")

    def withdraw_import(self, import_id: int, withdrawn: bool = True) -> StoredImport:
        action = "withdraw" if withdrawn else "restore"
        return self.ask(StoredImport, "POST", f"imports/{import_id}/{action}")

    def history(self) -> list[EventView]:
        return self.ask(list[EventView], "GET", "history")

    def ask(
        self, kind: type[_T], method: str, route: str, query: Mapping[str, Any] = {}, **body: Any
    ) -> _T:
        answer = self._send(method, route, query, **body)
        try:
            return TypeAdapter(kind).validate_python(answer.json())
        except ValueError:
            reason = "its answer is not what this version of moetune expects"
            raise MoetuneError(f"{self.url}: {reason}") from None

    def _send(
        self, method: str, route: str, query: Mapping[str, Any], **body: Any
    ) -> httpx.Response:
        params = {
            name: storable(str(value))
            for name, value in query.items()
            if value is not None and value is not False
        }
        if "json" in body:  # Escaped, since an argument may hold what UTF-8 cannot.
            body["content"] = json.dumps(body.pop("json"))
        for pause in (*RETRY_PAUSES_S, 0):
            try:
                answer = self._http.request(method, f"v1/{route}", params=params, **body)
            except httpx.RequestError as error:
                cause = str(error) or type(error).__name__
            else:
                if answer.is_success:
                    return answer
                if answer.status_code not in _GATEWAY_STATUSES and _STOPPING not in answer.content:
                    raise self._error(answer)
                cause = f"{answer.status_code} {answer.reason_phrase}"
            time.sleep(pause)
        raise ServerUnreachable(f"{self.url} does not answer: {cause}")

    def _error(self, answer: httpx.Response) -> MoetuneError:
        status = answer.status_code
        try:
            problem = Problem.model_validate(answer.json())
        except ValueError:
            return MoetuneError(f"{self.url} answered {status}; is it a moetune server?")
        headline = problem.detail.partition("\n")[0]
        if status == 401:
            return InputError(f"{self.url} needs its token; set MOETUNE_TOKEN to the server's")
        if "nearby" in problem.model_fields_set:
            return NothingFound(headline.removesuffix(". Tuned nearby:"), problem.nearby)
        if problem.choices:
            return SeveralMatches(headline.rpartition("; add the filters")[0], problem.choices)
        if status in (404, 413, 422):
            return _input_error(UnknownSweep if status == 404 else InputError, problem)
        return (SweepBusy if status == 409 else MoetuneError)(problem.detail)


def _input_error(kind: type[InputError], problem: Problem) -> InputError:
    """Takes the detail apart again, so that the error prints as it did on the server."""
    place = str(InputError("", problem.field, problem.line))
    if not place or place not in problem.detail:
        return kind(problem.detail)
    source, _, reason = problem.detail.partition(place)
    return kind(reason, problem.field, problem.line, source.removesuffix(": ") or None)


def _address(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        address = httpx.URL(url)
        if address.scheme in ("http", "https") and address.host and (address.port or 0) < 2**16:
            return address
    raise InputError(f"must be a URL such as http://127.0.0.1:8000, not {url[:80]!r}", "server")
