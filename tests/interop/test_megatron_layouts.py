"""Megatron loads our checkpoint under another topology, and we read what it then saves."""

import json
from pathlib import Path

import pytest

from support.program import reshard
from support.torch_files import DATA, needs_megatron

pytestmark = needs_megatron

EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-token-dispatcher-type alltoall"
EXPERTS += " --no-moe-grouped-gemm"
VIRTUAL = "--num-layers-per-virtual-pipeline-stage 1"
TIED = {"num_hidden_layers": 4, "tie_word_embeddings": True}
QWEN3 = {"model_type": "qwen3"}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4}
QWEN3_MOE = {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 22}
BUCKETS = ["--optimizer", "dp_reshardable", "--bucket-size", "1500"]
LEGACY = ["--format", "torch", "--bucket-size", "1500"]

# The model, our flags, and the job's topology, script options and flags.
CASES = {
    "tied-vpp-buckets": (TIED, "", "pp2", BUCKETS, VIRTUAL),
    "tied-vpp-legacy": (TIED, "", "pp2", LEGACY, VIRTUAL),
    "uneven-buckets": (
        {"num_hidden_layers": 3, "model_type": "qwen2"},
        "--tp 2",
        "tp2-pp2",
        BUCKETS,
        "--decoder-first-pipeline-num-layers 1 --add-qkv-bias",
    ),
    "qwen3-buckets": (QWEN3, "", "dp2", BUCKETS, "--qk-layernorm"),
    "mixtral-ep2": (MIXTRAL, "--ep 2", "dp2", [], f"{EXPERTS} --expert-model-parallel-size 2"),
    "mixtral-ep2-buckets": (
        MIXTRAL,
        "--ep 2",
        "dp2",
        BUCKETS,
        f"{EXPERTS} --expert-model-parallel-size 2",
    ),
    "mixtral-pp2-ep2-buckets": (
        MIXTRAL,
        "--ep 2",
        "pp2-dp2",
        BUCKETS,
        f"{EXPERTS} --expert-model-parallel-size 2",
    ),
    "qwen3-moe": (QWEN3_MOE, "", "tp1", [], f"{EXPERTS} --qk-layernorm"),
    "mixtral-ep2-legacy": (
        MIXTRAL,
        "--ep 2",
        "dp2",
        LEGACY,
        f"{EXPERTS} --expert-model-parallel-size 2",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_state_survives_megatrons_own_resharding(python, tmp_path, case):
    changes, ours, topology, options, flags = CASES[case]
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads((DATA / "megatron/config.json").read_text()) | changes))
    reshard("synth", config, tmp_path / "ours", "--to", "megatron", *ours.split())
    script = Path(__file__).with_name("megatron_resave.py")
    flags = f"--flags={flags} --override-opt-param-scheduler --lr 0.0001"
    paths = [tmp_path / "ours", tmp_path / case]
    python("megatron", script, "resume", topology, *paths, "--config", config, *options, flags)
    reshard("diff", *paths)
