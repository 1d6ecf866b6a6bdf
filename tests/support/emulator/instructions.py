"""Turns an instruction into a function on a wave: one of ours, or else tinygrad's."""

import ctypes
import os
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np

from tests.support.emulator.arithmetic import convert, convert_nibble, divide, matrix
from tests.support.emulator.memory import buffer_access, global_access, lds_access, scalar_load
from tests.support.emulator.wave import (
    EXEC,
    LANES,
    LITERAL,
    PC,
    SPARE,
    VCC,
    VGPR,
    Array,
    EmulationError,
    Step,
    Wave,
    bits,
)


@cache
def _tinygrad() -> ModuleType:
    if "TINYGRAD_CHECKOUT" not in os.environ:
        raise EmulationError("set TINYGRAD_CHECKOUT; this package's docstring says how")
    with patch.object(sys, "path", [os.environ["TINYGRAD_CHECKOUT"], *sys.path]):
        return import_module("test.mockgpu.amd.emu")


def _swap_rows(name: str, word: int, wave: Wave) -> None:
    span = 16 if "16" in name else 32
    codes = (bits(word, 0, 8), word >> 32) if name.endswith("E64") else (bits(word, 17, 8), word)
    first, second = VGPR + codes[0], codes[1] & 511
    a, b, upper = wave.read(first), wave.read(second), (LANES & span > 0)[:, None]
    wave.write(first, np.where(upper, b[LANES ^ span], a))
    wave.write(second, np.where(upper, b, a[LANES ^ span]))


def _dpp_sources(control: int) -> Array:
    """The lane that each lane reads, or -1."""
    row, place, count = LANES & ~15, LANES & 15, control & 15
    if control < 0x100:
        return LANES & ~3 | control >> LANES % 4 * 2 & 3
    by_row = {
        0x100: np.where(place + count < 16, LANES + count, -1),
        0x110: np.where(place >= count, LANES - count, -1),
        0x120: row + (place - count) % 16,
        0x150: row + count,
    }
    others = {
        0x138: LANES - 1,
        0x140: LANES ^ 15,
        0x141: LANES ^ 7,
        0x142: row - 1,
        0x143: np.where(LANES >= 32, 31, -1),
    }
    return by_row[control & ~15] if control & ~15 in by_row else others[control]


