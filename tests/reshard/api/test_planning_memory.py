"""Planning large models for many ranks: its memory, the estimate of it, and the limit."""

import json

import pytest

from support import ROOT
from support.installation import IS_SANITIZED
from support.program import fingerprint, peak_bytes, report, reshard

MIB = 2**20
QWEN3_235B = json.loads((ROOT / "tests/data/qwen3-235b.json").read_text())
# Many tensors, but few bytes.
NARROW = QWEN3_235B | {
    "vocab_size": 64,
    "hidden_size": 16,
    "moe_intermediate_size": 8,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 4,
}
ZERO3 = "--to", "deepspeed", "--strategy", "stage3", "--sharding"

measures_memory = pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer adds memory of its own")


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


@measures_memory
def test_all_of_qwen3_plans_for_zero3_on_1024_ranks(tmp_path):
    config = write_config(tmp_path, QWEN3_235B)
    assert peak_bytes("synth", config, tmp_path / "out", "--dry-run", *ZERO3, 1024) < 512 * MIB


@measures_memory
def test_a_zero3_source_takes_no_more_memory_on_more_ranks(tmp_path):
    config = write_config(tmp_path, NARROW)
    peaks = []
    for ranks in 2, 128:  # 600,000 slices, which would take 32 MiB as extents
        reshard("synth", config, tmp_path / str(ranks), *ZERO3, ranks)
        peaks.append(peak_bytes("inspect", tmp_path / str(ranks)))
    assert peaks[1] < peaks[0] + 24 * MIB
    assert fingerprint(tmp_path / "128") == fingerprint(tmp_path / "2")


@measures_memory
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("dcp --sharding 8", "native"),  # opening takes the most
        ("native", "dcp --sharding 8"),  # the plan does
    ],
)
def test_the_estimate_is_the_real_peak(tmp_path, source, target):
    reshard("synth", write_config(tmp_path, NARROW), tmp_path / "in", "--to", *source.split())
    command = "convert", tmp_path / "in", tmp_path / "out", "--threads", 2, "--to", *target.split()
    estimate = report(*command, "--dry-run")["memory"]
    program_itself = peak_bytes("families")
    assert estimate > 24 * MIB
    assert estimate == pytest.approx(peak_bytes(*command) - program_itself, rel=0.3)


@pytest.mark.parametrize("target", ["dcp", "native --strategy stage3", "paddle --strategy stage3"])
def test_a_plan_past_the_limit_is_refused_at_once(tmp_path, target):
    config = write_config(tmp_path, QWEN3_235B | {"num_hidden_layers": 9})
    flags = "--dry-run", "--sharding", 1024, "--to", *target.split()
    refused = reshard("synth", config, tmp_path / "out", *flags, status=2)
    assert "separately stored arrays, and the limit is 8000000" in refused.stderr
