"""reshard average: no config, file or adapter of the first source stands for all in silence."""

import json

import numpy as np
import pytest

from support import DATA, hub
from support.floats import arrays_of, as_stored
from support.program import convert, report, reshard

LLAMA = hub.CONFIGS["llama"] | {"rope_theta": 10000.0, "rms_norm_eps": 1e-6}
ABSENT = object()
YARN = {"factor": 4.0, "original_max_position_embeddings": 8}
FIVE = {"rope_theta": ABSENT}  # transformers 5 has it in rope_parameters
QWEN, MISTRAL = {"model_type": "qwen2"}, {"model_type": "mistral"}
OWN = {"model_type": "own"}  # of no family, so that any settings fit its tensors


def model(folder, changes=(), files=()):
    config = {key: value for key, value in (LLAMA | dict(changes)).items() if value is not ABSENT}
    if config["model_type"] == "own":
        hub.save(folder, as_stored({"w": np.ones(2, "f4")}), config)
    else:
        plain = folder.with_suffix(".json")
        plain.write_text(json.dumps(LLAMA | {"model_type": config["model_type"]}))
        reshard("synth", plain, folder, "--to", "hf", "--dtype", "fp32", "--seed", ord(folder.name))
        (folder / "reshard.json").unlink()
        (folder / "config.json").write_text(json.dumps(config))
    for name, content in dict(files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def refusals(tmp_path, a, b, *flags):
    """What is said for each order of the sources."""
    for pair in (a, b), (b, a):
        said = reshard("average", *pair, tmp_path / "out", *flags, status=2).stderr
        assert not (tmp_path / "out").exists()
        yield " ".join(said.split())


def rope(**members):
    return FIVE | {"rope_parameters": {"rope_theta": 10000, "rope_type": "default"} | members}


def by_layer(sliding):
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 10000}
    local = {"rope_type": "default", "rope_theta": sliding}
    return FIVE | {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


GEMMA_4 = OWN | {"rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8}}
DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 2.0}}


@pytest.mark.parametrize(
    ("ours", "theirs", "key"),
    [
        ({}, {"rope_theta": 5e5}, "rope_theta"),
        ({}, rope(rope_theta=5e5), "rope_theta"),
        ({"rope_theta": ABSENT}, rope(rope_theta=5e5), "rope_theta"),
        ({}, {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ({}, {"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": None}, rope(rope_type="yarn", **YARN), "rope_type"),
        (
            {"rope_scaling": YARN | {"type": "yarn", "beta_fast": 16}},
            rope(rope_type="yarn", **YARN),
            "rope_scaling.beta_fast",
        ),
        ({}, {"rope_scaling_type": "linear", "rope_scaling_factor": 2.0}, "rope_type"),
        (DYNAMIC, DYNAMIC | {"max_position_embeddings": 32}, "max_position_embeddings"),
        (MISTRAL, MISTRAL | {"sliding_window": None}, "sliding_window"),
        (QWEN, QWEN | {"use_sliding_window": True, "sliding_window": 4}, "sliding_window"),
        (GEMMA_4, OWN | by_layer(60), "sliding_attention.rope_theta"),
        (OWN | {"cap": 30.0}, OWN | {"cap": 50.0}, "cap"),
        (OWN | {"clip_qkv": 8}, OWN | {"clip_qkv": None}, "clip_qkv"),
        (OWN, OWN | {"text_config": rope(rope_theta=5e5) | {"rope_theta": None}}, "rope_theta"),
        (
            OWN | {"vision_config": {"layer_norm_eps": 1e-5}},
            OWN | {"vision_config": {"layer_norm_eps": 1e-6}},
            "vision_config.layer_norm_eps",
        ),
        (OWN | {"id2label": {"0": "no"}}, OWN | {"id2label": {"0": "yes"}}, "id2label.0"),
    ],
)
def test_configs_that_compute_differently_are_refused(tmp_path, ours, theirs, key):
    a, b = model(tmp_path / "a", ours), model(tmp_path / "b", theirs)
    for said in refusals(tmp_path, a, b):
        assert f'"{key}" is' in said
        assert "--config" in said
    reshard("average", a, b, tmp_path / "out", "--config", b / "config.json")
    written = hub.config_of(tmp_path / "out")
    assert all(written.get(name) == value for name, value in hub.config_of(b).items())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            {"transformers_version": "4.40.0", "torch_dtype": "float32", "_name_or_path": "a"},
            {"transformers_version": "5.3.0", "dtype": "float32", "_name_or_path": "b"},
        ),
        (
            {"use_cache": True, "attention_dropout": 0.1, "pretraining_tp": 2, "head_dim": None},
            {"use_cache": False, "attention_dropout": 0.0, "pretraining_tp": 1, "head_dim": 4},
        ),
        ({"use_fused_rope": True, "seq_length": 8}, {"use_fused_rope": False, "seq_length": 16}),
        ({"rope_scaling": None, "rope_scaling_factor": 1.0, "rope_scaling_type": None}, rope()),
        ({"rope_theta": ABSENT, "rms_norm_eps": ABSENT}, rope() | {"hidden_act": "swish"}),
        ({"rms_norm_eps": float(np.float32(1e-6))}, {}),
        ({"rope_scaling": YARN | {"type": "yarn"}}, rope(rope_type="yarn", beta_fast=32, **YARN)),
        (DYNAMIC, {"rope_scaling_type": "dynamic_ntk", "rope_scaling_factor": 2}),
        (
            QWEN | {"use_sliding_window": False, "sliding_window": 32768, "max_window_layers": 1},
            QWEN | {"sliding_window": None, "layer_types": ["full_attention"] * 2},
        ),
        (GEMMA_4, OWN | by_layer(50)),
        (OWN | {"id2label": {"0": "LABEL_0"}}, OWN | {"id2label": {"0": "yes"}}),
    ],
)
def test_configs_that_differ_in_bookkeeping_or_spelling_are_averaged(tmp_path, ours, theirs):
    a, b = model(tmp_path / "a", ours), model(tmp_path / "b", theirs)
    for pair in (a, b), (b, a):
        assert report("average", *pair, tmp_path / "out", "--dry-run")["actions"] == []


