"""Writes what transformers makes of small configs of every architecture that has a family.

    transformers_families.py OUT.json.xz [--all-classes]

Models are built on the meta device. A case has the settings as given, the config as it is saved,
the tensors of the files and of the model in memory, and the plan for tensor parallelism.
"""

import copy
import json
import lzma
import sys
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

TEXT = {
    "vocab_size": 26, "vocab_size_per_layer_input": 22, "hidden_size": 24, "num_hidden_layers": 4,
    "intermediate_size": 20, "intermediate_size_mlp": 28, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "num_experts": 2, "num_local_experts": 2, "n_routed_experts": 2,
    "moe_num_experts": 2, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 1, "moe_k": 1,
    "num_experts_per_token": 1, "moe_intermediate_size": 10, "shared_expert_intermediate_size": 14,
    "moe_shared_expert_intermediate_size": 14, "linear_key_head_dim": 6, "linear_value_head_dim": 5,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "index_n_heads": 3,
    "index_head_dim": 12,
    "indexer_n_heads": 3, "indexer_head_dim": 12, "hc_lowrank": 7, "hidden_size_per_layer_input": 3,
    "q_lora_rank": 9, "kv_lora_rank": 11, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4,
    "v_head_dim": 7, "o_groups": 2, "o_lora_rank": 5, "mamba_num_heads": 4, "mamba_head_dim": 3,
    "n_groups": 2, "ssm_state_size": 5,
}  # fmt: skip
VISION = {
    "depth": 2, "hidden_size": 8, "intermediate_size": 6, "num_heads": 2, "out_hidden_size": 24,
    "patch_size": 2, "num_position_embeddings": 9,
}  # fmt: skip
OTHER_VISION = {
    "in_channels": 1, "temporal_patch_size": 3, "spatial_merge_size": 1,
    "deepstack_visual_indexes": [0],
}  # fmt: skip
GEMMA_VISION = {
    "num_hidden_layers": 2, "hidden_size": 10, "intermediate_size": 6, "num_attention_heads": 3,
    "num_key_value_heads": 1, "head_dim": 4, "patch_size": 2, "position_embedding_size": 5,
}  # fmt: skip
GEMMA_AUDIO = {
    "num_hidden_layers": 2, "hidden_size": 6, "num_attention_heads": 2, "output_proj_dims": 7,
    "subsampling_conv_channels": [8, 5], "conv_kernel_size": 3,
}  # fmt: skip
FLIPPED = ["attention_bias", "mlp_bias", "qkv_bias", "use_bias", "use_conv_bias", "use_qk_norm"]

LATENT = {"num_key_value_heads": 4}
NO_Q_RANK = {"q_lora_rank": None, "first_k_dense_replace": 2, "n_shared_experts": 3}
SPARSE = {"mlp_only_layers": [1], "decoder_sparse_step": 2}
LISTED_MLPS = {"mlp_layer_types": ["sparse", "dense", "sparse", "dense"]}
HYBRID = {"layer_types": ["full_attention", "linear_attention"] * 2, "linear_conv_kernel_dim": 3}
INTERVAL = {"full_attention_interval": 2}
STREAMS = INTERVAL | {"hc_count": 2}
NGRAMS = {
    "ple_layer_ids": [2, 3], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 20,
    "make_ngram_vocab_size_divisible_by": 4, "split_ngram_parts": 5,
}  # fmt: skip
WIDE_HEADS = {"head_dim": 10}
KDA = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "head_dim": 3, "num_heads": 2}
SHARED_KV = {
    "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True, "attention_k_eq_v": True, "num_global_key_value_heads": 4,
    "enable_moe_block": True, "top_k_experts": 1, "hidden_size_per_layer_input": 0,
}  # fmt: skip
# By model type: the settings of all its cases, then those of each case with its switches flipped.
CASES = {
    **dict.fromkeys(["llama", "mistral", "mixtral", "qwen3", "gpt_oss", "ernie4_5"], ({}, {})),
    **dict.fromkeys(["gemma2", "gemma3_text", "glm4", "minimax_m2", "gpt_neox"], ({}, {})),
    **dict.fromkeys(["qwen2", "phi3", "olmo2", "olmo3", "granite", "granitemoe"], ({}, WIDE_HEADS)),
    **dict.fromkeys(["qwen2_moe", "qwen3_moe", "qwen3_vl_moe"], ({}, SPARSE)),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_next"], ({}, HYBRID, INTERVAL)),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], ({}, HYBRID)),
    **dict.fromkeys(["qwen4", "qwen4_text"], ({}, STREAMS)),
    **dict.fromkeys(["qwen4_moe", "qwen4_moe_text"], ({}, STREAMS, NGRAMS)),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], (LATENT, NO_Q_RANK)),
    **dict.fromkeys(["olmoe", "qwen3_vl", "qwen2_5_vl"], ({}, {})),
    "smollm3": ({}, WIDE_HEADS),
    "ernie4_5_moe": ({}, {"use_bias": False, "moe_layer_interval": 2}),
    "glm4_moe": ({}, WIDE_HEADS | {"first_k_dense_replace": 0, "n_shared_experts": 2}),
    "deepseek_v32": (LATENT, LISTED_MLPS),
    "glm_moe_dsa": (LATENT, {"index_topk_pattern": "FSFS"}, {"index_topk_freq": 2} | LISTED_MLPS),
    "deepseek_v4": (
        {"num_key_value_heads": 1, "head_dim": 16},
        {"compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 1, "hc_mult": 2},
    ),
    "kimi_linear": (
        LATENT | {"q_lora_rank": None, "linear_head_dim": 5, "linear_num_heads": 4},
        {"linear_attn_config": KDA, "q_lora_rank": 9, "first_k_dense_replace": 2},
    ),
    "gemma4": ({"global_head_dim": 16}, SHARED_KV),
    "gemma4_text": ({"global_head_dim": 16}, SHARED_KV),
    "llama4_text": ({}, {"interleave_moe_layer_step": 2}, {"moe_layers": [0, 3]}),
    "nemotron_h": (
        {"hybrid_override_pattern": "M*E-"},
        {"hybrid_override_pattern": "EM-M*", "moe_latent_size": 6, "conv_kernel": 2},
    ),
}


