"""Index maps and named stacks, against the same steps in numpy."""

import itertools
import json
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest

from support import hub, logical
from support.floats import arrays_in, arrays_of, as_stored
from support.program import PROGRAM, convert, refusal, report, reshard

pytestmark = pytest.mark.every_case

SMALL = {"layers": 2, "hidden": 10, "heads": 8, "groups": 4, "size": 6, "ffn": 12, "experts": 4}
LAYER = "model.layers.{layer}."
EXPERT = LAYER + "experts.{expert}."
ROWS = {"split": 0, "bias": True}
ROPE = {"view": ["heads", 2, "size / 2"], "permute": [0, 2, 1]}
PARAMETERS = {
    "table": {"name": "model.table.weight", "shape": [8, "hidden"], "stage": "embedding"},
    "rope": {"name": LAYER + "rope.weight", "shape": ["heads * size", "hidden"], **ROWS},
    "turned": {"name": LAYER + "turned.weight", "shape": ["heads * size", "hidden"], **ROWS},
    "q": {
        "name": LAYER + "q.weight",
        "shape": ["2 * heads * size", "hidden"],
        "parts": {"query": "heads * size", "gate": "heads * size"},
        "groups": "heads",
        **ROWS,
    },
    "kv": {
        "name": LAYER + "kv.weight",
        "shape": ["groups * (size + 4)", "hidden"],
        "parts": {"key": "groups * size", "value": "groups * 3", "beta": "groups"},
        **ROWS,
    },
    "w1": {"name": LAYER + "w1.weight", "shape": ["ffn", "hidden"], "split": 0},
    "w3": {"name": LAYER + "w3.weight", "shape": ["ffn", "hidden"], "split": 0},
    "conv": {"name": LAYER + "conv.weight", "shape": [3, 2, 8, 5], "split": 2},
    "gate": {"name": EXPERT + "gate.weight", "shape": ["ffn", "hidden"], **ROWS},
    "up": {"name": EXPERT + "up.weight", "shape": ["ffn", "hidden"], **ROWS},
    "down": {"name": EXPERT + "down.weight", "shape": ["hidden", "ffn"], "split": 1},
}
TENSORS = {
    "rope": {"holds": [{"of": "rope", **ROPE}]},
    "turned": {"holds": [{"of": "turned", **ROPE}], "transposed": True},
    "qkv": {
        "name": LAYER + "qkv.weight",
        "holds": [{"of": "q.query", **ROPE}, "q.gate", "kv.key", "kv.value", "kv.beta"],
        "groups": "groups",
    },
    "w13": {"name": LAYER + "w13", "holds": ["w1", "w3"], "shape": [2, -1, "hidden"]},
    "gate_up": {
        "name": LAYER + "gate_up[{expert}]",
        "bias_name": LAYER + "gate_up_bias[{expert}]",
        "holds": ["gate", "up"],
        "groups": "ffn",
        "transposed": True,
    },
    "down": {"name": "model.down[{layer}][{expert}]"},
}


def write_model(folder, config=SMALL, tensors=TENSORS, parameters=PARAMETERS):
    """Gives the paths of a config and of its rules."""
    rules = {
        "define": {key: f"config.{key}" for key in SMALL},
        "parameters": parameters,
        "dialects": {"hf": {"keeps_others": True, "tensors": tensors}},
    }
    (folder / "model.json").write_text(json.dumps(config))
    (folder / "rules.json").write_text(json.dumps(rules))
    return folder / "model.json", ("--rules", folder / "rules.json")


