import pytest

from scripts.folder_order import faults

HEADERS = [
    "kernels/include/reshard_status.h",
    "kernels/include/base/error.h",
    "kernels/include/copy/crc.h",
    "formats/include/io/file.h",
    "formats/include/codec/pickle.h",
    "formats/paddle/names.h",
    "reshard/include/reshard.h",
    "reshard/plan.h",
    "reshard/cli/options.h",
]


@pytest.mark.parametrize(
    ("source", "include", "allowed"),
    [
        ("kernels/base/error.c", '"reshard_status.h"', True),
        ("kernels/base/error.c", "<stdio.h>", True),
        ("kernels/base/error.c", '"copy/crc.h"', False),
        ("kernels/cpu/matmul.c", '"copy/crc.h"', True),
        ("kernels/cpu/matmul.c", "<io/file.h>", False),
        ("formats/include/layout/catalog.h", '"io/file.h"', True),
        ("formats/include/layout/catalog.h", '"codec/pickle.h"', False),
        ("formats/codec/zip.c", '"../paddle/names.h"', False),
        ("formats/paddle/read.c", '"codec/pickle.h"', True),
        ("formats/paddle/read.c", '"reshard.h"', False),
        ("reshard/plan.c", '"cli/options.h"', False),
        ("reshard/cli/main.c", '"reshard.h"', True),
        ("reshard/cli/main.c", '"options.h"', True),
        ("reshard/cli/main.c", '"base/error.h"', True),
        ("reshard/cli/main.c", '"io/file.h"', False),
        ("reshard/cli/main.c", '"../plan.h"', False),
        ("train/save.c", '"reshard.h"', True),
    ],
)
def test_include(tmp_path, source, include, allowed):
    for name, text in {**dict.fromkeys(HEADERS, ""), source: f"\n#include {include}\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    places = [fault.split(": ")[0] for fault in faults(tmp_path)]
    assert places == ([] if allowed else [f"{source}:2"])
