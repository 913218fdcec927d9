"""What DCP, DeepSpeed and Megatron have in common, against files that those frameworks saved."""

import json
import shutil
import zipfile

import numpy as np
import pytest

from support import DATA, logical
from support.program import convert, refusal, report, reshard
from support.torch_files import FORMATS, SAMPLES, config_of, copy, expected_of, rewrite

ZERO2 = "deepspeed/zero2-dp2"
STEP = "global_step3"
ITERATION = "iter_0000003"
RANK1 = f"{STEP}/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
MODEL = f"{STEP}/mp_rank_00_model_states.pt"


def state_of(checkpoint, folder, *flags):
    return logical.facts(logical.read(convert(checkpoint, folder / "state.safetensors", *flags)))


def test_every_format_has_samples():
    assert {sample.split("/")[0] for sample in SAMPLES} == set(FORMATS)


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_equals_its_expected_state(tmp_path, sample):
    expected = logical.facts(logical.read(expected_of(sample)))
    assert state_of(DATA / sample, tmp_path, *config_of(sample)) == expected
    run = report("inspect", DATA / sample)["run"]
    assert (run["step"], run["beta2"], run["weight_decay"]) == (3, 0.95, 0.1)
    assert [group["weight_decay"] for group in run["groups"]] == [0.1, 0.0]


@pytest.mark.parametrize("name", ["zero0-fp32", "zero0-bf16", "strided", "boxes"])
def test_less_usual_checkpoints(tmp_path, name):
    expected = logical.read(DATA / "torch" / f"{name}.safetensors")
    assert state_of(DATA / "torch" / name, tmp_path) == logical.facts(expected)


@pytest.mark.parametrize("name", FORMATS)
def test_bytes_do_not_depend_on_threads_or_memory(tmp_path, name):
    config = json.loads(config_of(ZERO2)[1].read_text()) | {"hidden_size": 256, "vocab_size": 4201}
    (tmp_path / "config.json").write_text(json.dumps(config))
    trees = []
    for flags in (["--threads", 1], ["--threads", 4, "--memory", "256K"]):
        out = tmp_path / str(len(trees))
        reshard("synth", tmp_path / "config.json", out, "--to", name, *flags)
        trees.append({p.relative_to(out): p.read_bytes() for p in out.rglob("*") if p.is_file()})
    assert trees[0] == trees[1]
    (out / "reshard.json").unlink()  # which leaves the zips' own CRCs, of entries over 4 MiB too
    assert report("verify", out)["ok"]
    assert all(zipfile.ZipFile(path).testzip() is None for path in out.rglob("*.pt"))


@pytest.mark.parametrize("sample", [ZERO2, "megatron/tp2"])
def test_a_job_may_save_into_the_folder_that_it_resumed_from(tmp_path, sample):
    name = sample.split("/")[0]
    reshard("synth", config_of(sample)[1], tmp_path / "run", "--to", name)
    shutil.copytree(DATA / sample, tmp_path / "run", dirs_exist_ok=True)
    reshard("diff", tmp_path / "run", DATA / sample)
    result = report("inspect", tmp_path / "run")
    assert result["run"] == report("inspect", DATA / sample)["run"]
    assert "reshard.json is passed over" in json.dumps(result["notes"])


# ---- Damage. ----


def flip_in_tensor(path, expected):
    """Flips a bit in the first run of a tensor's bytes that the file has."""
    data = bytearray(path.read_bytes())
    runs = (np.ascontiguousarray(t).tobytes() for k, t in expected.items() if "/moment1" in k)
    found = (data.find(run[at : at + 16]) for run in runs for at in range(0, len(run) - 16, 16))
    data[next(at for at in found if at >= 0) + 1] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip_in_tensor,
    "cut": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path, _: path.write_bytes(b""),
    "removed": lambda path, _: path.unlink(),
}
DATA_FILES = [
    (ZERO2, RANK1),
    ("deepspeed/zero3-dp4", RANK1.replace("rank_1", "rank_3")),  # has padding, which nothing reads
    ("deepspeed/universal-from-zero2", f"{STEP}_universal/zero/lm_head.weight/exp_avg.pt"),
    ("dcp/dp3", "__2_0.distcp"),
    ("megatron/tp2-dp2-buckets", f"{ITERATION}/__1_0.distcp"),
    ("megatron/tp2-pp2-legacy", f"{ITERATION}/mp_rank_01_001/model_optim_rng.pt"),
    ("megatron/tp2-dp2-legacy", f"{ITERATION}/mp_rank_01/distrib_optim.pt"),
]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("sample", "name"), DATA_FILES)
def test_damage_names_the_file(tmp_path, sample, name, damage):
    source = copy(sample, tmp_path)
    DAMAGE[damage](source / name, logical.read(expected_of(sample)))
    is_listed = "universal" not in sample or damage != "removed"
    message = refusal(source, tmp_path / "out", "--to", "native")
    assert (name if is_listed else "moment1 of 'lm_head.weight'") in message


def test_a_tensor_beyond_its_storage_is_refused(tmp_path):
    source = copy(ZERO2, tmp_path)
    rewrite(source / MODEL, lambda name, data: data[:100] if name.endswith("data/0") else data)
    assert "of a storage of 50" in refusal(source, tmp_path / "out")


def test_other_containers_are_refused_by_name(tmp_path):
    source = copy(ZERO2, tmp_path)
    rewrite(source / MODEL, lambda _, data: data, zipfile.ZIP_DEFLATED)
    assert "is compressed" in refusal(source, tmp_path / "out")
    (source / MODEL).write_bytes(b"\x80\x02\x8a\x0a" + bytes(100))
    assert "before PyTorch 1.6" in refusal(source, tmp_path / "out")
