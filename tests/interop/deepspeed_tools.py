"""transformers' Trainer with PEFT under ZeRO-3, and Lightning under ZeRO-2, on CPU ranks in bf16.

    python deepspeed_tools.py {peft,lightning} RANKS OUT [CHECKPOINT]

Each job saves OUT/checkpoint-<step> after steps 2 and 3, or resumes from CHECKPOINT and saves step
3. Every sample is the same, so the number of ranks does not change a step. The shims only let the
tools take CPUs for devices.
"""

import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1")

import torch_common as common  # before torch: it sets the environment

# isort: split
import deepspeed
import torch
import transformers

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled

BATCH = 2
STEPS = 3
TOKENS = torch.arange(8)
BUCKETS = {"reduce_bucket_size": 10000, "allgather_bucket_size": 10000}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.5, **sizes)
    return transformers.LlamaForCausalLM(config)


def peft(ranks, out, checkpoint):
    from accelerate.state import DistributedType, PartialState
    from peft import LoraConfig, get_peft_model

    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True

    class SaveLast(transformers.TrainerCallback):
        def on_step_end(self, _, state, control, **__):
            control.should_save = state.global_step >= STEPS - 1

    def work():
        model = get_peft_model(llama(), LoraConfig(r=3, target_modules=["q_proj", "v_proj"]))
        config = {
            "train_micro_batch_size_per_gpu": "auto",
            "bf16": {"enabled": True},
            "communication_data_type": "fp32",
            "zero_optimization": {"stage": 3, **BUCKETS},
        }
        arguments = transformers.TrainingArguments(
            out,
            max_steps=STEPS,
            learning_rate=0.01,
            max_grad_norm=0,
            optim="adamw_torch",
            per_device_train_batch_size=1,
            gradient_accumulation_steps=1,
            deepspeed=config,
            bf16=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        data = [{"input_ids": TOKENS, "labels": TOKENS}] * BATCH * STEPS
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[SaveLast()])
        trainer.train(resume_from_checkpoint=checkpoint)

    common.launch(ranks, work)


def lightning(ranks, out, checkpoint):
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    DeepSpeedStrategy.setup_environment = DDPStrategy.setup_environment
    DeepSpeedStrategy.root_device = torch.device("cpu", 0)
    pl.strategies.deepspeed._validate_device_index_selection = lambda _: None

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def training_step(self, tokens):
            return self.model(input_ids=tokens, labels=tokens).loss

    def work():
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # the ranks have met already
        saver = pl.callbacks.ModelCheckpoint(
            out, "checkpoint-{step}", auto_insert_metric_name=False, save_top_k=-1
        )
        saver.FILE_EXTENSION = ""
        strategy = DeepSpeedStrategy(
            stage=2, logging_batch_size_per_gpu=1, process_group_backend="gloo", **BUCKETS
        )
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy=strategy,
            plugins=[TorchElasticEnvironment()],
            precision="bf16-true",
            max_epochs=STEPS,
            callbacks=[saver],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        data = torch.utils.data.DataLoader([TOKENS])
        trainer.fit(Module(), data, ckpt_path=checkpoint, weights_only=False)

    common.launch(ranks, work)


def main(tool, ranks, out, checkpoint=None):
    {"peft": peft, "lightning": lightning}[tool](int(ranks), out, checkpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])
