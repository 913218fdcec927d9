"""Merging PEFT's folders: the files beside the weights, and bases that differ from the job's."""

import json
import shutil

import numpy as np
import pytest

from support import DATA, hub
from support.floats import arrays_of, as_stored
from support.program import convert, file_bytes, refusal, reshard

LLAMA = hub.config_of(DATA / "peft/plain") | {"architectures": ["LlamaForCausalLM"]}
HIDDEN, WORDS = LLAMA["hidden_size"], LLAMA["vocab_size"]
QUERIES = [f"model.layers.{n}.self_attn.q_proj" for n in range(LLAMA["num_hidden_layers"])]


def numbers(*shape, seed=0):
    """Small multiples of a power of two, so that sums and products are exact in fp32."""
    return np.random.default_rng(seed).integers(-9, 9, shape).astype("f4") / 16


def llama(folder, **changes):
    config = folder.with_suffix(".json")
    config.write_text(json.dumps(LLAMA | changes))
    reshard("synth", config, folder, "--to", "hf", "--dtype", "fp32")
    (folder / "reshard.json").unlink()
    return folder


def job(folder, layers=QUERIES, saved=None, seed=0, **settings):
    """Each square layer gets the same adapter, whose product is `delta(seed)`."""
    tensors = dict(saved or {})
    for layer in layers:
        tensors[f"{layer}.lora_A.weight"] = numbers(2, HIDDEN, seed=seed)
        tensors[f"{layer}.lora_B.weight"] = numbers(HIDDEN, 2, seed=seed)
    named = {f"base_model.model.{name}": values for name, values in tensors.items()}
    hub.store(folder / "adapter_model.safetensors", as_stored(named))
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder


def delta(seed=0):
    return 2 * numbers(HIDDEN, 2, seed=seed) @ numbers(2, HIDDEN, seed=seed)


def tuned(base, layers=QUERIES):
    arrays = arrays_of(base)
    return as_stored(arrays | {f"{x}.weight": arrays[f"{x}.weight"] + delta() for x in layers})


def merge(tmp_path, *flags):
    flags = ["--to", "hf", "--base", tmp_path / "base", "--verify", *flags]
    return convert(tmp_path / "job", tmp_path / "out", *flags)


def merge_refusal(tmp_path):
    return refusal(tmp_path / "job", tmp_path / "out", "--to", "hf", "--base", tmp_path / "base")


# ---- Files. ----

SETTINGS = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}
VOCABULARY = {"tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"}
TEMPLATES = {"chat_template.jinja", "additional_chat_templates/tools.jinja"}
OTHERS = {"preprocessor_config.json", "tokenization_own.py", "generation_config.json"}
PROCESSORS = {"chat_template.json"}


