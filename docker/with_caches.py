"""The worker image's entry point: runs a command with AITER's builds kept under MOETUNE_CACHE.

AITER trusts any module of the right name, so each image gets a folder of its own. AITER also
looks nowhere else, so that folder starts with links to what the image has built already.
"""

import hashlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path


def cache_variables(package: Path, cache: Path) -> dict[str, str]:
    """Prepares the folder for the AITER in `package`, and gives the variables that name it."""
    jit = package / "jit"
    prebuilt = sorted([*jit.glob("*.so"), *jit.glob("flydsl_cache/**/*.pkl")])
    stamps = [(path, path.stat().st_mtime_ns) for path in (package / "fused_moe.py", *prebuilt)]
    folder = cache / f"aiter-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:12]}"
    for path in prebuilt:
        link = folder / path.relative_to(jit)
        link.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(link):
            link.symlink_to(path)
    return {"AITER_JIT_DIR": str(folder), "FLYDSL_RUNTIME_CACHE_DIR": str(folder / "flydsl_cache")}


if __name__ == "__main__":
    spec, variables = find_spec("aiter"), {}
    if spec and spec.origin and Path(spec.origin).with_name("fused_moe.py").is_file():
        variables = cache_variables(Path(spec.origin).parent, Path(os.environ["MOETUNE_CACHE"]))
    os.execvpe(sys.argv[1], sys.argv[1:], {**variables, **os.environ})
