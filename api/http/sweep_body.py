"""The body of `POST /v1/sweeps`. It holds content only: nothing in it is opened or fetched."""

import json
from typing import Annotated, Any

from pydantic import Field

from moetune.api.schema.uploads import MOST_UPLOADS, Unpacker, Upload
from moetune.api.service.raw_request import LABEL_PREFIX, RawRequest, Table
from moetune.kernels.backends import dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.tuner.sources import PRESETS, Document
from moetune.tuner.sources.presets import preset_rows
from moetune.tuner.sources.shape_lists import object_rows
from moetune.tuner.sweep.options import AUTO, SweepOptions

MOST_TRIED_TABLES = 32
INLINE_SOURCES = ("shapes", "routers", "model", "preset", "text")
SOURCE_PAIRS = (("shapes", "routers"), ("model", "text"))

Uploads = Annotated[list[Upload], Field(max_length=MOST_UPLOADS)]
Text = str | Annotated[dict[str, str], Field(max_length=MOST_UPLOADS)]
_FORMS = "Its text, an object of file names and texts, or"


class SweepBody(SweepOptions):
    """One source, and `moetune sweep`'s options.

    `shapes` may come with `routers`, and a log as `text` may come with its `model`.
    """

    shapes: list[dict[str, Any]] | None = Field(None, description="MoE shapes, by column.")
    routers: list[dict[str, Any]] | None = Field(None, description="Router sizes, by column.")
    model: dict[str, Any] | None = Field(None, description="The content of a config.json.")
    preset: str | None = Field(
        None, description=f"One of {', '.join(PRESETS)}.", examples=[*PRESETS]
    )
    text: str | None = Field(None, description="The content of a shape CSV or a server log.")
    sources: list[str | Upload] | None = Field(
        None, max_length=MOST_UPLOADS, description="Presets' names and files of any kind."
    )

    tries: Text | Annotated[list[Uploads], Field(max_length=MOST_TRIED_TABLES)] = Field(
        [], alias="try", description=f"A table to try. {_FORMS} a list of files for each table."
    )
    baseline: Text | Uploads = Field(
        [], description=f"What runs today: `label:L`, or a table. {_FORMS} a list of files."
    )
    skip: list[str] = Field([], description="Backends that `auto` must pass over.")
    dry_run: bool = Field(False, description="Answer with the plan, and queue nothing.")

    def raw_request(self) -> RawRequest:
        """The request, with every source but a preset as a document. Raises InputError."""
        given = tuple(
            name for name in (*INLINE_SOURCES, "sources") if getattr(self, name) is not None
        )
        if not given:
            raise InputError("give one of shapes, routers, model, preset and text")
        if len(given) > 1 and given not in SOURCE_PAIRS:
            raise InputError(f"give one source, not {' and '.join(given)}")
        if self.backend != AUTO and dialect(self.backend).has_own_inputs:
            reason = f"{self.backend} reads files, so it runs only where they lie, with no server"
            raise InputError(reason, "backend")
        unpack = Unpacker()
        tries = self.tries if isinstance(self.tries, list) else [self.tries]
        return RawRequest(
            [each for name in given for each in self._documents(name, unpack)],
            self,
            tries=[_files(each, "try", unpack) for each in tries],
            baseline=self._baseline(unpack),
            skip=self.skip,
        )

    def _baseline(self, unpack: Unpacker) -> Table | str:
        given = self.baseline
        if isinstance(given, str) and given.startswith(LABEL_PREFIX) and "\n" not in given:
            return given
        return _files(given, "baseline", unpack)

    def _documents(self, field: str, unpack: Unpacker) -> list[str | Document]:
        # A name that is no preset must be refused here, or it would be opened as a path.
        value = getattr(self, field)
        if field == "sources":
            for name in value:
                if isinstance(name, str) and name not in PRESETS:
                    raise InputError(f"{name[:40]!r} is no preset; send a file's bytes", field)
            return [each if isinstance(each, str) else unpack(each) for each in value]
        if field == "preset":
            preset_rows(value)
            return [value]
        if field == "text":
            return [(field, value.encode(errors="replace"))]
        if field != "model":  # A document may mix kinds of shape, and these lists may not.
            object_rows(value, MoeShape if field == "shapes" else RouterShape, field)
        return [(field, json.dumps(value).encode())]


def _files(table: str | dict[str, str] | list[Upload], name: str, unpack: Unpacker) -> Table:
    if isinstance(table, list):
        return [unpack(each) for each in table]
    texts = {name: table} if isinstance(table, str) else table
    return [(file, text.encode(errors="replace")) for file, text in texts.items()]
