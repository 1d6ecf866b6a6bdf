"""The instructions that load, store and add atomically, in global memory, scratch and LDS."""

import re

import numpy as np

from tests.support.emulator.arithmetic import decode, encode
from tests.support.emulator.wave import (
    HOST,
    LANES,
    M0,
    VGPR,
    Array,
    EmulationError,
    Memory,
    Wave,
    bits,
    signed_bits,
)

WIDTHS = {"BYTE": 1, "SHORT": 2, "DWORD": 4, "DWORDX2": 8, "DWORDX3": 12, "DWORDX4": 16}
ATOMIC = re.compile(
    r"(\w+_ATOMIC|DS)(_PK)?_(?P<sign>[SU]?)(?P<op>ADD|SUB|MAX|MIN)(_RTN)?(_(?P<kind>\w+))?"
)
OPERATIONS: dict[str, np.ufunc] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MAX": np.maximum,
    "MIN": np.minimum,
}


def _width(name: str) -> int:
    if found := re.search(r"_[US]?(BYTE|SHORT|DWORD(X\d)?)(_|$)", name):
        return WIDTHS[found[1]]
    return int(re.findall(r"_[BUI](\d+)", name)[0]) // 8


def _load(memory: Memory, at: Array, room: Array, width: int) -> Array:
    """Reads `[lane, byte]`. A dword that does not fit into its lane's `room` reads as zero."""
    unit = min(width, 4)
    steps = np.arange(0, width, unit)
    fits, data = steps + unit <= room[:, None], np.zeros((64, len(steps), unit), np.uint8)
    data[fits] = memory.data[memory.index((at[:, None] + steps)[fits], unit)]
    return data.reshape(64, width)


