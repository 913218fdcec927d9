"""Load any checkpoint inside a running Paddle job."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray

from reshard._checkpoint import numpy_dtype
from reshard._errors import UnsupportedError, UsageError
from reshard._library import PathLike
from reshard._loading import Run, Source, Strided, Targets, collector_paused, together
from reshard._options import Option
from reshard._shards import Job, Shard, alone, dtype_name

__all__ = ["load"]

# By the endings that an optimizer's sharded_state_dict gives its keys.
_SLOTS = {
    "w_0": "master",
    "moment1_0": "moment1",
    "moment2_0": "moment2",
    "velocity_0": "momentum_buffer",
    "beta1_pow_acc_0": "beta1_pow",
    "beta2_pow_acc_0": "beta2_pow",
}
_POWERS = {"beta1_pow": "beta1", "beta2_pow": "beta2"}


def _job_of(group: Any) -> Job:
    if not dist.is_initialized():
        return alone()

    def add_up(buffer: memoryview) -> None:
        values = np.frombuffer(buffer, np.int64)
        sums = paddle.to_tensor(values)
        dist.all_reduce(sums, group=group)
        values[:] = sums.numpy()

    return Job(dist.get_rank(group), dist.get_world_size(group), add_up)


# ---- Shards. ----


def _split_key(key: str) -> tuple[str, str]:
    name, _, ending = key.rpartition(".")
    return (name, _SLOTS[ending]) if name and ending in _SLOTS else (key, "weight")


def _is_host_memory(tensor: paddle.Tensor) -> bool:
    return bool(tensor.place.is_cpu_place() or tensor.place.is_cuda_pinned_place())


def _copier(tensor: paddle.Tensor, dtype: str) -> Callable[[Strided], None]:
    """Copies into a tensor on any device. Paddle takes bf16 from NumPy as uint16."""
    host_type = np.dtype(np.uint16) if dtype == "bf16" else numpy_dtype(dtype)
    flat = tensor.detach().view([-1])

    def copy(part: Strided) -> None:
        host = np.frombuffer(part.host, host_type).reshape(part.shape)
        # Slices are all that Paddle assigns to in place, so the longer runs go one by one.
        runs, (step, stride) = host, part.strides
        if step < stride:
            runs, step, stride = host.T, stride, step
        if stride == 1 and step == runs.shape[1]:
            runs = runs.reshape(1, -1)
        values = paddle.to_tensor(np.ascontiguousarray(runs), place=tensor.place)
        for number in range(len(runs)):
            begin = part.first + number * step
            flat[begin : begin + (runs.shape[1] - 1) * stride + 1 : stride] = values[number]

    return copy


def _add(targets: Targets, name: str, slot: str, entry: Any, aliases: list[str]) -> None:
    """`entry` is a ShardedWeight, or a tensor that every rank holds whole."""
    tensor = getattr(entry, "local_tensor", entry)
    shape = tuple(getattr(entry, "global_shape", tensor.shape))
    start = tuple(getattr(entry, "global_offset", [0] * len(shape)))
    count = tuple(getattr(entry, "local_shape", shape))
    flat = None
    if getattr(entry, "is_flattened", False):
        flat = range(entry.flattened_range.start, entry.flattened_range.stop)
    elements = int(np.prod(count)) if flat is None else len(flat)
    if not tensor._is_initialized() and elements:
        raise UsageError(f"the {slot} of {name!r} has no memory yet")
    if int(np.prod(tensor.shape)) < elements or not tensor.is_contiguous():
        raise UnsupportedError(
            f"the {slot} of {name!r} is to have {elements} elements in a row, but its tensor has "
            f"the shape {list(tensor.shape)} and the strides {list(tensor.strides)}"
        )
    dtype = dtype_name(tensor.dtype)
    address = tensor.data_ptr() if elements else 0
    shard = Shard(name, slot, dtype, shape, start, count, address, flat, aliases)
    targets.add(shard, None if _is_host_memory(tensor) else _copier(tensor, dtype))


def _declare(targets: Targets, state: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Adds all but the beta powers, which it yields. A tied weight is added once."""
    names: dict[str, list[str]] = {}  # of each parameter, by Paddle's own name for it
    for key, entry in state.items():
        if _split_key(key)[1] == "weight":
            names.setdefault(getattr(entry, "local_tensor", entry).name, []).append(key)
    tied = {
        name: [other for other in all if other != name] for all in names.values() for name in all
    }
    firsts = {first for first, *_ in names.values()}
    for key, entry in state.items():
        name, slot = _split_key(key)
        if slot in _POWERS:
            yield name, slot, entry
        elif slot != "weight" or name in firsts:
            _add(targets, name, slot, entry, tied.get(name, []))


def _tensor_parallel_degree() -> int:
    try:
        return int(dist.fleet.get_hybrid_communicate_group().get_model_parallel_world_size())
    except (AttributeError, AssertionError):  # fleet.init was not called
        return 1


# ---- The optimizer. ----


def _layers(optimizer: Any) -> list[Any]:
    """An optimizer and those that it wraps, down to the one that holds the state."""
    layers = [optimizer]
    while inner := vars(layers[-1]).get("_inner_opt") or vars(layers[-1]).get("_optim"):
        layers.append(inner)
    return layers


