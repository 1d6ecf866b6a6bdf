"""The options of a sweep. The command line, HTTP, `Client` and the page's form all use these.

A new option is a field here, and a parameter of the same name in `api/cli/sweeps.py`.
One that `moetune shapes` takes too goes in `Shapes`, in `api/cli/options.py`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from typing_extensions import Self

from moetune.kernels import backends
from moetune.kernels.engines import ENGINE_NAMES
from moetune.kernels.errors import InputError
from moetune.kernels.specs import FORMATS
from moetune.tuner.search.protocol import DEFAULT_BUDGET, SAMPLERS
from moetune.tuner.sources import ShapeOptions, parse_tokens

AUTO = "auto"
LARGEST_SEED = 2**32 - 1
LONGEST_LABEL = 200


def _option(
    default: object,
    title: str,
    section: Literal["shapes", "model", "search"] = "search",
    choices: Iterable[str] = (),
    blank: str = "",
) -> Any:
    """A field, with what the form needs: its section, and what leaving it blank means."""
    return Field(
        default,
        title=title,
        examples=list(choices) or None,
        json_schema_extra={"x-section": section, "x-blank": blank},
    )


def _parse_budget(budget: object) -> int | None:
    text = str(budget).strip().lower()
    if text == "all":
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise InputError(f"must be a whole number above 0, or all, not {text[:40]!r}", "budget")
    return int(text)


def _parse_tokens(given: object) -> list[int] | str | None:
    tokens = parse_tokens(given)
    return list(tokens) if isinstance(tokens, tuple) else tokens


Tokens = Annotated[list[int] | int | str | None, AfterValidator(_parse_tokens)]
# Users write `all`, which is held and stored as None.
Budget = Annotated[
    int | None,
    BeforeValidator(_parse_budget),
    WithJsonSchema({"anyOf": [{"type": "integer"}, {"type": "string"}]}),
]


class SweepOptions(BaseModel):
    """The options of `moetune sweep` that are plain values."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    tp: int | None = _option(None, "Tensor parallel", "model", blank="1")
    """The model's tensor-parallel size."""
    ep: int | None = _option(None, "Expert parallel", "model", blank="1")
    """The model's expert-parallel size."""
    tokens: Tokens = _option(None, "Tokens", "shapes", blank="1,16,128 or all")
    """Token counts, or `all`."""
    quant: str | None = _option(None, "Quantisation", "shapes", FORMATS, blank="as given")
    """The format of the weights and activations."""
    fuse_shared: bool | None = _option(
        None, "Fuse shared experts", "model", blank="as the engine does"
    )
    """Count shared experts among the routed ones."""
    with_router: bool = _option(False, "Tune the routers too", "shapes")
    """Add each MoE shape's router."""
    engine: str | None = _option(None, "Serving engine", "shapes", ENGINE_NAMES, "as implied")
    """The server that will call the kernels."""
    redundant_experts: int | None = _option(None, "Redundant experts", "model", blank="0")
    """Spare experts, over all ranks."""
    swiglu_limit: float | None = _option(None, "SiLU's clamp", "shapes", blank="as given")
    """SiLU's clamp, where the source does not give it. 0 is none."""

    backend: str = _option(AUTO, "Backend", choices=(AUTO, *backends.AUTO_ORDER))
    """Whose kernels to tune. A server refuses a backend that reads files of its own."""
    device: str | None = _option(None, "Device", blank="the first that fits")
    """An architecture (gfx950, sm_90, cpu) or a device's name."""
    budget: Budget = _option(DEFAULT_BUDGET, "Trials per shape", blank=f"{DEFAULT_BUDGET}, or all")
    """Trials per shape, or `all`."""
    time_limit: float | None = _option(None, "Time limit, s", blank="none")
    """Seconds until the best so far is taken."""
    seed: int = _option(0, "Seed")
    """Seeds the search."""
    min_gain: float = _option(0, "Minimum gain, %")
    """Keep the current config unless another beats it by this percent."""
    sampler: str = _option(SAMPLERS[0], "Sampler", choices=SAMPLERS)
    """What chooses candidates."""
    deterministic: bool | None = _option(None, "Sums in a fixed order", blank="where possible")
    """True rules out the backends that cannot sum in a fixed order. False admits any order."""
    fresh: bool = _option(False, "Reuse no stored trial")
    """Measure every candidate anew."""
    label: str | None = _option(None, "Label", blank="deploys nothing")
    """Deploys the winners to this label, unreviewed. A label that was promoted to is refused."""
    patched: bool = _option(False, "Include what needs a patched engine")
    """Also sweep what only a patched engine can run."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """The options that a user gave, where None means not given. Raises InputError."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            raise input_error(error.errors()) from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.time_limit is not None and not 0 < self.time_limit < math.inf:
            raise InputError(f"must be above 0 seconds, not {self.time_limit}", "time_limit")
        if not 0 <= self.seed <= LARGEST_SEED:
            raise InputError(f"must be from 0 to {LARGEST_SEED}, not {self.seed}", "seed")
        if self.label is not None and len(self.label) > LONGEST_LABEL:
            raise InputError(f"must have at most {LONGEST_LABEL} characters", "label")
        if not 0 <= self.min_gain < math.inf:
            raise InputError(f"must be a percentage from 0 up, not {self.min_gain}", "min_gain")
        if self.sampler not in SAMPLERS:
            reason = f"{self.sampler!r:.40} is not one of {', '.join(SAMPLERS)}"
            raise InputError(reason, "sampler")
        # Each of these refuses the options that it cannot meet.
        self.shape_options()
        self.backend_names()
        return self

    def shape_options(self) -> ShapeOptions:
        values = {each.name: getattr(self, each.name) for each in fields(ShapeOptions)}
        values["tokens"] = parse_tokens(self.tokens)
        return ShapeOptions(**values)

    def backend_names(self) -> list[str]:
        """The backends to consider, in order: the one that is named, or those of `auto`."""
        names = list(backends.AUTO_ORDER) if self.backend == AUTO else [self.backend]
        for option, asked, ability in (
            ("patched", self.patched, "has_patched_tier"),
            ("deterministic", self.deterministic, "can_be_deterministic"),
        ):
            able = [each.name for each in backends.dialects() if getattr(each, ability)]
            names = [name for name in names if backends.dialect(name).name in able or not asked]
            if not names:
                reason = f"is for the {' or '.join(able)} backend, not {self.backend}"
                raise InputError(reason, option)
        return names

    def changed(self) -> dict[str, Any]:
        """The options that differ from their defaults, as a user would give them."""
        values = self.model_dump(include=set(SweepOptions.model_fields), exclude_defaults=True)
        if self.budget is None:
            values["budget"] = "all"
        return values


def input_error(errors: Sequence[Any]) -> InputError:
    """The first of pydantic's validation errors, as an InputError."""
    first = errors[0]
    if isinstance(ours := first.get("ctx", {}).get("error"), InputError):
        return ours
    place = [str(part) for part in first["loc"] if part not in ("query", "path")]
    reason = {"missing": "is needed", "extra_forbidden": "is not known here"}.get(first["type"])
    return InputError(reason or first["msg"], place[0][:80] if place else None)
