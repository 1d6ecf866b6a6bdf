"""The problems that get tuned: MoE shapes and router sizes, in AITER's spellings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, ClassVar, TypeVar

from moetune.kernels.errors import InputError
from moetune.kernels.specs import ACTIVATIONS, FORMATS, UNNAMED_FORMAT, Activation, WeightFormat

BF16 = "torch.bfloat16"
FP16 = "torch.float16"
FP32 = "torch.float32"
FP8 = "torch.float8_e4m3fn"
FP8_FNUZ = "torch.float8_e4m3fnuz"
FP4 = "torch.float4_e2m1fn_x2"
INT8 = "torch.int8"
INT4 = "torch.int4"
OPERAND_DTYPES = (BF16, FP16, FP8, FP8_FNUZ, FP4, INT8, INT4)
# The spelling of each quantised element of a WeightFormat. The others take the layer's dtype.
ELEMENT_DTYPES: dict[str | None, str] = {"fp8": FP8, "fp4": FP4, "int8": INT8, "int4": INT4}

ACT_TYPES = {each.act_type: each for each in ACTIVATIONS.values()}
SILU = ACTIVATIONS["silu"].act_type
GELU = ACTIVATIONS["gelu"].act_type
SWIGLU = ACTIVATIONS["swiglu"].act_type
SITUV2 = ACTIVATIONS["situv2"].act_type
RELU2 = ACTIVATIONS["relu2"].act_type
GELU_TANH = ACTIVATIONS["gelu_tanh"].act_type
SWIGLUSTEP = ACTIVATIONS["swiglustep"].act_type
# The columns that hold an activation's constants, named as in models' configs, and their fields.
ACTIVATION_COLUMNS = {
    "swiglu_limit": "limit",
    "swiglu_alpha": "alpha",
    "swiglu_beta": "up_offset",
    "situ_beta": "gate_cap",
    "situ_linear_beta": "up_cap",
}
# The `situ_linear_beta` of a model that leaves its up projection uncapped.
UNCAPPED = -1.0
LARGEST_CONSTANT = 1e30

UNQUANTISED = "QuantType.No"
PER_TENSOR = "QuantType.per_Tensor"
PER_TOKEN = "QuantType.per_Token"
PER_1X32 = "QuantType.per_1x32"
PER_1X128 = "QuantType.per_1x128"
# AITER has none of these four; the names follow its pattern.
PER_1X16 = "QuantType.per_1x16"
PER_1X64 = "QuantType.per_1x64"
PER_32X32 = "QuantType.per_32x32"
PER_64X64 = "QuantType.per_64x64"
# The number of values along K that share a scale, which both widths must be multiples of.
QUANT_BLOCKS = {
    PER_1X32: 32,
    PER_1X128: 128,
    PER_1X16: 16,
    PER_1X64: 64,
    PER_32X32: 32,
    PER_64X64: 64,
}
Q_TYPES = (UNQUANTISED, PER_TENSOR, PER_TOKEN, *QUANT_BLOCKS)

GATE_MODES = ("separated", "interleave")
LARGEST_SIZE = 2**31 - 1
MAX_ROUTER_EXPERTS = 1024
MAX_ROUTER_TOPK = 16
# The `grounded` of a serving engine's gate.
GATE = 2


def q_types_by_block(quant: str) -> dict[int, str]:
    """The `q_type` of each block that a format comes in, the usual one first."""
    format = FORMATS[quant]
    return {block: _q_type(format, block) for block in format.blocks}


def _q_type(format: WeightFormat, block: int) -> str:
    if not block:
        return {None: UNQUANTISED, "tensor": PER_TENSOR}.get(format.scaling, PER_TOKEN)
    # AITER names its 128x128 tiles after the 1x128 groups of their activations.
    height = block if format.scaling == "tile" and block != 128 else 1
    return f"QuantType.per_{height}x{block}"


def quant_columns(quant: str, dtype: str = BF16, block: int | None = None) -> dict[str, str]:
    """The `dtype`, `q_dtype_a`, `q_dtype_w` and `q_type` columns of a named quantisation."""
    format = FORMATS[require_choice("quant", quant, FORMATS)]
    dtype = {"bf16": BF16, "fp16": FP16}.get(quant, dtype)
    if block is not None and block not in format.blocks:
        raise InputError(f"{quant} does not come in blocks of {block}", "block")
    return {
        "dtype": dtype,
        "q_dtype_a": ELEMENT_DTYPES.get(format.activations, dtype),
        "q_dtype_w": ELEMENT_DTYPES.get(format.weights, dtype),
        "q_type": _q_type(format, format.usual_block if block is None else block),
    }


def activation_columns(act: Activation) -> dict[str, Any]:
    """The `act_type` and the ACTIVATION_COLUMNS that spell an activation."""
    require_choice("activation", act.kind, ACTIVATIONS)
    # A column's 0 stands for the kind's own constant, so SwiGLU without one is spelled as SiLU.
    if act.kind == "swiglu" and (act.limit is None or not act.up_offset):
        act = replace(act, kind="silu")
    usual = ACTIVATIONS[act.kind]
    columns: dict[str, Any] = {"act_type": act.act_type}
    for column, name in ACTIVATION_COLUMNS.items():
        value = getattr(act, name)
        if value == getattr(usual, name):
            columns[column] = 0.0
        elif value is None and name == "up_cap":
            columns[column] = UNCAPPED
        elif not value:
            raise InputError(f"{act.kind} cannot have {name}={value}", "activation")
        else:
            columns[column] = _checked_constant(column, value, usual)
    return columns


def activation_of(columns: Mapping[str, Any]) -> Activation:
    """The inverse of `activation_columns`. A column that is missing counts as 0."""
    usual = ACT_TYPES[columns["act_type"]]
    given = {name: columns[c] for c, name in ACTIVATION_COLUMNS.items() if columns.get(c)}
    if given.get("up_cap") == UNCAPPED:
        given["up_cap"] = None
    return replace(usual, **given) if given else usual


def _checked_constant(column: str, value: object, usual: Activation) -> float:
    """A column's one spelling: a float, which is 0 for the constant that `usual` has anyway."""
    name = ACTIVATION_COLUMNS[column]
    may_be_negative = name == "up_offset" or (name == "up_cap" and value == UNCAPPED)
    least = -LARGEST_CONSTANT if may_be_negative else 0
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not least <= value <= LARGEST_CONSTANT:  # type: ignore[operator]
        wanted = "a finite number" if may_be_negative else "a finite number, 0 or above"
        raise InputError(f"must be {wanted}, not {value!r:.60}", column)
    if not value or value == getattr(usual, name):
        return 0.0
    if name not in usual.constants:
        raise InputError(f"does not apply to the activation {usual.kind}", column)
    return float(value)  # type: ignore[arg-type]


