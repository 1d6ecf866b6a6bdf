"""What a layer computes, as frozen records: its weight format, activation and routing.

Names such as "mxfp4" and "silu" are for users, tables and the database. Code looks a name up in
FORMATS or ACTIVATIONS, or takes `shape.format` and `shape.act`, and asks for a property.
Everything here is hashable and needs only the standard library, so kernels can read it too.
"""

from moetune.kernels.specs.activations import ACTIVATIONS, Activation
from moetune.kernels.specs.formats import FORMATS, KERNEL_FORMATS, UNNAMED_FORMAT, WeightFormat
from moetune.kernels.specs.routing import Routing

__all__ = [
    "ACTIVATIONS",
    "FORMATS",
    "KERNEL_FORMATS",
    "UNNAMED_FORMAT",
    "Activation",
    "Routing",
    "WeightFormat",
]
