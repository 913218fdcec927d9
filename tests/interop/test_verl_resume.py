"""PyTorch's FSDP loads our rank files as verl does, on other ranks than saved them."""

import re
import shlex
from pathlib import Path

import pytest

from support import ports, slow
from support.program import PROGRAM


@pytest.mark.parametrize(
    ("variant", "old", "new"),
    [
        ("fsdp1", (1, 2), (1, 3)),
        pytest.param("fsdp2", (2, 2), (1, 3), marks=slow),
        pytest.param("fsdp2", (1, 3), (2, 2), marks=slow),
        pytest.param("fsdp1", (2, 2), (1, 1), marks=slow),
    ],
)
def test_fsdp_resumes(python, tmp_path, variant, old, new):
    """Each topology is (replicas, sharding). The model is tied, and its sizes do not divide."""
    sample, ours = tmp_path / "sample", tmp_path / "ours"
    model = ["--size", "b", "--tied"]
    jobs = [
        ["save", variant, sample, *model, "--replicas", old[0], "--ranks", old[0] * old[1]],
        [PROGRAM, "convert", sample, ours, "--dp", new[0], "--sharding", new[1]],
        ["resume", variant, sample, ours, *model, "--replicas", new[0], "--ranks", new[0] * new[1]],
    ]
    with ports.block() as port:
        script = Path(__file__).with_name("tools") / "verl_job.py"
        said = python("torch", script, port, *(shlex.join(map(str, job)) for job in jobs))
    assert "RESULT 60 of 60 tensors equal" in said
    wanted, resumed = re.findall(r"RESULT (?:expected|resumed) +(.*)", said)
    assert resumed == wanted
