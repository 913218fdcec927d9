"""Which losses one name for --drop accepts."""

from support import DATA
from support.program import refusal, report


def test_dropping_the_optimizer_drops_its_parts(tmp_path):
    source = DATA / "paddle-variants" / "unified-quant-o1" / "checkpoint"
    target = tmp_path / "out"
    assert "--drop quantised-moments" in refusal(source, target, "--to", "paddle")
    done = report("convert", source, target, "--to", "paddle", "--drop", "optimizer")
    assert "quantised-moments" in str(done["dropped"])
