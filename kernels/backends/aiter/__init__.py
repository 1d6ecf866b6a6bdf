"""AMD's AITER: its own kernels, launched through its own `fused_moe`."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from moetune.kernels.backends.aiter import callers, keys, limits, rows
from moetune.kernels.backends.aiter.locate import require_aiter
from moetune.kernels.backends.aiter.software import engine as engine_words
from moetune.kernels.backends.formats import Format
from moetune.kernels.backends.logs import LogLines
from moetune.kernels.backends.protocol import Dialect, Runner, Settings
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import SILU, SWIGLU, UNCAPPED, MoeShape, Shape
from moetune.kernels.specs import FORMATS
from moetune.kernels.table import TableRow

# mxmoe's sorter is built only for some models' sizes. These are DeepSeek-R1's on eight GPUs.
MXMOE_SAMPLE = MoeShape(16, 7168, 256, 257, 9, shared_experts=1).with_quant("mxfp4")
_NO_MX_UNITS = ("gfx908", "gfx90a", "gfx942")


class AiterDialect(Dialect):
    name = "aiter"
    has_row_variants = True
    runner_path = "moetune.kernels.backends.aiter.runner:AiterRunner"
    quants = tuple(quant for quant in FORMATS if quant not in ("nvfp4_w", "int8_w"))
    sparse_columns = ("extra_routes", "swiglu_limit", "situ_beta", "situ_linear_beta")
    activations = ("silu", "gelu", "swiglu", "situv2")
    has_patched_tier = True
    environment = ("AITER_", keys.FP4_BOUND, *callers.POLICY_VARIABLES)
    engines = ("vllm", "sglang")
    # FlyDSL compiles in the pool. AITER builds all else only during a call, so in the worker.
    compiles = "by_stage"
    compiles_on_device = True
    # One CK module holds every tile of its dtypes, and hipcc builds them all at once.
    compile_timeout_s = 3600.0

    def runner(self, settings: Settings) -> Runner:
        # `auto` asks on every machine, so the usual answer must not wait for torch.
        require_aiter()
        return super().runner(settings)

    def formats(self) -> list[Format]:
        from moetune.kernels.backends.aiter.files import AiterFormat, LimitFormat

        return [AiterFormat(), LimitFormat()]

    def log_lines(self) -> LogLines:
        from moetune.kernels.backends.aiter.logs import AiterLines

        return AiterLines()

    def owns(self, row: TableRow) -> bool:
        return row.gfx in ("", "0") or row.gfx.startswith("gfx")

    def row_variant(self, shape: Shape) -> str:
        return limits.tag(shape)

    def takes_row(self, claim: tuple[Shape, Candidate], other: tuple[Shape, Candidate]) -> bool:
        (shape, candidate), (theirs, their_candidate) = claim, other
        if not limits.has_own_table(shape):
            return bool(limits.tag(shape))
        # AITER would fall back on the plain layer's row, so an export leaves that out.
        is_in_the_way = not limits.tag(theirs) and limits.is_unsplit_ck(their_candidate)
        return is_in_the_way and rows.is_heuristic(candidate)

    def table_version(self, software: str) -> Hashable:
        return engine_words(software)

    def table_key(self, shape: Shape) -> Shape:
        if isinstance(shape, MoeShape) and not limits.has_own_table(shape):
            return replace(shape, swiglu_limit=0.0)  # AITER finds its row under any tag.
        return shape

    def engine_shape(self, shape: Shape, arch: str | None) -> Shape:
        if isinstance(shape, MoeShape):
            shape = keys.looked_up(shape, arch)
        return super().engine_shape(shape, arch)

    def doctor_shapes(self, *, full: bool) -> Sequence[Shape]:
        """The short list has FP8 and MXFP4 too, since bf16 alone would reach only CK."""
        small = MoeShape(128, 1024, 256, 8, 2)
        quants = self.quants if full else ("bf16", "fp8_block", "mxfp4")
        # 16-bit activations on MXFP4 weights have kernels to choose from only under SwiGLU.
        shapes = [
            replace(small.with_quant(quant), act_type=SWIGLU if quant == "mxfp4_w" else SILU)
            for quant in quants
        ]
        expert_parallel = replace(small.with_quant("fp8_block"), ep=2)
        return [*shapes, expert_parallel, MXMOE_SAMPLE] if full else shapes

    def refusal(self, shape: Shape) -> str | None:
        if isinstance(shape, MoeShape) and not shape.use_g1u1:
            return "AITER has no named kernels for an ungated layer, so there is no row to tune"
        if isinstance(shape, MoeShape) and shape.situ_linear_beta == UNCAPPED:
            return "AITER's SiTU always caps the up projection"
        return super().refusal(shape)

    def arch_refusal(self, shape: Shape, arch: str) -> str | None:
        if isinstance(shape, MoeShape) and shape.format.mx_activations and arch in _NO_MX_UNITS:
            return (
                f"{arch} has no matrix instruction for {shape.quant}, so AITER runs it only on "
                "gfx950 (MI350X and MI355X)"
            )
        return None

    def candidate_of(self, row: TableRow) -> Candidate | None:
        return None if rows.is_fallback(row) else rows.candidate_of(row)


DIALECT = AiterDialect()
