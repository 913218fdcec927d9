"""A job of another framework goes on with its own settings and state, or is refused."""

import json
import pickle
import shutil
from argparse import Namespace

import numpy as np
import pytest

from support import DATA, paddle_clip, samples, torch_files
from support.program import convert
from support.training import finish, refusal, start, state_of, train, write_config

PADDLE = samples.FOLDER / "llama/sharding2-v1"
SINGLE = samples.FOLDER / "llama/single"
SCHEDULE = "--steps 5 --global-batch 2 --schedule constant --clip 1"


@pytest.fixture
def data(tmp_path):
    """Within the vocabulary of the samples."""
    (np.arange(2000) * 7 % 42).astype("<u2").tofile(tmp_path / "tokens.bin")
    return "--seq-len 8 --data", tmp_path / "tokens.bin"


def run_of(checkpoint):
    return json.loads((checkpoint / "reshard.json").read_text())["run"]


class PlainUnpickler(pickle.Unpickler):
    """Loads PaddleNLP's arguments without it; its other classes are enumerations of strings."""

    def find_class(self, module, name):
        return Namespace if name == "TrainingArguments" else str


def paddle_job(folder, rate, sample=PADDLE, scheduled=2, **arguments):
    """A sample at step 2, as if it had been saved with these arguments and had reached the rate."""
    job = shutil.copytree(sample, folder)
    with (job / "training_args.bin").open("rb") as file:
        fields = PlainUnpickler(file).load()
    (job / "training_args.bin").write_bytes(pickle.dumps(Namespace(**vars(fields) | arguments)))
    scheduler = {"last_epoch": scheduled, "last_lr": rate}
    (job / "scheduler.pdparams").write_bytes(pickle.dumps(scheduler))
    return job


def set_step(job, step):
    state = json.loads((job / "trainer_state.json").read_text())
    samples = state["consumed_samples"] // state["global_step"] * step
    state |= {"global_step": step, "consumed_samples": samples}
    (job / "trainer_state.json").write_text(json.dumps(state))


@pytest.mark.parametrize("target", ["", "--to paddle --tp 2", "--to safetensors"])
def test_a_paddle_job_keeps_its_batch_and_schedule(tmp_path, data, target):
    """PaddleNLP ran it on 2 ranks, from 0.01 down to 0 in 100 steps, without clipping."""
    source = convert(PADDLE, tmp_path / "source", *target.split()) if target else PADDLE
    run = train(tmp_path / "run", "--resume", source, *data, "--stop-at 4")
    reached = pickle.loads((PADDLE / "scheduler.pdparams").read_bytes())["last_lr"]
    assert run.column("lr") == pytest.approx([reached, 0.0097])
    consumed = json.loads((PADDLE / "trainer_state.json").read_text())["consumed_samples"]
    saved = run_of(run.last)
    assert saved["consumed_samples"] == 2 * consumed
    options = [saved["trainer"][key] for key in ("steps", "clip", "seed", "save-every")]
    assert options == [100, 0, 1, 1000]


def test_a_paddle_job_keeps_its_warm_up_and_its_saves(tmp_path, data):
    arguments = {"warmup_ratio": 0.04, "lr_scheduler_type": "constant_with_warmup"}
    arguments |= {"save_steps": 2, "save_total_limit": 1}
    job = paddle_job(tmp_path / "run/checkpoint-2", 0.005, **arguments)
    run = train(job.parent, "--resume auto", *data, "--stop-at 8")
    assert run.column("lr") == pytest.approx([0.005, 0.0075] + [0.01] * 4)
    assert run.checkpoints == ["checkpoint-2", "checkpoint-6", "checkpoint-8"]
    assert (run.last / "model_state.pdparams").exists()


@pytest.mark.parametrize(
    ("rate", "arguments", "words"),
    [
        (0.0098, {"lr_scheduler_type": "polynomial"}, ": --schedule linear|cosine|constant"),
        (0.003, {}, "has reached the learning rate 0.003"),
        (0.0098, {"adaptive_norm_clip": True}, "--fresh-clip"),
        (0.0098, {"save_strategy": "epoch"}, ": --save-every N"),
    ],
)
def test_a_paddle_job_that_would_change_is_refused(tmp_path, data, rate, arguments, words):
    job = paddle_job(tmp_path / "job", rate, **arguments)
    assert words in refusal(tmp_path / "run", "--resume", job, *data)


