"""--config and --rules are checked against what the checkpoint itself records."""

import json

import pytest

from support import samples
from support.paddle_files import load
from support.program import convert, refusal, reshard

SINGLE = samples.FOLDER / "llama/single"
FUSED = samples.FOLDER / "llama-fused/tp2"


@pytest.mark.parametrize(
    "change",
    [{"num_attention_heads": 8, "num_key_value_heads": 4}, {"num_key_value_heads": None}],
    ids=str,
)
@pytest.mark.parametrize("to", [None, "native", "hdf5"])
def test_config_that_contradicts_the_checkpoint(tmp_path, to, change):
    source = convert(FUSED, tmp_path / "source", "--to", to) if to else FUSED
    (tmp_path / "c.json").write_text(json.dumps(load(FUSED / "config.json") | change))
    assert "_heads is" in refusal(source, tmp_path / "out", "--config", tmp_path / "c.json")
    assert (
        "_heads is" in reshard("verify", source, "--config", tmp_path / "c.json", status=2).stderr
    )


def test_config_may_change_what_is_no_size(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(load(FUSED / "config.json") | {"eos_token_id": 9}))
    out = convert(FUSED, tmp_path / "out", "--to", "hf", "--config", tmp_path / "c.json")
    assert load(out / "config.json")["eos_token_id"] == 9


@pytest.mark.parametrize(
    "given",
    [
        {"model_type": "llama", "output_dir": "out", "learning_rate": 1e-4},
        {"zero_optimization": {"stage": 2}},
        {"eos_token": "</s>"},
    ],
    ids=str,
)
def test_config_that_is_no_models(tmp_path, given):
    (tmp_path / "c.json").write_text(json.dumps(given))
    message = refusal(SINGLE, tmp_path / "out", "--config", tmp_path / "c.json")
    assert "give the model's config.json" in message


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ('{"extends": "llama",}', "rules.json"),
        ('{"extends": "lama"}', "lama"),
        ('{"extends": "llama", "parameters": {"q": {"shape": ["1 +"]}}}', "1 +"),
        ('{"extends": "llama", "parameters": {"q": {"shape": [3, 5]}}}', "has shape [3, 5]"),
    ],
)
def test_bad_rules_are_no_damage(tmp_path, rules, words):
    (tmp_path / "rules.json").write_text(rules)
    assert words in reshard("verify", FUSED, "--rules", tmp_path / "rules.json", status=2).stderr
