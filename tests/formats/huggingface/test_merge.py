"""Merging PEFT's folders: the files beside the weights, and bases that differ from the job's."""

import json
import shutil

import numpy as np
import pytest

from support import DATA, hub
from support.floats import arrays_of, as_stored
from support.lora import (
    EMBEDDING,
    HEAD,
    HIDDEN,
    LLAMA,
    QUERIES,
    WORDS,
    configure,
    job,
    llama,
    merge,
    merge_refusal,
    numbers,
    tuned,
    without_rules,
)
from support.program import convert, file_bytes, reshard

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
