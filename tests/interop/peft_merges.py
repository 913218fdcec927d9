"""Tunes tiny models with PEFT, and compares reshard's merged models with merge_and_unload's.

python peft_merges.py RESHARD FOLDER PADDLE_CHECKPOINT

Prints a line of JSON for each case, with the largest error in units in the last place. Jobs of
the Trainer that change more than weights are compared with the Trainer's own model, or raise.
"""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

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


def train(folder, kind, task, special, saves_config=False, **changes):
    """One step of the Trainer, with a tokenizer that has other special tokens than the base's."""
    config = AutoConfig.for_model("llama", **SIZES | {"pad_token_id": None})
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    words = Tokenizer(WordLevel({f"<{n}>": n for n in range(SIZES["vocab_size"])}, "<0>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<1>", eos_token="<2>")
    tokenizer.save_pretrained(folder / "base")
    model = kind.from_pretrained(folder / "base", **changes)
    if tokenizer.add_special_tokens(special) and len(tokenizer) > SIZES["vocab_size"]:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = get_peft_model(model, LoraConfig(task_type=task, init_lora_weights=False))
    if saves_config:
        model.config.save_pretrained(folder / "job")
    data = [{"input_ids": [3, 4, 7], "labels": 1 if task == "SEQ_CLS" else [3, 4, 7]}]
    arguments = TrainingArguments(folder / "run", max_steps=1, save_strategy="no", use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train()
    trainer.save_model(folder / "job")
    return model.eval()


def judge_trained(case, kind, *settings, **changes):
    folder = root / case
    job = train(folder, kind, *settings, **changes)
    convert(folder / "job", folder / "out", "--to", "hf", "--base", folder / "base")
    ours = kind.from_pretrained(folder / "out")
    batch = torch.tensor([[3, 4, 7, 8, 6], [6, 8, 9, 9, 9]])
    assert torch.allclose(ours(batch).logits, job(batch).logits, atol=1e-6), case
    tokens = ["bos_token_id", "eos_token_id", "pad_token_id"]
    for key in [*tokens, *changes]:
        assert getattr(ours.config, key) == getattr(job.config, key), (case, key)
    for key in tokens if ours.can_generate() else []:
        assert getattr(ours.generation_config, key) == getattr(job.generation_config, key), key
    assert (folder / "job/README.md").exists()
    assert not (folder / "out/README.md").exists()
    return job


def refusal(*words):
    command = [program, "convert", *words, root / "refused", "--to", "hf"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stderr


def judge_jobs():
    language, classifier = AutoModelForCausalLM, AutoModelForSequenceClassification
    padding = {"pad_token": "<9>"}
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
    labels = {"id2label": dict(enumerate("abc")), "label2id": {"a": 0, "b": 1, "c": 2}}
    judge_trained("padded", classifier, "SEQ_CLS", padding)
    judge_trained("labelled", classifier, "SEQ_CLS", padding, True, **labels)
    longer = {"rope_parameters": rope, "max_position_embeddings": 8192}
    job = judge_trained("longer", language, "CAUSAL_LM", padding, True, **longer)
    job.merge_and_unload().save_pretrained(root / "longer/job")
    assert "merged in already" in refusal(root / "longer/job")
    job = judge_trained("chat", language, "CAUSAL_LM", padding | {"eos_token": "<end>"})
    job.save_pretrained(root / "chat/job", save_embedding_layers=False)
    assert "adds '<end>'" in refusal(root / "chat/job", "--base", root / "chat/base")


program, root, paddle = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
torch.manual_seed(0)
for name, description in CASES.items():
    tune(name, *description)
judge_jobs()
subprocess.run(
    [program, "synth", paddle / "config.json", root / "base", "--to", "hf"],
    check=True,
    stdout=sys.stderr,
)
convert(paddle, root / "adapters", "--to", "peft")
convert(paddle, root / "merged", "--to", "hf", "--base", root / "base")
judge("paddle", root / "merged", root / "base", root / "adapters")