def stored_by_rank(get, config, tp_rank=0, tp=1, ep_rank=0, ep=1):
    """What TENSORS stores of one slot, whose parameters `get` gives."""
    heads, groups, size = config["heads"], config["groups"], config["size"]
    experts = np.split(np.arange(config["experts"]), ep)[ep_rank]

    def cut(array, axis=0):
        return np.split(array, tp, axis)[tp_rank]

    def rope(array):
        first, second = np.split(array.reshape(heads, size, -1), 2, 1)
        return np.stack([first, second], 2).reshape(array.shape)

    def qkv(q, kv):
        query, gate = (
            half.reshape(-1, *q.shape[1:]) for half in np.split(q.reshape(heads, 2, -1), 2, 1)
        )
        parts = [rope(query), gate, *np.split(kv, [groups * size, groups * (size + 3)])]
        return cut(np.concatenate([np.split(p, groups)[g] for g in range(groups) for p in parts]))

    def alternating(name, end):
        gate, up = cut(get(f"{name}gate.{end}")), cut(get(f"{name}up.{end}"))
        both = np.empty((2 * len(gate), *gate.shape[1:]), gate.dtype)
        both[0::2], both[1::2] = gate, up
        return both.T

    stored = {"model.table.weight": get("model.table.weight")}
    downs = []
    for layer in (LAYER.format(layer=i) for i in range(config["layers"])):
        names = [f"{layer}experts.{expert}." for expert in experts]
        for end, suffix in ("weight", ""), ("bias", "_bias"):
            stored[f"{layer}rope.{end}"] = cut(rope(get(f"{layer}rope.{end}")))
            stored[f"{layer}turned.{end}"] = cut(rope(get(f"{layer}turned.{end}"))).T
            stored[f"{layer}qkv.{end}"] = qkv(get(f"{layer}q.{end}"), get(f"{layer}kv.{end}"))
            stored[f"{layer}gate_up{suffix}"] = np.stack([alternating(n, end) for n in names])
        stored[layer + "w13"] = np.stack([cut(get(f"{layer}{w}.weight")) for w in ("w1", "w3")])
        stored[layer + "conv.weight"] = cut(get(layer + "conv.weight"), 2)
        downs.append([cut(get(name + "down.weight"), 1) for name in names])
    return stored | {"model.down": np.array(downs)}


def assert_same_arrays(got, expected):
    assert sorted(got) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(got[name], array, name, strict=True)


def make_state(folder, config=SMALL):
    """A whole state by its parameters' names, and a dcp checkpoint of it in the dialect."""
    path, rules = write_model(folder, config)
    whole = folder / "whole.safetensors"
    reshard("synth", path, whole, "--to", "safetensors", *rules)
    return whole, convert(whole, folder / "dcp", "--to", "dcp", "--sharding", 3, *rules), rules


@pytest.mark.parametrize(("tp", "ep"), [(1, 1), (2, 2), (4, 1)])
def test_every_slot_on_every_rank(tmp_path, tp, ep):
    whole, dcp, rules = make_state(tmp_path)
    state = logical.read(whole)
    flags = ("--to", "native", "--tp", tp, "--ep", ep, "--sharding", 1, *rules)
    native = convert(dcp, tmp_path / "native", *flags)
    for tp_rank, ep_rank in itertools.product(range(tp), range(ep)):
        got = logical.read(native / f"rank.tp{tp_rank:02}_pp00_ep{ep_rank:02}_shard00.safetensors")
        for slot in "/master", "/moment1", "/moment2":
            slots = {n.removesuffix(slot): a for n, a in got.items() if n.endswith(slot)}
            slots = slots or {n: a for n, a in got.items() if "/" not in n}
            expected = stored_by_rank(
                lambda name, slot=slot: state[name + slot], SMALL, tp_rank, tp, ep_rank, ep
            )
            if ep_rank > 0:  # the first expert rank alone stores what is dense
                expected = {n: a for n, a in expected.items() if "gate_up" in n or "down" in n}
            assert_same_arrays(slots, expected)
    assert json.loads((native / "reshard.json").read_text())["version"] == 2
    reshard("diff", native, whole, *rules)


@pytest.mark.parametrize("strategy", ["v2", "stage3"])
def test_flat_ranges_end_among_interleaved_rows(tmp_path, strategy):
    whole, dcp, rules = make_state(tmp_path, SMALL | {"hidden": 37})
    flags = ("--tp", 2, "--sharding", 7, "--strategy", strategy, "--segment-size", 10)
    native = convert(dcp, tmp_path / "native", "--to", "native", *flags, "--verify", *rules)
    back = convert(native, tmp_path / "back.safetensors", "--to", "safetensors", *rules)
    state = {n: a for n, a in logical.read(whole).items() if "/mom" in n}
    assert_same_arrays({n: a for n, a in logical.read(back).items() if "/mom" in n}, state)


