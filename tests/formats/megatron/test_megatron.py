"""Megatron's checkpoints keep their own state, and are held against configs and pointers."""

import io
import json
import pickle
import pickletools
import re
import shutil
import zipfile

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from support import DATA, logical
from support.program import convert, refusal, report, reshard
from support.torch_files import Inert, copy, load, load_dcp, rewrite

ITERATION = "iter_0000003"
POINTER = "latest_checkpointed_iteration.txt"
COMMON = "common_state/shard_0_1"
CONFIG = json.loads((DATA / "megatron/config.json").read_text())
WITH_CONFIG = ["--config", DATA / "megatron/config.json"]
OWN_STATE = DATA / "megatron-more/own-state"


def exactly(value):
    """A value that compares by types, classes and content."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, Inert):
        return type(value).__name__, exactly(value.arguments), exactly(vars(value).get("state"))
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return value.__name__ if isinstance(value, type) else (type(value), value)


def iteration_of(checkpoint):
    pointer = (checkpoint / POINTER).read_text()
    return checkpoint / (pointer if pointer == "release" else f"iter_{int(pointer):07d}")


def common_of(checkpoint):
    folder = iteration_of(checkpoint)
    file = folder / "common.pt"
    return load(file) if file.exists() else load_dcp(folder)[COMMON][0]


def tree_of(checkpoint):
    """Every entry of a torch_dist checkpoint, and every file that is not one of DCP's."""
    tree = exactly(load_dcp(iteration_of(checkpoint)))
    for path in checkpoint.rglob("*"):
        if path.name == "common.pt":
            tree[path.name] = exactly(load(path))
        elif path.is_file() and path.suffix != ".distcp":
            tree[str(path.relative_to(checkpoint))] = path.read_bytes()
    return {k: v for k, v in tree.items() if not k.endswith((".metadata", "reshard.json"))}


def changes(before, after):
    before, after = exactly(before), exactly(after)
    return {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}


def replace_in_pickle(path, old, new):
    def change(name, data):
        assert old in data or not name.endswith("data.pkl")
        return data.replace(old, new) if name.endswith("data.pkl") else data

    rewrite(path, change)


def pickled(*values):
    return b"".join(pickletools.optimize(pickle.dumps(value, 2))[2:-1] for value in values)


def add_before(path, key, entries):
    """Puts entries into the dict that has the key. Of two with one key, the later counts."""
    added = b"".join(pickled(*entry) for entry in entries.items())
    replace_in_pickle(path, pickled(key), added + pickled(key))


def with_arguments(tmp_path, **arguments):
    source = copy("megatron/tp2-v0.16", tmp_path)
    add_before(source / ITERATION / "common.pt", "transformer_impl", arguments)
    return source


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def flags_for(source, tmp_path, *flags):
    return report("convert", source, tmp_path / "planned", "--dry-run", *flags)["resume_with"]


# ---- Megatron to Megatron. ----

BY_NAME = ["megatron/tp2-pp2", "megatron/tp2-v0.16", "megatron-more/own-state"]


@pytest.mark.parametrize("sample", [*BY_NAME, "megatron-more/critic"])
def test_the_same_topology_changes_nothing(tmp_path, sample):
    assert tree_of(convert(DATA / sample, tmp_path / "out")) == tree_of(DATA / sample)


@pytest.mark.parametrize("between", ["native", "safetensors", "hdf5"])
def test_our_own_formats_give_everything_back(tmp_path, between):
    source = copy("megatron-more/own-state", tmp_path)
    (source / ITERATION / "mp_rank_00").mkdir()
    (source / ITERATION / "mp_rank_00/train_dataloader_dprank000.pt").write_text("position")
    middle = convert(source, tmp_path / "middle", "--to", between)
    ours, theirs = tree_of(convert(middle, tmp_path / "out", "--to", "megatron")), tree_of(source)
    assert ours.keys() == theirs.keys()
    padded = {key for key in ours if key.endswith(("embeddings.weight", "output_layer.weight"))}
    assert {key for key in ours if ours[key] != theirs[key]} <= padded
    reshard("diff", source, tmp_path / "out")


