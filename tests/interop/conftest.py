import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def python_of():
    """Gives the interpreter that has a framework, by its name in ./run's FRAMEWORKS."""
    if "RESHARD_ENVIRONMENTS" not in os.environ:
        pytest.fail("start these tests with ./run interop, which installs the frameworks")
    return lambda name: Path(os.environ["RESHARD_ENVIRONMENTS"], name, "bin", "python")


@pytest.fixture
def python(python_of):
    """Runs a script with a framework's interpreter, and gives what it printed."""

    def run(environment, *arguments):
        words = [str(word) for word in (python_of(environment), *arguments)]
        cached = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        result = subprocess.run(words, capture_output=True, text=True, env=cached, check=False)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    return run
