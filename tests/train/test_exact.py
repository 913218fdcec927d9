"""With --exact, no change of topology changes a bit of the run."""

import functools
import random

import numpy as np
import pytest

from support import logical
from support.program import convert
from support.training import (
    FAMILIES,
    LARGE,
    SMALL_PIECES,
    TRAINER,
    assert_follows,
    assert_same_state,
    refusal,
    state_of,
    train,
    write_config,
)

STEPS = 6
RUN = (
    f"--steps {STEPS} --seq-len 19 --global-batch 13 --lr 3e-3 --clip 0.5 --weight-decay 0.1 "
    "--dropout 0.1 --attention-dropout 0.1"
)
EXPERTS = {"model_type": "mixtral", "num_local_experts": 6, "output_router_logits": True}
# The changes to the config, the flags, and the degrees of tp that Paddle's files can hold.
MODELS = {
    "tied": ({"tie_word_embeddings": True}, "--precision bf16", (1, 2, 3, 6)),
    "experts": (EXPERTS, "--precision bf16 --adaptive-clip --clip-start 1", (1, 2)),
    "fp32": (
        {"model_type": "qwen2", "num_key_value_heads": 6, "vocab_size": 256},
        "--precision fp32",
        (1, 2),
    ),
    "qwen3_moe": (FAMILIES["qwen3_moe"], "--precision bf16", (1, 2)),
}
SWITCHES = ("--recompute", "--overlap", "--no-batch-p2p", "--delay-scale", "--release-grads")
MAX_RANKS = 6
SEEDS = range(20 if LARGE else 1)


@pytest.fixture(autouse=True)
def _threads_that_do_not_spin(monkeypatch):
    """Some topologies have more threads than there are cores."""
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Gives the flags that start a model's run, and that run on one rank."""

    @functools.cache
    def run(model, mode="--exact"):
        folder = tmp_path_factory.mktemp("alone")
        changes, flags, _ = MODELS[model]
        start = (
            "--model",
            write_config(folder, **changes | {"num_hidden_layers": 4}),
            RUN,
            flags,
            mode,
        )
        return start, train(folder / "run", *start, "--threads 1")

    return run


def draw_topology(rng, model):
    degrees = {}
    while not 1 < np.prod(list(degrees.values())) <= MAX_RANKS:
        degrees = {axis: rng.choice((1, 2, 3)) for axis in ("dp", "sharding")}
        degrees |= {"tp": rng.choice((1, 2, 3, 6)), "pp": rng.choice((1, 2, 3))}
    strategies = ("v1", "v2") if degrees["pp"] > 1 else ("v1", "v2", "stage2", "stage3")
    flags = degrees | {
        "strategy": rng.choice(strategies),
        "ep": rng.choice((1, degrees["dp"], degrees["dp"]))
        if model in ("experts", "qwen3_moe")
        else 1,
        "vpp": rng.choice((1, 2)) if degrees["pp"] == 2 else 1,
        "threads": rng.choice((1, 2)),
        "bucket-mb": rng.choice((0.003, 0.02, 256)),
        "segment-size": 1000,
    }
    flags["micro-batch"] = rng.choice((1, 2) if flags["vpp"] > 1 else (1, 2, 5))
    switches = [switch for switch in SWITCHES if rng.random() < 0.5]
    return " ".join([*(f"--{key} {value}" for key, value in flags.items()), *switches])


def train_in_legs(folder, start, model, seed):
    """Trains in three legs, and returns their curve and last checkpoint. One change goes through
    Paddle's files, which have yet another topology."""
    rng = random.Random(f"{model} {seed}")
    stops = [*sorted(rng.sample(range(1, STEPS), 2)), STEPS]
    offline = rng.choice(stops[:2])
    curve = {}
    for stop in stops:
        topology = draw_topology(rng, model)
        print(f"up to step {stop}: {topology}")
        run = train(folder / str(stop), *start, topology, "--stop-at", stop)
        curve |= run.curve
        checkpoint = run.last
        if stop == offline:
            layout = f"--tp {rng.choice(MODELS[model][2])} --pp {rng.choice((1, 2))} --vpp 1 "
            layout += f"--sharding {rng.choice((1, 2, 3))} --strategy {rng.choice(('v1', 'v2'))}"
            checkpoint = convert(checkpoint, folder / "paddle", "--to", "paddle", *layout.split())
        start = ("--resume", checkpoint)
    return curve, run.last


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model", MODELS)
def test_random_changes_of_topology_change_no_bit(alone, tmp_path, model, seed):
    start, expected = alone(model)
    assert min(expected.column("grad_norm")) > 0.5, "clipping must be active"
    curve, last = train_in_legs(tmp_path, start, model, seed)
    assert curve == expected.curve
    assert_same_state(last, expected.last)


def test_without_exact_the_same_changes_show(alone, tmp_path):
    start, expected = alone("tied", "--no-exact")
    curve, last = train_in_legs(tmp_path, start, "tied", 0)
    assert curve.keys() == expected.curve.keys()
    assert curve[STEPS] != expected.curve[STEPS]
    assert logical.facts(state_of(last)) != logical.facts(state_of(expected.last))