def test_another_topology_changes_only_its_own_settings(tmp_path):
    ours = convert(OWN_STATE, tmp_path / "out", "--tp", 2)
    before, after = common_of(OWN_STATE), common_of(ours)
    assert changes(before, after) == {"args"}
    args = after["args"].state
    assert {key: args[key] for key in changes(before["args"].state, args)} == {
        "tensor_model_parallel_size": 2,
        "tensor_parallel_num_weight_shards": 2,
        "expert_tensor_parallel_size": 2,
        "expert_tensor_parallel_num_weight_shards": 2,
        "world_size": 2,
        "padded_vocab_size": 64,
        "no_save_rng": True,
    }
    old, new = (load_dcp(folder / ITERATION) for folder in (OWN_STATE, ours))
    assert {key.split("/")[0] for key in changes(old, new) if "weight" not in key} == {
        "common_state",
        "rng_state",
        "rerun_state_machine_state",
    }
    assert "--global-batch-size 12" in flags_for(OWN_STATE, tmp_path, "--tp", 2)


def test_run_config_gets_what_megatron_writes_for_the_topology(tmp_path):
    ours = convert(DATA / "megatron/tp1", tmp_path / "out", "--tp", 2)
    texts = [(f / ITERATION / "run_config.yaml").read_text() for f in (ours, DATA / "megatron/tp2")]
    lines = zip(*(text.splitlines() for text in texts), strict=True)
    assert [a.strip() for a, b in lines if a != b] == ["save: tp1", "save_rng: false"]


def test_buckets_become_what_megatron_saves_by_name(tmp_path):
    ours = convert(DATA / "megatron/tp2-dp2-buckets", tmp_path / "out", "--dp", 1)
    theirs = DATA / "megatron/tp2"
    entries = [load_dcp(folder / ITERATION) for folder in (ours, theirs)]
    assert {key.split("/")[0] for key in changes(*entries)} == {"common_state", "rng_state"}
    assert changes(common_of(ours), common_of(theirs)) == {"args", "content_metadata"}


def test_rank_files_become_what_megatron_saves_in_torch_dist(tmp_path):
    source = DATA / "megatron/tp2-pp2-legacy"
    ours = convert(source, tmp_path / "one", "--tp", 1, "--pp", 1)
    assert not changes(common_of(ours)["optimizer"], common_of(OWN_STATE)["optimizer"])
    entries = [load_dcp(folder / ITERATION) for folder in (ours, OWN_STATE)]
    assert not {key for key in changes(*entries) if "shard_" not in key}
    assert "--use-distributed-optimizer" not in flags_for(source, tmp_path)
    same = load_dcp(convert(source, tmp_path / "same") / ITERATION)
    saved = load(source / ITERATION / "mp_rank_01_000/model_optim_rng.pt")["rng_state"]
    assert exactly(same["rng_state/shard_0.1.0_2.2.1"]) == exactly([saved])


def test_each_expert_rank_keeps_its_random_state(tmp_path):
    source = DATA / "megatron-layouts/mixtral-ep2-legacy"
    ours = convert(source, tmp_path / "out")
    entries = load_dcp(iteration_of(ours))
    for rank in (0, 1):
        saved = load(iteration_of(source) / f"mp_rank_00_00{rank}/model_optim_rng.pt")["rng_state"]
        assert exactly(entries[f"rng_state/shard_0.0.{rank}_1.1.2"]) == exactly([saved])
    assert not common_of(ours)["args"].state.get("no_save_rng")


class Call:
    """A call in a pickle, which can be saved again without the module that it names."""

    def __new__(cls, *arguments):
        call = super().__new__(cls)
        call.arguments, call.state = arguments, None
        return call

    def __setstate__(self, state):
        self.state = state

    def __reduce__(self):
        return type(self), self.arguments, self.state


def move_item(folder, prefix, name):
    """Makes a whole file the first item whose key has the prefix, and returns that key."""

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            return type(name, (Call,), {"__module__": module})

    class Writer(pickle._Pickler):
        def save_global(self, kind, name=None):
            self.write(f"c{kind.__module__}\n{kind.__name__}\n".encode())

    metadata = Reader(io.BytesIO((folder / ".metadata").read_bytes())).load()
    places = {index.state["fqn"]: place for index, place in metadata.state["storage_data"].items()}
    key = next(key for key in places if key.startswith(prefix))
    places[key].state.update(relative_path=name, offset=0, length=(folder / name).stat().st_size)
    with (folder / ".metadata").open("wb") as file:
        Writer(file, 2).dump(metadata)
    return key


