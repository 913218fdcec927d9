"""Real FSDP2 jobs on 2 ranks whose DCP checkpoints hold more, or less, than a model and its AdamW.

python torch_trees.py save FOLDER               one checkpoint for each job
python torch_trees.py load FOLDER CONVERTED     each job must load the same from both
python torch_trees.py fused CHECKPOINT          the job "plain", with fused=True, must stay fused
"""

import copy
import datetime
import sys
from pathlib import Path

import torch_common as common  # before torch: it sets the environment

# isort: split
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a = torch.nn.Linear(4, 5)
        self.b = torch.nn.Linear(5, 3, bias=False)


def build():
    return fully_shard(Net(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def train(model, *optimizers, idle=()):
    """Three steps. The layer b has no gradient in the steps that are idle."""
    for step in range(3):
        for name, parameter in model.named_parameters():
            is_idle = step in idle and name == "b.weight"
            parameter.grad = None if is_idle else parameter.detach().sin()
        for optimizer in optimizers:
            optimizer.step()


def adamw(parameters, **settings):
    return torch.optim.AdamW(parameters, lr=0.01, betas=(0.8, 0.95), weight_decay=0.1, **settings)


def job(make=adamw, idle=(), make_model=build):
    model = make_model()
    optimizer = make(model.parameters())
    train(model, optimizer, idle=idle)
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def groups():
    """Fused, with an empty group, and a member that never had a gradient."""

    def make(parameters):
        weight, bias, idle = parameters
        listed = [{"params": [weight, idle]}, {"params": [], "lr": 0.5}, {"params": [bias]}]
        return adamw(listed, fused=True)

    return job(make, idle=range(3))


def extras():
    loader = {f"dp_rank_{dist.get_rank()}": {"index": 6 + dist.get_rank()}, "world_size": 2}
    return job() | {
        "step": 3,
        "dataloader": loader,
        "lr_scheduler": {"last_epoch": 3, "base_lrs": [0.01]},
        "notes": {"began": datetime.date(2024, 2, 29), "nothing": None, "raw": b"\0\xff"},
        "rng": torch.arange(8, dtype=torch.uint8),
    }


def several():
    """Wrapped names, and two optimizers that number their parameters."""
    model = Net()
    model.a = checkpoint_wrapper(model.a)
    model = torch.compile(model)
    optimizers = [adamw(layer.parameters()) for layer in (model.a, model.b)]
    train(model, *optimizers)
    return {"net": model.state_dict(), "optimizers": [each.state_dict() for each in optimizers]}


def unstepped():
    model = build()
    state = adamw(model.parameters()).state_dict()
    state["param_groups"][0]["params"] = [name for name, _ in model.named_parameters()]
    return {"model": model.state_dict(), "optimizer": state}


def with_buffer(dtype):
    state = build().state_dict()
    return {"model": state | {"turns": torch.tensor([1 + 2j, 3 - 4j], dtype=dtype)}}


JOBS = {
    "plain": lambda: job() | {"step": 3},
    "groups": groups,
    "extras": extras,
    "several": several,
    "unstepped": unstepped,
    "missed-steps": lambda: job(idle=(0, 2)),
    "sgd": lambda: job(lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9)),
    "adafactor": lambda: job(torch.optim.Adafactor, make_model=Net),  # it cannot be sharded
    "ema": lambda: job() | {"ema": build().state_dict()},
    "critic": lambda: {"model": build().state_dict(), "critic": {"v.weight": torch.ones(1, 3)}},
    "complex64": lambda: with_buffer(torch.complex64),
    "complex128": lambda: with_buffer(torch.complex128),
}


def comparable(value):
    if isinstance(value, torch.Tensor):
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        return whole.dtype, whole.tolist()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return [comparable(item) for item in value] if isinstance(value, list) else (type(value), value)


def save(folder):
    for name, make in JOBS.items():
        dcp.save(make(), checkpoint_id=folder / name)
    state = job()  # as accelerate saves it
    dcp.save({"model": state["model"]}, checkpoint_id=folder / "trainer/pytorch_model_fsdp_0")
    dcp.save({"optimizer": state["optimizer"]}, checkpoint_id=folder / "trainer/optimizer_0")


def load(original, converted):
    for name, make in JOBS.items():
        states = [make()]
        states.append(copy.deepcopy(states[0]))
        for state, folder in zip(states, (original, converted), strict=True):
            dcp.load(state, checkpoint_id=folder / name)
        if comparable(states[0]) != comparable(states[1]):
            raise SystemExit(f"FAILED: {name}")
    print(f"{len(JOBS)} jobs load the same")


def fused(checkpoint):
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=checkpoint)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    train(model, optimizer)
    print({key: optimizer.param_groups[0][key] for key in ("fused", "betas")})


def work():
    torch.manual_seed(sys.argv[1] != "save")
    {"save": save, "load": load, "fused": fused}[sys.argv[1]](*map(Path, sys.argv[2:]))


if __name__ == "__main__":
    common.launch(2, work)