@pytest.mark.parametrize(
    ("jobs", "kept"),
    [
        (set(), SETTINGS | VOCABULARY | TEMPLATES | PROCESSORS),
        ({"tokenizer.json", "tokenizer_config.json"}, PROCESSORS),
        ({"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}, set()),
        ({"tokenizer_config.json"}, VOCABULARY | PROCESSORS),
        ({"chat_template.jinja"}, SETTINGS | VOCABULARY),
    ],
)
def test_the_jobs_tokenizer_replaces_the_bases_as_a_set(tmp_path, jobs, kept):
    everything = SETTINGS | VOCABULARY | TEMPLATES | PROCESSORS | OTHERS
    for folder, names in [(llama(tmp_path / "base"), everything), (job(tmp_path / "job"), jobs)]:
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps({"of": folder.name}))
    out = merge(tmp_path)
    got = {x: json.loads((out / x).read_text())["of"] for x in everything if (out / x).exists()}
    assert got == dict.fromkeys(kept | OTHERS, "base") | dict.fromkeys(jobs, "job")


@pytest.mark.parametrize(
    "words",
    [
        "mixed out",
        "base job out",
        "job out --base mixed",
        "mixed out --base base",
        "mixed out --base mixed",
    ],
)
def test_adapters_beside_a_model_are_merged_once(tmp_path, words):
    base, _ = llama(tmp_path / "base"), job(tmp_path / "job")
    job(shutil.copytree(base, tmp_path / "mixed"))
    paths = [word if word[0] == "-" else tmp_path / word for word in words.split()]
    reshard("convert", *paths, "--to", "hf", "--verify")
    assert as_stored(arrays_of(tmp_path / "out")) == tuned(base)
    assert not list((tmp_path / "out").glob("adapter*"))


def test_adapters_beside_a_model_stay_files_unless_a_format_is_asked_for(tmp_path):
    mixed = job(llama(tmp_path / "mixed"))
    assert "untuned" in reshard("convert", mixed, tmp_path / "out").stdout
    assert file_bytes(mixed).items() <= file_bytes(tmp_path / "out").items()
    plain = convert(mixed, tmp_path / "plain", "--to", "hf", "--drop", "adapters")
    assert hub.tensors_of(plain) == hub.tensors_in(mixed / "model.safetensors")


def test_adapters_beside_a_model_are_written_alone(tmp_path):
    folder = job(llama(tmp_path / "base"))
    out = convert(folder, tmp_path / "out", "--to", "peft", "--verify")
    assert {file.name for file in out.glob("*.safetensors")} == {"adapter_model.safetensors"}
    assert file_bytes(out)["adapter_config.json"] == file_bytes(folder)["adapter_config.json"]
    merged = convert(out, tmp_path / "merged", "--to", "hf", "--base", llama(tmp_path / "again"))
    assert as_stored(arrays_of(merged)) == tuned(tmp_path / "again")


@pytest.mark.parametrize("names_base", [False, True])
def test_a_run_folders_own_model_is_merged_with_its_own_adapters(tmp_path, names_base):
    folder = llama(tmp_path / "base")
    wanted = tuned(folder)
    job(job(folder) / "checkpoint-6", seed=1)
    out = convert(folder, tmp_path / "out", "--to", "hf", *["--base", folder] * names_base)
    assert as_stored(arrays_of(out)) == wanted


def test_a_base_with_other_adapters_beside_it_is_refused(tmp_path):
    job(llama(tmp_path / "base"), seed=1)
    job(tmp_path / "job")
    assert "the base has other adapters" in merge_refusal(tmp_path)


def test_a_quantised_base_is_merged_into_once_it_is_dequantised(tmp_path):
    plain = llama(tmp_path / "plain", hidden_size=128, head_dim=32, num_attention_heads=4)
    base = convert(plain, tmp_path / "base", "--to", "hf", "--dtype", "fp8")
    factors = {"A": numbers(2, 128), "B": numbers(128, 2)}
    saved = {f"{layer}.lora_{x}.weight": factors[x] for layer in QUERIES for x in factors}
    job(tmp_path / "job", [], saved)
    assert "give --dtype bf16" in merge_refusal(tmp_path)
    wanted = arrays_of(convert(base, tmp_path / "floats", "--dtype", "fp32"))
    for layer in QUERIES:
        wanted[f"{layer}.weight"] = wanted[f"{layer}.weight"] + 2 * factors["B"] @ factors["A"]
    assert as_stored(arrays_of(merge(tmp_path, "--dtype", "fp32"))) == as_stored(wanted)


def test_a_source_without_adapters_is_named_as_the_cause(tmp_path):
    llama(tmp_path / "job")
    job(tmp_path / "base")
    assert "has no adapters to merge" in merge_refusal(tmp_path)


def test_the_jobs_other_tensors_are_not_left_behind_in_silence(tmp_path):
    base, folder = llama(tmp_path / "base"), job(tmp_path / "job")
    job(folder / "other", seed=1)
    (folder / "non_lora_trainables.bin").write_bytes(b"a projector")
    assert "--drop other-weights" in merge_refusal(tmp_path)
    flags = ["--to", "hf", "--base", base, "--drop", "other-weights"]
    said = reshard("convert", folder, tmp_path / "out", *flags).stdout
    assert f"{folder}/other is another adapter" in " ".join(said.split())
    assert as_stored(arrays_of(tmp_path / "out")) == tuned(base)


# ---- Layers. ----

DEEP = {"num_hidden_layers": len(QUERIES) + 2}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": r".*\.(q|k)_proj"},
        {"target_modules": "all-linear"},
        {"exclude_modules": ["k_proj"], "layers_to_transform": []},
    ],
)
def test_a_deeper_base_is_refused(tmp_path, settings):
    llama(tmp_path / "base", **DEEP)
    job(tmp_path / "job", **settings)
    assert f"'model.layers.{len(QUERIES)}.self_attn.q_proj'" in merge_refusal(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"layers_to_transform": 0},
        {"target_modules": r".*\.0\..*q_proj"},
        {"target_modules": ["0.self_attn.q_proj"]},
        {"exclude_modules": r".*\.[1-9]\..*"},
        {"exclude_modules": r"(?!.*\.0\.).*"},
    ],
)
def test_a_job_may_adapt_only_the_first_layers(tmp_path, settings):
    base = llama(tmp_path / "base", **DEEP)
    job(tmp_path / "job", QUERIES[:1], **settings)
    assert as_stored(arrays_of(merge(tmp_path))) == tuned(base, QUERIES[:1])


