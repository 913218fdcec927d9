"""No framework draws our masks, so the gradient under dropout is checked against the loss."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.program import convert
from support.training import state_of, train, write_config

STEP = (
    "--steps 1 --seq-len 40 --global-batch 2 --precision fp32 --lr 0 --beta1 0 --clip 0 "
    "--dropout 0.3 --attention-dropout 0.3"
)
DISTANCE = 0.001


def test_the_loss_rises_along_the_gradient_by_its_norm(tmp_path):
    """Each tensor moves equally far, so that small gradients count too."""
    run = train(tmp_path / "run", "--model", write_config(tmp_path), STEP)
    state = state_of(run.last)
    model = convert(run.last, tmp_path / "model", "--to", "hf")
    (model / "reshard.json").unlink()  # its checksums
    weights = load_file(model / "model.safetensors")
    norms = {name: np.linalg.norm(state[f"{name}/moment1"]) for name in weights}

    def loss_at(distance):
        moved = {n: w + distance * state[f"{n}/moment1"] / norms[n] for n, w in weights.items()}
        save_file(moved, model / "model.safetensors")
        return train(tmp_path / str(distance), "--model", model, STEP).column("loss")[0]

    slope = (loss_at(DISTANCE) - loss_at(-DISTANCE)) / (2 * DISTANCE)
    assert slope == pytest.approx(sum(norms.values()), rel=1e-3)
