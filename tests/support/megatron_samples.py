"""The Megatron checkpoints that are kept in archives."""

import shutil
from pathlib import Path

from support import DATA


def unpack(name: str, folder: Path) -> Path:
    shutil.unpack_archive(DATA / f"megatron-more/{name}.tar.xz", folder)
    return folder
