"""Latent attention, shared experts, the router's bias and MTP, in Megatron's own saves."""

import json

import numpy as np
import pytest

from support import logical
from support.megatron_samples import unpack
from support.program import convert, refusal, report, reshard
from support.torch_files import load_dcp

ITERATION = "iter_0000003"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return unpack("deepseek", tmp_path_factory.mktemp("deepseek"))


def changed(samples, tmp_path, **changes):
    config = json.loads((samples / "deepseek/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    return tmp_path / "config.json"


def tensors(folder):
    return {key: value for key, value in load_dcp(folder).items() if isinstance(value, np.ndarray)}


@pytest.mark.parametrize("sample", ["deepseek/ep2", "deepseek-no-mtp/buckets"])
def test_a_save_holds_the_expected_state_on_any_degrees(samples, tmp_path, sample):
    expected = (samples / sample).with_name("expected.safetensors")
    reshard("diff", samples / sample, expected)
    reshard("diff", convert(samples / sample, tmp_path / "out", "--tp", 2, "--ep", 4), expected)


def test_the_arguments_give_the_config_and_mtp_its_copies(samples, tmp_path):
    export = convert(samples / "deepseek/ep2", tmp_path / "hf", "--to", "hf")
    expected = json.loads((samples / "deepseek/config.json").read_text())
    assert expected.items() <= json.loads((export / "config.json").read_text()).items()
    state = logical.read(export / "model.safetensors")
    for copy, original in ("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head"):
        got = state[f"model.layers.2.{copy}.weight"]
        assert got.tobytes() == state[f"{original}.weight"].tobytes()


def test_an_export_gets_megatrons_keys_and_those_of_transformer_engine(samples, tmp_path):
    export = convert(samples / "deepseek/ep2", tmp_path / "hf", "--to", "hf")
    printed = report("convert", export, tmp_path / "out", "--to", "megatron")["resume_with"]
    assert "--mtp-num-layers 1 " in printed
    assert "--moe-layer-freq '[0,1]' " in printed
    ours, theirs = tensors(tmp_path / "out/release"), tensors(samples / "deepseek/ep2" / ITERATION)
    expected = {key: value for key, value in theirs.items() if "optimizer." not in key}
    for layer in "decoder.layers.0", "decoder.layers.1", "mtp.layers.0.transformer_layer":
        for part in "q", "kv":
            norm = theirs[f"{layer}.self_attention.{part}_layernorm.weight"]
            expected[f"{layer}.self_attention.linear_{part}_up_proj.layer_norm_weight"] = norm
    norm = theirs["decoder.layers.0.pre_mlp_layernorm.weight"]
    expected["decoder.layers.0.mlp.linear_fc1.layer_norm_weight"] = norm
    assert ours.keys() == expected.keys()
    for key, value in expected.items():
        assert ours[key][:53].tobytes() == value[:53].tobytes(), key  # the rest is padding


def test_mtp_that_only_the_config_has_gets_no_flag(samples, tmp_path):
    source, config = samples / "deepseek-no-mtp/buckets", changed(samples, tmp_path)
    export = convert(source, tmp_path / "hf", "--to", "hf", "--config", config)
    printed = report("convert", export, tmp_path / "out", "--to", "megatron")["resume_with"]
    assert "--mtp" not in printed


@pytest.mark.parametrize(
    ("changes", "argument"),
    [
        ({"routed_scaling_factor": 1.0}, "moe_router_topk_scaling_factor"),
        ({"n_group": 2}, "moe_router_num_groups"),
        ({"qk_nope_head_dim": 5, "v_head_dim": 6}, "qk_head_dim"),
        ({"rope_scaling": {"type": "yarn", "factor": 40}}, "rope_type"),
        ({"num_nextn_predict_layers": 0}, "mtp"),
    ],
)
def test_a_config_of_another_model_is_refused(samples, tmp_path, changes, argument):
    flags = "--to", "hf", "--config", changed(samples, tmp_path, **changes)
    assert argument in refusal(samples / "deepseek/ep2", tmp_path / "out", *flags)


@pytest.mark.parametrize("setting", ["norm_topk_prob", "rope_interleave"])
def test_what_megatron_computes_otherwise_is_refused(samples, tmp_path, setting):
    config = changed(samples, tmp_path, **{setting: False})
    assert setting in reshard("synth", config, tmp_path / "o", "--to", "megatron", status=2).stderr


def test_degrees_that_do_not_divide_are_refused_with_those_that_do(samples, tmp_path):
    source = samples / "deepseek/ep2"
    assert "tp can be 1, 2\n" in refusal(source, tmp_path / "out", "--tp", 4)
    assert "ep can be 1, 2, 4\n" in refusal(source, tmp_path / "out", "--ep", 3)
