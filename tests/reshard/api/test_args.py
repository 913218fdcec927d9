"""--args gives the files that the job it describes saves itself."""

import json
import zipfile

import pytest

from support import DATA, samples
from support.paddle_files import assert_same_checkpoint, resume_flags
from support.program import convert, refusal, report

SINGLE = samples.FOLDER / "llama/single"
ZERO = DATA / "deepspeed"
STAGE1 = {"sharding": "stage1", "sharding_parallel_degree": 2, "load_sharded_model": True}
V2 = STAGE1 | {"sharding_parallel_config": "enable_release_grads split_param"}
AUTO = dict.fromkeys(
    ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
) | {"bf16": {"enabled": "auto"}, "optimizer": {"type": "AdamW", "params": {"betas": "auto"}}}


@pytest.fixture
def job(tmp_path):
    def write(content):
        path = tmp_path / ("job.yaml" if isinstance(content, str) else "job.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return "--args", path

    return write


@pytest.fixture
def plan(tmp_path, job):
    return lambda source, content, *flags: report(
        "convert", source, tmp_path / "out", *job(content), "--dry-run", *flags
    )


def flat_buffers(folder):
    """The large storages in each rank's optimizer file."""
    buffers = {}
    for path in folder.glob("*/*optim_states.pt"):
        with zipfile.ZipFile(path) as archive:
            storages = [archive.read(name) for name in archive.namelist() if "/data/" in name]
        buffers[path.name] = sorted(data for data in storages if len(data) > 8)
    assert buffers
    return buffers


def degrees(planned):
    return [planned["topology"][name] for name in ("tp", "pp", "sharding", "strategy")]


@pytest.mark.parametrize(
    ("source", "content", "saved"),
    [
        ("llama/tp2-pp2-sharding2-v2", {"sharding": ""}, "llama/single"),
        ("llama/sharding2-v2", STAGE1 | {"tensor_parallel_degree": "2"}, "llama/tp2-sharding2-v1"),
        ("llama/tp2", V2 | {"load_sharded_model": "False"}, "llama/sharding2-v2-plain"),
        ("llama/tp2", STAGE1 | {"sharding": "stage2 offload"}, "llama/sharding2-stage2"),
        (
            "llama-fused/single",
            "tensor_parallel_degree: 2\nsequence_parallel: 1\nsharding: no\n",
            "llama-fused/tp2-sequence-parallel",
        ),
        (
            "llama-vpp/single",
            "model_args: {virtual_pp_degree: 2}\ntrainer_args:\n  pipeline_parallel_degree: 3\n"
            "  sharding: stage1\n  sharding_parallel_degree: 2\n  load_sharded_model: yes\n"
            "  sharding_parallel_config: [split_param]\n"
            "  pipeline_parallel_config: enable_timer,enable_sharding_comm_overlap\n",
            "llama-vpp/pp3-vpp2-sharding2-v2-overlap",
        ),
    ],
)
def test_paddle_files_equal_the_jobs_own(tmp_path, job, source, content, saved):
    ours = convert(samples.FOLDER / source, tmp_path / "out", *job(content))
    assert_same_checkpoint(ours, samples.FOLDER / saved)


@pytest.mark.parametrize(
    ("content", "name", "flag"),
    [
        (STAGE1 | {"unified_checkpoint": True}, "paddle-unified", "unified_checkpoint"),
        (STAGE1 | {"unified_checkpoint": True, "sharding": "stage3"}, "paddle", "sharding"),
        ({"tensor_model_parallel_size": 2}, "paddle-flex", "tensor_model_parallel_size"),
        (
            {"sharding_parallel_size": 2, "load_checkpoint_format": "unified_checkpoint"},
            "paddle-unified",
            "load_checkpoint_format",
        ),
    ],
)
def test_the_file_chooses_the_format_and_the_trainer(plan, content, name, flag):
    planned = plan(SINGLE, content)
    assert planned["format"] == name
    assert flag in resume_flags(planned)


def test_open_ranks_are_asked_for(tmp_path, job, plan):
    content = STAGE1 | {"sharding_parallel_degree": -1}
    assert "give --sharding N" in refusal(SINGLE, tmp_path / "out", *job(content))
    assert degrees(plan(SINGLE, content, "--sharding", 3)) == [1, 1, 3, "v1"]
    like = samples.FOLDER / "llama/sharding4-v1"
    assert degrees(plan(SINGLE, content, "--like", like)) == [1, 1, 4, "v1"]
    experts = samples.FOLDER / "mixtral/single"
    assert "give --ep N" in refusal(experts, tmp_path / "out", *job({"use_expert_parallel": 1}))


def test_an_option_wins_and_is_reported(plan):
    planned = plan(SINGLE, V2 | {"tensor_parallel_degree": 1}, "--tp", 2, "--sharding", 2)
    assert degrees(planned) == [2, 1, 2, "v2"]
    assert [line.split()[0] for line in planned["actions"] if "overrides" in line] == ["--tp"]


def test_batch_and_settings(plan):
    def batch(micro, accumulation):
        return {"per_device_train_batch_size": micro, "gradient_accumulation_steps": accumulation}

    source = samples.FOLDER / "llama/sharding4-v1"  # a global batch of 4
    kept = plan(source, STAGE1 | batch(2, 1) | {"adam_beta2": 0.5})
    flags = resume_flags(kept)
    assert [flags[key] for key in (*batch(0, 0), "adam_beta2")] == ["2", "1", "0.5"]
    assert any("has beta2 0.5, but the run had" in line for line in kept["actions"])
    assert not any("global batch" in line for line in kept["actions"])

    changed = plan(source, STAGE1 | batch(1, 8))
    assert resume_flags(changed)["gradient_accumulation_steps"] == "2"
    assert any("of 16 on 2 data rank(s), but the run's is 4" in line for line in changed["actions"])

    unsharded = plan(source, {"sharding": "stage2", "unified_checkpoint": 1} | batch(1, 2))
    assert any(line.startswith("start 2 data rank(s)") for line in unsharded["actions"])
    assert "sharding_parallel_degree" not in resume_flags(unsharded)


def test_synth_takes_the_file_too(tmp_path, job):
    content = "tensor_parallel_degree: 2\nadam_epsilon: 1e-6\nfuse_attention_qkv: true\n"
    made = report("synth", SINGLE / "config.json", tmp_path / "out", *job(content))
    flags = resume_flags(made)
    assert (made["format"], degrees(made)) == ("paddle", [2, 1, 1, "v1"])
    assert (flags["adam_epsilon"], flags["fuse_attention_qkv"]) == ("1e-06", "true")


@pytest.mark.parametrize(
    ("zero", "saved"),
    [
        ({"stage": 2, "round_robin_gradients": True}, "zero2-dp3-round-robin"),
        ({"stage": 3, "sub_group_size": "auto"}, "zero3-dp4"),
    ],
)
def test_deepspeed_files_equal_the_jobs_own(tmp_path, job, zero, saved):
    ranks = int(saved.partition("dp")[2][0])
    content = AUTO | {"zero_optimization": zero}
    source = ZERO / "zero1-dp2"
    assert "give --sharding N" in refusal(source, tmp_path / "out", *job(content))
    ours = convert(source, tmp_path / "out", *job(content), "--sharding", ranks)
    assert flat_buffers(ours) == flat_buffers(ZERO / saved)


def test_a_deepspeed_config_gives_the_loss_scaler(tmp_path, job):
    fp16 = {"enabled": True, "initial_scale_power": 12, "loss_scale_window": 50}
    content = {"zero_optimization": {"stage": 3}, "fp16": fp16}
    ours = convert(ZERO / "zero2-dp2", tmp_path / "out", *job(content), "--sharding", 2)
    scaler = report("inspect", ours)["run"]["by_format"]["deepspeed"]["loss_scaler"]
    assert (scaler["cur_scale"], scaler["scale_window"]) == (4096, 50)


def test_a_deepspeed_config_gives_ranks_and_missing_settings(tmp_path, job):
    params = {"lr": 0.01, "betas": [0.9, 0.999], "eps": 1e-7, "weight_decay": 0.25}
    content = {
        "train_batch_size": 12,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},  # a key of Paddle's too
        "zero_optimization": {"stage": 3},
        "optimizer": {"type": "AdamW", "params": params},
    }
    source = convert(SINGLE, tmp_path / "source", "--to", "paddle")
    (source / "training_args.bin").unlink(missing_ok=True)
    (source / "reshard.json").unlink()
    made = report("convert", source, tmp_path / "out", *job(content))
    assert (made["format"], degrees(made)) == ("deepspeed", [1, 1, 3, "stage3"])
    group = report("inspect", tmp_path / "out")["run"]["groups"][0]
    assert (group["eps"], group["weight_decay"]) == (1e-7, 0.25)


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ({"tensor_parallel_degree": "two"}, [], '"tensor_parallel_degree" is "two"'),
        ({"tensor_parallel_degree": 2, "tensor_parallel_size": 4}, [], "remove one"),
        ({"sharding": "stage4"}, [], "give stage1, stage2"),
        ({"sharding": "", "adam_beta1": 1}, [], "give less than 1"),
        ({"sharding": "", "lora": True}, [], "--weights-only"),
        (STAGE1 | {"expert_parallel_degree": 2}, [], "unified or flex"),
        ({"tensor_parallel_degree": 2}, ["--to", "dcp"], "loads format paddle, and not dcp"),
        ({"architectures": ["A"], "tensor_parallel_degree": 2}, [], "not the file of a job"),
        ("learning_rate: 1e-4\ndeepspeed: ds.json\n", [], "not the file of a job"),
        ("sharding: stage1\n bf16: true\n", [], "job.yaml: invalid YAML at line 2"),
        ({"zero_optimization": {"stage": "auto"}}, ["--sharding", 2], "give --strategy"),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": 2}}, [], "mics_shard_size"),
        (dict.fromkeys(list(AUTO)[:3], 3), [], "no number of ranks"),
    ],
)
def test_refusals(tmp_path, job, content, flags, words):
    assert words in refusal(SINGLE, tmp_path / "out", *job(content), *flags)