@pytest.mark.parametrize(("step", "scheduled"), [(5, 2), (2, 3)])
def test_the_schedule_and_adam_keep_their_own_counts(tmp_path, data, step, scheduled):
    """As after three fp16 overflows, and as with the schedule of PaddleNLP's pre-training."""
    job = paddle_job(tmp_path / "job", 0.01 - 1e-4 * scheduled, SINGLE, scheduled)
    state = pickle.loads((job / "optimizer.pdopt").read_bytes())
    state["LR_Scheduler"]["last_epoch"] = scheduled
    (job / "optimizer.pdopt").write_bytes(pickle.dumps(state))
    set_step(job, step)
    first = train(tmp_path / "run", "--resume", job, *data, f"--stop-at {step + 1}")
    run = train(first.output, "--resume auto", *data, f"--stop-at {step + 2}")
    assert run.column("lr") == pytest.approx([0.01 - 1e-4 * (scheduled + i) for i in range(2)])
    assert run_of(run.last)["trainer"]["adam-steps"] == 4


def test_a_parameter_with_its_own_count_needs_consent(tmp_path, data):
    job = shutil.copytree(SINGLE, tmp_path / "job")
    state = pickle.loads((job / "optimizer.pdopt").read_bytes())
    for suffix, beta in [("beta1_pow_acc_0", 0.9), ("beta2_pow_acc_0", 0.999)]:
        value = next(value for key, value in state.items() if key.endswith(suffix))
        (value[1] if isinstance(value, tuple) else value)[...] = beta**2  # thawed a step late
    (job / "optimizer.pdopt").write_bytes(pickle.dumps(state))
    flags = ("--resume", job, *data, "--stop-at 3")
    assert refusal(tmp_path / "run", *flags).endswith("give --drop step-counts")
    run = train(tmp_path / "run", *flags, "--drop step-counts")
    assert run_of(run.last)["trainer"]["adam-steps"] == 3


def test_a_save_before_the_first_step_needs_no_moments(tmp_path, data):
    job = paddle_job(tmp_path / "job", 0.01, SINGLE, scheduled=0)
    set_step(job, 0)
    (job / "optimizer.pdopt").write_bytes(pickle.dumps({}))
    run = train(tmp_path / "run", "--resume", job, *data, "--stop-at 2")
    batch = json.loads((SINGLE / "trainer_state.json").read_text())["consumed_samples"] // 2
    flags = f"--steps 100 --stop-at 2 --lr 0.01 --clip 0 --seed 1 --global-batch {batch}"
    decay = run_of(run.last)["weight_decay"]
    fresh = train(tmp_path / "fresh", "--model", job, *data, flags, f"--weight-decay {decay}")
    assert run.curve == fresh.curve


@pytest.mark.parametrize("missing", ["optimizer.pdopt", "scheduler.pdparams"])
def test_auto_does_not_advise_zero_moments_for_a_cut_save(tmp_path, data, missing):
    output = tmp_path / "run"
    shutil.copytree(SINGLE, output / "checkpoint-2")
    (shutil.copytree(SINGLE, output / "checkpoint-3") / missing).unlink()
    run = finish(start(output, "--resume auto", *data, "--stop-at 3"), output)
    assert "--fresh-optimizer" not in run.said
    assert "passed over checkpoint-3" in run.said or "may have been cut off" in run.said


@pytest.mark.parametrize("save_format", ["paddle", "native"])
def test_a_fused_job_stays_fused(tmp_path, data, save_format):
    job = convert(PADDLE, tmp_path / "job", "--to", "paddle", "--fuse", "qkv,ffn")
    train(tmp_path / "run", "--resume", job, *data, "--stop-at 3 --save-format", save_format)
    run = train(tmp_path / "run", "--resume auto", *data, "--stop-at 4 --save-format paddle")
    weights = pickle.loads((run.last / "model_state.pdparams").read_bytes())
    assert "llama.layers.0.self_attn.qkv_proj.weight" in weights
    assert "llama.layers.0.mlp.gate_up_fused_proj.weight" in weights


def test_a_job_of_paddleformers_is_saved_for_paddleformers(tmp_path, data):
    sample = DATA / "paddle-unified/llama/sharding2-v2"
    job = shutil.copytree(sample, tmp_path / "run/checkpoint-2")
    data[1].write_bytes(bytes(400))  # the sample has a smaller vocabulary
    run = train(job.parent, "--resume auto", *data, "--steps 5 --stop-at 3 --lr 0.01")
    assert (run.last / "trainer_state.bin").exists()


