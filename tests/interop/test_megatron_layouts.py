"""Megatron loads our checkpoint under another topology, and we read what it then saves."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from support import DATA, hub, slow
from support.megatron_samples import unpack
from support.program import convert, report, reshard

SCRIPT = Path(__file__).with_name("megatron_resave.py")
TOKENS = [3, 20, 7, 7, 11, 0, 19, 5]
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


def cases(names, *always):
    """Each case starts Megatron anew, so most run only with RESHARD_LARGE."""
    return [pytest.param(name, marks=() if name in always else slow) for name in names]


@pytest.mark.parametrize("case", cases(CASES, "mixtral-ep2-buckets"))
def test_the_state_survives_megatrons_own_resharding(megatron, tmp_path, case):
    changes, ours, topology, options, flags = CASES[case]
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads((DATA / "megatron/config.json").read_text()) | changes))
    reshard("synth", config, tmp_path / "ours", "--to", "megatron", *ours.split())
    flags = f"--flags={flags} --override-opt-param-scheduler --lr 0.0001"
    paths = [tmp_path / "ours", tmp_path / case]
    megatron(SCRIPT, "resume", topology, *paths, "--config", config, *options, flags)
    reshard("diff", *paths)


@slow
def test_experts_get_an_optimizer_of_their_own_and_lose_it(megatron, tmp_path):
    source = DATA / "megatron-layouts/mixtral-ep2-legacy"
    options = ["--config", source.with_suffix(".json")]
    for ep, topology in ((1, "tp1"), (2, "dp2")):
        ours = convert(source, tmp_path / f"ours{ep}", "--ep", ep, "--dp", ep)
        flags = f"--flags={EXPERTS} --expert-model-parallel-size {ep} --lr 0.0001"
        source = tmp_path / f"saved{ep}"
        megatron(SCRIPT, "resume", topology, ours, source, *options, flags)
        reshard("diff", ours, source)


PLAIN = ["--optimizer", "plain"]
# The source, our flags, and the job's topology and script options.
RESUMES = {
    "own-state": ("megatron-more/own-state", "--tp 2", "tp2", [*PLAIN, "--own-state"]),
    "random-states-of-rank-files": ("megatron/tp2-dp2-legacy", "", "tp2-dp2", []),
    "plain-rank-files": ("megatron/tp2-pp2-legacy", "--tp 1", "pp2", PLAIN),
    "buckets": ("megatron/tp2-dp2-buckets", "--tp 1 --dp 1", "tp1", []),
    "uncounted-samples": ("dcp/dp2", "--to megatron", "tp1", []),
}


@pytest.mark.parametrize("case", cases(RESUMES, "own-state", "uncounted-samples"))
def test_a_job_resumes_in_its_place_with_the_printed_flags(megatron, tmp_path, case):
    source, ours, topology, options = RESUMES[case]
    config = ["--config", DATA / "megatron/config.json"]
    result = report("convert", DATA / source, tmp_path / "ours", *ours.split(), *config)
    flags = shlex.join(shlex.split(result["resume_with"])[2:])  # the script loads it itself
    if "plain" in options:  # its check of a save cannot broadcast the step of torch's AdamW
        flags += " --no-ckpt-load-validate-sharding-integrity"
    options = [*options, *config, "--expect", DATA / "megatron/expected.safetensors"]
    paths = [tmp_path / "ours", tmp_path / "saved"]
    script = SCRIPT.with_name("megatron_training.py")
    said = megatron(script, "resume", topology, *paths, *options, f"--flags={flags}")
    assert "36 samples are consumed, and the schedule is at 36" in said
    if case != "uncounted-samples":
        assert "will be ignored" not in said


@pytest.fixture(scope="module")
def optimizers(tmp_path_factory):
    return unpack("optimizers", tmp_path_factory.mktemp("optimizers"))


# The sample, our flags, and the job's topology and flags.
OPTIMIZERS = {
    "fully_sharded_model_space": ("--tp 1 --pp 2 --dp 1 --fully-reshardable", "pp2", ""),
    "dp_zero_gather_scatter": ("--tp 1 --dp 1 --fully-reshardable", "tp1", ""),
    "fsdp_dtensor": ("--tp 1 --dp 1 --fully-reshardable", "tp1", ""),
    "muon": ("--tp 2", "tp2", "--optimizer muon"),
}


@pytest.mark.parametrize("sample", cases(OPTIMIZERS, "dp_zero_gather_scatter", "muon"))
def test_other_optimizers_load_on_another_topology(megatron, optimizers, tmp_path, sample):
    ours, topology, flags = OPTIMIZERS[sample]
    paths = [tmp_path / "ours", tmp_path / "saved"]
    printed = report("convert", optimizers / sample, paths[0], *ours.split())["resume_with"]
    flags = f"--flags={flags} {shlex.join(shlex.split(printed)[2:])}"
    megatron(SCRIPT, "resume", topology, *paths, "--config", DATA / "megatron/config.json", flags)
    reshard("diff", optimizers / sample, paths[1])


@slow
def test_muon_goes_from_dcp_through_megatron_and_back(megatron, tmp_path):
    """Each framework names Muon's settings otherwise, so a first save of the new job gives them."""
    source, config = DATA / "muon/dcp", tmp_path / "config.json"
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 4
    config.write_text(json.dumps(json.loads((DATA / "megatron/config.json").read_text()) | sizes))
    job, ours, saved = (tmp_path / name for name in ("job", "ours", "saved"))
    start = convert(
        source, tmp_path / "start", "--to", "megatron", "--weights-only", "--config", config
    )
    megatron(SCRIPT, "resume", "tp1", start, job, "--config", config, "--flags=--optimizer muon")
    options = ["--like", job, "--config", config, "--drop", "algorithm"]
    printed = report("convert", source, ours, *options, "--drop", "parameter-groups")["resume_with"]
    flags = f"--flags={shlex.join(shlex.split(printed)[2:])}"
    megatron(SCRIPT, "resume", "tp1", ours, saved, "--config", config, flags)
    back = convert(saved, tmp_path / "back", "--like", source, "--drop", "algorithm,groups")
    reshard("diff", back, DATA / "muon/dcp.safetensors")


