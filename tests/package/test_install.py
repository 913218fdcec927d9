"""What `cmake --install` leaves, used as another project or a shell would use it."""

import os
import re
import shutil

import numpy as np
import pytest

from support import logical, samples
from support.installation import BUILD, install, needs_plain_build, run
from support.program import convert, refusal

pytestmark = needs_plain_build

COMMANDS = ["convert", "average", "inspect", "verify", "diff", "synth", "families"]
PROGRAMS = [name for name in ["reshard", "reshard-mpi", "reshard-train"] if (BUILD / name).exists()]
SAMPLE = samples.FOLDER / "llama/single"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved, so nothing in it can depend on where it was put."""
    folder = tmp_path_factory.mktemp("installed")
    return install(folder / "first place", "system").rename(folder / "prefix")


def flags_in(text):
    return set(re.findall(r"^  (--[a-z][a-z0-9-]*)", text, re.MULTILINE))


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_library_is_loaded_from_the_working_folder(prefix, tmp_path, name):
    (tmp_path / "libc.so.6").write_text("this came with a checkpoint")
    for folder in BUILD, prefix / "bin":
        assert run(folder / name, "--version", cwd=tmp_path).startswith("reshard")


def test_the_built_library_searches_only_absolute_paths():
    section = run("readelf", "--dynamic", BUILD / "libreshard.so")
    paths = re.findall(r"\((?:RUNPATH|RPATH)\).*\[(.*)\]", section)
    assert "libc.so" in section
    assert all(folder.startswith("/") for path in paths for folder in path.split(":"))


def test_the_library_exports_what_its_header_declares(prefix):
    declared = re.findall(r"^\w.*\b(rs_\w+)\(", (prefix / "include/reshard.h").read_text(), re.M)
    (library,) = prefix.rglob("libreshard.so")
    symbols = run("nm", "--dynamic", "--defined-only", "--just-symbols", library)
    assert "rs_convert" in declared
    assert sorted(symbols.split()) == sorted(declared)


def test_pkg_config_builds_a_program(prefix, tmp_path):
    (description,) = prefix.rglob("reshard.pc")
    flags = run("pkg-config", "--cflags", "--libs", description).split()
    source = tmp_path / "version.c"
    source.write_text(
        "#include <reshard.h>\n#include <stdio.h>\nint main(void) { puts(rs_version()); }\n"
    )
    run("cc", "-std=c99", "-pedantic-errors", source, "-o", tmp_path / "version", *flags)
    version = run(tmp_path / "version", env={"LD_LIBRARY_PATH": description.parents[1]})
    assert version == run("pkg-config", "--modversion", description)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="the example needs MPI")
def test_the_example_saves_and_resumes_on_another_topology(prefix, tmp_path):
    example = prefix / "share/doc/reshard/example"
    run("cmake", "-S", example, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    environment = os.environ | {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "TMPDIR": str(tmp_path),
    }
    shutil.copy(SAMPLE / "config.json", tmp_path)
    commands = re.findall(r"mpirun .*", (example / "engine.c").read_text())
    assert len(commands) == 2
    for command in commands:
        run(*command.split(), cwd=tmp_path, env=environment)
    found = logical.read(convert(tmp_path / "run", tmp_path / "state.safetensors"))
    for key, like in logical.expected("llama").items():
        slot = (*key.split("/"), "weight")[1]
        if slot in ("weight", "moment1", "moment2"):
            rows, cols = np.indices(like.reshape(len(like), -1).shape)
            values = sum(range(1, 6)) * (1000 * rows + cols + len(slot))
            np.testing.assert_array_equal(found.pop(key), values.reshape(like.shape), key)
    assert found == {}
    convert(tmp_path / "run", tmp_path / "for-paddle", "--to", "paddle")


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_help_has_an_example_and_is_in_the_man_page(prefix, name):
    page = (prefix / f"share/man/man1/{name}.1").read_text().replace("\\-", "-")
    for command in [[]] + [[command] for command in COMMANDS if name == "reshard"]:
        text = run(prefix / "bin" / name, *command, "--help")
        assert re.search(r"^Examples?:\n  .*reshard", text, re.MULTILINE), command
        for flag in flags_in(text):
            assert f".TP\n\\fB{flag}\\fR" in page
    assert page.count(".TP") > 10


def complete(prefix, *words):
    script = """source "$1"; shift; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        "_${1//-/_}" "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"
    """
    file = prefix / "share/bash-completion/completions" / words[0]
    return run("bash", "-c", script, "-", file, *words).split()


def test_bash_completes_commands_flags_and_values(prefix, tmp_path):
    assert complete(prefix, "reshard", "") == COMMANDS
    for command in COMMANDS:
        flags = flags_in(run(prefix / "bin/reshard", command, "--help"))
        assert set(complete(prefix, "reshard", command, "a", "--")) == flags
    assert complete(prefix, "reshard", "convert", "--strategy", "st") == ["stage2", "stage3"]
    assert complete(prefix, "reshard", "convert", "--like", "") == []
    known = re.findall(r"[\w-]+", refusal(SAMPLE, tmp_path / "out", "--to", "?"))
    formats = complete(prefix, "reshard", "convert", "--to", "")
    assert sorted(formats) == sorted(known[-len(formats) :])
    assert known[-len(formats) - 1] == "are"
    if "reshard-train" in PROGRAMS:
        assert complete(prefix, "reshard-train", "--no-sh") == ["--no-shuffle"]
