"""The AITER that is installed: its modules, its version, and the table that it reads.

AITER changes weekly. A name that every call needs is in `_REQUIRED`, and an AITER without it is
refused. Any other is read through `Aiter.find`, which says what is missing.
"""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, cached_property
from importlib import import_module, metadata, util
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from moetune.kernels.backends.aiter import keys, limits
from moetune.kernels.backends.aiter.locate import require_aiter
from moetune.kernels.errors import BackendUnavailable, InputError
from moetune.kernels.shapes import SWIGLU, MoeShape

CK_LISTS = "ck_gemm_moe_2stages_codegen/gemm_moe_ck2stages_common.py"
FLYDSL_LISTS = "aiter.ops.flydsl.moe_kernels"
_FLYDSL_SWITCHES = "ops/flydsl/moe_common.py"
_KEY_VARIABLES = (keys.FP4_BOUND, keys.FP8_BOUND, *keys.SITUV2_SWITCHES.values())
_REQUIRED = {
    "aiter.fused_moe": (
        "fused_moe",
        "fused_moe_2stages",
        "moe_sorting",
        "cfg_2stages",
        "get_2stage_cfgs.cache_clear",
        "MOEMetadata",
        "get_padded_M",
        "get_cu_num",
        "get_gfx",
        "AITER_CONFIGS.get_config_file.cache_clear",
    ),
    "aiter": (
        "ActivationType",
        "QuantType",
        "dtypes.fp8_e8m0",
        "dtype2str_dict",
        "get_torch_quant",
    ),
    "aiter.jit.core": ("AITER_CSRC_DIR", "get_asm_dir", "build_module"),
    "aiter.ops.shuffle": ("shuffle_weight", "shuffle_weight_a16w4", "shuffle_scale_a16w4"),
    "aiter.utility.fp4_utils": ("e8m0_shuffle", "e8m0_to_f32", "mxfp4_to_f32"),
}
# Each sorter as the module switches that select it, under every name that they have had.
_SORTER_SWITCHES = {
    "ck": "_USE_CK_MOE_SORTING",
    "opus": "_USE_OPUS_MOE_SORTING",
    "flydsl": "_USE_FLYDSL_MOE_SORTING",
}


class Lacking(InputError):
    """The installed AITER lacks a module, a file or a name."""


@cache
def installed_aiter() -> "Aiter":
    """Imports AITER. Raises BackendUnavailable, naming what is missing."""
    package = require_aiter()
    try:
        modules = {name: import_module(name) for name in _REQUIRED}
    except Exception as error:  # Importing runs rocminfo and hipcc, and fails in many ways.
        reason = f"AITER in {package} fails to import: {type(error).__name__}: {error}"
        raise BackendUnavailable(reason) from error
    missing = [
        f"{name}.{path}"
        for name, paths in _REQUIRED.items()
        for path in paths
        if not _has(modules[name], path)
    ]
    if missing:
        raise BackendUnavailable(f"AITER in {package} lacks {', '.join(missing)}")
    return Aiter(package)


