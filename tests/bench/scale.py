"""Planning Llama-405B from sparse files that have real headers, and no tensor data."""

import json
import re
from dataclasses import dataclass
from statistics import median

import harness
from harness import MIB, PROGRAM, Settings, run, spread, verdict

DRIVER = PROGRAM.parent / "bin" / "bench.hollow"
LLAMA_405B = harness.llama(16384, 53248, 128256, 126, heads=128)
TARGET = "--to paddle --tp 4 --pp 9 --strategy v1"
TARGET_DEGREES = 2, 16  # it grows with the source, or its fixed cost would hide their growth
MOST_SECONDS = 20
MOST_MIB = 1024
MOST_GROWTH = 1.2  # of the time for each rank, from the fewer ranks to the more


@dataclass(frozen=True)
class Case:
    flags: str  # of `reshard synth`, but for the sharding degree
    cells: int
    degrees: tuple[int, int]


CASES = {
    "Paddle v2": Case("--to paddle --tp 8 --pp 16 --strategy v2", 128, (1, 8)),
    "ZeRO-3": Case("--to deepspeed --strategy stage3", 1, (102, 1024)),
}


def plan(name: str, case: Case, size: int, settings: Settings) -> float:
    """Returns the median seconds. `size` picks one of the two degrees."""
    degree = case.degrees[size]
    config = harness.write_config(settings.scratch, LLAMA_405B)
    run(DRIVER, config, settings.scratch / "hollow", *case.flags.split(), "--sharding", degree)
    source = (settings.scratch / "hollow.partial" / "new").rename(settings.scratch / "hollow")
    runs = []
    for _ in range(settings.rounds):
        harness.set_cache(source, "cold")  # reading sparse terabytes in would take hours
        command = "convert", source, settings.scratch / "target", "--dry-run", "--json"
        runs.append(run(PROGRAM, *command, *TARGET.split(), "--sharding", TARGET_DEGREES[size]))
    harness.remove(source)
    harness.remove(settings.scratch / "hollow.partial")
    seconds = [r.seconds for r in runs]
    peak = max(r.peak_bytes for r in runs) / MIB
    print(
        f"  {name:10} {case.cells * degree:5} ranks",
        f"{json.loads(runs[0].output)['bytes_read'] / 1e12:.2f} TB",
        f"{spread(seconds)} s {verdict(name, median(seconds) < MOST_SECONDS, f'{MOST_SECONDS} s')}",
        f"{peak:.0f} MiB {verdict(name, peak < MOST_MIB, f'{MOST_MIB} MiB')}",
        sep="  ",
        flush=True,
    )
    return median(seconds)


def main(settings: Settings) -> None:
    for name, case in CASES.items():
        if re.search(settings.only, name):
            few, many = (plan(name, case, size, settings) for size in (0, 1))
            ranks = case.degrees[1] / case.degrees[0]
            judged = verdict(name, many / few <= MOST_GROWTH * ranks, f"{MOST_GROWTH * ranks:.1f}")
            print(f"  {ranks:.0f} times the ranks take {many / few:.1f} times as long {judged}")
