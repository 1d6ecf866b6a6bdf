"""Takes the checks that `moetune verify` has made on another machine."""

from fastapi import APIRouter

from moetune.api.http.bodies import parsed, request_body
from moetune.api.http.errors import documented
from moetune.api.http.service import RawBody, ServiceOf, UserOf
from moetune.api.schema.checks import ChecksBody

router = APIRouter(prefix="/v1/checks", tags=["results"], responses=documented(401, 403, 413, 422))


@router.post(
    "",
    openapi_extra=request_body(
        "application/json",
        ChecksBody.model_json_schema(),
        {"none": {"started_at": 0, "checks": []}},
    ),
)
def record_checks(content: RawBody, service: ServiceOf, user: UserOf) -> list[str]:
    """Bar each candidate that failed, lift the bars of those that passed, and say so."""
    body = parsed(ChecksBody, content, free_form=["checks"])
    checks = [each.check() for each in body.checks]
    return service.operations.record_checks(checks, body.started_at, user)
