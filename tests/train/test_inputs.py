"""Options, configs and data: what they mean, and how bad ones are refused."""

import json
import struct

import numpy as np
import pytest

from support.program import convert
from support.training import TEXT, TINY, refusal, train, write_config

pytestmark = pytest.mark.every_case

RUN = "--steps 3 --seq-len 16 --global-batch 4 --lr 1e-3"
WINDOW = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8}


@pytest.fixture
def model(tmp_path):
    return ("--model", write_config(tmp_path), RUN)


def test_reports_each_step(tmp_path, model):
    run = train(tmp_path / "new/folder", *model, "--steps 4")
    keys = ["step", "loss", "grad_norm", "lr", "tokens_per_s", "step_ms", "save_stall_ms"]
    lines = (run.output / "metrics.jsonl").read_text().splitlines()
    assert [list(json.loads(line)) for line in lines] == [keys] * 4
    assert run.column("lr") == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3])
    tokens = np.multiply(run.column("tokens_per_s"), run.column("step_ms")) / 1000
    assert tokens == pytest.approx(64)
    assert run.stdout.splitlines()[3].startswith(f"step 4/4  loss {run.column('loss')[3]:.4f}")
    assert run.checkpoints == ["checkpoint-4"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--stpes 3", "unknown option '--stpes'; did you mean --steps?"),
        ("--max_grad_norm=1", "did you mean --clip?"),
        ("--no-lr", "unknown option '--no-lr'; see"),
        ("--no-exact stray", "unknown option 'stray'"),
        ("--lr", "--lr needs a value"),
        ("--lr nan", '"nan" is no value for --lr'),
        ("--steps=2.5", '"2.5" is no value for --steps'),
        ("--tp 0", "give a whole number from 1"),
        ("--strategy v3", '"v3" is no value for --strategy'),
        ("--tp 4", "tp 4 does not divide the 6 heads"),
        ("--micro-batch 3 --accumulate 2", "is 6, which is not --global-batch"),
        ("--seq-len 100000", "one sample takes 100001"),
        ("--data /absent.txt", "cannot open /absent.txt"),
        ("--data a.txt --data b.txt", "--data is given twice"),
        ("--data /", "/ is not a file"),
        ("--model /absent", "/absent does not exist"),
        ("--save-format zip", 'there is no format "zip"'),
        ("--kernels neon", "no kernel set 'neon'"),
        ("--lr 1000 --clip 0 --weight-decay 1000 --steps 30", "was not applied"),
        ("--tf32", "--tf32 needs --device cuda"),
        ("--ep 2 --dp 3", "ep 2 does not divide dp 3"),
    ],
)
def test_refuses_flags(tmp_path, model, flags, words):
    assert words in refusal(tmp_path / "run", *model, flags)


@pytest.mark.parametrize(("word", "strategy"), [("ZeRO-1", "v1"), ("zero3", "stage3")])
def test_a_frameworks_word_names_a_strategy(tmp_path, model, word, strategy):
    run = train(tmp_path / "run", *model, "--stop-at 1 --sharding 2 --strategy", word)
    assert f"on sharding 2 ({strategy}" in run.stderr


def test_refuses_a_save_format_before_the_first_step(tmp_path, model):
    flags = "--tp 2 --sharding 2 --strategy stage3 --save-format paddle"
    assert "--save-format paddle" in refusal(tmp_path / "run", *model, flags)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gemma"}, '"model_type" is "gemma"'),
        ({"hidden_act": "gelu"}, '"hidden_act" is "gelu"'),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 4}}, '"rope_type" is "longrope"'),
        (
            {
                "rope_parameters": {"rope_theta": 1e6},
                "rope_scaling": {"type": "linear", "factor": 2},
            },
            '"rope_theta" of 10000 and not 1000000',
        ),
        (WINDOW | {"max_window_layers": 1}, '"sliding_window" is 8'),
        (
            WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
            '"sliding_window" is 8',
        ),
        (WINDOW | {"model_type": "qwen3_moe"}, '"sliding_window" is 8'),
        ({"rope_scaling": {"rope_type": "linear"}}, '"factor" is missing'),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling_type": "ntk", "rope_scaling_factor": 2.0}, "rope_scaling_"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"model_type": "mistral", "sliding_window": 8}, '"sliding_window" is 8'),
        ({"alibi": True}, "alibi"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, '"auto_map" is "own.Model"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "causal language models"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"num_key_value_heads": 4}, "cannot share 4 key-value heads"),
        ({"head_dim": 5}, "RoPE needs pairs"),
        ({"hidden_size": "wide"}, '"hidden_size" is "wide"'),
        ({"vocab_size": None}, '"vocab_size" is missing'),
        ({"intermediate_size": 0}, "intermediate_size"),
        ({"hidden_act": "\x1b[2J"}, "hidden_act"),
    ],
)
def test_refuses_a_config(tmp_path, change, words):
    message = refusal(tmp_path / "run", "--model", write_config(tmp_path, **change), RUN)
    assert words in message
    assert "config.json" in message
    assert "\x1b" not in message


