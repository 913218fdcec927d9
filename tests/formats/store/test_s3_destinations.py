"""Writing to a bucket. Another client downloads the result, which must be what a disk gets."""

import json
import shutil
import signal
import subprocess
import threading

import pytest

from support import DATA, proxy, s3, samples, slow
from support.program import PROGRAM, convert, fingerprint, report, reshard

PADDLE = samples.FOLDER / "llama" / "tp2"
ZERO = DATA / "deepspeed" / "zero2-dp2"
LLAMA = DATA / "huggingface" / "llama"
CONFIG = DATA / "small-llama.json"
FLAG = "reshard.unfinished"


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def assert_only(bucket, wanted, key="out"):
    """The bucket holds these files, and no trace of the work."""
    assert bucket.keys(key) == sorted(f"{key}/{name}" for name in wanted)
    assert bucket.files(key) == wanted
    assert bucket.open_uploads() == []


def start(*arguments):
    words = [str(word) for word in (PROGRAM, *arguments)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def is_part(request):
    return request.method == "PUT" and "partNumber" in request.query


def shows_object(request):
    """Whether a request makes an object appear."""
    return "uploadId" in request.query if request.method == "POST" else is_plain(request, "PUT")


def is_plain(request, method):
    return request.method == method and not request.query


def changes_destination(request):
    is_change = shows_object(request) or is_plain(request, "DELETE")
    return is_change and request.key.split("/")[0] == "out"


def signalled_at(bucket, chosen, *arguments, number=signal.SIGKILL):
    """Runs a command, and signals it at the first `chosen` request. A kill comes before that
    request reaches the server. Gives whether there was one."""
    started, signalled = threading.Event(), threading.Event()

    def hook(request):
        if not signalled.is_set() and chosen(request):
            signalled.set()
            started.wait()
            process.send_signal(number)
        return "reset" if signalled.is_set() and number == signal.SIGKILL else None

    bucket.proxy.hook = hook
    process = start(*arguments)
    started.set()
    _, errors = process.communicate(timeout=240)
    bucket.proxy.drain()
    bucket.proxy.hook = lambda _: None
    assert (process.returncode != 0) == signalled.is_set(), errors
    return signalled.is_set()


def nth(count, chosen):
    seen = []
    return lambda request: chosen(request) and (seen.append(0) or len(seen) > count)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """About 30 MB, so that files have several parts."""
    folder = tmp_path_factory.mktemp("large")
    config = json.loads(CONFIG.read_text()) | {"hidden_size": 256, "intermediate_size": 512}
    (folder / "config.json").write_text(json.dumps(config))
    reshard("synth", folder / "config.json", folder / "source", "--to", "paddle", "--tp", 2)
    return folder / "source"


@pytest.mark.parametrize(
    ("source", "flags", "marker"),
    [
        (PADDLE, "--tp 1 --sharding 2", "trainer_state.json"),
        pytest.param(PADDLE, "--to paddle-unified", "trainer_state.json", marks=slow),
        pytest.param(PADDLE, "--to paddle-flex", "trainer_state.json", marks=slow),
        (ZERO, "--sharding 3 --strategy ZeRO-3", "latest"),
        (ZERO, "--to dcp", ".metadata"),
        pytest.param(ZERO, "--to native", None, marks=slow),
        (LLAMA, "--to hf --max-shard-size 4KB", "model.safetensors.index.json"),
        (LLAMA, "--to hf", "config.json"),
        pytest.param(
            DATA / "megatron" / "tp2", "--tp 1", "latest_checkpointed_iteration.txt", marks=slow
        ),
        pytest.param(DATA / "peft" / "plain", "--to peft", "adapter_config.json", marks=slow),
        pytest.param(DATA / "tools" / "trainer-zero3", "--sharding 1", "latest", marks=slow),
        pytest.param(
            DATA / "tools" / "verl-fsdp2",
            "--sharding 1",
            "latest_checkpointed_iteration.txt",
            marks=slow,
        ),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_format_is_as_on_a_disk_with_its_marker_last(bucket, tmp_path, source, flags, marker):
    flags = flags.split()
    if source == ZERO:
        flags += ["--config", ZERO.parent / "config.json"]
    wanted = tree(convert(source, tmp_path / "out", *flags))
    convert(source, bucket / "out", *flags, "--verify")
    assert_only(bucket, wanted)
    first, *files, last = filter(changes_destination, bucket.proxy.requests)
    assert [(r.method, r.key) for r in (first, last)] == [
        (method, f"out/{FLAG}") for method in ("PUT", "DELETE")
    ]
    assert all(request.headers["if-none-match"] == "*" for request in files)
    assert marker is None or files[-1].key == f"out/{marker}"


def test_bucket_to_bucket_in_several_parts_with_odd_keys(bucket, large, tmp_path):
    key = "a b+c=d%20e&f/é (1)~'/out"
    source = shutil.copytree(large, tmp_path / "source")
    (source / "notes +=%41 ü.txt").write_text("kept")
    (source / "empty.txt").touch()
    wanted = tree(convert(source, tmp_path / "out", "--tp", 1))
    assert {"notes +=%41 ü.txt", "empty.txt"} < set(wanted)
    convert(bucket.upload(source, "in + out/ü"), bucket / key, "--tp", 1)
    assert_only(bucket, wanted, key)
    assert "3" in {request.query.get("partNumber") for request in bucket.proxy.requests}


def test_one_file_is_replaced_in_one_step(bucket, tmp_path):
    url = bucket / "out"
    for source in (LLAMA, PADDLE):
        wanted = convert(source, tmp_path / "out", "--to", "safetensors", "--force")
        convert(source, url, "--to", "safetensors", "--force", "--verify")
        assert (bucket.keys(), bucket.get("out")) == (["out"], wanted.read_bytes())
    assert [r.method for r in bucket.proxy.requests if changes_destination(r)] == ["POST", "POST"]
    convert(PADDLE, url, "--force")
    assert_only(bucket, tree(convert(PADDLE, tmp_path / "folder")))
    convert(PADDLE, url, "--to", "safetensors", "--force")
    assert (bucket.keys(), bucket.get("out")) == (["out"], wanted.read_bytes())


def test_synth_average_and_a_page(bucket, tmp_path):
    config = bucket.upload(LLAMA / "config.json", "config.json")
    reshard("synth", config, bucket / "out", "--to", "native")
    reshard("synth", LLAMA / "config.json", tmp_path / "out", "--to", "native")
    assert_only(bucket, tree(tmp_path / "out"))
    reshard("average", bucket / "out", bucket.upload(LLAMA, "b"), bucket / "mean", "--to", "hf")
    reshard("average", tmp_path / "out", LLAMA, tmp_path / "mean", "--to", "hf")
    assert fingerprint(bucket.download("mean", tmp_path / "got")) == fingerprint(tmp_path / "mean")
    for _ in range(2):
        reshard("inspect", bucket / "b", "--html", bucket / "page.html")
    assert bucket.get("page.html").lower().startswith(b"<!doctype html>")


def test_what_is_not_ours_is_never_touched(bucket):
    source = bucket.upload(LLAMA, "in")
    convert(source, bucket / "out")
    for key in ("out/notes.txt", "other.partial/notes.txt", "third.partial/lock"):
        bucket.put(key, b"mine")
    before = bucket.keys()
    for target, flags, words in [
        ("out", [], "exists; give --force"),
        ("out", ["--force"], "no part of the checkpoint, or was changed since: notes.txt"),
        ("out/notes.txt", ["--force"], "--force will not replace"),
        ("other", [], "is not known to be reshard's"),
        ("third", [], "is not known to be reshard's"),
        ("in", ["--force"], "which is being read"),
        ("x/../in/inner", [], "which is being read"),
        ("", [], "must be a name inside a bucket"),
        ("a.h5", ["--to", "hdf5"], "write it to a disk, and upload that"),
        ("a.h5", ["--to", "hdf5", "--dry-run"], "write it to a disk, and upload that"),
    ]:
        assert words in reshard("convert", source, bucket / target, *flags, status=2).stderr
    assert "* download the" in reshard("convert", source, bucket / "new", "--dry-run").stdout
    assert bucket.keys() == before
    assert bucket.open_uploads() == []


def test_force_leaves_nothing_of_the_old_checkpoint_and_removes_its_marker_first(bucket, tmp_path):
    bucket.upload(ZERO, "out")
    bucket.put("out-2/notes.txt", b"a neighbour")
    convert(PADDLE, bucket / "out", "--force")
    assert bucket.files("out") == tree(convert(PADDLE, tmp_path / "out"))
    assert bucket.keys("out-") + bucket.keys("out.") == ["out-2/notes.txt"]
    changes = [(r.method, r.key) for r in bucket.proxy.requests if changes_destination(r)]
    assert changes[:2] == [("PUT", f"out/{FLAG}"), ("DELETE", "out/latest")]


# ---- Faults. ----

FAULTS = {
    "throttled": proxy.error(503, "SlowDown"),
    "timed out": proxy.error(400, "RequestTimeout"),
    "reset": "reset",
    "lost": "lost",
    "cut": "cut",
    "error in a 200": proxy.error(200, "InternalError"),
    "corrupt": "corrupt",
}


@pytest.mark.parametrize("name", FAULTS)
def test_every_request_survives_a_fault(bucket, tmp_path, name):
    """The first attempt of each request fails."""
    if name == "corrupt" and not s3.IS_MINIO:
        pytest.skip("moto does not check checksums")
    source = bucket.upload(LLAMA, "in")
    bucket.upload(LLAMA, "out")
    failed = set()

    def fail_once(request):
        identity = (request.method, request.key, str(request.query), request.headers.get("range"))
        answers_in_xml = request.method in ("GET", "POST") and request.query
        if not {"corrupt": request.method == "PUT", "error in a 200": answers_in_xml}.get(
            name, True
        ):
            return None
        failed.symmetric_difference_update({identity})
        return FAULTS[name] if identity in failed else None

    bucket.proxy.hook = fail_once
    convert(source, bucket / "out", "--to", "hf", "--force")
    assert_only(bucket, tree(convert(LLAMA, tmp_path / "out", "--to", "hf")))


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=slow)])
def test_an_outage_at_any_request_is_reported_and_the_next_run_cleans_up(
    bucket, tmp_path, monkeypatch, stride
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    wanted = tree(convert(LLAMA, tmp_path / "out"))
    for count in range(0, 1000, stride):
        first_lost = len(bucket.proxy.requests) + count
        bucket.proxy.hook = lambda r, n=first_lost: (
            proxy.error(500, "Down") if r.number >= n else None
        )
        result = reshard("convert", LLAMA, bucket / "out", "--force", status=(0, 2))
        if len(bucket.proxy.requests) <= first_lost:
            break
        assert "500" in result.stderr or bucket.files("out") == wanted
        bucket.proxy.hook = lambda _: None
        convert(LLAMA, bucket / "out", "--force")
        assert_only(bucket, wanted)
    assert 20 < count < 900


def test_a_failed_run_aborts_its_uploads_and_keeps_the_old_checkpoint(bucket):
    bucket.upload(LLAMA, "out")
    bucket.proxy.hook = lambda r: proxy.error(403, "AccessDenied") if is_part(r) else None
    assert "403" in reshard("convert", PADDLE, bucket / "out", "--force", status=2).stderr
    assert_only(bucket, tree(LLAMA))


def test_a_part_that_the_server_dropped_is_noticed_before_anything_is_replaced(bucket):
    bucket.upload(LLAMA, "out")
    bucket.proxy.hook = lambda r: proxy.Reply(200) if is_part(r) and "pdopt" in r.key else None
    assert "lacks parts" in reshard("convert", PADDLE, bucket / "out", "--force", status=2).stderr
    assert_only(bucket, tree(LLAMA))


@pytest.mark.parametrize("target", ["hf", "safetensors"])
def test_a_result_that_reads_back_wrong_never_touches_the_old_one(bucket, target):
    def garble(request):
        if request.key.endswith(".safetensors") and "range" in request.headers:
            return proxy.Reply(200, bytes(1 << 20)) if "partial/" in request.key else None
        return None

    command = ["convert", LLAMA, bucket / "out", "--to", target, "--force"]
    reshard(*command, "--dtype", "fp16")
    keys = bucket.keys()
    old = list(map(bucket.get, keys))
    bucket.proxy.hook = garble
    before = len(bucket.proxy.requests)
    assert "reading the result back" in reshard(*command, "--verify", status=2).stderr
    assert not list(filter(changes_destination, bucket.proxy.requests[before:]))
    assert (bucket.keys(), list(map(bucket.get, keys))) == (keys, old)
    assert bucket.open_uploads() == []


def test_keys_that_the_server_would_not_list_are_not_written(bucket):
    """MinIO hides the keys below the name of an object."""
    empty = proxy.Reply(200, b"<ListBucketResult/>")
    bucket.proxy.hook = lambda r: empty if "list-type" in r.query else None
    assert "does not list" in reshard("convert", LLAMA, bucket / "out", status=2).stderr
    assert_only(bucket, {})


@pytest.mark.parametrize("status", [412, 501])
def test_an_object_is_removed_only_in_the_version_that_was_judged(bucket, tmp_path, status):
    """Not all servers know that condition, so the proxy answers as either kind would."""
    bucket.upload(ZERO, "out")
    etag = bucket.client.head_object(Bucket=bucket.name, Key="out/latest")["ETag"]

    def answer(request):
        is_chosen = is_plain(request, "DELETE") and request.key == "out/latest"
        return (
            proxy.Reply(status) if is_chosen and request.headers.get("if-match") == etag else None
        )

    bucket.proxy.hook = answer
    result = reshard("convert", LLAMA, bucket / "out", "--force", status=2 if status == 412 else 0)
    if status == 412:
        assert f"another program has written {bucket / 'out/latest'}" in result.stderr
    assert_only(bucket, tree(ZERO if status == 412 else convert(LLAMA, tmp_path / "out")))


# ---- Kills and races. ----


def is_write(request):
    return request.method not in ("GET", "HEAD")


@pytest.mark.parametrize(
    ("chosen", "stride"), [(changes_destination, 4), pytest.param(is_write, 1, marks=slow)]
)
def test_a_kill_leaves_the_old_the_new_or_what_no_reader_takes(bucket, tmp_path, chosen, stride):
    old = tree(convert(ZERO, tmp_path / "old", "--sharding", 1))
    new = tree(convert(ZERO, tmp_path / "new"))
    command = ["convert", ZERO, bucket / "out", "--force"]
    states = set()
    for count in range(0, 1000, stride):
        for key in bucket.keys("out"):
            bucket.delete(key)
        bucket.upload(tmp_path / "old", "out")
        if not signalled_at(bucket, nth(count, chosen), *command):
            break
        left = bucket.files("out")
        is_flagged = left.pop(FLAG, None) is not None
        assert left in (old, new) or (is_flagged and "latest" not in left)
        if is_flagged:
            assert "is unfinished" in reshard("inspect", bucket / "out", status=2).stderr
        states.add("old" if left == old else "new" if left == new else "between")
        reshard(*command)
        assert_only(bucket, new)
    assert {"old", "between"} <= states


def test_uploads_whose_ids_were_never_recorded_are_aborted(bucket, tmp_path):
    source = shutil.copytree(LLAMA, tmp_path / "source")
    (source / "tokenizer.json").touch()  # which gets its one part at once
    command = ["convert", source, bucket / "out"]
    assert signalled_at(bucket, nth(1, lambda r: "partial/uploads/" in r.key), *command)
    assert "out/tokenizer.json" in dict(bucket.open_uploads())
    reshard(*command)
    assert_only(bucket, tree(convert(source, tmp_path / "out")))


def test_an_unfinished_checkpoint_is_not_removed_with_someone_elses_file(bucket):
    command = ["convert", LLAMA, bucket / "out"]
    assert signalled_at(bucket, lambda request: request.key == "out/config.json", *command)
    bucket.put("out/config.json", b"mine")
    before = bucket.files("out")
    assert "config.json, which is no part of it" in reshard(*command, "--force", status=2).stderr
    assert bucket.files("out") == before
    bucket.delete("out/config.json")
    reshard(*command)


@pytest.mark.parametrize(
    "then",
    [
        "a kill at the marker",
        "an abort",
        pytest.param("a new source", marks=slow),
        pytest.param("--verify", marks=slow),
    ],
)
def test_an_interrupted_upload_continues(bucket, large, tmp_path, then):
    source = bucket.upload(large, "in") if then == "a new source" else large
    flags = ["--tp", 1, "--memory", "32M"]
    command = ["convert", source, bucket / "out", *flags]
    if then == "a kill at the marker":
        command.append("--verify")
    assert signalled_at(
        bucket, nth(10 if "--verify" in command else 6, is_part), *command, number=signal.SIGINT
    )
    assert bucket.keys("out/") == []
    if then == "a kill at the marker":
        assert signalled_at(bucket, lambda r: r.key == "out/trainer_state.json", *command)
    elif then == "an abort":
        key, upload = bucket.open_uploads()[-1]
        bucket.client.abort_multipart_upload(Bucket=bucket.name, Key=key, UploadId=upload)
    elif then == "--verify":  # which needs copies of the parts that are there already
        command.append(then)
    elif then == "a new source":
        large = shutil.copytree(large, tmp_path / "changed")
        (large / "config.json").write_text((large / "config.json").read_text() + "\n")
        bucket.upload(large / "config.json", "in/config.json")
    notes = " ".join(report(*command)["notes"])
    assert ("went on from" if then == "a kill at the marker" else "started over") in notes
    assert_only(bucket, tree(convert(large, tmp_path / "out", *flags)))


@slow
def test_a_killed_upload_continues_with_the_parts_that_it_lacks(bucket, tmp_path):
    """Records are written for every 128 MiB, so this needs more than that."""
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "vocab_size": 4096}
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(CONFIG.read_text()) | sizes))
    flags = ["--sharding", 2, "--memory", "64M"]
    reshard("synth", config, tmp_path / "source", "--to", "native")
    command = ["convert", tmp_path / "source", bucket / "out", *flags]

    def follows_a_record(request):
        return is_part(request) and bucket.keys("out.partial/journal/")

    assert signalled_at(bucket, follows_a_record, *command)
    before = len(bucket.proxy.requests)
    reshard(*command)
    parts = [r for r in bucket.proxy.requests[before:] if is_part(r)]
    wanted = tree(convert(tmp_path / "source", tmp_path / "out", *flags))
    sent = sum(int(request.headers["content-length"]) for request in parts)
    assert 0 < sent < sum(map(len, wanted.values())) - 100e6
    assert_only(bucket, wanted)


