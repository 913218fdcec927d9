"""Real conversions that are killed or interrupted. A signal that comes too late is sent again."""

import filecmp
import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from support import hub, samples, slow
from support.floats import as_stored
from support.program import PROGRAM, convert, file_bytes, fingerprint, report, reshard

MIB = 1 << 20


def synth(folder, **sizes):
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    reshard("synth", folder / "config.json", folder / "source", "--sharding", 2)
    return folder / "source"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    return synth(folder, hidden_size=256, intermediate_size=1024, vocab_size=1024)


def bytes_written(process):
    words = Path(f"/proc/{process.pid}/io").read_text().split()
    return int(words[words.index("wchar:") + 1])


def signal_midway(number, after_bytes, *arguments, verb="convert"):
    """Gives the exit status, the messages, and the bytes that were written at least."""
    command = [str(word) for word in (PROGRAM, verb, *arguments)]
    written = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while written < after_bytes and process.poll() is None:
            try:
                written = bytes_written(process)
            except (PermissionError, ProcessLookupError):  # it has just ended
                break
            time.sleep(0.0005)
        process.send_signal(number)
        return process.wait(), process.stderr.read().decode(), written


def test_ctrl_c_says_how_to_go_on(tmp_path, source):
    target, flags = tmp_path / "out", ["--tp", 2, "--threads", 1, "--memory", "4M"]
    for _ in range(100):
        shutil.rmtree(target, ignore_errors=True)
        status, message, _ = signal_midway(signal.SIGINT, 4 * MIB, source, target, *flags)
        if status != 0:
            break
    assert status == 2
    assert "run the same command again" in message
    assert not target.exists()
    assert any("went on" in note for note in report("convert", source, target, *flags)["notes"])
    assert fingerprint(target) == fingerprint(source)


def test_quantising_and_dequantising_go_on(tmp_path):
    source = synth(tmp_path, hidden_size=512, intermediate_size=2048, vocab_size=128)
    for dtype in "fp8", "fp32":
        target = tmp_path / dtype
        flags = ["--to", "hf", "--dtype", dtype, "--threads", 1, "--memory", "1M"]
        for _ in range(100):
            shutil.rmtree(target, ignore_errors=True)
            if signal_midway(signal.SIGINT, MIB, source, target, *flags)[0] != 0:
                break
        assert any("went on" in note for note in report("convert", source, target, *flags)["notes"])
        source = convert(source, tmp_path / f"whole-{dtype}", *flags[:4])
        assert file_bytes(target) == file_bytes(source)


def test_a_mean_of_merged_models_goes_on(tmp_path, source):
    base, jobs = convert(source, tmp_path / "base", "--to", "hf"), [tmp_path / "a", tmp_path / "b"]
    for seed, job in enumerate(jobs):
        draw, layer = np.random.default_rng(seed).random, "base_model.model.model.layers.0.mlp"
        shapes = {"A": (4, 256), "B": (1024, 4)}
        factors = {f"{layer}.up_proj.lora_{x}.weight": draw(shapes[x], "f4") for x in shapes}
        hub.store(job / "adapter_model.safetensors", as_stored(factors))
        (job / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    target, flags = tmp_path / "out", ["--base", base, "--to", "hf", "--dtype", "fp32"]
    command = [*jobs, target, *flags, "--threads", 1, "--memory", "256K"]
    for _ in range(100):
        shutil.rmtree(target, ignore_errors=True)
        if signal_midway(signal.SIGINT, MIB, *command, verb="average")[0] != 0:
            break
    assert any("went on" in note for note in report("average", *command)["notes"])
    reshard("average", *jobs, tmp_path / "whole", *flags)
    assert file_bytes(target) == file_bytes(tmp_path / "whole")


@pytest.mark.parametrize("mode", [[], ["--compress"]], ids=["plain", "compressed"])
def test_a_killed_archive_starts_over(tmp_path, source, mode):
    old = convert(samples.FOLDER / "llama/single", tmp_path / "old.h5")
    target, flags = tmp_path / "out.h5", [*mode, "--force", "--threads", 1]
    for _ in range(100):
        shutil.copy(old, target)
        signal_midway(signal.SIGKILL, MIB, source, target, *flags)
        if filecmp.cmp(old, target, shallow=False):
            break
        assert fingerprint(target) == fingerprint(source)
    assert filecmp.cmp(old, target, shallow=False)
    assert (tmp_path / "out.h5.partial").exists()
    assert fingerprint(convert(source, target, *flags)) == fingerprint(source)
    assert sorted(tmp_path.iterdir()) == [old, target]


@slow
def test_a_kill_inside_a_large_file_costs_little(tmp_path):
    """1.3 GiB, with the default memory and the default interval of the journal."""
    source = synth(tmp_path, hidden_size=2048, intermediate_size=4096, vocab_size=14336)
    target = tmp_path / "out.safetensors"
    total = report("convert", source, target, "--dry-run")["bytes_read"]
    status, _, written = signal_midway(signal.SIGKILL, 1000 * MIB, source, target)
    assert status == -signal.SIGKILL
    assert not target.exists()
    again = report("convert", source, target)["bytes_read"] - (total - written)
    print(f"killed after {written // MIB} of {total // MIB} MiB; {again // MIB} were done again")
    assert again <= 512 * MIB
    assert fingerprint(target) == fingerprint(source)
