import collections
import os
import zlib

import pytest

pytest.register_assert_rewrite("support")

from support import program, s3  # noqa: E402

# No test may reach a real bucket, or use the credentials of whoever runs it.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(s3.environment(s3.NO_ENDPOINT))


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if "s3:// is refused" in program.reshard("--version").stdout:
        pytest.skip("built without libcurl")
    with s3.server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An empty bucket. Programs reach it through `bucket.proxy`, and `bucket.client` directly."""
    with s3.Bucket(s3_server) as made:
        for variable, value in s3.environment(made.proxy.url).items():
            monkeypatch.setenv(variable, value)
        yield made


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        type=int,
        metavar="N",
        help="run at most N cases of each test, unless it is marked every_case",
    )


def is_skipped(case):
    return any(mark.args[0] for mark in case.iter_markers("skipif"))


def pytest_collection_modifyitems(config, items):
    """Applies --cases. A hash chooses, so that all workers and all runs agree."""
    limit = config.getoption("cases")
    if limit is None:
        return
    if limit < 1:
        raise pytest.UsageError(f"--cases must be at least 1, not {limit}")
    cases_of = collections.defaultdict(list)
    for case in sorted(items, key=lambda case: zlib.crc32(case.nodeid.encode())):
        if not is_skipped(case) and not case.get_closest_marker("every_case"):
            cases_of[case.path, case.originalname].append(case)
    surplus = {case for cases in cases_of.values() for case in cases[limit:]}
    config.hook.pytest_deselected(items=list(surplus))
    items[:] = [case for case in items if case not in surplus]
