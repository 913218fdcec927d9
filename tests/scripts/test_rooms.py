import pytest

from scripts.rooms import faults

HEADERS = [
    "kernels/include/reshard_status.h",
    "kernels/include/base/error.h",
    "kernels/include/copy/crc.h",
    "formats/include/store/file.h",
    "formats/include/container/pickle.h",
    "formats/paddle/names.h",
    "reshard/include/reshard.h",
    "formats/include/checkpoint/format.h",
    "formats/include/registry/registry.h",
    "reshard/plan.h",
    "reshard/api/options.h",
    "reshard/api/command.h",
    "reshard/cli/options.h",
]


def faulty_lines(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return [fault.split(": ")[0] for fault in faults(root)]


@pytest.mark.parametrize(
    ("source", "include", "allowed"),
    [
        ("kernels/base/error.c", '"reshard_status.h"', True),
        ("kernels/base/error.c", "<stdio.h>", True),
        ("kernels/base/error.c", '"copy/crc.h"', False),
        ("kernels/cpu/matmul.c", '"copy/crc.h"', True),
        ("kernels/cpu/matmul.c", "<store/file.h>", False),
        ("formats/include/tensor/metadata.h", '"store/file.h"', True),
        ("formats/include/tensor/metadata.h", '"container/pickle.h"', False),
        ("formats/container/zip.c", '"../paddle/names.h"', False),
        ("formats/paddle/read.c", '"container/pickle.h"', True),
        ("formats/paddle/read.c", '"reshard.h"', False),
        ("formats/paddle/read.c", '"names.h"', True),
        ("formats/paddle/read.c", '"registry/registry.h"', False),
        ("formats/megatron/read.c", '"paddle/names.h"', False),
        ("formats/megatron/read.c", '"../paddle/names.h"', False),
        ("formats/family/family.c", '"checkpoint/format.h"', False),
        ("formats/container/zip.c", '"checkpoint/format.h"', True),
        ("reshard/engine/pass.c", '"reshard.h"', True),
        ("reshard/engine/pass.c", '"api/command.h"', False),
        ("reshard/cli/main.c", '"api/options.h"', True),
        ("reshard/cli/main.c", '"api/command.h"', False),
        ("reshard/plan.c", '"cli/options.h"', False),
        ("reshard/cli/main.c", '"reshard.h"', True),
        ("reshard/cli/main.c", '"options.h"', True),
        ("reshard/cli/main.c", '"base/error.h"', True),
        ("reshard/cli/main.c", '"store/file.h"', False),
        ("reshard/cli/main.c", '"../plan.h"', False),
        ("train/save.c", '"reshard.h"', True),
        ("train/save.c", '"store/file.h"', True),
        ("train/save.c", '"api/command.h"', False),
        ("train/save.c", '"checkpoint/format.h"', False),
    ],
)
def test_include(tmp_path, source, include, allowed):
    files = dict.fromkeys(HEADERS, "") | {source: f"\n#include {include}\n"}
    assert faulty_lines(tmp_path, files) == ([] if allowed else [f"{source}:2"])


@pytest.mark.parametrize(
    ("source", "code", "allowed"),
    [
        ("formats/tensor/layout.c", "bool is_paddle2;", False),
        ("train/load.c", "const rs_metadata *source;", False),
        ("formats/include/checkpoint/format.h", "RS_HF_NAMES,", False),
        ("reshard/engine/plan.c", 'fail("s3://x: DeepSpeed");', False),
        ("reshard/engine/plan.c", "int pathfinder, overlap; /* as in Megatron */", True),
        ("formats/paddle/read.c", "bool is_paddle2;", True),
        ("formats/family/llama.json", '"megatron"', True),
    ],
)
def test_the_core_names_no_framework(tmp_path, source, code, allowed):
    files = {source: f"/* Paddle\n */ {code}\n"}
    assert faulty_lines(tmp_path, files) == ([] if allowed else [f"{source}:2"])


@pytest.mark.parametrize(
    ("code", "allowed"),
    [
        ("typedef struct { int a; char b[2]; } job;", False),
        ("struct job {\n int a;\n};", False),
        ("typedef enum { A, B } job;", False),
        ("typedef RS_ARRAY(const char *) job;", False),
        ("typedef rs_status job(void *state);", False),
        ("typedef void (*job)(int a);", False),
        ("typedef float job[4];", False),
        ("typedef struct job job;", True),
        ("typedef struct { struct job *job; void (*run)(job *); } queue;", True),
        ("typedef void runner(job *first);", True),
        ("/* typedef int job; */", True),
    ],
)
def test_no_type_is_defined_twice(tmp_path, code, allowed):
    files = {"kernels/base/a.c": "typedef struct job { int a; } job;", "train/b.c": code}
    assert faulty_lines(tmp_path, files) == ([] if allowed else ["train/b.c:1"])
