"""A damaged source gives exit 2, a message that names the bad file, and no output."""

import os
import pickle
import shutil

import pytest

from support import llama, samples
from support.job import Job
from support.paddle_files import NAME_TABLE, editing, load
from support.program import convert, refusal, reshard

pytestmark = pytest.mark.every_case

TARGET = Job(tp=2, sharding=2).flags()


@pytest.fixture
def source(tmp_path, sample):
    return samples.copy(sample, tmp_path / "source")


def assert_refused(source, *names):
    """The message must hold at least one of `names`."""
    message = refusal(source, source.parent / "out", *TARGET)
    assert any(name in message for name in names), message


def first_and_last(sample, pattern):
    names = sorted(path.name for path in (samples.FOLDER / sample).glob(pattern))
    return sorted({names[0], names[-1]})


SPLIT_SAMPLES = [
    "llama/sharding4-v1",
    "llama/sharding4-v2-buffers",
    "llama/sharding2-v2-plain",
    "llama/sharding2-stage2",
    "llama/sharding2-stage3",
    "llama/tp2",
    "llama/pp4-sharding2-v2",
    "llama/tp2-pp2-sharding2-v2",
    "llama/paddle2.6-pp2-sharding2-v2",
    "llama-fp32/sharding2-v1",
]
RANK_FILES = [
    (sample, name)
    for sample in SPLIT_SAMPLES
    for pattern in ("optimizer*.pdopt", "model_state*.pdparams")
    for name in first_and_last(sample, pattern)
]


@pytest.mark.parametrize(("sample", "name"), RANK_FILES)
def test_cut(source, name):
    size = (source / name).stat().st_size
    for length in size - 1, size // 2, 0:
        os.truncate(source / name, length)
        assert_refused(source, name)


@pytest.mark.parametrize(("sample", "name"), RANK_FILES)
def test_missing(source, name):
    (source / name).unlink()
    assert_refused(source, name)


@pytest.mark.parametrize(
    ("job", "rank"),
    [
        (Job(tp=2), "tp00"),
        (Job(tp=2), "tp01"),
        (Job(tp=4, ffn=28), "tp03"),
        (Job(pp=2), "pp00"),
        (Job(pp=2), "pp01"),
        (Job(pp=4), "pp02"),
        (Job(pp=4), "pp03"),
        (Job(pp=4, tie=True), "pp03"),
        (Job(sharding=4, plain=True), "shard00"),
        (Job(sharding=4, plain=True), "shard03"),
        (Job(sharding=4, strategy="v2", plain=True), "shard03"),
        (Job(sharding=4, strategy="stage2"), "shard03"),
        (Job(sharding=4, strategy="stage3", segment_size=500), "shard03"),
        (Job(tp=2, sharding=2), "tp01"),
        (Job(pp=2, sharding=2), "pp01"),
        (Job(sharding=4, strategy="v2"), "shard03"),
    ],
)
def test_every_file_of_a_rank_missing(tmp_path, job, rank):
    source = llama.write(tmp_path / "source", job)
    for path in source.glob(f"*{rank}*"):
        path.unlink()
    assert_refused(source, rank)


@pytest.mark.parametrize("sample", ["llama/sharding2-v1", "llama/tp2-pp2-sharding2-v2"])
def test_meta_missing_or_cut(source):
    os.truncate(source / "model_meta.json", 500)
    assert_refused(source, "model_meta.json")
    (source / "model_meta.json").unlink()
    assert_refused(source, "model_meta.json")


@pytest.mark.parametrize(("sample", "name"), [f for f in RANK_FILES if f[1].endswith(".pdopt")])
def test_from_another_step(source, name):
    with editing(source / name) as optimizer:
        optimizer["LR_Scheduler"] = {"last_epoch": 3, "last_lr": 0.0097}
        for key, value in optimizer.items():
            if key.endswith("_pow_acc_0"):
                power = value[1] if isinstance(value, tuple) else value
                power *= 0.9 if "beta1" in key else 0.999
    assert_refused(source, name)


