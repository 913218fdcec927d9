"""Runs a function as a gloo job. The ranks are forked, since importing PyTorch is slow."""

import json
import os
import signal
import tempfile
import traceback
from pathlib import Path

# Read when torch is imported. The portable kernels round alike at every position in a buffer.
os.environ.update(OMP_NUM_THREADS="1", ATEN_CPU_CAPABILITY="default", GLOO_SOCKET_IFNAME="lo")

import torch.distributed as dist

TIMEOUT_SECONDS = 600


def run_rank(function, rank, ranks, folder):
    signal.alarm(TIMEOUT_SECONDS)
    if ranks:
        dist.init_process_group(
            "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks
        )
    (folder / f"{rank}.json").write_text(json.dumps(function()))
    if ranks:
        dist.barrier()


def on_ranks(ranks, function):
    """What `function` returns on each rank. With 0 ranks, it runs without a process group."""
    with tempfile.TemporaryDirectory() as name:
        folder, children = Path(name), {}
        for rank in range(max(ranks, 1)):
            if pid := os.fork():
                children[pid] = rank
                continue
            try:
                run_rank(function, rank, ranks, folder)
            except BaseException:
                (folder / f"{rank}.error").write_text(traceback.format_exc())
                os._exit(1)
            os._exit(0)
        while children:
            pid, status = os.wait()
            rank = children.pop(pid, None)
            if status and rank is not None:
                for other in children:
                    os.kill(other, signal.SIGKILL)
                    os.waitpid(other, 0)
                errors = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
                raise RuntimeError(f"rank {rank} ended with status {status}\n{errors}")
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(max(ranks, 1))]
