"""Judges reshard's Megatron dialects, all in one pair of tensor-parallel ranks.

    python megatron_families.py CASES.json RESULTS.json

A case has a "judge", the folder of a transformers model as "source", our conversion of it as
"ours", and a folder "theirs" in which Megatron saves the model again. Its result is null, or why
the judge disagrees.

- "bridge": Megatron-Bridge builds the model from the config and imports the source. On each rank,
  every parameter must equal the one that Megatron loads from our files.
- "mappings": for DeepSeek-V4, whose model in this Megatron-Bridge no longer builds. Megatron-Core
  builds its own from Bridge's settings, at TP 1, and Bridge's mapping functions fill it.
- "local" and "transformer_engine": Megatron-LM builds the model with that layer spec from "flags",
  loads our files, and writes its logits for "tokens" to the file "logits".

With "buckets" and "named", Megatron also saves a distributed optimizer in those two folders: in its
default buckets, and as fully_reshardable. "frozen" lists the parts that Bridge freezes.
"""

import dataclasses
import functools
import json
import os
import re
import shutil
import sys
import traceback
import types
from pathlib import Path

import torch_common as common  # before torch: it sets the environment

# isort: split
import megatron_engine  # noqa: F401  before Megatron: it stands in for the GPU's libraries
import safetensors.torch
import torch
import yaml
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import Float16Module
from megatron.training import argument_utils, arguments
from megatron.training.models.gpt import GPTModelBuilder

TP = 2
LOCAL_EXPERT = r"local_experts\.(\d+)\.(.*)"
# Kernels that a CPU lacks. None changes a key in a checkpoint.
UNFUSED = """moe_grouped_gemm moe_permute_fusion gradient_accumulation_fusion apply_rope_fusion
    masked_softmax_fusion bias_activation_fusion bias_dropout_fusion persist_layer_norm
    moe_shared_expert_overlap cross_entropy_loss_fusion"""
FREEZABLE = "language_model", "vision_model", "vision_projection"
BRIDGES = """llama mistral qwen qwen_vl gemma gemma_vl gpt_oss olmoe minimax_m2 ernie nemotronh
    deepseek glm glm_moe_dsa kimi"""
# DeepSeek-V4's settings, by their names in Megatron-Bridge and in Megatron-Core.
RENAMED_SETTINGS = {
    "o_groups": "output_projection_groups",
    "o_lora_rank": "output_projection_lora_rank",
    "enable_hyper_connections": "enable_mhc_connections",
    "num_residual_streams": "mhc_num_residual_streams",
    "moe_n_hash_layers": "moe_num_hash_layers",
    "actual_vocab_size": "hash_moe_vocab_size",
}
PUBLISHED = {
    "model.": "",
    "embed_tokens.": "embed.",
    "hc_head.hc_": "hc_head_",
    ".attn.norm.": ".attn.kv_norm.",
}


def import_bridge():
    """Its packages import all their models, some of which need more libraries. So the two
    outermost are entered without running them."""
    import megatron

    folder = next(Path(path, "bridge") for path in megatron.__path__)
    for name, path in ("megatron.bridge", folder), ("megatron.bridge.models", folder / "models"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    from megatron.bridge.models.conversion.auto_bridge import AutoBridge

    for package in BRIDGES.split():
        for path in (folder / "models" / package).glob("*_bridge.py"):
            __import__(f"megatron.bridge.models.{package}.{path.stem}")
    on_cpu = types.SimpleNamespace(**vars(torch) | {"device": lambda *_: "cpu"})
    sys.modules["megatron.bridge.models.minimax_m2.minimax_m2_bridge"].torch = on_cpu
    registry = sys.modules["megatron.bridge.models.conversion.mapping_registry"]
    find = registry.MegatronMappingRegistry.megatron_to_hf_lookup

    def find_either(self, name):
        """Some bridges name experts only as grouped GEMM does, which has the same keys on disk."""
        mapping = find(self, name)
        if not mapping and (mapping := find(self, re.sub(LOCAL_EXPERT, r"\2\1", name))):
            for each in mapping, getattr(mapping, "_gated_mapping", mapping):
                each.megatron_param = name
        return mapping

    registry.MegatronMappingRegistry.megatron_to_hf_lookup = find_either
    return AutoBridge


@functools.lru_cache(maxsize=1)
def groups(expert_tp, tp=TP):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, expert_tensor_parallel_size=expert_tp)
    return ProcessGroupCollection.use_mpu_process_groups()


def tensors_of(model):
    state = model.state_dict()
    return {name: value for name, value in state.items() if "_extra_state" not in name}


def sharded(model):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {"model": model.sharded_state_dict(metadata={"dp_cp_group": group})}


def spoil(model):
    for tensor in tensors_of(model).values():
        tensor.fill_(float("nan") if tensor.is_floating_point() else -1)


def load(model, folder):
    spoil(model)
    state = dist_checkpointing.load(sharded(model), f"{folder}/release")
    model.load_state_dict(state["model"])


