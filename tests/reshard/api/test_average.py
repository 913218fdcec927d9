"""reshard average and --ema, against float64 means."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from support import DATA, hub, torch_files
from support.floats import arrays_in, arrays_of, as_stored, ulps
from support.program import convert, file_bytes, refusal, report, reshard

CONFIG = DATA / "small-llama.json"
LAYOUTS = [
    ["--to", "paddle", "--tp", 2, "--sharding", 2, "--strategy", "v2"],
    ["--to", "deepspeed", "--sharding", 3, "--strategy", "ZeRO-3"],
    ["--to", "megatron", "--pp", 2],
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Three saves of one model in three formats, and the masters of each."""
    folder = tmp_path_factory.mktemp("run")
    saves, masters = [folder / f"checkpoint-{step}" for step in (1000, 900, 80)], []
    for seed, (save, flags) in enumerate(zip(saves, LAYOUTS, strict=True)):
        whole = folder / f"{seed}.safetensors"
        reshard("synth", CONFIG, whole, "--seed", seed)
        reshard("synth", CONFIG, save, "--seed", seed, *flags)
        state = arrays_in(whole)
        masters.append({key[:-7]: a for key, a in state.items() if key.endswith("/master")})
    return saves, masters


def assert_is_mean(got, masters, weights=None):
    assert got.keys() == masters[0].keys()
    for name, values in got.items():
        exact = np.average([m[name].astype("f8") for m in masters], axis=0, weights=weights)
        assert ulps(values, exact) <= 0.501, name


@pytest.mark.parametrize("dtype", [None, "fp32", "fp16"])
def test_the_mean_is_of_the_masters_of_any_formats(run, tmp_path, dtype):
    saves, masters = run
    flags = ["--dtype", dtype] if dtype else []
    said = report("average", *saves, tmp_path / "out", "--to", "hf", "--verify", *flags)
    got = arrays_of(tmp_path / "out")
    assert_is_mean(got, masters)
    wanted = {None: ml_dtypes.bfloat16, "fp32": "f4", "fp16": "f2"}[dtype]
    assert {a.dtype for a in got.values()} == {np.dtype(wanted)}
    assert said["computed"][0]["operation"] == "average"
    assert set(said["computed"][0]["tensors"]) == got.keys()


def test_the_last_saves_are_weighted_from_the_newest(run, tmp_path):
    saves, masters = run
    flags = ["--last", 2, "--weights", "3,0.5", "--to", "hf", "--dtype", "fp32"]
    said = report("average", saves[0].parent, tmp_path / "out", *flags)
    assert [source["path"] for source in said["sources"]] == [str(save) for save in saves[:2]]
    assert_is_mean(arrays_of(tmp_path / "out"), masters[:2], [3, 0.5])


@pytest.mark.parametrize(("index", "pattern"), [(1, "global_step*"), (2, "iter_*")])
def test_the_last_saves_of_deepspeed_and_megatron(run, tmp_path, index, pattern):
    _, masters = run
    for seed, step in enumerate([1000, 900, 80]):
        reshard("synth", CONFIG, tmp_path / str(seed), "--seed", seed, *LAYOUTS[index])
        name = f"global_step{step}" if index == 1 else f"iter_{step:07}"
        if seed == 0:
            (tmp_path / "0").rename(tmp_path / "run")
            (tmp_path / "run/reshard.json").unlink()
            (tmp_path / "run/config.json").write_bytes(CONFIG.read_bytes())
        else:
            next((tmp_path / str(seed)).glob(pattern)).rename(tmp_path / "run" / name)
    flags = ["--last", 2, "--weights", "2,1", "--to", "hf", "--dtype", "fp32"]
    reshard("average", tmp_path / "run", tmp_path / "out", *flags)
    assert_is_mean(arrays_of(tmp_path / "out"), masters[:2], [2, 1])


def test_the_bytes_depend_on_neither_threads_nor_memory(run, tmp_path):
    saves, masters = run
    reshard("average", *saves, tmp_path / "a", "--tp", 4)
    reshard("average", *saves, tmp_path / "b", "--tp", 4, "--threads", 3, "--memory", "64K")
    assert file_bytes(tmp_path / "a") == file_bytes(tmp_path / "b")
    assert_is_mean(arrays_of(convert(tmp_path / "a", tmp_path / "hf", "--to", "hf")), masters)


def save(path, **arrays):
    return hub.store(path, as_stored(arrays))


