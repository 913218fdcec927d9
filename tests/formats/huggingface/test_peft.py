"""PEFT's adapters: the Trainer's layouts, adapter folders, and merging."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

from support import DATA, hub
from support.floats import arrays_in, arrays_of, as_stored, ulps
from support.program import convert, file_bytes, refusal, report, reshard

FOLDER = DATA / "peft"
LAYOUTS = ["plain", "zero2", "zero3", "fsdp2-sharded"]
PREFIX = "base_model.model."
SETTINGS = ["--adapter-config", FOLDER / "plain/checkpoint-3/adapter_config.json"]


def live_state(layout):
    return arrays_in(FOLDER / layout / "expected.safetensors")


def exact(state):
    """The adapters' state, with masters in the place of their weights."""
    keys = [key for key in state if "lora_" in key and not key.endswith("/master")]
    return {key: state.get(f"{key}/master", state[key]).tobytes() for key in keys}


def base_of(layout, folder):
    weights = {name: a for name, a in live_state(layout).items() if "lora_" not in name}
    return hub.save(folder, as_stored(weights), hub.config_of(FOLDER / layout))


def assert_merged(got, base, adapters, scale, transposes=False):
    """Rounded once, from sums that have only fp32's own error."""
    assert got.keys() == base.keys()
    for name, weight in base.items():
        layer = name.removesuffix(".weight")
        if f"{layer}.lora_A.weight" not in adapters:
            assert got[name].tobytes() == weight.tobytes(), name
            continue
        a, b = (adapters[f"{layer}.lora_{x}.weight"].astype("f8") for x in "AB")
        delta = (scale(layer) if callable(scale) else scale) * b @ a
        wanted = weight.astype("f8") + (delta.T if transposes else delta)
        assert got[name].dtype == weight.dtype
        assert np.abs(delta).max() > 1e-4
        slack = 3e-7 * np.abs(wanted).max()
        low, high = ((wanted + side).astype("f4").astype(weight.dtype) for side in (-slack, slack))
        assert np.all((low <= got[name]) & (got[name] <= high)), name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_whole_and_resharded(layout, tmp_path):
    ours = convert(FOLDER / layout / "checkpoint-3", tmp_path / "ours", "--sharding", 3, "--verify")
    whole = convert(ours, tmp_path / "whole.safetensors")
    assert exact(arrays_in(whole)) == exact(live_state(layout))
    assert report("inspect", ours)["run"]["step"] == 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_folder_that_peft_saves(layout, tmp_path):
    source = FOLDER / layout / "checkpoint-3"
    if layout == "fsdp2-sharded":
        assert "--adapter-config" in refusal(source, tmp_path / "out", "--to", "peft")
    flags = SETTINGS if layout == "fsdp2-sharded" else []
    out = convert(source, tmp_path / "out", "--to", "peft", "--verify", *flags)
    wanted = {PREFIX + k: a for k, a in live_state(layout).items() if "lora_" in k and "/" not in k}
    assert as_stored(arrays_of(out)) == as_stored(wanted)
    assert sorted(file_bytes(out)) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "reshard.json",
    ]
    assert json.loads((out / "adapter_config.json").read_text())["lora_alpha"] == 8


def test_an_optimizer_is_not_matched_without_the_models_order(tmp_path):
    source = shutil.copytree(FOLDER / "plain/checkpoint-3", tmp_path / "checkpoint-3")
    assert "in doubt" in refusal(source, tmp_path / "out.safetensors")


def test_a_trainers_adapters_without_their_optimizer_open_again(tmp_path):
    out = convert(FOLDER / "plain/checkpoint-3", tmp_path / "out", "--weights-only", "--verify")
    wanted = {k: a for k, a in live_state("plain").items() if "lora_" in k and "/" not in k}
    assert as_stored(arrays_in(convert(out, tmp_path / "one.safetensors"))) == as_stored(wanted)


def test_the_config_stays_with_the_adapters(tmp_path):
    source = FOLDER / "zero2/checkpoint-3"
    packed = convert(source, tmp_path / "weights.safetensors", "--weights-only")
    out = convert(packed, tmp_path / "out", "--to", "peft")
    assert file_bytes(out)["adapter_config.json"] == (source / "adapter_config.json").read_bytes()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_merges_into_its_base(layout, tmp_path):
    source, base = FOLDER / layout / "checkpoint-3", base_of(layout, tmp_path / "base")
    assert "--base" in refusal(source, tmp_path / "out", "--to", "hf")
    flags = ["--to", "hf", "--base", base, *SETTINGS]
    said = report("convert", source, tmp_path / "out", *flags, "--verify")
    assert_merged(arrays_of(tmp_path / "out"), arrays_of(base), live_state(layout), 2)
    assert said["computed"][0]["operation"] == "merge"
    assert "adapter_config.json" not in file_bytes(tmp_path / "out")


