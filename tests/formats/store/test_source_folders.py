"""Checkpoints and configs as people have them: typed on Windows, copied about, half fetched."""

import json
import os
import shutil
import subprocess

import pytest

from support import DATA, ROOT, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint
from support.program import PROGRAM, convert, fingerprint, refusal, report, reshard

SOURCE = samples.FOLDER / "llama/tp2"
RULES = ROOT / "formats/family/builtin/llama.json"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
# A sample of each format, and a pattern for the files of its tensors.
FORMATS = {
    "paddle-hybrid/llama/sharding2-v1": "*.shard01.pd*",
    "paddle-unified/llama/sharding2-v2": "*-00002-of-00002.safetensors",
    "paddle-flex/ernie-tied/tp2-sharding2-v2": "1_0.distcp",
    "huggingface/llama": "model-00002*",
    "dcp/dp2": "__1_0.distcp",
    "deepspeed/zero2-dp2": "*rank_1_mp*",
    "megatron/tp2-dp2-buckets": "__[23]_0.distcp",
    "megatron/tp2-dp2-legacy": "mp_rank_01/*",
}
each_format = pytest.mark.parametrize("sample", FORMATS)


@pytest.fixture
def source(tmp_path, sample):
    shutil.copytree(DATA / sample, tmp_path / "source")
    if (DATA / sample).with_name("config.json").exists():
        shutil.copy((DATA / sample).with_name("config.json"), tmp_path)
    return tmp_path / "source"


def as_windows_saves(text):
    return ("\ufeff" + text.replace("\n", "\r\n")).encode()


def test_config_and_rules_from_windows(tmp_path):
    config = json.loads((SOURCE / "config.json").read_text())
    config |= {key: str(value) for key, value in config.items() if type(value) is int}
    config["time_step_limit"] = [float("nan"), float("inf")]
    (tmp_path / "config.json").write_bytes(as_windows_saves(json.dumps(config, indent=2)))
    (tmp_path / "rules.json").write_bytes(as_windows_saves(RULES.read_text()))
    flags = "--config", tmp_path / "config.json", "--rules", tmp_path / "rules.json"
    out = convert(SOURCE, tmp_path / "out", "--tp", 1, *flags)
    reshard("diff", out, samples.FOLDER / "llama/single")


def test_an_unknown_model_type_is_named(tmp_path):
    config = json.loads((SOURCE / "config.json").read_text()) | {"model_type": "LLAMA"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--tp", 1, "--config", tmp_path / "config.json"
    assert 'model_type "LLAMA"' in refusal(SOURCE, tmp_path / "out", *flags)


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        ("deepspeed/zero2-dp2", "latest"),
        ("megatron/tp2-dp2-buckets", "latest_checkpointed_iteration.txt"),
    ],
)
def test_a_pointer_from_windows(source, sample, name):
    (source / name).write_bytes((source / name).read_bytes().strip() + b"\r\n")
    assert fingerprint(source) == fingerprint(DATA / sample)


def test_odd_paths(tmp_path):
    source = shutil.copytree(SOURCE, tmp_path / "my run" / "检查点 é%s")
    target = tmp_path / "new folder" / "-it's «out»"
    result = report("convert", f"{source}//", f"{target}/", *Job(pp=2, sharding=2).flags())
    assert result["destination"] == str(target)
    assert_same_checkpoint(target, samples.FOLDER / "llama/pp2-sharding2-v1")
    assert list(target.parent.iterdir()) == [target]


def test_a_read_only_source(tmp_path):
    source = shutil.copytree(SOURCE, tmp_path / "source")
    for path in [*source.iterdir(), source]:
        path.chmod(0o555)
    as_a_user = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
    if as_a_user and subprocess.run([*as_a_user, "true"], check=False).returncode != 0:
        pytest.skip("root cannot give up its rights here")
    assert subprocess.run([*as_a_user, "touch", source / "new"], check=False).returncode != 0
    subprocess.run([*as_a_user, PROGRAM, "convert", source, tmp_path / "out"], check=True)
    source.chmod(0o755)
    assert_same_checkpoint(tmp_path / "out", SOURCE)


@each_format
def test_stray_files(source, sample):
    for path in [*source.rglob("*")]:
        if path.is_file():
            path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7 from a Mac")
            path.with_name(f"{path.name}:Zone.Identifier").write_text("[ZoneTransfer]")
            path.with_name(f".{path.name}.Ab12Cd").write_text("from an rsync that was cut off")
            for name in ".DS_Store", "Thumbs.db", "nohup.out":
                path.with_name(name).touch()
            path.with_name(".ipynb_checkpoints").mkdir(exist_ok=True)
    assert fingerprint(source) == fingerprint(DATA / sample)
    is_export = "huggingface" in sample
    assert (convert(source, source.with_name("out")) / "nohup.out").exists() != is_export


@each_format
def test_a_git_lfs_pointer_for_a_shard(source, sample):
    shard = max(source.rglob(FORMATS[sample]))
    shard.write_text(POINTER)
    assert f"{shard.name} is a Git LFS pointer" in refusal(source, source.with_name("out"))


@each_format
def test_shards_on_another_nodes_disk(source, sample):
    other = source.with_name("other")
    for shard in [*source.rglob(FORMATS[sample])]:
        os.renames(shard, other / shard.relative_to(source))
    reshard("verify", source, status=(1, 2))
    for folders in (source, other), (other, source):
        assert report("verify", *folders)["fingerprint"] == fingerprint(DATA / sample)


@pytest.mark.parametrize("target", ["link", "link/inside", "source/../source/", "above", "."])
def test_the_source_is_guarded_through_links(tmp_path, target):
    source = shutil.copytree(SOURCE, tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "above").symlink_to(tmp_path)
    result = reshard("convert", source, tmp_path / target, "--force", "--tp", 1, status=2)
    assert "being read" in result.stderr
    assert_same_checkpoint(source, SOURCE)


def test_a_source_of_links_is_guarded(tmp_path):
    real = shutil.copytree(SOURCE, tmp_path / "real")
    (tmp_path / "links").mkdir()
    for path in real.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    assert "is a link into" in refusal(tmp_path / "links", real, "--to", "hf", "--force")
    assert_same_checkpoint(real, SOURCE)
