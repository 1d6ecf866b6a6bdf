"""The share of a model's MoE layers that one rank computes."""

from dataclasses import dataclass, replace
from functools import cached_property

from moetune.kernels.engines import ENGINES, ONLINE, Checkpoint, Engine, Layer
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, counted
from moetune.tuner.sources.models.config import Config
from moetune.tuner.sources.models.experts import Experts, read_drafts, read_experts
from moetune.tuner.sources.models.quantisation import Quantisation, read_quantisation
from moetune.tuner.sources.options import Notice, ShapeOptions
from moetune.tuner.sources.rows import Server


@dataclass(frozen=True)
class Model:
    """`drafts` are its draft model's layers, which only a server that speculates runs."""

    source: str
    config: Config
    experts: tuple[Experts, ...]
    drafts: tuple[Experts, ...] = ()

    @classmethod
    def read(cls, document: object, source: str, notice: Notice) -> "Model":
        config = Config.of(document)
        kinds = tuple(read_experts(config))
        drafts = tuple(draft for draft in read_drafts(config) if draft not in kinds)
        for experts in kinds:
            notice(f"{source}: {experts.evidence}")
        if config.family()[0].has_own_kernels:
            notice(f"warning: {source}: the engines' kernels for this model read no table")
        for draft in drafts:
            notice(
                f"{source}: its draft model has {described(draft.routed)}, "
                "which are tuned only from a server's log"
            )
        return cls(source, config, kinds, drafts)

    def layers(
        self, experts: Experts, options: ShapeOptions, notice: Notice, server: Server
    ) -> list[MoeShape]:
        """The ranks' unpadded layers, at one token: two where some ranks hold an expert more."""
        whole, engine = self.quantised(experts.routed, options.quant, notice), server.engine
        ep = options.ep or 1
        tp = options.tp or ep
        counts = _expert_counts(whole.expert, options, engine)
        if whole.inter_dim % (tp // ep):
            ranks = f"tp {tp} / ep {ep} = {tp // ep}" if ep > 1 else tp
            raise InputError(
                f"{ranks} does not divide the experts' width, {whole.inter_dim}", "tp"
            )
        if engine and 1 < ep < tp and not engine.splits_both_ways:
            notice(
                f"warning: {engine.title} never asks for these keys: with expert parallelism "
                f"it splits the experts over all ranks, which is --ep {tp}"
            )
        shared = self._fused(experts, notice) if options.fuse_shared else 0
        if engine and options.fuse_shared is None and experts.shared and not experts.unfusable:
            fused = share_of(whole, whole.expert // ep, tp, ep, experts.shared)
            checkpoint = self.checkpoint(options.quant)
            if engine.fuses_shared(Layer(fused, checkpoint, server.likely_arch, notice)):
                shared = experts.shared
                notice(
                    f"{self.source}: {engine.title} runs its shared expert as one more routed "
                    "expert. Give --no-fuse-shared if your server is told not to, or has an "
                    "all-to-all backend"
                )
        layers = [share_of(whole, count, tp, ep, shared) for count in counts]
        for layer in layers:
            notice(f"{self.source}: at tp {tp} and ep {ep}, a rank has {described(layer)}")
        if engine is None and whole.format.scaling != "tile":
            self._note_partial_blocks(layers[0], notice)
        return layers

    def quantised(self, layer: MoeShape, override: str | None, notice: Notice) -> MoeShape:
        """`layer` in the checkpoint's quantisation, or in `override`, which spares reading it."""
        stored = self._quantisation
        if isinstance(stored, InputError) and not override:
            raise stored
        if not isinstance(stored, Quantisation):
            own, others = layer, []
        else:
            own, *others = (each.applied_to(layer) for each in (stored.scheme, *stored.others))
        if not override:
            if isinstance(stored, Quantisation):
                notice(f"{self.source}: the experts are in {own.quant} ({stored.origin})")
            for other in others:
                notice(
                    f"warning: {self.source}: some layers' experts are in {other.quant}, and are "
                    f"left out; --quant {other.quant} tunes those"
                )
            return own
        if self._stores_other_weights(override):
            held = own.quant if isinstance(stored, Quantisation) else "another format"
            notice(
                f"warning: {self.source}: its experts are in {held}, so a server that loads this "
                f"checkpoint reads no table for {override}"
            )
        return next((each for each in others if each.quant == override), own.with_quant(override))

    def checkpoint(self, quant: str | None) -> Checkpoint:
        """What an engine's rules must know, when the experts are served in `quant`."""
        facts = Checkpoint(names=self.config.names())
        if self._stores_other_weights(quant):
            return facts
        if isinstance(stored := self._quantisation, Quantisation) and stored.is_quantised:
            return replace(
                facts,
                method=stored.method,
                reorders=stored.scheme.reorders,
                shared_differs=stored.shared_differs,
            )
        return replace(facts, method=ONLINE)

    @cached_property
    def _quantisation(self) -> Quantisation | InputError | None:
        try:
            return read_quantisation(self.config)
        except InputError as error:
            return error

    def _stores_other_weights(self, quant: str | None) -> bool:
        """Whether the checkpoint is quantised, and not to the weights that `quant` has."""
        stored = self._quantisation
        if quant is None or stored is None or isinstance(stored, InputError):
            return quant is not None and stored is not None
        held = (
            each.applied_to(self.experts[0].routed) for each in (stored.scheme, *stored.others)
        )
        pairs = ((own, own.with_quant(quant)) for own in held)
        differs = all((a.q_dtype_w, a.q_type) != (b.q_dtype_w, b.q_type) for a, b in pairs)
        return stored.is_quantised and differs

    def _fused(self, experts: Experts, notice: Notice) -> int:
        if not experts.shared:
            notice(
                f"{self.source}: has no shared expert to fuse, so --fuse-shared changes nothing"
            )
        elif experts.unfusable:
            reason = f"the shared expert cannot join the routed ones: {experts.unfusable}"
            raise InputError(reason, "fuse_shared")
        return experts.shared

    def _note_partial_blocks(self, layer: MoeShape, notice: Notice) -> None:
        for name in ("model_dim", "inter_dim"):
            if (width := getattr(layer, name)) % (layer.quant_block or 1):
                reason = f"{name} {width} is no multiple of the quant block, {layer.quant_block}"
                notice(
                    f"{self.source}: {reason}; only a backend or an engine that pads can tune it"
                )


def share_of(whole: MoeShape, routed: int, tp: int, ep: int, shared: int) -> MoeShape:
    """The layer on a rank that holds `routed` routed experts, and `shared` fused ones."""
    return replace(
        whole,
        inter_dim=whole.inter_dim // (tp // ep),
        expert=routed + shared,
        topk=whole.topk + shared,
        shared_experts=shared,
        ep=ep,
    )


def described(layer: MoeShape) -> str:
    fused = f" ({layer.shared_experts} shared)" if layer.shared_experts else ""
    experts = counted(layer.expert, "expert")
    return f"{experts}{fused} of width {layer.inter_dim}, at top-k {layer.topk}"


def _expert_counts(experts: int, options: ShapeOptions, engine: Engine | None) -> list[int]:
    """How many routed experts a rank may hold."""
    ep, redundant = options.ep or 1, options.redundant_experts or 0
    if redundant and ep == 1 and engine is not None and engine.redundancy_needs_ep:
        raise InputError(
            f"{engine.title} has redundant experts only with --ep", "redundant_experts"
        )
    count, remainder = divmod(experts + redundant, ep)
    if not remainder:
        return [count]
    reason = f"{ep} does not divide the {experts + redundant} experts"
    if redundant or not count:
        raise InputError(f"{reason}, the redundant ones included" if redundant else reason, "ep")
    if engine is None:
        able = " or ".join(name for name, each in ENGINES.items() if each.spreads_remainder)
        raise InputError(f"{reason}; give --redundant-experts, or --engine {able}", "ep")
    if not engine.spreads_remainder:
        raise InputError(f"{reason}, which {engine.title} needs; give --redundant-experts", "ep")
    return [count + 1, count]
