"""Builds vLLM's real MoE block of each model family, from one tiny config."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest.mock import MagicMock, patch

import torch
from torch import nn

from tests.support.families import CONFIG, SIZES, WIDTH

# The modules that no MoE block needs, by the package without which they cannot be imported.
SPARE_MODULES = {
    "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90": "cutlass",
    "vllm.models.minimax_m3.common.sparse_attention": "cutlass",
    "vllm.models.glm5next.common.multimodal": "torchvision",
    "vllm.model_executor.models.glm4_1v": "torchvision",
    "vllm.transformers_utils.processors.minimax_m3": "torchvision",
    "vllm.models.nemotron_shortcut.nvidia.vision": "cv2",
}


class Block(NamedTuple):
    """A class under `vllm`, what its config adds to CONFIG, and a function that gives its format.

    `without` names a class in its module that is left out, such as its attention.
    """

    path: str
    settings: Mapping[str, object] = {}
    quant_config: Callable[[], object] = lambda: None
    without: str = ""

    def construct(self, server):
        module, name = f"vllm.{self.path}".rsplit(".", 1)
        module = import_module(module)
        known = {
            **SIZES,
            **self.settings,
            **dict.fromkeys(("layer_idx", "layer_id"), 1),
            "vllm_config": server,
            "config": server.model_config.hf_config,
            "parallel_config": server.parallel_config,
            "quant_config": server.quant_config,
            "prefix": "model.layers.1.mlp",
            "num_hash_layers": self.settings.get("num_hash_layers", 0),
        }
        block = getattr(module, name)
        wanted = signature(block.__init__).parameters
        with patch.dict(vars(module), {self.without: nn.Identity}):
            return block(**{name: known[name] for name in wanted if name in known})


class TransformersBlock(NamedTuple):
    """A block of transformers', as vLLM's backend for those models rebuilds it.

    Without `is_fused`, it is treated as a block whose `forward` vLLM cannot read.
    """

    model_type: str
    name: str
    settings: Mapping[str, object] = {}
    quant_config: Callable[[], object] = lambda: None
    is_fused: bool = True

    def construct(self, server):
        from transformers import AutoConfig
        from vllm.model_executor.models.transformers import moe

        modeling = f"transformers.models.{self.model_type}.modeling_{self.model_type}"
        config = AutoConfig.for_model(self.model_type, **{**SIZES, **self.settings})
        config.architectures = [self.model_type]
        block = getattr(import_module(modeling), self.name)
        index = {"layer_idx": 0} if "layer_idx" in signature(block).parameters else {}
        model = nn.Sequential(block(config, **index))
        backend = MagicMock(moe.MoEMixin, model=model, config=config, text_config=config)
        backend.configure_mock(parallel_config=server.parallel_config, quant_config=None)
        backend._decoder_layers = backend._fused_shared_expert_kwargs.return_value = None
        match = moe.MoEBlockFuser.match if self.is_fused else lambda *_: None
        with (
            patch.object(moe.Base, "replace_modules"),
            patch.object(moe.MoEBlockFuser, "match", match),
        ):
            moe.MoEMixin.replace_modules(backend)
        return model[0]


class _SpareModule(ModuleType):
    """Has a constant under each name in capitals, and a base class under any other."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return (
            MagicMock() if name.isupper() else type(name, (), {"hf_to_vllm_mapper": MagicMock()})
        )


class _ModelConfig:
    """As much of vLLM's ModelConfig as a MoE block reads. Any other option is unset."""

    dtype = torch.bfloat16

    def __init__(self, settings):
        self.hf_config = self.hf_text_config = SimpleNamespace(**{**CONFIG, **settings})

    def __getattr__(self, name):
        return None


@contextmanager
def built(block, device, most_tokens=16):
    """The model's block and its MoE runner, with seeded weights that are yet to be laid out."""
    from vllm.config import SchedulerConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.forward_context import create_forward_context, override_forward_context
    from vllm.model_executor.layers.fused_moe import MoERunner
    from vllm.utils.torch_utils import set_default_torch_dtype

    from moetune.kernels.engines.vllm import stock

    for name, needs in SPARE_MODULES.items():
        if find_spec(needs) is None:
            sys.modules.setdefault(name, _SpareModule(name))
    batches = SchedulerConfig.default_factory(
        max_model_len=16, max_num_batched_tokens=most_tokens, max_num_seqs=1
    )
    server = stock.server_config(device, scheduler_config=batches)
    server.model_config = _ModelConfig(block.settings)
    torch_group = SimpleNamespace(size=lambda: 1, rank=lambda: 0)
    group = SimpleNamespace(world_size=1, rank=0, rank_in_group=0, device_group=torch_group)
    groups = dict.fromkeys(("_TP", "_EP", "_DP", "_PP", "_PCP"), group)
    with ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(server))
        stack.enter_context(patch.multiple(parallel_state, **groups))
        if device == "cpu":
            stack.enter_context(patch.multiple(torch.cuda, Event=MagicMock, Stream=MagicMock))
            stack.enter_context(patch("vllm.utils.torch_utils._aux_stream", None))
        with torch.device(device), set_default_torch_dtype(torch.bfloat16):
            server.quant_config = block.quant_config()
            module = block.construct(server)
        chance = torch.Generator(device).manual_seed(0)
        for each in module.parameters():
            if each.is_floating_point() and each.element_size() > 1:
                each.data.normal_(std=WIDTH**-0.5, generator=chance)
        [runner] = (each for each in module.modules() if isinstance(each, MoERunner))
        stack.enter_context(override_forward_context(create_forward_context(None, server)))
        yield module, runner
