"""Checks of a family against what tests/interop/transformers_families.py recorded of a model."""

import fnmatch
import json
import lzma
import math

import numpy as np

from support import DATA, hub
from support.program import convert

STORED = DATA / "families" / "transformers.json.xz"

# By the first word of a style of transformers' plan. Other styles leave a tensor whole.
AXES = {"colwise": 0, "rowwise": 1}


def load(path):
    return json.loads(lzma.decompress(path.read_bytes()))


def random_tensors(listed):
    generator = np.random.default_rng(0)
    tensors = {}
    for name, (dtype, *shape) in listed.items():
        values = generator.integers(1 << 24, size=math.prod(shape))
        tensors[name] = (dtype, shape, values.astype("f4" if dtype == "F32" else "i8").tobytes())
    return tensors


def check_round_trip(case, folder, *degrees):
    """The files that transformers saves come back as they were."""
    tensors = random_tensors(case["saved"])
    source = hub.save(folder / "saved", tensors, case["config"])
    native = convert(source, folder / "native", "--to", "native", *degrees)
    assert hub.stored_of(convert(native, folder / "back", "--to", "hf")) == tensors


def degrees_of(case):
    has_experts = any(".experts." in name for name in case["parameters"])
    return "--tp", 2, "--pp", 2, "--ep", 2 if has_experts else 1


def planned_cuts(case):
    """Yields each parameter that transformers' plan speaks of, with its axis or None."""
    for pattern, style in case["tp_plan"].items():
        for name in case["parameters"]:
            module = name.removesuffix(".weight").removesuffix(".bias")
            if not fnmatch.fnmatch(f".{module}", f"*.{pattern}"):
                continue
            axis = AXES.get(style.split("_")[0])
            if style.startswith("embedding_"):
                axis = ["embedding_rowwise", "embedding_colwise"].index(style)
            elif ".experts." in name:  # [experts, in, out]
                axis = 2 if name.endswith("gate_up_proj") else 1
            elif module.endswith("linear_attn.out_proj"):
                axis = 1  # transformers gathers the heads first; here they stay on their ranks
            yield name, None if axis == 1 and name.endswith(".bias") else axis


def check_model_in_memory(case, folder):
    """With a config that leaves out all defaults: the order of the parameters, and their cuts."""
    tensors = random_tensors(dict(sorted((case["parameters"] | case["buffers"]).items())))
    source = hub.save(folder / "state", tensors, case["settings"], "state.safetensors")
    flags = ("--to", "native", "--tp", 2, "--config", source.with_name("config.json"))
    manifest = json.loads((convert(source, folder / "cut", *flags) / "reshard.json").read_text())
    shapes = {shard["name"]: shard["shape"] for shard in manifest["views"] if shard["cell"] == 0}
    assert [name for name in shapes if name in case["parameters"]] == list(case["parameters"])
    for name, axis in planned_cuts(case):
        whole = case["parameters"][name][1:]
        assert shapes[name] == [n // 2 if i == axis else n for i, n in enumerate(whole)], name
