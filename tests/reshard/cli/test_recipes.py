"""Runs the commands of docs/recipes.md."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from support import ROOT, samples
from support.program import PROGRAM, SANITIZERS, fingerprint, report

RECIPES = ROOT / "docs/recipes.md"
PROGRAMS = Path(PROGRAM).resolve().parent

# Open MPI leaks. Without it, the one program does the other's part.
WITH_MPI = """srun() {
    ASAN_OPTIONS=detect_leaks=0 mpirun --allow-run-as-root --oversubscribe -n 2 "${@:2}"
}"""
WITHOUT_MPI = 'srun() { reshard "${@:3}"; }'


def test_every_recipe_works(tmp_path):
    source = samples.copy("llama/sharding4-v1", tmp_path / "checkpoint-1000")
    has_mpi = (PROGRAMS / "reshard-mpi").exists() and shutil.which("mpirun")
    blocks = re.findall(r"^```sh\n(.*?)^```", RECIPES.read_text(), re.DOTALL | re.MULTILINE)
    script = "\n".join([WITH_MPI if has_mpi else WITHOUT_MPI, *blocks])
    settings = {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "SLURM_NTASKS": "16"}
    result = subprocess.run(
        ["bash", "-euxc", script],
        cwd=tmp_path,
        env=SANITIZERS | dict(os.environ) | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stdout
    assert "run/checkpoint-2000 is damaged" in result.stdout
    for name in ["v2", "uneven", "for-new-job", "for-megatron", "rescued", "resumed"]:
        assert fingerprint(tmp_path / name) == fingerprint(source), name
    assert report("inspect", tmp_path / "resumed")["topology"]["sharding"] == 8