def _own_parameters(layers: list[Any]) -> list[paddle.Tensor]:
    """What this rank updates: parameters, or under sharding v2 its slices of them."""
    for layer in layers:
        if "_comm_buffer_list" in vars(layer) and "_slice_params" in vars(layer):
            slices = []
            for buffer in layer._comm_buffer_list:
                for name, view in buffer._sharding_param_grad_view.items():
                    if view._param_end > view._param_begin >= 0:
                        own = view._param_buffer._slice(view._param_begin, view._param_end)
                        own.name = name
                        slices.append(own)
            return slices
        if "_rank2params" in vars(layer):
            return list(layer._rank2params[layer._sharding_rank])
    members = layers[-1]._parameter_list
    groups = members if members and isinstance(members[0], dict) else [{"params": members}]
    return [member for group in groups for member in group["params"] if not member.stop_gradient]


def _optimizer_state(optimizer: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Makes the state that a first step would, which leaves the model as it is."""
    layers = _layers(optimizer)
    block = paddle.base.framework.default_main_program().global_block()
    layers[-1]._create_accumulators(block, _own_parameters(layers))
    if not hasattr(optimizer, "sharded_state_dict"):
        raise UnsupportedError(f"{type(layers[-1]).__name__} has no sharded_state_dict")
    return dict(optimizer.sharded_state_dict(weights))


def _settings(source: Source, inner: Any) -> dict[str, float]:
    """The attributes of an AdamW that the checkpoint gives other values."""
    if source.drops("settings") or inner is None:
        return {}
    keys = {"_beta1": "beta1", "_beta2": "beta2", "_epsilon": "epsilon"}
    if getattr(inner, "_weight_decay", None) is not None:
        keys["_weight_decay"] = "weight_decay"
    return {
        own: float(source.run[key])
        for own, key in keys.items()
        if key in source.run and isinstance(getattr(inner, own, None), int | float)
    }


def _check_groups(source: Source) -> None:
    """Paddle's AdamW has one value of each setting, and a function that says what decays."""
    groups = [group for group in source.run.get("groups", ()) if group.get("params")]
    for key in ("lr", "betas", "eps", "weight_decay"):
        values = {json.dumps(group[key]) for group in groups if group.get(key)}
        if len(values) > 1 and not source.drops("groups") and not source.drops("settings"):
            raise UsageError(
                f"the groups of {source.path} differ in their {key}, of which the job's optimizer "
                'has one. To give all that of the first, give drop="groups"'
            )


def _power(source: Source, name: str, found: Any, beta: float | None) -> NDArray[np.float32]:
    """What Paddle's running product in fp32 comes to after a checkpoint's steps."""
    if beta is None:
        raise UsageError(
            f"{source.path} has no beta powers for {name!r}, nor the betas to make them of; give "
            "load the optimizer, which has those"
        )
    factors = np.full(source.step_of(name, found) + 1, beta, np.float32)
    return np.multiply.accumulate(factors)[-1:]


@collector_paused()
def load(
    path: PathLike, model: Any, optimizer: Any = None, *, group: Any = None, **options: Option
) -> Run:
    """Loads a checkpoint of any format and topology into a model and its optimizer, in place.

    `model` is a layer or its sharded_state_dict(), to which the optimizer's may be added.
    `optimizer` is an optimizer or its sharded_state_dict(). The rest is as in `reshard.torch.load`.
    """
    job = _job_of(group)
    targets = Targets()
    with together(job):
        state = dict(model if isinstance(model, Mapping) else model.sharded_state_dict())
        to_json = getattr(getattr(model, "config", None), "to_json_string", None)
        config = to_json(use_diff=False) if to_json else None
    defaults: dict[str, Option] = {"dialect": "paddle", "tp": _tensor_parallel_degree()}
    source = Source(path, job, defaults | options, config)
    is_live = optimizer is not None and not isinstance(optimizer, Mapping)
    inner = _layers(optimizer)[-1] if is_live and not source.drops("optimizer") else None
    with together(job):
        if optimizer is not None and not source.drops("optimizer"):
            source.require_optimizer()
            state |= _optimizer_state(optimizer, state) if is_live else optimizer
        powers = list(_declare(targets, state))
    found = source.describe(targets.shards)
    with together(job):
        settings = _settings(source, inner)
        made, steps = [], {}
        if inner is not None:
            _check_groups(source)
        for name, slot, entry in powers:
            if name not in found:
                continue
            source.check_kind(name, found[name], "adam")
            if slot in found[name]["slots"]:
                _add(targets, name, slot, entry, [])
                continue
            beta = getattr(inner, f"_{_POWERS[slot]}", source.run.get(_POWERS[slot]))
            beta = settings.get(f"_{_POWERS[slot]}", beta)
            kind = (found[name].get("step"), beta)
            if kind not in steps:
                steps[kind] = _power(source, name, found[name], beta)
            made.append((getattr(entry, "local_tensor", entry), steps[kind]))
        if targets.copies and paddle.get_device() != "cpu":
            paddle.device.synchronize()
    source.fill(targets)
    with together(job):
        for tensor, power in made:
            tensor.set_value(power.reshape(tensor.shape))
        for key, value in settings.items():
            setattr(inner, key, value)
        rate = None if inner is None or source.drops("settings") else source.rate()
        if rate is not None and isinstance(inner._learning_rate, float):  # type: ignore[union-attr]
            inner.set_lr(float(rate))  # type: ignore[union-attr]
    return source.run
