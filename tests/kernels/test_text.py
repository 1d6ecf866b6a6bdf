"""Bytes become the same text, however they were saved."""

import codecs
import gzip
import subprocess
import sys

import pytest

from moetune.kernels.table.text import decode, gunzipping

TABLE = "token,model_dim,inter_dim,expert,topk\n1,64,32,8,2\n"
TEXTS = ["{}", '{"label":"ÄÖÜ"}', '{"label":"_._._."}', "€ für München\n" + TABLE, TABLE]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_short_texts_are_read_in_every_encoding(encoding):
    # Only an even number of bytes can be mistaken for UTF-16, so both lengths are tried.
    for text in (text + padding for text in TEXTS for padding in ("", " ")):
        assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("title", [b"\x81\x8f", "モデル　一覧、".encode("shift_jis")])
def test_a_title_in_another_encoding_leaves_the_rows_intact(title):
    for padding in (b"\n", b" \n"):
        assert decode(title + padding + TABLE.encode()).endswith(TABLE)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_rare_character_in_a_large_file_is_read(encoding):
    text = TABLE * 120_000 + "€" + TABLE * 130_000
    assert decode(text.encode(encoding)) == text


def test_a_utf8_mark_before_windows_text_is_dropped():
    assert decode(codecs.BOM_UTF8 + "Größe".encode("cp1252")) == "Größe"


def test_a_stream_is_unpacked_only_if_it_is_gzipped():
    assert gunzipping(gzip.compress(b"a,b")).read() == gunzipping(b"a,b").read() == b"a,b"


def test_the_runtimes_reader_needs_no_charset_library(tmp_path):
    (path := tmp_path / "tuned.csv").write_text(
        "cu_num,token,model_dim,inter_dim,expert,topk,block_m,kernelName1\n8,1,64,32,8,2,16,für\n",
        "utf-8-sig",
    )
    script = (
        "import sys; sys.modules['charset_normalizer'] = None\n"
        "from moetune.kernels.table import read_rows; assert read_rows(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
