"""What Paddle's checkpoints hold beside their parameters is carried, or its loss is refused."""

import collections
import json
import pickle
import shutil

import numpy as np
import pytest
import safetensors.numpy

from support import DATA, llama, logical, samples, structured
from support.job import Job
from support.paddle_files import NAME_TABLE, assert_same_facts, editing, load, resume_flags, save
from support.program import convert, refusal, report, reshard
from support.structured import unpickle

VARIANTS = DATA / "paddle-variants"
EMA = VARIANTS / "flex-ema/checkpoint"
UNIFIED = DATA / "paddle-unified/llama/pp2-sharding2-v1"
TIED_FLEX = DATA / "paddle-flex/ernie-tied/tp2-sharding2-v2"
EIGHT_RANKS = "llama/tp2-pp2-sharding2-v2"


def names(folder):
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    return files - {"reshard.json"}


def set_arguments(folder, **changes):
    """Leaves a dict of the plain members, as the classes are not installed."""
    path = folder / "training_args.bin"
    arguments = unpickle(path)
    members = {k: v for k, v in vars(arguments).items() if isinstance(v, int | float | str)}
    path.write_bytes(pickle.dumps(members | changes, protocol=4))


# ---- Optimizers that are not read. ----


@pytest.mark.parametrize(
    ("sample", "pattern"),
    [
        ("paddle-hybrid/llama/tp2", "*.pdopt"),
        ("paddle-hybrid/llama/tp2", "scheduler.pdparams"),
        ("paddle-hybrid/llama-fp32/sharding2-v1", "*.pdopt"),
        ("paddle-hybrid/llama-lora/tp2", "*.pdopt"),
        ("paddle-unified/llama/sharding2-v2", "optimizer*"),
        ("paddle-unified/llama/sharding2-v2", "master*"),
        ("paddle-unified/qwen2/sharding2-only-masters", "optimizer-*"),
        ("paddle-flex/ernie-tied/tp2-sharding2-v2", "optimizer_state/*"),
        ("paddle-flex/ernie-tied/tp2-sharding2-v2", "master_weight/*"),
    ],
)
def test_cut_optimizer_leaves_the_weights(tmp_path, sample, pattern):
    source = shutil.copytree(DATA / sample, tmp_path / "source")
    shutil.copy(TIED_FLEX.with_name("config.json"), tmp_path)
    whole = convert(source, tmp_path / "whole.safetensors", "--weights-only")
    for path in source.glob(pattern):
        path.write_bytes(path.read_bytes()[:20])
    faults = " ".join(report("verify", source, status=1)["faults"])
    assert any(path.name in faults for path in source.glob(pattern))
    out = convert(source, tmp_path / "out.safetensors", "--weights-only")
    assert_same_facts(structured.exported_facts(out), structured.exported_facts(whole))


def test_weights_that_only_masters_hold_survive_strange_moments(tmp_path):
    source = samples.copy("llama/sharding2-v2", tmp_path / "source")
    for path in source.glob("*.pdopt"):
        with editing(path) as optimizer:
            for key in [key for key in optimizer if "moment2" in key]:
                optimizer[key] = (key, np.ones(1, "f4"))
    out = convert(source, tmp_path / "out.safetensors", "--weights-only")
    expected = {key: array for key, array in logical.expected("llama").items() if "/" not in key}
    assert_same_facts(logical.facts(logical.read(out)), logical.facts(expected))

    first, second = sorted(source.glob("*.pdopt"))
    first.rename(source / "spare"), second.rename(first), (source / "spare").rename(second)
    assert "optimizer.shard01.pdopt holds" in refusal(
        source, tmp_path / "swapped.safetensors", "--weights-only"
    )


@pytest.mark.parametrize("weights", ["prefix_model_state.pdparams", "vera_model_state.pdparams"])
def test_other_adapters_are_not_called_damaged(tmp_path, weights):
    source = samples.copy("llama/single", tmp_path / "source")
    (source / "model_state.pdparams").rename(source / weights)
    assert weights in reshard("verify", source, status=2).stderr


