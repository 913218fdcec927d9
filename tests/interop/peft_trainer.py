"""Trains LoRA jobs that change their vocabulary with the Trainer, on two CPU ranks, and compares
what reshard makes of their checkpoints with the live models and with merge_and_unload.

python peft_trainer.py RESHARD FOLDER PORT

Prints a line of JSON for each case, with the ways in which the results are wrong.
"""

import json
import subprocess
import sys
from copy import deepcopy
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "tools"))

import common  # before torch: it sets the environment

# isort: split
import hf_trainer
import torch
from accelerate.state import AcceleratorState
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

BOTH = {"modules_to_save": ["embed_tokens", "lm_head"]}
TOKENS = {"trainable_token_indices": [3, 9, 5]}
ADDED = {"trainable_token_indices": [64, 65, 3]}
# The variant, whether the base is tied, the job's tokens and its settings. The base has 64 tokens.
CASES = {
    "plain, trained apart": ("plain", True, 64, BOTH),
    "plain, added tokens": ("plain", True, 66, ADDED),
    "zero2, grown": ("zero2", False, 70, {}),
    "zero2, grown, trained apart": ("zero2", True, 70, BOTH),
    "zero2, grown, trained head": ("zero2", True, 70, {"modules_to_save": ["lm_head"]}),
    "zero2, trained as one": ("zero2", True, 64, BOTH | {"ensure_weight_tying": True}),
    "zero2, tokens": ("zero2", False, 64, TOKENS),
    "zero2, added tokens": ("zero2", True, 66, ADDED),
    "zero3, grown, trained apart": ("zero3", True, 70, BOTH),
    "zero3, grown, trained as one": ("zero3", True, 70, BOTH | {"ensure_weight_tying": True}),
    "zero3, tokens": ("zero3", False, 64, TOKENS),
    "zero3, added tokens": ("zero3", True, 66, ADDED),
}
INPUT = torch.tensor([[3, 4, 5, 9, 40]])


def resized(folder, words):
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    model.resize_token_embeddings(words, mean_resizing=False)
    return model


def train(args):
    models = {}
    for title, (_, args.tied, words, settings) in CASES.items():  # before ZeRO-3 cuts new models
        torch.manual_seed(1)
        base = AutoModelForCausalLM.from_config(common.config(args), dtype=torch.bfloat16)
        base.save_pretrained(root / title / "base")
        torch.distributed.barrier()
        own = deepcopy(settings)  # PEFT changes its lists
        lora = LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM", **own)
        models[title] = get_peft_model(resized(root / title, words), lora)
    data = [{"input_ids": row, "labels": row} for row in common.sequences(args)]
    for title, (args.variant, *_) in CASES.items():
        steps = {"max_steps": 2, "save_steps": 2, "learning_rate": 0.05, "optim": "adamw_torch"}
        options = TrainingArguments(
            root / title, dataloader_pin_memory=False, **steps | hf_trainer.settings(args)
        )
        trainer = Trainer(models[title], options, train_dataset=data)
        trainer.train()
        models[title].eval()
        with torch.no_grad():
            logits = trainer.model_wrapped(INPUT).logits
        if common.rank() == 0:
            torch.save(logits, root / title / "logits.pt")
        AcceleratorState._reset_state(True)


def faults_of(folder, words):
    job, live = folder / "checkpoint-2", torch.load(folder / "logits.pt")
    wanted = PeftModel.from_pretrained(resized(folder, words), job).merge_and_unload().state_dict()
    targets = [["peft"], ["hf", "--base", folder / "base"]]
    for target, flags in product(targets, [[], ["--config", folder / "base/config.json"]]):
        out = folder / f"{target[0]}{len(flags)}"
        command = [program, "convert", job, out, "--verify", "--to", *target, *flags]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode:
            yield run.stderr
            continue
        if target == ["peft"]:
            ours = PeftModel.from_pretrained(resized(folder, words), out).merge_and_unload()
        else:
            ours = AutoModelForCausalLM.from_pretrained(out)
        logits = ours(INPUT).logits
        if logits.shape != live.shape or not logits.float().allclose(live.float(), atol=0.06):
            yield f"the logits of {out.name}"
            continue
        for name, tensor in ours.state_dict().items():
            if not tensor.allclose(wanted[name], 2**-7 * ("q_proj" in name), 0):
                yield f"{name} of {out.name}"


program, root = sys.argv[1], Path(sys.argv[2]) / "jobs"
arguments = common.parser(__doc__, ["any"]).parse_args(
    ["save", "any", str(root), "--port", sys.argv[3]]
)
arguments.no_gather, arguments.ds_optimizer = False, None
common.launch(arguments, train)
torch.set_grad_enabled(False)
for case, (_, _, rows, _) in CASES.items():
    print(json.dumps({"case": case, "faults": list(faults_of(root / case, rows))}))