@pytest.mark.parametrize("job", ["single", "tp2", "tp2-pp2"])
def test_paddles_adapters_merge_and_become_pefts(job, tmp_path):
    source = DATA / "paddle-hybrid/llama-lora" / job
    settings = json.loads((source / "lora_config.json").read_text())
    base = tmp_path / "base"
    reshard("synth", source / "config.json", base, "--to", "hf")
    folder = convert(source, tmp_path / "peft", "--to", "peft", "--verify")
    adapters = {name.removeprefix(PREFIX): a for name, a in arrays_of(folder).items()}
    for index, given in enumerate([source, folder]):
        out = convert(given, tmp_path / str(index), "--to", "hf", "--base", base)
        assert_merged(arrays_of(out), arrays_of(base), adapters, settings["scaling"])


def made_up(folder, layers, dtype="f4", shape=(70, 1100), transposes=False, **settings):
    """An unknown model, and adapters of the given rank for each layer."""
    rng = np.random.default_rng(0)
    base, adapters = {}, {}
    for layer, rank in layers.items():
        base[f"{layer}.weight"] = rng.normal(size=shape[::-1] if transposes else shape).astype(
            dtype
        )
        adapters[f"{layer}.lora_A.weight"] = rng.normal(size=(rank, shape[1])).astype("f4")
        adapters[f"{layer}.lora_B.weight"] = rng.normal(size=(shape[0], rank)).astype("f4")
    hub.store(folder / "base.safetensors", as_stored(base))
    named = {PREFIX + name: a for name, a in adapters.items()}
    hub.store(folder / "job/adapter_model.safetensors", as_stored(named))
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6} | settings
    (folder / "job/adapter_config.json").write_text(json.dumps(config))
    return base, adapters


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16])
@pytest.mark.parametrize("transposes", [False, True])
def test_patterns_give_each_layer_its_scale_in_any_tiles(tmp_path, dtype, transposes):
    ranks = {"h.1.q": 9, "h.12.q": 4, "h.1.xq": 4, "q": 16}
    alphas = {"h.1.q": 5, "h.12.q": 3.5, "h.1.xq": 6, "q": 5}
    patterns = {
        "rank_pattern": {"^q": 16, r"(?:h|g)\.\d\.q": 9},
        "alpha_pattern": {r"[\d]{2}.*?q": 3.5, "q": 5},
    }
    base, adapters = made_up(
        tmp_path,
        ranks,
        dtype,
        transposes=transposes,
        use_rslora=True,
        fan_in_fan_out=transposes,
        **patterns,
    )
    flags = ["--base", tmp_path / "base.safetensors"]
    out = convert(tmp_path / "job", tmp_path / "a.safetensors", *flags)
    assert_merged(arrays_in(out), base, adapters, lambda x: alphas[x] / ranks[x] ** 0.5, transposes)
    small = convert(tmp_path / "job", tmp_path / "b.safetensors", *flags, "--memory", "64K")
    assert small.read_bytes() == out.read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_parameters": ["q.weight"]}, "needs rules"),
        ({"init_lora_weights": "pissa_niter_4"}, "residual"),
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"r": 8}, "has rank 4"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"alpha_pattern": {"(?!k)q": 1}}, "cannot match"),
        ({"transposes": True}, "has shape [5, 3]"),
    ],
)
def test_what_cannot_be_merged_is_refused(tmp_path, settings, message):
    made_up(tmp_path, {"q": 4}, shape=(3, 5), **settings)
    base = tmp_path / "base.safetensors"
    assert message in refusal(tmp_path / "job", tmp_path / "out.safetensors", "--base", base)


def tuned_experts(folder, model_type, stacks, b_along_cols):
    """A base, adapters for stacks of its three experts, and those stacks as PEFT merges them."""
    config = hub.config_of(FOLDER / "plain") | {"model_type": model_type, "head_dim": 4}
    config.pop("architectures", None)
    config |= {"num_local_experts": 3, "intermediate_size": config["hidden_size"]}
    (folder / "config.json").write_text(json.dumps(config))
    reshard("synth", folder / "config.json", folder / "base", "--to", "hf", "--dtype", "bf16")
    rng, adapters, wanted = np.random.default_rng(1), {}, stacked(arrays_of(folder / "base"))
    for depth, stack in enumerate(reversed(stacks)):
        _, rows, cols = wanted[stack].shape
        rows, cols = (cols, rows) if b_along_cols else (rows, cols)
        # Small multiples of a power of two make the product exact in fp32.
        a, b = (rng.integers(-99, 99, s).astype("f4") / 512 for s in [(3, 4, cols), (rows, 4, 3)])
        layer = f"{PREFIX}model.layers.0.mlp.experts{'.base_layer' * depth}"
        adapters[f"{layer}.lora_A.weight"] = a.reshape(12, cols)
        adapters[f"{layer}.lora_B.weight"] = b.reshape(rows, 12)
        delta = 1.5 * np.einsum("ore,eri->eio" if b_along_cols else "ore,eri->eoi", b, a)
        wanted[stack] = wanted[stack] + delta.astype(ml_dtypes.bfloat16)
    hub.store(folder / "job/adapter_model.safetensors", as_stored(adapters))
    targets = [f"0.mlp.experts.{stack}" for stack in stacks]
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_parameters": targets}
    (folder / "job/adapter_config.json").write_text(json.dumps(settings))
    return wanted


