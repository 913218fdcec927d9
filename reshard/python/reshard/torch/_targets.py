"""Declaring a rank's tensors as the shards that a load fills."""

from collections.abc import Callable, Sequence

import torch

from reshard._errors import UsageError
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
    """Keeps the tensors alive. Call `begin` before the load, and `end` after it."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: list[torch.Tensor] = []
        # Pairs of a tensor that is not plain rows in memory, and the one that stands in for it.
        self._stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._devices: set[torch.device] = set()

    def add_tensor(
        self, name: str, slot: str, tensor: torch.Tensor, aliases: Sequence[str] = ()
    ) -> None:
        if tensor.is_meta:
            raise UsageError(f"{name!r} is on the meta device; call to_empty on the model first")
        for values, start in boxes_of(tensor, name):
            if type(values) is not torch.Tensor or not values.is_contiguous():
                stand_in = torch.empty(values.shape, dtype=values.dtype, device=values.device)
                self._stand_ins.append((values, stand_in))
                values = stand_in
            self._tensors.append(values)
            dtype = dtype_name(values.dtype)
            shard = Shard(
                name,
                slot,
                dtype,
                tensor.shape,
                start,
                values.shape,
                values.data_ptr(),
                None,
                aliases,
            )
            self.add(shard, None if is_host_memory(values) else _copier(values))
            self._devices.add(values.device)

    def _synchronize(self) -> None:
        """The library's threads copy on the default stream, which may not be the job's."""
        for device in self._devices:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)

    def begin(self) -> None:
        self._synchronize()

    def end(self) -> None:
        self._synchronize()
        for values, stand_in in self._stand_ins:
            values.copy_(stand_in)
        # As after any change in place, autograd must refuse a graph that saved the old values.
        for values in self._tensors:
            torch.autograd.graph.increment_version(values)
