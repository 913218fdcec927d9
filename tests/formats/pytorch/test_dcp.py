"""DCP keeps its source's tree, declares what other formats cannot hold, and guesses no setting."""

import json
import re
import shutil
import zipfile

import h5py
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from support import DATA, samples
from support.program import convert, refusal, report, reshard
from support.torch_files import (
    config_of,
    copy,
    from_sample,
    load,
    load_dcp,
    plain,
    read_metadata,
)

TREES = DATA / "dcp-trees"
JOBS = sorted(path.parent.name for path in TREES.glob("*/.metadata"))
ONLY_DCP = {
    "several": "optimizer",
    "critic": "other-weights",
    "complex128": "other-weights",
}
SETTINGS = ["--settings", "lr=0.5,beta1=0.7,beta2=0.75,epsilon=1e-6,weight_decay=0.25"]


def tree_of(folder):
    """Each key's path, and its whole tensor or else the very bytes of its archive."""
    metadata = read_metadata(folder)
    tree = load_dcp(folder)
    for index, place in metadata["storage_data"].items():
        key, start = index.state["fqn"], place.state["offset"]
        if not isinstance(tree[key], np.ndarray):
            data = (folder / place.state["relative_path"]).read_bytes()
            tree[key] = data[start : start + place.state["length"]]
    return {key: (metadata["planner_data"][key], plain(value)) for key, value in tree.items()}


def without(tree, root):
    return {key: value for key, value in tree.items() if not key.startswith(root)}


def asked_to_drop(source, target, *flags):
    return re.search(r"--drop\s+([\w,-]+)\s*$", refusal(source, target, *flags))[1]


def actions(*arguments):
    return " ".join(report("convert", *arguments)["actions"])


def group(folder, number):
    start = f"optimizer.param_groups.{number}."
    return {k.removeprefix(start): v for k, v in load_dcp(folder).items() if k.startswith(start)}


def bare_state(tmp_path, job="plain"):
    """The job's tensors and step, as from a framework that records no settings."""
    archive = convert(TREES / job, tmp_path / "bare.h5")
    with h5py.File(archive, "r+") as file:
        for key in ("groups", "by_format", "learning_rate", "beta1", "beta2", "epsilon"):
            file.attrs.pop(key, None)
        del file.attrs["weight_decay"]
    return archive


# ---- The same format. ----


@pytest.mark.parametrize("job", JOBS)
def test_only_the_chunks_change(tmp_path, job):
    ranks = 2 if job == "extras" else 3
    ours = convert(TREES / job, tmp_path / "out", "--sharding", ranks, "--verify")
    assert tree_of(ours) == tree_of(TREES / job)
    assert len(list(ours.glob("*.distcp"))) == ranks
    assert tree_of(convert(ours, tmp_path / "again")) == tree_of(TREES / job)


@pytest.mark.parametrize("between", ["native", "safetensors", "hdf5"])
@pytest.mark.parametrize("job", [job for job in JOBS if job not in ONLY_DCP])
def test_the_tree_comes_back_from_our_own_formats(tmp_path, job, between):
    middle = convert(TREES / job, tmp_path / "middle", "--to", between)
    ours = convert(middle, tmp_path / "out", "--to", "dcp")
    assert tree_of(ours) == tree_of(TREES / job)


def test_other_roots_move_keys_and_paths(tmp_path):
    ours = tree_of(convert(TREES / "groups", tmp_path / "out", "--roots", "app.net,app.optim"))
    roots = {"model": ("app", "net"), "optimizer": ("app", "optim")}
    paths = [(roots[p[0]] + p[1:], value) for p, value in tree_of(TREES / "groups").values()]
    assert ours == {".".join(map(str, path)): (path, value) for path, value in paths}


def test_an_old_pytorch_gets_only_the_classes_that_it_has(tmp_path):
    def classes(folder):
        return re.findall(rb"_?MEM_FORMAT_ENCODING|_shard\.", (folder / ".metadata").read_bytes())

    old = TREES / "torch-2.1"
    for flags in ([], ["--weights-only"]):
        ours = convert(old, tmp_path / f"out{len(flags)}", *flags)
        assert set(classes(ours)) == set(classes(old))
        assert read_metadata(ours).keys() == read_metadata(old).keys()
    groups = report("inspect", old)["run"]["groups"]
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0.01, 0.01)]


