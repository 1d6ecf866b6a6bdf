"""A bench as it is stored with its sweep."""

from pydantic import ValidationError

from moetune.db.benches import StoredBench
from moetune.tuner.bench.results import Bench
from moetune.tuner.sweep.options import input_error


class BenchView(Bench):
    id: int
    sweep_id: int

    @classmethod
    def of(cls, stored: StoredBench) -> "BenchView":
        return cls.model_validate({**stored.content, "id": stored.id, "sweep_id": stored.sweep_id})


def parse_bench(content: bytes) -> Bench:
    """What `moetune bench --json` printed. Raises InputError for the first fault."""
    try:
        return Bench.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise input_error(error.errors()) from None