def test_integers_are_the_first_sources_and_large_values_cancel(tmp_path):
    values = [[2.0**30, 1], [1, 2], [-(2.0**30), 4]]
    sources = [
        save(
            tmp_path / f"{i}.safetensors",
            w=np.array(w, "f4"),
            d=np.array([0.1 * i]),
            n=np.array([7 + i]),
        )
        for i, w in enumerate(values)
    ]
    said = report("average", *sources, tmp_path / "out.safetensors")
    got = arrays_in(tmp_path / "out.safetensors")
    assert got["w"].tolist() == np.array([1 / 3, 7 / 3], "f4").tolist()
    assert got["d"].tolist() == [(0.1 + 0.2) / 3]
    assert got["n"].tolist() == [7]
    assert any("such as 'n'" in note for note in said["notes"])


@pytest.mark.parametrize(
    ("other", "flags", "message"),
    [
        ({"w": np.ones(3, "f4")}, [], "'w' has the shapes [2] and [3]"),
        ({"w": np.ones(2, "f4"), "v": np.ones(2, "f4")}, [], "b.safetensors has 'v'"),
        ({"w": np.ones(2, "i8")}, [], "'w' has the types"),
        ({"w": np.ones(2, "f4")}, ["--weights", "1,2,3"], "3 number(s) for 2 sources"),
        ({"w": np.ones(2, "f4")}, ["--weights", "1,-1"], "a positive number"),
        ({"w": np.ones(2, "f4")}, ["--weights", "0,0"], "at least one source"),
        ({"w": np.ones(3, "f4")}, ["--weights", "1,0"], "'w' has the shapes"),
        ({"w": np.ones(2, "f4")}, ["--last", 2], "one run folder"),
    ],
)
def test_what_has_no_mean_is_refused(tmp_path, other, flags, message):
    a = save(tmp_path / "a.safetensors", w=np.ones(2, "f4"))
    b = save(tmp_path / "b.safetensors", **other)
    out = tmp_path / "out.safetensors"
    assert message in reshard("average", a, b, out, *flags, status=2).stderr
    assert not out.exists()


def test_no_source_is_replaced_or_missing(run, tmp_path):
    saves, _ = run
    assert (
        "too few"
        in reshard("average", saves[0].parent, tmp_path / "o", "--last", 4, status=2).stderr
    )
    assert "two sources" in reshard("average", saves[0], tmp_path / "o", status=2).stderr
    before = file_bytes(saves[0])
    reshard("average", saves[1], saves[0], saves[0], "--force", status=2)
    assert file_bytes(saves[0]) == before


def test_a_moving_average_is_exported_as_the_weights(tmp_path):
    weight, ema = np.array([1, 2], ml_dtypes.bfloat16), np.array([0.3, 0.7], "f4")
    source = save(tmp_path / "a.safetensors", w=weight, frozen=weight, **{"w/ema": ema})
    got = arrays_in(convert(source, tmp_path / "b.safetensors", "--ema", "--verify"))
    assert as_stored(got) == as_stored({"w": ema.astype(weight.dtype), "frozen": weight})
    exact = arrays_in(convert(source, tmp_path / "c.safetensors", "--ema", "--dtype", "fp32"))
    assert exact["w"].tolist() == ema.tolist()
    assert "no slot" in refusal(tmp_path / "b.safetensors", tmp_path / "d.safetensors", "--ema")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f4", "f8"])
def test_a_source_of_weight_0_does_not_count(tmp_path, dtype):
    values = [np.array(w, dtype) for w in ([np.nan, np.inf, 1], [-0.0, 0.1, 3], [4, 0.1, 5])]
    sources = [save(tmp_path / f"{i}.safetensors", w=w) for i, w in enumerate(values)]
    reshard("average", *sources, tmp_path / "end.safetensors", "--weights", "0,3,0")
    assert arrays_in(tmp_path / "end.safetensors")["w"].tobytes() == values[1].tobytes()
    reshard("average", *sources, tmp_path / "mid.safetensors", "--weights", "0,1,1", "--verify")
    assert arrays_in(tmp_path / "mid.safetensors")["w"].tolist() == [2, values[1][1], 4]


def test_the_report_tells_only_of_state_that_the_sources_have(run, tmp_path):
    weight = np.array([1, 2], ml_dtypes.bfloat16)
    plain = save(tmp_path / "a.safetensors", w=weight, **{"w/ema": np.array([0.3, 0.7], "f4")})
    for command, operations, is_trained in [
        (["average", plain, plain], ["average"], False),
        (["convert", plain, "--ema"], ["cast"], False),
        (["average", *run[0]], ["average"], True),
        (["average", *run[0], "--dtype", "fp32"], ["average"], True),
    ]:
        said = report(*command, tmp_path / "out.safetensors", "--dry-run")
        assert [computed["operation"] for computed in said["computed"]] == operations
        assert any("dropped the optimizer" in note for note in said["notes"]) == is_trained
        assert any("is the masters of" in note for note in said["notes"]) == is_trained


