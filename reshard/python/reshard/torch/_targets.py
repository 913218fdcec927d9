"""Declaring a rank's tensors as the shards that a load fills."""

import dataclasses
from collections.abc import Callable, Container, Sequence

import torch

from reshard._loading import Strided, Targets
from reshard._shards import Shard, dtype_name
from reshard.torch._state import boxes_of


def is_host_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.device.type == "cpu")


def _copier(tensor: torch.Tensor) -> Callable[[Strided], None]:
    """Copies into a contiguous tensor on any device, and returns once `host` may be reused."""

    def copy(part: Strided) -> None:
        host = torch.frombuffer(part.host, dtype=tensor.dtype).view(part.shape)
        place = tensor.as_strided(part.shape, part.strides, tensor.storage_offset() + part.first)
        with torch.inference_mode(tensor.is_inference()):
            place.copy_(host)

    return copy


class TensorTargets(Targets):
    """Keeps the tensors alive. The shards have no memory until `begin`. Call that before the load,
    and `end` after it."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: list[torch.Tensor] = []  # before `begin`, one for each shard
        # Pairs of a tensor that is not plain rows in memory, and the one that stands in for it.
        self._stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._devices: set[torch.device] = set()

    def add_tensor(
        self, name: str, slot: str, tensor: torch.Tensor, aliases: Sequence[str] = ()
    ) -> None:
        for values, start in boxes_of(tensor, name):
            dtype = dtype_name(values.dtype)
            self.add(Shard(name, slot, dtype, tensor.shape, start, values.shape, 0, None, aliases))
            self._tensors.append(values)

    def _synchronize(self) -> None:
        """The library's threads copy on the default stream, which may not be the job's."""
        for device in self._devices:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)

    def begin(self, found: Container[str], left_out: Container[str] = ()) -> None:
        """A name that was not `found` is declared without values. The load then refuses it, or
        passes over it, as over the base model of adapters."""
        declared = zip(self.shards, self._tensors, strict=True)
        self.shards, self._tensors = [], []
        for shard, own in declared:
            if shard.name in left_out:
                continue
            if shard.name not in found:
                self.add(dataclasses.replace(shard, flat=range(0)))
                continue
            values = own
            if type(own) is not torch.Tensor or not own.is_contiguous():
                values = torch.empty(own.shape, dtype=own.dtype, device=own.device)
                self._stand_ins.append((own, values))
            self._tensors.append(values)
            self._devices.add(values.device)
            copy = None if is_host_memory(values) else _copier(values)
            self.add(dataclasses.replace(shard, address=values.data_ptr()), copy)
        self._synchronize()

    def end(self) -> None:
        self._synchronize()
        for values, stand_in in self._stand_ins:
            values.copy_(stand_in)
        # As after any change in place, autograd must refuse a graph that saved the old values.
        for values in self._tensors:
            torch.autograd.graph.increment_version(values)
