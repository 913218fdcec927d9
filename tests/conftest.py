import collections
import zlib

import pytest

pytest.register_assert_rewrite("support")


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
