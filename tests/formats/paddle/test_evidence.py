"""What a save's small files and beta powers show decides how it is read."""

import os
import shutil

import numpy as np
import pytest

from support import DATA, logical, samples
from support.paddle_files import NAME_TABLE, editing, load, resume_flags, save
from support.program import convert, refusal, report, reshard

NESTED = DATA / "paddle-flex/nested"


def powers(folder):
    state = load(folder / "optimizer.pdopt")
    found = [value for key, value in state.items() if "beta1_pow" in key]
    return {round(float((v[1] if isinstance(v, tuple) else v)[0]), 5) for v in found}


@pytest.mark.parametrize("via", ["dcp", "deepspeed", "megatron"])
def test_skipped_steps_keep_adams_count(tmp_path, via):
    source = samples.copy("llama/single", tmp_path / "source")
    with editing(source / "trainer_state.json") as state:
        state["global_step"] = 5
    whole = convert(source, tmp_path / "whole.safetensors")
    there = convert(whole, tmp_path / "there", "--to", via)
    assert powers(convert(there, tmp_path / "back", "--to", "paddle")) == {0.729}
    assert load(tmp_path / "back/trainer_state.json")["global_step"] == 5


def test_thawed_parameter_keeps_its_own_count(tmp_path):
    source = samples.copy("llama/single", tmp_path / "source")
    with editing(source / "optimizer.pdopt") as state:
        for number, beta in (1, 0.9), (2, 0.999):
            key = f"embedding_0.w_0_fp32_master_0_beta{number}_pow_acc_0"
            state[key] = (state[key][0], np.array([beta**2], "f4"))
    for name, flags in {"megatron": [], "deepspeed": ["--sharding", 2]}.items():
        message = refusal(source, tmp_path / name, "--to", name, *flags)
        assert "embed_tokens" in message
        assert "--drop step-counts" in message
        convert(source, tmp_path / name, "--to", name, *flags, "--drop", "step-counts")
    there = convert(source, tmp_path / "dcp", "--to", "dcp")
    assert report("inspect", there)["run"]["parameter_steps"] == {"model.embed_tokens.weight": 1}
    assert powers(convert(there, tmp_path / "back", "--to", "paddle")) == {0.81, 0.729}
    assert powers(convert(source, tmp_path / "same")) == {0.81, 0.729}


@pytest.mark.parametrize(
    "sample",
    [
        "paddle-unified/nlp-llama-fused/tp2-sharding2-v2",
        "paddle-unified/llama/sharding2-v2",
        "paddle-flex/llama/tp2-pp2",
    ],
)
def test_save_cut_off_after_its_weights_is_damaged(tmp_path, sample):
    run = tmp_path / "run"
    shutil.copytree(DATA / sample, run / "checkpoint-1")
    later = shutil.ignore_patterns("optimizer*", "master*", "scheduler*", "saved_signal*")
    newest = shutil.copytree(DATA / sample, run / "checkpoint-2", ignore=later)
    if sample.startswith("paddle-flex"):
        shutil.copy(DATA / "paddle-flex/llama/config.json", newest)
    assert "optimizer" in " ".join(report("verify", run, status=1)["faults"])
    assert str(run / "checkpoint-1") in refusal(run, tmp_path / "out", "--to", "paddle")
    convert(newest, tmp_path / "out.safetensors", "--weights-only")


@pytest.mark.parametrize("name", ["training_args.bin", "trainer_state.json", "scheduler.pdparams"])
def test_cut_or_missing_side_file_is_damage(tmp_path, name):
    source = samples.copy("llama/single", tmp_path / "source")
    if name == "training_args.bin":
        os.truncate(source / name, 900)
    else:
        (source / name).unlink()
    assert name in " ".join(report("verify", source, status=1)["faults"])
    assert name in refusal(source, tmp_path / "out")
    convert(source, tmp_path / "out", "--to", "hf")


def test_nested_optimizer_is_no_weight(tmp_path):
    assert "--drop optimizer" in refusal(NESTED, tmp_path / "out", "--dtype", "bf16")
    weights = logical.read(convert(NESTED, tmp_path / "out.safetensors", "--weights-only"))
    assert len(weights) == 14
    assert "7.weight" in weights


def test_nested_optimizer_without_static_names_stays_in_flex(tmp_path):
    source = shutil.copytree(NESTED, tmp_path / "source")
    with editing(source / "0_0.distcp") as data:
        del data[NAME_TABLE]
    assert "--drop optimizer" in refusal(source, tmp_path / "out.safetensors")
    same = convert(source, tmp_path / "same")
    assert b"linear_0.w_0_moment2_0" in (same / "0.metadata").read_bytes()
    reshard("diff", source, same)


def test_unified_job_starts_from_a_save_before_the_first_step(tmp_path):
    source = samples.copy("llama/single", tmp_path / "source")
    scheduler = {"last_epoch": 0, "last_lr": 0.01}
    save(source / "scheduler.pdparams", scheduler)
    save(source / "optimizer.pdopt", {"LR_Scheduler": scheduler, NAME_TABLE: {}})
    save(source / "trainer_state.json", {"global_step": 0})
    flags = resume_flags(report("convert", source, tmp_path / "out", "--to", "paddle-unified"))
    assert "resume_from_checkpoint" not in flags
    assert flags["model_name_or_path"] == str(tmp_path / "out")
    assert flags["continue_training"] == "true"


def test_degree_of_joined_adapters_is_not_guessed(tmp_path):
    source = samples.copy("llama-lora/tp2", tmp_path / "source")
    for file in [*source.glob("optimizer*"), source / "training_args.bin"]:
        file.unlink()
    assert "lora_config.json" in refusal(source, tmp_path / "out", "--weights-only")
    with editing(source / "lora_config.json") as config:
        config["tensor_parallel_degree"] = 2
    assert report("diff", source, samples.FOLDER / "llama-lora/single", "--weights-only")["equal"]