def test_like_an_old_job_lists_the_groups_in_one_item(tmp_path):
    old = TREES / "torch-2.1"
    ours = convert(bare_state(tmp_path, "torch-2.1"), tmp_path / "out", "--like", old)
    assert tree_of(ours).keys() == tree_of(old).keys()
    (written,), (own,) = (load_dcp(folder)["optim.param_groups"] for folder in (ours, old))
    assert written.items() >= own.items()


def test_a_trainers_two_folders_stay_two(tmp_path):
    source = TREES / "trainer"
    ours = convert(source, tmp_path / "out", "--sharding", 3)
    for name in ("pytorch_model_fsdp_0", "optimizer_0"):
        assert tree_of(ours / name) == tree_of(source / name)
    assert len(list(ours.glob("optimizer_0/*.distcp"))) == 3
    state = dict(safetensors.deserialize(convert(source, tmp_path / "a.safetensors").read_bytes()))
    moment = load_dcp(source / "optimizer_0")["optimizer.state.a.weight.exp_avg"]
    assert state["a.weight/moment1"]["data"] == moment.tobytes()
    weights = convert(source, tmp_path / "weights", "--weights-only")
    assert tree_of(weights) == tree_of(source / "pytorch_model_fsdp_0")
    assert not (weights / "optimizer_0").exists()


def test_files_of_an_earlier_save_stay_behind(tmp_path):
    source = shutil.copytree(TREES / "plain", tmp_path / "source")
    shutil.copy(source / "__1_0.distcp", source / "__2_0.distcp")
    ours = convert(source, tmp_path / "out")
    assert sorted(path.name for path in ours.glob("*.distcp")) == ["__0_0.distcp", "__1_0.distcp"]


@pytest.mark.parametrize("job", ["plain", "trainer"])
def test_a_job_may_save_over_our_folder(tmp_path, job):
    ours = convert(TREES / job, tmp_path / "last", "--sharding", 3)
    shutil.copytree(TREES / job, ours, dirs_exist_ok=True)
    result = report("verify", ours)
    assert result["ok"]
    assert "reshard.json is passed over" in json.dumps(result)
    reshard("diff", ours, TREES / job)


# ---- State that a target cannot hold. ----


def test_a_data_loader_fits_only_its_own_ranks(tmp_path):
    source, flags = TREES / "extras", [tmp_path / "out", "--sharding", 3]
    assert asked_to_drop(source, *flags) == "dataloader"
    native = convert(source, tmp_path / "native", "--to", "native")
    assert asked_to_drop(native, *flags, "--to", "dcp") == "dataloader"
    assert "leave 'dataloader." in actions(source, *flags, "--drop", "dataloader")
    assert tree_of(tmp_path / "out") == without(tree_of(source), "dataloader.")


@pytest.mark.parametrize(
    ("job", "names"),
    [
        *ONLY_DCP.items(),
        ("extras", "client-state,dataloader,scheduler"),
        ("adafactor", "optimizer"),
        ("ema", "ema"),
        ("missed-steps", "step-counts"),
        ("groups", "idle-parameters"),
    ],
)
def test_another_framework_needs_the_loss_accepted(tmp_path, job, names):
    flags = [TREES / job, tmp_path / "out", "--to", "deepspeed"]
    assert sorted(asked_to_drop(*flags).split(",")) == names.split(",")
    convert(*flags, "--drop", names)


def test_a_generators_state_is_only_reported(tmp_path):
    flags = ["--to", "deepspeed", "--drop", "client-state,dataloader,scheduler"]
    assert "random states ('rng')" in str(
        report("convert", TREES / "extras", tmp_path / "o", *flags)
    )


def test_momentum_needs_no_step(tmp_path):
    ours = convert(TREES / "sgd", tmp_path / "out", "--to", "deepspeed", "--verify")
    assert load(next(ours.rglob("*model_states.pt")))["global_steps"] == 0


def test_a_cast_that_masters_would_undo_is_refused(tmp_path):
    flags = [TREES / "plain", tmp_path / "out", "--dtype", "fp16"]
    assert "--weights-only" in refusal(*flags)
    assert load_dcp(convert(*flags, "--weights-only"))["model.a.weight"].dtype == "f2"


