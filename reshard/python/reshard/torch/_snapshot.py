"""A copy of what get_state_dict would give, flattened as DCP flattens it.

Each tensor is saved under its own key, and every other value as torch.save's bytes. The library is
given the keys as the record of a state tree that formats/pytorch/tree.h describes. So a save
interprets no name and no optimizer; that is left to whoever reads it.
"""

import copy
import hashlib
import io
import json
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from reshard._errors import UsageError
from reshard._loading import together
from reshard._saving import gather
from reshard._shards import Job, Shard, dtype_name
from reshard.torch._staging import StagingBuffer
from reshard.torch._state import (
    Box,
    Model,
    boxes_of,
    config_of,
    configured_module,
    model_state,
    optimizers_of,
    parameter_names,
    stages_of,
)

KeyPath = tuple[str | int, ...]
Record = dict[str, Any]

_SAMPLED_VALUES = 16


def _is_opened(value: Any) -> bool:
    """DCP opens every mapping, and a list that has a tensor or a mapping in it."""
    if isinstance(value, list):
        return any(isinstance(item, torch.Tensor) or _is_opened(item) for item in value)
    return isinstance(value, Mapping)


def _flatten(path: KeyPath, value: Any) -> Iterator[tuple[KeyPath, Any]]:
    if not _is_opened(value):
        yield path, value
        return
    is_list = isinstance(value, list)
    for key, item in enumerate(value) if is_list else value.items():
        yield from _flatten((*path, key if is_list else str(key)), item)


def _key(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _archived(path: KeyPath, value: Any) -> Record:
    stream = io.BytesIO()
    torch.save(value, stream)
    record: Record = {"path": {"__tuple__": path}, "archive": stream.getvalue().hex()}
    if isinstance(value, torch.Tensor):
        record |= {"dtype": dtype_name(value.dtype), "shape": list(value.shape)}
    return record


def _config_file(model: Model) -> dict[str, bytes]:
    """The config.json of a model of transformers inside any wrappers, which names its class."""
    module = configured_module(model)
    if module is None:
        return {}
    members = config_of(module)
    own_class = next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
    members["architectures"] = members.get("architectures") or [own_class.__name__]
    return {"config.json": (json.dumps(members, indent=2, sort_keys=True) + "\n").encode()}


def _first_state(group: Record, parameter: torch.Tensor) -> Record:
    """What Adam starts from. get_state_dict gives it such entries, so dcp.load asks for them."""
    zeros = _Zeros(parameter)
    moments = ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group.get("amsgrad")))
    return {"step": torch.zeros((), device="cpu"), **dict.fromkeys(moments, zeros)}


@dataclass
class _Zeros:
    like: torch.Tensor


@dataclass
class _Tensor:
    name: str
    shape: torch.Size
    boxes: list[Box]
    is_unsynchronised: bool
    """A buffer or a count, which may differ between replicas. The first rank's is saved."""
    spanned_ranks: int | None
    """For a weight matrix, how many ranks its placements speak for."""
    aliases: list[str] = field(default_factory=list)


