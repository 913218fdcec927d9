"""One-rank DCP and DeepSpeed jobs on any model of transformers, for transformers_worker.py.

A job shows what it holds as three Hugging Face folders: the weights, and each moment in their
place. So transformers itself names the tensors, and takes its stacks of experts apart.
"""

import os
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

SLOTS = {"weight": None, "moment1": "exp_avg", "moment2": "exp_avg_sq"}


def adamw(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = {"params": [parameter for parameter in trained if parameter.dim() > 1]}
    vectors = {"params": [parameter for parameter in trained if parameter.dim() == 1]}
    return torch.optim.AdamW([matrices, vectors | {"weight_decay": 0.0}])


def loss_of(model):
    """Gives every element a gradient of its own, whichever experts a token would choose."""
    return sum((parameter * torch.randn_like(parameter)).sum() for parameter in model.parameters())


class Dcp:
    def __init__(self, model):
        self.model, self.optimizer = model, adamw(model)

    def step(self):
        loss_of(self.model).backward()
        self.optimizer.step()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder):
        dcp.save(self.state_dict(), checkpoint_id=folder, no_dist=True)

    def load(self, folder):
        state = self.state_dict()
        dcp.load(state, checkpoint_id=folder, no_dist=True)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )

    def moment(self, parameter, key):
        return self.optimizer.state[parameter][key]


class DeepSpeed:
    def __init__(self, model):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
        if not torch.distributed.is_initialized():
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        zero = {"stage": 2, "reduce_bucket_size": 100000, "allgather_bucket_size": 100000}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        self.model, self.adam = model, adamw(model)
        self.engine, *_ = deepspeed.initialize(model=model, optimizer=self.adam, config=config)

    def step(self):
        self.engine.backward(loss_of(self.model))
        self.engine.step()

    def save(self, folder):
        self.engine.save_checkpoint(folder)

    def load(self, folder):
        assert self.engine.load_checkpoint(folder)[0]

    def moment(self, parameter, key):
        """It lies where the weight does in its group's flat buffer."""
        [flat] = self.adam.param_groups[parameter.dim() == 1]["params"]
        whole = self.adam.state[flat][key]
        return whole.narrow(0, parameter.storage_offset(), parameter.numel()).view_as(parameter)


def start(kind, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return {"dcp": Dcp, "deepspeed": DeepSpeed}[kind](model)


def show(job, folder, out):
    for slot, key in SLOTS.items():
        shown = transformers.AutoModelForCausalLM.from_pretrained(folder)
        for copy, parameter in zip(shown.parameters(), job.model.parameters(), strict=True):
            is_weight = key is None or not parameter.requires_grad
            copy.data.copy_(parameter if is_weight else job.moment(parameter, key))
        shown.save_pretrained(Path(out, slot))


def train(kind, folder, checkpoint, out):
    job = start(kind, folder)
    job.step()
    job.save(checkpoint)
    show(job, folder, out)


def resume(kind, folder, checkpoint, out):
    job = start(kind, folder)
    job.load(checkpoint)
    show(job, folder, out)
