"""The files beside the tensors: what travels, what is refused, and what may be edited."""

import base64
import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from support import DATA, samples
from support.paddle_files import editing, load
from support.program import convert, fingerprint, refusal, report, reshard
from support.tool_saves import SAVES

HF_MODEL = DATA / "huggingface" / "llama"
OURS = ["native", "safetensors", "hdf5"]
OF_MODEL = [
    "tokenizer.json",
    "preprocessor_config.json",
    "modules.json",
    "1_Pooling/config.json",
    "2_Dense/model.safetensors",
    "modeling_custom.py",
    "projector/config.json",
    "projector/model.safetensors",
]
UNKNOWN = ["notes.txt", "extra/deep/table.bin", "empty", "train.py", "a b%2F\N{SNOWMAN}"]
PRIVATE = [".env", "train.log", "runs/events.out.tfevents.1", "1_Pooling/.token"]


def contents(name):
    return b"" if name == "empty" else b"\0\xff" + name.encode()


def with_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents(name))
    return folder


def present(folder, names):
    found = [name for name in names if (folder / name).exists()]
    assert all((folder / name).read_bytes() == contents(name) for name in found)
    return found


@pytest.fixture
def job(tmp_path):
    return samples.copy("llama/sharding2-v1", tmp_path / "job")


@pytest.fixture
def model(tmp_path):
    return Path(shutil.copytree(HF_MODEL, tmp_path / "model"))


@pytest.mark.parametrize("middle", ["paddle", "paddle-unified", *OURS])
def test_every_file_of_a_job_comes_through(tmp_path, job, middle):
    names = OF_MODEL + UNKNOWN + PRIVATE
    hidden = [".env", "1_Pooling/.token"] if middle in ("safetensors", "hdf5") else []
    drop = ["--drop", "hidden-files"] if hidden else []
    between = convert(with_files(job, *names), tmp_path / "between", "--to", middle, *drop)
    out = convert(between, tmp_path / "out", "--to", "paddle", "--sharding", 3)
    assert present(out, names) == [name for name in names if name not in hidden]
    assert present(convert(between, tmp_path / "hf", "--to", "hf"), names) == OF_MODEL
    reshard("verify", out)


def test_private_file_stays_private(tmp_path, job):
    (with_files(job, ".env") / ".env").chmod(0o600)
    assert (convert(job, tmp_path / "out") / ".env").stat().st_mode & 0o777 == 0o600


def test_export_of_a_model_keeps_all_but_private_files(tmp_path, model):
    with_files(model, *OF_MODEL, *UNKNOWN, *PRIVATE, "training_args.bin", "flax_model.msgpack")
    with_files(model, ".gitattributes")
    out = convert(model, tmp_path / "out", "--dtype", "fp16")
    assert present(out, OF_MODEL + UNKNOWN + PRIVATE) == OF_MODEL + UNKNOWN
    assert not (out / "training_args.bin").exists()
    assert not (out / "flax_model.msgpack").exists()


def test_export_takes_the_code_that_the_config_names(tmp_path, job):
    with editing(with_files(job, "my_net.py") / "config.json") as config:
        config["auto_map"] = {"AutoModel": "my_net.Net"}
    assert present(convert(job, tmp_path / "out", "--to", "hf"), ["my_net.py"])


def test_one_file_holds_attachments_in_its_metadata(tmp_path, job):
    names = ["a", "ab", "abc", "empty"]
    out = convert(with_files(job, *names), tmp_path / "out.safetensors")
    with safe_open(out, "np") as file:
        assert all(key.startswith(("model.", "lm_head.")) for key in file.keys())  # noqa: SIM118
        for name in names:
            assert file.metadata()[f"reshard/{name}"] == base64.b64encode(contents(name)).decode()


def test_large_file_is_streamed_or_refused(tmp_path, job):
    with (job / "table.bin").open("wb") as file:
        file.seek(50 << 20)
        file.write(b"end")
    out = convert(job, tmp_path / "out", "--memory", "1M")
    assert (out / "table.bin").read_bytes() == (job / "table.bin").read_bytes()
    message = refusal(job, tmp_path / "out.safetensors")
    assert "table.bin" in message
    assert message.endswith("--drop files\n")
    convert(job, tmp_path / "out.safetensors", "--drop", "files")


