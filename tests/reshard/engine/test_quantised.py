"""Block fp8 and MXFP4, against values that numpy and ml_dtypes work out."""

import json

import ml_dtypes
import numpy as np
import pytest

from support import hub
from support.program import convert, file_bytes, refusal, report, reshard

TYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "U8": np.uint8,
    "I8": np.int8,
}
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "f4")
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 128,
}
RESOURCES = [[], ["--memory", "64K", "--threads", 1], ["--memory", "1M", "--threads", 3]]


def save(folder, arrays, config):
    names = {np.dtype(kind): name for name, kind in TYPES.items()}
    tensors = {key: (names[a.dtype], a.shape, a.tobytes()) for key, a in arrays.items()}
    return hub.save(folder, tensors, config)


def load(path):
    stored = hub.stored_of(path) if path.is_dir() else hub.stored_in(path)
    return {
        name: np.frombuffer(data, TYPES[dtype]).reshape(shape)
        for name, (dtype, shape, data) in stored.items()
    }


def assert_same(got, expected):
    assert sorted(got) == sorted(expected)
    for name, array in expected.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
        assert got[name].tobytes() == array.tobytes(), name


def random_codes(*shape):
    """Every code but the two NaNs."""
    codes = np.random.default_rng(1).integers(0, 256, shape, "u1")
    return np.where(codes & 127 == 127, codes - 1, codes).view(TYPES["F8_E4M3"])


def spread(scales, shape, group=(128, 128)):
    return scales.repeat(group[0], -2).repeat(group[1], -1)[..., : shape[-2], : shape[-1]]


def unpack(codes):
    return np.stack([FP4[codes & 15], FP4[codes >> 4]], -1).reshape(*codes.shape[:-1], -1)


def quantise(values):
    *stack, rows, cols = values.shape
    groups = values.astype("f4").reshape(*stack, rows // 128, 128, cols // 128, 128)
    largest = np.abs(groups).max((-3, -1))
    factors = np.where(largest > 0, 1 / np.where(largest > 0, largest, 1) * np.float32(448), 1)
    scaled = values.astype("f4") * spread(factors, values.shape)
    return scaled.clip(-448, 448).astype(TYPES["F8_E4M3"]), 1 / factors


def dequantise(arrays, dtype):
    return {
        name: (
            array.astype("f4") * spread(arrays[name + "_scale_inv"], array.shape)
            if name + "_scale_inv" in arrays
            else array
        ).astype(dtype)
        for name, array in arrays.items()
        if not name.endswith("_scale_inv")
    }


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "config.json").write_text(json.dumps(LLAMA))
    flags = ["--to", "paddle", "--tp", 2, "--sharding", 2, "--fuse", "qkv,ffn"]
    reshard("synth", folder / "config.json", folder / "job", *flags)
    return folder / "job"


@pytest.fixture(scope="module")
def fp8(job):
    return convert(job, job.with_name("fp8"), "--to", "hf", "--dtype", "fp8")


