"""A plug-in for both engines, which they load while this folder is on PYTHONPATH.

SEEDED_LAYERS makes `--load-format dummy` give seeded weights to a model of so many layers.
PLANTED_FAULT multiplies the output of moetune's kernels by that number, in one CUDA graph.
"""

import multiprocessing
import os

SEEDED_LINE = "the weights are seeded"
FAULTY_TOKENS = 8


def prepare_vllm():
    if "SEEDED_LAYERS" in os.environ:
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        DummyModelLoader.load_weights = lambda _, model, *__, **___: _seed(model)
    _plant_fault()


def prepare_sglang():
    if multiprocessing.parent_process() is None:  # The launcher loads no model.
        return
    if "SEEDED_LAYERS" in os.environ:
        from sglang.srt.model_loader import loader

        loader.initialize_dummy_weights = lambda model, *_, **__: _seed(model)
    _plant_fault()


def _seed(model):
    from tests.bench.seeded_models import fill

    fill(model.named_parameters(), int(os.environ["SEEDED_LAYERS"]))
    print(SEEDED_LINE, flush=True)


def _plant_fault():
    """The plug-in's own check at start-up runs no graph, so only the bench can find this."""
    if "PLANTED_FAULT" not in os.environ:
        return
    import torch

    from moetune.kernels.engines.common.layer import PluginLayer

    sound, factor = PluginLayer.run, float(os.environ["PLANTED_FAULT"])

    def faulty(layer, w1, w2, inputs, out, *arguments, **keywords):
        sound(layer, w1, w2, inputs, out, *arguments, **keywords)
        if len(out) == FAULTY_TOKENS and torch.cuda.is_current_stream_capturing():
            out.mul_(factor)

    PluginLayer.run = faulty
