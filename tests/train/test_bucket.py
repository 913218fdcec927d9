"""A run whose folder is in a bucket."""

import signal
import threading

import pytest

from support.program import fingerprint
from support.training import finish, metrics_of, refusal, start, train, write_config

RUN = "--steps 100 --seq-len 8 --global-batch 2 --lr 1e-2 --exact --save-every 1"


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def entries(bucket):
    return sorted({key.split("/")[1] for key in bucket.keys("run/")})


def test_a_run_saves_keeps_and_resumes_on_other_ranks(bucket, tmp_path):
    config = write_config(tmp_path)
    wanted = train(tmp_path / "local", "--model", config, RUN, "--stop-at 4")
    url = bucket / "run"
    train(url, "--model", bucket.upload(config, "config.json"), RUN, "--stop-at 2 --sharding 2")
    run = train(url, RUN, "--resume auto --stop-at 4 --keep 1")
    assert entries(bucket) == ["checkpoint-3", "checkpoint-4", "reshard-saves.json"]
    assert fingerprint(bucket.download("run/checkpoint-4", tmp_path / "got")) == fingerprint(
        wanted.last
    )
    logs = f"reshard-logs/{bucket.name}/run"
    assert logs in run.said
    assert [record["loss"] for record in metrics_of(tmp_path / logs)] == wanted.column("loss")
    assert "a bucket cannot set it aside" in refusal(url, RUN, f"--resume {url}/checkpoint-3")
    local = ["--model", config, RUN, "--data", bucket / "tokens.bin"]
    assert "data must be a local file" in refusal(tmp_path / "other", *local)
    assert bucket.open_uploads() == []


@pytest.mark.parametrize(
    ("method", "key"),
    [
        ("PUT", "run/checkpoint-3/reshard.unfinished"),
        ("PUT", "run/checkpoint-3/reshard.json"),
        ("DELETE", "run/checkpoint-1/reshard.json"),
    ],
)
def test_what_a_killed_save_or_deletion_left_is_cleared_away(bucket, tmp_path, method, key):
    url = bucket / "run"
    killed = threading.Event()

    def kill(request):
        if (request.method, request.key) == (method, key):
            killed.set()
            process.send_signal(signal.SIGKILL)
            bucket.delete(key)  # a deletion takes effect, and anything else does not
        return "reset" if killed.is_set() else None

    bucket.proxy.hook = kill
    process = start(url, "--model", write_config(tmp_path), RUN, "--stop-at 3 --keep 1")
    finish(process, url)
    assert killed.is_set()
    bucket.proxy.drain()
    bucket.proxy.hook = lambda _: None
    run = train(url, RUN, "--resume auto --stop-at 4 --save-every 4 --keep 9")
    left = [f"checkpoint-{step}" for step in ((1, 2, 4) if method == "PUT" else (2, 3, 4))]
    assert f"resuming from {url}/{left[1]}" in run.said
    assert entries(bucket) == [*left, "reshard-saves.json"]
    assert bucket.open_uploads() == []
