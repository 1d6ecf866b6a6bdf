"""Backends as another package would add them. They measure on the simulated GPUs."""

import json
import re
from dataclasses import dataclass

from moetune.kernels.backends.formats import Export, Format
from moetune.kernels.backends.logs import LogLines
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import TableRow


class PlainDialect(Dialect):
    """Says nothing of its files, so its winners go in a plain CSV."""

    name = "plain"
    runner_path = "tests.tuner.simulated.backend:SimulatedRunner"
    quants = ("bf16",)


@dataclass
class RocketTable:
    source: str
    entries: list

    def tuned_rows(self):
        return [self._row(line, *entry) for line, entry in enumerate(self.entries, 1)], []

    def _row(self, line, sizes, kernel):
        candidate = Candidate(kernel, block_m=16)
        cells = {"entry": json.dumps([sizes, kernel])}
        return TableRow(MoeShape(*sizes), candidate, "sim", 8, None, line, cells, "rocket")


class RocketFormat(Format):
    name = "rocket"
    file_name = "rocket.json"
    install = "Rocket reads it: export ROCKET_TABLE={path}"
    imports = True

    def write(self, request):
        rows = [*request.winners, *(row for table in request.imports for row in table)]
        entries = [[list(row.shape.sizes().values()), row.candidate.kernel_name1] for row in rows]
        return Export({self.file_name: json.dumps({"rocket": entries}).encode()}, self.install)

    def recognises(self, file):
        return file.content[:9] in ('{"rocket"', b'{"rocket"')

    def read(self, file):
        return RocketTable(file.name, json.loads(file.content)["rocket"])


class RocketLines(LogLines):
    example = "Rocket's `untuned`"
    pattern = re.compile(rb"rocket: untuned (\d+)x(\d+)x(\d+)x(\d+)x(\d+)")

    def occur_in(self, text):
        return bool(self.pattern.search(text))

    def read(self, log, text, end, lines_before):
        for sizes in self.pattern.findall(text):
            log.misses[(), MoeShape(*map(int, sizes))] = None


class RocketDialect(PlainDialect):
    name = "rocket"
    environment = ("ROCKET_",)

    def formats(self):
        return [RocketFormat()]

    def log_lines(self):
        return RocketLines()


PLAIN, ROCKET = PlainDialect(), RocketDialect()
