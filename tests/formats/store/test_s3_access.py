"""Where the endpoint, the region and the credentials come from. Every case has a loopback endpoint,
and those that a file gives have one in every section."""

import datetime
import json
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from support import DATA, proxy, s3
from support.program import reshard

LLAMA = DATA / "huggingface" / "llama"
KEYS = f"aws_access_key_id = {s3.KEY}\naws_secret_access_key = {s3.SECRET}\n"

needs_minio = pytest.mark.skipif(not s3.IS_MINIO, reason="moto does not check signatures")


@pytest.fixture
def url(bucket):
    return bucket.upload(LLAMA, "a")


@pytest.fixture
def aws(tmp_path, monkeypatch, bucket):
    """Writes ~/.aws in a temporary home, and leaves only the endpoint in the environment."""
    (tmp_path / ".aws").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    for name in ("CONFIG_FILE", "SHARED_CREDENTIALS_FILE"):
        monkeypatch.delenv(f"AWS_{name}")

    def write(config="", credentials=""):
        (tmp_path / ".aws" / "config").write_text(config)
        (tmp_path / ".aws" / "credentials").write_text(credentials)

    return write


def signer(request):
    """The access key and the region."""
    scope = request.headers["authorization"].split("Credential=")[1].split("/")
    return scope[0], scope[2]


def refusal(url):
    result = reshard("inspect", url, status=2)
    assert s3.SECRET not in result.stdout + result.stderr
    return result.stderr


def test_a_profile_gives_keys_and_region(aws, bucket, url, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "team a")
    config = "[default]\nregion = wrong\n; a comment\n[profile team a]\r\nregion=eu-west-3\r\n"
    aws(config + "s3 =\n  region = nested\n", f"[default]\naws_access_key_id = x\n[team a]\n{KEYS}")
    reshard("inspect", url)
    assert {signer(r) for r in bucket.proxy.requests} == {(s3.KEY, "eu-west-3")}
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-1")
    reshard("inspect", url)
    assert signer(bucket.proxy.requests[-1]) == (s3.KEY, "us-west-1")


def test_a_profile_is_read_as_the_aws_tools_read_it(aws, bucket, url, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "team a")
    aws(f'[profile "team a"]\nRegion: eu-west-3\n{KEYS.replace("aws_", "AWS_")}')
    reshard("inspect", url)
    assert {signer(r) for r in bucket.proxy.requests} == {(s3.KEY, "eu-west-3")}
    bucket.proxy.hook = lambda _: proxy.error(403, "AccessDenied")
    assert 'the credentials came from the AWS profile "team a"' in refusal(url)


def test_the_most_specific_endpoint_counts(aws, bucket, url, monkeypatch, s3_server):
    right, other = bucket.proxy.url, s3_server.url

    def goes_through_the_proxy():
        before = len(bucket.proxy.requests)
        reshard("inspect", url)
        return len(bucket.proxy.requests) > before

    aws(f"[default]\n{KEYS}endpoint_url = {other}\n")
    assert goes_through_the_proxy()
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", other + "/")
    assert not goes_through_the_proxy()
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Should the files be misread, this keeps the default endpoint out of reach.
    monkeypatch.setenv("https_proxy", "no-proxy-in-tests://127.0.0.1")
    assert not goes_through_the_proxy()
    services = f"[services mine]\ns3 =\n  endpoint_url = {right}\n"
    aws(f"[default]\n{KEYS}endpoint_url = {other}\nservices = mine\n{services}")
    assert goes_through_the_proxy()


@needs_minio
def test_a_session_token_is_sent_and_signed(bucket, url, monkeypatch, s3_server):
    import boto3

    sts = boto3.client("sts", s3.REGION, endpoint_url=s3_server.url)
    role = {"RoleArn": "arn:minio:iam:::role/any", "RoleSessionName": "test"}
    session = sts.assume_role(**role)["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", session["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", session["SecretAccessKey"])
    assert "403" in refusal(url)
    monkeypatch.setenv("AWS_SESSION_TOKEN", session["SessionToken"])
    reshard("inspect", url)
    assert "x-amz-security-token" in bucket.proxy.requests[-1].headers["authorization"]


def process(tmp_path, **members):
    """A credential_process, which logs each of its runs."""
    answer = {"Version": 1, "AccessKeyId": s3.KEY, "SecretAccessKey": s3.SECRET} | members
    (tmp_path / "answer").write_text(json.dumps(answer))
    (tmp_path / "give keys").write_text(f"echo >>{tmp_path}/runs; cat {tmp_path}/answer")
    return f'[default]\ncredential_process = sh "{tmp_path}/give keys"\n'


@pytest.mark.parametrize(("hours", "zone"), [(1, -5), (-1, 5)])
def test_a_credential_process_runs_again_only_on_expiry(aws, url, tmp_path, hours, zone):
    now = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=zone)))
    aws(process(tmp_path, Expiration=(now + datetime.timedelta(hours=hours)).isoformat()))
    reshard("diff", url, url)
    assert ((tmp_path / "runs").read_text() == "\n") == (hours > 0)


