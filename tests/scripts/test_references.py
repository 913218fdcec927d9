"""The option references in docs/ are what the programs print from their option tables."""

import subprocess
from pathlib import Path

import pytest

from support import ROOT
from support.program import PROGRAM, reshard


@pytest.mark.parametrize(
    ("name", "page"), [("reshard", "docs/options.md"), ("reshard-train", "docs/train/options.md")]
)
def test_the_reference_is_up_to_date(name, page):
    program = Path(PROGRAM).with_name(name)
    if not program.exists():
        pytest.skip(f"{name} was not built")
    printed = subprocess.check_output([program, "--generate", "markdown"], text=True)
    advice = f"regenerate it with: build/{name} --generate markdown > {page}"
    assert (ROOT / page).read_text() == printed, advice


def test_an_option_is_listed_once_with_its_commands():
    page = reshard("--generate", "markdown").stdout
    (line,) = [line for line in page.splitlines() if line.startswith("- `--replicas check|first`")]
    assert line.endswith(" [convert, average, inspect, verify, diff]")
    assert (
        "## Topology\n\nFor convert, average, synth, or the commands in brackets:\n\n"
        "- `--tp N`: tensor-parallel degree\n"
    ) in page


def test_an_unknown_kind_is_refused():
    for words in ["--generate"], ["--generate", "fish"]:
        assert "one of man, markdown, bash, zsh" in reshard(*words, status=2).stderr
