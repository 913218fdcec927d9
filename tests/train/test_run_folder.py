"""The trainer overwrites and deletes nothing that is still needed, or that is not its own."""

import json
import os
import shutil

import pytest

from support.program import convert
from support.training import assert_same_state, metrics_of, refusal, train, write_config

RUN = "--steps 100 --seq-len 8 --global-batch 2 --lr 1e-2"
# Its tensors lie far from both ends of the file.
WIDE = {"hidden_size": 96, "intermediate_size": 192}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    config = write_config(folder, **WIDE)
    return train(folder / "run", "--model", config, RUN, "--stop-at 6 --save-every 2").output


@pytest.fixture
def output(saved, tmp_path):
    """A run's folder with steps 2, 4 and 6."""
    return shutil.copytree(saved, tmp_path / "run")


def contents(path):
    return {str(f.relative_to(path)): f.read_bytes() for f in path.rglob("*") if f.is_file()}


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def flip_a_bit(checkpoint):
    victim = next(checkpoint.glob("*.safetensors"))
    before = victim.stat()
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    victim.write_bytes(content)
    os.utime(victim, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_rollback_sets_later_saves_aside(saved, output):
    run = train(output, "--resume", output / "checkpoint-2", "--lr 1e-3 --keep 1 --stop-at 4")
    assert run.stderr.startswith("WARNING: the checkpoints from step 3 on are set aside")
    assert steps_in(output) == [2, 4]
    for name in ("checkpoint-4", "checkpoint-6"):
        assert contents(output / "abandoned-1" / name) == contents(saved / name)
    assert metrics_of(output / "abandoned-1") == metrics_of(saved)
    assert_same_state(convert(output, output.with_name("converted")), run.last)

    run = train(output, "--resume auto --stop-at 8")
    assert "after step 4" in run.stderr
    assert steps_in(output) == [6, 8]
    train(output, "--resume", output / "checkpoint-6", "--stop-at 7")
    assert steps_in(output / "abandoned-1") == [4, 6]
    assert steps_in(output / "abandoned-2") == [8]


@pytest.mark.parametrize("flags", ["--stop-at 2", "--seq-len 100000"])
def test_a_rollback_that_takes_no_step_changes_nothing(saved, output, flags):
    attempt = train if "--stop-at" in flags else refusal
    attempt(output, "--resume", output / "checkpoint-2", flags)
    assert contents(output) == contents(saved)


def test_a_start_from_elsewhere_becomes_the_folders_newest(saved, output, tmp_path):
    """So a run that dies before its first save is not followed by the old one."""
    source = train(
        tmp_path / "other", "--resume", saved / "checkpoint-2", "--lr 1 --stop-at 4"
    ).last
    train(output, "--resume", source, "--lr 1e-3 --stop-at 5 --keep 1")
    assert steps_in(output) == [2, 4, 5]
    assert_same_state(output / "checkpoint-4", source)
    assert contents(output / "abandoned-1/checkpoint-4") == contents(saved / "checkpoint-4")


@pytest.mark.parametrize("damage", ["bit", "cut"])
def test_keep_does_not_count_a_damaged_checkpoint(output, damage):
    if damage == "bit":
        flip_a_bit(output / "checkpoint-4")
    else:
        os.truncate(next((output / "checkpoint-4").glob("*.safetensors")), 1000)
    run = train(output, "--resume auto --stop-at 7 --keep 2")
    assert steps_in(output) == [2, 4, 6, 7]
    assert "WARNING: --keep neither counts nor deletes checkpoint-4" in run.stderr
    train(output, "--resume auto --stop-at 8")
    assert steps_in(output) == [4, 6, 7, 8]


def test_keep_leaves_a_checkpoint_from_before_a_divergence(tmp_path):
    flags = "--lr 1000 --weight-decay 0.1 --save-every 1 --keep 1"
    message = refusal(tmp_path / "run", "--model", write_config(tmp_path), RUN, flags)
    assert "was not applied" in message
    good, bad = steps_in(tmp_path / "run")
    assert "was not applied" in refusal(tmp_path / "run", "--resume auto --lr 1e-5")
    source = tmp_path / f"run/checkpoint-{good}"
    train(tmp_path / "run", "--resume", source, f"--lr 1e-5 --stop-at {bad}")


@pytest.mark.parametrize("what", ["added", "edited", "converted", "other run", "linked", "no list"])
def test_keep_deletes_only_its_own(output, tmp_path, what):
    old = output / "checkpoint-2"
    if what == "added":
        (old / "evaluation").mkdir()
        (old / "evaluation/scores.json").write_text("{}")
    elif what == "edited":
        (old / "reshard.json").write_text((old / "reshard.json").read_text() + " ")
    elif what == "no list":
        (output / "reshard-saves.json").write_text("{")
    else:
        moved = old.rename(tmp_path / "moved")
        if what == "converted":
            convert(moved, old, "--sharding", "2")
        elif what == "linked":
            old.symlink_to(moved)
        else:
            flags = ("--model", write_config(tmp_path, **WIDE), RUN, "--stop-at 2 --seed 1")
            train(tmp_path / "other", *flags).last.rename(old)
    (output / "checkpoint-1").mkdir()
    (output / "checkpoint-3.partial").mkdir()
    beside = [output / name / "notes" for name in (".", "checkpoint-1", "checkpoint-3.partial")]
    for path in beside:
        path.write_text("mine")
    before = contents(old.resolve())
    train(output, "--resume auto --stop-at 10 --keep 1")
    assert contents(old.resolve()) == before
    assert all(path.exists() for path in beside)
    assert (output / "checkpoint-4").exists() == (what == "no list")


@pytest.mark.parametrize("form", ["paddle", "safetensors", "dcp"])
def test_a_resume_saves_as_its_run_did(tmp_path, form):
    flags = f"--stop-at 2 --save-every 2 --keep 2 --sync-save --save-format {form}"
    train(tmp_path / "run", "--model", write_config(tmp_path), RUN, flags)
    run = train(tmp_path / "run", "--resume auto --stop-at 8")
    assert steps_in(run.output) == [4, 6, 8]
    assert run.bytes_of("staging") == [0]

    run = train(run.output, "--resume auto --stop-at 14 --keep 1 --save-format native")
    assert f"({form};" in run.stderr
    assert steps_in(run.output) == [4, 6, 8, 12, 14]


def test_keep_prunes_weights_too(tmp_path):
    flags = "--stop-at 4 --save-every 1 --keep 1 --save-format hf"
    run = train(tmp_path / "run", "--model", write_config(tmp_path), RUN, flags)
    assert steps_in(run.output) == [3, 4]


def test_a_converted_folder_as_the_output_hides_no_save(saved, tmp_path):
    output = convert(saved / "checkpoint-4", tmp_path / "run")
    assert "has checkpoints already" in refusal(output, "--model", write_config(tmp_path), RUN)
    assert "itself a checkpoint of step 4" in refusal(output, "--resume", saved / "checkpoint-2")
    assert "after step 4" in train(output, "--resume if-any --stop-at 6").stderr
    assert_same_state(output / "checkpoint-6", saved / "checkpoint-6")
    assert "after step 6" in train(output, "--resume auto --stop-at 7").stderr
    assert "after step 7" in train(output, "--resume", output, "--stop-at 8").stderr


def test_other_files_are_not_overwritten_by_logs(output, tmp_path):
    mine = tmp_path / "mine.json"
    mine.write_text(json.dumps([{"a": 1}]))
    assert "not the trainer's" in refusal(output, "--resume auto --trace", mine)
    mine.replace(output / "metrics.jsonl")
    assert "not the trainer's" in refusal(output, "--resume auto")
    assert json.loads((output / "metrics.jsonl").read_text()) == [{"a": 1}]
    (output / "metrics.jsonl").unlink()
    for stop in (7, 8):
        train(output, f"--resume auto --stop-at {stop} --trace", tmp_path / "trace.json")
        events = json.loads((tmp_path / "trace.json").read_text())
        assert {event["args"]["step"] for event in events if event["ph"] == "X"} == {stop}


def test_what_a_run_says_fits_a_terminal(output):
    run = train(".", "--resume checkpoint-2 --lr 1e-3 --stop-at 4 --sharding 2", cwd=output)
    assert "WARNING: " in run.stderr
    assert "\n  note: --lr overrides" in run.stderr
    assert max(len(line) for line in (run.stderr + run.stdout).splitlines()) <= 80
