"""Derives formats/family/data/classes.json from the installed transformers.

    transformers_classes.py facts FILE MODULE...      writes a table of these modules
    transformers_classes.py states FOLDER MODULE...   writes tensorless state dicts to test it with

A module is a folder of transformers/models. formats/include/family/classes.h explains the table.
"""

import ast
import copy
import functools
import importlib
import inspect
import json
import math
import re
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

# Sizes that no default config has, so that a tensor's shape shows which keys it depends on.
WORDS, INNER, HEAD_SIZE, LABELS = 262147, 1736, 88, 13
DEPTHS = ["num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "depth"]
EXPERTS = ["num_experts", "num_local_experts", "n_routed_experts"]
# Code with these builds modules whose names come from the config or from another library.
COMPUTED_NAMES = re.compile(
    r"ModuleDict|ParameterDict|add_module|setattr\(|OrderedDict\(|timm|[bB]ackbone\("
)
NAMES = Path(__file__).parents[2] / "formats/family/data/names.json"
EVERYWHERE = set(json.loads(NAMES.read_text())["components"])
NO_MODULES = {"getattr", "hasattr", "len", "int", "float", "min", "max", "sum", "isinstance", "get"}


def components(names):
    """The components of dotted names, without their digits."""
    return {re.sub(r"\d", "", part) for name in names for part in name.split(".")} - {""}


def template(name, prefix):
    return re.sub(r"(?<=\.)\d+(?=\.)", "{n}", name.removeprefix(prefix + "."))


def self_attribute(node):
    is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
    return node.attr if is_own else None


def callee(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


@functools.cache
def syntax_of(path):
    return ast.parse(Path(path).read_text())


@functools.cache
def attributes_in(path):
    """Every name that the file's code may give a module, a parameter or a buffer."""
    names = set()
    for node in ast.walk(syntax_of(path)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            own = {self_attribute(part) for target in targets for part in ast.walk(target)} - {None}
            calls = {callee(c) for c in ast.walk(node.value) if own and isinstance(c, ast.Call)}
            is_local = isinstance(node.value, ast.Name) and node.value.id not in own
            names |= own if calls - NO_MODULES or is_local else set()
        elif isinstance(node, ast.Call) and callee(node) in (
            "register_buffer",
            "register_parameter",
        ):
            names |= {a.value for a in node.args[:1] if isinstance(a, ast.Constant)}
    return components(names)


def unconditional_children(module):
    """The children that __init__ builds whatever the config says."""
    kind = type(module)
    nodes = [
        n for n in syntax_of(inspect.getfile(kind)).body if getattr(n, "name", "") == kind.__name__
    ]
    inits = [f for n in nodes for f in n.body if getattr(f, "name", "") == "__init__"]
    return {
        self_attribute(line.targets[0])
        for init in inits
        for line in init.body
        if isinstance(line, ast.Assign) and isinstance(line.value, ast.Call)
    } - {None}


def configs_in(config, path="config."):
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from configs_in(value, f"{path}{key}.")


def change(config, key, choose):
    key = config.attribute_map.get(key, key)
    if type(vars(config).get(key)) is int:
        setattr(config, key, choose(getattr(config, key)))
        return key
    return None


def make_small(config):
    for _, part in configs_in(config):
        for key in DEPTHS:
            if not getattr(part, "layer_types", None) or len(set(part.layer_types)) == 1:
                change(part, key, lambda depth: min(depth, 4))
        for key in EXPERTS:
            change(part, key, lambda count: min(count, 8))


def mark_sizes(config):
    """Gives the main sizes telling values. Returns (axis, keys, their product, name part)."""
    config.num_labels = LABELS
    text, marks = getattr(config, "text_config", None) or config, []
    if key := change(text, "vocab_size", lambda _: WORDS):
        marks.append((0, key, WORDS, ""))
    if key := change(text, "intermediate_size", lambda _: INNER):
        marks.append((1, key, INNER, ""))
    has_heads = {"num_attention_heads", "num_key_value_heads"} <= vars(text).keys()
    if has_heads and "head_dim" in vars(text) and change(text, "head_dim", lambda _: HEAD_SIZE):
        text.num_key_value_heads = 1
        width = text.num_attention_heads * HEAD_SIZE
        marks.append((1, "num_attention_heads head_dim", width, "o_proj"))
        marks.append((0, "num_key_value_heads head_dim", HEAD_SIZE, "k_proj"))
    return marks


def classes_of(module):
    try:
        code = importlib.import_module(f"transformers.models.{module}.modeling_{module}")
    except ImportError:
        return []
    return [
        kind
        for kind in (getattr(code, name, None) for name in sorted(getattr(code, "__all__", [])))
        if inspect.isclass(kind)
        and issubclass(kind, transformers.PreTrainedModel)
        and "pretrained" not in kind.__name__.lower()
    ]


def build(kind, prepare):
    """The model on the meta device, with its state under its own names and under those of its
    files. None if the default config does not build, as with classes that need another library."""
    try:
        config = kind.config_class()
        make_small(config)
        prepared = prepare(config)
        with torch.device("meta"):
            model = kind(copy.deepcopy(config))
        live = model.state_dict()
        return model, live, revert_weight_conversion(model, dict(live)), prepared
    except Exception:
        return None


def needed_modules(model, live, saved):
    ties = {**(model._tied_weights_keys or {}), **getattr(model, "all_tied_weights_keys", {})}
    optional = [*ties, *ties.values(), *(model._keys_to_ignore_on_load_missing or [])]
    names = [name for name in live if not any(re.search(p, name) for p in optional)]
    prefix = model.base_model_prefix
    children = unconditional_children(model)
    if prefix in children:
        children |= unconditional_children(model.base_model)
    starts = {name.removeprefix(prefix + ".").split(".")[0] for name in names}
    in_files = {part for name in saved for part in name.split(".")}
    return sorted(children & starts & in_files - {prefix, "lm_head"})


def module_facts(module, types):
    words, files, sizes, classes, prefixes = set(), set(), ({}, {}), {}, set()
    fp32 = {"fp32_in_fp16": set(), "fp32": set()}
    for kind in classes_of(module):
        fp32["fp32_in_fp16"] |= set(kind._keep_in_fp32_modules or [])
        fp32["fp32"] |= set(kind._keep_in_fp32_modules_strict or [])
        if not (built := build(kind, mark_sizes) or build(kind, lambda _: [])):
            continue
        model, live, saved, marks = built
        prefix = model.base_model_prefix
        files |= {inspect.getfile(type(part)) for part in model.modules()}
        renamed = [p for c in get_model_conversion_mapping(model) for p in c.source_patterns]
        ignored = model._keys_to_ignore_on_load_unexpected or []
        words |= components(
            [*live, *saved, prefix, *re.findall(r"\w+", " ".join([*renamed, *ignored]))]
        )
        prefixes.add(prefix)
        needs = needed_modules(model, live, saved)
        if flipped := needs and build(kind, flip_switches):
            needs = [name for name in needs if any(name in other for other in flipped[1])]
        entry = [" ".join(needs)]
        for state in live, saved:
            shapes = {template(n, prefix): t.shape for n, t in state.items() if t.ndim == 2}
            for axis, keys, value, hint in marks:
                found = [n for n, shape in shapes.items() if shape[axis] == value and hint in n]
                for name in sorted(found, key=lambda n: "lm_head" in n)[:1]:
                    sizes[axis].setdefault(keys, set()).add(name)
            entry[1:] = entry[1:] or [n for n, shape in shapes.items() if shape[0] == LABELS][:1]
        classes[kind.__name__] = entry
    files = {path for path in files if "/transformers/models/" in path}
    for path in files:
        words |= attributes_in(path)
    facts = {
        "types": " ".join(types),
        "components": " ".join(sorted(words - EVERYWHERE)),
        "prefixes": " ".join(sorted(prefixes - {""})),
        "has_computed_names": any(COMPUTED_NAMES.search(Path(path).read_text()) for path in files),
        **{key: " ".join(sorted(names)) for key, names in fp32.items()},
        "rows": {keys: " ".join(sorted(names)) for keys, names in sizes[0].items()},
        "cols": {keys: " ".join(sorted(names)) for keys, names in sizes[1].items()},
        "classes": classes,
    }
    return {key: value for key, value in facts.items() if value}


def write_facts(path, modules):
    entries = {module: module_facts(module, types) for module, types in modules.items()}
    lines = [
        f'"{module}":{json.dumps(facts, separators=(",", ":"))}'
        for module, facts in entries.items()
        if len(facts) > 1
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def flip_switches(config):
    for _, part in configs_in(config):
        for key, value in list(vars(part).items()):
            if type(value) is bool and key not in ("is_encoder_decoder", "return_dict"):
                vars(part)[key] = not value


def write_state(folder, state, config):
    """A safetensors file with a hole for its values, beside its config."""
    header, end = {}, 0
    for name, tensor in state.items():
        size = 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(config.to_json_string())
    with (folder / "state.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def write_states(folder, modules):
    """Each class with its default config, and with every switch of that config flipped."""
    for kind in (kind for module in modules for kind in classes_of(module)):
        for label, prepare in ("default", lambda _: None), ("flipped", flip_switches):
            if built := build(kind, prepare):
                model, live, saved, _ = built
                model.config.architectures = [kind.__name__]
                write_state(folder / f"{kind.__name__}-{label}", live, model.config)
                if saved.keys() != live.keys():
                    write_state(folder / f"{kind.__name__}-{label}-saved", saved, model.config)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.nn.Module.apply = lambda module, _: module  # there are no values to initialise
    transformers.PreTrainedModel.init_weights = lambda model: None
    command, output, *chosen = sys.argv[1:]
    by_module = {}
    for model_type in sorted(CONFIG_MAPPING_NAMES):
        by_module.setdefault(model_type_to_module_name(model_type), []).append(model_type)
    by_module = {name: by_module[name] for name in sorted(chosen)}
    {"facts": write_facts, "states": write_states}[command](Path(output), by_module)
