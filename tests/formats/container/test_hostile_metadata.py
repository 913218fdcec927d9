"""Hostile metadata is refused quickly, in little memory, and can reach nothing outside."""

import json
import os
import pickle
import resource
import shutil
import struct
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import DATA, samples
from support.program import PROGRAM, SANITIZERS, refusal, reshard

pytestmark = pytest.mark.every_case

MEMORY = 512 << 20
CPU_SECONDS = 30  # ample for a sanitizer on a slow machine
TENSOR = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
LLAMA = json.loads((DATA / "small-llama.json").read_text())


def cap():
    """AddressSanitizer needs terabytes of addresses, so it has a cap of its own."""
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    if "sanitize" not in str(PROGRAM):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))


def capped_refusal(*arguments):
    options = f"{SANITIZERS['ASAN_OPTIONS']}:hard_rss_limit_mb={2 * MEMORY >> 20}"
    result = subprocess.run(
        [PROGRAM, *arguments],
        preexec_fn=cap,
        env=SANITIZERS | dict(os.environ) | {"ASAN_OPTIONS": options},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 2, result.stderr
    return result.stderr


def with_length(header):
    return struct.pack("<Q", len(header)) + header.encode()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: struct.pack("<Q", 2**31) + b"{", "the limit is 100000000"),
        (lambda: with_length('{"a":' * 100_000), "nesting too deep"),
        (lambda: with_length('{"a":[' + "{}," * 4_000_000 + "{}]}"), "limits are 4000000"),
        (lambda: with_length('{"a":[' + "0," * 32_000_000 + "0]}"), "and 32000000"),
        (lambda: with_length(json.dumps({"a": TENSOR | {"shape": [0] * 9}})), "at most 8"),
        (lambda: with_length(json.dumps({"a": TENSOR | {"shape": [2**32] * 2}})), "elements"),
    ],
    ids=["header", "nesting", "objects", "values", "dimensions", "elements"],
)
def test_safetensors(tmp_path, make, words):
    (tmp_path / "a.safetensors").write_bytes(make())
    assert words in capped_refusal("inspect", tmp_path / "a.safetensors")


def doubling(levels):
    """A schedule that is small as a pickle, and has 2 ** levels items when it is spelled out."""
    value = [0]
    for _ in range(levels):
        value = [value, value]
    return pickle.dumps({"last_epoch": 2, "history": value}, protocol=2)


def copying(items, times):
    """Calls tuple() on one long list again and again."""
    start = b"\x80\x02c__builtin__\ntuple\nq\x00](" + b"N" * items + b"e\x85q\x01"
    return start + b"h\x00h\x01R" * times + b"."


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\x80\x02" + b"(" * 100_000, "nested more than 4096"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "passes the limit"),
        (b"\x80\x04\x8d" + struct.pack("<Q", 2**60), "cut short"),
        (copying(100_000, 100_000), "copy more than"),
        (doubling(30), "--drop scheduler"),
    ],
    ids=["nesting", "memo", "string", "copies", "doubling"],
)
def test_pickles(tmp_path, content, words):
    source = samples.copy("llama/single", tmp_path / "source")
    (source / "scheduler.pdparams").write_bytes(content)
    message = capped_refusal("convert", source, tmp_path / "out", "--to", "dcp")
    assert "scheduler.pdparams" in message
    assert words in message


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({"num_hidden_layers": 10**9}, [], "10000"),
        ({"model_type": "mixtral", "num_local_experts": 10**9}, [], "10000"),
        (
            {"model_type": "mixtral", "num_local_experts": 10**4, "num_hidden_layers": 10**4},
            [],
            "more than 2000000 tensors",
        ),
        ({"vocab_size": 2**50}, [], "cannot have"),
        ({}, ["--sharding", "65537"], "65537"),
        ({}, ["--sharding", "65536", "--tp", "32"], "1048576"),
    ],
    ids=["layers", "experts", "tensors", "elements", "degree", "ranks"],
)
def test_models_and_jobs(tmp_path, changes, flags, words):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
    assert words in capped_refusal("synth", tmp_path / "config.json", tmp_path / "out", *flags)


def test_a_huge_config_is_not_read(tmp_path):
    (tmp_path / "config.json").touch()
    os.truncate(tmp_path / "config.json", 1 << 30)
    assert "256" in capped_refusal("synth", tmp_path / "config.json", tmp_path / "out")


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_name_a_file_outside(tmp_path, absolute):
    source = shutil.copytree(DATA / "huggingface/llama", tmp_path / "source")
    index = json.loads((source / "model.safetensors.index.json").read_text())
    moved = next(iter(index["weight_map"].values()))
    (source / moved).rename(tmp_path / moved)
    outside = str(tmp_path / moved) if absolute else f"../{moved}"
    for tensor, name in index["weight_map"].items():
        index["weight_map"][tensor] = outside if name == moved else name
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside" in refusal(source, tmp_path / "out")


def test_dcp_metadata_cannot_name_a_file_outside(tmp_path):
    source = shutil.copytree(DATA / "dcp/dp2", tmp_path / "source")
    (source / "__1_0.distcp").rename(tmp_path / "_0.distcp")
    metadata = (source / ".metadata").read_bytes()
    (source / ".metadata").write_bytes(metadata.replace(b"__1_0.distcp", b"../_0.distcp"))
    assert "outside" in refusal(source, tmp_path / "out")


def test_names_cannot_steer_a_terminal(tmp_path):
    name = "a\x1b[2J\x9b31m\r\x07"
    paths = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    save_file({name: np.ones(2, "f4")}, paths[0])
    save_file({name: np.full(2, np.nan, "f4"), f"{name}/moment1": np.ones(2, "f4")}, paths[1])
    for result in (
        reshard("inspect", paths[0], "--tensors"),
        reshard("verify", paths[1], status=1),
        reshard("diff", *paths, status=1),
        reshard("convert", paths[0], tmp_path / "out", "--to", "native", "--tp", 2, status=2),
    ):
        shown = result.stdout + result.stderr
        assert "a\\x1b[2J" in shown
        assert shown.replace("\n", "").isprintable()
    shown = reshard("inspect", paths[0], "--tensors", "--json").stdout
    assert shown.isascii()
    assert json.dumps(name) in shown
