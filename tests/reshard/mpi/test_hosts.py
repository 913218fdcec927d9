"""reshard-mpi and the trainer's saves across two hosts, each with its own view of the folder."""

import shutil
import subprocess
from pathlib import Path

import pytest

from support import samples
from support.hosts import two_hosts
from support.program import PROGRAM, convert, fingerprint
from support.training import TRAINER, environment_for, train, write_config

MPI_PROGRAM = Path(PROGRAM).with_name("reshard-mpi")

pytestmark = pytest.mark.skipif(not MPI_PROGRAM.exists(), reason="built without MPI")


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as made:
        yield made


def run(*words):
    words = [str(word) for word in words]
    result = subprocess.run(
        words, env=environment_for(words), capture_output=True, text=True, timeout=120, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_conversion_and_its_replacement(tmp_path, hosts):
    assert sorted(run(*hosts.mpirun(1), "hostname").split()) == ["first", "second"]
    source = shutil.copytree(samples.FOLDER / "llama/sharding4-v1", hosts.backing / "source")
    paths = hosts.mount / "source", hosts.mount / "out"
    for index, flags in enumerate(
        [
            "--to deepspeed --sharding 5 --strategy stage3",
            "--to deepspeed --sharding 3 --strategy stage3",  # the same names, with other sizes
        ]
    ):
        run(*hosts.mpirun(2), MPI_PROGRAM, "convert", *paths, "--force", "--verify", *flags.split())
        alone = convert(source, tmp_path / f"alone-{index}", *flags.split())
        assert run("diff", "-r", alone, hosts.backing / "out") == ""
        assert sorted(path.name for path in hosts.backing.iterdir()) == ["out", "source"]


@pytest.mark.skipif(not Path(TRAINER).exists(), reason="built without the trainer")
def test_saves_and_a_resume(tmp_path, hosts):
    job = "--model", write_config(tmp_path), "--seq-len 8 --global-batch 4 --schedule constant"
    job += ("--sharding 2 --save-every 1 --keep 2",)
    train(tmp_path / "one-host", *job, "--steps 3")
    expected = train(tmp_path / "one-host", *job, "--steps 5 --resume auto")
    train(hosts.mount / "run", *job, "--steps 3", launcher=hosts.mpirun(1))
    resumed = train(hosts.mount / "run", *job, "--steps 5 --resume auto", launcher=hosts.mpirun(1))
    assert "checkpoint-3" in resumed.stdout + resumed.stderr
    saves = sorted(path.name for path in (hosts.backing / "run").glob("*checkpoint*"))
    assert saves == expected.checkpoints
    assert fingerprint(hosts.backing / "run" / "checkpoint-5") == fingerprint(expected.last)