def without_rules(folder, layers, **config):
    weights = {f"{x}.weight": numbers(HIDDEN, HIDDEN, seed=n) for n, x in enumerate(layers)}
    return hub.save(folder, as_stored(weights), {"model_type": "own"} | config)


def test_layers_that_transformers_does_not_load_need_no_adapter(tmp_path):
    layers = ["h.0.q_proj", "h.1.q_proj"]
    base = without_rules(tmp_path / "base", layers, num_hidden_layers=1)
    job(tmp_path / "job", layers[:1])
    assert as_stored(arrays_of(merge(tmp_path))) == tuned(base, layers[:1])


# ---- Names. ----


@pytest.mark.parametrize(
    ("jobs", "bases", "others"),
    [
        ("model.language_model.h.q", "language_model.model.h.q", ["vision_tower.h.q"]),
        ("model.language_model.h.q", "model.h.q", ["visual.h.q"]),
        ("model.vision_tower.h.q", "vision_tower.vision_model.h.q", ["model.h.q"]),
        ("h.q", "body.h.q", ["lm_head.h.q"]),
        ("body.h.q", "h.q", ["g.q"]),
    ],
)
def test_names_may_differ_in_their_outer_modules(tmp_path, jobs, bases, others):
    base = without_rules(tmp_path / "base", [*others, bases])
    job(tmp_path / "job", [jobs])
    assert as_stored(arrays_of(merge(tmp_path))) == tuned(base, [bases])


@pytest.mark.parametrize(
    ("jobs", "bases", "message"),
    [
        (["h.q"], ["encoder.h.q", "decoder.h.q"], "fits several"),
        (["model.language_model.h.q"], ["model.h.q", "language_model.h.q"], "fits several"),
        (["text.h.q", "vision.h.q"], ["h.q"], "two of the job's adapters"),
        (["vision.h.q"], ["text.h.q"], "no tensor named like"),
        (["vision.h.q"], ["h.q", "vision.g.q"], "no tensor named like"),
        (["model.visual.h.q"], ["model.h.q"], "no tensor named like"),
        (["classifier"], ["sop.classifier"], "no tensor named like"),
    ],
)
def test_a_name_is_never_matched_by_guessing(tmp_path, jobs, bases, message):
    without_rules(tmp_path / "base", bases)
    job(tmp_path / "job", jobs)
    assert message in merge_refusal(tmp_path)


# ---- Vocabularies. ----

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("words", [WORDS - 3, WORDS + 3])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_jobs_vocabulary_replaces_the_bases(tmp_path, words, is_tied):
    base = llama(tmp_path / "base", tie_word_embeddings=is_tied)
    saved = {EMBEDDING: numbers(words, HIDDEN), HEAD: numbers(words, HIDDEN, seed=1 - is_tied)}
    job(tmp_path / "job", saved=saved)
    out = merge(tmp_path)
    wanted = tuned(base) | as_stored({EMBEDDING: saved[EMBEDDING]} if is_tied else saved)
    assert as_stored(arrays_of(out)) == wanted
    assert hub.config_of(out)["vocab_size"] == words
    assert hub.config_of(out)["tie_word_embeddings"] == is_tied


def test_a_trained_copy_wins_over_the_original_that_is_saved_beside_it(tmp_path):
    base = llama(tmp_path / "base", tie_word_embeddings=False)
    trained, original = numbers(WORDS, HIDDEN), numbers(WORDS, HIDDEN, seed=1)
    saved = {HEAD: trained, "lm_head.original_module.weight": original}
    job(tmp_path / "job", saved=saved, modules_to_save=["lm_head"])
    assert as_stored(arrays_of(merge(tmp_path))) == tuned(base) | as_stored({HEAD: trained})


@pytest.mark.parametrize("has_config", [False, True])
def test_a_trainers_resized_copies_keep_their_names_in_pefts_folder(tmp_path, has_config):
    saved = {
        f"{layer}.{part}weight": numbers(WORDS + 1, HIDDEN, seed=len(layer) + ("original" in part))
        for layer in ("model.embed_tokens", "lm_head")
        for part in ("", "original_module.", "modules_to_save.")
    }
    folder = job(tmp_path / "job", saved=saved, modules_to_save=["embed_tokens", "lm_head"])
    for name in ("optimizer.pt", "scheduler.pt", "trainer_state.json"):
        shutil.copy(DATA / "peft/plain/checkpoint-3" / name, folder)
    if has_config:
        configure(folder, LLAMA | {"vocab_size": WORDS + 1})
    out = convert(folder, tmp_path / "out", "--to", "peft", "--weights-only", "--verify")
    file = "adapter_model.safetensors"
    assert hub.stored_in(out / file) == hub.stored_in(folder / file)