@pytest.mark.parametrize(
    ("sample", "target", "call"),
    [
        ("peft/plain/checkpoint-3", "out", "peft.PeftModel.from_pretrained(base_model, "),
        ("tools/lightning-ckpt/last.ckpt", "out.pt", "Module.load_from_checkpoint("),
    ],
)
def test_the_report_gives_a_call_that_loads_the_mean(tmp_path, sample, target, call):
    said = report("average", DATA / sample, DATA / sample, tmp_path / target)
    assert said["resume_with"].startswith(call)


def lightning_file(path, step, weight=None, **rest):
    state = {"state_dict": {"w": np.full(2, weight or step, "f4")}, "global_step": step}
    torch_files.save(path, state | {"pytorch-lightning_version": "2.5.0"} | rest)
    os.utime(path, (len(os.listdir(path.parent)),) * 2)


def run_of_files(folder, steps):
    """Each file's weight is its step, unless a pair gives both. They are written in this order."""
    folder.mkdir()
    for name, step in steps.items():
        lightning_file(folder / name, *(step if isinstance(step, tuple) else [step]))
    return folder


LIGHTNING = {"epoch=0-step=8.ckpt": 8, "epoch=1-step=90.ckpt": 90, "epoch=1-step=100.ckpt": 100}


@pytest.mark.parametrize(
    ("steps", "newest"),
    [
        (LIGHTNING, [100, 90]),
        (LIGHTNING | {"last.ckpt": 100, "best.ckpt": 8}, [100, 90]),
        (LIGHTNING | {"last.ckpt": 120}, [120, 100]),
        (LIGHTNING | {"epoch=0-step=8-v1.ckpt": 8, "last.ckpt": 8, "last-v1.ckpt": 100}, [100, 90]),
        (LIGHTNING | {"final.ckpt": 120, "best.ckpt": 95}, [120, 100]),
        (LIGHTNING | {"hpc_ckpt_1.ckpt": 95, "hpc_ckpt_2.ckpt": 120}, [120, 100]),
        (LIGHTNING | {"last.ckpt": 95, "pretrained.ckpt": 50}, [100, 95]),
        (LIGHTNING | {"last.ckpt": 8, "last-v1.ckpt": 120}, [120, 100]),
        (LIGHTNING | {"best-epoch=01-val_loss=0.48.ckpt": 100}, [100, 90]),
        (LIGHTNING | {"mine.ckpt": 95, "model-03-0.25.ckpt": 120}, [120, 100]),
        ({"best.ckpt": 6, "last.ckpt": 12}, [12, 6]),
        ({"llama-01-1.79.ckpt": 6, "llama-02-0.98.ckpt": 9, "llama-03-0.48.ckpt": 12}, [12, 9]),
        ({"loss_step=2.5.ckpt": 4, "loss_step=1.5.ckpt": 8, "loss_step=0.5.ckpt": 12}, [12, 8]),
        ({"epoch=9-loss=0.5.ckpt": 36, "epoch=10-loss=-0.25.ckpt": 40}, [40, 36]),
        ({"model_9.pt": 9, "model_10.pt": 10, "model_2.pt": 2, "optim_10.pt": 0}, [10, 9]),
        ({"resnet50_iter9.pth": 9, "resnet50_iter10.pth": 10, "rng_state_11.pth": 0}, [10, 9]),
    ],
)
def test_the_last_saves_of_a_folder_of_files(tmp_path, steps, newest):
    folder = run_of_files(tmp_path / "run", steps)
    reshard("average", folder, tmp_path / "out.safetensors", "--last", 2, "--weights", "3,1")
    assert arrays_in(tmp_path / "out.safetensors")["w"][0] == np.average(newest, weights=[3, 1])
    if "model_9.pt" in steps:  # only --last says that these numbers are steps
        assert "give that path" in reshard("inspect", folder, status=2).stderr.replace("\n ", "")
    else:
        assert steps[Path(report("inspect", folder)["path"]).name] == newest[0]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (LIGHTNING | {"epoch=1-step=90-v1.ckpt": (90, 1)}, "for one step"),
        (LIGHTNING | {"best.ckpt": (100, 1)}, "for one step"),
        ({"a-1.5.ckpt": 4, "a-1.ckpt": 8, "a-0.ckpt": 9, "a-1.6.ckpt": (4, 1)}, "another run"),
        ({"best.ckpt": 4, "best-v1.ckpt": 8}, "another run than best.ckpt"),
        ({"fold0.ckpt": 4, "fold1.ckpt": 8}, "no checkpoint whose name tells its step"),
        (LIGHTNING | {"last.ckpt": 120, "last-v1.ckpt": 100}, "may be of another run"),
        (LIGHTNING | {"last.ckpt": 90, "last-v1.ckpt": 100}, "another run than last.ckpt"),
        ({"model_9.pt": 9, "model_10.pt": 10, "ema_8.pt": 8}, "may not be of one series"),
        ({"rank_0.pt": 9, "rank_1.pt": 9}, "no checkpoint whose name tells its step"),
        ({"resnet18.pt": 9, "resnet50.pt": 9}, "no checkpoint whose name tells its step"),
    ],
)
def test_the_last_saves_are_not_guessed(tmp_path, steps, message):
    folder = run_of_files(tmp_path / "run", steps)
    said = reshard("average", folder, tmp_path / "out.pt", "--last", 2, status=2).stderr
    assert message in " ".join(said.split())


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"mine.pt": 120}, "mine.pt is at step 120, later than"),
        ({"epoch=0-step=8-v1.ckpt": 8}, "8-v1.ckpt may be of another run than epoch=1-step=100"),
        ({"last.ckpt": 100, "last-v1.ckpt": 20}, "last-v1.ckpt may be of another run than"),
        ({"last.ckpt": 120, "last-v1.ckpt": 120}, "last-v1.ckpt may be of another run than"),
        ({"cut.ckpt": 120}, "cut.ckpt may be later than epoch=1-step=100.ckpt"),
    ],
)
def test_no_later_file_is_passed_over(tmp_path, others, message):
    folder = run_of_files(tmp_path / "run", LIGHTNING | others)
    for cut in folder.glob("cut.ckpt"):
        cut.write_bytes(cut.read_bytes()[:100])
    for command in ["convert"], ["average", "--last", 2]:
        said = reshard(*command, folder, tmp_path / "out.pt", status=2).stderr
        assert message in " ".join(said.split())


