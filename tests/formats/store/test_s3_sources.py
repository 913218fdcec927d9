"""Reading from a bucket that another client filled: the results are those of the local files."""

import json
import os
import shutil

import pytest

from support import DATA, proxy, s3, samples, slow
from support.program import convert, file_bytes, fingerprint, report, reshard

PADDLE = samples.FOLDER / "llama" / "tp2-sharding2-v2"
LLAMA = DATA / "huggingface" / "llama"
TOOLS = DATA / "tools"


def is_read(request):
    return "range" in request.headers


@pytest.mark.parametrize(
    "sample",
    [
        PADDLE,
        LLAMA,
        DATA / "dcp" / "dp3",
        DATA / "deepspeed" / "zero3-dp2",
        pytest.param(DATA / "deepspeed" / "universal-from-zero2", marks=slow),
        pytest.param(DATA / "megatron" / "tp2-pp2", marks=slow),
        DATA / "peft" / "plain",
        pytest.param(TOOLS / "trainer-zero3", marks=slow),
        pytest.param(TOOLS / "verl-fsdp2", marks=slow),
        TOOLS / "torch-onefile" / "ckpt.pt",
    ],
    ids=lambda path: path.name,
)
def test_a_source_in_a_bucket_is_the_same_checkpoint(bucket, tmp_path, sample):
    alone = tmp_path / sample.name
    (shutil.copytree if sample.is_dir() else shutil.copy)(sample, alone)
    url = bucket.upload(alone, f"run/{sample.name}")
    local, remote = (reshard("verify", path, "--json", status=(0, 1)) for path in (alone, url))
    assert json.loads(local.stdout)["fingerprint"]
    assert remote.stdout == local.stdout.replace(str(alone), url)


def test_other_inputs_may_be_in_a_bucket_too(bucket, tmp_path):
    like = samples.FOLDER / "llama" / "sharding4-v1"
    config = bucket.upload(PADDLE / "config.json", "config.json")
    flags = ["--like", bucket.upload(like, "like"), "--config", config]
    got = convert(bucket.upload(PADDLE, "a") + "/", tmp_path / "got", *flags)
    assert file_bytes(got) == file_bytes(convert(PADDLE, tmp_path / "wanted", "--like", like))
    reshard("diff", bucket / "a", got)


def test_hdf5_is_read_from_a_bucket(bucket, tmp_path):
    archive = convert(PADDLE, tmp_path / "a.h5", "--to", "hdf5")
    assert fingerprint(bucket.upload(archive, "a.h5")) == fingerprint(PADDLE)


def test_a_listing_spares_a_request_for_each_file_and_connections_are_kept(bucket):
    fingerprint(bucket.upload(PADDLE, "a"))
    heads = [r.key for r in bucket.proxy.requests if r.method == "HEAD"]
    assert not [key for key in heads if key.startswith("a/")]
    assert bucket.proxy.connections < len(bucket.proxy.requests) / 2


def test_listings_are_paged(bucket):
    url = bucket.upload(LLAMA, "a")
    names = sorted(bucket.files("a"))
    objects = bucket.client.list_objects_v2(Bucket=bucket.name)["Contents"]

    def one_name_a_page(request):
        if request.query.get("prefix") != "a/":
            return None
        at = int(request.query.get("continuation-token", "0 +/=").split()[0])
        entry = "".join(f"<{k}>{objects[at][k]}</{k}>" for k in ("Key", "Size", "ETag"))
        more = f"<IsTruncated>{str(at + 1 < len(names)).lower()}</IsTruncated>"
        token = f"<NextContinuationToken>{at + 1} +/=</NextContinuationToken>"
        page = f"<ListBucketResult>{more}{token}<Contents>{entry}</Contents></ListBucketResult>"
        return proxy.Reply(200, page.encode())

    bucket.proxy.hook = one_name_a_page
    assert fingerprint(url) == fingerprint(LLAMA)
    tokens = {r.query.get("continuation-token") for r in bucket.proxy.requests}
    assert f"{len(names) - 1} +/=" in tokens


def test_the_objects_that_mark_folders_are_passed_over(bucket):
    url = bucket.upload(DATA / "peft" / "plain", "a")
    for folder in ("a/", "a/checkpoint-3/"):
        bucket.put(folder, b"")
    assert fingerprint(url) == fingerprint(DATA / "peft" / "plain")


