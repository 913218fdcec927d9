"""The Trainer and Lightning resume on 3 ranks from our conversions of their saves of 1 or 2."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support import ports, slow
from support.program import convert
from support.tool_saves import FOLDER, SAVES, expected, whole_state

TOOLS = Path(__file__).with_name("tools")
VARIANTS = {
    "trainer-plain": "plain",
    "trainer-fsdp2-full": "fsdp2-full",
    "trainer-zero3": "zero3",
    "sharded": "fsdp2-sharded",
    "lightning-ckpt": "ckpt",
    "lightning-deepspeed": "deepspeed",
    "lightning-modelparallel": "modelparallel",
}


def resume(python, tmp_path, tool, jobs, saves=SAVES):
    """Each job is a source, and the save whose layout it gets."""
    words = []
    for index, (source, like) in enumerate(jobs):
        sample = tmp_path / str(index)
        sample.mkdir()
        shutil.copy(FOLDER / source / "expected.json", sample)
        whole_state(SAVES[source], source, sample / "expected.safetensors")
        flags = [] if like == source else ["--like", saves[like]]
        ours = convert(SAVES[source], sample / "ours", "--sharding", 3, *flags)
        layers = json.loads((FOLDER / source / "config.json").read_text())["num_hidden_layers"]
        words += [VARIANTS[like], sample, ours, layers]
    with ports.block() as port:
        said = python("torch", TOOLS / "resume_all.py", tool, port, *words)
    counts = re.findall(r"RESULT (\d+) of (\d+) tensors equal", said)
    assert [equal == total for equal, total in counts] == [True] * len(jobs), said
    for (source, _), facts in zip(jobs, re.findall(r"RESULT resumed +(.*)", said), strict=True):
        resumed, wanted = json.loads(facts), expected(source)
        for key in resumed.keys() & wanted.keys() - {"next_loss"}:
            assert resumed[key] == wanted[key], key
        if "next_loss" in resumed.keys() & wanted.keys():  # bf16 on one side
            assert resumed["next_loss"] == pytest.approx(wanted["next_loss"], abs=0.02)


def test_the_trainer_resumes(python, tmp_path):
    full, zero3 = "trainer-fsdp2-full", "trainer-zero3"
    resume(python, tmp_path, "hf_trainer", [("trainer-plain",) * 2, (zero3, full), (full, zero3)])


@slow
def test_the_trainer_resumes_in_its_other_layouts(python, tmp_path):
    with ports.block() as port:
        script = [TOOLS / "hf_trainer.py", "save", "fsdp2-sharded", tmp_path / "job"]
        python("torch", *script, "--port", port)
    jobs = [
        ("trainer-zero3", "sharded"),
        ("trainer-zero3", "trainer-zero3"),
        ("lightning-deepspeed", "trainer-zero3"),
        ("lightning-deepspeed", "trainer-plain"),
    ]
    resume(python, tmp_path, "hf_trainer", jobs, SAVES | {"sharded": tmp_path / "job/checkpoint-3"})


@slow
def test_lightning_resumes(python, tmp_path):
    jobs = [(name, name) for name in SAVES if name.startswith("lightning")]
    jobs += [
        ("lightning-ckpt", "lightning-deepspeed"),
        ("trainer-zero3", "lightning-deepspeed"),
        ("trainer-plain", "lightning-ckpt"),
    ]
    resume(python, tmp_path, "lightning_fit", jobs)
