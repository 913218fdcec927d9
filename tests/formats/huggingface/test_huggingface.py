"""The hf format, against folders that transformers and PaddleNLP saved."""

import itertools
import json
import shutil

import numpy as np
import pytest
import safetensors

from support import hub, logical, paddle_files, samples
from support.paddle_files import editing
from support.program import convert, fingerprint, refusal, report, reshard

INDEX = "model.safetensors.index.json"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
TRAINED = samples.FOLDER / "llama" / "tp2-pp2-sharding2-v2"


@pytest.fixture
def sample(tmp_path):
    """Gives a copy of a family's sample, with changes to its config."""

    def copy(family, **changes):
        folder = shutil.copytree(hub.FOLDER / family, tmp_path / family)
        with editing(folder / "config.json") as config:
            config.update(changes)
        return folder

    return copy


def arrays_of(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in logical.read(path).items()}


def store(folder, arrays):
    hub.store(folder / "model.safetensors", hub.from_arrays(arrays))


def notes(*arguments):
    return "\n".join(report("convert", *arguments)["notes"])


# ---- Export. ----


def expected_weights(family):
    return {key: array for key, array in logical.expected(family).items() if "/" not in key}


@pytest.mark.parametrize("name", [name for name in samples.JOBS if not name.startswith("gpt")])
def test_exports_the_weights_that_paddle_trained(tmp_path, name):
    exported = convert(samples.FOLDER / name, tmp_path / "hf", "--to", "hf")
    assert logical.facts(arrays_of(exported)) == logical.facts(expected_weights(name.split("/")[0]))


def test_gpt_is_exported_as_gpt2(tmp_path):
    exported = convert(samples.FOLDER / "gpt" / "tp2", tmp_path / "hf", "--to", "hf")
    weights = {k: v.T if ".h." in k else v for k, v in expected_weights("gpt").items()}
    for key in [key for key in weights if "q_proj" in key]:
        parts = [weights.pop(key.replace("q_proj", part + "_proj")) for part in "qkv"]
        weights[key.replace("q_proj", "c_attn")] = np.concatenate(parts, axis=-1)
    assert logical.facts(arrays_of(exported)) == logical.facts(weights)
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 4, "n_positions": 16, "n_inner": 26}
    names = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    assert hub.config_of(exported).items() >= (sizes | names).items()
    assert "hidden_size" not in hub.config_of(exported)


def test_exported_config_has_nothing_of_the_paddle_job(tmp_path):
    exported = convert(TRAINED, tmp_path / "hf", "--to", "hf", "--dtype", "fp16")
    config = hub.config_of(exported)
    assert set(config) - {"rope_theta", "torch_dtype"} <= set(hub.config_of(hub.FOLDER / "llama"))
    assert config["architectures"] == ["LlamaForCausalLM"]
    assert config["dtype"] == config["torch_dtype"] == "float16"
    assert {dtype for dtype, _, _ in hub.tensors_of(exported).values()} == {"F16"}


@pytest.mark.parametrize(("name", "element_size"), [("sharding4-v1", 4), ("single", 2)])
def test_export_reads_no_moment(tmp_path, name, element_size):
    """A sharded checkpoint has its weights only as fp32 masters."""
    result = report("convert", samples.FOLDER / "llama" / name, tmp_path / "hf", "--to", "hf")
    elements = sum(array.size for array in expected_weights("llama").values())
    assert result["bytes_read"] == elements * element_size
    assert "dropped the optimizer state" in "\n".join(result["notes"])
    assert not (tmp_path / "hf" / "trainer_state.json").exists()


@pytest.mark.parametrize(("size", "limit"), [("2KB", 2000), ("2KiB", 2048), ("600", 600)])
def test_shards_are_full_but_within_the_limit(tmp_path, size, limit):
    original = hub.FOLDER / "qwen2"
    folder = convert(original, tmp_path / "hf", "--max-shard-size", size)
    paths = sorted(folder.glob("*.safetensors"))
    numbers = range(1, len(paths) + 1)
    assert [p.name for p in paths] == [
        f"model-{n:05}-of-{len(paths):05}.safetensors" for n in numbers
    ]
    index = paddle_files.load(folder / INDEX)
    assert index["weight_map"] == {key: path.name for path in paths for key in logical.read(path)}
    sizes = {key: array.nbytes for key, array in arrays_of(folder).items()}
    assert index["metadata"] == {"total_size": sum(sizes.values())}
    shards = [
        [sizes[k] for k, name in index["weight_map"].items() if name == p.name] for p in paths
    ]
    assert all(sum(shard) <= limit or len(shard) == 1 for shard in shards)
    assert all(sum(a) + b[0] > limit for a, b in itertools.pairwise(shards))
    assert hub.tensors_of(folder) == hub.tensors_of(original)