def test_other_saves_and_links_to_folders_stay_behind(tmp_path, job):
    others = ["global_step1/x.pt", "best/trainer_state.json", ".git/HEAD", "old.partial/lock"]
    with_files(job, *others)
    (job / "loop").symlink_to(job)
    (job / "nowhere").symlink_to(tmp_path / "absent")
    os.mkfifo(job / "pipe")
    (job / "linked.txt").symlink_to(with_files(tmp_path, "linked.txt") / "linked.txt")
    (job / "last").symlink_to(job / "best")
    (job / "data").symlink_to(with_files(tmp_path / "data", "a.bin"))
    message = refusal(job, tmp_path / "out")
    assert "data, which is a link" in message
    assert message.endswith("--drop links\n")
    (job / "data").unlink()
    out = convert(job, tmp_path / "out")
    assert present(out, [*others, "loop", "nowhere", "pipe", "linked.txt"]) == ["linked.txt"]
    assert not (out / "linked.txt").is_symlink()


def test_users_folders_may_be_named_like_steps(tmp_path, job):
    names = ["eval/step-2/predictions.txt", "samples/iter_2/a.txt"]
    save = "old/checkpoint-1/trainer_state.json"
    out = convert(with_files(job, *names, save), tmp_path / "out")
    assert present(out, [*names, save]) == names


def test_one_file_refuses_hidden_files_that_matter(tmp_path, job):
    convert(with_files(job, ".DS_Store", ".checkpoint_done"), tmp_path / "a.h5")
    assert refusal(with_files(job, ".env"), tmp_path / "b.h5").endswith("--drop hidden-files\n")


def test_unknown_files_that_differ_by_node_are_refused(tmp_path, job):
    other = with_files(tmp_path / "node1", "table.bin", "train.log")
    with_files(job, "table.bin", "train.log")
    (other / "train.log").write_text("node 1")
    reshard("convert", job, other, tmp_path / "same")
    (other / "table.bin").write_text("node 1")
    arguments = ["convert", job, other, tmp_path / "out"]
    assert reshard(*arguments, status=2).stderr.endswith("--drop node-files\n")
    reshard(*arguments, "--drop", "node-files")
    assert present(tmp_path / "out", ["table.bin"])


def test_name_that_json_cannot_hold_is_refused(tmp_path, job):
    (job / os.fsdecode(b"caf\xe9")).touch()
    assert "--drop files" in refusal(job, tmp_path / "out")
    reshard("verify", convert(job, tmp_path / "out", "--drop", "files"))


# ---- State in files that no reader knows. ----


def test_refusal_prints_the_whole_flag(tmp_path, model):
    with_files(model, "optimizer.bin", "scheduler.pt", "model_ema.safetensors")
    message = refusal(model, tmp_path / "out", "--to", "deepspeed", "--drop", "ema")
    flag = message[message.index("--drop") :].split()
    assert flag == ["--drop", "ema,optimizer,scheduler"]
    result = report("convert", model, tmp_path / "out", "--to", "deepspeed", *flag)
    assert {loss["name"] for loss in result["dropped"]} == {"ema", "optimizer", "scheduler"}
    assert not present(tmp_path / "out", ["optimizer.bin", "scheduler.pt", "model_ema.safetensors"])


@pytest.mark.parametrize("to", OURS)
def test_optimizer_that_is_not_read_passes_for_no_state(tmp_path, model, to):
    with_files(model, "optimizer.pt")
    assert refusal(model, tmp_path / "out", "--to", to).endswith("--drop optimizer\n")
    convert(model, tmp_path / "out", "--to", to, "--weights-only")


def test_trainers_folder_keeps_its_state_unless_it_is_exported(tmp_path, model):
    state = ["optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"]
    with_files(model, *state)
    assert present(convert(model, tmp_path / "same", "--max-shard-size", "4K"), state) == state
    assert present(convert(model, tmp_path / "export", "--to", "hf"), state) == []
    assert "optimizer.pt" in report("verify", model)["unchecked"]


@pytest.mark.parametrize("middle", [None, *OURS])
def test_data_position_fits_only_its_ranks(tmp_path, job, middle):
    source = with_files(job, "dataloader_rank0.pt", "dataloader_rank1.pt")
    if middle:
        source = convert(job, tmp_path / "between", "--to", middle)
    flags = ["--to", "paddle", "--sharding"]
    assert refusal(source, tmp_path / "out", *flags, 4).endswith("--drop dataloader\n")
    assert present(convert(source, tmp_path / "same", *flags, 2), ["dataloader_rank1.pt"])
    out = convert(source, tmp_path / "out", *flags, 4, "--drop", "dataloader")
    assert not present(out, ["dataloader_rank1.pt"])


