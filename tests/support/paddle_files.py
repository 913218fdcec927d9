"""Reads Paddle's files with Python's own pickle, and compares two checkpoints file by file."""

import contextlib
import hashlib
import json
import pickle
import shlex

import numpy as np

NAME_TABLE = "StructuredToParameterName@@"

# What config.json must get right for the folder to be read again, and what absence means.
CONFIG_DEFAULTS = {
    "model_type": None,
    "vocab_size": None,
    "hidden_size": None,
    "intermediate_size": None,
    "num_hidden_layers": None,
    "num_attention_heads": None,
    "num_key_value_heads": None,
    "tie_word_embeddings": None,
    "tensor_parallel_degree": 1,
    "fuse_attention_qkv": False,
    "fuse_attention_ffn": False,
}


def load(path):
    if path.suffix == ".json":
        return json.loads(path.read_text())
    with path.open("rb") as file:
        content = pickle.load(file)
        assert file.read() == b"", f"{path} goes on after its pickle"
    return content


def save(path, content):
    if path.suffix == ".json":
        path.write_text(json.dumps(content))
    else:
        path.write_bytes(pickle.dumps(content, protocol=4))


@contextlib.contextmanager
def editing(path):
    content = load(path)
    yield content
    save(path, content)


def resume_flags(report):
    """The flags that a conversion printed, as {name: value}."""
    words = shlex.split(report["resume_with"])
    return {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)}


def describe(value):
    """Something short that is equal only for equal bits."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype.str}{list(value.shape)} {hashlib.sha1(value.data).hexdigest()}"
    if isinstance(value, tuple):
        return tuple(describe(item) for item in value)
    return repr(value)


def leaves(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*path, key))
    else:
        yield path, describe(value)


def facts(folder):
    """All that a resume depends on, as {(file, key, ...): description}."""
    found = {}
    for path in [*folder.glob("*.pdparams"), *folder.glob("*.pdopt")]:
        content = load(path)
        if path.name == "lora_model_state.pdparams" and (folder / "optimizer.tp00.pdopt").exists():
            content.pop(NAME_TABLE, None)  # PaddleNLP loses it when it joins the ranks; we keep it
        found[path.name,] = "present"
        found.update(leaves(content, (path.name,)))
    if (folder / "lora_config.json").exists():
        found.update(leaves(load(folder / "lora_config.json"), ("lora_config.json",)))
    if (folder / "model_meta.json").exists():
        meta = load(folder / "model_meta.json")
        for cell in meta["sharding_metas"].values():
            cell["parameter order"] = list(cell["structure_name_mapping"])
            cell["keys"] = sorted(cell)
        found.update(leaves(meta, ("model_meta.json",)))
    config = load(folder / "config.json")
    for key, default in CONFIG_DEFAULTS.items():
        found["config.json", key] = config.get(key, default)
    found["trainer_state.json", "global_step"] = load(folder / "trainer_state.json")["global_step"]
    return found


def assert_same_facts(got, expected):
    __tracebackhide__ = True
    wrong = [key for key in expected | got if got.get(key, ...) != expected.get(key, ...)]
    lines = [
        f"{key}\n    got      {got.get(key, 'none')}\n    expected {expected.get(key, 'none')}"
        for key in wrong[:8]
    ]
    if wrong:
        raise AssertionError("\n".join([f"{len(wrong)} of {len(expected)} facts differ", *lines]))


def assert_same_checkpoint(got, expected):
    __tracebackhide__ = True
    assert_same_facts(facts(got), facts(expected))
    # PaddleNLP fails on a key of this file that its version does not know.
    assert set(load(got / "trainer_state.json")) <= set(load(expected / "trainer_state.json"))
