"""torchtitan's names, fusions, rotary order and loop state."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.program import convert, refusal, report, reshard
from support.tool_saves import FOLDER, SAVES, whole_state
from support.torch_files import load, load_dcp, plain

OLD, NEW = FOLDER / "torchtitan-0.2", FOLDER / "torchtitan-0.4"
both = pytest.mark.parametrize("sample", [OLD, NEW], ids=lambda path: path.name)


def tensors(folder):
    return {k: plain(v) for k, v in load_dcp(folder).items() if isinstance(v, np.ndarray)}


@both
def test_other_ranks_go_without_the_data_loader(tmp_path, sample):
    whole_state(sample, sample.name, tmp_path / "whole.safetensors")
    ours = tmp_path / "step-3"
    assert "--drop dataloader" in " ".join(refusal(sample, ours, "--sharding", 3).split())
    result = report("convert", sample, ours, "--sharding", 3, "--drop", "dataloader")
    assert 'exclude_from_loading=["dataloader"]' in result["resume_with"]
    assert tensors(ours) == tensors(sample / "step-3")


@both
def test_the_rotary_order_comes_back_through_one_file(tmp_path, sample):
    ours = convert(convert(sample, tmp_path / "a.safetensors"), tmp_path / "out", "--to", "dcp")
    assert tensors(ours) == tensors(sample / "step-3")


def test_another_dialect_gets_its_own_keys(tmp_path):
    state = load_file(whole_state(OLD, OLD.name, tmp_path / "whole.safetensors"))
    ours = load_dcp(convert(OLD, tmp_path / "out", "--dialect", "hf"))
    name = "model.layers.0.self_attn.q_proj.weight"
    assert plain(ours[name]) == plain(state[name])
    assert "layers.0.attention.wq.weight" not in ours


@pytest.mark.parametrize(("source", "like"), [(OLD, NEW), (NEW, OLD)])
def test_one_release_goes_to_the_other(tmp_path, source, like):
    flags = ["--like", like, "--sharding", 1 if source == OLD else 2]
    assert "[dataloader]" in refusal(source, tmp_path / "out", *flags)
    ours = convert(source, tmp_path / "out", *flags, "--drop", "dataloader")
    whole_state(ours, source.name, tmp_path / "out.safetensors")
    got, job = load_dcp(ours), load_dcp(like / "step-3")
    assert {key for key in job if not key.startswith("dataloader")} <= set(got)
    assert all(got[key] == job[key] for key in job if key.startswith(("lr_", "train_")))


@both
def test_to_the_trainer_and_back(tmp_path, sample):
    drops = ["--drop", "dataloader,client-state"]
    trainer = convert(sample, tmp_path / "trainer", "--to", "torch", *drops)
    whole_state(trainer, sample.name, tmp_path / "trainer.safetensors")
    assert load(trainer / "scheduler.pt")["last_epoch"] == 3
    back = convert(trainer, tmp_path / "back", "--like", sample)
    assert tensors(back) == tensors(sample / "step-3")
    assert load_dcp(back)["train_state.step"] == load_dcp(back)["lr_scheduler.last_epoch"] == 3


def test_qwen3_keeps_its_rows(tmp_path):
    config = json.loads((SAVES["trainer-plain"] / "config.json").read_text())
    config |= {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    whole = tmp_path / "whole.safetensors"
    reshard("synth", tmp_path / "config.json", whole, "--dtype", "fp32", "--weights-only")
    state = load_file(whole)
    flags = ["--to", "dcp", "--dialect", "torchtitan", "--roots", ",optimizer"]
    ours = load_dcp(convert(whole, tmp_path / "out", *flags))
    parts = [state[f"model.layers.1.self_attn.{x}_proj.weight"].reshape(2, -1, 16) for x in "qkv"]
    fused = ours["layers.1.attention.qkv_linear.wqkv.weight"]
    assert fused.tobytes() == np.concatenate(parts, axis=1).tobytes()
    assert "layers.1.attention.k_norm.weight" in ours
