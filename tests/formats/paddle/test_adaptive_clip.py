"""The state of ClipGradByAdaptiveNorm, against files that Python builds from a job's own names."""

import shutil

import pytest

from support import paddle_clip, paddle_files, samples
from support.program import convert, refusal

LLAMA = samples.FOLDER / "llama"


def job(tmp_path, sample, **options):
    folder = shutil.copytree(samples.FOLDER / sample, tmp_path / "job")
    paddle_clip.add_state(folder, **options)
    return folder


@pytest.mark.parametrize("in_scheduler", [False, True])
@pytest.mark.parametrize(
    ("source", "target", "flags"),
    [
        (
            "llama/tp2-pp2-sharding2-v2",
            "llama/sharding4-v1",
            "--tp 1 --pp 1 --sharding 4 --strategy v1",
        ),
        ("llama/sharding2-v1", "llama/tp2-pp2-sharding2-v2", "--tp 2 --pp 2 --strategy v2"),
        ("llama/pp2-sharding2-v1", "llama/single", "--pp 1 --sharding 1"),
        ("llama-tied/single", "llama-tied/pp2-sharding2-v1", "--pp 2 --sharding 2 --strategy v1"),
        ("llama-fused/tp2", "llama-fused/single", "--tp 1"),
    ],
)
def test_each_new_rank_gets_its_own_state(tmp_path, source, target, flags, in_scheduler):
    native = convert(
        job(tmp_path, source, in_scheduler=in_scheduler), tmp_path / "n", "--to", "native"
    )
    expected = paddle_clip.state_of_ranks(samples.FOLDER / target)
    for start in (tmp_path / "job", native):
        ours = convert(start, tmp_path / f"from-{start.name}", "--to", "paddle", *flags.split())
        assert paddle_clip.read_state(ours, in_scheduler) == paddle_clip.plain(expected)


def test_every_replica_gets_a_file(tmp_path):
    ours = convert(job(tmp_path, "llama/single"), tmp_path / "ours", "--dp", 3)
    (expected,) = paddle_clip.plain(paddle_clip.state_of_ranks(LLAMA / "single"))
    assert paddle_clip.read_state(ours) == [expected] * 3


def test_state_that_has_no_place_is_refused(tmp_path):
    source = job(tmp_path, "llama-fused/single")
    for flags in (
        ["--fuse", "none"],
        ["--to", "paddle-unified"],
        ["--sharding", 2, "--strategy", "stage2"],
    ):
        assert "--drop clip-history" in refusal(source, tmp_path / "out", *flags)
        ours = convert(source, tmp_path / "dropped", *flags, "--drop", "clip-history", "--force")
        assert not list(ours.glob("adaptivenorm*"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shard_clip": True}, "shard_clip"),
        ({"steps": 8}, "not at one step"),
        ({"linear_99.w_0": {}}, "tensors that its rank does not have"),
    ],
)
def test_doubtful_state_stays_on_its_ranks(tmp_path, change, words):
    source = job(tmp_path, "llama/sharding2-v1")
    second = source / "adaptivenorm_clip_state_1.pth"
    with paddle_files.editing(second) as state:
        state |= change
    assert words in refusal(source, tmp_path / "out", "--sharding", 4)
    assert (convert(source, tmp_path / "same") / second.name).read_bytes() == second.read_bytes()
