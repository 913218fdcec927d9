"""A resumed run goes on as if it had not stopped, from any format and on any topology."""

import json
import math
import shutil

import numpy as np
import pytest

from support import logical, samples, torch_files
from support.program import convert
from support.training import (
    SMALL_PIECES,
    TEXT,
    assert_follows,
    assert_same_state,
    large,
    refusal,
    state_of,
    train,
    write_config,
)

# A resumed run is told none of this.
RUN = (
    "--steps 12 --seq-len 16 --global-batch 5 --lr 3e-3 --min-lr 1e-4 --warmup-steps 4 --seed 7 "
    "--schedule cosine --weight-decay 0.1 --beta2 0.9 --dropout 0.1 --attention-dropout 0.2"
)
PADDLE = samples.FOLDER / "llama"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    config = write_config(folder)
    return train(folder / "run", "--model", config, RUN, "--precision fp32 --save-every 2")


@pytest.fixture
def tokens(tmp_path):
    """Within the vocabulary of Paddle's samples."""
    path = tmp_path / "tokens.bin"
    (np.arange(2000) * 7 % 42).astype("<u2").tofile(path)
    return path


@pytest.mark.parametrize(
    "topology",
    [
        "--micro-batch 2",
        "--precision fp32",
        "--sharding 2 --strategy stage3 --micro-batch 1",
        "--tp 2 --sharding 2 --strategy v2 --save-format paddle",
        large("--tp 3 --sharding 2 --strategy v1"),
        large("--dp 2 --sharding 2 --strategy stage2 --no-main-grads"),
        large("--pp 2 --dp 2 --sharding 2 --strategy v2 --overlap --save-format paddle"),
    ],
)
def test_resuming_twice_changes_no_bit(tmp_path, topology):
    first = ("--model", write_config(tmp_path), RUN, SMALL_PIECES, topology)
    expected = train(tmp_path / "unbroken", *first)
    train(tmp_path / "run", *first, "--stop-at 2")
    train(tmp_path / "run", "--resume auto --stop-at 7", SMALL_PIECES, topology)
    run = train(tmp_path / "run", "--resume auto", SMALL_PIECES, topology)
    assert run.column("step") == list(range(1, 13))
    assert run.curve == expected.curve
    assert_same_state(run.last, expected.last)


def test_the_schedule_is_warm_up_then_cosine(unbroken):
    rise = [3e-3 * step / 4 for step in range(4)]
    fall = [1e-4 + 29e-4 * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]
    assert unbroken.column("lr") == pytest.approx(rise + fall)


@pytest.mark.parametrize(
    "target",
    [
        "--to safetensors",
        "--to hdf5",
        "--to dcp --sharding 2",
        "--to paddle-unified --sharding 2",
        "--to paddle-flex --tp 2",
        "--to paddle --tp 2 --pp 2 --sharding 3 --strategy v2 --fuse qkv,ffn",
        "--to native --pp 2 --sharding 2",
    ],
)
def test_resumes_from_what_the_converter_wrote(unbroken, tmp_path, target):
    converted = convert(unbroken.output / "checkpoint-6", tmp_path / "converted", *target.split())
    assert_follows(
        train(tmp_path / "run", "--resume", converted, "--sharding 2 --strategy v2"), unbroken
    )


def test_a_fitted_model_keeps_its_loss_on_every_topology(tmp_path):
    data = tmp_path / "short.txt"
    data.write_bytes(TEXT.read_bytes()[1000:1129])
    config = write_config(tmp_path, tie_word_embeddings=True)
    fit = "--steps 200 --stop-at 150 --seq-len 32 --global-batch 4 --lr 1e-2"
    run = train(tmp_path / "run", "--model", config, fit, "--data", data)
    assert run.column("loss")[0] > 5
    topologies = [
        "--dp 2",
        "--pp 2",
        "--sharding 3 --strategy v1",
        "--sharding 2 --strategy v2 --tp 2 --save-format paddle",
        "--sharding 3 --strategy stage3",
        "--sharding 2 --strategy stage2 --precision fp32",
        "--precision bf16",
    ]
    for number, topology in enumerate(topologies, 1):
        stop = f"--stop-at {150 + 2 * number}"
        run = train(tmp_path / "run", "--resume auto --data", data, stop, SMALL_PIECES, topology)
    assert len(run.column("loss")) == 164
    assert max(run.column("loss")[149:]) < 0.1


@pytest.mark.parametrize(
    ("sample", "topology"),
    [("tp2-pp2-sharding2-v2", "--sharding 3"), ("sharding2-stage3", "--pp 2 --vpp 2 --tp 2")],
)
def test_loads_every_bit_that_paddle_saved(tmp_path, tokens, sample, topology):
    """The run is at its last step already, so it saves what it loaded."""
    flags = f"--steps 2 --seq-len 16 --strategy v2 {topology}"
    train(tmp_path / "run", "--resume", PADDLE / sample, "--data", tokens, flags, SMALL_PIECES)
    expected = {k: a for k, a in logical.expected("llama").items() if not k.endswith("_pow")}
    assert logical.facts(state_of(tmp_path / "run/checkpoint-2")) == logical.facts(expected)


