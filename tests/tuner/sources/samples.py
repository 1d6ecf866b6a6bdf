"""Small inputs, and short ways to read them, for the tests of every kind of source."""

import json
from pathlib import Path

import pytest

from moetune.kernels.errors import InputError
from moetune.tuner.sources import ShapeOptions, Sources, read_sources
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sources.reading import blaming

SHARED = Path(__file__).parents[4] / "shared" / "data"
CASES = Path(__file__).parents[2] / "data" / "cases"


def needs_shared(folder):
    return pytest.mark.skipif(not (SHARED / folder).is_dir(), reason=f"no {SHARED / folder}")


def case(name, ignore=None, **changes):
    """One of the configs in CASES, with some keys, or its list of ignored modules, changed."""
    model = json.loads((CASES / f"{name}.json").read_text()) | changes
    if ignore is not None:
        model["quantization_config"]["ignore"] = ignore
    return model


def read_content(notice, *, model=None, text=None):
    """The sources that are a model's config and a file's text, in that order."""
    with blaming("model"):
        parts = [] if model is None else [Model.read(model, "model", notice)]
    if text is not None:
        content = text.encode(errors="replace") if isinstance(text, str) else text
        parts += read_sources([("text", content)], notice).parts
    return Sources(tuple(parts))


def read(text=None, *, model=None, notices=None, dialect=None, **options):
    notice = ([] if notices is None else notices).append
    sources = read_content(notice, text=text, model=model)
    return sources.shapes(ShapeOptions(**options), dialect, notice)


def layer(model, **options):
    """The one layer of a model, at one token."""
    (shape,) = read(model=model, tokens=(1,), **options)
    return shape


def refusal(text=None, **arguments):
    with pytest.raises(InputError) as caught:
        read(text, **arguments)
    return str(caught.value)


def sizes(shape):
    return shape.model_dim, shape.inter_dim, shape.expert, shape.topk


DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
}
FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def aiter_key(token=16, expert=33, topk=9, *, device="256, ", act="'ActivationType.Silu'"):
    fp4 = "'torch.float4_e2m1fn_x2'"
    types = f"{act}, 'torch.bfloat16', {fp4}, {fp4}, 'QuantType.per_1x32'"
    return f"({device}{token}, 7168, 512, {expert}, {topk}, {types}, True, False)"


def aiter_miss(*sizes, **spelling):
    return f"[aiter] [fused_moe] using 2stage default for {aiter_key(*sizes, **spelling)} \n"


def aiter_hit(*sizes):
    names = "(kernelName1='one', kernelName2='two')"
    return f"[aiter] [fused_moe] using 2stage {names} for {aiter_key(*sizes)} \n"
