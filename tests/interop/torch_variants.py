"""Saves the small checkpoints of tests/data/torch with the real PyTorch and DeepSpeed.

    python torch_variants.py CONFIG OUT

Each comes with NAME.safetensors: the state that was in memory.
"""

import argparse
import json
import os
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import torch_common as common  # before torch: it sets the environment

# isort: split
import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch_llama as llama
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
CONFIG, OUT = (Path(word).absolute() for word in sys.argv[1:])


def expect(name, tensors):
    if dist.get_rank() == 0:
        whole = {key: value.detach().clone().contiguous() for key, value in tensors.items()}
        save_file(whole, f"{name}.safetensors")


def without_zero(name, dtype, config):
    args = argparse.Namespace(
        model=json.loads(CONFIG.read_text()), seed=1, command="save", freeze="^$"
    )
    model = llama.build(args, dtype)
    adam = llama.adamw(model)
    weights = [p for group in adam.param_groups for p in group["params"]]
    config = {"train_micro_batch_size_per_gpu": 1, **config}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam, config=config)
    for step in (1, 2, 3):
        engine.backward(llama.loss(model, engine, step))
        engine.step()
    engine.save_checkpoint(name)
    for script in Path(name).glob("*.py"):
        script.unlink()
    masters = [p for group in adam.param_groups for p in group["params"]]
    master_of = dict(zip(weights, masters, strict=True))
    state = dict(model.named_parameters())
    for key, weight in model.named_parameters():
        master = master_of[weight]
        if master is not weight:
            state[key + "/master"] = master
        state |= {key + slot: adam.state[master][kind] for slot, kind in common.MOMENTS.items()}
    expect(name, state)


def strided():
    """A state dict whose tensors share storages, and lie in them in every way."""
    base = common.noise("base", (12, 10))
    cube = common.noise("cube", (3, 4, 5)).bfloat16()
    tensors = {
        "whole": base,
        "tied": base,
        "rows": base[3:7],
        "columns": base[:, 2:5],
        "transposed": base.T,
        "transposed_part": base[1:9, 4:].T,
        "every_other": base.flatten()[1::2],
        "repeated": base[0].expand(3, 10),
        "permuted": cube.permute(2, 0, 1),
        "parameter": torch.nn.Parameter(cube[1].half()),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 4),
    }
    os.mkdir("strided")
    torch.save(tensors, "strided/pytorch_model.bin")
    expect("strided", {key: value for key, value in tensors.items() if key != "tied"})


def one_rank():
    without_zero("zero0-fp32", torch.float32, {})
    without_zero("zero0-bf16", torch.bfloat16, {"bf16": {"enabled": True}})
    strided()


def boxes():
    """DTensors on a 2 x 2 mesh, under wrappers and nested roots, with settings by parameter."""
    mesh = init_device_mesh("cpu", (2, 2))
    cuts = {
        "grid": ((5, 7), [Shard(0), Shard(1)]),
        "columns": ((3, 6), [Replicate(), Shard(1)]),
        "experts": ((2, 5, 3), [Shard(0), Shard(1)]),
        "short": ((3,), [Shard(0), Shard(0)]),
    }
    state, model, optimizer = {}, {}, {}
    for name, (shape, placements) in cuts.items():
        stored = f"_orig_mod.block._checkpoint_wrapped_module.{name}"
        places = {"": (model, stored)}
        places |= {
            slot: (optimizer, f"state.{stored}.{key}") for slot, key in common.MOMENTS.items()
        }
        for slot, (where, key) in places.items():
            state[f"block.{name}{slot}"] = whole = common.noise(name + slot, shape)
            where[key] = distribute_tensor(whole, mesh, placements)
        optimizer[f"state.{stored}.step"] = torch.tensor(7.0)
        optimizer[f"param_groups.{stored}.lr"] = 0.5 if name == "short" else 0.25
    tree = {
        "app": {"net": model, "optim": optimizer},
        "loader": {"seen": torch.tensor(84), "at": "b"},
    }
    dcp.save(tree, checkpoint_id="boxes")
    expect("boxes", state)


if __name__ == "__main__":
    os.chdir(OUT)
    common.launch(1, one_rank)
    common.launch(4, boxes)
