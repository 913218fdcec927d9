"""Logical state as {key: array}, read with the safetensors library."""

import re

import numpy as np
import safetensors

from support import samples
from support.paddle_files import describe

DTYPES = {"BF16": "<u2", "U16": "<u2", "F16": "<f2", "F32": "<f4"}

LLAMA_NAMES = {r"^llama\.": "model."}
GPT_NAMES = {
    r"^gpt\.embeddings\.word_embeddings": "transformer.wte",
    r"^gpt\.embeddings\.position_embeddings": "transformer.wpe",
    r"^gpt\.decoder\.norm": "transformer.ln_f",
    r"^gpt\.decoder\.layers": "transformer.h",
    r"\.self_attn\.": ".attn.",
    r"\.out_proj\.": ".c_proj.",
    r"\.linear1\.": ".mlp.c_fc.",
    r"\.linear2\.": ".mlp.c_proj.",
    r"\.norm([12])\.": r".ln_\1.",
}


def read(path):
    return {
        key: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for key, tensor in safetensors.deserialize(path.read_bytes())
    }


def facts(tensors):
    return {key: describe(np.ascontiguousarray(array)) for key, array in tensors.items()}


def unfused(key, array, job):
    """Paddle's fused columns: [gate | up], and for each KV head its queries, its K and its V."""
    kv_heads = job.heads if job.model == "gpt" else job.kv_heads
    fusions = {
        "qkv_proj": (kv_heads, {"q_proj": job.heads // kv_heads, "k_proj": 1, "v_proj": 1}),
        "gate_up_fused_proj": (1, {"gate_proj": 1, "up_proj": 1}),
    }
    fused = key.split(".")[-2]
    if fused not in fusions:
        return {key: array}
    groups, widths = fusions[fused]
    if key.endswith("_pow"):
        return {key.replace(fused, part): array for part in widths}
    owners = [part for part, width in widths.items() for _ in range(width)] * groups
    columns = np.repeat(owners, array.shape[-1] // len(owners))
    return {key.replace(fused, part): array[..., columns == part] for part in widths}


def expected(family):
    """A family's expected.safetensors, named and shaped as Hugging Face does it."""
    job = samples.JOBS[f"{family}/single"]
    tensors = {}
    for stored_key, stored in read(samples.FOLDER / family / "expected.safetensors").items():
        for key, array in unfused(stored_key, stored, job).items():
            name = key
            for pattern, replacement in (GPT_NAMES if job.model == "gpt" else LLAMA_NAMES).items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = array if "embed" in key else array.T
    return tensors
