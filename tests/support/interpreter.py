"""Mends Triton's interpreter, which as shipped miscomputes bf16 and FP8 without a word."""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}


def widen(handle):
    dtype = NARROW.get(handle.dtype.scalar.name)
    if dtype is None:
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(dtype)
    return TensorHandle(values.float().numpy(), tl.float32)


def convert(handle, target):
    target, values = target.scalar, widen(handle).data
    dtype = NARROW.get(target.name)
    if dtype is None:
        return TensorHandle(values.astype(interpreter._get_np_dtype(target)), target)
    values = torch.from_numpy(np.array(values, dtype=np.float32))
    if dtype.itemsize == 1:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    bits = torch.uint16 if dtype.itemsize == 2 else torch.uint8
    return TensorHandle(values.to(dtype).view(bits).numpy(), target)


def repair():
    builder = InterpreterBuilder
    binary_op, dot, atomic = builder.binary_op, builder.create_dot, builder.create_atomic_rmw
    load, patch_tensor = builder.create_masked_load, interpreter._patch_lang_tensor
    # Triton 3.9 takes one cache hint where earlier versions take two.
    hints = [None] * (load.__code__.co_argcount - 5)

    def bf16_binary_op(self, a, b, op):
        if a.dtype.scalar.name != "bf16":
            return binary_op(self, a, b, op)
        result = binary_op(self, widen(a), widen(b), op)
        return result if result.data.dtype == bool else convert(result, a.dtype)

    def bf16_atomic_add(self, op, pointers, values, mask, *ordering):
        if values.dtype.scalar.name != "bf16":
            return atomic(self, op, pointers, values, mask, *ordering)
        before = self.create_masked_load(pointers, mask, None, *hints, False)
        self.create_masked_store(pointers, self.create_fadd(before, values), mask, *hints)
        return before

    def load_with_boolean_mask(self, pointers, mask, *rest, **named):
        # A comparison of scalars is broadcast as integers, which Triton 3.9 refuses as a mask.
        return load(
            self, pointers, TensorHandle(np.asarray(mask.data, bool), tl.int1), *rest, **named
        )

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.binary_op = bf16_binary_op
    builder.create_atomic_rmw = bf16_atomic_add
    builder.create_masked_load = load_with_boolean_mask
    builder.cast_impl = lambda self, source, target: convert(source, target)
    builder.create_fp_to_fp = lambda self, source, target, rounding: convert(source, target)
    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    builder.get_bf16 = lambda self, value: convert(
        TensorHandle(np.array([value], np.float32), tl.float32), tl.bfloat16
    )
    interpreter._patch_lang_tensor = patch_with_index


def speed_up():
    """Drops two kinds of work that change no result, and take over half the interpreter's time."""
    # It tests each integer operation for overflow, and then discards the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the language at each call of a device function. Once a launch is enough.
    patch_lang, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(fn):
        if fn.__module__ in patched_modules:
            return None
        patched_modules.add(fn.__module__)
        return patch_lang(fn)

    def launch_afresh(self, *arguments, **options):
        patched_modules.clear()
        return launch(self, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