def test_one_shard_has_no_index(tmp_path):
    folder = convert(hub.FOLDER / "llama", tmp_path / "hf")
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    with safetensors.safe_open(folder / "model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize("flags", ["--tp 2", "--max-shard-size 0", "--max-shard-size 5XB"])
def test_refuses_flags(tmp_path, flags):
    assert flags.split()[0] in refusal(hub.FOLDER / "llama", tmp_path / "hf", *flags.split())


def test_start_command_quotes_its_path(tmp_path):
    folder = tmp_path / 'a "b" \\n'
    command = report("convert", hub.FOLDER / "llama", folder)["resume_with"]
    assert json.loads(command.partition("from_pretrained(")[2][:-1]) == str(folder)


# ---- Import. ----


@pytest.mark.parametrize("family", hub.CONFIGS)
def test_family_survives_changes_of_topology(sample, tmp_path, family):
    original = sample(family)
    (original / "tokenizer.json").write_text("{}")
    ep = 2 if "moe" in family or family == "mixtral" else 1
    step = convert(original, tmp_path / "a", "--to", "native", "--tp", 2, "--ep", ep)
    step = convert(step, tmp_path / "b", "--to", "paddle", "--pp", 2, "--ep", 1)
    assert fingerprint(step) == fingerprint(original)
    back = convert(step, tmp_path / "back", "--to", "hf")
    assert hub.tensors_of(back) == hub.tensors_of(original)
    assert hub.config_of(back).items() >= hub.config_of(original).items()
    assert (back / "tokenizer.json").read_text() == "{}"


def test_import_gives_the_files_that_paddle_saves(tmp_path):
    folder = tmp_path / "hf"
    folder.mkdir()
    store(folder, expected_weights("llama"))
    shutil.copy(samples.FOLDER / "llama" / "single" / "config.json", folder)
    result = report("convert", folder, tmp_path / "paddle", "--to", "paddle", "--tp", 2)
    for name in "model_state.tp00.pdparams", "model_state.tp01.pdparams":
        ours, theirs = (
            dict(paddle_files.leaves(paddle_files.load(parent / name), ()))
            for parent in (tmp_path / "paddle", samples.FOLDER / "llama" / "tp2")
        )
        assert ours == theirs
    assert not list((tmp_path / "paddle").glob("*.pdopt"))
    assert (
        f"--model_name_or_path {tmp_path}/paddle --continue_training true" in result["resume_with"]
    )


def test_start_with_experts_says_how_to_find_the_files(tmp_path):
    assert "`variant`" in notes(hub.FOLDER / "mixtral", tmp_path / "a", "--to", "paddle", "--ep", 2)


def test_vocabulary_is_padded_then_trimmed(tmp_path):
    padded, back = tmp_path / "paddle", tmp_path / "hf"
    assert "21 is padded to 24" in notes(hub.FOLDER / "gpt2", padded, "--to", "paddle", "--tp", 4)
    assert hub.config_of(padded)["vocab_size"] == 24
    assert "dropped 3 spare row(s)" in notes(padded, back, "--to", "hf")
    assert hub.config_of(back)["vocab_size"] == 21
    assert hub.tensors_of(back) == hub.tensors_of(hub.FOLDER / "gpt2")


@pytest.mark.parametrize(
    ("family", "buffer", "prefix"),
    [
        ("qwen2", "model.layers.1.self_attn.rotary_emb.inv_freq", ""),
        ("gpt2", "transformer.h.1.attn.bias", ""),
        ("gpt2", "h.1.attn.masked_bias", "transformer."),
    ],
)
def test_buffers_stay_only_in_the_same_format(sample, tmp_path, family, buffer, prefix):
    folder = sample(family)
    arrays = {key.removeprefix(prefix): array for key, array in arrays_of(folder).items()}
    store(folder, arrays | {buffer: np.ones(2, "<f4")})
    assert "dropped" not in notes(folder, tmp_path / "same", "--verify")
    assert hub.tensors_of(tmp_path / "same") == hub.tensors_of(folder)
    assert f"dropped '{buffer}'" in notes(folder, tmp_path / "paddle", "--to", "paddle")
    back = convert(tmp_path / "paddle", tmp_path / "back", "--to", "hf")
    assert hub.tensors_of(back) == hub.tensors_of(hub.FOLDER / family)


def test_stored_tied_head_is_compared(sample, tmp_path):
    folder = sample("qwen2")
    arrays = arrays_of(folder)
    head = arrays[EMBEDDING].copy()
    store(folder, arrays | {HEAD: head})
    assert hub.tensors_of(convert(folder, tmp_path / "same")) == hub.tensors_of(folder)
    back = convert(convert(folder, tmp_path / "a.safetensors"), tmp_path / "a", "--to", "hf")
    assert hub.tensors_of(back) == hub.tensors_of(hub.FOLDER / "qwen2")
    head[5, 3] ^= 1
    store(folder, arrays | {HEAD: head})
    assert "--replicas first" in refusal(folder, tmp_path / "b")
    store(folder, arrays | {HEAD: head[::-1].copy()})
    assert '"tie_word_embeddings": false' in refusal(folder, tmp_path / "b")
    reshard("verify", folder, status=2)  # it is not damaged


def test_missing_untied_head_is_refused(sample, tmp_path):
    assert HEAD in refusal(sample("qwen2", tie_word_embeddings=False), tmp_path / "out")


@pytest.mark.parametrize("through", ["hf", "native", "safetensors"])
def test_unknown_model_keeps_its_tensors(sample, tmp_path, through):
    folder = sample("llama", model_type="alpaca")
    back = convert(convert(folder, tmp_path / "a", "--to", through), tmp_path / "b", "--to", "hf")
    assert hub.tensors_of(back) == hub.tensors_of(folder)
    assert "--rules" in refusal(folder, tmp_path / "c", "--to", "paddle")


@pytest.fixture
def cache(tmp_path):
    """The hub's cache of one model: a snapshot of links to blobs."""
    model, commit = tmp_path / "models--org--name", "0123abcd" * 5
    for part in "blobs", "refs", f"snapshots/{commit}":
        (model / part).mkdir(parents=True)
    (model / "refs" / "main").write_text(commit)
    for number, path in enumerate((hub.FOLDER / "llama").iterdir()):
        shutil.copy(path, model / "blobs" / str(number))
        (model / "snapshots" / commit / path.name).symlink_to(f"../../blobs/{number}")
    return model


@pytest.mark.parametrize("inside", ["../models--*", "snapshots/*"])
def test_reads_the_hubs_cache(cache, tmp_path, inside):
    folder = convert(next(cache.glob(inside)), tmp_path / "hf")
    assert hub.tensors_of(folder) == hub.tensors_of(hub.FOLDER / "llama")
    assert (folder / "generation_config.json").exists()
    assert not any(path.is_symlink() for path in folder.iterdir())


@pytest.mark.parametrize("ref", [None, "", "../../elsewhere"])
def test_cache_without_a_usable_ref(cache, tmp_path, ref):
    (cache / "refs" / "main").unlink()
    if ref is not None:
        (cache / "refs" / "main").write_text(ref)
    assert "give one of the folders in" in refusal(cache, tmp_path / "hf")


def test_same_format_changes_only_what_was_asked(sample, tmp_path):
    folder = sample("qwen2", seq_length=7, text_config={"model_type": "x", "dtype": "bfloat16"})
    metadata = {"format": "pt", "licence": "ours"}
    hub.store(folder / "model.safetensors", hub.stored_of(folder), metadata)
    cut = convert(folder, tmp_path / "cut", "--max-shard-size", "2KB")
    assert (cut / "config.json").read_bytes() == (folder / "config.json").read_bytes()
    for path in cut.glob("*.safetensors"):
        with safetensors.safe_open(path, "np") as file:
            assert file.metadata() == metadata
    cast = hub.config_of(convert(folder, tmp_path / "cast", "--dtype", "fp32"))
    changes = {"dtype": "float32", "text_config": {"model_type": "x", "dtype": "float32"}}
    assert list(cast.items()) == list((hub.config_of(folder) | changes).items())


def test_index_keeps_its_metadata(tmp_path):
    folder = convert(hub.FOLDER / "llama", tmp_path / "hf", "--max-shard-size", "2KB")
    theirs = paddle_files.load(hub.FOLDER / "llama" / INDEX)["metadata"]
    assert "total_parameters" in theirs
    assert paddle_files.load(folder / INDEX)["metadata"] == theirs


# ---- Damage and limits. ----


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files: files.pop(HEAD), f"holds '{HEAD}', but {INDEX} puts it in no file"),
        (lambda files: files.update(extra=files[HEAD]), "lacks 'extra'"),
        (lambda files: files.update({HEAD: min(set(files.values()) - {files[HEAD]})}), HEAD),
        (lambda files: files.update(extra="gone.safetensors"), "gone.safetensors is missing"),
        (lambda files: files.update(extra="../llama/" + files[HEAD]), "outside it"),
        (lambda files: files.update(extra=7), "no file name for 'extra'"),
        (lambda files: files.clear(), "holds no tensors"),
    ],
)
def test_index_must_agree_with_the_files(sample, tmp_path, change, message):
    folder = sample("llama")
    with editing(folder / INDEX) as index:
        change(index["weight_map"])
    assert message in refusal(folder, tmp_path / "out")


