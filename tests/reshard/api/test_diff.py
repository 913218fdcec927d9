"""`diff` and the fingerprint notice the smallest changes, across topologies."""

import re

import h5py
import pytest

from support import logical, samples, torch_files
from support.paddle_files import editing
from support.program import convert, fingerprint, report, reshard

OTHER_TOPOLOGY = samples.FOLDER / "llama/tp2-pp2-sharding2-v2"
GATE = "layers.0.mlp.gate_proj.weight"
GATE_STATIC = "linear_4.w_0"
LAST_LAYERS = r"model\.layers\.[23]\.[^/]*"


def flip_lowest_bit(array):
    array.view("u1")[5, 7 * array.itemsize] ^= 1


def swap_rows(array):
    array[[2, 9]] = array[[9, 2]]


def swap_columns(array):
    swap_rows(array.T)


def differences(*arguments):
    """The tensor and slot of each."""
    result = report("diff", *arguments, status=1)
    return {(found["tensor"], found["slot"]) for found in result["differences"]}


def changed_sample(folder, slot, change):
    samples.copy("llama/single", folder)
    if slot == "weight":
        with editing(folder / "model_state.pdparams") as weights:
            change(weights["llama." + GATE])
    else:
        with editing(folder / "optimizer.pdopt") as optimizer:
            master = optimizer["master_weights"][GATE_STATIC]
            change((master if slot == "master" else optimizer[f"{master[0]}_{slot}_0"])[1])
    return folder


@pytest.mark.parametrize("change", [flip_lowest_bit, swap_rows, swap_columns])
@pytest.mark.parametrize("slot", ["weight", "master", "moment1", "moment2"])
def test_notices_a_change_in_one_slot(tmp_path, slot, change):
    changed = changed_sample(tmp_path / "changed", slot, change)
    assert differences(changed, OTHER_TOPOLOGY) == {(f"model.{GATE}", slot)}
    assert fingerprint(changed) != fingerprint(OTHER_TOPOLOGY)


@pytest.mark.parametrize(
    "name",
    ["native", "safetensors", "hdf5", "hf", "paddle-unified", "paddle-flex", *torch_files.FORMATS],
)
def test_every_format_holds_one_state_and_shows_a_change(tmp_path, name):
    slot, flags = ("weight", ["--weights-only"]) if name == "hf" else ("moment2", [])
    expected = fingerprint(convert(OTHER_TOPOLOGY, tmp_path / "expected", *flags))
    archive = convert(OTHER_TOPOLOGY, tmp_path / "archive.h5")
    same = convert(samples.FOLDER / "llama/single", tmp_path / "same", "--to", name)
    reshard("diff", same, archive, *flags)
    assert fingerprint(same) == expected
    unchecked = ["--replicas", "first"] if slot == "weight" else []
    for change in (flip_lowest_bit, swap_rows):
        source = changed_sample(tmp_path / change.__name__, slot, change)
        changed = convert(source, tmp_path / "changed", "--to", name, "--force", *unchecked)
        [found] = report("diff", changed, archive, *flags, status=1)["differences"]
        assert (found["tensor"], found["slot"]) == ("model." + GATE, slot)
        assert fingerprint(changed) != expected


@pytest.mark.parametrize("change", [flip_lowest_bit, swap_rows])
def test_notices_what_h5py_changed(tmp_path, change):
    archive = convert(OTHER_TOPOLOGY, tmp_path / "archive.h5")
    with h5py.File(archive, "r+") as file:
        values = file[f"model.{GATE}/moment1"][:]
        change(values)
        file[f"model.{GATE}/moment1"][:] = values
    assert f"{GATE}/moment1" in reshard("diff", archive, OTHER_TOPOLOGY, status=1).stdout
    assert fingerprint(archive) != fingerprint(OTHER_TOPOLOGY)


def test_gives_the_logical_index(tmp_path):
    changed = changed_sample(tmp_path / "changed", "moment1", flip_lowest_bit)
    assert "[7, 5]" in reshard("diff", changed, OTHER_TOPOLOGY, status=1).stdout


@pytest.mark.parametrize(("slot", "status"), [("weight", 1), ("moment2", 0)])
def test_weights_only(tmp_path, slot, status):
    changed = changed_sample(tmp_path / "changed", slot, swap_rows)
    reshard("diff", changed, OTHER_TOPOLOGY, "--weights-only", status=status)


def test_notices_two_tensors_swapped(tmp_path):
    changed = samples.copy("llama/single", tmp_path / "changed")
    gate, up = "llama." + GATE, "llama." + GATE.replace("gate", "up")
    with editing(changed / "model_state.pdparams") as weights:
        weights[gate], weights[up] = weights[up], weights[gate]
    expected = {(name.replace("llama.", "model."), "weight") for name in (gate, up)}
    assert differences(changed, OTHER_TOPOLOGY) == expected
    assert fingerprint(changed) != fingerprint(OTHER_TOPOLOGY)


def test_notices_the_step(tmp_path):
    changed = samples.copy("llama/single", tmp_path / "changed")
    with editing(changed / "trainer_state.json") as state:
        state["global_step"] = 3
    result = report("diff", changed, OTHER_TOPOLOGY, status=1)
    assert (result["steps_differ"], result["differences"]) == (True, [])


def test_notices_absent_slots(tmp_path):
    flags = ["--to", "safetensors", "--weights-only"]
    weights = convert(OTHER_TOPOLOGY, tmp_path / "weights.safetensors", *flags)
    keys = [key for key in logical.expected("llama") if "/" in key and not key.endswith("_pow")]
    expected = {tuple(key.split("/")) for key in keys}
    assert differences(weights, OTHER_TOPOLOGY) == expected
    assert differences(OTHER_TOPOLOGY, weights) == expected
    reshard("diff", weights, OTHER_TOPOLOGY, "--weights-only")


def test_lists_what_another_model_lacks_or_ties():
    result = report("diff", samples.FOLDER / "llama-tied/single", OTHER_TOPOLOGY, status=1)
    lacking = [name for name in logical.expected("llama") if re.fullmatch(LAST_LAYERS, name)]
    expected = dict.fromkeys(lacking, "only in B") | {"lm_head.weight": "tied in A only"}
    assert {found["tensor"]: found["problem"] for found in result["differences"]} == expected


def test_unreadable_is_not_different(tmp_path):
    result = reshard("diff", tmp_path / "nowhere", OTHER_TOPOLOGY, status=2)
    assert str(tmp_path / "nowhere") in result.stderr