def count_calls(*arguments):
    """The read and write system calls of one run."""
    script = '"$@" >/dev/null && cat /proc/$$/io'
    words = ["sh", "-c", script, "sh", PROGRAM, *arguments]
    counts = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True)
    return sum(map(int, re.findall(r"sysc[rw]: (\d+)", counts.stdout)))


def test_large_tensors_take_few_boxes_and_calls(tmp_path):
    config = SMALL | {
        "layers": 1,
        "hidden": 700,
        "heads": 28,
        "size": 128,
        "ffn": 1700,
        "experts": 2,
    }
    plain = {key: rule for key, rule in TENSORS.items() if key != "turned"}
    path, rules = write_model(tmp_path, config, plain)
    whole, folder, back = tmp_path / "whole.safetensors", tmp_path / "hf", tmp_path / "back"
    reshard("synth", path, whole, "--to", "safetensors", "--weights-only", *rules)
    state = logical.read(whole)
    assert count_calls("convert", whole, folder, "--to", "hf", *rules) < 1000
    expected = stored_by_rank(state.get, config)
    expected |= {name: array for name, array in state.items() if ".turned." in name}
    assert_same_arrays(logical.read(folder / "model.safetensors"), expected)
    assert count_calls("convert", folder, back, "--to", "native", *rules) < 1000
    reshard("diff", back, whole, *rules)
    shards = json.loads((back / "reshard.json").read_text())["views"]
    boxes = {
        shard["name"].removeprefix("model.layers.0."): len(shard["blocks"]) for shard in shards
    }
    assert (boxes["rope.weight"], boxes["gate_up"], boxes["gate_up_bias"]) == (2 * 28, 4, 4)


def test_a_cast_of_interleaved_columns(tmp_path):
    whole, dcp, rules = make_state(tmp_path)
    folder = convert(dcp, tmp_path / "hf", "--to", "hf", "--dtype", "fp16", *rules)
    state = logical.read(whole)
    expected = stored_by_rank(lambda name: state[name + "/master"].astype("f2"), SMALL)
    assert_same_arrays(logical.read(folder / "model.safetensors"), expected)


def test_interleaved_rows_that_tiles_part(tmp_path):
    """Three parts alternate, and the tiles of two of them end elsewhere than the third's."""
    sizes = SMALL | {"hidden": 2100, "heads": 16, "size": 64, "layers": 1}
    parameters = {key: PARAMETERS[key] | {"bias": False} for key in ("table", "rope", "turned")}
    mixed = {"holds": [{"of": "rope", **ROPE}, "turned"], "groups": "heads * size"}
    path, rules = write_model(tmp_path, sizes, {"rope": mixed}, parameters)
    whole = tmp_path / "whole.safetensors"
    reshard("synth", path, whole, "--to", "safetensors", "--weights-only", *rules)
    folder = convert(whole, tmp_path / "hf", "--to", "hf", "--verify", *rules)
    state = logical.read(whole)
    got = logical.read(folder / "model.safetensors")["model.layers.0.rope.weight"]
    rope = state["model.layers.0.rope.weight"].reshape(16, 2, 32, -1).swapaxes(1, 2)
    np.testing.assert_array_equal(got[0::2], rope.reshape(1024, -1))
    np.testing.assert_array_equal(got[1::2], state["model.layers.0.turned.weight"])


def test_an_offset_is_stored_and_taken_off(tmp_path):
    _, rules = write_model(tmp_path, tensors={"table": {"offset": -1}})
    state = {"model.table.weight": np.arange(80, dtype="f4").reshape(8, 10)}
    source = hub.save(tmp_path / "hf", hub.from_arrays(state), SMALL | {"layers": 0})
    native = convert(source, tmp_path / "native", "--to", "native", *rules)
    assert_same_arrays(logical.read(next(native.glob("rank*"))), state)
    whole = convert(native, tmp_path / "whole.safetensors", "--to", "safetensors", *rules)
    assert_same_arrays(logical.read(whole), {name: a + 1 for name, a in state.items()})


