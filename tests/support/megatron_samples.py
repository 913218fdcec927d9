"""The Megatron checkpoints that are kept in archives."""

import tarfile
from pathlib import Path

from support import DATA


def unpack(name: str, folder: Path) -> Path:
    with tarfile.open(DATA / f"megatron-more/{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
