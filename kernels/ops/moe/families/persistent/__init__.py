"""The `persistent` family: warp-specialised GEMMs for Hopper, in Gluon.

One program stays on each SM and takes work from a queue. Its producer warps copy weights and
gathered tokens into a pipeline of buffers in shared memory. Two consumer warpgroups multiply them,
each with half of the tile's weight rows on the MMA's M axis. The two are never in step, so one
dequantises, scales or stores while the other keeps the tensor cores busy.
"""

from functools import partial

from moetune.kernels.ops.moe.families.persistent.variants import list_variants, refusal, starts
from moetune.kernels.ops.moe.family import SORTED, Family
from moetune.kernels.ops.moe.variants import PERSISTENT

# The group of the kernels that multiply MX values on the FP8 tensor cores.
FP8 = "fp8"
PERSISTENT_FAMILY = Family(
    names=(PERSISTENT,),
    variants={SORTED: partial(list_variants, fp8=False), FP8: partial(list_variants, fp8=True)},
    refusal=refusal,
    starts=starts,
    launch_module=f"{__name__}.launch",
)
