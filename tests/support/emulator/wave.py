"""A wave's registers, and the memory that it may touch."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Step = Callable[["Wave"], None]

LANES = np.arange(64)
# Operand codes, and tinygrad's place for PC. SPARE is a trap register, which kernels leave alone.
VCC, SPARE, M0, EXEC, LITERAL, VGPR, AGPR, PC = 106, 108, 124, 126, 255, 256, 512, 256
CONSTANTS = np.r_[0:65, -1:-17:-1].astype(np.uint32)
FLOAT_CONSTANTS = np.array([0.5, -0.5, 1, -1, 2, -2, 4, -4, 0.5 / np.pi], np.float32)
# This process's whole address space, indexed by address - 1. Printing it would crash.
HOST: Array = np.frombuffer(memoryview((ctypes.c_uint8 * 2**47).from_address(1)), np.uint8)


class EmulationError(RuntimeError):
    """A stray address, an endless loop, or an instruction that cannot be emulated."""


class Memory:
    """A range of bytes, of which only some spans may be touched."""

    def __init__(self, name: str, data: Array, spans: Sequence[tuple[int, int]], first: int = 0):
        self.name, self.data, self.first = name, data, first
        self.starts, self.ends = np.array([(-(2**63), -(2**63)), *sorted(spans)]).T

    @classmethod
    def poisoned(cls, name: str, size: int) -> "Memory":
        return cls(name, np.full(size, 0xFF, np.uint8), [(0, size)])

    def index(self, addresses: Array, width: int) -> Array:
        stray = addresses + width > self.ends[self.starts.searchsorted(addresses, "right") - 1]
        if stray.any():
            raise EmulationError(f"{addresses[stray][0]:#x} is outside {self.name}")
        return addresses[:, None] + np.arange(-self.first, width - self.first)


class Wave:
    """64 lanes' registers, laid out as tinygrad's compiled instructions expect them."""

    def __init__(self, pc: int, host: Memory, lds: Memory, scratch_bytes: int) -> None:
        self.pc, self.host, self.lds, self.scratch_bytes = pc, host, lds, scratch_bytes
        self.scratch = Memory.poisoned("scratch", 64 * scratch_bytes)
        self.s = np.zeros(260, np.uint32)
        self.s[128:209], self.s[240:249] = CONSTANTS, FLOAT_CONSTANTS.view(np.uint32)
        self.pairs = self.s.data.cast("B").cast("Q")
        self.v = np.full((AGPR + 256, 64), 0xFFFFFFFF, np.uint32)  # rows by operand code
        starts = self.s.ctypes.data, self.v[VGPR:].ctypes.data, 0, 0, 0, self.v[AGPR:].ctypes.data
        self.pointers = [ctypes.c_uint64(start) for start in starts]
        self.saturates = self.skips_vectors = False  # MODE.FP16_OVFL and MODE.VSKIP

    @property
    def active(self) -> Array:
        return np.unpackbits(self.s[EXEC : EXEC + 2].view(np.uint8), bitorder="little").view(bool)

    def read(self, code: int, count: int = 1) -> Array:
        """A copy of the values, as `[lane, dword]`."""
        if code >= VGPR:
            return self.v[code : code + count].T.copy()
        return np.full((64, count), self.s[code : code + count] if code < 128 else self.s[code])

    def address(self, code: int) -> Array:
        return self.read(code)[:, 0].astype(np.int64)

    def write(self, code: int, values: Array) -> None:
        dwords = np.ascontiguousarray(values).reshape(64, -1).view(np.uint32).T
        np.copyto(self.v[code : code + len(dwords)], dwords, where=self.active)


def bits(word: int, low: int, width: int) -> int:
    return word >> low & (1 << width) - 1


def signed_bits(word: int, low: int, width: int) -> int:
    return (bits(word, low, width) ^ 1 << width - 1) - (1 << width - 1)