def test_a_vocabulary_that_is_saved_in_part_is_refused(tmp_path):
    llama(tmp_path / "base", tie_word_embeddings=False)
    job(tmp_path / "job", saved={EMBEDDING: numbers(WORDS + 3, HIDDEN)})
    assert f"has not saved '{HEAD}'" in merge_refusal(tmp_path)


def test_copies_of_a_tied_weight_are_compared(tmp_path):
    base = llama(tmp_path / "base", tie_word_embeddings=True)
    saved = {EMBEDDING: numbers(WORDS, HIDDEN), HEAD: numbers(WORDS, HIDDEN)}
    saved[HEAD][-1, -1] += 1
    job(tmp_path / "job", saved=saved)
    assert "differ, though the config ties them" in merge_refusal(tmp_path)
    config = tmp_path / "untied.json"
    config.write_text(json.dumps(LLAMA | {"tie_word_embeddings": False}))
    out = merge(tmp_path, "--config", config)
    assert as_stored(arrays_of(out)) == tuned(base) | as_stored(saved)


ROWS = "model.embed_tokens.token_adapter.trainable_tokens_delta"


def test_trained_tokens_replace_their_rows(tmp_path):
    base, tokens = llama(tmp_path / "base"), [WORDS - 1, 4, 5, 3, 0]
    job(tmp_path / "job", saved={ROWS: numbers(5, HIDDEN)}, trainable_token_indices=tokens)
    embedding = arrays_of(base)[EMBEDDING].copy()
    embedding[tokens] = numbers(5, HIDDEN)
    out = merge(tmp_path, "--memory", "64K")
    assert as_stored(arrays_of(out)) == tuned(base) | as_stored({EMBEDDING: embedding})


@pytest.mark.parametrize("tokens", [[1], [1, 1], [1, -1], [1, None], {"wte": [1, 2]}])
def test_tokens_that_do_not_fit_their_rows_are_refused(tmp_path, tokens):
    llama(tmp_path / "base")
    job(tmp_path / "job", saved={ROWS: numbers(2, HIDDEN)}, trainable_token_indices=tokens)
    assert "does not name as many different rows" in merge_refusal(tmp_path)


@pytest.mark.parametrize("memory", ["64K", "1G"])
def test_trained_tokens_may_be_all_that_is_saved_of_a_larger_vocabulary(tmp_path, memory):
    base, tokens = llama(tmp_path / "base", tie_word_embeddings=True), [WORDS + 1, 4, WORDS]
    job(tmp_path / "job", saved={ROWS: numbers(3, HIDDEN)}, trainable_token_indices=tokens)
    embedding = np.resize(arrays_of(base)[EMBEDDING], (WORDS + 2, HIDDEN))
    embedding[tokens] = numbers(3, HIDDEN)
    out = merge(tmp_path, "--memory", memory)
    assert as_stored(arrays_of(out)) == tuned(base) | as_stored({EMBEDDING: embedding})
    assert hub.config_of(out)["vocab_size"] == WORDS + 2


@pytest.mark.parametrize(
    ("is_tied", "token", "message"),
    [
        (True, WORDS + 1, "has saved the rows of only 1"),
        (True, 2**62, "has saved the rows of only 1"),
        (False, WORDS, f"has not saved '{HEAD}'"),
    ],
)
def test_new_rows_that_no_file_has_are_refused(tmp_path, is_tied, token, message):
    llama(tmp_path / "base", tie_word_embeddings=is_tied)
    job(tmp_path / "job", saved={ROWS: numbers(2, HIDDEN)}, trainable_token_indices=[1, token])
    assert message in merge_refusal(tmp_path)


def test_a_tied_head_with_tokens_of_its_own_is_untied(tmp_path):
    base, tokens = llama(tmp_path / "base", tie_word_embeddings=True), {}
    saved, wanted = {}, {}
    for token, name in enumerate([EMBEDDING, HEAD]):
        module = name.removesuffix(".weight")
        tokens[module], rows = [token], numbers(1, HIDDEN, seed=token)
        saved[ROWS.replace("model.embed_tokens", module)] = rows
        wanted[name] = arrays_of(base)[EMBEDDING].copy()
        wanted[name][token] = rows
    job(tmp_path / "job", saved=saved, trainable_token_indices=tokens)
    out = merge(tmp_path)
    assert as_stored(arrays_of(out)) == tuned(base) | as_stored(wanted)
    assert not hub.config_of(out)["tie_word_embeddings"]


