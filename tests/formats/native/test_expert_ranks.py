"""Dense state is stored once, however many expert ranks there are."""

import json
import struct

import pytest

from support.program import convert, fingerprint, reshard

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "mlp_only_layers": [0],  # so with pp 2, a later expert rank has nothing of the first stage
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


def tensor_bytes(folder):
    """Without the scalars, which are repeated beside each flat range."""
    total = 0
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        header = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
        for key, entry in header.items():
            if key != "__metadata__" and not key.endswith("_pow"):
                total += entry["data_offsets"][1] - entry["data_offsets"][0]
    return total


def version_of(folder):
    return json.loads((folder / "reshard.json").read_text())["version"]


@pytest.mark.parametrize("flags", ["--pp 2", "--tp 2 --sharding 3 --strategy v2"])
def test_expert_ranks_add_no_bytes(tmp_path, flags):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    one = tmp_path / "one"
    reshard("synth", tmp_path / "config.json", one, "--to", "native", *flags.split())
    four = convert(one, tmp_path / "four", "--ep", 4, "--verify")
    assert tensor_bytes(four) == tensor_bytes(one)
    assert (version_of(one), version_of(four)) == (1, 2)
    assert fingerprint(convert(four, tmp_path / "two", "--ep", 2)) == fingerprint(one)
