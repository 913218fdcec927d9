"""Conversions with the disk out of the way, against memcpy. in_memory.c has the method."""

import re
from dataclasses import dataclass
from statistics import median

import harness
from harness import PROGRAM, Settings, run, spread, verdict

DRIVER = PROGRAM.parent / "bin" / "bench.in_memory"
MOST_GIGABYTES = 2
COPYING = {
    "v1 to v2": "--strategy v2",
    "TP 2 to 4": "--tp 4",
    "TP 2 to 1": "--tp 1",
    "PP 1 to 2": "--pp 2",
}
CASES = COPYING | {"transposing": "--to safetensors"}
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
        print(*words, sep="  ", flush=True)


def main(settings: Settings) -> None:
    source, target = settings.scratch / "source", settings.scratch / "target"
    model = harness.model_of_size(min(settings.gigabytes, MOST_GIGABYTES))
    config = harness.write_config(settings.scratch, model)
    run(PROGRAM, "synth", config, source, "--to", "paddle", "--tp", 2, "--sharding", 2)
    gigabytes = harness.size_of(source) / 1e9
    for name in (name for name in CASES if re.search(settings.only, name)):
        turns = []
        for _ in range(settings.rounds):
            for line in run(DRIVER, source, target, *CASES[name].split()).output.splitlines():
                rates = (gigabytes / float(seconds) for seconds in line.split())
                turns.append(dict(zip(COLUMNS, rates, strict=True)))
            harness.remove(target)
        report(name, turns)
    harness.remove(source)
