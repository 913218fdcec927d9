"""Adaptive clipping in real runs. test_clipper.c has the published example."""

import json

import numpy as np
import pytest

from support.program import convert
from support.training import (
    SMALL_PIECES,
    assert_follows,
    assert_same_state,
    state_of,
    train,
    write_config,
)

RUN = (
    "--steps 6 --seq-len 19 --global-batch 4 --precision fp32 --clip 0.5 "
    f"--adaptive-clip --clip-start 1 --clip-beta 0.9 {SMALL_PIECES}"
)


def history_of(checkpoint):
    manifest = json.loads((checkpoint / "reshard.json").read_text())
    return manifest["run"]["trainer"]["clip-history"]


def gradients_of(run, step):
    """With --beta1 0, the first moment is the clipped gradient."""
    state = state_of(run.output / f"checkpoint-{step}")
    return {k.split("/")[0]: a.astype("f8") for k, a in state.items() if k.endswith("/moment1")}


def test_each_parameter_is_clipped_by_its_own_mean(tmp_path):
    """At a rate of 0, a run without clipping has the same gradients."""
    common = ("--model", write_config(tmp_path), RUN, "--lr 0 --beta1 0 --save-every 1")
    raw = train(tmp_path / "raw", *common, "--no-adaptive-clip --clip 0")
    run = train(tmp_path / "run", *common, "--tp 2 --sharding 2 --strategy v2")
    means, clips = {}, {}
    for step in range(1, 7):
        clipped = gradients_of(run, step)
        for name, gradient in gradients_of(raw, step).items():
            norm = np.linalg.norm(gradient)
            if step <= 2:
                factor = 0.5 / raw.curve[step][1]
                means[name] = min(means.get(name, norm), norm)
            else:
                factor = min(1, 1.04 * means[name] / norm)
                means[name] = 0.9 * means[name] + 0.1 * factor * norm
                clips[name] = clips.get(name, 0) + (factor < 1)
            assert np.linalg.norm(clipped[name] - factor * gradient) < 1e-4 * norm, (step, name)
        saved = history_of(run.output / f"checkpoint-{step}")["parameters"]
        assert {name: entry["norm_value"] for name, entry in saved.items()} == pytest.approx(
            means, rel=1e-4
        )
    assert {name: entry["clip_times"] for name, entry in saved.items()} == clips
    assert 0 < sum(clips.values()) < 4 * len(clips)


def test_the_history_goes_on_with_any_topology(tmp_path):
    topology = "--sharding 2"
    common = ("--model", write_config(tmp_path), RUN, "--lr 3e-3", topology)
    unbroken = train(tmp_path / "unbroken", *common, "--save-every 3")
    middle = unbroken.output / "checkpoint-3"
    same = train(tmp_path / "same", "--resume", middle, topology, SMALL_PIECES)
    assert_follows(same, unbroken, tolerance=0)
    assert_same_state(same.last, unbroken.last)
    assert history_of(same.last) == history_of(unbroken.last)

    paddle = convert(middle, tmp_path / "paddle", "--to", "paddle", "--tp", "2")
    assert_follows(train(tmp_path / "other", "--resume", paddle, "--tp 3"), unbroken)
    fresh = train(tmp_path / "fresh", "--resume", middle, "--fresh-clip")
    assert history_of(fresh.last)["steps"] == 3
    with pytest.raises(AssertionError):
        assert_follows(fresh, unbroken)


def test_a_missing_history_is_reported(tmp_path):
    first = train(tmp_path / "first", "--model", write_config(tmp_path), "--steps 2 --stop-at 1")
    run = train(tmp_path / "run", "--resume", first.last, "--adaptive-clip")
    assert "no history for --adaptive-clip" in run.stderr