def save(model, folder, **common_state):
    Path(folder).mkdir(parents=True, exist_ok=True)
    state = sharded(model) | {"checkpoint_version": 3.0, "iteration": 0} | common_state
    dist_checkpointing.save(state, folder)


@torch.enable_grad()
def with_optimizer(model):
    """The model in bf16 and its distributed Adam, after a step that changes no weight."""
    vars(model.config).update(bf16=True, params_dtype=torch.bfloat16)
    settings = DistributedDataParallelConfig(
        use_distributed_optimizer=True, grad_reduce_in_fp32=True
    )
    model = DistributedDataParallel(model.config, settings, Float16Module(model.config, model))
    adam = OptimizerConfig(
        lr=0.0, min_lr=0.0, clip_grad=0.0, bf16=True, use_distributed_optimizer=True
    )
    optimizer = get_megatron_optimizer(adam, [model])
    optimizer.step()
    return model.module, optimizer


def save_optimizer(model, case, **common_state):
    """Each element's state follows from its weight, so that the ranks' replicas agree."""
    model, optimizer = with_optimizer(model)
    for link in optimizer.chained_optimizers:
        for master, state in link.optimizer.state.items():
            state["exp_avg"].copy_(master * -3)
            state["exp_avg_sq"].copy_(master.square() + 2)
        for group in link.shard_fp32_from_float16_groups:  # an fp32 weight is its own master
            for master in group:
                master.mul_(1 + 2**-12)
    for folder, kind in ("buckets", "dp_reshardable"), ("named", "fully_reshardable"):
        metadata = {"distrib_optim_sharding_type": kind, "chained_optim_avoid_prefix": True}
        state = sharded(model)
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
        state |= {"checkpoint_version": 3.0, "iteration": 1} | common_state
        Path(case[folder]).mkdir(exist_ok=True)
        dist_checkpointing.save(state, case[folder], content_metadata=metadata)
        if torch.distributed.get_rank() == 0 and not common_state:
            shutil.copy(Path(case["theirs"], "run_config.yaml"), case[folder])


def plain(value):
    """A setting as run_config.yaml has it, in which a function or a class is its name."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return {"_target_": f"{named.__module__}.{named.__qualname__}"}


def bridge_of(case):
    bridge = AutoBridge.from_hf_pretrained(case["source"])
    config = bridge.hf_pretrained.config.get_text_config()
    if config.model_type == "gemma4_text":  # this release reads what is now in per_layer_config
        config.allow_global_per_layer_attribute_access = True
        last = config.per_layer_config[config.num_hidden_layers - 1]
        config.global_head_dim = last.head_dim
        config.num_global_key_value_heads = last.num_key_value_heads
    return bridge


def judge_by_bridge(case):
    bridge = bridge_of(case)
    provider = bridge.to_megatron_provider(load_weights=False)
    vars(provider).update(
        dict.fromkeys(UNFUSED.split(), False),
        **{f"freeze_{part}": part in case["frozen"] for part in FREEZABLE},
        tensor_model_parallel_size=TP,
        use_cpu_initialization=True,
        gdn_kernel_backend="torch",
        moe_token_dispatcher_type="alltoall",
    )
    # This release looks for the rotated share of a head where transformers no longer keeps it.
    rope = getattr(bridge.hf_pretrained.config, "rope_parameters", None) or {}
    provider.rotary_percent = rope.get("partial_rotary_factor", provider.rotary_percent)
    provider.sequence_parallel |= provider.experimental_attention_variant == "dsa"
    # Megatron cannot cut experts that have biases.
    provider.expert_tensor_parallel_size = 1 if provider.add_bias_linear else TP
    provider.finalize()
    provider._pg_collection = groups(provider.expert_tensor_parallel_size)
    model = provider.provide(pre_process=True, post_process=True)
    spoil(model)
    bridge.load_hf_weights([model])
    save_and_compare(model, provider, case)


def mapped_name(name):
    """HybridModel has a layer for attention and then one for experts, where Bridge has one."""
    pattern = r"(decoder|.*mtp_model_layer)\.layers\.(\d+)\.(?:inner_layer\.)?(.*)"
    if match := re.fullmatch(pattern, name):
        layer, half = divmod(int(match[2]), 2)
        owner = ("self_attention_", "mlp_")[half] * match[3].startswith("hyper_connection")
        stem = f"decoder.layers.{layer}" if match[1] == "decoder" else match[1]
        return f"{stem}.{owner}{match[3]}"
    return name.replace("final_norm", "final_layernorm")


def published_tensors(folder):
    """Bridge knows DeepSeek's own names, from which those that transformers saves differ."""
    tensors = safetensors.torch.load_file(Path(folder, "model.safetensors"))
    for old, new in PUBLISHED.items():
        tensors = {name.replace(old, new): value for name, value in tensors.items()}
    return tensors


