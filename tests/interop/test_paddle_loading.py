"""PaddleFormers' Trainer resumes through reshard.paddle.load. Its next save must equal an unbroken
run's, bit for bit."""

import functools

import pytest

from support import DATA, logical, ports, slow
from support.installation import needs_plain_build
from support.paddle_files import assert_same_facts
from support.program import convert

pytestmark = needs_plain_build

MODELS = {"llama": "", "ernie": "--model ernie --tie", "ernie-moe": "--model ernie-moe"}
SIZES = {"llama": "llama", "ernie": "ernie-tied", "ernie-moe": "ernie-moe"}


@pytest.fixture(scope="module")
def trainer(paddle_loading):
    def run(function, options, **arguments):
        with ports.block() as port:
            paddle_loading(function, options=[*options.split(), "--first-port", port], **arguments)
        return arguments["out"]

    return run


def config_of(model):
    return ["--config", DATA / "paddle-flex" / SIZES[model] / "config.json"]


@pytest.fixture(scope="module")
def unbroken(trainer, tmp_path_factory):
    """One rank's save after some steps. A sample would not do: last bits vary by processor."""
    folder = tmp_path_factory.mktemp("unbroken")
    return functools.cache(
        lambda model, steps: trainer(
            "save", MODELS[model], steps=steps, out=folder / f"{model}-{steps}"
        )
    )


@pytest.mark.parametrize(
    ("model", "source", "topology", "as_device"),
    [
        ("ernie", "--to deepspeed --sharding 3", "--tp 2 --sharding 2 --strategy v2", False),
        ("ernie", None, "", True),
        pytest.param("llama", "--to megatron --tp 2", "--pp 2 --sharding 2", False, marks=slow),
        pytest.param("llama", "--to dcp", "--tp 2 --sharding 2 --strategy v2", True, marks=slow),
        pytest.param("ernie-moe", None, "--tp 2", False, marks=slow),
    ],
)
def test_trainer_goes_on_from_another_framework_and_topology(
    trainer, unbroken, tmp_path, model, source, topology, as_device
):
    own = unbroken(model, 2)
    if source:
        source = convert(own, tmp_path / "source", *config_of(model), *source.split())
    options = f"{MODELS[model]} {topology}"
    resumed = trainer(
        "resume", options, own=own, source=source or own, out=tmp_path / "3", as_device=as_device
    )
    found, expected = (
        logical.facts(logical.read(convert(path, tmp_path / name, *config_of(model))))
        for path, name in [(resumed, "a.safetensors"), (unbroken(model, 3), "b.safetensors")]
    )
    assert_same_facts(found, expected)
