"""Reads unified and flex checkpoints with pickle and safetensors alone, and the samples of both.

A state is {key: array} as in the samples' expected.safetensors: keys `<name>` and
`<name>/<slot>`, in Paddle's layout, with gate and up fused as [gate | up].
"""

import collections
import json
import pickle
import re
import sys
import types
from unittest import mock

import numpy as np

from support import DATA, logical
from support.job import Job

SAMPLES = sorted(
    path.parent
    for kind in ("paddle-unified", "paddle-flex")
    for path in (DATA / kind).glob("*/*/scheduler.pdparams")
)
SAMPLE_JOB = Job(layers=2, hidden=32, heads=8, kv_heads=4, ffn=40, vocab=24)
SLOTS = {"w_0": "master", "moment1_0": "moment1", "moment2_0": "moment2"}
SAVED_AS_HF = re.compile(r"\.((q|k|v|o|gate|up|down)_proj|gate)\.weight$")
GATE_UP = re.compile("up_gate_proj|gate_up_fused_proj")


class Record(types.SimpleNamespace):
    """Stands in for a class of Paddle's, whose module it remembers."""

    __hash__ = object.__hash__

    def __init__(self, *value, **fields):
        """An enum is made from its value."""
        super().__init__(**fields, **dict(zip(["value"], value, strict=False)))


class RecordUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("paddle"):
            return type(name, (Record,), {"origin": module})
        return super().find_class(module, name)


def unpickle(path):
    with path.open("rb") as file:
        return RecordUnpickler(file).load()


def window(offset, shape):
    return tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))


def read_distributed(folder):
    """Gives (key, whole array, parts that its last axis is cut into) for each tensor."""
    metadata = unpickle(folder / "0.metadata")
    files = {name: unpickle(folder / name) for name in set(metadata.storage_metadata.values())}
    boxes = collections.defaultdict(dict)
    for index, name in metadata.storage_metadata.items():
        size = np.prod(index.local_shape)
        array = files[name][index.tensor_key]
        box = boxes[index.tensor_key].setdefault(
            index.global_offset, np.zeros(index.local_shape, array.dtype)
        )
        box.flat[slice(*(index.flattened_range if index.is_flattened else (0, size)))] = array.flat
    for key, chunks in metadata.state_dict_metadata.items():
        whole = np.zeros(chunks[0].global_shape, next(iter(boxes[key].values())).dtype)
        for offset, box in boxes[key].items():
            whole[window(offset, box.shape)] = box
        yield key, whole, len({offset[-1] for offset in boxes[key]})


def write_distributed(folder, key, whole, grid):
    """One tensor cut into a grid of boxes, a file each, with the metadata of Paddle 2.6."""
    module = "paddle.distributed.checkpoint.metadata"
    make = {
        name: type(name, (Record,), {"__module__": module})
        for name in ("Metadata", "LocalTensorMetadata", "LocalTensorIndex")
    }
    shape = tuple(size // cuts for size, cuts in zip(whole.shape, grid, strict=True))
    metadata = make["Metadata"](state_dict_metadata={key: []}, storage_metadata={})
    folder.mkdir()
    for rank, place in enumerate(np.ndindex(grid)):
        offset = tuple(at * size for at, size in zip(place, shape, strict=True))
        box = np.ascontiguousarray(whole[window(offset, shape)])
        (folder / f"{rank}_0.distcp").write_bytes(pickle.dumps({key: box}, protocol=4))
        chunk = make["LocalTensorMetadata"](global_offset=offset, local_shape=shape)
        metadata.state_dict_metadata[key].append(chunk)
        index = make["LocalTensorIndex"](tensor_key=key, global_offset=offset)
        metadata.storage_metadata[index] = f"{rank}_0.distcp"
    classes = types.SimpleNamespace(**make)
    with mock.patch.dict(sys.modules, {"paddle": classes, module: classes}):
        (folder / "0.metadata").write_bytes(pickle.dumps(metadata, protocol=4))


def read_flex(folder):
    state = {}
    for part in "model_state", "master_weight", "optimizer_state":
        for key, array, ranks in read_distributed(folder / part):
            name, _, word = key.rpartition(".")
            if word.startswith("beta"):
                continue
            if GATE_UP.search(key):
                blocks = np.split(array, 2 * ranks, axis=-1)
                array = np.concatenate(blocks[0::2] + blocks[1::2], axis=-1)
            state[key if part == "model_state" else f"{name}/{SLOTS[word]}"] = array
    return state


def read_set(folder, stem):
    listed = json.loads((folder / f"{stem}.safetensors.index.json").read_text())["weight_map"]
    files = {name: logical.read(folder / name) for name in set(listed.values())}
    return {key: files[name][key] for key, name in listed.items()}


def read_unified(folder, saved_as_hf):
    """Of whole tensors only."""
    state = {
        name: array.T if saved_as_hf and SAVED_AS_HF.search(name) else array
        for name, array in read_set(folder, "model").items()
    }
    for name, array in read_set(folder, "master_weights").items():
        if state[name].dtype != np.float32:
            state[f"{name}/master"] = array
    for key, array in read_set(folder, "optimizer").items():
        name, word = key.split("/")
        if word in SLOTS:
            state[f"{name}/{SLOTS[word]}"] = array
    return state


def logical_facts(state, job=SAMPLE_JOB):
    """What a state is under Hugging Face's names and shapes. A tied head is its embedding."""
    is_head_transposed = "llama.norm.weight" in state or "qwen2.norm.weight" in state
    found = {}
    for stored_key, stored in state.items():
        renamed = re.sub(
            r"^(llama|qwen2)\.", "model.", GATE_UP.sub("gate_up_fused_proj", stored_key)
        )
        renamed = renamed.replace("model.embedding.", "model.").replace("model.lm_head", "lm_head")
        for key, array in logical.unfused(renamed, stored, job).items():
            is_head = key.startswith("lm_head")
            is_linear = SAVED_AS_HF.search(key.split("/")[0])
            turns = is_linear or (is_head and is_head_transposed and not job.tie)
            name = key.replace("lm_head", "model.embed_tokens") if job.tie else key
            facts = logical.facts({name: array.T if turns else array})
            assert found.setdefault(name, facts[name]) == facts[name], f"copies of {name} differ"
    return found


def job_of(sample):
    return SAMPLE_JOB.but(tie="tied" in sample.parent.name)


def expected_facts(sample):
    return logical_facts(logical.read(sample.parent / "expected.safetensors"), job_of(sample))


def exported_facts(path):
    """Of a file that reshard wrote as `safetensors`."""
    return logical.facts({k: v for k, v in logical.read(path).items() if not k.endswith("_pow")})
