"""The share of a model's MoE layers that one rank computes."""

from dataclasses import dataclass, replace
from functools import cached_property

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import QUANT_BLOCKS, MoeShape, Quant
from moetune.tuner.sources.models.config import Config
from moetune.tuner.sources.models.experts import Experts, read_experts
from moetune.tuner.sources.models.quantisation import read_quantisation
from moetune.tuner.sources.options import Notice, ShapeOptions
from moetune.tuner.sources.shape_lists import require_whole_blocks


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
        whole = self.quantised(experts.routed, options.quant, notice)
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

    def quantised(self, layer: MoeShape, override: str | None, notice: Notice) -> MoeShape:
        """`layer` in the checkpoint's quantisation, which an override spares from being read."""
        if override:
            return layer.with_quant(override)
        if self._quantisation is None:
            return layer
        (activations, weights, q_type), origin = self._quantisation
        layer = replace(
            layer,
            q_dtype_a=activations or layer.dtype,
            q_dtype_w=weights or layer.dtype,
            q_type=q_type,
        )
        unnamed = f"{weights} weights, which no backend tunes without --quant"
        notice(f"{self.source}: the experts are in {layer.quant or unnamed} ({origin})")
        return layer

    @cached_property
    def _quantisation(self) -> tuple[Quant, str] | None:
        return read_quantisation(self.config)

    def _fused(self, experts: Experts, notice: Notice) -> int:
        if not experts.shared:
            notice(f"{self.source}: has no shared expert, so --fuse-shared changes nothing")
        elif experts.unfusable:
            reason = f"the shared expert cannot join the routed ones: {experts.unfusable}"
            raise InputError(reason, "fuse_shared")
        return experts.shared

    def _check_blocks(self, layer: MoeShape, whole: MoeShape, notice: Notice) -> None:
        require_whole_blocks(whole, "; use another --quant")
        require_whole_blocks(layer, "; use a smaller --tp, or split by --ep")
        block = QUANT_BLOCKS.get(layer.q_type, 1)
        for name in ("model_dim", "inter_dim"):
            if (width := getattr(layer, name)) % block:
                reason = f"{name} {width} is no multiple of the quant block, {block}"
                notice(f"{self.source}: {reason}; only a backend that pads can tune it")


def _share(layer: MoeShape) -> str:
    fused = f" ({layer.shared_experts} shared)" * bool(layer.shared_experts)
    return f"{layer.expert} experts{fused} of width {layer.inter_dim}, at top-k {layer.topk}"
