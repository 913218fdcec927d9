"""What the Python tests share. None of it uses the code under test to read or write."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
