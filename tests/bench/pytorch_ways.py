"""pytorch_ways.py JOB SOURCE TARGET: the jobs of the suite 'derived' as a short script does them,
with the whole model in memory. The job `verl` makes a source for the suite 'copies'."""

import importlib
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

torch = importlib.import_module("torch")
safetensors = importlib.import_module("safetensors.torch")

State = dict[str, Any]
GROUP = 128
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def load(folder: Path) -> State:
    files = sorted(folder.glob("*.safetensors"))
    return {name: t for file in files for name, t in safetensors.load_file(file).items()}


def in_groups(matrix: Any) -> Any:
    return matrix.float().view(len(matrix) // GROUP, GROUP, -1, GROUP)


def dequantise_fp8(source: Path) -> State:
    state = load(source)
    for name in [name for name in state if f"{name}_scale_inv" in state]:
        values = in_groups(state[name]) * state.pop(f"{name}_scale_inv")[:, None, :, None]
        state[name] = values.view(state[name].shape).bfloat16()
    return state


def dequantise_mxfp4(source: Path) -> State:
    state, table = load(source), torch.tensor(FP4, dtype=torch.bfloat16)
    for name in [name.removesuffix("_blocks") for name in state if name.endswith("_blocks")]:
        experts = []
        for codes, scales in zip(
            state.pop(f"{name}_blocks"), state.pop(f"{name}_scales"), strict=True
        ):
            values = table[torch.stack([codes & 15, codes >> 4], -1).int()].flatten(2)
            values *= torch.exp2(scales.float() - 127).bfloat16()[..., None]
            experts.append(values.flatten(1).T)
        state[name] = torch.stack(experts)
    return state


def quantise(source: Path) -> State:
    state = load(source)
    for name in [name for name in state if name.endswith("_proj.weight")]:
        groups = in_groups(state[name])
        factors = 448 / groups.abs().amax((1, 3))
        codes = (groups * factors[:, None, :, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        state[name], state[f"{name}_scale_inv"] = codes.view(state[name].shape), 1 / factors
    return state


def merge(source: Path) -> State:
    state, adapters = load(source / "base"), load(source / "adapters")
    config = json.loads((source / "adapters/adapter_config.json").read_text())
    for name, weight in state.items():
        layer = "base_model.model." + name.removesuffix(".weight")
        if f"{layer}.lora_A.weight" in adapters:
            a, b = (adapters[f"{layer}.lora_{factor}.weight"] for factor in "AB")
            scale = config["lora_alpha"] / config["r"]
            state[name] = torch.addmm(weight.float(), b, a, alpha=scale).to(weight.dtype)
    return state


def average(source: Path) -> State:
    a, b = (load(save) for save in sorted(source.iterdir()))
    return {name: ((a[name].float() + b[name]) / 2).to(a[name].dtype) for name in a}


def save_as_verl(source: Path, target: Path, ranks: int = 4) -> None:
    """The weights of an fp32 model and made-up moments, as the ranks of FSDP2 save them."""
    tensors = importlib.import_module("torch.distributed.tensor")
    fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    state = load(source)
    for rank in range(ranks):
        torch.distributed.init_process_group(
            "fake", rank=rank, world_size=ranks, store=fake.FakeStore()
        )
        mesh = tensors.init_device_mesh("cpu", (ranks,), mesh_dim_names=["fsdp"])
        sharded = partial(
            tensors.DTensor.from_local, device_mesh=mesh, placements=[tensors.Shard(0)]
        )
        own = {name: t.chunk(ranks)[rank].clone() for name, t in state.items()}
        model = {name: sharded(t) for name, t in own.items()}
        optimizer = torch.optim.AdamW(model.values())
        for name, t in own.items():
            moments = {"exp_avg": sharded(-t), "exp_avg_sq": sharded(t * t)}
            optimizer.state[model[name]] = {"step": torch.tensor(9.0)} | moments
        for kind, saved in ("model", model), ("optim", optimizer.state_dict()):
            torch.save(saved, target / f"{kind}_world_size_{ranks}_rank_{rank}.pt")
        torch.distributed.destroy_process_group()
    (target / "huggingface").mkdir()
    (target / "huggingface/config.json").write_bytes((source / "config.json").read_bytes())


def main(job: str, source: Path, target: Path) -> None:
    jobs = {f.__name__: f for f in (dequantise_fp8, dequantise_mxfp4, quantise, merge, average)}
    target.mkdir()
    if job == "verl":
        save_as_verl(source, target)
    else:
        safetensors.save_file(jobs[job](source), target / "model.safetensors")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
