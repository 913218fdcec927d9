"""LoRA adapters: alone, as PaddleNLP saves them, and beside their frozen base model."""

import itertools

import numpy as np
import pytest

from support import llama, logical, paddle_model, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint, editing, load
from support.program import convert, fingerprint, refusal, report

JOBS = samples.LORA_JOBS
FUSED = Job(layers=1, hidden=16, kv_heads=4, ffn=8, dtype="fp32", fuse_qkv=True, fuse_ffn=True)
SEPARATE = FUSED.but(fuse_qkv=False, fuse_ffn=False, kv_heads=2)
RANK = 2


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(JOBS, 2)))
def test_samples_convert_to_each_other(source, target, tmp_path):
    out = convert(samples.FOLDER / source, tmp_path / "out", *JOBS[target].flags())
    assert_same_checkpoint(out, samples.FOLDER / target)
    assert fingerprint(out) == fingerprint(samples.FOLDER / source)


@pytest.mark.parametrize("via", ["native", "safetensors", "hdf5"])
def test_adapters_survive_our_formats(via, tmp_path):
    kept = convert(samples.FOLDER / "llama-lora/tp2-pp2", tmp_path / "kept", "--to", via)
    out = convert(kept, tmp_path / "out", *JOBS["llama-lora/tp2"].flags())
    assert_same_checkpoint(out, samples.FOLDER / "llama-lora/tp2")


def test_joined_weights_alone_keep_their_layout(tmp_path):
    source = samples.copy("llama-lora/tp2", tmp_path / "source")
    for file in [*source.glob("optimizer*"), source / "scheduler.pdparams"]:
        file.unlink()
    single = samples.FOLDER / "llama-lora/single"
    assert report("diff", source, single, "--weights-only")["equal"]


def test_adapters_alone_are_no_model(tmp_path):
    source = samples.FOLDER / "llama-lora/tp2"
    assert "base model" in refusal(source, tmp_path / "out", "--to", "hf")
    assert report("inspect", source)["parameters"] == 2 * (4 + 7)  # for each layer, As and Bs


# ---- Beside the base model. Each frozen weight is the product of its own adapter. ----


def write_adapted(folder, job):
    random, cell = np.random.default_rng(0), []
    for parameter in llama.cells(llama.coded_parameters(job), job)[0, 0]:
        cell.append(parameter.but(state={}))
        if not llama.module(parameter).endswith("_proj"):
            continue
        rows, columns = parameter.weight.shape
        for number, (name, shape) in enumerate([("A", (rows, RANK)), ("B", (RANK, columns))], 1):
            static = parameter.static.replace("w_0", f"w_{number}")
            key = parameter.name.replace("weight", f"lora_{name}")
            matrix = paddle_model.trained(key, shape, static, np.float32)
            weight = random.integers(-99, 99, shape).astype("f4")
            cell.append(matrix.but(weight=weight, state=matrix.state | {"moment1_0": 2 * weight}))
        cell[-3].weight = cell[-2].weight @ cell[-1].weight
    return paddle_model.write(folder, {(0, 0): cell}, job)


def assert_products(weights, a="lora_A", b="lora_B", product=np.matmul):
    stems = [name.removesuffix("weight") for name in weights if name.endswith("_proj.weight")]
    assert len(stems) in (4, 7)
    for stem in stems:
        assert (product(weights[stem + a], weights[stem + b]) == weights[stem + "weight"]).all()


@pytest.mark.parametrize("job", [FUSED, SEPARATE], ids=["fused", "separate"])
def test_product_is_unchanged_on_every_rank(job, tmp_path):
    source = original = write_adapted(tmp_path / "source", job)
    for tp in 2, 4, 1:
        source = convert(source, tmp_path / f"tp{tp}", "--tp", tp)
        pairs = zip(*(sorted(source.glob(f"{s}*")) for s in ("model_state", "optim")), strict=True)
        for weights, optimizer in ((load(w), load(o)) for w, o in pairs):
            assert_products(weights)
            for name, static in weights[paddle_model.NAME_TABLE].items():
                moment = optimizer.get(f"{static}_moment1_0")
                assert (moment == 2 * weights[name]).all() if "lora" in name else moment is None
    assert_same_checkpoint(source, original)


def test_logical_adapters_are_named_and_shaped_as_in_peft(tmp_path):
    source = write_adapted(tmp_path / "source", SEPARATE)
    notes = report("convert", source, tmp_path / "out.safetensors")["notes"]
    assert any("not folded" in note for note in notes)
    state = logical.read(tmp_path / "out.safetensors")
    assert_products(state, "lora_A.weight", "lora_B.weight", lambda a, b: b @ a)


def test_unfusing_copies_the_shared_matrix_but_not_its_moments(tmp_path):
    source = write_adapted(tmp_path / "source", FUSED)
    assert "--weights-only" in refusal(source, tmp_path / "out", "--fuse", "none")
    out = convert(source, tmp_path / "out", "--fuse", "none", "--weights-only", "--tp", 2)
    assert_products(load(out / "model_state.tp01.pdparams"))


@pytest.mark.parametrize("to", ["hf", "dcp", "deepspeed", "megatron", "paddle-unified"])
@pytest.mark.parametrize("job", [FUSED, SEPARATE], ids=["fused", "separate"])
def test_job_that_would_ignore_adapters_loses_them(job, to, tmp_path):
    source, flags = write_adapted(tmp_path / "source", job), ["--to", to, "--weights-only"]
    assert "--drop adapters" in refusal(source, tmp_path / "out", *flags)
    out = convert(source, tmp_path / "out", *flags, "--drop", "adapters")
    ours = logical.read(convert(out, tmp_path / "out.safetensors"))
    whole = logical.read(convert(source, tmp_path / "whole.safetensors", "--weights-only"))
    assert logical.facts(ours) == logical.facts({k: v for k, v in whole.items() if "lora" not in k})


@pytest.mark.parametrize("to", ["paddle", "native", "safetensors", "hdf5"])
def test_dropped_adapters_are_left_out_where_they_could_stay(to, tmp_path):
    source = write_adapted(tmp_path / "source", SEPARATE)
    out = convert(source, tmp_path / "out", "--to", to, "--drop", "adapters")
    base = convert(source, tmp_path / "base", "--to", "hf", "--drop", "adapters")
    assert fingerprint(out) == fingerprint(base)


def test_separate_adapters_cannot_be_fused(tmp_path):
    source = write_adapted(tmp_path / "source", SEPARATE.but(kv_heads=4))
    assert "single A" in refusal(source, tmp_path / "out", "--fuse", "qkv")
    fused = write_adapted(tmp_path / "fused", FUSED)
    assert "is tied" in refusal(source, tmp_path / "out", "--like", fused)


@pytest.mark.parametrize("lost", ["o_proj.lora_B", "o_proj.weight"])
def test_lost_tensor_is_not_taken_for_a_choice(lost, tmp_path):
    source = convert(
        write_adapted(tmp_path / "whole", FUSED), tmp_path / "source", "--weights-only"
    )
    (source / "reshard.json").unlink()
    with editing(source / "model_state.pdparams") as weights:
        del weights[f"llama.layers.0.self_attn.{lost}"]
    assert "o_proj" in refusal(source, tmp_path / "out", "--tp", 2)