@pytest.mark.parametrize("sample", ["dcp/dp3", "deepspeed/zero3-dp4", "megatron/tp2-dp2-buckets"])
def test_loads_every_bit_that_pytorchs_frameworks_saved(tmp_path, tokens, sample):
    model = ["--model", torch_files.config_of(sample)[1], "--data", tokens]
    flags = "--steps 3 --seq-len 16 --tp 2 --save-format", sample.split("/")[0]
    train(tmp_path / "run", "--resume", torch_files.DATA / sample, *model, *flags)
    expected = logical.read(torch_files.expected_of(sample))
    assert logical.facts(state_of(tmp_path / "run/checkpoint-3")) == logical.facts(expected)


def test_takes_only_the_weights_of_a_model(tmp_path, tokens):
    flags = "--steps 1 --seq-len 16 --lr 0 --beta1 0 --sharding 2"
    run = train(tmp_path / "run", "--model", PADDLE / "tp2", "--data", tokens, flags)
    assert run.column("step") == [1]
    state = state_of(run.last)
    for key, array in logical.expected("llama").items():
        if "/" not in key or key.endswith("/master"):
            np.testing.assert_array_equal(state[key], array, key)
        elif key.endswith("/moment2"):
            fresh = 0.001 * state[key.replace("moment2", "moment1")] ** 2
            np.testing.assert_allclose(state[key], fresh, rtol=1e-5, atol=1e-30)


def test_missing_optimizer_state_needs_consent(unbroken, tmp_path):
    weights = convert(unbroken.output / "checkpoint-6", tmp_path / "weights", "--weights-only")
    message = refusal(tmp_path / "run", "--resume", weights, RUN, "--dp 2")
    assert "optimizer state" in message
    assert "--fresh-optimizer" in message
    run = train(tmp_path / "run", "--resume", weights, RUN, "--fresh-optimizer")
    assert run.curve == train(tmp_path / "model", "--model", weights, RUN, "--precision fp32").curve


@pytest.mark.parametrize("target", ["--to native --sharding 3", "--to paddle --tp 3"])
def test_each_rank_reads_only_its_part(unbroken, tmp_path, target):
    source = convert(unbroken.last, tmp_path / "source", *target.split())
    run = train(tmp_path / "run", "--resume", source, "--tp 2 --sharding 2 --strategy v2")
    whole = sum(array.nbytes for array in state_of(unbroken.last).values())
    # Paddle's three copies of the keys and values are compared.
    most = 0.3 if "native" in target else 0.36
    assert len(run.bytes_of("loaded")) == 4
    assert all(0.2 * whole < loaded < most * whole for loaded in run.bytes_of("loaded"))


def test_a_fresh_optimizer_counts_its_own_steps(unbroken, tmp_path):
    """Adam's first step moves each weight by the rate, and does so only with its own count."""
    source = unbroken.output / "checkpoint-6"
    flags = "--fresh-optimizer --schedule constant --warmup-steps 0 --lr 1e-3 --weight-decay 0"
    run = train(tmp_path / "run", "--resume", source, RUN, flags, "--stop-at 7")
    moved = state_of(run.last)["model.norm.weight"] - state_of(source)["model.norm.weight"]
    np.testing.assert_allclose(abs(moved), 1e-3, rtol=0.01)
    expected = train(tmp_path / "expected", "--resume", source, RUN, flags)
    assert train(tmp_path / "run", "--resume auto").curve == expected.curve


@pytest.mark.parametrize(
    ("missing", "words"),
    [
        ("optimizer.tp01.pdopt", "optimizer.tp01.pdopt"),
        ("model_state.tp01.pdparams", "model_state.tp01.pdparams"),
        ("scheduler.pdparams", "scheduler.pdparams, which holds the schedule, is missing"),
        ("trainer_state.json", "trainer_state.json, which holds the step, is missing"),
    ],
)
def test_a_missing_file_is_an_error(tmp_path, tokens, missing, words):
    source = shutil.copytree(PADDLE / "tp2", tmp_path / "source")
    (source / missing).unlink()
    flags = "--steps 4 --seq-len 16 --dp 2"
    assert words in refusal(tmp_path / "run", "--resume", source, "--data", tokens, flags)


