"""Which checkpoint a folder means, and which tool saved it."""

import shutil

import pytest

from support import samples
from support.paddle_files import assert_same_checkpoint
from support.program import convert, file_bytes, fingerprint, refusal, report, reshard

SINGLE = samples.FOLDER / "llama/single"


@pytest.fixture
def run(tmp_path):
    samples.copy("llama-tied/single", tmp_path / "run/checkpoint-9")
    samples.copy("llama/tp2", tmp_path / "run/checkpoint-10")
    return tmp_path / "run"


def test_run_folder_means_its_newest_checkpoint(tmp_path, run):
    assert_same_checkpoint(convert(run, tmp_path / "out", "--tp", 1), SINGLE)


@pytest.mark.parametrize("kept", ["*.pdparams", "rng_state*", "nothing"])
def test_older_step_never_stands_in(tmp_path, run, kept):
    newest = samples.copy("llama/single", run / "checkpoint-11")
    for path in set(newest.iterdir()) - set(newest.glob(kept)) - {newest / "trainer_state.json"}:
        path.unlink()
    assert refusal(run, tmp_path / "out").endswith(f"name it: {run / 'checkpoint-10'}\n")
    assert "checkpoint-11" in " ".join(report("verify", run, status=1)["faults"])


@pytest.mark.parametrize("flags", [[], ["--weights-only"]], ids=str)
@pytest.mark.parametrize("start", [[], ["--to", "hf"]], ids=str)
def test_starting_point_hides_no_later_save(tmp_path, start, flags):
    run = convert(samples.FOLDER / "llama-tied/single", tmp_path / "run", *start)
    samples.copy("llama/single", run / "checkpoint-30")
    expected = convert(SINGLE, tmp_path / "expected", *flags)
    assert fingerprint(convert(run, tmp_path / "out", *flags)) == fingerprint(expected)


@pytest.mark.parametrize(
    ("name", "tool"),
    [("adapter_config.json", "PEFT"), ("optim_world_size_2_rank_0.pt", "verl")],
)
def test_layout_that_is_not_read_is_named_and_is_no_damage(tmp_path, name, tool):
    (tmp_path / name).touch()
    assert tool in reshard("verify", tmp_path, status=2).stderr


# ---- A run that has ended. ----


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


def test_run_folder_means_its_newest_optimizer_state(tmp_path, finished_run):
    assert "checkpoint-2" in refusal(finished_run, tmp_path / "out")
    shutil.rmtree(finished_run / "checkpoint-4")
    assert_same_checkpoint(convert(finished_run, tmp_path / "out", "--tp", 1), SINGLE)
    final = convert(finished_run, tmp_path / "final", "--weights-only")
    reshard("diff", final, samples.FOLDER / "llama-tied/single", "--weights-only")


def test_cut_off_save_gives_only_its_weights(tmp_path, finished_run):
    assert "optimizer.tp00.pdopt" in refusal(finished_run / "checkpoint-4", tmp_path / "out")
    convert(finished_run / "checkpoint-4", tmp_path / "out", "--weights-only")