def test_random_states_of_any_size_come_through(tmp_path):
    source = copy("megatron/tp2", tmp_path)
    state = bytes(range(256)) * 4096 * 33
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("archive/data.pkl", pickle.dumps([state], 4))
        writer.writestr("archive/version", "3")
    (source / ITERATION / "__9_0.distcp").write_bytes(archive.getvalue())
    key = move_item(source / ITERATION, "rng_state/", "__9_0.distcp")
    ours = convert(source, tmp_path / "out")
    assert load_dcp(ours / ITERATION)[key] == [state]
    middle = convert(source, tmp_path / "middle", "--to", "native")
    flags = ["--to", "megatron", "--tp", 2]
    assert "--drop random-states" in refusal(middle, tmp_path / "back", *flags)
    back = convert(middle, tmp_path / "back", *flags, "--drop", "random-states")
    assert not [key for key in load_dcp(back / ITERATION) if key.startswith("rng_state")]


def test_an_integrity_manifest_is_not_left_out_unasked(tmp_path):
    source = copy("megatron/tp1", tmp_path)
    write_json(source / ITERATION / "integrity.json", {"algorithm": "sha256", "files": {}})
    assert "--drop integrity" in refusal(source, tmp_path / "out")
    assert not list(convert(source, tmp_path / "out", "--drop", "integrity").rglob("integrity*"))


EMBEDDING = "account_for_embedding_in_pipeline_split"


@pytest.mark.parametrize(
    ("layers", "pp", "vpp", "ends"),
    [(4, 2, 1, []), (3, 2, 1, [1]), (7, 4, 1, [1, 2]), (5, 4, 1, [1, 2]), (10, 3, 2, [2, 4])],
)
def test_layers_that_the_stages_do_not_divide_are_placed(tmp_path, layers, pp, vpp, ends):
    config = write_json(tmp_path / "config.json", CONFIG | {"num_hidden_layers": layers})
    reshard("synth", config, tmp_path / "in", "--to", "native")
    flags = flags_for(tmp_path / "in", tmp_path, "--to", "megatron", "--pp", pp, "--vpp", vpp)
    assert [int(count) for count in re.findall(r"-pipeline-num-layers (\d+)", flags)] == ends


def test_uneven_stages_stay_where_they_fit(tmp_path):
    source = with_arguments(tmp_path, **{EMBEDDING: True})  # with it, two layers count as three
    assert "--account-for-embedding" in flags_for(source, tmp_path, "--pp", 3)
    assert common_of(convert(source, tmp_path / "three", "--pp", 3))["args"].state[EMBEDDING]
    result = report("convert", source, tmp_path / "two", "--pp", 2)
    assert "Remove the job's own flags for uneven stages" in str(result)
    assert not common_of(tmp_path / "two")["args"].state[EMBEDDING]


@pytest.mark.parametrize("sample", ["megatron/tp1", "deepspeed/zero2-dp2"])
def test_a_global_batch_that_the_ranks_cannot_share_is_refused(tmp_path, sample):
    flags = ["--to", "megatron", *WITH_CONFIG, "--dp", 5]
    assert "--drop global-batch" in refusal(DATA / sample, tmp_path / "out", *flags)
    assert "--global-batch" not in flags_for(
        DATA / sample, tmp_path, *flags, "--drop", "global-batch"
    )


def test_the_micro_batch_shrinks_to_keep_the_global_batch(tmp_path):
    source = with_arguments(tmp_path, global_batch_size=12, micro_batch_size=4)
    assert "--global-batch-size 12 --micro-batch-size 3" in flags_for(source, tmp_path, "--dp", 4)
    assert "--micro-batch-size" not in flags_for(source, tmp_path, "--dp", 3)


def test_the_experts_optimizer_comes_and_goes(tmp_path):
    source = DATA / "megatron-layouts/mixtral-pp2-ep2-buckets"
    direct = convert(source, tmp_path / "direct")
    single = convert(source, tmp_path / "single", "--ep", 1)
    again = convert(single, tmp_path / "again", "--ep", 2)
    assert not changes(common_of(single)["optimizer"], common_of(direct)["optimizer"][0])
    assert not changes(common_of(again)["optimizer"], common_of(direct)["optimizer"])
    tensors = [{k for k in load_dcp(iteration_of(f)) if "weight" in k} for f in (again, source)]
    assert {key for key in tensors[0] if not key.startswith("optimizer")} == tensors[1]


