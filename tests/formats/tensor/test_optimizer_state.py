"""When an optimizer's state is whole, and where its settings come from."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import samples
from support.program import convert, refusal, report, reshard

SINGLE = samples.FOLDER / "llama/single"


def test_muon_beside_adam_is_whole(tmp_path):
    ones = np.ones((2, 2), "f4")
    keys = ["a", "a/moment1", "a/moment2", "b", "b/momentum_buffer"]
    save_file(dict.fromkeys(keys, ones), tmp_path / "whole.safetensors")
    reshard("verify", tmp_path / "whole.safetensors")
    save_file(dict.fromkeys([*keys, "c", "c/moment1"], ones), tmp_path / "cut.safetensors")
    assert "moment2 of 'c'" in report("verify", tmp_path / "cut.safetensors", status=1)["faults"][0]


@pytest.mark.parametrize("is_ours", [False, True])
def test_damaged_optimizer_blocks_only_itself(tmp_path, is_ours):
    source = tmp_path / "source"
    convert(SINGLE, source, "--plain") if is_ours else samples.copy("llama/single", source)
    (source / "optimizer.pdopt").write_bytes((source / "optimizer.pdopt").read_bytes()[:999])
    [state] = report("inspect", source)["other_state"]
    assert "damaged" in state["what"]
    reshard("verify", source, status=1)
    assert "optimizer.pdopt" in refusal(source, tmp_path / "out")
    for name, flags in {"hf": ["--to", "hf"], "bare": ["--drop", "optimizer"]}.items():
        reshard("diff", convert(source, tmp_path / name, *flags), SINGLE, "--weights-only")
        assert not list((tmp_path / name).glob("*.pdopt"))


def test_settings_fill_in_but_never_replace(tmp_path):
    ones = np.ones((2, 2), "f4")
    save_file(dict.fromkeys(["a", "a/moment1", "a/moment2"], ones), tmp_path / "a.safetensors")
    settings = ["--settings", "beta2=0.95,weight_decay=0.1"]
    out = convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", *settings)
    assert report("inspect", out)["run"] == {"beta2": 0.95, "weight_decay": 0.1}
    assert "saved with 0.95" in refusal(out, tmp_path / "c", "--settings", "beta2=0.9")
    for bad in "beta2=1", "beta3=0.5", "lr=", "lr=1e-4,", "lr=nan", "fused=maybe":
        assert "--settings" in refusal(out, tmp_path / "c", "--settings", bad)