def settings_of(model_type, changes, flips):
    """Names only sizes and the flipped switches, so that all other keys have their defaults."""
    full = transformers.AutoConfig.for_model(model_type)
    known = full.get_text_config().to_dict()
    text = {key: size for key, size in TEXT.items() if key in known}
    if "kv_lora_rank" in text:
        text.pop("head_dim", None)
    tied = {"tie_word_embeddings": not full.tie_word_embeddings} if flips else {}
    text |= {key: not known[key] for key in FLIPPED if flips and key in known} | tied | changes
    if not hasattr(full, "vision_config"):
        return {"model_type": model_type} | text
    if model_type == "gemma4":  # whose towers are optional
        vision = {"use_clipped_linears": flips, "standardize": not flips} | GEMMA_VISION
        towers = {"vision_config": vision, "audio_config": GEMMA_AUDIO if flips else None}
        return {"model_type": model_type, "text_config": text} | towers | tied
    known = full.vision_config.to_dict()
    vision = VISION | (OTHER_VISION if flips else {})
    vision = {key: size for key, size in vision.items() if key in known}
    return {"model_type": model_type, "text_config": text, "vision_config": vision} | tied


def classes_of(config):
    """The class that generates text comes first."""
    kinds = ["ForImageTextToText" if hasattr(config, "vision_config") else "ForCausalLM", ""]
    kinds += ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
    mappings = [getattr(transformers, "AutoModel" + kind)._model_mapping for kind in kinds]
    return [mapping[type(config)] for mapping in mappings if type(config) in mapping]


def listed(tensors):
    return {
        name: ["F32" if tensor.is_floating_point() else "I64", *tensor.shape]
        for name, tensor in tensors.items()
    }


def describe(settings, config, model_class):
    config = copy.deepcopy(config)
    config.architectures = [model_class.__name__]
    with torch.device("meta"):
        model = model_class(config)
    parameters = dict(model.named_parameters())
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - parameters.keys()
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    return {
        "settings": settings | {"architectures": config.architectures},
        "config": json.loads(config.to_json_string()),
        "saved": listed(revert_weight_conversion(model, dict(state))),
        "parameters": listed(parameters),
        "buffers": listed({name: t for name, t in state.items() if name not in parameters}),
        "tp_plan": config.get_text_config().base_model_tp_plan or {},
    }


def main(out, all_classes):
    cases = {}
    for model_type, (common, *variants) in sorted(CASES.items()):
        for index, changes in enumerate([{}, *variants]):
            settings = settings_of(model_type, common | changes, index > 0)
            config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
            for model_class in classes_of(config)[: None if all_classes and index == 0 else 1]:
                name = f"{model_type}-{index}-{model_class.__name__}"
                cases[name] = describe(settings, config, model_class)
    out.write_bytes(lzma.compress(json.dumps(cases).encode()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--all-classes" in sys.argv)
