"""Under which keys of a DCP checkpoint the model and the optimizer lie."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import DATA, logical
from support.program import convert, refusal, report
from support.torch_files import load_dcp, pickled, plain


def state_of(checkpoint, folder, *flags):
    return logical.facts(logical.read(convert(checkpoint, folder / "state.safetensors", *flags)))


def test_roots_and_other_entries_survive_a_native_checkpoint(tmp_path):
    native = convert(DATA / "torch/boxes", tmp_path / "native", "--to", "native")
    ours = load_dcp(convert(native, tmp_path / "dcp", "--to", "dcp"))
    theirs = load_dcp(DATA / "torch/boxes")
    assert {k: plain(v) for k, v in ours.items()} == {k: plain(v) for k, v in theirs.items()}
    moved = load_dcp(convert(native, tmp_path / "moved", "--to", "dcp", "--roots", "a.b,c"))
    name = "_orig_mod.block._checkpoint_wrapped_module.grid"
    assert {f"a.b.{name}", f"c.state.{name}.exp_avg"} <= moved.keys()


def with_two_roots(tmp_path, first, second):
    """Gives a DCP checkpoint of two dicts with the same keys, and the state of the first."""
    values = {root: np.full((4, 4), i, "f4") for i, root in enumerate((second, first))}
    save_file({f"{root}.fc.weight": v for root, v in values.items()}, tmp_path / "in.safetensors")
    flags = ["--to", "dcp", "--roots", ",optimizer"]
    source = convert(tmp_path / "in.safetensors", tmp_path / "source", *flags)
    (source / "reshard.json").unlink()
    metadata = (source / ".metadata").read_bytes()
    for root in values:  # the path (key,) becomes (root, name)
        path = b"(" + pickled(f"{root}.fc.weight") + b"t"
        assert path in metadata
        metadata = metadata.replace(path, b"(" + pickled(root) + pickled("fc.weight") + b"t")
    (source / ".metadata").write_bytes(metadata)
    return source, logical.facts({"fc.weight": values[first]})


@pytest.mark.parametrize("roots", [("network", "ema"), ("model", "best"), ("net", "model_EMA")])
def test_the_model_is_told_from_a_copy_of_it(tmp_path, roots):
    source, expected = with_two_roots(tmp_path, *roots)
    assert state_of(source, tmp_path, "--weights-only") == expected


def test_two_likely_models_need_no_choice_to_stay_in_dcp(tmp_path):
    source, _ = with_two_roots(tmp_path, "student", "teacher")
    assert report("verify", source)["ok"]
    ours = load_dcp(convert(source, tmp_path / "out", "--verify"))
    assert {key: value[0, 0] for key, value in ours.items()} == {
        "student.fc.weight": 1,
        "teacher.fc.weight": 0,
    }


def test_one_of_two_likely_models_is_taken_only_by_name(tmp_path):
    source, teacher = with_two_roots(tmp_path, "teacher", "student")
    assert "--model-root" in refusal(source, tmp_path / "out.safetensors", "--weights-only")
    assert "--model-root" in refusal(source, tmp_path / "out", "--roots", "model,optimizer")
    assert "'pupil.'" in refusal(source, tmp_path / "out", "--model-root", "pupil")
    assert state_of(source, tmp_path, "--weights-only", "--model-root", "teacher") == teacher
    chosen = convert(source, tmp_path / "chosen", "--model-root", "teacher", "--verify")
    assert state_of(chosen, tmp_path, "--weights-only", "--force") == teacher


def test_the_chosen_model_moves_to_the_root_of_another_job(tmp_path):
    source, _ = with_two_roots(tmp_path, "teacher", "student")
    save_file({"fc.weight": np.zeros((4, 4), "f4")}, tmp_path / "job.safetensors")
    job = convert(tmp_path / "job.safetensors", tmp_path / "job", "--to", "dcp")
    ours = convert(source, tmp_path / "out", "--like", job, "--model-root", "teacher")
    assert load_dcp(ours)["model.fc.weight"][0, 0] == 1


@pytest.mark.parametrize(
    ("key", "dtype", "is_state"),
    [
        ("random_projection", "f4", False),
        ("rng_state", "f4", False),
        ("random_mask", "u1", False),
        ("rng_state", "u1", True),
    ],
)
def test_only_a_generators_state_may_stay_behind(tmp_path, key, dtype, is_state):
    tensors = {"model.fc.weight": np.ones((4, 4), "f4"), key: np.ones(3, dtype)}
    save_file(tensors, tmp_path / "in.safetensors")
    flags = ["--to", "dcp", "--roots", ",optimizer"]
    source = convert(tmp_path / "in.safetensors", tmp_path / "source", *flags)
    (source / "reshard.json").unlink()
    old, new = pickled("model.fc.weight"), pickled("model") + pickled("fc.weight")
    metadata = (source / ".metadata").read_bytes()
    (source / ".metadata").write_bytes(metadata.replace(b"(" + old + b"t", b"(" + new + b"t"))
    flags = [source, tmp_path / "out", "--to", "deepspeed"]
    if is_state:
        assert f"random states ('{key}')" in str(report("convert", *flags))
    else:
        assert "--drop client-state" in " ".join(refusal(*flags).split())
