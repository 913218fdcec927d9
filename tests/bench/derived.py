"""Dequantising, quantising, merging and averaging, against a copy and beside PyTorch.

--size is that of the model in bf16, or of both models of a mean."""

import json
import math
import random
import struct
from pathlib import Path

import copies
import harness
from copies import Case, Source
from harness import MIB, PROGRAM, Config, Settings, run

LEAST_RATIO = 0.8
RANK = 16
WEIGHT_BYTES = 2
SMALL_FLOATS = range(0x38, 0x3E)  # as the high byte of bf16 or fp32
SCALES = range(118, 126)

Tensors = dict[str, tuple[str, list[int], range]]  # type, shape and the values of the bytes


def write_tensors(path: Path, tensors: Tensors) -> None:
    header = {}
    sizes: list[int] = []
    for name, (dtype, shape, _) in tensors.items():
        start = sum(sizes)
        sizes.append(math.prod(shape) * {"U8": 1, "BF16": 2, "F32": 4}[dtype])
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, sum(sizes)]}
    text, noise = json.dumps(header).encode(), random.Random(0).randbytes(MIB)
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for size, (_, _, values) in zip(sizes, tensors.values(), strict=True):
            data = noise[:size].translate(bytes(values[i % len(values)] for i in range(256)))
            file.writelines(data[: size - done] for done in range(0, size, MIB))


def llama(gigabytes: float) -> Config:
    return harness.model_of_size(gigabytes, WEIGHT_BYTES, wide_from=0.25)


def gpt_oss(gigabytes: float) -> Config:
    """The published models' experts, eight to a layer; narrower below 0.25 GB."""
    hidden, experts = 2880 if gigabytes >= 0.25 else 320, 8
    layers = max(1, round(gigabytes * 1e9 / (WEIGHT_BYTES * experts * 3 * hidden**2)))
    return harness.llama(hidden, hidden, 1024, layers, heads=8) | {
        "model_type": "gpt_oss",
        "head_dim": 64,
        "num_local_experts": experts,
        "quantization_config": {"quant_method": "mxfp4"},
    }


def make_mxfp4(config_path: Path, source: Path) -> None:
    config = json.loads(config_path.read_text())
    hidden, experts = config["hidden_size"], config["num_local_experts"]
    heads = config["num_attention_heads"]
    inner, table = heads * config["head_dim"], [config["vocab_size"], hidden]
    floats = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    floats["model.norm.weight"] = [hidden]
    linears = {f"self_attn.{name}_proj": [inner, hidden] for name in "qkv"}
    linears |= {"self_attn.o_proj": [hidden, inner], "mlp.router": [experts, hidden]}
    tensors: Tensors = {}
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        floats[f"{layer}.self_attn.sinks"] = [heads]
        for name in "input", "post_attention":
            floats[f"{layer}.{name}_layernorm.weight"] = [hidden]
        for name, shape in linears.items():
            floats |= {f"{layer}.{name}.weight": shape, f"{layer}.{name}.bias": shape[:1]}
        for name, rows in ("gate_up", 2 * hidden), ("down", hidden):
            stack, groups = f"{layer}.mlp.experts.{name}_proj", [experts, rows, hidden // 32]
            floats[f"{stack}_bias"] = [experts, rows]
            tensors[f"{stack}_blocks"] = "U8", [*groups, 16], range(256)
            tensors[f"{stack}_scales"] = "U8", groups, SCALES
    tensors |= {name: ("BF16", shape, SMALL_FLOATS) for name, shape in floats.items()}
    write_tensors(source / "model.safetensors", tensors)
    harness.write_config(source, config)


def make_adapters(config: Path, source: Path) -> None:
    """A base, and adapters for all its projections."""
    source.mkdir()
    run(PROGRAM, "synth", config, source / "base", "--to", "hf")
    tensors: Tensors = {}
    for path in (source / "base").glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        for name in (name for name in header if name.endswith("_proj.weight")):
            rows, cols = header[name]["shape"]
            layer = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{layer}.lora_A.weight"] = "F32", [RANK, cols], SMALL_FLOATS
            tensors[f"{layer}.lora_B.weight"] = "F32", [rows, RANK], SMALL_FLOATS
    write_tensors(source / "adapters/adapter_model.safetensors", tensors)
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    (source / "adapters/adapter_config.json").write_text(json.dumps(settings))


def make_run(config: Path, source: Path) -> None:
    source.mkdir()
    for step in 1, 2:
        run(PROGRAM, "synth", config, source / f"checkpoint-{step}", "--to", "hf", "--seed", step)


def rows(name: str, flags: str, job: str, command: str = "convert {source}") -> dict[str, Case]:
    return {
        name: Case(
            f"--to hf {flags}",
            LEAST_RATIO,
            most_reads=None,
            command=command,
            copies=False,
            times_bare_io=True,
        ),
        f"{name}, PyTorch": Case("", None, pytorch_job=job, copies=False),
    }


SOURCES = [
    Source("--to hf --dtype fp8", rows("from fp8", "--dtype bf16", "dequantise_fp8"), llama),
    Source(make_mxfp4, rows("from MXFP4", "--dtype bf16", "dequantise_mxfp4"), gpt_oss),
    Source("--to hf", rows("to fp8", "--dtype fp8", "quantise"), llama),
    Source(
        make_adapters,
        rows("merging", "", "merge", "convert --base {source}/base {source}/adapters"),
        llama,
    ),
    Source(
        make_run,
        rows("averaging", "", "average", "average --last 2 {source}"),
        lambda gigabytes: llama(gigabytes / 2),
    ),
]


def main(settings: Settings) -> None:
    copies.main(settings, SOURCES)
