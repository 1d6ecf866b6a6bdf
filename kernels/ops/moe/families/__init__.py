"""The kernel families. A new one needs a folder, an entry here, and its name in `variants`."""

from moetune.kernels.ops.moe.families.fused import FUSED_FAMILY
from moetune.kernels.ops.moe.families.gemv import GEMV_FAMILY
from moetune.kernels.ops.moe.families.persistent import PERSISTENT_FAMILY
from moetune.kernels.ops.moe.families.tiled import SCALED_FAMILY, TILED_FAMILY
from moetune.kernels.ops.moe.family import Family
from moetune.kernels.ops.moe.variants import GemmVariant

# A search space lists their variants in this order.
FAMILIES = (SCALED_FAMILY, TILED_FAMILY, PERSISTENT_FAMILY, FUSED_FAMILY, GEMV_FAMILY)
_BY_NAME = {name: family for family in FAMILIES for name in family.names}


def family_of(tile: GemmVariant) -> Family:
    return _BY_NAME[tile.family]
