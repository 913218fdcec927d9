"""The checkpoints in tests/data/paddle-hybrid, and the job that saved each."""

import shutil
from pathlib import Path

from support import DATA
from support.job import Job

FOLDER = DATA / "paddle-hybrid"

FUSED = Job(layers=2, fuse_qkv=True, fuse_ffn=True)
TIED = Job(layers=2, tie=True)
VPP = Job(layers=6, hidden=8, ffn=14)
FP32 = Job(layers=1, hidden=16, dtype="fp32")
GPT = Job(model="gpt", layers=2, hidden=16, fuse_qkv=True)

JOBS = {
    "llama/single": Job(),
    "llama/sharding2-v1": Job(sharding=2),
    "llama/sharding4-v1": Job(sharding=4),
    "llama/sharding2-v2": Job(sharding=2, strategy="v2"),
    "llama/sharding4-v2-buffers": Job(sharding=4, strategy="v2", buffer_mb=1 / 128),
    "llama/sharding2-v2-plain": Job(sharding=2, strategy="v2", plain=True),
    "llama/tp2": Job(tp=2),
    "llama/tp2-sharding2-v1": Job(tp=2, sharding=2),
    "llama/tp2-sharding2-v2": Job(tp=2, sharding=2, strategy="v2"),
    "llama/pp2-sharding2-v1": Job(pp=2, sharding=2),
    "llama/pp4-sharding2-v2": Job(pp=4, sharding=2, strategy="v2"),
    "llama/tp2-pp2-sharding2-v2": Job(tp=2, pp=2, sharding=2, strategy="v2"),
    "llama/sharding2-stage2": Job(sharding=2, strategy="stage2"),
    "llama/sharding2-stage3": Job(sharding=2, strategy="stage3", segment_size=500),
    "llama/paddle2.6-pp2-sharding2-v2": Job(pp=2, sharding=2, strategy="v2", paddle_version=2),
    "llama-fused/single": FUSED,
    "llama-fused/tp2": FUSED.but(tp=2),
    "llama-fused/tp2-sequence-parallel": FUSED.but(tp=2, sequence_parallel=True),
    "llama-tied/single": TIED,
    "llama-tied/pp2-sharding2-v1": TIED.but(pp=2, sharding=2),
    "llama-vpp/single": VPP,
    "llama-vpp/pp3-vpp2-sharding2-v2": VPP.but(pp=3, vpp=2, sharding=2, strategy="v2"),
    "llama-vpp/pp3-vpp2-sharding2-v2-overlap": VPP.but(
        pp=3, vpp=2, sharding=2, strategy="v2", overlap=True
    ),
    "llama-fp32/single": FP32,
    "llama-fp32/sharding2-v1": FP32.but(sharding=2),
    "gpt/single": GPT,
    "gpt/tp2": GPT.but(tp=2),
}


# These have no expected.safetensors: each is compared with its family's "single".
MIXTRAL = Job(model="mixtral", layers=1, hidden=8, ffn=6, vocab=10, keep_fp32="moe.gate")
LORA = FUSED.but(hidden=8, ffn=6, vocab=10, plain=True, lora="down_proj,qkv_proj,gate_up,o_proj")

EXPERT_JOBS = {
    "mixtral/single": MIXTRAL,
    "mixtral/ep2": MIXTRAL.but(ep=2),
    "mixtral/ep2-sharding2-v2": MIXTRAL.but(ep=2, sharding=2, strategy="v2"),
    "mixtral/tp2-ep2-sharding2-v1": MIXTRAL.but(tp=2, ep=2, sharding=2),
}
LORA_JOBS = {
    "llama-lora/single": LORA,
    "llama-lora/tp2": LORA.but(tp=2),
    "llama-lora/tp2-pp2": LORA.but(tp=2, pp=2),
}
ALL_JOBS = JOBS | EXPERT_JOBS | LORA_JOBS


def family(name):
    """Samples of one family hold the same logical state."""
    return name.split("/")[0]


def copy(name, folder):
    """A copy of a sample that a test may damage."""
    return Path(shutil.copytree(FOLDER / name, folder))