@pytest.mark.parametrize("name", ["model_state_avg.tp01.pdparams", "buffers_rank1.pt"])
def test_unknown_tensors_of_one_rank_fit_only_its_topology(tmp_path, job, name):
    assert present(convert(with_files(job, name), tmp_path / "same"), [name])
    assert refusal(job, tmp_path / "out", "--tp", 2).endswith("--drop rank-state\n")
    assert not present(convert(job, tmp_path / "out", "--tp", 2, "--drop", "rank-state"), [name])


@pytest.mark.parametrize("middle", OURS)
def test_random_states_come_back_to_their_ranks(tmp_path, job, middle):
    names = ["rng_state_2.pth"]
    between = convert(with_files(job, *names), tmp_path / "between", "--to", middle)
    flags = ["--to", "paddle", "--sharding"]
    assert present(convert(between, tmp_path / "same", *flags, 2), names)
    assert not present(convert(between, tmp_path / "other", *flags, 4), names)


def test_weights_only_does_not_accept_the_loss_of_adapters(tmp_path, model):
    with_files(model, "adapter_model.safetensors", "adapter_config.json")
    assert "--drop adapters" in refusal(model, tmp_path / "out.safetensors", "--weights-only")
    out = convert(model, tmp_path / "out", "--drop", "adapters")
    assert not list(out.glob("adapter*"))


# ---- Edits. ----


@pytest.mark.parametrize("to", ["native", "paddle", "hf"])
@pytest.mark.parametrize("edited", [b"\0\xffTOKENIZER.json", b"{}", None])
def test_editing_a_tokenizer_is_no_damage(tmp_path, job, to, edited):
    saved = convert(with_files(job, "tokenizer.json"), tmp_path / "saved", "--to", to)
    before = fingerprint(saved)
    (saved / "tokenizer.json").unlink()
    if edited:
        (saved / "tokenizer.json").write_bytes(edited)
    result = report("verify", saved)
    assert result["fingerprint"] == before
    assert any("tokenizer.json" in note for note in result["notes"])
    out = convert(saved, tmp_path / "out", "--to", "hf") / "tokenizer.json"
    assert (out.read_bytes() if out.exists() else None) == edited


def test_trainers_state_may_be_edited_but_for_its_step(tmp_path, job):
    saved = convert(job, tmp_path / "saved")
    with editing(saved / "trainer_state.json") as state:
        state["max_steps"] = 4000
    assert any("trainer_state.json" in note for note in report("verify", saved)["notes"])
    assert load(convert(saved, tmp_path / "out") / "trainer_state.json")["max_steps"] == 4000
    with editing(saved / "trainer_state.json") as state:
        state["global_step"] += 1
    reshard("verify", saved, status=1)


def test_pointer_file_may_be_written_again(tmp_path):
    saved = tmp_path / "saved"
    convert(HF_MODEL, saved, "--to", "deepspeed")
    tag = (saved / "latest").read_text()
    (saved / "latest").write_text(tag + "\n")
    reshard("verify", saved)
    (saved / "latest").write_text(tag + "7")
    reshard("verify", saved, status=1)


def test_changed_state_file_is_damage(tmp_path, job):
    saved = convert(with_files(job, "dataloader.pt"), tmp_path / "saved")
    (saved / "dataloader.pt").write_bytes(contents("dataloader.pt").upper())
    assert "dataloader.pt" in report("verify", saved, status=1)["faults"][0]
    assert "dataloader.pt" in refusal(saved, tmp_path / "out")


@pytest.mark.parametrize("to", ["native", "paddle", "hf"])
def test_edited_config_counts_unless_it_changes_a_size(tmp_path, job, to):
    saved = convert(job, tmp_path / "saved", "--to", to)
    config = load(job / "config.json") | {"eos_token_id": 7}
    (saved / "config.json").write_text(json.dumps(config))
    reshard("verify", saved)
    assert load(convert(saved, tmp_path / "out", "--to", "hf") / "config.json")["eos_token_id"] == 7
    (saved / "config.json").write_text(json.dumps(config | {"num_attention_heads": 2}))
    assert "num_attention_heads" in reshard("verify", saved, status=2).stderr


