"""Pipelines compute what one rank does, however their messages and gradients travel."""

import functools
import json

import pytest

from support.training import (
    LARGE,
    SMALL_PIECES,
    assert_follows,
    assert_same_state,
    large,
    refusal,
    train,
    write_config,
)

RUN = (
    "--steps 4 --seq-len 11 --global-batch 13 --lr 3e-3 --clip 0.5 --weight-decay 0.1 "
    f"--dropout 0.1 --attention-dropout 0.1 --precision fp32 {SMALL_PIECES}"
)
MODELS = {
    "plain": {"num_hidden_layers": 6, "attention_bias": True},
    "tied": {"num_hidden_layers": 6, "tie_word_embeddings": True},
    "experts": {
        "model_type": "mixtral",
        "num_hidden_layers": 4,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "output_router_logits": True,
        "router_aux_loss_coef": 0.5,
    },
    "deep": {"num_hidden_layers": 10},
}
UNBALANCED = "--pp 3 --vpp 2 --micro-batch 2"  # 7 micro-batches, and the last is short


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    """Makes each run once."""

    @functools.cache
    def run(model, flags=""):
        folder = tmp_path_factory.mktemp("run")
        return train(folder / "run", "--model", write_config(folder, **MODELS[model]), RUN, flags)

    return run


def assert_same_bits(run, expected):
    assert run.curve == expected.curve
    assert_same_state(run.last, expected.last)


@pytest.mark.parametrize(
    ("model", "topology", "schedule"),
    [
        ("tied", UNBALANCED, "interleaved 1F1B, of 7"),
        ("plain", "--pp 4 --micro-batch 5 --recompute", "1F1B, of 3"),
        ("tied", "--stage-layers 0,6,0 --micro-batch 13", "1F1B, of 1"),
        ("tied", "--pp 2 --stage-layers 1,3,2,0 --micro-batch 5", "interleaved FthenB, of 3"),
        # Only one sharding rank has samples in its last micro-batch.
        ("tied", "--pp 2 --vpp 3 --sharding 3 --micro-batch 1", "interleaved 1F1B, of 5"),
        ("tied", "--dp 2 --sharding 2 --tp 2 --pp 2 --strategy v2 --overlap", "1F1B, of 4"),
        large("plain", "--dp 2 --sharding 2 --tp 2 --pp 2 --vpp 3", "interleaved 1F1B, of 4"),
        ("experts", "--pp 2 --vpp 2 --ep 2 --overlap", "interleaved 1F1B, of 7"),
        large("experts", "--pp 2 --ep 2 --dp 4 --sharding 2 --strategy v2 --overlap", "1F1B, of 2"),
        large("tied", "--pp 9", "1F1B, of 13"),
        large("plain", "--pp 3 --vpp 2 --dp 3 --tp 3 --overlap", "interleaved FthenB, of 5"),
    ],
)
def test_follows_one_rank(run_of, model, topology, schedule):
    expected = run_of(model)
    assert min(expected.column("grad_norm")) > 0.5, "clipping must be active"
    run = run_of(model, topology)
    assert f"the schedule is {schedule} micro-batch" in run.stderr
    assert_follows(run, expected, with_moments=True)


@pytest.mark.parametrize(
    ("model", "topology"),
    [
        ("tied", UNBALANCED),
        ("plain", "--pp 2 --vpp 3"),
        large("deep", "--pp 4 --stage-layers 1,1,2,1,1,2,1,1"),
        large("deep", "--pp 5 --vpp 2"),
        large("deep", "--pp 5 --vpp 2 --micro-batch 2"),
    ],
)
def test_unbatched_transfers_change_no_bit(run_of, model, topology):
    assert_same_bits(run_of(model, f"{topology} --no-batch-p2p"), run_of(model, topology))


@pytest.mark.parametrize(
    "topology",
    [
        "--pp 2 --vpp 3 --sharding 3 --micro-batch 1",
        "--pp 2 --dp 2 --delay-scale --micro-batch 3 --precision bf16",
        "--dp 2 --sharding 2 --strategy stage3 --micro-batch 3",
        large("--pp 3 --sharding 2 --strategy v2 --delay-scale"),
        large("--dp 2 --sharding 2 --strategy stage2"),
        large("--dp 3 --sharding 2 --strategy v2 --no-main-grads --precision bf16"),
    ],
)
def test_overlap_and_released_gradients_change_no_bit(run_of, topology):
    run = run_of("tied", f"{topology} --overlap --release-grads")
    assert_same_bits(run, run_of("tied", topology))


def test_delayed_scaling_gives_the_same_gradient(run_of):
    """Adam would hide a wrong factor in the weights, but not in its moments."""
    expected = run_of("tied", "--micro-batch 5")
    run = run_of("tied", "--micro-batch 5 --delay-scale")
    assert_follows(run, expected, tolerance=1e-5, with_moments=True)
    assert run.curve != expected.curve, "a third is rounded, so the order must show"


