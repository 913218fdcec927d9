"""What users stored with a release opens, whole, in this one."""

import shutil

import h5py
import pytest

from support import DATA, logical, samples
from support.paddle_files import assert_same_checkpoint, load
from support.program import convert, report

V1 = DATA / "released" / "v1"
V2 = DATA / "released" / "v2"
ORIGINAL = "llama-tied/pp2-sharding2-v1"
OUR_FORMATS = ["native", "state.safetensors", "state.h5"]
FRAMEWORKS = ["paddle", "paddle-unified", "dcp", "deepspeed", "megatron"]  # with a reshard.json
SETTINGS = {"step": 2, "learning_rate": 0.01, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}


def state_of(checkpoint, folder):
    return logical.facts(logical.read(convert(checkpoint, folder / "whole.safetensors")))


def expected(*slots):
    tensors = logical.expected("llama-tied")
    return logical.facts({k: v for k, v in tensors.items() if k.partition("/")[2] in slots})


@pytest.mark.parametrize("name", OUR_FORMATS + FRAMEWORKS)
def test_version_1_keeps_its_fingerprint_and_settings(name):
    assert report("verify", V1 / name)["fingerprint"] == "bd52c10409109f6b"
    assert report("inspect", V1 / name)["run"].items() >= SETTINGS.items()


@pytest.mark.parametrize("name", OUR_FORMATS)
def test_version_1_gives_back_what_paddle_saved(tmp_path, name):
    assert state_of(V1 / name, tmp_path) == logical.facts(logical.expected("llama-tied"))
    out = convert(V1 / name, tmp_path / "out", *samples.JOBS[ORIGINAL].flags())
    assert_same_checkpoint(out, samples.FOLDER / ORIGINAL)
    if name != "state.safetensors":  # which held no files in that release
        assert load(out / "tokenizer_config.json") == {"eos_token": "</s>"}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_version_1_of_a_frameworks_folder_has_the_state(tmp_path, name):
    wanted = expected("", "master", "moment1", "moment2")
    if name == "dcp":  # which has the masters as its weights
        wanted = {key.removesuffix("/master"): fact for key, fact in wanted.items() if "/" in key}
    assert state_of(V1 / name, tmp_path).items() >= wanted.items()


def test_version_1_of_an_export_has_the_weights(tmp_path):
    assert state_of(V1 / "hf", tmp_path) == expected("")


@pytest.mark.parametrize("name", ["native", "hf"])
def test_checksums_of_version_1_are_still_checked(tmp_path, name):
    """The safetensors format has none of its own."""
    path = min(shutil.copytree(V1 / name, tmp_path / name).glob("*.safetensors"))
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    [fault] = report("verify", path.parent, status=1)["faults"]
    assert path.name in fault
    assert "checksum" in fault


def tensors_of(export):
    return logical.facts(logical.read(export / "model.safetensors"))


def test_version_2_gives_back_its_stacked_experts(tmp_path):
    assert load(V2 / "native" / "reshard.json")["version"] == 2
    out = convert(V2 / "native", tmp_path / "out", "--to", "hf")
    assert tensors_of(out) == tensors_of(V2 / "source")


def test_an_archive_with_stacked_experts_opens(tmp_path):
    """Version 1 holds the experts so if their model had no family when it was written."""
    stored = logical.read(V2 / "source" / "model.safetensors")
    stored = {name: tensor.astype("f4") for name, tensor in stored.items()}
    with h5py.File(tmp_path / "state.h5", "w") as archive:
        for name, tensor in stored.items():
            archive[f"{name}/weight"] = tensor
    config = V2 / "source" / "config.json"
    out = convert(tmp_path / "state.h5", tmp_path / "out", "--to", "hf", "--config", config)
    assert tensors_of(out) == logical.facts(stored)