@pytest.mark.parametrize("inner", ["", ITERATION])
def test_unknown_files_stay_in_the_iterations_folder(tmp_path, inner):
    source = copy("megatron/tp1", tmp_path)
    (source / "iter_0000002").mkdir()
    (source / ITERATION / "modelopt_state").mkdir()
    for name in ("iter_0000002/a", "notes", f"{ITERATION}/notes", f"{ITERATION}/modelopt_state/b"):
        (source / name).write_text(name)
    ours = convert(source / inner, tmp_path / "out", "--tp", 2)
    for name in (f"{ITERATION}/notes", f"{ITERATION}/modelopt_state/b"):
        assert (ours / name).read_text() == name
    assert (ours / "notes").exists() == (inner == "")
    assert not (ours / "iter_0000002").exists()


def test_a_data_loaders_position_fits_only_its_ranks(tmp_path):
    source = copy("megatron/tp1", tmp_path)
    name = f"{ITERATION}/mp_rank_00/train_dataloader_dprank000.pt"
    (source / name).parent.mkdir()
    (source / name).write_text("position")
    assert (convert(source, tmp_path / "same") / name).read_text() == "position"
    assert "--drop dataloader" in refusal(source, tmp_path / "out", "--dp", 2)
    ours = convert(source, tmp_path / "out", "--dp", 2, "--drop", "dataloader")
    assert not (ours / name).exists()


def test_weights_alone_are_a_release_that_starts_the_data_again(tmp_path):
    source = with_arguments(tmp_path, consumed_train_samples=36)
    release = convert(source, tmp_path / "release", "--weights-only")
    common = common_of(release)
    assert iteration_of(release).name == "release"
    assert common["args"].state["consumed_train_samples"] == 0
    assert not {"optimizer", "opt_param_scheduler"} & common.keys()
    assert tree_of(convert(release, tmp_path / "again")) == tree_of(release)


def test_a_save_before_the_first_step(tmp_path):
    source = DATA / "megatron-more/step-0"
    assert tree_of(convert(source, tmp_path / "out")) == tree_of(source)


# ---- State that other frameworks have no place for. ----


def test_a_jobs_own_state_is_refused_by_name(tmp_path):
    message = refusal(OWN_STATE, tmp_path / "out", "--to", "dcp")
    names = message.split("--drop ")[1].strip()
    assert set(names.split(",")) == {"fp8-scales", "client-state"}
    reshard("diff", OWN_STATE, convert(OWN_STATE, tmp_path / "out", "--to", "dcp", "--drop", names))
    ours = convert(OWN_STATE, tmp_path / "bare", "--drop", names)
    entries = load_dcp(ours / ITERATION)
    assert entries["decoder.layers.mlp.linear_fc1._extra_state/shard_0_2"] == [None]
    assert "curriculum/shard_0_1" not in entries
    assert "progress" not in common_of(ours)


@pytest.mark.parametrize(
    ("key", "entries", "name"),
    [
        ("param_state_sharding_type", {"grad_scaler": {"growth_tracker": 7}}, "scaler"),
        ("wd_incr_steps", {"lr_decay_style": "cosine"}, "scheduler"),
        ("wd_incr_steps", {"lr_warmup_steps": 120}, "scheduler"),
        ("transformer_impl", {"rmsnorm_weight_decay_mult": 0.5}, "parameter-groups"),
    ],
)
def test_what_only_megatron_resumes_from_is_refused_elsewhere(tmp_path, key, entries, name):
    source = copy("megatron/tp2-v0.16", tmp_path)
    add_before(source / ITERATION / "common.pt", key, entries)
    assert f"--drop {name}" in refusal(source, tmp_path / "out", "--to", "dcp")
    assert changes(common_of(source), common_of(convert(source, tmp_path / "out", "--tp", 1))) == {
        "args"
    }


# ---- Optimizers that are not read. ----


