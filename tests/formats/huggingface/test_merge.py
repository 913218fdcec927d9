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


def test_a_base_with_other_adapters_beside_it_is_refused(tmp_path):
    job(llama(tmp_path / "base"), seed=1)
    job(tmp_path / "job")
    assert "the base has other adapters" in merge_refusal(tmp_path)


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
