"""The two halves of a backend: a `Dialect` for any process, and a `Runner` for workers.

`Runner` and its methods are defined in `kernels/harness/base.py`.
"""

from collections.abc import Collection, Hashable, Sequence
from importlib import import_module
from typing import ClassVar, Literal

from moetune.kernels import buckets
from moetune.kernels.backends.formats import Format
from moetune.kernels.backends.logs import LogLines
from moetune.kernels.backends.plain_table import PlainTable
from moetune.kernels.candidates import Candidate
from moetune.kernels.harness.base import Runner, Settings
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape, RouterShape, Shape, quant_columns
from moetune.kernels.table import TableRow

__all__ = ["Dialect", "Runner", "Settings"]


class Dialect:
    """A backend's keys, buckets, files and log lines. Imports no torch."""

    name: ClassVar[str]
    runner_path: ClassVar[str]  # "module:Class"
    quants: ClassVar[tuple[str, ...]]
    # Whether it takes `quants` in their unusual blocks too.
    other_blocks: ClassVar[bool] = False
    # Which of a shape's SPARSE_COLUMNS may be other than 0.
    sparse_columns: ClassVar[tuple[str, ...]] = ()
    activations: ClassVar[tuple[str, ...]] = ("silu", "gelu", "swiglu")
    kinds: ClassVar[tuple[str, ...]] = ("moe",)
    # Whether it also sweeps candidates that only a patched engine can run, when asked to.
    has_patched_tier: ClassVar[bool] = False
    # Whether it can offer only kernels that sum in a fixed order. Sweeps then ask it to, by the
    # setting `deterministic`, unless the user admits any order.
    can_be_deterministic: ClassVar[bool] = False
    # The prefixes of the environment variables that change what its engine launches.
    environment: ClassVar[tuple[str, ...]] = ()
    # The servers that call its kernels by default. A single one is the default `--engine`.
    engines: ClassVar[tuple[str, ...]] = ()
    # Whether a key may have several rows, which `row_variant` and `takes_row` then tell apart.
    has_row_variants: ClassVar[bool] = False
    # Whether its routers include a serving engine's gate, which a plug-in runs.
    has_gates: ClassVar[bool] = False
    # Whether its sources are files of its own, which `read_inputs` reads.
    has_own_inputs: ClassVar[bool] = False
    # The sizes that its files' names leave out, so that one file serves several layers. Rows that
    # are read from such a file hold 1 for them.
    columns_not_in_file_name: ClassVar[tuple[str, ...]] = ()
    default_tokens: ClassVar[tuple[int, ...]] = tuple(2**power for power in range(14))
    needs_gpu: ClassVar[bool] = True
    # Whether the compile pool calls `Runner.compile`. With "by_stage", it calls it once for each
    # stage, side by side.
    compiles: ClassVar[bool | Literal["by_stage"]] = True
    # Whether its engine builds kernels by launching them. The measuring worker then makes the
    # call of `compile` that has no stage.
    compiles_on_device: ClassVar[bool] = False
    compile_timeout_s: ClassVar[float] = 120.0
    run_timeout_s: ClassVar[float] = 30.0  # A minimum, which grows with the slowest good call.

    def runner(self, settings: Settings) -> Runner:
        module, name = self.runner_path.split(":")
        return getattr(import_module(module), name)(settings)

    def formats(self) -> Sequence[Format]:
        """The kinds of file that it writes. The first for a kind of shape is the default."""
        return [PlainTable(self, kind) for kind in self.kinds]

    @property
    def writes_folder(self) -> bool:
        """Whether its MoE winners go in a folder, whose files the engine finds by name."""
        return next((f.writes_folder for f in self.formats() if f.kind == MoeShape.kind), False)

    def log_lines(self) -> LogLines | None:
        """The lines in which its engine logs a lookup that found no tuned config."""
        return None

    def read_inputs(self, paths: Sequence[str]) -> tuple[Sequence[Shape], Settings]:
        """With `has_own_inputs`, the shapes in those files, and the settings for its runner."""
        raise NotImplementedError

    def owns(self, row: TableRow) -> bool:
        """Whether a row of a tuned CSV names its kernels. By default, if `gfx` is its own name."""
        return row.gfx == self.name

    def table_key(self, shape: Shape) -> Shape:
        """The shape of `shape`'s row once read back, without `columns_not_in_file_name`."""
        return shape

    def row_variant(self, shape: Shape) -> str:
        """What gives a shape a row of its own beside others of its key, such as a clamp."""
        return ""

    def takes_row(self, claim: tuple[Shape, Candidate], other: tuple[Shape, Candidate]) -> bool:
        """Whether one variant's winner also decides the row of another variant of its key."""
        return False

    def table_version(self, software: str) -> Hashable:
        """What winners must agree in to share a table, if its rows hold for only one engine."""
        return None

    def is_for(self, row: TableRow, device: Device) -> bool:
        """Whether the engine reads a row on this device."""
        return row.gfx in ("", device.arch) and row.cu_num == device.cu_num

    def bucket(self, token: int) -> int:
        """The token count to tune so that a call with `token` tokens finds its row."""
        return buckets.round_up(token)

    def serving_bucket(self, token: int, tuned: Collection[int]) -> int | None:
        """Which of the tuned token counts serves a call."""
        return buckets.rounded_bucket(token, tuned)

    def engine_shape(self, shape: Shape, arch: str | None) -> Shape:
        """The key that the engine looks up for `shape`. Applying it twice changes nothing."""
        return shape.with_token(self.bucket(shape.token))

    def candidate_of(self, row: TableRow) -> Candidate | None:
        """The candidate that a table's row names, or None for a fallback row."""
        return row.candidate

    def in_fixed_order(self, candidate: Candidate) -> Candidate:
        """What its engine runs for a row that names `candidate`, when sums keep a fixed order.

        That is the candidate itself, unless it sums atomically and the engine has a twin for it.
        """
        return candidate

    def doctor_shapes(self, *, full: bool) -> Sequence[Shape]:
        """The shapes that `doctor` runs, unless refused. The `full` list reaches every family."""
        small = MoeShape(8 if full else 16, 512, 256, 8, 2)
        layers = [small.with_quant(quant) for quant in self.quants] if full else [small]
        return [*layers, RouterShape(16, 512, 8)]

    def arch_refusal(self, shape: Shape, arch: str) -> str | None:
        """Why an architecture cannot run an engine shape that `refusal` admits, if it cannot."""
        return None

    def refusal(self, shape: Shape) -> str | None:
        """Why this backend cannot tune an engine shape on any device, if it cannot."""
        if shape.kind not in self.kinds:
            return f"the {self.name} backend tunes no {shape.kind} shapes"
        if not isinstance(shape, MoeShape):
            lacks_gates = shape.is_gate and not self.has_gates
            return f"the {self.name} backend tunes no engine's gate" if lacks_gates else None
        if shape.quant is None or shape.quant not in self.quants:
            quant = shape.quant or f"{shape.q_dtype_a} x {shape.q_dtype_w} at {shape.q_type}"
            return f"the {self.name} backend lacks {quant}; it has {', '.join(self.quants)}"
        if shape.activation not in self.activations:
            return f"the {self.name} backend lacks the activation {shape.activation}"
        usual = quant_columns(shape.quant)["q_type"]
        if shape.q_type != usual and not self.other_blocks:
            return f"the {self.name} backend has {shape.quant} at {usual}, not {shape.q_type}"
        for name in shape.SPARSE_COLUMNS:
            if getattr(shape, name) and name not in self.sparse_columns:
                return f"the {self.name} backend lacks {shape.quant} with {name}"
        if not shape.quant_block and (shape.format.four_bit or shape.zero_points):
            return f"the {self.name} backend has {shape.quant} only in groups, not per channel"
        return self.width_refusal(shape)

    def width_refusal(self, shape: MoeShape) -> str | None:
        """Why a layer's widths do not suit its quant block, if they do not."""
        block = shape.quant_block or 1
        for name, width in (("model_dim", shape.model_dim), ("inter_dim", shape.inter_dim)):
            if width % block:
                return f"{name} {width} is no multiple of {shape.quant}'s block of {block}"
        return None