class Snapshot:
    """Shares no memory with the job, once it is made."""

    def __init__(
        self, model: Model, optimizer: Any, step: int | None, buffer: StagingBuffer
    ) -> None:
        self._tensors: dict[str, _Tensor] = {}
        self._tree: dict[str, Record] = {"tensors": {}, "others": {}}
        self._groups: list[Record] = []
        self._counts: list[Any] = []
        self._step = None if step is None else operator.index(step)
        if self._step is not None and self._step < 0:
            raise UsageError(f"step is {step}, but must not be negative")
        model = stages_of(model)
        self.files = _config_file(model)
        state = model_state(model)
        self._add_model(state)
        optimizers = optimizers_of(optimizer)
        names = parameter_names(state, optimizers)
        for one in optimizers:
            self._add_optimizer(one, names)
        if self._step is not None:
            self._add(("step",), self._step)
        boxes = [box for tensor in self._tensors.values() for box in tensor.boxes]
        copies = iter(buffer.stage([box.values for box in boxes]))
        for tensor in self._tensors.values():
            tensor.boxes = [Box(next(copies), box.start) for box in tensor.boxes]

    def _add(self, path: KeyPath, value: Any, tied_to: str | None = None) -> None:
        """A weight is named as in the model, since the checkpoint records ties by those names."""
        key = _key(path)
        name = key.removeprefix("model.")
        is_tensor = isinstance(value, torch.Tensor | _Zeros)
        is_taken = is_tensor and name in self._tensors
        if is_taken or key in self._tree["tensors"] or key in self._tree["others"]:
            raise UsageError(f"two entries of the state dict have the key {key!r}")
        if not is_tensor:
            self._tree["others"][key] = _archived(path, value)
            return
        self._tree["tensors"][key] = {"path": {"__tuple__": path}, "param": name, "slot": "weight"}
        if tied_to is not None:
            self._tensors[tied_to].aliases.append(name)
            return
        tensor = value.like if isinstance(value, _Zeros) else value
        boxes = boxes_of(tensor, name)
        if isinstance(value, _Zeros):
            boxes = [Box(own.new_zeros(()).expand_as(own), start) for own, start in boxes]
        is_buffer = path[0] == "model" and not isinstance(tensor, torch.nn.Parameter)
        is_unsynchronised = (is_buffer or tensor.dim() == 0) and not isinstance(tensor, DTensor)
        ranks = tensor.device_mesh.size() if isinstance(tensor, DTensor) else 1
        is_matrix = path[0] == "model" and not is_buffer and tensor.dim() > 1
        spanned = ranks if is_matrix and tensor.is_floating_point() else None
        self._tensors[name] = _Tensor(name, tensor.shape, boxes, is_unsynchronised, spanned)

    def _add_model(self, state: Mapping[str, Any]) -> None:
        first_names: dict[int, str] = {}
        for path, value in _flatten(("model",), state):
            name = _key(path[1:])
            first = first_names.setdefault(id(value), name)
            self._add(path, value, None if first == name else first)

    def _add_optimizer(self, optimizer: Any, names: Mapping[torch.Tensor, str]) -> None:
        """Several optimizers are joined into one, as get_state_dict joins them."""
        saved = dict(optimizer.state_dict())
        states = dict(saved.pop("state"))
        is_new_adam = not states and isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
        for group, live in zip(saved.pop("param_groups"), optimizer.param_groups, strict=True):
            for number, parameter in zip(group["params"], live["params"], strict=True):
                state = states.get(number, {})
                if is_new_adam and parameter.requires_grad:
                    state = _first_state(group, parameter)
                for path, value in _flatten(("optimizer", "state", names[parameter]), state):
                    self._add(path, value)
                    if path[3:] == ("step",):
                        self._counts.append(_key(path) if torch.is_tensor(value) else value)
            settings = {
                key: value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
                for key, value in group.items()
            }
            settings["params"] = [names[parameter] for parameter in live["params"]]
            self._groups.append(copy.deepcopy(settings))
        for path, value in _flatten(("optimizer",), saved):
            self._add(path, value)

    def _optimizer_step(self) -> int | None:
        """The highest count of any parameter."""
        counts = [
            self._tensors[count].boxes[0].values if isinstance(count, str) else count
            for count in self._counts
        ]
        return max(map(int, counts), default=None)

    def _join_ranks(self, job: Job) -> dict[str, int]:
        """Collective. Completes the tree and the groups where ranks have different ones, as the
        stages of a pipeline do. Gives the first rank that has each key, unless that is rank 0."""
        members = [group["params"] for group in self._groups]
        digest = hashlib.sha256(json.dumps([self._tree, members, list(self.files)]).encode())
        if len(set(gather(job, digest.digest()))) == 1:
            return {}
        everyone = gather(job, (self._tree, self._groups, self.files))
        first_ranks: dict[str, int] = {}
        groups: dict[tuple[str, ...], Record] = {}
        self._tree, self.files = {"tensors": {}, "others": {}}, {}
        for rank, (tree, own_groups, files) in enumerate(everyone):
            self.files = files | self.files
            for kind, records in tree.items():
                for key, record in records.items():
                    self._tree[kind].setdefault(key, record)
                    first_ranks.setdefault(key.removeprefix("model."), rank)
            for group in own_groups:
                groups.setdefault(tuple(group["params"]), group)
        self._groups = list(groups.values())
        return first_ranks

    def _check_replicas(self, job: Job) -> None:
        """Collective. Ranks that have one box of a weight are taken for replicas, and one of them
        writes it. A job that cuts its layers or experts by itself has other values there
        altogether, which a few of them show. True replicas may drift apart in their last bits."""
        own = {}
        for tensor in self._tensors.values():
            for values, start in (
                tensor.boxes if (tensor.spanned_ranks or job.ranks) < job.ranks else ()
            ):
                stride = values.numel() // _SAMPLED_VALUES | 1  # odd, to meet several columns
                own[tensor.name, start, values.shape] = values.view(-1)[::stride].float().tolist()
        if len(set(gather(job, hashlib.sha256(repr(own).encode()).digest()))) == 1:
            return
        firsts: dict[Any, tuple[int, list[float]]] = {}
        for rank, samples in enumerate(gather(job, own)):
            for box, sample in samples.items():
                first, expected = firsts.setdefault(box, (rank, sample))
                if math.dist(sample, expected) > math.hypot(*expected) / 2:
                    raise UsageError(
                        f"ranks {first} and {rank} have different values for {box[0]!r}, and only "
                        "one would be saved. Make it a DTensor over all its ranks, or give each "
                        "rank's part a name of its own, or save each model with its own group="
                    )

    def report(self, path: str, written: Record) -> Record:
        """What the library cannot say, since it takes every entry for a weight without a rule."""
        state = '"model": model_state' + ', "optimizer": optimizer_state' * bool(self._groups)
        return {
            "has_optimizer": bool(self._groups),
            "resume_with": f"dcp.load({{{state}}}, checkpoint_id={path!r})",
            "notes": [note for note in written["notes"] if "have no rule" not in note],
        }

    def describe(self, job: Job) -> tuple[list[Shard], Record]:
        """Collective. This rank's shards, and the run state."""
        first_ranks = self._join_ranks(job)
        self._check_replicas(job)
        with together(job):
            for path, value in _flatten(("optimizer", "param_groups"), self._groups or {}):
                self._tree["others"][_key(path)] = _archived(path, value)
            roots = {"model": "model.", "optimizer": "optimizer."}
            run: Record = {"by_format": {"dcp": roots | self._tree}}
            if self._step is not None:
                run["step"] = self._step
                if self._optimizer_step() not in (None, self._step):
                    run["optimizer_step"] = self._optimizer_step()
        shards = [
            Shard(
                name=tensor.name,
                slot="weight",
                dtype=dtype_name(values.dtype),
                shape=tensor.shape,
                start=start,
                count=values.shape,
                address=values.data_ptr(),
                aliases=tensor.aliases,
            )
            for tensor in self._tensors.values()
            if not tensor.is_unsynchronised or first_ranks.get(tensor.name, 0) == job.rank
            for values, start in tensor.boxes
        ]
        return shards, run
