import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def python_of():
    """Gives the interpreter that has a framework, by its name in ./run's FRAMEWORKS."""
    if "RESHARD_ENVIRONMENTS" not in os.environ:
        pytest.fail("start these tests with ./run interop, which installs the frameworks")
    return lambda name: Path(os.environ["RESHARD_ENVIRONMENTS"], name, "bin", "python")
