"""Check the rules for the product's folders, which docs/architecture.md explains.

1. A folder includes headers only from itself and the folders before it.
2. No format includes another format's headers.
3. The core names no framework in its identifiers or strings.
4. No type name is defined twice.
5. The trainer reaches checkpoints through reshard.h alone.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

FORMATS = "formats"  # stands for each format's own folder
# Folders in one tuple may use each other. A file belongs to the longest name that it lies under.
ORDER = [
    ("kernels/base", "kernels/reshard_status.h"),
    ("kernels/copy",),
    ("kernels",),
    ("formats/store",),
    ("formats/tensor",),
    ("formats/family",),
    ("formats/checkpoint",),
    ("formats/container",),
    (FORMATS,),
    ("formats/registry",),
    ("reshard/engine", "reshard/reshard.h"),
    ("reshard",),
    ("train",),
]
CORE = ["formats/store", "formats/tensor", "formats/family", "formats/checkpoint", "reshard/engine"]
# Short names count only as whole words, so that "hf" is not found in "pathfinder".
FRAMEWORK = re.compile(
    r"paddle|deepspeed|megatron|torch|hugging[ _]?face|transformers|lightning|fsdp"
    r"|(?<![a-z])(?:hf|dcp|peft|verl|nemo)(?![a-z])",
    re.IGNORECASE,
)

# Words of users' files that the core has to recognise: keys of configs, rules and
# version 1 descriptions, a wrapper's component, and the framework whose names parameters have.
STORED_WORDS = re.compile(
    r'"(?:torch_dtype|peft_type|is_paddle2)"|\bmegatron_config(?= )'
    r'|#define RS_CANONICAL "hf"'
)

# The command line uses the public API, the option table, and helpers that know no checkpoints.
CLI = Path("reshard/cli")
OPEN_TO_CLI = ["reshard/cli", "reshard/reshard.h", "reshard/api/options.h", "kernels/base"]
MPI_PROGRAM = Path("reshard/mpi")  # has the same command line

# The trainer shares the library's plumbing and its descriptions of models, but nothing that reads
# or writes a checkpoint. The last four read a job's options, and name the saves in a run's folder.
TRAINER = Path("train")
OPEN_TO_TRAINER = [
    "train",
    "kernels",
    "reshard/reshard.h",
    "formats/store",
    "formats/tensor",
    "formats/family",
    "formats/checkpoint/job.h",
    "formats/paddle/job_file.h",
    "formats/registry/strategy_option.h",
    "formats/registry/run_folder.h",
]
# Those headers declare it, since a reader and a writer meet in it.
CLOSED_TO_TRAINER = re.compile(r"\brs_metadata\w*")

TOP_FOLDERS = sorted({name.split("/")[0] for level in ORDER for name in level})
SOURCE_SUFFIXES = {".c", ".h", ".cu", ".cuh"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
COMMENT_OR_LITERAL = re.compile(
    r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL
)


def without_include(path: Path) -> Path:
    """A header in kernels/include/base counts as part of kernels/base."""
    return Path(*(part for part in path.parts if part != "include"))


def lies_in(path: Path, folders: list[str]) -> bool:
    return any(without_include(path).is_relative_to(folder) for folder in folders)


def strip(text: str, *, keep_literals: bool) -> str:
    """The code without its comments. Every line keeps its number."""

    def replace(match: re.Match[str]) -> str:
        is_kept = keep_literals and not match[0].startswith("/")
        return match[0] if is_kept else " " + "\n" * match[0].count("\n")

    return COMMENT_OR_LITERAL.sub(replace, text)


# ---- Includes. ----


def place_in_order(path: Path) -> int:
    return max(
        (len(name), place)
        for place, level in enumerate(ORDER)
        for name in level
        if lies_in(path, [name])
    )[1]


def format_of(path: Path) -> str | None:
    return without_include(path).parts[1] if FORMATS in ORDER[place_in_order(path)] else None


def find_header(root: Path, source: Path, name: str) -> Path | None:
    """The project's header that `name` means in `source`, or None for anyone else's."""
    tops = [Path(top) for top in TOP_FOLDERS]
    for folder in [source.parent, *(top / "include" for top in tops), *tops, Path()]:
        header = Path(os.path.normpath(folder / name))
        if header.parts[0] in TOP_FOLDERS and (root / header).is_file():
            return header
    return None


def objection(source: Path, header: Path) -> str | None:
    if source.is_relative_to(CLI) and not lies_in(header, OPEN_TO_CLI):
        return f"{CLI} may use only {', '.join(OPEN_TO_CLI)}"
    if source.is_relative_to(TRAINER) and not lies_in(header, OPEN_TO_TRAINER):
        return f"{TRAINER} reaches checkpoints only through reshard.h"
    if header.is_relative_to(CLI) and source.parent not in (CLI, MPI_PROGRAM):
        return f"the headers of {CLI} are its own"
    if place_in_order(header) > place_in_order(source):
        return "that folder comes later in the order"
    if format_of(source) and format_of(header) not in (None, format_of(source)):
        return "that is another format's; what two formats share belongs in formats/container"
    return None


def include_faults(root: Path, source: Path, text: str) -> Iterator[str]:
    for number, line in enumerate(text.splitlines(), 1):
        include = INCLUDE.match(line)
        header = find_header(root, source, include[1]) if include else None
        reason = objection(source, header) if header else None
        if reason:
            yield f"{source}:{number}: includes {header}, but {reason}"


# ---- Names. ----


def framework_faults(source: Path, text: str) -> Iterator[str]:
    for number, line in enumerate(strip(text, keep_literals=True).splitlines(), 1):
        if found := FRAMEWORK.search(STORED_WORDS.sub("", line)):
            yield f"{source}:{number}: names '{found[0]}', which belongs in a format's folder"


def trainer_faults(source: Path, text: str) -> Iterator[str]:
    for number, line in enumerate(strip(text, keep_literals=False).splitlines(), 1):
        if found := CLOSED_TO_TRAINER.search(line):
            yield f"{source}:{number}: uses {found[0]}, but may reach checkpoints only by reshard.h"


def typedef_name(code: str) -> str | None:
    """What the typedef at the start of `code` defines; None for `typedef struct x x;`."""
    declaration, depth = "", 0
    for character in code:
        if character == ";" and depth == 0:
            break
        depth += (character == "{") - (character == "}")
        declaration += character if depth == 0 else ""
    if re.fullmatch(r"typedef\s+(?:struct|union|enum)\s+(\w+)\s+\1", declaration):
        return None
    bare = re.sub(r"\b[A-Z_]+\([^()]*\)|__attribute__\(\(.*\)\)|\[[^]]*\]", " ", declaration)
    # A pointer to a function, a function, or anything else.
    for pattern in r"\(\*(\w+)\)", r"(\w+)\(", r"(\w+)\s*$":
        if found := re.search(pattern, bare):
            return found[1]
    return None


def defined_types(text: str) -> dict[str, int]:
    """The typedefs and the tags with a body, and the line of each."""
    code = strip(text, keep_literals=False)
    lines: dict[str, int] = {}
    for found in re.finditer(r"\btypedef\b|\b(?:struct|union|enum)\s+(\w+)\s*\{", code):
        if name := found[1] or typedef_name(code[found.start() :]):
            lines.setdefault(name, code.count("\n", 0, found.start()) + 1)
    return lines


def faults(root: Path) -> Iterator[str]:
    first_definitions: dict[str, str] = {}
    paths = sorted(path for top in TOP_FOLDERS for path in (root / top).rglob("*"))
    for source in (path.relative_to(root) for path in paths if path.suffix in SOURCE_SUFFIXES):
        text = (root / source).read_text("utf-8")
        yield from include_faults(root, source, text)
        if lies_in(source, CORE):
            yield from framework_faults(source, text)
        if source.is_relative_to(TRAINER):
            yield from trainer_faults(source, text)
        for name, number in defined_types(text).items():
            place = f"{source}:{number}"
            if (first := first_definitions.setdefault(name, place)) != place:
                yield f"{place}: defines the type {name}, as {first} does"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parents[2])) or None)
