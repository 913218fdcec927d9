"""Mixtures of experts on every topology. tests/interop compares one rank with transformers."""

import pytest

from support.program import convert
from support.training import (
    SMALL_PIECES,
    assert_follows,
    assert_same_state,
    refusal,
    train,
    write_config,
)

EXPERTS = {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2}
RUN = (
    "--steps 4 --seq-len 19 --global-batch 7 --lr 3e-3 --clip 0.5 --dropout 0.1 --precision fp32 "
    f"--balance-loss 0.5 {SMALL_PIECES}"
)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("model"), **EXPERTS)


@pytest.fixture(scope="module")
def alone(config):
    return train(config.parent / "run", "--model", config, RUN)


@pytest.mark.parametrize(
    "topology",
    [
        "--ep 3 --micro-batch 1 --recompute",  # the last pass of two ranks is empty
        "--ep 2 --dp 4",
        "--ep 2 --tp 2",
        "--pp 2 --micro-batch 2",  # the loads of all layers reach each stage
        "--ep 2 --sharding 2 --strategy stage3 --micro-batch 1",
    ],
)
def test_follows_one_rank(config, alone, tmp_path, topology):
    assert min(alone.column("grad_norm")) > 0.5, "clipping must be active"
    run = train(tmp_path, "--model", config, RUN, topology)
    assert_follows(run, alone, with_moments=True)


def test_each_expert_returns_to_its_rank(config, alone, tmp_path):
    first = train(tmp_path / "first", "--model", config, RUN, "--ep 2 --stop-at 2")
    assert max(first.bytes_of("optimizer")) < 0.7 * alone.bytes_of("optimizer")[0]
    paddle = convert(first.last, tmp_path / "paddle", "--to", "paddle", "--ep", "3")
    assert_same_state(paddle, first.last)
    assert_follows(train(tmp_path / "offline", "--resume", paddle, "--ep 3"), alone)
    assert_follows(train(tmp_path / "at resume", "--resume", first.last), alone)

    for path in paddle.glob("optimizer*moe01*"):
        path.unlink()
    assert "moe01" in refusal(tmp_path / "short", "--resume", paddle)


def test_the_config_asks_for_the_balancing_loss_as_in_transformers(tmp_path):
    def first_step(name, *flags, **changes):
        config = write_config(tmp_path, router_aux_loss_coef=0.25, **EXPERTS, **changes)
        return train(tmp_path / name, "--model", config, "--steps 1 --seq-len 32", *flags)

    without = first_step("without")
    asked = first_step("asked", output_router_logits=True)
    assert "no balancing loss" in without.stderr
    assert "no balancing loss" not in asked.stderr
    assert asked.curve == first_step("flag", "--balance-loss 0.25").curve
    # An even spread gives the number of experts that a token chooses.
    assert 2 <= (asked.column("loss")[0] - without.column("loss")[0]) / 0.25 < 2.5


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        (EXPERTS | {"num_experts_per_tok": 7}, "", "cannot choose 7 of 6 experts"),
        (EXPERTS | {"router_jitter_noise": 0.1}, "", '"router_jitter_noise" is 0.1'),
        (EXPERTS, "--ep 4", "ep 4 does not divide the model's 6 experts"),
    ],
)
def test_refusals(tmp_path, changes, flags, message):
    config = write_config(tmp_path, **changes)
    assert message in refusal(tmp_path / "run", "--model", config, "--steps 1", flags)