def stacked(arrays):
    """The first layer's experts, as a running model has them."""
    if "model.layers.0.mlp.experts.down_proj" in arrays:
        return {x: arrays[f"model.layers.0.mlp.experts.{x}"] for x in ("gate_up_proj", "down_proj")}
    name = "model.layers.0.block_sparse_moe.experts.{}.w{}.weight"
    w1, w2, w3 = (np.stack([arrays[name.format(e, w)] for e in range(3)]) for w in (1, 2, 3))
    return {"gate_up_proj": np.concatenate([w1, w3], 1), "down_proj": w2}


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("b_along_cols", [False, True])
def test_adapters_of_stacked_experts(tmp_path, model_type, b_along_cols):
    wanted = tuned_experts(tmp_path, model_type, ["gate_up_proj", "down_proj"], b_along_cols)
    flags = ["--to", "hf", "--base", tmp_path / "base", "--verify"]
    got = stacked(arrays_of(convert(tmp_path / "job", tmp_path / "out", *flags)))
    assert {x: a.tobytes() for x, a in got.items()} == {x: a.tobytes() for x, a in wanted.items()}


def test_a_square_stack_alone_does_not_show_its_adapters_orientation(tmp_path):
    tuned_experts(tmp_path, "mixtral", ["down_proj"], False)
    assert "square" in refusal(tmp_path / "job", tmp_path / "out", "--base", tmp_path / "base")


@pytest.mark.parametrize("change", [{"intermediate_size": 32}, {"num_hidden_layers": 3}])
def test_another_models_base_is_refused(tmp_path, change):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(hub.config_of(FOLDER / "plain") | change))
    reshard("synth", config, tmp_path / "base", "--to", "hf")
    source = FOLDER / "plain/checkpoint-3"
    assert "the base" in refusal(source, tmp_path / "out", "--base", tmp_path / "base")


def test_a_mean_with_a_base_is_that_of_the_tuned_models(tmp_path):
    base = base_of("plain", tmp_path / "base")
    sources = [FOLDER / layout / "checkpoint-3" for layout in ("plain", "zero3")]
    flags = ["--to", "hf", "--base", base, "--dtype", "fp32"]
    tuned = [arrays_of(convert(s, tmp_path / s.parent.name, *flags)) for s in sources]
    reshard("average", *sources, tmp_path / "mean", *flags, "--verify")
    for name, values in arrays_of(tmp_path / "mean").items():
        assert ulps(values, (tuned[0][name].astype("f8") + tuned[1][name]) / 2) <= 0.5


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("task", "kind"), [("SEQ_CLS", "Sequence"), ("TOKEN_CLS", "Token")])
def test_a_classifier_takes_the_place_of_the_bases_head(tmp_path, is_tied, task, kind):
    config = hub.config_of(FOLDER / "plain") | {"tie_word_embeddings": is_tied}
    config["architectures"] = ["LlamaForCausalLM"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    reshard("synth", tmp_path / "config.json", tmp_path / "base", "--to", "hf")
    draw, hidden = np.random.default_rng(0).random, config["hidden_size"]
    head = {"score.weight": draw((3, hidden), "f4")}
    head |= {"score.bias": draw(3, "f4")} if kind == "Token" else {}
    layer = "model.layers.0.self_attn.q_proj"
    shapes = {"A": (2, hidden), "B": (hidden, 2)}
    adapters = {f"{layer}.lora_{x}.weight": draw(shapes[x], "f4") for x in shapes}
    named = {PREFIX + name: a for name, a in (adapters | head).items()}
    hub.store(tmp_path / "job/adapter_model.safetensors", as_stored(named))
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "task_type": task}
    (tmp_path / "job/adapter_config.json").write_text(json.dumps(settings))
    flags = ["--to", "hf", "--base", tmp_path / "base", "--verify"]
    out = convert(tmp_path / "job", tmp_path / "out", *flags)
    base = arrays_of(tmp_path / "base")
    base.pop("lm_head.weight", None)
    base |= {name: a.astype(base[f"{layer}.weight"].dtype) for name, a in head.items()}
    assert_merged(arrays_of(out), base, adapters, 2)
    assert hub.config_of(out)["architectures"] == [f"LlamaFor{kind}Classification"]
    assert hub.config_of(out)["num_labels"] == 3