class Aiter:
    """An imported AITER. `root`, `fmoe` and `core` are `aiter`, its `fused_moe` and its JIT."""

    def __init__(self, package: Path) -> None:
        self.package = package
        self.root: Any = import_module("aiter")
        self.fmoe: Any = import_module("aiter.fused_moe")
        self.core: Any = import_module("aiter.jit.core")
        self.stock_dispatcher = self.fmoe.get_2stage_cfgs
        self.gfx: str = getattr(self.fmoe, "get_gfx_runtime", self.fmoe.get_gfx)()
        self.cu_num: int = self.fmoe.get_cu_num()
        self.call_arguments = inspect.signature(self.fmoe.fused_moe).parameters.keys()

    def find(self, module: str, name: str) -> Any:
        """A name of a module, or of a `.py` file in AITER's `csrc` folder. Raises Lacking."""
        try:
            owner = self.source_module(module) if module.endswith(".py") else import_module(module)
        except Exception as error:  # Importing a kernel module runs its code generators.
            raise Lacking(f"{module} fails to import: {type(error).__name__}: {error}") from error
        if not _has(owner, name):
            raise Lacking(f"this AITER has no {name} in {module}")
        return getattr(owner, name)

    def has(self, module: str, name: str) -> bool:
        try:
            self.find(module, name)
        except Lacking:
            return False
        return True

    def member(self, spelling: str) -> Any:
        """The enum member that a cell such as `QuantType.No` names."""
        if not _has(self.root, spelling):
            raise InputError(f"this AITER has no {spelling}")
        return attrgetter(spelling)(self.root)

    @cached_property
    def flydsl(self) -> Any:
        """The registry of FlyDSL kernels, or None where it or the compiler does not import."""
        imports = self.has("flydsl", "__version__") and self.has(FLYDSL_LISTS, "__file__")
        return import_module(FLYDSL_LISTS) if imports else None

    @cached_property
    def flydsl_retiles(self) -> bool:
        """Whether a FlyDSL stage 2 can run tiles smaller than block_m."""
        name = next(iter(self.flydsl.get_flydsl_stage2_kernels("fp4", "fp4", "bf16")))
        return self.flydsl.get_flydsl_kernel_params(f"{name}_sbm128") is not None

    @cached_property
    def flydsl_stage2_drops_nt(self) -> bool:
        """Whether stage 2 on quantised activations accepts its cache policy and discards it."""
        builder = self.package / "ops/flydsl/kernels/mixed_moe_gemm_2stage_common.py"
        return builder.is_file() and "del b_nt" in builder.read_text(encoding="utf-8")

    def source_module(self, relative: str) -> Any:
        """A Python file of AITER's `csrc` folder, or None. It lies outside the package."""
        path = Path(self.core.AITER_CSRC_DIR, relative)
        return load_file(f"aiter_csrc_{path.stem}", path) if path.is_file() else None

    def interleaves_gate(self, shape: MoeShape) -> bool:
        """Whether MX weights alternate gate and up rows. Older versions do under SwiGLU alone."""
        if not shape.format.microscaled:
            return False
        if "gate_mode" in self.call_arguments:
            return shape.gate_mode == "interleave"
        return shape.act_type == SWIGLU

    def quantises_mxfp4_in_triton(self, token: int) -> bool:
        """Whether a batch gets the Triton quantiser, as small ones do in older versions."""
        quantiser = getattr(self.fmoe, "fused_dynamic_mxfp4_quant_moe_sort", None)
        return token <= 1024 and ".triton." in getattr(quantiser, "__module__", "")

    @property
    def layer_function(self) -> str:
        """The innermost function of `aiter.fused_moe` that spans a whole call."""
        return "_fused_moe_impl" if hasattr(self.fmoe, "_fused_moe_impl") else "fused_moe_"

    def sorter_switches(self, sorter: str) -> dict[str, bool]:
        """The values of `aiter.fused_moe`'s switches under which `sorter` runs."""
        switches = {n: s for n, s in _SORTER_SWITCHES.items() if hasattr(self.fmoe, s)}
        usable = {"ck", "opus"} if switches else set()
        usable |= {"flydsl"} if "flydsl" in switches and self.flydsl else set()
        if sorter not in usable:
            choices = ", ".join(sorted(usable)) or "none to choose from"
            raise InputError(f"this AITER has no sorter {sorter!r}; it has {choices}", "sorter")
        return {switch: name == sorter for name, switch in switches.items()}

    def software(self) -> str:
        """AITER's and FlyDSL's versions, then the set variables that its MoE code reads."""
        modules = filter(None, (self.fmoe, self.flydsl))
        source = "".join(Path(module.__file__).read_text(encoding="utf-8") for module in modules)
        # A checkout keeps its version number from commit to commit, but not its kernel names.
        ck_lists = Path(self.core.AITER_CSRC_DIR, CK_LISTS).read_bytes()
        digest = hashlib.sha256(source.encode() + ck_lists).hexdigest()[:8]
        versions = (each.version for each in metadata.distributions(name="amd-aiter"))
        words = [f"aiter={next(versions, None) or 'source'}@{digest}"]
        if self.flydsl:
            words.append(f"flydsl={import_module('flydsl').__version__}")
        if (switches := self.package / _FLYDSL_SWITCHES).is_file():
            source += switches.read_text(encoding="utf-8")
        read = set(re.findall(r'environ\.get\(\s*"([A-Z0-9_]+)"', source)) - {*_KEY_VARIABLES}
        for name in sorted(read & os.environ.keys()):
            words.append(f"{name}={''.join(os.environ[name].split())}")
        return " ".join(words)

    @contextmanager
    def table(self, path: Path, limit_path: Path | None = None) -> Iterator[None]:
        """Makes AITER read `path` in place of its own tables, with its own parser.

        `limit_path` replaces its table for clamped SiLU, whose rows outrank all others.
        """
        paths = {keys.TABLE_VARIABLE: path, limits.VARIABLE: limit_path}
        try:
            with environment({name: str(each) for name, each in paths.items() if each}):
                self.forget_table()
                yield
        finally:
            self.forget_table()

    def forget_table(self) -> None:
        self.fmoe.cfg_2stages = None
        getattr(self.fmoe, "cfg_2stages_by_limit_tag", {}).clear()
        self.stock_dispatcher.cache_clear()
        self.fmoe.AITER_CONFIGS.get_config_file.cache_clear()

    def forget_tensors(self) -> None:
        """Empties the caches in which some versions keep tensors alive.

        A scratch buffer would hand one kernel's results to the next, which may not write them.
        """
        getattr(self.fmoe, "_STAGE2_SCRATCH", {}).clear()
        if _has(self.fmoe, "_mxfp4_scale_u8.cache_clear"):
            self.fmoe._mxfp4_scale_u8.cache_clear()

    @contextmanager
    def keyed_as(self, shape: MoeShape) -> Iterator[None]:
        """Makes `fused_moe` derive the shape's own `q_dtype_a`, at any token count."""
        wanted = dict.fromkeys(keys.SITUV2_SWITCHES.values(), "0") | keys.variables(shape)
        with ExitStack() as stack:
            stack.enter_context(environment(wanted))
            if keys.FP4_BOUND in wanted and hasattr(self.fmoe, "_SWIGLU_MXFP4_BF16_BOUND"):
                bound = int(wanted[keys.FP4_BOUND])  # AITER reads this one only at import.
                stack.enter_context(patch.object(self.fmoe, "_SWIGLU_MXFP4_BF16_BOUND", bound))
            yield

    def wrapped(self, name: str, wrap: Callable[[Any], Any]) -> AbstractContextManager[Any]:
        """Replaces a function of `aiter.fused_moe` with `wrap` of it."""
        return patch.object(self.fmoe, name, wrap(getattr(self.fmoe, name)))


def load_file(name: str, path: Path) -> ModuleType:
    """Imports a Python file under `name`, once."""
    if name not in sys.modules:
        spec = util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ImportError(f"{path} is no Python module")
        sys.modules[name] = module = util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return sys.modules[name]


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables until the context ends."""
    # Not patch.dict, which on leaving would also undo what others have set meanwhile.
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _has(owner: object, path: str) -> bool:
    try:
        attrgetter(path)(owner)
    except AttributeError:
        return False
    return True
