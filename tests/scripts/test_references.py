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


def test_an_option_has_one_row_that_names_its_commands():
    lines = reshard("--generate", "markdown").stdout.splitlines()
    (row,) = [line for line in lines if line.startswith("| `--replicas")]
    assert row.startswith("| `--replicas check\\|first` |")
    assert row.endswith("| convert, average, inspect, verify, diff |")


def test_an_unknown_kind_is_refused():
    for words in ["--generate"], ["--generate", "fish"]:
        assert "one of man, markdown, bash, zsh" in reshard(*words, status=2).stderr