def test_the_global_batch_is_told(tmp_path):
    archive = convert(TREES / "plain", tmp_path / "state.h5")
    with h5py.File(archive, "r+") as file:
        file.attrs["by_format"] = json.dumps({"deepspeed": {"global_batch_size": 24}})
    assert "global batch of 24 " in actions(archive, tmp_path / "out", "--to", "dcp")


def test_a_count_of_steps_is_translated(tmp_path):
    for job in ("plain", "sgd"):
        assert report("inspect", TREES / job)["run"].get("step") == {"plain": 3}.get(job)
    ours = convert(TREES / "plain", tmp_path / "out", "--to", "deepspeed")
    assert load(next(ours.rglob("*model_states.pt")))["global_steps"] == 3


@pytest.mark.parametrize(("job", "name"), ONLY_DCP.items())
def test_our_own_formats_refuse_what_they_cannot_hold(tmp_path, job, name):
    assert asked_to_drop(TREES / job, tmp_path / "all.safetensors") == name


def test_a_dropped_average_is_not_written(tmp_path):
    ours = convert(TREES / "ema", tmp_path / "out", "--drop", "ema")
    assert tree_of(ours) == without(tree_of(TREES / "ema"), "ema.")


@pytest.mark.parametrize("job", JOBS)
def test_no_training_state_blocks_the_weights(tmp_path, job):
    assert report("verify", TREES / job)["ok"]
    flags = [TREES / job, tmp_path / "out.safetensors", "--weights-only"]
    if ONLY_DCP.get(job) == "other-weights":
        flags += ["--drop", asked_to_drop(*flags)]
    written = safetensors.deserialize(convert(*flags).read_bytes())
    expected = {
        re.sub(r"^(model|net)\.|_orig_mod\.|_checkpoint_wrapped_module\.", "", key): value.tobytes()
        for key, value in load_dcp(TREES / job).items()
        if key.startswith(("model.", "net.")) and value.dtype != "c16"
    }
    assert {key: tensor["data"] for key, tensor in written} == expected


def test_hdf5_holds_complex_numbers_as_h5py_does(tmp_path):
    with h5py.File(convert(TREES / "complex64", tmp_path / "out.h5")) as file:
        assert file["turns/weight"][:].tolist() == [1 + 2j, 3 - 4j]


# ---- Damage. ----


def spoil(source, key, old, new, keeps_crc=False):
    """Replaces bytes in the archives of the keys that match."""
    for index, place in read_metadata(source)["storage_data"].items():
        path = source / place.state["relative_path"]
        if not re.fullmatch(key, f"{path.name}:{index.state['fqn']}"):
            continue
        data = bytearray(path.read_bytes())
        where = slice(place.state["offset"], place.state["offset"] + place.state["length"])
        assert old in data[where]
        data[where] = data[where].replace(old, new)
        if keeps_crc:
            crcs = (zipfile.crc32(value).to_bytes(4, "little") for value in (old, new))
            data[where] = data[where].replace(*crcs)
        path.write_bytes(data)


def test_damage_in_a_carried_entry_is_found(tmp_path):
    average = load_dcp(TREES / "ema")["ema.a.weight"][0].tobytes()
    for job, key, old in (("ema", "__0.*:ema.a.weight", average), ("extras", ".*began", b"date")):
        source = shutil.copytree(TREES / job, tmp_path / job)
        spoil(source, key, old, bytes(len(old)))
        assert "checksum" in refusal(source, tmp_path / "out")
        assert "checksum" in report("verify", source, status=1)["faults"][0]
        convert(source, tmp_path / f"{job}.safetensors", "--weights-only")


def test_counts_that_differ_from_file_to_file_are_of_two_saves(tmp_path):
    source = shutil.copytree(DATA / "dcp/dp3", tmp_path / "source")
    three, four = np.float32(3).tobytes(), np.float32(4).tobytes()
    spoil(source, r"__1_0.distcp:.*\.step", three, four, keeps_crc=True)
    assert "two saves" in " ".join(refusal(source, tmp_path / "out").split())


# ---- Settings. ----


