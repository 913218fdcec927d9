"""Every topology computes what one rank does, and sharding saves the memory that it should."""

import functools

import numpy as np
import pytest

from support.training import (
    SMALL_PIECES,
    assert_follows,
    assert_same_state,
    large,
    refusal,
    state_of,
    train,
    write_config,
)

# No number of data ranks divides 7 samples, and with 12 some ranks get none.
RUN = (
    "--steps 5 --seq-len 19 --global-batch 7 --lr 3e-3 --clip 0.5 --weight-decay 0.1 "
    f"--dropout 0.1 --attention-dropout 0.1 {SMALL_PIECES}"
)
MODELS = {
    "plain": {},
    "tied, with biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "odd vocabulary": {"model_type": "qwen2", "vocab_size": 257, "pad_token_id": 32},
}
MPIRUN = [
    "env HWLOC_COMPONENTS=-gl,-opencl,-pci,-linuxio mpirun --allow-run-as-root --oversubscribe -q",
    "--mca mpi_yield_when_idle 1 --mca pml ob1 --mca odls_base_sigkill_timeout 0",
]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Gives a model's config, and its run on one rank."""

    @functools.cache
    def run(model, precision="fp32"):
        folder = tmp_path_factory.mktemp("alone")
        config = write_config(folder, **MODELS[model])
        return config, train(folder / "run", "--model", config, RUN, "--precision", precision)

    return run


@pytest.mark.parametrize(
    ("model", "topology"),
    [
        ("plain", "--micro-batch 2"),
        ("plain", "--kernels reference"),
        large("plain", "--dp 3 --micro-batch 1"),
        large("plain", "--tp 2"),
        large("tied, with biases", "--tp 3 --dp 2 --sharding 2 --strategy v2"),
        large("odd vocabulary", "--tp 2 --dp 2 --sharding 2 --strategy stage2"),
        ("tied, with biases", "--tp 3"),
        large("odd vocabulary", "--tp 6"),
        ("plain", "--sharding 3 --strategy v1"),
        large("tied, with biases", "--sharding 5 --strategy v2"),
        ("tied, with biases", "--sharding 3 --strategy stage2 --micro-batch 2"),
        ("tied, with biases", "--sharding 3 --strategy stage3 --micro-batch 2 --recompute"),
        ("odd vocabulary", "--tp 2 --sharding 2 --strategy stage2"),
        large("plain", "--tp 2 --dp 2 --sharding 3 --strategy v1"),
        ("tied, with biases", "--tp 2 --dp 2 --sharding 3 --strategy v2"),
        large("odd vocabulary", "--tp 2 --dp 3 --sharding 2 --strategy stage3"),
        large("plain", "--dp 3 --sharding 4 --strategy stage3"),
    ],
)
def test_follows_one_rank(alone, tmp_path, model, topology):
    config, expected = alone(model)
    assert min(expected.column("grad_norm")) > 0.5, "clipping must be active"
    run = train(tmp_path, "--model", config, RUN, "--precision fp32", topology)
    assert_follows(run, expected, with_moments=True)


@pytest.mark.parametrize(
    "topology", ["--tp 2 --sharding 2 --strategy v2", "--dp 2 --no-main-grads --micro-batch 1"]
)
def test_bf16_stays_near_fp32(alone, tmp_path, topology):
    config, expected = alone("tied, with biases")
    assert_follows(train(tmp_path, "--model", config, RUN, topology), expected, tolerance=0.03)


def test_strategies_give_the_same_bits_as_plain_dp(tmp_path):
    """Without clipping, whose norm is summed in another order."""
    common = ("--model", write_config(tmp_path), RUN, "--clip 0")
    expected = train(tmp_path / "dp", *common, "--dp 3")
    for strategy in ("v1", "v2", "stage2", "stage3"):
        run = train(tmp_path / strategy, *common, "--sharding 3 --strategy", strategy)
        assert run.column("loss") == expected.column("loss")
        assert_same_state(run.last, expected.last)


@pytest.mark.parametrize(
    ("precision", "change"), [("bf16", "--recompute"), ("fp32", "--no-main-grads")]
)
def test_changes_no_bit(alone, tmp_path, precision, change):
    config, expected = alone("plain", precision)
    run = train(tmp_path, "--model", config, RUN, "--precision", precision, change)
    assert run.curve == expected.curve
    assert_same_state(run.last, expected.last)


@pytest.mark.parametrize("change", ["--dropout 0", "--attention-dropout 0", "--seed 1"])
def test_changes_the_first_loss(alone, tmp_path, change):
    config, expected = alone("plain")
    run = train(tmp_path, "--model", config, RUN, "--precision fp32 --stop-at 1", change)
    assert abs(run.column("loss")[0] - expected.column("loss")[0]) > 1e-4


def test_dp_fills_the_ranks_of_a_launcher(alone, tmp_path):
    config, expected = alone("plain")
    common = ("--model", config, RUN, "--precision fp32 --tp 2")
    run = train(tmp_path / "run", *common, launcher=[*MPIRUN, "-n 4"])
    assert "dp 2" in run.stderr
    assert_follows(run, expected)
    message = refusal(tmp_path / "odd", *common, launcher=[*MPIRUN, "-n 3"])
    assert "takes 2 ranks, but the launcher started 3" in message

    (tmp_path / "args.json").write_text('{"sharding": "stage2"}')
    paddles = ("--stop-at 1 --args", tmp_path / "args.json")
    run = train(tmp_path / "paddle", *common, *paddles, launcher=[*MPIRUN, "-n 4"])
    assert "on tp 2, sharding 2 (stage2)" in run.stderr


def test_memory_is_divided(tmp_path):
    config = write_config(tmp_path, hidden_size=96, intermediate_size=256, num_hidden_layers=16)
    common = ("--model", config, "--steps 1 --seq-len 32 --global-batch 1 --micro-batch 1")
    whole = train(tmp_path / "whole", *common)
    parameters = sum(a.size for key, a in state_of(whole.last).items() if "/" not in key)
    bytes_each = {"weights": 2, "gradients": 4, "optimizer": 12}
    # A quarter, and where a layer is gathered, a sixteenth more.
    shares = {
        "--sharding 4 --strategy v1": (1, 1, 0.25),
        "--sharding 4 --strategy v2": (1, 1, 0.25),
        "--sharding 4 --strategy stage2": (1, 0.31, 0.25),
        "--sharding 4 --strategy stage3 --segment-size 100": (0.31, 0.31, 0.25),
        "--tp 2": (0.5, 0.5, 0.5),
    }
    for number, (topology, expected) in enumerate(shares.items()):
        run = train(tmp_path / str(number), *common, topology)
        for (purpose, size), share in zip(bytes_each.items(), expected, strict=True):
            assert len(run.bytes_of(purpose)) == int(topology.split()[1])
            np.testing.assert_allclose(run.bytes_of(purpose), parameters * size * share, rtol=0.07)

    recomputing = train(tmp_path / "recomputing", *common, "--recompute")
    assert recomputing.bytes_of("activations")[0] < 0.35 * whole.bytes_of("activations")[0]
