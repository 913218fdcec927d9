"""verl's rank files are read, and cut again for other ranks."""

import json
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.program import convert, refusal, report
from support.tool_saves import FOLDER, SAVES, whole_state
from support.torch_files import Unpickler, entry, load, pickle_of, pickled, plain, rewrite

FSDP1, FSDP2 = FOLDER / "verl-fsdp1", FOLDER / "verl-fsdp2"
ACTOR = "global_step_3/actor"
LAYER = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
LAYER += ["input_layernorm", "post_attention_layernorm"]
UNITS = [["model.embed_tokens", "model.norm", "lm_head"]]
UNITS += [[f"model.layers.{i}.{name}" for name in LAYER] for i in range(2)]


class LocalUnpickler(Unpickler):
    KNOWN = SimpleNamespace(
        **vars(Unpickler.KNOWN)
        | {"_rebuild_from_type_v2": lambda *call: call[3][1]["_local_tensor"]}
    )


def local(run, kind, ranks, rank):
    archive = zipfile.ZipFile(run / ACTOR / f"{kind}_world_size_{ranks}_rank_{rank}.pt")
    return LocalUnpickler(entry(archive, "data.pkl"), archive).load()


def said(*words):
    return " ".join(refusal(*words).split())


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FSDP1, tmp_path / "run")


@pytest.mark.parametrize("inside", ["", "global_step_3", ACTOR])
@pytest.mark.parametrize("sample", [FSDP1, FSDP2], ids=lambda path: path.name)
def test_each_kind_of_folder_comes_back(tmp_path, sample, inside):
    ours = convert(sample / inside, tmp_path / "out", "--sharding", 3, "--dp", 2, "--verify")
    whole_state(ours, sample.name, tmp_path / "out.safetensors")
    actor = ours / (sample / ACTOR).relative_to(sample / inside)
    config = json.loads((actor / "fsdp_config.json").read_text())
    assert config == {"FSDP_version": int(sample.name[-1]), "world_size": 6}
    assert (actor / "huggingface/config.json").exists()
    assert (ours / "latest_checkpointed_iteration.txt").exists() == (inside == "")


