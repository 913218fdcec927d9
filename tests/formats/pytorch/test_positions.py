"""Optimizers that number their parameters, their kinds, and the averages that are saved beside."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import hub
from support.program import convert, refusal, report, reshard
from support.tool_saves import SAVES
from support.torch_files import load, plain, save

PLAIN = SAVES["trainer-plain"]
ADAM = {"lr": 0.1, "betas": (0.5, 0.75), "eps": 1e-6, "weight_decay": 0.0}
ADAMW = ADAM | {"amsgrad": False, "differentiable": False}
LAYERS = {f"layers.{i}.weight": (3, 2) for i in range(11)} | {"head.weight": (4, 3)}


def weights_of(shapes):
    random = np.random.default_rng(0)
    return {name: random.random(shape, "f4") for name, shape in shapes.items()}


def optimizer_of(*groups, settings=ADAMW, keys=("exp_avg", "exp_avg_sq")):
    """Each state is its weight plus 1, which shows whose it is."""
    arrays = [array for group in groups for array in group]
    numbers = iter(range(len(arrays)))
    step = {"step": np.array(3, "f4")}
    return {
        "state": {i: step | dict.fromkeys(keys, a + 1) for i, a in enumerate(arrays) if keys},
        "param_groups": [settings | {"params": [next(numbers) for _ in g]} for g in groups],
    }


def trainer_save(folder, weights, optimizer):
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    save(folder / "optimizer.pt", optimizer)
    shutil.copy(PLAIN / "trainer_state.json", folder)
    return folder


def assert_matched(source, tmp_path):
    state = load_file(convert(source, tmp_path / "state.safetensors", "--force"))
    for name in (key for key in state if "/" not in key):
        assert np.array_equal(state[f"{name}/moment1"], state[name] + 1), name
    return state


def is_in_doubt(source, tmp_path):
    return "in doubt" in " ".join(refusal(source, tmp_path / "doubt.safetensors").split())


def test_stacked_experts_beside_weights_that_are_not(tmp_path):
    source = tmp_path / "source"
    config = hub.FOLDER / "mixtral/config.json"
    reshard("synth", config, source, "--to", "hf", "--dtype", "fp32")
    saved = load_file(source / "model.safetensors")
    live = load(convert(source, tmp_path / "live.pt", "--dialect", "hf_stacked"))["model"]
    optimizer = optimizer_of(*([a for a in live.values() if (a.ndim > 1) == m] for m in (1, 0)))
    (source / "reshard.json").unlink()
    trainer_save(source, saved, optimizer)
    assert set(saved) < set(assert_matched(source, tmp_path))
    ours = convert(source, tmp_path / "out", "--verify")
    assert set(load_file(ours / "model.safetensors")) == set(live)
    for number, state in load(ours / "optimizer.pt")["state"].items():
        assert np.array_equal(state["exp_avg"], optimizer["state"][number]["exp_avg"])
    assert_matched(ours, tmp_path)


def test_a_list_of_layers_needs_no_family(tmp_path):
    weights = weights_of(LAYERS)
    assert_matched(trainer_save(tmp_path / "a", weights, optimizer_of(weights.values())), tmp_path)


@pytest.mark.parametrize(("shapes", "frozen"), [(LAYERS, 1), ({"q": (2, 2), "k": (2, 2)}, 0)])
def test_other_tensors_of_one_shape_are_in_doubt(tmp_path, shapes, frozen):
    weights = weights_of(shapes)
    optimizer = optimizer_of(list(weights.values())[frozen:])
    assert is_in_doubt(trainer_save(tmp_path / "a", weights, optimizer), tmp_path)


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_the_trainer_decays_no_bias(tmp_path, decay):
    weights = weights_of({"mixer.A_log": (4,), "mixer.dt_bias": (4,)})
    optimizer = optimizer_of(*([a] for a in weights.values()))
    optimizer["param_groups"][1]["weight_decay"] = decay
    source = trainer_save(tmp_path / "a", weights, optimizer)
    assert is_in_doubt(source, tmp_path) if decay else assert_matched(source, tmp_path)


def test_plain_sgd_has_the_trainers_groups(tmp_path):
    source = shutil.copytree(PLAIN, tmp_path / "source")
    save(source / "optimizer.pt", load(PLAIN / "optimizer.pt") | {"state": {}})
    assert report("convert", source, tmp_path / "state.safetensors")["dropped"] == []


def test_accelerates_own_save_keeps_its_files(tmp_path):
    weights = weights_of(LAYERS)
    source = trainer_save(tmp_path / "source", weights, optimizer_of(weights.values()))
    (source / "trainer_state.json").unlink()
    (source / "optimizer.pt").rename(source / "optimizer.bin")
    save(source / "scheduler.bin", {"last_epoch": 3})
    ours = tmp_path / "out"
    assert "accelerator.load_state(" in str(report("convert", source, ours, "--sharding", 2))
    assert not (ours / "trainer_state.json").exists()
    for name in ("optimizer.bin", "scheduler.bin"):
        assert plain(load(ours / name)) == plain(load(source / name))
    assert_matched(ours, tmp_path)


def lightning_save(path, **entries):
    loop = {"pytorch-lightning_version": "2.6.0", "global_step": 3}
    return save(path, loop | entries | {"optimizer_states": [optimizer_of(WEIGHTS.values())]})


def under(prefix, tensors):
    return {prefix + name: array for name, array in tensors.items()}


WEIGHTS = weights_of(LAYERS)
AVERAGE = {name: array / 2 for name, array in WEIGHTS.items()}


@pytest.mark.parametrize(
    "entries",
    [
        {"state_dict": AVERAGE, "current_model_state": WEIGHTS},
        {"state_dict": under("net.", WEIGHTS) | under("ema.", AVERAGE)},
        {"state_dict": under("net.", WEIGHTS) | under("ema.module.", AVERAGE)},
    ],
)
def test_lightnings_average_is_a_slot(tmp_path, entries):
    source = lightning_save(tmp_path / "last.ckpt", **entries)
    state = assert_matched(source, tmp_path)
    assert plain({name: state[f"{name}/ema"] for name in AVERAGE}) == plain(AVERAGE)
    job = shutil.copy(source, tmp_path / "job.ckpt")
    for flags in ([], ["--like", job]):
        ours = load(convert(source, tmp_path / "out.pt", "--force", *flags))
        assert plain({key: ours[key] for key in entries}) == plain(entries)


def test_lightnings_callback_starts_its_average_from_the_weights(tmp_path):
    job = lightning_save(tmp_path / "job.ckpt", state_dict=AVERAGE, current_model_state=AVERAGE)
    source = lightning_save(tmp_path / "last.ckpt", state_dict=WEIGHTS)
    ours = load(convert(source, tmp_path / "out.pt", "--like", job))
    assert plain(ours["state_dict"]) == plain(WEIGHTS)
    assert "current_model_state" not in ours


def script_save(path, **arguments):
    return save(path, {"model": WEIGHTS, "optimizer": optimizer_of(WEIGHTS.values(), **arguments)})


@pytest.mark.parametrize(
    ("kind", "settings", "keys"),
    [
        ("radam", ADAM | {"differentiable": False}, ["exp_avg", "exp_avg_sq"]),
        ("lamb", ADAM | {"max_coeff": 10.0}, ["exp_avg", "exp_avg_sq"]),
        ("adamax", ADAM | {"differentiable": False}, ["exp_avg", "exp_inf"]),
        ("lion", {"lr": 0.1, "betas": (0.5, 0.75)}, ["exp_avg"]),
    ],
)
def test_adams_relatives_are_told_from_it(tmp_path, kind, settings, keys):
    source = script_save(tmp_path / "source.pt", settings=settings, keys=keys)
    said = refusal(source, tmp_path / "out.pt", "--like", script_save(tmp_path / "job.pt"))
    assert f"has the state of {kind} " in " ".join(said.split())


def test_two_moments_without_an_epsilon_are_adams(tmp_path):
    source = script_save(tmp_path / "source.pt", settings={"lr": 0.1, "betas": (0.5, 0.75)})
    run = report("inspect", source)["run"]
    assert (run["optimizers"][0]["kind"], run["beta1"], run["beta2"]) == ("adam", 0.5, 0.75)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--to dcp --sharding 3 --strategy ZeRO-1", "no such --strategy; it has FSDP"),
        ("--to dcp --bucket-mb 3", "--bucket-mb does not apply to format dcp"),
        ("--to deepspeed --segment-size 3", "--segment-size does not apply to format deepspeed"),
        ("--to FSDP", "checkpoints are dcp"),
        ("--to pytorch", "checkpoints are dcp"),
    ],
)
def test_a_scheme_that_the_format_lacks_is_refused(tmp_path, flags, words):
    assert words in " ".join(refusal(PLAIN, tmp_path / "out", *flags.split()).split())


@pytest.mark.parametrize("flags", ["--strategy v2 --sharding 2", "--strategy ZeRO-3"])
def test_a_stage_of_zero_has_its_effect(tmp_path, flags):
    result = report("convert", PLAIN, tmp_path / "out", "--to", "deepspeed", *flags.split())
    assert "no effect" not in str(result)


def test_a_trainers_folder_keeps_tensors_that_the_rules_drop(tmp_path):
    source = shutil.copytree(PLAIN, tmp_path / "source")
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2, "f4")}
    save_file(load_file(source / "model.safetensors") | buffer, source / "model.safetensors")
    out = convert(source, tmp_path / "out", "--verify")
    assert hub.stored_of(out) == hub.stored_of(source)
    assert plain(load(out / "optimizer.pt")) == plain(load(source / "optimizer.pt"))


def test_a_damaged_optimizer_does_not_put_the_average_in_place_of_the_weights(tmp_path):
    optimizer = optimizer_of(WEIGHTS.values())
    optimizer["state"][0]["step"] = -1.5
    entries = {"state_dict": AVERAGE, "current_model_state": WEIGHTS}
    loop = {"pytorch-lightning_version": "2.6.0", "optimizer_states": [optimizer]}
    source = save(tmp_path / "last.ckpt", loop | entries)
    result = report("convert", source, tmp_path / "out.safetensors", "--weights-only")
    assert "the optimizer state, which is damaged" in str(result["dropped"])
    exported = load_file(tmp_path / "out.safetensors")
    assert plain({name: exported[name] for name in WEIGHTS}) == plain(WEIGHTS)
