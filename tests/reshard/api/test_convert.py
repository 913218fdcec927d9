"""What `convert` does around the tensors: its target, its report, and the run's state."""

import re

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
    refusal(source, target, *FLAGS, "--force")
    assert file_bytes(target) == before


def test_source_is_left_alone(tmp_path):
    source = samples.copy("llama/sharding4-v1", tmp_path / "source")
    convert(source, tmp_path / "out", *FLAGS)
    refusal(source, source, *FLAGS, "--force")
    assert file_bytes(source) == file_bytes(SOURCE)


def test_like_with_a_tied_head_cannot_drop_an_untied_one(tmp_path):
    source = llama.write(tmp_path / "source", Job(layers=2))
    like = samples.FOLDER / "llama-tied/single"
    assert "lm_head.weight" in refusal(source, tmp_path / "out", "--like", like)


def test_dry_run_writes_nothing(tmp_path):
    planned = report("convert", SOURCE, tmp_path / "out", *FLAGS, "--dry-run")
    assert list(tmp_path.iterdir()) == []
    done = report("convert", SOURCE, tmp_path / "out", *FLAGS)
    for key in "format", "topology", "files", "resume_with":
        assert planned[key] == done[key]


@pytest.mark.parametrize(
    ("sample", "flags", "works", "fails"),
    [
        ("llama/single", ["--tp", 3], {1, 2}, {4}),
        ("llama/single", ["--tp", 4], {1, 2}, {3}),  # 4 heads, but an FFN of 26
        ("llama/single", ["--pp", 9], {1, 2, 3, 4}, {8}),
        ("llama-vpp/single", ["--pp", 3, "--vpp", 4], {1, 2}, {3}),
        ("gpt/single", ["--tp", 3], {1, 2}, {4}),
    ],
)
@pytest.mark.parametrize("mode", [[], ["--dry-run"]])
def test_impossible_degree_lists_those_that_work(tmp_path, sample, flags, works, fails, mode):
    message = refusal(samples.FOLDER / sample, tmp_path / "out", *flags, *mode)
    listed = re.findall(r"\d+(?:(?:,| or| and) \d+)+", message)
    assert listed, message
    degrees = {int(number) for number in re.findall(r"\d+", listed[-1])}
    assert works <= degrees, message
    assert not fails & degrees, message


@pytest.mark.parametrize(
    "job",
    [
        Job(pp=2, vpp=2),
        Job(vpp=2),
        Job(pp=2, sharding=2, strategy="stage2"),
        Job(pp=2, sharding=2, strategy="stage3"),
        Job(tp=2, sharding=2, strategy="stage3"),
        Job(tp=2, kv_heads=1, fuse_qkv=True),
    ],
)
def test_refuses_what_paddle_cannot_run(tmp_path, job):
    source = llama.write(tmp_path / "source", Job(kv_heads=job.kv_heads))
    assert refusal(source, tmp_path / "out", *job.flags())


def test_report(tmp_path):
    result = report("convert", SOURCE, tmp_path / "out", *FLAGS)
    written = sum(path.stat().st_size for path in (tmp_path / "out").glob("*.pd*"))
    assert result["format"] == "paddle"
    assert result["bytes_written"] >= written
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


def test_example_gives_no_state(tmp_path):
    example = llama.write(tmp_path / "example", samples.JOBS["llama/tp2-pp2-sharding2-v2"])
    assert_same_checkpoint(convert(SOURCE, tmp_path / "out", "--like", example), EXPECTED)


def test_example_of_another_model_is_refused(tmp_path):
    for example in "llama-tied/pp2-sharding2-v1", "gpt/tp2":
        assert refusal(SOURCE, tmp_path / "out", "--like", samples.FOLDER / example)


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