@pytest.mark.parametrize(
    ("sample", "asked", "batch"),
    [
        ("dcp/dp3", "steps seq-len global-batch schedule warmup-steps clip", 2),
        ("deepspeed/zero3-dp4", "steps seq-len schedule warmup-steps clip", 4),
        ("megatron/tp2-dp2-buckets", "steps seq-len clip", 12),
    ],
)
def test_what_a_checkpoint_lacks_is_asked_for(tmp_path, data, sample, asked, batch):
    source = ("--resume", torch_files.DATA / sample, "--model", torch_files.config_of(sample)[1])
    message = refusal(tmp_path / "run", *source, "--data", data[1])
    flags = [word[2:] for word in message.rpartition(":")[2].split() if word.startswith("--")]
    assert flags == asked.split()

    values = {"steps": 4, "seq-len": 8, "global-batch": 2, "schedule": "constant"}
    answers = [f"--{flag} {values.get(flag, 0)}" for flag in flags]
    run = train(tmp_path / "run", *source, "--data", data[1], *answers)
    assert run.column("lr") == [0.01]
    assert run_of(run.last)["consumed_samples"] == 4 * batch


def test_a_save_without_a_step_makes_up_no_setting(tmp_path, data):
    source = torch_files.DATA / "dcp/dp3", "--model", torch_files.config_of("dcp/dp3")[1]
    train(tmp_path / "run", "--resume", *source, *data, "--steps 3")
    assert "--global-batch N" in refusal(tmp_path / "run", "--resume auto --steps 4", *data)


@pytest.mark.parametrize(("name", "state"), [("ema.pt", "ema"), ("dataloader.pt", "dataloader")])
def test_state_that_the_trainer_lacks_needs_consent(tmp_path, data, name, state):
    job = shutil.copytree(PADDLE, tmp_path / "job")
    (job / name).write_bytes(b"state")
    flags = ("--resume", job, *data, "--stop-at 3")
    assert refusal(tmp_path / "run", *flags).endswith(f"give --drop {state}")
    train(tmp_path / "run", *flags, "--drop", state)
    train(tmp_path / "weights", "--model", job, *data, "--steps 1")


def test_an_optimizer_that_is_not_read_is_not_taken_for_none(tmp_path, data):
    job = convert(PADDLE, tmp_path / "job", "--to", "hf")
    (job / "optimizer.pt").write_bytes(b"state")
    flags = ("--resume", job, *data, "--steps 1")
    assert "--drop optimizer" in refusal(tmp_path / "run", *flags)
    train(tmp_path / "run", *flags, "--drop optimizer")


def test_norms_go_on_decaying_where_they_did(tmp_path, data):
    flags = "--lr 0.1 --weight-decay 0.5 --epsilon 1e30 --precision fp32 --decay-vectors"
    model = ("--model", write_config(tmp_path), *data, SCHEDULE)
    first = train(tmp_path / "first", *model, flags, "--stop-at 1 --save-format dcp")
    (first.last / "reshard.json").unlink()
    run = train(tmp_path / "run", "--resume", first.last, *model, "--stop-at 2")
    np.testing.assert_allclose(state_of(run.last)["model.norm.weight"], 0.95**2, rtol=1e-6)


def test_groups_with_rates_of_their_own_need_consent(tmp_path, data):
    config = torch_files.config_of("dcp/dp3")
    whole = convert(
        torch_files.DATA / "dcp/dp3", tmp_path / "whole", "--to", "safetensors", *config
    )
    content = whole.read_bytes()
    assert content.count(rb"\"lr\": 0.01") == 2
    whole.write_bytes(content.replace(rb"\"lr\": 0.01", rb"\"lr\": 0.02", 1))
    flags = ("--resume", whole, *data, SCHEDULE, "--lr 0.01")
    assert refusal(tmp_path / "run", *flags).endswith("give --drop groups")


def test_adaptive_clipping_goes_on_from_paddles_files_and_into_them(tmp_path, data):
    """A mean whose gradient is clipped grows by a known factor."""
    job = paddle_job(tmp_path / "job", 0.0098)
    paddle_clip.add_state(job)
    run = train(tmp_path / "run", "--resume", job, *data, "--stop-at 3 --save-format paddle")
    before = {k: v for state in paddle_clip.read_state(job) for k, v in state.items()}
    (after,) = paddle_clip.read_state(run.last)
    assert [after[key] for key in ("steps", "clip_ratio", "beta")] == [3, 1.03, 0.98]
    clipped = [key for key in before if "." in key and after[key][2] == before[key][2] + 1]
    assert len(clipped) > 10
    for key in clipped:
        assert after[key][1][0] == pytest.approx(before[key][1][0] * (0.98 + 0.02 * 1.03), rel=1e-6)
