"""Planning Llama-405B from sparse files that have real headers and no tensor data, and the largest
MoE models from their configs. Opening checkpoints of many ranks on a slow disk."""

import json
import re
from dataclasses import dataclass
from statistics import median

import harness
from harness import MIB, PROGRAM, Settings, run, spread, verdict

DRIVER = PROGRAM.parent / "bin" / "bench.hollow"
LLAMA_405B = harness.llama(16384, 53248, 128256, 126, heads=128)
TARGET = "--to paddle --tp 4 --pp 9 --strategy v1"
TARGET_DEGREES = 2, 16  # it grows with the source, or its fixed cost would hide their growth
MOST_SECONDS = 20
MOST_MIB = 1024
MOST_GROWTH = 1.2  # of the time for each rank, from the fewer ranks to the more


@dataclass(frozen=True)
class Case:
    flags: str  # of `reshard synth`, but for the sharding degree
    cells: int
    degrees: tuple[int, int]


CASES = {
    "Paddle v2": Case("--to paddle --tp 8 --pp 16 --strategy v2", 128, (1, 8)),
    "ZeRO-3": Case("--to deepspeed --strategy stage3", 1, (102, 1024)),
}


# The published configs, less the settings that planning does not need.
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-6,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
KIMI_K2 = DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "num_nextn_predict_layers": 0,
    "n_group": 1,
    "topk_group": 1,
    "rope_scaling": {
        "type": "yarn",
        "factor": 32.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "beta_fast": 1.0,
        "beta_slow": 1.0,
    },
}
MOE_MODELS = {"DeepSeek-V3": DEEPSEEK_V3, "Kimi K2": KIMI_K2}
MOE_TARGETS = "megatron --pp 16 --ep 64", "hf"
MOE_MOST_SECONDS = 60
MOE_MOST_MIB = 2048
QWEN3_235B = harness.ROOT / "tests/data/qwen3-235b.json"

# Llama-70B's tensors with few bytes, opened on a disk whose every call waits.
SLOW_DISK = PROGRAM.parent / "bin" / "bench.slow_disk"
NARROW_70B = harness.llama(64, 128, 256, 80, heads=8)
OPENED = {
    "Opening Paddle, 1024": "paddle --tp 8 --pp 8 --sharding 16 --strategy v2",
    "Opening DCP, 64": "dcp --sharding 64",
}
CALL_MICROSECONDS = 2000
OPENING_SECONDS = 10


def plan_moe(name: str, target: str, settings: Settings) -> None:
    config = settings.scratch / "config.json"
    config.write_text(json.dumps(MOE_MODELS[name]))
    command = "synth", config, settings.scratch / "target", "--dry-run", "--to", *target.split()
    runs = [run(PROGRAM, *command) for _ in range(settings.rounds)]
    seconds = [r.seconds for r in runs]
    peak = max(r.peak_bytes for r in runs) / MIB
    in_time = verdict(name, median(seconds) < MOE_MOST_SECONDS, f"{MOE_MOST_SECONDS} s")
    print(
        f"  {name:12} {target:25} {spread(seconds)} s {in_time}",
        f"{peak:.0f} MiB {verdict(name, peak < MOE_MOST_MIB, f'{MOE_MOST_MIB} MiB')}",
        sep="  ",
        flush=True,
    )


def plan_zero3(settings: Settings) -> None:
    flags = "--dry-run --to deepspeed --strategy stage3 --sharding 1024"
    runs = [
        run(PROGRAM, "synth", QWEN3_235B, settings.scratch / "target", *flags.split())
        for _ in range(settings.rounds)
    ]
    peak = max(r.peak_bytes for r in runs) / MIB
    print(
        f"  Qwen3-235B to ZeRO-3 on 1024 ranks {spread([r.seconds for r in runs])} s",
        f"{peak:.0f} MiB {verdict('Qwen3-235B', peak < MOST_MIB, f'{MOST_MIB} MiB')}",
        sep="  ",
        flush=True,
    )


def open_slowly(name: str, flags: str, settings: Settings) -> None:
    source = settings.scratch / "narrow"
    config = harness.write_config(settings.scratch, NARROW_70B)
    run(PROGRAM, "synth", config, source, "--to", *flags.split())
    runs = [run(SLOW_DISK, "inspect", source, CALL_MICROSECONDS) for _ in range(settings.rounds)]
    harness.remove(source)
    seconds = [r.seconds for r in runs]
    in_time = verdict(name, median(seconds) < OPENING_SECONDS, f"{OPENING_SECONDS} s")
    calls = json.loads(runs[0].output)["calls"]
    print(f"  {name:22} {calls:6} calls of 2 ms  {spread(seconds)} s {in_time}", flush=True)


def plan(name: str, case: Case, size: int, settings: Settings) -> float:
    """Returns the median seconds. `size` picks one of the two degrees."""
    degree = case.degrees[size]
    config = harness.write_config(settings.scratch, LLAMA_405B)
    run(DRIVER, config, settings.scratch / "hollow", *case.flags.split(), "--sharding", degree)
    source = (settings.scratch / "hollow.partial" / "new").rename(settings.scratch / "hollow")
    runs = []
    for _ in range(settings.rounds):
        harness.set_cache(source, "cold")  # reading sparse terabytes in would take hours
        command = "convert", source, settings.scratch / "target", "--dry-run", "--json"
        runs.append(run(PROGRAM, *command, *TARGET.split(), "--sharding", TARGET_DEGREES[size]))
    harness.remove(source)
    harness.remove(settings.scratch / "hollow.partial")
    seconds = [r.seconds for r in runs]
    peak = max(r.peak_bytes for r in runs) / MIB
    print(
        f"  {name:10} {case.cells * degree:5} ranks",
        f"{json.loads(runs[0].output)['bytes_read'] / 1e12:.2f} TB",
        f"{spread(seconds)} s {verdict(name, median(seconds) < MOST_SECONDS, f'{MOST_SECONDS} s')}",
        f"{peak:.0f} MiB {verdict(name, peak < MOST_MIB, f'{MOST_MIB} MiB')}",
        sep="  ",
        flush=True,
    )
    return median(seconds)


def main(settings: Settings) -> None:
    for name, case in CASES.items():
        if re.search(settings.only, name):
            few, many = (plan(name, case, size, settings) for size in (0, 1))
            ranks = case.degrees[1] / case.degrees[0]
            judged = verdict(name, many / few <= MOST_GROWTH * ranks, f"{MOST_GROWTH * ranks:.1f}")
            print(f"  {ranks:.0f} times the ranks take {many / few:.1f} times as long {judged}")
    for name in MOE_MODELS:
        if re.search(settings.only, name):
            for target in MOE_TARGETS:
                plan_moe(name, target, settings)
    if re.search(settings.only, "Qwen3-235B"):
        plan_zero3(settings)
    for name, flags in OPENED.items():
        if re.search(settings.only, name):
            open_slowly(name, flags, settings)
