"""Derives formats/family/data/fp8_layers.json from the fp8 loader of the installed transformers.

    transformers_fp8_layers.py FILE [MODULE...]

A module is a folder of transformers/models. The default is those of all language models, of their
parts, and of classes.json. formats/include/family/classes.h explains the table.
"""

import json
import re
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING,
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers_classes import (
    NAMES,
    classes_of,
    configs_in,
    flip_switches,
    make_small,
    mark_sizes,
)
from transformers_quantised import fresh_experts

TASKS = [
    getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    for task in ["CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"]
]
# For default configs that leave these to the user.
UNSET_SIZES = {
    "head_dim": 64,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 64,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 2,
    "moe_intermediate_size": 384,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts": 4,
    "top_k_experts": 2,
    "vocab_size": 1000,
}
EVERY_MLP = {
    "enable_moe_block": True,
    "first_k_dense_replace": 1,
    "mlp_only_layers": [0],
    "moe_layer_start_index": 1,
    "moe_num_shared_experts": 1,
    "n_shared_experts": 1,
    "num_dense_layers": 1,
    "num_shared_experts": 1,
    "shared_intermediate_size": 384,
}
# These add only a head to a body that another class has too.
HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")
# Types that come with code of their own, which is a copy of a module's.
COPIES = {"deepseek_v3": ["kimi_k2"]}
# What the loader may do to codes and scales alike, without mixing blocks.
HARMLESS = {"MergeModulelist", "Concatenate", "Transpose"}


@dataclass(eq=False)
class Matrix:
    """A tensor of a file, and the module that it is loaded into."""

    stored: str
    module: str
    is_replaced: bool  # by an fp8 module, unless the config names it
    is_named: bool  # the name that reshard would give it in the config finds that module
    takes_codes: bool
    renamings: list


def template(name):
    return re.sub(r"(?<![^.])\d+(?![^.])", "{n}", name)


def first_layer(name):
    return template(name).replace("{n}", "0")


def suffixes(name):
    """Shortest first. Those of an expert's tensor start no later than "experts"."""
    parts = name.split(".")
    last = parts.index("experts") if "experts" in parts else len(parts) - 1
    return [".".join(parts[start:]) for start in range(last, -1, -1) if parts[start] != "{n}"]


def listed_name(stored):
    """As module_of in plan_quantise.c."""
    before, experts, _ = stored.partition(".experts.")
    return before + ".experts" if experts else stored.rpartition(".")[0]


def skips(name, renamings, module):
    """Whether the loader leaves a module alone that has this in modules_to_not_convert."""
    name += "."
    for renaming in renamings:
        name, _ = renaming.rename_source_key(name)
    return not should_convert_module(module, [name.removesuffix(".")])


def owner(name):
    return name.rpartition(".")[0]


def loader_without(modules):
    settings = transformers.FineGrainedFP8Config(modules_to_not_convert=modules)
    return FineGrainedFP8HfQuantizer(settings, pre_quantized=True)


def replace_modules(model):
    """Does what the loader does on a GPU. Gives its conversions of names, and the modules that it
    would fail to replace."""
    experts = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    for left in [], experts:
        loader = loader_without(["no_module", *left])
        try:
            with fresh_experts():
                loader._process_model_before_weight_loading(model)
        except (AssertionError, AttributeError, KeyError, TypeError):
            continue
        return get_model_conversion_mapping(model, hf_quantizer=loader), left
    raise ValueError(f"the loader fails on {type(model).__name__}")


