"""Shape lists, presets and routers, and the options and engine keys that apply to them."""

import pytest

from moetune.kernels.backends import dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import BF16, FP8_FNUZ, MoeShape, RouterShape
from moetune.tuner.sources import (
    PRESETS,
    ShapeOptions,
    engine_shapes,
    parse_tokens,
    shapes_csv,
)
from moetune.tuner.sources.shape_lists import distinct, object_rows
from tests.tuner.sources.samples import DEEPSEEK, SHARED, needs_shared, read, refusal

HEADER = "token,model_dim,inter_dim,expert,topk"
SMALL = MoeShape(16, 256, 128, 8, 2)
ONE_ROW = f"{HEADER}\n16,256,128,8,2\n"


def test_five_columns_are_enough_and_repeats_count_once():
    shapes = read(ONE_ROW + "3,256,128,8,2\n16.0,256,128,8,2\n")
    assert shapes == [SMALL, SMALL.with_token(3)]
    assert (SMALL.quant, SMALL.activation, SMALL.use_g1u1) == ("bf16", "silu", 1)


def test_a_quant_column_stands_for_four():
    assert read(f"{HEADER},quant\n16,256,128,8,2,MXFP4\n") == [SMALL.with_quant("mxfp4")]


def test_a_list_with_no_inter_dim_holds_routers():
    assert read("token,model_dim,expert\n16,512,32\n") == [RouterShape(16, 512, 32)]
    notices = []
    routers = read("token,model_dim,expert,topk,dtype\n16,512,32,8,bf16\n", notices=notices)
    assert routers == [RouterShape(16, 512, 32, 8, BF16)]
    assert notices == ["text: line 1: has no inter_dim, so its rows are router sizes"]


def test_lists_of_both_kinds_can_be_joined():
    assert read(ONE_ROW + "token,model_dim,expert\n4,64,8\n") == [SMALL, RouterShape(4, 64, 8)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER}\n0,256,128,8,2", "line 2: token: must be a whole number from 1"),
        (ONE_ROW + "\n1,256,-128,8,2", "line 4: inter_dim: must be a whole number from 1"),
        (f"{HEADER}\n1,256,128,8,9", "line 2: topk: 9 is above the 8 experts"),
        (f"{HEADER}\n1,256,,8,2", "line 2: inter_dim: is blank"),
        (f"{HEADER},dtype\n1,256,128,8,2,fp7", "line 2: dtype: 'fp7' is not one of"),
        (f"{HEADER},dtype\n1,256,128,8,2", "line 2: dtype: the row ends before this column"),
        (f"{HEADER},q_dtype_w\n1,256,128,8,2,fp8", "line 2: q_type: is needed"),
        (f"{HEADER},quant\n1,256,192,8,2,fp8_block", "line 2: inter_dim: 192 is no multiple"),
        (f"{HEADER},quant,q_type\n1,256,128,8,2,mxfp4,No", "line 2: q_type: 'QuantType.No' con"),
        (f"{HEADER},token\n1,256,128,8,2,4", "line 2: token: two columns have this name"),
        (f"{HEADER},act_typ\n1,256,128,8,2,gelu", "line 1: act_type: the column is missing; if"),
        (f"{HEADER}\n1,256,128,8,2,7\n2,256,128,8,2,7", "line 2: has 6 cells"),
        (f"{HEADER.replace(',', ';')}\n16.000;256;128;8;2", "line 2: token: the '.' in '16.000'"),
        ("token,model_dim,inter_dim,expert\n1,2,3,4", "line 1: topk: the column is missing"),
        ("token,model_dim,expert,topk,q_type\n1,2,3,2,No", "line 1: inter_dim: the column is"),
        ("token,model_dim,intermediate_size,expert,topk\n1,2,3,4,2", "line 1: inter_dim: the"),
        ("token,model_dim,expert\n1,64,1025", "line 2: expert: must be a whole number from 2"),
        ("token,model_dim,inter_dim\n1,2,3", "line 1: expert: the column is missing"),
        (HEADER, "has a header but no rows"),
    ],
)
def test_a_bad_list_is_refused_by_line_and_field(text, message):
    assert refusal(text).startswith(f"text: {message}")


def test_whatever_is_passed_over_is_mentioned():
    notices = []
    assert read(f"{HEADER},dtype,type\n16,256,128,8,2,,decode\nThe end", notices=notices) == [
        SMALL
    ]
    assert notices == [
        "text: line 1: ignored the columns 'type'",
        "text: line 2: dtype is blank, so it takes its default",
        "text: line 3: skipped text that is no row (1 in all)",
    ]


def test_ten_thousand_shapes_are_the_limit():
    text = "\n".join([HEADER, *(f"{token},256,128,8,2" for token in range(1, 10_001))])
    assert len(read(text)) == 10_000
    assert "more than 10,000 shapes" in refusal(text + "\n1,512,128,8,2\n0,0,0,0,0")
    many = tuple(range(1, 10_001))
    assert "more than 10,000 shapes" in refusal(model=DEEPSEEK, tokens=many, with_router=True)


def objects(shapes, kind=MoeShape):
    return distinct(row.shape for row in object_rows(shapes, kind, "shapes"))


