"""Time conversions of a synthetic Llama against plain copies of the same files.

Each round runs the copies and the conversions in turn, so that a slow spell of the disk hits
all of them. Every run starts with its source out of the page cache and ends with its output on
the disk. The exit status is 1 when a target is missed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
PROGRAM = os.environ.get("RESHARD", str(BUILD / "reshard"))
MIB = 2**20
BYTES_PER_PARAMETER = 12  # master and two moments; the sharded variant omits bf16 weights

Config = dict[str, str | int]


def llama(hidden: int, ffn: int, vocab: int, layers: int) -> Config:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "num_hidden_layers": layers,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    }


def model_of_size(gigabytes: float) -> Config:
    """The tensor shapes of a 1B model, as many layers as fit; narrower below 2 GB."""
    hidden = 2048 if gigabytes >= 2 else 512
    ffn, vocab = hidden * 11 // 4, hidden * 12
    layer = hidden * (hidden * 5 // 2 + 3 * ffn)
    spare = gigabytes * 1e9 / BYTES_PER_PARAMETER - 2 * vocab * hidden
    return llama(hidden, ffn, vocab, max(1, round(spare / layer)))


def model_with_512_mib_tensor(_gigabytes: float) -> Config:
    return llama(2048, 1024, 65536, 1) | {"tie_word_embeddings": True}


@dataclass(frozen=True)
class Case:
    source: str  # flags of `reshard synth`
    target: str  # flags of `reshard convert`
    least_ratio: float | None = 0.8
    most_mib: int = 320
    model: Callable[[float], Config] = model_of_size


CASES = {
    "v1-to-v2": Case("--sharding 4 --strategy v1", "--strategy v2"),
    "tp2-to-tp4": Case("--tp 2 --sharding 2 --strategy v1", "--tp 4"),
    "to-safetensors": Case("--sharding 4 --strategy v1", "--to safetensors", least_ratio=None),
    "to-hdf5": Case("--sharding 4 --strategy v1", "--to hdf5", least_ratio=0.6),
    "from-hdf5": Case("--to hdf5", "--to paddle --sharding 4", least_ratio=0.6),
    "to-hdf5-compressed": Case("--sharding 4", "--to hdf5 --compress", least_ratio=None),
    "memory-32M": Case(
        "--sharding 2 --strategy v2",
        "--to safetensors --memory 32M",
        least_ratio=None,
        most_mib=64,
        model=model_with_512_mib_tensor,
    ),
}


@dataclass
class Measurements:
    rates: list[float] = field(default_factory=list)  # bytes written per second, one to a round
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.rates)

    def __str__(self) -> str:
        least, most = min(self.rates) / 1e9, max(self.rates) / 1e9
        return f"{self.median / 1e9:5.2f} GB/s ({least:.2f} to {most:.2f})"


def files_of(path: Path) -> list[Path]:
    return sorted(path.iterdir()) if path.is_dir() else [path]


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def sync_and_evict(path: Path) -> None:
    for file in files_of(path):
        with file.open("rb") as handle:
            os.fsync(handle.fileno())
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(*command: str | Path) -> int:
    """Returns the peak resident memory in bytes."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read().decode()}")
    return usage.ru_maxrss * 1024


def copy_with_cp(source: Path, target: Path) -> int:
    # A reflink would move no data.
    peak = run("cp", "-r", "--reflink=never", source, target)
    return max(peak, run("sync", *files_of(target)))


def copy_with_dd(source: Path, target: Path) -> int:
    target.mkdir()
    flags = "bs=16M", "iflag=direct", "oflag=direct", "conv=fsync"
    return max(run("dd", f"if={f}", f"of={target / f.name}", *flags) for f in files_of(source))


def measure(into: Measurements, copy: Callable[[Path, Path], int], source: Path) -> None:
    target = source.with_name("target")
    sync_and_evict(source)
    start = time.perf_counter()
    peak = copy(source, target)
    into.rates.append(size_of(target) / (time.perf_counter() - start))
    into.peak_bytes = max(into.peak_bytes, peak)
    if target.is_dir():
        shutil.rmtree(target)
    else:
        target.unlink()
    os.sync()  # freeing the blocks is no part of the next run


def run_case(case: Case, scratch: Path, gigabytes: float, rounds: int) -> dict[str, Measurements]:
    def convert(source: Path, target: Path) -> int:
        return run(PROGRAM, "convert", source, target, *case.target.split())

    config, source = scratch / "config.json", scratch / "source"
    config.write_text(json.dumps(case.model(gigabytes)))
    run(PROGRAM, "synth", config, source, "--to", "paddle", *case.source.split())
    print(f"  {size_of(source) / 1e9:.2f} GB, from {case.source}, with {case.target}", flush=True)
    copies = [("cp", copy_with_cp), ("dd", copy_with_dd), ("reshard", convert)]
    results = {name: Measurements() for name, _ in copies}
    for number in range(rounds):
        first = number % len(copies)
        for name, copy in copies[first:] + copies[:first]:
            measure(results[name], copy, source)
    convert(source, scratch / "checked")
    run(PROGRAM, "diff", source, scratch / "checked")
    return results


def verdict(met: bool, target: str) -> str:
    return f"(target {target}: {'met' if met else 'MISSED'})"


def report(case: Case, results: dict[str, Measurements]) -> bool:
    """Returns whether the targets were met."""
    for name, measurements in results.items():
        print(f"  {name:8} {measurements}")
    baseline = max(["cp", "dd"], key=lambda name: results[name].median)
    ratio = results["reshard"].median / results[baseline].median
    peak = results["reshard"].peak_bytes / MIB
    fast, small = ratio >= (case.least_ratio or 0), peak <= case.most_mib
    speed_verdict = verdict(fast, f"{case.least_ratio}") if case.least_ratio else "(no target)"
    print(f"  ratio    {ratio:5.2f} of {baseline} {speed_verdict}")
    print(f"  peak RSS {peak:5.0f} MiB {verdict(small, f'{case.most_mib} MiB')}\n", flush=True)
    return fast and small


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--size", type=float, default=4, metavar="GB", help="default 4")
    parser.add_argument("--rounds", type=int, default=5, help="default 5")
    parser.add_argument("--case", action="append", choices=CASES, help="repeatable; default all")
    parser.add_argument("--scratch", type=Path, default=BUILD, help="a folder on the disk to time")
    options = parser.parse_args()
    if options.size <= 0 or options.rounds < 1:
        parser.error("--size and --rounds must be positive")
    if not options.scratch.is_dir():
        parser.error(f"{options.scratch} is not a folder")
    return options


def check_scratch(folder: Path, gigabytes: float) -> None:
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", folder], text=True).strip()
    if kind in ("tmpfs", "ramfs"):
        sys.exit(f"{folder} is in memory; give --scratch a folder on a disk")
    needed, free = 2.5 * max(gigabytes, 2), shutil.disk_usage(folder).free / 1e9
    if free < needed:
        sys.exit(f"{folder} has {free:.1f} GB free, and this needs {needed:.1f}; see --help")
    print(f"{os.cpu_count()} cores, {kind}. Bytes written per second: median (least to most).\n")


def main() -> int:
    options = parse_arguments()
    check_scratch(options.scratch, options.size)
    met = []
    for name in options.case or CASES:
        print(name, flush=True)
        with tempfile.TemporaryDirectory(prefix="bench-", dir=options.scratch) as scratch:
            results = run_case(CASES[name], Path(scratch), options.size, options.rounds)
        met.append(report(CASES[name], results))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