def _dpp(word: int) -> Step:
    """Shuffles into a spare register, and has tinygrad do the plain instruction."""
    if bits(word, 52, 4):
        raise EmulationError("DPP with neg or abs is not supplied")
    used = {bits(word, 17, 8), bits(word, 9, 8)}
    spare, sources = VGPR + min({0, 1, 2} - used), _dpp_sources(bits(word, 40, 9))
    enabled = word >> 60 & 15, word >> 56 & 15
    enabled_lanes = (enabled[0] >> LANES // 16 & enabled[1] >> LANES // 4 % 4 & 1).astype(bool)
    plain = step_for(word & 0xFFFFFE00 | spare, 4)

    def step(wave: Wave) -> None:
        active, mask, kept = wave.active, wave.pairs[EXEC // 2], wave.v[spare].copy()
        valid = (sources >= 0) & active[sources]
        wave.v[spare] = wave.v[VGPR + bits(word, 32, 8)][sources] * valid
        writes = active & enabled_lanes & (valid | bool(bits(word, 51, 1)))
        wave.s[EXEC : EXEC + 2] = np.packbits(writes, bitorder="little").view(np.uint32)
        plain(wave)
        wave.pairs[EXEC // 2], wave.v[spare] = mask, kept

    return step


def _signed_sdwa(name: str, word: int) -> Step:
    """Applies abs and neg in spare registers, and has tinygrad do the instruction without them."""
    if bits(word, 55, 1) or bits(word, 63, 1):
        raise EmulationError("SDWA with abs or neg, and a scalar source, is not supplied")
    sign = np.uint32(0x80008000 if name.removesuffix("_E32").endswith("F16") else 0x80000000)
    free = sorted({0, 1, 2, 3, 4} - {bits(word, low, 8) for low in (9, 17, 32)})
    # Each source's register field, its neg bit, which abs follows, and its spare register.
    sources = [s for s in zip((32, 9), (52, 60), free, strict=False) if bits(word, s[1], 2)]
    plain_word = word & ~(3 << 52 | 3 << 60)
    for field, _, spare in sources:
        plain_word = plain_word & ~(255 << field) | spare << field
    plain, spares = step_for(plain_word, 8), [VGPR + spare for *_, spare in sources]

    def step(wave: Wave) -> None:
        kept = wave.v[spares]
        for field, neg, spare in sources:
            value = wave.v[VGPR + bits(word, field, 8)] & ~(sign * bits(word, neg + 1, 1))
            wave.v[VGPR + spare] = value ^ sign * bits(word, neg, 1)
        plain(wave)
        wave.v[spares] = kept

    return step


def _set_mode(name: str, word: int, wave: Wave) -> None:
    if name == "S_SETVSKIP":
        wave.skips_vectors = bool(wave.s[word & 255] >> wave.s[word >> 8 & 255] % 32 & 1)
    elif bits(word, 0, 16) == 1 | 23 << 6:
        wave.saturates = bool(word >> 32 & 1)
    else:
        raise EmulationError("of the hardware registers, only MODE.FP16_OVFL can be set")


def _far_jump(name: str, word: int, wave: Wave) -> None:
    if name == "S_GETPC_B64":
        wave.pairs[bits(word, 16, 7) // 2] = wave.pc
    else:
        wave.pc = wave.pairs[bits(word, 0, 8) // 2]


SUPPLIED: dict[str, Callable[[str, int, Wave], None]] = {
    r"S_(NOP|WAITCNT|SETPRIO|SLEEP|BARRIER|ENDPGM)$|BUFFER_(WBL2|INV)|V_NOP": lambda *_: None,
    r"S_SETREG_IMM32|S_SETVSKIP": _set_mode,
    r"S_[GS]ETPC_B64": _far_jump,
    r"S_LOAD_": scalar_load,
    r"BUFFER_": buffer_access,
    r"(GLOBAL|FLAT|SCRATCH)_": global_access,
    r"DS_": lds_access,
    r"V_MFMA_": matrix,
    r"V_DIV_FIXUP_F32": divide,
    r"V_CVT_OFF_F32_I4_E32": convert_nibble,
    r"V_PERMLANE\d+_SWAP": _swap_rows,
    r"V_CVT_(SCALEF32_PK_\w*(FP8|BF8|FP4)|PK_(FP8|BF8)_F32)": convert,
}


def decoded(word: int) -> Any:
    if bits(word, 16, 16) != 0xD3AC:  # or tinygrad takes what precedes an MFMA for its scales
        word %= 2**64
    return _tinygrad().decode_inst(word.to_bytes(32, "little"), "cdna")


def _native(word: int, size: int) -> Step:
    """tinygrad's compiled instruction, which reads its operand fields from where PC points."""
    code = ctypes.create_string_buffer(word.to_bytes(32, "little"))
    (program, runtime), _ = _tinygrad()._decode_at(ctypes.addressof(code), "cdna")
    slots, function = program.arg.globals, runtime.fxn

    def step(wave: Wave) -> None:
        start = wave.pairs[PC // 2] = ctypes.addressof(code)
        function(*[wave.pointers[slot] for slot in slots])
        wave.pc += wave.pairs[PC // 2] - start - size

    return step


def _widened(form: str, word: int) -> Step:
    """Re-encodes as VOP3, since in short forms tinygrad takes v128 and up for half registers."""
    first, second, result = bits(word, 0, 9), VGPR + bits(word, 9, 8), bits(word, 17, 8)
    if form.startswith("VOP1"):
        opcode, second = 0x140 + bits(word, 9, 8), 0
    elif form.startswith("VOP2"):
        opcode = 0x100 + bits(word, 25, 6)
    else:
        opcode, result = result, VCC
    first = SPARE if first == LITERAL else first
    wide = _native(0xD0000000 | opcode << 16 | result | first << 32 | second << 41, 8)

    def step(wave: Wave) -> None:
        wave.s[SPARE] = word >> 32
        wide(wave)

    return step


@cache
def step_for(word: int, size: int) -> Step:
    inst = decoded(word)
    name, form = inst.op.name, type(inst).__name__
    for pattern, function in SUPPLIED.items():
        if re.match(pattern, name):
            return partial(function, name, word)
    # tinygrad would silently skip these, or their modifiers.
    ignored = ["omod"] * ("BITOP3" not in name)
    if "SDWA" in form:
        if bits(word, 52, 2) or bits(word, 60, 2):
            return _signed_sdwa(name, word)
        ignored += ["clmp"]
    is_unknown = "BRANCH" not in name if form == "SOPP" else re.search("PC_B64|[GS]ETREG", name)
    if is_unknown or any(getattr(inst, modifier, 0) for modifier in ignored):
        raise EmulationError(f"{inst!r} is not supplied")
    if "DPP" in form:
        return _dpp(word)
    if re.fullmatch("VOP[12C](_LIT)?", form) and 16 in inst.canonical_op_bits.values():
        return _widened(form, word)
    return _native(word, size)
