import json
import os
import subprocess
from pathlib import Path

import pytest

from support import hub, ports
from support.installation import install_package


@pytest.fixture(scope="session")
def python_of():
    """Gives the interpreter that has a framework, by its name in ./run's FRAMEWORKS."""
    if "RESHARD_ENVIRONMENTS" not in os.environ:
        pytest.fail("start these tests with ./run interop, which installs the frameworks")
    return lambda name: Path(os.environ["RESHARD_ENVIRONMENTS"], name, "bin", "python")


@pytest.fixture(scope="session")
def python(python_of):
    """Runs a script with a framework's interpreter, and gives what it printed."""

    def run(environment, *arguments):
        words = [str(word) for word in (python_of(environment), *arguments)]
        # Without cached bytecode, importing a framework takes longer than a whole run.
        cached = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        result = subprocess.run(words, capture_output=True, text=True, env=cached, check=False)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    return run


def serve(python, script, **environment):
    """Yields a function that calls into a worker, which lives on because imports are slow."""
    with subprocess.Popen(
        [python, Path(__file__).with_name(script)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment,
    ) as worker:

        def call(function, **arguments):
            __tracebackhide__ = True
            print(json.dumps([function, arguments], default=str), file=worker.stdin, flush=True)
            reply = json.loads(worker.stdout.readline())
            if "error" in reply:
                raise AssertionError(reply["error"])
            return reply["result"]

        yield call


@pytest.fixture(scope="session")
def transformers(python_of):
    yield from serve(python_of("torch"), "transformers_worker.py")


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """For PYTHONPATH: a folder with the Python package of this build."""
    return str(install_package(tmp_path_factory.mktemp("site")))


@pytest.fixture(scope="session")
def torch_loading(python_of, site):
    yield from serve(python_of("torch"), "torch_loading.py", PYTHONPATH=site)


@pytest.fixture(scope="session")
def torch_saving(python_of, site):
    yield from serve(python_of("torch"), "torch_saving.py", PYTHONPATH=site)


@pytest.fixture(scope="session")
def megatron(python_of):
    """Runs a script that needs Megatron, and gives what it printed."""
    for call in serve(python_of("torch"), "megatron_worker.py"):
        yield lambda *words, call=call: call("run", words=[str(word) for word in words])


@pytest.fixture(scope="session")
def paddle(python_of):
    yield from serve(python_of("paddle"), "paddle_worker.py")


@pytest.fixture(scope="session")
def paddleformers(python_of):
    yield from serve(python_of("paddleformers"), "paddle_families.py")


@pytest.fixture(scope="session")
def paddlenlp(paddle):
    """Runs a command of paddle_hybrid.py for a job, and gives the checkpoint that it saves."""

    def run(job, *command, out):
        with ports.block() as port:
            paddle("train", words=[*job.oracle_options(), "--port", port, *command, out])
        return out

    return run


@pytest.fixture
def tiny(transformers, tmp_path):
    def make(family, dtype="float32", **changes):
        folder = tmp_path / "original"
        transformers("make", folder=folder, config=hub.CONFIGS[family] | changes, dtype=dtype)
        return folder

    return make


@pytest.fixture(scope="session")
def paddle_loading(python_of, site):
    yield from serve(python_of("paddleformers"), "paddle_loading.py", PYTHONPATH=site)
