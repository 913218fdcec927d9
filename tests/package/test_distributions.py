"""The .deb, the wheel and a git URL each do the main job, away from the checkout."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, samples
from support.installation import BUILD, needs_plain_build, run

pytestmark = needs_plain_build
large = pytest.mark.skipif(
    "RESHARD_LARGE" not in os.environ, reason="compiles everything again; set RESHARD_LARGE"
)

BASE_SYSTEM = {"libc", "libm", "libdl", "libpthread", "libz", "libresolv", "libgcc_s", "libstdc++"}


def do_main_job(program, folder):
    source = samples.copy("llama/sharding4-v1", folder / "source")
    paddles = samples.copy("llama/tp2-pp2-sharding2-v2", folder / "paddles")
    topology = ["--tp", 2, "--pp", 2, "--sharding", 2, "--strategy", "v2"]
    run(program, "convert", source, "archive.h5", cwd=folder)
    run(program, "convert", "archive.h5", "out", "--to", "paddle", *topology, cwd=folder)
    run(program, "diff", "out", paddles, cwd=folder)


@pytest.mark.skipif(
    not (shutil.which("dpkg-shlibdeps") and shutil.which("file")), reason="needs dpkg-dev and file"
)
def test_deb(tmp_path):
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    (package,) = tmp_path.glob("reshard_*.deb")
    assert "libjson-c" in run("dpkg-deb", "--field", package, "Depends")
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    do_main_job(tmp_path / "root/usr/bin/reshard", tmp_path)
    assert (tmp_path / "root/usr/share/man/man1/reshard.1").exists()
    assert (tmp_path / "root/usr/share/zsh/vendor-completions/_reshard").exists()
    assert [path.name for path in (tmp_path / "root/usr").glob("reshard*")] == []


@large
@pytest.mark.parametrize("way", ["git", "wheel"])
def test_pip(tmp_path, way):
    checkout = tmp_path / "checkout"
    python = tmp_path / "venv/bin/python"
    run("git", "clone", ROOT, checkout)
    run(sys.executable, "-m", "venv", python.parents[1])
    if way == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", checkout, cwd=tmp_path)
    (target,) = tmp_path.glob("*.whl") if way == "wheel" else [f"git+{checkout.as_uri()}"]
    run(python, "-m", "pip", "install", target)
    shutil.rmtree(checkout)
    do_main_job(python.with_name("reshard"), tmp_path)
    script = "import reshard; print(reshard.open('out').read('lm_head.weight').dtype)"
    assert run(python, "-c", script, cwd=tmp_path) == "bfloat16\n"
    (library,) = python.parents[1].glob("lib/*/site-packages/reshard/libreshard.so")
    assert library.with_name("py.typed").exists()
    for line in run("ldd", library).splitlines():
        name, _, place = line.strip().partition(" => ")
        if place and name.split(".")[0] not in BASE_SYSTEM:
            assert Path(place.split()[0]).resolve().is_relative_to(tmp_path), line
