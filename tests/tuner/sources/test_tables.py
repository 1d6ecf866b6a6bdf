"""One tuned table, saved again in many ways, must read as it did before."""

import codecs
import csv
import io
import re

import pandas as pd
import pytest

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP8, FP8_FNUZ, GELU, MoeShape
from moetune.kernels.table import read_rows, read_table
from moetune.kernels.table.layout import MAX_TABLE_ROWS
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES
from tests.tuner.sources.samples import SHARED, needs_shared, read

HEADER = (
    "cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,"
    "use_g1u1,doweight_stage1,block_m,ksplit,kernelName1,err1,kernelName2,us"
)
ROWS = [
    "256,16,7168,256,257,9,ActivationType.Silu,torch.bfloat16,torch.float4_e2m1fn_x2,"
    "torch.float4_e2m1fn_x2,QuantType.per_1x32,1,0,32,0,First_A,0.5%,second_a,18.894",
    "256,1024,4096,1536,8,2,ActivationType.Gelu,torch.bfloat16,torch.bfloat16,"
    "torch.bfloat16,QuantType.No,1,1,64,2,First_B,0.0%,second_b,1275.4024",
    "256,16384,2048,768,128,8,ActivationType.Silu,torch.float16,torch.float8_e4m3fn,"
    "torch.float8_e4m3fn,QuantType.per_1x128,0,0,128,0,First_C,1.3%,second_c,7.5",
]
SHAPES = [
    MoeShape(16, 7168, 256, 257, 9).with_quant("mxfp4"),
    MoeShape(1024, 4096, 1536, 8, 2, GELU, doweight_stage1=1),
    MoeShape(16384, 2048, 768, 128, 8, use_g1u1=0).with_quant("fp16").with_quant("fp8_block"),
]


def lines(*parts):
    return "\n".join(parts) + "\n"


CLEAN = lines(HEADER, *ROWS)
FRAME = pd.read_csv(io.StringIO(CLEAN))
SIZES = ["token", "model_dim", "inter_dim"]
FLAGS = ["use_g1u1", "doweight_stage1"]


def restyled(columns, style, **saving):
    frame = FRAME.assign(**{name: FRAME[name].map(style) for name in columns})
    return frame.to_csv(index=False, **saving)


def respelled(spellings):
    return re.sub(r"[\w.]+", lambda word: spellings.get(word[0], word[0]), CLEAN)


