"""Workers on a Ray cluster: one actor for each GPU, around the same session as a local pool's."""

import logging
import os
import signal
import socket
import threading
from functools import partial
from typing import Any, cast
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from moetune.kernels.errors import InputError, MoetuneError
from moetune.tuner.measure.compile_pool import CompilePools, usable_cores
from moetune.tuner.measure.session import DeviceSession
from moetune.tuner.measure.worker import WorkerLost
from moetune.tuner.pools.base import Pool, Slot
from moetune.tuner.pools.gpus import described, visible_gpus

CONNECT_TIMEOUT_S = 5.0
PLACEMENT_PATIENCE_S = 10.0
CLOSED_POLL_S = 0.5
# Ray hides every GPU from an actor that reserves none, unless it is told not to.
SEEING_ALL_GPUS = {
    f"RAY_EXPERIMENTAL_NOSET_{runtime}_VISIBLE_DEVICES": "1" for runtime in ("CUDA", "HIP", "ROCR")
}


class RayPool(Pool):
    """The nodes of a running cluster, each of which has moetune installed."""

    patience_s = 60.0

    def __init__(self, address: str) -> None:
        super().__init__()
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            _connect(address)

    def slots(self, gpu: bool) -> list[Slot]:
        if not gpu:
            return [Slot(f"the CPU of {name}", node=node) for node, name, _ in _nodes("CPU")]
        return [
            Slot(f"GPU {index} of {name}", str(index), node)
            for node, name, count in _nodes("GPU")
            for index in range(count)
        ]

    def probe_slots(self, gpu: bool) -> list[Slot]:
        """One slot a node that reserves no GPU, since a sweep or another job may hold them."""
        if not gpu:
            return self.slots(gpu)
        return [Slot(name, "0", node, represents=count) for node, name, count in _nodes("GPU")]

    def delay(self, session: DeviceSession) -> str | None:
        if cast(_RemoteSession, session).is_placed():
            return None
        return "Ray has not started its worker; another job may hold the GPU"

    def close(self) -> None:
        super().close()
        if self._connected_here:
            ray.shutdown()

    def _open(self, slot: Slot) -> DeviceSession:
        placement: dict[str, Any] = {
            "scheduling_strategy": NodeAffinitySchedulingStrategy(slot.node, soft=False),
            "num_cpus": 0,
            "num_gpus": int(slot.gpu is not None and not slot.represents),
        }
        if slot.represents:
            placement["runtime_env"] = {"env_vars": SEEING_ALL_GPUS}
        actor = _SessionActor.options(**placement).remote()
        return cast(DeviceSession, _RemoteSession(actor))


class _SessionHost:
    """The actor: a session on a node. When it dies, so do its child processes."""

    def __init__(self) -> None:
        gpus = visible_gpus(os.environ)
        node = ray.get_runtime_context().get_node_id()
        neighbours = next((count for other, _, count in _nodes("GPU") if other == node), 1)
        gpu = described(gpus[0] if gpus else None, node)
        self._session = DeviceSession(gpu, CompilePools(usable_cores() // neighbours))

    def answer(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        try:
            return getattr(self._session, name)(*arguments, **keywords)
        except MoetuneError as error:
            return error  # Raised, it would arrive wrapped in a traceback.


_SessionActor: Any = ray.remote(_SessionHost)


class _RemoteSession:
    """A proxy that forwards a session's methods to its actor."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._first_answer = actor.answer.remote("release", (), {})
        self.closed = False

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def is_placed(self) -> bool:
        """Whether the actor has started, or has failed to."""
        return self.closed or bool(ray.wait([self._first_answer], timeout=PLACEMENT_PATIENCE_S)[0])

    def close(self) -> None:
        was_closed, self.closed = self.closed, True
        if not was_closed and ray.is_initialized():
            ray.kill(self._actor)

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        pending = None
        while not self.closed:
            pending = pending or self._actor.answer.remote(name, arguments, keywords)
            try:
                answer = ray.get(pending, timeout=CLOSED_POLL_S)
            except GetTimeoutError:
                continue
            except RayError as error:
                self.close()
                cause = str(error).strip().splitlines()[-1]
                raise WorkerLost(f"{type(error).__name__}: {cause}") from error
            if isinstance(answer, MoetuneError):
                raise answer
            return answer
        raise WorkerLost("it was stopped")


def _nodes(resource: str) -> list[tuple[str, str, int]]:
    """The id, name and amount of each living node that has some of `resource`."""
    try:
        nodes = ray.nodes()
    except RayError as error:
        raise MoetuneError(f"the Ray cluster does not answer: {error}") from error
    found = [
        (node["NodeID"], f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})", amount)
        for node in nodes
        if node["Alive"] and (amount := int(node["Resources"].get(resource, 0)))
    ]
    return sorted(found, key=lambda node: node[1])


def _connect(address: str) -> None:
    if address != "auto":
        _require_listener(address)
    on_main_thread = threading.current_thread() is threading.main_thread()
    own_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot join the cluster at {address}: {error}", "ray") from error
    finally:
        if on_main_thread:  # Ray's own handler exits without putting the sweep away.
            signal.signal(signal.SIGTERM, own_handler)


def _require_listener(address: str) -> None:
    """Refuse an address where nothing listens, since Ray would retry it for minutes."""
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError
        socket.create_connection((place.hostname, place.port), CONNECT_TIMEOUT_S).close()
    except ValueError:
        raise InputError(f"must be HOST:PORT or auto, not {address!r}", "ray") from None
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"no cluster answers at {address}: {cause}", "ray") from error
