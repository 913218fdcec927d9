"""Puts a head for each task on tensorless bases of every type, and compares the class that reshard
names with the one that transformers' auto class loads.

python peft_classes.py RESHARD FOLDER

Prints a line of JSON with the right names and the wrong ones, and with the model types
whose code counts positions from the padding token.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)
from transformers_classes import build, write_state

TASKS = {
    "SEQ_CLS": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
}
BASES = [auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_MAPPING_NAMES]
COUNTS_FROM_PADDING = re.compile(
    r"padding_idx \+ |\+ self\.padding_idx|self\.pad_index|\[padding_idx, :\] = 0"
)


def write_job(folder, model, task):
    """Adapts the first linear layer."""
    name, layer = next((n, m) for n, m in model.named_modules() if type(m) is torch.nn.Linear)
    width = getattr(model.config.get_text_config(), "hidden_size", 8)
    shapes = {
        f"{name}.lora_A.weight": (2, layer.in_features),
        f"{name}.lora_B.weight": (layer.out_features, 2),
        "qa_outputs.weight" if task == "QUESTION_ANS" else "score.weight": (2, width),
    }
    state = {f"base_model.model.{n}": torch.empty(s, device="meta") for n, s in shapes.items()}
    write_state(folder, state, model.config)
    (folder / "config.json").unlink()
    (folder / "state.safetensors").rename(folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "task_type": task}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"layers_to_transform": [0]}))


def named_classes(program, base, model_type):
    """Gives (named, wanted) for each task that is not refused."""
    built = build(getattr(transformers, base.name), lambda _: None)
    if not built or not any(type(m) is torch.nn.Linear for m in built[0].modules()):
        return
    model, _, saved, _ = built
    model.config.architectures = [base.name]
    write_state(base, saved, model.config)
    (base / "state.safetensors").rename(base / "model.safetensors")
    for task, classes in TASKS.items():
        if model.config.model_type != model_type or model_type not in classes:
            continue
        job = base.with_suffix("." + task)
        write_job(job, model, task)
        words = [program, "convert", job, base.with_suffix(".out"), "--to", "hf", "--base", base]
        run = subprocess.run([*words, "--dry-run"], capture_output=True, text=True, check=False)
        if named := re.search(r"the result is a\s+(\w+)", run.stdout + run.stderr):
            yield named[1], classes[model_type]


def types_built_on_padding():
    models = Path(transformers.__file__).parent / "models"
    files = models.glob("*/modeling_*.py")
    modules = {file.parent.name for file in files if COUNTS_FROM_PADDING.search(file.read_text())}
    return [kind for kind in CONFIG_MAPPING_NAMES if model_type_to_module_name(kind) in modules]


transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.PreTrainedModel.init_weights = lambda _: None
pairs = []
for kind in sorted({kind for classes in TASKS.values() for kind in classes}):
    for name in (bases[kind] for bases in BASES if isinstance(bases.get(kind), str)):
        pairs += named_classes(sys.argv[1], Path(sys.argv[2]) / kind / name, kind)
right = sorted({named for named, wanted in pairs if named == wanted})
wrong = [pair for pair in pairs if pair[0] != pair[1]]
print(json.dumps({"right": right, "wrong": wrong, "padded": types_built_on_padding()}))
