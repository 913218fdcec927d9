"""What transformers' classes need of a model that has no family."""

import struct
import zipfile

import pytest

from support import hub
from support.program import convert, refusal

LLAMA = hub.stored_of(hub.FOLDER / "llama")
CONFIG = hub.config_of(hub.FOLDER / "llama")
# Helium has Llama's tensors, and no family.
HELIUM = CONFIG | {"model_type": "helium", "architectures": ["HeliumForCausalLM"]}
BERT = {
    "embeddings.word_embeddings.weight": hub.filled("F32", 6, 4),
    "encoder.layer.0.output.dense.weight": hub.filled("F32", 4, 8),
}
TO_HF = ["--to", "hf"]


@pytest.fixture
def state(tmp_path):
    return lambda tensors, config: hub.save(tmp_path / "job", tensors, config, "state.safetensors")


def bert(name, **changes):
    sizes = {"vocab_size": 6, "intermediate_size": 8}
    return {"model_type": "bert", "architectures": [name]} | sizes | changes


@pytest.mark.parametrize("wrapper", ["net.", "net.body.", "encoder."])
def test_any_wrapper_comes_off(state, tmp_path, wrapper):
    source = state({wrapper + name: tensor for name, tensor in BERT.items()}, bert("BertModel"))
    assert hub.stored_of(convert(source, tmp_path / "hf", *TO_HF)) == BERT


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (bert("BertModel", vocab_size=5), "vocab_size"),
        (bert("BertModel", intermediate_size=16), "intermediate_size"),
        (bert("BertForMaskedLM"), "'cls'"),
    ],
)
def test_config_of_another_model_is_refused(state, tmp_path, config, reason):
    assert reason in refusal(state(BERT, config), tmp_path / "hf", *TO_HF)


def test_misnamed_tensor_is_refused(state, tmp_path):
    tensors = {name.replace("1.mlp.up_proj", "1.mlp.up_prj"): t for name, t in LLAMA.items()}
    assert "'up_prj'" in refusal(state(tensors, HELIUM), tmp_path / "hf", *TO_HF)


def test_module_that_the_class_lacks_is_a_loss(state, tmp_path):
    source = state(LLAMA | {"value_head.weight": hub.filled("BF16", 1, 16)}, HELIUM)
    assert "--drop extra-tensors" in refusal(source, tmp_path / "hf", *TO_HF)
    out = convert(source, tmp_path / "hf", *TO_HF, "--drop", "extra-tensors")
    assert hub.stored_of(out) == LLAMA


@pytest.mark.parametrize(
    ("model_type", "name", "dtype", "is_kept"),
    [
        ("t5", "encoder.block.0.layer.1.DenseReluDense.wo.weight", "fp16", True),
        ("t5", "encoder.block.0.layer.1.DenseReluDense.wo.weight", "bf16", False),
        ("t5", "encoder.block.0.layer.1.DenseReluDense.wi.weight", "fp16", False),
        ("rwkv", "rwkv.blocks.0.attention.time_decay", "fp16", True),
        ("helium", "model.layers.0.self_attn.k_scale", "bf16", True),
    ],
)
def test_dtype_keeps_what_the_class_keeps_in_fp32(tmp_path, model_type, name, dtype, is_kept):
    tensors = {name: ("F32", [1], struct.pack("<f", 0.1))}
    source = hub.save(tmp_path / "source", tensors, {"model_type": model_type})
    stored = hub.stored_of(convert(source, tmp_path / "out", "--dtype", dtype))
    assert (stored[name][0] == "F32") == is_kept


def test_overflow_is_refused_without_a_config(state, tmp_path):
    source = state({"w": ("F32", [1], struct.pack("<f", 1e6))}, None)
    assert "infinite" in refusal(source, tmp_path / "out.safetensors", "--dtype", "fp16")


def test_model_that_is_quantised_as_it_runs_keeps_its_config(state, tmp_path):
    settings = {"quant_method": "bitnet", "quantization_mode": "online"}
    out = convert(state(LLAMA, CONFIG | {"quantization_config": settings}), tmp_path / "hf", *TO_HF)
    assert hub.stored_of(out) == LLAMA
    assert hub.config_of(out)["quantization_config"] == settings


def test_gpt2_keeps_its_cross_attention(state, tmp_path):
    tensors, config = hub.stored_of(hub.FOLDER / "gpt2"), hub.config_of(hub.FOLDER / "gpt2")
    width = config["n_embd"]
    shapes = {"ln_cross_attn": [width], "crossattention.c_attn": [width, 2 * width]}
    shapes |= {f"crossattention.{name}": [width, width] for name in ("q_attn", "c_proj")}
    for layer in range(config["n_layer"]):
        for name, shape in shapes.items():
            tensors[f"transformer.h.{layer}.{name}.weight"] = hub.filled("F32", *shape)
            tensors[f"transformer.h.{layer}.{name}.bias"] = hub.filled("F32", shape[-1])
    source = state(tensors, config | {"add_cross_attention": True})
    assert hub.stored_of(convert(source, tmp_path / "hf", *TO_HF)) == tensors


@pytest.mark.parametrize("size", [0, 500])
def test_trainer_that_was_killed_while_saving(tmp_path, size):
    source = hub.save(tmp_path / "source", LLAMA, CONFIG)
    with zipfile.ZipFile(source / "optimizer.pt", "w") as archive:
        archive.writestr("optimizer/data.pkl", bytes(1000))
    convert(source, tmp_path / "whole")
    with (source / "optimizer.pt").open("r+b") as file:
        file.truncate(size)
    assert "optimizer.pt" in refusal(source, tmp_path / "out")
    assert hub.stored_of(convert(source, tmp_path / "out", "--weights-only")) == LLAMA
