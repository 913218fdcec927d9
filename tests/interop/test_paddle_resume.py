"""The real PaddleNLP resumes from our output, and its next save equals an unbroken run's.

Every source is saved anew: the last bits of Paddle's AdamW depend on the processor.
"""

import json
import os

import pytest

from support import samples, slow
from support.job import Job
from support.paddle_files import assert_same_checkpoint, load, resume_flags
from support.program import convert, report

QWEN2 = Job(model="qwen2", tie=True)
ODD = Job(kv_heads=1, vocab=13)
TIED = samples.VPP.but(tie=True)
PARTLY = Job(layers=2, freeze="up_proj", keep_fp32="gate_proj")
V2 = {"strategy": "v2"}

CASES = {
    "uneven stages, plain": (Job(tp=2, sharding=2, **V2), Job(pp=3, sharding=2, plain=True)),
    "three shards": (
        Job(pp=2, sharding=2, **V2),
        Job(sharding=3, **V2, buffer_mb=1 / 256),
    ),
    "fused, stage 2": (samples.FUSED, samples.FUSED.but(tp=2, sharding=2, strategy="stage2")),
    "tied, stage 3": (
        samples.TIED.but(pp=2, sharding=2),
        samples.TIED.but(sharding=4, strategy="stage3", segment_size=500),
    ),
    "fp32": (samples.FP32, samples.FP32.but(tp=2, sharding=2)),
    "gpt, pipeline": (samples.GPT.but(tp=2), samples.GPT.but(pp=2, sharding=2, fuse_qkv=False)),
    "qwen2, tied, pipeline": (QWEN2, QWEN2.but(tp=2, pp=2, fuse_qkv=True, fuse_ffn=True)),
    "tied, interleaved, overlap": (TIED, TIED.but(pp=3, vpp=2, sharding=2, **V2, overlap=True)),
    "indivisible, sequence parallel": (ODD, ODD.but(tp=2, pp=2, sequence_parallel=True)),
    "frozen and fp32 parameters in v2": (PARTLY, PARTLY.but(sharding=2, **V2)),
    "experts": (samples.MIXTRAL.but(ep=2, sharding=2, **V2), samples.MIXTRAL.but(ep=4)),
    "adapters": (samples.LORA, samples.LORA.but(tp=2)),
}

# 186 million parameters, 354 MiB in bf16. The first 256 MiB buffer closes inside the layers.
LARGE = Job(layers=10, hidden=1024, heads=8, kv_heads=4, ffn=2752, vocab=34000)
LARGE_CASES = {
    "default buffers": (LARGE.but(tp=2), LARGE.but(sharding=2, **V2)),
    "buffers of 48 MiB": (LARGE.but(tp=2), LARGE.but(sharding=2, **V2, buffer_mb=48)),
    "overlap": (LARGE.but(tp=2), LARGE.but(pp=2, sharding=2, **V2, overlap=True)),
    "stage 3": (LARGE.but(tp=2), LARGE.but(sharding=2, strategy="stage3")),
}
FURTHER_CASES = {
    "experts, v1": (samples.MIXTRAL, samples.MIXTRAL.but(ep=2, sharding=2)),
    "experts, v2": (samples.MIXTRAL, samples.MIXTRAL.but(ep=2, sharding=2, **V2, plain=True)),
    "adapters, v2": (samples.LORA.but(tp=2), samples.LORA.but(sharding=2, **V2)),
    "adapters, sequence parallel": (samples.LORA, samples.LORA.but(tp=2, sequence_parallel=True)),
}


def assert_resumes(paddlenlp, folder, source_job, job):
    unbroken = paddlenlp(job, "--steps", 3, "save", out=folder / "unbroken")
    source = paddlenlp(source_job, "save", out=folder / "source")
    converted = convert(source, folder / "converted", *job.flags())
    resumed = paddlenlp(job, "resume", converted, out=folder / "resumed")
    assert_same_checkpoint(resumed, unbroken)

    # The sharded loader silently repairs wrong owners and slices, so compare our layout too.
    logical = convert(unbroken, folder / "logical.safetensors", "--to", "safetensors")
    assert_same_checkpoint(convert(logical, folder / "again", *job.flags()), unbroken)


