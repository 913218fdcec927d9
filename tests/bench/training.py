"""Time the trainer against PyTorch with transformers, its exact mode, and its saves.

Each round runs all in turn; more rounds even out slow spells of the machine. The exit status
is 1 when a target is missed.
"""

import argparse
import array
import ctypes
import dataclasses
import json
import platform
import random
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from harness import PROGRAM, ROOT, Run, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, LENGTH = 4, 256
WARM_UP, STEPS = 1, 5
SAVE_EVERY, SAVES = 3, 2
LEAST_SPEED_UP = 1.2  # over the faster of PyTorch's two precisions
LEAST_SHARE = 0.85  # or else so much of a step in products, at oneDNN's own rate
LEAST_EXACT = 0.85  # of the ordinary speed
MOST_PAUSE = 0.25  # of a memcpy of the state
# PyTorch is faster when malloc keeps what is freed.
MALLOC_TUNING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}


@dataclasses.dataclass
class Timing:
    tokens: int  # in a step
    seconds: list[float]
    peak: int
    product_seconds: list[float] = dataclasses.field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.tokens / median(self.seconds)


class Bench:
    def __init__(self, scratch: Path, python: Path, threads: int) -> None:
        self.scratch, self.python, self.threads = scratch, python, threads
        self.model = ""  # the folder, once the peer has fetched it
        self.state_bytes = 0
        self.timers: list[dict[str, float]] = []  # of the last run
        tokens = random.Random(0).choices(range(49152), k=64 * BATCH * LENGTH)
        (scratch / "tokens.bin").write_bytes(array.array("H", tokens).tobytes())

    def run_peer(self, mode: str) -> Run:
        script = ROOT / "tests/interop/peer_training.py"
        sizes = [self.threads, BATCH, LENGTH, STEPS]
        return run(self.python, script, MODEL, mode, *sizes, environment=MALLOC_TUNING)

    def peer(self, precision: str) -> Timing:
        peer = self.run_peer(precision)
        result = json.loads(peer.output)
        self.model = result["folder"]
        return Timing(result["tokens"], result["seconds"][WARM_UP:], peer.peak_bytes)

    def speed(self, *flags: str) -> Timing:
        records, peak = self.ours(STEPS, *flags)
        seconds = [record["step_ms"] / 1e3 for record in records[WARM_UP:]]
        products = [line["products"] / 1e3 for line in self.timers if line["step"] > WARM_UP]
        return Timing(BATCH * LENGTH, seconds, peak, products)

    def ours(self, steps: int, *flags: object) -> tuple[list[dict[str, float]], int]:
        output = self.scratch / "run"
        command: list[object] = [PROGRAM.with_name("reshard-train"), "--model", self.model]
        command += ["--data", self.scratch / "tokens.bin", "--output", output, "--lr", 1e-4]
        command += ["--steps", steps, "--global-batch", BATCH, "--seq-len", LENGTH]
        command += ["--threads", self.threads, "--keep", 1, "--timers", *flags]
        peak = run(*command).peak_bytes
        lines = (output / "metrics.jsonl").read_text().splitlines()
        self.timers = list(map(json.loads, (output / "timers.jsonl").read_text().splitlines()))
        self.state_bytes = sum(f.stat().st_size for f in output.glob(f"*-{steps}/*.safetensors"))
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


def time_all(bench: Bench, rounds: int) -> dict[str, Timing]:
    contenders: dict[str, Callable[[], Timing]] = {
        "PyTorch, bf16 autocast": lambda: bench.peer("bf16"),
        "PyTorch, fp32": lambda: bench.peer("fp32"),
        "reshard-train": bench.speed,
        "reshard-train --exact": lambda: bench.speed("--exact"),
    }
    timings: dict[str, Timing] = {}
    for _ in range(rounds):
        for name, contender in contenders.items():
            timing = contender()
            if name in timings:
                timing.seconds += timings[name].seconds
                timing.product_seconds += timings[name].product_seconds
            timings[name] = timing
    return timings


