import pytest

from scripts.folder_order import faults

HEADERS = [
    "kernels/include/reshard_status.h",
    "kernels/include/base/error.h",
    "kernels/include/copy/crc.h",
    "formats/include/store/file.h",
    "formats/include/container/pickle.h",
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
        ("kernels/cpu/matmul.c", "<store/file.h>", False),
        ("formats/include/tensor/metadata.h", '"store/file.h"', True),
        ("formats/include/tensor/metadata.h", '"container/pickle.h"', False),
        ("formats/container/zip.c", '"../paddle/names.h"', False),
        ("formats/paddle/read.c", '"container/pickle.h"', True),
        ("formats/paddle/read.c", '"reshard.h"', False),
        ("reshard/plan.c", '"cli/options.h"', False),
        ("reshard/cli/main.c", '"reshard.h"', True),
        ("reshard/cli/main.c", '"options.h"', True),
        ("reshard/cli/main.c", '"base/error.h"', True),
        ("reshard/cli/main.c", '"store/file.h"', False),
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
