"""Conversions with the disk out of the way, against memcpy. in_memory.c has the method."""

import re
from collections import defaultdict
from statistics import median

import harness
from harness import PROGRAM, Settings, run, spread, verdict

DRIVER = PROGRAM.parent / "bin" / "bench.in_memory"
MOST_GIGABYTES = 2
LEAST_OF_MEMCPY = 0.5
LEAST_SPEED_UP = 1.7
COPYING = {"v1 to v2": "--strategy v2", "TP 2 to 4": "--tp 4", "PP 1 to 2": "--pp 2"}
CASES = COPYING | {"transposing": "--to safetensors"}


def main(settings: Settings) -> None:
    source, target = settings.scratch / "source", settings.scratch / "target"
    model = harness.model_of_size(min(settings.gigabytes, MOST_GIGABYTES))
    config = harness.write_config(settings.scratch, model)
    run(PROGRAM, "synth", config, source, "--to", "paddle", "--tp", 2, "--sharding", 2)
    gigabytes = harness.size_of(source) / 1e9
    names = [name for name in CASES if re.search(settings.only, name)]
    rates: dict[tuple[str, int], list[float]] = defaultdict(list)
    for name in names:
        for _ in range(settings.rounds):
            for turn in run(DRIVER, source, target, *CASES[name].split()).output.splitlines():
                for threads, seconds in enumerate(turn.split()):  # 0 stands for memcpy
                    rates[name, threads].append(gigabytes / float(seconds))
            harness.remove(target)
        memcpy, one, two = (median(rates[name, threads]) for threads in range(3))
        print(f"  {name:12} memcpy {spread(rates[name, 0])} GB/s")
        for threads, ratio, least, of in (
            (1, one / memcpy, LEAST_OF_MEMCPY, "memcpy"),
            (2, two / one, LEAST_SPEED_UP, "one thread"),
        ):
            judged = verdict(name, ratio >= least, f"{least} of {of}") if name in COPYING else ""
            rate = spread(rates[name, threads])
            print(f"{threads:13} thread(s) {rate} GB/s  {ratio:.2f} of {of}  {judged}", flush=True)
    harness.remove(source)
