"""The deepspeed format, against files that DeepSpeed saved."""

import json
import pickletools
import shutil
import zipfile

import numpy as np
import pytest

from support import DATA, logical
from support.program import convert, refusal, report, reshard
from support.torch_files import (
    Inert,
    config_of,
    copy,
    entry,
    expected_of,
    from_sample,
    load,
    pickled,
    plain,
    rewrite,
)

ZERO2 = "deepspeed/zero2-dp2"
JOBS = DATA / "deepspeed-jobs"
STEP = "global_step3"
RANK1 = f"{STEP}/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"


# ---- Layouts. ----


def optimizer_state(path):
    """What DeepSpeed's loader and its converters take from an optimizer file."""
    state = load(path)["optimizer_state_dict"]
    inner = state.get("base_optimizer_state") or state["optimizer_state_dict"]
    keys = ["single_partition_of_fp32_groups", "fp32_flat_groups", "partition_count"]
    keys += ["group_paddings", "param_alignment_paddings", "loss_scaler"]
    if "round-robin" not in str(path):  # DeepSpeed's own is wrong then
        keys.append("param_slice_mappings")
    settings = ["lr", "betas", "eps", "weight_decay", "params"]
    return {
        **{key: plain(state.get(key)) for key in keys},
        "state": [
            plain([int(s["step"]), s["exp_avg"], s["exp_avg_sq"]]) for s in inner["state"].values()
        ],
        "groups": [[group[key] for key in settings] for group in inner["param_groups"]],
    }


