"""SGLang's own MoE layer, outside a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from sglang.srt.runtime_context import get_context, get_parallel


@contextmanager
def lone_rank(**server_arguments: Any) -> Iterator[None]:
    """Publishes the arguments of a server on one GPU, which SGLang's layers read."""
    # SGLang asks the group only for its size, so no process group is needed.
    place = {"moe_ep_rank": 0, "moe_tp_rank": 0, "tp_group": SimpleNamespace(world_size=1)}
    with get_context().override_server_args(**server_arguments), get_parallel().override(**place):
        yield
