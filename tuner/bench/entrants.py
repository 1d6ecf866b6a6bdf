"""The servers of a bench, what has been measured of each, and how one is started."""

import os
import shlex
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from moetune.kernels.engines.common.server import LOOPBACK, ServerSetup, option
from moetune.tuner.bench import checkpoint
from moetune.tuner.bench.answers import Comparison, Sample
from moetune.tuner.bench.client import ServerClient
from moetune.tuner.bench.gains import Round
from moetune.tuner.bench.process import ServerProcess, free_port
from moetune.tuner.bench.prompts import estimated_tokens
from moetune.tuner.bench.request import BenchRequest, server_of, without_secrets
from moetune.tuner.bench.results import Role
from moetune.tuner.bench.tables import Table, Use, is_table_variable
from moetune.tuner.bench.timing import NEW_TOKENS, Times

# Answers are checked up to this batch size, even if only smaller ones are timed.
LEAST_LARGEST_BATCH = 32
# A sequence may waste most of a page of the KV cache, and pages have up to this many tokens.
PAGE_TOKENS = 64
LEAST_CACHE_TOKENS = 32_768
NO_TOKENIZER = "--skip-tokenizer-init"
SHARED_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # The proof that a table was used is in the log.
    "AITER_LOG_LEVEL": "INFO",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(eq=False)
class Entrant:
    """One way to run the server. `slot` names its log, and `client` is set while it runs."""

    name: str
    role: Role
    slot: str
    table: Table
    arguments: Sequence[str]
    client: ServerClient | None = None
    use: Use | None = None
    failure: str | None = None
    rounds: dict[Round, Times] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    comparison: Comparison | None = None
    repeatable: bool | None = None

    @property
    def is_stock(self) -> bool:
        return not self.table.variables

    @property
    def competes(self) -> bool:
        """A deployed table that the server does not read is still what the team runs today."""
        is_used = self.use is None or self.use.is_used
        return self.failure is None and (is_used or self.role == "baseline")


def entrants_of(request: BenchRequest) -> list[Entrant]:
    """The baseline, the table, and then the others. No two have the same name."""
    baseline, table, shared = request.baseline, request.table, request.arguments
    entrants = [
        Entrant(baseline.name, "baseline", "baseline", baseline, shared),
        Entrant(table.name, "table", "table", table, shared),
    ]
    for number, own in enumerate(request.against, 1):
        name = shlex.join(without_secrets(own)) or Table().name
        entrants.append(Entrant(name, "against", f"against-{number}", Table(), [*shared, *own]))
    seen: Counter[str] = Counter()
    for entrant in entrants:
        seen[entrant.name] += 1
        entrant.name += f" ({seen[entrant.name]})" if seen[entrant.name] > 1 else ""
    return entrants


class Launcher:
    """Starts every entrant with the same limits and environment, but for its table."""

    def __init__(self, request: BenchRequest, gpus: Mapping[str, str], scratch: Path) -> None:
        self._request, self._scratch = request, scratch
        self.server = server = server_of(request.engine)
        self.ignored = [
            name for name in os.environ if is_table_variable(name, request.engine, server)
        ]
        inherited = {name: value for name, value in os.environ.items() if name not in self.ignored}
        # SGLang warms itself up over HTTP, which must not go to a proxy.
        direct = filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK])
        self._environment = {**inherited, **SHARED_VARIABLES, **gpus, "no_proxy": ",".join(direct)}

        self.largest_batch = max(*request.batches, LEAST_LARGEST_BATCH)
        lengths = [estimated_tokens(text) for text in request.prompts]
        needed = self.largest_batch * (fmean(lengths) + NEW_TOKENS + PAGE_TOKENS) + max(lengths)
        self.cache_tokens = max(round(needed), LEAST_CACHE_TOKENS)

        names_tokenizer = option(request.arguments, server.tokenizer_option) is not None
        self.has_tokenizer = option(request.arguments, NO_TOKENIZER) is None and (
            names_tokenizer or not checkpoint.lacks_tokenizer(request.model)
        )
        self._ports: list[int] = []
        self._starts: Counter[str] = Counter()

    def start(self, entrant: Entrant, cache_bytes: int | None) -> ServerClient:
        """Returns at once. `cache_bytes` is None if the server has the GPUs to itself."""
        arguments = list(entrant.arguments)
        if not self.has_tokenizer and option(arguments, NO_TOKENIZER) is None:
            arguments.append(NO_TOKENIZER)
        self._ports.append(port := free_port(self._ports))
        setup = ServerSetup(
            model=self._request.model,
            arguments=arguments,
            port=port,
            largest_batch=self.largest_batch,
            cache_tokens=self.cache_tokens,
            cache_bytes=cache_bytes,
            name=None if entrant.role == "baseline" and entrant.is_stock else entrant.slot,
            scratch=Path(tempfile.mkdtemp(dir=self._scratch)),
        )
        self._starts[entrant.slot] += 1
        process = ServerProcess(
            f"the server for {entrant.name}",
            self.server.command(setup),
            {**self._environment, **self.server.environment(setup), **entrant.table.variables},
            self._request.logs / f"{entrant.slot}.{self._starts[entrant.slot]}.log",
        )
        key = option(arguments, "--api-key") or os.environ.get(self.server.api_key_variable or "")
        return ServerClient(self.server, process, port, key, self._request.timeout_s)