def test_verify_notices_a_changed_bit(tmp_path):
    path = convert(hub.FOLDER / "llama", tmp_path / "hf") / "model.safetensors"
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    [fault] = report("verify", path.parent, status=1)["faults"]
    assert path.name in fault
    assert "checksum" in fault


def test_refuses_quantised_weights(sample, tmp_path):
    folder = sample("qwen2", quantization_config={"quant_method": "gptq"})
    assert "quantised (gptq)" in refusal(folder, tmp_path / "out")


SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 8,
    "layer_types": ["full_attention", "sliding_attention"],
}
YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"head_dim": 6}, "head_dim is 6"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is relu"),
        ("llama", YARN, "type yarn"),
        ("qwen2", {"rope_parameters": None, "rope_scaling": {"type": "linear"}}, "type linear"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout"),
        ("mistral", {"sliding_window": 8}, "sliding_window is 8"),
        ("mixtral", {"sliding_window": 8}, "sliding_window is 8"),
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise"),
        ("qwen2", SLIDING, "sliding_window is 8"),
        ("qwen2", SLIDING | {"layer_types": None, "max_window_layers": 1}, "sliding_window is 8"),
        ("qwen3", SLIDING, "sliding_window is 8"),
        ("qwen3", YARN, "type yarn"),
        ("gpt2", {"embd_pdrop": 0.0}, "one dropout rate"),
        ("mistral", {"tie_word_embeddings": True}, "does not tie"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function is gelu,"),
        ("gpt2", {"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon"),
        ("gpt2", {"scale_attn_weights": False}, "scales attention"),
        ("gpt2", {"tie_word_embeddings": False}, "always ties"),
    ],
)
def test_refuses_what_paddlenlp_cannot_build(sample, tmp_path, family, changes, message):
    reshard("synth", sample(family, **changes) / "config.json", tmp_path / "hf", "--to", "hf")
    assert message in refusal(tmp_path / "hf", tmp_path / "paddle", "--to", "paddle")


def test_refusal_shows_the_rules_that_lift_it(sample, tmp_path):
    folder, rules = sample("llama", **YARN), tmp_path / "rules.json"
    message = refusal(folder, tmp_path / "a", "--to", "paddle")
    rules.write_text(message[message.index("{") :])
    paddle = convert(folder, tmp_path / "a", "--to", "paddle", "--rules", rules)
    assert hub.config_of(paddle)["rope_scaling"] == YARN["rope_parameters"]
    convert(paddle, tmp_path / "b", "--tp", 2)  # a job has built this model, so it is not refused


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 16}),
        ("qwen2", SLIDING | {"use_sliding_window": False}),
        ("qwen2", SLIDING | {"layer_types": None, "max_window_layers": 2}),
    ],
)
def test_window_that_changes_nothing_is_no_refusal(sample, tmp_path, family, changes):
    folder = sample(family, **changes)
    reshard("diff", convert(folder, tmp_path / "paddle", "--to", "paddle"), folder)