def test_a_credential_process_runs_again_when_the_server_says_expired(aws, bucket, url, tmp_path):
    aws(process(tmp_path))
    bucket.proxy.hook = lambda r: proxy.error(400, "ExpiredToken") if r.number == 1 else None
    reshard("inspect", url)
    assert (tmp_path / "runs").read_text() == "\n\n"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("role_arn = arn:aws:iam::1:role/r", "credential_process = aws configure export-cred"),
        ("sso_session = work", "has sso_session, which reshard does not use"),
        (f"credential_process = echo {s3.SECRET}", 'must print JSON with "Version": 1'),
        (f"credential_process = false {s3.SECRET}", "credential_process failed"),
        ("""credential_process = echo '{"Version": 1}'""", "both an access key and its secret"),
        ("aws_access_key_id = alone", "both an access key and its secret"),
        ("region = a/b", "is no region"),
        ("max_attempts = many", "AWS_MAX_ATTEMPTS must be"),
    ],
)
def test_a_profile_that_cannot_be_used_says_why(aws, bucket, config, words):
    aws(f"[default]\n{config}\n")
    assert words in refusal(bucket / "a")
    assert not bucket.proxy.requests


def test_wrong_variables_say_why(bucket, monkeypatch):
    with_user = bucket.proxy.url.replace("//", f"//user:{s3.SECRET}@")
    for name, value, words in [
        ("AWS_PROFILE", "absent", 'profile "absent" is neither in'),
        ("AWS_ENDPOINT_URL", with_user, "without a user"),
        ("AWS_SESSION_TOKEN", "a\r\nx-more: b", "with a line break"),
    ]:
        with monkeypatch.context() as context:
            context.setenv(name, value)
            assert words in refusal(bucket / "a")
    assert not bucket.proxy.requests


@needs_minio
def test_a_wrong_secret_is_named_and_not_shown(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.SECRET + "x")
    assert "403 SignatureDoesNotMatch" in refusal(url)


def test_a_server_that_quotes_the_token_is_not_quoted(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "the-token")
    bucket.proxy.hook = lambda _: proxy.error(403, "No", "<Message>bad the-token</Message>")
    assert "the-token" not in refusal(bucket / "a")


@needs_minio
def test_without_credentials_only_a_public_bucket_is_read(aws, bucket, url):
    aws()
    assert "no credentials were found" in refusal(url)
    public = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": [f"arn:aws:s3:::{bucket.name}", f"arn:aws:s3:::{bucket.name}/*"],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [public]})
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=policy)
    reshard("verify", url)
    assert not [r for r in bucket.proxy.requests if "authorization" in r.headers]


def test_a_redirect_is_not_followed_and_the_region_is_named(bucket, s3_server):
    elsewhere = proxy.Proxy(s3_server.port)
    headers = (("location", elsewhere.url), ("x-amz-bucket-region", "eu-north-1"))
    bucket.proxy.hook = lambda _: proxy.Reply(307, headers=headers)
    assert "not us-east-1, so set AWS_REGION=eu-north-1" in refusal(bucket / "a")
    elsewhere.close()
    assert elsewhere.connections == 0


def test_a_closed_port_is_named(bucket, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "after 3 attempts; check the network" in refusal(bucket / "a")


def test_https_to_a_plain_server_is_given_up_soon(bucket, s3_server, monkeypatch):
    if not s3.IS_MINIO:
        pytest.skip("moto waits for the end of a line")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url.replace("http", "https"))
    assert "after 3 attempts; check the network, and AWS_ENDPOINT_URL" in refusal(bucket / "a")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_certificate_is_checked_against_the_bundle(bucket, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*words.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def refuse_over_tls(listener):
        while listener.fileno() >= 0:
            try:
                with listener.accept()[0] as client:
                    client.recv(1 << 16)
                    client.sendall(
                        b"HTTP/1.1 418 No\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
                    )
            except OSError:
                continue

    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as listener:
        listener.settimeout(5)
        threading.Thread(target=refuse_over_tls, args=[listener], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{listener.getsockname()[1]}")
        assert "AWS_CA_BUNDLE may name" in refusal(bucket / "a")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        assert "the server answers 418" in refusal(bucket / "a")
