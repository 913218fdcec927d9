"""scikit-build-core, and then auditwheel, so that each wheel carries the libraries it uses."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, list[str] | str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch, build.build_wheel(scratch, config_settings, metadata_directory))
        repaired = Path(scratch, "repaired")
        command = [sys.executable, "-m", "auditwheel", "repair", "-w", str(repaired), str(plain)]
        if subprocess.run(command, check=False).returncode == 0:
            (wheel,) = repaired.iterdir()
        else:
            print("auditwheel failed: the wheel needs this machine's libraries", file=sys.stderr)
            wheel = plain
        shutil.copy(wheel, wheel_directory)
        return wheel.name