_S = TypeVar("_S", bound="_Shape")


@dataclass(frozen=True)
class _Shape:
    """The base of all shapes: the interface that the search, workers and database rely on."""

    kind: ClassVar[str]
    KEY_COLUMNS: ClassVar[tuple[str, ...]]
    SIZE_COLUMNS: ClassVar[tuple[str, ...]]
    # Few shapes have these. They are left out where 0, so that a shape has one stored spelling.
    SPARSE_COLUMNS: ClassVar[tuple[str, ...]] = ()

    token: int

    def columns(self) -> dict[str, Any]:
        """Every field, in the key or not, except for sparse columns that are 0."""
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: value for name, value in values if value or name not in self.SPARSE_COLUMNS}

    def key(self) -> dict[str, Any]:
        """The columns by which a table is looked up."""
        return {name: getattr(self, name) for name in self.KEY_COLUMNS}

    def sizes(self) -> dict[str, int]:
        """The sizes that measure how near one shape is to another."""
        return {name: getattr(self, name) for name in self.SIZE_COLUMNS}

    def with_token(self: _S, token: int) -> _S:
        return replace(self, token=token)

    def layer(self: _S) -> _S:
        """A value that is equal for all the shapes that share weights."""
        return self.with_token(1)


@dataclass(frozen=True)
class MoeShape(_Shape):
    """One MoE call. `expert` and `inter_dim` are this rank's, and include any padding.

    The last `shared_experts` experts take every token, and count in `expert` and `topk`.
    With `ep` ranks, tokens choose among `ep` times the routed experts held here.
    `topk` is the value in the table's key. A token really goes to `topk + extra_routes` experts.
    `zero_points` marks asymmetric integer weights, such as AWQ's.
    The ACTIVATION_COLUMNS are 0 where the activation keeps its usual constant, such as SiLU's lack
    of a limit or SwiGLU's limit of 7. Read them through `act`. They are not in the key, since they
    change a kernel's result but hardly its speed.
    """

    kind = "moe"
    SIZE_COLUMNS = ("token", "model_dim", "inter_dim", "expert", "topk")
    KEY_COLUMNS = (
        *SIZE_COLUMNS,
        "act_type",
        "dtype",
        "q_dtype_a",
        "q_dtype_w",
        "q_type",
        "use_g1u1",
        "doweight_stage1",
    )
    SPARSE_COLUMNS = ("extra_routes", "zero_points", *ACTIVATION_COLUMNS)

    model_dim: int
    inter_dim: int
    expert: int
    topk: int
    act_type: str = SILU
    dtype: str = BF16
    q_dtype_a: str = BF16
    q_dtype_w: str = BF16
    q_type: str = UNQUANTISED
    use_g1u1: int = 1
    doweight_stage1: int = 0
    shared_experts: int = 0
    ep: int = 1
    hidden_pad: int = 0
    intermediate_pad: int = 0
    gate_mode: str = "separated"
    extra_routes: int = 0
    zero_points: int = 0
    swiglu_limit: float = 0.0
    swiglu_alpha: float = 0.0
    swiglu_beta: float = 0.0
    situ_beta: float = 0.0
    situ_linear_beta: float = 0.0

    def __post_init__(self) -> None:
        for name in (*self.SIZE_COLUMNS, "ep"):
            _require_range(name, getattr(self, name), 1, LARGEST_SIZE)
        require_choice("act_type", self.act_type, ACT_TYPES)
        for name in ACTIVATION_COLUMNS:
            value = getattr(self, name)
            if value or type(value) is not float:
                vars(self)[name] = _checked_constant(name, value, ACT_TYPES[self.act_type])
        require_choice("dtype", self.dtype, (BF16, FP16))
        require_choice("q_dtype_a", self.q_dtype_a, OPERAND_DTYPES)
        require_choice("q_dtype_w", self.q_dtype_w, OPERAND_DTYPES)
        require_choice("q_type", self.q_type, Q_TYPES)
        require_choice("gate_mode", self.gate_mode, GATE_MODES)
        _require_range("use_g1u1", self.use_g1u1, 0, 1)
        _require_range("doweight_stage1", self.doweight_stage1, 0, 1)
        _require_range("extra_routes", self.extra_routes, max(-1, 1 - self.topk), 1)
        _require_range("zero_points", self.zero_points, 0, int(self.q_dtype_w in (INT4, INT8)))
        _require_range("shared_experts", self.shared_experts, 0, min(self.routes, self.expert) - 1)
        _require_range("hidden_pad", self.hidden_pad, 0, self.model_dim - 1)
        _require_range("intermediate_pad", self.intermediate_pad, 0, self.inter_dim - 1)
        if self.routes > self.global_experts:
            experts = counted(self.global_experts, "expert")
            raise InputError(f"{self.routes} is above the {experts}", "topk")

    @property
    def routes(self) -> int:
        """How many experts a token goes to, the shared ones included."""
        return self.topk + self.extra_routes

    @property
    def global_experts(self) -> int:
        """The experts of all ranks together."""
        return (self.expert - self.shared_experts) * self.ep + self.shared_experts

    @property
    def activation(self) -> str:
        return ACT_TYPES[self.act_type].kind

    @property
    def act(self) -> Activation:
        """The activation's record, with this shape's constants. `activation` is its name."""
        return activation_of(vars(self))

    @property
    def format(self) -> WeightFormat:
        """The format that these columns spell, in any FP8 flavour and block, or UNNAMED_FORMAT."""
        activations, weights = (d.replace(FP8_FNUZ, FP8) for d in (self.q_dtype_a, self.q_dtype_w))
        return _SPELLINGS.get((self.dtype, activations, weights, self.q_type), UNNAMED_FORMAT)

    @property
    def quant(self) -> str | None:
        """The format's name, if it has one."""
        return self.format.name or None

    @property
    def quant_block(self) -> int:
        """How many values along K share a scale; 0 if a whole row does, or there are no scales."""
        return QUANT_BLOCKS.get(self.q_type, 0)

    def with_act(self, act: Activation) -> "MoeShape":
        return replace(self, **activation_columns(act))

    def with_quant(self, quant: str) -> "MoeShape":
        """The shape in a named quantisation. If it is in that one already, it keeps its block."""
        columns: dict[str, Any] = quant_columns(quant, self.dtype)
        columns.update({"q_type": self.q_type} if quant == self.quant else {"zero_points": 0})
        return replace(self, **columns)

    def with_fp8_of(self, arch: str) -> "MoeShape":
        """The same shape in the FP8 flavour that this architecture's matrix units read."""
        flavours = dict.fromkeys((FP8, FP8_FNUZ), FP8_FNUZ if arch.startswith("gfx94") else FP8)
        activations, weights = (flavours.get(d, d) for d in (self.q_dtype_a, self.q_dtype_w))
        return replace(self, q_dtype_a=activations, q_dtype_w=weights)

    def __str__(self) -> str:
        quant = self.quant or f"{self.q_dtype_a} x {self.q_dtype_w}"
        sizes = f"{self.model_dim}x{self.inter_dim}, top {self.topk} of {self.expert}"
        if self.model_dim == self.topk == 1:  # It was read from a file that states neither.
            sizes = f"{counted(self.expert, 'expert')} of width {self.inter_dim}"
        clamp = f", clamped at {self.swiglu_limit:g}" if self.swiglu_limit else ""
        return f"{counted(self.token, 'token')}, {sizes}, {quant}{clamp}"


