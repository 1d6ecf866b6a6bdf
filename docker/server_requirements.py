"""Prints a pyproject.toml's dependencies without torch, which only workers import."""

import re
import sys
from pathlib import Path

import tomllib

for requirement in tomllib.loads(Path(sys.argv[1]).read_text())["project"]["dependencies"]:
    if not re.match(r"torch\b", requirement):
        print(requirement)
