"""The frameworks' own converters against ours, as whole processes, on checkpoints that the
frameworks save here. Each of ours is asked for the slots that the peer writes.

A framework trains in several times the memory of its state, so a larger checkpoint is synthesized
in its format."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import harness
from harness import MIB, PROGRAM, Command, Run, Settings, python_of, run, spread, verdict

INTEROP = harness.ROOT / "tests" / "interop"
SIZES = {"hidden": 1024, "ffn": 2816, "vocab": 16000, "layers": 9}  # 139M parameters
PADDLE_MODEL = [f"--{name}={size}" for name, size in SIZES.items()] + ["--heads=16", "--kv-heads=8"]
MOST_REAL_GIGABYTES = 4
LEAST_OF_BARE_IO = 0.9  # the disk's own limit; how slow a peer is, is not ours to meet


@dataclass(frozen=True)
class Source:
    script: str  # that has the framework save it
    topology: str  # of that script
    synth_flags: str


@dataclass(frozen=True)
class Peer:
    module: str
    arguments: str  # with {source}, {step} and {target}
    our_flags: str


PEERS = {
    Source("deepspeed_zero.py", "zero3-dp2", "--to deepspeed --strategy stage3 --sharding 16"): {
        "ds_to_universal": Peer(
            "deepspeed.checkpoint.ds_to_universal",
            "--input_folder {step} --output_folder {target}/step "
            "--num_extract_workers 2 --num_merge_workers 2",
            "--sharding 4",  # the peer too is run to resume on another number of ranks
        ),
        "zero_to_fp32": Peer(
            "deepspeed.utils.zero_to_fp32", "{source} {target}", "--to hf --dtype fp32"
        ),
    },
    Source("torch_dcp.py", "dp2", "--to dcp --sharding 16"): {
        "dcp_to_torch_save": Peer(
            "torch.distributed.checkpoint.format_utils",
            "dcp_to_torch {source} {target}/state.pt",
            "--to safetensors",
        ),
    },
}


def describe(runs: list[Run]) -> str:
    peak = max(r.peak_bytes for r in runs) / MIB
    return f"{spread([r.seconds for r in runs])} s, {peak:.0f} MiB"


def race(
    commands: dict[str, list[Command]], source: Path, cache: str, settings: Settings
) -> dict[str, float]:
    """Returns the median seconds of each entrant."""
    target = settings.scratch / "target"
    runs: dict[str, list[Run]] = defaultdict(list)
    for name in harness.in_turns(list(commands), settings.rounds):
        runs[name].append(harness.run_to_disk(commands[name], source, target, cache))
        harness.remove(target)
    for name in commands:
        print(f"  {cache} {name:22} {describe(runs[name])}", flush=True)
    return {name: median(r.seconds for r in runs[name]) for name in commands}


def race_peer(name: str, peer: Peer, source: Path, settings: Settings) -> None:
    python, target = python_of("torch"), settings.scratch / "target"
    latest = source / "latest"
    step = source / latest.read_text().strip() if latest.exists() else source
    words = [w.format(source=source, step=step, target=target) for w in peer.arguments.split()]
    conversion: Command = [PROGRAM, "convert", source, target, *peer.our_flags.split()]
    commands: dict[str, list[Command]] = {
        name: [["mkdir", target], [python, "-m", peer.module, *words]],
        "reshard": [conversion],
    }
    # The first import fills the bytecode cache.
    imports = [run(python, "-c", f"import {peer.module}") for _ in range(1 + settings.rounds)]
    print(f"  {'importing ' + name:27} {describe(imports[1:])}")
    for cache in settings.caches:
        commands["bare I/O"] = [harness.bare_io(conversion, source, target, cache)]
        seconds = race(commands, source, cache, settings)
        times = seconds[name] / seconds["reshard"]
        of_bare = seconds["bare I/O"] / seconds["reshard"]
        judged = verdict(name, of_bare >= LEAST_OF_BARE_IO, f"{LEAST_OF_BARE_IO}")
        print(
            f"  {cache} {times:.1f} times as fast; {of_bare:.2f} of bare I/O {judged}", flush=True
        )


def race_paddle(settings: Settings) -> None:
    """PaddleNLP reshards only inside a job, so this times its loader, on the source and on ours."""
    source, target, ours = (settings.scratch / name for name in ("source", "target", "ours"))
    python, job = python_of("paddle"), [*PADDLE_MODEL, "--sharding=2"]
    run(python, INTEROP / "paddle_hybrid.py", *job, "--steps=1", "save", source)
    print(f"{harness.size_of(source) / 1e9:.2f} GB saved by PaddleNLP, v1 to v2", flush=True)
    run(PROGRAM, "convert", source, ours, "--strategy", "v2")
    loader = python, Path(__file__).with_name("paddle_load.py"), *job, "--strategy=v2", "resume"
    seconds: dict[Path, list[float]] = defaultdict(list)
    for checkpoint in harness.in_turns([source, ours], settings.rounds):
        harness.set_cache(checkpoint, "warm")
        run(*loader, checkpoint, target)
        seconds[checkpoint].append(float(target.read_text()))
        harness.remove(target)
    print(f"  warm {'loading and resharding':22} {spread(seconds[source])} s")
    print(f"  warm {'loading our output':22} {spread(seconds[ours])} s")
    converting: list[Command] = [[PROGRAM, "convert", source, target, "--strategy", "v2"]]
    race({"reshard": converting}, source, "warm", settings)
    harness.remove(source)
    harness.remove(ours)


def make_source(path: Path, kind: Source, settings: Settings) -> None:
    extras = {"head_dim": 64, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    if settings.gigabytes > MOST_REAL_GIGABYTES:
        config = harness.write_config(settings.scratch, harness.model_of_size(settings.gigabytes))
        run(PROGRAM, "synth", config, path, *kind.synth_flags.split())
        origin = f"made with {kind.synth_flags}"
    else:
        config = harness.write_config(settings.scratch, harness.llama(**SIZES) | extras)
        options = "--config", config, "--steps", 1
        run(python_of("torch"), INTEROP / kind.script, "save", kind.topology, path, *options)
        origin = f"saved by {kind.script} {kind.topology}"
    print(f"{harness.size_of(path) / 1e9:.2f} GB {origin}", flush=True)


def main(settings: Settings) -> None:
    os.environ |= {"DS_ACCELERATOR": "cpu", "PYTHONDONTWRITEBYTECODE": ""}
    source = settings.scratch / "source"
    for kind, peers in PEERS.items():
        names = [name for name in peers if re.search(settings.only, name)]
        if not names:
            continue
        make_source(source, kind, settings)
        for name in names:
            race_peer(name, peers[name], source, settings)
        harness.remove(source)
    if settings.gigabytes > MOST_REAL_GIGABYTES:
        print("PaddleNLP is left out: its job would have to hold a state of this size")
    elif re.search(settings.only, "PaddleNLP"):
        race_paddle(settings)
