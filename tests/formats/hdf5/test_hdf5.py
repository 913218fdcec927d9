"""The hdf5 format, judged by h5py and h5dump."""

import json
import os
import resource
import shutil
import subprocess
import time

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from support import archive, hub, llama, logical, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint
from support.program import PROGRAM, convert, fingerprint, peak_bytes, refusal, report, reshard

SOURCE = samples.FOLDER / "llama/tp2-pp2-sharding2-v2"
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
MODES = pytest.mark.parametrize("mode", [[], ["--compress"]], ids=["plain", "compressed"])
# Matrices of several chunks each way, none of which ends where a chunk does.
WIDE = {
    "model_type": "llama",
    "hidden_size": 520,
    "intermediate_size": 2102,
    "vocab_size": 778,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    (folder / "wide.json").write_text(json.dumps(WIDE))
    flags = "--to", "paddle", "--tp", 2, "--sharding", 2, "--strategy", "v2", "--fuse", "qkv,ffn"
    reshard("synth", folder / "wide.json", folder / "paddle", *flags)
    return folder / "paddle"


@pytest.fixture
def small(tmp_path):
    return convert(SOURCE, tmp_path / "small.h5")


def h5dump(*arguments):
    return subprocess.run(["h5dump", *arguments], capture_output=True, text=True, check=False)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


@MODES
@pytest.mark.parametrize(
    "sample", ["llama/tp2-pp2-sharding2-v2", "llama-fused/tp2", "llama-fp32/single", "gpt/tp2"]
)
def test_h5py_reads_the_state_that_paddle_saved(sample, mode, tmp_path):
    path = convert(samples.FOLDER / sample, tmp_path / "out.hdf5", *mode)
    expected = logical.expected(samples.family(sample))
    assert logical.facts(archive.read(path)) == logical.facts(expected)
    assert fingerprint(path) == fingerprint(samples.FOLDER / sample)


@pytest.mark.parametrize("sample", ["llama/pp4-sharding2-v2", "llama-tied/pp2-sharding2-v1"])
def test_archive_becomes_what_paddle_saved(sample, tmp_path):
    single = samples.FOLDER / samples.family(sample) / "single"
    path = convert(single, tmp_path / "out.h5", "--compress")
    target = convert(path, tmp_path / "out", "--to", "paddle", *samples.JOBS[sample].flags())
    assert_same_checkpoint(target, samples.FOLDER / sample)


@MODES
def test_tensors_of_many_chunks(wide, mode, tmp_path):
    path = convert(wide, tmp_path / "out.h5", *mode)
    whole = convert(wide, tmp_path / "out.safetensors")
    assert logical.facts(archive.read(path)) == logical.facts(logical.read(whole))
    back = convert(path, tmp_path / "back", "--like", wide, "--memory", "1M")
    for file in wide.glob("*.pdopt"):
        assert (back / file.name).read_bytes() == file.read_bytes()
    reshard("diff", whole, path)
    reshard("diff", path, wide)


@MODES
def test_bytes_depend_on_neither_resources_nor_time(wide, mode, tmp_path):
    first = convert(wide, tmp_path / "1.h5", *mode, "--threads", 1, "--memory", "64K")
    time.sleep(1)  # HDF5's times are in seconds
    second = convert(wide, tmp_path / "2.h5", *mode, "--threads", 7, "--memory", "1G")
    assert first.read_bytes() == second.read_bytes()


def test_compressing_any_kind_of_bytes(tmp_path):
    """Each tensor comes back, and is about as small as zlib makes it."""
    random = np.random.default_rng(0)
    weights = (random.standard_normal((512, 512)) * 0.02).astype("f4")
    # Counts that grow as Fibonacci's numbers make the deepest tree, with codes of over 15 bits.
    counts = [round(1.618**power) for power in range(22)]
    deep = random.permutation(np.repeat(np.arange(22, dtype="u1"), counts))
    tensors = {
        "weights": weights,
        "halves": weights.astype("f2"),
        "doubles": weights[:100, :77].astype("f8"),
        "idle_rows": weights * (random.random((512, 1)) < 0.3).astype("f4") + np.float32(0),
        "zeros": np.zeros((300, 300), "f4"),
        "noise": random.integers(0, 2**32, (256, 256), "u4"),
        "deep": deep,
        "short_runs": np.repeat(random.integers(0, 256, 999, "u1"), 300),
    }
    tensors |= {f"short{n}": random.integers(0, 3, n, "i8") for n in (1, 63, 64, 65, 129, 999)}
    save_file(tensors, tmp_path / "in.safetensors")
    path = convert(tmp_path / "in.safetensors", tmp_path / "out.h5", "--compress")
    reshard("diff", tmp_path / "in.safetensors", path)
    assert h5dump("-O", os.devnull, "-o", os.devnull, "-b", "LE", path).stderr == ""
    with h5py.File(path) as ours, h5py.File(tmp_path / "zlib.h5", "w") as stock:
        for name, array in tensors.items():
            dataset = ours[f"{name}/weight"]
            assert dataset[:].tobytes() == array.tobytes(), name
            filters = {"shuffle": True, "compression": 1, "fletcher32": True}
            other = stock.create_dataset(name, data=array, chunks=dataset.chunks, **filters)
            slack = array.nbytes * (0.25 if "short" in name else 0.07 if "idle" in name else 0.02)
            assert dataset.id.get_storage_size() <= other.id.get_storage_size() + slack + 1300, name


def test_the_writer_keeps_to_a_small_memory(tmp_path):
    peaks = []
    for rows in (16, 8192):
        save_file({"w": np.ones((rows, 1024), "f4")}, tmp_path / "in.safetensors")
        paths = tmp_path / "in.safetensors", tmp_path / f"{rows}.h5"
        peaks.append(peak_bytes("convert", *paths, "--memory", "4M"))
    assert peaks[1] - peaks[0] < 10 * 2**20


@MODES
def test_storage_is_standard(wide, mode, tmp_path):
    path = tmp_path / "out.h5"
    assert report("convert", wide, path, *mode)["bytes_written"] == path.stat().st_size
    with h5py.File(path) as file:
        weight, master = file[EMBEDDING]["weight"], file[EMBEDDING]["master"]
        assert weight.id.get_type().get_class() == h5py.h5t.FLOAT
        assert np.allclose(weight[:], master[:], rtol=2**-8, atol=0)
        assert weight.fletcher32
        assert (weight.compression, weight.shuffle) == (("gzip", True) if mode else (None, False))
        assert (master.id.get_storage_size() < master.nbytes * 0.95) == bool(mode)
        value = weight[700, 519]
    shown = h5dump("-d", f"{EMBEDDING}/weight", "-s", "700,519", "-c", "1,1", "-m", "%.9g", path)
    assert f"(700,519): {value:.9g}\n" in shown.stdout


def test_a_deleted_attribute_is_gone_and_a_broken_one_is_refused(small, tmp_path):
    with h5py.File(small, "r+") as file:
        del file.attrs["scheduler"]
    assert "scheduler" not in report("inspect", small)["run"]
    with h5py.File(small, "r+") as file:
        file.attrs["scheduler"] = '{"last_lr": 0.1'
    assert "'scheduler' is not valid JSON" in refusal(small, tmp_path / "out.safetensors")


def test_order_of_tensors_without_rules_is_kept(tmp_path):
    names = [f"t{number * 7 % 20}" for number in range(20)]
    with h5py.File(tmp_path / "in.h5", "w", track_order=True) as file:
        for name in names:
            file[name] = np.zeros(2)
    with h5py.File(convert(tmp_path / "in.h5", tmp_path / "out.h5")) as file:
        assert list(file) == names


def test_run_state_is_in_attributes(small):
    step = json.loads((SOURCE / "trainer_state.json").read_text())["global_step"]
    assert f"(0): {step}\n" in h5dump("-a", "step", small).stdout
    with h5py.File(small, "r+") as file:
        assert file.attrs["step"] == step
        assert json.loads(file.attrs["scheduler"])["last_epoch"] == step
        assert json.loads(file.attrs["reshard"])["config"]["model_type"] == "llama"
        file.attrs["step"] = 77
    assert report("inspect", small)["run"]["step"] == 77


@MODES
def test_any_name_type_and_shape(mode, tmp_path):
    random = np.random.default_rng(0)
    tensors = {
        "scalar": np.array(2.5),
        "one": np.array([7], np.int64),
        "empty": np.zeros((0, 3), np.float32),
        "zeros": np.zeros(1000, np.float32),
        "ones": np.full(70001, 255, np.uint8),
        "mask": random.random((5, 3)) > 0.5,
        "stack": random.random((3, 70, 900)).astype(np.float16),
        "four": random.integers(0, 999, (70, 3, 5, 100)).astype(np.int16),
        ".": np.arange(3, dtype=np.int32),
        ".files/model/a//%2F é": np.arange(4, dtype=np.uint8),
    }
    save_file(tensors, tmp_path / "in.safetensors")
    path = convert(tmp_path / "in.safetensors", tmp_path / "out.h5", *mode)
    assert archive.facts(archive.read(path)) == archive.facts(tensors)
    reshard("diff", tmp_path / "in.safetensors", path)


def write_e4m3(path, bits):
    return hub.store(path, {"w": ("F8_E4M3", bits.shape, bits.tobytes())})


@MODES
def test_e4m3_is_no_float_that_others_would_misread(mode, tmp_path):
    bits = np.arange(256, dtype=np.uint8).reshape(16, 16)
    source = write_e4m3(tmp_path / "in.safetensors", bits)
    path = convert(source, tmp_path / "out.h5", *mode)
    with h5py.File(path) as file:
        assert np.array_equal(file["w/weight"]["float8_e4m3fn"], bits)
    reshard("diff", source, path)


@pytest.mark.parametrize("chunks", [None, (8, 8)], ids=["contiguous", "chunked"])
def test_e4m3_is_read_as_a_float_too(chunks, tmp_path):
    bits = np.arange(256, dtype=np.uint8).reshape(16, 16)
    e4m3 = h5py.h5t.IEEE_F32LE.copy()
    e4m3.set_fields(7, 3, 4, 0, 3)
    e4m3.set_size(1)
    e4m3.set_ebias(7)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("w", bits.shape, h5py.Datatype(e4m3), chunks=chunks)
        dataset.id.write(h5py.h5s.ALL, h5py.h5s.ALL, bits, e4m3)
    reshard("diff", write_e4m3(tmp_path / "in.safetensors", bits), tmp_path / "in.h5")


def test_attached_files_survive(tmp_path):
    source = llama.write(tmp_path / "source", Job(layers=1))
    files = {"tokenizer.model": bytes(range(256)) * 999, "merges.txt": b"", "vocab.txt": b"a"}
    for name, data in files.items():
        (source / name).write_bytes(data)
    path = convert(source, tmp_path / "out.h5")
    with h5py.File(path) as file:
        assert {name: data[:].tobytes() for name, data in file[".files/model"].items()} == files
    model = convert(path, tmp_path / "model", "--to", "hf")
    assert {name: (model / name).read_bytes() for name in files} == files
    assert not (model / "trainer_state.json").exists()
    with h5py.File(path, "r+") as file:
        file[".files/model/..%2Fescaped"] = np.zeros(2, np.uint8)
    assert "outside" in refusal(path, tmp_path / "escape", "--to", "hf")


def test_compress_needs_hdf5(tmp_path):
    assert "--compress" in refusal(SOURCE, tmp_path / "out.safetensors", "--compress")


# ---- Files of other writers. ----


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (7, 2, 11)},
        {"chunks": (5, 1, 30), "shuffle": True},
        {"chunks": (64, 4, 90), "compression": "gzip", "fletcher32": True},
        {"chunks": (9, 6, 90), "compression": "gzip", "shuffle": True, "dtype": ">i4"},
        {"chunks": (9, 6, 90), "scaleoffset": 0},
    ],
    ids=str,
)
def test_what_h5py_wrote(storage, tmp_path):
    cube = np.arange(130 * 6 * 90, dtype=np.int32).reshape(130, 6, 90)
    tensors = {"cube": cube, "matrix": cube.reshape(130, -1), "vector": cube.ravel()}
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=1024) as file:
        for name, array in tensors.items():
            chunks = {"chunks": storage["chunks"][-array.ndim :]} if storage else {}
            file.create_dataset(f"{name}/weight", data=array, **storage | chunks)
    out = convert(tmp_path / "in.h5", tmp_path / "out.safetensors", "--memory", "64K")
    save_file(tensors, tmp_path / "expected.safetensors")
    reshard("diff", out, tmp_path / "expected.safetensors")
    notes = report("verify", tmp_path / "in.h5")["notes"]
    assert any("checksums" in note for note in notes) != ("fletcher32" in storage)


