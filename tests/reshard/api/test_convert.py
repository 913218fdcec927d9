"""What `convert` does around the tensors: its target, its report, and the run's state."""

import shlex

import pytest

from support import llama, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint, editing, load, save
from support.program import convert, file_bytes, fingerprint, refusal, report, reshard

SOURCE = samples.FOLDER / "llama/sharding4-v1"
EXPECTED = samples.FOLDER / "llama/tp2-pp2-sharding2-v2"
FLAGS = ["--tp", 2, "--pp", 2, "--sharding", 2, "--strategy", "v2"]


def test_existing_target_needs_force(tmp_path):
    target = samples.copy("llama/tp2", tmp_path / "out")
    before = file_bytes(target)
    assert "--force" in refusal(SOURCE, target, *FLAGS)
    assert file_bytes(target) == before
    assert_same_checkpoint(convert(SOURCE, target, *FLAGS, "--force"), EXPECTED)
    assert list(tmp_path.iterdir()) == [target]


def test_failure_keeps_a_forced_target(tmp_path):
    target = samples.copy("llama/tp2", tmp_path / "out")
    source = samples.copy("llama/tp2", tmp_path / "source")
    with editing(source / "optimizer.tp01.pdopt") as optimizer:  # found only while copying
        optimizer["master_weights"]["create_parameter_8.w_0"][1][3] += 1
    before = file_bytes(target)
    assert "optimizer.tp01.pdopt" in refusal(source, target, *FLAGS, "--force")
    assert file_bytes(target) == before


def test_source_is_left_alone(tmp_path):
    source = samples.copy("llama/sharding4-v1", tmp_path / "source")
    convert(source, tmp_path / "out", *FLAGS)
    assert "being read" in refusal(source, source, *FLAGS, "--force")
    assert file_bytes(source) == file_bytes(SOURCE)


def test_report_has_the_bytes_and_the_jobs_flags(tmp_path):
    result = report("convert", SOURCE, tmp_path / "out", *FLAGS)
    written = sum(path.stat().st_size for path in (tmp_path / "out").iterdir())
    written -= (tmp_path / "out/reshard.json").stat().st_size
    assert result["format"] == "paddle"
    assert result["bytes_written"] == written
    assert result["dropped"] == []
    for flag in [
        "--tensor_parallel_degree 2",
        "--pipeline_parallel_degree 2",
        "--sharding_parallel_degree 2",
        "split_param",
        "--amp_master_grad",
        "--load_sharded_model",
    ]:
        assert flag in result["resume_with"]


@pytest.mark.parametrize("to", ["paddle", "native"])
def test_bytes_do_not_depend_on_threads_or_memory(tmp_path, to):
    source = llama.write(tmp_path / "source", Job(layers=2, hidden=512, ffn=1400, sharding=3))
    flags = ["--to", to, *FLAGS]
    one = convert(source, tmp_path / "one", *flags, "--threads", 1)
    many = convert(source, tmp_path / "many", *flags, "--threads", 8, "--memory", "32M")
    assert file_bytes(one) == file_bytes(many)


@pytest.mark.parametrize("middle", ["paddle", "native", "safetensors"])
def test_schedule_and_history_carry_over(tmp_path, middle):
    source = samples.copy("llama/tp2", tmp_path / "source")
    schedule = {"last_epoch": 2, "last_lr": 1e-4 / 3}
    save(source / "scheduler.pdparams", schedule)
    for path in source.glob("*.pdopt"):
        with editing(path) as optimizer:
            optimizer["LR_Scheduler"] = schedule
    with editing(source / "trainer_state.json") as state:
        state["log_history"] = [{"loss": 0.1 + 0.2, "note": 'a "b"\n\N{SNOWMAN}'}]
    between = tmp_path / f"between.{middle}"
    convert(source, between, "--to", middle)
    out = convert(between, tmp_path / "out", *Job(sharding=2).flags())
    assert load(out / "scheduler.pdparams") == schedule
    assert load(out / "optimizer.shard01.pdopt")["LR_Scheduler"] == schedule
    assert load(out / "trainer_state.json") == state


def test_random_state_is_kept_only_for_the_same_topology(tmp_path):
    source = samples.FOLDER / "llama/single"
    same = convert(source, tmp_path / "same")
    assert file_bytes(same)["rng_state.pth"] == file_bytes(source)["rng_state.pth"]
    notes = report("convert", source, tmp_path / "other", "--tp", 2)["notes"]
    assert list((tmp_path / "other").glob("rng_state*")) == []
    assert any("rng_state" in note for note in notes)


@pytest.mark.parametrize("family", ["llama", "llama-tied", "gpt"])
def test_synth_makes_one_state_in_any_topology(tmp_path, family):
    config = samples.FOLDER / family / "single/config.json"
    runs = {"single": [], "split": FLAGS, "other seed": ["--seed", 5]}
    for name, flags in runs.items():
        reshard("synth", config, tmp_path / name, "--to", "paddle", *flags)
    assert_same_checkpoint(
        convert(tmp_path / "single", tmp_path / "out", *FLAGS), tmp_path / "split"
    )
    assert fingerprint(tmp_path / "other seed") != fingerprint(tmp_path / "single")


def test_report_fits_a_terminal_and_its_flags_can_be_pasted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.copy("llama/single", tmp_path / "source")
    command = ["convert", "source", "it's --out", "--tp", 2, "--sharding", 2, "--dry-run"]
    lines = reshard(*command).stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[1] == "Resume with:"
    count = next(n for n, line in enumerate(lines[2:], 1) if not line.endswith("\\"))
    pasted = "\n".join(lines[2 : 2 + count]).replace("\\\n", "")
    assert count > 1
    assert shlex.split(pasted) == shlex.split(report(*command)["resume_with"])
    assert "it's --out" in shlex.split(pasted)
