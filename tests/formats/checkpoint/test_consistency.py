"""What the files themselves show: sizes, masters and steps. And what never blocks the weights."""

import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import llama, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint, editing, load
from support.program import convert, fingerprint, refusal, report, reshard

SINGLE = samples.FOLDER / "llama/single"
FUSED = samples.FOLDER / "llama-fused/tp2"

# ---- --config and --rules ----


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
    reshard("verify", source, "--config", tmp_path / "c.json", status=2)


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
    "rules",
    [
        '{"extends": "llama",}',
        '{"extends": "lama"}',
        '{"extends": "llama", "parameters": {"q": {"shape": ["1 +"]}}}',
        '{"extends": "llama", "parameters": {"q": {"shape": [3, 5]}}}',
    ],
)
def test_bad_rules_are_no_damage(tmp_path, rules):
    (tmp_path / "rules.json").write_text(rules)
    reshard("verify", FUSED, "--rules", tmp_path / "rules.json", status=2)


# ---- Weights and masters. ----

LARGE = Job(layers=1, hidden=768, ffn=1400, tp=2, sharding=2, strategy="v2", plain=True)


@pytest.mark.parametrize("flags", [[], ["--to", "hf"], ["--to", "native"]], ids=str)
def test_weights_of_another_step_are_refused(tmp_path, flags):
    source = samples.copy("llama/sharding2-v2-plain", tmp_path / "source")
    with editing(source / "model_state.pdparams") as weights:
        weights["llama.embed_tokens.weight"][17, 3] ^= 4
    message = refusal(source, tmp_path / "out", *flags)
    assert "embed_tokens" in message
    assert "model_state.pdparams" in message
    convert(source, tmp_path / "out", *flags, "--replicas", "first")


def test_samples_reach_each_tensor_and_file_of_a_larger_model(tmp_path):
    source = llama.write(tmp_path / "source", LARGE)
    convert(source, tmp_path / "good", "--to", "hf")
    path = source / "model_state.tp01.pdparams"
    with editing(path) as weights:
        weights["llama.layers.0.self_attn.k_proj.weight"] ^= 8
    assert path.name in refusal(source, tmp_path / "out", "--to", "hf")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_stochastic_rounding_is_no_damage(tmp_path, dtype):
    job = Job(dtype=dtype, plain=True)
    parameters = llama.coded_parameters(job)
    random = np.random.default_rng(0)
    for parameter in parameters:
        master = parameter.state["master"]
        master[...] = random.normal(size=master.shape) * 10.0 ** random.integers(-8, 2)
        if dtype == "bf16":
            noise = random.integers(1 << 16, size=master.shape, dtype="u4")
            parameter.weight.view("u2")[...] = (master.view("u4") + noise) >> 16
        else:
            nearest = master.astype("f2")
            other = np.nextafter(nearest, np.where(master > nearest, 1e4, -1e4).astype("f2"))
            takes_other = (random.random(master.shape) < 0.3) & (master != nearest)
            parameter.weight[...] = np.where(takes_other, other, nearest)
    source = llama.write(tmp_path / "source", job, parameters)
    reshard("verify", source)
    reshard("diff", convert(source, tmp_path / "native", "--to", "native", "--verify"), source)
    convert(source, tmp_path / "sharded", "--sharding", 2, "--verify")


# ---- Optimizers. ----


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


# ---- Run folders. ----


@pytest.fixture
def run(tmp_path):
    samples.copy("llama-tied/single", tmp_path / "run/checkpoint-9")
    samples.copy("llama/tp2", tmp_path / "run/checkpoint-10")
    return tmp_path / "run"


def test_run_folder_means_its_newest_checkpoint(tmp_path, run):
    assert_same_checkpoint(convert(run, tmp_path / "out", "--tp", 1), SINGLE)


@pytest.mark.parametrize("kept", ["*.pdparams", "rng_state*", "nothing"])
def test_older_step_never_stands_in(tmp_path, run, kept):
    newest = samples.copy("llama/single", run / "checkpoint-11")
    for path in set(newest.iterdir()) - set(newest.glob(kept)) - {newest / "trainer_state.json"}:
        path.unlink()
    assert refusal(run, tmp_path / "out").endswith(f"name it: {run / 'checkpoint-10'}\n")
    assert "checkpoint-11" in " ".join(report("verify", run, status=1)["faults"])


@pytest.mark.parametrize("flags", [[], ["--weights-only"]], ids=str)
@pytest.mark.parametrize("start", [[], ["--to", "hf"]], ids=str)
def test_starting_point_hides_no_later_save(tmp_path, start, flags):
    run = convert(samples.FOLDER / "llama-tied/single", tmp_path / "run", *start)
    samples.copy("llama/single", run / "checkpoint-30")
    expected = convert(SINGLE, tmp_path / "expected", *flags)
    assert fingerprint(convert(run, tmp_path / "out", *flags)) == fingerprint(expected)


# ---- Reports. ----


def test_report_fits_a_terminal_and_its_flags_can_be_pasted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.copy("llama/single", tmp_path / "source")
    command = ["convert", "source", "it's --out", "--tp", 2, "--sharding", 2, "--dry-run"]
    lines = reshard(*command).stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[1] == "Resume with:"
    count = next(n for n, line in enumerate(lines[2:], 1) if not line.endswith("\\"))
    pasted = "\n".join(lines[2 : 2 + count]).replace("\\\n", "")
    assert count > 1
    assert shlex.split(pasted) == shlex.split(report(*command)["resume_with"])
    assert "it's --out" in shlex.split(pasted)


@pytest.mark.parametrize(
    ("name", "tool"),
    [("adapter_model.safetensors", "PEFT"), ("model_world_size_2_rank_0.pt", "verl")],
)
def test_layout_that_is_not_read_is_named_and_is_no_damage(tmp_path, name, tool):
    (tmp_path / name).touch()
    assert f"saved by {tool}" in reshard("verify", tmp_path, status=2).stderr