def test_a_critic_loads_on_another_tp(megatron, tmp_path):
    source = DATA / "megatron-more/critic"
    config = convert(source, tmp_path / "hf", "--to", "hf") / "config.json"
    paths = [convert(source, tmp_path / "ours", "--tp", 2), tmp_path / "saved"]
    megatron(SCRIPT, "resume", "tp2", *paths, "--config", config)
    reshard("diff", source, paths[1])


GATHERED = EXPERTS.replace("alltoall", "allgather")  # the other's forward pass needs CUDA streams
# Changes to a family's tiny config, and the job's topology and flags.
MODELS = {
    "llama": ({}, "tp2", ""),
    "llama-linear": (
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
        "tp1",
        "",
    ),
    "qwen2": ({}, "tp2", ""),
    "qwen3": ({}, "tp1", ""),
    "mixtral": ({}, "tp1", GATHERED),
    "qwen3_moe": (
        {"mlp_only_layers": [], "norm_topk_prob": False},
        "tp1",
        f"{GATHERED} --qk-layernorm --moe-ffn-hidden-size 8",
    ),
}


@pytest.mark.parametrize("family", cases(MODELS, "qwen2", "mixtral"))
def test_megatron_computes_the_same_logits(megatron, transformers, tiny, tmp_path, family):
    """The way back starts from Megatron's own save, so its arguments give the config."""
    changes, topology, flags = MODELS[family]
    original, saved = tiny(family.split("-")[0], "bfloat16", **changes), tmp_path / "saved"
    expected = transformers("load", folder=original, tokens=TOKENS)["logits"]
    config = hub.config_of(original)
    config |= {"head_dim": config.get("head_dim") or 4, **config["rope_parameters"]}
    (tmp_path / "job.json").write_text(json.dumps(config))
    ours = tmp_path / "ours"
    printed = report("convert", original, ours, "--to", "megatron", "--tp", topology[2:])
    flags += " " + shlex.join(shlex.split(printed["resume_with"])[2:])
    options = ["--config", tmp_path / "job.json", "--tokens", TOKENS, f"--flags={flags}"]
    megatron(SCRIPT, "resume", topology, ours, saved, *options)
    logits = np.array(json.loads((saved / "logits.json").read_text()))
    np.testing.assert_allclose(logits[:, : config["vocab_size"]], expected, rtol=0, atol=1e-4)

    back = convert(saved, tmp_path / "back", "--to", "hf")
    assert hub.tensors_of(back) == hub.tensors_of(original)
    loaded = transformers("load", folder=back, tokens=TOKENS)
    assert loaded["complaints"] == {}
    np.testing.assert_allclose(loaded["logits"], expected, rtol=0, atol=1e-4)
