"""The database as a whole: which one it is, and a copy of it."""

from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from moetune.api.http.errors import documented
from moetune.api.http.exports import read_and_close
from moetune.api.http.service import ServiceOf
from moetune.api.schema.uploads import DatabaseView

MEDIA_TYPE = "application/vnd.sqlite3"

router = APIRouter(prefix="/v1", tags=["operations"], responses=documented(401, 403))


@router.get("/database")
def identify_database(service: ServiceOf) -> DatabaseView:
    """What tells this server's database from others."""
    return DatabaseView(identity=service.database.identity)


@router.get("/backup", response_class=Response, responses={200: {"content": {MEDIA_TYPE: {}}}})
def back_up(service: ServiceOf) -> Response:
    """A snapshot of the whole database. The read token does not open this route."""
    with TemporaryDirectory(prefix="moetune-") as folder:
        service.database.copy_to(path := Path(folder, "backup.db"))
        # The open file outlives its folder, so nothing is left if the client goes away.
        headers, copy = {"Content-Length": str(path.stat().st_size)}, path.open("rb")
    return StreamingResponse(read_and_close(copy), headers=headers, media_type=MEDIA_TYPE)
