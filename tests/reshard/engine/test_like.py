"""--like takes a reference's layout, never its state, and refuses a reference of another model."""

import json

import pytest

from support import llama, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint, load, save
from support.program import convert, refusal, reshard

SOURCE = samples.FOLDER / "llama/sharding4-v1"
EXPECTED = samples.FOLDER / "llama/tp2-pp2-sharding2-v2"
SINGLE = samples.FOLDER / "llama/single"


def test_force_spares_the_reference(tmp_path):
    reference = samples.copy("llama/tp2", tmp_path / "reference")
    assert "being read" in refusal(SINGLE, reference, "--force", "--like", reference)


def changed_config(folder, sample, **changes):
    save(folder / "config.json", load(sample / "config.json") | changes)
    return folder / "config.json"


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (Job(dtype="fp16"), "--dtype"),
        (Job(heads=2, kv_heads=1, fuse_qkv=True), "heads"),
        (Job(ffn=28), "shape"),
        (Job(tie=True), "tied"),
    ],
)
def test_reference_that_differs_quietly(tmp_path, reference, words):
    like = llama.write(tmp_path / "like", reference)
    assert words in refusal(SINGLE, tmp_path / "out", "--like", like)


def test_reference_that_trains_other_parameters(tmp_path):
    parameters = llama.coded_parameters(Job())
    parameters[3] = parameters[3].but(state={})
    like = llama.write(tmp_path / "like", Job(), parameters)
    assert "frozen" in refusal(SINGLE, tmp_path / "out", "--like", like)


def test_reference_with_a_padded_vocabulary(tmp_path):
    config = changed_config(tmp_path, samples.FOLDER / "gpt/single", vocab_size=43)
    reshard("synth", config, tmp_path / "source", "--to", "paddle")
    like = convert(tmp_path / "source", tmp_path / "like", "--tp", 2)
    (like / "reshard.json").unlink()
    assert json.loads((like / "config.json").read_text())["vocab_size"] == 44
    assert_same_checkpoint(convert(tmp_path / "source", tmp_path / "out", "--like", like), like)


def test_like_with_a_tied_head_cannot_drop_an_untied_one(tmp_path):
    source = llama.write(tmp_path / "source", Job(layers=2))
    like = samples.FOLDER / "llama-tied/single"
    assert "lm_head.weight" in refusal(source, tmp_path / "out", "--like", like)


def test_reference_gives_no_state(tmp_path):
    reference = llama.write(tmp_path / "reference", samples.JOBS["llama/tp2-pp2-sharding2-v2"])
    assert_same_checkpoint(convert(SOURCE, tmp_path / "out", "--like", reference), EXPECTED)


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("llama-tied/pp2-sharding2-v1", "only the source has 'model.layers.2."),
        ("gpt/tp2", "only the source has 'model.embed_tokens."),
    ],
)
def test_reference_of_another_model_is_refused(tmp_path, reference, words):
    assert words in refusal(SOURCE, tmp_path / "out", "--like", samples.FOLDER / reference)
