"""Adapters whose factors are large beside a tile."""

import json

import numpy as np
import pytest

from support import hub
from support.floats import arrays_in, as_stored
from support.program import report

LAYERS, ROWS, COLS, RANK = 6, 300, 2000, 64


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Small integers, so that every sum is exact. An A has 512 KB, and a layer 2.4 MB."""
    folder, random = tmp_path_factory.mktemp("ranks"), np.random.default_rng(0)
    base, adapters, merged = {}, {}, {}
    for layer in range(LAYERS):
        shapes = (ROWS, COLS), (RANK, COLS), (ROWS, RANK)
        weight, a, b = (random.integers(-4, 5, shape).astype("f4") for shape in shapes)
        base[f"h.{layer}.weight"], merged[f"h.{layer}.weight"] = weight, weight + 2 * b @ a
        adapters[f"base_model.model.h.{layer}.lora_A.weight"] = a
        adapters[f"base_model.model.h.{layer}.lora_B.weight"] = b
    hub.store(folder / "base.safetensors", as_stored(base))
    hub.store(folder / "job/adapter_model.safetensors", as_stored(adapters))
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    (folder / "job/adapter_config.json").write_text(json.dumps(config))
    return folder, merged, sum(array.nbytes for array in (base | adapters).values())


# With 6M the cache has room for three layers' factors, and with 1M for no A.
@pytest.mark.parametrize(
    ("memory", "threads", "most_reads"), [("6M", 1, 1), ("6M", 8, 1), ("1M", 1, 8), ("1M", 16, 8)]
)
def test_factors_are_not_read_for_every_row(tmp_path, job, memory, threads, most_reads):
    folder, merged, size = job
    out = tmp_path / "out.safetensors"
    flags = "--base", folder / "base.safetensors", "--memory", memory, "--threads", threads
    assert size <= report("convert", folder / "job", out, *flags)["bytes_read"] <= most_reads * size
    got = arrays_in(out)
    assert got.keys() == merged.keys()
    assert all(np.array_equal(got[name], merged[name]) for name in merged)