@pytest.mark.parametrize("resources", RESOURCES)
@pytest.mark.parametrize("dtype", ["BF16", "F32"])
def test_blocks_with_partial_edges_and_every_kind_of_scale(tmp_path, dtype, resources):
    random = np.random.default_rng(2)
    arrays, expected = {}, {}
    for name, shape, kind, group in [
        ("edges", (300, 2200), "f4", (128, 128)),
        ("bytes", (130, 257), "u1", (128, 128)),
        ("stack", (3, 140, 200), "f4", (128, 128)),
        ("rows", (6, 96), "u1", (1, 32)),
    ]:
        grid = (*shape[:-2], -(-shape[-2] // group[0]), -(-shape[-1] // group[1]))
        scales = random.uniform(100, 130, grid).astype(kind)
        factors = scales if kind == "f4" else np.exp2(scales.astype("f4") - 127)
        arrays |= {f"{name}.weight": random_codes(*shape), f"{name}.weight_scale_inv": scales}
        expected[f"{name}.weight"] = random_codes(*shape).astype("f4") * spread(
            factors, shape, group
        )
    packed = random.integers(0, 256, (5, 48), "u1")
    arrays |= {"fp4.weight": packed.view("i1"), "fp4.scale": np.full((5, 3), 125, "u1")}
    arrays |= {"one.weight": random_codes(4, 9), "one.weight_scale_inv": np.array(0.3, "f4")}
    expected["fp4.weight"] = unpack(packed) / 4
    expected["one.weight"] = random_codes(4, 9).astype("f4") * np.float32(0.3)
    source = save(tmp_path / "in", arrays, {"model_type": "new", "quantization_config": FP8})
    word = {"BF16": "bf16", "F32": "fp32"}[dtype]
    out = convert(source, tmp_path / "out", "--dtype", word, "--verify", *resources)
    assert_same(load(out), {name: array.astype(TYPES[dtype]) for name, array in expected.items()})
    assert "quantization_config" not in hub.config_of(out)


def mxfp4_stack(random, experts, outputs, inputs):
    """Blocks, scales, and their values as (experts, inputs, outputs)."""
    blocks = random.integers(0, 256, (experts, outputs, inputs // 32, 16), "u1")
    scales = random.integers(100, 140, blocks.shape[:3], "u1")
    values = unpack(blocks) * np.exp2(scales.astype("f4") - 127)[..., None]
    return blocks, scales, values.reshape(experts, outputs, -1).swapaxes(1, 2)


def save_mxfp4(folder, *shape):
    """A model of one such stack, and its values."""
    blocks, scales, values = mxfp4_stack(np.random.default_rng(3), *shape)
    config = {"model_type": "new", "quantization_config": {"quant_method": "mxfp4"}}
    return save(folder, {"down_proj_blocks": blocks, "down_proj_scales": scales}, config), values


@pytest.mark.parametrize("resources", RESOURCES)
def test_mxfp4(tmp_path, resources):
    source, values = save_mxfp4(tmp_path / "in", 3, 70, 384)
    expected = values.astype(TYPES["BF16"])
    archive = convert(source, tmp_path / "carried.h5")
    reshard("diff", source, archive)
    for index, coded in enumerate([source, archive]):
        out = tmp_path / str(index)
        result = report(
            "convert", coded, out, "--to", "hf", "--dtype", "bf16", "--verify", *resources
        )
        assert_same(load(out), {"down_proj": expected})
        computed = {"operation": "dequantise_mxfp4", "exact": True, "tensors": ["down_proj"]}
        assert result["computed"] == [computed]


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_mxfp4_of_several_bands(tmp_path, dtype):
    """More stored rows than are read at once, which end within a cache line."""
    source, values = save_mxfp4(tmp_path / "in", 2, 1100, 160)
    expected = values.astype(TYPES["BF16"] if dtype == "bf16" else "f4")
    for memory in "300K", "256M":
        out = convert(source, tmp_path / memory, "--to", "hf", "--dtype", dtype, "--memory", memory)
        assert_same(load(out), {"down_proj": expected})


@pytest.mark.parametrize(
    ("resources", "most_reads"),
    [("", 1), ("--memory 16M --threads 1", 1), ("--memory 16M --threads 16", 16)],
)
def test_mxfp4_is_read_once_if_an_expert_fits_a_thread(tmp_path, resources, most_reads):
    """An expert has 8 MB, so no work memory of twice its size fits beside it in 16M. A thread with
    a sixteenth of that would read it over 60 times, so fewer run."""
    source, values = save_mxfp4(tmp_path / "in", 2, 2000, 2048)
    stored = values.size // 2 + values.size // 32
    said = report("convert", source, tmp_path / "out", "--dtype", "bf16", *resources.split())
    assert stored <= said["bytes_read"] <= most_reads * stored
    assert_same(load(tmp_path / "out"), {"down_proj": values.astype(TYPES["BF16"])})
    reshard("verify", tmp_path / "out")


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """A model in MXFP4, and the same in bf16."""
    folder, random = tmp_path_factory.mktemp("gpt-oss"), np.random.default_rng(5)
    config = LLAMA | {"model_type": "gpt_oss", "num_local_experts": 3, "head_dim": 32}
    config["intermediate_size"] = 96
    (folder / "config.json").write_text(json.dumps(config))
    reshard("synth", folder / "config.json", folder / "shapes", "--to", "hf")
    floats, coded = load(folder / "shapes"), load(folder / "shapes")
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = coded.pop(name).shape
        blocks, scales, values = mxfp4_stack(random, experts, outputs, inputs)
        floats[name] = values.astype(TYPES["BF16"])
        coded |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    method = {"quantization_config": {"quant_method": "mxfp4"}}
    return save(folder / "coded", coded, config | method), save(folder / "floats", floats, config)


@pytest.mark.parametrize("resources", RESOURCES)
@pytest.mark.parametrize("target", ["hf", "native --tp 2", "safetensors"])
def test_gpt_oss_into_any_target(tmp_path, gpt_oss, target, resources):
    coded, floats = gpt_oss
    flags = ["--dtype", "bf16", "--to", *target.split()]
    out = convert(coded, tmp_path / "out", "--verify", *flags, *resources)
    reshard("diff", out, floats)
    if out.is_dir():
        assert file_bytes(out) == file_bytes(convert(coded, tmp_path / "unverified", *flags))


def test_fp8_is_read_back_where_rules_take_stored_tensors_apart(tmp_path, gpt_oss):
    coded, floats = gpt_oss
    out = convert(floats, tmp_path / "out", "--dtype", "fp8", "--verify")
    name = "model.layers.0.self_attn.q_proj.weight"
    assert load(out)[name].tobytes() == quantise(load(floats)[name])[0].tobytes()
    assert_same(load(convert(coded, tmp_path / "direct", "--dtype", "fp8", "--verify")), load(out))


def test_weights_from_masters_are_not_called_a_cast(tmp_path, job):
    for flags, operation in ([], "round"), (["--dtype", "fp16"], "cast"):
        said = report("convert", job, tmp_path / "out", "--to", "hf", "--dry-run", *flags)
        assert [computed["operation"] for computed in said["computed"]] == [operation]


@pytest.mark.parametrize("target", ["hf", "native", "dcp --sharding 2", "safetensors", "hdf5"])
def test_experts_with_partial_blocks_are_carried(tmp_path, target):
    sizes = {"model_type": "qwen3_moe", "num_experts": 2, "moe_intermediate_size": 192}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | sizes))
    reshard("synth", tmp_path / "config.json", tmp_path / "floats", "--to", "hf")
    arrays = load(tmp_path / "floats")
    for name in [name for name in arrays if name.endswith("_proj.weight")]:
        arrays[name] = random_codes(*arrays[name].shape)
        arrays[name + "_scale_inv"] = np.random.default_rng(6).random((2, 2), "f4")
    source = save(tmp_path / "in", arrays, LLAMA | sizes | {"quantization_config": FP8})
    out = convert(source, tmp_path / "out", "--verify", "--to", *target.split())
    assert_same(load(convert(out, tmp_path / "back", "--to", "hf")), arrays)
    assert hub.config_of(tmp_path / "back")["quantization_config"] == FP8


@pytest.mark.parametrize("resources", RESOURCES)
def test_quantising_takes_the_masters(tmp_path, job, resources):
    expected = load(convert(job, tmp_path / "bf16", "--to", "hf"))
    for name, master in load(
        convert(job, tmp_path / "fp32", "--to", "hf", "--dtype", "fp32")
    ).items():
        if "_proj" in name:
            expected[name], expected[name + "_scale_inv"] = quantise(master)
    out = convert(job, tmp_path / "out", "--to", "hf", "--dtype", "fp8", "--verify", *resources)
    assert_same(load(out), expected)
    settings = hub.config_of(out)["quantization_config"]
    assert settings["modules_to_not_convert"] == ["lm_head", "model.embed_tokens"]
    assert report("inspect", out)["quantisation"] == "fp8"


@pytest.mark.parametrize("resources", RESOURCES)
def test_stacks_are_quantised_whole_or_not_at_all(tmp_path, resources):
    random = np.random.default_rng(4)
    shapes = {
        "0.experts.gate_up_proj": (2, 256, 384),
        "0.experts.down_proj": (2, 384, 128),
        "1.experts.gate_up_proj": (2, 128, 384),
        "1.experts.down_proj": (2, 384, 64),
    }
    arrays = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    arrays["0.experts.down_proj"][1, :128] = 0
    source = save(tmp_path / "in", arrays, {"model_type": "hy_v4", "hidden_size": 384})
    out = tmp_path / "out"
    said = report("convert", source, out, "--dtype", "fp8", "--verify", *resources)
    assert "stacked experts in fp8 rightly only on a GPU" in str(said)
    for name in list(shapes)[:2]:
        arrays[name], arrays[name + "_scale_inv"] = quantise(arrays[name])
    assert_same(load(out), arrays)
    assert "1.experts" in hub.config_of(out)["quantization_config"]["modules_to_not_convert"]


@pytest.mark.parametrize(
    "target",
    [
        "paddle --tp 4 --fuse qkv,ffn --memory 200K",
        "megatron --tp 2",
        "dcp --sharding 3",
        "native --tp 8",
        "hdf5",
    ],
)
def test_dequantising_into_any_target(tmp_path, fp8, target):
    config = hub.config_of(fp8)
    del config["quantization_config"]
    expected = save(tmp_path / "expected", dequantise(load(fp8), TYPES["BF16"]), config)
    out = convert(fp8, tmp_path / "out", "--dtype", "bf16", "--verify", "--to", *target.split())
    reshard("diff", out, expected)


@pytest.mark.parametrize(
    "target", ["native --tp 2", "native --tp 2 --sharding 2", "dcp --sharding 3"]
)
def test_fp8_is_cut_between_blocks(tmp_path, fp8, target):
    cut = convert(fp8, tmp_path / "cut", "--verify", "--to", *target.split())
    reshard("diff", cut, fp8)
    assert_same(load(convert(cut, tmp_path / "back", "--to", "hf")), load(fp8))
    floats = convert(cut, tmp_path / "floats", "--to", "hf", "--dtype", "fp32")
    assert_same(load(floats), dequantise(load(fp8), "f4"))


def test_each_rank_has_the_scales_of_its_own_blocks(tmp_path, fp8):
    cut = convert(fp8, tmp_path / "cut", "--to", "native", "--tp", 2)
    name = "model.layers.0.mlp.down_proj.weight_scale_inv"
    ranks = [load(path) for path in sorted(cut.glob("*.safetensors"))]
    parts = [array for rank in ranks for key, array in rank.items() if key.startswith(name)]
    assert np.array_equal(np.concatenate(parts, axis=1), load(fp8)[name])
    message = refusal(fp8, tmp_path / "out", "--to", "native", "--tp", 4)
    assert "inside its fp8 blocks" in message
    assert message.endswith("tp can be 1, 2\n")


def test_fp8_is_carried_when_it_is_asked_for_again(tmp_path, fp8):
    result = report("convert", fp8, tmp_path / "out", "--dtype", "fp8")
    assert result["computed"] == []
    assert_same(load(tmp_path / "out"), load(fp8))


@pytest.mark.parametrize("ending", ["weight", "weight_scale_inv"])
def test_damage_to_any_input_shows(tmp_path, fp8, ending):
    source = convert(fp8, tmp_path / "copy")
    path = source / "model.safetensors"
    content = bytearray(path.read_bytes())
    content[content.index(load(fp8)[f"model.layers.0.mlp.up_proj.{ending}"].tobytes())] ^= 1
    path.write_bytes(content)
    assert "checksum" in refusal(source, tmp_path / "out", "--dtype", "bf16", "--memory", "64K")


def test_a_kept_name_keeps_every_module_that_the_loader_finds_by_it(tmp_path):
    shapes = {
        "text.layers.0.fc1": (128, 128),
        "layers.0.fc1": (100, 128),
        "layers.0.fc2": (128, 128),
    }
    arrays = {f"{name}.weight": np.ones(shape, "f4") for name, shape in shapes.items()}
    source = save(tmp_path / "in", arrays, {"model_type": "opt"})
    out = load(convert(source, tmp_path / "out", "--dtype", "fp8"))
    assert out.keys() - arrays.keys() == {"layers.0.fc2.weight_scale_inv"}


@pytest.mark.parametrize(
    ("config", "name", "cause"),
    [
        ({"model_type": "new"}, "h.0.fc1", 'which layers of model_type "new"'),
        ({"model_type": "llava", "text_config": {"model_type": "new"}}, "h.0.fc1", '"new"'),
        ({"model_type": "openai-gpt"}, "h.0.mlp.c_fc", '"openai-gpt" has none'),
        ({"model_type": "falcon"}, "h.0.self_attention.dense", 'model_type "falcon" has none'),
        ({"model_type": "gptj"}, "h.0.mlp.fc_in", "'h.0.mlp.fc_in.weight' has shape [128, 64]"),
    ],
)
def test_a_model_that_is_not_quantised_is_told_why(tmp_path, config, name, cause):
    source = save(tmp_path / "in", {f"{name}.weight": np.ones((128, 64), "f4")}, config)
    assert cause in refusal(source, tmp_path / "out", "--dtype", "fp8")


@pytest.mark.parametrize("block", [[128, 128], None])
def test_dequantising_keeps_a_stored_tied_head(tmp_path, fp8, block):
    """Without a block size the family is found only after dequantising."""
    arrays = load(fp8)
    arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"]
    settings = FP8 | {"weight_block_size": block}
    config = hub.config_of(fp8) | {"tie_word_embeddings": True, "quantization_config": settings}
    out = convert(save(tmp_path / "in", arrays, config), tmp_path / "out", "--dtype", "bf16")
    assert_same(load(out), dequantise(arrays, TYPES["BF16"]))


@pytest.mark.parametrize("block", [[128, 128], None])
@pytest.mark.parametrize("is_copy", [True, False])
def test_dequantising_keeps_the_embedding_and_head_of_an_mtp_layer(tmp_path, is_copy, block):
    config = LLAMA | {"model_type": "deepseek_v3", "n_routed_experts": 2}
    config |= dict.fromkeys(["q_lora_rank", "kv_lora_rank", "moe_intermediate_size"], 128)
    config |= dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 16)
    config |= {"first_k_dense_replace": 1, "n_shared_experts": 1, "num_nextn_predict_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    reshard("synth", tmp_path / "config.json", tmp_path / "job", "--to", "native")
    arrays = load(convert(tmp_path / "job", tmp_path / "coded", "--to", "hf", "--dtype", "fp8"))
    head = "model.layers.1.shared_head.head.weight"
    arrays[head] = arrays[head] if is_copy else arrays[head][::-1]
    config["quantization_config"] = FP8 | {"weight_block_size": block}
    source = save(tmp_path / "in", arrays, config)
    out = convert(source, tmp_path / "out", "--dtype", "fp32", "--verify")
    assert_same(load(out), dequantise(arrays, "f4"))


def test_a_missing_scale_is_named(tmp_path, fp8, gpt_oss):
    for model, name in [
        (fp8, "model.layers.0.mlp.up_proj.weight_scale_inv"),
        (gpt_oss[0], "model.layers.0.mlp.experts.down_proj_scales"),
    ]:
        arrays = {key: array for key, array in load(model).items() if key != name}
        source = save(tmp_path / model.name, arrays, hub.config_of(model))
        assert f"has no '{name}'" in refusal(source, tmp_path / "out", "--dtype", "bf16")


def test_mxfp4_is_split_only_once_it_is_dequantised(tmp_path, gpt_oss):
    message = refusal(gpt_oss[0], tmp_path / "out", "--to", "native", "--tp", 2)
    assert message.endswith("--dtype bf16 dequantises it\n")


def test_codes_for_other_runtimes_stay_behind(tmp_path, gpt_oss):
    source = save(tmp_path / "in", load(gpt_oss[0]), hub.config_of(gpt_oss[0]))
    (source / "metal").mkdir()
    (source / "metal/model.bin").write_bytes(b"codes")
    assert not (convert(source, tmp_path / "out", "--dtype", "bf16") / "metal").exists()


def test_scales_are_not_reported_as_what_their_codes_are_made_from(tmp_path, job):
    base = convert(job, tmp_path / "base", "--to", "hf")
    said = report("average", base, base, tmp_path / "out", "--dtype", "fp8", "--dry-run")
    counts = {each["operation"]: len(each["tensors"]) for each in said["computed"]}
    assert counts == {"average": len(load(base)), "quantise": 7, "scales": 7}


def test_refusals(tmp_path, job, fp8):
    out = tmp_path / "out"
    assert "--to hf" in refusal(job, out, "--dtype", "fp8")
    assert "--dtype bf16" in refusal(fp8, out, "--to", "paddle")
    name = "model.layers.0.mlp.up_proj.weight"
    arrays = load(fp8) | {name + "_scale_inv": np.ones((3, 2), "f4")}
    source = save(tmp_path / "grid", arrays, hub.config_of(fp8))
    assert "does not fit the blocks" in refusal(source, out, "--dtype", "bf16")
    arrays = load(fp8) | {name + "_scale_inv": np.full((4, 2), 1000, "f4")}
    source = save(tmp_path / "large", arrays, hub.config_of(fp8))
    assert "range of fp16" in refusal(source, out, "--dtype", "fp16")
    arrays = dequantise(load(fp8), "f4")
    arrays[name][5, 5] = np.inf
    source = save(tmp_path / "infinite", arrays, LLAMA)
    assert "infinite" in refusal(source, out, "--dtype", "fp8")
