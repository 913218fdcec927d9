"""Less usual DeepSpeed jobs on a network of 60 weights, all in one run of CPU ranks.

    python deepspeed_jobs.py save RANKS OUT [JOB...]
    python deepspeed_jobs.py resume RANKS FOLDER [JOB...]

`save` writes OUT/<job>, and the weights of that step and of the next one beside it. `resume` loads
FOLDER/<job>, and must arrive at the second. All ranks see the same batch, so their number does not
change a step. A job named <job>@<stage> resumes under that stage.
"""

import argparse
import collections
import os
import sys
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import torch_common as common  # before torch: it sets the environment

# isort: split
import deepspeed
import numpy as np
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from safetensors.torch import load_file, save_file

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # PyTorch emulates it

WARM_UP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 10}}
MUON = {"type": "Muon", "params": {"lr": 0.1, "torch_adam": True}}
JOBS = {
    "client-state": {"stage": 2, "tag": "last", "config": {"scheduler": WARM_UP}},
    "rank-state": {"stage": 3},
    "first-step": {"stage": 2, "steps": 0},
    "first-step-fp32": {"stage": 3, "steps": 0, "dtype": "fp32"},
    "frozen-excluded": {"stage": 3},
    "subset": {"stage": 2},
    "sgd": {"stage": 1},
    "fp16": {"stage": 2, "dtype": "fp16"},
    "no-zero": {"stage": 0},
    "muon": {"stage": 2, "config": {"optimizer": MUON}},
    "experts": {"stage": 1},
}


class Counter(torch.nn.Module):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Network(torch.nn.Module):
    def __init__(self, job):
        super().__init__()
        self.first = torch.nn.Linear(4, 4, bias=False)
        self.middle = torch.nn.Linear(4, 4)
        self.last = torch.nn.Linear(4, 4, bias=False)
        self.norm = torch.nn.LayerNorm(4)
        if job == "frozen-excluded":
            self.last.weight = self.first.weight.requires_grad_(False)
        if job == "client-state":
            self.counter = Counter()
        if job == "experts":
            self.middle = MoE(4, self.middle, num_experts=2, ep_size=2, min_capacity=1)

    def forward(self, batch):
        hidden = self.middle(self.first(batch))
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return self.norm(self.last(hidden)).float().pow(3).mean()


def client_state(job):
    if job == "rank-state":
        return {"epoch": 1, "position": 10 + torch.distributed.get_rank()}
    if job != "client-state":
        return {}
    shared = [2**70, b"\0\xff", frozenset("a")]
    return {
        "arguments": argparse.Namespace(rate=0.5, shared=shared),
        "counts": collections.defaultdict(list, seen=shared),
        "array": np.arange(300),
        "average": {"weight": torch.arange(2000.0)},
        7: None,
    }


def optimizer_of(job, model):
    groups = [
        {
            "params": [p for p in model.parameters() if p.requires_grad and p.dim() == dim],
            "name": "",
        }
        for dim in (2, 1)
    ]
    if job == "subset":  # the bias still requires a gradient
        groups[1]["params"] = [p for p in groups[1]["params"] if p is not model.middle.bias]
    if job == "experts":
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    if job == "sgd":
        return torch.optim.SGD(groups, lr=0.1, momentum=0.5)
    return None if job == "muon" else torch.optim.AdamW(groups, lr=0.1)


def start(job, stage, resumes=False):
    torch.manual_seed(0)
    model = Network(job)
    if job == "subset" and resumes:  # the bias must be loaded, which stage 3 does if it is frozen
        model.middle.bias.requires_grad_(stage < 3).data.zero_()
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    dtype = JOBS[job].get("dtype", "bf16")
    config = {
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 4 // torch.distributed.get_world_size(),
        "zero_optimization": zero | {"reduce_scatter": job != "muon"},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        "communication_data_type": "fp32",
        "bf16": {"enabled": dtype == "bf16"},
        "fp16": {"enabled": dtype == "fp16", "initial_scale_power": 4, "loss_scale_window": 1},
    }
    return deepspeed.initialize(
        model=model,
        optimizer=optimizer_of(job, model),
        model_parameters=list(model.parameters()),
        config=config | JOBS[job].get("config", {}),
    )[0]


def step(engine):
    batch = torch.randn(3, 4, generator=torch.Generator().manual_seed(engine.global_steps))
    engine.backward(engine(batch.to(engine.module.norm.weight.dtype)))
    engine.step()


def weights(engine):
    trained = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
    with deepspeed.zero.GatheredParameters(list(trained.values())):
        return {name: p.detach().clone() for name, p in trained.items()}


def save(job, folder):
    engine = start(job, JOBS[job]["stage"])
    for _ in range(JOBS[job].get("steps", 2)):
        step(engine)
    if job == "client-state":
        engine.module.counter.calls = 2
    engine.save_checkpoint(
        folder / job,
        tag=JOBS[job].get("tag"),
        client_state=client_state(job),
        exclude_frozen_parameters=job == "frozen-excluded",
    )
    states = weights(engine)
    step(engine)
    states |= {f"next/{name}": weight for name, weight in weights(engine).items()}
    if torch.distributed.get_rank() == 0:
        save_file(states, folder / f"{job}.safetensors")
        for script in (folder / job).glob("zero_to_*.py"):  # DeepSpeed's own source, not state
            script.unlink()


def resume(name, folder):
    job, _, stage = name.partition("@")
    engine = start(job, int(stage or JOBS[job]["stage"]), resumes=True)
    path, loaded = engine.load_checkpoint(
        folder / name, load_module_strict=job != "frozen-excluded"
    )
    assert path
    for key, value in client_state(job).items():
        assert repr(loaded[key]) == repr(value), key
    if job == "client-state":
        assert loaded["arguments"].shared is loaded["counts"]["seen"]
        assert engine.module.counter.calls == 2
    if job == "fp16":
        assert engine.optimizer.loss_scaler.cur_scale > 2**4
    step(engine)
    expected = load_file(folder / f"{job}.safetensors")
    for key, weight in weights(engine).items():
        assert torch.equal(weight, expected[f"next/{key}"]), (name, key)
    print("resumed", name, flush=True)


def main(verb, ranks, folder, *jobs):
    act = {"save": save, "resume": resume}[verb]
    common.launch(int(ranks), lambda: [act(job, Path(folder)) for job in jobs or JOBS])


if __name__ == "__main__":
    main(*sys.argv[1:])
