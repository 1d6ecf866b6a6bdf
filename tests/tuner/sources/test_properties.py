"""What moetune writes it reads back, and no input ends in anything but a result or an error."""

import json
from contextlib import suppress
from dataclasses import replace

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moetune.kernels import shapes
from moetune.kernels.backends import dialect
from moetune.kernels.backends.formats import ExportRequest, Measured
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.kernels.specs import FORMATS
from moetune.kernels.table import read_rows, read_table
from moetune.tuner.sources import shapes_csv
from moetune.tuner.sources.models import families
from tests.tuner.sources.samples import DEEPSEEK, FP8_BLOCKS, aiter_hit, aiter_miss, read
from tests.tuner.sources.test_tables import CLEAN

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
sizes = st.integers(1, 20_000) | st.integers(1, shapes.LARGEST_SIZE)
flags = st.integers(0, 1)


@st.composite
def moe_shapes(draw):
    quant = draw(st.sampled_from(list(FORMATS)))
    widths = st.integers(1, 200).map((128).__mul__) if quant == "fp8_block" else sizes
    model_dim, inter_dim, expert = draw(widths), draw(widths), draw(st.integers(1, 1000))
    topk = draw(st.integers(1, expert))
    return MoeShape(
        token=draw(sizes),
        model_dim=model_dim,
        inter_dim=inter_dim,
        expert=expert,
        topk=topk,
        act_type=draw(st.sampled_from(list(shapes.ACT_TYPES))),
        dtype=draw(st.sampled_from([shapes.BF16, shapes.FP16])),
        use_g1u1=draw(flags),
        doweight_stage1=draw(flags),
        shared_experts=draw(st.integers(0, topk - 1)),
        ep=draw(st.integers(1, 64)),
        hidden_pad=draw(st.integers(0, model_dim - 1)),
        intermediate_pad=draw(st.integers(0, inter_dim - 1)),
        gate_mode=draw(st.sampled_from(shapes.GATE_MODES)),
    ).with_quant(quant)


router_shapes = st.builds(
    RouterShape,
    token=sizes,
    model_dim=sizes,
    expert=st.integers(16, 1024),
    topk=st.integers(1, 16),
    dtype=st.sampled_from([shapes.FP32, shapes.BF16, shapes.FP16]),
    grounded=flags,
)
shape_lists = st.lists(moe_shapes() | router_shapes, min_size=1, max_size=4, unique=True)


@seeded
@given(shape_lists, st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_list_of_shapes_reads_back_unchanged(written, delimiter, encoding):
    notices = []
    content = shapes_csv(written).replace(",", delimiter).encode(encoding)
    assert read(content, notices=notices) == written
    assert read(json.dumps([shape.columns() for shape in written]), notices=notices) == written
    assert not notices


names = st.from_regex(r"moetune_[A-Za-z0-9_]{1,20}", fullmatch=True)
candidates = st.builds(Candidate, names, names, sizes, st.integers(0, 16), st.booleans())
times = st.integers(1, 10**10).map(lambda steps: steps / 10**4)


@seeded
@given(moe_shapes() | router_shapes, candidates, times)
def test_a_tuned_row_reads_back_unchanged_leniently_and_literally(tmp_path, shape, candidate, us):
    if shape.kind == "router":
        candidate = replace(candidate, kernel_name2="")
    (table,) = (each for each in dialect("triton").formats() if each.kind == shape.kind)
    winner = Measured(shape, candidate, Device("sm_90", 132, "H100", ""), us)
    (content,) = table.write(ExportRequest((winner,))).files.values()
    (path := tmp_path / "tuned.csv").write_bytes(content)
    (row,) = read_rows(path)
    assert (row.shape.key(), row.candidate) == (shape.key(), candidate)
    assert (row.gfx, row.cu_num, row.us) == ("sm_90", 132, us)
    assert read_table(content).tuned_rows() == ([row], [])
    assert read(content) == [row.shape]


def survives(content):
    with suppress(InputError):
        assert read(content, with_router=True)
    with suppress(InputError):
        table = read_table(content)
        rows, faults = table.tuned_rows()
        assert len(rows) + len(faults) == len(table.records)


@seeded
@given(st.binary(max_size=300))
def test_arbitrary_bytes_give_a_result_or_an_error(content):
    survives(content)


SOUND = [CLEAN, aiter_miss() + aiter_hit(32), json.dumps({**DEEPSEEK, **FP8_BLOCKS})]
TROUBLE = [*b",;\t\r\n\"'\\#.-e%()[{0\x00\x1b\xff"]
scraps = st.lists(st.sampled_from(TROUBLE), max_size=3).map(bytes) | st.binary(max_size=4)
edits = st.lists(st.tuples(st.integers(0, 700), st.integers(0, 12), scraps), max_size=4)


@settings(seeded, max_examples=500)
@given(st.sampled_from(SOUND), edits)
def test_a_damaged_file_gives_a_result_or_an_error(sound, edits):
    content = bytearray(sound.encode())
    for position, length, scrap in edits:
        start = position % len(content)
        content[start : start + length] = scrap
    survives(bytes(content))


CONFIG_KEYS = [
    *families.PER_LAYER,
    *families.HIDDEN_SIZE,
    *families.LATENT_SIZE,
    *families.ACTIVATION,
    "model_type",
    "architectures",
    "text_config",
    "ffn_config",
    "block_configs",
    "dtype",
]
QUANT_KEYS = [
    "config_groups",
    "targets",
    "weights",
    "input_activations",
    "strategy",
    "group_size",
    "global_quant_config",
    "layer_quant_config",
    "weight",
    "input_tensors",
    "qscheme",
    "weight_block_size",
    "ignore",
    "quant_algo",
    "quantized_layers",
    "expert_dtype",
]


def objects(keys):
    words = st.sampled_from(["", "8", "²", "Linear", "re:(", "*experts*", "MIXED_PRECISION"])
    leaves = st.none() | st.booleans() | st.integers(-1, 300) | st.floats() | words
    key = st.sampled_from(keys)
    values = st.recursive(
        leaves, lambda inner: st.lists(inner) | st.dictionaries(key, inner), max_leaves=5
    )
    return st.dictionaries(key, values, max_size=3)


@seeded
@given(objects(CONFIG_KEYS), st.booleans())
def test_any_value_in_a_config_gives_a_result_or_an_error(keys, fuse_shared):
    with suppress(InputError):
        assert read(model={**DEEPSEEK, **keys}, tokens=(1,), fuse_shared=fuse_shared)


@seeded
@given(st.sampled_from(["fp8", "compressed-tensors", "quark", "modelopt"]), objects(QUANT_KEYS))
def test_any_quantisation_settings_give_a_result_or_an_error(method, keys):
    model = {**DEEPSEEK, "quantization_config": {"quant_method": method, **keys}}
    with suppress(InputError):
        assert read(model=model, tokens=(1,))
