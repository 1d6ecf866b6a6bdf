"""The real SGLang takes the bench's command line and requests."""

from pathlib import Path

import pytest

from moetune.kernels.engines.common.server import ServerSetup
from moetune.kernels.engines.sglang.server import SERVER

PROMPTS = [[11, 12, 13, 14], [15]]


def parsed(*arguments):
    import argparse

    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    setup = ServerSetup("toy", arguments, 12345, 128, 40_000, 2**30, "table", Path("/scratch"))
    return parser.parse_args(SERVER.command(setup)[3:])


def test_the_user_may_size_the_cache_but_not_leave_loopback(stock_sglang):
    given = parsed("--host", "0.0.0.0", "--log-level", "error", "--max-total-tokens=9000")
    assert (given.model_path, given.host, given.port) == ("toy", "127.0.0.1", 12345)
    assert (given.max_total_tokens, given.max_running_requests) == (9000, 128)
    assert (given.disable_radix_cache, given.log_level) == (True, "info")
    assert given.mem_fraction_static == 0.95


def test_its_gpus_are_counted_as_it_reads_the_sizes(stock_sglang):
    arguments = ["--tp", "2", "--data-parallel-size=3", "--pp-size", "2"]
    given = parsed(*arguments, *SERVER.triton_switch.split(), "--skip-tokenizer-init")
    assert SERVER.gpu_count(arguments) == given.tp_size * given.dp_size * given.pp_size == 12


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]])
def test_it_reads_both_requests(stock_sglang, prompts):
    from sglang.srt.entrypoints.api_contract import generate_contract_error
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    def first_sequence(body):
        assert generate_contract_error(body) is None
        request = GenerateReqInput(**body)
        request.normalize_batch_and_arguments()
        sampling = SamplingParams(**request[0].sampling_params)
        sampling.normalize(None)
        sampling.verify(1000)
        return request[0], sampling

    request, sampling = first_sequence(SERVER.timed_request(prompts, 81, 16))
    assert (request.stream, sampling.stream_interval, sampling.ignore_eos) == (True, 16, True)
    request, sampling = first_sequence(SERVER.scored_request(prompts, 2, 5, 1.0))
    assert (request.logprob_start_len, request.top_logprobs_num) == (1, 1)
    assert (request.input_ids, sampling.max_new_tokens) == (prompts[0], 5)
