"""No save of a run folder hides a later one, and --force knows whose files it holds."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import DATA
from support.floats import arrays_of
from support.program import convert, refusal, report, reshard

HF_MODEL = DATA / "huggingface" / "llama"


def save(folder, step=None):
    shutil.copytree(HF_MODEL, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    if step:
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder


def test_weights_without_a_step_are_final_only_if_no_save_followed(tmp_path):
    run = tmp_path / "run"
    save(run / "checkpoint-4", 4)
    save(run)
    assert report("convert", run, tmp_path / "final", "--weights-only")["source"] == str(run)
    for file in run.glob("*.safetensors"):
        os.utime(file, (1e9, 1e9))
    message = refusal(run, tmp_path / "out", "--weights-only")
    assert f"{run}/checkpoint-4" in message
    assert f"{run}/. " in message
    source = report("convert", f"{run}/.", tmp_path / "out", "--weights-only")["source"]
    assert "checkpoint-4" not in source


def trainers_run(run, own, **state):
    """Saves at steps 2, 4 and 6, and without a step the weights of step `own`."""
    for folder, step in [(run / f"checkpoint-{n}", n) for n in (2, 4, 6)] + [(run, own)]:
        weights = min(save(folder).glob("*.safetensors"))
        weights.write_bytes(weights.read_bytes()[:-2] + bytes([step, 0]))
        if folder != run:
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": step} | state))
    return run


BEST = {"best_model_checkpoint": "elsewhere/checkpoint-2"}


@pytest.mark.parametrize(
    ("own", "state", "is_sure"),
    [
        (6, {"max_steps": 6}, True),
        (2, {"max_steps": 6} | BEST, True),
        (2, {"max_steps": 7} | BEST, False),
        (1, {"max_steps": 6, "best_model_checkpoint": "run/checkpoint-1"}, False),
    ],
)
def test_a_target_of_weights_gets_the_final_ones(tmp_path, own, state, is_sure):
    run = trainers_run(tmp_path / "run", own, **state)
    for flags in ["--to", "hf"], ["--weights-only"], ["--like", HF_MODEL]:
        said = report("convert", run, tmp_path / "out", *flags, "--dry-run")
        assert said["source"] == str(run)
        assert ("record no step" not in str(said["actions"])) == is_sure


@pytest.mark.parametrize(
    ("own", "state"),
    [
        (2, {"max_steps": 9}),
        (1, {"max_steps": 9}),
        (1, {"max_steps": 6}),
        (1, {"max_steps": 6} | BEST),
    ],
)
def test_stale_weights_are_known_without_file_times(tmp_path, own, state):
    run = trainers_run(tmp_path / "run", own, **state)
    message = refusal(run, tmp_path / "out", "--weights-only")
    assert f"{run}/checkpoint-6" in message
    assert f"{run}/. " in message


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def extra_files(folder):
    """Those that are not of the model itself."""
    own = {path.name for path in HF_MODEL.iterdir()} | {"model.safetensors", "reshard.json"}
    return {path.name for path in folder.iterdir()} - own


CLUTTER = dict.fromkeys(["train.py", "secrets.yaml", "data/config.json", "README.md"], "{}")


def test_an_export_gets_none_of_a_run_folders_clutter(tmp_path):
    run = trainers_run(tmp_path / "run", 6)
    config = json.loads((run / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.M"}}
    write(run, CLUTTER | {"config.json": json.dumps(config), "own.py": "pass"})
    write(run / "checkpoint-6", {"own.py": "pass"})
    for *command, flag in (
        ("convert", run, "--to=hf"),
        ("convert", run, "--weights-only"),
        ("convert", f"{run}/.", "--to=hf"),
        ("average", run, run / "checkpoint-6", "--to=hf"),
    ):
        reshard(*command, tmp_path / "out", flag)
        assert extra_files(tmp_path / "out") == {"own.py"}
        shutil.rmtree(tmp_path / "out")


def test_a_trainers_final_model_is_told_from_a_published_one(tmp_path):
    model = save(tmp_path / "model")
    write(model, {"secrets.yaml": "a: 1", "README.md": "---\nlicense: mit\n---\n"})
    assert "secrets.yaml" in extra_files(convert(model, tmp_path / "copy", "--to", "hf"))
    write(model, {"training_args.bin": "args"})
    assert extra_files(convert(model, tmp_path / "out", "--to", "hf")) == {"README.md"}


def test_a_save_lends_what_the_final_weights_lack(tmp_path):
    run = trainers_run(tmp_path / "run", 6)
    (run / "config.json").unlink()
    lent = {"tokenizer.json": "{}", "tokenizer_config.json": "{}", "chat_template.jinja": "old"}
    write(run / "checkpoint-6", lent)
    out = convert(run, tmp_path / "out", "--to", "hf")
    assert {name: (out / name).read_text() for name in lent} == lent
    assert json.loads((out / "config.json").read_text())["model_type"] == "llama"

    write(run, {"tokenizer.json": "[]"})
    out = convert(run, tmp_path / "own", "--to", "hf")
    assert extra_files(out) == {"tokenizer.json"}
    assert (out / "tokenizer.json").read_text() == "[]"


@pytest.mark.parametrize(
    ("losses", "seconds_later", "is_resumed"),
    [
        ([3], 0, True),
        ([3], 999, True),
        ([], 0, True),
        ([4], -999, True),
        ([4], 0, False),
        ([], 999, False),
    ],
)
def test_a_shorter_rerun_is_told_from_a_resumed_run(tmp_path, losses, seconds_later, is_resumed):
    run = trainers_run(tmp_path / "run", 2, log_history=[{"loss": 3}, {"loss": 2}])
    log = [{"loss": loss} for loss in losses] + [{"train_runtime": 1}]
    write(run, {"trainer_state.json": json.dumps({"global_step": 2, "log_history": log})})
    os.utime(run / "trainer_state.json", (run.stat().st_mtime + seconds_later,) * 2)
    if is_resumed:
        said = report("convert", run, tmp_path / "out", "--to", "hf", "--dry-run")
        assert said["source"] == str(run / "checkpoint-6")
    else:
        assert "two runs" in refusal(run, tmp_path / "out", "--to", "hf")


def test_no_model_goes_unmentioned(tmp_path):
    run = trainers_run(tmp_path / "run", 6)
    names = ["best_model", "final_model", "final_checkpoint", "merged"]
    for name in names:
        save(run / name)
    for command, takes_save in (
        (["convert", "--to", "hf"], False),
        (["convert", "--to", "dcp"], True),
        (["average", "--last", 2], True),
        (["average", "--drop", "other-weights", HF_MODEL], False),
    ):
        said = report(*command, run, tmp_path / "out", "--dry-run")
        assert all(f"{run}/{name} tells no step" in str(said["actions"]) for name in names)
        assert ("has a model of its own" in str(said)) == takes_save


@pytest.mark.parametrize("name", ["checkpoint-final", "step-4", "tmp-checkpoint-4"])
def test_later_save_under_another_name_is_named(tmp_path, name):
    run = tmp_path / "run"
    save(run / "checkpoint-2", 2)
    save(run / name, 2)
    assert report("inspect", run)["path"] == str(run / "checkpoint-2")
    save(run / name, 4)
    message = refusal(run, tmp_path / "out", "--to", "hf")
    assert name in message
    assert "checkpoint-2" in message


@pytest.mark.parametrize("name", ["checkpoint-2", "step-2", "global_step2", "iter_0000002"])
def test_later_save_beside_any_step_folder_is_named(tmp_path, name):
    run = tmp_path / "run"
    target = {"g": "deepspeed", "i": "megatron"}.get(name[0], "dcp")
    reshard("synth", DATA / "small-llama.json", tmp_path / "save", "--to", target)
    inner = next((tmp_path / "save").glob(f"{name[:4]}*/"), tmp_path / "save")
    shutil.copytree(inner, run / name)
    shutil.copyfile(DATA / "small-llama.json", run / "config.json")
    if target == "megatron":
        (run / "latest_checkpointed_iteration.txt").write_text("2")

    # An export tells no step. It stays out of the run, and the report begins with that.
    save(run / "final")
    average = ["average", run, tmp_path / "mean", "--last", 1, "--dry-run"]
    for command in average, ["convert", run, tmp_path / "out", "--weights-only", "--dry-run"]:
        assert f"{run}/final tells no step" in str(report(*command)["actions"])

    save(run / "best", 5000)
    for command in average, ["inspect", run]:
        assert "best is at step 5000" in " ".join(reshard(*command, status=2).stderr.split())


def test_later_save_is_known_by_its_own_step(tmp_path):
    run = tmp_path / "run"
    save(run / "checkpoint-2", 2)
    reshard("synth", DATA / "small-llama.json", run / "last")
    assert "last is at step 1000" in refusal(run, tmp_path / "out")
    (run / "last").rename(run / "pretrained")
    assert report("inspect", run)["path"] == str(run / "checkpoint-2")


@pytest.mark.parametrize("has_merged_model", [False, True])
def test_a_merge_keeps_the_runs_report_and_finds_its_adapters(tmp_path, has_merged_model):
    run = tmp_path / "run"
    (run / "checkpoint-2").mkdir(parents=True)
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 4,
        "target_modules": ["0.self_attn.q_proj"],
    }
    (run / "checkpoint-2/adapter_config.json").write_text(json.dumps(config))
    rows, columns = arrays_of(HF_MODEL)["model.layers.0.self_attn.q_proj.weight"].shape
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {"A": np.ones((2, columns), "f4"), "B": np.ones((rows, 2), "f4")}
    adapters = {f"{layer}.lora_{name}.weight": factor for name, factor in factors.items()}
    save_file(adapters, run / "checkpoint-2/adapter_model.safetensors")
    save(run / "best_model")
    if has_merged_model:
        for file in save(run).glob("*.safetensors"):
            os.utime(file, (1e9, 1e9))
        shutil.copytree(run / "checkpoint-2", run / "checkpoint-1")
        state = {"global_step": 2, "best_model_checkpoint": "run/checkpoint-1"}
        write(run / "checkpoint-2", {"trainer_state.json": json.dumps(state)})
    for flags in ["--to", "hf", "--base", HF_MODEL], ["--to", "peft"]:
        said = report("convert", run, tmp_path / "out", *flags, "--dry-run")
        assert said["source"] == str(run / "checkpoint-2")
        assert "best_model tells no step" in str(said["actions"])
    if has_merged_model:
        save(run)
        assert f"{run}/checkpoint-1 for the best" in refusal(run, tmp_path / "out", "--to", "peft")


def test_force_replaces_what_the_framework_saved_along(tmp_path):
    trainers = save(tmp_path / "trainers", 2)
    (trainers / "optimizer.pt").write_bytes(b"state")
    reshard("convert", HF_MODEL, trainers, "--force")
    zero = convert(HF_MODEL, tmp_path / "zero", "--to", "deepspeed")
    for name in "reshard.json", "config.json":
        (zero / name).unlink(missing_ok=True)
    (zero / "zero_to_torch.py").write_text("pass")
    reshard("convert", HF_MODEL, zero, "--force")


def test_force_keeps_a_config_that_the_framework_never_saves(tmp_path):
    dcp = convert(HF_MODEL, tmp_path / "dcp", "--to", "dcp")
    (dcp / "reshard.json").unlink()
    shutil.copyfile(HF_MODEL / "config.json", dcp / "config.json")
    assert "config.json" in reshard("convert", HF_MODEL, dcp, "--force", status=2).stderr
