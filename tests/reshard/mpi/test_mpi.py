"""reshard-mpi against reshard: the same bytes, whatever the ranks and whatever befalls them."""

import json
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support import DATA
from support.mounts import fuse_mount
from support.program import PROGRAM, SANITIZERS, convert, file_bytes, report, reshard

MPI_PROGRAM = Path(PROGRAM).with_name("reshard-mpi")
ONE_HOST = SANITIZERS | {
    "ASAN_OPTIONS": "exitcode=99:detect_leaks=0",  # Open MPI leaks
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_orte_execute_quiet": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}

pytestmark = pytest.mark.skipif(not MPI_PROGRAM.exists(), reason="built without MPI")


def start(ranks, *arguments, verb="convert", **options):
    command = ["mpirun", "-n", ranks, MPI_PROGRAM, verb, *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = dict(os.environ) | ONE_HOST
    return subprocess.Popen(map(str, command), text=True, env=environment, **pipes, **options)


def together(ranks, *arguments, status=0, **options):
    process = start(ranks, *arguments, "--json", **options)
    output, errors = process.communicate(timeout=240)
    assert process.returncode == status, errors
    return errors if status else json.loads(output)


def synthesize(folder, hidden, layers):
    config = folder / "config.json"
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": 8 * hidden}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": layers}
    config.write_text(json.dumps({"model_type": "llama"} | sizes | heads))
    reshard("synth", config, folder / "source", "--to", "paddle", "--tp", 2, "--sharding", 2)
    return folder / "source"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return synthesize(tmp_path_factory.mktemp("small"), hidden=128, layers=2)


def assert_same_bytes(a, b):
    assert subprocess.run(["diff", "-r", a, b], check=False).returncode == 0


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (3, "--tp 4 --pp 2 --sharding 3 --strategy v2 --memory 256K --verify"),
        (2, "--to deepspeed --sharding 3 --strategy stage3"),  # its files hold their own CRCs
        (3, "--to deepspeed --sharding 20 --strategy stage3 --memory 16M"),  # batches of parts
        (4, "--to safetensors --memory 256K"),  # more ranks than files, and strided writes
        (2, "--to hdf5"),
        (3, "--to hf --dtype fp8 --memory 1M --verify"),
    ],
)
def test_the_output_is_that_of_one_process(tmp_path, source, ranks, flags):
    alone = report("convert", source, tmp_path / "alone", *flags.split())
    shared = together(ranks, source, tmp_path / "shared", *flags.split())
    assert_same_bytes(tmp_path / "alone", tmp_path / "shared")
    assert shared["bytes_read"] == alone["bytes_read"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "shared"]


@pytest.mark.parametrize("place", [0.05, 0.95])
def test_damage_that_one_rank_reads_fails_all_with_one_message(tmp_path, source, place):
    damaged = convert(source, tmp_path / "damaged", "--tp", 1, "--sharding", 1, "--to", "native")
    file = next(damaged.glob("*.safetensors"))
    data = bytearray(file.read_bytes())
    data[int(place * len(data))] ^= 1
    file.write_bytes(data)
    # Tiles this small spread each checksum block over several ranks.
    errors = together(3, damaged, tmp_path / "out", "--tp", 2, "--memory", "64K", status=2)
    assert errors.count(f"{file} is damaged") == 1
    assert list(tmp_path.iterdir()) == [damaged]


def test_a_writer_without_room_fails_all(tmp_path, source):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 * 2**20,) * 2)

    flags = "--to", "safetensors"
    errors = together(2, source, tmp_path / "out", *flags, status=2, preexec_fn=limit_file_size)
    assert errors.count("File too large") == 1
    assert list(tmp_path.iterdir()) == []


def test_ranks_that_see_different_sources_are_refused(tmp_path, source):
    for seconds, host in enumerate(("a", "b")):
        for file in convert(source, tmp_path / host / "source").iterdir():
            os.utime(file, (seconds, seconds))
    words = "source", tmp_path / "out"
    second = ":", "-n", 1, "-wdir", tmp_path / "b", MPI_PROGRAM, "convert", *words
    errors = together(1, *words, *second, status=2, cwd=tmp_path / "a")
    assert "see the same files" in errors
    assert not (tmp_path / "out").exists()


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for children in lists for child in children.read_text().split()]


def has_whole_record(path):
    """A kill can cut a write short between its pages, and such a record does not count. The
    header's 40 bytes end with the number of entries, which have 32 bytes each."""
    data = path.read_bytes()
    return len(data) >= 40 + 32 * int.from_bytes(data[32:40], "little")


def kill_after_first_record(process, journal):
    while not any(map(has_whole_record, journal.glob("*"))):
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)
    for pid in children_of(process.pid):
        os.kill(pid, signal.SIGKILL)
    process.communicate(timeout=240)


def test_a_killed_run_goes_on_with_other_ranks(tmp_path):
    source = synthesize(tmp_path, hidden=512, layers=12)  # 0.6 GB; a rank records each 128 MiB
    target = tmp_path / "out"
    flags = "--tp", 4, "--strategy", "v2"
    killed = start(2, source, target, *flags, "--verify")  # which keeps it from ending too soon
    kill_after_first_record(killed, tmp_path / "out.partial/journal")
    assert not target.exists()
    resumed = together(3, source, target, *flags)
    alone = report("convert", source, tmp_path / "alone", *flags)
    assert resumed["bytes_read"] <= alone["bytes_read"] - 128 * 2**20
    assert_same_bytes(tmp_path / "alone", target)


def test_every_ranks_journal_is_removed_on_a_mount(tmp_path):
    source = synthesize(tmp_path, hidden=512, layers=6)  # over 128 MiB for each rank
    with fuse_mount(tmp_path) as mount:
        together(2, source, mount / "out", "--tp", 4)
        assert list(mount.iterdir()) == [mount / "out"]
        reshard("diff", source, mount / "out")


def test_ranks_share_a_mean_of_merged_models(tmp_path):
    reshard("synth", DATA / "peft/plain/config.json", tmp_path / "base", "--to", "hf")
    sources = [DATA / "peft" / layout / "checkpoint-3" for layout in ("plain", "zero3")]
    flags = ["--base", tmp_path / "base", "--to", "paddle", "--tp", 2, "--memory", "64K"]
    reshard("average", *sources, tmp_path / "alone", *flags)
    together(3, *sources, tmp_path / "shared", *flags, "--verify", verb="average")
    assert file_bytes(tmp_path / "shared") == file_bytes(tmp_path / "alone")


def test_ranks_write_one_commit_from_bucket_to_bucket(bucket, tmp_path):
    source = synthesize(tmp_path, hidden=256, layers=2)
    flags = ["--to", "dcp", "--sharding", 2]
    together(3, bucket.upload(source, "in"), bucket / "out", *flags, "--verify")
    wanted = convert(source, tmp_path / "wanted", *flags)
    assert_same_bytes(bucket.download("out", tmp_path / "got"), wanted)
    assert (bucket.keys("out."), bucket.open_uploads()) == ([], [])
