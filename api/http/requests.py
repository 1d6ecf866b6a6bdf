"""What clients may send. An unknown name is refused, so a misspelled filter pins nothing."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from moetune.api.http.errors import input_error
from moetune.db import Selection
from moetune.kernels.backends import AUTO_ORDER, dialect, read_tuned_files
from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.engine_rules import ENGINE_NAMES
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import LARGEST_SIZE, QUANTS
from moetune.kernels.text import parse_json
from moetune.tuner.request import AUTO, SweepRequest, parse_budget
from moetune.tuner.search.protocol import DEFAULT_BUDGET, SAMPLERS
from moetune.tuner.sources import PRESETS, Notice, ShapeOptions, parse_tokens, read_content

MAX_PAGE = 10_000
SOURCES = ("shapes", "routers", "model", "preset", "text")
SOURCE_PAIRS = (("shapes", "routers"), ("model", "text"))

Size = Annotated[int, Field(ge=1, le=LARGEST_SIZE)]
Count = Annotated[int, Field(ge=0, le=2**53)]
Column = Annotated[str | None, Field(description="Only shapes with this column.")]
Quant = Annotated[
    str | None, Field(description=f"One of {', '.join(QUANTS)}.", examples=[*QUANTS])
]
Device = Annotated[
    str | None, Field(description="An architecture (gfx950, sm_90, cpu) or a device's name.")
]

_LAYER = {"model_dim": 256, "inter_dim": 128, "expert": 8, "topk": 2}
SWEEP_EXAMPLES = {
    "preset": {"preset": "demo", "label": "first try"},
    "shapes": {"shapes": [{"token": 16, **_LAYER}, {"token": 128, **_LAYER}], "budget": 10},
    "routers": {"routers": [{"token": 16, "model_dim": 512, "expert": 32}]},
    "text": {"text": "token,model_dim,inter_dim,expert,topk\n16,256,128,8,2\n"},
    "model": {
        "model": {
            "model_type": "qwen3_moe",
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
        },
        "tp": 2,
        "tokens": [1, 16, 128],
        "dry_run": True,
    },
}
TABLE_EXAMPLE = (
    "cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,"
    "use_g1u1,doweight_stage1,block_m,ksplit,kernelName1,kernelName2,us,run_1stage\n"
    "256,16,7168,256,257,9,ActivationType.Silu,torch.bfloat16,torch.float4_e2m1fn_x2,"
    "torch.float4_e2m1fn_x2,QuantType.per_1x32,1,0,32,0,"
    "flydsl_moe1_afp4_wfp4_bf16_t32x128x256,flydsl_moe2_afp4_wfp4_bf16_t32x128x256_atomic,0,0\n"
)


def request_body(
    media_type: str, schema: Mapping[str, Any], examples: Mapping[str, Any]
) -> dict[str, Any]:
    """The specification of a body that its route reads itself, within the limit of size."""
    named = {name: {"value": example} for name, example in examples.items()}
    content = {media_type: {"schema": schema, "examples": named}}
    return {"requestBody": {"required": True, "content": content}}


TableContent = str | dict[str, str]
_CONTENT = "Its content, or an object of file names and contents."


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class SweepBody(_Closed):
    """One source, and `moetune sweep`'s options.

    `shapes` may come with `routers`, and a vLLM log as `text` needs its `model`.
    """

    shapes: list[dict[str, Any]] | None = Field(None, description="MoE shapes, by column.")
    routers: list[dict[str, Any]] | None = Field(None, description="Router sizes, by column.")
    model: dict[str, Any] | None = Field(None, description="The content of a config.json.")
    preset: str | None = Field(
        None, description=f"One of {', '.join(PRESETS)}.", examples=[*PRESETS]
    )
    text: str | None = Field(None, description="The content of a shape CSV or a server log.")

    tp: int | None = Field(None, description="The model's tensor-parallel size.")
    ep: int | None = Field(None, description="The model's expert-parallel size.")
    tokens: list[int] | int | str | None = Field(None, description='Token counts, or "all".')
    quant: Quant = None
    fuse_shared: bool = Field(False, description="Count shared experts among the routed ones.")
    with_router: bool = Field(False, description="Add each MoE shape's router.")
    engine: str | None = Field(
        None, description="The server that will call the kernels.", examples=[*ENGINE_NAMES]
    )
    redundant_experts: int | None = Field(None, description="Spare experts, over all ranks.")

    backend: str = Field(
        AUTO, description="Not one that reads files of its own.", examples=[AUTO, *AUTO_ORDER]
    )
    device: Device = None
    budget: int | str = Field(DEFAULT_BUDGET, description='Trials per shape, or "all".')
    time_limit: float | None = Field(None, description="Seconds until the best so far is taken.")
    seed: int = 0
    tries: TableContent | None = Field(
        None, alias="try", description=f"A table to try. {_CONTENT}"
    )
    baseline: TableContent | None = Field(None, description=f"What runs today. {_CONTENT}")
    min_gain: float = Field(0, description="The percent by which what serves now must lose.")
    sampler: str = Field(SAMPLERS[0], description="What chooses candidates.", examples=[*SAMPLERS])
    deterministic: bool = Field(False, description="Only kernels that sum in a fixed order.")
    fresh: bool = Field(False, description="Reuse no stored trial.")
    label: str | None = Field(None, description="A name to filter by later.")
    patched: bool = Field(False, description="Also sweep what only a patched engine can run.")
    dry_run: bool = Field(False, description="Answer with the plan, and queue nothing.")

    @model_validator(mode="before")
    @classmethod
    def _as_on_the_command_line(cls, body: dict[str, Any]) -> dict[str, Any]:
        """`time-limit` is `time_limit`, and a null option is one that was not given."""
        return {name.replace("-", "_"): value for name, value in body.items() if value is not None}

    @classmethod
    def parse(cls, content: bytes) -> "SweepBody":
        body = parse_json(content)
        if not isinstance(body, dict):
            raise InputError('the body must be a JSON object, such as {"preset": "demo"}')
        try:
            parsed = cls.model_validate(body, strict=True)
        except ValidationError as error:
            raise input_error(error) from None
        given = tuple(name for name in SOURCES if name in parsed.model_fields_set)
        if len(given) > 1 and given not in SOURCE_PAIRS:
            raise InputError(f"give one source, not {' and '.join(given)}")
        if parsed.backend != AUTO and dialect(parsed.backend).has_own_inputs:
            reason = f"{parsed.backend} reads files, so it runs from the command line"
            raise InputError(reason, "backend")
        return parsed

    def request(self, notice: Notice) -> SweepRequest:
        """Reads the source and the tables. Raises InputError."""
        shape_options = ShapeOptions(
            *(self.tp, self.ep, parse_tokens(self.tokens), self.quant),
            *(self.fuse_shared, self.with_router, self.engine, self.redundant_experts),
        )
        same = ("backend", "device", "seed", "min_gain", "sampler", "deterministic", "fresh")
        return SweepRequest(
            read_content(notice, **{name: getattr(self, name) for name in SOURCES}),
            shape_options=shape_options,
            budget=parse_budget(self.budget),
            time_limit_s=self.time_limit,
            tries=[] if self.tries is None else [_table(self.tries, "try")],
            baseline=None if self.baseline is None else _table(self.baseline, "baseline"),
            **{name: getattr(self, name) for name in (*same, "label", "patched")},
        )


def _table(content: TableContent, name: str) -> TunedTable:
    return read_tuned_files({name: content} if isinstance(content, str) else content, name)


class Filters(_Closed):
    backend: str | None = Field(None, examples=["triton"])
    device: Device = None
    cu_num: Count | None = Field(None, description="Only devices with this many CUs or SMs.")
    sweep: Count | None = Field(None, description="Only this sweep's results.")
    label: str | None = Field(None, description="Only sweeps with this label.")
    software: str | None = Field(None, description="Only this software, as winners spell it.")

    def selection(self, kind: str | None = None) -> Selection:
        return Selection(
            self.backend, self.device, self.cu_num, self.software, self.sweep, self.label, kind
        )

    def call(self) -> dict[str, Any]:
        """The columns that a subclass adds."""
        return self.model_dump(exclude={*Filters.model_fields, "patched"})


class TableQuery(Filters):
    patched: bool = Field(False, description="The best for an engine with moetune's patches.")
    no_shipped: bool = Field(False, description="Leave out the rows that came with the engine.")


class RouterQuery(Filters):
    token: Size = Field(examples=[16])
    model_dim: Size = Field(examples=[7168])
    expert: Size = Field(examples=[256])
    topk: Size | None = None
    dtype: Column = None
    grounded: Column = None


class MoeQuery(Filters):
    token: Size = Field(examples=[16])
    model_dim: Size = Field(examples=[7168])
    inter_dim: Size = Field(examples=[256])
    expert: Size = Field(examples=[257])
    topk: Size = Field(examples=[9])
    quant: Quant = None
    act_type: Column = None
    dtype: Column = None
    q_dtype_a: Column = None
    q_dtype_w: Column = None
    q_type: Column = None
    use_g1u1: Column = None
    doweight_stage1: Column = None
    shared_experts: Column = None
    ep: Column = None
    hidden_pad: Column = None
    intermediate_pad: Column = None
    gate_mode: Column = None
    patched: bool = Field(False, description="The best for an engine with moetune's patches.")


class ImportQuery(_Closed):
    name: str = Field("body", max_length=200, description="What messages call the table.")


class TrialsQuery(_Closed):
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    after: Count = Field(0, description="Only trials with a higher id: the last page's `next`.")
    offset: Count = Field(0, description="Skip this many trials.")
    shape: Count | None = Field(None, description="Only this entry of `progress`, from 0.")