@pytest.mark.parametrize(
    "name", ["pytorch_model_1.bin", "model-critic.safetensors", "model_state_critic.pdparams"]
)
def test_a_second_model_is_no_copy_of_the_weights(tmp_path, name):
    """accelerate saves a job's second model as pytorch_model_1.bin."""
    source = shutil.copytree(DATA / "deepspeed" / "zero2-dp2", tmp_path / "source")
    (source / name).write_bytes(b"another model")
    out = convert(source, tmp_path / "out", "--to", "native")
    assert (out / name).read_bytes() == b"another model"


def test_a_torch_file_refuses_to_lose_unknown_files(tmp_path):
    source = shutil.copytree(DATA / "dcp" / "dp2", tmp_path / "source")
    (source / "replay_buffer.bin").write_bytes(b"state")
    assert "--drop files" in refusal(source, tmp_path / "out.pt")
    done = report("convert", source, tmp_path / "out.pt", "--drop", "files")
    assert "replay_buffer.bin" in str(done["dropped"])


@pytest.mark.parametrize("name", ["pytorch_model_1.bin", "value_head.safetensors"])
def test_an_export_does_not_accept_the_loss_of_other_weights(tmp_path, job, name):
    with_files(job, name, "notes.bin")
    message = refusal(job, tmp_path / "out", "--to", "hf")
    assert name in message
    assert message.endswith("--drop other-weights\n")
    out = convert(job, tmp_path / "out", "--to", "hf", "--drop", "other-weights")
    assert not present(out, [name, "notes.bin"])


def test_a_torch_file_refuses_to_lose_a_sub_module(tmp_path, model):
    with_files(model, "tokenizer.json", "2_Dense/config.json")
    convert(model, tmp_path / "a.pt", "--weights-only")
    with_files(model, "2_Dense/model.safetensors")
    assert "2_Dense/model.safetensors" in refusal(model, tmp_path / "b.pt", "--weights-only")


# ---- Random states in another format. ----


def keeps_random_states(source, target, names, *flags):
    """The report must name them exactly when they are lost."""
    notes = report("convert", source, target, "--force", *flags)["notes"]
    found = present(target, names)
    assert found in (names, [])
    assert any("random states" in note for note in notes) == (not found)
    return bool(found)


def test_transformers_trainer_keeps_random_states_on_as_many_ranks(tmp_path):
    names = ["rng_state_0.pth", "rng_state_1.pth"]
    zero = with_files(shutil.copytree(SAVES["trainer-zero3"], tmp_path / "zero"), *names)
    plain, out = tmp_path / "plain", tmp_path / "out"
    assert not keeps_random_states(zero, plain, names, "--to", "torch", "--sharding", 4)
    assert keeps_random_states(zero, plain, names, "--to", "torch")
    assert keeps_random_states(plain, out, names, "--to", "deepspeed", "--sharding", 2)
    assert not keeps_random_states(plain, out, names, "--to", "deepspeed", "--sharding", 3)
    assert not keeps_random_states(plain, out, names, "--to", "paddle", "--drop", "scheduler")


def test_paddles_trainer_keeps_random_states_on_the_same_degrees(tmp_path, job):
    names = ["rng_state_2.pth"]
    arguments = with_files(job, *names), tmp_path / "out", names, "--to"
    assert keeps_random_states(*arguments, "paddle-unified", "--sharding", 2)
    assert not keeps_random_states(*arguments, "paddle-unified", "--sharding", 4)
    assert not keeps_random_states(*arguments, "paddle-unified", "--sharding", 2, "--tp", 2)
    # PaddleFormers is another Trainer than the PaddleNLP that saved them.
    assert not keeps_random_states(*arguments, "paddle-flex", "--sharding", 2)


@pytest.mark.parametrize("middle", [None, *OURS])
def test_the_loss_of_megatrons_random_states_is_reported(tmp_path, middle):
    source, config = DATA / "megatron/tp2", ["--config", DATA / "megatron/config.json"]
    if middle:
        source = convert(source, tmp_path / "between", "--to", middle, *config)
    for target, flags in {"megatron": ["--tp", 2], "dcp": []}.items():
        notes = report("convert", source, tmp_path / target, "--to", target, *config, *flags)
        assert ("random states" in str(notes["notes"])) == (target == "dcp")