def renamed_in_metadata(tmp_path, sample, old, new):
    source = copy(sample, tmp_path)
    path = source / ITERATION / ".metadata"
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    return source


def without_args(tmp_path, sample):
    source = copy(sample, tmp_path)
    replace_in_pickle(
        source / ITERATION / "common.pt", pickled("args"), pickled("content_metadata")
    )
    return source


def with_other_layers(tmp_path):
    source = copy("megatron/tp2-dp2-buckets-v0.16", tmp_path)
    replace_in_pickle(source / ITERATION / "common.pt", pickled("local"), pickled("other"))
    return source


UNREAD = {
    "--optimizer soap": lambda path: with_arguments(path, optimizer="soap"),
    "the state of no weight": lambda path: renamed_in_metadata(
        path, "megatron/tp2", b"exp_avg.output_layer.weight", b"exp_avg.output_layer.wei_ht"
    ),
    "does not hold the parameters that": with_other_layers,
}


@pytest.mark.parametrize("reason", UNREAD)
def test_no_optimizer_stands_in_the_way_of_the_weights(tmp_path, reason):
    source = UNREAD[reason](tmp_path)
    reshard("inspect", source)
    reshard("verify", source)
    message = refusal(source, tmp_path / "out", *WITH_CONFIG)
    assert reason in message
    assert "--drop optimizer" in message
    export = convert(source, tmp_path / "out", "--to", "hf", *WITH_CONFIG)
    expected = logical.facts(logical.read(DATA / "megatron/expected.safetensors"))
    weights = {key: value for key, value in expected.items() if "/" not in key}
    assert logical.facts(logical.read(export / "model.safetensors")) == weights


# ---- Configs and conventions. ----

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
CONTRADICTIONS = {
    "num_attention_heads": {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 2},
    "num_layers": {"num_hidden_layers": 1},
    "ffn_hidden_size": {"intermediate_size": 20},
    "vocab_size": {"vocab_size": 50},
    "untie_embeddings": {"tie_word_embeddings": True},
    "layernorm_epsilon": {"rms_norm_eps": 1e-6},
    "rotary_base": {"rope_theta": 5e5},
    "use_rope_scaling": {"rope_scaling": LLAMA3},
    "swiglu": {"hidden_act": "gelu"},
    "add_qkv_bias": {"model_type": "qwen2"},
    "qk_layernorm": {"model_type": "qwen3"},
    "window_size": {"model_type": "mistral", "sliding_window": 4},
}


@pytest.mark.parametrize("argument", CONTRADICTIONS)
def test_a_config_that_contradicts_the_args_is_refused(tmp_path, argument):
    config = write_json(tmp_path / "config.json", CONFIG | CONTRADICTIONS[argument])
    flags = ["--to", "hf", "--config", config]
    assert argument in refusal(DATA / "megatron/tp2", tmp_path / "out", *flags)


def test_a_config_in_the_folder_is_held_against_the_args_too(tmp_path):
    source = copy("megatron/tp2", tmp_path)
    write_json(source / "config.json", CONFIG | CONTRADICTIONS["num_attention_heads"])
    assert "num_attention_heads" in refusal(source, tmp_path / "out", "--to", "hf")
    write_json(source / "config.json", CONFIG | {"vocab_size": 64, "max_position_embeddings": 99})
    convert(source, tmp_path / "out", "--to", "hf")


def test_run_config_is_the_evidence_of_a_job_without_args(tmp_path):
    source = without_args(tmp_path, "megatron/tp2-v0.16")
    text = (DATA / "megatron/tp2" / ITERATION / "run_config.yaml").read_text()
    (source / ITERATION / "run_config.yaml").write_text(text)
    reshard("diff", source, DATA / "megatron/tp1", *WITH_CONFIG)
    wrong = write_json(tmp_path / "config.json", CONFIG | CONTRADICTIONS["num_attention_heads"])
    assert "num_attention_heads" in refusal(source, tmp_path / "out", "--config", wrong)
    changed = text.replace("zero_centered_gamma: false", "zero_centered_gamma: true")
    (source / ITERATION / "run_config.yaml").write_text(changed)
    assert "zero_centered_gamma" in refusal(source, tmp_path / "out", *WITH_CONFIG)


