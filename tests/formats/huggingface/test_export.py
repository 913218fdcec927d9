"""An hf export has the tensors of the class that its config names, or is refused."""

import json

import pytest

from support import hub, samples
from support.program import convert, refusal, report, reshard
from support.torch_files import load, load_dcp

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
LLAMA = hub.stored_of(hub.FOLDER / "llama")
BODY = {name: tensor for name, tensor in LLAMA.items() if name != HEAD}
CONFIG = hub.config_of(hub.FOLDER / "llama")
UNKNOWN = CONFIG | {"model_type": "alpaca", "architectures": ["AlpacaForCausalLM"]}
BOTH = pytest.mark.parametrize("config", [CONFIG, UNKNOWN], ids=["family", "no family"])
TO_HF = ["--to", "hf"]


@pytest.fixture
def state(tmp_path):
    """Saves a module's state_dict in a file, beside its config."""
    return lambda tensors, config=CONFIG: hub.save(
        tmp_path / "job", tensors, config, "state.safetensors"
    )


def of_class(config, ending, **changes):
    stem = config["architectures"][0].removesuffix("ForCausalLM")
    return config | {"architectures": [stem + ending]} | changes


def renamed(tensors, rename):
    return {rename(name): tensor for name, tensor in tensors.items()}


def dcp_names(folder):
    return {key.removeprefix("model.") for key in load_dcp(folder)}


def deepspeed_names(folder):
    return set(load(next(folder.rglob("*model_states.pt")))["module"])


# ---- Wrappers. ----


def in_layers(wrapper):
    return lambda name: name.replace("layers.1.", f"layers.1.{wrapper}")


WRAPPERS = {
    "compiled": lambda name: "_orig_mod." + name,
    "compiled layer": in_layers("_orig_mod."),
    "checkpointed layer": in_layers("_checkpoint_wrapped_module._fsdp_wrapped_module."),
    "ddp": lambda name: "module._orig_mod.module." + name,
    "lightning": lambda name: "model." + name,
    "lightning, compiled": lambda name: "_forward_module.model._orig_mod." + name,
    "lightning, ddp": lambda name: "model.module." + name,
}


@BOTH
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_are_taken_off(state, tmp_path, wrapper, config):
    source = state(renamed(LLAMA, WRAPPERS[wrapper]), config)
    assert hub.stored_of(convert(source, tmp_path / "hf", *TO_HF)) == LLAMA


def test_family_is_found_under_any_prefix(state, tmp_path):
    tensors = renamed(LLAMA, lambda name: "net.llm." + name)
    assert hub.stored_of(convert(state(tensors), tmp_path / "hf", *TO_HF)) == LLAMA
    assert "'net.llm.lm_head.weight'" in refusal(state(tensors, UNKNOWN), tmp_path / "b", *TO_HF)


def test_body_called_model_is_no_wrapper(state, tmp_path):
    source = state(BODY, UNKNOWN | {"tie_word_embeddings": True})
    assert hub.stored_of(convert(source, tmp_path / "hf", *TO_HF)) == BODY


def test_names_that_only_a_wrapper_tells_apart_keep_it(state, tmp_path):
    tensors = {"w": hub.filled("F32", 2), "_orig_mod.w": hub.filled("F32", 3)}
    assert hub.stored_in(convert(state(tensors, UNKNOWN), tmp_path / "a.safetensors")) == tensors


@pytest.mark.parametrize("via", ["deepspeed", "native", "hdf5"])
def test_names_stay_without_a_config(state, tmp_path, via):
    tensors = renamed(LLAMA, WRAPPERS["lightning, compiled"])
    job = convert(state(tensors, None), tmp_path / "kept", "--to", via)
    assert hub.stored_in(convert(job, tmp_path / "a.safetensors")) == tensors
    out = convert(job, tmp_path / "hf", *TO_HF, "--config", hub.FOLDER / "llama" / "config.json")
    assert hub.stored_of(out) == LLAMA


@BOTH
@pytest.mark.parametrize("via", ["deepspeed", "native", "safetensors", "hdf5"])
def test_job_gets_its_wrappers_back(state, tmp_path, via, config):
    """The compiled module is a DeepSpeed engine's own, and get_state_dict hides it from DCP."""
    lightning = renamed(LLAMA, WRAPPERS["lightning"])
    job = convert(state(lightning, config), tmp_path / "zero", "--to", "deepspeed")
    assert deepspeed_names(job) == set(lightning)
    kept = convert(job, tmp_path / "kept", "--to", via)
    assert deepspeed_names(convert(kept, tmp_path / "back", "--to", "deepspeed")) == set(lightning)
    assert dcp_names(convert(kept, tmp_path / "dcp", "--to", "dcp")) == set(lightning)
    assert hub.stored_of(convert(kept, tmp_path / "hf", *TO_HF)) == LLAMA


