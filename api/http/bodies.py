"""JSON bodies. A route reads its own, so that a large or odd one is refused cheaply."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from moetune.kernels.errors import InputError
from moetune.kernels.table.text import parse_json
from moetune.tuner.sources.limits import MAX_SHAPES, too_many_shapes
from moetune.tuner.sweep.options import input_error

_Body = TypeVar("_Body", bound=BaseModel)


def request_body(
    media_type: str, schema: Mapping[str, Any], examples: Mapping[str, Any]
) -> dict[str, Any]:
    """The specification of a body that its route reads itself, within the limit of size."""
    named = {name: {"value": example} for name, example in examples.items()}
    content = {
        media_type: {"schema": _inlined(schema, schema.get("$defs", {})), "examples": named}
    }
    return {"requestBody": {"required": True, "content": content}}


def parsed(model: type[_Body], content: bytes, free_form: Collection[str] = ()) -> _Body:
    """A JSON body as a `model`. Raises InputError for the first fault.

    As on the command line, `time-limit` is `time_limit`. A null is an option that was not given.
    The `free_form` fields may nest any number of values, which the model does not look into.
    """
    body = parse_json(content or b"{}", unique_keys=True)
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    known = {field.alias or name for name, field in model.model_fields.items()}
    given: dict[str, Any] = {}
    # Pydantic would build an error for each of a million faults, to report the first.
    for written, value in body.items():
        if (name := written.replace("-", "_")) not in known or name in given:
            raise InputError("is given twice" if name in given else "is not known here", name[:80])
        if isinstance(value, list) and len(value) > MAX_SHAPES:
            raise InputError(too_many_shapes().reason, name)
        if name not in free_form and _count(value) > MAX_SHAPES:
            raise InputError(f"has more than {MAX_SHAPES:,} values", name)
        if value is not None:
            given[name] = value
    try:
        return model.model_validate(given, strict=True)
    except ValidationError as error:
        raise input_error(error.errors()) from None


def _count(value: object) -> int:
    inner = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    )
    return 1 if inner is None else sum(map(_count, inner)) or 1


def _inlined(schema: Any, definitions: Mapping[str, Any]) -> Any:
    """A schema with its definitions written out, since it stands alone in the specification."""
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$defs"}