def model_state(path):
    state = load(path)
    keys = ["module", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"]
    return {key: plain(state[key] or None) for key in [*keys, "global_steps", "dp_world_size"]}


def assert_same_zero_files(ours, theirs):
    names = sorted(path.name for path in (theirs / STEP).iterdir())
    assert sorted(path.name for path in (ours / STEP).iterdir()) == names
    assert (ours / "latest").read_text() == STEP
    for name in names:
        read = optimizer_state if "optim" in name else model_state
        assert read(ours / STEP / name) == read(theirs / STEP / name), name


@pytest.mark.parametrize(
    ("source", "flags", "sample"),
    [
        ("deepspeed/zero3-dp4", "--sharding 2 --strategy stage2", ZERO2),
        ("deepspeed/universal-from-zero3", "--sharding 2 --strategy v2", "deepspeed/zero1-dp2"),
        ("megatron/tp2-dp2-buckets", "--sharding 2 --strategy stage3", "deepspeed/zero3-dp2"),
        ("dcp/dp3", "--sharding 4 --strategy stage2 --dtype bf16", "deepspeed/zero2-dp4"),
        (
            "deepspeed/zero2-dp3-round-robin",
            "--sharding 4 --strategy stage3",
            "deepspeed/zero3-dp4",
        ),
        (
            "deepspeed/tied-frozen/zero3-dp4",
            "--sharding 2 --strategy stage2",
            "deepspeed/tied-frozen/zero2-dp2",
        ),
        ("dcp/tied-frozen/dp2", "--sharding 4 --dtype bf16", "deepspeed/tied-frozen/zero3-dp4"),
    ],
)
def test_we_write_deepspeeds_own_files(tmp_path, source, flags, sample):
    ours = from_sample(source, tmp_path / "out", "--to", "deepspeed", *flags.split())
    assert_same_zero_files(ours, DATA / sample)


@pytest.mark.parametrize(
    "job", ["zero2-dp3-round-robin", "zero2-dp2-aligned", "zero3-dp3-subgroups"]
)
def test_like_takes_a_jobs_layout(tmp_path, job):
    ours = from_sample("deepspeed/zero1-dp2", tmp_path / job, "--like", DATA / "deepspeed" / job)
    assert_same_zero_files(ours, DATA / "deepspeed" / job)


@pytest.mark.parametrize("between", ["native", "safetensors", "hdf5", "dcp"])
def test_groups_survive_other_formats_without_a_family(tmp_path, between):
    middle = convert(DATA / "deepspeed/zero3-dp2", tmp_path / "middle", "--to", between)
    flags = ["--to", "deepspeed", "--sharding", 4, "--strategy", "stage2", "--dtype", "bf16"]
    assert_same_zero_files(convert(middle, tmp_path / "out", *flags), DATA / "deepspeed/zero2-dp4")


def test_the_files_of_a_transformers_trainer_travel(tmp_path):
    source = copy(ZERO2, tmp_path)
    files = {"scheduler.pt": "schedule", "trainer_state.json": "{}", f"{STEP}/notes.txt": "mine"}
    for name, text in files.items():
        (source / name).write_text(text)
    ours = convert(source, tmp_path / "out", "--sharding", 4)
    assert {name: (ours / name).read_text() for name in files} == files


# ---- The source's tree. ----


def typed(value):
    """A value with its classes, to compare. The order of a dict's keys counts."""
    if isinstance(value, np.ndarray):
        return plain(value)
    parts = vars(value) if isinstance(value, Inert) else getattr(value, "__dict__", None)
    if isinstance(value, dict):
        return type(value).__name__, [(k, typed(v)) for k, v in value.items()], typed(parts)
    if isinstance(value, Inert):
        return type(value).__name__, typed(parts)
    if isinstance(value, list | tuple):
        return type(value).__name__, [typed(item) for item in value]
    return value.__name__ if isinstance(value, type) else repr(value)


def trees(folder):
    files = sorted(folder.glob("*/*_states.pt"))
    return {str(path.relative_to(folder)): typed(load(path)) for path in files}


def model_file(folder, rank=0):
    return load(sorted(folder.glob("*/*model_states.pt"))[rank])


@pytest.fixture(autouse=True)
def dicts_of_any_class(monkeypatch):
    monkeypatch.setattr(Inert, "__setitem__", lambda *words: setattr(*words), raising=False)


@pytest.mark.parametrize(
    ("source", "stop"),
    [
        ("deepspeed-jobs/client-state", None),
        ("deepspeed-jobs/client-state", "native"),
        ("deepspeed-jobs/client-state", "safetensors"),
        ("deepspeed-jobs/client-state", "hdf5"),
        ("deepspeed-jobs/first-step", "safetensors"),
        ("deepspeed-jobs/first-step-fp32", "native"),
        ("deepspeed-jobs/sgd", None),
        ("deepspeed-jobs/fp16", "hdf5"),
        ("deepspeed/zero1-dp2", None),
    ],
)
def test_other_ranks_and_back_give_the_same_files(tmp_path, source, stop):
    middle = convert(DATA / source, tmp_path / "middle", "--sharding", 4, "--verify")
    if stop:
        middle = convert(middle, tmp_path / "stop", "--to", stop)
    ours = convert(middle, tmp_path / "out", "--to", "deepspeed", "--sharding", 2)
    assert (ours / "latest").read_text() == (DATA / source / "latest").read_text()
    if "zero1" in source:  # whose batch of 2 does not fit 4 ranks
        assert model_file(ours)["ds_config"]["train_batch_size"] == 2
        assert model_file(ours)["ds_config"]["train_micro_batch_size_per_gpu"] == 1
        assert model_file(ours)["frozen_param_fragments"] is None
    else:
        restore_micro_batch(ours)
        assert trees(ours) == trees(DATA / source)


def restore_micro_batch(folder):
    """Two passes of 1 make the batch of one pass of 2, and a micro-batch never grows."""
    key = pickled("train_micro_batch_size_per_gpu")
    passes = pickled("gradient_accumulation_steps") + b"K\x02"
    for path in folder.glob("*/*_states.pt"):
        rewrite(path, lambda _, b: b.replace(key + b"K\x01", key + b"K\x02").replace(passes, b""))


@pytest.mark.parametrize(
    "source",
    [
        "deepspeed-jobs/no-zero",
        "torch/zero0-fp32",
        "deepspeed/zero1-dp4-fp32-accumulation",
        "deepspeed/zero2-dp2-aligned",
        "deepspeed/zero3-dp3-subgroups",
        "deepspeed/tied-frozen/zero2-dp2",
    ],
)
def test_the_same_topology_gives_the_same_files(tmp_path, source):
    assert trees(convert(DATA / source, tmp_path / "out", "--verify")) == trees(DATA / source)


@pytest.mark.parametrize("ranks", [1, 3])
def test_each_sub_group_counts_its_own_steps(tmp_path, ranks):
    """AdamW adds to a step tensor in place, so one that sub-groups share would run ahead."""
    ours = convert(DATA / "deepspeed/zero3-dp3-subgroups", tmp_path / "out", "--sharding", ranks)
    path = min(ours.glob("*/*optim_states.pt"))
    states = load(path)["optimizer_state_dict"]["optimizer_state_dict"]["state"].values()
    steps = [state["step"] for state in states]
    assert [int(step) for step in steps] == [3] * {1: 9, 3: 5}[ranks]
    storages = [entry for entry in zipfile.ZipFile(path).infolist() if entry.file_size == 4]
    assert len(storages) == sum(isinstance(step, np.ndarray) for step in steps)


def test_shared_client_state_stays_shared(tmp_path):
    state = model_file(convert(JOBS / "client-state", tmp_path / "out", "--strategy", "stage3"), 1)
    assert state["arguments"].state["shared"] is state["counts"].seen
    assert state["module"]["counter._extra_state"] == {"calls": 2}


@pytest.mark.parametrize("stage", ["stage2", "stage3"])
def test_excluded_frozen_parameters_stay_excluded(tmp_path, stage):
    flags = ["--sharding", 4, "--strategy", stage]
    state = model_file(convert(JOBS / "frozen-excluded", tmp_path / "out", *flags))
    assert (state["frozen_param_shapes"], state["frozen_param_fragments"]) == (None, None)
    assert ("last.weight" in state["module"]) == (stage == "stage3")  # a tie's placeholder


@pytest.mark.parametrize("stop", [None, "deepspeed", "native", "safetensors"])
def test_a_save_without_its_frozen_weights_is_no_whole_model(tmp_path, stop):
    source = JOBS / "frozen-excluded"
    if stop:
        source = convert(source, tmp_path / "stop", "--to", stop)
    for flags in ([], ["--weights-only"]):
        message = refusal(source, tmp_path / "out", "--to", "dcp", *flags)
        assert "exclude_frozen_parameters" in message
        assert message.endswith("--drop frozen-weights\n")
    convert(source, tmp_path / "out", "--to", "dcp", "--drop", "frozen-weights")


def test_our_own_files_do_not_pass_for_such_a_save(tmp_path):
    ours = convert(DATA / "deepspeed/zero1-dp2", tmp_path / "ours", "--strategy", "stage2")
    assert model_file(ours)["frozen_param_shapes"] is None
    convert(ours, tmp_path / "out", "--to", "dcp")


def test_a_config_names_the_excluded_weight(tmp_path):
    sample = "deepspeed/tied-frozen/zero3-dp4"
    source = copy(sample, tmp_path)
    frozen = list(model_file(source)["frozen_param_shapes"])
    for path in source.glob("*/*model_states.pt"):
        exclude(path, frozen)
    message = refusal(source, tmp_path / "out", "--to", "hf", *config_of(sample))
    assert any(f"exclude_frozen_parameters, and lacks '{name}'" in message for name in frozen)


def exclude(path, names):
    """Sets the frozen entries to None, and makes those parameters' placeholders extra state."""
    nones = b"".join(pickled(f"frozen_param_{kind}") + b"Ns" for kind in ("shapes", "fragments"))

    def change(entry_name, data):
        if not entry_name.endswith("data.pkl"):
            return data
        data = data.replace(b"frozen_param_", b"client_entry_")
        for name in names:
            data = data.replace(pickled(name), pickled(f"{name}._extra_state"))
        return data[:-1] + nones + b"."

    rewrite(path, change)


def test_parameters_outside_the_optimizer_do_not_become_frozen(tmp_path):
    state = model_file(convert(JOBS / "subset", tmp_path / "two", "--sharding", 4))
    assert (state["frozen_param_shapes"], state["frozen_param_fragments"]) == ({}, {})
    result = report("convert", JOBS / "subset", tmp_path / "three", "--strategy", "stage3")
    assert "requires_grad=False" in str(result["actions"])
    reshard("diff", tmp_path / "three", JOBS / "subset")


def test_an_older_version_gets_no_newer_keys(tmp_path):
    source = copy(ZERO2, tmp_path)
    newer = b"param_alignment_paddings"
    for path in source.glob("*/*.pt"):
        rewrite(path, lambda _, b: b.replace(b"0.20.3", b"0.14.5").replace(newer, newer[::-1]))
    ours = convert(source, tmp_path / "out", "--sharding", 4)
    state = load(ours / RANK1)["optimizer_state_dict"]
    assert (model_file(ours)["ds_version"], state["ds_version"]) == ("0.14.5", "0.14.5")
    assert list(state) == list(load(source / RANK1)["optimizer_state_dict"])


def test_client_state_too_large_for_our_formats_is_streamed(tmp_path):
    source = copy("deepspeed-jobs/client-state", tmp_path)
    average = np.arange(2000, dtype="f4").tobytes()
    large = average + bytes(33 << 20)
    rewrite(source / "last/mp_rank_00_model_states.pt", lambda _, b: large if b == average else b)
    ours = convert(source, tmp_path / "out", "--sharding", 4)
    with zipfile.ZipFile(ours / "last/mp_rank_00_model_states.pt") as archive:
        assert large in map(archive.read, archive.namelist())
    assert refusal(source, tmp_path / "all.safetensors").endswith("--drop client-state\n")
    stop = convert(source, tmp_path / "all.safetensors", "--drop", "client-state")
    state = model_file(convert(stop, tmp_path / "back", "--to", "deepspeed"))
    assert ("average" in state, state["lr_scheduler"]) == (False, {"last_batch_iteration": 1})


def test_a_tensor_of_an_unknown_type_is_carried_or_refused(tmp_path):
    source = copy("deepspeed-jobs/client-state", tmp_path)
    path = source / "last/mp_rank_00_model_states.pt"
    strange = b"ctorch._utils\n_rebuild_qtensor\n)R" + pickled("after") + b"N"

    def add_entry(name, data):
        if not name.endswith("data.pkl"):
            return data
        at = next(at for _, word, at in pickletools.genops(data) if word == "counter._extra_state")
        return data[:at] + pickled("odd") + strange + data[at:]

    rewrite(path, add_entry)
    assert report("inspect", source)["run"]["step"] == 2
    message = refusal(source, tmp_path / "out", "--to", "native", "--weights-only")
    assert "'odd'" in message
    assert message.endswith("--drop tensors\n")
    ours = convert(source, tmp_path / "out", "--weights-only")
    assert strange[:-13] in entry(zipfile.ZipFile(ours / "last" / path.name), "data.pkl")


@pytest.mark.parametrize(
    ("job", "names"),
    [
        ("client-state", "client-state,scheduler,extra-state"),
        ("rank-state", "client-state,rank-state"),
        ("fp16", "scaler"),
    ],
)
def test_another_framework_is_refused_what_it_cannot_hold(tmp_path, job, names):
    assert refusal(JOBS / job, tmp_path / "out", "--to", "dcp").endswith(f"--drop {names}\n")
    convert(JOBS / job, tmp_path / "out", "--to", "dcp", "--drop", names)


def test_what_is_dropped_is_gone(tmp_path):
    ours = convert(JOBS / "client-state", tmp_path / "out", "--drop", "client-state,scheduler")
    assert ("arguments" in model_file(ours), model_file(ours)["lr_scheduler"]) == (False, None)


def test_each_rank_keeps_its_client_state_or_is_refused(tmp_path):
    def positions(folder, ranks):
        return [model_file(folder, rank)["position"] for rank in range(ranks)]

    stop = convert(JOBS / "rank-state", tmp_path / "all.safetensors")
    same = convert(stop, tmp_path / "same", "--to", "deepspeed", "--sharding", 2)
    assert positions(same, 2) == [10, 11]
    for flags in (["--sharding", 4], ["--strategy", "stage2"]):
        assert "'position' differs" in refusal(same, tmp_path / "out", *flags)
    more = convert(same, tmp_path / "out", "--sharding", 4, "--drop", "rank-state")
    assert positions(more, 4) == [10] * 4


@pytest.mark.parametrize(("ranks", "batch", "micro", "passes"), [(1, 4, 2, 2), (4, 4, 1, 1)])
def test_the_global_batch_is_kept_where_it_can_be(tmp_path, ranks, batch, micro, passes):
    result = report("convert", JOBS / "sgd", tmp_path / "out", "--sharding", ranks)
    printed = json.loads(result["resume_with"].split("with ")[-1])
    for config in (printed, model_file(tmp_path / "out")["ds_config"]):
        assert config["train_batch_size"] == batch
        assert config["train_micro_batch_size_per_gpu"] == micro
        assert config.get("gradient_accumulation_steps", 1) == passes
    assert "global batch" not in str(result["actions"])


def test_no_other_global_batch_is_printed_or_recorded(tmp_path):
    result = report("convert", DATA / ZERO2, tmp_path / "three", "--sharding", 3)
    assert "global batch of 2 cannot be split" in str(result["actions"])
    assert "batch" not in result["resume_with"].split("with ")[-1]
    result = report("convert", tmp_path / "three", tmp_path / "one", "--sharding", 1)
    assert json.loads(result["resume_with"].split("with ")[-1])["train_batch_size"] == 2


def test_no_loss_scaler_is_guessed(tmp_path):
    flags = ["--to", "deepspeed", "--dtype", "fp16", "--strategy"]
    ours = convert(DATA / "dcp/dp2", tmp_path / "two", *flags, "stage2")
    assert "loss_scaler" not in load(ours / RANK1.replace("bf16_", ""))["optimizer_state_dict"]
    message = refusal(DATA / "dcp/dp2", tmp_path / "three", *flags, "stage3")
    assert message.endswith("--drop scaler\n")


def test_momentum_from_elsewhere_gets_no_settings_of_adam(tmp_path):
    middle = convert(JOBS / "sgd", tmp_path / "middle", "--to", "dcp")
    ours = convert(middle, tmp_path / "out", "--to", "deepspeed", "--sharding", 2)
    inner = load(next(ours.glob("*/*optim_states.pt")))["optimizer_state_dict"]
    inner = inner.get("base_optimizer_state") or inner["optimizer_state_dict"]
    assert not {"betas", "eps", "step"} & inner["param_groups"][0].keys()
    assert list(inner["state"][0]) == ["momentum_buffer"]


@pytest.mark.parametrize("job", ["first-step", "first-step-fp32"])
def test_groups_without_state_survive_another_framework(tmp_path, job):
    middle = convert(JOBS / job, tmp_path / "middle", "--to", "dcp")
    flags = ["--to", "deepspeed", "--sharding", 2, "--strategy", "stage2"]
    ours = convert(middle, tmp_path / "out", *flags)
    assert plain(model_file(ours)["param_shapes"]) == plain(model_file(JOBS / job)["param_shapes"])
    states = [load(path)["optimizer_state_dict"] for path in ours.glob("*/*optim_states.pt")]
    assert [state["base_optimizer_state"]["state"] for state in states] == [{}, {}]


# ---- Optimizers that are not read. ----


@pytest.mark.parametrize(("job", "word"), [("experts", "mixture-of-experts")])
def test_an_unknown_optimizer_blocks_only_itself(tmp_path, job, word):
    assert report("verify", JOBS / job)["ok"]
    message = refusal(JOBS / job, tmp_path / "out", "--sharding", 4)
    assert word in message
    assert message.endswith("--drop optimizer\n")
    ours = logical.read(convert(JOBS / job, tmp_path / "out.safetensors", "--weights-only"))
    saved = logical.read(JOBS / f"{job}.safetensors")
    saved = {name: weight for name, weight in saved.items() if "next/" not in name}
    assert logical.facts({name: ours[name] for name in saved}) == logical.facts(saved)
    assert len(ours) == len(saved) + 2 * (job == "experts")  # the other rank's expert


def test_muons_masters_give_an_fp32_export(tmp_path):
    flags = ["--weights-only", "--dtype", "fp32"]
    ours = logical.read(convert(JOBS / "muon", tmp_path / "out.safetensors", *flags))
    state = load(next(JOBS.glob("muon/*/*rank_0_*optim_states.pt")))["optimizer_state_dict"]
    master = state["single_partition_of_fp32_groups"][0][:16]
    assert ours["first.weight"].tobytes() == master.tobytes()


@pytest.mark.parametrize("deleted", [STEP, f"{STEP}/*optim_states.pt"])
def test_a_trainers_weights_outlive_deepspeeds_files(tmp_path, deleted):
    source = copy("deepspeed/zero3-dp2", tmp_path)
    whole = from_sample(ZERO2, tmp_path / "whole", "--to", "hf")
    for name in ("model.safetensors", "config.json"):
        shutil.copy(whole / name, source)
    (source / "trainer_state.json").write_text("{}")
    for path in list(source.glob(deleted)):
        (shutil.rmtree if path.is_dir() else type(path).unlink)(path)
    assert STEP in refusal(source, tmp_path / "out", "--sharding", 4)
    reshard("diff", convert(source, tmp_path / "out", "--to", "hf"), whole)


def test_state_that_is_not_cut_like_the_weights_is_no_damage(tmp_path):
    source = copy("deepspeed-jobs/rank-state", tmp_path)
    for path in source.glob("*/*optim_states.pt"):
        rewrite(path, lambda _, data: data.replace(b"\0step", b"\0norm"))
    assert report("verify", source)["ok"]
    assert "its 'norm' is not cut as the weights are" in refusal(source, tmp_path / "out")


# ---- Which save is read. ----


@pytest.mark.parametrize("newer", ["global_step4", "best"])
def test_a_newer_save_than_the_pointers_is_not_hidden(tmp_path, newer):
    source = copy("deepspeed-jobs/sgd", tmp_path)
    shutil.copytree(JOBS / "first-step/global_step0", source / "older")
    assert not (convert(source, tmp_path / "fine") / "older").exists()
    if newer == "best":
        shutil.copytree(DATA / ZERO2 / STEP, source / newer)
    else:
        (source / newer).mkdir()
    assert f"{source}/{newer}" in refusal(source, tmp_path / "out")
    reshard("diff", source / "global_step2", JOBS / "sgd")


def test_without_a_pointer_the_newest_save_is_read(tmp_path):
    source = copy(ZERO2, tmp_path)
    shutil.copytree(JOBS / "sgd/global_step2", source / "global_step2")
    for text in ("", "global_step9"):
        (source / "latest").write_text(text)
        assert f"such as {source}/{STEP}" in refusal(source, tmp_path / "out")
    (source / "latest").unlink()
    reshard("diff", source, DATA / ZERO2)


def test_a_job_may_save_over_our_files_under_the_same_tag(tmp_path):
    ours = convert(JOBS / "client-state", tmp_path / "ours", "--sharding", 4)
    shutil.copytree(JOBS / "client-state", ours, dirs_exist_ok=True)
    assert report("verify", ours)["ok"]
    assert trees(convert(ours, tmp_path / "out")) == trees(JOBS / "client-state")


# ---- Damage. ----


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def name_inside(path, name):
    with zipfile.ZipFile(path) as old:
        entries = {key.split("/", 1)[1]: old.read(key) for key in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for key, data in entries.items():
            new.writestr(f"{name}/{key}", data)


@pytest.mark.parametrize("kind", ["optim", "model"])
def test_swapped_rank_files_are_refused(tmp_path, kind):
    source = copy("deepspeed/tied-frozen/zero3-dp4", tmp_path)
    files = sorted(source.glob(f"*/*{kind}_states.pt"))
    swap(files[1], files[2])
    assert f"{files[1].name} was saved as {files[2].stem}" in refusal(source, tmp_path / "out")


@pytest.mark.parametrize("inner", ["archive", "tmp3x_41"])
def test_files_that_were_saved_under_another_name(tmp_path, inner):
    source = copy("deepspeed/zero2-dp4", tmp_path)
    files = sorted(source.glob("*/*optim_states.pt"))
    for path in files:
        name_inside(path, inner)
    reshard("diff", source, DATA / ZERO2)
    swap(files[1], files[2])
    assert "that is not rank 1's" in refusal(source, tmp_path / "out")


def test_a_rank_file_of_another_job_is_refused(tmp_path):
    source = copy(ZERO2, tmp_path)
    shutil.copy(DATA / "deepspeed/zero2-dp4" / RANK1, source / RANK1)
    assert f"{RANK1} is one of 4 partitions" in refusal(source, tmp_path / "out")


def test_a_rank_file_of_another_step_is_refused(tmp_path):
    source = copy(ZERO2, tmp_path)
    three, four = np.float32(3).tobytes(), np.float32(4).tobytes()
    rewrite(source / RANK1, lambda _, data: four if data == three else data)
    assert f"{RANK1} holds state of step 4" in refusal(source, tmp_path / "out")


@pytest.mark.parametrize("flags", [[], ["--weights-only"], ["--to", "hf"]], ids=str)
def test_stage_3_weights_of_two_steps_are_refused(tmp_path, flags):
    source = copy("deepspeed/zero3-dp2", tmp_path)
    three, four = np.float32(3).tobytes(), np.float32(4).tobytes()
    rewrite(source / RANK1, lambda _, data: four if data == three else data)
    message = refusal(source, tmp_path / "out", *flags, *config_of(ZERO2))
    assert f"{RANK1} holds state of step 4" in message


def test_model_files_show_the_steps_that_an_optimizer_does_not_count(tmp_path):
    source = convert(JOBS / "sgd", tmp_path / "source", "--strategy", "stage3")
    (source / "reshard.json").unlink()
    key = pickled("global_steps")
    path = max(source.glob("*/*model_states.pt"))
    rewrite(path, lambda _, data: data.replace(key + b"K\x02", key + b"K\x03"))
    assert f"{path.name} is of step 3" in refusal(source, tmp_path / "out", "--drop=frozen-weights")


@pytest.mark.parametrize("target", ["deepspeed", "native", "dcp"])
def test_a_model_file_of_another_run_is_refused(tmp_path, target):
    """Its zip's checksums are sound, and say nothing of the other files."""
    source = copy(ZERO2, tmp_path)
    path = source / STEP / "mp_rank_00_model_states.pt"
    weight = load(path)["module"]["lm_head.weight"].tobytes()
    rewrite(path, lambda _, data: data.replace(weight, weight[2:] + weight[:2]))
    message = refusal(source, tmp_path / "out", "--to", target)
    assert f"{path}) do not belong to their masters" in message


def test_damaged_weights_are_not_blamed_on_another_run(tmp_path):
    source = copy(ZERO2, tmp_path)
    path = source / STEP / "mp_rank_00_model_states.pt"
    weight = load(path)["module"]["lm_head.weight"].tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[2:] + weight[:2]))
    assert "checksum" in refusal(source, tmp_path / "out")


