"""Jobs with other optimizers than AdamW alone, under PyTorch's DCP and under DeepSpeed.

    python torch_optimizers.py save RANKS FOLDER [JOB...]
    python torch_optimizers.py resume RANKS FOLDER SAVED:JOB...

`save` writes FOLDER/<job>, and beside it the job's state with the weights of the next step under
next/. `resume` has JOB load FOLDER/SAVED:JOB and take a step, which must be the one that SAVED
took. The gradients are elementwise, so the number of ranks does not change a step.
"""

import os
import sys
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import torch_common as common  # before torch: it sets the environment

# isort: split
import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled

# The matrices are not in the order of their sizes, by which DeepSpeed sorts them.
SHAPES = {"embed": (7, 4), "a": (3, 5), "b": (9, 5), "c": (5, 6), "d": (9, 5), "norm": (9,)}
MATRICES = "abcd"
SLOTS = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}
ADAM = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}
MUON = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}
ZERO = {
    "zero1-muon": {"stage": 1},
    "zero2-muon": {"stage": 2},
    "zero2-muon-offload": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "zero3-muon": {"stage": 3, "sub_group_size": 20},
    "zero2-sgd": {"stage": 2},
}
JOBS = ["muon", "muon-apart", "sgd", "adafactor", "missed-steps", *ZERO]


class Network(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        for name, shape in SHAPES.items():
            setattr(self, name, torch.nn.Parameter(common.noise(f"{seed} {name}", shape)))

    def forward(self, step, idle=""):
        return sum(
            (common.coefficient(name, p.shape, step) * p * p).sum()
            for name, p in self.named_parameters()
            if name != idle
        )


class TorchJob:
    def __init__(self, job, seed):
        self.job, self.model = job, Network(seed)
        named = dict(self.model.named_parameters())
        if "muon" in job:
            matrices = [named.pop(name) for name in MATRICES]
            self.optimizers = [
                torch.optim.Muon(matrices, **MUON),
                torch.optim.AdamW(named.values(), **ADAM),
            ]
        elif job == "sgd":
            self.optimizers = [torch.optim.SGD(named.values(), **MUON)]
        elif job == "adafactor":
            self.optimizers = [torch.optim.Adafactor(named.values(), lr=0.02)]
        else:
            self.optimizers = [torch.optim.AdamW(named.values(), **ADAM)]
        self.roots = {"optimizer": self.optimizers}
        if job == "muon-apart":
            self.roots = dict(zip(("muon", "adamw"), self.optimizers, strict=True))

    def step(self, step):
        self.model(step, idle="c" if self.job == "missed-steps" and step == 1 else "").backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def tree(self):
        states = {root: get_optimizer_state_dict(self.model, o) for root, o in self.roots.items()}
        return {"model": get_model_state_dict(self.model), **states}

    def save(self, path):
        dcp.save(self.tree(), checkpoint_id=path)

    def load(self, path):
        tree = self.tree()
        dcp.load(tree, checkpoint_id=path)
        set_model_state_dict(self.model, tree["model"])
        for root, optimizer in self.roots.items():
            set_optimizer_state_dict(self.model, optimizer, tree[root])

    def state(self):
        out = {name: p.detach().clone() for name, p in self.model.named_parameters()}
        for name, p in self.model.named_parameters():
            for key, value in (
                item for o in self.optimizers for item in o.state.get(p, {}).items()
            ):
                if key != "step":
                    out[f"{name}/{SLOTS.get(key, key)}"] = value.clone()
        return out


class ZeroJob:
    def __init__(self, job, seed):
        model = Network(seed)
        buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {
            "train_micro_batch_size_per_gpu": 4 // dist.get_world_size(),
            "zero_optimization": ZERO[job] | buckets | {"reduce_scatter": False},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "gradient_clipping": 0.0,
        }
        if "muon" in job:
            config["optimizer"] = {"type": "Muon", "params": ADAM | MUON | {"torch_adam": True}}
        self.engine = deepspeed.initialize(
            model=model,
            optimizer=None if "muon" in job else torch.optim.SGD(model.parameters(), **MUON),
            model_parameters=list(model.parameters()),
            config=config,
        )[0]

    def step(self, step):
        self.engine.backward(self.engine(step))
        self.engine.step()

    def save(self, path):
        self.engine.save_checkpoint(path)
        dist.barrier()
        for script in path.glob("zero_to_*.py"):  # DeepSpeed's own source, not state
            script.unlink(missing_ok=True)

    def load(self, path):
        assert self.engine.load_checkpoint(path)[0]

    def state(self):
        named = dict(self.engine.module.named_parameters())
        with deepspeed.zero.GatheredParameters(list(named.values())):
            return {name: p.detach().clone() for name, p in named.items()}


def start(job, seed):
    return (ZeroJob if job in ZERO else TorchJob)(job, seed)


def save(name, folder):
    job = start(name, seed=0)
    for step in range(3):
        job.step(step)
    job.save(folder / name)
    state = job.state()
    job.step(3)
    state |= {f"next/{key}": job.state()[key] for key in SHAPES}
    if dist.get_rank() == 0:
        save_file(state, folder / f"{name}.safetensors")


def resume(pair, folder):
    saved, name = pair.split(":")
    job = start(name, seed=1)
    job.load(folder / pair)
    job.step(3)
    expected, got = load_file(folder / f"{saved}.safetensors"), job.state()
    # The two Muons orthogonalise with different rounding. Without its momentum, a step would be
    # off by about its own size.
    is_other_muon = "muon" in name and (saved in ZERO) != (name in ZERO)
    for key in SHAPES:
        error = (got[key] - expected[f"next/{key}"]).norm()
        update = (expected[key] - expected[f"next/{key}"]).norm()
        assert error <= (0.1 * update if is_other_muon and key in MATRICES else 0), (
            pair,
            key,
            error / update,
        )
    common.say(f"resumed {pair}")


def main(verb, ranks, folder, *jobs):
    act = {"save": save, "resume": resume}[verb]
    common.launch(int(ranks), lambda: [act(job, Path(folder)) for job in jobs or JOBS])


if __name__ == "__main__":
    main(*sys.argv[1:])
