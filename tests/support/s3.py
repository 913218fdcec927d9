"""A real S3 server on loopback, and buckets on it. boto3 is the client that judges the program."""

import contextlib
import os
import socket
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path
from typing import NamedTuple

from .proxy import Proxy

KEY, SECRET, REGION = "testkey", "testsecret", "us-east-1"
NO_ENDPOINT = "no-endpoint-in-tests"  # no URL, so every client fails before it connects
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
ENVIRONMENTS = Path(os.environ.get("RESHARD_ENVIRONMENTS", CACHE / "reshard"))
MINIO = ENVIRONMENTS / "s3" / "bin" / "minio"
MOTO = ENVIRONMENTS / "moto" / "bin" / "moto_server"
# moto checks neither signatures nor checksums. RESHARD_TEST_MOTO=1 chooses it beside MinIO too.
IS_MINIO = MINIO.exists() and "RESHARD_TEST_MOTO" not in os.environ


def environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
    }


class Server(NamedTuple):
    port: int
    client: object

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until_ready(url, process, log):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while process.poll() is None:
        with contextlib.suppress(OSError):
            opener.open(url, timeout=60).close()
            return
        time.sleep(0.05)
    raise RuntimeError(f"the S3 server ended at its start:\n{log.read_text()}")


@contextlib.contextmanager
def server(folder):
    """Runs MinIO, or else moto, with its data in `folder`."""
    import boto3

    port = free_port()
    url = f"http://127.0.0.1:{port}"
    if IS_MINIO:
        command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    elif MOTO.exists():
        command = [MOTO, "--host", "127.0.0.1", "--port", str(port)]
    else:
        raise RuntimeError(f"there is no S3 server in {ENVIRONMENTS}; ./run install puts one there")
    settings = environment(NO_ENDPOINT) | {
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CI_CD": "on",  # or it takes 2 GiB at once
    }
    log = folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=settings, stdout=output, stderr=output) as process,
    ):
        try:
            wait_until_ready(url + ("/minio/health/cluster" if IS_MINIO else "/"), process, log)
            keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
            yield Server(port, boto3.client("s3", REGION, endpoint_url=url, **keys))
        finally:
            process.kill()


class Bucket:
    """`bucket / "key"` is the URL of a key."""

    def __init__(self, on):
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.client = on.client
        self.client.create_bucket(Bucket=self.name)
        self.proxy = Proxy(on.port)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.proxy.close()

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2")
        found = pages.paginate(Bucket=self.name, Prefix=prefix).search("Contents[].Key")
        return sorted(filter(None, found))

    def files(self, folder):
        """The bytes of each object in a folder, by its name there."""
        return {key[len(folder) + 1 :]: self.get(key) for key in self.keys(folder + "/")}

    def upload(self, path, key):
        """Uploads a file or a folder, and gives its URL."""
        for file in [path] if path.is_file() else path.rglob("*"):
            if file.is_file():
                self.put(key + file.as_posix().removeprefix(path.as_posix()), file.read_bytes())
        return self / key

    def download(self, folder, path):
        for name, content in self.files(folder).items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
        return path

    def open_uploads(self):
        """The multipart uploads that were begun through the proxy, and are neither completed nor
        aborted. MinIO lists them only by their whole keys."""
        begun = {r.key for r in self.proxy.requests if r.method == "POST" and "uploads" in r.query}
        listed = (self.client.list_multipart_uploads(Bucket=self.name, Prefix=key) for key in begun)
        return sorted(
            {(u["Key"], u["UploadId"]) for page in listed for u in page.get("Uploads", [])}
        )
