"""Each weight must be its rounded master."""

import numpy as np
import pytest

from support import llama, samples
from support.job import Job
from support.paddle_files import editing
from support.program import convert, refusal, reshard

LARGE = Job(layers=1, hidden=768, ffn=1400, tp=2, sharding=2, strategy="v2", plain=True)


@pytest.mark.parametrize("flags", [[], ["--to", "hf"], ["--to", "native"]], ids=str)
def test_weights_of_another_step_are_refused(tmp_path, flags):
    source = samples.copy("llama/sharding2-v2-plain", tmp_path / "source")
    with editing(source / "model_state.pdparams") as weights:
        weights["llama.embed_tokens.weight"][17, 3] ^= 4
    message = refusal(source, tmp_path / "out", *flags)
    assert "embed_tokens" in message
    assert "model_state.pdparams" in message
    convert(source, tmp_path / "out", *flags, "--replicas", "first")


def test_samples_reach_each_tensor_and_file_of_a_larger_model(tmp_path):
    source = llama.write(tmp_path / "source", LARGE)
    convert(source, tmp_path / "good", "--to", "hf")
    path = source / "model_state.tp01.pdparams"
    with editing(path) as weights:
        weights["llama.layers.0.self_attn.k_proj.weight"] ^= 8
    assert path.name in refusal(source, tmp_path / "out", "--to", "hf")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_stochastic_rounding_is_no_damage(tmp_path, dtype):
    job = Job(dtype=dtype, plain=True)
    parameters = llama.coded_parameters(job)
    random = np.random.default_rng(0)
    for parameter in parameters:
        master = parameter.state["master"]
        master[...] = random.normal(size=master.shape) * 10.0 ** random.integers(-8, 2)
        if dtype == "bf16":
            noise = random.integers(1 << 16, size=master.shape, dtype="u4")
            parameter.weight.view("u2")[...] = (master.view("u4") + noise) >> 16
        else:
            nearest = master.astype("f2")
            other = np.nextafter(nearest, np.where(master > nearest, 1e4, -1e4).astype("f2"))
            takes_other = (random.random(master.shape) < 0.3) & (master != nearest)
            parameter.weight[...] = np.where(takes_other, other, nearest)
    source = llama.write(tmp_path / "source", job, parameters)
    reshard("verify", source)
    reshard("diff", convert(source, tmp_path / "native", "--to", "native", "--verify"), source)
    convert(source, tmp_path / "sharded", "--sharding", 2, "--verify")
