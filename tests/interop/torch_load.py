"""Loads our files with the real PyTorch or transformers, and fails unless they are as expected.

python torch_load.py CHECK PATH...
"""

import io
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as distributed
from safetensors import safe_open


def require_weights(weights, expected):
    with safe_open(expected, "pt") as file:
        for key in (key for key in file.keys() if "/" not in key):  # noqa: SIM118
            assert torch.equal(weights[key], file.get_tensor(key)), key


def exports(expected, *folders):
    from transformers import AutoModelForCausalLM

    for folder in folders:
        model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values()), info
        require_weights(model.state_dict(), expected)


def masters(expected, *folders):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for folder in folders:
        found = get_fp32_state_dict_from_zero_checkpoint(str(folder))
        with safe_open(expected, "pt") as file:
            for key in (key for key in file.keys() if key.endswith("/master")):  # noqa: SIM118
                assert torch.equal(found[key.removesuffix("/master")], file.get_tensor(key)), key


def restricted(root):
    files = [path for path in root.rglob("*.pt") if "optim_states" not in path.name]
    for metadata in root.rglob(".metadata"):
        reader = distributed.FileSystemReader(metadata.parent)
        for place in reader.read_metadata().storage_data.values():
            data = (metadata.parent / place.relative_path).read_bytes()
            files.append(io.BytesIO(data[place.offset : place.offset + place.length]))
    assert len(files) > 100
    for file in files:
        torch.load(file, weights_only=True)


def deepspeed(folder, expected):
    [path] = folder.rglob("*_model_states.pt")
    for mmap in (False, True):
        require_weights(torch.load(path, weights_only=True, mmap=mmap)["module"], expected)


def dcp(folder, expected):
    with safe_open(expected, "pt") as file:
        keys = file.keys()
        weights = {key: torch.empty(file.get_slice(key).get_shape()) for key in keys}
    distributed.load({"model": weights}, checkpoint_id=folder, no_dist=True)
    require_weights(weights, expected)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (exports, masters, restricted, deepspeed, dcp)}
    checks[sys.argv[1]](*map(Path, sys.argv[2:]))
