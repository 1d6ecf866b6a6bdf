"""A ROCm machine without a GPU, on which the real AITER of a checkout imports.

`rocminfo` and `hipconfig`, the compiled enums, Triton's driver and the `flydsl` compiler
are stood in for. AITER keeps its device from import, so a process has only one.
"""

import atexit
import os
import re
import shutil
import sys
import tempfile
import types
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

CHECKOUT = Path(os.environ["AITER_DIR"]).resolve() if os.environ.get("AITER_DIR") else None
ARCHITECTURES = {80: "gfx942", 256: "gfx950", 304: "gfx942"}
CU_NUM = int(os.environ.get("PRETEND_CU_NUM", "256"))
GFX = ARCHITECTURES[CU_NUM]

needs_aiter = pytest.mark.skipif(CHECKOUT is None, reason="AITER_DIR names no AITER checkout")

LATER_MARK = "changed-as-in-later-commits"

_PREFIXES = ("aiter", "flydsl", "module_aiter", "file_baton")
_imported = {}


def is_august():
    """Whether this resembles e4048607 and not 856b644b. Only expectations may ask."""
    return CHECKOUT is not None and (CHECKOUT / "aiter/ops/opus").is_dir()


def is_later():
    """Whether this is the copy that `later.py` makes."""
    return CHECKOUT is not None and (CHECKOUT / LATER_MARK).exists()


needs_flydsl = pytest.mark.skipif(
    not (is_august() and not is_later() and find_spec("flydsl") and shutil.which("ld.lld")),
    reason="needs AITER at e4048607 in AITER_DIR, the flydsl package, and ld.lld on PATH",
)


def aiter_variables():
    return {name: os.environ[name] for name in os.environ if name.startswith(("AITER", "GPTOSS"))}


@contextmanager
def rocm_machine(*, real_flydsl=False):
    """Inside, `import aiter` finds the checkout. Afterwards nothing does.

    The real FlyDSL links with the `ld.lld` on PATH. A process cannot change its mind about it.
    """
    import torch._dynamo  # noqa: F401 (it must see Triton's own driver)
    import triton
    from triton.backends.compiler import GPUTarget

    from moetune.kernels.backends.aiter.installed import installed_aiter
    from moetune.kernels.backends.aiter.precompile import without_gpu

    driver = mock.MagicMock()
    driver.get_current_target.return_value = GPUTarget("hip", GFX, 64)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _environment()))
        if not isinstance(triton.language.cdiv, triton.JITFunction):
            os.environ["TRITON_INTERPRET"] = "1"  # as when Triton was imported, or Gluon refuses
        stack.enter_context(mock.patch.object(sys, "path", [str(CHECKOUT), *sys.path]))
        if real_flydsl:
            os.environ.update(_flydsl_environment())
        else:
            stack.enter_context(mock.patch.object(sys, "meta_path", [_Flydsl(), *sys.meta_path]))
        stack.enter_context(mock.patch.object(sys, "dont_write_bytecode", True))
        # With the real FlyDSL, AITER must import as it does in a compiler process.
        absent = mock.patch.object(triton.runtime.driver, "_active", driver)
        stack.enter_context(without_gpu(GFX) if real_flydsl else absent)
        stack.callback(_hide_modules)
        stack.callback(installed_aiter.cache_clear)
        sys.modules.update(_imported or _enum_modules())
        import_module("aiter.jit.core").build_module = _refuse_to_build
        fmoe = import_module("aiter.fused_moe")
        _forget_misnamed_operators()
        yield fmoe


