"""The tests' own model of Paddle's layout must write what Paddle wrote."""

import pytest

from support import llama, samples
from support.paddle_files import assert_same_checkpoint, editing
from support.paddle_model import read_single

MODELLED = [
    name
    for name, job in samples.JOBS.items()
    if job.model == "llama" and job.paddle_version == 3 and not job.overlap
]


def whole_parameters(name):
    if samples.family(name) != "llama-fused":
        return read_single(samples.FOLDER / samples.family(name) / "single")
    unfused = read_single(samples.FOLDER / "llama/single")
    return [p for p in unfused if ".2." not in p.name and ".3." not in p.name]


@pytest.mark.parametrize("name", MODELLED)
def test_model_writes_the_sample(tmp_path, name):
    ours = llama.write(tmp_path / "ours", samples.JOBS[name], whole_parameters(name))
    assert_same_checkpoint(ours, samples.FOLDER / name)


def test_comparison_notices_one_bit(tmp_path):
    changed = samples.copy("llama/single", tmp_path / "changed")
    with editing(changed / "optimizer.pdopt") as optimizer:
        optimizer["master_weights"]["linear_5.w_0"][1].view("u4")[3, 4] ^= 1
    with pytest.raises(AssertionError, match=r"^1 of \d+ facts differ\n.*linear_5"):
        assert_same_checkpoint(changed, samples.FOLDER / "llama/single")


def test_every_sample_is_listed():
    folders = {str(path.relative_to(samples.FOLDER)) for path in samples.FOLDER.glob("*/*/")}
    found = {name for name in folders if (samples.FOLDER / name).is_dir()}
    assert found == set(samples.ALL_JOBS)
