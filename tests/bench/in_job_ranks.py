"""The gloo jobs of in_job.py:  python in_job_ranks.py FUNCTION RANKS JSON_ARGUMENTS"""

import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import harness
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers  # type: ignore[import-not-found]
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import reshard.torch

Llama = transformers.LlamaForCausalLM


def make_job(config: str) -> tuple[Any, Any]:
    """An FSDP2 Llama and its AdamW, after one step."""
    with torch.device("meta"):
        model = Llama(transformers.LlamaConfig.from_json_file(config))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    model.to_empty(device="cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.detach().to_local().uniform_()
        parameter.grad = parameter.detach()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def state_of(model: Any, optimizer: Any) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_state(config: str, path: str) -> None:
    dcp.save(state_of(*make_job(config)), checkpoint_id=path)


def counter(file: str, key: str) -> int:
    found = re.search(rf"^{key}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    assert found
    return int(found[1])


def measure(work: Callable[[], object], held_bytes: int) -> dict[str, float]:
    """The time of all ranks, what they read for each byte they hold, and the most that one grew."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, read = counter("status", "VmRSS"), counter("io", "rchar")
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    seconds = time.perf_counter() - start
    sums = torch.tensor([counter("io", "rchar") - read, held_bytes])
    growth = torch.tensor(1024 * (counter("status", "VmHWM") - resident))
    dist.all_reduce(sums)
    dist.all_reduce(growth, dist.ReduceOp.MAX)
    return {"seconds": seconds, "read": float(sums[0] / sums[1]), "memory": int(growth)}


def time_loads(config: str, ways: dict[str, str], caches: list[str], rounds: int) -> Any:
    """dcp.load is timed without get_state_dict and set_state_dict. Each way must fill in what the
    first did."""
    model, optimizer = make_job(config)
    state = state_of(model, optimizer)
    tensors = [parameter.detach().to_local() for parameter in model.parameters()]
    for own in optimizer.state.values():
        tensors += [own["exp_avg"].to_local(), own["exp_avg_sq"].to_local()]
    results: Any = {cache: {name: [] for name in ways} for cache in caches}
    sums = set()
    for cache in caches:
        for name in harness.in_turns(list(ways), rounds):
            if dist.get_rank() == 0:
                harness.set_cache(Path(ways[name]), cache)
            for tensor in tensors:
                tensor.zero_()
            work = partial(reshard.torch.load, ways[name], model, optimizer, drop="settings")
            if name == "dcp.load":
                work = partial(dcp.load, state, checkpoint_id=ways[name])
            results[cache][name].append(measure(work, sum(tensor.nbytes for tensor in tensors)))
            sums.add(tuple(float(tensor.sum()) for tensor in tensors))
    assert len(sums) == 1, "the loads differ"
    return results


def time_tensors(folder: str, counts: list[int], rounds: int) -> list[list[float]]:
    """Each load goes into an optimizer that has not stepped."""
    models = {}
    for count in counts:
        model = models[count] = torch.nn.Sequential(
            *(torch.nn.Linear(16, 16) for _ in range(count // 2))
        )
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = parameter.detach()
        optimizer.step()
        reshard.torch.save(f"{folder}/{count}-tensors", model, optimizer).result()
    seconds: dict[int, list[float]] = {count: [] for count in counts}
    for count in harness.in_turns(counts, rounds):
        optimizer = torch.optim.AdamW(models[count].parameters())
        work = partial(reshard.torch.load, f"{folder}/{count}-tensors", models[count], optimizer)
        seconds[count].append(measure(work, 1)["seconds"])
    return list(seconds.values())


def run_rank(rank: int, ranks: int, store: str, function: Callable[..., object]) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    result = function(**json.loads(sys.argv[3]))
    dist.barrier()
    if rank == 0:
        print(json.dumps(result), flush=True)


def main(function: Callable[..., object]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        ranks = int(sys.argv[2])
        arguments = (ranks, f"{scratch}/store", function)
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    main(globals()[sys.argv[1]])