def test_an_offset_moves_masters_and_averages_but_no_moments(tmp_path):
    _, rules = write_model(tmp_path, tensors={"table": {"offset": -1}})
    (tmp_path / "bare.json").write_text(json.dumps(SMALL | {"layers": 0}))
    name, master = "model.table.weight", np.arange(80, dtype="f4").reshape(8, 10) / 1024 + 1
    state = {name: master.astype(ml_dtypes.bfloat16), f"{name}/master": master}
    state |= {f"{name}/{slot}": master * 2 for slot in ("ema", "moment1", "moment2")}
    source = hub.store(tmp_path / "in.safetensors", as_stored(state))
    flags = ["--config", tmp_path / "bare.json", "--verify", *rules]
    exported = convert(source, tmp_path / "hf", "--to", "hf", *flags)
    assert as_stored(arrays_of(exported)) == as_stored(
        {name: (master - 1).astype(state[name].dtype)}
    )
    averaged = convert(source, tmp_path / "ema", "--to", "hf", "--ema", "--dtype", "fp32", *flags)
    assert arrays_of(averaged)[name].tolist() == (master * 2 - 1).tolist()
    reshard("synth", tmp_path / "bare.json", tmp_path / "trained.safetensors", *rules)
    job = convert(tmp_path / "trained.safetensors", tmp_path / "job", "--to", "deepspeed", *flags)
    before = arrays_in(tmp_path / "trained.safetensors")
    after = arrays_in(convert(job, tmp_path / "back.safetensors", *flags))
    assert after[f"{name}/master"].tolist() == (before[f"{name}/master"] - 1 + 1).tolist()
    assert after[f"{name}/moment1"].tolist() == before[f"{name}/moment1"].tolist()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"holds": ["w1.half"]}, 'it holds "w1.half", which is no parameter'),
        ({"holds": [{"of": "w1", "view": [5, 2], "permute": [1, 0]}]}, 'no "view" of 12 rows'),
        ({"holds": [{"of": "w1", "view": [6, 2], "permute": [1, 1]}]}, 'each axis of "view" once'),
        ({"holds": [{"of": "w1", "viev": [6, 2]}]}, 'did you mean "view"?'),
        ({"shape": [-1, 8]}, "its last axes must make up a row"),
        ({"name": "model.w[{1 - layer}]"}, "the slices of 'model.w' must come in order"),
        ({"name": "model.w[x]"}, "must end in indices"),
        ({"holds": ["q.query"]}, "has no tensor that holds 'model.layers.0.q.weight'"),
    ],
)
def test_a_mistake_is_named(tmp_path, rule, message):
    path, rules = write_model(tmp_path, tensors={"w1": rule})
    result = reshard("synth", path, tmp_path / "out", "--to", "hf", *rules, status=2)
    assert message in result.stderr


def test_degrees_that_work_are_listed(tmp_path):
    _, dcp, rules = make_state(tmp_path)
    message = refusal(dcp, tmp_path / "out", "--to", "native", "--tp", 3, "--ep", 3, *rules)
    assert "tp can be 1, 2, 4; ep can be 1, 2, 4" in message


# ---- Named stacks. ----

DEEPSEEK = {
    "model_type": "deepseek_v3",
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"], 8),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"], 4),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "n_routed_experts"], 2),
    **dict.fromkeys(["first_k_dense_replace", "n_shared_experts", "num_nextn_predict_layers"], 1),
    "v_head_dim": 6,
}


def synth(folder, config, *flags):
    (folder / "model.json").write_text(json.dumps(config))
    reshard("synth", folder / "model.json", folder / "made", *flags)
    return folder / "made"


def stages_of(native):
    shards = json.loads((native / "reshard.json").read_text())["views"]
    return {shard["name"]: shard["cell"] for shard in shards}


def test_the_files_say_whether_mtp_is_there(tmp_path):
    made = synth(tmp_path, DEEPSEEK, "--to", "hf")
    tensors = hub.stored_of(made)
    assert tensors["model.layers.2.embed_tokens.weight"] == tensors["model.embed_tokens.weight"]
    assert tensors["model.layers.2.shared_head.head.weight"] == tensors["lm_head.weight"]
    without = {name: tensor for name, tensor in tensors.items() if ".layers.2." not in name}
    for name, source in ("with", made), ("without", hub.save(tmp_path / "body", without, DEEPSEEK)):
        native = convert(source, tmp_path / name, "--to", "native", "--pp", 2)
        on_stages = {s for n, s in stages_of(native).items() if ".layers.2." in n}
        assert on_stages == ({1} if name == "with" else set())
        back = convert(native, tmp_path / f"{name}-hf", "--to", "hf")
        assert hub.stored_of(back) == hub.stored_of(source)
    del tensors["model.layers.2.hnorm.weight"]
    damaged = hub.save(tmp_path / "damaged", tensors, DEEPSEEK)
    assert "'model.layers.2.hnorm.weight'" in refusal(damaged, tmp_path / "out", "--to", "native")