@dataclass(frozen=True)
class RouterShape(_Shape):
    """One router call. With `grounded` 1, it adds `hidden @ expert_ground.T` to its logits.

    A GATE has no other logits than that product, and also sorts the tokens by expert.
    """

    kind = "router"
    SIZE_COLUMNS = ("token", "model_dim", "expert", "topk")
    KEY_COLUMNS = (*SIZE_COLUMNS, "dtype", "grounded")

    model_dim: int
    expert: int
    topk: int = 2
    dtype: str = FP32
    grounded: int = 1

    def __post_init__(self) -> None:
        _require_range("token", self.token, 1, LARGEST_SIZE)
        _require_range("model_dim", self.model_dim, 1, LARGEST_SIZE)
        _require_range("expert", self.expert, 2, MAX_ROUTER_EXPERTS)
        _require_range("topk", self.topk, 1, min(self.expert, MAX_ROUTER_TOPK))
        _require_range("grounded", self.grounded, 0, GATE)
        require_choice("dtype", self.dtype, (BF16, FP16) if self.is_gate else (FP32, BF16, FP16))

    @property
    def is_gate(self) -> bool:
        return self.grounded == GATE

    def __str__(self) -> str:
        sizes = f"{self.model_dim} wide, top {self.topk} of {self.expert}"
        dtype, noun = self.dtype.removeprefix("torch."), "gate" if self.is_gate else "router"
        return f"{counted(self.token, 'token')}, {noun} {sizes}, {dtype}"


