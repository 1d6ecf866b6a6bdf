"""The real vLLM takes the bench's options and requests."""

from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args

from moetune.kernels.engines.common.server import ServerSetup
from moetune.kernels.engines.vllm.admission import WholeBatches
from moetune.kernels.engines.vllm.server import SERVER


def test_its_engine_takes_the_options_for_a_shared_gpu(stock_vllm, monkeypatch):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    monkeypatch.setattr(type(current_platform), "device_type", "cuda")
    own = ["--enable-prefix-caching", "--max-model-len=131072", *SERVER.triton_switch.split()]
    setup = ServerSetup("toy", own, 12345, 512, 40_000, 2**30, "table", Path("/scratch"))
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    given, frontends = parser.parse_known_args(SERVER.command(setup)[5:])
    assert (given.enable_prefix_caching, given.max_model_len) == (False, -1)
    assert (given.kv_cache_memory_bytes, given.max_num_seqs) == (2**30, 512)
    assert frontends[-6:-1] == ["--host", "127.0.0.1", "--port", "12345", "--middleware"]
    assert resolve_name(frontends[-1]) is WholeBatches


def test_it_can_be_paused_as_the_middleware_asks(stock_vllm):
    from vllm.engine.protocol import EngineClient
    from vllm.v1.engine import PauseMode
    from vllm.v1.engine.output_processor import OutputProcessor

    assert {"mode", "clear_cache"} <= set(signature(EngineClient.pause_generation).parameters)
    assert "keep" in get_args(PauseMode)
    assert callable(EngineClient.resume_generation)
    assert callable(OutputProcessor.get_num_unfinished_requests)


def test_it_knows_every_field_of_both_requests(stock_vllm):
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    def sampling_of(body):
        request = CompletionRequest(**body)
        assert not request.model_extra
        return request.to_sampling_params(request.max_tokens, {"top_k": 20, "top_p": 0.8})

    timed = sampling_of(SERVER.timed_request([[11, 12], [13]], 81, 16))
    assert (timed.max_tokens, timed.stream_interval, timed.ignore_eos) == (81, 16, True)
    scored = sampling_of(SERVER.scored_request([[11, 12]], 1, 5, 1.0))
    assert (scored.logprobs, scored.prompt_logprobs, scored.top_p) == (1, 1, 1)
    assert scored.top_k <= 0