MTP_EMBEDDING = "model.layers.2.embed_tokens.weight"


def grafted(folder, config=DEEPSEEK, change=lambda shape, data: (shape, data[::-1])):
    """A fine-tune with the MTP layer of its base model, whose embedding is another."""
    tensors = hub.stored_of(synth(folder, config, "--to", "hf"))
    dtype, shape, data = tensors[MTP_EMBEDDING]
    tensors[MTP_EMBEDDING] = (dtype, *change(shape, data))
    return hub.save(folder / "grafted", tensors, config), tensors


def test_a_grafted_mtp_layer_keeps_its_own_embedding(tmp_path):
    source, tensors = grafted(tmp_path)
    same = convert(source, tmp_path / "same", "--to", "hf")
    assert hub.stored_of(same) == tensors
    assert (same / "config.json").read_text() == (source / "config.json").read_text()
    for name, flags in {"native": ["--tp", 2, "--pp", 2], "dcp": [], "safetensors": []}.items():
        there = convert(source, tmp_path / name, "--to", name, *flags)
        assert hub.stored_of(convert(there, tmp_path / f"{name}-hf", "--to", "hf")) == tensors
    assert "--drop untied-copies" in refusal(source, tmp_path / "no", "--to", "megatron")
    tied = convert(source, tmp_path / "tied", "--to", "megatron", "--drop", "untied-copies")
    tensors[MTP_EMBEDDING] = tensors["model.embed_tokens.weight"]
    assert hub.stored_of(convert(tied, tmp_path / "tied-hf", "--to", "hf")) == tensors


