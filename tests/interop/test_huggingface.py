"""The real transformers and PaddleNLP agree on what our conversions between them compute."""

import itertools
import shlex
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from support import hub, paddle_files, ports
from support.hub import SMOL
from support.program import convert, refusal, report

TOKENS = [3, 20, 7, 7, 11, 0, 19, 5, 12, 9, 4, 15]


def logits_in_transformers(transformers, folder, tokens=TOKENS):
    loaded = transformers("load", folder=folder, tokens=tokens)
    assert loaded["complaints"] == {}
    return np.array(loaded["logits"])


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "topology", "notes"),
    [
        (SMOL, "--tp 3 --pp 2", []),
        (
            "distilbert/distilgpt2",
            "--tp 2",
            ["dropped 'transformer.h.0.attn.bias'", "50257 is padded to 50258"],
        ),
    ],
)
def test_published_model_comes_back_unchanged(transformers, tmp_path, name, topology, notes):
    folder = transformers("download", name=name)
    if folder is None and name == SMOL:  # the other is required, so that one always runs
        pytest.skip(f"the hub does not serve {name}")
    original = Path(folder)
    result = report("convert", original, tmp_path / "paddle", "--to", "paddle", *topology.split())
    for note in notes:
        assert note in "\n".join(result["notes"])
    assert (tmp_path / "paddle/merges.txt").read_bytes() == (original / "merges.txt").read_bytes()
    archive = convert(tmp_path / "paddle", tmp_path / "archive.h5", "--to", "hdf5")
    back = convert(archive, tmp_path / "back", "--to", "hf", "--max-shard-size", "100MB")

    weights = {k: v for k, v in hub.tensors_of(original).items() if not k.endswith(".attn.bias")}
    assert hub.tensors_of(back) == weights
    assert hub.config_of(back).items() >= hub.config_of(original).items()
    expected = transformers("load", folder=original, tokens=TOKENS[:2])["logits"]
    assert_close(logits_in_transformers(transformers, back, TOKENS[:2]), expected)


@pytest.mark.parametrize("family", hub.CONFIGS)
def test_survives_changes_of_topology(transformers, tiny, tmp_path, family):
    original = tiny(family, "bfloat16")
    wide, narrow = (4, 2) if "moe" in family or family == "mixtral" else (1, 1)
    step = convert(original, tmp_path / "a", "--to", "native", "--tp", 2, "--ep", wide)
    step = convert(step, tmp_path / "b", "--to", "paddle", "--tp", 1, "--pp", 2, "--ep", narrow)
    step = convert(step, tmp_path / "c", "--tp", 2, "--pp", 1, "--ep", 1)
    back = convert(step, tmp_path / "back", "--to", "hf")
    assert hub.tensors_of(back) == hub.tensors_of(original)
    expected = logits_in_transformers(transformers, original)
    assert_close(logits_in_transformers(transformers, back), expected)


UNKNOWN = hub.DENSE | {"head_dim": 4, "pad_token_id": 0}
CLASSES = [
    (hub.CONFIGS["llama"], "AutoModelForCausalLM"),
    (hub.CONFIGS["qwen2"], "AutoModelForCausalLM"),
    (hub.CONFIGS["llama"], "AutoModelForSequenceClassification"),
    (hub.CONFIGS["qwen2"], "AutoModelForSequenceClassification"),
    (hub.CONFIGS["mixtral"], "AutoModelForSequenceClassification"),
    (hub.CONFIGS["llama"], "AutoModelForTokenClassification"),
    (hub.CONFIGS["gpt2"], "AutoModelForTokenClassification"),
    (hub.CONFIGS["llama"], "AutoModelForQuestionAnswering"),
    (hub.CONFIGS["llama"], "AutoModel"),
    (hub.CONFIGS["gpt2"], "AutoModel"),
    (UNKNOWN | {"model_type": "gemma"}, "AutoModelForCausalLM"),
    (UNKNOWN | {"model_type": "phi"}, "AutoModelForSequenceClassification"),
    (UNKNOWN | {"model_type": "bert"}, "AutoModel"),
    (UNKNOWN | {"model_type": "bert"}, "AutoModelForMaskedLM"),
]