def test_users_files_with_a_ranks_stem_are_not_damage(tmp_path):
    source = samples.copy("llama/tp2", tmp_path / "source")
    shutil.copy(source / "model_state.tp00.pdparams", source / "model_state.best.pdparams")
    reshard("verify", source)


def test_folder_that_the_job_saved_over_is_not_damaged(tmp_path):
    ours = convert(samples.FOLDER / "llama/single", tmp_path / "ours", "--tp", 2)
    theirs = sorted((samples.FOLDER / "llama/tp2").glob("*.pd*"))
    shutil.copy(theirs[0], ours)
    assert theirs[0].name in report("verify", ours, status=1)["faults"][0]
    for path in theirs:
        shutil.copy(path, ours)
    reshard("verify", ours)


# ---- The same format in and out. ----

ENTRIES = {
    "tokens_seen": 2**40,
    "nothing": None,
    "empty": {},
    "shape": (1, 2),
    "by_number": {1: {"a"}},
    "ordered": collections.OrderedDict(b=np.float32(0.5), a=b"\0"),
    7: "a key that is no string",
}


def assert_same_values(got, expected):
    assert repr(got) == repr(expected)


@pytest.mark.parametrize("pattern", ["*.pdopt", "model_state*"])
@pytest.mark.parametrize("flags", [[], Job().flags(), Job(pp=4, sharding=3).flags()])
def test_unknown_entries_reach_every_rank(tmp_path, pattern, flags):
    source = samples.copy(EIGHT_RANKS, tmp_path / "source")
    for path in source.glob(pattern):
        with editing(path) as content:
            content.update(ENTRIES)
    files = list(convert(source, tmp_path / "out", *flags).glob(pattern))
    assert files
    for path in files:
        assert_same_values({key: load(path)[key] for key in ENTRIES}, ENTRIES)
    assert "--drop client-state" in refusal(source, tmp_path / "other", "--to", "paddle-unified")


@pytest.mark.parametrize("value", [lambda rank: rank, lambda _: {"linear_0.w_0": np.ones(99)}])
def test_entries_of_a_rank_stay_with_it(tmp_path, value):
    source = samples.copy("llama/sharding2-v1", tmp_path / "source")
    for rank, path in enumerate(sorted(source.glob("*.pdopt"))):
        with editing(path) as optimizer:
            optimizer["own"] = value(rank)
    same = convert(source, tmp_path / "same")
    for rank, path in enumerate(sorted(same.glob("*.pdopt"))):
        assert_same_values(load(path)["own"], value(rank))
    for flags in ["--sharding", 4], ["--strategy", "v2"]:
        assert "--drop client-state" in refusal(source, tmp_path / "out", *flags)
    out = convert(source, tmp_path / "out", "--sharding", 4, "--drop", "client-state")
    assert "own" not in load(out / "optimizer.shard00.pdopt")


def test_scheduler_and_scaler_keep_their_types(tmp_path):
    source = samples.copy("llama/tp2", tmp_path / "source")
    scheduler = {"last_epoch": 2, "last_lr": np.float64(0.0098), "milestones": {10: 0.1}}
    save(source / "scheduler.pdparams", scheduler)
    save(source / "scaler.pdparams", {"scale": np.array([8192], "f4"), "history": np.ones(500)})
    for path in source.glob("*.pdopt"):
        with editing(path) as optimizer:
            optimizer["LR_Scheduler"] = scheduler
    for form in "paddle-unified", "paddle":
        out = convert(source, tmp_path / form, "--to", form, "--tp", 1)
        for name in "scheduler.pdparams", "scaler.pdparams":
            assert (out / name).read_bytes() == (source / name).read_bytes()
    assert_same_values(load(out / "optimizer.pdopt")["LR_Scheduler"], scheduler)
    assert "--drop scheduler,scaler" in refusal(source, tmp_path / "out", "--to", "dcp")


