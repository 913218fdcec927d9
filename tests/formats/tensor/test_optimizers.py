"""Optimizers other than AdamW alone: their slots, their settings and each parameter's step."""

import json

import h5py
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from support import DATA, samples
from support.program import convert, refusal, report, reshard
from support.torch_files import load, load_dcp

MUON = DATA / "muon"
TREES = DATA / "dcp-trees"
OURS = ["native", "safetensors", "hdf5"]
TO_ZERO2 = ["--to", "deepspeed", "--strategy", "stage2"]
ADAMS = {"beta1", "beta2", "epsilon"}


def tensors(path):
    return dict(safetensors.deserialize(path.read_bytes()))


def whole(source, tmp_path):
    return convert(source, tmp_path / "whole.safetensors", "--force")


def store(tmp_path, arrays):
    save_file(arrays, tmp_path / "state.safetensors")
    return tmp_path / "state.safetensors"


def edited(source, tmp_path, group, **settings):
    archive = convert(source, tmp_path / "edited.h5")
    with h5py.File(archive, "r+") as file:
        groups = json.loads(file.attrs["groups"])
        groups[group] |= settings
        file.attrs["groups"] = json.dumps(groups)
    return archive


def rank_state(folder, rank):
    [path] = folder.glob(f"*/*rank_{rank}_mp_rank_00_optim_states.pt")
    state = load(path)["optimizer_state_dict"]
    return state.get("base_optimizer_state") or state["optimizer_state_dict"]


# ---- Muon. ----


@pytest.mark.parametrize("between", OURS)
@pytest.mark.parametrize("job", ["dcp", "zero2", "zero3"])
def test_muon_is_the_live_jobs_state_on_any_ranks(tmp_path, job, between):
    middle = convert(MUON / job, tmp_path / "middle", "--to", between)
    flags = ["--to", "dcp" if job == "dcp" else "deepspeed", "--sharding", 3, "--verify"]
    ours = convert(middle, tmp_path / "out", *flags)
    assert tensors(whole(ours, tmp_path)) == tensors(MUON / f"{job}.safetensors")


@pytest.mark.parametrize("job", ["zero2", "zero3"])
def test_a_ranks_momentum_comes_back_as_deepspeed_saved_it(tmp_path, job):
    other = convert(MUON / job, tmp_path / "other", "--sharding", 5)
    ours = convert(other, tmp_path / "out", "--sharding", 2)
    for rank in range(2):
        got, saved = (rank_state(f, rank)["state"][0] for f in (ours, MUON / job))
        assert list(got) == ["momentum_buffer"]
        assert got["momentum_buffer"].tobytes() == saved["momentum_buffer"].tobytes()


