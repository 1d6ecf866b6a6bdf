"""Launches FlyDSL's compiled functions on the emulator.

FlyDSL compiles for real. Its result is a code object, and a host function in LLVM's dialect that
works out the grid and the arguments. That function is short and straight, and is interpreted here.
"""

import ctypes
import gc
import operator
import os
import re
from contextlib import contextmanager
from unittest import mock

import torch

from tests.support.emulator.kernel import Kernel

_OPERATIONS = {
    **dict.fromkeys(("sext", "zext", "trunc", "ptrtoint", "inttoptr"), int),
    **dict.fromkeys(("udiv", "sdiv"), operator.floordiv),
    **dict.fromkeys(("urem", "srem"), operator.mod),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "select": lambda test, a, b: a if test else b,
}
_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "f32": ctypes.c_float}
_LAUNCH = re.compile(
    r"@kernels::@(?P<name>\w+) blocks in \((?P<grid>.*?)\) threads in \((?P<block>.*?)\)"
    r"(?:.*?dynamic_shared_memory_size (?P<lds>%\w+))?.*?args\((?P<arguments>.*)\)"
)


@contextmanager
def flydsl_on_emulator():
    """A context in which a FlyDSL function is compiled and then emulated."""
    from flydsl._mlir import ir
    from flydsl.compiler.jit_function import JitFunction

    compile_function = JitFunction.__call__

    def call(function, *arguments, **options):
        result = compile_function(function, *arguments, **options)
        if ir.Context.current is None:  # Else it was only inlined into a kernel being compiled.
            (compiled,) = function._mem_cache.values()
            _run_host_function(compiled._ir_text, arguments)
        return result

    with (
        mock.patch.dict(os.environ, COMPILE_ONLY="1"),
        mock.patch.object(JitFunction, "__call__", call),
        mock.patch.object(torch.cuda, "current_stream", return_value=0),
    ):
        yield


def _run_host_function(module, arguments):
    values = {f"%arg{index}": _number(argument) for index, argument in enumerate(arguments)}
    # Tensors arrive as bare addresses, so those that the kernel may touch must be looked for.
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu]
    reachable = [each for each in tensors if each.numel() and each.data_ptr() in values.values()]
    for line in module.split("llvm.func @", 1)[1].splitlines()[1:]:
        if found := re.match(r"\s*(%\w+) = llvm.mlir.constant\((-?\d+|true|false)", line):
            values[found[1]] = int({"true": 1, "false": 0}.get(found[2], found[2]))
        elif found := re.match(r'\s*(%\w+) = llvm\.(\w+) (?:"[su]?(\w\w)" )?(.*?) :', line):
            result, name, comparison, operands = found.groups()
            operation = getattr(operator, comparison) if comparison else _OPERATIONS[name]
            values[result] = operation(*map(values.get, re.findall(r"%\w+", operands)))
        elif found := _LAUNCH.search(line):
            grid, block = (tuple(map(values.get, found[n].split(", "))) for n in ("grid", "block"))
            typed = re.findall(r"(%\w+) : ([^,]+)", found["arguments"])
            packed = [_C_TYPES.get(kind, ctypes.c_void_p)(values[name]) for name, kind in typed]
            kernel = Kernel(_code_object(module), found["name"])
            kernel.launch(grid, block, packed, values.get(found["lds"], 0), reachable)


def _number(argument):
    if hasattr(argument, "pointer"):
        return argument.pointer.value or 0
    return getattr(argument, "value", argument)


def _code_object(module):
    escaped = re.search(r'bin = "((?:[^"\\]|\\.)*)"', module)[1].encode()
    return re.sub(
        rb"\\(\\|[0-9A-F]{2})",
        lambda found: b"\\" if found[1] == b"\\" else bytes.fromhex(found[1].decode()),
        escaped,
    )
