"""Count the transformers architectures that reshard can convert.

    python zoo.py build MODELS                      tiny random models; needs transformers
    python zoo.py try MODELS OUT --reshard PROGRAM  the conversions; needs only Python
    python zoo.py reload MODELS OUT                 compares the logits of what came back

Each trial takes a model from hf to another format and back, and compares every tensor's name, type,
shape and bytes. That shows that a conversion is accepted and reversible, not that another framework
would agree with its cuts. `try --rules FOLDER` uses FOLDER/<model_type>.json where there is one.
`--only` narrows any step to some models, and `build` keeps those that MODELS has already.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

# A size replaces the setting of that name, in each config or sub-config that has one.
TEXT = {
    "vocab_size": 256,
    "vocab_size_per_layer_input": 256,
    "hidden_size": 32,
    "hidden_size_per_layer_input": 8,
    "num_hidden_layers": 4,
    "intermediate_size": 48,
    "intermediate_size_mlp": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 128,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "moe_num_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "num_experts_per_token": 2,
    "moe_k": 2,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 24,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "indexer_n_heads": 2,
    "indexer_head_dim": 16,
    "hc_lowrank": 8,
}
VISION = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
PLAIN = """llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe
    qwen4 qwen4_moe qwen3_vl qwen3_vl_moe glm4 glm4_moe gpt_oss gemma2 gemma3 gemma3_text phi3 olmo2
    olmo3 olmoe granite granitemoe smollm3 llama4_text minimax_m2 gpt_neox ernie4_5 ernie4_5_moe"""
ZOO = dict(
    sorted(
        {
            **{key: {} for key in PLAIN.split()},
            **dict.fromkeys(["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"], LATENT),
            "deepseek_v4": {
                "num_key_value_heads": 1,
                "q_lora_rank": 24,
                "o_groups": 2,
                "o_lora_rank": 8,
            },
            "gemma4_text": {"global_head_dim": 32},
            "kimi_linear": dict(
                LATENT,
                q_lora_rank=None,
                linear_head_dim=8,
                linear_num_heads=4,
                layer_types=["linear_attention"] * 3 + ["full_attention"],
            ),
            "nemotron_h": {
                "mamba_num_heads": 4,
                "mamba_head_dim": 16,
                "n_groups": 2,
                "ssm_state_size": 8,
                "chunk_size": 8,
            },
            "qwen2_5_vl": MROPE,
        }.items()
    )
)
# Further settings, for the tests that judge dialects.
PAIRS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
UNEVEN = ["sliding", "full", "full", "sliding", "sliding", "sliding", "full"]
K_IS_V = PAIRS | {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
EXPERTS = K_IS_V | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2}
SEEING = VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
HEARING = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
HEARING |= {"output_proj_dims": 12, "subsampling_conv_channels": [8, 4]}
VARIANTS = {
    "gemma4+audio": PAIRS
    | {"global_head_dim": 32, "num_kv_shared_layers": 2, "audio_config": HEARING}
    | {"vision_config": SEEING | {"use_clipped_linears": True}},
    "gemma4+experts": EXPERTS
    | {"global_head_dim": 32, "vision_config": SEEING | {"standardize": True}},
    "gemma4_text+mixed": {
        "num_hidden_layers": 7,
        "layer_types": [f"{k}_attention" for k in UNEVEN],
    },
    "gemma4_text+shared": PAIRS | {"num_kv_shared_layers": 2},
    "gemma4_text+wide": PAIRS | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text+tied": K_IS_V | {"hidden_size_per_layer_input": 0},
    "gemma4_text+experts": EXPERTS,
    "qwen3_vl+deep": {"vision_config": {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}},
    "qwen4_moe+ngrams": {
        "ple_layer_ids": [2, 3],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 20,
        "make_ngram_vocab_size_divisible_by": 4,
        "split_ngram_parts": 5,
    },
}
TRIALS = {"native": "--tp 2 --pp 2", "dcp": "--sharding 2", "megatron": "--tp 2"}


def tiny_config(name):
    from transformers import AutoConfig

    def shrink(config, sizes):
        settings = config.to_dict()
        return {key: size for key, size in sizes.items() if key in settings}

    changes, name = dict(VARIANTS.get(name, {})), name.partition("+")[0]
    towers = {key: changes.pop(key) for key in ("vision_config", "audio_config") if key in changes}
    full = AutoConfig.for_model(name)
    text = {**shrink(full.get_text_config(), TEXT), **ZOO.get(name, {}), **changes}
    if getattr(full, "vision_config", None):
        vision = shrink(full.vision_config, VISION)
        towers["vision_config"] = vision | towers.get("vision_config", {})
    if towers:
        return AutoConfig.for_model(name, text_config=text, **towers)
    return AutoConfig.for_model(name, **text)


def model_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def build(args):
    if all((args.models / name / "model.safetensors").exists() for name in args.only):
        return
    import torch

    for name in args.only:
        if (args.models / name / "model.safetensors").exists():
            continue
        torch.manual_seed(0)
        config = tiny_config(name)
        model = model_class(config).from_config(config, dtype=torch.bfloat16)
        for tensor in (
            model.state_dict().values()
        ):  # norms and biases start constant, which would hide a mix-up
            if tensor.is_floating_point():
                tensor.add_(torch.randn_like(tensor) / 16)
        model.save_pretrained(args.models / name)
        print(f"{name:14} {model.num_parameters():>9,} parameters", flush=True)


def tensors(folder):
    found = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                found[name] = entry["dtype"], entry["shape"], data[start + begin : start + end]
    return found


def attempt(args):
    passed, reasons = dict.fromkeys(["inspect", *TRIALS], 0), []

    def run(name, *words):
        rules = args.rules and args.rules / f"{name}.json"
        command = [
            args.reshard,
            *words,
            "--json",
            *(["--rules", rules] if rules and rules.exists() else []),
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            reasons.append(f"{name}: {done.stderr.strip()}")
            return None
        return json.loads(done.stdout)

    def trial(name, form, want):
        there, back = args.out / name / form, args.out / name / f"{form}-hf"
        has_experts = any(".experts." in key or "_moe." in key for key in want)
        flags = TRIALS[form].split() + ["--ep", "2"] * (form == "native" and has_experts)
        if not run(name, "convert", args.models / name, there, "--to", form, *flags):
            return "refused"
        if not run(
            name,
            "convert",
            there,
            back,
            "--to",
            "hf",
            "--config",
            args.models / name / "config.json",
        ):
            return "no way back"
        return "ok" if tensors(back) == want else "DIFFERS"

    print(f"{'model_type':14} {'family':18}", *(f"{title:12}" for title in passed))
    for name in args.only:
        shutil.rmtree(args.out / name, ignore_errors=True)
        (args.out / name).mkdir(parents=True)
        report = run(name, "inspect", args.models / name)
        family = Path((report and report.get("family")) or "-").name
        want = tensors(args.models / name)
        row = {
            "inspect": "ok" if report else "refused",
            **{form: trial(name, form, want) for form in TRIALS},
        }
        for title, result in row.items():
            passed[title] += result == "ok"
        print(f"{name:14} {family:18}", *(f"{result:12}" for result in row.values()))
    if args.why:
        print(*reasons, sep="\n")
    print(f"of {len(args.only)}:", ", ".join(f"{title} {count}" for title, count in passed.items()))


def reload(args):
    import torch
    from transformers import AutoConfig

    def logits(folder):
        model, report = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
        )
        with torch.no_grad():
            return (
                None
                if any(report.values())
                else model(input_ids=torch.arange(3, 11)[None], use_cache=False).logits
            )

    results = []
    for name in args.only:
        want, row = logits(args.models / name), {}
        for folder in sorted((args.out / name).glob("*-hf")):
            got = logits(folder)
            row[folder.name] = got is not None and want is not None and torch.equal(got, want)
        results += row.values()
        print(
            f"{name:14}",
            *(f"{title} {'ok' if same else 'DIFFERS'}" for title, same in row.items()),
            flush=True,
        )
    print(f"{sum(results)} of {len(results)} exports load whole and give the same logits")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = parser.add_subparsers(required=True)
    for title, action in ("build", build), ("try", attempt), ("reload", reload):
        step = steps.add_parser(title)
        step.set_defaults(action=action)
        step.add_argument("models", type=Path)
        step.add_argument(
            "--only", nargs="+", choices=ZOO | VARIANTS, default=list(ZOO), metavar="MODEL_TYPE"
        )
        if action is not build:
            step.add_argument("out", type=Path)
        if action is attempt:
            step.add_argument("--reshard", default="reshard")
            step.add_argument("--rules", type=Path)
            step.add_argument("--why", action="store_true", help="print each refusal")
    options = parser.parse_args()
    options.action(options)
