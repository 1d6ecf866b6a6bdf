"""The middleware that has vLLM start on a whole batch, around a toy engine."""

import asyncio
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

from moetune.kernels.engines.common.server import BATCH_HEADER, PAUSE_HEADER
from moetune.kernels.engines.vllm import admission


class Engine:
    """Each step takes all that is queued. Prompts arrive one by one, as they do in vLLM."""

    def __init__(self, replicas):
        parallel = SimpleNamespace(data_parallel_size=replicas)
        self.vllm_config, self.output_processor = SimpleNamespace(parallel_config=parallel), self
        self.queued, self.steps, self.is_paused = 0, [], False

    def get_num_unfinished_requests(self):
        return self.queued

    async def pause_generation(self, *, mode, clear_cache):
        assert (mode, clear_cache) == ("keep", False)
        self.is_paused = True
        await asyncio.sleep(0.02)

    async def resume_generation(self):
        self.is_paused = False

    async def generate(self, prompts):
        while prompts or self.queued:
            self.queued, prompts = self.queued + bool(prompts), max(prompts - 1, 0)
            await asyncio.sleep(0)
            if not self.is_paused:
                self.steps.append(self.queued)
                self.queued = 0
        yield "done"


def serve(prompts, batch, replicas=1):
    app = FastAPI()
    app.state.engine_client = engine = Engine(replicas)
    app.add_middleware(admission.WholeBatches)

    @app.post("/{prompts}")
    def complete(prompts: int):
        return StreamingResponse(engine.generate(prompts))

    with TestClient(app) as client:
        reply = client.post(f"/{prompts}", headers={BATCH_HEADER: str(batch)} if batch else {})
    assert not engine.is_paused
    return reply, engine.steps


def test_a_timed_batch_takes_one_step_and_its_reply_tells_the_pause():
    reply, steps = serve(5, batch=5)
    assert (reply.text, steps) == ("done", [5])
    assert float(reply.headers[PAUSE_HEADER]) >= 0.019


@pytest.mark.parametrize(("batch", "replicas"), [(None, 1), (3, 2)])
def test_other_requests_and_replicated_engines_are_left_alone(batch, replicas):
    reply, steps = serve(3, batch, replicas)
    assert (steps, PAUSE_HEADER in reply.headers) == ([1, 1, 1], False)


def test_the_engine_resumes_if_the_batch_is_refused_or_never_whole(monkeypatch):
    assert serve("many", batch=5)[0].status_code == 422
    monkeypatch.setattr(admission, "PATIENCE_S", 0.2)
    assert serve(2, batch=5)[0].text == "done"
