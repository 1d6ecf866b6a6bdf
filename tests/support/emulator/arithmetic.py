"""The matrix, conversion and division instructions, which tinygrad lacks or gets wrong."""

import re

import numpy as np
import torch

from tests.support.emulator.wave import VGPR, Array, EmulationError, Wave, bits

SDWA = 249  # the operand code that announces a sub-dword source
_BYTES = torch.arange(256, dtype=torch.uint8)
TABLES = {
    "FP8": _BYTES.view(torch.float8_e4m3fn).double().numpy(),
    "BF8": _BYTES.view(torch.float8_e5m2).double().numpy(),
    "FP4": np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel(),
}
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)
PLAIN = {"F32": np.float32, "F16": np.float16, "I8": np.int8, "I32": np.int32, "U32": np.uint32}
BITS = {"F32": 32, "F16": 16, "BF16": 16, "I8": 8, "FP8": 8, "BF8": 8, "FP4": 4}


def decode(raw: Array, kind: str) -> Array:
    """Each row's packed elements, as doubles."""
    if kind == "BF16":
        raw, kind = raw.view(np.uint16).astype(np.uint32) << 16, "F32"
    if kind in PLAIN:
        return raw.view(PLAIN[kind]).astype(np.float64)
    codes = raw.view(np.uint8)
    if kind == "FP4":
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(raw), -1)
    return TABLES[kind][codes]


def encode(values: Array, kind: str, saturates: bool = False) -> Array:
    """Rounds to the nearest, ties to even, and packs each row into bytes."""
    if kind == "BF16":
        return torch.from_numpy(values).bfloat16().view(torch.uint8).numpy()
    if kind in PLAIN:
        return (
            (values if kind[0] == "F" else values.astype(int)).astype(PLAIN[kind]).view(np.uint8)
        )
    half = len(TABLES[kind]) // 2
    grid = TABLES[kind][:half][np.isfinite(TABLES[kind][:half])]
    if kind != "FP4":  # the next code is infinity or NaN
        values = values.clip(-grid[-1], grid[-1]) if saturates else values
        grid = np.append(grid, 2 * grid[-1] - grid[-2])
    down, up = ((grid[1:] + grid[:-1]).searchsorted(2 * abs(values), s) for s in ("left", "right"))
    codes = np.where(np.isnan(values), half - 1, np.where(down % 2, up, down))
    codes = (codes + half * np.signbit(values)).astype(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4 if kind == "FP4" else codes


def _operand(word: int, i: int, wave: Wave) -> Array:
    """A VOP3 source, after abs and neg."""
    cleared, flipped = (np.uint32(bits(word, low + i, 1) << 31) for low in (8, 61))
    return wave.read(bits(word, 32 + 9 * i, 9)) & ~cleared ^ flipped


def divide(name: str, word: int, wave: Wave) -> None:
    """A division's last step. It does the whole division, as tinygrad's others can lose 2**64."""
    divisor, dividend = (_operand(word, i, wave).view(np.float32) for i in (1, 2))
    wave.write(VGPR + bits(word, 0, 8), dividend / divisor)


def convert(name: str, word: int, wave: Wave) -> None:
    """Converts two values to or from FP8 and FP4, with or without a scale."""
    target, source = name.removesuffix("_E64").split("_")[-2:]
    operands = [_operand(word, i, wave) for i in range(3)]
    scale = E8M0[operands[1 + (source == "F32")] >> 23 & 255] if "SCALE" in name else 1.0
    result = VGPR + bits(word, 0, 8)
    if source in TABLES:
        pair = 2 * bits(word, 11, 2 if source == "FP4" else 1)
        wave.write(result, encode(decode(operands[0], source)[:, pair : pair + 2] * scale, target))
        return
    values = decode(np.hstack(operands[: 1 + (source == "F32")]), source)
    packed, merged = encode(values / scale, target, wave.saturates), wave.read(result).view("u1")
    place = bits(word, 13, 2) if target == "FP4" else 2 * bits(word, 14, 1)
    merged[:, place : place + packed.shape[1]] = packed
    wave.write(result, merged)


def convert_nibble(name: str, word: int, wave: Wave) -> None:
    """A signed 4-bit integer over 16. tinygrad has no values for the table that defines it."""
    source, shift = bits(word, 0, 9), 0
    if source == SDWA:  # It selects one of four bytes, one of two halves, or the dword.
        source, shift = VGPR + bits(word, 32, 8), (0, 8, 16, 24, 0, 16, 0)[bits(word, 48, 3)]
    nibbles = (wave.read(source) >> shift & 15).astype(np.int32)
    wave.write(VGPR + bits(word, 17, 8), (((nibbles ^ 8) - 8) / 16).astype(np.float32))


def matrix(name: str, word: int, wave: Wave) -> None:
    """One-block MFMAs. Sums in doubles, so the last bits differ from the hardware's."""
    total, size, _, depth, *kinds = re.split("[_X]", re.sub("V_MFMA_(SCALE_)?", "", name))
    rows, k = int(size), int(depth)
    scales, word = (word, word >> 64) if "SCALE" in name else (None, word)
    formats = bits(word, 8, 3), bits(word, 61, 3)
    if kinds == ["F8F6F4"]:
        kinds = [("FP8", "BF8", "FP6", "BF6", "FP4")[code] for code in formats]
    elif any(formats):
        raise EmulationError("broadcasts are not supplied")
    if rows == 4 or not BITS.keys() >= set(kinds):
        raise EmulationError("this shape or format is not supplied")
    groups, factors = 64 // rows, []
    for i, kind in enumerate((kinds[0], kinds[-1])):
        code = bits(word, 32 + 9 * i, 9) + 256 * bits(word, 59 + i, 1)
        dwords = k * BITS[kind] // (32 * groups)
        # K runs through the lane groups four dwords at a time.
        held = decode(wave.read(code, dwords), kind).reshape(groups, rows, max(dwords // 4, 1), -1)
        factor = held.transpose(1, 2, 0, 3).reshape(rows, k)
        if scales is not None:
            byte = bits(scales, 11 + i, 1) + 2 * bits(scales, 59 + i, 1)
            code = bits(scales, 32 + 9 * i, 9)
            codes: Array = wave.read(code).view(np.uint8)[:, byte]
            if 240 <= code <= 248:  # a float constant gives its exponent
                codes = wave.read(code)[:, 0] >> 23 & 255
            factor = factor * E8M0[codes].reshape(groups, rows).T.repeat(32, 1)
        factors.append(factor)
    sums = (factors[0] @ factors[1].T).reshape(-1, groups, 4, rows).transpose(1, 3, 0, 2)
    bank, addend = 256 * bits(word, 15, 1), bits(word, 50, 9)
    before = decode(wave.read(addend + bank * (addend >= VGPR), rows * rows // 64), total)
    wave.write(VGPR + bank + bits(word, 0, 8), encode(before + sums.reshape(64, -1), total))
