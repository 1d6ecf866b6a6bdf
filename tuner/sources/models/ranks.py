"""The share of a model's MoE layers that one rank computes."""

from dataclasses import dataclass, replace

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import PER_1X128, QUANT_BLOCKS, QUANTS, MoeShape
from moetune.tuner.sources.logs import MissingFile
from moetune.tuner.sources.models.config import Config
from moetune.tuner.sources.models.experts import Experts, read_experts
from moetune.tuner.sources.models.quantisation import read_quantisation
from moetune.tuner.sources.options import Notice, ShapeOptions

# The quantisations that each `dtype` in a vLLM file name stands for, the likeliest first.
_QUANTS_OF_FILE = {
    (None, False): ("bf16", "fp16", "int8_token", "mxfp4", "mxfp4_a8", "mxfp4_w"),
    ("fp8_w8a8", False): ("fp8_tensor", "fp8_token"),
    ("fp8_w8a8", True): ("fp8_block",),
    ("int8_w8a8", False): ("int8_token",),
}


@dataclass(frozen=True)
class Model:
    source: str
    config: Config
    experts: tuple[Experts, ...]

    @classmethod
    def read(cls, document: object, source: str, notice: Notice) -> "Model":
        config = Config.of(document)
        model = cls(source, config, tuple(read_experts(config)))
        for experts in model.experts:
            notice(f"{source}: {experts.evidence}")
        return model

    def layer(self, experts: Experts, options: ShapeOptions, notice: Notice) -> MoeShape:
        """One rank's unpadded layer, at one token."""
        whole = self._quantised(experts.routed, options.quant, notice)
        ep = options.ep or 1
        tp = options.tp or ep
        if whole.expert % ep:
            raise InputError(f"{ep} does not divide the {whole.expert} experts", "ep")
        if whole.inter_dim % (tp // ep):
            ranks = f"tp {tp} / ep {ep} = {tp // ep}" if ep > 1 else tp
            raise InputError(
                f"{ranks} does not divide the experts' width, {whole.inter_dim}", "tp"
            )
        shared = self._fused(experts, notice) if options.fuse_shared else 0
        layer = replace(
            whole,
            inter_dim=whole.inter_dim // (tp // ep),
            expert=whole.expert // ep + shared,
            topk=whole.topk + shared,
            shared_experts=shared,
            ep=ep,
        )
        notice(f"{self.source}: at tp {tp} and ep {ep}, a rank has {_share(layer)}")
        self._check_blocks(layer, whole, notice)
        return layer

    def options_for(
        self, experts: Experts, file: MissingFile, given: ShapeOptions, notice: Notice
    ) -> ShapeOptions | None:
        """The options under which vLLM looks for `file` to run `experts`, if there are any."""
        whole = experts.routed
        can_fuse = experts.shared and not experts.unfusable
        for shared in [0] * (not (given.fuse_shared and can_fuse)) + [experts.shared] * bool(
            can_fuse
        ):
            routed = file.expert - shared
            if min(routed, file.inter_dim) < 1:
                continue
            if whole.expert % routed or whole.inter_dim % file.inter_dim:
                continue
            ep, split = whole.expert // routed, whole.inter_dim // file.inter_dim
            if (given.ep or ep, given.tp or ep * split) != (ep, ep * split):
                continue
            # vLLM splits by experts or by width. Both at once is more likely another model.
            if ep > 1 and split > 1 and not given.ep:
                continue
            quant = self._quant_for(whole, file, given.quant, notice)
            return replace(given, tp=ep * split, ep=ep, fuse_shared=bool(shared), quant=quant)
        return None

    def _quantised(self, layer: MoeShape, override: str | None, notice: Notice) -> MoeShape:
        if override:
            return layer.with_quant(override)
        found = read_quantisation(self.config)
        if found is None:
            return layer
        (activations, weights, q_type), origin = found
        layer = replace(
            layer,
            q_dtype_a=activations or layer.dtype,
            q_dtype_w=weights or layer.dtype,
            q_type=q_type,
        )
        unnamed = f"{weights} weights, which no backend tunes without --quant"
        notice(f"{self.source}: the experts are in {layer.quant or unnamed} ({origin})")
        return layer

    def _fused(self, experts: Experts, notice: Notice) -> int:
        if not experts.shared:
            notice(f"{self.source}: has no shared expert, so --fuse-shared changes nothing")
        elif experts.unfusable:
            reason = f"the shared expert cannot join the routed ones: {experts.unfusable}"
            raise InputError(reason, "fuse_shared")
        return experts.shared

    def _check_blocks(self, layer: MoeShape, whole: MoeShape, notice: Notice) -> None:
        """Engines pad MXFP4 weights to their block, and refuse block-scaled fp8 ones."""
        block = QUANT_BLOCKS.get(layer.q_type, 1)
        for name in ("model_dim", "inter_dim"):
            width = getattr(layer, name)
            if width % block == 0:
                continue
            reason = f"{width} is no multiple of the quant block, {block}"
            if layer.q_type != PER_1X128:
                notice(f"{self.source}: {name} {reason}; only a backend that pads can tune it")
            elif getattr(whole, name) % block:
                raise InputError(f"{reason}; use another --quant", name)
            else:
                raise InputError(f"{reason}; use a smaller --tp, or split by --ep", name)

    def _quant_for(
        self, whole: MoeShape, file: MissingFile, given: str | None, notice: Notice
    ) -> str | None:
        quants = _QUANTS_OF_FILE.get((file.dtype, file.is_blocked))
        logged = (file.dtype or "no dtype") + " in blocks" * file.is_blocked
        if quants is None:
            reason = f"the log's {file} has {logged}, which is none of {', '.join(QUANTS)}"
            raise InputError(reason, "quant")
        if given and given not in quants:
            raise InputError(f"{given} contradicts the log, whose {file} has {logged}", "quant")
        own = given or self._quantised(whole, None, lambda _: None).quant
        if own in quants:
            return given
        notice(f"{self.source}: is in {own}, but the log has {logged}; tuning {quants[0]}")
        return quants[0]


def _share(layer: MoeShape) -> str:
    fused = f" ({layer.shared_experts} shared)" * bool(layer.shared_experts)
    return f"{layer.expert} experts{fused} of width {layer.inter_dim}, at top-k {layer.topk}"
