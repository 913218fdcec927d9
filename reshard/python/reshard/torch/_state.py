"""What one rank holds of a model and its optimizers, by the names that get_state_dict gives."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from reshard._errors import UnsupportedError, UsageError
from reshard._shards import Job, alone

Model: TypeAlias = "torch.nn.Module | Iterable[torch.nn.Module]"

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_SLOTS = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}


def slot_name(key: str) -> str:
    """The slot for a key of an optimizer's state."""
    return _SLOTS.get(key, key)


def state_key(slot: str) -> str:
    return next((key for key, name in _SLOTS.items() if name == slot), slot)


def job_of(group: Any = None) -> Job:
    """The ranks of a process group, or of the default one, or this process alone."""
    if not dist.is_initialized():
        return alone()
    device = torch.device("cpu")
    if "cpu:" not in dist.get_backend_config(group):
        device = torch.device(
            torch.accelerator.current_accelerator().type, torch.accelerator.current_device_index()
        )

    def add_up(buffer: memoryview) -> None:
        values = torch.frombuffer(buffer, dtype=torch.int64)
        sums = values.to(device, copy=True)
        dist.all_reduce(sums, group=group)
        values.copy_(sums)

    return Job(dist.get_rank(group), dist.get_world_size(group), add_up)


# ---- Names. ----


def _plain_name(model: torch.nn.Module, key: str) -> str:
    """A key of the state dict without what DDP, torch.compile and checkpointing add to it."""
    kept = []
    owner: Any = model
    for part in key.split("."):
        is_replicated = isinstance(owner, DistributedDataParallel | DataParallel)
        if part not in _WRAPPERS and not (is_replicated and part == "module"):
            kept.append(part)
        owner = getattr(owner, part, None)
    return ".".join(kept)


def stages_of(model: Model) -> list[torch.nn.Module]:
    """The modules in an argument that is one model or several."""
    is_several = isinstance(model, Iterable) and not isinstance(model, torch.nn.Module)
    stages: list[Any] = list(model) if is_several else [model]
    if not all(isinstance(stage, torch.nn.Module) for stage in stages):
        raise UsageError(
            f"the model is a {type(model).__name__}; give a torch.nn.Module, or a list of them"
        )
    return stages


def model_entries(model: Model) -> Iterator[tuple[torch.nn.Module, str, str, Any]]:
    """For each entry of the state dict: the model or stage, its key, its name and its value."""
    for stage in stages_of(model):
        if any(isinstance(module, FullyShardedDataParallel) for module in stage.modules()):
            raise UnsupportedError(
                "FullyShardedDataParallel keeps its parameters flattened; shard the model with "
                "fully_shard, or use its own state dict"
            )
        for key, value in stage.state_dict(keep_vars=True).items():
            yield stage, key, _plain_name(stage, key), value


def model_state(model: Model) -> dict[str, Any]:
    """The parameters themselves, persistent buffers and extra state of a model, or of this rank's
    stages of a pipeline. A tied parameter appears under each of its names."""
    state: dict[str, Any] = {}
    for _, _, name, value in model_entries(model):
        if state.setdefault(name, value) is not value:
            raise UsageError(f"two tensors of the model are called {name!r}")
    return state


def configured_module(model: Model) -> Any:
    """The model of transformers inside any wrappers, or None."""
    modules = (module for stage in stages_of(model) for module in stage.modules())
    return next((m for m in modules if hasattr(vars(m).get("config"), "to_json_string")), None)


def config_of(module: Any) -> dict[str, Any]:
    """Its config.json. to_empty and scripts untie a head without telling the config."""
    members: dict[str, Any] = json.loads(module.config.to_json_string(use_diff=False))
    with contextlib.suppress(AttributeError, NotImplementedError):  # it may have only one of them
        if module.get_output_embeddings().weight is not module.get_input_embeddings().weight:
            members["tie_word_embeddings"] = False
    return members


def optimizers_of(optimizer: Any) -> list[torch.optim.Optimizer]:
    """The optimizers in an argument that is None, one optimizer or several."""
    is_several = isinstance(optimizer, Iterable) and not hasattr(optimizer, "param_groups")
    found = []
    for given in optimizer if is_several else [] if optimizer is None else [optimizer]:
        # Accelerate's and Lightning's wrappers have no state of their own.
        one = given
        while isinstance(inner := getattr(one, "optimizer", None), torch.optim.Optimizer):
            if getattr(one, "state", inner.state) is not inner.state:
                break
            one = inner
        if not hasattr(one, "param_groups"):
            raise UsageError(
                f"the optimizer is a {type(optimizer).__name__}; give a torch.optim.Optimizer, or "
                "a list of them"
            )
        if any(isinstance(inner, torch.optim.Optimizer) for inner in vars(one).values()):
            raise UnsupportedError(
                f"{type(one).__name__} keeps some of its state in another optimizer; use a plain "
                "optimizer, which fully_shard shards too, or use its own state dict"
            )
        found.append(one)
    return found