def test_what_is_harmless_or_unknown_is_reported(tmp_path):
    a = model(tmp_path / "a", OWN)
    b = model(tmp_path / "b", OWN | {"eos_token_id": [2, 7], "logit_scale": 0.5})
    said = report("average", a, b, tmp_path / "x")
    assert any('differ in "eos_token_id"' in note for note in said["notes"])
    assert '"logit_scale"' in said["actions"][0]
    c = model(tmp_path / "c", OWN | {"logit_scale": 0.25})
    assert '"logit_scale"' in reshard("average", a, b, c, tmp_path / "y", status=2).stderr


@pytest.mark.parametrize("sample", ["megatron/tp2", "paddle-hybrid/llama-fused/single"])
def test_configs_are_compared_across_formats(tmp_path, sample):
    export = convert(DATA / sample, tmp_path / "a", "--to", "hf")
    assert report("average", export, DATA / sample, tmp_path / "same")["actions"] == []
    config = hub.config_of(export) | {"rope_parameters": {"rope_theta": 123.0}}
    (export / "config.json").write_text(json.dumps(config))
    for said in refusals(tmp_path, export, DATA / sample, "--to", "hf"):
        assert '"rope_theta" is' in said


def test_a_source_without_a_config_is_pointed_out(tmp_path):
    a, b = model(tmp_path / "a"), model(tmp_path / "b")
    (b / "config.json").unlink()
    (action,) = report("average", b, a, tmp_path / "out")["actions"]
    assert action.startswith(f"check that {b}, which has no config")


# ---- Files. ----


def tokenizer(vocabulary, *added):
    tokens = [{"id": 2 + i, "content": token} for i, token in enumerate(added)]
    return {"tokenizer.json": {"added_tokens": tokens, "model": {"vocab": vocabulary}}}


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (tokenizer({"a": 0, "b": 1}), tokenizer({"a": 1, "b": 0}), "token 0 is"),
        (tokenizer([["a", 0], ["b", 0]]), tokenizer([["a", 0], ["c", 0]]), "token 1 is"),
        (tokenizer({"a": 0}, "<pad>"), tokenizer({"a": 0}, "<tool>"), "token 2 is"),
        ({"vocab.json": {"a": 0}}, {"vocab.json": {"b": 0}}, "token 0 is"),
        ({"tokenizer.model": "one"}, {"tokenizer.model": "two"}, "the tokenizer.model of"),
    ],
)
def test_other_vocabularies_are_refused(tmp_path, ours, theirs, words):
    a, b = model(tmp_path / "a", OWN, ours), model(tmp_path / "b", OWN, theirs)
    for said in refusals(tmp_path, a, b):
        assert words in said
        assert said.endswith("--drop other-tokenizers")
    reshard("average", a, b, tmp_path / "out", "--drop", "other-tokenizers")
    (name,) = ours
    assert (tmp_path / "out" / name).read_bytes() == (a / name).read_bytes()


