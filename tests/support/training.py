"""Runs build/reshard-train on a tiny model, and reads what it leaves."""

import dataclasses
import itertools
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from support import logical
from support.program import PROGRAM, SANITIZERS, convert

TRAINER = Path(PROGRAM).with_name("reshard-train")
TEXT = Path(__file__).resolve().parents[2] / "LICENSE"
DEADLINE = 240  # seconds; only a run that hangs comes near it

LARGE = "RESHARD_LARGE" in os.environ

# tp 3 copies the key-value heads, and no tensor fills Paddle's 256-byte units.
TINY = {
    "model_type": "llama",
    "vocab_size": 258,
    "hidden_size": 36,
    "intermediate_size": 42,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
# Changes to TINY. PyTorch's grouped products need rows of whole 16 bytes.
FAMILIES = {
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "moe_intermediate_size": 24,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "output_router_logits": True,
        "router_aux_loss_coef": 0.5,
    },
    "ernie4_5": {"model_type": "ernie4_5", "head_dim": 22},
}
# So that a tiny model has several buckets, and both kinds of tensor in stage 3.
SMALL_PIECES = "--bucket-mb 0.02 --segment-size 1000"


def large(*values):
    """A case of a test that takes too long for every run."""
    return pytest.param(*values, marks=pytest.mark.skipif(not LARGE, reason="set RESHARD_LARGE=1"))


def write_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(TINY | changes))
    return path


def words_of(arguments):
    """A string is several words; anything else is one."""
    return [word for a in arguments for word in (a.split() if isinstance(a, str) else [str(a)])]


def environment_for(words):
    """Open MPI leaks, so only runs of one rank are checked for leaks. A tiny model gains nothing
    from threads, which spin for each other's cores when tests run side by side."""
    degrees = {"--tp", "--dp", "--pp", "--ep", "--sharding", "--stage-layers"}
    has_ranks = (degrees | {"--args", "mpirun"}) & set(words)
    leaks = {"ASAN_OPTIONS": "detect_leaks=0"} if has_ranks else {}
    return SANITIZERS | {"OMP_NUM_THREADS": "1"} | dict(os.environ) | leaks


@dataclasses.dataclass
class Run:
    output: Path
    status: int
    stdout: str
    stderr: str

    @property
    def said(self):
        """The standard error as one line."""
        return " ".join(self.stderr.split())

    def column(self, key):
        return [record[key] for record in metrics_of(self.output)]

    @property
    def curve(self):
        return {r["step"]: (r["loss"], r["grad_norm"], r["lr"]) for r in metrics_of(self.output)}

    @property
    def checkpoints(self):
        return sorted(path.name for path in self.output.glob("*checkpoint*"))

    @property
    def last(self):
        return self.output / f"checkpoint-{self.column('step')[-1]}"

    def bytes_of(self, purpose):
        """For each rank."""
        return [int(count) for count in re.findall(rf"{purpose} (\d+)", self.stderr)]


def metrics_of(output):
    path = output / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def start(output, *arguments, launcher=(), **options):
    """The data is TEXT, unless `arguments` give other."""
    own = itertools.takewhile(lambda word: word != ":", words_of(arguments))  # mpirun's separator
    data = [] if "--data" in own else ["--data", TEXT]
    words = words_of([*launcher, TRAINER, *data, "--output", output, *arguments])
    options = {"env": environment_for(words), "stdout": subprocess.PIPE} | options
    return subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **options)


def finish(process, output):
    try:
        stdout, stderr = process.communicate(timeout=DEADLINE)
    finally:
        process.kill()
    return Run(output, process.returncode, stdout, stderr)


def train(output, *arguments, **options):
    run = finish(start(output, *arguments, **options), output)
    assert run.status == 0, run.stderr
    return run


def refusal(output, *arguments, **options):
    """The message of a run that must fail."""
    run = finish(start(output, *arguments, **options), output)
    assert run.status == 2, run.stderr
    # mpirun's event loop may warn as it ends.
    return [line for line in run.stderr.strip().splitlines() if not line.startswith("[warn]")][-1]


def evaluation(model, data, *arguments):
    words = words_of([TRAINER, "--evaluate --model", model, "--data", data, *arguments])
    options = {"env": environment_for(words), "timeout": DEADLINE}
    return subprocess.run(words, capture_output=True, text=True, check=False, **options)


def evaluate(model, data, *arguments):
    result = evaluation(model, data, *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def wait_until(condition, process):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return children + [grandchild for child in children for grandchild in descendants(child)]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def assert_all_end(pids):
    deadline = time.monotonic() + 20
    while any(is_alive(pid) for pid in pids):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def state_of(checkpoint):
    """Every logical tensor, with bf16 as uint16."""
    whole = checkpoint.with_name(f"whole-{checkpoint.name.split('-')[-1]}.safetensors")
    tensors = logical.read(convert(checkpoint, whole, "--to", "safetensors", "--force"))
    whole.unlink()
    return {key: array for key, array in tensors.items() if not key.endswith("_pow")}


def assert_same_state(checkpoint, expected):
    assert logical.facts(state_of(checkpoint)) == logical.facts(state_of(expected))


def assert_follows(run, expected, tolerance=1e-4, with_moments=False):
    steps = list(run.curve)
    assert steps
    wanted = [expected.curve[step] for step in steps]
    np.testing.assert_allclose(list(run.curve.values()), wanted, rtol=tolerance, equal_nan=False)
    if not with_moments:
        return
    state = state_of(run.last)  # converting also compares every replica, bit for bit
    for key, moment in state_of(expected.last).items():
        if key.endswith("/moment1"):
            assert np.linalg.norm(state[key] - moment) <= 1e-3 * np.linalg.norm(moment) + 1e-8, key


def gpu_script(folder, prefix, **environment):
    """Runs the check for real GPUs at the emulation's sizes."""
    script = Path(__file__).parents[1] / "cuda/gpu.sh"
    usual = {"TMPDIR": str(folder), "PYTHON": sys.executable, "EMULATED_GPUS": "1"}
    return subprocess.run(
        ["bash", script, prefix, PROGRAM, "--small"],
        env=environment_for([]) | usual | environment,
        capture_output=True,
        text=True,
        timeout=4 * DEADLINE,
        check=False,
    )
