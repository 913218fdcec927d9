"""The gloo jobs of saving.py:  python saving_ranks.py FUNCTION RANKS JSON_ARGUMENTS"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import in_job_ranks  # isort: skip (it sets PyTorch's threads)

import harness
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import reshard.torch


def most_of_ranks(values: list[float]) -> list[float]:
    most = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return list(most.tolist())


def measure(begin: Callable[[], Any]) -> dict[str, float]:
    dist.barrier()
    start = time.perf_counter()
    future = begin()
    blocked = time.perf_counter() - start
    if future is not None:
        future.result()
    blocked, durable = most_of_ranks([blocked, time.perf_counter() - start])
    return {"blocked": blocked, "durable": durable}


def time_saves(config: str, path: str, rounds: int) -> Any:
    """dcp.async_save is timed without get_state_dict. It syncs its files, as the others do."""
    model, optimizer = in_job_ranks.make_job(config)
    state = in_job_ranks.state_of(model, optimizer)
    size = 3 * sum(parameter.nbytes for parameter in model.parameters())

    def write_bare() -> None:
        if dist.get_rank() == 0:
            harness.run(harness.BARE_IO, path, size, 0)
            harness.run("sync", path)

    ways: dict[str, Callable[[], Any]] = {
        "dcp.async_save": lambda: dcp.async_save(state, checkpoint_id=path),
        "save": lambda: reshard.torch.save(path, model, optimizer, step=1),
        "bare I/O": write_bare,
    }
    results: Any = {name: [] for name in ways}
    for name in harness.in_turns(list(ways), rounds):
        results[name].append(measure(ways[name]))
        if dist.get_rank() == 0:
            harness.remove(Path(path))
    return results | {"bytes": size}


def save_often(config: str, path: str, saves: int) -> list[float]:
    """The most that a rank holds in memory after each save."""
    model, optimizer = in_job_ranks.make_job(config)
    held: list[float] = []
    for step in range(saves):
        reshard.torch.save(path, model, optimizer, step=step, force=True).result()
        held.append(1024 * in_job_ranks.counter("status", "VmRSS"))
    return most_of_ranks(held)


if __name__ == "__main__":
    in_job_ranks.main(globals()[sys.argv[1]])
