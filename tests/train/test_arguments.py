"""A key of --args is honoured, replaced by --data, refused, or known not to change the run."""

import json
import math
import subprocess

import pytest

from support.program import convert
from support.training import TEXT, TRAINER, evaluation, refusal, train, write_config

BASE = {"max_steps": 6, "learning_rate": 0.01, "global_batch_size": 2}


@pytest.fixture
def given(tmp_path):
    def flags(arguments):
        (tmp_path / "args.json").write_text(json.dumps(BASE | arguments))
        return tmp_path / "run", "--model", write_config(tmp_path), "--args", tmp_path / "args.json"

    return flags


def cosine(step, end, least=0.0):
    return least + (0.01 - least) * (1 + math.cos(math.pi * min(step / end, 1))) / 2


@pytest.mark.parametrize(
    ("arguments", "rates"),
    [
        ({"lr_scheduler": "cosine", "min_lr": 1e-3}, [cosine(s, 6, 1e-3) for s in range(6)]),
        ({"lr_scheduler_type": "cosine", "decay_steps": 4}, [cosine(s, 4) for s in range(6)]),
        ({"min_lr": 5e-3, "num_cycles": 2}, [0.01 * (1 - s / 6) for s in range(6)]),
        ({"min_learning_rate": 4e-3}, [0.01 - 0.001 * s for s in range(6)]),
        ({"lr_scheduler_type": "constant", "warmup_steps": 2}, [0.01] * 6),
        ({"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2}, [0, 0.005] + [0.01] * 4),
    ],
)
def test_schedules(given, arguments, rates):
    assert train(*given(arguments), "--seq-len 8").column("lr") == pytest.approx(rates)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_length": 12}, "samples of 12 tokens"),
        ({"max_seq_len": 12, "max_seq_length": 12, "compute_type": "float32"}, "in fp32"),
        ({"sharding_parallel_size": 2, "split_param": True}, "on sharding 2 (v2"),
        ({"tensor_model_parallel_size": 2, "tensor_parallel_degree": -1}, "on tp 2"),
        ({"pipeline_model_parallel_size": 2, "context_parallel_size": 1}, "on pp 2"),
        ({"num_train_epochs": 3}, "no effect: num_train_epochs"),  # beside --steps
        ({"lora": False, "lora_rank": 8, "do_eval": True}, "no effect: lora_rank, do_eval"),
    ],
)
def test_other_names_are_honoured(given, arguments, words):
    assert words in train(*given(arguments), "--stop-at 1").said


def test_switches_and_limits_are_honoured(given):
    arguments = {"max_grad_norm": -1, "random_shuffle": False, "dataloader_shuffle": True}
    run = train(*given(arguments | {"save_steps": 1, "save_strategy": "no"}), "--stop-at 2")
    saved = json.loads((run.last / "reshard.json").read_text())["run"]["trainer"]
    assert (saved["clip"], saved["shuffle"]) == (0, False)
    assert run.checkpoints == ["checkpoint-2"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"lora": True},
        {"lora_rank": 8},
        {"lora_path": "adapters"},
        {"fine_tuning": "LoRA"},
        {"stage": "DPO"},
        {"optim": "muon"},
        {"learning_rate": None},
        {"learning_rate": -1},
        {"weight_decay": ""},
        {"lr_scheduler": "wsd:100"},
        {"lr_scheduler_type": "polynomial"},
        {"lr_scheduler_type": "linear", "lr_scheduler": "cosine"},
        {"max_seq_length": 8, "max_length": 16},
        {"lr_scheduler_type": "cosine", "num_cycles": 2},
        {"sep_parallel_degree": 2},
        {"context_parallel_size": 2},
        {"skip_data_intervals": [[1, 2]]},
        {"ignore_data_skip": True},
        {"split": "949,50,1"},
        {"dataloader_drop_last": True},
        {"same_data": False},
        {"use_global_causal_attn": False},
        {"save_hf_steps": 2},
        {"flash_device_save_steps": 2},
        {"past_index": 0},
        {"zcc_save_ema_coef": 0.99},
        {"freeze_config": "freeze_vision"},
        {"save_strategy": "epoch"},
        {"do_train": False},
        {"continue_training": True},
        {"bf16": True, "fp16_opt_level": "O1"},
        {"a_key_of_next_year": 3},
        {"max_grad_nrom": 0},
        {"max_grad_nrom": None},
        {"shuffle": False},
        {"attention_dropout": 0},
        {"tie_word_embeddings": False},
        {"resume_from_checkpoint": True, "ignore_load_lr_and_optim": True},
        {"resume_from_checkpoint": True, "min_lr": 0.001},
    ],
    ids=str,
)
def test_keys_of_another_run_are_refused(given, arguments):
    assert f'"{list(arguments)[-1]}"' in refusal(*given(arguments))


@pytest.mark.parametrize(
    ("arguments", "samples"),
    [
        ({"stage": "PT", "packing": False}, "whole documents"),
        ({"packing": True, "truncate_packing": False}, "whole documents"),
        ({"autoregressive": False}, "whole documents"),
        ({"src_length": 4}, "prompts and answers"),
        ({"zero_padding": True}, "prompts and answers"),
        ({"dataset_type": "map", "template": "qwen3"}, "prompts and answers"),
    ],
    ids=str,
)
def test_other_kinds_of_samples_are_refused(given, arguments, samples):
    message = refusal(*given(arguments))
    assert f'"{list(arguments)[-1]}"' in message
    assert samples in message


