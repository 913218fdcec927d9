"""The formats of PyTorch's frameworks, against files that those frameworks saved."""

import json
import shutil
import zipfile

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from support import logical, paddle_files, samples
from support.program import convert, refusal, report, reshard
from support.torch_files import (
    DATA,
    FORMATS,
    SAMPLES,
    config_of,
    expected_of,
    load,
    load_dcp,
    plain,
)

ZERO2 = "deepspeed/zero2-dp2"
STEP = "global_step3"
ITERATION = "iter_0000003"
RANK1 = f"{STEP}/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
MODEL = f"{STEP}/mp_rank_00_model_states.pt"


def state_of(checkpoint, folder, *flags):
    return logical.facts(logical.read(convert(checkpoint, folder / "state.safetensors", *flags)))


def from_sample(sample, target, *flags):
    return convert(DATA / sample, target, *config_of(sample), *flags)


def copy(sample, tmp_path):
    return shutil.copytree(DATA / sample, tmp_path / "source")


def test_every_format_has_samples():
    assert {sample.split("/")[0] for sample in SAMPLES} == set(FORMATS)


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_equals_its_expected_state(tmp_path, sample):
    expected = logical.facts(logical.read(expected_of(sample)))
    assert state_of(DATA / sample, tmp_path, *config_of(sample)) == expected
    run = report("inspect", DATA / sample)["run"]
    assert (run["step"], run["beta2"], run["weight_decay"]) == (3, 0.95, 0.1)
    assert [group["weight_decay"] for group in run["groups"]] == [0.1, 0.0]


@pytest.mark.parametrize("sample", [name for name in SAMPLES if "tied" not in name])
def test_all_hold_one_state(sample):
    reshard("diff", DATA / sample, DATA / ZERO2, *config_of(ZERO2))


@pytest.mark.parametrize("name", ["zero0-fp32", "zero0-bf16", "strided", "boxes"])
def test_less_usual_checkpoints(tmp_path, name):
    expected = logical.read(DATA / "torch" / f"{name}.safetensors")
    assert state_of(DATA / "torch" / name, tmp_path) == logical.facts(expected)


@pytest.mark.parametrize(
    "config", sorted(DATA.glob("megatron-layouts/*.json")), ids=lambda path: path.stem
)
def test_megatron_with_virtual_stages_and_experts(tmp_path, config):
    reshard("synth", config, tmp_path / "expected.safetensors")
    native = convert(config.with_suffix(""), tmp_path / "native", "--to", "native")
    for checkpoint in (native, convert(native, tmp_path / "again", "--to", "megatron")):
        reshard("diff", checkpoint, tmp_path / "expected.safetensors")


@pytest.mark.parametrize(
    ("source", "sample"), [("deepspeed/zero3-dp4", "dcp/dp3"), ("dcp/tied-frozen/dp2",) * 2]
)
def test_we_write_every_key_of_pytorchs_own(tmp_path, source, sample):
    ours = load_dcp(from_sample(source, tmp_path / "out", "--to", "dcp", "--sharding", 5))
    theirs = load_dcp(DATA / sample)
    assert {key: plain(ours[key]) for key in theirs} == {k: plain(v) for k, v in theirs.items()}


def test_megatrons_arguments_give_the_config(tmp_path):
    export = convert(DATA / "megatron/tp2-pp2", tmp_path / "hf", "--to", "hf")
    expected = json.loads((DATA / "megatron/config.json").read_text())
    assert json.loads((export / "config.json").read_text()).items() >= expected.items()


def test_roots_and_other_entries_survive_a_native_checkpoint(tmp_path):
    native = convert(DATA / "torch/boxes", tmp_path / "native", "--to", "native")
    ours = load_dcp(convert(native, tmp_path / "dcp", "--to", "dcp"))
    theirs = load_dcp(DATA / "torch/boxes")
    assert {k: plain(v) for k, v in ours.items()} == {k: plain(v) for k, v in theirs.items()}
    moved = load_dcp(convert(native, tmp_path / "moved", "--to", "dcp", "--roots", "a.b,c"))
    name = "_orig_mod.block._checkpoint_wrapped_module.grid"
    assert {f"a.b.{name}", f"c.state.{name}.exp_avg"} <= moved.keys()


@pytest.mark.parametrize("name", FORMATS)
def test_paddle_goes_there_and_back(tmp_path, name):
    source = samples.FOLDER / "llama/tp2-pp2-sharding2-v2"
    result = report("convert", source, tmp_path / "there", "--to", name, "--sharding", 3)
    assert ("records no parameter groups" in json.dumps(result)) == (name != "megatron")
    back = convert(tmp_path / "there", tmp_path / "back", "--to", "paddle", "--dtype", "bf16")
    reshard("diff", source, back)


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


