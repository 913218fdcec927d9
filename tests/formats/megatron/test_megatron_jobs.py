"""Megatron as jobs have it: other optimizers and layouts, Megatron-Bridge, and critics."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import DATA, logical
from support.megatron_samples import unpack
from support.program import convert, refusal, report, reshard
from support.torch_files import copy, load, load_dcp, pickled, read_metadata, rewrite

ITERATION = "iter_0000003"
WITH_CONFIG = ["--config", DATA / "megatron/config.json"]
EXPECTED = DATA / "megatron/expected.safetensors"
TODAY = "--fully-reshardable"
NORM = "decoder.final_layernorm.weight"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return unpack("optimizers", tmp_path_factory.mktemp("megatron"))


def state_of(source, tmp_path, *flags):
    return logical.read(convert(source, tmp_path / "state.safetensors", "--force", *flags))


def common_of(folder):
    file = folder / "common.pt"
    return load(file) if file.exists() else load_dcp(folder)["common_state/shard_0_1"][0]


# ---- Layouts of the optimizer. ----


@pytest.mark.parametrize("layout", ["fully_sharded_model_space", "dp_zero_gather_scatter"])
def test_layouts_from_before_core_0_14(samples, tmp_path, layout):
    ours = convert(samples / layout, tmp_path / "out", "--tp", 1, "--dp", 1, TODAY)
    state = state_of(ours, tmp_path)
    for key, expected in logical.read(EXPECTED).items():
        if key.endswith("/master"):
            np.testing.assert_allclose(state[key], expected, rtol=0, atol=4e-8)
        else:
            assert state[key].tobytes() == expected.tobytes(), key
    optimizer = common_of(ours / ITERATION)["optimizer"]
    assert optimizer.keys() == {"optimizer", "param_state_sharding_type"}
    assert optimizer["param_state_sharding_type"] == "fully_reshardable"


def assert_same_entries(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        if isinstance(value, np.ndarray):
            np.testing.assert_array_equal(ours[key], value, strict=True, err_msg=key)
        elif key != "args":
            assert ours[key] == value, key


@pytest.mark.parametrize("layout", ["fully_sharded_model_space", "dp_zero_gather_scatter"])
def test_older_layouts_are_written_as_core_0_13_saves_model_space(samples, tmp_path, layout):
    theirs = samples / "fully_sharded_model_space" / ITERATION
    between = convert(samples / layout, tmp_path / "between", "--tp", 2, "--pp", 2, "--dp", 3)
    ours = convert(between, tmp_path / "out", "--pp", 1, "--dp", 2) / ITERATION
    assert_same_entries(load_dcp(ours), load_dcp(theirs))
    shapes = {key: data for key, data in read_metadata(theirs)["mcore_data"].items() if data}
    assert read_metadata(ours)["mcore_data"] == shapes
    common = common_of(ours)
    assert common["optimizer"]["param_state_sharding_type"] == "fully_sharded_model_space"
    assert common["content_metadata"]["distrib_optim_sharding_type"] == "fully_sharded_model_space"


def test_like_chooses_the_layout(samples, tmp_path):
    old, new = samples / "fully_sharded_model_space", DATA / "megatron/tp2"
    other = convert(new, tmp_path / "dcp", "--to", "dcp")
    cases = [
        (other, old, "fully_sharded_model_space"),
        (new, old, "fully_reshardable"),  # an older release could not unpickle its args
        (old, new, "fully_reshardable"),
        (samples / "fsdp_dtensor", new, "fully_reshardable"),
    ]
    for number, (source, like, layout) in enumerate(cases):
        ours = convert(source, tmp_path / f"out{number}", "--like", like)
        assert common_of(ours / ITERATION)["optimizer"]["param_state_sharding_type"] == layout
        reshard("diff", source, ours)


def test_fsdp_dtensor_keeps_the_jobs_entries_on_other_ranks(samples, tmp_path):
    theirs, ours = samples / "fsdp_dtensor" / ITERATION, tmp_path / "out" / ITERATION
    printed = report("convert", theirs.parent, ours.parent, "--dp", 3, "--verify")
    assert "--ckpt-format fsdp_dtensor --no-load-rng" in printed["resume_with"]
    assert_same_entries(load_dcp(ours), load_dcp(theirs))
    assert read_metadata(ours)["planner_data"] == read_metadata(theirs)["planner_data"]
    assert not (ours / "metadata.json").exists()  # which would mark it as torch_dist


def test_torch_dist_becomes_the_fsdp_dtensor_of_like(samples, tmp_path):
    like = samples / "fsdp_dtensor"
    ours = convert(DATA / "megatron/tp2-pp2", tmp_path / "out", "--like", like, "--verify")
    entries = [
        {key: value for key, value in load_dcp(save).items() if key.startswith(("model", "optim"))}
        for save in (ours / ITERATION, like / ITERATION)
    ]
    for saved in entries:  # each run has its own values in the vocabulary's padding
        saved |= {key: rows[:53] for key, rows in saved.items() if np.shape(rows) == (56, 18)}
    assert_same_entries(*entries)
    # The job has no place for this one's own state.
    printed = reshard("convert", DATA / "megatron-more/own-state", tmp_path / "own", "--like", like)
    assert "Resume without Megatron-FSDP" in printed.stdout


def test_fsdp_dtensor_without_its_optimizer(samples, tmp_path):
    source, ours = samples / "fsdp_dtensor", tmp_path / "out"
    printed = report("convert", source, ours, "--weights-only", "--verify")
    assert "--no-load-optim" in printed["resume_with"]
    keys = {key for key in load_dcp(source / ITERATION) if not key.startswith("opt")}
    assert load_dcp(ours / "release").keys() == keys


def test_fsdp_dtensor_becomes_torch_dist(samples, tmp_path):
    reshard("diff", samples / "fsdp_dtensor", EXPECTED)
    ours = convert(samples / "fsdp_dtensor", tmp_path / "out", "--tp", 2, TODAY)
    reshard("diff", ours, DATA / "megatron/tp2")
    common = common_of(ours / ITERATION)
    groups = common["optimizer"]["optimizer"]["param_groups"]
    assert [(group["wd_mult"], group["step"]) for group in groups] == [(1, 3), (0, 3)]
    assert common["opt_param_scheduler"]["num_steps"] == 36


@pytest.mark.parametrize("sample", ["remainders", "remainders-buckets"])
def test_remainders_are_masters_elsewhere_and_stay_remainders(samples, tmp_path, sample):
    state = state_of(samples / sample, tmp_path)
    for key, expected in logical.read(EXPECTED).items():
        if key.endswith("/master"):
            np.testing.assert_allclose(state[key], expected, rtol=0, atol=4e-8)
        elif key.endswith("/moment2"):
            assert state[key].tobytes() == expected.tobytes(), key
    theirs = load_dcp(samples / "remainders" / ITERATION)
    for number, source in enumerate([samples / sample, tmp_path / "state.safetensors"]):
        out = tmp_path / f"out{number}"
        printed = report("convert", source, out, "--to", "megatron", "--tp", 2, "--verify")
        assert "--use-precision-aware-optimizer" in printed["resume_with"]
        ours = load_dcp(out / ITERATION)
        for key in theirs:
            if key.startswith("optimizer.state.param.") or key == NORM:
                rows = 53 if number else None  # a safetensors file has no padding
                assert ours[key][:rows].tobytes() == theirs[key][:rows].tobytes(), key


def test_like_a_job_with_remainders_splits_the_masters(samples, tmp_path):
    like = ["--like", samples / "remainders", *WITH_CONFIG]
    assert "--dtype bf16" in refusal(DATA / "dcp/dp2", tmp_path / "out", *like)
    out = convert(DATA / "dcp/dp2", tmp_path / "out", *like, "--dtype", "bf16")
    ours = load_dcp(out / ITERATION)
    bits = logical.read(EXPECTED)["model.norm.weight/master"].view("<u4")
    assert ours[NORM].tobytes() == ((bits + 0x8000) >> 16).astype("<u2").tobytes()
    assert list(ours[f"optimizer.state.param.{NORM}"]) == list(bits.astype("<u2").view("<i2"))


# ---- Muon beside Adam. ----


def test_muon_keeps_its_own_keys_and_groups(samples, tmp_path):
    folder = "iter_0000002"
    theirs = load_dcp(samples / "muon" / folder)
    ours = load_dcp(convert(samples / "muon", tmp_path / "out", "--pp", 2) / folder)
    for key in theirs:
        if key.startswith("optimizer."):
            assert ours[key].tobytes() == theirs[key].tobytes(), key
    groups = [
        common_of(path / folder)["optimizer"] for path in (tmp_path / "out", samples / "muon")
    ]
    assert groups[0] == groups[1]
    state = state_of(samples / "muon", tmp_path)
    momentum = theirs["optimizer.state.momentum_buffer.decoder.layers.mlp.linear_fc1.weight"]
    assert np.array_equal(
        state["model.layers.1.mlp.up_proj.weight/momentum_buffer"], momentum[1, 22:]
    )
    assert "model.layers.1.mlp.up_proj.weight/moment1" not in state
    assert "Muon" in refusal(samples / "muon", tmp_path / "dcp", "--to", "dcp")


# ---- Megatron-Bridge. ----


def without_args(sample, tmp_path):
    source = copy(sample, tmp_path)
    other = pickled("content_metadata")  # whose own entry comes later, and counts
    rewrite(
        source / ITERATION / "common.pt",
        lambda name, data: data.replace(pickled("args"), other) if name.endswith(".pkl") else data,
    )
    return source


BRIDGE_CONFIG = """\
_target_: megatron.bridge.training.config.ConfigContainer
checkpoint:
  ckpt_format: torch_dist
  save_optim: true
  save_rng: true
