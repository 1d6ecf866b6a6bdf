"""Databases that earlier versions wrote, with what those versions printed of them."""

import gzip
from pathlib import Path

FIRST_RELEASE = Path(__file__).parents[1] / "data/releases/3b2f505"
WITH_LABELS = FIRST_RELEASE.with_name("954a2c9")


def unpack(path, release=FIRST_RELEASE):
    path.write_bytes(gzip.decompress((release / "moetune.db.gz").read_bytes()))
    return path