SAVED = {
    "UTF-8 with a mark": CLEAN.encode("utf-8-sig"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "a Windows code page": lines("Größen für München", CLEAN).encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "doubled CR": CLEAN.replace("\n", "\r\r\n"),
    "no final newline": CLEAN.rstrip(),
    "a DOS end mark": CLEAN + "\x1a",
    "semicolons": CLEAN.replace(",", ";"),
    "a sep line": lines("sep=;", CLEAN.replace(",", ";")),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "everything quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "each line in one cell": lines(*(f'"{line}"' for line in [HEADER, *ROWS])),
    "spaces": CLEAN.replace(",", " , "),
    "no-break spaces": CLEAN.replace(",", "\xa0,"),
    "spaces before quotes": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "an upper-case header": lines(HEADER.upper(), *ROWS),
    "a header in words": lines(HEADER.replace("_", " ").title(), *ROWS),
    "a header with a unit": lines(HEADER + " (µs)", *ROWS),
    "numpy's header": lines("# " + HEADER, *ROWS),
    "reversed columns": FRAME[FRAME.columns[::-1]].to_csv(index=False),
    "an index": FRAME.to_csv(),
    "an index saved twice": pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(),
    "an index with no header cell": FRAME.to_csv(index_label=False),
    "a printed frame": FRAME.to_string(float_format=str),
    "empty rows": lines("", ",,,", HEADER, "", ROWS[0], "," * 18, ROWS[1], "  ", ROWS[2], ""),
    "empty columns": lines(*(f",{line},,," for line in [HEADER, *ROWS])),
    "trailing commas on rows": lines(HEADER, *(row + "," for row in ROWS)),
    "a title": lines("Tuned by token, model_dim and topk,,,", "2026-08-22,,,", "", CLEAN),
    "a comment": lines(HEADER, ROWS[0], "# 256,1,2,3", *ROWS[1:]),
    "a line of units": lines(HEADER, ",count,wide,wide,count,-", *ROWS),
    "a total": lines(CLEAN + "Total,17424,13312,2560,393,19"),
    "a footer": lines(CLEAN + "(3 rows)", "2026-08-22 exported"),
    "notes": FRAME.assign(notes=['say "hi", twice', "two\nlines", ""]).to_csv(index=False),
    "Markdown": lines(
        "```text",
        *(f"| {line.replace(',', ' | ')} |" for line in [HEADER, ",".join(["---"] * 19), *ROWS]),
        "```",
    ),
    "files joined": lines(HEADER, ROWS[0], HEADER, *ROWS[1:]),
    "joined with marks": b"".join(lines(HEADER, row).encode("utf-8-sig") for row in ROWS),
    "joined in UTF-16": b"".join(lines(HEADER, row).encode("utf-16") for row in ROWS),
    "joined with no newline": "".join(f"{HEADER}\n{row}" for row in ROWS),
    "joined with titles": "".join(lines("Part one", HEADER, row) for row in ROWS),
    "joined with other layouts": FRAME[:1].to_csv()
    + FRAME[1:][FRAME.columns[::-1]].to_csv(sep=";"),
    "floats": restyled(SIZES + FLAGS, float),
    "two decimals": restyled(SIZES, "{:.2f}".format),
    "three decimals and semicolons": restyled(SIZES, "{:.3f}".format, sep=";"),
    "exponents": restyled(SIZES, "{:.18e}".format),
    "thousands": restyled(SIZES, "{:,}".format),
    "thousands with spaces": restyled(SIZES, lambda n: f"{n:,}".replace(",", "\u202f")),
    "thousands with points": restyled(
        SIZES, lambda n: f"{n:,}".replace(",", "."), sep=";", decimal=","
    )
    .replace(".5%", ",5%")
    .replace(".0%", ",0%")
    .replace(".3%", ",3%"),
    "numbers kept as text": restyled(SIZES, '="{}"'.format),
    "True": restyled(FLAGS, bool),
    "TRUE": restyled(FLAGS, lambda flag: str(bool(flag)).upper()),
    "WAHR": restyled(FLAGS, ["FALSCH", "WAHR"].__getitem__),
    "lower-case cells": restyled(["act_type", "q_type"], str.lower),
    "short names": respelled(
        {
            "torch.bfloat16": "bf16",
            "torch.float16": "FP16",
            "torch.float8_e4m3fn": "fp8",
            "torch.float4_e2m1fn_x2": "fp4",
            "ActivationType.Silu": "silu",
            "QuantType.per_1x32": "per_1x32",
            "QuantType.No": "No",
        }
    ),
    "AITER's Python names": respelled(
        {
            "torch.bfloat16": "dtypes.bf16",
            "torch.float4_e2m1fn_x2": "aiter.dtypes.fp4x2",
            "ActivationType.Silu": "<ActivationType.Silu: 0>",
        }
    ),
}


def tuned(content):
    rows, faults = read_table(content).tuned_rows()
    return [(row.shape, row.candidate, row.cu_num, row.us) for row in rows], list(map(str, faults))


def test_the_clean_table_reads_as_the_strict_reader_has_it(tmp_path):
    (path := tmp_path / "tuned.csv").write_text(CLEAN)
    assert read_table(CLEAN).tuned_rows() == (read_rows(path), [])
    assert [row.us for row in read_rows(path)] == [18.894, 1275.4024, 7.5]


@pytest.mark.parametrize("way", SAVED)
def test_a_table_saved_another_way_gives_the_same_rows_and_shapes(way):
    assert tuned(SAVED[way]) == tuned(CLEAN)
    assert read(SAVED[way]) == SHAPES


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("4096", "4,096", "line 3: has 20 cells, but the header names 19 columns"),
        ("4096", "4.10E+03", "line 3: model_dim: '4.10E+03' may have been rounded"),
        ("4096", "4096.5", "line 3: model_dim: must be a whole number"),
        ("4096", "4k", "line 3: model_dim: must be a whole number"),
        ("4096", "", "line 3: model_dim: is blank"),
        ("256,1024", "#REF!,1024", "line 3: cu_num: must be a whole number"),
        ("256,1024", "####,1024", "line 3: cu_num: must be a whole number"),
        ("First_B", '"First_B', "line 3: has a quote that is never closed"),
        ("1275.4024", "01-May", "line 3: us: must be a number"),
        ("Gelu", "Mish", "line 3: act_type: 'ActivationType.Mish' is not one of"),
        (ROWS[1], ROWS[1].replace(",", ";"), "line 3: token: is blank"),
        (ROWS[1], ROWS[1][:13], "line 3: inter_dim: is blank"),
    ],
)
def test_a_damaged_row_is_named_and_spoils_no_other(old, new, fault):
    rows, (found,) = tuned(CLEAN.replace(old, new))
    assert found.startswith(fault)
    assert [shape for shape, *_ in rows] == SHAPES[::2]