def _transfer(
    name: str, wave: Wave, memory: Memory, at: Array, room: Array, data: int, result: int | None
) -> None:
    """A load into `result`, a store of `data`, or an atomic that may return into `result`."""
    if found := ATOMIC.fullmatch(name):
        kind = found["kind"] or ("I32" if found["sign"] == "S" else "U32")
        if kind not in ("F32", "F16", "BF16", "I32", "U32"):
            raise EmulationError("64-bit atomics are not supplied")
        terms, before = decode(wave.read(data), kind), np.zeros((64, 4), np.uint8)
        for lane, index in zip(
            np.flatnonzero(room >= 4), memory.index(at[room >= 4], 4), strict=True
        ):
            before[lane] = memory.data[index]
            after = OPERATIONS[found["op"]](decode(before[None, lane], kind), terms[lane])
            memory.data[index] = encode(after, kind)[0]
        if result is not None:
            wave.write(result, before)
        return
    if not re.search("_(LOAD|STORE|READ|WRITE)2?(ST64)?_(?!FORMAT|ADDTID)", name):
        raise EmulationError("this memory instruction is not supplied")
    width, half = _width(name), 2 * name.endswith("_HI")
    if "STORE" in name or "WRITE" in name:
        unit, stored = min(width, 4), wave.read(data, -(-width // 4)).view(np.uint8)[:, half:]
        for step in range(0, width, unit):
            fits = step + unit <= room
            memory.data[memory.index(at[fits] + step, unit)] = stored[fits, step : step + unit]
        return
    raw = _load(memory, at, room, width)
    if width < 4:
        sign = "i" if re.search("_(SBYTE|SSHORT|I8|I16)", name) else "u"
        raw = raw.view(f"{sign}{width}").astype(np.int32)
    if "D16" in name:  # with ECC, as on every Instinct, the other half is cleared
        raw = (raw & 0xFFFF) << 8 * half
    if "_TR_" in name:  # each 16 lanes transpose what they read
        element = {"B16": np.uint16, "B8": np.uint8}[name.split("_")[-1]]
        raw = raw.view(element).reshape(4, -1, 16).transpose(0, 2, 1)
    assert result is not None
    wave.write(result, raw)


def _into_lds(name: str, wave: Wave, at: Array, room: Array, offset: int) -> None:
    width, active = _width(name), wave.active
    if width < 4:
        raise EmulationError("narrow loads into LDS are not supplied")
    places = int(wave.s[M0] & 0x3FFFF) + offset + LANES * (16 if width > 4 else 4)
    wave.lds.data[wave.lds.index(places[active], width)] = _load(wave.host, at, room, width)[
        active
    ]


def buffer_access(name: str, word: int, wave: Wave) -> None:
    low, high, records, flags = wave.s[4 * bits(word, 48, 5) :][:4].tolist()
    if bits(word, 13, 1) or flags >> 23 & 1:
        raise EmulationError("indexed buffers are not supplied")
    vector = wave.address(VGPR + bits(word, 32, 8)) * bits(word, 12, 1)
    offset = (vector + bits(word, 0, 12)) % 2**32 + int(wave.s[bits(word, 56, 8)])
    at, room = (low | (high & 0xFFFF) << 32) + offset, (records - offset) * wave.active
    if bits(word, 16, 1):
        return _into_lds(name, wave, at, room, bits(word, 0, 12))
    data = VGPR + bits(word, 40, 8) + 256 * bits(word, 55, 1)
    returns = "LOAD" in name or bits(word, 14, 1)
    return _transfer(name, wave, wave.host, at, room, data, data if returns else None)


def global_access(name: str, word: int, wave: Wave) -> None:
    vector, scalar, memory = VGPR + bits(word, 32, 8), bits(word, 48, 7), wave.host
    offset, room = signed_bits(word, 0, 13), 16 * wave.active
    if name.startswith("SCRATCH"):
        at = LANES * wave.scratch_bytes + wave.address(vector) * bits(word, 13, 1)
        at, memory = at + (scalar != 127) * int(wave.s[scalar]), wave.scratch
    elif scalar == 127 or name.startswith("FLAT"):
        at = wave.read(vector, 2).view(np.int64)[:, 0]
    else:
        at = wave.pairs[scalar // 2] + wave.address(vector)
    if "_LDS_" in name:
        return _into_lds(name, wave, at + offset, room, offset)
    bank = VGPR + 256 * bits(word, 55, 1)
    result = bank + bits(word, 56, 8) if "LOAD" in name or bits(word, 16, 1) else None
    return _transfer(name, wave, memory, at + offset, room, bank + bits(word, 40, 8), result)


def scalar_load(name: str, word: int, wave: Wave) -> None:
    at, count = wave.pairs[bits(word, 0, 6)], int(name.partition("DWORDX")[2] or 1)
    at += signed_bits(word, 32, 21) if bits(word, 17, 1) else int(wave.s[bits(word, 32, 7)])
    at += bits(word, 14, 1) * int(wave.s[bits(word, 57, 7)])
    raw = HOST[wave.host.index(np.array([at & ~3]), 4 * count)]
    wave.s[bits(word, 6, 7) :][:count] = raw.view(np.uint32)[0]


def lds_access(name: str, word: int, wave: Wave) -> None:
    bank, offset = VGPR + 256 * bits(word, 25, 1), bits(word, 0, 16)
    at, room = wave.address(VGPR + bits(word, 32, 8)), 16 * wave.active
    first, second, result = (bank + bits(word, low, 8) for low in (40, 48, 56))
    if name == "DS_BPERMUTE_B32":
        wave.write(result, (wave.read(first)[:, 0] * wave.active)[(at + offset) // 4 % 64])
    elif name == "DS_SWIZZLE_B32" and offset < 0xC000:
        masked = (LANES & (offset | 32) & 63 | bits(offset, 5, 5)) ^ bits(offset, 10, 5)
        source = LANES & ~3 | offset >> LANES % 4 * 2 & 3 if offset >> 15 else masked
        wave.write(result, (at.astype(np.uint32) * wave.active)[source])
    elif re.match("DS_(READ|WRITE)2", name):
        width = _width(name)
        for i, data in enumerate((first, second)):
            step = bits(word, 8 * i, 8) * width * (64 if "ST64" in name else 1)
            _transfer(
                name, wave, wave.lds, (at + step) % 2**32, room, data, result + i * width // 4
            )
    else:
        returned = result if "READ" in name or "RTN" in name else None
        _transfer(name, wave, wave.lds, (at + offset) % 2**32, room, first, returned)