@pytest.mark.parametrize(
    ("config", "loader"), CLASSES, ids=[f"{c['model_type']}-{loader}" for c, loader in CLASSES]
)
def test_wrapped_job_loads_whole_in_its_class(transformers, tmp_path, config, loader):
    original, job = tmp_path / "original", tmp_path / "job"
    transformers("make", folder=original, config=config | {"num_labels": 3}, loader=loader)
    expected = transformers("save_wrapped", folder=original, target=job, tokens=TOKENS)
    out = convert(job, tmp_path / "hf", "--to", "hf", "--config", original / "config.json")
    assert_close(logits_in_transformers(transformers, out), expected)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_added_tokens_load_with_the_base_models_config(transformers, tiny, tmp_path, family):
    original, job, tokens = tiny(family), tmp_path / "job", [*TOKENS, 24, 22]
    expected = transformers("save_wrapped", folder=original, target=job, tokens=tokens, words=25)
    out = convert(job, tmp_path / "hf", "--to", "hf", "--config", original / "config.json")
    assert_close(logits_in_transformers(transformers, out, tokens), expected)


def test_what_is_refused_would_not_load_whole(transformers, tiny, tmp_path):
    base, classifier = tiny("llama"), tmp_path / "classifier"
    loader = "AutoModelForSequenceClassification"
    transformers("make", folder=classifier, config=hub.CONFIGS["llama"], loader=loader)
    (classifier / "config.json").write_bytes((base / "config.json").read_bytes())
    complaints = transformers("load", folder=classifier, tokens=TOKENS)["complaints"]
    assert complaints == {"missing_keys": ["lm_head.weight"], "unexpected_keys": ["score.weight"]}
    message = refusal(classifier, tmp_path / "hf", "--to", "hf")
    assert "no 'lm_head.weight', and has 'score.weight'" in message


def start_paddle(paddle, original, folder, *flags, save_to=None, is_ordered=True):
    """Converts, starts PaddleNLP with the report's own words, and gives its logits."""
    result = report("convert", original, folder, "--to", "paddle", *flags)
    tp, pp = result["topology"]["tp"], result["topology"]["pp"]
    words = shlex.split(result["resume_with"])
    with ports.block() as port:
        ranks = paddle(
            "start", flags=words, world=tp * pp, port=port, tokens=TOKENS, save_to=save_to
        )
    # A later resume needs the same static names, and sharding needs their order.
    ours = [paddle_files.load(path)[paddle_files.NAME_TABLE] for path in folder.glob("*.pdparams")]
    listed = tuple if is_ordered else frozenset
    assert {listed(rank["names"].items()) for rank in ranks} == {listed(t.items()) for t in ours}
    return np.array(ranks[-1]["logits"])


PADDLE_JOBS = [
    ("llama", "--fuse qkv,ffn"),
    ("llama", "--tp 2 --pp 2"),
    ("llama", "--tp 2 --fuse qkv,ffn"),
    ("qwen2", "--tp 2"),
    ("qwen2", "--pp 2 --fuse qkv,ffn"),
    ("qwen2", "--tp 2 --fuse qkv,ffn"),
    ("gpt2", "--tp 2 --fuse qkv"),
    ("gpt2", "--tp 2"),
    ("gpt2", "--pp 2 --fuse qkv"),
    ("mistral", "--tp 2"),
    ("mixtral", "--tp 2"),
]


