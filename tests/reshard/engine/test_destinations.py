"""What is at DST already: links, modes, old checkpoints, and files that are the user's."""

import os
import shutil
import stat

import pytest

from support import DATA
from support.program import convert, fingerprint, refusal, reshard

SOURCE = DATA / "paddle-hybrid/llama/single"
HF = DATA / "huggingface/llama"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def force_refusal(target, *flags):
    """Also of a dry run, and with nothing changed."""
    before = contents(target.parent)
    message = refusal(SOURCE, target, "--force", *flags)
    assert refusal(SOURCE, target, "--force", "--dry-run", *flags) == message
    assert contents(target.parent) == before
    return message


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
@pytest.mark.parametrize("exists", [False, True], ids=["dangling", "replaced"])
def test_a_link_is_written_through(tmp_path, name, exists):
    real = tmp_path / "elsewhere" / name
    real.parent.mkdir()
    if exists:
        convert(HF, real)
    (tmp_path / "first").symlink_to(f"elsewhere/{name}")
    link = tmp_path / name
    link.symlink_to(tmp_path / "first")
    convert(SOURCE, f"{link}/" if name == "out" else link, *["--force"] * exists)
    assert link.is_symlink()
    assert fingerprint(real) == fingerprint(SOURCE)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "out").symlink_to("out")
    assert "symbolic links" in refusal(SOURCE, tmp_path / "out", "--force")


def another_group():
    groups = [4321] if os.geteuid() == 0 else os.getgroups()
    return next((group for group in groups if group != os.getegid()), os.getegid())


@pytest.mark.parametrize("is_empty", [True, False], ids=["empty", "checkpoint"])
def test_a_folder_keeps_its_mode_and_group(tmp_path, is_empty):
    real = tmp_path / "real"
    real.mkdir()
    if not is_empty:
        convert(HF, real)
    os.chown(real, -1, another_group())
    real.chmod(0o2750)
    (tmp_path / "out").symlink_to(real)
    convert(SOURCE, tmp_path / "out", *["--force"] * (not is_empty))
    assert stat.S_IMODE(real.stat().st_mode) == 0o2750
    assert {path.stat().st_gid for path in [real, *real.iterdir()]} == {another_group()}
    assert fingerprint(real) == fingerprint(SOURCE)


def test_a_file_keeps_its_mode_and_group(tmp_path):
    target = convert(HF, tmp_path / "out.safetensors")
    os.chown(target, -1, another_group())
    target.chmod(0o440)
    convert(SOURCE, target, "--force")
    assert (stat.S_IMODE(target.stat().st_mode), target.stat().st_gid) == (0o440, another_group())


def test_a_folder_keeps_its_extended_attributes(tmp_path):
    target = tmp_path / "out"
    target.mkdir()
    try:
        os.setxattr(target, "user.project", b"llama")
    except OSError as error:
        pytest.skip(f"no extended attributes here: {error}")
    assert os.getxattr(convert(SOURCE, target), "user.project") == b"llama"


def test_an_empty_folder_does_not_become_a_file(tmp_path):
    (tmp_path / "out").mkdir()
    assert "is a folder" in refusal(SOURCE, tmp_path / "out", "--to", "safetensors")


@pytest.fixture
def model(tmp_path):
    """Written by reshard, with files that it carried."""
    source = shutil.copytree(HF, tmp_path / "source")
    for name in "tokenizer.json", "1_Pooling/config.json":
        write(source / name, "{}")
    return convert(source, tmp_path / "out")


def test_force_replaces_what_was_carried(model):
    assert (model / "1_Pooling/config.json").exists()
    convert(SOURCE, model, "--force")
    assert not (model / "1_Pooling").exists()
    assert fingerprint(model) == fingerprint(SOURCE)


@pytest.mark.parametrize(
    "name",
    [
        "NOTES.md",
        ".env",
        "trainer_state.json",
        "1_Pooling/notes.txt",
        "tokenizer.json",  # edited, as are the next, to the same size or not
        "1_Pooling/config.json",
        "config.json",
        "model.safetensors",
    ],
)
def test_force_spares_what_was_added_or_edited(model, name):
    write(model / name, "[]")
    assert name in force_refusal(model)


def test_force_spares_folders_and_links(model):
    (model / "logs").mkdir()
    (model / "data").symlink_to(DATA)
    assert "data, logs" in force_refusal(model)


def test_force_replaces_a_damaged_checkpoint_of_ours(model):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    (model / "config.json").unlink()
    assert fingerprint(convert(SOURCE, model, "--force")) == fingerprint(SOURCE)


FOREIGN = [
    "paddle-hybrid/llama/tp2",
    "paddle-unified/llama/sharding2-v2",
    "paddle-flex/llama/tp2-pp2",
    "huggingface/llama",
    "dcp/dp2",
    "deepspeed/tied-frozen/zero3-dp4",
    "megatron/tp2",
    "megatron/tp2-dp2-legacy",
]


@pytest.mark.parametrize("sample", FOREIGN)
def test_force_replaces_only_a_frameworks_own_files(tmp_path, sample):
    target = shutil.copytree(DATA / sample, tmp_path / "out")
    inner = next((path for path in target.iterdir() if path.is_dir()), target)
    added = [write(path) for path in (target / "tokenizer.json", inner / "train.log")]
    message = force_refusal(target)
    for path in added:
        assert str(path.relative_to(target)) in message
        path.unlink()
    assert fingerprint(convert(SOURCE, target, "--force")) == fingerprint(SOURCE)


@pytest.mark.parametrize("name", ["latest", ".metadata", "reshard.json", "config.json"])
def test_a_name_alone_makes_no_checkpoint(tmp_path, name):
    write(tmp_path / "out" / name, "{}")
    assert "is not a checkpoint" in force_refusal(tmp_path / "out")


def test_force_spares_a_file_that_is_no_checkpoint(tmp_path):
    assert "is not a checkpoint" in force_refusal(write(tmp_path / "thesis.safetensors"))


@pytest.mark.parametrize(
    "names", ["thesis", "new/thesis", "old/thesis", "journal/0", "lock", "lock new/thesis", ""]
)
def test_a_partial_of_the_users_is_spared(tmp_path, names):
    for name in names.split() or [""]:
        write(tmp_path / "out.partial" / name)
    assert "out.partial exists" in force_refusal(tmp_path / "out")


def test_an_edited_page_is_spared(tmp_path):
    page = tmp_path / "page.html"
    reshard("inspect", SOURCE, "--html", page)
    edited = page.read_text().replace("</script>", "</script><p>Mine</p>", 1)
    page.write_text(edited)
    assert "was edited" in reshard("inspect", SOURCE, "--html", page, status=2).stderr
    assert page.read_text() == edited