def monitored_file(run, name, step, *kept, dirpath="/run"):
    best = {f"{dirpath}/{each}": 0.5 for each in (name, *kept)}
    state = {"dirpath": dirpath, "best_model_path": f"{dirpath}/{name}", "best_k_models": best}
    run.mkdir(exist_ok=True)
    lightning_file(run / name, step, callbacks={"ModelCheckpoint": state})
    return run


def assert_takes_18_and_15(run, passed_over):
    for command, weight in (["convert"], 18), (["average", "--last", 2], 16.5):
        out = run.parent / f"{command[0]}.safetensors"
        said = report(*command, run, out)
        assert arrays_in(out)["w"][0] == weight
    assert f"{passed_over} has a lower step" in str(said["actions"])


@pytest.mark.parametrize(
    ("name", "dirpath"), [("step=9.ckpt", "/run"), ("pretrained.ckpt", "/elsewhere")]
)
def test_an_earlier_file_that_the_callbacks_do_not_know_is_passed_over(tmp_path, name, dirpath):
    run = monitored_file(tmp_path / "run", name, 9, dirpath=dirpath)
    monitored_file(run, "step=15.ckpt", 15)
    monitored_file(run, "step=18.ckpt", 18, "step=15.ckpt")
    assert_takes_18_and_15(run, name)
    said = reshard("average", run, tmp_path / "out.pt", "--last", 3, status=2).stderr
    assert "another run" in " ".join(said.split())


ROLLBACK = {"step=9.ckpt": 9, "step=9-v1.ckpt": (9, 1), "step=15.ckpt": 15, "step=18.ckpt": 18}


def test_a_rollback_is_known_by_its_file_times(tmp_path):
    assert_takes_18_and_15(run_of_files(tmp_path / "run", ROLLBACK), "step=9-v1.ckpt")


@pytest.mark.parametrize(
    ("others", "times"),
    [
        ({}, [1, 4, 2, 3]),  # a shorter second run
        ({}, [2, 1, 3, 4]),  # a copy in the order of the names
        ({}, [1, 1, 1, 1]),
        ({"last.ckpt": (9, 1)}, [1, 2, 4, 5, 3]),
    ],
)
def test_other_file_times_do_not_show_a_rollback(tmp_path, others, times):
    run = run_of_files(tmp_path / "run", ROLLBACK | others)
    for name, time in zip(ROLLBACK | others, times, strict=True):
        os.utime(run / name, (time, time))
    assert "another run" in refusal(run, tmp_path / "out.pt")


