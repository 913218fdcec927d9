"""Time the converter, each time against a baseline in the same run.

Figures are medians, with the least and the most. Targets stand in brackets, and the exit status
is 1 when one is missed. docs/performance.md has the method.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import chart
import cluster
import copies
import derived
import harness
import in_job
import in_memory
import overlap
import peers
import saving
import scale

SUITES = {
    "copies": copies,
    "derived": derived,
    "in-job": in_job,
    "saving": saving,
    "in-memory": in_memory,
    "scale": scale,
    "cluster": cluster,
    "peers": peers,
    "overlap": overlap,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    add = parser.add_argument
    add("--suite", action="append", choices=SUITES, help="repeatable; default all")
    only = "run the cases whose names match; '^(?!.*PyTorch)' leaves out PyTorch's timings"
    add("--only", default="", metavar="REGEX", help=only)
    add("--size", type=float, default=4, metavar="GB", help="of synthetic states; default 4")
    add("--rounds", type=int, default=3, help="default 3")
    add("--cache", action="append", choices=chart.COLOURS, help="repeatable; default both")
    add("--scratch", type=Path, default=harness.PROGRAM.parent, help="a folder on the disk to time")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the suite 'copies'")
    options = parser.parse_args()
    if options.size <= 0 or options.rounds < 1:
        parser.error("--size and --rounds must be positive")
    if not options.scratch.is_dir():
        parser.error(f"{options.scratch} is not a folder")
    return options


def check_scratch(folder: Path, gigabytes: float, suites: list[str]) -> None:
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", folder], text=True).strip()
    if {"copies", "derived", "cluster", "peers"} & set(suites) and kind in ("tmpfs", "ramfs"):
        sys.exit(f"{folder} is in memory; give --scratch a folder on a disk")
    copies_held = 3.2 if "peers" in suites else 2.5  # ds_to_universal has a temporary one
    needed, free = copies_held * max(gigabytes, 3), shutil.disk_usage(folder).free / 1e9
    if free < needed:
        sys.exit(f"{folder} has {free:.1f} GB free, and this needs {needed:.1f}; see --help")
    print(f"{os.cpu_count()} cores, {kind}")


def main() -> int:
    options = parse_arguments()
    suites = options.suite or list(SUITES)
    check_scratch(options.scratch, options.size, suites)
    caches = options.cache or list(chart.COLOURS)
    for name in suites:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="bench-", dir=options.scratch.resolve()) as folder:
            settings = harness.Settings(
                options.size, options.rounds, caches, options.only, Path(folder)
            )
            ratios = SUITES[name].main(settings)
        if ratios and options.chart:
            options.chart.write_text(chart.draw(ratios))
    for miss in harness.missed:
        print(f"missed: {miss}")
    return 1 if harness.missed else 0


if __name__ == "__main__":
    sys.exit(main())