@pytest.mark.parametrize(
    ("arguments", "replaced", "idle"),
    [
        (
            {"input_dir": "0.3 a 0.7 b", "split": "1,0,0", "data_impl": "mmap"},
            "input_dir",
            "data_impl",
        ),
        ({"dataset_type": "pretrain", "packing": False}, "dataset_type", "packing"),
        (
            {"train_dataset_path": "a.jsonl", "mix_strategy": "concat", "packing": True}
            | {"use_global_causal_attn": True, "template": "qwen3", "stage": "PT"},
            "train_dataset_path, mix_strategy",
            "template",
        ),
    ],
)
def test_data_replaces_the_data_set(given, tmp_path, arguments, replaced, idle):
    run = train(*given(arguments), "--seq-len 8")
    assert f"--data replaces these keys of --args: {replaced}\n" in run.stderr
    assert f"no effect: {idle}\n" in run.stderr
    assert run.curve == train(tmp_path / "plain", *given({})[1:], "--seq-len 8").curve


def test_a_data_set_is_not_read_without_data(given):
    output, *flags = given({"input_dir": "tokens"})
    command = [TRAINER, "--output", output, *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "(input_dir); give its tokens as --data" in result.stderr


def test_a_named_tokenizer_takes_the_place_of_the_models(given, tmp_path):
    model = convert(train(*given({}), "--seq-len 8").last, tmp_path / "model", "--to", "hf")
    (model / "tokenizer.model").write_text("the model's")
    named = tmp_path / "named"
    named.mkdir()
    (named / "tokenizer.json").write_text("{}")
    flags = *given({"tokenizer_name_or_path": str(named)})[3:], "--seq-len 8"
    advice = f"{named}/tokenizer.json {TEXT}"
    assert advice in refusal(tmp_path / "next", "--model", model, *flags)
    assert advice in evaluation(model, TEXT, *flags).stderr
    run = train(tmp_path / "next", "--model", model, *flags, "--bytes")
    assert [path.name for path in run.last.glob("tokenizer*")] == ["tokenizer.json"]


def test_text_is_refused_for_a_tokenizer_on_a_hub(given):
    flags = *given({"tokenizer_name_or_path": "org/words"}), "--seq-len 8"
    assert f" org/words {TEXT} " in refusal(*flags)
    assert "the saves lack the tokenizer" in train(*flags, "--bytes").said


def test_model_replaces_both_names_of_the_files_model(given):
    names = {"model_name_or_path": "org/model", "tokenizer_name_or_path": "org/model"}
    assert "tokenizer" not in train(*given(names), "--seq-len 8").said


def test_what_the_trainer_lacks_may_be_off(given):
    arguments = {"fp16": False, "freeze_config": "", "skip_data_intervals": [], "split": None}
    arguments |= {"tie_word_embeddings": None, "tensor_parallel_config": None, "do_eval": False}
    arguments |= {"zero_padding": False, "packing": None, "input_dir": None, "save_hf_steps": -1}
    arguments |= {"ignore_load_lr_and_optim": True}  # idle, with nothing to resume
    assert "keys of --args" not in train(*given(arguments), "--seq-len 8 --stop-at 1").said


def test_a_flag_settles_a_key_and_a_slip_is_named(given):
    assert 'did you mean "warmup_steps"' in refusal(*given({"warmup_step": 2}))
    assert 'did you mean "max_grad_norm"' in refusal(*given({"clip": 0}))
    arguments = {"learning_rate": None, "save_strategy": "epoch"}
    run = train(*given(arguments), "--lr 0.5 --stop-at 1 --save-every 5")
    assert run.column("lr") == [0.5]


def test_without_continue_training_the_weights_are_fresh(given, tmp_path):
    first = train(*given({"max_seq_length": 8}))
    model = convert(first.last, tmp_path / "model", "--to", "hf")
    for continues in (False, True):
        _, *flags = given({"max_seq_length": 8, "continue_training": continues})
        run = train(tmp_path / str(continues), *flags, "--model", model)
        assert (run.curve == first.curve) != continues


def test_yaml_with_sections(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "trainer_args:\n  max_steps: 2\n  learning_rate: 1e-2\n  save_strategy: no\n"
        "  lr_scheduler_type: constant\n  sharding: no\ndata_args: {max_seq_len: 8}\n"
    )
    run = train(
        tmp_path / "run", "--model", write_config(tmp_path), "--args", tmp_path / "job.yaml"
    )
    assert run.column("lr") == pytest.approx([0.01, 0.01])
    assert "samples of 8 tokens" in run.said


def test_epochs_alone_do_not_give_a_run_its_length(tmp_path):
    (tmp_path / "args.json").write_text(json.dumps({"num_train_epochs": 3, "max_steps": -1}))
    message = refusal(tmp_path / "run", "--resume auto --args", tmp_path / "args.json")
    assert '"num_train_epochs"' in message
    assert "--steps" in message
