"""Save and resume with PyTorch Lightning's Trainer, on CPU ranks.

    python lightning_fit.py save modelparallel SAMPLE [--ranks 2]
    python lightning_fit.py resume deepspeed SAMPLE CHECKPOINT --ranks 3

`ckpt` is the default strategy on one rank. `modelparallel` is FSDP2 with a distributed
checkpoint. `deepspeed` is ZeRO-2 in bf16; one shim lets that strategy accept CPUs. The Llama is
the LightningModule's `self.model`.
"""

import glob
import os

import common  # before torch: it sets the environment

# isort: split
import lightning
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard


class Module(lightning.LightningModule):
    def __init__(self, args):
        super().__init__()
        self.args, self.model = args, common.llama(args)

    def configure_model(self):
        if self.args.variant == "modelparallel":
            for module in [*self.model.model.layers, self.model]:
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(common.groups(self.model), lr=0.01)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, tokens):
        return self.model(input_ids=tokens, labels=tokens).loss

    def on_train_start(self):
        if self.args.verb == "resume":
            self.record()

    def record(self):
        optimizer = self.trainer.optimizers[0]
        state = (
            common.zero_state(self.model, self.trainer.strategy.model)
            if self.args.variant == "deepspeed"
            else common.torch_state(self.model, optimizer)
        )
        common.record(
            self.args, state, {"step": self.global_step, "next_lr": optimizer.param_groups[0]["lr"]}
        )


def settings(args):
    if args.variant == "ckpt":
        return {}
    if args.variant == "modelparallel":
        strategy = ModelParallelStrategy(data_parallel_size=args.ranks, tensor_parallel_size=1)
        return {"strategy": strategy, "plugins": [TorchElasticEnvironment()]}
    common.import_deepspeed()
    DeepSpeedStrategy.setup_environment = (
        DDPStrategy.setup_environment
    )  # the shim: no check for CUDA
    lightning.pytorch.strategies.deepspeed._validate_device_index_selection = lambda devices: None
    DeepSpeedStrategy.root_device = torch.device("cpu", 0)
    strategy = DeepSpeedStrategy(
        stage=2,
        reduce_bucket_size=100000,
        allgather_bucket_size=100000,
        overlap_comm=False,
        logging_batch_size_per_gpu=common.BATCH // args.ranks,
        process_group_backend="gloo",
    )
    return {"strategy": strategy, "plugins": [TorchElasticEnvironment()], "precision": "bf16-true"}


def work(args):
    module = Module(args)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=args.ranks,
        max_steps=args.steps + (args.verb == "resume"),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **settings(args),
    )
    batches = torch.utils.data.DataLoader(
        [common.batch(args, step) for step in range(8)], batch_size=None
    )
    trainer.fit(module, batches, ckpt_path=args.checkpoint, weights_only=False)
    if args.verb == "save":
        trainer.save_checkpoint(f"{args.folder}/last.ckpt")
        module.record()
        if common.rank() == 0:  # DeepSpeed's own source is not state
            for path in glob.glob(f"{args.folder}/last.ckpt/zero_to_*.py"):
                os.remove(path)


if __name__ == "__main__":
    arguments = common.parser(__doc__, ["ckpt", "modelparallel", "deepspeed"]).parse_args()
    if arguments.variant == "ckpt":
        arguments.ranks = 1
    common.launch(arguments, work, group=arguments.variant != "ckpt")