def test_job_that_ignores_a_window_does_not_lift_its_refusal(sample, tmp_path):
    job = convert(hub.FOLDER / "mistral", tmp_path / "job", "--to", "paddle")
    folder = sample("mistral", sliding_window=8)
    assert "sliding_window is 8" in refusal(folder, tmp_path / "out", "--like", job)


def test_mistral_has_a_window_unless_its_config_says_otherwise(sample, tmp_path):
    folder = sample("mistral", max_position_embeddings=32768)
    with editing(folder / "config.json") as config:
        del config["sliding_window"]
    assert "sliding_window is 4096" in refusal(folder, tmp_path / "paddle", "--to", "paddle")


@pytest.mark.parametrize("changes", [YARN, SLIDING], ids=["yarn", "window"])
def test_paddleformers_classes_differ(sample, tmp_path, changes):
    folder, flags = sample("qwen2", **changes), ["--to", "paddle-flex"]
    assert "this class of PaddleFormers" in refusal(folder, tmp_path / "a", *flags)
    convert(folder, tmp_path / "a", *flags, "--dialect", "paddleformers-deprecated")


def test_job_is_told_of_a_class_that_paddlenlp_lacks(tmp_path):
    result = report("convert", hub.FOLDER / "mistral", tmp_path / "a", "--to", "paddle", "--pp", 2)
    assert "no pipeline class" in "\n".join(result["actions"])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"alibi": True}, "ALiBi"),
        ("llama", {"rope_scaling_type": "ntk"}, "type ntk"),
        ("gpt", {"normalize_before": False}, "normalises after"),
    ],
)
def test_refuses_what_transformers_cannot_build(tmp_path, family, changes, message):
    source, config = samples.FOLDER / family / "single", tmp_path / "config.json"
    config.write_text(json.dumps(hub.config_of(source) | changes))
    assert message in refusal(source, tmp_path / "hf", "--to", "hf", "--config", config)
