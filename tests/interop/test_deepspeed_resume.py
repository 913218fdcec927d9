"""DeepSpeed, and the tools on top of it, go on from our output as if they had never stopped."""

import shutil
from pathlib import Path

import pytest

from support.program import convert, report, reshard

HERE = Path(__file__).parent
CHANGES = {
    "client-state": "--sharding 1",
    "client-state@3": "--sharding 1 --strategy stage3",
    "rank-state@2": "--sharding 1 --strategy stage2 --drop rank-state",
    "first-step": "--sharding 1",
    "first-step-fp32": "--sharding 1",
    "frozen-excluded": "--sharding 1",
    "frozen-excluded@2": "--sharding 1 --strategy stage2",
    "subset": "--sharding 1",
    "subset@3": "--sharding 1 --strategy stage3",
    "sgd": "--sharding 1",
    "fp16": "--sharding 1",
    "fp16@3": "--sharding 1 --strategy stage3",
    "no-zero": "",
    "no-zero@2": "--strategy stage2",
}


def test_less_usual_jobs_resume(python, tmp_path):
    """The jobs are saved anew: the last bits of a matrix product depend on the processor."""
    saved, jobs = tmp_path / "saved", sorted({name.partition("@")[0] for name in CHANGES})
    python("torch", HERE / "deepspeed_jobs.py", "save", 2, saved, *jobs)
    for name, flags in CHANGES.items():
        job = name.partition("@")[0]
        shutil.copy(saved / f"{job}.safetensors", tmp_path)
        convert(saved / job, tmp_path / name, *flags.split())
    said = python("torch", HERE / "deepspeed_jobs.py", "resume", 1, tmp_path, *CHANGES)
    assert said.count("resumed ") == len(CHANGES)


@pytest.mark.parametrize("tool", ["peft", "lightning"])
def test_a_tool_resumes_on_other_ranks(python, tmp_path, tool):
    script = ["torch", HERE / "deepspeed_tools.py", tool]
    python(*script, 2, tmp_path / "whole")
    ours = convert(tmp_path / "whole/checkpoint-2", tmp_path / "ours", "--sharding", 1)
    python(*script, 1, tmp_path / "resumed", ours)
    assert [path.name for path in (tmp_path / "resumed").iterdir()] == ["checkpoint-3"]
    saves = [tmp_path / run / "checkpoint-3" for run in ("whole", "resumed")]
    reshard("diff", *saves)
    whole, resumed = (report("inspect", save)["run"] for save in saves)
    assert (resumed["step"], resumed["groups"]) == (3, whole["groups"])