def test_auto_passes_over_an_incomplete_checkpoint(unbroken, tmp_path):
    output = shutil.copytree(unbroken.output, tmp_path / "run")
    (output / "checkpoint-12/reshard.json").unlink()
    next((output / "checkpoint-10").glob("*.safetensors")).write_bytes(b"")
    run = train(output, "--resume auto")
    assert run.stderr.startswith("WARNING: passed over checkpoint-12")
    assert "WARNING: passed over checkpoint-10" in run.stderr
    assert (output / "abandoned-1/checkpoint-12").is_dir()
    assert "after step 8" in run.stderr
    assert run.column("step") == list(range(1, 13))
    assert run.curve == unbroken.curve
    assert_same_state(run.last, unbroken.last)


def test_auto_needs_a_checkpoint_and_if_any_does_not(tmp_path):
    flags = ("--model", write_config(tmp_path), RUN)
    assert "no checkpoint" in refusal(tmp_path / "run", *flags, "--resume auto")
    train(tmp_path / "run", *flags, "--resume if-any --stop-at 3")
    assert "after step 3" in train(tmp_path / "run", *flags, "--resume if-any").stderr
    assert "--resume auto" in refusal(tmp_path / "run", *flags)


def test_damage_that_one_rank_reads_ends_all(tmp_path):
    flags = ("--model", write_config(tmp_path), RUN, "--sharding 3 --precision fp32")
    run = train(tmp_path / "run", *flags, "--stop-at 1")
    victim = next(run.last.glob("*shard02*"))
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    victim.write_bytes(content)
    message = refusal(tmp_path / "run", *flags, "--resume auto")
    assert "rank 2" in message
    assert victim.name in message


def test_damage_is_found_in_a_block_that_no_rank_reads_whole(unbroken, tmp_path):
    source = shutil.copytree(unbroken.output / "checkpoint-6", tmp_path / "source")
    victim = next(source.glob("*.safetensors"))
    content = bytearray(victim.read_bytes())
    content[-100] ^= 1
    victim.write_bytes(content)
    flags = "--sharding 2 --strategy stage3 --segment-size 0"
    assert victim.name in refusal(tmp_path / "run", "--resume", source, flags)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"num_hidden_layers": 3}, "model.layers.2."), ({"rope_theta": 500}, '"rope_theta" is 500')],
)
def test_the_model_must_agree_with_the_checkpoint(unbroken, tmp_path, change, words):
    other = write_config(tmp_path, **change)
    message = refusal(tmp_path / "run", "--resume", unbroken.last, "--model", other)
    assert words in message.partition("disagree")[2]


@pytest.mark.parametrize("change", ["one byte", "longer", "--seq-len 8"])
def test_other_data_needs_consent(unbroken, tmp_path, change):
    text = bytearray(TEXT.read_bytes())
    (tmp_path / "copy.txt").write_bytes(text)
    flags = ("--resume", unbroken.output / "checkpoint-6", "--stop-at 7")
    flags += ("--data", tmp_path / "copy.txt")
    assert_follows(train(tmp_path / "same", *flags), unbroken, tolerance=0)

    text[len(text) // 2] ^= change == "one byte"
    (tmp_path / "copy.txt").write_bytes(text + b"more" * 9 * (change == "longer"))
    flags += (change,) * change.startswith("--")
    assert refusal(tmp_path / "other", *flags).endswith("give --drop dataloader")
    train(tmp_path / "other", *flags, "--drop dataloader")
    train(tmp_path / "other", "--resume auto --data", tmp_path / "copy.txt")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"gradient_accumulation_steps": 2}, "--global-batch 4"),
        (
            {
                "global_batch_size": 16,
                "init_global_batch_size": 2,
                "batch_size_warmup_steps": 4,
                "batch_size_warmup_increment": 2,
            },
            "--ramp-unit 4",
        ),
    ],
)
def test_more_ranks_do_not_change_the_batch_of_an_arguments_file(tmp_path, arguments, advice):
    (tmp_path / "args.json").write_text(json.dumps(arguments | {"per_device_train_batch_size": 2}))
    flags = (
        "--model",
        write_config(tmp_path),
        "--steps 3 --seq-len 8 --args",
        tmp_path / "args.json",
    )
    train(tmp_path / "run", *flags, "--stop-at 1")
    assert "checkpoint's" not in train(tmp_path / "run", *flags, "--resume auto --stop-at 2").stderr
    assert f"give {advice} to keep" in refusal(tmp_path / "run", *flags, "--resume auto --dp 2")
    run = train(tmp_path / "run", *flags, "--resume auto --dp 2", advice)
    assert_follows(run, train(tmp_path / "unbroken", *flags), 1e-2)


def test_flags_override_the_checkpoint_with_a_notice(unbroken, tmp_path):
    run = train(tmp_path, "--resume", unbroken.last, "--steps 13 --schedule constant --lr 0.003")
    assert "--schedule overrides the checkpoint's cosine" in run.stderr
    assert "--lr" not in run.stderr
    assert run.column("lr") == [0.003]
    manifest = json.loads((run.last / "reshard.json").read_text())
    assert manifest["run"]["consumed_samples"] == 13 * 5