def test_other_files_that_differ_are_named(tmp_path):
    same = {"generation_config.json": {"top_k": 1}}
    a = model(tmp_path / "a", OWN, same | tokenizer({"a": 0, "b": 1}))
    theirs = same | tokenizer({"b": 1, "a": 0}, "<pad>") | {"chat_template.jinja": "{{ x }}"}
    said = report("average", a, model(tmp_path / "b", OWN, theirs), tmp_path / "out")
    assert any(n.endswith("differ in tokenizer.json, chat_template.jinja") for n in said["notes"])


@pytest.mark.parametrize("name", ["2_Dense/model.safetensors", "value_head.safetensors"])
def test_the_first_sources_other_tensors_do_not_stand_for_all(tmp_path, name):
    a, b, c = (model(tmp_path / folder, OWN) for folder in "abc")
    for folder, value in (a, 1), (b, 1), (c, 2):
        hub.store(folder / name, as_stored({"v": np.full(2, value, "f4")}))
    reshard("average", a, b, tmp_path / "same")
    assert (tmp_path / "same" / name).read_bytes() == (a / name).read_bytes()
    for other in c, model(tmp_path / "d", OWN):
        assert all(s.endswith("--drop other-weights") for s in refusals(tmp_path, a, other))
    reshard("average", a, c, tmp_path / "out", "--drop", "other-weights")
    assert not (tmp_path / "out" / name).exists()


# ---- Adapters. ----

QUERIES = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(2)]


def adapters(folder, value=0.25, **settings):
    """With lora_alpha 4, they add 4 * value ** 2 to each element of the queries' weights."""
    tensors = {
        f"base_model.model.{layer}.lora_{matrix}.weight": np.full(shape, value, "f4")
        for layer in QUERIES
        for matrix, shape in (("A", (2, 16)), ("B", (16, 2)))
    }
    hub.store(folder / "adapter_model.safetensors", as_stored(tensors))
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_alpha": 8},
        {"use_rslora": True},
        {"alpha_pattern": {"q_proj": 8}},
        {"init_lora_weights": "pissa"},
    ],
)
def test_adapters_of_other_scales_are_refused(tmp_path, settings):
    a, b = adapters(tmp_path / "a"), adapters(tmp_path / "b", **settings)
    for said in refusals(tmp_path, a, b):
        assert f'"{next(iter(settings))}" is' in said
        assert "--base" in said


def test_adapters_whose_bases_have_other_names_are_pointed_out(tmp_path):
    a = adapters(tmp_path / "a", base_model_name_or_path="x", use_rslora=False, alpha_pattern={})
    b = adapters(tmp_path / "b", base_model_name_or_path="y", lora_alpha=4.0, lora_dropout=0.1)
    (action,) = report("average", a, b, tmp_path / "out")["actions"]
    assert action.startswith("check that y, which")


@pytest.mark.parametrize(("second", "added"), [(None, 0.125), (0.5, 0.625)])
@pytest.mark.parametrize("flags", [[], ["--to", "native"], ["--drop", "adapters"]])
def test_adapters_beside_a_model_count_once_in_either_order(tmp_path, second, added, flags):
    a, b = model(tmp_path / "a"), model(tmp_path / "b")
    ours, theirs = arrays_of(a), arrays_of(b)
    adapters(a)
    if second:
        adapters(b, second)
    for name, pair in ("ab", (a, b)), ("ba", (b, a)):
        reshard("average", *pair, tmp_path / name, "--verify", *flags)
        assert not list((tmp_path / name).glob("adapter*"))
        got = arrays_of(convert(tmp_path / name, tmp_path / f"{name}2", "--to", "hf"))
        assert got.keys() == ours.keys()
        for key, values in got.items():
            is_tuned = "q_proj" in key and "--drop" not in flags
            wanted = (ours[key].astype("f8") + theirs[key]) / 2 + added * is_tuned
            np.testing.assert_allclose(values, wanted, rtol=0, atol=2e-7, err_msg=key)