def test_an_export_tells_of_the_average_that_stays_behind(tmp_path):
    source, out = tmp_path / "a.ckpt", tmp_path / "out.safetensors"
    lightning_file(source, 3, current_model_state={"w": np.full(2, 5, "f4")})
    for flags, weight in ([], 5), (["--ema"], 3):
        for command in ["convert", "--weights-only"], ["average", source]:
            said = report(*command, source, out, *flags, "--force")
            assert arrays_in(out)["w"][0] == weight
            assert str(said["actions"]).count("give --ema") == (weight == 5)


def test_lightnings_callbacks_tell_one_run_from_two(tmp_path):
    def save(run, *arguments, **options):
        return monitored_file(tmp_path / run, *arguments, **options)

    # save_top_k gives the version of a deleted file to the next.
    save("top", "best-v1.ckpt", 6)
    save("top", "best-v2.ckpt", 9, "best-v1.ckpt")
    run = save("top", "best.ckpt", 12, "best-v1.ckpt", "best-v2.ckpt")
    reshard("average", run, tmp_path / "mean.safetensors", "--last", 2)
    assert arrays_in(tmp_path / "mean.safetensors")["w"][0] == 10.5

    for first, second in ("best", "best-v1"), ("m-3-0.5", "m-1-0.7"), ("gpt-3", "llama-1"):
        save(first, f"{first}.ckpt", 12)
        run = save(first, f"{second}.ckpt", 6)
        assert "another run" in refusal(run, tmp_path / "out.pt")

    save("brought", "m-1.ckpt", 6)
    run = save("brought", "m-9.ckpt", 5000, dirpath="/elsewhere")
    (run / "m-9.ckpt").rename(run / "pretrained.ckpt")
    assert "pretrained.ckpt" in refusal(run, tmp_path / "out.pt")
    save("brought", "pretrained.ckpt", 5000, dirpath="/elsewhere")
    assert "pretrained.ckpt" in refusal(run, tmp_path / "out.pt")


@pytest.mark.parametrize("name", ["final.pt", "final.ckpt", "weights.pth"])
def test_a_state_dict_beside_lightnings_saves_is_only_reported(tmp_path, name):
    run = run_of_files(tmp_path / "run", LIGHTNING)
    torch_files.save(run / name, {"w": np.zeros(2, "f4")})
    for command in ["convert"], ["average", "--last", 1]:
        out = tmp_path / f"{command[0]}.safetensors"
        assert f"{name} tells no step" in str(report(*command, run, out)["actions"])
        assert arrays_in(out)["w"][0] == 100


def test_a_final_file_without_a_step_is_named_unless_it_links_to_the_newest(tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    for name in "model_iter9.pth", "model_final.pth":
        torch_files.save(run / name, {"w": np.zeros(2, "f4")})
    assert "model_final.pth may be later" in refusal(run, tmp_path / "out.pt")
    (run / "model_final.pth").unlink()
    (run / "latest.pth").symlink_to("model_iter9.pth")
    assert report("inspect", run)["path"] == str(run / "model_iter9.pth")


def test_lightnings_log_folders_point_to_its_saves(tmp_path):
    version = tmp_path / "lightning_logs/version_0"
    version.mkdir(parents=True)
    (version / "hparams.yaml").write_text("{}")
    run_of_files(version / "checkpoints", LIGHTNING)
    assert f"{version}/checkpoints" in reshard("inspect", version, status=2).stderr
    said = reshard("average", version, tmp_path / "out.pt", "--last", 2, status=2).stderr
    assert f"{version}/checkpoints" in said
    for folder in tmp_path, version.parent:
        said = reshard("inspect", folder, status=2).stderr
        assert f"{version.parent}/version_<N>/checkpoints" in said


def test_a_negative_weight_is_not_said_to_be_allowed(tmp_path):
    said = reshard("average", "a", "b", tmp_path / "out", "--weights", "2,-1", status=2).stderr
    assert "0 or more" in " ".join(said.split())
    assert "sum" not in said


def test_merged_sources_are_not_said_to_have_masters(tmp_path):
    job, base = DATA / "peft/plain/checkpoint-3", tmp_path / "base"
    reshard("synth", job.parent / "config.json", base, "--to", "hf", "--dtype", "bf16")
    said = report("average", job, job, tmp_path / "out", "--base", base)
    assert sum("of the mean is the weights of" in note for note in said["notes"]) == 2