def test_a_stale_step_in_a_group_is_passed_over(tmp_path):
    """We write one there for Apex, and torch's AdamW saves it again without counting on."""
    ours = convert(DATA / "dcp/dp2", tmp_path / "ours", "--to", "deepspeed", "--sharding", 1)
    (ours / "reshard.json").unlink()
    in_state = b"stepK\x03X\x07\0\0\0exp_avg"
    later = in_state.replace(b"K\x03", b"K\x04")
    rewrite(next(ours.glob("*/*optim_states.pt")), lambda _, data: data.replace(in_state, later))
    assert report("inspect", ours)["run"]["step"] == 4


def test_lost_optimizer_files_need_consent(tmp_path):
    source = copy(ZERO2, tmp_path)
    for path in source.rglob("*optim_states.pt"):
        path.unlink()
    assert "*_optim_states.pt files beside it are missing" in refusal(source, tmp_path / "out")
    weights = convert(source, tmp_path / "out", "--weights-only")
    reshard("diff", weights, DATA / ZERO2, "--weights-only")


def test_a_parameter_that_stage_3_did_not_save_is_refused(tmp_path):
    source = copy("deepspeed/tied-frozen/zero3-dp4", tmp_path)
    for path in source.rglob("*model_states.pt"):
        rewrite(path, lambda _, data: data.replace(b"frozen_param_", b"unheard_of_a_"))
    assert "its values were not saved" in refusal(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("setting", "variant"),
    [("mics_shard_size", "MiCS"), ("zero_quantized_nontrainable_weights", "quantised")],
)
def test_settings_of_deepspeed_are_refused_by_name(tmp_path, setting, variant):
    source = copy("deepspeed/tied-frozen/zero3-dp4", tmp_path)
    for path in source.rglob("*model_states.pt"):
        rewrite(path, lambda _, data: data.replace(pickled("reduce_bucket_size"), pickled(setting)))
    assert variant in refusal(source, tmp_path / "out")


