"""What the executor asks of a bucket: few and long requests, from bounded memory."""

import json
import re
import shutil

import pytest

from support.program import convert, fingerprint, report, reshard

MIB = 2**20


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    """88 MB, in which each slot of the embedding has 16 MiB."""
    folder = tmp_path_factory.mktemp("parts")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 16384}
    rest = {"num_hidden_layers": 3, "num_attention_heads": 4, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | rest))
    reshard("synth", folder / "config.json", folder / "state", "--to", "native")
    return folder / "state"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def reads_of_tensors(bucket):
    """The sizes of the source's ranges that were asked for once the uploads had begun."""
    requests = bucket.proxy.requests
    start = next(r.number for r in requests if "uploads" in r.query and r.method == "POST")
    ranges = (r.headers.get("range") for r in requests[start:] if r.key.startswith("source/"))
    ends = (map(int, re.findall(r"\d+", text)) for text in ranges if text)
    return [last - first + 1 for first, last in ends]


def test_the_least_memory_that_is_named_works(bucket, state, tmp_path):
    """One part fits, so the head of each zip entry waits for the CRC of other batches."""
    flags = "--to", "deepspeed", "--strategy", "stage3", "--sharding", 2
    words = "convert", state, bucket / "out", *flags, "--memory"
    least = int(re.search(r"give --memory (\d+)M", reshard(*words, "1M", status=2).stderr)[1])
    reshard(*words, f"{least - 1}M", "--dry-run", status=2)
    assert bucket.keys() == []
    assert least <= 12
    reshard(*words, f"{least}M")
    assert bucket.files("out") == contents(convert(state, tmp_path / "local", *flags))


@pytest.mark.parametrize(
    ("layout", "flags", "most_requests", "most_bytes"),
    [
        # 2,088 slices, which are neighbours in 24 files. Masters may be read again for weights.
        ("--to deepspeed --strategy stage3 --sharding 24", "--to native --sharding 2", 400, 1.35),
        # A batch holds some of the columns of a stored tensor.
        ("--to paddle --tp 2", "--to safetensors --memory 32M", 120, 1.3),
        # Each tensor is a zip, whose parts stay together, and so are filled once.
        ("--to native", "--to dcp --sharding 3 --memory 96M", 150, 1.1),
    ],
)
def test_reads_are_merged(bucket, state, tmp_path, layout, flags, most_requests, most_bytes):
    source = convert(state, tmp_path / "source", *layout.split())
    reshard("convert", bucket.upload(source, "source"), bucket / "out", *flags.split())
    assert bucket.files("out") == contents(convert(source, tmp_path / "local", *flags.split()))
    reads = reads_of_tensors(bucket)
    needed = report("convert", source, tmp_path / "plan", *flags.split(), "--dry-run")["bytes_read"]
    assert len(reads) <= most_requests
    assert needed <= sum(reads) <= most_bytes * needed


def test_a_pickles_headers_are_not_fetched_one_after_another(bucket, state, tmp_path):
    """One file has 66 matrices, each behind a header. They are read to check and to parse them."""
    url = bucket.upload(convert(state, tmp_path / "source", "--to", "paddle"), "source")
    company = []
    bucket.proxy.delay = 0.05
    bucket.proxy.hook = lambda _: company.append(bucket.proxy.busy)
    reshard("inspect", url)
    assert company.count(1) < 66 < len(company)


@pytest.fixture(scope="module")
def zero3(state):
    """696 slices in 8 files. Those of the embedding are too long to be read ahead."""
    flags = "--to", "deepspeed", "--strategy", "stage3", "--sharding", 8
    return convert(state, state.parent / "zero3", *flags)


def test_commands_that_load_tiles_merge_their_reads(bucket, state, zero3, tmp_path):
    url = bucket.upload(zero3, "source")
    reshard("inspect", url)
    opening = len(bucket.proxy.requests)

    def run(most_requests, *words):
        """The limit leaves out the headers of the checkpoint in the bucket."""
        before = len(bucket.proxy.requests)
        result = report(*words)
        assert len(bucket.proxy.requests) - before - opening <= most_requests, words
        return result

    assert run(150, "verify", url)["fingerprint"] == fingerprint(state)
    assert run(400, "verify", url, "--memory", "32M")["fingerprint"] == fingerprint(state)
    assert run(150, "diff", state, url)["equal"]
    run(60, "average", state, url, tmp_path / "mean", "--to", "hf")
    reshard("average", state, zero3, tmp_path / "local", "--to", "hf")
    reshard("diff", tmp_path / "mean", tmp_path / "local")
    # Its tiles wait for each other, over many rounds.
    run(400, "convert", url, tmp_path / "a.h5", "--to", "hdf5", "--memory", "32M", "--threads", 3)
    reshard("diff", tmp_path / "a.h5", state)


def test_what_is_read_ahead_is_still_checked(bucket, state, zero3, tmp_path):
    damaged = shutil.copytree(zero3, tmp_path / "damaged")
    file = next(damaged.rglob("*rank_5_*optim_states.pt"))
    content = bytearray(file.read_bytes())
    content[-200_000] ^= 1  # in the last layer's second moment
    file.write_bytes(content)
    url = bucket.upload(damaged, "source")
    (fault,) = report("verify", url, status=1)["faults"]
    assert f"{file.name} is damaged" in fault
    assert f"{file.name} is damaged" in reshard("diff", state, url, status=2).stderr
