"""The GPU check times PyTorch on the model that it trains. Here both run on the CPU."""

import re

import pytest

from support.training import TRAINER, gpu_script

PREFIX = TRAINER.with_name("bin") / "emulated."


@pytest.mark.skipif(not PREFIX.with_name("emulated.train").exists(), reason="no CUDA in this build")
def test_pytorch_is_timed_on_the_same_model(python_of, tmp_path):
    result = gpu_script(tmp_path, PREFIX, PYTHON=str(python_of("torch")))
    assert result.returncode == 0, result.stdout + result.stderr
    ours, theirs = re.findall(r"(\d+) parameters", result.stdout)
    assert ours == theirs
    assert "async_save pauses it for" in result.stdout
