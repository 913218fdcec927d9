"""--evaluate and --eval-data. tests/interop compares their losses with transformers'."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import slow
from support.installation import IS_SANITIZED
from support.program import WITH_PEAK, convert, fingerprint, reshard
from support.training import (
    FAMILIES,
    SMALL_PIECES,
    TEXT,
    TRAINER,
    evaluate,
    evaluation,
    metrics_of,
    refusal,
    train,
    write_config,
)

LENGTH = "--seq-len 32"
MIB = 1 << 20


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """23 samples, and a rest that is none."""
    path = tmp_path_factory.mktemp("data") / "held-out.txt"
    path.write_bytes(TEXT.read_bytes()[2000 : 2000 + 23 * 32 + 9])
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("trained")
    config = write_config(folder, hidden_size=48, intermediate_size=64, num_hidden_layers=1)
    flags = "--steps 150 --lr 2e-2 --precision fp32 --global-batch 16 --eval-data"
    return train(folder / "run", "--model", config, LENGTH, flags, text)


@pytest.fixture(scope="module")
def exported(trained):
    return convert(trained.last, trained.output.parent / "hf", "--to", "hf")


def loss_of(model, data, *flags):
    return evaluate(model, data, LENGTH, *flags)["loss"]


def held_out(run):
    return {r["step"]: r["eval_loss"] for r in metrics_of(run.output) if "eval_loss" in r}


def changed_copy(model, target, change=None, **config):
    shutil.copytree(model, target, ignore=shutil.ignore_patterns("reshard.json"))
    path = target / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    tensors = load_file(target / "model.safetensors")
    if change:
        change(tensors)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


@pytest.mark.parametrize(
    "target",
    [
        "--to hf",
        "--to paddle --tp 2 --sharding 2 --strategy v2",
        "--to megatron --tp 2",
        "--to dcp --dp 3",
        "--to deepspeed --sharding 2",
    ],
)
def test_every_format_gives_the_held_out_loss_of_training(trained, text, tmp_path, target):
    result = evaluate(convert(trained.last, tmp_path / "out", *target.split()), text, LENGTH)
    assert result == {"loss": pytest.approx(held_out(trained)[150], abs=1e-5), "tokens": 23 * 32}


def test_a_checkpoint_in_a_bucket(trained, text, bucket):
    assert loss_of(bucket.upload(trained.last, "run"), text) == loss_of(trained.last, text)


def test_weights_are_evaluated_and_not_their_masters(tmp_path, text):
    run = train(tmp_path / "run", "--model", write_config(tmp_path), "--steps 1 --seq-len 8")
    rounded = convert(run.last, tmp_path / "rounded", "--to", "hf")
    masters = convert(run.last, tmp_path / "masters", "--to", "hf", "--dtype", "fp32")
    assert loss_of(run.last, text) == loss_of(rounded, text) != loss_of(masters, text)


def test_two_swapped_heads_show(exported, text, tmp_path):
    def swap(tensors):
        heads = tensors["model.layers.0.self_attn.v_proj.weight"].reshape(2, -1)
        heads[:] = heads[::-1].copy()

    swapped = changed_copy(exported, tmp_path / "swapped", swap)
    assert loss_of(swapped, text) > loss_of(exported, text) + 0.3


def test_a_wrong_config_shows(exported, text, tmp_path):
    wrong = changed_copy(exported, tmp_path / "wrong", rope_theta=2.0)
    right = loss_of(exported, text)
    assert loss_of(wrong, text) > right + 0.05
    assert loss_of(wrong, text, "--config", exported / "config.json") == right


def test_fp8_is_evaluated_as_its_dequantised_weights(tmp_path, text):
    config = write_config(tmp_path, hidden_size=384, intermediate_size=128, num_hidden_layers=1)
    fresh = train(tmp_path / "run", "--model", config, "--steps 1 --seq-len 8")
    fp8 = convert(fresh.last, tmp_path / "fp8", "--to", "hf", "--dtype", "fp8")
    wide = convert(fp8, tmp_path / "wide", "--to", "hf", "--dtype", "fp32")
    assert loss_of(fp8, text) == loss_of(wide, text) != loss_of(fresh.last, text)


def test_bands_of_a_large_vocabulary_add_up(tmp_path):
    tokens = tmp_path / "tokens.bin"
    np.random.default_rng(0).integers(0, 17000, 5 * 32 + 1).astype("<u2").tofile(tokens)
    config = write_config(tmp_path, vocab_size=17000, tie_word_embeddings=True)
    flags = ("--steps 1 --lr 0.01 --precision fp32 --data", tokens, "--eval-data", tokens)
    run = train(tmp_path / "run", "--model", config, LENGTH, *flags)
    loss = loss_of(run.last, tokens, "--micro-batch 2")
    assert loss == pytest.approx(held_out(run)[1], abs=1e-5)


def test_exact_mode_gives_one_loss_for_any_pass_and_threads(exported, text):
    loss = loss_of(exported, text, "--exact --micro-batch 1 --threads 1")
    assert loss == loss_of(exported, text, "--exact --micro-batch 5 --threads 2")
    assert loss == pytest.approx(loss_of(exported, text), abs=1e-5)
    assert loss == pytest.approx(loss_of(exported, text, "--precision bf16"), abs=0.02)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_scaling": {"rope_type": "longrope", "factor": 4.0}}, '"rope_type" is "longrope"'),
        ({"hidden_act": "gelu"}, '"hidden_act" is "gelu"'),
        ({"model_type": "granite"}, '"model_type" is "granite"'),
        ({"model_type": "unheard_of"}, '"unheard_of"'),
        ({"model_type": "mistral", "sliding_window": 8}, '"sliding_window" is 8'),
        ({"num_hidden_layers": 2}, "model.layers.1."),
        ({"intermediate_size": 32}, "mlp."),
    ],
)
def test_refuses_a_config_by_name(exported, text, tmp_path, config, message):
    result = evaluation(changed_copy(exported, tmp_path / "model", **config), text, LENGTH)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_the_default_length_yields_to_short_data_and_to_a_window(exported, text, tmp_path):
    short = tmp_path / "short.txt"
    short.write_bytes(text.read_bytes()[:33])
    assert evaluate(exported, short) == {"loss": loss_of(exported, short), "tokens": 32}
    assert "lower --seq-len" in evaluation(exported, short, "--seq-len 33").stderr
    sliding = changed_copy(exported, tmp_path / "sliding", model_type="mistral", sliding_window=32)
    assert evaluate(sliding, text) == evaluate(exported, text, LENGTH)


def test_refuses_text_wherever_the_tokenizer_lies(exported, text, tmp_path):
    folder = changed_copy(exported, tmp_path / "run/checkpoint-1")
    assert "has no tokenizer" in evaluation(folder, text).stderr
    (folder / "tokenizer.json").write_text("{}")
    for model in (folder, folder.parent, folder / "model.safetensors"):
        result = evaluation(model, text)
        assert (result.returncode, result.stdout) == (2, "")
        assert f"{folder}/tokenizer.json" in result.stderr


@pytest.mark.parametrize("name", ["sentencepiece.bpe.model", "vocab.txt", "qwen.tiktoken"])
def test_finds_the_tokenizers_that_training_does(exported, text, tmp_path, name):
    folder = changed_copy(exported, tmp_path / "model")
    (folder / name).write_text("")
    message = refusal(tmp_path / "run", "--model", folder, "--data", text, "--steps 1", LENGTH)
    assert "has a tokenizer" in message
    assert message in evaluation(folder, text).stderr
    assert message in evaluation(exported, text, "--config", folder / "config.json").stderr


def test_experts_are_exact_in_any_pass_and_have_no_jitter(text, tmp_path):
    config = write_config(tmp_path, model_type="mixtral", num_local_experts=8)
    flags = ("--steps 1 --precision fp32 --eval-data", text)
    run = train(tmp_path / "run", "--model", config, LENGTH, *flags)
    loss = loss_of(run.last, text, "--exact --micro-batch 1")
    assert loss == loss_of(run.last, text, "--exact --micro-batch 5 --threads 2")
    assert loss == pytest.approx(held_out(run)[1], abs=1e-5)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"router_jitter_noise": 0.1}))
    noisy = loss_of(run.last, text, "--micro-batch 5 --config", config)
    assert noisy == pytest.approx(loss, abs=1e-5)


def test_refuses_weights_that_the_model_would_ignore_or_that_are_not_finite(
    exported, text, tmp_path
):
    bias = {"lm_head.bias": np.ones(258, "f4")}
    extra = changed_copy(exported, tmp_path / "extra", lambda tensors: tensors.update(bias))
    assert "lm_head.bias" in evaluation(extra, text).stderr
    lora = {"model.layers.0.mlp.up_proj.lora_A.weight": np.ones((2, 48), "f4")}
    tuned = changed_copy(exported, tmp_path / "tuned", lambda tensors: tensors.update(lora))
    assert "--base MODEL" in evaluation(tuned, text).stderr
    nan = changed_copy(exported, tmp_path / "nan", lambda t: t["model.norm.weight"].fill(np.nan))
    result = evaluation(nan, text)
    assert (result.returncode, result.stdout) == (2, "")
    assert "not finite" in result.stderr


@pytest.mark.parametrize(
    ("family", "topology"),
    [
        ("qwen3", "--pp 2 --vpp 2 --tp 2 --micro-batch 2"),
        ("ernie4_5", "--sharding 3 --strategy stage3 --micro-batch 4 --release-grads"),
        ("qwen3_moe", "--ep 2 --pp 2 --overlap --recompute"),
    ],
)
def test_held_out_data_changes_no_bit_on_any_topology(tmp_path, text, family, topology):
    config = write_config(tmp_path, **FAMILIES[family] | {"num_hidden_layers": 4})
    flags = (
        "--model",
        config,
        LENGTH,
        "--steps 3 --lr 1e-2 --dropout 0.1 --precision fp32 --exact",
    )
    plain = train(tmp_path / "plain", *flags)
    run = train(
        tmp_path / "run", *flags, topology, SMALL_PIECES, "--eval-every 2 --eval-data", text
    )
    assert run.curve == plain.curve
    assert fingerprint(run.last) == fingerprint(plain.last)
    assert list(held_out(run)) == [2, 3]
    assert held_out(run)[3] == pytest.approx(loss_of(run.last, text), abs=1e-5)


def test_bad_held_out_data_is_refused_before_the_first_step(tmp_path):
    tokens = tmp_path / "tokens.bin"
    np.array([1] * 60 + [300] * 40, "<u2").tofile(tokens)
    flags = ("--model", write_config(tmp_path), LENGTH, "--steps 2")
    assert "token 300 at position 60" in refusal(tmp_path / "run", *flags, "--eval-data", tokens)
    assert not metrics_of(tmp_path / "run")
    assert "needs --eval-data" in refusal(tmp_path / "run", *flags, "--eval-every 1")


def peak_of(folder, tokens, *flags, **sizes):
    """The bytes of a made-up model, the result, and the peak of the evaluation."""
    config = write_config(folder, **sizes)
    reshard("synth", config, folder / "model", "--to", "hf", "--dtype", "bf16")
    data = folder / "tokens.bin"
    np.resize(np.arange(257, dtype="<u2"), tokens + 1).tofile(data)
    command = [*WITH_PEAK, TRAINER, "--evaluate", "--model", folder / "model", "--data", data]
    lines = subprocess.check_output([*command, *flags], text=True).splitlines()
    size = sum(path.stat().st_size for path in (folder / "model").iterdir())
    shutil.rmtree(folder / "model")
    return size, json.loads(lines[-2]), int(lines[-1])


@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizers hold memory of their own")
@pytest.mark.parametrize(
    ("width", "layers", "least", "limit"),
    [(512, 28, 280e6, 240 * MIB), pytest.param(2048, 12, 1.9e9, 900 * MIB, marks=slow)],
)
def test_a_model_is_evaluated_in_a_part_of_its_size(tmp_path, width, layers, least, limit):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 65000}
    size, result, peak = peak_of(tmp_path, 32, "--seq-len", "32", **sizes, **heads)
    assert (size > least, result["tokens"]) == (True, 32)
    assert peak < limit


@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizers hold memory of their own")
def test_experts_take_no_memory_for_tokens_that_did_not_choose_them(tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 8, "num_hidden_layers": 1}
    experts = {"model_type": "mixtral", "num_local_experts": 256}
    _, result, peak = peak_of(tmp_path, 512, "--seq-len", "512", **sizes, **experts)
    assert result["tokens"] == 512
    assert peak < 150 * MIB  # a row for each expert and token takes 192


@slow
@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizers hold memory of their own")
def test_long_data_takes_several_sweeps_and_no_more_memory(tmp_path):
    """The data repeats after 257 tokens, so its loss does after 257 samples."""
    sizes = {"hidden_size": 1020, "head_dim": 2, "intermediate_size": 2, "num_hidden_layers": 1}
    _, once, _ = peak_of(tmp_path, 257 * 8, "--seq-len", "8", **sizes)
    _, often, peak = peak_of(tmp_path, 100 * 257 * 8, "--seq-len", "8", **sizes)
    assert often == {"loss": pytest.approx(once["loss"], rel=1e-5), "tokens": 100 * 257 * 8}
    assert peak < 300 * MIB  # all streams would take 800
