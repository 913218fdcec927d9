"""Tokenize text into a .bin file for reshard-train, with the model's own tokenizer.json.

    python -m reshard.tokens MODEL TEXT... OUT.bin

MODEL is a folder with tokenizer.json, that file, or a run folder whose newest checkpoint has one.
Each text is one document, as is the "text" of each line of a .jsonl file. A document gets the
special tokens that the tokenizer adds. This needs the `tokenizers` library.
"""

import argparse
import contextlib
import importlib
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from reshard._checkpoint import Checkpoint
from reshard._errors import Error, UnsupportedError, UsageError

_Path = str | os.PathLike[str]
_READ_CHARACTERS = 1 << 20  # the library takes about 100 bytes for each
_OVERLAP = 1 << 12  # far more than any token has


def _find(model: Path) -> Path:
    if model.suffix == ".json":
        return model
    if not (model / "tokenizer.json").exists():
        with contextlib.suppress(Error), Checkpoint(model) as checkpoint:
            model = Path(checkpoint.info["path"])
    return (model.parent if model.is_file() else model) / "tokenizer.json"


def _load(path: Path) -> Any:
    try:
        library = importlib.import_module("tokenizers")
    except ImportError as error:
        raise UnsupportedError("tokenizing needs a library: pip install tokenizers") from error
    if not path.is_file():
        raise UsageError(f"{path} is missing; transformers' tokenizer.save_pretrained writes it")
    try:
        tokenizer = library.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no narrower one
        raise UsageError(f"{path} is not a tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _vocabulary(tokenizer: Any, folder: Path) -> int:
    """The trainer takes the width of a token from the config, whose size may be padded."""
    config = folder / "config.json"
    size = json.loads(config.read_bytes()).get("vocab_size") if config.is_file() else None
    return int(size or tokenizer.get_vocab_size())


def _encode(tokenizer: Any, file: TextIO) -> Iterator[list[int]]:
    """The tokens of the whole file, from windows that overlap. The start of a window is dropped
    only once its last tokens are seen to be the same without it."""
    text, done = "", 0
    while more := file.read(_READ_CHARACTERS):
        text += more
        if len(text) <= 2 * _OVERLAP:
            continue
        whole, rest = tokenizer.encode(text), tokenizer.encode(text[-2 * _OVERLAP :])
        late = (i for i, (start, _) in enumerate(rest.offsets) if start >= _OVERLAP)
        first = next(late, len(rest.ids))
        pending = rest.ids[first:]
        if pending and whole.ids[-len(pending) :] == pending:
            yield whole.ids[done : -len(pending)]
            text, done = text[-2 * _OVERLAP :], first
    yield tokenizer.encode(text).ids[done:]


def _records(file: TextIO) -> Iterator[TextIO]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            text = json.loads(line)["text"]
            text.encode()  # only a string can, and only without half of a surrogate pair
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(
                f'{file.name}: line {number} is not a JSON object with a valid "text" string'
            ) from error
        yield io.StringIO(text)


def _documents(tokenizer: Any, texts: Iterable[_Path]) -> Iterator[list[int]]:
    for path in texts:
        with open(path, encoding="utf-8-sig") as file:
            try:
                for document in _records(file) if Path(path).suffix == ".jsonl" else [file]:
                    yield from _encode(tokenizer, document)
            except UnicodeDecodeError as error:
                raise UsageError(f"{path} is not text in UTF-8: {error.reason}") from error


def write(model: _Path, text: _Path | Iterable[_Path], destination: _Path) -> int:
    """Write the tokens of one or more text files to a new file, and return their number."""
    path, out = _find(Path(model)), Path(destination)
    if out.suffix != ".bin":
        raise UsageError(f"{out} would be read as text; give a name that ends in .bin")
    for existing in (out, out.with_suffix(".idx")):  # the trainer would take the type from an index
        if existing.exists():
            raise UsageError(f"{existing} exists; remove it, or give another name")
    tokenizer = _load(path)
    vocabulary = _vocabulary(tokenizer, path.parent)
    texts = [text] if isinstance(text, str | os.PathLike) else text
    partial, count = out.with_name(f"{out.name}.partial"), 0
    try:
        with partial.open("wb") as file:
            for ids in _documents(tokenizer, texts):
                if max(ids, default=0) >= vocabulary:
                    raise UsageError(
                        f"{path} gives token {max(ids)}, but the model has only {vocabulary}"
                    )
                file.write(np.array(ids, "<u4" if vocabulary > 1 << 16 else "<u2").tobytes())
                count += len(ids)
        partial.rename(out)
    finally:
        partial.unlink(missing_ok=True)
    return count


def _main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m reshard.tokens",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model")
    parser.add_argument("text", nargs="+")
    parser.add_argument("out")
    options = parser.parse_args()
    try:
        print(f"{write(options.model, options.text, options.out)} tokens in {options.out}")
    except (Error, OSError, ValueError) as error:
        print(f"reshard.tokens: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main())
