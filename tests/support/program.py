"""Runs the program under test: $RESHARD, or build/reshard."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from support import ROOT

PROGRAM = os.environ.get("RESHARD", ROOT / "build" / "reshard")
WITH_PEAK = [Path(sys.executable), Path(__file__).with_name("peak.py")]
# A sanitizer's own exit status is 1, which would pass for "diff found a difference".
SANITIZERS = {"ASAN_OPTIONS": "exitcode=99", "UBSAN_OPTIONS": "exitcode=99:print_stacktrace=1"}


def reshard(*arguments, status=0):
    __tracebackhide__ = True
    command = [str(word) for word in (PROGRAM, *arguments)]
    result = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=SANITIZERS | dict(os.environ),
        timeout=600,
        check=False,
    )
    if result.returncode not in (status if isinstance(status, tuple) else (status,)):
        raise AssertionError(
            f"exit {result.returncode}, not {status}: {shlex.join(command)}\n"
            f"{result.stdout}{result.stderr}"
        )
    return result


def report(*arguments, status=0):
    return json.loads(reshard(*arguments, "--json", status=status).stdout)


def peak_bytes(*arguments):
    """The most resident memory that a command of the program takes."""
    command = [str(word) for word in (*WITH_PEAK, PROGRAM, *arguments)]
    environment = os.environ | {"ASAN_OPTIONS": "quarantine_size_mb=0"}
    return int(subprocess.check_output(command, env=environment).split()[-1])


def convert(source, target, *flags):
    __tracebackhide__ = True
    reshard("convert", source, target, *flags)
    return target


def refusal(source, target, *flags):
    """The message of a conversion that must fail, and must leave nothing beside its target."""
    __tracebackhide__ = True
    before = sorted(target.parent.iterdir())
    result = reshard("convert", source, target, *flags, status=2)
    assert sorted(target.parent.iterdir()) == before
    assert result.stdout == ""
    return result.stderr


def fingerprint(checkpoint):
    """Odd values make verify exit with 1, but only damaged files have no fingerprint."""
    result = report("verify", checkpoint, status=(0, 1))
    assert result["fingerprint"], result["faults"]
    return result["fingerprint"]


def file_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
