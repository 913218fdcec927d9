"""What a Paddle job gets of the state of a PyTorch job."""

import json

import h5py
import pytest

from support import paddle_files, samples
from support.program import convert, report, reshard
from support.torch_files import FORMATS


@pytest.mark.parametrize("name", FORMATS)
def test_paddle_goes_there_and_back(tmp_path, name):
    source = samples.FOLDER / "llama/tp2-pp2-sharding2-v2"
    result = report("convert", source, tmp_path / "there", "--to", name, "--sharding", 3)
    assert ("records no parameter groups" in json.dumps(result)) == (name != "megatron")
    back = convert(tmp_path / "there", tmp_path / "back", "--to", "paddle", "--dtype", "bf16")
    reshard("diff", source, back)


def with_groups(tmp_path, **settings):
    """The samples' state, as a model that PaddleNLP can build."""
    archive = convert(samples.FOLDER / "llama/single", tmp_path / "state.h5")
    with h5py.File(archive, "r+") as file:
        del file.attrs["scheduler"]
        file.attrs["groups"] = json.dumps([settings | {"params": [n for n in file if n[0] != "."]}])
    return convert(archive, tmp_path / "zero", "--to", "deepspeed")


@pytest.mark.parametrize("name", ["paddle", "paddle-unified", "paddle-flex"])
def test_paddle_gets_the_current_rate_and_is_told_the_settings(tmp_path, name):
    zero = with_groups(
        tmp_path, lr=0.002, initial_lr=0.5, betas=[0.8, 0.95], eps=1e-8, weight_decay=0.25
    )
    result = report("convert", zero, tmp_path / "out", "--to", name)
    assert paddle_files.load(tmp_path / "out/scheduler.pdparams")["last_lr"] == 0.002
    flags = "--learning_rate 0.5 --adam_beta1 0.8 --adam_beta2 0.95 --adam_epsilon 1e-08"
    assert f"{flags} --weight_decay 0.25" in json.dumps(result)


@pytest.mark.parametrize(
    "state", [{"global_step": 2, "is_hyper_param_search": False}, {"global_step": 1}]
)
def test_paddle_gets_no_trainer_state_that_would_mislead_it(tmp_path, state):
    zero = with_groups(tmp_path)
    (zero / "reshard.json").unlink()
    (zero / "trainer_state.json").write_text(json.dumps(state))
    ours = convert(zero, tmp_path / "out", "--to", "paddle") / "trainer_state.json"
    assert json.loads(ours.read_text()) == {"global_step": 2, "consumed_samples": 2}
