"""Every architecture of zoo.py that has a family changes topology, and comes back the same.

RESHARD_ZOO names a folder in which the tiny models are kept between runs.
"""

import os
import runpy
from pathlib import Path

import pytest

from support import hub
from support.program import convert, report

SCRIPT = Path(__file__).with_name("zoo.py")
ZOO = runpy.run_path(str(SCRIPT))
FAMILIES = report("families")["families"].values()
FRAMEWORKS = {kind: family["frameworks"] for family in FAMILIES for kind in family["model_types"]}
NAMES = [name for name in ZOO["ZOO"] if name in FRAMEWORKS]


@pytest.fixture(scope="module")
def models(python, tmp_path_factory):
    folder = Path(os.environ.get("RESHARD_ZOO") or tmp_path_factory.mktemp("zoo"))
    python("torch", SCRIPT, "build", folder, "--only", *NAMES)
    return folder


@pytest.mark.every_case
@pytest.mark.parametrize("name", NAMES)
def test_there_and_back(models, tmp_path, name):
    source = models / name
    expected = hub.stored_of(source)
    has_experts = any(".experts." in key or "_moe." in key for key in expected)
    for form, flags in ZOO["TRIALS"].items():
        if form == "megatron" and form not in FRAMEWORKS[name]:
            continue
        degrees = flags.split() + ["--ep", "2"] * (form == "native" and has_experts)
        there = convert(source, tmp_path / form, "--to", form, *degrees)
        config = source / "config.json"
        back = convert(there, tmp_path / f"{form}-hf", "--to", "hf", "--config", config)
        assert hub.stored_of(back) == expected, form