def test_the_bases_config_does_not_tie_two_trained_copies(tmp_path):
    base = llama(tmp_path / "base", tie_word_embeddings=True)
    saved = {EMBEDDING: numbers(WORDS, HIDDEN), HEAD: numbers(WORDS, HIDDEN, seed=1)}
    job(tmp_path / "job", saved=saved, modules_to_save=["embed_tokens", "lm_head"])
    out = merge(tmp_path, "--config", base / "config.json")
    assert as_stored(arrays_of(out)) == tuned(base) | as_stored(saved)


# ---- Classifiers. ----

SCORE = {"score.weight": numbers(1, HIDDEN)}


def test_a_job_without_a_task_has_the_class_that_it_records(tmp_path):
    base, kind = llama(tmp_path / "base"), "LlamaForSequenceClassification"
    job(tmp_path / "job", saved=SCORE, auto_mapping={"base_model_class": kind})
    out = merge(tmp_path)
    body = {name: values for name, values in tuned(base).items() if name != HEAD}
    assert as_stored(arrays_of(out)) == body | as_stored(SCORE)
    assert hub.config_of(out)["architectures"] == [kind]


@pytest.mark.parametrize("kind", [None, "RewardModel", "MeanLlamaForSequenceClassification"])
def test_the_class_of_a_head_is_not_guessed(tmp_path, kind):
    llama(tmp_path / "base")
    mapping = kind and {"base_model_class": kind}
    job(tmp_path / "job", saved=SCORE, task_type=None, auto_mapping=mapping)
    message = merge_refusal(tmp_path)
    assert '"task_type" SEQ_CLS' in message
    assert "save_original_format=False" in message
    assert (kind or "no task") in message


def test_a_norm_may_have_its_older_names_in_the_base(tmp_path):
    norm = {"LayerNorm.gamma": numbers(HIDDEN), "LayerNorm.beta": numbers(HIDDEN)}
    weights = norm | {"dense.weight": numbers(HIDDEN, HIDDEN)}
    hub.save(tmp_path / "base", as_stored(weights), {"model_type": "own"})
    job(tmp_path / "job", ["dense"], {"LayerNorm.bias": numbers(HIDDEN, seed=1)}, bias="all")
    wanted = tuned(tmp_path / "base", ["dense"])
    wanted |= as_stored({"LayerNorm.beta": numbers(HIDDEN, seed=1)})
    assert as_stored(arrays_of(merge(tmp_path))) == wanted


def test_a_classifier_without_its_pooler_is_refused(tmp_path):
    layers = ["bert.encoder.layer.0.attention.self.query"]
    without_rules(tmp_path / "base", layers, model_type="bert", architectures=["BertForMaskedLM"])
    head = {"classifier.weight": numbers(3, HIDDEN)}
    job(tmp_path / "job", layers, head, task_type="SEQ_CLS")
    assert "neither has the pooler" in merge_refusal(tmp_path)


def test_a_class_that_cannot_have_loaded_the_base_is_refused(tmp_path):
    llama(tmp_path / "base")
    layers = [layer.replace("model.", "transformer.") for layer in QUERIES]
    head = {"qa_outputs.weight": numbers(2, HIDDEN)}
    job(tmp_path / "job", layers, head, task_type="QUESTION_ANS")
    assert "calls its body 'transformer'" in merge_refusal(tmp_path)


# ---- Settings. ----


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def configure(folder, config, without=()):
    return write(folder / "config.json", {k: v for k, v in config.items() if k not in without})


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
OLDER = {"rope_theta": 500.0, "rope_scaling": YARN}
NEWER = {"rope_parameters": YARN | {"rope_theta": 500.0}}
PLAIN = {"rope_parameters": {"rope_type": "default", "rope_theta": 70.0}}
RUNNING = {"use_cache": False, "dtype": "float16", "_name_or_path": "x", "pretraining_tp": 2}
RUNNING |= {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}


def with_rope(config, rope):
    return {key: value for key, value in config.items() if not key.startswith("rope_")} | rope


