"""The application: routes, guards and pages, over one service."""

from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from moetune.api import installed_version, web
from moetune.api.http import (
    benches,
    checks,
    database,
    examples,
    exports,
    metrics,
    promotions,
    results,
    sweeps,
)
from moetune.api.http.errors import documented, handle_errors
from moetune.api.http.escaped_labels import EscapedLabels
from moetune.api.http.guards import MAX_BODY_BYTES, Guard, known_parameters
from moetune.api.http.service import MAX_UNFINISHED_SWEEPS, Service

STATIC = Path(web.__file__).with_name("static")
DESCRIPTION = (
    "Tunes fused Mixture-of-Experts kernels, and serves the winners. "
    "With `MOETUNE_TOKEN` set, all of `/v1` needs `Authorization: Bearer TOKEN`. "
    "`MOETUNE_READ_TOKEN` in its place only reads. "
    f"A body may have {MAX_BODY_BYTES // 2**20} MB, and {MAX_UNFINISHED_SWEEPS} sweeps may be "
    "queued or running. The commands below run in order on any database. They make a small CPU "
    f"sweep under the label `{examples.LABEL}`, act on that alone, and withdraw it at the end."
)


def create_app(
    service: Service, token: str | None = None, read_token: str | None = None
) -> FastAPI:
    # FastAPI's own /docs loads from a CDN, which GPU clusters often cannot reach.
    app = FastAPI(
        docs_url=None, redoc_url=None, generate_unique_id_function=lambda route: route.name
    )
    app.state.service = service
    registry = metrics.new_registry(service.database)
    app.add_middleware(EscapedLabels)
    app.add_middleware(Guard, token=token, read_token=read_token)
    app.add_middleware(metrics.RequestTimer, registry=registry)
    handle_errors(app)
    routers = (sweeps.router, benches.router, results.router, exports.export_routes())
    for router in (*routers, checks.router, database.router, promotions.router):
        app.include_router(router, dependencies=[Depends(known_parameters)])
    app.mount("/static", StaticFiles(directory=STATIC))

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", tags=["operations"], responses=documented(503))
    async def liveness() -> dict[str, str]:
        """Answers 503 once the server has lost its database or can run no sweep: restart it."""
        # The reason names a path, and this route needs no token.
        if service.database.trouble:
            raise HTTPException(503, "the database was deleted or replaced; see the server's log")
        if service.queue.trouble:
            raise HTTPException(503, "the queue runs no sweeps; see the server's log")
        return {"status": "ok"}

    @app.get(
        "/metrics",
        tags=["operations"],
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}},
    )
    def prometheus_metrics() -> Response:
        """Counts of sweeps, shapes, trials and requests, for Prometheus."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def web_page() -> Response:
        return FileResponse(STATIC / "index.html")

    @app.get("/docs", include_in_schema=False)
    async def api_page() -> Response:
        return FileResponse(STATIC / "docs.html")

    app.openapi = lambda: _specification(app, has_token=bool(token))  # type: ignore[method-assign]
    return app


def _specification(app: FastAPI, *, has_token: bool) -> dict[str, Any]:
    """The OpenAPI document. It adds the token, which the guard checks outside FastAPI."""
    if app.openapi_schema is None:
        spec = get_openapi(
            title="moetune",
            version=installed_version(),
            description=DESCRIPTION,
            routes=app.routes,
        )
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in spec["paths"].items():
            for operation in operations.values():
                if path.startswith("/v1/"):
                    operation["security"] = [{"token": []}] if has_token else [{"token": []}, {}]
                if operation["operationId"] in examples.QUERIES:
                    operation["x-example-query"] = examples.QUERIES[operation["operationId"]]
        app.openapi_schema = spec
    return app.openapi_schema