@pytest.mark.parametrize("case", CASES)
def test_resumes(paddlenlp, tmp_path, case):
    assert_resumes(paddlenlp, tmp_path, *CASES[case])


def test_flags_keep_the_place_in_the_data(paddle, paddlenlp, tmp_path):
    job = Job(layers=1, sharding=2, **V2)
    batch = "--batch", 2, "--accumulation", 2
    source = paddlenlp(Job(layers=1), *batch, "save", out=tmp_path / "source")
    ours = tmp_path / "ours"
    flags = resume_flags(report("convert", source, ours, *job.flags()))
    batch = "--batch", flags["per_device_train_batch_size"]
    batch += "--accumulation", flags["gradient_accumulation_steps"]
    resumed = paddlenlp(job, *batch, "resume", ours, out=tmp_path / "resumed")
    assert load(source / "trainer_state.json")["consumed_samples"] == 8
    assert load(resumed / "trainer_state.json")["consumed_samples"] == 12

    described = paddle("arguments", path=ours / "training_args.bin")
    expected = paddle("arguments", path=resumed / "training_args.bin")
    for each in described, expected:  # one process has -1 for each degree
        each["degrees"] = [max(degree, 1) for degree in each["degrees"]]
    assert described == expected


def test_resumes_with_the_file_that_was_given_as_args(paddlenlp, tmp_path):
    """The file has no load_sharded_model, so the job needs the plain files."""
    arguments = {
        "output_dir": "run",
        "device": "cpu",
        "report_to": ["none"],
        "max_steps": 100,
        "learning_rate": 0.01,
        "max_grad_norm": 0,
        "per_device_train_batch_size": 1,
        "bf16": True,
        "fp16_opt_level": "O2",
        "amp_master_grad": 1,
        "tensor_parallel_degree": 2,
        "sharding": "stage1",
        "sharding_parallel_degree": 2,
        "sharding_parallel_config": "split_param",
    }
    file = tmp_path / "job.json"
    file.write_text(json.dumps(arguments))
    job = Job(layers=1, tp=2, sharding=2, **V2, plain=True)
    source = paddlenlp(Job(layers=1), "--batch", 2, "save", out=tmp_path / "source")
    ours = convert(source, tmp_path / "ours", "--args", file)
    resumed = paddlenlp(job, "--args", file, "resume", ours, out=tmp_path / "resumed")
    unbroken = paddlenlp(job, "--args", file, "--steps", 3, "save", out=tmp_path / "unbroken")
    assert_same_checkpoint(resumed, unbroken)
    assert load(resumed / "trainer_state.json")["consumed_samples"] == 6


def test_resumes_from_before_the_first_step(paddlenlp, tmp_path):
    job = Job(layers=1, sharding=2, plain=True)
    source = paddlenlp(Job(layers=1), "--steps", 0, "save", out=tmp_path / "source")
    ours = tmp_path / "ours"
    flags = resume_flags(report("convert", source, ours, "--sharding", 2))
    assert flags["load_sharded_model"] == "false"
    resumed = paddlenlp(job, "--steps", 0, "resume", ours, out=tmp_path / "resumed")
    assert_same_checkpoint(resumed, paddlenlp(job, "--steps", 1, "save", out=tmp_path / "unbroken"))


@pytest.mark.skipif(
    "RESHARD_LARGE" not in os.environ,
    reason="needs 16 GiB of memory and of disk: set RESHARD_LARGE=1",
)
@pytest.mark.parametrize("case", LARGE_CASES)
def test_resumes_at_paddles_real_size_limits(paddlenlp, tmp_path, case):
    assert_resumes(paddlenlp, tmp_path, *LARGE_CASES[case])


@slow
@pytest.mark.parametrize("case", FURTHER_CASES)
def test_resumes_further_cases(paddlenlp, tmp_path, case):
    assert_resumes(paddlenlp, tmp_path, *FURTHER_CASES[case])
