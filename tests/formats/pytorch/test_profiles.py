"""The Trainer's, Lightning's and one-file layouts are read, kept, and made from each other."""

import json
import pickle
import shutil
import zipfile

import pytest
from safetensors.numpy import load_file, save_file

from support.program import convert, refusal, report
from support.tool_saves import FOLDER, SAVES, expected, whole_state
from support.torch_files import load, plain

PLAIN = SAVES["trainer-plain"]
TWO_LAYERS = [name for name in SAVES if name not in ("lightning-modelparallel", "torch-onefile")]


def said(source, target, *flags):
    return " ".join(refusal(source, target, *flags).split())


@pytest.mark.parametrize("name", SAVES)
def test_a_tool_gets_its_own_layout_back(tmp_path, name):
    whole_state(SAVES[name], name, tmp_path / "source.safetensors")
    result = report("convert", SAVES[name], tmp_path / "out", "--sharding", 3, "--verify")
    whole_state(tmp_path / "out", name, tmp_path / "out.safetensors")
    call = {"trainer": "trainer.train(", "lightning": "trainer.fit(", "torch": "torch.load("}
    assert call[name.split("-")[0]] in json.dumps(result)
    assert result["dropped"] == []


@pytest.mark.parametrize("through_ours", [False, True])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("trainer-plain", "optimizer.pt"),
        ("trainer-fsdp2-full", "optimizer.bin"),
        ("lightning-modelparallel", "meta.pt"),
        ("lightning-ckpt", ""),
        ("torch-onefile", ""),
    ],
)
def test_every_entry_comes_through(tmp_path, name, file, through_ours):
    source = convert(SAVES[name], tmp_path / "a.safetensors") if through_ours else SAVES[name]
    ours = convert(source, tmp_path / "out", "--to", report("inspect", SAVES[name])["format"])
    theirs = SAVES[name] / file
    entries = [{k: plain(v) for k, v in load(path).items()} for path in (ours / file, theirs)]
    assert entries[0] == entries[1]


@pytest.mark.parametrize("like", TWO_LAYERS)
@pytest.mark.parametrize("name", ["trainer-plain", "trainer-zero3", "lightning-ckpt"])
def test_like_gives_another_layout(tmp_path, name, like):
    ours = convert(SAVES[name], tmp_path / "out", "--like", SAVES[like], "--sharding", 3)
    whole_state(ours, name, tmp_path / "out.safetensors")
    assert report("inspect", ours)["format"] == report("inspect", SAVES[like])["format"]
    if like.startswith("trainer"):
        schedule = load(ours / "scheduler.pt")
        assert json.loads((ours / "trainer_state.json").read_text())["global_step"] == 3
    else:
        loop = load(next(ours.glob("checkpoint/*model_states.pt")) if ours.is_dir() else ours)
        (schedule,) = loop["lr_schedulers"]
        progress = loop["loops"]["fit_loop"]["epoch_loop.automatic_optimization.optim_progress"]
        assert loop["global_step"] == progress["optimizer"]["step"]["total"]["completed"] == 3
    assert (schedule["last_epoch"], schedule["base_lrs"]) == (3, [0.01, 0.01])
    assert schedule["_last_lr"] == [expected(name)["next_lr"]] * 2


def test_a_scripts_own_entries_are_not_lost_in_silence(tmp_path):
    flags = [SAVES["torch-onefile"], tmp_path / "out", "--like", PLAIN]
    assert said(*flags).endswith("--drop client-state")
    whole_state(
        convert(*flags, "--drop", "client-state"), "torch-onefile", tmp_path / "a.safetensors"
    )
    flags = ["--like", SAVES["torch-onefile"], "--drop", "scheduler"]
    assert load(convert(PLAIN, tmp_path / "out.pt", *flags))["iter_num"] == 3


def save(path, value):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(value, protocol=2))
    return path


def test_a_schedule_with_state_of_its_own_is_not_made_again(tmp_path):
    source = shutil.copytree(PLAIN, tmp_path / "source")
    save(source / "scheduler.pt", {"last_epoch": 3, "best": 0.5, "num_bad_epochs": 2})
    flags = [source, tmp_path / "out", "--like"]
    assert said(*flags, SAVES["lightning-ckpt"]).endswith("--drop scheduler")
    assert load(convert(*flags, SAVES["trainer-zero3"]) / "scheduler.pt")["best"] == 0.5


def test_positions_without_a_known_order_are_only_carried(tmp_path):
    source = shutil.copytree(PLAIN, tmp_path / "source")
    (source / "config.json").unlink()
    assert "in doubt" in said(source, tmp_path / "all.safetensors")
    ours = convert(source, tmp_path / "out")
    assert plain(load(ours / "optimizer.pt")) == plain(load(PLAIN / "optimizer.pt"))


@pytest.mark.parametrize(("like", "is_certain"), [("model.norm.weight", False), (None, True)])
def test_a_frozen_tensor_is_in_doubt_only_with_a_trained_ones_shape(tmp_path, like, is_certain):
    source = shutil.copytree(PLAIN, tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    weights["gain"] = weights[like] if like else weights["model.norm.weight"][:5]
    save_file(weights, source / "model.safetensors")
    if not is_certain:
        assert "in doubt" in said(source, tmp_path / "all.safetensors")
        return
    state = load_file(convert(source, tmp_path / "all.safetensors"))
    last = load(PLAIN / "optimizer.pt")["state"][20]["exp_avg"]
    assert state["model.norm.weight/moment1"].tobytes() == last.tobytes()
    assert "gain/moment1" not in state


def test_a_dict_that_contains_itself_is_bounded(tmp_path):
    root = {"param_groups": []}
    root |= dict.fromkeys("abcdefgh", root)
    assert "too many" in said(save(tmp_path / "loop.pt", root), tmp_path / "out.safetensors")


@pytest.mark.parametrize(
    ("name", "removed", "words"),
    [
        ("trainer-plain", "model.safetensors", "looks like a Trainer's checkpoint, but it lacks"),
        ("trainer-fsdp2-full", "pytorch_model_fsdp.bin", "lacks pytorch_model_fsdp.bin or"),
        ("lightning-modelparallel", ".metadata", ".metadata is missing"),
    ],
)
def test_an_incomplete_folder_is_told_what_it_lacks(tmp_path, name, removed, words):
    source = shutil.copytree(SAVES[name], tmp_path / "source")
    (source / removed).unlink()
    assert words in said(source, tmp_path / "out")


def test_a_folder_is_told_which_checkpoint_it_holds(tmp_path):
    shutil.copyfile(FOLDER / "lightning-ckpt/last.ckpt", tmp_path / "mine.pt")
    assert "it holds mine.pt" in said(tmp_path, tmp_path / "out")
