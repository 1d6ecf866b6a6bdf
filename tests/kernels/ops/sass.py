"""Reads Hopper's machine code, to find races that no run on a quiet GPU would show."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
# These name a register first, but only read it.
_READERS = ("BRX", "CALL", "RET", "WARPSYNC", "NANOSLEEP", "BAR")


class Instruction(NamedTuple):
    address: int
    operation: str
    operands: str


def of(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [Instruction(int(address, 16), *rest) for address, *rest in _LINE.findall(text)]


def register_operand(instruction):
    """The registers of a warpgroup MMA's left operand, which it reads after it has been issued."""
    match = "GMMA" in instruction.operation and re.match(r"R\d+, R(\d+)", instruction.operands)
    return set(range(int(match[1]), int(match[1]) + 4)) if match else set()


def writes_to_operands_in_use(code):
    """The instructions that write a register which a running MMA reads. Each loop runs twice."""
    places = {instruction.address: place for place, instruction in enumerate(code)}
    place, looped, groups, writes = 0, set(), [set()], []
    while place < len(code):
        address, operation, operands = instruction = code[place]
        place += 1
        if "GMMA" in operation:
            groups[-1] |= register_operand(instruction)
            if "gsb0" in operands:
                groups.append(set())
        elif operation.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - _last_number(operands) :]
        elif operation == "BRA":
            if _last_number(operands) < address and address not in looped:
                looped.add(address)
                place = places[_last_number(operands)]
        elif any(group & _written(instruction) for group in groups):
            writes.append(instruction)
    return writes


def _last_number(operands):
    return int(re.findall(r"0x[0-9a-f]+", operands)[-1], 16)


def _written(instruction):
    _, operation, operands = instruction
    match = re.match(r"(?:U?P\w+, )?R(\d+)", operands)
    if not match or operation.startswith(_READERS):
        return set()
    count = 1
    if re.search(r"\.(128|4)\b", operation):
        count = 4
    elif re.search(r"\.(64|2|WIDE)\b|^CS2R$", operation):
        count = 2
    return set(range(int(match[1]), int(match[1]) + count))
