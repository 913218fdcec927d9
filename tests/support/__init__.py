"""What the Python tests share. None of it uses the code under test to read or write."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"

slow = pytest.mark.skipif("RESHARD_LARGE" not in os.environ, reason="slow: set RESHARD_LARGE=1")
