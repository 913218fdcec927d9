"""Reading tensors into NumPy arrays."""

import json
import operator
import weakref
from collections.abc import Callable
from ctypes import c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, SupportsIndex

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from reshard._errors import UsageError
from reshard._library import PathLike, TensorInfo, c_string, call, library
from reshard._options import Option, c_options

Index = SupportsIndex | slice | tuple[SupportsIndex | slice, ...]

# For the other types, NumPy has the same names as the library.
_DTYPES: dict[str, type[np.generic]] = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "fp32": np.float32,
    "fp64": np.float64,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "fp8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "fp8_e8m0": ml_dtypes.float8_e8m0fnu,
}


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(_DTYPES.get(name, name))


@dataclass(frozen=True)
class Tensor:
    """A parameter, named and shaped as Hugging Face does it."""

    shape: tuple[int, ...]
    slots: dict[str, np.dtype[Any]]
    aliases: tuple[str, ...]


def _axis_range(part: SupportsIndex | slice, size: int) -> range:
    if isinstance(part, slice):
        if part.step not in (None, 1):
            raise UsageError(f"{part} has a step; read the range, and then take every nth")
        return range(size)[part]
    if isinstance(part, bool) or not hasattr(part, "__index__"):
        raise UsageError(f"an index has an integer or a slice for each axis, and no {part!r}")
    if not -size <= operator.index(part) < size:
        raise IndexError(f"index {part} is not on an axis of size {size}")
    first = operator.index(part) % size
    return range(first, first + 1)


class Handle:
    """An rs_checkpoint. A read keeps it alive, even if another thread closes the Checkpoint."""

    def __init__(self, path: PathLike, options: c_void_p) -> None:
        self._as_parameter_ = pointer = c_void_p()
        call(library.rs_checkpoint_open, pointer, c_string(path), options)
        free: Callable[[c_void_p], None] = library.rs_checkpoint_free
        weakref.finalize(self, free, pointer).atexit = False

    def report(self) -> dict[str, Any]:
        return dict(json.loads(library.rs_report_json(library.rs_checkpoint_report(self))))


def _check_out(out: NDArray[Any], shape: list[int], dtype: np.dtype[Any], what: str) -> None:
    if not isinstance(out, np.ndarray):
        raise UsageError(f"`out` must be a NumPy array, not a {type(out).__name__}")
    if list(out.shape) != shape or out.dtype != dtype:
        raise UsageError(
            f"that part of {what} is {dtype} of shape {shape}, but `out` is {out.dtype} of shape "
            f"{list(out.shape)}"
        )
    if not out.flags.writeable:
        raise UsageError("`out` is read-only")


class Checkpoint:
    """An open checkpoint of any format and topology. Threads may share it."""

    info: dict[str, Any]
    """The report of `inspect`: "format", "topology", "run", "notes" and more."""
    tensors: dict[str, Tensor]

    def __init__(self, path: PathLike, **options: Option) -> None:
        with c_options("verify", options) as settings:
            handle = Handle(path, settings)
        self._handle: Handle | None = handle
        self.info = handle.report()
        self.tensors = {
            entry["name"]: Tensor(
                tuple(entry["shape"]),
                {slot: numpy_dtype(name) for slot, name in entry["slots"].items()},
                tuple(entry["aliases"]),
            )
            for entry in self.info.pop("tensors")
        }

    def read(
        self, name: str, slot: str = "weight", index: Index = (), *, out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """One slot of a parameter, or what `index` picks of it. Only that is read from disk.

        `out` is an array of the result's shape and dtype, which is filled and returned.
        """
        handle = self._handle
        if handle is None:
            raise UsageError("the checkpoint is closed; open it again")
        tensor = (handle, c_string(name), c_string(slot))
        info = TensorInfo()
        call(library.rs_checkpoint_find, info, *tensor)
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > info.ndim:
            raise IndexError(f"{len(parts)} indices for the {info.ndim} axes of {name!r}")
        parts += (slice(None),) * (info.ndim - len(parts))
        ranges = list(map(_axis_range, parts, info.shape))
        shape = [len(r) for r, part in zip(ranges, parts, strict=True) if isinstance(part, slice)]
        dtype = numpy_dtype(info.dtype.decode())
        if out is not None:
            _check_out(out, shape, dtype, f"the {slot} of {name!r}")
        values = out if out is not None and out.flags.c_contiguous else np.empty(shape, dtype)
        start = (c_uint64 * info.ndim)(*(r.start for r in ranges))
        count = (c_uint64 * info.ndim)(*map(len, ranges))
        call(library.rs_checkpoint_read, values.ctypes.data, values.nbytes, *tensor, start, count)
        if out is None or out is values:
            return values
        out[...] = values
        return out

    def close(self) -> None:
        self._handle = None

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(path: PathLike, **options: Option) -> Checkpoint:
    """Reads a checkpoint's headers. Takes the options of `verify`."""
    return Checkpoint(path, **options)