def test_a_row_cut_off_in_its_first_cells_is_no_note():
    _, faults = tuned(lines("gfx," + HEADER, "gfx950," + ROWS[0], "gfx950,25"))
    assert faults == ["line 3: token: is blank"]


def test_the_words_for_an_empty_cell_are_empty():
    frame = FRAME.assign(kernelName2=None, _tag=None)
    (row, *_), _ = read_table(frame.to_csv(na_rep="NA")).tuned_rows()
    assert (row.candidate.kernel_name2, row.cells["_tag"]) == ("", "")


def test_lines_are_numbered_as_an_editor_shows_them():
    rows, _ = read_table(lines("Title", "", HEADER, ROWS[0], "", ROWS[1])).tuned_rows()
    assert [row.line for row in rows] == [4, 6]


@pytest.mark.parametrize(("cu_num", "flavour"), [(304, FP8_FNUZ), (256, FP8)])
def test_a_bare_fp8_is_the_flavour_of_the_rows_device(cu_num, flavour):
    row = ROWS[2].replace("256", str(cu_num), 1).replace(FP8, "dtypes.fp8")
    (shape,) = read(lines(HEADER, row))
    assert (shape.q_dtype_a, shape.q_dtype_w) == (flavour, flavour)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (lines(*ROWS), "has no header"),
        (b"PK\x03\x04" + bytes(30), "save the sheet as CSV"),
        ("token,model_dim,inter_dim,expert,topk\n1,2,3,4,1\n", "is not a tuned table"),
        (b"x" * (MAX_DOCUMENT_BYTES + 1), "larger than 16 MB"),
        (HEADER + "\n1" * MAX_TABLE_ROWS, "more than 200,000 rows"),
        (HEADER + ",x" * 5000 + "\n1" * 1000, "more than 4,000,000 cells"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_tuned_table_is_refused(content, cause):
    with pytest.raises(InputError, match=f"^t.csv: .*{cause}"):
        read_table(content, "t.csv").tuned_rows()


@needs_shared("aiter_tables")
def test_aiters_own_tables_read_as_pandas_reads_them():
    for path in sorted((SHARED / "aiter_tables").glob("*.csv")):
        table = read_table(path.read_bytes())
        frame = pd.read_csv(path, dtype=str, keep_default_na=False)
        for name in (*MoeShape.SIZE_COLUMNS, "act_type", "q_dtype_a", "q_type"):
            assert [record.cells[name] for record in table.records] == list(frame[name]), path
        if "us" in frame:
            rows, faults = table.tuned_rows()
            assert (len(rows), faults) == (len(frame), []), path
