"""What the benchmarks share: models, timed processes and verdicts."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("RESHARD", ROOT / "build" / "reshard"))
BARE_IO = PROGRAM.parent / "bin" / "bench.bare_io"
MIB = 2**20
BYTES_PER_PARAMETER = 12  # master and two moments; the sharded variant omits bf16 weights

Config = dict[str, object]
Command = Sequence[object]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Settings:
    gigabytes: float
    rounds: int
    caches: list[str]
    only: str  # a pattern for the names of cases
    scratch: Path


def llama(hidden: int, ffn: int, vocab: int, layers: int, heads: int = 16) -> Config:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
    }


def model_of_size(
    gigabytes: float, bytes_each: int = BYTES_PER_PARAMETER, wide_from: float = 2
) -> Config:
    """The tensor shapes of a 1B model, as many layers as fit; narrower below `wide_from` GB."""
    hidden = 2048 if gigabytes >= wide_from else 512
    ffn, vocab = hidden * 11 // 4, hidden * 8
    layer = hidden * 3 * (hidden + ffn)
    spare = gigabytes * 1e9 / bytes_each - 2 * vocab * hidden
    return llama(hidden, ffn, vocab, max(2, round(spare / layer)))


def python_of(framework: str) -> Path:
    return Path(os.environ["RESHARD_ENVIRONMENTS"], framework, "bin", "python")


def write_config(folder: Path, config: Config) -> Path:
    path = folder / "config.json"
    path.write_text(json.dumps(config))
    return path


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int  # of the largest process
    disk_bytes_read: int  # as the kernel counts them
    output: str


def run(*command: object, environment: dict[str, str] | None = None) -> Run:
    """`environment` adds to this process's."""
    words = [str(word) for word in command]
    variables = os.environ | (environment or {})
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(words, stdout=output, stderr=log, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(words)} failed:\n{output.read()[-2000:]}{log.read()[-2000:]}")
        return Run(seconds, usage.ru_maxrss * 1024, usage.ru_inblock * 512, output.read())


def files_of(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    os.sync()  # freeing the blocks is no part of the next run


def set_cache(path: Path, cache: str) -> None:
    """Takes the files out of the page cache if it is "cold", and else reads them into it."""
    for file in files_of(path):
        with file.open("rb", buffering=0) as handle:
            if cache == "cold":
                os.fsync(handle.fileno())
                os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while cache == "warm" and handle.read(MIB):
                pass


def run_to_disk(commands: list[Command], source: Path, target: Path, cache: str) -> Run:
    """Times commands that make `target`, until it is on the disk."""
    set_cache(source, cache)
    runs = [run(*command) for command in commands]
    runs.append(run("sync", *files_of(target)))
    seconds, peak = sum(r.seconds for r in runs), max(r.peak_bytes for r in runs)
    return Run(seconds, peak, sum(r.disk_bytes_read for r in runs), runs[0].output)


def bare_io(conversion: Command, source: Path, target: Path, cache: str) -> Command:
    """Moves the bytes that the conversion does. What is cached counts as read for free."""
    plan = json.loads(run(*conversion, "--dry-run", "--json").output)
    to_read = plan["bytes_read"] if cache == "cold" else 0
    return [BARE_IO, target, plan["bytes_written"], to_read, *files_of(source)]


def in_turns(items: list[Item], rounds: int) -> Iterator[Item]:
    """Each round starts one item later, so that a slow spell of the machine hits all alike."""
    for number in range(rounds):
        first = number % len(items)
        yield from items[first:] + items[:first]


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):5.2f} ({min(values):.2f} to {max(values):.2f})"


missed: list[str] = []


def verdict(case: str, is_met: bool, target: str) -> str:
    """Also records a miss, for the exit status."""
    if not is_met:
        missed.append(f"{case}: {target}")
    return f"[{target}{'' if is_met else ': MISSED'}]"