@cache
def _environment():
    scratch = Path(tempfile.mkdtemp(prefix="moetune-rocm-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    (scratch / "bin").mkdir()
    answers = {
        "rocminfo": f"Agent 1\n  Name: {GFX}\n  Device Type: GPU\n  Compute Unit: {CU_NUM}",
        "hipconfig": "7.1.0",
    }
    for tool, answer in answers.items():
        (scratch / "bin" / tool).write_text(f"#!/bin/sh\necho '{answer}'\n")
        (scratch / "bin" / tool).chmod(0o755)
    return {
        "PATH": f"{scratch / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "ROCM_HOME": str(scratch),
        "AITER_JIT_DIR": str(scratch / "jit"),
        "FLYDSL_RUNTIME_CACHE_DIR": str(scratch / "flydsl"),
    }


@cache
def _flydsl_environment():
    """FlyDSL wants a ROCm folder with a linker, and device libraries, which Triton has too."""
    rocm = Path(_environment()["ROCM_HOME"])
    (rocm / "llvm/bin").mkdir(parents=True)
    (rocm / "llvm/bin/ld.lld").symlink_to(shutil.which("ld.lld"))
    (rocm / "amdgcn").mkdir()
    (rocm / "amdgcn/bitcode").symlink_to(
        Path(find_spec("triton").origin).parent / "backends/amd/lib"
    )
    cache_folder = os.environ.get("FLYDSL_TEST_CACHE", rocm / "flydsl")
    return {
        "ROCM_PATH": str(rocm),
        "FLYDSL_GPU_ARCH": GFX,
        "FLYDSL_RUNTIME_CACHE_DIR": str(cache_folder),
    }


def _hide_modules():
    # They are kept, because torch lets their operators be registered only once.
    for name in [name for name in sys.modules if name.startswith(_PREFIXES)]:
        _imported[name] = sys.modules.pop(name)


def _refuse_to_build(name, *args, **kwargs):
    raise AssertionError(f"{name} is compiled code, and nothing stands in for it")


def _forget_misnamed_operators():
    """Older versions register `aiter::aiter::x`, which newer torch fails to free at exit."""
    for name in ("torch_guard", "aiter.jit.utils.torch_guard"):
        defined = getattr(getattr(sys.modules.get(name), "aiter_lib", None), "_op_defs", set())
        defined -= {operator for operator in defined if operator.count("::") > 1}


class _Enum:
    """Like pybind11's, a member never equals a string. That decides which row AITER finds."""

    def __new__(cls, value):
        return next(member for member in cls.__members__.values() if member.value == int(value))

    def __index__(self):
        return self.value

    __hash__ = __index__

    def __str__(self):
        return f"{type(self).__name__}.{self.name}"

    def __repr__(self):
        return f"<{self}: {self.value}>"


def _enum_modules():
    header = re.sub(r"//.*", "", (CHECKOUT / "csrc/include/aiter_enum.h").read_text())
    module = types.ModuleType("module_aiter_core")
    module.__file__ = __file__
    for name, body in re.findall(r"enum class (\w+)[^{]*\{([^}]*)\}", header):
        # AITER skips its signature check for a docstring that starts so.
        enum, value = type(name, (_Enum,), {"__doc__": "Members:", "__members__": {}}), -1
        for label, explicit in re.findall(r"(\w+)\s*(?:=\s*(-?\d+))?\s*(?:,|$)", body):
            member = enum.__members__[label] = object.__new__(enum)
            member.name, member.value = label, (value := int(explicit or value + 1))
            setattr(enum, label, member)
        setattr(module, name, enum)
    return dict.fromkeys(("module_aiter_enum", "module_aiter_core"), module)


class _Absorbing(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Inert

    def __call__(cls, *args, **kwargs):
        return _Inert

    __getitem__ = __or__ = __ror__ = __call__

    def __iter__(cls):
        return iter(())


class _Inert(metaclass=_Absorbing):
    """Whatever is done with it gives it back."""


class _Flydsl:
    """Imports any `flydsl` module as an inert one, which leaves AITER's registries real."""

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "flydsl" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        pin = re.search(r"flydsl==(\S+)", (CHECKOUT / "requirements.txt").read_text())
        module.__version__ = pin[1] if pin else "0.3.1"
        module.get_rocm_arch = lambda: GFX
        module.SMEM_CAPACITY_MAP = {"gfx942": 65536, "gfx950": 163840, "gfx1250": 327680}
        module.__getattr__ = lambda name: getattr(_Inert, name)
