"""From keyword arguments to an rs_options."""

import difflib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_void_p

from reshard._errors import UsageError
from reshard._library import PathLike, c_string, call, library, path_text

Option = PathLike | bool | int | float | Iterable[PathLike | float] | None


def _takes_value(command: str) -> dict[str, bool]:
    """Maps each keyword of a command to True if it takes a value, or False for a switch."""
    infos = (library.rs_option_at(command.encode(), index) for index in itertools.count())
    return {
        info[0].name.decode().replace("-", "_"): info[0].value is not None
        for info in itertools.takewhile(bool, infos)
    }


def _as_text(value: object) -> str:
    return path_text(value) if isinstance(value, os.PathLike | bytes) else str(value)


def _flags(keyword: str, value: Option, known: dict[str, bool]) -> list[tuple[str, str | None]]:
    """What the command line would say for one keyword argument."""
    if keyword not in known:
        close = difflib.get_close_matches(keyword, known, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
        raise UsageError(f"there is no option {keyword!r}; {advice}")
    if value is None:
        return []
    if isinstance(value, bool) == known[keyword]:
        wanted = "a value" if known[keyword] else "True or False"
        raise UsageError(f"option {keyword!r} takes {wanted}, not {value!r}")
    if value is False:
        return [(f"no_{keyword}", None)] if f"no_{keyword}" in known else []
    if value is True:
        return [(keyword, None)]
    items = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    words = [_as_text(item) for item in items]
    return [(keyword, word) for word in (words if keyword == "also" else [",".join(words)])]


@contextmanager
def c_options(command: str, keywords: Mapping[str, Option]) -> Iterator[c_void_p]:
    known = _takes_value(command)
    handle = c_void_p()
    call(library.rs_options_new, handle)
    try:
        for keyword, value in keywords.items():
            for flag, word in _flags(keyword, value, known):
                name = flag.replace("_", "-").encode()
                call(library.rs_options_set, handle, name, None if word is None else c_string(word))
        yield handle
    finally:
        library.rs_options_free(handle)
