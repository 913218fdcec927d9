"""Save and resume with transformers' Trainer, on CPU ranks.

    python hf_trainer.py save zero3 SAMPLE [--lora] [--ranks 2]
    python hf_trainer.py resume zero2 SAMPLE CHECKPOINT --ranks 3

`save` writes SAMPLE/checkpoint-<steps>, and takes one more step to record its rate, sequences
and loss. `resume` prints how the loaded state and its next step compare with those. Give SAMPLE
as a relative path: it is stored in training_args.bin. One shim: accelerate is told that the CPU
ranks are devices with bf16, or it would use neither FSDP nor DeepSpeed.
"""

import glob
import os

import common  # before torch: it sets the environment

# isort: split
import functools
import operator

import torch
import transformers.training_args
from accelerate.state import DistributedType, PartialState
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import Trainer, TrainerCallback, TrainingArguments


def settings(args):
    if args.variant == "plain":
        return {"use_cpu": True}
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    if args.variant.startswith("fsdp"):
        kind = "FULL_STATE_DICT" if args.variant == "fsdp2-full" else "SHARDED_STATE_DICT"
        return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": kind}}
    common.import_deepspeed()
    zero = {
        "stage": int(args.variant[-1]),
        "reduce_bucket_size": 100000,
        "allgather_bucket_size": 100000,
        "stage3_gather_16bit_weights_on_model_save": not args.no_gather,
    }
    config = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "gradient_accumulation_steps": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": zero,
    }
    if args.ds_optimizer:
        config["optimizer"] = {
            "type": args.ds_optimizer,
            "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True},
        }
        zero["reduce_scatter"] = args.ds_optimizer != "Muon"
        config["scheduler"] = {
            "type": "WarmupDecayLR",
            "params": dict.fromkeys(
                ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
            ),
        }
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    return {"deepspeed": config, "bf16": True}


def work(args):
    facts, state, seen = {}, {}, []

    class Watch(TrainerCallback):
        def on_step_begin(self, _, progress, control, optimizer, **rest):
            if args.verb == "resume" or progress.global_step == args.steps:
                state.update(
                    common.zero_state(model, trainer.model_wrapped)
                    if trainer.is_deepspeed_enabled
                    else common.torch_state(model, optimizer)
                )
                facts.update(
                    step=progress.global_step,
                    next_lr=optimizer.param_groups[0]["lr"],
                    weight_decay=[group["weight_decay"] for group in optimizer.param_groups],
                )
                seen.clear()

        def on_step_end(self, _, progress, control, **rest):
            control.should_save = args.verb == "save" and progress.global_step == args.steps
            control.should_training_stop = bool(facts)

    class Logged(Trainer):
        def training_step(self, model, inputs, *rest, **named):
            seen.extend(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *rest, **named)

    options = TrainingArguments(
        args.folder,
        max_steps=8,
        learning_rate=0.01,
        warmup_steps=2,
        weight_decay=0.1,
        optim=args.optim,
        per_device_train_batch_size=common.BATCH // args.ranks,
        seed=args.seed,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **settings(args),
    )
    model = common.llama(args)
    if args.lora:
        torch.manual_seed(args.seed)  # an adapter needs the same base model
        model = type(model)(common.config(args))
        lora = LoraConfig(
            r=4,
            lora_alpha=8,
            target_modules=["q_proj", "v_proj", "down_proj"],
            task_type="CAUSAL_LM",
        )
        model = get_peft_model(model, lora)
    data = [{"input_ids": row, "labels": row} for row in common.sequences(args)]
    trainer = Logged(model, options, train_dataset=data, callbacks=[Watch()])
    trainer.train(resume_from_checkpoint=args.checkpoint)
    facts["next_sequences"] = sorted(functools.reduce(operator.iadd, common.gather(seen), []))
    facts["next_loss"] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][
        -1
    ]
    plain = {
        name.removeprefix("base_model.model.")
        .replace(".base_layer", "")
        .replace(".default", ""): value
        for name, value in state.items()
    }
    common.record(args, plain, facts)
    if args.verb == "resume" or common.rank():
        return
    for path in glob.glob(f"{args.folder}/*/zero_to_*.py") + glob.glob(
        f"{args.folder}/*/README.md"
    ):
        os.remove(path)  # DeepSpeed's own source and PEFT's model card are not state
    if args.lora:
        common.config(args).save_pretrained(f"{args.folder}/base")
        base = {name: value for name, value in plain.items() if "lora_" not in name}
        save_file(base, f"{args.folder}/base/model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    parser = common.parser(
        __doc__, ["plain", "zero1", "zero2", "zero3", "fsdp2-sharded", "fsdp2-full"]
    )
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--optim", default="adamw_torch", help="as in TrainingArguments")
    parser.add_argument("--no-gather", action="store_true", help="zero3: save no model.safetensors")
    parser.add_argument(
        "--ds-optimizer",
        choices=["AdamW", "Muon"],
        help="take it and the scheduler from DeepSpeed's config",
    )
    arguments = parser.parse_args()
    common.launch(arguments, work, group=arguments.variant != "plain" or arguments.ranks > 1)
