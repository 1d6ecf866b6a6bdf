import pytest

from moetune.kernels.backends.logs import Log
from moetune.kernels.backends.triton import DIALECT
from moetune.kernels.backends.triton.logs import summary_line
from moetune.kernels.shapes import FP16, RELU2, SWIGLU, MoeShape

GPT_OSS = MoeShape(1, 2880, 2880, 4, 4, SWIGLU, ep=8).with_quant("mxfp4_w")
UNGATED = MoeShape(1, 2688, 1856, 128, 6, RELU2, FP16, use_g1u1=0).with_quant("fp8_token")
ROWS = {"tuned": [1, 4], "shipped": [], "untuned": [2]}


def read(*lines):
    prefix = "(EngineCore pid=7) INFO 12-25 16:15:47 [runner.py:116] "
    log, text = Log("server.log"), "".join(f"{prefix}{line}\n" for line in lines).encode()
    assert DIALECT.log_lines().occur_in(text)
    DIALECT.log_lines().read(log, text, len(text), 0)
    return log


@pytest.mark.parametrize("layer", [GPT_OSS, UNGATED], ids=str)
def test_the_summary_gives_its_layer_at_every_token_count_once(layer):
    line = summary_line(layer, 24, 24, ROWS, ["routed by moetune"])
    log = read("Loading model from scratch...", line, line)
    assert log.misses == {((), layer.with_token(token)): 2 for token in (1, 2, 4)}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda line: line[:-30], "cut short"),
        (lambda line: line.replace("mxfp4_w", "int3"), "quant: 'int3'"),
        (lambda line: line.replace("topk=4", "topk=0"), "topk: must be"),
    ],
)
def test_a_damaged_summary_is_counted_and_named(spoil, message):
    line = summary_line(GPT_OSS, 24, 24, ROWS, ["routed by moetune"])
    log = read(line, spoil(line))
    assert (len(log.misses), log.damaged, log.first_damage.line) == (3, 1, 2)
    assert message in str(log.first_damage)
