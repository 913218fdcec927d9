"""Paddle's rarer saves: a script's own files, fused buffers, other optimizers and adapters."""

import pickle
import re
import shutil

import numpy as np
import pytest

from support import DATA, logical, structured
from support.paddle_files import NAME_TABLE, assert_same_facts, editing, leaves, load, save
from support.program import convert, refusal, report, reshard

VARIANTS = DATA / "paddle-variants"
SCRIPTS = ["plain-adam", "plain-nested", "plain-protocol2"]
TRAINERS = [
    "adamw-mini",
    "flex-ema",
    "formers-sharding-io",
    "stage1-tensor-fusion",
    "unified-ignore-merge",
    "unified-lora",
]


def sample(name):
    return VARIANTS / name / "checkpoint"


def expected(name):
    state = logical.read(VARIANTS / name / "expected.safetensors")
    if name == "unified-lora":
        renamed = {re.sub(r"(lora_.)", r"\1.weight", key): a.T for key, a in state.items()}
        return logical.facts({key.replace("llama.", ""): a for key, a in renamed.items()})
    return logical.facts(state) if name in SCRIPTS else structured.logical_facts(state)


def exported(source, folder):
    return logical.facts(logical.read(convert(source, folder / "whole.safetensors", "--force")))


def pickled(folder):
    return dict(leaves({path.name: load(path) for path in folder.glob("*.pd*")}, ()))


@pytest.mark.parametrize("name", SCRIPTS + TRAINERS)
def test_whole_state_is_read_and_written(tmp_path, name):
    for source in sample(name), convert(sample(name), tmp_path / "same"):
        found = exported(source, tmp_path)
        if name == "formers-sharding-io":  # its dump has no beta powers
            found = {key: fact for key, fact in found.items() if not key.endswith("_pow")}
        assert_same_facts(found, expected(name))


@pytest.mark.parametrize("name", [*SCRIPTS, "adamw-mini"])
def test_same_job_gets_its_own_files(tmp_path, name):
    assert_same_facts(pickled(convert(sample(name), tmp_path / "out")), pickled(sample(name)))


def test_nested_save_comes_back_from_our_own_format(tmp_path):
    native = convert(sample("plain-nested"), tmp_path / "native", "--to", "native")
    back = convert(native, tmp_path / "back", "--to", "paddle")
    assert_same_facts(pickled(back), pickled(sample("plain-nested")))
    assert "--drop client-state" in refusal(back, tmp_path / "out", "--sharding", 2)


def test_one_of_several_saves_is_named_by_its_file(tmp_path):
    for epoch in "0", "final":
        for suffix in ".pdparams", ".pdopt":
            shutil.copy(sample("plain-adam") / f"model{suffix}", tmp_path / f"{epoch}{suffix}")
    (tmp_path / "0.pdopt").write_bytes(b"damaged")
    assert "holds 2 saves" in refusal(tmp_path, tmp_path.with_suffix(".out"))
    assert_same_facts(exported(tmp_path / "final.pdparams", tmp_path), expected("plain-adam"))


def test_optimizer_nested_in_a_distributed_save(tmp_path):
    def arrays(folder):
        return logical.facts({key: a for key, a, _ in structured.read_distributed(folder)})

    source = DATA / "paddle-flex/nested"
    same = convert(source, tmp_path / "same")
    assert_same_facts(arrays(same), arrays(source))
    for each in (
        source,
        same,
        convert(source, tmp_path / "ranks", "--to", "paddle", "--sharding", 3),
    ):
        assert_same_facts(exported(each, tmp_path), expected("plain-adam"))


