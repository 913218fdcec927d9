"""Check that each folder includes headers only from itself and the folders before it."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Folders in one tuple may use each other. A file belongs to the longest name that it lies under,
# so "formats" is each format's folder and the registry.
ORDER = [
    ("kernels/base", "kernels/reshard_status.h"),
    ("kernels/copy",),
    ("kernels",),
    ("formats/store",),
    ("formats/tensor",),
    ("formats/family",),
    ("formats/checkpoint",),
    ("formats/container",),
    ("formats",),
    ("reshard",),
    ("train",),
]
PUBLIC_HEADER = Path("reshard/include/reshard.h")
PUBLIC_CLIENTS = [Path("reshard/cli"), Path("reshard/python")]
HELPERS = Path("kernels/include/base")  # which know nothing of checkpoints
MPI_PROGRAM = Path("reshard/mpi")  # has the same command line

TOP_FOLDERS = sorted({name.split("/")[0] for level in ORDER for name in level})
SOURCE_SUFFIXES = {".c", ".h", ".cu", ".cuh"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def place_in_order(path: Path) -> int:
    """A header in kernels/include/base counts as part of kernels/base."""
    plain = Path(*(part for part in path.parts if part != "include"))
    return max(
        (len(name), place)
        for place, level in enumerate(ORDER)
        for name in level
        if plain.is_relative_to(name)
    )[1]


def find_header(root: Path, source: Path, name: str) -> Path | None:
    """The project's header that `name` means in `source`, or None for anyone else's."""
    tops = [Path(top) for top in TOP_FOLDERS]
    for folder in [source.parent, *(top / "include" for top in tops), *tops, Path()]:
        header = Path(os.path.normpath(folder / name))
        if header.parts[0] in TOP_FOLDERS and (root / header).is_file():
            return header
    return None


def objection(source: Path, header: Path) -> str | None:
    for client in PUBLIC_CLIENTS:
        if source.is_relative_to(client):
            allowed = header == PUBLIC_HEADER or header.parent == HELPERS
            if allowed or header.is_relative_to(client):
                return None
            return f"{client} may use only {PUBLIC_HEADER.name} and {HELPERS}"
        if header.is_relative_to(client) and not source.is_relative_to(MPI_PROGRAM):
            return f"the headers of {client} are its own"
    if place_in_order(header) > place_in_order(source):
        return "that folder comes later in the order"
    return None


def faults(root: Path) -> Iterator[str]:
    paths = sorted(path for top in TOP_FOLDERS for path in (root / top).rglob("*"))
    for source in (path.relative_to(root) for path in paths if path.suffix in SOURCE_SUFFIXES):
        for number, line in enumerate((root / source).read_text("utf-8").splitlines(), 1):
            include = INCLUDE.match(line)
            header = find_header(root, source, include[1]) if include else None
            reason = objection(source, header) if header else None
            if reason:
                yield f"{source}:{number}: includes {header}, but {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parents[2])) or None)
