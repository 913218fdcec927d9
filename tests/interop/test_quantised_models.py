"""Block fp8 and MXFP4 are what the real transformers makes of them."""

import ml_dtypes
import numpy as np
import pytest

from support import hub
from support.program import convert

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


def test_gpt_oss(transformers, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 4, "head_dim": 16}
    config = hub.DENSE | sizes | {"model_type": "gpt_oss"}
    transformers("make", folder=tmp_path / "original", config=config, dtype="bfloat16")
    transformers("pack_experts", folder=tmp_path / "original", target=tmp_path / "packed")
    ours = convert(tmp_path / "packed", tmp_path / "ours", "--dtype", "bf16", "--verify")
    assert logits(transformers, ours) == logits(transformers, tmp_path / "packed")
    unverified = convert(tmp_path / "packed", tmp_path / "unverified", "--dtype", "bf16")
    assert hub.tensors_of(unverified) == hub.tensors_of(ours)
