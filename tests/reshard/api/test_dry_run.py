"""What --dry-run predicts, against the real run and against sums made here."""

import json

import pytest

from support import samples
from support.program import report, reshard

SOURCE = samples.FOLDER / "llama/sharding4-v1"
FLAGS = ["--tp", 2, "--pp", 2, "--sharding", 2, "--strategy", "v2"]
HIDDEN, FFN, VOCAB, LAYERS = 256, 512, 1024, 2
CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": FFN,
    "vocab_size": VOCAB,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
MATRICES = 2 * VOCAB * HIDDEN + LAYERS * HIDDEN * (4 * HIDDEN + 3 * FFN)
NORMS = (2 * LAYERS + 1) * HIDDEN


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dry")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    reshard("synth", folder / "config.json", folder / "source", "--to", "paddle")
    return folder / "source"


def test_bytes_are_those_of_the_real_run(tmp_path, source):
    planned = report("convert", source, tmp_path / "out", "--tp", 2, "--dry-run")
    done = report("convert", source, tmp_path / "out", "--tp", 2)
    sizes = {file.name: file.stat().st_size for file in (tmp_path / "out").iterdir()}
    del sizes["reshard.json"]
    assert planned["bytes_written"] == sum(sizes.values())
    assert planned["bytes_read"] == done["bytes_read"]


# A parameter has 2 bytes of weight, and 12 of master and moments.
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", 14 * (MATRICES + NORMS)),
        ("--tp 2", 14 * (MATRICES / 2 + NORMS)),
        ("--sharding 4 --strategy v2", (2 + 12 / 4) * (MATRICES + NORMS)),
        ("--to deepspeed --sharding 4 --strategy stage3", 14 / 4 * (MATRICES + NORMS)),
        ("--to paddle-unified --tp 2 --sharding 4", (2 + 12 / 4) * (MATRICES / 2 + NORMS)),
        ("--to paddle-flex --pp 2 --sharding 4", (2 + 12 / 4) * (MATRICES + NORMS) / 2),
    ],
)
def test_the_largest_rank(tmp_path, source, flags, expected):
    planned = report("convert", source, tmp_path / "out", "--dry-run", *flags.split())
    assert planned["largest_rank"] == pytest.approx(expected, rel=0.001)


def test_memory_follows_the_buffers(tmp_path, source):
    def memory(*flags):
        return report("convert", source, tmp_path / "out", "--dry-run", *flags)["memory"]

    # Each figure includes what planning was measured to take, which varies a little.
    two_threads = memory("--threads", 2)
    each_thread = (memory("--threads", 10) - two_threads) / 8
    largest_tensor, staging, slack = 4 * VOCAB * HIDDEN, 4 * 2**20, 2**18
    assert each_thread == pytest.approx(2 * largest_tensor + staging + slack, rel=0.05)
    assert memory("--memory", "1M") < two_threads - 1.5 * each_thread


def test_dry_run_writes_nothing(tmp_path):
    planned = report("convert", SOURCE, tmp_path / "out", *FLAGS, "--dry-run")
    assert list(tmp_path.iterdir()) == []
    done = report("convert", SOURCE, tmp_path / "out", *FLAGS)
    for key in "format", "topology", "files", "resume_with":
        assert planned[key] == done[key]
