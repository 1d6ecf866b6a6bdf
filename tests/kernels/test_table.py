"""The strict reader that the runtime uses."""

import pytest

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP8, FP16, MoeShape, RouterShape
from moetune.kernels.table import ROUTER_HEADER, parse_row, parse_shape, read_rows, read_table

SHAPE = MoeShape(16, 256, 128, 8, 2)
SIZES = {name: str(size) for name, size in SHAPE.sizes().items()}
ROW = {
    **{name: str(value) for name, value in SHAPE.key().items()},
    "gfx": "sm_90",
    "cu_num": "132",
    "block_m": "32",
    "ksplit": "2",
    "us": "12.5",
    "kernelName1": "one",
    "kernelName2": "two",
    "use_non_temporal_load": "1",
}
TABLE = f"{','.join(ROW)}\n{','.join(ROW.values())}\n"


def test_a_row_gives_its_shape_candidate_device_and_time(tmp_path):
    (path := tmp_path / "tuned.csv").write_text(TABLE, encoding="utf-8-sig")
    (row,) = read_rows(path)
    assert (row.shape, row.candidate) == (SHAPE, Candidate("one", "two", 32, 2, True))
    assert (row.gfx, row.cu_num, row.us, row.line) == ("sm_90", 132, 12.5, 2)


def test_a_router_row_is_told_by_its_columns():
    cells = "cpu,0,16,512,32,2,torch.float32,1,16,0,one,0,3.5".split(",")  # noqa: SIM905
    row = parse_row(dict(zip(ROUTER_HEADER, cells, strict=True)), 2)
    assert (row.shape, row.candidate) == (RouterShape(16, 512, 32), Candidate("one", "", 16))


def test_what_pandas_takes_for_numbers_and_flags_is_taken():
    assert parse_row({**ROW, "token": "16.0", "use_g1u1": "True"}, 2).shape == SHAPE


@pytest.mark.parametrize("us", ["", "-1", "inf", "nan"])
def test_a_time_that_was_not_measured_is_none(us):
    assert parse_row({**ROW, "us": us}, 2).us is None


def test_operands_follow_the_dtype_and_activations_the_weights():
    assert parse_shape({**SIZES, "dtype": FP16}) == SHAPE.with_quant("fp16")
    quantised = {**SIZES, "q_dtype_w": FP8, "q_type": "QuantType.per_Token"}
    assert parse_shape(quantised) == SHAPE.with_quant("fp8_token")


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("token", "1.5"),
        ("dtype", "bf16"),
        ("act_type", ""),
        ("use_g1u1", "2"),
        ("block_m", "-1"),
        ("ksplit", ""),
        ("us", "fast"),
    ],
)
def test_a_bad_cell_is_named(name, cell):
    with pytest.raises(InputError) as caught:
        parse_row({**ROW, name: cell}, 7)
    assert (caught.value.field, caught.value.line) == (name, 7)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b"", "is this a tuned table"),
        (TABLE.encode("utf-16"), "is not a CSV file in UTF-8"),
        (TABLE.rstrip().encode() + b",9", "line 2: has more cells than the header"),
    ],
)
def test_a_file_that_cannot_serve_is_refused(content, cause, tmp_path):
    path = tmp_path / "tuned.csv"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=f"tuned.csv: .*{cause}"):
        read_rows(path)


@pytest.mark.parametrize("literal", [False, True])
@pytest.mark.parametrize("blank", ["\n", "\r\n", "\r", " \t\n"])
def test_a_million_blank_lines_are_counted_and_are_no_rows(literal, blank):
    gap = blank * 10**6
    text = f'token,model_dim,note\n{gap}1,64,"two\nlines"\n{gap} 2,64,\n{gap}'
    lines = [record.line for record in read_table(text, literal=literal).records]
    assert lines == [10**6 + 2, 2 * 10**6 + 4]
