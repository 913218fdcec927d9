"""Paddle loads our state of adaptive clipping as tensors, and we read what it saves."""

import shutil

from support import paddle_clip, samples
from support.program import convert


def test_paddle_loads_and_saves_the_state(paddle, tmp_path):
    job = shutil.copytree(samples.FOLDER / "llama/single", tmp_path / "job")
    paddle_clip.add_state(job)
    ours = convert(job, tmp_path / "ours", "--sharding", 2, "--strategy", "v1")
    (ours / "reshard.json").unlink()
    counts = [paddle("resave_clip_state", path=path) for path in ours.glob("adaptivenorm*")]
    assert len(counts) == 2
    assert min(counts) > 0
    back = convert(ours, tmp_path / "back", "--sharding", 1)
    assert paddle_clip.read_state(back) == paddle_clip.read_state(job)
