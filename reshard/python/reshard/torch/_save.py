"""Saving a model and its optimizers in the background."""

import logging
import os
import threading
import weakref
from collections import Counter
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from reshard._errors import Error
from reshard._library import PathLike, path_text
from reshard._loading import together
from reshard._options import Option
from reshard._saving import write
from reshard._shards import Job, alone
from reshard.torch._snapshot import Snapshot
from reshard.torch._staging import StagingBuffer
from reshard.torch._state import Model

Report = dict[str, Any]

# A rank waits this long for another's disk. One that dies is noticed at once.
_TIMEOUT = timedelta(hours=2)
_SECONDS_BEFORE_WARNING = 60.0

_buffer = StagingBuffer()
# Held from a save's staging until it has ended, so that its thread alone has the buffer.
_under_way = threading.Lock()
_own_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_times_connected: Counter[str] = Counter()


def _start_afresh() -> None:
    """A forked process has neither its parent's saving thread nor its connections."""
    global _buffer, _under_way
    _buffer, _under_way = StagingBuffer(), threading.Lock()


os.register_at_fork(after_in_child=_start_afresh)


def wait_for_save() -> None:
    """Until this process's save has ended, its path still has the checkpoint before it."""
    with _under_way:
        pass


def _connect(group: Any) -> Any:
    """A script that saves on rank 0 alone, as with torch.save, would otherwise stop in silence."""
    _times_connected[group.group_name] += 1
    prefix = f"reshard-save-{_times_connected[group.group_name]}"
    store = dist.PrefixStore(prefix, group.get_group_store())
    message = "rank %d waits for the others: all %d ranks of the group must call reshard.torch.save"
    arguments = (message, group.rank(), group.size())
    timer = threading.Timer(
        _SECONDS_BEFORE_WARNING, logging.getLogger("reshard").warning, arguments
    )
    timer.start()
    try:
        return dist.ProcessGroupGloo(store, group.rank(), group.size(), _TIMEOUT)
    finally:
        timer.cancel()


def _own_job(group: Any) -> Job:
    """The same ranks on gloo connections of their own, so that a save's collectives cannot mix with
    the job's. PyTorch does not list that group, so destroy_process_group leaves it alone."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return alone()
    group = group or dist.group.WORLD
    if group not in _own_groups:
        _own_groups[group] = _connect(group)
    own = _own_groups[group]

    def add_up(buffer: memoryview) -> None:
        values = torch.frombuffer(buffer, dtype=torch.int64)
        sums = values.clone()  # which gloo's thread may hold a little longer
        own.allreduce([sums]).wait()
        values.copy_(sums)

    return Job(group.rank(), group.size(), add_up)


def _finish(
    future: "Future[Report]",
    path: str,
    snapshot: Snapshot | BaseException,
    job: Job,
    options: dict[str, Option],
) -> None:
    """The failure is logged too, since a script may end without looking at its future."""
    try:
        try:
            with together(job):
                if not isinstance(snapshot, Snapshot):
                    raise snapshot if isinstance(snapshot, Exception) else Error("interrupted")
            shards, run = snapshot.describe(job)
            report = write(path, shards, run, snapshot.files, job, options)
            report |= snapshot.report(path, report)
        finally:
            _under_way.release()
    except Exception as failure:
        logging.getLogger("reshard").error("saving %s failed: %s", path, failure)
        future.set_exception(failure)
    else:
        future.set_result(report)


def save(
    path: PathLike,
    model: Model,
    optimizer: Any = None,
    step: int | None = None,
    *,
    group: Any = None,
    force: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
) -> "Future[Report]":
    """Saves {"model": ..., "optimizer": ...}, as get_state_dict gives them, in a dcp folder.

    All ranks of `group` call it. It waits for the previous save, and returns once this rank's state
    is copied; the job may then change it. The future's result is a report, which comes when the
    folder is durable. If any rank fails, every rank's future raises, and `path` is as it was.
    A process does not exit before its save has ended. `model` and `optimizer` may be lists.
    `force` replaces a checkpoint at `path`; `threads` and `memory` are as for `reshard.convert`.
    """
    path = path_text(path)
    path = path if "://" in path or not path else os.path.join(os.getcwd(), path)
    options: dict[str, Option] = {"force": force, "threads": threads, "memory": memory}
    future: Future[Report] = Future()
    future.set_running_or_notify_cancel()
    job = _own_job(group)
    snapshot: Snapshot | BaseException
    _under_way.acquire()
    try:
        with torch.no_grad():
            snapshot = Snapshot(model, optimizer, step, _buffer)
    except BaseException as failure:  # of which the other ranks must hear
        snapshot = failure
    arguments = (future, path, snapshot, job, options)
    try:
        threading.Thread(target=_finish, args=arguments, name="reshard-save", daemon=False).start()
    except RuntimeError:  # the interpreter is shutting down, or has no more threads
        _finish(*arguments)
    if not isinstance(snapshot, Snapshot | Exception):
        raise snapshot
    return future
