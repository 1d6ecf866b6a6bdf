"""Stocks a database with results, for tests of what reads them. Nothing is measured."""

from moetune.db import Author, Subject, SweepStatus, Target
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Decision, Device, Outcome, Timing, TrialStatus
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.tuner.results import promotion

H100 = Target("triton", Device("sm_90", 132, "NVIDIA H100", "triton=3.6.0"))
MI355 = Target("triton", Device("gfx950", 256, "AMD Instinct MI355X", "triton=3.6.0"))
VLLM = Target("vllm", Device("sm_90", 132, "NVIDIA H100", "vllm=0.35.0"))
VLLM_FILE = "E=8,N=128,device_name=NVIDIA_H100.json"

SHAPE = MoeShape(16, 256, 128, 8, 2)
ROUTER = RouterShape(16, 256, 8)
CALL = SHAPE.sizes()

DEFAULT = Candidate("moetune_up_plain", "moetune_down_plain", 16)
TUNED = Candidate("moetune_up_wide", "moetune_down_wide", 32, 2, True)
BROKEN = Candidate("moetune_up_broken", "moetune_down_plain", 64)
REASON = "=1+1 <img src=x> relative error 31%"

AITER_TABLE = (
    "cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,"
    "use_g1u1,doweight_stage1,block_m,ksplit,kernelName1,kernelName2,us,run_1stage\n"
    "256,16,7168,256,257,9,ActivationType.Silu,torch.bfloat16,torch.float4_e2m1fn_x2,"
    "torch.float4_e2m1fn_x2,QuantType.per_1x32,1,0,32,0,flydsl_moe1_afp4_wfp4_bf16_t32x128x256,"
    "flydsl_moe2_afp4_wfp4_bf16_t32x128x256_atomic,90.5,0\n"
)
AITER_CALL = {"token": 16, "model_dim": 7168, "inter_dim": 256, "expert": 257, "topk": 9}
DAMAGED_ROW = AITER_TABLE.splitlines()[1].replace("256,16,", "256,many,", 1) + "\n"


def store_sweep(database, shapes=(SHAPE,), target=H100, *, us=40.0, label=None, winner=TUNED):
    """A finished sweep, and its id. Each shape has a default at 50 us, a winner and a failure."""
    outcomes = {
        DEFAULT: Outcome(TrialStatus.OK, (Timing(50.0),), 0.002),
        BROKEN: Outcome(TrialStatus.WRONG, (), 0.31, REASON),
        winner: Outcome(TrialStatus.OK, (Timing(us),), 0.002),
    }
    with database.sweeps.add(dict.fromkeys(shapes, target), {}, label) as claim:
        for shape in shapes:
            for candidate, outcome in outcomes.items():
                database.trials.add(claim.sweep_id, target, shape, candidate, outcome)
            decision = Decision(shape, winner, us, 50.0, winner == DEFAULT)
            database.winners.add(claim.sweep_id, target, decision, 0.002)
        finish(database, claim.sweep_id)
    return claim.sweep_id


def finish(database, sweep_id):
    """End a sweep as its coordinator does."""
    refusal = promotion.release_sweep(database, sweep_id)
    database.sweeps.set_status(sweep_id, SweepStatus.DONE, refusal)


def promote(database, *ids, to="prod", **options):
    """Promote sweeps, or `import:N`, and return the review."""
    return promotion.promote(database, list(map(Subject.parse, ids)), to, Author("ada"), **options)


def withdraw(database, subject, withdrawn=True):
    return database.history.set_withdrawn(Subject.parse(subject), withdrawn)


def store_vllm_sweep(database):
    tiles = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    untuned = Untuned(VLLM_FILE, [1], [tiles], [])
    database.sweeps.keep_layer_notes(VLLM, SHAPE, untuned.to_json())
    winner = configs.candidate_of({**tiles, "BLOCK_SIZE_N": 128})
    return store_sweep(database, target=VLLM, winner=winner)