CONVENTIONS = {
    "layernorm_zero_centered_gamma": True,
    "rotary_interleaved": True,
    "rotary_percent": 0.5,
    "softmax_scale": 0.25,
    "softmax_type": "off-by-one",
    "attn_logit_softcapping": 50.0,
    "glu_linear_offset": 1.0,
    "moe_router_topk_scaling_factor": 2.5,
    "swiglu": False,
}


@pytest.mark.parametrize("argument", CONVENTIONS)
def test_only_rules_that_name_a_convention_lift_its_guard(tmp_path, argument):
    source = with_arguments(tmp_path, **{argument: CONVENTIONS[argument]})
    out = tmp_path / "out"
    seen = report("inspect", source)
    assert seen["family"] is None
    assert argument in json.dumps(seen["notes"])
    refusal(source, out, "--to", "hf")
    assert argument in refusal(source, out, "--to", "hf", *WITH_CONFIG)
    rules = {"extends": "llama", "dialects": {"megatron": {"conventions": ["qk_l2_norm"]}}}
    flags = ["--to", "hf", "--rules", write_json(tmp_path / "rules.json", rules)]
    assert argument in refusal(source, out, *flags)
    assert argument in refusal(source, out, *flags, *WITH_CONFIG)
    rules["dialects"]["megatron"]["conventions"].append(argument)
    write_json(tmp_path / "rules.json", rules)
    convert(source, out, *flags, *WITH_CONFIG)


@pytest.mark.parametrize("between", ["native", "safetensors"])
def test_a_convention_is_not_forgotten_in_our_own_formats(tmp_path, between):
    source = with_arguments(tmp_path, layernorm_zero_centered_gamma=True)
    middle = convert(source, tmp_path / "middle", "--to", between)
    assert "zero_centered_gamma" in refusal(middle, tmp_path / "out", "--to", "hf", *WITH_CONFIG)
    ours = convert(middle, tmp_path / "out", "--to", "megatron")
    assert common_of(ours)["args"].state["layernorm_zero_centered_gamma"]


# Megatron's arguments, the config that computes the same, and the flags that give them back.
TRANSLATIONS = [
    ({}, {}, "--norm-epsilon 1e-05 --rotary-base 10000"),
    ({"window_size": (3, 0)}, {"model_type": "mistral", "sliding_window": 4}, "--window-size 3,0"),
    (
        {"rotary_seq_len_interpolation_factor": 2},
        {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        "--rotary-seq-len-interpolation-factor 2",
    ),
    ({"use_rope_scaling": True}, {"rope_scaling": LLAMA3}, "--rope-scaling-factor 8"),
]


@pytest.mark.parametrize(("arguments", "config", "flags"), TRANSLATIONS)
def test_arguments_are_translated_both_ways(tmp_path, arguments, config, flags):
    export = convert(with_arguments(tmp_path, **arguments), tmp_path / "hf", "--to", "hf")
    exported = json.loads((export / "config.json").read_text())
    expected = {key: value for key, value in CONFIG.items() if key != "architectures"} | config
    assert exported.items() >= expected.items()
    assert flags in flags_for(export, tmp_path, "--to", "megatron")


def test_a_vocab_size_that_the_tokenizer_ignored_trims_no_rows(tmp_path):
    export = convert(with_arguments(tmp_path, vocab_size=32), tmp_path / "hf", "--to", "hf")
    assert len(logical.read(export / "model.safetensors")["lm_head.weight"]) == 64


# ---- From other frameworks. ----


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope scaling"),
        (
            {
                "rope_parameters": {"rope_type": "default"},
                "rope_scaling": {"type": "yarn", "factor": 4},
            },
            "rope scaling",
        ),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 2}}, "rope scaling"),
        ({"attention_bias": True}, "biases"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, "window"),
    ],
)
def test_a_model_that_megatron_would_compute_differently_is_refused(tmp_path, change, reason):
    config = write_json(tmp_path / "config.json", CONFIG | {"sliding_window": 4} | change)
    reshard("synth", config, tmp_path / "hf", "--to", "hf")
    assert reason in refusal(tmp_path / "hf", tmp_path / "out", "--to", "megatron")