@pytest.mark.parametrize("protocol", [2, 3])
def test_old_protocols_with_long_and_sliced_tensors(tmp_path, protocol):
    random = np.random.default_rng(0)
    state = {name: random.random(shape, "f4") for name, shape in [("a", (301, 203)), ("b", (1,))]}
    state |= {"ascii": np.array([0x4142], "u2"), "empty": np.zeros((0, 3), "f4")}
    big = random.random((150, 111), "f4")
    slices = {f"big@@.{i}": part for i, part in enumerate(np.array_split(big.ravel(), 3))}
    listed = {"UnpackBigParamInfor@@": {"big": {"OriginShape": big.shape, "slices": list(slices)}}}
    path = tmp_path / "net.pdparams"
    content = pickle.dumps(state | slices | listed, protocol)
    path.write_bytes(content)
    assert_same_facts(exported(path, tmp_path), logical.facts(state | {"big": big}))
    if protocol == 2:
        at = content.index(b"\xc3", 5000)
        path.write_bytes(content[:at] + b"\xe0" + content[at + 1 :])
        assert f"damaged at byte {at}" in refusal(path, tmp_path / "out")


def test_fused_buffers_on_another_degree_become_parameters(tmp_path):
    result = report("convert", sample("stage1-tensor-fusion"), tmp_path / "out", "--sharding", 3)
    assert any("take enable_stage1_tensor_fusion" in line for line in result["actions"])
    assert_same_facts(exported(tmp_path / "out", tmp_path), expected("stage1-tensor-fusion"))


def test_fused_buffers_in_another_order_are_refused(tmp_path):
    source = shutil.copytree(sample("stage1-tensor-fusion"), tmp_path / "source")
    with editing(source / "optimizer.shard01.pdopt") as state:
        ((key, (name, array)),) = state["master_weights"].items()
        state["master_weights"][key] = name, np.roll(array, 256)
    assert "usual order" in refusal(source, tmp_path / "out")


def test_missing_unmerged_rank_is_damage(tmp_path):
    without = shutil.ignore_patterns("*.shard01.*")
    source = shutil.copytree(sample("unified-ignore-merge"), tmp_path / "source", ignore=without)
    assert "shard01.safetensors" in refusal(source, tmp_path / "out")


@pytest.mark.parametrize(
    "flags", ["--tp 2", "--sharding 2 --strategy v2", "--to dcp", "--to paddle-unified --tp 2"]
)
def test_adamw_mini_is_never_cut(tmp_path, flags):
    assert "--drop optimizer" in refusal(sample("adamw-mini"), tmp_path / "out", *flags.split())


def test_quantised_moments_are_carried_or_refused(tmp_path):
    source = sample("unified-quant-o1")
    exact = {
        key: fact
        for key, fact in expected("unified-quant-o1").items()
        if "/moment" not in key and "_pow" not in key
    }
    assert_same_facts(exported(source, tmp_path), exact)
    same = convert(source, tmp_path / "same")
    for path in source.glob("optimizer*"):
        assert (same / path.name).read_bytes() == path.read_bytes()
    assert "--drop quantised-moments" in refusal(source, tmp_path / "out", "--to", "paddle")
    out = convert(source, tmp_path / "out", "--to", "paddle", "--drop", "quantised-moments")
    assert_same_facts(exported(out, tmp_path), exact)


@pytest.mark.parametrize("name", ["unified-quant-o1", *TRAINERS[:-1]])
def test_weights_are_exported(tmp_path, name):
    reshard("verify", sample(name))
    out = convert(sample(name), tmp_path / "out.safetensors", "--weights-only")
    weights = {key: fact for key, fact in expected(name).items() if "/" not in key}
    assert_same_facts(structured.exported_facts(out), weights)


def test_added_rows_are_no_padding(tmp_path):
    state = load(sample("adamw-mini") / "model_state.pdparams")
    state["llama.embed_tokens.weight"] = np.ones((128, 16), "u2")
    state["lm_head.weight"] = np.ones((16, 128), "u2")
    del state[NAME_TABLE]
    source = tmp_path / "source"
    source.mkdir()
    save(source / "model_state.pdparams", state)
    config = shutil.copy(sample("adamw-mini") / "config.json", source)
    for flags, rows in ([], 128), (["--config", config], 12):
        out = convert(source, tmp_path / f"{rows}", "--to", "hf", *flags)
        assert logical.read(out / "model.safetensors")["lm_head.weight"].shape == (rows, 16)