def test_nothing_appears_that_the_job_lacks(tmp_path):
    source = samples.copy("llama/single", tmp_path / "source")
    for name in "scheduler.pdparams", "training_args.bin":  # as from a loop of its own
        (source / name).unlink()
    with editing(source / "optimizer.pdopt") as optimizer:
        for key in [key for key in optimizer if "_pow_" in key or key == "LR_Scheduler"]:
            del optimizer[key]
    out = convert(source, tmp_path / "out", "--tp", 2)
    assert set(load(out / "optimizer.tp01.pdopt")) == set(optimizer)
    assert not (out / "scheduler.pdparams").exists()


def test_meta_keeps_its_members(tmp_path):
    source = shutil.copytree(VARIANTS / "formers-sharding-io/checkpoint", tmp_path / "source")
    with editing(source / "model_meta.json") as meta:
        meta["run"] = {"name": None}
        meta["sharding_metas"]["tp00_pp00"]["colors"] = []
    out = convert(source, tmp_path / "out", "--sharding", 4)
    meta["parallel_config"]["sharding_degree"] = 4
    assert json.dumps(load(out / "model_meta.json")) == json.dumps(meta)
    assert "--drop client-state" in refusal(source, tmp_path / "single", "--sharding", 1)


def test_meta_keeps_the_older_numbering_of_types(tmp_path):
    source = samples.copy("llama/sharding2-v1", tmp_path / "source")
    with editing(source / "model_meta.json") as meta:
        for entry in meta["sharding_metas"]["tp00_pp00"]["param_meta"].values():
            entry[1] = 22
    assert load(convert(source, tmp_path / "out") / "model_meta.json") == meta


@pytest.mark.parametrize("name", [EIGHT_RANKS, "llama/sharding2-v2-plain", "mixtral/ep2"])
def test_same_topology_has_the_same_files(tmp_path, name):
    source = samples.FOLDER / name
    out = convert(source, tmp_path / "out")
    assert names(out) == names(source)
    for name in "training_args.bin", "trainer_state.json":
        assert (out / name).read_bytes() == (source / name).read_bytes()


def test_arguments_describe_the_new_job(tmp_path):
    source = samples.FOLDER / EIGHT_RANKS
    out = convert(source, tmp_path / "out", *Job(tp=2).flags())
    old, new = (vars(unpickle(folder / "training_args.bin")) for folder in (source, out))
    assert {key: new[key] for key in old if repr(old[key]) != repr(new[key])} == {
        "pipeline_parallel_degree": 1,
        "sharding": [],
        "sharding_parallel_degree": 1,
        "gradient_accumulation_steps": 2,
    }
    (out / "reshard.json").unlink()
    reshard("diff", out, source)


def test_secrets_stay_out_of_the_run_state(tmp_path):
    source = samples.copy("llama/single", tmp_path / "source")
    set_arguments(source, wandb_api_key="hunter2", hub_token="hunter2", data="/home/hunter2")
    assert b"hunter2" not in convert(source, tmp_path / "out.safetensors").read_bytes()
    arguments = report("inspect", source)["run"]["by_format"]["paddle"]["training_args"]
    assert arguments["max_steps"] == 100


@pytest.mark.parametrize("job", [Job(tp=2), Job(sharding=2), Job(sharding=2, strategy="stage2")])
def test_save_before_the_first_step(tmp_path, job):
    source = samples.copy("llama/single", tmp_path / "source")
    scheduler = {"last_epoch": 0, "last_lr": 0.01}
    save(source / "scheduler.pdparams", scheduler)
    save(source / "optimizer.pdopt", {"LR_Scheduler": scheduler, NAME_TABLE: {}})
    save(source / "trainer_state.json", {"global_step": 0})
    result = report("convert", source, tmp_path / "out", *job.flags())
    assert "resume_from_checkpoint" in resume_flags(result)
    files = [load(path) for path in (tmp_path / "out").glob("*.pdopt")]
    assert files == [load(source / "optimizer.pdopt")] * 2
    back = convert(tmp_path / "out", tmp_path / "back", *Job().flags())
    reshard("diff", source, back)
    assert load(back / "scheduler.pdparams") == scheduler


