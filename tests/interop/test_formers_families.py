"""PaddleFormers judges its dialects of today's MoE models."""

import json

import numpy as np
import pytest
import safetensors.numpy

from support import hub, logical, ports, slow, structured
from support.paddle_files import assert_same_facts
from support.program import convert

TOKENS = [3, 20, 7, 7, 11, 0, 19, 5, 12, 9, 4, 15]
SIZES = hub.DENSE | {"vocab_size": 24, "moe_intermediate_size": 12, "num_experts_per_tok": 2}
ROUTED = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
ROUTED |= {"n_shared_experts": 2, "num_nextn_predict_layers": 0}
MODELS = {
    "deepseek_v3": ROUTED
    | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 8, "v_head_dim": 4}
    | {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4},
    "glm4_moe": ROUTED | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True},
    "qwen3": {"head_dim": 6},
    "qwen3_moe": {"head_dim": 6, "num_experts": 4},
    "qwen3_next": {"head_dim": 8, "num_experts": 4, "shared_expert_intermediate_size": 20}
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 4},
}
ON_CPU = {
    "deepseek_v3": "paddleformers",
    "glm4_moe": "paddleformers-deprecated",
    "qwen3_moe": "paddleformers-deprecated",
    "qwen3_next": "paddleformers",
}


@pytest.fixture
def judge(paddleformers):
    def call(function, **arguments):
        with ports.block() as port:
            return paddleformers(function, port=port, **arguments)

    return call


def make(transformers, folder, kind, dtype="float32"):
    transformers(
        "make", folder=folder, config=SIZES | MODELS[kind] | {"model_type": kind}, dtype=dtype
    )
    return folder


def flex(source, target, dialect, *flags):
    return convert(source, target, "--to", "paddle-flex", "--dialect", dialect, *flags)


@pytest.mark.every_case
@pytest.mark.parametrize("kind", ON_CPU)
def test_forward_pass_at_tp_2(transformers, judge, tmp_path, kind):
    original = make(transformers, tmp_path / "hf", kind)
    ours = flex(original, tmp_path / "flex", ON_CPU[kind], "--tp", 2)
    expected = transformers("load", folder=original, tokens=TOKENS)["logits"]
    logits = judge("logits", folder=ours, tokens=TOKENS, tp=2)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4, equal_nan=False)


def add_mtp_layer(folder):
    """transformers builds none, so it is a shifted copy of the last layer."""
    tensors = logical.read(folder / "model.safetensors")
    last = {k: v for k, v in tensors.items() if ".layers.1." in k}
    tensors |= {k.replace(".layers.1.", ".layers.2."): v + 1 for k, v in last.items()}
    shapes = {"enorm": 16, "hnorm": 16, "shared_head.norm": 16, "eh_proj": (16, 32)}
    draw = np.random.default_rng(0).random
    tensors |= {f"model.layers.2.{k}.weight": draw(v, np.float32) for k, v in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = hub.config_of(folder) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("kind", "dialect"),
    [
        ("qwen3", "paddleformers"),
        ("qwen3_moe", "paddleformers"),
        ("qwen3_moe", "paddleformers-grouped"),
        ("glm4_moe", "paddleformers"),
        ("glm4_moe", "paddleformers-grouped"),
    ],
)
def test_mapping_of_a_class_on_paddlefleet(transformers, judge, tmp_path, kind, dialect):
    original = make(transformers, tmp_path / "hf", kind)
    if kind == "glm4_moe":
        add_mtp_layer(original)
    ours = flex(original, tmp_path / "flex", dialect)
    shapes = {key: a.shape for key, a, _ in structured.read_distributed(ours / "model_state")}
    grouped = dialect.endswith("grouped")
    assert judge("mapped", original=original, folder=ours, shapes=shapes, grouped=grouped) == []


@slow
@pytest.mark.every_case
@pytest.mark.parametrize("kind", ON_CPU)
def test_run_resumes_on_another_topology(transformers, judge, tmp_path, kind):
    """From tp 2 to a unified save on one rank, and back to flex at tp 2 through native."""
    original = make(transformers, tmp_path / "hf", kind, "bfloat16")
    config = flex(original, tmp_path / "start", ON_CPU[kind]) / "config.json"

    def train(name, steps, **job):
        out = tmp_path / name
        judge("train", original=original, config=config, out=out, steps=steps, **job)
        return out

    def facts(checkpoint):
        exported = convert(checkpoint, checkpoint.with_suffix(".safetensors"), "--config", config)
        return logical.facts(logical.read(exported))

    first = train("first", 1, tp=2)
    ours = convert(first, tmp_path / "a", "--to", "paddle-unified", "--tp", 1, "--config", config)
    second = train("second", 2, tp=1, form="unified", resume=ours)
    native = convert(second, tmp_path / "native", "--to", "native", "--config", config)
    third = train("third", 3, tp=2, resume=flex(native, tmp_path / "b", ON_CPU[kind], "--tp", 2))
    assert_same_facts(facts(third), facts(train("unbroken", 3, tp=1)))