@pytest.mark.parametrize("name", ["dcp", "deepspeed"])
def test_unknown_settings_are_refused(tmp_path, name):
    message = refusal(bare_state(tmp_path), tmp_path / "out", "--to", name)
    assert "lr=X,beta1=X,beta2=X,epsilon=X,weight_decay=X" in message


def test_settings_come_from_the_option(tmp_path):
    bare = bare_state(tmp_path)
    for name in ("dcp", "deepspeed"):
        flags = [bare, tmp_path / name, "--to", name, *SETTINGS]
        assert asked_to_drop(*flags) == "groups"
        assert "fused=true" in actions(*flags, "--drop", "groups")
    flags = [tmp_path / "out", "--to", "dcp", "--settings", f"{SETTINGS[1]},fused=true"]
    flags += ["--drop", "groups"]
    assert "fused" not in actions(bare, *flags)
    expected = {"lr": 0.5, "betas": (0.7, 0.75), "eps": 1e-6, "fused": True}
    matrices = {"weight_decay": 0.25, "params": ["a.weight", "b.weight"]}
    assert group(flags[0], 0).items() >= (expected | matrices).items()
    assert group(flags[0], 1).items() >= (expected | {"weight_decay": 0}).items()


def test_paddles_trainer_decays_by_name(tmp_path):
    archive = bare_state(tmp_path)
    with h5py.File(archive, "r+") as file:
        file.attrs["by_format"] = json.dumps({"paddle": {}})
        file.move("a.bias", "a.gain")
        file.move("b.weight", "b.bias_table")
    ours = convert(archive, tmp_path / "out", "--to", "dcp", *SETTINGS)
    assert sorted(group(ours, 0)["params"]) == ["a.gain", "a.weight"]
    assert group(ours, 1).items() >= {"params": ["b.bias_table"], "weight_decay": 0}.items()


def test_the_option_changes_the_kernel_of_a_kept_tree(tmp_path):
    ours = convert(TREES / "plain", tmp_path / "out", "--settings", "fused=true")
    assert group(ours, 0) == group(TREES / "plain", 0) | {"fused": True}
    assert load_dcp(ours).keys() == load_dcp(TREES / "plain").keys()


def test_like_gives_the_groups_and_the_kernel_and_the_source_the_rest(tmp_path):
    ours = convert(TREES / "plain", tmp_path / "out", "--like", TREES / "groups")
    members = [group(ours, number)["params"] for number in range(3)]
    assert members == [["a.weight", "b.weight"], [], ["a.bias"]]
    assert group(TREES / "plain", 0)["fused"] is None
    assert group(ours, 0).items() >= {"fused": True, "betas": (0.8, 0.95)}.items()


def test_a_group_that_joins_different_settings_is_refused(tmp_path):
    two = convert(
        bare_state(tmp_path), tmp_path / "two", "--to", "dcp", *SETTINGS, "--drop", "groups"
    )
    assert asked_to_drop(two, tmp_path / "out", "--like", TREES / "plain") == "groups"


def test_paddles_arguments_count_before_the_jobs(tmp_path):
    source = samples.FOLDER / "llama/single"
    job = tmp_path / "job"
    bare = shutil.copytree(source, tmp_path / "bare")
    (bare / "training_args.bin").unlink()
    assert "--settings" in refusal(bare, tmp_path / "out", "--to", "dcp")
    target = ["--to", "dcp", "--drop", "step-counts"]  # the beta powers are of other betas
    flags = [*target, "--dry-run", "--settings", SETTINGS[1].removeprefix("lr=0.5,")]
    assert "initial_lr" in actions(bare, job, *flags)
    convert(bare, job, *target, *SETTINGS)
    ours = group(convert(source, tmp_path / "out", "--like", job), 0)
    assert (ours["betas"], ours["eps"], ours["weight_decay"]) == ((0.9, 0.999), 1e-8, 0)


def test_momentum_gets_nothing_of_adams(tmp_path):
    bare = bare_state(tmp_path, "sgd")
    assert "--like" in refusal(bare, tmp_path / "out", "--to", "dcp", *SETTINGS)
    ours = convert(bare, tmp_path / "out", "--like", TREES / "sgd")
    assert {k: plain(v) for k, v in load_dcp(ours).items()} == {
        k: plain(v) for k, v in load_dcp(TREES / "sgd").items()
    }


# ---- Tied names. ----


