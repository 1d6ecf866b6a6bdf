"""A server's process: its start, its log, and its end."""

import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from moetune.kernels.engines.common.server import LOOPBACK
from moetune.kernels.errors import MoetuneError
from moetune.tuner.bench import keeper

# Below the ports that the system lends to connections, so that none takes it during a start.
PORTS = range(10_000, 16_000)
TAIL_LINES, LINE_WIDTH = 30, 300
# A GPU's driver may take long to free a large model.
END_PATIENCE_S = 60.0

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ERROR = re.compile(r"\b\w*(?:Error|Exception|error): .*")


class ServerFailed(MoetuneError):
    """A server did not start, died, hung or refused a request. `reason` is the first line."""

    def __init__(self, reason: str, details: str = "") -> None:
        super().__init__(f"{reason}\n{details}".rstrip())
        self.reason = reason


def free_port(taken: Collection[int]) -> int:
    """A port on loopback that nothing holds now, and that no starting server has `taken`."""
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        if port not in taken:
            with suppress(OSError), socket.create_server((LOOPBACK, port)):
                return port
    raise MoetuneError(f"no port from {PORTS.start} to {PORTS.stop - 1} is free on {LOOPBACK}")


class ServerProcess:
    """A command and all that it starts. They end with `stop`, or when this process does."""

    def __init__(
        self, title: str, command: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> None:
        self.title, self._log = title, log
        with log.open("wb") as file:
            self._keeper = subprocess.Popen(
                [sys.executable, keeper.__file__, *command],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.started_at = time.monotonic()

    def log(self) -> str:
        return _COLOURS.sub("", self._log.read_text(errors="replace"))

    def ending(self, wait_s: float = 0) -> str | None:
        """How the server ended, if it has."""
        with suppress(subprocess.TimeoutExpired):
            status = self._keeper.wait(wait_s)
            number = -status if status < 0 else status - 128
            if 0 < number < signal.NSIG:
                return f"was ended by a signal ({signal.strsignal(number)})"
            return f"exited with status {status}"
        return None

    def failure(self, what: str) -> ServerFailed:
        """An error that says `what` the server did, and shows the end of its log."""
        lines = [line for line in self.log().splitlines() if line.strip()]
        earlier, tail = lines[:-TAIL_LINES], lines[-TAIL_LINES:]
        # The cause is often in a worker's traceback, which its parent's pushes out of sight.
        causes = (found[0] for line in earlier if (found := _ERROR.search(line)))
        shown = list(dict.fromkeys(causes))[-3:]
        shown += ["...", *tail] if shown else tail
        details = "".join(f"\n  {line[:LINE_WIDTH]}" for line in shown)
        return ServerFailed(f"{self.title} {what}", f"The end of {self._log}:{details}")

    def begin_to_stop(self) -> None:
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()

    def stop(self) -> None:
        self.begin_to_stop()
        with suppress(subprocess.TimeoutExpired):
            if self._keeper.wait(END_PATIENCE_S) >= 0:
                return
        with suppress(ProcessLookupError):  # The keeper is stuck, or was itself killed.
            os.killpg(self._keeper.pid, signal.SIGKILL)