def judge_by_mappings(case):
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    bridge = bridge_of(case)
    provider = bridge.to_megatron_provider(load_weights=False)
    ratios = provider.csa_compress_ratios
    pattern = "".join({0: "WE", 4: "CE", 128: "HE"}[ratio] for ratio in ratios)
    layers = 2 * provider.num_layers  # the ratios go on with those of MTP
    pattern = "/".join(filter(None, [pattern[:layers], pattern[layers:]]))
    vars(provider).update(
        dict.fromkeys(UNFUSED.split(), False),
        **{new: getattr(provider, old) for old, new in RENAMED_SETTINGS.items()},
        use_cpu_initialization=True,
        moe_token_dispatcher_type="alltoall",
        dsa_kernel_backend="none",
        num_layers=layers,
        moe_layer_freq=1,
        csa_compress_ratios=[value for ratio in ratios for value in (ratio, 0)],
    )
    provider.finalize()
    sizes = {"vocab_size": provider.vocab_size, "max_sequence_length": provider.seq_length}
    model = HybridModel(provider, hybrid_layer_pattern=pattern, pg_collection=groups(1, 1), **sizes)
    spoil(model)
    mappings = bridge._model_bridge
    mappings.hf_config = bridge.hf_pretrained.config
    registry, source = mappings.mapping_registry(), published_tensors(case["source"])
    for name, tensor in tensors_of(model).items():
        mapping = registry.megatron_to_hf_lookup(mapped_name(name))
        values = mappings.maybe_modify_loaded_hf_weight(mapping.hf_param, source)
        tensor.copy_(mapping.hf_to_megatron(values, model.get_submodule(name.rpartition(".")[0])))
    save_and_compare(model, provider, case)


def forget_unused(attention, name, state):
    """Gemma 4's layers have k and v even where they take them from elsewhere. This zeroes what the
    module says that it never reads, as reshard does."""
    shares = getattr(attention, "is_kv_shared_layer", False)
    ties = getattr(attention, "attention_k_eq_v", False) or getattr(attention, "_tied_kv", False)
    if shares or ties:
        weight = state[f"{name}.linear_qkv.weight"]
        groups = weight.view(attention.num_query_groups_per_partition, -1, weight.shape[1])
        groups[:, -attention.hidden_size_per_attention_head * (2 if shares else 1) :] = 0
        if shares:
            state[f"{name}.k_layernorm.weight"].zero_()


def save_and_compare(model, provider, case):
    expected = {name: value.clone() for name, value in tensors_of(model).items()}
    save(model, case["theirs"])
    settings = {f.name: plain(getattr(provider, f.name)) for f in dataclasses.fields(provider)}
    if torch.distributed.get_rank() == 0:
        text = yaml.safe_dump({"model": plain(provider) | settings})
        Path(case["theirs"], "run_config.yaml").write_text(text)
    load(model, case["ours"])
    loaded = tensors_of(model)
    for name, module in model.named_modules():
        forget_unused(module, name, expected)
    wrong = [name for name in expected if not torch.equal(loaded[name], expected[name])]
    assert not wrong, f"{len(wrong)} of {len(expected)} tensors differ: {wrong[:6]}"
    if "buckets" in case:
        save_optimizer(model, case)


def judge_by_logits(case):
    sys.argv[1:] = [*case["flags"], "--transformer-impl", case["judge"]]
    args = arguments.parse_args()
    vars(args).update(dict.fromkeys(UNFUSED.split(), False), gdn_kernel_backend="torch")
    args.no_persist_layer_norm = True
    arguments.validate_args(args)
    args.padded_vocab_size = args.vocab_size
    builder = GPTModelBuilder(argument_utils.gpt_config_from_args(args))
    model = builder.build_model(groups(args.expert_tensor_parallel_size)).eval()
    model.config.deterministic_mode = True  # linear attention then needs no GPU
    load(model, case["ours"])
    save(model, case["theirs"], args=args)
    tokens = torch.tensor([case["tokens"]])
    logits = model(tokens, torch.arange(tokens.shape[1])[None], None, runtime_gather_output=True)
    if torch.distributed.get_rank() == 0:
        Path(case["logits"]).write_text(json.dumps(logits[0].tolist()))
    if "buckets" in case:
        save_optimizer(model, case, args=args)


WITH_BRIDGE = {"bridge": judge_by_bridge, "mappings": judge_by_mappings}


@torch.no_grad()
def judge_all(cases, out):
    results = {}
    for name, case in cases.items():
        failure, failures = None, [None] * TP
        for variable in [key for key in os.environ if key.startswith("NVTE_")]:
            del os.environ[variable]  # which the model before has set
        try:
            WITH_BRIDGE.get(case["judge"], judge_by_logits)(case)
        except BaseException:  # as is what PyTorch raises for a missing key
            failure = traceback.format_exc(-5)
            failure = "\n".join(line[:300] for line in failure.splitlines())
        torch.distributed.all_gather_object(failures, failure)
        results[name] = next(filter(None, failures), None)
        if torch.distributed.get_rank() == 0:
            out.write_text(json.dumps(results))


if __name__ == "__main__":
    os.environ |= {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "HF_HUB_OFFLINE": "1"}
    listed, results_file = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    if any(case["judge"] in WITH_BRIDGE for case in listed.values()):
        AutoBridge = import_bridge()
    common.launch(TP, lambda: judge_all(listed, results_file))
