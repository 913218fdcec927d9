"""Experts that are stacked in one tensor for each layer, as transformers 5 holds them."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import hub, logical
from support.program import convert, report, reshard
from support.torch_files import load, load_dcp, plain

CONFIG = hub.FOLDER / "mixtral/config.json"
STACKED = ["--dialect", "hf_stacked"]
TORCH_KEYS = {"moment1": "exp_avg", "moment2": "exp_avg_sq"}


@pytest.fixture
def state(tmp_path):
    reshard("synth", CONFIG, tmp_path / "state.safetensors", "--dtype", "fp32")
    return tmp_path / "state.safetensors"


def stacked(path, suffix=""):
    """One slot of a Mixtral, under the names of transformers 5."""
    tensors = logical.read(path)
    out = {}
    for name in (key for key in tensors if "/" not in key):
        layer, _, rest = name.partition(".block_sparse_moe.")
        if not rest.startswith("experts."):
            out[name.replace("block_sparse_moe", "mlp")] = tensors[name + suffix]
        elif rest == "experts.0.w1.weight":
            w1, w2, w3 = (
                np.stack([tensors[re.sub(r"0\.w1", f"{e}.{w}", name) + suffix] for e in range(4)])
                for w in ("w1", "w2", "w3")
            )
            out[f"{layer}.mlp.experts.gate_up_proj"] = np.concatenate([w1, w3], axis=1)
            out[f"{layer}.mlp.experts.down_proj"] = w2
    return out


def test_dcp_cuts_stacks_between_experts(state, tmp_path):
    dcp = convert(state, tmp_path / "dcp", "--to", "dcp", "--sharding", 3, *STACKED)
    ours = load_dcp(dcp)
    expected = {f"model.{name}": array for name, array in stacked(state).items()}
    for slot, key in TORCH_KEYS.items():
        moments = stacked(state, f"/{slot}").items()
        expected |= {f"optimizer.state.{name}.{key}": array for name, array in moments}
    assert {key: plain(ours[key]) for key in expected} == dict(plain(expected))
    reshard("diff", dcp, state)


@pytest.mark.parametrize("strategy", ["stage2", "stage3"])
def test_deepspeed_flattens_stacks(state, tmp_path, strategy):
    flags = ["--to", "deepspeed", "--sharding", 5, "--strategy", strategy, *STACKED]
    zero = convert(state, tmp_path / "zero", *flags)
    reshard("diff", zero, state)
    one = convert(zero, tmp_path / "one", "--sharding", 1, "--strategy", "stage2")
    [shapes, _] = load(next(one.rglob("*model_states.pt")))["param_shapes"]
    optimizer = load(next(one.rglob("*optim_states.pt")))["optimizer_state_dict"]
    moments = stacked(state, "/moment2")
    assert dict(shapes) == {name: a.shape for name, a in moments.items() if a.ndim > 1}
    flat = np.concatenate([moments[name].ravel() for name in shapes])
    assert plain(optimizer["base_optimizer_state"]["state"][0]["exp_avg_sq"]) == plain(flat)


def test_a_folder_of_stacks_is_taken_apart(state, tmp_path):
    (tmp_path / "stacks").mkdir()
    (tmp_path / "stacks/config.json").write_text(CONFIG.read_text())
    save_file(stacked(state), tmp_path / "stacks/model.safetensors")
    ours = logical.read(convert(tmp_path / "stacks", tmp_path / "hf") / "model.safetensors")
    weights = {name: array for name, array in logical.read(state).items() if "/" not in name}
    assert logical.facts(ours) == logical.facts(weights)


def test_the_report_names_the_other_dialect(state, tmp_path):
    for flags, is_named in [([], True), (STACKED, False)]:
        notes = report("convert", state, tmp_path / "out", "--to", "dcp", "--dry-run", *flags)
        assert ("--dialect hf_stacked" in json.dumps(notes)) == is_named
