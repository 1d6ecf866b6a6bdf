"""The operations of `LocalOperations`, asked of a server over HTTP."""

import gzip
import io
import json
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote
from zipfile import BadZipFile

import httpx
from pydantic import TypeAdapter

from moetune.api.schema import export_archive
from moetune.api.schema.benches import BenchView
from moetune.api.schema.changes import ChangeView
from moetune.api.schema.checks import ChecksBody
from moetune.api.schema.filters import FilterChoices
from moetune.api.schema.problems import Problem
from moetune.api.schema.releases import (
    USER_HEADER,
    Outcome,
    Promotion,
    Rollback,
    Withdrawal,
    WithdrawalView,
)
from moetune.api.schema.shapes import as_json
from moetune.api.schema.sweeps import DryRunView, PlanView, SweepView
from moetune.api.schema.uploads import DatabaseView, ImportView, Upload
from moetune.api.schema.winners import WinnerList, WinnerView
from moetune.api.service.hosts import is_loopback
from moetune.api.service.raw_request import Launch, RawRequest, Table
from moetune.api.service.report import Report
from moetune.db import (
    Check,
    HistoryEntry,
    LabelView,
    Selection,
    StoredImport,
    SweepBusy,
    local_user,
)
from moetune.db.values import storable
from moetune.kernels.backends.formats import Export
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES, is_gzipped
from moetune.tuner.bench.results import Bench
from moetune.tuner.formats.bundle import is_bundle
from moetune.tuner.results.active import named_filters
from moetune.tuner.sources.documents import as_document

# Planning a sweep may have to start workers, and an export is built before it is sent.
TIMEOUT = httpx.Timeout(600.0, connect=10.0)
RETRY_PAUSES_S = (0.5, 2.0)
POLL_S = 1.0
# How long a server may be away, as for a restart, before the wait for its sweep is given up.
SERVER_PATIENCE_S = 300.0
# What a proxy answers when it has lost the server.
_GATEWAY_STATUSES = (502, 504)
_STOPPING = b"the server is stopping"

_T = TypeVar("_T")


class ServerUnreachable(MoetuneError):
    """No answer came from the server."""


