"""Load any checkpoint inside a running PyTorch job, and save from it in the background."""

from reshard.torch._load import load
from reshard.torch._reader import Reader
from reshard.torch._save import save

__all__ = ["Reader", "load", "save"]