def test_body_of_gpt2_gets_the_prefix_of_its_class(tmp_path):
    tensors, config = hub.stored_of(hub.FOLDER / "gpt2"), hub.config_of(hub.FOLDER / "gpt2")
    bare = renamed(tensors, lambda name: name.removeprefix("transformer."))
    published = hub.save(tmp_path / "published", bare, config)
    assert dcp_names(convert(published, tmp_path / "a", "--to", "dcp")) == {*tensors, HEAD}
    body = hub.save(tmp_path / "body", bare, config | {"architectures": ["GPT2Model"]})
    assert dcp_names(convert(body, tmp_path / "b", "--to", "dcp")) == set(bare)


# ---- Heads. ----

SCORE = {"score.weight": hub.filled("BF16", 3, 16)}
LABELS = {"id2label": {"0": "a", "1": "b", "2": "c"}}


@BOTH
@pytest.mark.parametrize("tie", [False, True])
def test_classifier_needs_its_own_class_and_labels(state, tmp_path, tie, config):
    config, out = config | {"tie_word_embeddings": tie}, tmp_path / "hf"
    assert "'score.weight'" in refusal(state(BODY | SCORE, config), out, *TO_HF)
    config = of_class(config, "ForSequenceClassification")
    assert "'score.weight'" in refusal(state(BODY | SCORE, config), out, *TO_HF)
    assert "'score.weight'" in refusal(state(BODY, config), out, *TO_HF)
    result = report("convert", state(BODY | SCORE, config | LABELS), out, *TO_HF)
    assert hub.stored_of(out) == BODY | SCORE
    assert "AutoModelForSequenceClassification" in result["resume_with"]


def test_tied_classifier_gets_no_language_head(state, tmp_path):
    config = of_class(CONFIG, "ForSequenceClassification", tie_word_embeddings=True, **LABELS)
    out = convert(state(BODY | SCORE, config), tmp_path / "dcp", "--to", "dcp")
    assert dcp_names(out) == {*BODY, *SCORE}


def test_family_that_does_not_fit_is_blamed_by_tensor(state, tmp_path):
    source = state(
        BODY | renamed(SCORE, lambda name: "classifier.weight"),
        of_class(CONFIG, "ForSequenceClassification", **LABELS),
    )
    for path in source, convert(source, tmp_path / "native", "--to", "native"):
        message = refusal(path, tmp_path / "out", "--to", "paddle", "--tp", 2)
        assert "family llama" in message
        assert "no family is built in" not in message
    assert "'classifier.weight'" in refusal(source, tmp_path / "out", "--to", "paddle", "--tp", 2)


@BOTH
@pytest.mark.parametrize("prefix", ["", "model."])
def test_body_alone_is_a_base_model(state, tmp_path, prefix, config):
    body = renamed(BODY, lambda name: prefix + name.removeprefix("model."))
    assert HEAD in refusal(state(body, config), tmp_path / "hf", *TO_HF)
    source = state(body, of_class(config, "Model"))
    reshard("verify", source)
    ours = hub.stored_of(convert(source, tmp_path / "hf", *TO_HF))
    assert sorted(ours.values()) == sorted(body.values())
    assert HEAD in refusal(state(LLAMA, of_class(config, "Model")), tmp_path / "b", *TO_HF)


def test_tensors_that_the_class_lacks_are_a_loss(state, tmp_path):
    value_head = {"v_head.summary.weight": hub.filled("BF16", 1, 16)}
    source = state(renamed(LLAMA, lambda name: "pretrained_model." + name) | value_head)
    message = refusal(source, tmp_path / "hf", *TO_HF)
    assert "'v_head.summary.weight'" in message
    assert "--drop extra-tensors" in message
    out = convert(source, tmp_path / "hf", *TO_HF, "--drop", "extra-tensors")
    assert hub.stored_of(out) == LLAMA
    saved = hub.save(tmp_path / "saved", LLAMA | value_head, CONFIG)
    assert hub.stored_of(convert(saved, tmp_path / "same")) == LLAMA | value_head


# ---- Vocabularies. ----

GROWN = LLAMA | {EMBEDDING: hub.filled("BF16", 25, 16), HEAD: hub.filled("BF16", 25, 16)}


@pytest.mark.parametrize("via", ["dcp", "deepspeed", "hf", "paddle", "safetensors"])
def test_added_tokens_are_kept(state, tmp_path, via):
    job = convert(state(GROWN, CONFIG | {"vocab_size": 25}), tmp_path / "grown", "--to", via)
    base = hub.FOLDER / "llama" / "config.json"
    out = convert(job, tmp_path / "hf", *TO_HF, "--config", base)
    assert hub.stored_of(out) == GROWN
    assert hub.config_of(out)["vocab_size"] == 25


@pytest.mark.parametrize("via", ["paddle", "megatron"])
def test_added_tokens_are_told_from_our_padding(tmp_path, via):
    base = hub.config_of(hub.FOLDER / "mistral")
    tensors = hub.stored_of(hub.FOLDER / "mistral") | {k: GROWN[k] for k in (EMBEDDING, HEAD)}
    grown = hub.save(tmp_path / "grown", tensors, base | {"vocab_size": 25})
    job = convert(grown, tmp_path / "job", "--to", via, "--tp", 2)
    out = convert(job, tmp_path / "hf", *TO_HF, "--config", hub.FOLDER / "mistral" / "config.json")
    assert hub.stored_of(out) == tensors


