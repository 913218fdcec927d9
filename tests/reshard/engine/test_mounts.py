"""Conversions onto a FUSE mount, large enough to have a journal."""

import json
import signal
import subprocess
import time

import pytest

from support import samples, training
from support.mounts import fuse_mount
from support.program import PROGRAM, convert, fingerprint, refusal, report, reshard

SMALL = samples.FOLDER / "llama/single"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
}
FLAGS = ["--tp", "2", "--pp", "2", "--sharding", "4", "--strategy", "v2"]


@pytest.fixture
def mount(tmp_path):
    with fuse_mount(tmp_path) as folder:
        yield folder


def synthesize(mount):
    config = mount.with_name("config.json")
    config.write_text(json.dumps(CONFIG))
    made = report("synth", config, mount / "checkpoint-1000", "--to", "paddle")
    assert made["bytes_written"] > 300 * 2**20
    return mount / "checkpoint-1000"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_300_mib_replace_a_checkpoint_and_become_one_file(mount):
    source = synthesize(mount)
    target = convert(SMALL, mount / "out")
    convert(source, target, *FLAGS, "--force", "--verify")
    reshard("diff", source, target)
    whole = convert(SMALL, mount / "out.safetensors")
    convert(target, whole, "--force", "--verify")
    assert names_in(mount) == ["checkpoint-1000", "out", "out.safetensors"]


def interrupt_after_first_record(source, target):
    command = [PROGRAM, "convert", source, target, *FLAGS, "--verify"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while not target.with_name("out.partial").joinpath("journal/0").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 2


@pytest.mark.parametrize(("more", "note"), [([], "went on"), (["--memory", "64M"], "started over")])
def test_an_interrupted_run_is_taken_up_or_cleared(mount, more, note):
    source, target = synthesize(mount), mount / "out"
    interrupt_after_first_record(source, target)
    assert note in " ".join(report("convert", source, target, *FLAGS, *more)["notes"])
    assert names_in(mount) == ["checkpoint-1000", "out"]
    reshard("diff", source, target)


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.h5"])
def test_a_failed_run_leaves_nothing(mount, name):
    source = convert(SMALL, mount / "source", "--to", "native")
    shard = max(source.glob("*.safetensors"))
    damaged = bytearray(shard.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    shard.write_bytes(damaged)
    assert "checksum" in refusal(source, mount / name)


def test_force_holds_none_of_the_old_files_open(mount):
    target = samples.copy("llama/tp2", mount / "out")
    convert(SMALL, target, "--force", "--config", target / "config.json")
    assert names_in(mount) == ["out"]
    assert fingerprint(target) == fingerprint(SMALL)


def test_a_file_that_another_program_holds_is_reported(mount):
    target = convert(SMALL, mount / "out")
    with (target / "config.json").open():
        result = reshard("convert", SMALL, target, "--force")
    assert "once no program uses it" in " ".join(result.stdout.split())
    convert(SMALL, target, "--force")
    assert names_in(mount) == ["out"]


@pytest.mark.parametrize("flags", [[], ["--force"], ["--dry-run"]])
def test_a_mount_point_is_refused_before_any_work(mount, flags):
    link = mount.with_name("link")
    link.symlink_to(mount)
    for target in mount, link:
        assert f"such as {mount}/checkpoint" in refusal(SMALL, target, *flags)


@pytest.mark.skipif(not training.TRAINER.exists(), reason="built without the trainer")
@pytest.mark.parametrize("kind", ["native", "paddle"])
def test_the_trainer_saves_resumes_and_prunes(tmp_path, mount, kind):
    flags = f"--seq-len 8 --global-batch 2 --steps 6 --save-every 1 --keep 1 --save-format {kind}"
    training.train(mount / "run", "--model", training.write_config(tmp_path), flags, "--stop-at 2")
    run = training.train(mount / "run", "--resume auto", flags)
    assert "checkpoint-6" in run.checkpoints
    assert set(run.checkpoints) <= {"checkpoint-5", "checkpoint-6"}
