"""A folder's other files of weights are compared before they stay behind."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import DATA, hub
from support.program import convert, refusal, report
from support.tool_saves import SAVES
from support.torch_files import save

NORM = "model.norm.weight"
EMBEDDING = "model.embed_tokens.weight"
DROP = "--drop other-weights\n"


@pytest.fixture
def model(tmp_path):
    """A Llama in fp32, whose values have all their bits."""
    folder = shutil.copytree(hub.FOLDER / "llama", tmp_path / "model")
    shapes = {name: shape for name, (_, shape, _) in hub.stored_of(folder).items()}
    for path in folder.glob("model*"):
        path.unlink()
    random = np.random.default_rng(0)
    weights = {name: random.random(shape, "f4") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def changed(weights, name):
    """Only the last bit of the last element differs."""
    array = weights[name].copy()
    array.reshape(-1).view("u4")[-1] ^= 1
    return weights | {name: array}


def save_pickle(folder, weights):
    save(folder / "pytorch_model.bin", weights)


def save_shards(folder, weights, index, pattern, write):
    files = {name: pattern.format(1 + i % 2) for i, name in enumerate(weights)}
    for file in set(files.values()):
        write(folder / file, {name: weights[name] for name in files if files[name] == file})
    (folder / index).write_text(json.dumps({"weight_map": files}))


def save_pickles(folder, weights):
    pattern = "pytorch_model-0000{}-of-00002.bin"
    save_shards(folder, weights, "pytorch_model.bin.index.json", pattern, save)


def save_safetensors(folder, weights):
    index, pattern = "model.safetensors.index.json", "model-0000{}-of-00002.safetensors"
    save_shards(folder, weights, index, pattern, lambda path, part: save_file(part, path))


@pytest.mark.parametrize("to", ["hf", "native", "paddle"])
@pytest.mark.parametrize("save_copy", [save_pickle, save_pickles, save_safetensors])
def test_one_other_bit_is_refused(model, tmp_path, save_copy, to):
    weights = weights_in(model)
    save_copy(model, weights)
    convert(model, tmp_path / "copy", "--to", to, "--memory", "64K")
    save_copy(model, changed(weights, EMBEDDING))
    message = refusal(model, tmp_path / "out", "--to", to)
    assert f"'{EMBEDDING}'" in message
    assert message.endswith(DROP)
    out = convert(model, tmp_path / "out", "--to", "hf", "--drop", "other-weights")
    assert hub.stored_of(out) == hub.stored_in(model / "model.safetensors")


@pytest.mark.parametrize("has_family", [True, False])
def test_a_copy_may_have_tied_names_and_buffers(model, tmp_path, has_family):
    weights = weights_in(model)
    if not has_family:
        (model / "config.json").write_text('{"model_type": "other"}')
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2, "f4")}
    save_pickle(model, weights | buffer | {"shared.weight": weights[EMBEDDING]})
    convert(model, tmp_path / "copy")
    save_pickle(model, weights | {"v_head.weight": weights[EMBEDDING] + 1})
    assert "'v_head.weight'" in refusal(model, tmp_path / "out")


@pytest.mark.parametrize("is_copy_narrow", [True, False])
def test_a_copy_may_be_a_rounding(model, tmp_path, is_copy_narrow):
    wide = weights_in(model)
    narrow = {name: array.astype("f2") for name, array in wide.items()}
    own, other = (wide, narrow) if is_copy_narrow else (narrow, wide)
    save_file(own, model / "model.safetensors")
    save_safetensors(model, other)
    convert(model, tmp_path / "copy")
    save_safetensors(model, other | {NORM: other[NORM] * 1.01})
    assert f"'{NORM}'" in refusal(model, tmp_path / "out")


def test_files_that_were_not_downloaded_do_no_harm(model, tmp_path):
    save_pickles(model, weights_in(model))
    (model / "pytorch_model-00002-of-00002.bin").unlink()
    (model / "pytorch_model.bin").write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9000\n"
    )
    (model / "tf_model.h5").write_bytes(b"weights")
    notes = report("convert", model, tmp_path / "out")["notes"]
    for name in ("pytorch_model.bin", "pytorch_model.bin.index.json"):
        assert f"{name} cannot be read, so it was not compared with the weights" in notes


@pytest.mark.parametrize("name", ["trainer-zero3", "trainer-fsdp2-full"])
def test_the_model_that_a_job_saves_beside_its_state(tmp_path, name):
    job = shutil.copytree(SAVES[name], tmp_path / "job")
    exported = convert(job, tmp_path / "exported", "--to", "hf", "--dtype", "fp32")
    shutil.copy(exported / "model.safetensors", job)
    convert(job, tmp_path / "copy", "--to", "native")
    save_file(weights_in(job) | {NORM: weights_in(job)[NORM] * 2}, job / "model.safetensors")
    assert refusal(job, tmp_path / "out", "--to", "native").endswith(DROP)
    same = convert(job, tmp_path / "same")
    assert hub.stored_of(same) == hub.stored_of(job)


def test_a_trainers_older_pickle_is_refused(tmp_path):
    job = shutil.copytree(SAVES["trainer-plain"], tmp_path / "job")
    save_pickle(job, changed(weights_in(job), NORM))
    assert refusal(job, tmp_path / "out", "--to", "hf").endswith(DROP)


def test_adapters_in_both_formats(tmp_path):
    sample = DATA / "peft/plain/checkpoint-3"
    folder = convert(sample, tmp_path / "adapters", "--to", "peft", "--dtype", "fp32")
    adapters = load_file(folder / "adapter_model.safetensors")
    save(folder / "adapter_model.bin", adapters)
    convert(folder, tmp_path / "copy", "--to", "peft")
    save(folder / "adapter_model.bin", changed(adapters, next(iter(adapters))))
    assert refusal(folder, tmp_path / "out", "--to", "peft").endswith(DROP)