LOCK = "out.partial/lock"
A_DAY = "86400"  # for a lease or a connection that cannot time out in a test


def rewrite_lock(bucket, **changes):
    fields = ["title", "kind", "mark", "host", "pid", "seconds", "count"]
    words = dict(zip(fields, bucket.get(LOCK).decode().split(), strict=True)) | changes
    bucket.put(LOCK, " ".join(map(str, words.values())).encode())


def test_a_second_writer_is_refused_while_the_first_lives(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("RESHARD_S3_TIMEOUT", A_DAY)
    second = []

    def race(request):
        if request.key == "out/config.json" and not second:
            second.append("running")
            second[0] = start("convert", PADDLE, bucket / "out", "--force").communicate()[1]
        elif request.key == LOCK and second == ["running"]:
            rewrite_lock(bucket, count=1000 + request.number)  # as the first does in time

    bucket.proxy.hook = race
    convert(LLAMA, bucket / "out")
    assert "another run is writing" in second[0]
    assert_only(bucket, tree(convert(LLAMA, tmp_path / "out")))


def test_a_lock_runs_out_and_is_renewed_meanwhile(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("RESHARD_S3_TIMEOUT", "2")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "100")
    bucket.put(LOCK, f"reshard lock {'0' * 32} 0 1 1 0".encode())  # of another host, for a second
    first_part = []

    def hold_parts_until_a_renewal(request):
        if not is_part(request):
            return None
        first_part.append(request.number)
        is_renewed = any(
            (r.method, r.key) == ("PUT", LOCK) for r in bucket.proxy.requests[first_part[0] :]
        )
        return None if is_renewed else proxy.error(503, "SlowDown")

    bucket.proxy.hook = hold_parts_until_a_renewal
    convert(LLAMA, bucket / "out")
    assert bucket.files("out") == tree(convert(LLAMA, tmp_path / "out"))


STALLS = {
    "a part": lambda r: is_part(r) and r.key == "out/model.safetensors",
    "the flag": lambda r: r.method == "PUT" and r.key == f"out/{FLAG}",
    "a removal": lambda r: r.method == "DELETE" and r.key == "out/config.json",
    "the marker": lambda r: r.method == "PUT" and r.key == "out/config.json",
}


@pytest.mark.parametrize("at", STALLS)
def test_a_writer_that_stalls_loses_its_lock_and_then_changes_nothing(
    bucket, tmp_path, monkeypatch, at
):
    """The successor's config.json has the bytes, and so the ETag, of the old one."""
    monkeypatch.setenv("RESHARD_S3_TIMEOUT", A_DAY)
    convert(LLAMA, bucket / "out")
    old = bucket.files("out")
    flags = ["--max-shard-size", "8KB", "--force"]
    ended = []

    def stall(request):
        if ended or not STALLS[at](request):
            return None
        ended.append(None)
        rewrite_lock(bucket, seconds=0)
        start("convert", LLAMA, bucket / "out", *flags).communicate()
        ended[0] = len(bucket.proxy.requests)
        return proxy.error(503, "SlowDown")

    bucket.proxy.hook = stall
    reshard("convert", LLAMA, bucket / "out", "--force", status=2)
    assert not list(filter(changes_destination, bucket.proxy.requests[ended[0] :]))
    wanted = tree(convert(LLAMA, tmp_path / "out", *flags))
    assert wanted["config.json"] == old["config.json"]
    assert (bucket.files("out"), bucket.keys("out.")) == (wanted, [])


def test_a_marker_that_another_program_wrote_meanwhile_stays(bucket):
    def intrude(request):
        if request.key == "out/config.json" and request.method == "PUT":
            bucket.put(request.key, b"theirs")

    bucket.proxy.hook = intrude
    assert (
        "another program has written" in reshard("convert", LLAMA, bucket / "out", status=2).stderr
    )
    assert_only(bucket, {"config.json": b"theirs"})