def test_adams_settings_are_not_muons(tmp_path):
    run = report("inspect", MUON / "dcp")["run"]
    kinds = [(each["kind"], each["groups"]) for each in run["optimizers"]]
    assert kinds == [("muon", [0]), ("adam", [1])]
    assert (run["epsilon"], run["weight_decay"]) == (1e-8, 0.01)
    assert "muon, adam" in reshard("inspect", MUON / "dcp").stdout
    ours = convert(MUON / "dcp", tmp_path / "out", *TO_ZERO2, "--sharding", 2)
    muon, adam = rank_state(ours, 0)["param_groups"]
    assert (muon["use_muon"], adam["use_muon"]) == (True, False)
    assert not muon.keys() & {"betas", "step", "amsgrad", "fused", "bias_correction"}
    shapes = load(next(ours.glob("*/*model_states.pt")))["param_shapes"][0]
    assert [name.split(".")[-2] for name in shapes][:3] == ["gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize("job", ["sgd", "adafactor"])
def test_another_optimizer_has_no_adam_setting(job):
    run = report("inspect", TREES / job)["run"]
    assert [each["kind"] for each in run["optimizers"]] == [job]
    assert not run.keys() & ADAMS


def test_muons_order_in_zero3_is_not_guessed(tmp_path):
    assert "--like" in refusal(MUON / "zero2", tmp_path / "out", "--strategy", "stage3")


def test_a_setting_that_deepspeeds_muon_lacks_is_a_loss(tmp_path):
    source = edited(MUON / "dcp", tmp_path, 0, adjust_lr_fn="match_rms_adamw")
    message = refusal(source, tmp_path / "out", *TO_ZERO2)
    assert "adjust_lr_fn" in message
    assert message.endswith("--drop settings\n")


@pytest.mark.parametrize(("source", "job"), [("sgd", "plain"), ("plain", "adafactor")])
def test_a_job_with_another_optimizer_is_refused(tmp_path, source, job):
    assert "the same optimizer" in refusal(TREES / source, tmp_path / "out", "--like", TREES / job)


# ---- Slots with shapes of their own. ----


def test_adafactors_factors_are_slots(tmp_path):
    saved = load_dcp(TREES / "adafactor")
    ours = load_file(whole(TREES / "adafactor", tmp_path))
    for name, slot in (("a.weight", "row_var"), ("a.weight", "col_var"), ("a.bias", "variance")):
        assert ours[f"{name}/{slot}"].tolist() == saved[f"optimizer.state.{name}.{slot}"].tolist()
    assert "not elementwise" in refusal(TREES / "adafactor", tmp_path / "o", "--to", "deepspeed")


@pytest.mark.parametrize(
    "flags", ["native --sharding 7 --strategy stage3", "hdf5", "hdf5 --compress"]
)
def test_reduced_slots_survive_any_cut(tmp_path, flags):
    shapes = {
        "tall": (70000, 3),
        "tall/row_var": (70000, 1),
        "tall/col_var": (1, 3),
        "cube": (2, 3, 4),
        "cube/exp_avg_sq_row": (2, 3),
        "cube/RMS": (1,),
        "mini": (4, 4),
        "mini/moment1": (4, 4),
        "mini/moment2": (1,),
        "few": (3,),
        "few/variance": (3,),
    }
    generator = np.random.default_rng(0)
    source = store(tmp_path, {k: generator.random(shape, "f4") for k, shape in shapes.items()})
    ours = convert(source, tmp_path / "out", "--verify", "--to", *flags.split())
    reshard("diff", source, ours, "--memory", "64K")
    assert tensors(whole(ours, tmp_path)) == tensors(source)


def test_diff_compares_reduced_slots(tmp_path):
    state = load_file(whole(TREES / "adafactor", tmp_path))
    state["a.weight/row_var"][3] += 1
    state["b.weight/col_var"] = state["b.weight/col_var"].T.copy()
    found = report("diff", TREES / "adafactor", store(tmp_path, state), status=1)["differences"]
    assert [(each["slot"], each["problem"], each.get("index")) for each in found] == [
        ("row_var", "values differ", [3, 0]),
        ("col_var", "shape [1, 5] in A, [5, 1] in B", None),
    ]


def test_reduced_slots_go_beside_split_tensors_but_are_not_fused(tmp_path):
    job = samples.FOLDER / "llama/single"
    weights = convert(job, tmp_path / "weights.safetensors", "--weights-only", "--dtype", "fp32")
    state = load_file(weights)
    state |= {f"{k}/row_var": v.reshape(len(v), -1)[:, :1].copy() for k, v in state.items()}
    source = store(tmp_path, state)
    flags = ["--config", job / "config.json", "--to", "native", "--like", job, "--dtype", "bf16"]
    ours = convert(source, tmp_path / "split", *flags, "--tp", 2)
    got = tensors(whole(ours, tmp_path))
    assert all(got[key] == value for key, value in tensors(source).items() if "/" in key)
    message = refusal(source, tmp_path / "out", *flags, "--fuse", "qkv")
    assert "reduced over the whole parameter" in message


# ---- Steps and averages. ----


def test_each_parameter_keeps_its_step_under_new_keys(tmp_path):
    archive = convert(TREES / "missed-steps", tmp_path / "all.h5")
    assert report("inspect", archive)["run"]["parameter_steps"] == {"b.weight": 1}
    ours = convert(archive, tmp_path / "out", "--like", TREES / "plain")
    steps = [load_dcp(ours)[f"optimizer.state.{name}.weight.step"] for name in "ab"]
    assert steps == [3, 1]
    level = convert(archive, tmp_path / "level.h5", "--drop", "step-counts")
    [found] = report("diff", ours, level, status=1)["differences"]
    assert found == {"tensor": "b.weight", "slot": "step", "problem": "1 in A, 3 in B"}


def test_deepspeed_holds_a_step_for_each_group(tmp_path):
    archive = convert(TREES / "missed-steps", tmp_path / "all.h5")
    with h5py.File(archive, "r+") as file:
        [group] = json.loads(file.attrs["groups"])
        members = (["b.weight"], ["a.weight", "a.bias"])
        file.attrs["groups"] = json.dumps([group | {"params": names} for names in members])
    ours = convert(archive, tmp_path / "out", *TO_ZERO2, "--sharding", 2)
    assert [state["step"] for state in rank_state(ours, 1)["state"].values()] == [1, 3]
    run = report("inspect", ours)["run"]
    assert (run["step"], run["parameter_steps"]) == (3, {"b.weight": 1})


def test_an_average_is_a_slot_that_a_target_holds_or_loses(tmp_path):
    state = load_file(whole(TREES / "plain", tmp_path))
    state |= {"frozen": np.ones(3, "f4"), "frozen/ema": np.arange(3, dtype="f4")}
    source = store(tmp_path, state)
    ours = convert(source, tmp_path / "out", "--to", "native", "--sharding", 2)
    assert tensors(whole(ours, tmp_path)) == tensors(source)
    bare = convert(source, tmp_path / "bare.safetensors", "--drop", "ema")
    assert load_file(bare).keys() == state.keys() - {"frozen/ema"}


def test_a_jobs_average_gets_its_keys_from_a_job(tmp_path):
    saved = load_dcp(TREES / "ema")
    archive = convert(TREES / "ema", tmp_path / "all.h5")
    with h5py.File(archive, "r+") as file:
        assert file["a.weight/ema"][:].tolist() == saved["ema.a.weight"].tolist()
        del file.attrs["by_format"]
    assert refusal(archive, tmp_path / "out", "--to", "dcp").endswith("--drop ema\n")
    ours = load_dcp(convert(archive, tmp_path / "out", "--like", TREES / "ema"))
    assert ours.keys() >= saved.keys()
    assert ours["ema.b.weight"].tolist() == saved["ema.b.weight"].tolist()
