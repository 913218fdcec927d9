"""Real DCP and DeepSpeed jobs on the models of transformers take each other's state."""

import h5py
import pytest

from support import hub
from support.program import convert


def shown_state(folder):
    """What a job of torch_jobs.py holds. A frozen parameter shows its weight as its moments."""
    state = hub.tensors_of(folder / "weight")
    for slot in ("moment1", "moment2"):
        moments = hub.tensors_of(folder / slot).items()
        state |= {f"{name}/{slot}": facts for name, facts in moments if facts != state[name]}
    return state


@pytest.mark.parametrize(("kind", "other"), [("dcp", "deepspeed"), ("deepspeed", "dcp")])
@pytest.mark.parametrize("family", hub.CONFIGS)
def test_a_job_moves_between_dcp_and_deepspeed(transformers, tiny, tmp_path, family, kind, other):
    """DeepSpeed loads by position, so this checks the order of each family's parameters too."""
    original, saved = tiny(family), tmp_path / "saved"
    transformers("train", kind=kind, folder=original, checkpoint=saved, out=tmp_path / "before")
    expected = shown_state(tmp_path / "before")
    config = ["--config", original / "config.json"]
    if family != "gpt2":  # whose logical tensors are not those of its files
        whole = convert(saved, tmp_path / "whole.safetensors", *config)
        assert hub.tensors_in(whole) == expected

    archive = convert(saved, tmp_path / "archive.h5", *config)
    with h5py.File(archive, "r+") as file:
        del file.attrs["groups"]  # as from a framework that records none
    stacks = ["--dialect", "hf_stacked"] * ("moe" in family or family == "mixtral")
    ours = convert(archive, tmp_path / "ours", "--to", other, *stacks)
    transformers("resume", kind=other, folder=original, checkpoint=ours, out=tmp_path / "after")
    assert shown_state(tmp_path / "after") == expected
