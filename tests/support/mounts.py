"""A real FUSE mount, which like NFS keeps a removed file in its folder until it is closed."""

import contextlib
import shutil
import subprocess

import pytest


@contextlib.contextmanager
def fuse_mount(folder):
    """Gives `folder`/mount, or skips the test."""
    backing, mount = folder / "backing", folder / "mount"
    backing.mkdir()
    mount.mkdir()
    if not (shutil.which("bindfs") and shutil.which("fusermount")):
        pytest.skip("needs bindfs and fusermount")
    command = ["bindfs", "--no-allow-other", backing, mount]
    mounting = subprocess.run(command, capture_output=True, text=True, check=False)
    if mounting.returncode != 0:
        pytest.skip(f"FUSE cannot be mounted here: {mounting.stderr.strip()}")
    try:
        yield mount
    finally:
        subprocess.run(["fusermount", "-u", "-z", mount], check=True)
        shutil.rmtree(backing, ignore_errors=True)
