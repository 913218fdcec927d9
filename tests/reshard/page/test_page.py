"""inspect --html, judged by what lies in each rank's files."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import logical, samples
from support.program import convert, reshard

HOSTILE = "</script><!--<img src=x onerror=document.title=1>"
FUSED_SLICES = "--to paddle --tp 2 --fuse qkv,ffn --sharding 11 --strategy v2 --bucket-mb 0.001"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
needs_browser = pytest.mark.skipif(
    not BROWSER or "RESHARD_LARGE" not in os.environ, reason="needs chromium and RESHARD_LARGE"
)


def data_of(checkpoint, page):
    reshard("inspect", checkpoint, "--html", page)
    return json.loads(re.search(r'"application/json">(.*?)</script>', page.read_text())[1])


def held_by(data, tensor, slot):
    """(holders, rows, cols): which elements the page gives each holder."""
    shape = (*tensor["shape"], 1)[:2]
    held = np.zeros((len(data["holders"]), *shape), bool)
    (boxes,) = (data["shared"][index] for name, _, index in tensor["slots"] if name == slot)
    for row, col, rows, cols, top, left, is_transposed, width, runs in boxes:
        rows = max(0, min(rows, shape[0] - row))  # without a vocabulary's spare rows
        down, across = np.indices((rows, cols))[:: -1 if is_transposed else 1]
        at = (top + down) * width + left + across
        for holder, begin, count, repeats, step in data["shared"][runs]:
            for n in range(repeats):
                start = begin + n * step
                inside = (start <= at) & (at < start + count)
                held[holder + n, row : row + rows, col : col + cols] |= inside
    return held


def found_in(values, files):
    """Second moments are as good as unique, so their bits show which file has them."""
    stored = b"".join(file.read_bytes() for file in files) + bytes(4)
    words = [np.frombuffer(stored, "u4", (len(stored) - at) // 4, at) for at in range(4)]
    return np.isin(values.view("u4"), np.concatenate(words)).reshape(len(values), -1)


def drawn(page, tmp_path):
    command = [BROWSER, "--headless", "--no-sandbox", "--disable-background-networking"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    return dom.split("<script")[0]


def made_up(tmp_path, flags):
    """A checkpoint of random values, and its whole state."""
    config = samples.FOLDER / "llama/single/config.json"
    reshard("synth", config, tmp_path / "made", *flags.split())
    reshard("synth", config, tmp_path / "whole.safetensors")
    return tmp_path / "made", logical.read(tmp_path / "whole.safetensors")


@pytest.mark.parametrize(
    "flags",
    [
        "--to paddle --tp 2 --pp 2 --sharding 3",
        "--to paddle --sharding 2 --strategy stage3 --segment-size 500",
        FUSED_SLICES,
        "--to dcp --sharding 12",
        "--to deepspeed --sharding 3",
        "--to megatron --tp 2",
    ],
)
def test_each_holder_has_what_the_page_says(tmp_path, flags):
    checkpoint, expected = made_up(tmp_path, flags)
    data = data_of(checkpoint, tmp_path / "page.html")
    assert data["are_ranks"] or "megatron" in flags
    moment_bytes = np.zeros(len(data["holders"]), int)
    for tensor in data["tensors"]:
        held = held_by(data, tensor, "moment2")
        moment_bytes += 4 * held.sum((1, 2))
        if "layers.1." not in tensor["name"]:
            continue
        for holder, claimed in zip(data["holders"], held, strict=True):
            files = [checkpoint / name for name in holder["files"]]
            found = found_in(expected[f"{tensor['name']}/moment2"], files)
            assert found[claimed].all(), (tensor["name"], files)
            assert found[~claimed].sum() <= 2, (tensor["name"], files)
        assert held.any(0).all()
    stored = [holder["stored"][3] for holder in data["holders"]]
    assert moment_bytes.tolist() == stored or "megatron" in flags  # which pads the vocabulary


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ("--tp 2 --pp 2 --sharding 3 --strategy v2", r"tp(\d+)_pp(\d+)_shard(\d+)"),
        ("--to dcp --sharding 12", r"__(\d+)_0"),
    ],
)
def test_ranks_are_in_the_order_of_the_grid(tmp_path, flags, pattern):
    made = convert(samples.FOLDER / "llama/single", tmp_path / "made", *flags.split())
    holders = data_of(made, tmp_path / "page.html")["holders"]
    places = [tuple(map(int, re.search(pattern, h["files"][0]).groups())) for h in holders]
    assert places == list(np.ndindex((2, 2, 3) if "tp" in flags else 12))


def hostile_page(tmp_path):
    save_file({HOSTILE: np.zeros((2, 3, 4), "f4")}, tmp_path / "<b>.safetensors")
    data = data_of(tmp_path / "<b>.safetensors", tmp_path / "page.html")
    assert data["tensors"][0]["name"] == HOSTILE
    return tmp_path / "page.html"


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    text = hostile_page(tmp_path).read_text()
    assert not re.search(r"<img|<b>|<!--|innerHTML|https?:|href=", text)


def test_it_replaces_only_a_page(tmp_path):
    checkpoint = samples.copy("llama/single", tmp_path / "checkpoint")
    for _ in range(2):
        reshard("inspect", checkpoint, "--html", tmp_path / "page.html")
    before = (checkpoint / "config.json").read_bytes()
    (tmp_path / "index.html").write_text('<!doctype html>\n<html lang="en">\n' + "Mine. " * 20)
    for path in [checkpoint, checkpoint / "config.json", tmp_path / "index.html"]:
        assert "is no page" in reshard("inspect", checkpoint, "--html", path, status=2).stderr
    assert (checkpoint / "config.json").read_bytes() == before


@needs_browser
def test_a_browser_shows_names_as_text(tmp_path):
    dom = drawn(hostile_page(tmp_path).as_uri(), tmp_path)
    assert "&lt;img src=x" in dom
    assert "<img" not in dom
    assert "<td>0:12</td>" in dom


@needs_browser
def test_a_browser_lists_the_parts_that_the_files_hold(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    made, expected = made_up(tmp_path, FUSED_SLICES)
    data_of(made, tmp_path / "page.html")
    dom = drawn(f"{(tmp_path / 'page.html').as_uri()}#tensor={name}&slot=moment2", tmp_path)
    moments = expected[f"{name}/moment2"]
    times_listed = np.zeros(moments.shape, int)
    rows = re.findall(r">tp (\d), shard (\d+)</td><td>(\d+):(\d+)</td><td>(\d+):(\d+)<", dom)
    for tp, shard, top, bottom, left, right in np.array(rows, int):
        found = found_in(moments, [made / f"optimizer.tp{tp:02}_shard{shard:02}.pdopt"])
        assert found[top:bottom, left:right].all()
        times_listed[top:bottom, left:right] += 1
    assert len(rows) > 4
    assert (times_listed == 1).all()
    assert dom.count("<button") == 22