Shape = MoeShape | RouterShape
SHAPE_KINDS: dict[str, type[Shape]] = {MoeShape.kind: MoeShape, RouterShape.kind: RouterShape}


def padded(shape: MoeShape, *, intermediate: int = 1, hidden: int = 1) -> MoeShape:
    """`shape` with its widths rounded up to multiples of `intermediate` and `hidden`."""
    more_hidden, more_intermediate = -shape.model_dim % hidden, -shape.inter_dim % intermediate
    return replace(
        shape,
        model_dim=shape.model_dim + more_hidden,
        inter_dim=shape.inter_dim + more_intermediate,
        hidden_pad=shape.hidden_pad + more_hidden,
        intermediate_pad=shape.intermediate_pad + more_intermediate,
    )


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 token" or "16 tokens"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def shape_of(kind: str, columns: Mapping[str, Any]) -> Shape:
    """The inverse of `shape.kind` and `shape.columns()`."""
    return SHAPE_KINDS[kind](**columns)


def _require_range(field: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise InputError(
            f"must be a whole number from {least} to {most}, not {value!r:.60}", field
        )


def require_choice(field: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{value!r:.60} is not one of {', '.join(choices)}", field)
    return value


# Each format, by every spelling of its four columns.
_SPELLINGS = {
    tuple(quant_columns(name, dtype, block).values()): format
    for name, format in FORMATS.items()
    for dtype, block in product((BF16, FP16), format.blocks)
}
