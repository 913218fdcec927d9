"""Megatron resumes DeepSeek's kind of model from our checkpoints, and we read what it saves."""

import json
import shlex
from pathlib import Path

import pytest

from support import slow
from support.megatron_samples import unpack
from support.program import report, reshard

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return unpack("deepseek", tmp_path_factory.mktemp("deepseek"))


def printed_flags(*command):
    return shlex.join(shlex.split(report(*command)["resume_with"])[2:])  # a script loads it itself


@pytest.mark.parametrize(
    ("source", "tp", "ep"),
    [
        ("deepseek/ep2", 2, 1),
        pytest.param("deepseek-no-mtp/buckets", 2, 2, marks=slow),
    ],
)
def test_a_job_resumes_on_another_tp_and_ep(megatron, samples, tmp_path, source, tp, ep):
    """The script compares the loaded state bit for bit, and the next step with plain AdamW's."""
    model = (samples / source).parent
    ours, config = tmp_path / "ours", ["--config", model / "config.json"]
    flags = printed_flags("convert", samples / source, ours, "--tp", tp, "--ep", ep, "--dp", ep)
    options = [*config, "--expect", model / "expected.safetensors", f"--flags={flags}"]
    job = f"tp{tp}-ep{ep}", ours, tmp_path / "saved"
    megatron(HERE / "megatron_deepseek.py", "resume", *job, *options)


BUCKETS = ["--optimizer", "dp_reshardable", "--bucket-size", "1500"]
LEGACY = ["--format", "torch", "--bucket-size", "1500"]
V2 = {"model_type": "deepseek_v2", "norm_topk_prob": False}
GLM = {"model_type": "glm4_moe", "num_key_value_heads": 2, "use_qk_norm": True}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "mscale": 0.7}
# Changes to the config, our flags, and the job's topology, script options and flags.
CASES = {
    "mtp-layout-buckets": (
        {"num_hidden_layers": 3, "rope_scaling": YARN | {"mscale_all_dim": 0.7}},
        "",
        "pp2",
        BUCKETS,
        "--pipeline-model-parallel-layout '(Et*2|)*1,tmL'",
    ),
    "expert-tp-buckets": (
        {},
        "--tp 2 --ep 2",
        "tp2",
        BUCKETS,
        "--expert-tensor-parallel-size 1",
    ),
    "mtp-legacy": ({}, "--pp 2", "pp2", LEGACY, ""),
    "v2-buckets": (V2 | {"num_nextn_predict_layers": 0}, "--tp 2", "tp2", BUCKETS, ""),
    "glm-buckets": (GLM | {"attention_bias": True}, "--ep 2", "dp2", BUCKETS, ""),
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=() if "layout" in name else slow) for name in CASES]
)
def test_the_state_survives_megatrons_own_resharding(megatron, samples, tmp_path, case):
    """The way back has no config, so the job's arguments give it."""
    changes, ours, topology, options, flags = CASES[case]
    config = tmp_path / "config.json"
    original = json.loads((samples / "deepseek/config.json").read_text())
    config.write_text(json.dumps(original | {"head_dim": 4} | changes))
    paths = [tmp_path / "ours", tmp_path / "saved"]
    printed = printed_flags("synth", config, paths[0], "--to", "megatron", *ours.split())
    degrees = "--pipeline-model-parallel-size 2" if topology == "pp2" else ""
    flags = f"--flags={printed} {degrees} {flags} --no-moe-grouped-gemm"
    script = HERE / "megatron_resave.py"
    megatron(script, "resume", topology, *paths, "--config", config, *options, flags)
    reshard("diff", *paths)
    reshard("diff", *paths, "--config", config)


GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 4}
GPT_OSS |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "sliding_window": 4}


def resave(megatron, config, topology, flags, source, out):
    """Has Megatron load our checkpoint whole, and checks what it then saves."""
    flags = f"--flags={flags} --no-moe-grouped-gemm"
    options = "--config", config, "--optimizer", "fully_reshardable", flags
    megatron(HERE / "megatron_resave.py", "resume", topology, source, out, *options)
    reshard("diff", source, out, "--config", config)


@slow
def test_experts_with_biases_gain_and_lose_their_own_optimizer(megatron, samples, tmp_path):
    """gpt-oss has whole experts, so under TP they have a second optimizer, even without EP."""
    config = tmp_path / "config.json"
    original = json.loads((samples / "deepseek/config.json").read_text())
    del original["moe_intermediate_size"]
    config.write_text(json.dumps(original | GPT_OSS))
    sizes = f"--num-experts 4 --moe-ffn-hidden-size {original['intermediate_size']}"
    saved = tmp_path / "saved"
    model = printed_flags("synth", config, tmp_path / "ours", "--to", "megatron", "--tp", 2)
    resave(megatron, config, "tp2", f"{sizes} {model}", tmp_path / "ours", saved)
    for topology, degrees in [("tp1", "--tp 1"), ("dp2", "--ep 2")]:
        ours = tmp_path / f"ours-{topology}"
        flags = printed_flags("convert", saved, ours, "--config", config, *degrees.split())
        saved = tmp_path / f"saved-{topology}"
        flags = f"{sizes} {model} --tensor-model-parallel-size 1 {flags}"
        resave(megatron, config, topology, flags, ours, saved)
