"""Opening checkpoints of many ranks: few calls, off the main thread, and no check lost."""

import json
import resource
import subprocess
from pathlib import Path

import pytest

from support.program import PROGRAM, convert, fingerprint, refusal, report, reshard

SLOW_DISK = Path(PROGRAM).parent / "bin" / "bench.slow_disk"
RANKS = 64


def synthesize(folder, flags, layers=2, hidden=64):
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "vocab_size": 4 * hidden}
    config = {"model_type": "llama", "num_hidden_layers": layers, "num_attention_heads": 8} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    reshard("synth", folder / "config.json", folder / "source", "--to", *flags.split())
    return folder / "source"


def count_calls(checkpoint, verb="inspect"):
    """With fewer descriptors than files. The delay only keeps one thread from doing all the work
    before the others have started."""
    result = subprocess.run(
        [SLOW_DISK, verb, checkpoint, "2000"],
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize(
    "flags",
    [
        "paddle --tp 4 --pp 2 --sharding 8 --strategy v2",
        f"dcp --sharding {RANKS}",
        f"deepspeed --sharding {RANKS} --strategy stage3",
        f"native --sharding {RANKS} --strategy stage3 --segment-size 64",
    ],
)
def test_calls_grow_with_the_files_and_leave_the_main_thread(tmp_path, flags):
    source = synthesize(tmp_path, flags)
    files = sum(path.is_file() for path in source.rglob("*"))
    for is_ours in True, False:
        if not is_ours and flags.startswith("native"):
            continue
        if not is_ours:
            (source / "reshard.json").unlink()
        counts = count_calls(source)
        assert counts["calls"] < 20 * files
        assert counts["main_calls"] < 100 + files / 2, counts


def test_verify_checks_the_chunks_framing_off_the_main_thread(tmp_path):
    source = synthesize(tmp_path, "dcp --sharding 8")  # 500 chunks
    assert count_calls(source, "verify")["main_calls"] < 200


def test_large_tensors_are_not_read_over(tmp_path):
    source = synthesize(tmp_path, "paddle --sharding 4", hidden=512)
    assert count_calls(source)["bytes"] < sum(f.stat().st_size for f in source.iterdir()) / 50


def test_unread_chunk_headers_are_checked_before_any_tensor_is_read(tmp_path):
    source = synthesize(tmp_path, f"dcp --sharding {RANKS}", layers=10)  # more than 16,384 chunks
    described = report("inspect", source, "--tensors")
    damaged = source / "__40_0.distcp"
    at = damaged.read_bytes().index(b"_rebuild_tensor_v2")
    flip(damaged, at)
    assert report("inspect", source, "--tensors") == described
    assert damaged.name in refusal(source, tmp_path / "out", "--to", "native")
    (source / "reshard.json").unlink()
    assert damaged.name in refusal(source, tmp_path / "out", "--to", "native")
    flip(damaged, at)
    reshard("synth", tmp_path / "config.json", tmp_path / "whole", "--to", "dcp")
    assert fingerprint(source) == fingerprint(tmp_path / "whole")


def test_repeated_model_files_are_read_only_by_verify(tmp_path):
    source = synthesize(tmp_path, "deepspeed --sharding 8 --strategy stage3", layers=120, hidden=16)
    model_files = sorted(source.glob("*/*model_states.pt"))
    size = model_files[0].stat().st_size
    assert size > 2**18
    assert count_calls(source)["bytes"] < 5 * size
    expected = fingerprint(source)
    flip(model_files[5], size // 3)
    assert model_files[5].name in " ".join(report("verify", source, status=1)["faults"])
    assert fingerprint(convert(source, tmp_path / "out", "--to", "native")) == expected
