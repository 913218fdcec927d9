"""The README's training script runs as it stands, away from the checkout."""

import os
import re
import shutil
import sys

import numpy as np

from support import DATA, ROOT, logical, slow
from support.installation import needs_plain_build, run
from support.program import convert

pytestmark = needs_plain_build


def run_example(python, site, folder):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    source = shutil.copytree(DATA / "deepspeed/zero3-dp4", folder / "zero3-run")
    shutil.copy(DATA / "deepspeed/config.json", source)
    script += "print(reshard.__file__)"
    output = run(python, "-c", script, cwd=folder, env=os.environ | {"PYTHONPATH": str(site)})
    assert output.splitlines()[-1].startswith(str(site))
    saved = logical.read(convert(folder / "saved", folder / "saved.safetensors"))
    for key, expected in logical.read(DATA / "deepspeed/expected.safetensors").items():
        if "/" in key:
            np.testing.assert_array_equal(saved[key.removesuffix("/master")], expected, strict=True)


def test_with_this_build(python_of, site, tmp_path):
    run_example(python_of("torch"), site, tmp_path)


@slow
def test_with_the_wheel(python_of, tmp_path):
    checkout, pip = tmp_path / "checkout", [tmp_path / "venv/bin/python", "-m", "pip"]
    run("git", "clone", ROOT, checkout)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(*pip, "wheel", "--no-deps", checkout, cwd=tmp_path)
    shutil.rmtree(checkout)
    run(*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    run_example(python_of("torch"), tmp_path / "site", tmp_path)