class RemoteOperations:
    """A request that gets no answer is sent again, unless repeating it could do harm."""

    def __init__(self, url: str, token: str | None = None) -> None:
        address = _address(url)
        self.url = str(address.copy_with(username=None, password=None))
        token = token or os.environ.get("MOETUNE_TOKEN") or os.environ.get("MOETUNE_READ_TOKEN")
        token = (token or "").strip()
        if not token.isprintable():
            raise InputError("holds a character that no header can carry", "MOETUNE_TOKEN")
        if token and address.userinfo:
            reason = "has a user or a password, which would be sent in place of the token"
            raise InputError(reason, "server")
        headers = {USER_HEADER.encode(): quote(local_user(), errors="replace").encode()}
        if token:
            headers[b"Authorization"] = os.fsencode(f"Bearer {token}")
        self._http = httpx.Client(
            base_url=address,
            headers=headers,
            timeout=TIMEOUT,
            trust_env=not is_loopback(address.host),  # A proxy cannot reach our loopback.
        )

    def close(self) -> None:
        self._http.close()

    def plan(self, raw: RawRequest, launch: Launch) -> PlanView:
        _refuse_ray(launch)
        plan = self._dry_run(_body(raw), launch)
        for text in plan.notices:
            launch.notice(text)
        return PlanView.model_validate(dict(plan))

    def run(self, raw: RawRequest, launch: Launch) -> SweepView:
        _refuse_ray(launch)
        body = _body(raw)
        if launch.check:
            self._dry_run(body, launch)
        # With its key, a launch that is sent again after a lost reply makes no second sweep.
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        queued = self._ask(SweepView, "POST", "sweeps", json=body, headers=headers)
        for text in queued.notices:
            launch.notice(text)
        return self._wait_for(queued.id, launch) if launch.wait else queued

    def resume(self, sweep_id: int, launch: Launch) -> SweepView:
        _refuse_ray(launch)
        with suppress(SweepBusy):  # The server is running it already.
            self._ask(SweepView, "POST", f"sweeps/{sweep_id}/resume")
        return self._wait_for(sweep_id, launch) if launch.wait else self.sweep(sweep_id)

    def sweeps(self, label: str | None = None) -> list[SweepView]:
        return self._ask(list[SweepView], "GET", "sweeps", {"label": label, "progress": "false"})

    def sweep(self, sweep_id: int) -> SweepView:
        return self._ask(SweepView, "GET", f"sweeps/{sweep_id}")

    def cancel(self, sweep_id: int) -> SweepView:
        return self._ask(SweepView, "POST", f"sweeps/{sweep_id}/cancel")

    def report(self, sweep_id: int) -> Report:
        return self._ask(Report, "GET", f"sweeps/{sweep_id}/report")

    def add_bench(self, sweep_id: int, bench: Bench) -> BenchView:
        body = bench.model_dump(mode="json")
        return self._ask(BenchView, "POST", f"sweeps/{sweep_id}/benches", json=body)

    def benches(self, sweep_id: int) -> list[BenchView]:
        return self._ask(list[BenchView], "GET", f"sweeps/{sweep_id}/benches")

    def best(self, filters: Selection, call: Mapping[str, Any], patched: bool) -> WinnerView:
        route = "routers/best" if filters.kind == "router" else "best"
        query = {**named_filters(filters), **call, "patched": patched and route == "best"}
        return self._ask(WinnerView, "GET", route, query)

    def winners(self, filters: Selection, limit: int, patched: bool) -> WinnerList:
        query = {**named_filters(filters), "limit": limit, "patched": patched}
        return self._ask(WinnerList, "GET", "winners", query)

    def filter_choices(self) -> FilterChoices:
        return self._ask(FilterChoices, "GET", "filters")

    def export(
        self,
        format_name: str | None,
        filters: Selection,
        *,
        merge: Table = (),
        patched: bool = False,
        shipped: bool = True,
    ) -> Export:
        query = {"format": format_name, "patched": patched, "no_shipped": not shipped}
        answer = self._send(
            "POST", "export", query | named_filters(filters), json={"merge": _uploads(merge)}
        )
        try:
            return export_archive.unpack(io.BytesIO(answer.content))
        except (BadZipFile, KeyError, ValueError):
            raise self._unexpected() from None

    def diff(
        self, old: str | None, new: str, filters: Selection, patched: bool
    ) -> list[ChangeView]:
        query = {"old": old, "new": new, "patched": patched, **named_filters(filters)}
        return self._ask(list[ChangeView], "GET", "diff", query)

    def store(self, name: str, content: bytes) -> ImportView:
        if is_bundle(content) or len(content) > MAX_DOCUMENT_BYTES:
            content = content if is_gzipped(content) else gzip.compress(content, 6)
        return self._ask(ImportView, "POST", "imports", {"name": name}, content=content)

    def imports(self) -> list[StoredImport]:
        return self._ask(list[StoredImport], "GET", "imports")

    def promote(self, asked: Promotion) -> Outcome:
        return self._ask(Outcome, "POST", "promote", json=dict(asked))

    def roll_back(self, asked: Rollback) -> Outcome:
        # Sent twice, it would go two promotions back.
        return self._ask(Outcome, "POST", "rollback", pauses=(), json=dict(asked))

    def set_withdrawn(self, asked: Withdrawal, withdrawn: bool) -> WithdrawalView:
        route = "withdraw" if withdrawn else "restore"
        return self._ask(WithdrawalView, "POST", route, json=dict(asked))

    def labels(self) -> list[LabelView]:
        return self._ask(list[LabelView], "GET", "labels")

    def delete_label(self, label: str, note: str = "") -> Outcome:
        return self._ask(Outcome, "DELETE", "labels", {"label": label, "note": note}, pauses=())

    def history(self, label: str | None = None, limit: int | None = None) -> list[HistoryEntry]:
        return self._ask(list[HistoryEntry], "GET", "history", {"label": label, "limit": limit})

    def record_checks(self, checks: Sequence[Check], started_at: float) -> list[str]:
        body = as_json(ChecksBody.of(checks, started_at))
        return self._ask(list[str], "POST", "checks", json=body)

    def identity(self) -> int:
        return self._ask(DatabaseView, "GET", "database").identity

    def copy_database(self, path: Path) -> None:
        try:
            with self._http.stream("GET", "v1/backup") as answer, path.open("wb") as file:
                if not answer.is_success:
                    answer.read()
                    raise self._error(answer)
                file.writelines(answer.iter_bytes())
        except httpx.RequestError as error:
            raise self._unreachable(str(error) or type(error).__name__) from None

    def _dry_run(self, body: dict[str, Any], launch: Launch) -> DryRunView:
        plan = self._ask(DryRunView, "POST", "sweeps", json={**body, "dry_run": True})
        if launch.check:
            launch.check(plan)
        return plan

    def _wait_for(self, sweep_id: int, launch: Launch) -> SweepView:
        try:
            while not (sweep := self._poll(sweep_id, launch)).status.ended:
                launch.progress(sweep, sweep.share_done)
        except KeyboardInterrupt:
            return self.cancel(sweep_id)
        return self.sweep(sweep_id)

    def _poll(self, sweep_id: int, launch: Launch) -> SweepView:
        lost_at, query = None, {"progress": "false", "wait": POLL_S}
        while True:
            try:
                return self._ask(SweepView, "GET", f"sweeps/{sweep_id}", query)
            except ServerUnreachable as error:
                if lost_at is None:
                    lost_at = time.monotonic()
                    launch.notice(f"warning: {error}; still waiting for sweep {sweep_id}")
                if time.monotonic() - lost_at >= SERVER_PATIENCE_S:
                    advice = f"`moetune resume {sweep_id}` waits for the sweep again"
                    raise MoetuneError(f"{error}; {advice}") from error

    def _ask(
        self, kind: type[_T], method: str, route: str, query: Mapping[str, Any] = {}, **body: Any
    ) -> _T:
        answer = self._send(method, route, query, **body)
        try:
            return TypeAdapter(kind).validate_python(answer.json())
        except ValueError:
            raise self._unexpected() from None

    def _unexpected(self) -> MoetuneError:
        return MoetuneError(f"{self.url}: its answer is not what this version of moetune expects")

    def _unreachable(self, cause: str) -> ServerUnreachable:
        return ServerUnreachable(f"{self.url} does not answer: {cause}")

    def _send(
        self,
        method: str,
        route: str,
        query: Mapping[str, Any],
        pauses: Sequence[float] | None = None,
        **body: Any,
    ) -> httpx.Response:
        params = {
            name: storable(str(value))
            for name, value in query.items()
            if value is not None and value is not False
        }
        if "json" in body:  # Escaped, since an argument may hold what UTF-8 cannot.
            body["content"] = json.dumps(body.pop("json"))
        for pause in (*(RETRY_PAUSES_S if pauses is None else pauses), 0):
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
        raise self._unreachable(cause)

    def _error(self, answer: httpx.Response) -> MoetuneError:
        status = answer.status_code
        try:
            problem = Problem.model_validate(answer.json())
        except ValueError:
            return MoetuneError(f"{self.url} answered {status}; is it a moetune server?")
        if status == 401:
            return InputError(f"{self.url} needs its token; set MOETUNE_TOKEN to the server's")
        return InputError(problem.detail) if status == 403 else problem.error()


def _refuse_ray(launch: Launch) -> None:
    if launch.ray:
        raise InputError("a server measures on its own cluster; give this to `serve`", "ray")


def _body(raw: RawRequest) -> dict[str, Any]:
    """The body of `POST /v1/sweeps`, with the sources read on this machine."""
    sources = (as_document(each) if isinstance(each, str) else each for each in raw.sources)
    return {
        **raw.options.changed(),
        "sources": [each if isinstance(each, str) else vars(Upload.of(*each)) for each in sources],
        "try": [_uploads(table) for table in raw.tries],
        "baseline": raw.baseline if isinstance(raw.baseline, str) else _uploads(raw.baseline),
        "skip": list(raw.skip),
    }


def _uploads(table: Table) -> list[dict[str, str]]:
    return [vars(Upload.of(*file)) for file in table]


def _address(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        address = httpx.URL(url)
        if address.scheme in ("http", "https") and address.host and (address.port or 0) < 2**16:
            return address
    shown = f"...@{url.rpartition('@')[2]}" if "@" in url else url  # It may hold a password.
    raise InputError(f"must be a URL such as http://127.0.0.1:8000, not {shown[:80]!r}", "server")
