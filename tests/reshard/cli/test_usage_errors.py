"""What a new user types, and what the program answers."""

import pytest

from support import samples
from support.program import reshard

SOURCE = samples.FOLDER / "llama/single"


@pytest.mark.parametrize(
    ("typed", "answer"),
    [
        ("inspct A", "did you mean 'inspect'?"),
        ("version", "did you mean '--version'?"),
        ("help", "did you mean '--help'?"),
        ("--tp 2 convert A B", "as in: reshard convert"),
        ("convert A B -tp 2", "did you mean --tp?"),
        ("convert A B --sharding_parallel_degree 2", "did you mean --sharding?"),
        ("convert A B --to", "--to needs a value"),
        ("convert A B --like --force", "--like needs a value"),
        ("convert A B --lik", "did you mean --like?"),
        ("convert A B --force=yes", "--force takes no value"),
        ("inspect A --tp 2", "unknown option '--tp'"),
        ("diff A B C", "diff takes A B"),
        ("inspect -- --json", "--json"),
        ("convert A B --dry", "did you mean --dry-run?"),
        ("convert A B --tp two", "give a whole number from 1"),
        ("convert A B --memory lots", "give a size such as"),
        ("convert A B --json=yes", "--json takes no value"),
        ("convert A B tp 2", "look for a stray word"),
        ("convert A B --force yes", "look for a stray word"),
    ],
)
def test_a_mistake_gets_advice(tmp_path, monkeypatch, typed, answer):
    monkeypatch.chdir(tmp_path)
    words = [SOURCE if word == "A" else word for word in typed.split()]
    assert answer in reshard(*words, status=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_commands_help_has_only_its_own_options():
    shown = reshard("diff", "--help").stdout
    assert "--weights-only" in shown
    assert "--tp" not in shown
    assert reshard("diff", "-h").stdout == shown


def test_an_error_shows_stray_bytes_and_keeps_letters():
    stray_csi = "\udc9b"
    assert "é\\x9b31m\\x1b" in reshard("inspect", f"é{stray_csi}31m\x1b", status=2).stderr