def test_indexes_keep_their_members(tmp_path):
    source = shutil.copytree(UNIFIED, tmp_path / "source")
    with editing(source / "optimizer.safetensors.index.json") as index:
        index |= {"quant_ckpt_resume_times": 3, "owner": {"team": None}}
        index["metadata"]["total_parameters"] = 5
    got = load(convert(source, tmp_path / "out") / "optimizer.safetensors.index.json")
    assert set(got.pop("weight_map")) == set(index.pop("weight_map"))
    assert got == index


def test_job_that_saves_only_masters_gets_only_masters(tmp_path):
    """With that option, the Trainer would take bf16 weights for its masters."""
    source = DATA / "paddle-unified/qwen2/sharding2-only-masters"
    out = convert(source, tmp_path / "out", "--sharding", 1)
    assert not list(out.glob("master_weights*"))
    got, expected = (logical.facts(structured.read_set(f, "model")) for f in (out, source))
    assert_same_facts(got, expected)
    reshard("diff", source, out)


def test_tied_state_has_the_jobs_names(tmp_path):
    def keys(folder):
        return set(unpickle(folder / "master_weight/0.metadata").state_dict_metadata)

    assert keys(convert(TIED_FLEX, tmp_path / "same", "--tp", 1)) == keys(TIED_FLEX)
    staged = keys(convert(TIED_FLEX, tmp_path / "staged", "--pp", 2))
    assert staged >= {"lm_head.weight.w_0", "model.embed_tokens.weight.w_0"}


@pytest.mark.parametrize("version", ["2.6.2", "3.0.0", "3.3.1-safetensors"])
def test_bare_folder_is_for_its_own_paddle(tmp_path, version):
    def described(folder):
        metadata = unpickle(folder / "0.metadata")
        chunks = {key: vars(each[0]) for key, each in metadata.state_dict_metadata.items()}
        storage = [(vars(index), name) for index, name in metadata.storage_metadata.items()]
        return metadata.origin, chunks, storage, getattr(metadata, "flat_mapping", None)

    source = DATA / f"paddle-flex/plain/paddle-{version}"
    out = convert(source, tmp_path / "out")
    assert names(out) == names(source)
    assert described(out) == described(source)
    reshard("diff", source, out)


# ---- The EMA. ----


def distributed_facts(folder):
    return logical.facts({key: array for key, array, _ in structured.read_distributed(folder)})


def test_ema_goes_with_a_flex_checkpoint(tmp_path):
    result = report("convert", EMA, tmp_path / "out", "--tp", 2)
    assert resume_flags(result)["zcc_save_ema_coef"] == "0.9"
    assert distributed_facts(tmp_path / "out/ema_state") == distributed_facts(EMA / "ema_state")
    # A job with the degrees that this file lists would load each rank's file as its own.
    assert load(tmp_path / "out/model_meta.json") == {"parallel_config": {"resharded": True}}
    assert "--drop ema" in refusal(EMA, tmp_path / "hybrid", "--to", "paddle")
    assert not list(
        convert(EMA, tmp_path / "hybrid", "--to", "paddle", "--drop", "ema").glob("ema*")
    )


def test_ema_gets_the_new_ranks_order_of_columns(tmp_path):
    source = shutil.copytree(TIED_FLEX, tmp_path / "source")
    shutil.copy(TIED_FLEX.with_name("config.json"), tmp_path)
    shutil.copytree(source / "master_weight", source / "ema_state")
    out = convert(source, tmp_path / "out", "--tp", 1)
    assert distributed_facts(out / "ema_state") == distributed_facts(out / "master_weight")
    assert distributed_facts(out / "ema_state") != distributed_facts(source / "ema_state")


def test_ema_of_hybrid_ranks_fits_only_them(tmp_path):
    source = samples.copy("llama/single", tmp_path / "source")
    shutil.copy(source / "optimizer.pdopt", source / "ema.pdopt")
    assert (convert(source, tmp_path / "same") / "ema.pdopt").exists()
    assert "--drop ema" in refusal(source, tmp_path / "out", "--tp", 2)