def test_a_run_folder_gives_its_newest_finished_save(bucket):
    for step in (9, 10, 11):
        bucket.upload(PADDLE, f"run/checkpoint-{step}")
    bucket.put("run/checkpoint-11/reshard.unfinished", b"{}")
    bucket.put("run/checkpoint-11.partial/lock", b"")
    assert "checkpoint-10 is the newest" in reshard("inspect", bucket / "run").stdout
    assert "is unfinished" in reshard("inspect", bucket / "run/checkpoint-11", status=2).stderr


@pytest.mark.parametrize("change", ["replaced", "removed", "replaced, and If-Match ignored"])
def test_an_object_that_changes_while_it_is_read_fails_the_command(bucket, tmp_path, change):
    url = bucket.upload(LLAMA, "a")
    key = "a/model-00002-of-00002.safetensors"
    other = bucket.get(key)[:-1] + b"\x55"

    def meddle(request):
        if request.key != key or not is_read(request):
            return None
        if "ignored" in change:
            return proxy.Reply(200, other, (("etag", '"other"'),))
        return (bucket.delete(key) if change == "removed" else bucket.put(key, other)) and None

    bucket.proxy.hook = meddle
    message = reshard("convert", url, tmp_path / "out", status=2).stderr
    assert f"{bucket / key} changed while it was being read" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (proxy.error(503, "SlowDown"), "503 SlowDown, after 3 attempts"),
        ("cut", "after 3 attempts"),
        (proxy.Reply(206, b"x" * 9000, (("content-range", "bytes 99999-/*"),)), "after 3 attempts"),
        (
            proxy.error(403, "AccessDenied", "<Message>No.</Message>"),
            "403 AccessDenied (No.); the credentials came from AWS_",
        ),
    ],
)
def test_a_lasting_fault_is_named(bucket, monkeypatch, fault, words):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    url = bucket.upload(LLAMA, "a")
    bucket.proxy.hook = lambda request: fault if is_read(request) else None
    message = reshard("verify", url, status=2).stderr
    assert f"cannot read {url}/" in message
    assert words in message


def test_a_silent_server_is_asked_again(bucket, monkeypatch):
    monkeypatch.setenv("RESHARD_S3_TIMEOUT", "1")
    url = bucket.upload(LLAMA, "a")
    bucket.proxy.hook = lambda request: "stall" if request.number == 0 else None
    assert report("inspect", url)["format"] == "hf"
    assert bucket.proxy.requests[0][1:4] == bucket.proxy.requests[1][1:4]


@pytest.mark.parametrize(
    "page",
    [
        b"<ListBucketResult><Contents><Key>elsewhere</Key></Contents></ListBucketResult>",
        b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
        b'<!DOCTYPE a [<!ENTITY e "e">]><ListBucketResult>&e;</ListBucketResult>',
        b"<html>" * 100_000,
        b"",
    ],
    ids=["foreign key", "no token", "doctype", "deep", "empty"],
)
def test_a_wrong_listing_is_no_empty_folder(bucket, monkeypatch, page):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    bucket.proxy.hook = lambda request: proxy.Reply(200, page) if request.query else None
    assert f"cannot list {bucket / 'a'}" in reshard("inspect", bucket / "a", status=2).stderr


def test_wrong_paths_are_named(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, words in [
        (bucket / "absent", "does not exist"),
        (f"s3://{bucket.name}-absent/a", "NoSuchBucket"),
        ("s3://", "names no bucket"),
        ("s3://a@b/c", "names no bucket"),
        (f"s3:/{bucket.name}/a", "neither a local path nor s3://"),
        ("gs://bucket/a", "neither a local path nor s3://"),
    ]:
        assert words in reshard("inspect", path, status=2).stderr
    for path in (f"s3:/{bucket.name}/a", "gs://bucket/a"):
        assert "neither a local path" in reshard("convert", LLAMA, path, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_without_the_fixture_no_test_has_an_endpoint():
    assert os.environ["AWS_ENDPOINT_URL"] == s3.NO_ENDPOINT
    assert "the S3 endpoint" in reshard("inspect", "s3://bucket/a", status=2).stderr
