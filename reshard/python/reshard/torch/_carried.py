"""The entries that a checkpoint has beside its tensors, such as a scheduler's. The library gives
torch.save's bytes of the small ones of a DCP folder."""

import io
import pickle
from typing import Any

import torch

from reshard._errors import UnsupportedError
from reshard._loading import Source
from reshard.torch._state import boxes_of


def carried_value(source: Source, key: str) -> Any:
    """Raises KeyError unless the library gives that entry."""
    others = source.tree.get("others", {})
    archive = others[others[key].get("same_as", key)]["archive"]
    try:
        return torch.load(io.BytesIO(bytes.fromhex(archive)), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UnsupportedError(
            f"{key!r} of {source.path} would run code as it is loaded. If you trust it, load that "
            "entry with PyTorch's own reader"
        ) from error


def set_tensor(tensor: torch.Tensor, key: str, value: Any) -> None:
    """Gives each of this rank's boxes its part of a whole tensor, or one number."""
    for own, start in boxes_of(tensor, key):
        if not isinstance(value, torch.Tensor):
            own.fill_(value)
            continue
        own.copy_(
            value[tuple(slice(at, at + size) for at, size in zip(start, own.shape, strict=True))]
        )


def extra_state(source: Source, name: str) -> Any:
    """What a module's get_extra_state gave. DCP has an entry for each value of nested dicts."""
    others = source.tree.get("others", {})
    root = source.tree.get("model", "") + name
    if root in others:
        return carried_value(source, root)
    state: dict[str, Any] = {}
    for key in (key for key in others if key.startswith(root + ".")):
        path = others[key]["path"]["__tuple__"]
        if name not in path or not all(isinstance(part, str) for part in path):
            raise KeyError(key)
        inner = state
        for part in path[path.index(name) + 1 : -1]:
            inner = inner.setdefault(part, {})
        inner[path[-1]] = carried_value(source, key)
    if not state:
        raise KeyError(root)
    return state