def test_a_weights_only_export_reads_no_moments(tmp_path):
    source = DATA / "deepspeed/zero3-dp4"
    weights = report("convert", source, tmp_path / "hf", "--to", "hf", *config_of(ZERO2))
    everything = report("convert", source, tmp_path / "all.safetensors")
    assert weights["bytes_read"] * 3 == everything["bytes_read"]
    exported = logical.facts(logical.read(tmp_path / "hf/model.safetensors"))
    expected = logical.facts(logical.read(expected_of(ZERO2)))
    assert exported == {key: value for key, value in expected.items() if "/" not in key}


def test_shards_of_pytorch_model_bin(tmp_path):
    source = copy("torch/strided", tmp_path)
    (source / "pytorch_model.bin").rename(source / "a.bin")
    names = [*logical.read(DATA / "torch/strided.safetensors"), "tied"]
    index = source / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(names, "a.bin")}))
    reshard("diff", source, DATA / "torch/strided")
    index.write_text(json.dumps({"weight_map": dict.fromkeys([*names, "lost"], "a.bin")}))
    assert "'lost' in a.bin" in refusal(source, tmp_path / "out")
    index.write_text(json.dumps({"weight_map": {"x": "../a.bin"}}))
    assert "outside" in refusal(source, tmp_path / "out")


def test_like_keeps_the_rows_of_a_padded_vocabulary(tmp_path):
    config = json.loads(config_of(ZERO2)[1].read_text())
    (tmp_path / "padded.json").write_text(json.dumps(config | {"vocab_size": 64}))
    reshard("synth", tmp_path / "padded.json", tmp_path / "job", "--to", "deepspeed")
    ours = from_sample("dcp/dp2", tmp_path / "out", "--like", tmp_path / "job")
    ours, theirs = (load(next(f.rglob("*model_states.pt"))) for f in (ours, tmp_path / "job"))
    assert ours["param_shapes"] == theirs["param_shapes"]
    head = logical.read(expected_of("dcp/dp2"))["lm_head.weight"]
    padded = np.pad(head, [(0, 64 - len(head)), (0, 0)])
    assert plain(ours["module"]["lm_head.weight"]) == plain(padded)


def test_a_job_that_trains_a_frozen_parameter_is_refused(tmp_path):
    source = "deepspeed/tied-frozen/zero2-dp2"
    reshard("synth", config_of(source)[1], tmp_path / "job", "--to", "deepspeed")
    message = refusal(
        DATA / source, tmp_path / "out", "--like", tmp_path / "job", *config_of(source)
    )
    assert "has no optimizer state for it" in message


def with_groups(tmp_path, **settings):
    """The samples' state, as a model that PaddleNLP can build."""
    archive = convert(samples.FOLDER / "llama/single", tmp_path / "state.h5")
    with h5py.File(archive, "r+") as file:
        del file.attrs["scheduler"]
        file.attrs["groups"] = json.dumps([settings | {"params": [n for n in file if n[0] != "."]}])
    return convert(archive, tmp_path / "zero", "--to", "deepspeed")


@pytest.mark.parametrize("name", ["paddle", "paddle-unified", "paddle-flex"])
def test_paddle_gets_the_current_rate_and_is_told_the_settings(tmp_path, name):
    zero = with_groups(tmp_path, lr=0.002, initial_lr=0.5, betas=[0.8, 0.95], weight_decay=0.25)
    result = report("convert", zero, tmp_path / "out", "--to", name)
    assert paddle_files.load(tmp_path / "out/scheduler.pdparams")["last_lr"] == 0.002
    flags = "--learning_rate 0.5 --adam_beta1 0.8 --adam_beta2 0.95 --adam_epsilon 1e-08"
    assert f"{flags} --weight_decay 0.25" in json.dumps(result)


@pytest.mark.parametrize(
    "state", [{"global_step": 2, "is_hyper_param_search": False}, {"global_step": 1}]
)
def test_paddle_gets_no_trainer_state_that_would_mislead_it(tmp_path, state):
    zero = with_groups(tmp_path)
    (zero / "reshard.json").unlink()
    (zero / "trainer_state.json").write_text(json.dumps(state))
    ours = convert(zero, tmp_path / "out", "--to", "paddle") / "trainer_state.json"
    assert json.loads(ours.read_text()) == {"global_step": 2, "consumed_samples": 2}


