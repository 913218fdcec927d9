"""Tiny bases and PEFT's folders, whose merged weights are exact."""

import json

import numpy as np

from support import DATA, hub
from support.floats import arrays_of, as_stored
from support.program import convert, refusal, reshard

LLAMA = hub.config_of(DATA / "peft/plain") | {"architectures": ["LlamaForCausalLM"]}
HIDDEN, WORDS = LLAMA["hidden_size"], LLAMA["vocab_size"]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUERIES = [f"model.layers.{n}.self_attn.q_proj" for n in range(LLAMA["num_hidden_layers"])]


def numbers(*shape, seed=0):
    """Small multiples of a power of two, so that sums and products are exact in fp32."""
    return np.random.default_rng(seed).integers(-9, 9, shape).astype("f4") / 16


def llama(folder, **changes):
    config = folder.with_suffix(".json")
    config.write_text(json.dumps(LLAMA | changes))
    reshard("synth", config, folder, "--to", "hf", "--dtype", "fp32")
    (folder / "reshard.json").unlink()
    return folder


def job(folder, layers=QUERIES, saved=None, seed=0, **settings):
    """Each square layer gets the same adapter, whose product is `delta(seed)`."""
    tensors = dict(saved or {})
    for layer in layers:
        tensors[f"{layer}.lora_A.weight"] = numbers(2, HIDDEN, seed=seed)
        tensors[f"{layer}.lora_B.weight"] = numbers(HIDDEN, 2, seed=seed)
    named = {f"base_model.model.{name}": values for name, values in tensors.items()}
    hub.store(folder / "adapter_model.safetensors", as_stored(named))
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder


def delta(seed=0):
    return 2 * numbers(HIDDEN, 2, seed=seed) @ numbers(2, HIDDEN, seed=seed)


def tuned(base, layers=QUERIES):
    arrays = arrays_of(base)
    return as_stored(arrays | {f"{x}.weight": arrays[f"{x}.weight"] + delta() for x in layers})


def merge(tmp_path, *flags):
    flags = ["--to", "hf", "--base", tmp_path / "base", "--verify", *flags]
    return convert(tmp_path / "job", tmp_path / "out", *flags)


def merge_refusal(tmp_path):
    return refusal(tmp_path / "job", tmp_path / "out", "--to", "hf", "--base", tmp_path / "base")


def without_rules(folder, layers, **config):
    weights = {f"{x}.weight": numbers(HIDDEN, HIDDEN, seed=n) for n, x in enumerate(layers)}
    return hub.save(folder, as_stored(weights), {"model_type": "own"} | config)


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def configure(folder, config, without=()):
    return write(folder / "config.json", {k: v for k, v in config.items() if k not in without})