@pytest.mark.parametrize(
    ("config", "names", "is_whole"),
    [
        ({"architectures": ["XForCausalLM"]}, ["embed.weight"], False),
        ({"architectures": ["XForCausalLM"]}, ["embed.weight", "head.weight"], True),
        ({"architectures": ["XModel"], "tie_word_embeddings": True}, ["embed.weight"], True),
        ({"is_encoder_decoder": True}, ["shared.weight", "lm_head.weight"], False),
        ({"architectures": ["XEncoderModel"]}, ["shared.weight"], False),
        ({"architectures": ["XForPreTraining"]}, ["embed.weight", "predictions.bias"], False),
        ({"architectures": ["XForPreTraining"]}, ["embed.weight"], True),
    ],
)
def test_tied_names_that_no_rule_gives_are_refused(tmp_path, config, names, is_whole):
    source = tmp_path / "source"
    source.mkdir()
    tensors = {name: np.ones(7 if name.endswith("bias") else (7, 2), "f4") for name in names}
    save_file(tensors, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps(config | {"model_type": "x", "vocab_size": 7}))
    flags = [source, tmp_path / "out", "--to", "dcp"]
    flags += [] if is_whole else ["--drop", asked_to_drop(*flags)]
    assert load_dcp(convert(*flags)).keys() == {f"model.{name}" for name in names}


def test_a_tied_name_that_the_job_lacks_does_not_appear(tmp_path):
    sample = "dcp/tied-frozen/dp2"
    source = shutil.copytree(DATA / sample, tmp_path / "source")
    metadata = (source / ".metadata").read_bytes()
    (source / ".metadata").write_bytes(metadata.replace(b"model.lm_head.", b"other.lm_head."))
    ours = convert(source, tmp_path / "out", *config_of(sample), "--drop", "other-weights")
    assert load_dcp(ours).keys() == without(load_dcp(source), "other.").keys()


def test_a_tie_survives_dcp_without_a_config(tmp_path):
    source = DATA / "deepspeed/tied-frozen/zero3-dp4"
    reshard("diff", source, convert(source, tmp_path / "out", "--to", "dcp", "--verify"))


# ---- PyTorch's own saves. ----


@pytest.mark.parametrize(
    ("source", "sample"), [("deepspeed/zero3-dp4", "dcp/dp3"), ("dcp/tied-frozen/dp2",) * 2]
)
def test_we_write_every_key_of_pytorchs_own(tmp_path, source, sample):
    ours = load_dcp(from_sample(source, tmp_path / "out", "--to", "dcp", "--sharding", 5))
    theirs = load_dcp(DATA / sample)
    assert {key: plain(ours[key]) for key in theirs} == {k: plain(v) for k, v in theirs.items()}


def test_metadata_for_each_rank_is_refused_by_name(tmp_path):
    source = copy("dcp/dp2", tmp_path)
    (source / ".metadata").rename(source / "__0.metadata")
    assert "use_collectives=False" in refusal(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [("num_hidden_layers", 1, "model.layers."), ("intermediate_size", 2, "has shape")],
)
@pytest.mark.parametrize("sample", ["dcp/dp2", "deepspeed/zero2-dp2"])
def test_a_config_that_is_not_the_models_is_no_damage(tmp_path, sample, key, change, cause):
    source, true = copy(sample, tmp_path), config_of(sample)
    config = json.loads(true[1].read_text())
    (source / "config.json").write_text(json.dumps(config | {key: config[key] + change}))
    for message in (refusal(source, tmp_path / "out"), reshard("verify", source, status=2).stderr):
        assert "is not the model that its config describes" in message
        assert cause in message
        assert "damaged" not in message

    # The advice works, but --config cannot change what no shape shows.
    out = convert(source, tmp_path / "out", "--to", "native", *true)
    reshard("diff", out, DATA / sample)
    other = tmp_path / "other.json"
    other.write_text('{"model_type": "my_model"}')
    convert(source, tmp_path / "as-stored", "--sharding", 3, "--config", other)
    other.write_text(json.dumps(config | {"num_attention_heads": 1}))
    assert "num_attention_heads is 1" in refusal(source, tmp_path / "bad", "--config", other)

    largest = max((path for path in source.rglob("*.*")), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    assert "is damaged" in reshard("verify", source, status=1).stdout