@pytest.mark.parametrize("flags", [["-f", "NONE", "-l", "CONTI"], ["-f", "GZIP=6"]], ids=str)
def test_what_h5repack_wrote(small, flags, tmp_path):
    subprocess.run(["h5repack", "-m", "1", *flags, small, tmp_path / "repacked.h5"], check=True)
    target = convert(tmp_path / "repacked.h5", tmp_path / "out", "--like", SOURCE)
    assert_same_checkpoint(target, SOURCE)


def test_tied_weight_under_both_names_is_compared(tmp_path):
    source = samples.FOLDER / "llama-tied/single"
    path = convert(source, tmp_path / "tied.h5")
    with h5py.File(path, "r+") as file:
        file.copy(EMBEDDING, "lm_head.weight")
    assert fingerprint(path) == fingerprint(source)
    with h5py.File(path, "r+") as file:
        file["lm_head.weight/moment2"][3, 4] += 1
    assert "moment2 differs" in refusal(path, tmp_path / "out.safetensors")


def add_external_link(file, key, other):
    file[key] = h5py.ExternalLink(other, key)


def add_soft_link(file, key, _other):
    file[key] = h5py.SoftLink(f"/{NORM}/moment1")


def add_external_storage(file, key, other):
    file.create_dataset(key, (24,), "f4", external=[(other, 0, 96)])


