"""The two halves of a backend: a dialect for any process, and a runner for workers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from moetune.kernels import buckets
from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import QUANTS, MoeShape, RouterShape, Shape
from moetune.kernels.table import TableRow

if TYPE_CHECKING:
    from moetune.kernels.backends.formats import Format
    from moetune.kernels.backends.logs import LogLines

# What a sweep tells its runners, as JSON values: a landscape's path, `patched`, `engine` (the
# server that will call the kernels), or `deterministic` (offer only sums in a fixed order).
Settings = Mapping[str, Any]


class Runner(ABC):
    """Measures on the first visible device. Its constructor leaves that device alone.

    `compile`, `check` and `time` raise InvalidCandidate for a candidate that cannot run.
    Unless `hold` has agreed to several, shapes arrive layer by layer, so a runner keeps only
    the newest layer's weights.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def device(self) -> Device:
        """The device and its software. Raises BackendUnavailable, saying what is missing."""

    @abstractmethod
    def space(self, shape: Shape) -> Space:
        """Every candidate that is not known to fail, and the baselines."""

    @abstractmethod
    def check(self, shape: Shape, candidate: Candidate, *, thorough: bool = False) -> float | None:
        """The relative error, or None where there is no output. Raises WrongResult.

        `thorough` adds what a winner must pass: unequal weights, lopsided routing, and
        another token count of the bucket.
        """

    @abstractmethod
    def time(self, shape: Shape, candidate: Candidate, count: int) -> list[Timing]:
        """`count` timings of the whole layer."""

    def prepare_to_compile(self) -> None:
        """Do once what each compiler would do for itself. They are forked after this call."""
        return None

    def compile(self, device: Device, shape: Shape, candidate: Candidate) -> None:
        """Fill the compile cache. Runs in a process of its own, and launches nothing."""
        return None

    def compile_stage(
        self, device: Device, shape: Shape, candidate: Candidate, stage: int
    ) -> None:
        """Like `compile`, for the kernels of stage 1 or 2 alone. See `Dialect.compiles_stages`."""
        raise NotImplementedError

    def early_compiles(self, shapes: Sequence[Shape]) -> Sequence[tuple[Device, Shape, Candidate]]:
        """Arguments for `compile` that a sweep of these shapes is sure to need.

        It is called before `device`, so that they compile while the worker imports its engine.
        """
        return ()

    def hold(self, shapes: Sequence[Shape]) -> bool:
        """Keep the weights of all these shapes' layers at once, and say whether that is done.

        A sweep then times one of those layers while another waits for its compiles.
        """
        return False

    def memory_needed(self, shape: Shape) -> int:
        """The device bytes that measuring takes, found without allocating them."""
        return 0

    def shipped_table(self) -> str | None:
        """The engine's own tuned table, where an export would replace it."""
        return None

    def layer_notes(self, layer: Shape) -> str | None:
        """What an export must know of how the engine treats a layer. A sweep stores it."""
        return None

    def foreign_load(self) -> str | None:
        """What else is keeping the device busy, if anything is."""
        return None