@pytest.mark.parametrize(("family", "flags"), PADDLE_JOBS)
def test_paddle_computes_the_same_logits(transformers, paddle, tiny, tmp_path, family, flags):
    original = tiny(family)
    expected = logits_in_transformers(transformers, original)
    logits = start_paddle(paddle, original, tmp_path / "paddle", *flags.split())
    assert_close(logits[:, : expected.shape[1]], expected)  # without the vocabulary's padding


@pytest.mark.parametrize(
    ("tied", "flags"), [(False, "--tp 2"), (True, "--tp 4"), (True, "--tp 2 --pp 2")]
)
def test_paddles_gemma_computes_the_same_logits(transformers, paddle, tmp_path, tied, flags):
    original, folder = tmp_path / "original", tmp_path / "paddle"
    config = hub.DENSE | {"model_type": "gemma", "head_dim": 6, "vocab_size": 24}
    transformers("make", folder=original, config=config | {"tie_word_embeddings": tied})
    logits = start_paddle(paddle, original, folder, *flags.split(), is_ordered=not tied)
    # PaddleNLP's GELU is exact, and that of transformers approximate.
    np.testing.assert_allclose(logits, logits_in_transformers(transformers, original), atol=5e-3)


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8}
SETTINGS = {
    **{family: (family, {}) for family in ("llama", "qwen2", "gpt2", "mistral", "mixtral")},
    "linear rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "llama3 rope": ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}}),
    "dynamic rope": (
        "llama",
        {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}, "max_position_embeddings": 8},
    ),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_config_keeps_its_meaning_both_ways(transformers, paddle, tiny, tmp_path, case):
    """The way back starts from PaddleNLP's own save, which has no record of the original."""
    family, changes = SETTINGS[case]
    original, saved = tiny(family, **changes), tmp_path / "saved"
    expected = logits_in_transformers(transformers, original)
    assert_close(start_paddle(paddle, original, tmp_path / "paddle", save_to=saved), expected)
    back = convert(saved, tmp_path / "back", "--to", "hf")
    assert hub.tensors_of(back) == hub.tensors_of(original)
    assert_close(logits_in_transformers(transformers, back), expected)


def hard_floats():
    """Every bf16 and fp16 value, each tie between two of them, and the neighbours of those."""
    bf16 = np.arange(2**16, dtype=np.uint32) << 16
    fp16 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    tiny_ties = ((np.arange(1024) + 0.5) * 2.0**-24).astype(np.float32).view(np.uint32)
    centres = np.concatenate([bf16, bf16 + 0x8000, fp16, fp16 + 0x1000, tiny_ties])
    return np.stack([centres - 1, centres, centres + 1]).view(np.float32)


@pytest.mark.parametrize(
    ("before", "after"),
    [*itertools.permutations(["float32", "bfloat16", "float16"], 2), ("float64", "bfloat16")],
)
def test_casts_equal_pytorchs(transformers, tmp_path, before, after):
    """PyTorch's own bits for a NaN depend on its code path, so any NaN will do there."""
    values = hard_floats()
    if after == "float16":  # a value that would become infinite is refused
        least_overflow = {"float32": 65520, "bfloat16": 65408}[before]
        values = values[~(np.isfinite(values) & (np.abs(values) >= least_overflow))]
    is_nan = np.isnan(values)
    floats, expected = tmp_path / "floats.safetensors", tmp_path / "expected.safetensors"
    safetensors.numpy.save_file({"numbers": values[~is_nan], "nans": values[is_nan]}, floats)
    (tmp_path / "source").mkdir()
    source = tmp_path / "source" / "model.safetensors"
    transformers("cast", source=floats, target=source, dtype=before)
    transformers("cast", source=source, target=expected, dtype=after)
    ours = convert(source.parent, tmp_path / "ours", "--dtype", after)
    assert hub.tensors_of(ours)["numbers"] == hub.tensors_in(expected)["numbers"]
    transformers("cast", source=ours / "model.safetensors", target=floats, dtype="float32")
    assert np.isnan(safetensors.numpy.load_file(floats)["nans"]).all()
