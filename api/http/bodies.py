"""JSON bodies. A route reads its own, so that a large or odd one is refused cheaply."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from moetune.api.http.errors import input_error
from moetune.api.http.requests import request_body
from moetune.kernels.errors import InputError
from moetune.kernels.text import parse_json

__all__ = ["parsed", "request_body"]

_Body = TypeVar("_Body", bound=BaseModel)


def parsed(model: type[_Body], content: bytes) -> _Body:
    """An empty body is an empty object. Raises InputError for the first fault."""
    body = parse_json(content or b"{}")
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    if unknown := body.keys() - model.model_fields:
        raise InputError("is not known here", min(unknown)[:80])
    try:
        return model.model_validate(body, strict=True)
    except ValidationError as error:
        raise input_error(error) from None
