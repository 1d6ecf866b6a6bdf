"""Storing and reading benches. No route starts one, since a bench runs a server's command line."""

from fastapi import APIRouter

from moetune.api.http.bodies import request_body
from moetune.api.http.errors import documented
from moetune.api.http.service import RawBody, ServiceOf
from moetune.api.http.sweeps import SweepId
from moetune.api.schema.benches import BenchView, parse_bench
from moetune.kernels.errors import InputError
from moetune.tuner.bench.results import Bench

# A bench of ten entrants takes about 20 kB, and each one is sent to the page whole.
MOST_BYTES = 2**19
EXAMPLE = {
    "verdict": "not used",
    "gain": {},
    "model": "example",
    "engine": "vllm",
    "side_by_side": True,
    "entrants": [
        {"name": "stock", "role": "baseline"},
        {"name": "example", "role": "table", "verdict": "not used"},
    ],
    "created_at": "2026-01-01T00:00:00Z",
    "seconds": 0,
}

router = APIRouter(prefix="/v1", tags=["benches"], responses=documented(401, 403, 404, 422))


@router.post(
    "/sweeps/{id}/benches",
    responses=documented(413),
    openapi_extra=request_body("application/json", Bench.model_json_schema(), {"bench": EXAMPLE}),
)
def store_bench(sweep_id: SweepId, content: RawBody, service: ServiceOf) -> BenchView:
    """Store what `moetune bench --json` printed. `promote` reads the latest verdict."""
    if len(content) > MOST_BYTES:
        raise InputError(f"a bench may have {MOST_BYTES // 2**10} kB")
    return service.operations.add_bench(sweep_id, parse_bench(content))


@router.get("/sweeps/{id}/benches")
def list_benches(sweep_id: SweepId, service: ServiceOf) -> list[BenchView]:
    """A sweep's benches, newest first."""
    return service.operations.benches(sweep_id)
