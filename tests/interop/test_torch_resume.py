"""The real PyTorch and DeepSpeed resume from our output.

Each script checks what it loaded, bit for bit, and then that its next step equals plain AdamW's.
"""

import os
import subprocess
from pathlib import Path

import pytest

from support.program import convert
from support.torch_files import DATA, config_of, expected_of

HERE = Path(__file__).parent
SCRIPTS = {"dcp": ("torch", "torch_dcp.py"), "deepspeed": ("torch", "deepspeed_zero.py")}
ROUND_ROBIN = ["--zero", '{"round_robin_gradients": true}']
FROZEN = ["--freeze", r"layers\.0\.(mlp\.up_proj|input_layernorm)"]

optional = pytest.mark.skipif("RESHARD_ALL" not in os.environ, reason="slow: set RESHARD_ALL=1")


def case(source, flags, topology, *options, marks=optional):
    name = f"{source} to {flags.split()[0]} {topology}"
    return pytest.param(source, flags, topology, options, id=name, marks=marks)


CASES = [
    case("deepspeed/zero3-dp4", "deepspeed --sharding 2 --strategy stage2", "zero2-dp2", marks=()),
    case("deepspeed/zero2-dp3-round-robin", "dcp --sharding 3", "dp2", marks=()),
    case("dcp/dp3", "deepspeed --sharding 2", "zero3-dp2"),
    case("dcp/dp2", "deepspeed --sharding 3 --strategy v1 --dtype bf16", "zero1-dp3"),
    case(
        "dcp/dp2",
        "dcp --sharding 1 --roots app.model,app.optim",
        "dp3",
        "--roots",
        "app.model,app.optim",
    ),
    case("dcp/tied-frozen/dp2", "deepspeed --sharding 3 --dtype bf16", "zero3-dp3", *FROZEN),
    case("deepspeed/tied-frozen/zero3-dp4", "dcp", "dp2", *FROZEN),
    case(
        "deepspeed/tied-frozen/zero3-dp4",
        "deepspeed --sharding 1 --strategy stage2",
        "zero2-dp1",
        *FROZEN,
    ),
    case("deepspeed/zero2-dp3-round-robin", "deepspeed --sharding 2", "zero2-dp2", *ROUND_ROBIN),
    case(
        "deepspeed/zero3-dp3-subgroups",
        "deepspeed --sharding 1",
        "zero3-dp1",
        "--zero",
        '{"sub_group_size": 500}',
    ),
]


@pytest.fixture
def python(python_of):
    def run(environment, *arguments):
        words = [str(word) for word in (python_of(environment), *arguments)]
        cached = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        result = subprocess.run(words, capture_output=True, text=True, env=cached, check=False)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    return run


def resume(python, name, topology, checkpoint, *options):
    """Gives the checkpoint that the framework saves one step later."""
    environment, script = SCRIPTS[name]
    out = checkpoint.parent / "resumed"
    said = python(environment, HERE / script, "resume", topology, checkpoint, out, *options)
    assert "loaded state against --expect" in said
    return out


@pytest.mark.parametrize(("source", "flags", "topology", "options"), CASES)
def test_resumes(python, tmp_path, source, flags, topology, options):
    ours = convert(DATA / source, tmp_path / "ours", *config_of(source), "--to", *flags.split())
    checks = [*config_of(source), "--expect", expected_of(source)]
    resume(python, flags.split()[0], topology, ours, *checks, *options)
