"""What the trainer's --overlap gains, on two ranks whose link is made slow.

The ranks talk over TCP in a network namespace of their own, where tc limits the loopback device.
"""

import json
import statistics
import subprocess

import harness

TRAINER = harness.PROGRAM.with_name("reshard-train")
MODEL = harness.llama(hidden=512, ffn=1408, vocab=1024, layers=6)
LINKS = {"shared memory": None, "2 Gbit/s": "2gbit", "1 Gbit/s": "1gbit"}  # both ways together
STEPS = 5
NAMESPACE = ["unshare", "--map-root-user", "--net", "sh", "-c"]
THROTTLE = (
    'ip link set lo up && tc qdisc add dev lo root tbf rate "$0" burst 256kb latency 100ms && '
    'OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo "$@"'
)


def step_seconds(settings: harness.Settings, rate: str | None, flag: str) -> list[float]:
    output = settings.scratch / "run"
    command: list[object] = [*NAMESPACE, THROTTLE, rate] if rate else []
    command += [TRAINER, "--model", harness.write_config(settings.scratch, MODEL), flag]
    command += ["--data", harness.ROOT / "LICENSE", "--output", output, "--steps", STEPS]
    command += ["--dp", 2, "--threads", 1, "--global-batch", 4, "--seq-len", 256]
    harness.run(*command)
    lines = (output / "metrics.jsonl").read_text().splitlines()
    harness.remove(output)
    return [json.loads(line)["step_ms"] / 1e3 for line in lines[1:]]


def main(settings: harness.Settings) -> None:
    trial = subprocess.run([*NAMESPACE, THROTTLE, "1gbit", "true"], check=False)
    for name, rate in LINKS.items():
        if rate and trial.returncode:
            print(f"{name}: skipped, as it needs user namespaces and iproute2")
            continue
        seconds: dict[str, list[float]] = {"--no-overlap": [], "--overlap": []}
        for flag in harness.in_turns(list(seconds), settings.rounds):
            seconds[flag] += step_seconds(settings, rate, flag)
        plain, overlapped = map(statistics.median, seconds.values())
        print(
            f"dp 2 over {name:14} {plain:.2f} s a step, {overlapped:.2f} s with --overlap: "
            f"{plain / overlapped:.2f} times the speed"
        )
