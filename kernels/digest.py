"""A digest of moetune's own kernel source, which results record as part of their software."""

import hashlib
from pathlib import Path

_KERNELS = Path(__file__).parent


def source_version(*patterns: str) -> str:
    """`moetune=DIGEST` of the files under `kernels/` that match the glob patterns."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in _KERNELS.glob(pattern)):
        digest.update(path.read_bytes())
    return f"moetune={digest.hexdigest()[:8]}"