def test_a_tie_survives_dcp_without_a_config(tmp_path):
    source = DATA / "deepspeed/tied-frozen/zero3-dp4"
    reshard("diff", source, convert(source, tmp_path / "out", "--to", "dcp", "--verify"))


@pytest.mark.parametrize("sample", [ZERO2, "megatron/tp2"])
def test_a_job_may_save_into_the_folder_that_it_resumed_from(tmp_path, sample):
    name = sample.split("/")[0]
    reshard("synth", config_of(sample)[1], tmp_path / "run", "--to", name)
    shutil.copytree(DATA / sample, tmp_path / "run", dirs_exist_ok=True)
    reshard("diff", tmp_path / "run", DATA / sample)
    result = report("inspect", tmp_path / "run")
    assert result["run"] == report("inspect", DATA / sample)["run"]
    assert "reshard.json is passed over" in json.dumps(result["notes"])


def with_two_roots(tmp_path, first, second):
    """Gives a DCP checkpoint of two dicts with the same keys, and the state of the first."""
    values = {root: np.full((4, 4), i, "f4") for i, root in enumerate((second, first))}
    save_file({f"{root}.fc.weight": v for root, v in values.items()}, tmp_path / "in.safetensors")
    flags = ["--to", "dcp", "--roots", ",optimizer"]
    source = convert(tmp_path / "in.safetensors", tmp_path / "source", *flags)
    (source / "reshard.json").unlink()
    metadata = (source / ".metadata").read_bytes()
    for root in values:  # the path (key,) becomes (root, name)
        path = b"(" + pickled(f"{root}.fc.weight") + b"t"
        assert path in metadata
        metadata = metadata.replace(path, b"(" + pickled(root) + pickled("fc.weight") + b"t")
    (source / ".metadata").write_bytes(metadata)
    return source, logical.facts({"fc.weight": values[first]})


def pickled(text):
    return b"X" + len(text).to_bytes(4, "little") + text.encode()


@pytest.mark.parametrize("roots", [("network", "ema"), ("model", "best"), ("net", "model_EMA")])
def test_the_model_is_told_from_a_copy_of_it(tmp_path, roots):
    source, expected = with_two_roots(tmp_path, *roots)
    assert state_of(source, tmp_path, "--weights-only") == expected


def test_two_likely_models_are_refused(tmp_path):
    source, _ = with_two_roots(tmp_path, "student", "teacher")
    assert "nothing tells which" in refusal(source, tmp_path / "out")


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
    ("deepspeed/zero3-dp4", RANK1.replace("rank_1", "rank_3")),  # has padding, which no task reads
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


def test_a_flipped_bit_in_a_pickle_or_a_shared_storage(tmp_path):
    source = copy("torch/strided", tmp_path)
    path = source / "pytorch_model.bin"
    intact = path.read_bytes()
    values = logical.read(DATA / "torch/strided.safetensors")["rows"].tobytes()
    for marker in (b"every_other", values):
        data = bytearray(intact)
        data[data.index(marker)] ^= 1
        path.write_bytes(data)
        assert "checksum" in refusal(source, tmp_path / "out")


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    """Saves a zip again, with valid CRCs, after `change` has seen each entry's name and bytes."""
    with zipfile.ZipFile(path) as old:
        entries = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, data in entries.items():
            new.writestr(name, change(name, data))


def test_a_tensor_beyond_its_storage_is_refused(tmp_path):
    source = copy(ZERO2, tmp_path)
    rewrite(source / MODEL, lambda name, data: data[:100] if name.endswith("data/0") else data)
    assert "of a storage of 50" in refusal(source, tmp_path / "out")


def test_megatron_needs_rules_to_take_another_frameworks_tensors(tmp_path):
    assert "--config" in refusal(DATA / ZERO2, tmp_path / "out", "--to", "megatron")


def test_other_containers_are_refused_by_name(tmp_path):
    source = copy(ZERO2, tmp_path)
    rewrite(source / MODEL, lambda _, data: data, zipfile.ZIP_DEFLATED)
    assert "is compressed" in refusal(source, tmp_path / "out")
    (source / MODEL).write_bytes(b"\x80\x02\x8a\x0a" + bytes(100))
    assert "before PyTorch 1.6" in refusal(source, tmp_path / "out")


def test_metadata_for_each_rank_is_refused_by_name(tmp_path):
    source = copy("dcp/dp2", tmp_path)
    (source / ".metadata").rename(source / "__0.metadata")
    assert "use_collectives=False" in refusal(source, tmp_path / "out")