@pytest.mark.parametrize("given", [None, "job", "base", "alone", "beside"])
def test_the_jobs_settings_replace_the_bases(tmp_path, given):
    base, folder = llama(tmp_path / "base"), job(tmp_path / "job")
    wanted = hub.config_of(base) | NEWER | {"max_position_embeddings": 999, "pad_token_id": 3}
    own = configure(folder, wanted | RUNNING)
    flags = ["--config", tmp_path / given / "config.json"] if given in ("job", "base") else []
    if given == "alone":
        flags = ["--config", own.rename(tmp_path / "config.json")]
    if given == "beside":
        configure(folder, wanted)
        shutil.copy(base / "model.safetensors", folder)
    out = merge(tmp_path, *flags)
    assert hub.config_of(out) == wanted
    assert as_stored(arrays_of(out)) == tuned(base)


@pytest.mark.parametrize(
    ("bases", "jobs", "wanted"),
    [
        (OLDER, PLAIN, PLAIN),
        (PLAIN, OLDER, OLDER),
        (NEWER, PLAIN, PLAIN),
        (OLDER, NEWER, OLDER),
        (OLDER, {}, OLDER),
    ],
)
def test_the_result_has_one_spelling_of_rope(tmp_path, bases, jobs, wanted):
    base = llama(tmp_path / "base")
    config = hub.config_of(base)
    configure(base, with_rope(config, bases))
    configure(job(tmp_path / "job"), with_rope(config, jobs))
    assert hub.config_of(merge(tmp_path)) == with_rope(config, wanted)


TEXT = {"model_type": "text", "vocab_size": 9, "eps": 1}
WHOLE = {"model_type": "own", "text_config": TEXT}


@pytest.mark.parametrize(
    ("bases", "jobs", "wanted"),
    [
        (WHOLE, WHOLE | {"text_config": TEXT | {"eps": 2, "use_cache": False}}, None),
        (WHOLE, TEXT | {"eps": 2}, None),
        (TEXT, WHOLE | {"text_config": TEXT | {"eps": 2}}, TEXT | {"eps": 2}),
    ],
)
def test_settings_reach_the_language_model(tmp_path, bases, jobs, wanted):
    without_rules(tmp_path / "base", ["h.q"], **bases)
    configure(job(tmp_path / "job", ["h.q"]), jobs)
    wanted = wanted or WHOLE | {"text_config": TEXT | {"eps": 2}}
    assert hub.config_of(merge(tmp_path)).items() >= wanted.items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "other"}, "is other, and the base's own"),
        ({"num_attention_heads": 2}, "num_attention_heads is 2"),
        ({"n_positions": 99}, "another number of positions"),
    ],
)
def test_a_config_that_the_base_cannot_have_is_refused(tmp_path, change, message):
    base = without_rules(tmp_path / "base", ["h.q", "wpe"], num_attention_heads=4, n_positions=8)
    configure(job(tmp_path / "job", ["h.q"]), hub.config_of(base) | change)
    assert message in merge_refusal(tmp_path)


@pytest.mark.parametrize("names", ["abc", "ab"])
def test_labels_get_the_jobs_names_if_it_has_one_for_each(tmp_path, names):
    llama(tmp_path / "base")
    labels = {"id2label": {str(n): name for n, name in enumerate(names)}}
    folder = job(tmp_path / "job", saved={"score.weight": numbers(3, HIDDEN)}, task_type="SEQ_CLS")
    configure(folder, LLAMA | labels)
    config = hub.config_of(merge(tmp_path))
    assert config["architectures"] == ["LlamaForSequenceClassification"]
    assert config.get("id2label") == (labels["id2label"] if len(names) == 3 else None)


@pytest.mark.parametrize("kind", [None, "multi_label_classification", "regression"])
def test_a_new_head_has_its_jobs_problem_type_or_none(tmp_path, kind):
    config = LLAMA | {"architectures": ["LlamaForSequenceClassification"], "pad_token_id": None}
    config |= {"problem_type": "multi_label_classification"}
    llama(tmp_path / "base", **config)
    folder = job(tmp_path / "job", saved={"score.weight": numbers(3, HIDDEN)}, task_type="SEQ_CLS")
    if kind:
        own = {"id2label": dict(enumerate("abc")), "problem_type": kind, "pad_token_id": 1}
        configure(folder, config | own)
    run = reshard("convert", folder, tmp_path / "out", "--to", "hf", "--base", tmp_path / "base")
    assert hub.config_of(tmp_path / "out").get("problem_type") == kind
    said = " ".join((run.stdout + run.stderr).split())
    assert ("its labels' names" in said, "if it has a pad_token_id" in said) == (not kind,) * 2


# ---- Tokenizers. ----