def test_tensors_of_other_names_need_a_config(tmp_path):
    save_file({"fc.weight": np.ones((2, 2), "f4")}, tmp_path / "in.safetensors")
    for source in tmp_path / "in.safetensors", DATA / "deepspeed/zero2-dp2":
        assert "--config" in refusal(source, tmp_path / "out", "--to", "megatron")


def test_the_flags_keep_the_batch_and_the_place_in_the_data(tmp_path):
    source = DATA / "deepspeed/zero2-dp2"
    saved = load(source / "global_step3/mp_rank_00_model_states.pt")
    ours = convert(source, tmp_path / "out", "--to", "megatron", *WITH_CONFIG)
    counts = load(ours / ITERATION / "train_state.pt")
    assert counts["consumed_train_samples"] == saved["global_samples"]
    for checkpoint in (source, ours):  # the second has only a placeholder for a schedule too
        flags = flags_for(checkpoint, tmp_path, "--to", "megatron", "--tp", 2, *WITH_CONFIG)
        assert f"--global-batch-size {saved['global_samples'] // 3}" in flags
        assert "--weight-decay 0.1 --override-opt-param-scheduler" in flags
    assert "--override" not in flags_for(DATA / "megatron/tp1", tmp_path, "--tp", 2)


def test_consumed_samples_that_are_not_recorded_are_left_to_the_job(tmp_path):
    source, flags = DATA / "dcp/dp2", ["--to", "megatron", *WITH_CONFIG]
    assert "--override-ckpt-iteration 3" in flags_for(source, tmp_path, *flags)
    assert not (convert(source, tmp_path / "out", *flags) / ITERATION / "train_state.pt").exists()
    ours = convert(source, tmp_path / "like", "--like", DATA / "megatron/tp2", *WITH_CONFIG)
    assert load(ours / ITERATION / "train_state.pt")["consumed_train_samples"] == 36


def test_decay_of_vectors_is_refused(tmp_path):
    source = copy("deepspeed/zero2-dp2", tmp_path)
    for path in source.rglob("*optim_states.pt"):
        replace_in_pickle(path, pickled(0.0), pickled(0.1))
    message = refusal(source, tmp_path / "out", "--to", "megatron", *WITH_CONFIG)
    assert "--drop parameter-groups" in message


def test_another_optimizers_moments_are_refused(tmp_path):
    source, flags = copy("deepspeed/zero2-dp2", tmp_path), ["--to", "megatron", *WITH_CONFIG]
    for path in source.rglob("*optim_states.pt"):  # RAdam's groups are AdamW's without this key
        replace_in_pickle(path, pickled("amsgrad"), pickled("another"))
    assert "RAdam" in refusal(source, tmp_path / "out", *flags)
    convert(source, tmp_path / "out", *flags, "--drop", "algorithm")


def test_a_schedule_without_its_peak_is_reported(tmp_path):
    middle = convert(DATA / "paddle-hybrid/llama/tp2-sharding2-v1", tmp_path / "middle.h5")
    with h5py.File(middle, "r+") as archive:
        archive.attrs.pop("learning_rate", None)
    assert "lr=PEAK" in str(report("convert", middle, tmp_path / "out", "--to", "megatron"))
    assert "--lr 0.5 " in flags_for(middle, tmp_path, "--to", "megatron", "--settings", "lr=0.5")


# ---- Pointers and rank files. ----


@pytest.mark.parametrize("command", ["convert", "verify"])
@pytest.mark.parametrize("pointer", ["3", "release", "9", "", "4x", None])
def test_no_pointer_gives_an_older_iteration(tmp_path, command, pointer):
    source = copy("megatron/tp2-v0.16", tmp_path)
    for name in ("iter_0000004", "release"):
        shutil.copytree(source / ITERATION, source / name)
    (source / POINTER).unlink() if pointer is None else (source / POINTER).write_text(pointer)
    target = [tmp_path / "out"] if command == "convert" else []
    result = reshard(command, source, *target, status=(1, 2))
    assert "iter_0000004" in result.stdout + result.stderr
    reshard(command, source / ITERATION, *target)


def test_a_newer_non_persistent_save_is_not_hidden(tmp_path):
    source = copy("megatron/tp2-v0.16", tmp_path)
    (source / "non_persistent/iter_0000002").mkdir(parents=True)
    (source / "non_persistent" / POINTER).write_text("2")
    assert not (convert(source, tmp_path / "older") / "non_persistent").exists()
    (source / "non_persistent/iter_0000005").mkdir()
    assert "non_persistent/iter_0000005" in refusal(source, tmp_path / "out")


