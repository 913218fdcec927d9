"""The built-in families, against the tensors that transformers has for each architecture."""

import pytest

from support import families, hub
from support.program import convert, refusal, report

pytestmark = pytest.mark.every_case

CASES = families.load(families.STORED)


def case_of(prefix):
    return next(case for name, case in CASES.items() if name.startswith(prefix))


def save(folder, case, **changes):
    tensors = families.random_tensors(case["saved"])
    return hub.save(folder / "saved", tensors, case["config"] | changes)


@pytest.mark.parametrize("name", CASES)
def test_saved_files_change_their_degrees(tmp_path, name):
    families.check_round_trip(CASES[name], tmp_path, *families.degrees_of(CASES[name]))


@pytest.mark.parametrize("name", CASES)
def test_order_and_axes_are_those_of_transformers(tmp_path, name):
    families.check_model_in_memory(CASES[name], tmp_path)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    source = save(tmp_path, case_of("deepseek_v3-0"), model_type="kimi_k2")
    assert report("inspect", source)["family"] == "kimi_k2"
    convert(source, tmp_path / "native", "--to", "native", "--tp", 2, "--ep", 2)


@pytest.mark.parametrize("model_type", ["deepseek_v4", "nemotron_h", "phi3", "qwen3_5_moe"])
def test_a_refusal_gives_the_degrees_that_work(tmp_path, model_type):
    source = save(tmp_path, case_of(f"{model_type}-0"))
    assert "tp can be 1, 2" in refusal(source, tmp_path / "out", "--to", "native", "--tp", 4)


def test_a_config_that_disagrees_is_refused(tmp_path):
    source = save(tmp_path, case_of("deepseek_v32-0"), index_n_heads=4)
    message = refusal(source, tmp_path / "out", "--to", "native")
    assert "has shape [3, 24], but the model's config gives [4, 24]" in message


def renamed(case, *changes):
    saved = case["saved"]
    for old, new in changes:
        saved = {("^" + name).replace(old, new).lstrip("^"): t for name, t in saved.items()}
    assert saved != case["saved"]
    return case | {"saved": saved}


@pytest.mark.parametrize(
    ("prefix", "changes"),
    [
        ("qwen3_5_text-0", [("^model.", "model.language_model.")]),
        ("kimi_linear-0", [("layers.0.block_sparse_moe.", "layers.0.mlp.")]),
        (
            "deepseek_v4-0",
            [
                ("^model.", ""),
                ("^embed_tokens.", "embed."),
                ("^hc_head.hc_", "hc_head_"),
                (".attn.norm.", ".attn.kv_norm."),
            ],
        ),
    ],
)
def test_other_names_that_transformers_loads(tmp_path, prefix, changes):
    case = renamed(case_of(prefix), *changes)
    families.check_round_trip(case, tmp_path, *families.degrees_of(case))


def test_experts_of_qwen3_vl_as_transformers_4_stacks_them(tmp_path):
    case = case_of("qwen3_vl_moe-0")
    saved = {
        name: [*tensor[:2], tensor[3], tensor[2]] if ".experts." in name else tensor
        for name, tensor in case["saved"].items()
    }
    families.check_round_trip(case | {"saved": saved}, tmp_path, *families.degrees_of(case))


def as_base_model(case):
    return case | {"config": case["config"] | {"architectures": ["LlamaModel"]}}


def test_a_base_model_changes_its_degrees(tmp_path):
    case = renamed(as_base_model(case_of("llama-0")), ("^model.", ""))
    del case["saved"]["lm_head.weight"]
    families.check_round_trip(case, tmp_path, "--tp", 2, "--pp", 2)
    assert "without a head" in refusal(tmp_path / "native", tmp_path / "out", "--to", "megatron")


def test_the_tensors_outrank_a_config_that_names_a_base_model(tmp_path):
    source = save(tmp_path, as_base_model(case_of("llama-0")))
    convert(source, tmp_path / "out", "--to", "megatron", "--tp", 2)


def test_tensors_without_rules_are_carried_but_not_cut(tmp_path):
    case = case_of("qwen4_moe_text-0")
    saved = case["saved"] | {"model.layers.1.extra.weight": ["F32", 96, 24]}
    families.check_round_trip(case | {"saved": saved}, tmp_path)
    message = refusal(tmp_path / "saved", tmp_path / "out", "--to", "native", "--tp", 2)
    assert "no rule says how to split" in message


def test_k_and_v_that_a_gemma4_layer_never_reads_are_left_out(tmp_path):
    case = case_of("gemma4-1")
    tensors = families.random_tensors(case["saved"])
    stem = "model.language_model.layers.{}.self_attn.k_proj.weight"
    stale = {stem.format(2): tensors[stem.format(0)]}
    source = hub.save(tmp_path / "saved", tensors | stale, case["config"])
    native = convert(source, tmp_path / "native", "--to", "native", "--tp", 2)
    assert hub.stored_of(convert(native, tmp_path / "back", "--to", "hf")) == tensors


def test_gemma4_keeps_the_keys_and_values_that_it_never_reads(tmp_path):
    case = next(
        case
        for name, case in CASES.items()
        if name.startswith("gemma4_text") and case["config"].get("num_kv_shared_layers")
    )
    last = case["config"]["num_hidden_layers"] - 1
    unused = {
        f"model.layers.{last}.self_attn.{name}.weight": ("F32", 8, 4)
        for name in ("k_proj", "v_proj", "k_norm")
    }
    assert not unused.keys() & case["saved"].keys()
    source = save(tmp_path, case | {"saved": case["saved"] | unused})
    same = convert(source, tmp_path / "same", "--max-shard-size", "20KB", "--verify")
    assert hub.stored_of(same) == hub.stored_of(source)
    cast = hub.stored_of(convert(source, tmp_path / "cast", "--to", "hf", "--dtype", "bf16"))
    assert {cast[name][0] for name in unused} == {"BF16"}
    bare = convert(source, tmp_path / "bare", "--drop", "extra-tensors")
    assert hub.stored_of(bare).keys() == case["saved"].keys()
    convert(source, tmp_path / "native", "--to", "native", *families.degrees_of(case))
