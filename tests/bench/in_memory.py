"""Conversions with the disk out of the way, against memcpy. in_memory.c has the method."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import copies
import harness
from harness import PROGRAM, Settings, run, spread, verdict

DRIVER = PROGRAM.parent / "bin" / "bench.in_memory"
MOST_GIGABYTES = 2  # the driver holds the source twice, and a conversion's buffers do not grow
# Cases of copies.py, by name.
COPYING = {"v1 to v2", "v2 to v1", "TP 2 to 4", "TP 2 to 1", "PP 1 to 2", "ZeRO-3 to ZeRO-2"}
CASES = COPYING | {"transposing"}
LEAST_TRANSPOSING = 0.3  # of memcpy, on one thread
COLUMNS = "memcpy", "one thread", "two threads", "instant disk"  # of the driver's output


@dataclass(frozen=True)
class Comparison:
    column: str
    baseline: str
    least_ratio: float  # for a copying conversion


COMPARISONS = [
    Comparison("one thread", "memcpy", 0.5),
    Comparison("two threads", "one thread", 1.7),
    Comparison("instant disk", "memcpy", 0.5),
]


def report(name: str, turns: list[dict[str, float]]) -> None:
    """Takes the rates of each turn. A ratio is taken within a turn, since the machine drifts."""
    print(f"  {name}: memcpy {spread([turn['memcpy'] for turn in turns])} GB/s")
    for c in COMPARISONS:
        ratios = [turn[c.column] / turn[c.baseline] for turn in turns]
        words = [f"    {c.column:12} {spread([turn[c.column] for turn in turns])} GB/s"]
        words.append(f"{spread(ratios)} of {c.baseline}")
        if name in COPYING:
            is_met = median(ratios) >= c.least_ratio
            words.append(verdict(name, is_met, f"{c.least_ratio} of {c.baseline}"))
        elif c.column == "one thread":
            is_met = median(ratios) >= LEAST_TRANSPOSING
            words.append(verdict(name, is_met, f"{LEAST_TRANSPOSING} of {c.baseline}"))
        print(*words, sep="  ", flush=True)


def measure(source: Path, flags: str, settings: Settings) -> list[dict[str, float]]:
    target = settings.scratch / "target"
    gigabytes = harness.size_of(source) / 1e9
    turns = []
    for _ in range(settings.rounds):
        for line in run(DRIVER, source, target, *flags.split()).output.splitlines():
            rates = (gigabytes / float(seconds) for seconds in line.split())
            turns.append(dict(zip(COLUMNS, rates, strict=True)))
        harness.remove(target)
    return turns


def main(settings: Settings) -> None:
    source = settings.scratch / "source"
    capped = replace(settings, gigabytes=min(settings.gigabytes, MOST_GIGABYTES))
    for cases in copies.each_source(source, capped, among=CASES):
        for name, case in cases.items():
            report(name, measure(source, case.flags, settings))
