"""Takes the arguments of `paddle_hybrid.py resume`, but only loads the checkpoint, and writes to
OUT the seconds that the Trainer took for that. Runs in PaddleNLP's environment."""

import functools
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "interop"))
oracle = importlib.import_module("paddle_hybrid")
options = oracle.parse_arguments()
load = oracle.ElementwiseTrainer._wrap_model_and_load_sharded_checkpoint


def load_and_exit(trainer: object, checkpoint: str) -> None:
    oracle.dist.barrier()
    start = time.perf_counter()
    load(trainer, checkpoint)
    oracle.dist.barrier()
    if oracle.dist.get_rank() == 0:
        Path(options.paths[-1]).write_text(str(time.perf_counter() - start))
    oracle.dist.barrier()
    os._exit(0)


oracle.ElementwiseTrainer._wrap_model_and_load_sharded_checkpoint = load_and_exit
ranks, port = options.sharding, oracle.free_port(options.port)
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    oracle.run_children({"initial": functools.partial(oracle.write_initial_weights, options)})
    jobs = [functools.partial(oracle.run_rank, options, rank, ranks, port) for rank in range(ranks)]
    oracle.run_children({f"rank{rank}": job for rank, job in enumerate(jobs)})
