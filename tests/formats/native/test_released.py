"""What users stored with a release opens, whole, in this one."""

import pytest

from support import DATA, logical
from support.paddle_files import load
from support.program import convert, report

V1 = DATA / "released" / "v1"


@pytest.mark.parametrize("name", ["native", "state.safetensors", "state.h5"])
def test_version_1(tmp_path, name):
    assert report("verify", V1 / name)["fingerprint"] == "bd52c10409109f6b"
    whole = logical.read(convert(V1 / name, tmp_path / "whole.safetensors"))
    assert logical.facts(whole) == logical.facts(logical.expected("llama-tied"))
    out = convert(V1 / name, tmp_path / "out", "--to", "paddle", "--sharding", 3)
    assert load(out / "trainer_state.json")["global_step"] == 2
    if name != "state.safetensors":
        assert load(out / "tokenizer_config.json") == {"eos_token": "</s>"}
