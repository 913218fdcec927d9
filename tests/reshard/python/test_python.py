"""The Python package, over the library of this build."""

import importlib
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from support import ROOT, logical, program, samples
from support.installation import install_package, needs_plain_build

pytestmark = needs_plain_build

SOURCE = samples.FOLDER / "llama/sharding4-v1"
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install_package(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def reshard(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield importlib.import_module("reshard")


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize(
    "sample", ["llama/tp2-pp2-sharding2-v2", "llama-fused/tp2", "llama-tied/pp2-sharding2-v1"]
)
def test_reads_every_tensor_that_paddle_saved(reshard, sample):
    with reshard.open(samples.FOLDER / sample) as checkpoint:
        for key, expected in logical.expected(samples.family(sample)).items():
            found = checkpoint.read(*key.split("/"))
            assert found.tobytes() == expected.tobytes(), key
            assert found.shape == (() if key.endswith("_pow") else expected.shape), key


@pytest.mark.parametrize("to", ["paddle", "native", "deepspeed", "hdf5"])
def test_reads_ranges_as_numpy_indexes_them(reshard, tmp_path, to):
    expected = logical.expected("llama")
    topology = {} if to == "hdf5" else {"sharding": 3, "strategy": "v2"}
    reshard.convert(SOURCE, tmp_path / "out", to=to, **topology)
    checkpoint = reshard.open(tmp_path / "out")
    for index in [3, -1, np.s_[2:9], np.s_[:, 5:], np.s_[-4:, 7], np.s_[1, 2], np.s_[9:2, 99:]]:
        found = checkpoint.read(DOWN, slot="master", index=index)
        np.testing.assert_array_equal(found, expected[f"{DOWN}/master"][index], strict=True)
    weight = checkpoint.read(DOWN, index=np.s_[1:3])
    assert weight.dtype == checkpoint.tensors[DOWN].slots["weight"] == ml_dtypes.bfloat16
    np.testing.assert_array_equal(weight.view("u2"), expected[DOWN][1:3])


def test_reads_into_a_given_array(reshard):
    expected = logical.expected("llama")[f"{DOWN}/master"]
    checkpoint = reshard.open(SOURCE)
    room = np.zeros((6, 2 * expected.shape[1]), np.float32)
    for out in (room[:2].reshape(4, -1), room[2:, ::2]):
        assert checkpoint.read(DOWN, "master", np.s_[3:7], out=out) is out
        np.testing.assert_array_equal(out, expected[3:7], strict=True)
    assert not room[2:, 1::2].any()
    frozen = np.broadcast_to(np.float32(0), expected.shape)
    for wrong in (expected[1:].copy(), expected.astype(np.float64), frozen, expected.tolist()):
        with pytest.raises(reshard.UsageError, match="`out`"):
            checkpoint.read(DOWN, "master", out=wrong)


def test_reads_boxes_of_any_shape_and_type(reshard, tmp_path):
    tensors = {
        "cube": np.arange(3 * 4 * 5 * 6, dtype="i8").reshape(3, 4, 5, 6),
        "flags": np.arange(7) % 3 == 0,
        "scalar": np.array(2.5, "f8"),
        "empty": np.zeros((0, 3), "f2"),
    }
    save_file(tensors, tmp_path / "odd.safetensors")
    checkpoint = reshard.open(tmp_path / "odd.safetensors")
    for name, array in tensors.items():
        np.testing.assert_array_equal(checkpoint.read(name), array, strict=True)
    ends = np.sort(np.random.default_rng(0).integers(0, 7, (60, 4, 2)))
    boxes = [tuple(slice(*pair) for pair in box) for box in ends]
    boxes += [np.s_[1:, 1:3], np.s_[:, :, 2], np.s_[:, 1:, :, 2:4], np.s_[1:, 2:, 1:4, 3:]]
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda box: checkpoint.read("cube", index=box), boxes)
    for box, found in zip(boxes, results, strict=True):
        np.testing.assert_array_equal(found, tensors["cube"][box], strict=True)


def test_reads_only_what_is_asked_for(reshard, tmp_path):
    values = np.arange(1 << 22, dtype="f4").reshape(1024, -1)
    save_file({"large": values}, tmp_path / "large.safetensors")
    checkpoint = reshard.open(tmp_path / "large.safetensors")
    before = bytes_read()
    row = checkpoint.read("large", index=700)
    assert row.nbytes <= bytes_read() - before < 2 * row.nbytes
    np.testing.assert_array_equal(row, values[700])


def test_an_open_checkpoint_stays_where_it_was(reshard, tmp_path, monkeypatch):
    samples.copy("llama/sharding4-v1", tmp_path / "first")
    (tmp_path / "second").mkdir()
    for file in (tmp_path / "first").glob("*shard0[23]*"):
        file.rename(tmp_path / "second" / file.name)
    monkeypatch.chdir(tmp_path)
    # So few files may stay open that each read has to open some again.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 8, limits[1]))
    try:
        checkpoint = reshard.open("first", also=["second"])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    monkeypatch.chdir("second")
    assert checkpoint.info["path"] == str(tmp_path / "first")
    for key, expected in logical.expected("llama").items():
        assert checkpoint.read(*key.split("/")).tobytes() == expected.tobytes(), key


def test_a_damaged_tensor_fails_each_time_and_spares_the_others(reshard, tmp_path):
    expected = logical.expected("llama")
    reshard.convert(SOURCE, tmp_path / "out", to="native", sharding=1)
    (file,) = (tmp_path / "out").glob("*.safetensors")
    stored = bytearray(file.read_bytes())
    stored[stored.index(expected[f"{DOWN}/moment1"].T.tobytes())] ^= 1
    file.write_bytes(stored)
    checkpoint = reshard.open(tmp_path / "out")
    for index in [(), (), -1]:
        with pytest.raises(reshard.CorruptError, match="checksum"):
            checkpoint.read(DOWN, "moment1", index)
        np.testing.assert_array_equal(checkpoint.read(DOWN, "master"), expected[f"{DOWN}/master"])
    assert not reshard.verify(tmp_path / "out")["ok"]


@pytest.mark.usefixtures("reshard")
def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(samples.copy("llama/sharding4-v1", tmp_path / "checkpoint-1000").parent)
    exec((ROOT / "docs/api.md").read_text().split("```python\n")[1].split("```")[0], {})
    assert capsys.readouterr().out.endswith("2 (42, 24)\n")


def test_commands_take_the_programs_options(reshard, tmp_path):
    flags = ["--tp", 2, "--stage-layers", "1,3", "--strategy", "v2", "--no-overlap"]
    program.convert(SOURCE, tmp_path / "theirs", *flags)
    options = {
        "tp": 2,
        "stage_layers": np.array([1, 3]),
        "strategy": "v2",
        "overlap": False,
        "ep": None,
    }
    report = reshard.convert(SOURCE, tmp_path / "ours", verify=True, force=False, **options)
    assert report["topology"]["pp"] == 2
    assert program.file_bytes(tmp_path / "ours") == program.file_bytes(tmp_path / "theirs")
    assert reshard.inspect(SOURCE) == program.report("inspect", SOURCE)
    assert reshard.diff(SOURCE, tmp_path / "ours")["equal"]
    reshard.synth(SOURCE / "config.json", tmp_path / "made")
    assert not reshard.diff(SOURCE, tmp_path / "made")["equal"]
    assert f"reshard {reshard.__version__}" in program.reshard("--version").stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shardin": 2}, "did you mean 'sharding'"),
        ({"tp": 5}, "tp can be 1, 2"),
        ({"tp": True}, "takes a value"),
        ({"force": "no"}, "True or False"),
        ({"to": "h\x1bf"}, r"h\\x1bf"),
        ({"like": "a\0b"}, "null character"),
    ],
)
def test_mistaken_options_raise(reshard, tmp_path, options, words):
    with pytest.raises(reshard.UsageError, match=words):
        reshard.convert(SOURCE, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_mistaken_reads_raise(reshard, tmp_path):
    with pytest.raises(reshard.Error, match="absent"):
        reshard.open(tmp_path / "absent")
    with reshard.open(SOURCE) as checkpoint:
        for arguments, kind, words in [
            (["norm"], reshard.UsageError, "no tensor 'norm'"),
            ([DOWN, "ema"], reshard.UsageError, "it has weight, master"),
            ([DOWN, "weight", np.s_[::2]], reshard.UsageError, "step"),
            ([DOWN, "weight", np.s_[..., 1]], reshard.UsageError, "an integer or a slice"),
            ([DOWN, "weight", 999], IndexError, "999"),
            ([DOWN, "weight", (0, 0, 0)], IndexError, "2 axes"),
        ]:
            with pytest.raises(kind, match=words):
                checkpoint.read(*arguments)
    with pytest.raises(reshard.UsageError, match="closed"):
        checkpoint.read(DOWN)


def test_ctrl_c_cancels_a_conversion(site, tmp_path):
    """The signal comes while the work is held in its first progress callback."""
    script = f"""
import signal, threading, reshard
from reshard import _commands
def is_set(stop):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    del Stop.is_set
    return stop.wait(60)
class Stop(threading.Event):
    is_set = is_set
_commands.threading = type("threading", (), {{"Event": Stop}})
signal.signal(signal.SIGINT, signal.default_int_handler)
reshard.convert({str(SOURCE)!r}, {str(tmp_path / "out")!r})
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=site, capture_output=True, check=False
    )
    assert result.returncode == -signal.SIGINT, result.stderr
    assert not (tmp_path / "out").exists()


def test_convert_takes_a_jobs_file(reshard, tmp_path):
    (tmp_path / "job.yaml").write_text("tensor_parallel_degree: 2\n")
    reshard.convert(SOURCE, tmp_path / "out", args=tmp_path / "job.yaml")
    topology = program.report("inspect", tmp_path / "out")["topology"]
    assert (topology["tp"], topology["sharding"]) == (2, 1)


def test_average(reshard, tmp_path):
    sources = [tmp_path / f"{value}.safetensors" for value in (2, 10)]
    for source in sources:
        save_file({"w": np.full(3, int(source.stem), "f4")}, source)
    reshard.average(sources, tmp_path / "mean.safetensors", weights=[0.75, 0.25])
    with reshard.open(tmp_path / "mean.safetensors") as mean:
        assert mean.read("w").tolist() == [4, 4, 4]


def test_families_are_those_of_the_program(reshard):
    assert reshard.families() == program.report("families")
    assert reshard.families("llama") == program.report("families", "llama")
    with pytest.raises(reshard.UsageError, match="lama"):
        reshard.families("lama")


def test_a_bucket_may_be_given_as_text_or_as_a_path(reshard, bucket, tmp_path):
    like = samples.FOLDER / "llama/tp2"
    url = bucket.upload(SOURCE, "in")
    reshard.convert(Path(url), Path(bucket / "out"), like=Path(bucket.upload(like, "like")))
    wanted = program.convert(SOURCE, tmp_path / "out", "--like", like)
    assert bucket.files("out") == program.file_bytes(wanted)
    with reshard.open(url) as remote, reshard.open(SOURCE) as local:
        assert remote.read(DOWN).tobytes() == local.read(DOWN).tobytes()