def add_virtual_storage(file, key, other):
    layout = h5py.VirtualLayout((24,), "f4")
    layout[:] = h5py.VirtualSource(other, key, (24,))
    file.create_virtual_dataset(key, layout)


def add_half_written(file, key, _other):
    file.create_dataset(key, (24,), "f4", chunks=(12,))[:12] = 1


@pytest.mark.parametrize(
    ("replace", "reason"),
    [
        (add_external_link, "link"),
        (add_soft_link, "link"),
        (add_external_storage, "external"),
        (add_virtual_storage, "virtual"),
        (add_half_written, "never written"),
        (lambda file, key, _: file.create_dataset(key, (24,), "f4"), "never written"),
        (lambda file, key, _: file.create_dataset(key, data=[b"a"] * 24), "type"),
        (lambda file, key, _: file.create_dataset(key, data=[0.0] * 24, compression="lzf"), "lzf"),
    ],
)
def test_dataset_that_cannot_be_trusted(small, replace, reason, tmp_path):
    other, key = str(shutil.copy(small, tmp_path / "other.h5")), f"{NORM}/moment2"
    with h5py.File(small, "r+") as file:
        del file[key]
        replace(file, key, other)
    message = refusal(small, tmp_path / "out.safetensors")
    assert key in message
    assert reason in message.split(key)[1]


