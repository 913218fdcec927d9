"""Gemma in PaddleNLP, and PaddleFormers' MoE models. The real classes judge them in interop."""

import json

import numpy as np
import pytest

from support import DATA, hub, logical, structured
from support.paddle_files import assert_same_facts
from support.program import convert, fingerprint, refusal, report, reshard

GLM = hub.DENSE | {"model_type": "glm4_moe", "vocab_size": 24, "moe_intermediate_size": 6}
GLM |= {"n_routed_experts": 4, "num_nextn_predict_layers": 0}
MLP = "model.layers.1.mlp."
DEPRECATED = ("--dialect", "paddleformers-deprecated")


def made_up(tmp_path, **changes):
    """A trained GLM, and all its tensors under their logical names."""
    config = tmp_path / "glm.json"
    config.write_text(json.dumps(GLM | changes))
    reshard("synth", config, tmp_path / "source", "--to", "native")
    return tmp_path / "source", logical.read(
        convert(tmp_path / "source", tmp_path / "s.safetensors")
    )


def flex(source, target, *flags):
    return convert(source, target, "--to", "paddle-flex", *flags)


def stored(folder):
    return {key: array for key, array, _ in structured.read_distributed(folder)}


def gate_up(state, expert):
    parts = [state[f"{MLP}experts.{expert}.{part}_proj.weight"] for part in ("gate", "up")]
    return np.concatenate(parts).T


def test_gemma_equals_the_run_on_one_rank(tmp_path):
    sample = DATA / "paddle-gemma"
    expected = {
        key.replace("gemma.", "model."): array if "embed" in key else array.T
        for key, array in logical.read(sample / "expected.safetensors").items()
    }
    exported = logical.read(convert(sample / "checkpoint", tmp_path / "out.safetensors"))
    assert_same_facts(logical.facts(exported), logical.facts(expected))
    assert "static name" not in str(report("inspect", sample / "checkpoint"))


def test_experts_of_an_expert_parallel_job_stay_whole(tmp_path):
    source, state = made_up(tmp_path, num_key_value_heads=4, n_shared_experts=2)
    flags = ("--to", "paddle-flex", *DEPRECATED, "--tp", 2, "--sharding", 2, "--ep", 4)
    assert (
        "--expert_model_parallel_size 4"
        in report("convert", source, tmp_path / "a", *flags)["resume_with"]
    )
    (tmp_path / "a/reshard.json").unlink()
    key = MLP + "experts.3.up_gate_proj.weight"
    whole = stored(flex(tmp_path / "a", tmp_path / "b", "--tp", 4) / "model_state")[key]
    assert np.array_equal(whole, gate_up(state, 3))
    cut = stored(flex(tmp_path / "a", tmp_path / "c", "--ep", 1) / "model_state")[key]
    assert np.array_equal(cut, gate_up(state, 3)[:, [0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11]])


def test_router_gets_its_master_as_its_weight(tmp_path):
    source, state = made_up(tmp_path)
    out = flex(source, tmp_path / "flex", "--verify")
    router = stored(out / "model_state")[MLP + "gate.weight"]
    assert np.array_equal(router, state[MLP + "gate.weight/master"])
    assert MLP + "gate.weight.w_0" not in stored(out / "master_weight")


def test_grouped_experts_are_one_matrix(tmp_path):
    source, state = made_up(tmp_path)
    out = flex(source, tmp_path / "a", "--dialect", "paddleformers-grouped", "--tp", 2)
    matrix = stored(out / "model_state")[MLP + "grouped_gemm_experts.weight1"]
    assert np.array_equal(matrix, np.concatenate([gate_up(state, e) for e in range(4)]))
    (out / "reshard.json").unlink()
    assert fingerprint(out) == fingerprint(flex(source, tmp_path / "b"))
    (out / "config.json").write_text(
        json.dumps(GLM | {"moe_intermediate_size": 3, "n_shared_experts": 2})
    )
    assert "weight1' has shape" in refusal(out, tmp_path / "c")


@pytest.mark.parametrize("form", ["paddle-flex", "paddle-unified"])
def test_class_without_mtp_needs_it_dropped(tmp_path, form):
    source, state = made_up(tmp_path, num_nextn_predict_layers=1)
    flags = ("--to", form, *DEPRECATED)
    assert "--drop mtp" in refusal(source, tmp_path / "out", *flags)
    out = convert(source, tmp_path / "out", *flags, "--drop", "mtp", "--verify")
    assert hub.config_of(out)["num_nextn_predict_layers"] == 0
    kept = logical.read(convert(out, tmp_path / "out.safetensors"))
    assert {key for key in kept if "/" not in key} == {
        key for key in state if "/" not in key and ".layers.2." not in key
    }


def test_paddleformers_own_mtp_layer_is_carried_or_refused(tmp_path):
    """Its DeepSeek's has a bias and no norm, so no other framework's layer can take it."""
    own = {"eh_proj": {"bias": True}, "mtp_norm": None, "mtp_embed": None, "mtp_head": None}
    dialect = {"stacks": None, "config": {"num_nextn_predict_layers": None}}
    rules = {"extends": "deepseek_v3", "parameters": own, "dialects": {"paddleformers": dialect}}
    config = GLM | {"model_type": "deepseek_v3", "num_nextn_predict_layers": 1, "q_lora_rank": 4}
    config |= {"kv_lora_rank": 4, "first_k_dense_replace": 1, "tie_word_embeddings": False}
    for name, value in ("rules", rules), ("config", config):
        (tmp_path / f"{name}.json").write_text(json.dumps(value))
    source, flags = tmp_path / "source", ("--to", "paddle-flex", "--rules", tmp_path / "rules.json")
    reshard("synth", tmp_path / "config.json", source, *flags)
    (source / "reshard.json").unlink()
    back = flex(convert(source, tmp_path / "native", "--to", "native"), tmp_path / "back")
    for part in "model_state", "optimizer_state":
        assert_same_facts(logical.facts(stored(back / part)), logical.facts(stored(source / part)))
    assert "model.layers.2.eh_proj.bias" in stored(back / "model_state")
    assert "model.layers.2." in refusal(source, tmp_path / "hf", "--to", "hf")