def test_a_resume_refuses_other_rope_scaling(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    run = train(
        tmp_path / "run", "--model", write_config(tmp_path, rope_scaling=yarn), RUN, "--stop-at 1"
    )
    for change in ({"beta_fast": 8}, {"attention_factor": 2}, {"truncate": False}):
        config = write_config(tmp_path, rope_scaling=yarn | change)
        message = refusal(tmp_path / "next", "--model", config, "--resume", run.last)
        assert f'"{next(iter(change))}" is' in message


def test_paddles_arguments_mean_the_same_as_flags(tmp_path):
    arguments = {
        "model_name_or_path": str(write_config(tmp_path)),
        "max_steps": 10,
        "max_seq_length": 16,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "learning_rate": 0.5,
        "warmup_ratio": 0.2,
        "lr_scheduler_type": "cosine",
        "tensor_parallel_degree": -1,
        "sharding_parallel_degree": 2,
        "sharding": "stage1",
        "sharding_parallel_config": "split_param enable_stage1_tensor_fusion",
        "bf16": True,
        "fp16_opt_level": "O2",
        "amp_master_grad": False,
        "use_async_save": False,
        "resume_from_checkpoint": None,
        "logging_steps": 5,
    }
    (tmp_path / "args.json").write_text(json.dumps(arguments))
    run = train(tmp_path / "run", "--lr 1e-3 --args", tmp_path / "args.json")
    flags = (
        "--steps 10 --seq-len 16 --micro-batch 2 --global-batch 12 --lr 1e-3 --warmup-steps 2 "
        "--schedule cosine --sharding 2 --strategy v2 --no-main-grads"
    )
    assert run.curve == train(tmp_path / "flags", "--model", tmp_path / "config.json", flags).curve
    assert "(v2" in run.stderr
    idle = "no effect: sharding_parallel_config:enable_stage1_tensor_fusion, logging_steps reshard"
    assert idle in run.said


def test_paddles_experts_are_divided_among_all_replicas(tmp_path):
    (tmp_path / "args.json").write_text('{"use_expert_parallel": true, "data_parallel_degree": 2}')
    config = write_config(
        tmp_path, model_type="mixtral", num_local_experts=2, num_experts_per_tok=1
    )
    run = train(tmp_path / "run", "--model", config, RUN, "--args", tmp_path / "args.json")
    assert "on ep 2, dp 2" in run.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"fp16": true}', "no fp16"), ('{"seed": "x"}', '"seed"'), ("[", "args.json")],
)
def test_refuses_arguments(tmp_path, model, text, words):
    (tmp_path / "args.json").write_text(text)
    assert words in refusal(tmp_path / "run", *model, "--args", tmp_path / "args.json")


@pytest.mark.parametrize(
    ("dtype", "index_code", "vocabulary"),
    [
        ("<u2", None, 258),
        ("<i4", 4, 258),
        ("<u4", None, 65537),
        ("<u4", None, 258),
        ("<i8", None, 258),
        ("<i8", None, 65537),
    ],
)
def test_token_files_equal_the_text(tmp_path, dtype, index_code, vocabulary):
    np.frombuffer(TEXT.read_bytes(), "u1").astype(dtype).tofile(tmp_path / "tokens.bin")
    if index_code:
        (tmp_path / "tokens.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QB", 1, index_code))
    model = ("--model", write_config(tmp_path, vocab_size=vocabulary), RUN, "--stop-at 1")
    run = train(tmp_path / "tokens", *model, "--data", tmp_path / "tokens.bin")
    assert run.curve == train(tmp_path / "text", *model).curve