def tokenizer(folder, added=(), **special):
    vocabulary = {"\0": 0} | {f"<{n}>": n for n in range(1, WORDS)}
    tokens = [{"id": WORDS + n, "content": token} for n, token in enumerate(added)]
    write(folder / "tokenizer.json", {"model": {"vocab": vocabulary}, "added_tokens": tokens})
    write(folder / "tokenizer_config.json", special)


def ids(bos, eos, pad):
    return {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": pad}


@pytest.mark.parametrize(
    ("eos", "generation", "wanted", "stops"),
    [
        (2, ids(1, 2, None), 7, [7, 2]),
        ([2, 3], ids(1, [4, 7], 0), [7, 2, 3], [7, 4]),
        ([2, 7], ids(1, 7, None), [2, 7], 7),
        (2, None, 7, [7, 2]),
    ],
)
def test_both_configs_get_the_jobs_special_tokens(tmp_path, eos, generation, wanted, stops):
    base = llama(tmp_path / "base", **ids(1, eos, None))
    if generation:
        write(base / "generation_config.json", generation)
    tokenizer(job(tmp_path / "job"), eos_token="<7>", pad_token={"content": "<5>"}, bos_token=None)
    out = merge(tmp_path)
    assert hub.config_of(out) == hub.config_of(base) | ids(1, wanted, 5)
    assert json.loads((out / "generation_config.json").read_text()) == ids(1, stops, 5)


@pytest.mark.parametrize(
    ("kind", "head", "bases", "wanted", "generated"),
    [
        ("roberta", "ForSequenceClassification", ids(0, 2, 1), ids(0, 7, 1), None),
        ("xlm-roberta", "ForMaskedLM", ids(0, 2, None), ids(0, 2, None), None),
        ("own", "Model", ids(0, 2, 1), ids(0, 2, 1), None),
        ("own", "ForCausalLM", ids(0, 7, 1), ids(0, 7, 1), ids(0, 7, 5)),
        ("own", "ForCausalLM", ids(0, 7, None), ids(0, 7, 5), None),
        ("own", "ForSequenceClassification", ids(0, 7, 1), ids(0, 7, 5), None),
    ],
)
def test_an_id_that_a_model_may_be_built_on_stays(tmp_path, kind, head, bases, wanted, generated):
    layers = ["encoder.layer.0.attention.self.query"]
    stored = as_stored({f"{layers[0]}.weight": numbers(HIDDEN, HIDDEN)})
    stored |= as_stored({"classifier.weight": numbers(2, HIDDEN)} if "Sequence" in head else {})
    config = {"model_type": kind, "architectures": ["Own" + head]}
    hub.save(tmp_path / "base", stored, config | bases)
    tokenizer(job(tmp_path / "job", layers), eos_token="<7>", pad_token="<5>")
    out = merge(tmp_path)
    assert {key: hub.config_of(out)[key] for key in wanted} == wanted
    generation = out / "generation_config.json"
    assert (json.loads(generation.read_text()) if generation.exists() else None) == generated


def test_a_config_does_not_tell_which_padding_the_positions_had(tmp_path):
    layers = ["encoder.layer.0.attention.self.query"]
    base = without_rules(tmp_path / "base", layers, model_type="roberta", pad_token_id=1)
    configure(job(tmp_path / "job", layers), hub.config_of(base) | {"pad_token_id": 2})
    assert "pad_token_id is 2 and the base's 1" in merge_refusal(tmp_path)


def test_a_tokenizer_of_sentencepiece_lists_its_special_tokens(tmp_path):
    llama(tmp_path / "base")
    settings = {"added_tokens_decoder": {"6": {"content": "<pad>"}}, "pad_token": "<pad>"}
    write(job(tmp_path / "job") / "tokenizer_config.json", settings)
    assert hub.config_of(merge(tmp_path))["pad_token_id"] == 6


@pytest.mark.parametrize("bases", [None, [], ["<image>"]])
def test_new_tokens_without_rows_are_refused(tmp_path, bases):
    base = llama(tmp_path / "base")
    if bases is not None:
        tokenizer(base, bases)
    tokenizer(job(tmp_path / "job"), [*(bases or []), "<new>"])
    assert f"adds '<new>' as token {WORDS + len(bases or [])}" in merge_refusal(tmp_path)


@pytest.mark.parametrize("token", ["<pad>", "<image_soft_token>"])
def test_the_bases_own_tokens_need_no_rows(tmp_path, token):
    base = llama(tmp_path / "base")
    if token == "<pad>":
        tokenizer(base, [token])
    tokenizer(job(tmp_path / "job"), [token], pad_token=token)
    assert hub.config_of(merge(tmp_path)) == hub.config_of(base)


@pytest.mark.parametrize("words", ["mixed out", "mixed out --base mixed", "job out --base mixed"])
def test_new_tokens_are_refused_in_a_tokenizer_saved_over_the_bases(tmp_path, words):
    mixed, _ = job(llama(tmp_path / "mixed")), job(tmp_path / "job")
    tokenizer(mixed, ["<image>", "<new>"], image_token="<image>", pad_token="<new>")
    paths = [word if word[0] == "-" else tmp_path / word for word in words.split()]
    said = refusal(*paths, "--to", "hf")
    assert f"overwritten the base's, adds '<new>' as token {WORDS + 1}" in said


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"image_token_index": WORDS}, {}),
        ({"additional_vocab_size": 1}, {}),
        ({}, {"prefix_token": {"content": "<own>"}}),
        ({}, {"extra_special_tokens": {"image_token": "<own>"}}),
    ],
)
def test_configs_tell_the_bases_own_tokens_beside_adapters(tmp_path, config, settings):
    tokenizer(job(llama(tmp_path / "mixed", **config)), ["<own>"], **settings)
    convert(tmp_path / "mixed", tmp_path / "out", "--to", "hf")


