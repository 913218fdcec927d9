"""Latent attention, shared experts, the router's bias and MTP, in Megatron's own saves."""

import json

import numpy as np
import pytest

from support import hub, logical
from support.megatron_samples import unpack
from support.program import convert, refusal, report, reshard
from support.torch_files import load, load_dcp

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


def expert_groups(folder):
    """Whether each group of the experts' own optimizer decays, or None if they have none."""
    [common] = folder.glob("iter_*/common.pt")
    chain = load(common.read_bytes())["optimizer"]
    return [g["wd_mult"] for g in chain[1]["optimizer"]["param_groups"]] if 1 in chain else None


def test_whole_experts_have_their_own_optimizer_under_tp(tmp_path):
    """As Core 0.21 builds it; an interop test has it load these."""
    config = tmp_path / "config.json"
    config.write_text(json.dumps(hub.DENSE | {"model_type": "gpt_oss", "num_local_experts": 2}))
    written = report("synth", config, tmp_path / "tp2", "--to", "megatron", "--tp", 2)
    assert "--expert-tensor-parallel-size 1 " in written["resume_with"]
    assert expert_groups(tmp_path / "tp2") == [1, 0]
    single = convert(tmp_path / "tp2", tmp_path / "tp1", "--tp", 1)
    assert expert_groups(single) is None
    for flag in "--tp", "--ep":  # the biases need a group without weight decay
        assert expert_groups(convert(single, tmp_path / flag[2:], flag, 2)) == [1, 0]


def test_rows_that_gemma4_never_reads_are_zero(tmp_path):
    """Layers 2 and 3 share the k and v of layers 0 and 1, and in layer 1 v is k."""
    kinds = ["sliding_attention", "full_attention"] * 2
    sizes = {"num_hidden_layers": 4, "head_dim": 4, "global_head_dim": 4, "layer_types": kinds}
    sharing = {"num_kv_shared_layers": 2, "attention_k_eq_v": True, "model_type": "gemma4_text"}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size_per_layer_input": 0}
    config = tmp_path / "config.json"
    config.write_text(json.dumps(hub.DENSE | sizes | sharing | {"tie_word_embeddings": True}))
    reshard("synth", config, tmp_path / "made", "--to", "native")
    out = convert(tmp_path / "made", tmp_path / "out", "--to", "megatron", "--tp", 2, "--verify")
    stored = tensors(next(out.glob("iter_*")))
    for slot in "", "optimizer.state.param.", "optimizer.state.exp_avg_sq.":
        for kind, used in ("sliding", [4, 2]), ("global", [3, 2]):
            stem = f"{slot}decoder.layers.self_attention_{kind}."
            heads = stored[stem + "linear_qkv.weight"].reshape(2, 2, 4, -1)  # q, q, k, v by group
            expected = [[[head < count for head in range(4)]] * 2 for count in used]
            assert heads.astype(bool).any(-1).tolist() == expected
            assert stored[stem + "k_layernorm.weight"].astype(bool).any(-1).tolist() == [
                True,
                False,
            ]
    reshard("diff", tmp_path / "made", convert(out, tmp_path / "again", "--tp", 1))
