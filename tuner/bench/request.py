"""What to bench, checked before any server starts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from moetune.kernels.backends.engines import REGISTRY
from moetune.kernels.engines import ENGINES, Engine
from moetune.kernels.engines.common.server import Server, option, size_option
from moetune.kernels.errors import InputError
from moetune.tuner.bench.tables import Table

LARGEST_BATCH = 4096
# With these, the server would not answer plain HTTP on a port of this machine.
UNREACHABLE = ("--uds", "--ssl-keyfile", "--ssl-certfile", "--headless", "--grpc-mode", "--grpc")

_OPTION = re.compile(r"--[\w.-]+|-[a-zA-Z]{1,4}")
_SECRET_OPTION = re.compile(r"-[\w.-]*(api[-_]key|hf[-_]token|secret|password)[\w.-]*", re.I)
_SECRET_VALUE = re.compile(
    r"://[^/\s]*@|(api[-_]?key|token|secret|password)\w*['\"]\s*:\s*['\"]", re.I
)


@dataclass(frozen=True)
class BenchRequest:
    """`arguments` go to every server, and each of `against` to one more stock server.

    With no `rounds`, they go on until the gains are precise. Logs are written to `logs`.
    """

    model: str
    engine: Engine
    table: Table
    baseline: Table
    against: Sequence[Sequence[str]]
    arguments: Sequence[str]
    batches: Sequence[int]
    prompts: Sequence[str]
    rounds: int | None
    timeout_s: float
    logs: Path


def installed_engine(name: str) -> Engine:
    if name not in ENGINES:
        raise InputError(f"{name!r:.40} is not one of {', '.join(ENGINES)}", "engine")
    if not ENGINES[name].is_installed():
        where = "install moetune beside it, and run the bench there"
        raise InputError(f"{ENGINES[name].title} is not installed here; {where}", "engine")
    return ENGINES[name]


def server_of(engine: Engine) -> Server:
    return import_module(f"{REGISTRY[engine.name].module}.server").SERVER


def parse_batches(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", w) and 0 < int(w) <= LARGEST_BATCH for w in words):
        reason = f"must be numbers from 1 to {LARGEST_BATCH}, such as 1,8,32, not {text!r:.40}"
        raise InputError(reason, "batch")
    return sorted(set(map(int, words)))


def check_arguments(arguments: Sequence[str]) -> None:
    """Refuses a server that would start and never answer."""
    if arguments and not arguments[0].startswith("-"):
        raise InputError(f"a server's arguments start with an option, not {arguments[0]!r:.40}")
    for name in UNREACHABLE:
        if option(arguments, name) is not None:
            raise InputError(f"leave out {name}: the bench speaks plain HTTP on loopback")
    if size_option(arguments, "--nnodes", "-n") > 1:
        raise InputError("leave out --nnodes: the bench starts servers on this machine only")


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """The arguments as they may be stored and shown."""
    shown, follows_secret = [], False
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if _OPTION.fullmatch(name):
            follows_secret, kept = bool(_SECRET_OPTION.fullmatch(name)), name + equals
        else:
            kept, value = "", argument
        is_secret = value and (follows_secret or _SECRET_VALUE.search(value))
        shown.append(f"{kept}***" if is_secret else argument)
    return [each.encode(errors="replace").decode() for each in shown]
