"""Saving from a PyTorch job, beside dcp.async_save. The state has 1 GB, or --size if less."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

import harness
import in_job
from harness import MIB, Settings, spread, verdict

RANKS = 2
MOST_DURABLE = 0.67  # of dcp.async_save's time
LEAST_RATE = 0.9  # of bare I/O's, which will do where the disk forbids the above
SAVES = 100
MOST_GROWTH = 16 * MIB  # from the tenth save to the last


def run_job(function: str, ranks: int, **arguments: object) -> Any:
    """What a function of saving_ranks.py returns on rank 0."""
    script = Path(__file__).with_name("saving_ranks.py")
    words = json.dumps(arguments, default=str)
    output = harness.run(harness.python_of("torch"), script, function, ranks, words).output
    return json.loads(output.splitlines()[-1])


def config_of(settings: Settings) -> Path:
    return harness.write_config(settings.scratch, harness.model_of_size(min(settings.gigabytes, 1)))


def time_saves(settings: Settings) -> None:
    results = run_job(
        "time_saves",
        RANKS,
        config=config_of(settings),
        path=settings.scratch / "saved",
        rounds=settings.rounds,
    )
    print(f"Saving {results.pop('bytes') / 1e9:.2f} GB from {RANKS} ranks of FSDP2")
    for name, runs in results.items():
        line = f"  {name:16}durable after {spread([run['durable'] for run in runs])} s"
        if name != "bare I/O":
            line += f"; blocks {spread([run['blocked'] for run in runs])} s"
            line += f", and {runs[0]['blocked']:.2f} s the first time"
        print(line)

    def ratio(key: str, baseline: str) -> float:
        ours, theirs = ([run[key] for run in results[name]] for name in ("save", baseline))
        return float(statistics.median(ours) / statistics.median(theirs))

    blocked, durable = ratio("blocked", "dcp.async_save"), ratio("durable", "dcp.async_save")
    rate = 1 / ratio("durable", "bare I/O")
    print(f"  blocks for {blocked:.2f} of its time", verdict("save", blocked <= 1, "at most 1"))
    is_met = durable <= MOST_DURABLE or rate >= LEAST_RATE
    print(
        f"  durable in {durable:.2f} of its time, at {rate:.2f} of bare I/O's rate",
        verdict("save", is_met, f"at most {MOST_DURABLE}, or at least {LEAST_RATE}"),
        flush=True,
    )


def watch_memory(settings: Settings) -> None:
    path = settings.scratch / "saved"
    held = run_job("save_often", RANKS, config=config_of(settings), path=path, saves=SAVES)
    harness.remove(path)
    first, tenth, most = held[0] / MIB, held[9] / MIB, max(held[9:]) / MIB
    print(
        f"The largest rank holds {first:.0f} MiB after one save, {tenth:.0f} after 10, and at most "
        f"{most:.0f} up to {SAVES}",
        verdict("100 saves", most - tenth <= MOST_GROWTH / MIB, "flat"),
        flush=True,
    )


CASES = {"save": time_saves, "memory": watch_memory}


def main(settings: Settings) -> None:
    in_job.install_package(settings.scratch / "site")
    for name, case in CASES.items():
        if re.search(settings.only, name):
            case(settings)
