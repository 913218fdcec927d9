"""Tunes tiny models with PEFT, and compares reshard's merged models with merge_and_unload's.

python peft_merges.py RESHARD FOLDER PADDLE_CHECKPOINT

Prints a line of JSON for each case, with the largest error in units in the last place.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 50,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {r"layers\.1\..*v_proj": 3},
    "alpha_pattern": {"down_proj": 7, "^model.layers.0.self_attn.q_proj": 2},
}
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8}
# With these, gate_up_proj is square in Qwen3-MoE, and down_proj in gpt-oss.
QWEN3_MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GPT_OSS = EXPERTS | {"intermediate_size": 32}
STACKS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
CASES = {
    "fp32": ("llama", {}, torch.float32, {}),
    "patterns": ("llama", {}, torch.bfloat16, PATTERNS | {"modules_to_save": ["norm", "lm_head"]}),
    "biases": ("qwen2", {}, torch.float16, {"bias": "all"}),
    "tied": ("llama", TIED, torch.bfloat16, {"modules_to_save": ["lm_head"]}),
    "embeddings": (
        "llama",
        {},
        torch.float32,
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    ),
    "fan_in_fan_out": ("gpt2", {"n_inner": 56}, torch.float32, {"fan_in_fan_out": True}),
    "fused": ("phi3", {}, torch.float32, {"alpha_pattern": {"qkv_proj": 3}}),
    "opt": ("opt", {"ffn_dim": 40, "word_embed_proj_dim": 32}, torch.float32, {}),
    "experts": ("qwen3_moe", QWEN3_MOE, torch.bfloat16, {}),
    "renamed experts": ("mixtral", EXPERTS, torch.float16, {"r": 4, "use_rslora": True}),
    "interleaved experts": (
        "gpt_oss",
        GPT_OSS,
        torch.bfloat16,
        {"target_modules": [], "target_parameters": STACKS, "alpha_pattern": {"down_proj": 5}},
    ),
}


def convert(*words):
    subprocess.run(
        [program, "convert", *map(str, words), "--verify"], check=True, stdout=subprocess.DEVNULL
    )


def load(path):
    model, facts = AutoModelForCausalLM.from_pretrained(
        path, dtype="auto", output_loading_info=True
    )
    assert not any(facts.values()), facts
    return model


def judge(case, ours, base, adapters):
    wanted = PeftModel.from_pretrained(load(base), adapters).merge_and_unload().state_dict()
    got, untuned = load(ours).state_dict(), load(base).state_dict()
    assert got.keys() == wanted.keys()
    worst = 0
    for name, exact in wanted.items():
        assert got[name].dtype == exact.dtype, name
        unit = torch.nextafter(exact.abs(), torch.full_like(exact, torch.inf)) - exact.abs()
        worst = max(worst, ((got[name].double() - exact.double()).abs() / unit).max().item())
    changed = sum(not torch.equal(got[name], untuned[name]) for name in got)
    print(json.dumps({"case": case, "ulps": worst, "changed": changed}))


def tune(case, model_type, changes, dtype, settings):
    folder = root / case
    config = AutoConfig.for_model(model_type, **SIZES | changes)
    config.num_key_value_heads = 2
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder / "base")
    lora = LoraConfig(**{"r": 16, "lora_alpha": 24, "target_modules": "all-linear"} | settings)
    model = get_peft_model(load(folder / "base"), lora)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder / "adapters")
    convert(folder / "adapters", folder / "merged", "--to", "hf", "--base", folder / "base")
    judge(case, folder / "merged", folder / "base", folder / "adapters")

    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "job")
    flags = ["--config", folder / "base/config.json"]
    flags += ["--adapter-config", folder / "adapters/adapter_config.json"]
    convert(folder / "job", folder / "whole", "--to", "hf", *flags)
    judge(f"{case}, with its own base", folder / "whole", folder / "base", folder / "adapters")
    convert(folder / "job", folder / "ours", "--to", "peft", *flags)
    judge(f"{case}, as a folder", folder / "merged", folder / "base", folder / "ours")


program, root, paddle = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
torch.manual_seed(0)
for name, description in CASES.items():
    tune(name, *description)
subprocess.run(
    [program, "synth", paddle / "config.json", root / "base", "--to", "hf"],
    check=True,
    stdout=sys.stderr,
)
convert(paddle, root / "adapters", "--to", "peft")
convert(paddle, root / "merged", "--to", "hf", "--base", root / "base")
judge("paddle", root / "merged", root / "base", root / "adapters")
