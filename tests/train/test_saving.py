"""Saves in the background: consistent, atomic, loud when they fail, and flat in memory."""

import os
import random
import re
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support.training import (
    assert_all_end,
    assert_same_state,
    descendants,
    finish,
    large,
    metrics_of,
    refusal,
    start,
    train,
    wait_until,
    write_config,
)

RUN = "--seq-len 8 --global-batch 4 --lr 1e-2"
ENDLESS = f"{RUN} --steps 1000000 --schedule constant"
# The state is large beside the work of a step, so that saves take most of the time.
WIDE = {"hidden_size": 192, "intermediate_size": 768}


def start_quietly(output, *arguments):
    """Nobody reads the steps' lines, which would fill a pipe."""
    return start(output, *arguments, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("topology", ["", "--precision fp32 --sharding 2 --strategy stage3"])
def test_background_saves_equal_synchronous_ones(tmp_path, topology):
    config = write_config(tmp_path, **WIDE)
    flags = ("--model", config, RUN, "--steps 5 --save-every 1 --segment-size 1000", topology)
    run = train(tmp_path / "background", *flags)
    expected = train(tmp_path / "synchronous", *flags, "--sync-save")
    assert run.checkpoints == [f"checkpoint-{step}" for step in range(1, 6)]
    for file in expected.output.glob("checkpoint-*/*"):
        assert (run.output / file.relative_to(expected.output)).read_bytes() == file.read_bytes()

    assert set(expected.bytes_of("staging")) == {0}
    saved = sum(file.stat().st_size for file in run.last.glob("*.safetensors"))
    assert sum(run.bytes_of("staging")) == pytest.approx(saved, rel=0.01)


@pytest.mark.parametrize("flags", ["--dp 2", "--save-format paddle"])
def test_keeps_two_beside_the_newest(tmp_path, flags):
    config = write_config(tmp_path)
    run = train(
        tmp_path / "run", "--model", config, RUN, "--steps 11 --save-every 3 --keep 2", flags
    )
    assert run.checkpoints == ["checkpoint-11", "checkpoint-6", "checkpoint-9"]


def test_weights_alone_do_not_replace_a_whole_state(tmp_path):
    run = train(tmp_path, "--model", write_config(tmp_path), ENDLESS, "--stop-at 1")
    assert "can be resumed" in refusal(
        tmp_path, "--resume auto --stop-at 2 --save-format hf --keep 1"
    )
    assert run.checkpoints == ["checkpoint-1"]


@pytest.mark.parametrize("flags", ["", "--sync-save", "--sharding 2"])
def test_a_failed_save_fails_the_run_and_deletes_nothing(tmp_path, flags):
    def limit_files():  # Open MPI's shared memory must still fit
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, 5 << 20))

    config = write_config(tmp_path, **WIDE)
    common = (ENDLESS, "--save-every 2 --keep 1", flags)
    run = train(tmp_path / "run", "--model", config, *common, "--stop-at 2")
    message = refusal(run.output, "--resume auto", *common, preexec_fn=limit_files)
    assert "saving step 4" in message
    assert "File too large" in message
    assert run.checkpoints == ["checkpoint-2"]
    train(run.output, "--resume auto --stop-at 3")


def test_one_notice_where_memory_cannot_be_locked(tmp_path):
    def forbid_locking():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))

    if "sanitize" in os.environ.get("RESHARD", ""):
        pytest.skip("AddressSanitizer replaces mlock with a call that always succeeds")
    launcher = ["setpriv --bounding-set -ipc_lock"] if os.geteuid() == 0 else []
    flags = ("--model", write_config(tmp_path), RUN, "--steps 4 --save-every 1 --sharding 2")
    run = train(tmp_path / "run", *flags, launcher=launcher, preexec_fn=forbid_locking)
    assert run.stderr.count("ulimit -l") == 1
    assert len(run.checkpoints) == 4


