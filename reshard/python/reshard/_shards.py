"""Shards in a job's own memory, and the job's ranks, as reshard.h wants them."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass

from reshard._errors import UnsupportedError
from reshard._library import c_string

_MOST_AXES = 8

CopyFunction = ctypes.CFUNCTYPE(
    c_bool, c_void_p, c_uint64, c_uint64, c_uint64, c_void_p, c_uint64, c_uint64
)

# From the names that NumPy, PyTorch and Paddle share. For other types the library has the same.
_DTYPE_NAMES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
    "float8_e4m3fnuz": "fp8_e4m3fnuz",
    "float8_e5m2fnuz": "fp8_e5m2fnuz",
    "float8_e8m0fnu": "fp8_e8m0",
}
_LONG_DTYPE_NAMES = {short: name for name, short in _DTYPE_NAMES.items()}


def dtype_name(dtype: object) -> str:
    """The library's name for a dtype of NumPy, PyTorch or Paddle."""
    name = str(dtype).rpartition(".")[2]
    return _DTYPE_NAMES.get(name, name)


def long_dtype_name(name: str) -> str:
    return _LONG_DTYPE_NAMES.get(name, name)


@dataclass(frozen=True, slots=True)
class Shard:
    """A box of one slot of a tensor, or with `flat` a range of that box once flattened."""

    name: str
    slot: str
    dtype: str
    shape: Sequence[int]
    """Of the whole tensor."""
    start: Sequence[int]
    count: Sequence[int]
    address: int
    """Of its values in row-major order, in host memory that the caller keeps alive."""
    flat: range | None = None
    aliases: Sequence[str] = ()


class LocalShard(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("slot", c_char_p),
        ("dtype", c_char_p),
        ("ndim", c_int),
        ("shape", c_uint64 * _MOST_AXES),
        ("start", c_uint64 * _MOST_AXES),
        ("count", c_uint64 * _MOST_AXES),
        ("is_flat", c_bool),
        ("first", c_uint64),
        ("length", c_uint64),
        ("values", c_void_p),
        ("aliases", POINTER(c_char_p)),
        ("copy", CopyFunction),
    )


def declare(shards: Sequence[Shard]) -> "ctypes.Array[LocalShard]":
    """An array of rs_local_shard, which owns its strings."""
    array = (LocalShard * len(shards))()
    for declared, shard in zip(array, shards, strict=True):
        ndim = len(shard.shape)
        if ndim > _MOST_AXES:
            raise UnsupportedError(f"{shard.name!r} has {ndim} axes; the most is {_MOST_AXES}")
        declared.struct_size = ctypes.sizeof(LocalShard)
        declared.name = c_string(shard.name)
        declared.slot = c_string(shard.slot)
        declared.dtype = c_string(shard.dtype)
        declared.ndim = ndim
        declared.shape[:ndim] = shard.shape
        declared.start[:ndim] = shard.start
        declared.count[:ndim] = shard.count
        declared.values = shard.address
        if shard.aliases:
            declared.aliases = (c_char_p * (len(shard.aliases) + 1))(*map(c_string, shard.aliases))
        if shard.flat is not None:
            declared.is_flat = True
            declared.first, declared.length = shard.flat.start, len(shard.flat)
    return array


_SumFunction = ctypes.CFUNCTYPE(c_bool, c_void_p, POINTER(c_uint64), c_size_t)


class Job(ctypes.Structure):
    """An rs_job. `add_up` replaces 64-bit integers in a buffer by their sums over all ranks."""

    _fields_ = (("rank", c_int), ("ranks", c_int), ("sum", _SumFunction), ("state", c_void_p))

    def __init__(self, rank: int, ranks: int, add_up: Callable[[memoryview], None]) -> None:
        # What `add_up` raised, since an exception cannot pass through C.
        failures: list[BaseException] = []
        self.failures = failures
        self.add_up = add_up

        def add_up_for_c(_: object, values: "ctypes._Pointer[c_uint64]", count: int) -> bool:
            try:
                array = (c_uint64 * count).from_address(ctypes.addressof(values.contents))
                add_up(memoryview(array).cast("B"))
            except BaseException as failure:
                failures.append(failure)
            return not failures

        super().__init__(rank, ranks, _SumFunction(add_up_for_c), None)


def alone() -> Job:
    """A job of this process only."""
    return Job(0, 1, lambda _: None)
