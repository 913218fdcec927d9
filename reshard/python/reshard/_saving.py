"""rs_save_begin and rs_save_wait, for any framework."""

import ctypes
import json
import pickle
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint64, c_void_p
from typing import Any, TypeVar

from reshard._errors import Error
from reshard._library import Failure, PathLike, c_string, call, library
from reshard._loading import together
from reshard._options import Option, c_options
from reshard._shards import Job, LocalShard, Shard, declare

T = TypeVar("T")


class _File(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("bytes", c_char_p), ("size", c_uint64))


class _Contents(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("shards", POINTER(LocalShard)),
        ("shard_count", c_size_t),
        ("config", c_char_p),
        ("dialect", c_char_p),
        ("run", c_char_p),
        ("files", POINTER(_File)),
        ("file_count", c_size_t),
        ("before", c_void_p),
        ("after", c_void_p),
        ("state", c_void_p),
    )


library.rs_save_begin.argtypes = [POINTER(c_void_p), c_char_p, *[c_void_p] * 3, POINTER(Failure)]
library.rs_save_wait.argtypes = [POINTER(c_void_p), c_void_p, POINTER(Failure)]


def gather(job: Job, own: T) -> list[T]:
    """Collective. Gives each rank's value."""
    pickled = pickle.dumps(own)
    sizes = (c_uint64 * job.ranks)()
    sizes[job.rank] = (len(pickled) + 7) // 8 * 8
    job.add_up(memoryview(sizes).cast("B"))
    starts = [sum(sizes[:rank]) for rank in range(job.ranks)]
    buffer = memoryview(bytearray(sum(sizes)))
    buffer[starts[job.rank] :][: len(pickled)] = pickled
    job.add_up(buffer)
    return [pickle.loads(buffer[start:]) for start in starts]


def write(
    path: PathLike,
    shards: Sequence[Shard],
    run: Mapping[str, Any],
    files: Mapping[str, bytes],
    job: Job,
    options: Mapping[str, Option],
) -> dict[str, Any]:
    """Collective. Returns the report once the checkpoint is durable, and meanwhile holds the GIL
    only for the job's sums."""
    save, report = c_void_p(), c_void_p()
    with ExitStack() as stack:
        with together(job):
            destination = c_string(path)
            settings = stack.enter_context(c_options("convert", options))
            listed = [_File(c_string(name), data, len(data)) for name, data in files.items()]
            contents = _Contents(
                struct_size=ctypes.sizeof(_Contents),
                shards=declare(shards),
                shard_count=len(shards),
                run=json.dumps(run).encode(),
                files=(_File * len(listed))(*listed),
                file_count=len(listed),
            )
        try:
            call(library.rs_save_begin, save, destination, byref(contents), byref(job), settings)
            call(library.rs_save_wait, report, save)
        except Error as error:
            raise error from job.failures[0] if job.failures else None
    try:
        return dict(json.loads(library.rs_report_json(report)))
    finally:
        library.rs_report_free(report)
