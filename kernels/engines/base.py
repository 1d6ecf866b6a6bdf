"""The interface of a serving engine: all that the rest of moetune knows of one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.util import find_spec
from typing import ClassVar

from moetune.kernels.backends.engines import Peer
from moetune.kernels.backends.json_configs.naming import Naming
from moetune.kernels.engines.common.keys import Checkpoint, Layer, Rule
from moetune.kernels.engines.common.plugin import Plugin


class Engine(ABC):
    name: ClassVar[str]  # for `--engine`, and the engine's Python package
    title: ClassVar[str]
    log_signs: ClassVar[re.Pattern[bytes]]  # what only this engine writes in a log
    spreads_remainder: ClassVar[bool]  # whether ranks may hold unequal numbers of experts
    splits_both_ways: ClassVar[bool]  # whether EP may be below TP
    redundancy_needs_ep: ClassVar[bool] = False  # whether redundant experts need EP
    # The backends whose files it cannot read, and why.
    refusals: ClassVar[Mapping[str, str]] = {}
    naming: ClassVar[Naming | None] = None  # of its JSON config files
    # The names of its other kernels' tuned files, which share a folder with the MoE ones.
    other_tuned_files: ClassVar[re.Pattern[str] | None] = None
    plugin: ClassVar[Plugin | None] = None  # which serves its layers with moetune's kernels

    @abstractmethod
    def rule(self, backend: str) -> Rule | None:
        """The function from a layer to the key that this engine has `backend` look up, if any.

        A rule raises InputError for a layer that the engine does not load.
        """

    @abstractmethod
    def usual_backend(self, arch: str | None) -> str:
        """The backend whose keys to print where the user names none."""

    def fuses_shared(self, layer: Layer) -> bool:
        """Whether it would build this layer, whose shared experts are among the routed ones."""
        return False

    def yields_gate(self, checkpoint: Checkpoint) -> bool:
        """Whether its plug-in can run this model's gate, given tuned rows."""
        return False

    def usual_tokens(self, backend: str) -> tuple[int, ...] | None:
        """The token counts to tune, where they are not the backend's usual ones."""
        return None

    def padded_batches(self, bucket: int) -> tuple[int, ...]:
        """Other batch sizes that it runs on a bucket's row, at which a winner is checked too."""
        return ()

    def peer(self) -> Peer | None:
        """Its stock kernels, for a sweep to compare with. Calling this may import torch."""
        return None

    @property
    def plugin_variable(self) -> str | None:
        return self.plugin.variable if self.plugin else None

    def is_installed(self) -> bool:
        found = find_spec(self.name)
        return found is not None and found.origin is not None  # A bare folder is no package.