def test_objects_take_the_spellings_of_tables():
    given = {**SMALL.sizes(), "Token": 16.0, "dtype": "bf16", "use_g1u1": True}
    del given["token"]
    assert objects([given, SMALL.columns()]) == [SMALL]
    assert objects([{"token": 4, "model_dim": 64, "expert": 8}], RouterShape) == [
        RouterShape(4, 64, 8)
    ]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({**SMALL.sizes(), "token": True}, "token: must be a whole number"),
        ({**SMALL.sizes(), "token": [1]}, "token: must be a single number"),
        ({**SMALL.sizes(), "dtyp": "fp16"}, "'dtyp' is not one of"),
        ({"token": 4, "model_dim": 64, "expert": 8}, "inter_dim: the column is missing"),
        (7, "must be an object"),
    ],
)
def test_a_bad_object_is_refused_by_index(second, message):
    with pytest.raises(InputError, match=rf"^shapes\[1\]: {message}"):
        objects([SMALL.sizes(), second])


def test_options_replace_a_lists_tokens_and_quantisation():
    shapes = read(ONE_ROW, tokens=(1, 4), quant="fp8_token")
    assert shapes == [SMALL.with_quant("fp8_token").with_token(token) for token in (1, 4)]
    assert "192 is no multiple" in refusal(ONE_ROW.replace("128", "192"), quant="fp8_block")


@pytest.mark.parametrize("option", [{"tp": 2}, {"ep": 2}, {"fuse_shared": True}])
def test_a_models_options_are_not_ignored_on_a_list(option):
    assert refusal(ONE_ROW, **option).startswith(f"{next(iter(option))}: applies to models")


def test_token_counts_parse():
    assert parse_tokens(" 1, 16,128,16") == parse_tokens([1, 16, 128]) == (1, 16, 128)
    assert (parse_tokens("ALL"), parse_tokens(8), parse_tokens(None)) == ("all", (8,), None)


@pytest.mark.parametrize(
    "given", ["", "0", "-1", "1.5", "1-8", "1,024", "9" * 10, [True], [[1]], {}]
)
def test_bad_token_counts_are_refused(given):
    with pytest.raises(InputError, match=r"^tokens: "):
        ShapeOptions(tokens=parse_tokens(given))


def test_a_router_sees_every_ranks_routed_experts():
    split = {"tp": 8, "ep": 8, "fuse_shared": True}
    moe, router = read(model=DEEPSEEK, tokens=(16,), with_router=True, **split)
    assert (moe.expert, moe.topk) == (33, 9)
    assert router == RouterShape(16, 7168, 256, 8)
    assert read(shapes_csv([moe]), with_router=True) == [moe, router]


def test_a_router_reads_the_hidden_state_of_a_latent_model():
    moe, router = read(model={**DEEPSEEK, "moe_latent_size": 1024}, tokens=(1,), with_router=True)
    assert (moe.model_dim, router.model_dim) == (1024, 7168)


def test_a_router_beyond_the_kernels_reach_is_refused():
    message = refusal(model={**DEEPSEEK, "num_experts_per_tok": 22}, with_router=True)
    assert "with_router: a router's topk must be a whole number from 1 to 16" in message


def test_the_demo_has_both_kinds_and_runs_on_a_cpu_as_it_stands():
    assert {shape.kind for shape in PRESETS["demo"]} == {"moe", "router"}
    assert engine_shapes(PRESETS["demo"], dialect("cpu"), "cpu", print) == list(PRESETS["demo"])


@needs_shared("shapes")
def test_the_r1_preset_is_the_leaderboards_list():
    assert read((SHARED / "shapes/r1_mxfp4.csv").read_bytes()) == list(PRESETS["r1-mxfp4"])


@pytest.mark.parametrize(
    ("backend", "tokens"), [("aiter", [32, 32768]), ("vllm", [24, 32, 65536])]
)
def test_only_unreachable_token_counts_move(backend, tokens):
    notices = []
    shapes = [SMALL.with_token(token) for token in (24, 32, 65536)]
    keys = engine_shapes(shapes, dialect(backend), None, notices.append)
    assert [key.token for key in keys] == tokens
    moved = "moved token counts to the buckets that aiter looks up: 24 to 32, 65536 to 32768"
    assert notices == [moved] * (backend == "aiter")


def test_keys_have_the_engines_padding_and_fp8_flavour():
    shapes = [MoeShape(1, 2880, 2880, 128, 4).with_quant("mxfp4"), SMALL.with_quant("fp8_token")]
    padded, fp8 = engine_shapes(shapes, dialect("aiter"), "gfx942", print)
    assert (padded.model_dim, padded.hidden_pad, fp8.q_dtype_w) == (3072, 192, FP8_FNUZ)


def test_an_fp8_key_is_not_given_silently_for_an_unknown_device():
    shapes, notices = [SMALL.with_quant("fp8_token")], []
    assert engine_shapes(shapes, dialect("aiter"), None, notices.append) == shapes
    assert "--device picks the architecture" in notices[0]
    with pytest.raises(InputError, match="device: give an architecture, not 'mi300x'"):
        engine_shapes(shapes, dialect("aiter"), "MI300X", print)


def test_a_quantisation_that_the_backend_lacks_is_refused():
    with pytest.raises(InputError, match="the vllm backend lacks mxfp4"):
        engine_shapes([SMALL.with_quant("mxfp4")], dialect("vllm"), None, print)
