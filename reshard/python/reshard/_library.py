"""reshard.h, declared to ctypes."""

import ctypes
import os
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

from reshard._errors import BY_STATUS, Error, UsageError

PathLike = str | os.PathLike[str]


class Failure(ctypes.Structure):
    _fields_ = (("status", c_int), ("message", ctypes.c_char * 2048))


class OptionInfo(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p), ("help", c_char_p))


class TensorInfo(ctypes.Structure):
    _fields_ = (("dtype", c_char_p), ("bytes", c_uint64), ("ndim", c_int), ("shape", c_uint64 * 8))


ProgressFunction = ctypes.CFUNCTYPE(c_bool, c_void_p, c_uint64, c_uint64)

_OUT = POINTER(c_void_p)
_ERR = POINTER(Failure)
_AXES = POINTER(c_uint64)
_WITH_ONE_PATH = (c_int, [_OUT, c_char_p, c_void_p, _ERR])
_WITH_TWO_PATHS = (c_int, [_OUT, c_char_p, c_char_p, c_void_p, _ERR])
_SIGNATURES: dict[str, tuple[object, Sequence[object]]] = {
    "rs_version": (c_char_p, []),
    "rs_options_new": (c_int, [_OUT, _ERR]),
    "rs_options_free": (None, [c_void_p]),
    "rs_options_set": (c_int, [c_void_p, c_char_p, c_char_p, _ERR]),
    "rs_options_set_progress": (None, [c_void_p, ProgressFunction, c_void_p]),
    "rs_option_at": (POINTER(OptionInfo), [c_char_p, c_size_t]),
    "rs_report_free": (None, [c_void_p]),
    "rs_report_json": (c_char_p, [c_void_p]),
    "rs_convert": _WITH_TWO_PATHS,
    "rs_average": (c_int, [_OUT, POINTER(c_char_p), c_size_t, c_char_p, c_void_p, _ERR]),
    "rs_synth": _WITH_TWO_PATHS,
    "rs_diff": _WITH_TWO_PATHS,
    "rs_families": _WITH_ONE_PATH,
    "rs_inspect": _WITH_ONE_PATH,
    "rs_verify": _WITH_ONE_PATH,
    "rs_checkpoint_open": _WITH_ONE_PATH,
    "rs_checkpoint_free": (None, [c_void_p]),
    "rs_checkpoint_report": (c_void_p, [c_void_p]),
    "rs_checkpoint_find": (c_int, [POINTER(TensorInfo), c_void_p, c_char_p, c_char_p, _ERR]),
    "rs_load": (c_int, [_OUT, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, _ERR]),
    "rs_checkpoint_read": (
        c_int,
        [c_void_p, c_uint64, c_void_p, c_char_p, c_char_p, _AXES, _AXES, _ERR],
    ),
}

library = ctypes.CDLL(str(Path(__file__).with_name("libreshard.so")))
for _name, (_result, _arguments) in _SIGNATURES.items():
    getattr(library, _name).restype = _result
    getattr(library, _name).argtypes = _arguments


def call(function: Callable[..., int], *arguments: object) -> None:
    """Calls a function whose last argument is an rs_error, and raises that."""
    failure = Failure()
    status = function(*arguments, failure)
    if status != 0:
        # The message may quote a file, so its control characters are escaped for terminals.
        message = failure.message.decode(errors="backslashreplace")
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
        raise BY_STATUS.get(status, Error)(shown)


def path_text(path: PathLike | bytes) -> str:
    """A path as the library takes it. pathlib turns s3:// into s3:/, which is undone."""
    text = os.fsdecode(path)
    if isinstance(path, os.PathLike) and text.startswith("s3:/") and not text.startswith("s3://"):
        return "s3://" + text.removeprefix("s3:/")
    return text


def c_string(text: PathLike) -> bytes:
    encoded = os.fsencode(path_text(text))
    if b"\0" in encoded:
        raise UsageError(f"{text!r} has a null character")
    return encoded