def test_pointers_stay_inside_the_checkpoint(tmp_path):
    source = copy(ZERO2, tmp_path)
    (source / "latest").write_text(f"../source/{STEP}")
    assert "no folder beside it" in refusal(source, tmp_path / "out")
    reshard("diff", source / STEP, DATA / ZERO2)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("layer_01-model_states.pt", "PipelineModule"),
        ("layer_0_expert_0_mp_rank_00_model_states.pt", "mixture-of-experts"),
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("offloaded_tensors", "NVMe offload"),
    ],
)
def test_variants_of_deepspeed_are_refused_by_name(tmp_path, name, variant):
    source = copy(ZERO2, tmp_path)
    (source / STEP / name).touch()
    assert variant in refusal(source, tmp_path / "out")


# ---- Exports, and --like. ----


def test_a_weights_only_export_reads_no_moments(tmp_path):
    source = DATA / "deepspeed/zero3-dp4"
    weights = report("convert", source, tmp_path / "hf", "--to", "hf", *config_of(ZERO2))
    everything = report("convert", source, tmp_path / "all.safetensors")
    assert weights["bytes_read"] * 3 == everything["bytes_read"]
    exported = logical.facts(logical.read(tmp_path / "hf/model.safetensors"))
    expected = logical.facts(logical.read(expected_of(ZERO2)))
    assert exported == {key: value for key, value in expected.items() if "/" not in key}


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
