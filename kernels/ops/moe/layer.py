"""Host code: runs one call of a layer, with no host synchronisation."""

from importlib import import_module

from torch import Tensor

from moetune.kernels.ops.moe.call import Call
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.families import FAMILIES

_LAUNCHES = {
    name: import_module(family.launch_module) for family in FAMILIES for name in family.names
}


class MoeLaunch(Call):
    """The launches of one call of a layer."""

    def run(self) -> Tensor:
        if self.tokens:
            _LAUNCHES[self.down.family].down(self, self.first_stage())
        return self.out if self.result is self.out else self.result.copy_(self.out)

    def first_stage(self) -> Rows:
        """Launches all that comes before stage 2, and returns that stage's input."""
        return _LAUNCHES[self.gate_up.family].gate_up(self)
