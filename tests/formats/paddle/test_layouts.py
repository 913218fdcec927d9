"""Layouts that no sample has. Source and expected result are each built from the same coded
values by support/paddle_model.py, so that two mirrored errors cannot cancel."""

import numpy as np
import pytest

from support import llama, paddle_model, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint, editing, load, save
from support.paddle_model import coded, narrow, read_single
from support.program import convert, refusal, report

V2 = {"strategy": "v2"}
STAGE3 = {"strategy": "stage3", "segment_size": 500}


def assert_chain(folder, jobs, parameters=None):
    """Converts along `jobs`, each step from the one before, and checks every step."""
    current = llama.write(folder / "source", jobs[0], parameters)
    for step, job in enumerate(jobs[1:]):
        current = convert(current, folder / f"got{step}", *job.flags())
        assert_same_checkpoint(current, llama.write(folder / f"expected{step}", job, parameters))


FUSED = {"fuse_qkv": True, "fuse_ffn": True}
CHAINS = {
    "grouped queries": (Job(hidden=16, heads=8, ffn=8, vocab=12), [{"tp": 2}, {"tp": 4}, {}]),
    "grouped queries, fused": (
        Job(hidden=32, heads=8, kv_heads=4, ffn=8, vocab=12, **FUSED),
        [{"tp": 2}, {}, {"tp": 4}, {"tp": 2, "sharding": 3, **V2}],
    ),
    "one KV head": (Job(kv_heads=1, ffn=28, vocab=44), [{"tp": 2}, {"tp": 4}, {}]),
    "vocabulary of 13": (Job(ffn=28, vocab=13), [{}, {"tp": 2}, {"tp": 4, "sharding": 2}, {}]),
    "fusion changes": (
        Job(),
        [{"tp": 2, **FUSED}, {}, {"fuse_qkv": True}, {"tp": 2, "fuse_ffn": True, "sharding": 2}],
    ),
    "twelve layers": (Job(layers=12), [{}, {"pp": 3}, {"pp": 2}, {"pp": 3, "vpp": 4}, {"pp": 12}]),
    "uneven stages": (Job(layers=7), [{}, {"pp": 4}, {"pp": 3, "sharding": 2}, {"pp": 2}, {}]),
    "interleaved stages": (
        Job(layers=12),
        [{"pp": 3, "vpp": 2}, {"pp": 3, "vpp": 4, "sharding": 2}, {"pp": 3}, {"pp": 6, "vpp": 2}],
    ),
    "tied head": (
        Job(tie=True),
        [{}, {"pp": 2}, {"tp": 2, "sharding": 2}, {"tp": 2, "pp": 4}, {"sharding": 2, **STAGE3}],
    ),
    "sequence parallel": (
        Job(kv_heads=1),
        [{"pp": 2}, {"tp": 2, "pp": 2, "sequence_parallel": True}, {"tp": 2}],
    ),
    "buffer size alone": (
        Job(sharding=4, **V2),
        [{"buffer_mb": 1 / 512}, {"buffer_mb": 1 / 128}, {}, {"buffer_mb": 1 / 2**20}],
    ),
    "over a hundred ranks": (Job(layers=1), [{"sharding": 2}, {"sharding": 101, **V2}, {}]),
    "tensors of several MiB": (
        Job(layers=1, hidden=768, ffn=2052, vocab=1500),
        [{"sharding": 3, **V2}, {"tp": 2, "sharding": 2, **V2, **FUSED}, {"tp": 4}],
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chain(tmp_path, name):
    model, steps = CHAINS[name]
    assert_chain(tmp_path, [model.but(**step) for step in steps])


EVERY_STRATEGY = [
    {},
    {"sharding": 2},
    {"sharding": 3, **V2},
    {"tp": 2, "pp": 2, "sharding": 2},
    {"sharding": 3, "strategy": "stage2"},
    {"tp": 2, "sharding": 2, **V2, "plain": True},
    {"sharding": 3, **STAGE3},
    {"pp": 2, "sharding": 2, **V2, "buffer_mb": 1 / 256},
    {},
]


def assert_every_strategy(folder, model, parameters=None):
    assert_chain(folder, [model.but(**step) for step in EVERY_STRATEGY], parameters)


@pytest.mark.parametrize(
    ("dtype", "tie"), [("bf16", True), ("fp16", False), ("fp32", False), ("fp32", True)]
)
def test_each_dtype_through_every_strategy(tmp_path, dtype, tie):
    assert_every_strategy(tmp_path, Job(dtype=dtype, tie=tie))


def with_changed(module, change):
    parameters = llama.coded_parameters(Job())
    return [change(p) if llama.module(p) == module else p for p in parameters]


def test_fp32_parameters_among_bf16(tmp_path):
    def widen(parameter):
        return paddle_model.trained(parameter.name, parameter.weight.shape, dtype=np.float32)

    assert_every_strategy(tmp_path, Job(), with_changed("gate_proj", widen))


def test_frozen_parameters(tmp_path):
    parameters = with_changed("up_proj", lambda p: p.but(state={}, listed=True))
    assert_every_strategy(tmp_path, Job(), parameters)


def test_frozen_parameters_that_the_optimizer_does_not_list(tmp_path):
    parameters = with_changed("up_proj", lambda p: p.but(state={}))
    assert_chain(tmp_path, [Job(sharding=2), Job(sharding=3), Job(tp=2, sharding=2)], parameters)


def test_extra_optimizer_slots(tmp_path):
    parameters = llama.coded_parameters(Job())
    for parameter in parameters:
        for slot in "ema_0", "moment2_max_0":
            parameter.state[slot] = coded(parameter.name, slot, parameter.weight.shape)
    assert_every_strategy(tmp_path, Job(), parameters)


def test_bf16_moments(tmp_path):
    parameters = llama.coded_parameters(Job())
    for parameter in parameters:
        for slot in "moment1_0", "moment2_0":
            parameter.state[slot] = narrow(parameter.state[slot], paddle_model.BF16)
    assert_every_strategy(tmp_path, Job(), parameters)


def test_nan_and_negative_zero_keep_their_bits(tmp_path):
    parameters = llama.coded_parameters(Job())
    for parameter in parameters:
        bits = parameter.state["moment1_0"].view("u4").ravel()
        bits[:5] = [0x7F800001, 0xFFC12345, 0x80000000, 0x00000001, 0x7F800000]
    assert_every_strategy(tmp_path, Job(), parameters)


def test_equal_values_do_not_tie_a_head(tmp_path):
    job = Job(vocab=24)
    embedding, *middle, _ = llama.coded_parameters(job)
    head = llama.combine(lambda array: array.T.copy(), embedding).but(name=llama.HEAD)
    assert_chain(tmp_path, [job.but(pp=2), job, job.but(pp=2)], [embedding, *middle, head])


def test_fp16_loss_scale_carries_over(tmp_path):
    job = Job(dtype="fp16")
    source = llama.write(tmp_path / "source", job.but(tp=2))
    scaler = {"scale": np.array([8192], "f4"), "incr_ratio": 2.0, "incr_count": 17}
    save(source / "scaler.pdparams", scaler)
    native = convert(source, tmp_path / "native", "--to", "native")
    for start in source, native:
        out = convert(start, tmp_path / "out", *job.but(sharding=2, **V2).flags(), "--force")
        assert load(out / "scaler.pdparams") == scaler


def test_weights_are_copied_and_not_made_again_from_masters(tmp_path):
    def round_down(parameter):
        """As stochastic rounding may."""
        upper = parameter.state["master"].view("u4") >> 16
        return parameter.but(weight=upper.astype("u2").view(parameter.weight.dtype))

    parameters = with_changed("q_proj", round_down)
    assert_chain(tmp_path, [Job(), Job(tp=2), Job(sharding=2, plain=True)], parameters)


def test_weights_that_the_sharded_variant_omits_are_reported(tmp_path):
    notes = report("convert", samples.FOLDER / "llama/tp2", tmp_path / "out", "--sharding", 2)
    assert any("master" in note for note in notes["notes"])


def swap_static_names(cells):
    for cell in cells.values():
        gate, up = (
            p for p in cell if p.name.startswith("llama.layers.3.mlp.") and "down" not in p.name
        )
        gate.static, up.static = up.static, gate.static
    return cells


def test_state_follows_the_structure_name_from_swapped_static_names(tmp_path):
    parameters = llama.coded_parameters(Job())
    cells = swap_static_names(llama.cells(parameters, Job()))
    source = paddle_model.write(tmp_path / "source", cells, Job(sharding=2, **V2))
    expected = llama.write(tmp_path / "expected", Job(tp=2, sharding=2))
    assert_same_checkpoint(convert(source, tmp_path / "out", "--like", expected), expected)


def test_state_follows_the_structure_name_to_swapped_static_names(tmp_path):
    job = Job(tp=2, sharding=2, **V2)
    cells = swap_static_names(llama.cells(llama.coded_parameters(job), job))
    expected = paddle_model.write(tmp_path / "expected", cells, job)
    source = llama.write(tmp_path / "source", Job(pp=2))
    assert_same_checkpoint(convert(source, tmp_path / "out", "--like", expected), expected)


def test_unusual_static_names_stay_when_only_sharding_changes(tmp_path):
    cells = swap_static_names(llama.cells(llama.coded_parameters(Job()), Job()))
    source = paddle_model.write(tmp_path / "source", cells, Job(sharding=2, **V2))
    expected = paddle_model.write(tmp_path / "expected", cells, Job(sharding=3))
    out = convert(source, tmp_path / "out", "--sharding", 3, "--strategy", "v1")
    assert_same_checkpoint(out, expected)


def test_unfusing_gives_the_unfused_models_tensors(tmp_path):
    unfused = read_single(samples.FOLDER / "llama/single")
    two_layers = [p for p in unfused if ".2." not in p.name and ".3." not in p.name]
    expected = llama.write(tmp_path / "expected", Job(layers=2), two_layers)
    with editing(expected / "trainer_state.json") as state:
        state.update(load(samples.FOLDER / "llama/single/trainer_state.json"))
    out = convert(samples.FOLDER / "llama-fused/tp2", tmp_path / "out", *Job(layers=2).flags())
    assert_same_checkpoint(out, expected)


def master_of(static):
    return lambda optimizer: optimizer["master_weights"][static][1]


def accumulator(key):
    return lambda optimizer: optimizer[key][1]


DIVERGED = {
    "norm weight": (
        "llama/tp2",
        "model_state.tp01.pdparams",
        lambda weights: weights["llama.norm.weight"],
        "norm.weight",
    ),
    "norm moment": (
        "llama/tp2",
        "optimizer.tp01.pdopt",
        accumulator("create_parameter_0.w_0_fp32_master_0_moment2_0"),
        "layers.0.input_layernorm",
    ),
    "row-parallel bias": (
        "gpt/tp2",
        "optimizer.tp01.pdopt",
        master_of("linear_1.b_0"),
        "proj.bias",
    ),
    "small tensor of stage 3": (
        "llama/sharding2-stage3",
        "optimizer.shard01.pdopt",
        master_of("linear_1.w_0"),
        "layers.0.self_attn.k_proj",
    ),
    "tied head": (
        "llama-tied/pp2-sharding2-v1",
        "optimizer.pp01_shard00.pdopt",
        master_of("llama_lm_head_pipe_0.w_0"),
        "embed_tokens",
    ),
}


@pytest.mark.parametrize("case", DIVERGED)
def test_diverged_replicas_need_a_policy(tmp_path, case):
    sample, name, pick, tensor = DIVERGED[case]
    source = samples.copy(sample, tmp_path / "source")
    with editing(source / name) as content:
        pick(content).ravel().view("u1")[0] ^= 1
    single = f"{samples.family(sample)}/single"
    flags = samples.JOBS[single].flags()
    message = refusal(source, tmp_path / "out", *flags)
    for word in tensor, name, "--replicas first":
        assert word in message
    out = convert(source, tmp_path / "out", *flags, "--replicas", "first")
    assert_same_checkpoint(out, samples.FOLDER / single)
