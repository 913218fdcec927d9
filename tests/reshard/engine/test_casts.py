"""--dtype casts every weight that may be cast, and nothing that must stay as it is."""

import numpy as np
import pytest

from support import hub
from support.program import convert, refusal, report, reshard

LLAMA = hub.stored_of(hub.FOLDER / "llama")
CONFIG = hub.config_of(hub.FOLDER / "llama")
LAYER = "model.layers.0.mlp.down_proj."
WEIGHT = LAYER + "weight"
OTHERS = {name: tensor for name, tensor in LLAMA.items() if name != WEIGHT}
QUANTISED = {
    "fp8": {"weight": hub.filled("F8_E4M3", 16, 12), "weight_scale_inv": hub.filled("F32", 1, 1)},
    "mxfp8": {"weight": hub.filled("F8_E4M3FNUZ", 16, 12), "scale": hub.filled("F8_E8M0", 16, 1)},
    "gptq": {"qweight": hub.filled("I32", 2, 16), "scales": hub.filled("F16", 1, 16)},
    "bitsandbytes": {"weight": hub.filled("U8", 96, 1), "weight.absmax": hub.filled("F32", 3)},
    "int8": {"weight": hub.filled("I8", 16, 12), "SCB": hub.filled("F32", 16)},
    "mxfp4": {"up_proj_blocks": hub.filled("U8", 16, 6), "up_proj_scales": hub.filled("U8", 16)},
}


def quantised(method):
    return OTHERS | {LAYER + name: tensor for name, tensor in QUANTISED[method].items()}


def config_for(method):
    return CONFIG | {"quantization_config": {"quant_method": method}}


def types_of(folder):
    return {name: dtype for name, (dtype, _, _) in hub.stored_of(folder).items()}


@pytest.mark.parametrize("method", QUANTISED)
def test_quantised_model_is_carried_but_not_cast(tmp_path, method):
    folder = hub.save(tmp_path / "model", quantised(method), config_for(method))
    for source in folder, folder / "model.safetensors":
        out = convert(source, tmp_path / "out", "--to", "hf", "--force")
        assert hub.stored_of(out) == quantised(method)
        assert hub.config_of(out).items() >= config_for(method).items()
        if method not in ("fp8", "mxfp4"):
            assert method in refusal(source, tmp_path / "b", "--to", "hf", "--dtype", "bf16")
        assert "quantised" in refusal(source, tmp_path / "b", "--to", "paddle")


@pytest.mark.parametrize("via", ["native", "hdf5", "dcp"])
def test_types_that_are_never_computed_with_are_carried(tmp_path, via):
    types = ["F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E4M3", "F32", "U8"]
    tensors = {dtype.lower(): hub.filled(dtype, 3, 4) for dtype in types}
    kept = convert(hub.save(tmp_path / "model", tensors, None), tmp_path / "kept", "--to", via)
    assert hub.stored_in(convert(kept, tmp_path / "back.safetensors")) == tensors


@pytest.mark.parametrize("config", [CONFIG, None], ids=["plain config", "no config"])
@pytest.mark.parametrize("method", QUANTISED)
def test_tensors_alone_show_quantisation(tmp_path, method, config):
    source = hub.save(tmp_path / "model", quantised(method), config, "state.safetensors")
    assert LAYER in refusal(source, tmp_path / "out.safetensors", "--dtype", "fp16")
    assert "--config" in refusal(source, tmp_path / "out", "--to", "hf")


def test_rules_keep_a_router_in_fp32(tmp_path):
    config = hub.FOLDER / "ernie4_5_moe" / "config.json"
    reshard("synth", config, tmp_path / "wide", "--to", "hf", "--dtype", "fp32")
    result = report("convert", tmp_path / "wide", tmp_path / "out", "--dtype", "bf16")
    wide = [name for name, dtype in types_of(tmp_path / "out").items() if dtype != "BF16"]
    assert sorted(name.rpartition(".mlp.")[2] for name in wide) == [
        "gate.weight",
        "moe_statics.e_score_correction_bias",
    ]
    before, after = hub.stored_of(tmp_path / "wide"), hub.stored_of(tmp_path / "out")
    assert all(after[name] == before[name] for name in wide)
    assert "2 tensor(s) that the model keeps in fp32" in "\n".join(result["notes"])


@pytest.mark.parametrize(("main", "odd_one"), [("BF16", "F32"), ("F32", "F16")])
def test_names_and_the_source_keep_fp32_without_rules(tmp_path, main, odd_one):
    fixed = {name: hub.filled("F32", 4) for name in ("mixer.A_log", "rotary.inv_freq")}
    fixed["steps"] = hub.filled("I64", 1)
    tensors = fixed | {"w": hub.filled(main, 8, 8), "gain": hub.filled("F32", 4)}
    out = convert(hub.save(tmp_path / "model", tensors, None), tmp_path / "out", "--dtype", "fp16")
    assert hub.stored_of(out).items() >= fixed.items()
    assert (types_of(out)["w"], types_of(out)["gain"]) == ("F16", odd_one)


@pytest.mark.parametrize(("dtype", "kind"), [("fp32", "<f4"), ("fp16", "<f2")])
@pytest.mark.parametrize("via", ["hf", "paddle", "hdf5"])
def test_float64_is_cast(tmp_path, via, dtype, kind):
    random = np.random.default_rng(0)
    arrays = {name: random.normal(size=shape) for name, (_, shape, _) in LLAMA.items()}
    tensors = {name: ("F64", array.shape, array.tobytes()) for name, array in arrays.items()}
    source = hub.save(tmp_path / "model", tensors, CONFIG)
    cast = convert(source, tmp_path / "cast", "--to", via, "--dtype", dtype)
    ours = hub.stored_of(convert(cast, tmp_path / "out", "--to", "hf"))
    expected = {name: array.astype("f4").astype(kind).tobytes() for name, array in arrays.items()}
    assert {name: data for name, (_, _, data) in ours.items()} == expected


@pytest.mark.parametrize("to", ["hf", "paddle", "hdf5"])
def test_finite_weight_never_becomes_infinite(tmp_path, to):
    def model(value):
        weight = np.zeros((16, 12), "<f4")
        weight[7, 5] = value
        tensors = OTHERS | {WEIGHT: ("F32", [16, 12], weight.tobytes())}
        return hub.save(tmp_path / "model", tensors, CONFIG)

    flags = ["--to", to, "--dtype", "fp16"]
    result = reshard("convert", model(-65520), tmp_path / "out", *flags, status=2)
    assert "down_proj.weight' has values beyond the range of fp16" in result.stderr
    assert not (tmp_path / "out").exists()
    for value in 65519, np.inf:
        convert(model(value), tmp_path / "out", *flags, "--force")
