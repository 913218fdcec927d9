"""Convert, check and read sharded training checkpoints.

Keyword options are those of the `reshard` command, with underscores for dashes:

    reshard.convert("checkpoint-1000", "out", tp=2, sharding=4, strategy="v2")
    with reshard.open("out") as checkpoint:
        rows = checkpoint.read("lm_head.weight", slot="master", index=slice(0, 16))
"""

from reshard._checkpoint import Checkpoint, Tensor, open
from reshard._commands import average, convert, diff, families, inspect, synth, verify
from reshard._errors import CorruptError, Error, FileError, UnsupportedError, UsageError
from reshard._library import library as _library

__version__: str = _library.rs_version().decode()

__all__ = [
    "Checkpoint",
    "CorruptError",
    "Error",
    "FileError",
    "Tensor",
    "UnsupportedError",
    "UsageError",
    "average",
    "convert",
    "diff",
    "families",
    "inspect",
    "open",
    "synth",
    "verify",
]
