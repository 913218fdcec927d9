"""Folders whose weights torch.save wrote, as pytorch_model.bin."""

import json

from support import DATA, logical
from support.program import refusal, reshard
from support.torch_files import copy


def test_shards_of_pytorch_model_bin(tmp_path):
    source = copy("torch/strided", tmp_path)
    (source / "pytorch_model.bin").rename(source / "a.bin")
    names = [*logical.read(DATA / "torch/strided.safetensors"), "tied"]
    index = source / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(names, "a.bin")}))
    reshard("diff", source, DATA / "torch/strided")
    index.write_text(json.dumps({"weight_map": dict.fromkeys([*names, "lost"], "a.bin")}))
    assert "'lost' in a.bin" in refusal(source, tmp_path / "out")
    index.write_text(json.dumps({"weight_map": {"x": "../a.bin"}}))
    assert "outside" in refusal(source, tmp_path / "out")


def test_a_flipped_bit_in_a_pickle_or_a_shared_storage(tmp_path):
    source = copy("torch/strided", tmp_path)
    path = source / "pytorch_model.bin"
    intact = path.read_bytes()
    values = logical.read(DATA / "torch/strided.safetensors")["rows"].tobytes()
    for marker in (b"every_other", values):
        data = bytearray(intact)
        data[data.index(marker)] ^= 1
        path.write_bytes(data)
        assert "checksum" in refusal(source, tmp_path / "out")