def test_a_file_larger_than_memory_is_mapped(tmp_path, model):
    with (tmp_path / "sparse.bin").open("wb") as file:
        file.truncate(2**39)
    assert f"{2**34 - 1} samples" in train(tmp_path / "run", *model, "--data", file.name).stderr
    (tmp_path / "sparse.bin").unlink()


@pytest.mark.parametrize(
    ("topology", "reader"), [("", None), ("--sharding 2 --strategy stage3", 1), ("--pp 3", 0)]
)
def test_a_token_outside_the_vocabulary_ends_all_ranks(tmp_path, model, topology, reader):
    tokens = np.ones(1000, "<u2")
    tokens[120] = 258  # in the last sample of step 2
    tokens.tofile(tmp_path / "tokens.bin")
    flags = ("--no-shuffle --segment-size 100 --data", tmp_path / "tokens.bin", topology)
    message = refusal(tmp_path / "run", *model, *flags)
    assert "token 258 at position 120 is outside the model's vocabulary of 258" in message
    assert (f"rank {reader}" if topology else "train: /") in message


def test_refuses_a_config_that_leaves_its_key_value_heads_to_transformers(tmp_path):
    config = {key: value for key, value in TINY.items() if key != "num_key_value_heads"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "mistral"}))
    message = refusal(tmp_path / "run", "--model", tmp_path / "config.json", RUN)
    assert '"num_key_value_heads" is missing' in message


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokens.npy", np.arange(3000, dtype="<u2") % 200, "is not plain text"),
        ("saved.bin", np.frombuffer(b"\x93NUMPY\1\0" + bytes(200), "u1"), "numpy.save"),
        ("text.bin", np.frombuffer(TEXT.read_bytes()[:8000], "u1"), "holds text"),
        ("short.bin", np.frombuffer(TEXT.read_bytes()[:600], "u1"), "holds text"),
    ],
)
def test_refuses_data_that_is_not_what_its_name_says(tmp_path, model, name, content, words):
    content.tofile(tmp_path / name)
    assert words in refusal(tmp_path / "run", *model, "--data", tmp_path / name)
    run = train(tmp_path / "run", *model, "--data", tmp_path / name, "--bytes")
    assert f"{(content.nbytes - 1) // 16} samples" in run.stderr


def test_refuses_text_for_a_model_with_a_tokenizer(tmp_path, model):
    first = train(tmp_path / "first", *model)
    folder = convert(first.last, tmp_path / "my model", "--to", "hf")
    (folder / "tokenizer.json").write_text("{}")
    for source in (folder, folder / "config.json", folder / "model.safetensors"):
        message = refusal(tmp_path / "run", "--model", source, RUN)
        assert message.endswith(f"\"<u2\").tofile(o)' '{folder}/tokenizer.json' {TEXT} {TEXT}.bin")
        run = train(tmp_path / f"from {source.name}", "--model", source, RUN, "--bytes --stop-at 1")
        assert (run.last / "tokenizer.json").read_text() == "{}"

    train(tmp_path / "run", "--model", folder, RUN, "--bytes --stop-at 1")
    assert (train(tmp_path / "run", "--resume auto").last / "tokenizer.json").exists()


def test_refuses_text_for_weights_whose_tokenizer_is_elsewhere(tmp_path):
    first = train(tmp_path / "first", "--model", write_config(tmp_path, vocab_size=2000), RUN)
    folder = convert(first.last, tmp_path / "model", "--to", "hf")
    (folder / "reshard.json").unlink()
    assert " TOKENIZER " in refusal(tmp_path / "run", "--model", folder, RUN)


def test_a_tokenizers_config_alone_counts_only_with_many_words(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("{}")
    run = train(tmp_path / "bytes", "--model", write_config(tmp_path), RUN, "--stop-at 1")
    assert (run.last / "tokenizer_config.json").exists()
    config = write_config(tmp_path, vocab_size=2000)
    assert " TOKENIZER " in refusal(tmp_path / "words", "--model", config, RUN)


def test_refuses_half_a_token(tmp_path, model):
    (tmp_path / "odd.bin").write_bytes(bytes(101))
    assert "not whole tokens" in refusal(tmp_path / "run", *model, "--data", tmp_path / "odd.bin")
