"""A digest of moetune's own kernel source, which results record as part of their software."""

import hashlib
from pathlib import Path

from moetune.kernels.errors import MoetuneError

DIGEST_PREFIX = "moetune="
# Every backend's kernels take constants and rounding rules from these.
SHARED_SOURCES = ("specs/*.py", "quant/*.py", "reference.py", "shapes.py")

_KERNELS = Path(__file__).parents[1]


def source_version(*patterns: str) -> str:
    """`moetune=DIGEST` of the files under `kernels/` that match the glob patterns."""
    digest = hashlib.sha256()
    for path in source_files(*patterns):
        digest.update(path.read_bytes())
    return f"{DIGEST_PREFIX}{digest.hexdigest()[:8]}"


def source_files(*patterns: str) -> list[Path]:
    """Raises MoetuneError if a pattern matches nothing, since stale trials would be reused."""
    files: set[Path] = set()
    for pattern in patterns:
        if not (matches := list(_KERNELS.glob(pattern))):
            raise MoetuneError(f"no kernel source matches {_KERNELS / pattern}")
        files.update(matches)
    return sorted(files)
