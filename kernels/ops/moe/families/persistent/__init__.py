"""The `persistent` family: warp-specialised GEMMs for Hopper, in Gluon.

One program stays on each SM and takes work from a queue. Its producer warps copy weights and
gathered tokens into a ring of stages in shared memory. Two consumer warpgroups multiply them,
each with half of the tile's weight rows on the MMA's M axis. The two are never in step, so one
dequantises, scales or stores while the other keeps the tensor cores busy.
"""