def matrices_of(model):
    """One of each kind, under the model's own names and under those of its files."""
    modules, before = dict(model.named_modules(remove_duplicate=False)), model.state_dict()
    firsts = {(template(n), type(modules[owner(n)])): n for n in reversed(before)}
    live = {name: before[name] for name in firsts.values() if before[name].ndim in (2, 3)}
    saved = revert_weight_conversion(model, dict(live))
    renamings = get_model_conversion_mapping(model)
    ties = getattr(model, "all_tied_weights_keys", {})
    tied = {template(owner(name)) for name in [*ties, *ties.values()]}
    tied |= {
        template(n) for n, module in modules.items() if module is model.get_output_embeddings()
    }
    fp32 = [*(model._keep_in_fp32_modules or []), *(model._keep_in_fp32_modules_strict or [])]

    # This raises if the loader cannot leave some module alone, or dequantise it on a CPU.
    get_model_conversion_mapping(model, hf_quantizer=loader_without(["no_module"]))
    conversions, unfit = replace_modules(model)
    after, replaced = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    unfit += [n for n, module in replaced.items() if isinstance(module, FP8Experts)
              and getattr(modules[n], "is_transposed", False)]  # fmt: skip
    converters = [c for c in conversions if isinstance(c, WeightConverter)]
    renamers = [c for c in conversions if isinstance(c, WeightRenaming)]

    def load_as(key, state):
        name, pattern = rename_source_key(key, renamers, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            return key, set()
        used = [c for c in converters if pattern in c.source_patterns]
        return name, {type(operation).__name__ for c in used for operation in c.operations}

    found, reached = [], set()
    for key, tensor in (live | saved).items():
        name, operations = load_as(key, before)
        module = listed_name(name)
        is_replaced = module in unfit or isinstance(replaced.get(module), FP8Linear | FP8Experts)
        is_listed = key.endswith(".weight") if tensor.ndim == 2 else ".experts." in key
        takes_codes = (
            is_replaced
            and module not in unfit
            and name in before.keys() & after.keys()
            and after[name].shape == before[name].shape
            and load_as(f"{key}_scale_inv", after)[0] == f"{name}_scale_inv"
            and operations <= (HARMLESS if ".experts." in key else set())
            and not any(re.search(pattern, name) for pattern in fp32)
        )
        is_named = is_listed and template(module) not in tied
        is_named = is_named and skips(listed_name(key), renamings, module)
        found.append(Matrix(key, module, is_replaced, is_named, takes_codes, renamings))
        if key in saved:
            reached.add(module)
    for matrix in found:  # such as the second part of a tensor that the loader splits
        matrix.is_named &= matrix.module in reached
    mark_bystanders(found)
    return found


def mark_bystanders(matrices):
    """The loader matches the ends of names, so one module's name may find another. reshard sees
    that only if it is so for the stored names too."""
    for matrix in matrices:
        listed = renamed = first_layer(listed_name(matrix.stored))
        for renaming in matrix.renamings:
            renamed = renaming.rename_source_key(renamed + ".")[0].removesuffix(".")
        for other in matrices:
            if (
                first_layer(other.module) != first_layer(matrix.module)
                and first_layer(other.module).endswith(renamed)
                and not first_layer(listed_name(other.stored)).endswith(listed)
            ):
                other.takes_codes = False


def without_low_rank_queries(config):
    parts = [part for _, part in configs_in(config) if "q_lora_rank" in vars(part)]
    for part in parts:
        vars(part)["q_lora_rank"] = None if part.q_lora_rank else 128
    if not parts:
        raise ValueError("the config is the default one")


def with_every_mlp(config):
    """Dense layers, sparse ones and shared experts, where the default config lacks one."""
    parts = [vars(part) for _, part in configs_in(config)]
    if not any(settings.keys() & {*EVERY_MLP, "mlp_layer_types"} for settings in parts):
        raise ValueError("the config is the default one")
    for settings in parts:
        settings.update({key: value for key, value in EVERY_MLP.items() if key in settings})
        if kinds := settings.get("mlp_layer_types"):
            kinds[0] = "dense" if set(kinds) == {"sparse"} else kinds[0]


def build(kind, config_class, prepare):
    """None if the config does not build, as with classes that need another library."""
    try:
        config = config_class()
        for _, part in configs_in(config):
            unset = {key for key, value in vars(part).items() if value is None}
            vars(part).update({key: UNSET_SIZES[key] for key in unset & UNSET_SIZES.keys()})
        make_small(config)
        prepare(config)
        with torch.device("meta"):
            return kind(config)
    except Exception:
        return None


def models_of(module, types):
    """Some types have only a config of their own, and another module's class."""
    kinds = classes_of(module)
    kinds = [kind for kind in kinds if not kind.__name__.endswith(HEADS)] or kinds
    pairs = [(kind, kind.config_class) for kind in kinds]
    pairs += [
        (getattr(transformers, task[name]), CONFIG_MAPPING[name])
        for task in TASKS
        for name in sorted(types & task.keys())
    ]
    for pair in dict.fromkeys(pairs):
        yield build(*pair, mark_sizes) or build(*pair, lambda _: None)
        if pair[0].can_generate():
            for prepare in flip_switches, without_low_rank_queries, with_every_mlp:
                yield build(*pair, prepare)


def shortest(names, others):
    """For each name, its shortest suffix that none of the others has."""
    taken = {suffix for other in others for suffix in suffixes(other)}
    return {next((s for s in suffixes(name) if s not in taken), name) for name in names}


def entry_for(matrix, others):
    """A name or a regular expression that finds a module in every layer, and the fewest others."""
    names = suffixes(template(matrix.module))
    names = [".*" + n.replace("{n}", r"\d+") if "{n}" in n else n for n in names[1:] + names[:1]]
    return min(
        (name for name in names if skips(name, matrix.renamings, matrix.module)),
        key=lambda name: sum(skips(name, other.renamings, other.module) for other in others),
    )


def facts_of(matrices):
    unnamed = {template(m.module): m for m in matrices if m.is_replaced and not m.is_named}
    left = unnamed.keys() | {template(m.module) for m in matrices if not m.takes_codes}
    # What is in no numbered layer is a head or an embedding.
    inner = [m for m in matrices if re.search(r"\d", m.stored)]
    converted = [m for m in inner if not left.intersection(suffixes(template(m.module)))]
    each_once = {template(m.module): m for m in converted}.values()
    entries = {entry_for(m, each_once) for m in unnamed.values()} | {"lm_head"}
    converted = [m for m in converted if not any(skips(e, m.renamings, m.module) for e in entries)]

    def names(chosen):
        return {template(m.stored).removesuffix(".weight") for m in chosen}

    kept = names(m for m in inner if m not in converted)
    kept_anywhere = names(m for m in matrices if m not in converted)
    lists = {
        "converts": shortest(names(converted) - kept, kept_anywhere),
        "keeps": shortest(kept, names(converted) - kept),
        "lists": entries - {"lm_head"},
    }
    return {key: " ".join(sorted(items)) for key, items in lists.items() if items}


def write_table(path, chosen):
    types = {}
    for model_type in CONFIG_MAPPING_NAMES:
        types.setdefault(model_type_to_module_name(model_type), set()).add(model_type)
    everything = {model_type_to_module_name(name) for task in TASKS for name in task}
    everything |= json.loads(NAMES.with_name("classes.json").read_text()).keys()
    queue, table = sorted(chosen or everything), {}
    for module in queue:
        try:
            models = [model for model in models_of(module, types[module]) if model is not None]
            matrices = [matrix for model in models for matrix in matrices_of(model)]
            facts = json.dumps(facts_of(matrices), separators=(",", ":"))
        except Exception as error:  # so reshard refuses its models
            print(f"{module} is left out: {error!r}", file=sys.stderr)
            continue
        own = set(COPIES.get(module, []))
        for name in {part.model_type for model in models for _, part in configs_in(model.config)}:
            if name in types[module] or name not in CONFIG_MAPPING_NAMES:
                own |= {name} - {""}
            elif not chosen and model_type_to_module_name(name) not in queue:
                queue.append(model_type_to_module_name(name))
        if own:
            table.setdefault(facts, set()).update(own)
    entries = [{"types": " ".join(sorted(own)), **json.loads(key)} for key, own in table.items()]
    lines = sorted(json.dumps(entry, separators=(",", ":")) for entry in entries)
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some classes look for kernels
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.nn.Module.apply = lambda module, _: module  # there are no values to initialise
    transformers.PreTrainedModel.initialize_weights = lambda model: None
    write_table(Path(sys.argv[1]), sys.argv[2:])