@pytest.mark.parametrize("ranks", [3, 7])
def test_ranks_get_torchs_chunks(tmp_path, ranks):
    """With 7 ranks, the 8 rows of k leave three with none."""
    state = load_file(whole_state(FSDP2, FSDP2.name, tmp_path / "whole.safetensors"))
    ours = convert(FSDP2, tmp_path / "out", "--sharding", ranks)
    for rank in range(ranks):
        moments = local(ours, "optim", ranks, rank)["state"]
        weights = local(ours, "model", ranks, rank)
        assert list(weights) == list(local(FSDP2, "model", 2, 0))
        for position, (name, part) in enumerate(weights.items()):
            each = -(-len(state[name]) // ranks)
            rows = slice(rank * each, (rank + 1) * each)
            assert plain(part) == plain(state[name][rows])
            assert plain(moments[position]["exp_avg_sq"]) == plain(state[name + "/moment2"][rows])


@pytest.mark.parametrize(("source", "flags"), [(FSDP1, []), (FSDP2, ["--like", FSDP1])])
def test_units_are_flat_and_padded(tmp_path, source, flags):
    state = load_file(whole_state(source, source.name, tmp_path / "whole.safetensors"))
    ours = convert(source, tmp_path / "out", "--sharding", 7, *flags)
    files = [local(ours, "optim", 7, rank) for rank in range(7)]
    (group,), (jobs,) = files[6]["param_groups"], local(FSDP1, "optim", 2, 0)["param_groups"]
    assert jobs.items() <= group.items()
    for position, unit in enumerate(UNITS):
        flat = np.concatenate([state[f"{name}.weight/moment1"].ravel() for name in unit])
        parts = np.stack([file["state"][position]["exp_avg"] for file in files])
        assert plain(parts.ravel()) == plain(np.pad(flat, (0, -len(flat) % 7)))


@pytest.mark.parametrize("has_family", [True, False])
@pytest.mark.parametrize("sample", [FSDP1, FSDP2], ids=lambda path: path.name)
def test_it_comes_back_through_one_file(tmp_path, sample, has_family):
    source = shutil.copytree(sample / "global_step_3", tmp_path / "global_step_3")
    if not has_family:
        shutil.rmtree(source / "actor/huggingface")
    middle = convert(source, tmp_path / "a.safetensors")
    ours = convert(middle, tmp_path / "out", "--to", "verl", "--sharding", 3)
    whole_state(ours, sample.name, tmp_path / "out.safetensors")


def test_the_files_beside_the_tensors(tmp_path, run):
    (run / "global_step_3/data.pt").write_text("position")
    (run / ACTOR / "huggingface/tokenizer.json").write_text("{}")
    ours = convert(run, tmp_path / "three", "--sharding", 3)
    assert (ours / "global_step_3/data.pt").read_text() == "position"
    assert (ours / ACTOR / "huggingface/tokenizer.json").exists()
    old = run / ACTOR / "extra_state_world_size_2_rank_1.pt"
    new = load(ours / ACTOR / "extra_state_world_size_3_rank_2.pt")
    assert new["lr_scheduler"]["last_epoch"] == 3
    assert list(new) == ["lr_scheduler"]
    same = convert(run, tmp_path / "two")
    assert (same / ACTOR / old.name).read_bytes() == old.read_bytes()
    assert (convert(ours, tmp_path / "hf", "--to", "hf") / "tokenizer.json").exists()
    assert "--drop dataloader" in said(run, tmp_path / "out", "--like", SAVES["trainer-plain"])


def test_a_critic_takes_a_second_command(tmp_path, run):
    critic = shutil.copytree(FSDP2 / ACTOR, run / "global_step_3/critic")
    kept = convert(run, tmp_path / "same") / "global_step_3/critic"
    whole_state(kept, FSDP2.name, tmp_path / "kept.safetensors")
    assert "--drop critic" in said(run, tmp_path / "out", "--sharding", 3)
    ours = convert(run, tmp_path / "out", "--sharding", 3, "--drop", "critic")
    second = convert(critic, ours / "global_step_3/critic", "--sharding", 3)
    whole_state(second, FSDP2.name, tmp_path / "critic.safetensors")
    whole_state(ours / ACTOR, FSDP1.name, tmp_path / "actor.safetensors")
    assert report("verify", ours)["fingerprint"] == report("verify", FSDP1)["fingerprint"]


def test_verls_step_need_not_be_the_optimizers(tmp_path, run):
    (run / "global_step_3").rename(run / "global_step_1")
    (run / "latest_checkpointed_iteration.txt").write_text("1")
    ours = convert(run, tmp_path / "out", "--sharding", 3)
    assert (ours / "latest_checkpointed_iteration.txt").read_text() == "1"
    assert load(ours / "global_step_1/actor/optim_world_size_3_rank_0.pt")["state"][0]["step"] == 3


def test_another_tools_run_follows_a_save(tmp_path):
    source = SAVES["trainer-zero3"]
    assert "--like" in said(source, tmp_path / "out", "--to", "verl")
    ours = convert(source, tmp_path / "out", "--like", FSDP1, "--drop", "groups")
    whole_state(ours, "trainer-zero3", tmp_path / "out.safetensors")
    assert load(ours / ACTOR / "extra_state_world_size_2_rank_1.pt")["lr_scheduler"] == {
        "base_lrs": [0.01],
        "last_epoch": 3,
        "_step_count": 4,
        "_last_lr": [pytest.approx(0.01 * 5 / 6)],
        "lr_lambdas": [None],
    }


def test_units_in_doubt_are_refused(tmp_path, run):
    """A norm is named into another layer, so no unit has the size that its state has."""
    shutil.rmtree(run / ACTOR / "huggingface")
    (run / "config.json").unlink()
    old, new = (pickled(f"model.layers.{i}.input_layernorm.weight") for i in (1, 0))
    for path in (run / ACTOR).glob("model_*"):
        rewrite(path, lambda _, data: data.replace(old, new.replace(b"input", b"other")))
    assert "in doubt" in said(run, tmp_path / "out", "--sharding", 3)
    assert report("convert", run, tmp_path / "out", "--sharding", 3, "--weights-only")


@pytest.mark.parametrize("kind", ["model", "optim"])
def test_missing_and_swapped_files_are_refused(tmp_path, run, kind):
    first, second = sorted((run / ACTOR).glob(f"{kind}_*"))
    shutil.copy(first, second)
    assert "swapped" in said(run, tmp_path / "out")
    second.unlink()
    assert f"{second.name} is missing" in said(run, tmp_path / "out")


def test_ranks_of_two_steps_are_refused(tmp_path, run):
    three, four = np.float32(3).tobytes(), np.float32(4).tobytes()
    path = run / ACTOR / "optim_world_size_2_rank_1.pt"
    rewrite(path, lambda _, data: four if data == three else data)
    assert "two saves" in said(run, tmp_path / "out")


def test_a_tensor_that_the_rules_drop_stays(tmp_path):
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    source = shutil.copytree(FSDP2, tmp_path / "source")
    for path in source.rglob("model_world_size_*"):
        storages = [b""] * 999  # so that the new one has a key of its own
        item = pickled(name) + pickle_of(np.arange(2, dtype="f4"), storages) + b"s."
        rewrite(path, lambda key, data, item=item: data[:-1] + item if ".pkl" in key else data)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(archive.namelist()[0].split("/")[0] + "/data/999", storages[-1])
    out = convert(source, tmp_path / "out", "--sharding", 3)
    assert local(out, "model", 3, 2)[name].tolist() == [0, 1]