def test_a_rising_batch_resumes_on_the_right_sample(tmp_path):
    """Each rank has from 2 to 7 micro-batches: FthenB, then balanced and unbalanced 1F1B."""
    config = write_config(tmp_path, num_hidden_layers=4)
    first = ("--model", config, RUN, "--steps 7 --global-batch 14 --ramp-from 4 --ramp-steps 5")
    topology = f"--pp 2 --vpp 2 --sharding 2 --micro-batch 1 --overlap {SMALL_PIECES}"
    expected = train(tmp_path / "unbroken", *first, topology, "--delay-scale --save-every 1")
    positions = [
        json.loads((expected.output / f"checkpoint-{step}/reshard.json").read_text())["run"]
        for step in range(1, 8)
    ]
    assert [run["consumed_samples"] for run in positions] == [4, 10, 18, 28, 40, 54, 68]
    assert_follows(expected, train(tmp_path / "alone", *first))
    for step in range(1, 7) if LARGE else [2]:
        start = expected.output / f"checkpoint-{step}"
        run = train(tmp_path / f"from-{step}", "--resume", start, topology)
        assert run.curve == {k: values for k, values in expected.curve.items() if k > step}
        assert_same_state(run.last, expected.last)


def test_a_ramp_takes_the_samples_of_its_batches(tmp_path):
    """Without learning, a step's loss is the mean of its samples' own."""
    still = ("--model", write_config(tmp_path), "--seq-len 8 --lr 0 --precision fp32")
    each = train(tmp_path / "each", *still, "--global-batch 1 --steps 11").column("loss")
    ramp = "--ramp-from 1 --ramp-steps 3 --ramp-unit 2 --global-batch 5 --steps 3"
    run = train(tmp_path / "ramp", *still, ramp)
    means = [sum(each[a:b]) / (b - a) for a, b in [(0, 2), (2, 4), (4, 8)]]
    assert run.column("loss") == pytest.approx(means, rel=1e-6)


def test_resumes_from_a_pipeline_in_stage_3_and_back(run_of, tmp_path):
    expected = run_of("tied")
    pipeline = f"--pp 3 --vpp 2 --sharding 2 --strategy v2 --overlap {SMALL_PIECES}"
    train(
        tmp_path, "--model", expected.output.with_name("config.json"), RUN, pipeline, "--stop-at 1"
    )
    stage3 = f"--tp 2 --sharding 2 --strategy stage3 {SMALL_PIECES}"
    assert "vpp 2" in train(tmp_path, "--resume auto --stop-at 2", stage3).stderr
    run = train(tmp_path, "--resume auto", pipeline, "--save-format paddle")
    assert run.column("step") == [1, 2, 3, 4]
    cells = json.loads((run.last / "model_meta.json").read_text())["sharding_metas"]
    assert [cell["enable_overlap"] for cell in cells.values()] == [True] * 3
    assert_follows(run, expected, with_moments=True)


def test_paddles_words_mean_the_same_as_flags(tmp_path):
    arguments = {
        "pipeline_parallel_degree": 2,
        "virtual_pp_degree": 2,
        "pipeline_parallel_config": "disable_batch_p2p_comm enable_delay_scale_loss enable_timer "
        "enable_release_grads enable_dp_comm_overlap",
        "skip_profile_timer": True,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "global_batch_size": 10,
        "init_global_batch_size": 4,
        "batch_size_warmup_steps": 2,
    }
    (tmp_path / "args.json").write_text(json.dumps(arguments))
    common = ("--model", write_config(tmp_path, num_hidden_layers=4), "--steps 3 --seq-len 8")
    run = train(tmp_path / "run", *common, "--args", tmp_path / "args.json")
    flags = "--micro-batch 2 --ramp-from 4 --ramp-steps 2 --ramp-unit 2 --global-batch 10"
    assert_follows(run, train(tmp_path / "flags", *common, flags, "--delay-scale"), 1e-6)
    assert "keys of --args" not in run.stderr
    assert "--overlap has no effect without --dp" in run.stderr
    assert "interleaved FthenB, of 2 micro-batches, with unbatched transfers" in run.stderr
    assert json.loads((run.last / "reshard.json").read_text())["run"]["trainer"]["delay-scale"]
    assert (run.output / "timers.jsonl").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--vpp 2", "vpp 2 needs a pipeline"),
        ("--pp 2 --sharding 2 --strategy stage2", "which stage2 does not keep"),
        ("--pp 2 --sharding 2 --strategy stage3", "which stage3 does not keep"),
        ("--pp 2 --vpp 2", "pp 2 x vpp 2 does not divide the model's 6 layers"),
        (
            "--pp 2 --vpp 3 --ramp-from 1 --ramp-steps 2",
            "2 micro-batches in a step, but a rank has 1",
        ),
        ("--stage-layers 2,2", "adds up to 4, but the model has 6 layers"),
        ("--pp 2 --stage-layers 2,2,2", "lists 3 stages, but pp x vpp is 2"),
        ("--stage-layers 2,,4", '"2,,4" is no value for --stage-layers'),
        ("--stage-layers 6,", '"6," is no value for --stage-layers'),
        ("--stage-layers=-1,7", '"-1,7" is no value for --stage-layers'),
        ("--ep 2", "ep 2"),
        ("--ramp-from 4", "--ramp-from needs --ramp-steps"),
        ("--ramp-steps 4", "--ramp-steps needs --ramp-from"),
        ("--ramp-from 14 --ramp-steps 2", "above the --global-batch of 13"),
        ("--global-batch 16000000 --micro-batch 1", "too many; raise --micro-batch"),
    ],
)
def test_refuses_at_start_up(tmp_path, flags, words):
    config = write_config(tmp_path, **MODELS["plain"])
    assert words in refusal(tmp_path / "run", "--model", config, RUN, flags)
    assert not (tmp_path / "run/metrics.jsonl").exists()