def test_paddles_padding_is_trimmed_to_the_config(state, tmp_path):
    rows = {name: hub.filled("BF16", 128, 16) for name in (EMBEDDING, HEAD)}
    job = convert(
        state(LLAMA | rows, CONFIG | {"vocab_size": 128}), tmp_path / "a", "--to", "paddle"
    )
    out = convert(job, tmp_path / "hf", *TO_HF, "--config", hub.FOLDER / "llama" / "config.json")
    assert hub.stored_of(out)[HEAD] == hub.filled("BF16", 22, 16)


@pytest.mark.parametrize(
    ("key", "value"), [("vocab_size", 20), ("hidden_size", 8), ("num_hidden_layers", 3)]
)
def test_sizes_are_checked_without_a_family(state, tmp_path, key, value):
    message = refusal(state(LLAMA, UNKNOWN | {key: value}), tmp_path / "hf", *TO_HF)
    assert f'"{key}": {CONFIG[key]}' in message


# ---- Foreign names. ----


@BOTH
def test_names_of_another_code_base_are_refused(state, tmp_path, config):
    def titan(name):
        return name.removeprefix("model.").replace("embed_tokens", "tok_embeddings")

    message = refusal(state(renamed(LLAMA, titan), config), tmp_path / "hf", *TO_HF)
    assert "'tok_embeddings.weight'" in message


def test_export_needs_a_config(state, tmp_path):
    assert "--config" in refusal(state(LLAMA, None), tmp_path / "hf", *TO_HF)


@pytest.mark.parametrize("via", ["safetensors", "hdf5"])
def test_paddles_layout_is_remembered_without_a_family(tmp_path, via):
    source = samples.copy("llama/single", tmp_path / "source")
    config = hub.config_of(source) | {"model_type": "alpaca"}
    (source / "config.json").write_text(json.dumps(config))
    kept = convert(source, tmp_path / "kept", "--to", via)
    assert "--rules" in refusal(kept, tmp_path / "hf", *TO_HF)


# ---- PEFT's adapters. ----

LAYER = "model.layers.0.self_attn.q_proj."
LORA = {
    LAYER + "lora_A.default.weight": hub.filled("BF16", 2, 16),
    LAYER + "lora_B.default.weight": hub.filled("BF16", 16, 2),
}


def of_peft(tensors):
    def wrap(name):
        return "base_model.model." + name.replace(LAYER + "weight", LAYER + "base_layer.weight")

    return renamed(tensors, wrap)


@BOTH
def test_peft_job_exports_only_its_base_model(state, tmp_path, config):
    copied = {"lm_head.original_module.weight": LLAMA[HEAD]}
    copied["lm_head.modules_to_save.default.weight"] = hub.filled("BF16", 22, 16)
    tensors = of_peft(BODY | LORA | copied)
    job = convert(state(tensors, config), tmp_path / "zero", "--to", "deepspeed")
    assert deepspeed_names(job) == set(tensors)
    assert "--drop adapters" in refusal(job, tmp_path / "hf", *TO_HF)
    assert hub.stored_of(convert(job, tmp_path / "hf", *TO_HF, "--drop", "adapters")) == LLAMA
    untuned = convert(job, tmp_path / "untuned", "--to", "dcp", "--drop", "adapters")
    assert dcp_names(untuned) == set(LLAMA)


@pytest.mark.parametrize("config", [CONFIG, UNKNOWN, None], ids=["family", "no family", "none"])
def test_peft_adapters_alone_are_no_model(state, tmp_path, config):
    job = convert(state(of_peft(LORA), config), tmp_path / "dcp", "--to", "dcp")
    assert dcp_names(job) == set(of_peft(LORA))
    for flags in TO_HF, [*TO_HF, "--drop", "adapters"], ["--to", "paddle"]:
        assert "without their base model" in refusal(job, tmp_path / "out", *flags)
    logical = hub.stored_in(convert(job, tmp_path / "logical.safetensors"))
    plain = renamed(LORA, lambda name: name.replace(".default", ""))
    assert logical == plain


def test_models_own_prompt_encoder_is_no_adapter(state, tmp_path):
    tensors = {f"{part}_encoder.weight": hub.filled("F32", 2, 2) for part in ("prompt", "vision")}
    source = state(tensors, {"model_type": "sam", "architectures": ["SamModel"]})
    assert hub.stored_of(convert(source, tmp_path / "hf", *TO_HF)) == tensors


@BOTH
def test_prompt_tuning_has_a_shorter_wrapper(state, tmp_path, config):
    prompt = {"prompt_encoder.default.embedding.weight": hub.filled("BF16", 2, 16)}
    source = state(renamed(LLAMA, lambda name: "base_model." + name) | prompt, config)
    assert hub.stored_of(convert(source, tmp_path / "hf", *TO_HF, "--drop", "adapters")) == LLAMA
