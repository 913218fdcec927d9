"""Hugging Face folders, read with the safetensors library, and the configs of tiny models."""

import hashlib
import json

import numpy as np
import safetensors

from support import DATA

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

FOLDER = DATA / "huggingface"

DENSE = {
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 22,
    "max_position_embeddings": 16,
    "rope_theta": 50.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"moe_intermediate_size": 8, "head_dim": 6}
GPT2 = {"n_layer": 2, "n_embd": 16, "n_head": 4, "n_positions": 16, "vocab_size": 21}

CONFIGS = {
    name: {"model_type": name} | settings
    for name, settings in {
        "llama": DENSE,
        "qwen2": DENSE | {"tie_word_embeddings": True},
        "mistral": DENSE,
        "mixtral": DENSE | {"num_local_experts": 4},
        "qwen3": DENSE | {"head_dim": 6, "tie_word_embeddings": True},
        "qwen3_moe": DENSE
        | EXPERTS
        | {"num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0]},
        "ernie4_5": DENSE | {"head_dim": 6},
        "ernie4_5_moe": DENSE
        | {"moe_intermediate_size": 8, "moe_num_experts": 4, "moe_k": 2, "moe_layer_end_index": 1},
        "gpt2": GPT2 | {"bos_token_id": 1, "eos_token_id": 2},
    }.items()
}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_in(*paths):
    """{name: (dtype, shape, hash of its bytes)}"""
    return {
        name: (tensor["dtype"], tensor["shape"], hashlib.sha1(tensor["data"]).hexdigest())
        for path in paths
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }


def tensors_of(folder):
    return tensors_in(*folder.glob("*.safetensors"))


def stored_in(*paths):
    """{name: (dtype, shape, bytes)}, of any type that the format has."""
    tensors = {}
    for path in paths:
        content = path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        for name, entry in json.loads(content[8:start]).items():
            if name != "__metadata__":
                data = content[start:][slice(*entry["data_offsets"])]
                tensors[name] = (entry["dtype"], entry["shape"], data)
    return tensors


def stored_of(folder):
    return stored_in(*folder.glob("*.safetensors"))


def filled(dtype, *shape):
    """A tensor of small numbers, none of which repeats its neighbour."""
    size = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2}.get(dtype, 1)
    data = np.arange(np.prod(shape, dtype=int) * size) % 59 + 1
    return dtype, list(shape), data.astype("u1").tobytes()


def from_arrays(arrays):
    """As `store` takes them. Arrays of 16-bit integers are bf16."""
    names = {"<u2": "BF16", "<f2": "F16", "<f4": "F32"}
    return {name: (names[a.dtype.str], a.shape, a.tobytes()) for name, a in arrays.items()}


def store(path, tensors, metadata=None):
    header, content = ({"__metadata__": metadata} if metadata else {}), b""
    for name, (dtype, shape, data) in tensors.items():
        offsets = [len(content), len(content) + len(data)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        content += data
    text = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + content)
    return path


def save(folder, tensors, config, name="model.safetensors", metadata=None):
    """A folder of the hf format. Under another name, the file is a checkpoint on its own."""
    path = store(folder / name, tensors, metadata)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder if name == "model.safetensors" else path