model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  activation_func:
    _call_: false
    _target_: torch.nn.functional.silu
  add_bias_linear: false
  ffn_hidden_size: 22
  gated_linear_unit: true
  hidden_size: 18
  kv_channels: 4
  layernorm_epsilon: 1.0e-05
  make_vocab_size_divisible_by: 8
  normalization: RMSNorm
  num_attention_heads: 6
  num_layers: 2
  num_query_groups: 2
  pipeline_model_parallel_size: 1
  position_embedding_type: rope
  rotary_base: 10000
  seq_length: 32
  share_embeddings_and_output_weights: false
  should_pad_vocab: true
  tensor_model_parallel_size: 2
  transformer_impl: local
  vocab_size: 53
train:
  global_batch_size: 12
"""


@pytest.fixture
def bridge(tmp_path):
    source = without_args("megatron/tp2-dp2-buckets-v0.16", tmp_path)
    (source / ITERATION / "run_config.yaml").write_text(BRIDGE_CONFIG)
    shutil.copy(DATA / "megatron/tp2" / ITERATION / "train_state.pt", source / ITERATION)
    return source


def test_buckets_without_any_settings_show_their_degrees(tmp_path):
    source = without_args("megatron/tp2-dp2-buckets-v0.16", tmp_path)
    reshard("diff", source, EXPECTED, *WITH_CONFIG)


def test_run_config_gives_the_model_and_the_buckets(bridge, tmp_path):
    reshard("diff", bridge, EXPECTED)
    path = bridge / ITERATION / "run_config.yaml"
    path.write_text(BRIDGE_CONFIG.replace("GPTModelProvider", "GraniteModelProvider"))
    assert "model_provider" in refusal(bridge, tmp_path / "hf", "--to", "hf")


@pytest.mark.parametrize("source", [None, "dcp/dp2", "megatron/tp2-v0.16"])
def test_like_a_bridge_save_gives_a_bridge_save(bridge, tmp_path, source):
    out = tmp_path / "out"
    flags = [DATA / source, out, "--like", bridge, *WITH_CONFIG] if source else [bridge, out]
    printed = report("convert", *flags, "--tp", 1, "--pp", 2, "--dtype", "bf16")["resume_with"]
    assert "model.pipeline_model_parallel_size=2" in printed
    assert " --" not in printed
    assert "args" not in common_of(out / ITERATION)
    expected = BRIDGE_CONFIG.replace("save_rng: true", "save_rng: false")
    expected = expected.replace(
        "pipeline_model_parallel_size: 1", "pipeline_model_parallel_size: 2"
    )
    expected = expected.replace("tensor_model_parallel_size: 2", "tensor_model_parallel_size: 1")
    assert (out / ITERATION / "run_config.yaml").read_text() == expected
    for path in (out / "latest_train_state.pt", out / ITERATION / "train_state.pt"):
        assert (load(path)["step"], load(path)["consumed_train_samples"]) == (3, 36)
    reshard("diff", out, DATA / "megatron/tp1")


def test_a_vocabulary_that_bridge_does_not_pad_keeps_its_rows(bridge, tmp_path):
    text = BRIDGE_CONFIG.replace("pad_vocab: true", "pad_vocab: false").replace(": 53", ": 64")
    (bridge / ITERATION / "run_config.yaml").write_text(text.replace("by: 8", "by: 128"))
    out = convert(bridge, tmp_path / "out", "--tp", 1)
    assert load_dcp(out / ITERATION)["output_layer.weight"].shape == (64, 18)


# ---- Critics and classifiers. ----


def test_a_critic_is_a_token_classifier(tmp_path):
    source = DATA / "megatron-more/critic"
    head = load_dcp(source / "iter_0000002")["output_layer.weight"]
    wider = convert(source, tmp_path / "tp2", "--tp", 2)
    assert load_dcp(wider / "iter_0000002")["output_layer.weight"].tobytes() == head.tobytes()
    export = convert(wider, tmp_path / "hf", "--to", "hf")
    config = json.loads((export / "config.json").read_text())
    assert config["architectures"] == ["LlamaForTokenClassification"]
    assert (config["num_labels"], config["token_classification_bias"]) == (1, False)
    assert logical.read(export / "model.safetensors")["score.weight"].tobytes() == head.tobytes()


@pytest.mark.parametrize("kind", ["Sequence", "Token"])
def test_a_classifier_goes_to_megatron_and_back(tmp_path, kind):
    source = tmp_path / "source"
    source.mkdir()
    state = logical.read(EXPECTED)
    state = {k.removesuffix("/master"): v for k, v in state.items() if k.endswith("/master")}
    state["score.weight"] = state.pop("lm_head.weight")[:3]
    if kind == "Token":
        state["score.bias"] = np.arange(3, dtype="<f4")
    save_file(state, source / "model.safetensors")
    config = json.loads((DATA / "megatron/config.json").read_text())
    config |= {"architectures": [f"LlamaFor{kind}Classification"], "num_labels": 3}
    (source / "config.json").write_text(json.dumps(config))
    ours = convert(source, tmp_path / "ours", "--to", "megatron", "--tp", 2)
    stored = load_dcp(ours / "release")
    assert np.array_equal(stored["output_layer.weight"], state["score.weight"])
    assert ("output_layer.bias" in stored) == (kind == "Token")
    back = convert(ours, tmp_path / "back", "--to", "hf")
    assert logical.facts(logical.read(back / "model.safetensors")) == logical.facts(state)
