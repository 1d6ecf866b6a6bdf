"""Host code: launches the `fused` kernel. Stage 1 only sorts, and stage 2 runs both GEMMs."""

from moetune.kernels.ops.launch import cdiv, launch_options
from moetune.kernels.ops.moe.call import Call
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.families.fused.kernels import fused_kernel
from moetune.kernels.ops.moe.sorting import sort_slots


def gate_up(call: Call) -> Rows:
    call.out.zero_()
    return sort_slots(call)


def down(call: Call, x: Rows) -> None:
    first = call.gate_up
    fused_kernel[(call.block_count * cdiv(call.layer.inter_dim, first.block_n),)](
        X=x,
        W1=call.w1,
        W2=call.w2,
        ROUTES=call.scaled_routes,
        SORTED=call.by_expert,
        OUT=call.out,
        block_count=call.block_count,
        **launch_options(
            call.chip,
            first.warps,
            first.num_stages,
            LAYER=call.layer,
            GEMM1=call.gemm(1),
            GEMM2=call.gemm(2),
            TILE1=first,
            TILE2=call.down,
        ),
    )
