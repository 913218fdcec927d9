"""Requests that look harmless, and would cost a checkpoint or give a wrong one."""

import json
import shutil

import pytest

from support import llama, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint, load, save
from support.paddle_model import read_single
from support.program import convert, file_bytes, refusal, report, reshard

pytestmark = pytest.mark.every_case

OLD = samples.FOLDER / "llama/paddle2.6-pp2-sharding2-v2"
SINGLE = samples.FOLDER / "llama/single"


def without_optimizer(folder):
    for path in [*folder.glob("optimizer*"), *folder.glob("scheduler*")]:
        path.unlink()
    return folder


@pytest.fixture
def finished_run(tmp_path):
    """The final weights, beside a whole checkpoint and a save that was cut off."""
    run = without_optimizer(samples.copy("llama-tied/single", tmp_path / "run"))
    samples.copy("llama/tp2", run / "checkpoint-2")
    without_optimizer(samples.copy("llama/tp2", run / "checkpoint-4"))
    return run


def test_force_spares_a_run_folder(finished_run):
    before = file_bytes(finished_run / "checkpoint-2")
    assert "checkpoint-2" in refusal(SINGLE, finished_run, "--force")
    assert file_bytes(finished_run / "checkpoint-2") == before


def test_force_spares_the_example(tmp_path):
    example = samples.copy("llama/tp2", tmp_path / "example")
    assert "being read" in refusal(SINGLE, example, "--force", "--like", example)


def test_run_folder_means_its_newest_optimizer_state(tmp_path, finished_run):
    assert "checkpoint-2" in refusal(finished_run, tmp_path / "out")
    shutil.rmtree(finished_run / "checkpoint-4")
    assert_same_checkpoint(convert(finished_run, tmp_path / "out", "--tp", 1), SINGLE)
    final = convert(finished_run, tmp_path / "final", "--weights-only")
    reshard("diff", final, samples.FOLDER / "llama-tied/single", "--weights-only")


def test_cut_off_save_gives_only_its_weights(tmp_path, finished_run):
    assert "optimizer.tp00.pdopt" in refusal(finished_run / "checkpoint-4", tmp_path / "out")
    convert(finished_run / "checkpoint-4", tmp_path / "out", "--weights-only")


def changed_config(folder, sample, **changes):
    save(folder / "config.json", load(sample / "config.json") | changes)
    return folder / "config.json"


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


@pytest.mark.parametrize(
    ("example", "words"),
    [
        (Job(dtype="fp16"), "--dtype"),
        (Job(heads=2, kv_heads=1, fuse_qkv=True), "heads"),
        (Job(ffn=28), "shape"),
        (Job(tie=True), "tied"),
    ],
)
def test_example_that_differs_quietly(tmp_path, example, words):
    like = llama.write(tmp_path / "like", example)
    assert words in refusal(SINGLE, tmp_path / "out", "--like", like)


def test_example_that_trains_other_parameters(tmp_path):
    parameters = llama.coded_parameters(Job())
    parameters[3] = parameters[3].but(state={})
    like = llama.write(tmp_path / "like", Job(), parameters)
    assert "frozen" in refusal(SINGLE, tmp_path / "out", "--like", like)


def test_example_with_a_padded_vocabulary(tmp_path):
    config = changed_config(tmp_path, samples.FOLDER / "gpt/single", vocab_size=43)
    reshard("synth", config, tmp_path / "source", "--to", "paddle")
    like = convert(tmp_path / "source", tmp_path / "like", "--tp", 2)
    (like / "reshard.json").unlink()
    assert json.loads((like / "config.json").read_text())["vocab_size"] == 44
    assert_same_checkpoint(convert(tmp_path / "source", tmp_path / "out", "--like", like), like)


def test_spare_rows_stay_while_there_is_room(tmp_path):
    source = samples.FOLDER / "gpt/tp2"
    config = changed_config(tmp_path, source, vocab_size=41)
    staged = convert(source, tmp_path / "staged", "--pp", 2, "--config", config)
    assert_same_checkpoint(convert(staged, tmp_path / "back", "--pp", 1), source)
    notes = report("convert", staged, tmp_path / "whole", "--tp", 1, "--pp", 1)["notes"]
    assert any("1 spare row(s)" in note for note in notes)
    assert read_single(tmp_path / "whole")[0].weight.shape == (41, 16)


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
