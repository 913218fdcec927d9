"""The build that holds the program under test, and installing it."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT
from support.program import PROGRAM

BUILD = Path(PROGRAM).parent
IS_SANITIZED = bool(re.search(r"RESHARD_SANITIZE:\w+=\w", (BUILD / "CMakeCache.txt").read_text()))

needs_plain_build = pytest.mark.skipif(
    IS_SANITIZED, reason="a sanitized library cannot be loaded by a program that is not"
)


def run(*command, **settings):
    """The output of a command that must succeed."""
    __tracebackhide__ = True
    words = [str(word) for word in command]
    result = subprocess.run(
        words,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1200,
        check=False,
        **settings,
    )
    assert result.returncode == 0, f"{shlex.join(words)}\n{result.stdout}{result.stderr}"
    return result.stdout


def install(prefix, component):
    run("cmake", "--install", BUILD, "--prefix", prefix, "--component", component)
    return prefix


def install_package(folder):
    """Makes a folder for PYTHONPATH, with the Python package over this build's library."""
    shutil.copytree(ROOT / "reshard/python/reshard", folder / "reshard")
    return install(folder, "wheel")
