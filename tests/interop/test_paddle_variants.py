"""The real Paddle resumes from our conversions of its rarer saves."""

import json

import pytest

from support import logical, samples, slow
from support.job import Job
from support.paddle_files import assert_same_checkpoint, assert_same_facts, leaves, load
from support.program import convert, reshard
from support.structured import read_distributed

SMALL = Job(layers=2, hidden=40, ffn=70, plain=True)
FUSION = {"sharding_parallel_config": "enable_stage1_tensor_fusion"}
UNIFIED = {"unified_checkpoint": True}
UNMERGED = UNIFIED | {"unified_checkpoint_config": "ignore_merge_optimizer"}
MINI = {"optim": "adamw_mini"}
FUSED = SMALL.but(fuse_qkv=True, fuse_ffn=True)
LORA = samples.LORA.but(plain=True)


def more(*values):
    return pytest.param(*values, marks=slow)


def with_arguments(arguments):
    return "--arguments", json.dumps(arguments)


@pytest.mark.parametrize(
    "layout", ["Model.save", "momentum", "nested", "protocol 2", "distributed"]
)
def test_script_resumes(paddle, tmp_path, layout):
    def state(folder):
        if layout == "distributed":
            return logical.facts({key: array for key, array, _ in read_distributed(folder)})
        return dict(leaves({path.name: load(path) for path in folder.iterdir()}, ()))

    paddle("script", layout=layout, path=tmp_path / "source")
    ours = convert(tmp_path / "source", tmp_path / "ours")
    for start in tmp_path / "source", ours:
        paddle("script", layout=layout, path=start.with_suffix(".next"), resume=start, steps=1)
    assert_same_facts(state(tmp_path / "ours.next"), state(tmp_path / "source.next"))


@pytest.mark.parametrize(
    ("source_job", "arguments", "job"),
    [
        (SMALL.but(tp=2, sharding=2), FUSION, SMALL),
        more(SMALL.but(sharding=4), FUSION, SMALL.but(sharding=2)),
        (FUSED.but(tp=2, sharding=2), UNMERGED, FUSED),
        more(SMALL.but(sharding=2, dtype="fp32"), FUSION, SMALL.but(dtype="fp32", tp=2)),
        more(
            SMALL.but(pp=2, sharding=2, keep_fp32="gate_proj"),
            FUSION,
            SMALL.but(keep_fp32="gate_proj"),
        ),
        more(FUSED.but(pp=2, sharding=2, strategy="v2"), UNMERGED, FUSED),
        more(FUSED.but(tp=2, sharding=2, strategy="v2"), UNMERGED, FUSED),
        more(LORA.but(tp=2), UNIFIED, LORA),
    ],
)
def test_variant_has_the_state_of_an_ordinary_run(paddlenlp, tmp_path, source_job, arguments, job):
    source = paddlenlp(source_job, *with_arguments(arguments), "save", out=tmp_path / "source")
    ours = convert(source, tmp_path / "ours", *job.flags())
    resumed = paddlenlp(job, "resume", ours, out=tmp_path / "resumed")
    assert_same_checkpoint(resumed, paddlenlp(job, "--steps", 3, "save", out=tmp_path / "whole"))


@slow
@pytest.mark.parametrize(
    ("source_job", "before", "job", "after", "flags"),
    [
        (SMALL, MINI, SMALL.but(sharding=2), MINI, ["--sharding", 2, "--plain"]),
        (SMALL, MINI, SMALL.but(sharding=2), MINI | UNIFIED, ["--to", "paddle-unified"]),
        (LORA, UNIFIED, LORA.but(tp=2), UNIFIED, ["--tp", 2]),
        (SMALL.but(sharding=2), UNMERGED, SMALL.but(tp=2), UNMERGED, ["--tp", 2]),
    ],
)
def test_variant_resumes_as_it_is(paddlenlp, tmp_path, source_job, before, job, after, flags):
    source = paddlenlp(source_job, *with_arguments(before), "save", out=tmp_path / "source")
    ours = convert(source, tmp_path / "ours", *flags)
    resumed = paddlenlp(job, *with_arguments(after), "resume", ours, out=tmp_path / "resumed")
    whole = paddlenlp(job, *with_arguments(after), "--steps", 3, "save", out=tmp_path / "whole")
    reshard("diff", resumed, whole)