@pytest.mark.parametrize("sample", ["llama/tp2"])
def test_one_beta_power_differs(source):
    with editing(source / "optimizer.tp01.pdopt") as optimizer:
        optimizer["linear_0.w_0_fp32_master_0_beta1_pow_acc_0"][1].view("u4")[0] ^= 1
    assert_refused(source, "optimizer.tp01.pdopt")


@pytest.mark.parametrize(
    ("sample", "name", "foreign"),
    [
        # Another topology.
        ("llama/sharding2-v1", "optimizer.shard01.pdopt", "llama/sharding4-v1/"),
        ("llama/sharding2-v1", "optimizer.shard00.pdopt", "llama/sharding2-v2/"),
        ("llama/sharding2-v1", "optimizer.shard01.pdopt", "llama/sharding2-stage2/"),
        ("llama/sharding2-v2", "optimizer.shard01.pdopt", "llama/sharding2-v1/"),
        ("llama/sharding2-v2", "optimizer.shard01.pdopt", "llama/sharding4-v2-buffers/"),
        ("llama/sharding4-v2-buffers", "optimizer.shard00.pdopt", "llama/sharding2-v2/"),
        ("llama/sharding2-v2-plain", "optimizer.shard01.pdopt", "llama/sharding4-v2-buffers/"),
        ("llama/sharding2-stage3", "optimizer.shard01.pdopt", "llama/sharding2-stage2/"),
        ("llama/tp2", "optimizer.tp01.pdopt", "llama/single/optimizer.pdopt"),
        ("llama/tp2", "model_state.tp01.pdparams", "llama/single/model_state.pdparams"),
        # Another model.
        ("llama/tp2", "optimizer.tp01.pdopt", "gpt/tp2/"),
        ("llama/tp2", "optimizer.tp00.pdopt", "llama-fused/tp2/"),
        ("llama/tp2", "model_state.tp01.pdparams", "llama-fused/tp2/"),
        ("llama/sharding2-v1", "optimizer.shard01.pdopt", "llama-fp32/sharding2-v1/"),
        ("llama/sharding2-v1", "model_state.shard01.pdparams", "llama-fp32/sharding2-v1/"),
        ("llama/pp2-sharding2-v1", "optimizer.pp01_shard00.pdopt", "llama-tied/pp2-sharding2-v1/"),
    ],
)
def test_foreign(source, name, foreign):
    """A `foreign` that ends in a slash means its file of the same name."""
    shutil.copy(samples.FOLDER / (foreign + name * foreign.endswith("/")), source / name)
    assert_refused(source, name)


@pytest.mark.parametrize(
    ("sample", "stale"),
    [
        ("llama/sharding2-v1", "llama/sharding4-v1/optimizer.shard02.pdopt"),
        ("llama/sharding2-v1", "llama/sharding4-v1/model_state.shard03.pdparams"),
        ("llama/sharding2-v2", "llama/sharding4-v2-buffers/optimizer.shard02.pdopt"),
        ("llama/sharding2-v2-plain", "llama/sharding4-v2-buffers/optimizer.shard02.pdopt"),
        ("llama/sharding2-stage2", "llama/sharding4-v1/optimizer.shard02.pdopt"),
        ("llama/pp2-sharding2-v1", "llama/pp4-sharding2-v2/optimizer.pp02_shard00.pdopt"),
        ("llama/sharding2-v1", "llama/tp2/optimizer.tp00.pdopt"),
        ("llama/tp2", "llama/single/optimizer.pdopt"),
    ],
)
def test_stale_extra_rank(source, stale):
    shutil.copy(samples.FOLDER / stale, source)
    assert_refused(source, os.path.basename(stale))


def swap(first, second):
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])