def test_a_grafted_mtp_layer_may_lack_added_tokens(tmp_path):
    source, tensors = grafted(tmp_path, change=lambda _, data: ([4, 8], data[: len(data) // 2]))
    assert hub.stored_of(convert(source, tmp_path / "same", "--to", "hf")) == tensors
    assert "has shape" in refusal(source, tmp_path / "no", "--to", "native", "--tp", 2)


def test_a_difference_between_the_samples_is_found(tmp_path):
    config = {**DEEPSEEK, "vocab_size": 65536}
    source, tensors = grafted(
        tmp_path, config, lambda shape, data: (shape, data[:20000] + b"four" + data[20004:])
    )
    assert f'"untied_weights" has "{MTP_EMBEDDING}"' in refusal(source, tmp_path / "no")
    (tmp_path / "own.json").write_text(json.dumps({**config, "untied_weights": [MTP_EMBEDDING]}))
    same = convert(source, tmp_path / "same", "--config", tmp_path / "own.json")
    assert hub.stored_of(same) == tensors


def test_ernies_published_mtp_layer_is_cut(tmp_path):
    sizes = ["hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"]
    counts = ["num_hidden_layers", "num_attention_heads", "moe_num_experts"]
    config = {"model_type": "ernie4_5_moe", **dict.fromkeys(sizes, 8), **dict.fromkeys(counts, 2)}
    tensors = hub.stored_of(synth(tmp_path, config, "--to", "hf"))
    for name in [name for name in tensors if ".layers.0." in name]:
        tensors[name.replace("layers", "mtp_block")] = tensors[name]
    dtype, _, norm = tensors["model.norm.weight"]
    for name in "emb", "hidden":
        tensors[f"model.mtp_{name}_norm.0.weight"] = tensors["model.norm.weight"]
    tensors["model.mtp_linear_proj.0.weight"] = (dtype, (8, 16), norm * 16)
    source = hub.save(tmp_path / "source", tensors, {**config, "num_nextn_predict_layers": 1})
    native = convert(source, tmp_path / "native", "--to", "native", "--tp", 2, "--pp", 2)
    assert hub.stored_of(convert(native, tmp_path / "back", "--to", "hf")) == hub.stored_of(source)
    assert "--drop mtp" in refusal(source, tmp_path / "no", "--to", "megatron")


def test_a_family_that_is_published_with_stacked_experts_keeps_them(tmp_path):
    sizes = [
        "hidden_size",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
        "vocab_size",
    ]
    counts = ["num_hidden_layers", "num_attention_heads", "num_experts"]
    config = {
        "model_type": "qwen3_5_moe_text",
        **dict.fromkeys(sizes, 8),
        **dict.fromkeys(counts, 2),
    }
    source = synth(tmp_path, config, "--to", "hf", "--dialect", "hf_stacked_folder")
    tensors = hub.stored_of(source)
    assert "mtp.layers.0.mlp.experts.gate_up_proj" in tensors
    assert hub.stored_of(convert(source, tmp_path / "same")) == tensors


@pytest.mark.parametrize("degrees", [("--tp", 2), ("--pp", 2), ("--ep", 2, "--tp", 2)])
def test_a_megatron_rank_holds_what_a_native_rank_does(tmp_path, degrees):
    made = synth(tmp_path, {**DEEPSEEK, "num_nextn_predict_layers": 0}, "--to", "hf")
    native, megatron = (
        report("convert", made, tmp_path / "out", "--dry-run", "--to", to, *degrees)["largest_rank"]
        for to in ("native", "megatron")
    )
    assert megatron == native < sum(len(data) for *_, data in hub.stored_of(made).values())


def test_megatrons_groups_of_experts_join_the_jobs_again(tmp_path):
    made = synth(tmp_path, {**DEEPSEEK, "num_nextn_predict_layers": 0}, "--to", "dcp")
    there = convert(made, tmp_path / "there", "--to", "megatron", "--ep", 2)
    reshard("diff", made, convert(there, tmp_path / "back", "--to", "dcp", "--like", made))


def test_a_buffer_has_no_optimizer_state(tmp_path):
    names = hub.stored_in(synth(tmp_path, DEEPSEEK, "--to", "safetensors"))
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert [(name, names[name][0]) for name in names if bias in name] == [(bias, "F32")]


@pytest.mark.parametrize(
    ("stage", "expected"), [("embedding", [0] * 4), ("layer", [0, 0, 1, 1]), ("head", [1] * 4)]
)
def test_a_tower_has_its_own_stage(tmp_path, stage, expected):
    tower = {"name": "tower.{block}.weight", "shape": ["config.tower.widths[block]"]}
    rules = {
        "extends": "deepseek_v3",
        "config": "text",
        "stacks": {"block": {"count": "len(config.tower.widths)", "stage": stage}},
        "parameters": {"tower": tower},
    }
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    config = {"text": DEEPSEEK, "tower": {"widths": [3, 4, 5, 6]}}
    made = synth(tmp_path, config, "--to", "native", "--pp", 2, "--rules", tmp_path / "rules.json")
    assert [stages_of(made)[f"tower.{i}.weight"] for i in range(4)] == expected
    parameters = json.loads((made / "reshard.json").read_text())["parameters"]
    assert [parameters[f"tower.{i}.weight"]["shape"] for i in range(4)] == [[3], [4], [5], [6]]


# ---- reshard families. ----


def test_families_are_listed():
    llama = report("families")["families"]["llama"]
    assert llama["frameworks"] == ["hf", "paddle", "megatron"]
    assert re.search(r"^gpt +hf, paddle +gpt, gpt2$", reshard("families").stdout, re.M)
    assert 'did you mean "llama"?' in reshard("families", "lama", status=2).stderr


def test_printed_rules_describe_the_same_model(tmp_path):
    (tmp_path / "rules.json").write_text(reshard("families", "deepseek_v3").stdout)
    expected = hub.stored_of(synth(tmp_path, DEEPSEEK, "--to", "hf"))
    flags = ("--to", "hf", "--force", "--rules", tmp_path / "rules.json")
    assert hub.stored_of(synth(tmp_path, DEEPSEEK | {"model_type": "mine"}, *flags)) == expected
