"""Save and resume verl's rank files on CPU ranks, with FSDP1, FSDP2 or their hybrid forms.

    python verl_job.py PORT "save fsdp1 SAMPLE --ranks 2" "resume fsdp1 SAMPLE RUN --ranks 3" ...

A job that is no "save" or "resume" is a command, such as a conversion between the two. With
--manager, verl's own FSDPCheckpointManager saves and loads. Without it, the same calls of PyTorch
do, so that verl need not be installed.
"""

import contextlib
import json
import random
import shlex
import subprocess
import sys
from pathlib import Path

import common  # before torch: it sets the environment
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

KINDS = ("model", "optim", "extra_state")


def build(args):
    model = common.llama(args)
    shape, names = (args.ranks,), ("fsdp",)
    if args.replicas > 1:
        shape, names = (args.replicas, args.ranks // args.replicas), ("ddp", "fsdp")
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    if args.variant == "fsdp2":
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
        return model
    return FSDP(
        model,
        auto_wrap_policy=ModuleWrapPolicy([type(model.model.layers[0])]),
        sharding_strategy=ShardingStrategy["HYBRID_SHARD" if args.replicas > 1 else "FULL_SHARD"],
        device_id=torch.device("cpu"),
        device_mesh=mesh,
    )


def live_state(model, optimizer):
    if not isinstance(model, FSDP):
        return common.torch_state(model, optimizer)
    with FSDP.summon_full_params(model):
        out = {
            name.replace("_fsdp_wrapped_module.", ""): common.whole(p)
            for name, p in model.named_parameters()
        }
    moments = FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)["state"]
    for name, entry in moments.items():
        out |= {f"{name}/{slot}": common.whole(entry[key]) for key, slot in common.SLOTS.items()}
    return out


def imitate(args, folder, model, optimizer, schedule):
    paths = [folder / f"{k}_world_size_{args.ranks}_rank_{common.rank()}.pt" for k in KINDS]
    is_old = isinstance(model, FSDP)
    sharded = StateDictType.SHARDED_STATE_DICT
    with FSDP.state_dict_type(model, sharded) if is_old else contextlib.nullcontext():
        if args.verb == "resume":
            weights, moments, extra = (torch.load(path, weights_only=False) for path in paths)
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
            schedule.load_state_dict(extra["lr_scheduler"])
            return
        folder.mkdir(parents=True, exist_ok=True)
        streams = {"cpu": torch.get_rng_state(), "random": random.getstate()}
        extra = {"lr_scheduler": schedule.state_dict(), "rng": streams}
        parts = (model.state_dict(), optimizer.state_dict(), extra)
        for part, path in zip(parts, paths, strict=True):
            torch.save(part, path)
    if common.rank() == 0:
        model.config.save_pretrained(folder / "huggingface")
        config = {"FSDP_version": 1 if is_old else 2, "world_size": args.ranks}
        (folder / "fsdp_config.json").write_text(json.dumps(config))


def step(args, index, model, optimizer, schedule):
    tokens = common.batch(args, index)
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()


def work(args):
    model = build(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8)
    run = Path(args.checkpoint or args.folder)
    pointer = run / "latest_checkpointed_iteration.txt"
    if args.verb == "save":
        for index in range(args.steps):
            step(args, index, model, optimizer, schedule)
        pointer.write_text(str(args.steps))
    folder = run / f"global_step_{args.steps if args.verb == 'save' else pointer.read_text()}/actor"
    if args.manager:
        manager = FSDPCheckpointManager(model, optimizer, schedule)
        (manager.save_checkpoint if args.verb == "save" else manager.load_checkpoint)(str(folder))
    else:
        imitate(args, folder, model, optimizer, schedule)
    state = live_state(model, optimizer)
    facts = {"step": schedule.last_epoch, "next_lr": [optimizer.param_groups[0]["lr"]]}
    step(args, args.steps, model, optimizer, schedule)  # the loaded tensors must also be usable
    common.record(args, state, facts | {"later_lr": optimizer.param_groups[0]["lr"]})


if __name__ == "__main__":
    parser = common.parser(__doc__, ["fsdp1", "fsdp2"])
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--manager", action="store_true")
    for index, words in enumerate(map(shlex.split, sys.argv[2:])):
        if words[0] not in ("save", "resume"):
            subprocess.run(words, check=True)
            continue
        arguments = parser.parse_args([*words, "--port", str(int(sys.argv[1]) + index)])
        if arguments.manager:
            from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
        common.launch(arguments, work)
