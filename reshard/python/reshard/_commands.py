"""The commands. Each returns the report that the program prints with --json."""

import json
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_void_p
from typing import Any

from reshard._library import PathLike, ProgressFunction, c_string, call, library
from reshard._options import Option, c_options

Report = dict[str, Any]


def _call_command(
    command: str, paths: Sequence[PathLike], keywords: Mapping[str, Option], stop: threading.Event
) -> Report:
    should_continue = ProgressFunction(lambda *_: not stop.is_set())
    report = c_void_p()
    encoded = [c_string(path) for path in paths]
    operands: Sequence[object] = encoded
    if command == "average":
        *sources, destination = encoded
        operands = [(c_char_p * len(sources))(*sources), len(sources), destination]
    if command == "families":
        operands = encoded or [None]
    with c_options(command, keywords) as options:
        library.rs_options_set_progress(options, should_continue, None)
        call(getattr(library, f"rs_{command}"), report, *operands, options)
    try:
        return dict(json.loads(library.rs_report_json(report)))
    finally:
        library.rs_report_free(report)


def _run(command: str, paths: Sequence[PathLike], keywords: Mapping[str, Option]) -> Report:
    """Runs the command on another thread, since Ctrl-C does not reach one that is inside C."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as worker:
        try:
            return worker.submit(_call_command, command, paths, keywords, stop).result()
        finally:
            stop.set()


def convert(source: PathLike, destination: PathLike, **options: Option) -> Report:
    """Rewrites a checkpoint for another topology or format."""
    return _run("convert", [source, destination], options)


def average(
    sources: PathLike | Iterable[PathLike], destination: PathLike, **options: Option
) -> Report:
    """Writes the mean of the weights of several checkpoints, or with `last` of a run folder's."""
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    return _run("average", [*paths, destination], options)


def inspect(checkpoint: PathLike, **options: Option) -> Report:
    """Says what a checkpoint holds, from its headers."""
    return _run("inspect", [checkpoint], options)


def verify(checkpoint: PathLike, **options: Option) -> Report:
    """Reads and checks a whole checkpoint. Damage is no exception: see "ok" and "faults"."""
    return _run("verify", [checkpoint], options)


def diff(a: PathLike, b: PathLike, **options: Option) -> Report:
    """Compares two checkpoints bit for bit. See "equal" and "differences"."""
    return _run("diff", [a, b], options)


def synth(config: PathLike, destination: PathLike, **options: Option) -> Report:
    """Writes a made-up training state for a model's config.json."""
    return _run("synth", [config, destination], options)


def families(name: str | None = None) -> Report:
    """Lists the built-in model families, or with a name gives that family's rules."""
    return _run("families", [] if name is None else [name], {})
