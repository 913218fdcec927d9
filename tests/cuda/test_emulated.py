"""reshard-train --device cuda on the emulated GPU, against the CPU engine."""

import functools
import re
from pathlib import Path

import pytest

from support import training
from support.program import PROGRAM, fingerprint
from support.training import (
    FAMILIES,
    SMALL_PIECES,
    TEXT,
    assert_follows,
    gpu_script,
    large,
    train,
    write_config,
)

PROGRAMS = Path(PROGRAM).with_name("bin")
SHORT = "--steps 3 --seq-len 8 --global-batch 4 --lr 1e-2"
GRID = f"--dp 2 --tp 2 --pp 2 --overlap {SMALL_PIECES}"
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}

pytestmark = pytest.mark.skipif(
    not (PROGRAMS / "emulated.train").exists(), reason="this build has no CUDA"
)


def on_gpu(function, output, *arguments, **settings):
    """Calls train or refusal. `settings` are the emulation's, without EMULATED_."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "TRAINER", PROGRAMS / "emulated.train")
        for name, value in settings.items():
            patch.setenv(f"EMULATED_{name}", str(value))
        return function(output, *arguments, "--device cuda")


def outcome(output, *arguments):
    return training.finish(training.start(output, *arguments), output)


gpu_train = functools.partial(on_gpu, train)
gpu_refusal = functools.partial(on_gpu, training.refusal)


def test_a_grid_follows_the_cpu_saves_beside_training_and_resumes(tmp_path):
    model = write_config(tmp_path, tie_word_embeddings=True, attention_dropout=0.1)
    flags = ["--model", model, SHORT, "--precision fp32 --dropout 0.1"]
    cpu = train(tmp_path / "cpu", *flags)
    grid = gpu_train(tmp_path / "grid", *flags, GRID, "--save-every 1 --keep 3")
    assert_follows(grid, cpu)
    resume = ["--resume", grid.output / "checkpoint-1"]
    resumed = gpu_train(tmp_path / "resumed", *flags, *resume, f"--sharding 3 {SMALL_PIECES}")
    assert list(resumed.curve) == [2, 3]
    assert_follows(resumed, cpu)
    assert_follows(train(tmp_path / "back", *flags, *resume), cpu)


@pytest.mark.parametrize(
    "flags",
    [
        "--sharding 2 --strategy v2 --overlap --trace {}/trace.json",
        large("--sharding 3 --strategy stage3 --recompute"),
        large("--sharding 2 --strategy stage2 --dp 2"),
        large("--pp 2 --no-batch-p2p --sharding 2 --strategy v2 --overlap --release-grads"),
        large("--tp 3 --timers"),
    ],
)
def test_bf16_follows_the_cpu(tmp_path, flags):
    common = ["--model", write_config(tmp_path), SHORT, SMALL_PIECES]
    gpu = gpu_train(tmp_path / "gpu", *common, flags.format(tmp_path))
    assert_follows(gpu, train(tmp_path / "cpu", *common), tolerance=2e-2)


@pytest.mark.parametrize(
    ("config", "common", "topology"),
    [
        large({"num_hidden_layers": 4}, "--recompute", "--pp 2 --vpp 2 --delay-scale"),
        large({"model_type": "qwen2"}, "--adaptive-clip --ramp-from 2 --ramp-steps 2", "--dp 3"),
        large({"head_dim": 72}, "--seq-len 70 --global-batch 1", "--tp 3 --save-format dcp"),
        (FAMILIES["qwen3_moe"], "--steps 2", "--tp 2"),
        large(FAMILIES["ernie4_5"] | {"use_bias": True}, "", "--tp 3 --exact"),
        large(EXPERTS, "--dropout 0.1", "--dp 2 --ep 2 --pp 2 --overlap"),
        large(EXPERTS, "--recompute", "--tp 2 --sharding 2 --strategy stage3"),
    ],
)
def test_fp32_follows_the_cpu(tmp_path, config, common, topology):
    flags = ["--model", write_config(tmp_path, **config), SHORT, common, "--precision fp32"]
    gpu = gpu_train(tmp_path / "gpu", *flags, topology, SMALL_PIECES)
    assert_follows(gpu, train(tmp_path / "cpu", *flags))


@pytest.mark.parametrize("topology", ["--tp 2 --sharding 3 --strategy v2", large("--pp 2 --dp 3")])
def test_nccls_own_sums_keep_copies_equal(tmp_path, topology):
    """The emulated ring adds in another order in each group. Verifying compares the replicas."""
    flags = ["--model", write_config(tmp_path, tie_word_embeddings=True), SHORT, SMALL_PIECES]
    flags += ["--steps 2 --global-batch 3 --precision fp32 --save-format paddle"]
    gpu = gpu_train(tmp_path / "gpu", *flags, topology, LOG=1)
    assert "NCCL sums" in gpu.stderr
    assert_follows(gpu, train(tmp_path / "cpu", *flags), with_moments=True)


@pytest.mark.parametrize("family", ["ernie4_5", "qwen3_moe"])
def test_evaluation_follows_the_cpu(tmp_path, monkeypatch, family):
    text = tmp_path / "held-out.txt"
    text.write_bytes(TEXT.read_bytes()[200:225])
    config = write_config(tmp_path, **FAMILIES[family] | {"num_hidden_layers": 2})
    flags = ["--model", config, SHORT, "--steps 1 --precision fp32 --eval-data", text]
    run = gpu_train(tmp_path / "run", *flags)
    expected = pytest.approx(training.evaluate(run.last, text, "--seq-len 8")["loss"], rel=1e-5)
    assert run.column("eval_loss") == [expected]
    monkeypatch.setattr(training, "TRAINER", PROGRAMS / "emulated.train")
    assert training.evaluate(run.last, text, "--seq-len 8 --device cuda")["loss"] == expected


def test_the_head_takes_2048_rows_at_a_time(tmp_path):
    """A pass of 2,048 tokens, against logits that would fit 512 rows on a CPU. No step is taken,
    but the memory shows."""
    model = write_config(tmp_path, vocab_size=60000, hidden_size=12)
    done = train(
        tmp_path / "cpu", "--model", model, "--bytes --steps 1 --seq-len 2 --global-batch 1"
    )
    flags = ["--resume", done.last, "--seq-len 256 --global-batch 8 --drop dataloader"]
    logits = 2048 * 60000 * (4 + 2)
    assert gpu_train(tmp_path / "gpu", *flags, MIB=4000).bytes_of("activations")[0] > logits


def test_tf32_changes_fp32_a_little(tmp_path):
    flags = ["--model", write_config(tmp_path), SHORT, "--steps 1 --precision fp32"]
    plain = gpu_train(tmp_path / "plain", *flags)
    rounded = gpu_train(tmp_path / "rounded", *flags, "--tf32")
    assert rounded.curve != plain.curve
    assert_follows(rounded, plain, tolerance=2e-3)


@pytest.mark.parametrize("other", ["--dp 2 --ep 2", large("--tp 2 --sharding 2 --strategy v2")])
def test_exact_mode_with_experts_gives_the_same_bits_on_another_topology(tmp_path, other):
    model = write_config(tmp_path, **EXPERTS, num_hidden_layers=1)
    # The second rank's last pass is empty.
    flags = ["--model", model, SHORT, "--steps 2 --global-batch 3 --micro-batch 1 --exact"]
    one = gpu_train(tmp_path / "one", *flags, WITHOUT_CUBLAS=1)
    several = gpu_train(tmp_path / "several", *flags, other, WITHOUT_CUBLAS=1)
    assert several.curve == one.curve
    assert fingerprint(several.last) == fingerprint(one.last)
    assert_follows(one, train(tmp_path / "cpu", *flags), tolerance=2e-2)


def test_a_snapshot_lies_between_two_updates(tmp_path):
    flags = ["--model", write_config(tmp_path, num_hidden_layers=1), SHORT, "--global-batch 1"]
    beside = gpu_train(tmp_path / "beside", *flags, "--save-every 1 --keep 3")
    stopped = gpu_train(tmp_path / "stopped", *flags, "--stop-at 2")
    assert fingerprint(beside.output / "checkpoint-2") == fingerprint(stopped.last)
    resumed = gpu_train(stopped.output, *flags, "--resume auto")
    assert resumed.curve == beside.curve
    assert fingerprint(resumed.last) == fingerprint(beside.last)


def test_a_step_waits_for_the_gpu_once_and_saves_pin_once(tmp_path):
    flags = ["--model", write_config(tmp_path, num_hidden_layers=1), SHORT, "--micro-batch 2"]
    flags.append("--save-every 1 --adaptive-clip")
    runs = [gpu_train(tmp_path / f"{n}", *flags, f"--steps {n}", LOG=1) for n in (2, 4)]
    short, long = (run.stderr.count("the host waits") for run in runs)
    assert long - short == 2
    for run in runs:
        ring, *staging = map(int, re.findall(r"(\d+) bytes are pinned", run.stderr))
        assert (ring, staging) == (8 << 20, run.bytes_of("staging"))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (6, "or there was a network error: the emulated link is cut"),
        (0, "waited 2 s for the others in all-reduce on the dp group"),
    ],
)
def test_a_lost_peer_aborts_the_communicators(tmp_path, error, message):
    flags = ["--model", write_config(tmp_path), SHORT, "--dp 2", "" if error else "--timeout 2"]
    run = on_gpu(outcome, tmp_path / "run", *flags, STALL=1, ERROR=error)
    assert run.status == 2
    assert run.stderr.index(message) < run.stderr.index("a communicator is aborted")
    assert (run.curve, run.checkpoints) == ({}, [])


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ("", {"GPUS": 0}, "no GPU was found: no CUDA-capable device"),
        ("--dp 2", {"GPUS": 1}, "this host has 2 ranks and 1 GPU, but each rank needs its own"),
        ("", {"ARCHITECTURE": 7}, "has compute capability 7.0; bf16 needs 8.0 or more"),
        ("--seq-len 2000", {"MIB": 34}, "out of memory, for "),
    ],
)
def test_unfit_gpus_are_refused(tmp_path, flags, settings, message):
    common = ["--model", write_config(tmp_path), SHORT]
    assert message in gpu_refusal(tmp_path / "run", *common, flags, **settings)


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has a driver")
def test_the_real_program_says_that_it_finds_no_gpu(tmp_path):
    message = training.refusal(tmp_path, "--model", write_config(tmp_path), SHORT, "--device cuda")
    assert "no GPU was found: this machine has no NVIDIA driver; use --device cpu" in message


def test_the_script_for_real_gpus_runs(tmp_path):
    gpus = "2" if training.LARGE else "1"
    result = gpu_script(tmp_path, PROGRAMS / "emulated.", EMULATED_GPUS=gpus, PEAK_TFLOPS="1e-6")
    assert result.returncode == 0, result.stdout + result.stderr
    for figure in ("GB/s", "tokens/s", "of the stated 1e-6", "a save pauses", "PyTorch is not"):
        assert figure in result.stdout


def test_the_script_finds_wheels_and_goes_on_after_a_failure(tmp_path):
    wheel = tmp_path / "nvidia/cu13/lib"
    wheel.mkdir(parents=True)
    (wheel / "libcublas.so.13").touch()
    (tmp_path / "broken.bandwidth").symlink_to(PROGRAMS / "emulated.bandwidth")
    (tmp_path / "broken.train").write_text('#!/bin/sh\necho "with $LD_LIBRARY_PATH"; exit 2')
    (tmp_path / "broken.train").chmod(0o755)
    result = gpu_script(tmp_path, tmp_path / "broken.", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert str(wheel) in result.stderr
    assert result.stdout.endswith("Failed: is_exact\nFailed: measure_training\n")