def test_a_pointer_file_alone_makes_no_megatron_checkpoint(tmp_path):
    (tmp_path / "run/global_step_3/actor").mkdir(parents=True)
    (tmp_path / "run" / POINTER).write_text("3")
    assert "iter_0000003" not in reshard("verify", tmp_path / "run", status=2).stderr


@pytest.mark.parametrize(
    ("sample", "first", "second"),
    [
        ("megatron/tp2-dp2-legacy", "mp_rank_00", "mp_rank_01"),
        ("megatron/tp2-pp2-legacy", "mp_rank_00_001", "mp_rank_01_001"),
        ("megatron/tp2-pp2-legacy", "mp_rank_01_000", "mp_rank_01_001"),
        ("megatron-layouts/mixtral-ep2-legacy", "mp_rank_00_000", "mp_rank_00_001"),
    ],
)
def test_swapped_rank_folders_are_refused(tmp_path, sample, first, second):
    source = copy(sample, tmp_path)
    folder = iteration_of(source)
    (folder / first).rename(tmp_path / "aside")
    (folder / second).rename(folder / first)
    (tmp_path / "aside").rename(folder / second)
    assert "swapped" in refusal(source, tmp_path / "out", "--to", "hf")


def test_another_ranks_optimizer_file_is_refused(tmp_path):
    folder = copy("megatron/tp2-dp2-legacy", tmp_path) / ITERATION
    shutil.copy(folder / "mp_rank_00/distrib_optim.pt", folder / "mp_rank_01")
    assert "not the rounded master in" in refusal(folder, tmp_path / "out")


def test_a_jobs_own_entries_in_rank_files_must_agree(tmp_path):
    source = copy("megatron/tp2-dp2-legacy", tmp_path)
    files = sorted(source.rglob("model_optim_rng.pt"))
    for path in files:
        add_before(path, "checkpoint_version", {"tokens": (1, None)})
    assert common_of(convert(source, tmp_path / "same", "--tp", 1))["tokens"] == (1, None)
    add_before(files[1], "checkpoint_version", {"tokens": (2, None)})
    assert "--drop rank-state" in refusal(source, tmp_path / "out")


def test_fp8_histories_in_rank_files_become_objects(tmp_path):
    source = copy("megatron/tp2-pp2-legacy", tmp_path)
    key, history = "decoder.layers.0.mlp.linear_fc2._extra_state", {"scale_fwd": [0.5]}
    path = source / ITERATION / "mp_rank_00_001/model_optim_rng.pt"
    add_before(path, "decoder.final_layernorm.weight", {key: history})
    entries = load_dcp(convert(source, tmp_path / "out", "--pp", 1) / ITERATION)
    stem = "decoder.layers.mlp.linear_fc2._extra_state/shard"
    assert [entries[f"{stem}_{layer}_2"] for layer in (0, 1)] == [[None], [history]]


def test_a_flipped_bit_in_an_object_is_not_carried(tmp_path):
    source = copy("megatron-more/own-state", tmp_path)
    path = source / ITERATION / "__0_0.distcp"
    path.write_bytes(path.read_bytes().replace(b"amax_history_fwd", b"amax_history_fwe"))
    assert "checksum" in refusal(source, tmp_path / "out")


# ---- Reading. ----


@pytest.mark.parametrize(
    "config", sorted(DATA.glob("megatron-layouts/*.json")), ids=lambda path: path.stem
)
def test_virtual_stages_and_experts(tmp_path, config):
    reshard("synth", config, tmp_path / "expected.safetensors")
    native = convert(config.with_suffix(""), tmp_path / "native", "--to", "native")
    for checkpoint in (native, convert(native, tmp_path / "again", "--to", "megatron")):
        reshard("diff", checkpoint, tmp_path / "expected.safetensors")


def test_the_arguments_give_the_config(tmp_path):
    export = convert(DATA / "megatron/tp2-pp2", tmp_path / "hf", "--to", "hf")
    expected = json.loads((DATA / "megatron/config.json").read_text())
    assert json.loads((export / "config.json").read_text()).items() >= expected.items()