@pytest.mark.parametrize(
    ("model", "topology"),
    [
        ("tied", "--tp 3 --sharding 2 --strategy stage3"),  # key-value heads on every rank
        ("tied", "--tp 2 --sharding 2 --strategy stage2 --micro-batch 3"),  # and divided
        ("experts", "--tp 2 --ep 3 --micro-batch 2"),
        ("qwen3_moe", "--tp 3 --ep 2"),  # each rank has all keys, and some of the queries
    ],
)
def test_chosen_topologies_change_no_bit(alone, tmp_path, model, topology):
    start, expected = alone(model)
    run = train(tmp_path, *start, SMALL_PIECES, topology)
    assert run.curve == expected.curve
    assert_same_state(run.last, expected.last)


def test_sequences_longer_than_a_band_of_logits_change_no_bit(tmp_path):
    """128 rows of these logits fill a band."""
    sizes = {"vocab_size": 140000, "hidden_size": 8, "num_attention_heads": 2}
    config = write_config(tmp_path, num_hidden_layers=1, **sizes)
    flags = ("--model", config, "--exact --steps 1 --seq-len 131 --global-batch 2")
    expected = train(tmp_path / "one", *flags)
    run = train(tmp_path / "two", *flags, "--tp 2 --micro-batch 1")
    assert run.curve == expected.curve
    assert_same_state(run.last, expected.last)


@pytest.mark.parametrize("model", ["tied", "experts"])
def test_follows_the_ordinary_mode(alone, tmp_path, model):
    start, _ = alone(model)
    exact = train(tmp_path / "exact", *start, "--precision fp32")
    assert_follows(exact, train(tmp_path / "usual", *start, "--precision fp32 --no-exact"))


def test_follows_the_ordinary_curve_for_200_steps(tmp_path):
    flags = "--steps 200 --seq-len 16 --global-batch 4 --lr 2e-3 --threads 1"
    common = ("--model", write_config(tmp_path, num_hidden_layers=1), flags)
    exact = np.array(train(tmp_path / "exact", *common, "--exact").column("loss"))
    usual = np.array(train(tmp_path / "usual", *common).column("loss"))
    print("largest difference of the losses:", abs(exact - usual).max())
    assert usual[-20:].mean() < usual[0] - 2
    np.testing.assert_allclose(exact, usual, atol=0.02)


def test_the_grain_is_stored_and_guards_the_promise(tmp_path):
    common = ("--model", write_config(tmp_path), "--exact --steps 3 --seq-len 8 --stop-at 1")
    assert "exact, with grain 6 on" in train(tmp_path / "default", *common).stderr
    first = train(tmp_path / "first", *common, "--grain 2")
    resume = ("--resume", first.last, "--stop-at 2")
    same = train(tmp_path / "same", *resume)
    assert "exact, with grain 2 on" in same.stderr
    assert "will differ" not in same.said
    assert "--tp 3 does not divide the grain of 2" in refusal(tmp_path / "tp", *resume, "--tp 3")
    for change in ("--grain 3", "--kernels reference"):
        run = train(tmp_path / change.split()[0], *resume, change)
        assert "the bits will differ from those of an unbroken run" in run.said
    other = train(tmp_path / "other", *common, "--kernels reference --stop-at 1")
    assert "give --exact to go on" in refusal(other.output, "--resume auto")
    assert "exact, with" not in train(tmp_path / "usual", *resume, "--no-exact").stderr


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "--grain 2", "--grain needs --exact"),
        ({}, "--exact --no-main-grads", "leave out --no-main-grads"),
        ({"model_type": "mistral", "vocab_size": 257}, "--exact --tp 2", "cannot pad 'lm_head"),
    ],
)
def test_what_would_break_the_promise_is_refused(tmp_path, changes, flags, message):
    config = write_config(tmp_path, **changes)
    assert message in refusal(tmp_path / "run", "--model", config, "--steps 1", flags)


def test_ranks_with_different_kernels_are_refused(tmp_path):
    common = ["--model", write_config(tmp_path), "--exact --steps 1"]
    other = [": -n 1", TRAINER, "--data", tmp_path / "config.json", "--output", tmp_path / "run"]
    launcher = ["mpirun --allow-run-as-root --oversubscribe -q -n 1"]
    arguments = (*common, "--seq-len 8", *other, *common, "--seq-len 8 --kernels reference")
    message = refusal(tmp_path / "run", *arguments, launcher=launcher)
    assert "--exact needs machines of one kind, but this rank has reference kernels" in message


def test_overflow_is_an_error(tmp_path):
    """After one wild step, the gradient is huge, but finite."""
    common = ("--model", write_config(tmp_path), "--steps 2 --seq-len 8 --lr 1000")
    assert max(train(tmp_path / "usual", *common).column("grad_norm")) > 2**19
    assert "would overflow the accumulators" in refusal(tmp_path / "run", *common, "--exact")
    assert not list((tmp_path / "run").glob("checkpoint*"))