class Dialect:
    """A backend's keys, buckets, files and log lines. Imports no torch."""

    name: ClassVar[str]
    runner_path: ClassVar[str]  # "module:Class"
    quants: ClassVar[tuple[str, ...]]
    # Whether it takes `quants` in the blocks of OTHER_Q_TYPES too.
    other_blocks: ClassVar[bool] = False
    # Which of a shape's SPARSE_COLUMNS may be other than 0.
    sparse_columns: ClassVar[tuple[str, ...]] = ()
    activations: ClassVar[tuple[str, ...]] = ("silu", "gelu", "swiglu")
    kinds: ClassVar[tuple[str, ...]] = ("moe",)
    # The name of its MoE format. With `trials`, it writes no table of its own.
    export_format: ClassVar[str] = "tuned_fmoe"
    # Whether it also sweeps candidates that only a patched engine can run, when asked to.
    has_patched_tier: ClassVar[bool] = False
    # Whether it can offer only kernels that sum in a fixed order. Sweeps then ask it to, by the
    # setting `deterministic`, unless the user admits any order.
    can_be_deterministic: ClassVar[bool] = False
    # How the names start of the environment variables that change what its engine launches.
    environment: ClassVar[tuple[str, ...]] = ()
    # The serving engines that call its kernels unasked. Where there is one, it is implied.
    engines: ClassVar[tuple[str, ...]] = ()
    # Whether its sources are files of its own, which `read_inputs` reads.
    has_own_inputs: ClassVar[bool] = False
    # The sizes that its files leave out, so that one file serves several layers. Its rows hold 1.
    unstated_columns: ClassVar[tuple[str, ...]] = ()
    default_tokens: ClassVar[tuple[int, ...]] = tuple(2**power for power in range(14))
    needs_gpu: ClassVar[bool] = True
    compiles: ClassVar[bool] = True
    # An engine that builds only by launching compiles in the measuring worker instead.
    compiles_on_device: ClassVar[bool] = False
    # The compile pool calls `compile_stage` for each stage, side by side, and not `compile`.
    # With `compiles_on_device`, the worker's `compile` then builds whatever is left.
    compiles_stages: ClassVar[bool] = False
    compile_timeout_s: ClassVar[float] = 120.0
    run_timeout_s: ClassVar[float] = 30.0  # the least; it grows with a shape's slowest good call

    def runner(self, settings: Settings) -> Runner:
        module, name = self.runner_path.split(":")
        return getattr(import_module(module), name)(settings)

    def formats(self) -> Sequence["Format"]:
        """The kinds of file that it writes. The first for a kind of shape is the default."""
        from moetune.kernels.backends.plain_table import default_formats

        return default_formats(self)

    @property
    def writes_folder(self) -> bool:
        """Whether its MoE winners go in a folder, whose files the engine finds by name."""
        return next((f.writes_folder for f in self.formats() if f.kind == MoeShape.kind), False)

    def log_lines(self) -> "LogLines | None":
        """The lines in which its engine logs a lookup that found no tuned config."""
        return None

    def read_inputs(self, paths: Sequence[str]) -> tuple[Sequence[Shape], Settings]:
        """With `has_own_inputs`, the shapes in those files, and the settings for its runner."""
        raise NotImplementedError

    def owns(self, row: TableRow) -> bool:
        """Whether a row of a tuned CSV names this backend's kernels."""
        return False

    def table_key(self, shape: Shape) -> Shape:
        """With `unstated_columns`, the shape that a row for `shape` has when it is read back."""
        return shape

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
        """What a table's row asks for; None for a row that only backs up another."""
        return row.candidate

    def in_fixed_order(self, candidate: Candidate) -> Candidate:
        """What its engine runs for a row that names `candidate`, when sums keep a fixed order.

        That is the candidate itself, unless it sums atomically and the engine has a twin for it.
        """
        return candidate

    def doctor_shapes(self, *, full: bool) -> Sequence[Shape]:
        """What `doctor` runs, less what is refused. The `full` list reaches every family."""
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
            return None
        if shape.quant is None or shape.quant not in self.quants:
            quant = shape.quant or f"{shape.q_dtype_a} x {shape.q_dtype_w} at {shape.q_type}"
            return f"the {self.name} backend lacks {quant}; it has {', '.join(self.quants)}"
        if shape.activation not in self.activations:
            return f"the {self.name} backend lacks the activation {shape.activation}"
        if shape.q_type != (usual := QUANTS[shape.quant].q_type) and not self.other_blocks:
            return f"the {self.name} backend has {shape.quant} at {usual}, not {shape.q_type}"
        for name in shape.SPARSE_COLUMNS:
            if getattr(shape, name) and name not in self.sparse_columns:
                return f"the {self.name} backend lacks {shape.quant} with {name}"
        if not shape.quant_block and (shape.quant == "int4_w" or shape.zero_points):
            return f"the {self.name} backend has {shape.quant} only in groups, not per channel"
        block = shape.quant_block or 1
        for name, width in (("model_dim", shape.model_dim), ("inter_dim", shape.inter_dim)):
            if width % block:
                return f"{name} {width} is no multiple of {shape.quant}'s block of {block}"
        return None
