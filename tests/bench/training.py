"""Time the trainer against PyTorch with transformers, and its saves against a memcpy.

Each round runs the two in turn, so that a slow spell of the machine hits both. The exit status
is 1 when a target is missed.
"""

import argparse
import array
import ctypes
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, LENGTH = 4, 256
WARM_UP, STEPS = 2, 7
SAVE_EVERY, SAVES = 4, 3
LEAST_SPEED_UP = 1.25
MOST_PAUSE = 0.25  # of a memcpy of the state
# PyTorch is faster when malloc keeps what is freed.
MALLOC_TUNING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}


def run(command: list[object], environment: dict[str, str]) -> tuple[str, int]:
    """Returns the output, and the peak resident memory in bytes."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, stdout=output, stderr=log, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(words)} failed:\n{log.read()}")
        return output.read(), usage.ru_maxrss * 1024


class Bench:
    def __init__(self, scratch: Path, python: Path, threads: int) -> None:
        self.scratch, self.python, self.threads = scratch, python, threads
        self.model = ""  # the folder, once the peer has fetched it
        self.state_bytes = 0
        tokens = random.Random(0).choices(range(49152), k=64 * BATCH * LENGTH)
        (scratch / "tokens.bin").write_bytes(array.array("H", tokens).tobytes())

    def peer(self) -> tuple[list[float], int]:
        script = ROOT / "tests/interop/peer_training.py"
        sizes = [self.threads, BATCH, LENGTH, STEPS]
        output, peak = run([self.python, script, MODEL, *sizes], MALLOC_TUNING)
        result = json.loads(output)
        self.model = result["folder"]
        return result["seconds"][WARM_UP:], peak

    def ours(self, steps: int, save_every: int = 0) -> tuple[list[dict[str, float]], int]:
        output = self.scratch / "run"
        command: list[object] = [ROOT / "build/reshard-train", "--model", self.model]
        command += ["--data", self.scratch / "tokens.bin", "--output", output, "--lr", 1e-4]
        command += ["--steps", steps, "--global-batch", BATCH, "--seq-len", LENGTH]
        command += ["--threads", self.threads, "--save-every", save_every, "--keep", 1]
        _, peak = run(command, {})
        lines = (output / "metrics.jsonl").read_text().splitlines()
        self.state_bytes = sum(f.stat().st_size for f in output.glob("*/*.safetensors"))
        shutil.rmtree(output)
        return [json.loads(line) for line in lines], peak


def memcpy_ms(size: int) -> float:
    """On one thread, between blocks that are touched already."""
    source, target = ctypes.create_string_buffer(size), ctypes.create_string_buffer(size)
    ctypes.memset(source, 1, size)
    times = []
    for _ in range(6):
        start = time.perf_counter()
        ctypes.memmove(target, source, size)
        times.append(1e3 * (time.perf_counter() - start))
    return median(times[1:])


def verdict(is_met: bool, text: str) -> bool:
    print(f"  {text}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def compare_speed(bench: Bench, rounds: int) -> list[bool]:
    seconds: dict[str, list[float]] = {"PyTorch": [], "reshard-train": []}
    peaks = {}
    for _ in range(rounds):
        times, peaks["PyTorch"] = bench.peer()
        seconds["PyTorch"] += times
        records, peaks["reshard-train"] = bench.ours(STEPS)
        seconds["reshard-train"] += [record["step_ms"] / 1e3 for record in records[WARM_UP:]]
    for name, times in seconds.items():
        typical, least, most = (BATCH * LENGTH / pick(times) for pick in (median, max, min))
        rates = f"{typical:.0f} tokens/s ({least:.0f} to {most:.0f})"
        print(f"  {name:14} {rates}, peak {peaks[name] / 1e9:.2f} GB")
    speed = median(seconds["PyTorch"]) / median(seconds["reshard-train"])
    memory = peaks["reshard-train"] / peaks["PyTorch"]
    return [
        verdict(speed >= LEAST_SPEED_UP, f"{speed:.2f} times the speed, against {LEAST_SPEED_UP}"),
        verdict(memory < 1, f"{memory:.2f} times the memory, against 1"),
    ]


def measure_saves(bench: Bench) -> bool:
    records, peak = bench.ours(SAVE_EVERY * (SAVES + 1), SAVE_EVERY)
    later = records[SAVE_EVERY:]
    pause = max(record["save_stall_ms"] for record in later)
    copy = memcpy_ms(bench.state_bytes)
    steps = [median(r["step_ms"] for r in later[i::SAVE_EVERY]) for i in range(SAVE_EVERY)]
    print(f"  saving {bench.state_bytes / 1e9:.2f} GB in the background, peak {peak / 1e9:.2f} GB")
    print("  the steps after a save take", ", ".join(f"{step:.0f}" for step in steps), "ms")
    text = f"a save blocks for {pause:.2f} ms, {pause / copy:.4f} of a memcpy ({copy:.0f} ms)"
    return verdict(pause <= MOST_PAUSE * copy, f"{text}, against {MOST_PAUSE}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run bench training", description=__doc__)
    parser.add_argument("--python", type=Path, required=True, help="one that has PyTorch")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--scratch", type=Path, default=ROOT / "build", help="with 6 GB free")
    options = parser.parse_args()
    print(f"training {MODEL}, {BATCH} x {LENGTH} tokens, {options.threads} threads", flush=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.scratch) as scratch:
        bench = Bench(Path(scratch), options.python, options.threads)
        met = [*compare_speed(bench, options.rounds), measure_saves(bench)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