def test_an_embedding_may_have_more_rows_than_its_vocab_size(tmp_path):
    tensors = {f"{layer}.weight": numbers(HIDDEN, HIDDEN) for layer in QUERIES}
    mixed = job(tmp_path / "mixed")
    tensors[EMBEDDING] = numbers(WORDS + 8, HIDDEN)
    hub.store(mixed / "model.safetensors", as_stored(tensors))
    write(mixed / "config.json", {"model_type": "own", "vocab_size": WORDS})
    tokenizer(mixed, ["<new>"])
    convert(mixed, tmp_path / "out", "--to", "hf")


def test_a_tokenizer_in_the_bases_own_folder_is_the_bases(tmp_path):
    tokenizer(llama(tmp_path / "base"), ["<pad>"], pad_token="<pad>")
    reshard("convert", tmp_path / "base", job(tmp_path / "job"), tmp_path / "out", "--to", "hf")


def test_a_new_token_with_a_row_may_be_special(tmp_path):
    llama(tmp_path / "base", tie_word_embeddings=False)
    saved = dict.fromkeys([EMBEDDING, HEAD], numbers(WORDS + 1, HIDDEN))
    tokenizer(job(tmp_path / "job", saved=saved), ["<end>"], eos_token="<end>")
    assert hub.config_of(merge(tmp_path))["eos_token_id"] == WORDS


# ---- Cards, and models that are merged already. ----

CARD = "---\nbase_model: base\nlibrary_name: peft\n---\n# Model Card\n"


@pytest.mark.parametrize("card", [CARD, "---\nlicense: mit\n---\nlibrary_name: peft was here\n"])
def test_a_merged_model_has_no_card_of_adapters_or_of_its_base(tmp_path, card):
    (llama(tmp_path / "base") / "README.md").write_text("# The base")
    (job(tmp_path / "job") / "README.md").write_text(card)
    cards = [path.read_text() for path in merge(tmp_path).glob("README.md")]
    assert cards == ([] if card == CARD else [card])


def test_a_model_beside_the_adapters_of_another_may_be_merged_already(tmp_path):
    mixed = job(llama(tmp_path / "mixed"), base_model_name_or_path="owner/model")
    (mixed / "README.md").write_text(CARD)
    said = refusal(mixed, tmp_path / "out", "--to", "hf")
    assert all(words in said for words in ["owner/model", "--drop adapters", "--base"])
    out = convert(mixed, tmp_path / "out", "--to", "hf", "--drop", "adapters")
    assert not (out / "README.md").exists()
    out = convert(mixed, tmp_path / "merged", "--to", "hf", "--base", mixed)
    assert as_stored(arrays_of(out)) == tuned(llama(tmp_path / "base"))


@pytest.mark.parametrize("is_apart", [False, True])
def test_a_model_that_is_named_as_the_base_is_merged_into(tmp_path, is_apart):
    base = llama(tmp_path / "base")
    wanted = tuned(base)
    name = "owner/model" if is_apart else f"{base}/../base/"
    folder = job(tmp_path / "job" if is_apart else base, base_model_name_or_path=name)
    reshard("convert", *{base: 0, folder: 0}, tmp_path / "out", "--to", "hf")
    assert as_stored(arrays_of(tmp_path / "out")) == wanted