@pytest.mark.parametrize(
    ("sample", "first", "second"),
    [
        ("llama/sharding2-v1", "shard00", "shard01"),
        ("llama/sharding4-v1", "shard01", "shard03"),
        ("llama/sharding2-v2", "shard00", "shard01"),
        ("llama/sharding2-v2-plain", "shard00", "shard01"),
        ("llama/sharding4-v2-buffers", "shard01", "shard02"),
        ("llama/sharding2-stage3", "shard00", "shard01"),
        ("llama/pp2-sharding2-v1", "pp00_shard00", "pp01_shard00"),
        ("llama/paddle2.6-pp2-sharding2-v2", "pp01_shard00", "pp01_shard01"),
    ],
)
def test_swapped(source, first, second):
    names = f"optimizer.{first}.pdopt", f"optimizer.{second}.pdopt"
    swap(source / names[0], source / names[1])
    assert_refused(source, *names)


@pytest.mark.parametrize(
    ("sample", "old", "new"),
    [
        ("llama/sharding2-v1", "optimizer.shard01.pdopt", "optimizer.shard02.pdopt"),
        ("llama/sharding2-v1", "optimizer.shard01.pdopt", "optimizer.shard1.pdopt"),
        ("llama/sharding2-v2", "optimizer.shard01.pdopt", "optimizer.tp01.pdopt"),
        ("llama/sharding2-v2-plain", "optimizer.shard01.pdopt", "optimizer.shard01.pdopt.bak"),
        ("llama/sharding2-stage2", "optimizer.shard01.pdopt", "optimizer.shard02.pdopt"),
        ("llama/tp2", "model_state.tp01.pdparams", "model_state.pp01.pdparams"),
    ],
)
def test_renamed(source, old, new):
    (source / old).rename(source / new)
    assert_refused(source, old, new)


@pytest.mark.parametrize("sample", ["llama/single", "llama/sharding2-v1", "llama/sharding2-v2"])
@pytest.mark.parametrize("lost", ["moment1_0", "moment2_0", "master"])
def test_one_tensor_lost(source, lost):
    """PaddleNLP would fail later, or train on from a made-up value."""
    path = max(source.glob("*.pdopt"))
    with editing(path) as optimizer:
        static, (base, _) = list(optimizer["master_weights"].items())[-1]
        if lost == "master":
            del optimizer["master_weights"][static]
        else:
            del optimizer[f"{base}_{lost}"]
    table = load(samples.FOLDER / "llama/single/model_state.pdparams")[NAME_TABLE]
    assert_refused(
        source, *(name.removeprefix("llama.") for name in table if table[name] == static)
    )


@pytest.mark.parametrize("sample", ["llama/single"])
def test_state_of_no_parameter(source):
    with editing(source / "optimizer.pdopt") as optimizer:
        _, array = optimizer["linear_0.w_0_fp32_master_0_moment1_0"]
        optimizer["fused_0_moment1_0"] = ("fused_0_moment1_0", array)
    assert_refused(source, "fused_0_moment1_0")


@pytest.mark.parametrize("sample", ["llama/single"])
@pytest.mark.parametrize("name", ["optimizer.pdopt", "model_state.pdparams", "scheduler.pdparams"])
@pytest.mark.parametrize("function", ["os\ngetcwd", "numpy\nndarray.__subclasses__"])
def test_pickle_that_calls_a_function(source, name, function):
    content = pickle.dumps(load(source / name), protocol=3)
    extra_item = b"X\x05\0\0\0extra" + f"c{function}\n".encode() + b")Rs."
    (source / name).write_bytes(content[:-1] + extra_item)
    assert_refused(source, name)


def flip_a_payload_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(load(path)["master_weights"]["linear_0.w_0"][1].tobytes()) + 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_payload_bit,
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: swap(path, path.with_name("optimizer.tp00.pdopt")),
    ],
    ids=["flipped bit", "cut byte", "swapped ranks"],
)
def test_our_checksums_catch_what_paddle_files_cannot_show(tmp_path, damage):
    ours = convert(samples.FOLDER / "llama/single", tmp_path / "ours", "--tp", 2)
    reshard("verify", ours)
    damage(ours / "optimizer.tp01.pdopt")
    result = reshard("verify", ours, status=1)
    assert "optimizer.tp0" in result.stdout + result.stderr
    assert_refused(ours, "optimizer.tp00.pdopt", "optimizer.tp01.pdopt")