@pytest.mark.parametrize(
    ("topology", "to_all"), [("", False), ("--sharding 2", False), ("--pp 2", True)]
)
def test_sigterm_saves_and_exits(tmp_path, topology, to_all):
    """Slurm and systemd send it to all of a job's processes."""
    flags = ("--model", write_config(tmp_path), ENDLESS, topology)
    process = start_quietly(tmp_path / "run", *flags)
    wait_until(lambda: len(metrics_of(tmp_path / "run")) >= 3, process)
    for pid in [*descendants(process.pid) * to_all, process.pid]:
        os.kill(pid, signal.SIGTERM)
    run = finish(process, tmp_path / "run")
    assert run.status == 0, run.stderr
    assert run.checkpoints == [run.last.name]
    expected = train(tmp_path / "expected", *flags, "--stop-at", run.column("step")[-1])
    assert_same_state(run.last, expected.last)


def test_a_killed_rank_ends_all(tmp_path):
    process = start_quietly(tmp_path / "run", "--model", write_config(tmp_path), ENDLESS, "--dp 3")
    wait_until(lambda: metrics_of(tmp_path / "run"), process)
    family = descendants(process.pid)
    os.kill(family[-1], signal.SIGKILL)
    run = finish(process, tmp_path / "run")
    assert run.status == 2
    assert "killed by signal 9" in run.stderr
    assert_all_end(family)


@pytest.mark.parametrize(
    ("flags", "kills"),
    [("", 4), ("--sharding 2", 2), ("--save-format paddle", 2), large("--pp 2 --dp 2", 20)],
)
def test_a_kill_at_any_moment_leaves_a_checkpoint(tmp_path, monkeypatch, flags, kills):
    for name in ("TMPDIR", "OMPI_MCA_btl_vader_backing_directory"):  # a killed mpirun leaves files
        monkeypatch.setenv(name, str(tmp_path))
    output = tmp_path / "run"
    first = ("--model", write_config(tmp_path, **WIDE), ENDLESS, flags)
    again = ("--resume auto --save-every 1 --keep 1", flags)
    train(output, *first, "--stop-at 1")
    delays = random.Random(1)
    for _ in range(kills):
        goal = len(metrics_of(output)) + 2
        process = start_quietly(output, *again)
        wait_until(lambda goal=goal: len(metrics_of(output)) >= goal, process)
        family = descendants(process.pid)
        time.sleep(delays.uniform(0, 0.05))
        process.kill()
        finish(process, output)
        assert_all_end(family)

    stop = f"--stop-at {len(metrics_of(output)) + 1}"
    run = train(output, *again, stop)
    expected = train(tmp_path / "expected", *first, stop)
    assert len(run.checkpoints) == 2
    assert run.column("loss") == expected.column("loss")
    assert_same_state(run.last, expected.last)


def test_two_runs_cannot_share_a_folder(tmp_path):
    flags = ("--model", write_config(tmp_path), ENDLESS)
    process = start_quietly(tmp_path / "run", *flags)
    wait_until(lambda: metrics_of(tmp_path / "run"), process)
    try:
        assert "another run" in refusal(tmp_path / "run", *flags)
    finally:
        process.terminate()
    assert finish(process, tmp_path / "run").status == 0


@pytest.mark.parametrize("flags", ["--sharding 2", large("--save-format paddle")])
def test_memory_is_flat_over_100_saves(tmp_path, flags):
    def usage_after(steps):
        wait_until(lambda: len(metrics_of(output)) >= steps, process)
        pid = (descendants(process.pid) or [process.pid])[-1]
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return int(peak[1]), len(os.listdir(f"/proc/{pid}/fd"))

    if "sanitize" in os.environ.get("RESHARD", ""):
        pytest.skip("AddressSanitizer holds on to freed memory; it finds leaks by itself")
    output = tmp_path / "run"
    config = write_config(tmp_path)
    process = start_quietly(output, "--model", config, ENDLESS, "--save-every 1 --keep 2", flags)
    try:
        (early_kib, early_files), (late_kib, late_files) = usage_after(30), usage_after(130)
    finally:
        process.terminate()
    assert finish(process, output).status == 0
    assert late_kib - early_kib < 1024
    assert late_files < early_files + 20
