"""Which topologies a Paddle job can have, and what follows from one."""

import re
import shutil

import pytest

from support import llama, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint, load, save
from support.paddle_model import read_single
from support.program import convert, refusal, report

OLD = samples.FOLDER / "llama/paddle2.6-pp2-sharding2-v2"
SINGLE = samples.FOLDER / "llama/single"


def changed_config(folder, sample, **changes):
    save(folder / "config.json", load(sample / "config.json") | changes)
    return folder / "config.json"


@pytest.mark.every_case
@pytest.mark.parametrize("change", [{"intermediate_size": 22}, {"vocab_size": 41}], ids=str)
def test_config_that_cuts_tensors_without_stored_shapes(tmp_path, change):
    source = shutil.copytree(OLD, tmp_path / "source")
    changed_config(source, OLD, **change)
    assert "holds more of" in refusal(source, tmp_path / "out")


def test_version_is_the_checkpoints_own(tmp_path):
    flags = samples.JOBS["llama/pp2-sharding2-v1"].flags()
    out = convert(
        SINGLE, tmp_path / "out", "--pp", 2, "--sharding", 2, "--config", OLD / "config.json"
    )
    assert "llama_lm_head_pipe_0" in (out / "model_meta.json").read_text()
    newer = convert(OLD, tmp_path / "newer", *flags)
    (newer / "reshard.json").unlink()
    assert not report("inspect", newer)["variant"]["is_paddle2"]


def test_spare_rows_stay_while_there_is_room(tmp_path):
    source = samples.FOLDER / "gpt/tp2"
    config = changed_config(tmp_path, source, vocab_size=41)
    staged = convert(source, tmp_path / "staged", "--pp", 2, "--config", config)
    assert_same_checkpoint(convert(staged, tmp_path / "back", "--pp", 1), source)
    notes = report("convert", staged, tmp_path / "whole", "--tp", 1, "--pp", 1)["notes"]
    assert any("1 spare row(s)" in note for note in notes)
    assert read_single(tmp_path / "whole")[0].weight.shape == (41, 16)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--stage-layers", "2,0,2"], "first and the last"),
        (["--stage-layers", "2,1"], "adds up to 3"),
        (["--sharding", 2, "--strategy", "v2", "--bucket-mb", 1, "--paddle-version", 2], "256"),
    ],
)
def test_jobs_that_cannot_exist(tmp_path, flags, words):
    assert words in refusal(SINGLE, tmp_path / "out", *flags)


def test_stages_of_chosen_sizes(tmp_path):
    result = report("convert", SINGLE, tmp_path / "out", "--stage-layers", "0,3,1")
    assert any("seg_method=[0, 1, 4]" in note for note in result["notes"])
    middle = load(tmp_path / "out/model_state.pp01.pdparams")
    assert {name.split(".")[2] for name in middle if "layers" in name} == {"0", "1", "2"}
    (tmp_path / "out/reshard.json").unlink()
    assert report("inspect", tmp_path / "out")["topology"]["stage_layers"] == [0, 3, 1]
    assert_same_checkpoint(convert(tmp_path / "out", tmp_path / "back", "--pp", 1), SINGLE)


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
    ("job", "words"),
    [
        (Job(pp=2, vpp=2), "only with pp 3 or more"),
        (Job(vpp=2), "needs a pipeline"),
        (Job(pp=2, sharding=2, strategy="stage2"), "in a pipeline"),
        (Job(pp=2, sharding=2, strategy="stage3"), "in a pipeline"),
        (Job(tp=2, sharding=2, strategy="stage3"), "with tensor parallelism"),
        (Job(tp=2, kv_heads=1, fuse_qkv=True), "tp 2 does not divide the 1 heads"),
    ],
)
def test_refuses_what_paddle_cannot_run(tmp_path, job, words):
    source = llama.write(tmp_path / "source", Job(kv_heads=job.kv_heads))
    assert words in refusal(source, tmp_path / "out", *job.flags())
