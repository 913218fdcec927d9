"""Cluster storage: many ranks against few, and a bucket against s5cmd and against its own delay.

The bucket is on the tests' MinIO, on loopback, so the server shares the cores with its client."""

import json
import os
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import harness
from harness import MIB, PROGRAM, Command, Run, Settings, run, spread, verdict

RANKS_GIGABYTES = 2.5
FEW_RANKS, MANY_RANKS = 16, 1024
MOST_SLOWDOWN = 1.4

BUCKET_GIGABYTES = 2
DELAY_SECONDS = 0.02
LEAST_OF_S5CMD = 0.8
LEAST_WITH_DELAY = 0.7
MOST_MIB = 512
# The flags of the source and of the target.
ROUTES = {
    "bucket, TP 2 to 4": ("--to paddle --tp 2 --sharding 2 --strategy v1", "--tp 4"),
    "bucket, transposing": ("--to paddle --tp 2 --sharding 2 --strategy v1", "--to safetensors"),
    "bucket, ZeRO-3 4 to 64": ("--to deepspeed --sharding 4 --strategy stage3", "--sharding 64"),
    "bucket, DCP 4 to 8": ("--to dcp --sharding 4", "--sharding 8"),
}


def synthesize(settings: Settings, gigabytes: float, flags: str, bytes_each: int = 12) -> Path:
    source = settings.scratch / "source"
    config = harness.write_config(settings.scratch, harness.model_of_size(gigabytes, bytes_each))
    run(PROGRAM, "synth", config, source, *flags.split())
    return source


def race_ranks(settings: Settings) -> None:
    source = synthesize(settings, RANKS_GIGABYTES, "--to native", bytes_each=14)  # with weights
    target = settings.scratch / "target"
    print(f"{harness.size_of(source) / 1e9:.2f} GB, to ZeRO-3", flush=True)
    for cache in settings.caches:
        seconds: dict[int, list[float]] = defaultdict(list)
        for ranks in harness.in_turns([FEW_RANKS, MANY_RANKS], settings.rounds):
            flags = "--to", "deepspeed", "--strategy", "stage3", "--sharding", ranks
            harness.set_cache(source, cache)
            seconds[ranks].append(run(PROGRAM, "convert", source, target, *flags).seconds)
            if len(seconds[ranks]) == settings.rounds and cache == settings.caches[-1]:
                run(PROGRAM, "diff", source, target)
            harness.remove(target)
        for ranks, times in seconds.items():
            print(f"  {cache} {ranks:5} ranks {spread(times)} s")
        times_as_long = median(seconds[MANY_RANKS]) / median(seconds[FEW_RANKS])
        judged = verdict("many ranks", times_as_long <= MOST_SLOWDOWN, f"{MOST_SLOWDOWN}")
        print(f"  {cache} {times_as_long:.2f} times as long {judged}", flush=True)
    harness.remove(source)


def report_route(name: str, runs: dict[str, list[Run]], moved: dict[str, float]) -> None:
    rates = {way: [moved[way] / r.seconds / 1e9 for r in runs[way]] for way in runs}
    for way, timed in runs.items():
        peak = max(r.peak_bytes for r in timed) / MIB
        judged = "" if way == "s5cmd" else verdict(name, peak <= MOST_MIB, f"{MOST_MIB}")
        print(f"  {way:20} {spread(rates[way])} GB/s  {peak:.0f} MiB {judged}")
    for way, baseline, least in [
        ("reshard", "s5cmd", LEAST_OF_S5CMD),
        ("reshard, 20 ms", "reshard", LEAST_WITH_DELAY),
    ]:
        ratio = median(rates[way]) / median(rates[baseline])
        judged = verdict(name, ratio >= least, f"{least}")
        print(f"  {way}: {ratio:.2f} of {baseline} {judged}", flush=True)


def race_route(name: str, s5cmd: Path, server_url: str, slow_url: str, settings: Settings) -> None:
    """s5cmd downloads into the page cache, and is not made to sync. Only the runs with a delay go
    through the proxy, so its cost counts against them."""
    source_flags, flags = ROUTES[name]
    local = synthesize(settings, BUCKET_GIGABYTES, source_flags)
    size = harness.size_of(local)
    print(f"{size / 1e9:.2f} GB, {name}", flush=True)
    client = s5cmd, "--log", "error", "--endpoint-url", server_url
    run(*client, "cp", f"{local}/", "s3://bench/source/")
    harness.remove(local)
    conversion = PROGRAM, "convert", "s3://bench/source", "s3://bench/target", *flags.split()
    ways: dict[str, list[Command]] = {
        "s5cmd": [
            [*client, "cp", "s3://bench/source/*", f"{local}/"],
            [*client, "cp", f"{local}/", "s3://bench/target/"],
        ],
        "reshard": [[*conversion, "--json"]],
        "reshard, 20 ms": [["env", f"AWS_ENDPOINT_URL={slow_url}", *conversion]],
    }
    runs: dict[str, list[Run]] = defaultdict(list)
    for way in harness.in_turns(list(ways), settings.rounds):
        steps = [run(*command) for command in ways[way]]
        peak = max(step.peak_bytes for step in steps)
        runs[way].append(Run(sum(step.seconds for step in steps), peak, 0, steps[0].output))
        if way == "reshard" and len(runs[way]) == settings.rounds:
            run(PROGRAM, "diff", "s3://bench/source", "s3://bench/target")
        run(*client, "rm", "s3://bench/target*")
        harness.remove(local)
    run(*client, "rm", "s3://bench/source/*")
    ours = (size + json.loads(runs["reshard"][0].output)["bytes_written"]) / 2
    report_route(name, runs, {way: size if way == "s5cmd" else ours for way in ways})


def race_buckets(names: list[str], settings: Settings) -> None:
    sys.path.append(str(harness.ROOT / "tests"))
    from support import proxy, s3  # type: ignore[import-not-found]

    if not s3.IS_MINIO:
        sys.exit(f"buckets are timed on MinIO, and {s3.MINIO} is missing")
    with s3.server(settings.scratch) as server:
        os.environ |= s3.environment(server.url)
        s5cmd = s3.MINIO.with_name("s5cmd")
        run(s5cmd, "--endpoint-url", server.url, "mb", "s3://bench")
        slow = proxy.Proxy(server.port)
        slow.delay = DELAY_SECONDS
        for name in names:
            race_route(name, s5cmd, server.url, slow.url, settings)
        slow.close()


def main(settings: Settings) -> None:
    """The sizes are fixed, whatever --size says."""
    if re.search(settings.only, "many ranks"):
        race_ranks(settings)
    if names := [name for name in ROUTES if re.search(settings.only, name)]:
        race_buckets(names, settings)
