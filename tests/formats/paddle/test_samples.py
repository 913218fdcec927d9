"""Within a family, each sample is Paddle's own answer for the conversion of any other."""

import pytest

from support import logical
from support.paddle_files import assert_same_checkpoint, assert_same_facts
from support.program import convert, fingerprint, reshard
from support.samples import FOLDER, JOBS, family

PAIRS = [(source, target) for source in JOBS for target in JOBS if family(source) == family(target)]
# Each sample is still a source and a reference several times, in the large family too.
LIKE_PAIRS = [pair for n, pair in enumerate(PAIRS) if family(pair[0]) != "llama" or n % 4 == 0]


def single(name):
    return FOLDER / family(name) / "single"


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_converts_by_flags(tmp_path, source, target):
    ours = convert(FOLDER / source, tmp_path / "ours", *JOBS[target].flags())
    assert_same_checkpoint(ours, FOLDER / target)


@pytest.mark.parametrize(("source", "target"), LIKE_PAIRS)
def test_converts_like_a_reference(tmp_path, source, target):
    ours = convert(FOLDER / source, tmp_path / "ours", "--like", FOLDER / target)
    assert_same_checkpoint(ours, FOLDER / target)


@pytest.mark.parametrize("name", JOBS)
def test_what_is_not_given_stays(tmp_path, name):
    ours = convert(FOLDER / name, tmp_path / "ours", *["--plain"] * JOBS[name].plain)
    assert_same_checkpoint(ours, FOLDER / name)


@pytest.mark.parametrize("name", JOBS)
def test_exports_the_logical_state(tmp_path, name):
    ours = convert(FOLDER / name, tmp_path / "ours.safetensors", "--to", "safetensors")
    expected = logical.expected(family(name))
    assert_same_facts(logical.facts(logical.read(ours)), logical.facts(expected))


@pytest.mark.parametrize("name", ["llama/tp2-pp2-sharding2-v2", "llama-fp32/sharding2-v1"])
def test_exports_only_weights(tmp_path, name):
    flags = ["--to", "safetensors", "--weights-only"]
    ours = convert(FOLDER / name, tmp_path / "ours.safetensors", *flags)
    weights = {
        key: array for key, array in logical.expected(family(name)).items() if "/" not in key
    }
    assert_same_facts(logical.facts(logical.read(ours)), logical.facts(weights))


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("middle", ["native", "safetensors"])
def test_survives_another_format(tmp_path, name, middle):
    between = convert(FOLDER / name, tmp_path / f"between.{middle}", "--to", middle)
    assert fingerprint(between) == fingerprint(single(name))
    assert_same_checkpoint(convert(between, tmp_path / "back", *JOBS[name].flags()), FOLDER / name)


@pytest.mark.parametrize("name", JOBS)
def test_family_is_one_state(name):
    reshard("diff", FOLDER / name, single(name))
    assert fingerprint(FOLDER / name) == fingerprint(single(name))


def test_families_are_different_states():
    families = {family(name) for name in JOBS}
    assert len({fingerprint(single(name)) for name in families}) == len(families)