def parameter_names(
    state: dict[str, Any], optimizers: Sequence[torch.optim.Optimizer]
) -> dict[torch.Tensor, str]:
    """For each parameter of the optimizers, in their order, its first name in a model's state."""
    first_names = {id(value): name for name, value in reversed(state.items())}
    names = {}
    for group in itertools.chain.from_iterable(one.param_groups for one in optimizers):
        for parameter in group["params"]:
            if id(parameter) not in first_names:
                raise UsageError(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that is not "
                    "in the model's state dict; make the optimizer after the model is sharded or "
                    "moved, and give every module that it trains, in a list"
                )
            names[parameter] = first_names[id(parameter)]
    return names


# ---- Boxes. ----


class Box(NamedTuple):
    """A view of a rank's own tensor, and where it starts in the whole tensor. The view may be
    empty, on any device, and not contiguous."""

    values: torch.Tensor
    start: tuple[int, ...]


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """What torch.chunk gives one of `count` ranks, of the indices in `runs`."""
    size = -(-sum(map(len, runs)) // count)
    begin, end = index * size, (index + 1) * size
    taken = []
    for run in runs:
        taken.append(run[max(begin, 0) : max(end, 0)])
        begin, end = begin - len(run), end - len(run)
    return [run for run in taken if run]


def _own_runs(runs: list[range], cuts: list[tuple[int, int, int]]) -> list[range]:
    """Applies the cuts of one axis: (split factor, ranks, own rank) for each axis of the mesh."""
    if not cuts:
        return runs
    (factor, ranks, rank), later = cuts[0], cuts[1:]
    if factor > 1 and factor == math.prod(size for _, size, _ in later):
        # FSDP2 cuts what tensor parallelism has cut already. With uneven sizes that differs from
        # taking its strided placement literally.
        return _chunk(_own_runs(runs, later), ranks, rank)
    parts = (_chunk(_chunk(runs, factor, part), ranks, rank) for part in range(factor))
    return _own_runs(list(itertools.chain.from_iterable(parts)), later)


def _runs_of_axes(tensor: DTensor, name: str) -> list[list[range]]:
    mesh = tensor.device_mesh
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    for ranks, rank, placement in zip(
        mesh.shape, mesh.get_coordinate(), tensor.placements, strict=True
    ):
        if hasattr(placement, "dim"):
            cuts[placement.dim].append((getattr(placement, "split_factor", 1), ranks, rank))
        elif not placement.is_replicate():
            raise UnsupportedError(
                f"{name!r} has the placement {placement!r}, so no rank holds its values; "
                "redistribute it to Shard or Replicate"
            )
    return [_own_runs([range(size)], own) for size, own in zip(tensor.shape, cuts, strict=True)]


def _spans(runs: list[range]) -> Iterator[tuple[slice, int]]:
    """For each run, where it lies in the local tensor, and where it starts in the whole one."""
    end = 0
    for run in runs:
        end += len(run)
        yield slice(end - len(run), end), run.start


def boxes_of(tensor: torch.Tensor, name: str) -> list[Box]:
    """This rank's boxes of a tensor or DTensor, whose `shape` is the whole one. A rank that holds
    nothing gets one empty box, and a rank outside the mesh none."""
    if tensor.is_meta:
        raise UsageError(
            f"{name!r} is on the meta device; call to_empty on the model first, and initialise the "
            "buffers that are not in its state dict"
        )
    origin = (0,) * tensor.dim()
    if not isinstance(tensor, DTensor):
        return [Box(tensor.detach(), origin)]
    if tensor.device_mesh.get_coordinate() is None:
        return []
    with torch.no_grad():
        local = tensor.to_local().detach()
    axes = _runs_of_axes(tensor, name)
    shape = [sum(map(len, runs)) for runs in axes]
    if 0 in shape and local.numel() == 0:
        return [Box(local.new_empty(shape), origin)]
    if shape != list(local.shape):
        raise UnsupportedError(
            f"this rank holds {list(local.shape)} of {name!r}, but its placements "
            f"{tensor.placements} make that {shape}"
        )
    return [
        Box(local[tuple(place for place, _ in spans)], tuple(start for _, start in spans))
        for spans in itertools.product(*map(_spans, axes))
    ]
