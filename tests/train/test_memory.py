"""The peak of a run's resident memory."""

import pytest

from support.installation import IS_SANITIZED
from support.program import WITH_PEAK
from support.training import train, write_config

# The fp32 gradients and a pass's activations each take about 50 MB.
MODEL = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def run_with_peak(output, *arguments):
    run = train(output, *arguments, launcher=WITH_PEAK)
    return run, int(run.stdout.splitlines()[-1])


@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizers hold memory of their own")
def test_releasing_gradients_lowers_the_peak(tmp_path):
    flags = ["--model", write_config(tmp_path, **MODEL), "--steps 2 --seq-len 128 --global-batch 3"]
    kept, high = run_with_peak(tmp_path / "kept", *flags)
    released, low = run_with_peak(tmp_path / "released", *flags, "--release-grads")
    assert released.curve == kept.curve
    shared = min(kept.bytes_of("gradients")[0], kept.bytes_of("activations")[0])
    assert high - low > 0.6 * shared, (high, low, shared)
