"""Loads a code object, and runs its workgroups one after another."""

import ctypes
import re
import struct
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch

from tests.support.emulator.instructions import decoded, step_for
from tests.support.emulator.wave import EXEC, HOST, VGPR, EmulationError, Memory, Step, Wave, bits

Size = tuple[int, int, int]

ARCHITECTURES = {b"\x4c": "gfx942", b"\x4f": "gfx950"}  # by the ELF header's flags
MOST_STEPS = 5_000_000  # of one wave between two barriers

executed: Counter[str] = Counter()  # wave instructions so far, by name


class Kernel:
    """One kernel of a code object (`.hsaco` or `.co`); `name` is needed if it holds several."""

    def __init__(self, binary: bytes, name: str = "") -> None:
        if binary[:4] != b"\x7fELF" or binary[48:49] not in ARCHITECTURES:
            raise EmulationError("this is no code object for gfx942 or gfx950")
        self.arch = ARCHITECTURES[binary[48:49]]
        table, _, _, _, _, stride, count = struct.unpack_from("<QIHHHHH", binary, 40)
        sections = [
            struct.unpack_from("<IIQQQQI", binary, table + i * stride) for i in range(count)
        ]
        self.image = np.zeros(max(s[3] + s[5] for s in sections) + 16, np.uint8)
        found = {}
        for _, kind, flags, address, offset, size, link in sections:
            content = binary[offset : offset + size]
            if flags & 2 and kind != 8:  # loaded, and not just zeros
                self.image[address : address + size] = np.frombuffer(content, np.uint8)
            if kind == 11:  # dynamic symbols
                for label, value in struct.iter_unpack("<I4xQ8x", content):
                    start = sections[link][4] + label
                    symbol = binary[start : binary.index(0, start)].decode()
                    if symbol.endswith(".kd") and name in ("", symbol[:-3]):
                        found[symbol[:-3]] = value
        if len(found) != 1:
            raise EmulationError(f"{name!r} matches {len(found)} kernels")
        self.name, descriptor = found.popitem()
        fields = struct.unpack_from("<III4xq28xIHH", self.image.data, descriptor)
        self.lds_bytes, self.scratch_bytes, self.argument_bytes, entry = fields[:4]
        self.resources, self.properties, self.preload = fields[4:]
        self.origin = self.image.ctypes.data
        # Firmware that preloads arguments skips the prologue that would load them.
        self.entry = self.origin + descriptor + entry + (256 if self.preload & 127 else 0)
        self._steps: dict[int, tuple[str, int, Step]] = {}

    def launch(
        self,
        grid: Size,
        block: Size,
        arguments: Sequence[Any],
        lds_bytes: int = 0,
        reachable: Sequence[torch.Tensor] = (),
    ) -> None:
        """`arguments` are CPU tensors and ctypes values. `grid` counts workgroups.

        The kernel may touch only the storage of those tensors, and of the `reachable` ones.
        """
        packed, tensors = b"", list(reachable)
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                tensors.append(argument)
                argument = ctypes.c_void_p(argument.data_ptr())
            packed += bytes(-len(packed) % ctypes.alignment(argument)) + bytes(argument)
        packed += bytes(-len(packed) % 8) + struct.pack("<3I3H", *grid, *block)  # hidden arguments
        kernargs = np.frombuffer(packed + bytes(self.argument_bytes + 64), np.uint8)
        sizes = [count * size for count, size in zip(grid, block, strict=True)]
        packet = np.frombuffer(struct.pack("<4x3H2x3I40x", *block, *sizes), np.uint8)
        spans = {(a.ctypes.data, a.nbytes) for a in (self.image, kernargs, packet)}
        spans |= {(s.data_ptr(), s.nbytes()) for s in (t.untyped_storage() for t in tensors)}
        host = Memory("every tensor", HOST, [(at, at + size) for at, size in spans], first=1)

        offered = [(0, 16), (packet.ctypes.data, 8), (0, 8), (kernargs.ctypes.data, 8), (0, 8)]
        offered += [(0, 8), (self.scratch_bytes, 4)]
        chosen = (pair for bit, pair in enumerate(offered) if self.properties >> bit & 1)
        user = b"".join(value.to_bytes(size, "little") for value, size in chosen)
        user += packed[4 * (self.preload >> 7) :][: 4 * (self.preload & 127)]
        user = user.ljust(4 * bits(self.resources, 1, 5), b"\0")
        z, y, x = np.indices(block[::-1]).reshape(3, -1)
        threads = x | y << 10 | z << 20
        for group in product(*map(range, grid[::-1])):
            ids = [n for axis, n in enumerate(group[::-1]) if self.resources >> 7 + axis & 1]
            scalars = [*np.frombuffer(user, np.uint32), *ids]
            lds, waves = Memory.poisoned("LDS", self.lds_bytes + lds_bytes), []
            for lanes in np.split(threads, range(64, len(threads), 64)):
                waves.append(wave := Wave(self.entry, host, lds, self.scratch_bytes))
                wave.s[: len(scalars)], wave.v[VGPR, : len(lanes)] = scalars, lanes
                wave.pairs[EXEC // 2] = (1 << len(lanes)) - 1
            with np.errstate(all="ignore"):
                while waves:
                    waves = [wave for wave in waves if self._reaches_barrier(wave)]

    def _reaches_barrier(self, wave: Wave) -> bool:
        """Runs the wave until it waits or ends."""
        for _ in range(MOST_STEPS):
            pc = wave.pc - self.origin
            try:
                name, size, step = self._steps.get(pc) or self._prepare(pc)
                wave.pc += size
                if not wave.skips_vectors or name.startswith("S_"):
                    step(wave)
            except Exception as error:
                raise EmulationError(f"{self.name} at {pc:#x}: {error}") from error
            executed[name] += 1
            if name in ("S_BARRIER", "S_ENDPGM"):
                return name == "S_BARRIER"
        raise EmulationError(f"{self.name} loops without end near {pc:#x}")

    def _prepare(self, pc: int) -> tuple[str, int, Step]:
        inst = decoded(word := int.from_bytes(self.image.data[pc : pc + 16], "little"))
        size = inst.size()
        if self.arch == "gfx942" and re.search("FP8|BF8", inst.op.name):
            raise EmulationError("gfx942's own FP8 formats are not supplied")
        self._steps[pc] = inst.op.name, size, step_for(word % 256**size, size)
        return self._steps[pc]