def profile_products(bench: Bench, ours: Timing) -> tuple[float, float]:
    """The share of a step in the linear layers' products, and their rate over oneDNN's."""
    onednn = json.loads(bench.run_peer("products").output)
    seconds = median(ours.product_seconds)
    share, rate = seconds / median(ours.seconds), onednn["step_flops"] / seconds
    print(f"  products take {share:.1%} of a step, at {rate / 1e9:.0f} GFLOP/s")
    print(
        f"  oneDNN alone, with packed {onednn['dtype']} weights: {onednn['rate'] / 1e9:.0f} GFLOP/s"
    )
    return share, rate / onednn["rate"]


def processor() -> str:
    text = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.machine()
    bf16 = "with" if re.search(r"\b(avx512|amx)_bf16\b", text) else "without"
    kind = f"family {fields['cpu family']}, model {fields['model']}, {bf16} bf16 instructions"
    return f"{fields['model name']} ({kind})"


def compare_speed(bench: Bench, rounds: int) -> list[bool]:
    timings = time_all(bench, rounds)
    for name, timing in timings.items():
        least, most = (timing.tokens / pick(timing.seconds) for pick in (max, min))
        rates = f"{timing.rate:.1f} tokens/s ({least:.1f} to {most:.1f})"
        print(f"  {name:22} {rates} at {timing.tokens} a step, peak {timing.peak / 1e9:.2f} GB")
    autocast, fp32, ours, exact = timings.values()
    rival = autocast
    if autocast.tokens != ours.tokens:
        print("  PyTorch has no fast bf16 here, so its memory is that of fp32 on the whole batch")
        rival = fp32
    speed = ours.rate / max(autocast.rate, fp32.rate)
    memory, kept = ours.peak / rival.peak, exact.rate / ours.rate
    share, of_onednn = profile_products(bench, ours)
    return [
        verdict(
            speed >= LEAST_SPEED_UP or (share >= LEAST_SHARE and of_onednn >= 1),
            f"{speed:.2f} times the faster of PyTorch's, against {LEAST_SPEED_UP} "
            f"(or {LEAST_SHARE:.0%} in products at oneDNN's rate)",
        ),
        verdict(memory < 1, f"{memory:.2f} times the memory, against 1"),
        verdict(
            kept >= LEAST_EXACT, f"--exact keeps {kept:.2f} of the speed, against {LEAST_EXACT}"
        ),
    ]


def measure_saves(bench: Bench) -> bool:
    records, peak = bench.ours(SAVE_EVERY * (SAVES + 1), "--save-every", SAVE_EVERY)
    later = records[SAVE_EVERY:]
    pause = max(record["save_stall_ms"] for record in later)
    copy = memcpy_ms(bench.state_bytes)
    steps = [median(r["step_ms"] for r in later[i::SAVE_EVERY]) for i in range(SAVE_EVERY)]
    print(f"  saving {bench.state_bytes / 1e9:.2f} GB in the background, peak {peak / 1e9:.2f} GB")
    usual = median(record["step_ms"] for record in records[WARM_UP:SAVE_EVERY])
    ratios = ", ".join(f"{step / usual:.2f}" for step in steps)
    print(f"  the steps after a save take {ratios} times the {usual:.0f} ms of those before any")
    text = f"a save blocks for {pause:.2f} ms, {pause / copy:.4f} of a memcpy ({copy:.0f} ms)"
    return verdict(pause <= MOST_PAUSE * copy, f"{text}, against {MOST_PAUSE}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run bench training", description=__doc__)
    parser.add_argument("--python", type=Path, required=True, help="one that has PyTorch")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scratch", type=Path, default=ROOT / "build", help="with 6 GB free")
    options = parser.parse_args()
    print(f"training {MODEL}, {BATCH} x {LENGTH} tokens, {options.threads} threads")
    print(f"  on {processor()}", flush=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.scratch) as scratch:
        bench = Bench(Path(scratch), options.python, options.threads)
        met = [*compare_speed(bench, options.rounds), measure_saves(bench)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
