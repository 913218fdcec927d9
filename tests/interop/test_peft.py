"""PEFT judges merged models and adapter folders, and the Trainer resumes its LoRA jobs."""

import json
import re
from pathlib import Path

import pytest

from support import DATA, ports, slow
from support.program import PROGRAM, convert

HERE = Path(__file__).parent
FOLDER = DATA / "peft"


def test_merged_models_are_those_of_merge_and_unload(python, tmp_path):
    paddle = DATA / "paddle-hybrid/llama-lora/tp2"
    said = python("torch", HERE / "peft_merges.py", PROGRAM, tmp_path, paddle)
    results = [json.loads(line) for line in said.splitlines() if line.startswith("{")]
    assert results[-1]["case"] == "paddle"
    assert [r for r in results if not (r["ulps"] <= 1 and r["changed"])] == []


def test_a_base_may_have_another_class_or_vocabulary_than_the_job(python, tmp_path):
    said = python("torch", HERE / "peft_bases.py", PROGRAM, tmp_path)
    results = [json.loads(line) for line in said.splitlines() if line.startswith("{")]
    assert results[-1]["case"] == "files"
    assert [result for result in results if result["faults"]] == []


@slow
def test_the_trainers_jobs_keep_their_new_and_trained_tokens(python, tmp_path):
    with ports.block() as port:
        said = python("torch", HERE / "peft_trainer.py", PROGRAM, tmp_path, port)
    results = [json.loads(line) for line in said.splitlines() if line.startswith('{"case"')]
    assert results[-1]["case"] == "zero3, added tokens"
    assert [result for result in results if result["faults"]] == []


def resume(python, tmp_path, jobs):
    """Each job is a source, and the save whose layout it gets."""
    words = []
    for index, (source, like) in enumerate(jobs):
        flags = [] if like == source else ["--like", FOLDER / like / "checkpoint-3"]
        ours = convert(
            FOLDER / source / "checkpoint-3", tmp_path / str(index), "--sharding", 3, *flags
        )
        layers = json.loads((FOLDER / source / "config.json").read_text())["num_hidden_layers"]
        words += [like, FOLDER / source, ours, layers]
    with ports.block() as port:
        said = python("torch", HERE / "tools/resume_all.py", "hf_trainer", port, *words)
    counts = re.findall(r"RESULT (\d+) of (\d+) tensors equal", said)
    assert [equal == total for equal, total in counts] == [True] * len(jobs), said
    for (source, _), facts in zip(jobs, re.findall(r"RESULT resumed +(.*)", said), strict=True):
        resumed = json.loads(facts)
        wanted = json.loads((FOLDER / source / "expected.json").read_text())
        for key in ("step", "next_lr", "next_sequences"):
            assert resumed[key] == wanted[key], key
        assert resumed["next_loss"] == pytest.approx(wanted["next_loss"], abs=0.02)


def test_the_trainer_resumes_on_three_ranks(python, tmp_path):
    resume(python, tmp_path, [(name, name) for name in ("plain", "zero3", "fsdp2-sharded")])


@slow
def test_the_trainer_resumes_in_another_layout(python, tmp_path):
    jobs = [("zero2", "zero2"), ("zero2", "zero3"), ("zero3", "plain"), ("plain", "zero2")]
    resume(python, tmp_path, jobs)