# ---- The global batch, and settings. ----


def batch_of(result):
    flags = resume_flags(result)
    return int(flags["per_device_train_batch_size"]), int(flags["gradient_accumulation_steps"])


@pytest.fixture
def batch_of_48(tmp_path):
    source = samples.copy("llama/sharding2-v1", tmp_path / "source")
    set_arguments(
        source, per_device_train_batch_size=4, gradient_accumulation_steps=3, data_parallel_degree=2
    )
    with editing(source / "trainer_state.json") as state:
        state["consumed_samples"] = 96
    return source


@pytest.mark.parametrize(
    ("flags", "batch"),
    [
        ("--tp 2", (4, 3)),
        ("--sharding 1", (4, 12)),
        ("--sharding 8", (3, 2)),
        ("--sharding 4 --dp 3", (4, 1)),
        ("--to paddle-unified --sharding 16", (3, 1)),
        ("--to paddle-flex", (4, 3)),
    ],
)
def test_flags_keep_the_global_batch(tmp_path, batch_of_48, flags, batch):
    result = report("convert", batch_of_48, tmp_path / "out", *flags.split())
    assert batch_of(result) == batch
    needs_replicas = "--dp" in flags or "--sharding" not in flags
    assert any("data-parallel replicas" in line for line in result["actions"]) == needs_replicas


def test_batch_that_cannot_be_kept_leads_the_report(tmp_path, batch_of_48):
    result = report("convert", batch_of_48, tmp_path / "five", "--sharding", 5)
    assert "global batch of 48 cannot be kept" in result["actions"][0]
    assert "gradient_accumulation_steps" not in resume_flags(result)
    again = report("convert", tmp_path / "five", tmp_path / "six", "--sharding", 6)
    assert batch_of(again) == (4, 2)


def test_batch_is_recorded_for_other_frameworks(batch_of_48):
    own = report("inspect", batch_of_48)["run"]["by_format"]["paddle"]
    assert (own["global_batch_size"], own["micro_batch_size"]) == (48, 4)


def test_batch_follows_from_the_samples_consumed(tmp_path, batch_of_48):
    (batch_of_48 / "training_args.bin").unlink()
    assert batch_of(report("convert", batch_of_48, tmp_path / "out", "--sharding", 4)) == (1, 12)


def test_unknown_batch_is_the_users_to_set(tmp_path):
    result = report("convert", llama.write(tmp_path / "source", Job()), tmp_path / "out", "--tp", 2)
    assert "does not record its global batch" in result["actions"][0]


def test_betas_are_not_assumed(tmp_path):
    source = llama.write(tmp_path / "source", Job(dtype="fp32"))
    whole = convert(source, tmp_path / "whole.safetensors")
    with safetensors.safe_open(whole, "np") as file:
        metadata = file.metadata()
    tensors = {key: array for key, array in logical.read(whole).items() if "_pow" not in key}
    safetensors.numpy.save_file(tensors, tmp_path / "bare.safetensors", metadata)
    flags = tmp_path / "bare.safetensors", tmp_path / "out", "--to", "paddle"
    assert "--settings beta1=X,beta2=X" in refusal(*flags)
    out = convert(*flags, "--settings", "beta1=0.5,beta2=0.25")
    step = load(out / "trainer_state.json")["global_step"]
    power = load(out / "optimizer.pdopt")["linear_0.w_0_beta2_pow_acc_0"]
    assert power == 0.25 ** (step + 1)


def test_another_frameworks_batch_and_settings_become_flags(tmp_path):
    source = DATA / "deepspeed/zero2-dp2"
    run = report("inspect", source)["run"]
    words = ["--to", "paddle-flex", "--sharding", 1, "--config", source.with_name("config.json")]
    result = report("convert", source, tmp_path / "out", *words)
    micro, accumulation = batch_of(result)
    assert micro * accumulation * run["step"] == run["consumed_samples"] > 0
    assert float(resume_flags(result)["adam_beta2"]) == run["beta2"]
    assert any("schedule" in line for line in result["actions"])
