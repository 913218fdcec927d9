"""Block fp8 and MXFP4 are what the real transformers makes of them."""

import ml_dtypes
import numpy as np
import pytest

from support import hub
from support.program import convert, report

TOKENS = [3, 20, 7, 7, 11, 0, 19, 5]
SIZES = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}


def logits(transformers, folder):
    loaded = transformers("load", folder=folder, tokens=TOKENS)
    assert loaded["complaints"] == {}
    return loaded["logits"]


@pytest.mark.parametrize(("word", "dtype"), [("bf16", ml_dtypes.bfloat16), ("fp32", np.float32)])
def test_every_code(transformers, tmp_path, word, dtype):
    coded, expected = tmp_path / "coded", tmp_path / "expected"
    transformers(
        "dequantise_every_code", coded=coded, expected=expected, dtype=np.dtype(dtype).name
    )
    ours = hub.stored_of(convert(coded, tmp_path / "out", "--dtype", word))
    for name, (kind, shape, data) in hub.stored_of(expected).items():
        assert ours[name][:2] == (kind, shape)
        # PyTorch's NaNs have bits that depend on the CPU.
        got, wanted = (np.frombuffer(each, dtype).astype("f4") for each in (ours[name][2], data))
        is_number = ~np.isnan(wanted)
        assert np.array_equal(~np.isnan(got), is_number), name
        assert got[is_number].tobytes() == wanted[is_number].tobytes(), name


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen2", "float32"), ("qwen3_moe", "bfloat16"), ("mixtral", "bfloat16")]
)
def test_our_fp8_is_that_of_transformers(transformers, tiny, tmp_path, family, dtype):
    original = tiny(family, dtype, **SIZES)
    transformers("quantise", folder=original, target=tmp_path / "theirs")
    ours = convert(original, tmp_path / "ours", "--dtype", "fp8", "--verify")
    assert hub.tensors_of(ours) == hub.tensors_of(tmp_path / "theirs")
    expected = logits(transformers, tmp_path / "theirs")
    assert logits(transformers, ours) == expected
    word = {"float32": "fp32", "bfloat16": "bf16"}[dtype]
    assert logits(transformers, convert(ours, tmp_path / "back", "--dtype", word)) == expected


ATTENTION = "k_proj o_proj q_proj v_proj"
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 64}
MOE = GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 1}
V4 = {
    "num_hidden_layers": 3,
    "n_routed_experts": 2,
    "moe_intermediate_size": 128,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 2,
    "head_dim": 128,
    "num_experts_per_tok": 1,
    "index_n_heads": 2,
}
T5 = {"vocab_size": 256, "d_model": 128, "d_ff": 256, "num_layers": 1, "num_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "sizes", "with_codes"),
    [
        (
            "deepseek_v4",
            SMALL | V4,
            "down_proj gate_proj gate_up_proj kv_proj o_a_proj o_b_proj q_a_proj q_b_proj up_proj",
        ),
        ("granitemoe", MOE, ATTENTION),
        ("gpt_oss", MOE, ATTENTION),
        ("mixtral", MOE | {"intermediate_size": 192}, ATTENTION),
        ("starcoder2", GROUPED, f"c_fc c_proj {ATTENTION}"),
        ("t5", T5, "k o q v wi"),
        ("bert", SMALL, "dense key query value"),
        ("biogpt", SMALL, "fc1 fc2 k_proj out_proj q_proj v_proj"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_fp8_modules_get_our_codes(transformers, tmp_path, model_type, sizes, with_codes):
    original = tmp_path / "original"
    loader = "AutoModelForSeq2SeqLM" if model_type == "t5" else "AutoModelForCausalLM"
    config = sizes | {"model_type": model_type}
    transformers("make", folder=original, config=config, dtype="bfloat16", loader=loader)
    ours = convert(original, tmp_path / "ours", "--dtype", "fp8")
    loaded = transformers("compare_as_on_gpu", original=original, coded=ours)
    assert loaded == {"complaints": {}, "far": [], "with_codes": with_codes}


EXPERTS = GROUPED | {"num_experts": 2, "moe_intermediate_size": 128}


def test_stacks_that_only_a_gpu_loads_lead_the_report(transformers, tmp_path):
    original, ours = tmp_path / "original", tmp_path / "ours"
    config = EXPERTS | {"model_type": "gemma4_text", "enable_moe_block": True, "top_k_experts": 1}
    config |= {"vocab_size_per_layer_input": 256}
    transformers("make", folder=original, config=config, dtype="bfloat16")
    said = report("convert", original, ours, "--dtype", "fp8")
    assert "only on a GPU" in str(said["actions"])
    loaded = transformers("compare_as_on_gpu", original=original, coded=ours)
    assert (loaded["complaints"], loaded["far"]) == ({}, [])
    assert "gate_up_proj" in loaded["with_codes"]
    assert "experts.gate_up_proj_scale_inv" in str(transformers("ignored_on_cpu", coded=ours))


@pytest.mark.parametrize("dialect", ["hf_published", "hf_stacked_folder"])
def test_stacks_are_taken_apart_if_the_loader_can_join_them(transformers, tmp_path, dialect):
    original, ours = tmp_path / "original", tmp_path / "ours"
    config = EXPERTS | {"model_type": "qwen3_5_moe_text", "layer_types": ["full_attention"]}
    config |= {"num_experts_per_tok": 1}
    transformers("make", folder=original, config=config, dtype="bfloat16")
    stacked = convert(original, tmp_path / "stacked", "--dialect", dialect)
    assert not report("convert", stacked, ours, "--dtype", "fp8", "--verify")["actions"]
    loaded = transformers("compare_as_on_gpu", original=original, coded=ours)
    assert (loaded["complaints"], loaded["far"]) == ({}, [])
    back = convert(ours, tmp_path / "back", "--dtype", "bf16")
    assert logits(transformers, ours) == logits(transformers, back)


def test_gpt_oss(transformers, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 4, "head_dim": 16}
    config = hub.DENSE | sizes | {"model_type": "gpt_oss"}
    transformers("make", folder=tmp_path / "original", config=config, dtype="bfloat16")
    transformers("pack_experts", folder=tmp_path / "original", target=tmp_path / "packed")
    ours = convert(tmp_path / "packed", tmp_path / "ours", "--dtype", "bf16", "--verify")
    assert logits(transformers, ours) == logits(transformers, tmp_path / "packed")
    unverified = convert(tmp_path / "packed", tmp_path / "unverified", "--dtype", "bf16")
    assert hub.tensors_of(unverified) == hub.tensors_of(ours)
