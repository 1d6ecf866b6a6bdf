"""Host code: launches the `gemv` kernels."""

from moetune.kernels.ops.launch import cdiv
from moetune.kernels.ops.moe.call import Call
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.families.gemv.kernels import gemv_down_kernel, gemv_gate_up_kernel
from moetune.kernels.ops.moe.routing import route


def gate_up(call: Call) -> Rows:
    route(call)
    tile, gemm = call.gate_up, call.gemm(1)
    hidden = call.x.new_empty((call.slots, gemm.n))
    gemv_gate_up_kernel[(call.slots * cdiv(gemm.n, tile.block_n),)](
        X=call.x,
        W=call.w1,
        ROUTES=call.routes,
        HIDDEN=hidden,
        # Without an MMA, stage 2 loads its first weights while it waits.
        admits_down=int(not call.down.mma or call.fills_chip(_down_programs(call))),
        GLOBAL=call.global_experts,
        **call.options(gemm, tile),
    )
    return Rows(hidden)


def down(call: Call, hidden: Rows) -> None:
    tile, gemm = call.down, call.gemm(2)
    gemv_down_kernel[(_down_programs(call),)](
        HIDDEN=hidden.data,
        W=call.w2,
        ROUTES=call.scaled_routes,
        OUT=call.out,
        GLOBAL=call.global_experts,
        CHOICES=tile.repeat,
        **call.options(gemm, tile),
    )


def _down_programs(call: Call) -> int:
    return call.tokens * cdiv(call.layer.model_dim, call.down.block_n)