# ---- Damage. ----


@MODES
def test_damaged_chunk_is_named_by_us_and_seen_by_others(mode, tmp_path):
    path, key = convert(SOURCE, tmp_path / "out.h5", *mode), f"{EMBEDDING}/moment1"
    assert h5dump(path).returncode == 0
    with h5py.File(path) as file:
        chunk = file[key].id.get_chunk_info(0)
    flip(path, chunk.byte_offset + chunk.size // 2)
    message = refusal(path, tmp_path / "out.safetensors")
    assert key in message
    assert "checksum" in message
    assert len(message.splitlines()) == 1
    assert key in report("verify", path, status=1)["faults"][0]
    assert h5dump(path).returncode != 0
    with h5py.File(path) as file, pytest.raises(OSError, match="read data"):
        file[key][:]


def test_flipped_bit_never_changes_the_state(tmp_path, monkeypatch):
    monkeypatch.setenv("LSAN_OPTIONS", "detect_leaks=0")  # HDF5 leaks a header that it rejects
    path = convert(samples.FOLDER / "llama-fp32/single", tmp_path / "out.h5")
    intact, expected = path.read_bytes(), report("verify", path)
    structures = b"OHDR", b"FRHP", b"FHDB", b"BTHD", b"BTLF"
    offsets = [intact.index(signature) + 9 for signature in structures]
    caught = 0
    for offset in [*offsets, *np.random.default_rng(1).choice(np.flatnonzero(list(intact)), 55)]:
        path.write_bytes(intact)
        flip(path, offset)
        result = subprocess.run(
            [PROGRAM, "verify", path, "--json"], capture_output=True, text=True, check=False
        )
        assert result.stderr == ""
        assert result.returncode == 1 or json.loads(result.stdout) == expected
        caught += result.returncode
    assert caught > 50


def test_cut_file(small, tmp_path):
    content = small.read_bytes()
    end = int.from_bytes(content[28:36], "little")  # as the superblock has it
    small.write_bytes(content[: end - 1])
    message = refusal(small, tmp_path / "out.safetensors")
    assert "truncated" in message
    assert len(message.splitlines()) == 1


@pytest.mark.parametrize(
    ("mode", "fraction", "named"),
    [([], 0.5, "reserve"), ([], 0.9999, ""), (["--compress"], 0.5, "dataset 'model.")],
)
def test_disk_that_fills(wide, mode, fraction, named, tmp_path):
    path = convert(wide, tmp_path / "out.h5", *mode)
    limit = int(path.stat().st_size * fraction)
    path.unlink()
    result = subprocess.run(
        [PROGRAM, "convert", wide, path, *mode],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert "File too large" in message
    assert named in message
    assert list(tmp_path.iterdir()) == []
