"""Loading inside a PyTorch job, beside dcp.load. The state has 1 GB, or --size if that is less."""

import json
import os
import re
import shutil
import statistics
from pathlib import Path
from typing import Any

import harness
from harness import MIB, PROGRAM, ROOT, Settings, spread, verdict

MOST_READ = 1.1  # times the bytes that the ranks hold
MOST_MEMORY = 256 * MIB
TENSORS = (2_000, 20_000)
MOST_GROWTH = 12.5  # of the time, for ten times the tensors

# reshard writes these from the job's own save, so they have its checksums.
OTHER_SOURCES = {
    "ZeRO-3": ["--to", "deepspeed", "--sharding", 2, "--strategy", "stage3"],
    "Paddle, TP 2": ["--to", "paddle", "--tp", 2, "--sharding", 1],
}


def install_package(folder: Path) -> None:
    """Lets the jobs import the package, over the library of this build."""
    shutil.copytree(ROOT / "reshard/python/reshard", folder / "reshard")
    harness.run("cmake", "--install", PROGRAM.parent, "--prefix", folder, "--component", "wheel")
    os.environ["PYTHONPATH"] = str(folder)


def run_job(function: str, ranks: int, **arguments: object) -> Any:
    """What a function of in_job_ranks.py returns on rank 0."""
    script = Path(__file__).with_name("in_job_ranks.py")
    words = json.dumps(arguments, default=str)
    output = harness.run(harness.python_of("torch"), script, function, ranks, words).output
    return json.loads(output.splitlines()[-1])


def time_loads(settings: Settings) -> None:
    folder = settings.scratch
    config = harness.write_config(folder, harness.model_of_size(min(settings.gigabytes, 1)))
    run_job("save_state", 2, config=config, path=folder / "dcp")
    ways = {"dcp.load": folder / "dcp", "DCP": folder / "dcp"}
    for number, (name, flags) in enumerate(OTHER_SOURCES.items()):
        ways[name] = folder / str(number)
        harness.run(PROGRAM, "convert", folder / "dcp", ways[name], "--config", config, *flags)
    results = run_job(
        "time_loads", 3, config=config, ways=ways, caches=settings.caches, rounds=settings.rounds
    )
    print(f"Loading {harness.size_of(folder / 'dcp') / 1e9:.2f} GB from 2 ranks into 3 of FSDP2")
    for cache in settings.caches:
        baseline = statistics.median(run["seconds"] for run in results[cache]["dcp.load"])
        for name, runs in results[cache].items():
            case = f"load {name}, {cache}"
            seconds = [run["seconds"] for run in runs]
            ratio = statistics.median(seconds) / baseline
            read, memory = (max(run[key] for run in runs) for key in ("read", "memory"))
            line = f"  {name + ', ' + cache:20}{spread(seconds)} s, {ratio:.2f} of dcp.load's"
            line += f"; read {read:.2f} times; {memory / MIB:3.0f} MiB more"
            if name != "dcp.load":
                line += " " + verdict(case, read <= MOST_READ, f"read {MOST_READ}")
                line += verdict(case, memory <= MOST_MEMORY, f"{MOST_MEMORY // MIB} MiB")
            if name == "DCP":
                line += verdict(case, ratio < 1, "faster")
            print(line, flush=True)
    for path in set(ways.values()):
        harness.remove(path)


def time_growth(settings: Settings) -> None:
    few, many = run_job(
        "time_tensors", 1, folder=settings.scratch, counts=TENSORS, rounds=settings.rounds
    )
    growth = statistics.median(many) / statistics.median(few)
    print(f"Loading {TENSORS[0]:,} parameters with AdamW's state: {spread(few)} s")
    print(
        f"  and {TENSORS[1]:,}: {spread(many)} s, {growth:.1f} times as long",
        verdict("load many tensors", growth <= MOST_GROWTH, f"at most {MOST_GROWTH}"),
        flush=True,
    )


CASES = {"load": time_loads, "load many tensors": time_growth}


def main(settings: Settings) -> None:
    install_package(settings.scratch / "site")
    for name, case in CASES.items():
        if re.search(settings.only, name):
            case(settings)
