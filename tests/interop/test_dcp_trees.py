"""Real PyTorch jobs load from our conversion what they load from their own checkpoint."""

from pathlib import Path

from support import DATA
from support.program import convert

SCRIPT = Path(__file__).with_name("torch_trees.py")
TREES = DATA / "dcp-trees"


def test_each_job_loads_the_same(python, tmp_path):
    for source in (path.parent for path in TREES.glob("*/.metadata")):
        convert(source, tmp_path / source.name, "--sharding", 2 if source.name == "extras" else 3)
    assert "jobs load the same" in python("torch", SCRIPT, "load", TREES, tmp_path)


def test_a_fused_job_stays_fused(python, tmp_path):
    zero = convert(TREES / "plain", tmp_path / "zero", "--to", "deepspeed")
    ours = convert(zero, tmp_path / "ours", "--to", "dcp", "--settings", "fused=true")
    assert "{'fused': True, 'betas': (0.8, 0.95)}" in python("torch", SCRIPT, "fused", ours)
