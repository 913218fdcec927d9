"""What a merged model has of its job's config, tokenizer and card."""

import json
import shutil

import pytest

from support import hub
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
    write,
)
from support.program import convert, refusal, reshard

# ---- Settings. ----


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
