"""Middleware with which a benched vLLM starts on a batch only once all its prompts are queued.

Otherwise the engine starts on whichever have arrived. The batch then takes one, two or three
steps by chance, and its first token varies by up to a factor of two.
"""

import asyncio
import time
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moetune.kernels.engines.common.server import BATCH_HEADER, PAUSE_HEADER

# A server whose queue is limited never holds the whole batch.
PATIENCE_S = 10.0


class WholeBatches:
    """Acts on requests that give their number of prompts. It adds no route to the server."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        batch = int(Headers(raw=scope.get("headers", [])).get(BATCH_HEADER, 1))
        engine = scope["app"].state.engine_client if batch > 1 else None
        # Replicas are given prompts by their load, so no pause makes their batches alike.
        if engine is None or engine.vllm_config.parallel_config.data_parallel_size > 1:
            return await self._app(scope, receive, send)

        began = time.perf_counter()
        await engine.pause_generation(mode="keep", clear_cache=False)
        paused_s = time.perf_counter() - began

        async def send_with_pause(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[PAUSE_HEADER] = str(paused_s)
            await send(message)

        serving = asyncio.ensure_future(self._app(scope, receive, send_with_pause))
        try:
            await _queued(engine, batch, serving)
        finally:
            await engine.resume_generation()
        return await serving


async def _queued(engine: Any, batch: int, serving: asyncio.Future[None]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not serving.done() and time.monotonic() < deadline:
        if engine.output_processor.get_num_unfinished_requests() >= batch:
            return
        await asyncio.sleep(0)
