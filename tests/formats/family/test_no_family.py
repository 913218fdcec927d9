"""A model that no rules describe still changes its sharding, and is refused the rest."""

import numpy as np
import pytest

from support import llama, paddle_model, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint, editing
from support.paddle_model import Parameter, coded, trained
from support.program import convert, refusal, reshard

UNKNOWN = Job(model="alpaca")


def renamed(name):
    return "alpaca." + name.replace("llama.", "").replace("layers", "blocks").replace("_proj", "")


def unknown_sample(name, folder):
    samples.copy(name, folder)
    with editing(folder / "config.json") as config:
        config.update(model_type="alpaca", architectures=["AlpacaForCausalLM"])
    for path in folder.glob("model_state*.pdparams"):
        with editing(path) as weights:
            table = weights[paddle_model.NAME_TABLE]
            for key in list(table):
                weights[renamed(key)], table[renamed(key)] = weights.pop(key), table.pop(key)
    for path in folder.glob("model_meta.json"):
        with editing(path) as meta:
            for cell in meta["sharding_metas"].values():
                for key in "structure_name_mapping", "param_meta":
                    cell[key] = {renamed(name): value for name, value in cell[key].items()}
    return folder


UNSPLIT = [
    name for name, job in samples.JOBS.items() if name[:6] == "llama/" and job.tp * job.pp == 1
]
PAIRS = [
    *zip(UNSPLIT, UNSPLIT[1:] + UNSPLIT[:1], strict=True),
    *zip(UNSPLIT[1:] + UNSPLIT[:1], UNSPLIT, strict=True),
    ("llama/tp2-sharding2-v1", "llama/tp2-sharding2-v2"),
    ("llama/tp2-sharding2-v2", "llama/tp2"),
    ("llama-fp32/sharding2-v1", "llama-fp32/single"),
]


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_renamed_sample_changes_sharding(tmp_path, source, target):
    start = unknown_sample(source, tmp_path / "source")
    out = convert(start, tmp_path / "out", *samples.JOBS[target].sharding_flags())
    assert_same_checkpoint(out, unknown_sample(target, tmp_path / "expected"))
    reshard("diff", start, out)


def assert_chain(folder, cells, jobs, through_native=False):
    current = paddle_model.write(folder / "source", cells, jobs[0])
    for step, job in enumerate(jobs[1:]):
        if through_native:
            current = convert(current, folder / f"native{step}", "--to", "native", "--sharding", 5)
        current = convert(current, folder / f"got{step}", *job.sharding_flags())
        assert_same_checkpoint(current, paddle_model.write(folder / f"expected{step}", cells, job))


@pytest.mark.parametrize("through_native", [False, True])
@pytest.mark.parametrize("cut", [{}, {"tp": 2}, {"pp": 2}, {"tp": 2, "pp": 2}], ids=str)
@pytest.mark.parametrize("tie", [False, True])
def test_cells_keep_their_tensors(tmp_path, tie, cut, through_native):
    job = UNKNOWN.but(tie=tie, **cut)
    cells = {
        rank: [p.but(name=renamed(p.name), aliases=tuple(map(renamed, p.aliases))) for p in cell]
        for rank, cell in llama.cells(llama.coded_parameters(job), job).items()
    }
    steps = [
        job.but(sharding=2, strategy="v2"),
        job.but(sharding=3),
        job.but(sharding=4, strategy="v2"),
        job,
    ]
    assert_chain(tmp_path, cells, steps, through_native)


@pytest.mark.parametrize("flags", [["--tp", 1], ["--tp", 4], ["--pp", 1], ["--pp", 4]])
def test_other_changes_need_rules(tmp_path, flags):
    source = unknown_sample("llama/tp2-pp2-sharding2-v2", tmp_path / "source")
    message = refusal(source, tmp_path / "out", *flags)
    assert "alpaca.embed_tokens.weight" in message
    assert "--rules" in message


def one_cell(*parameters):
    return {(0, 0): [p.but(static=p.static or f"p_{n}.w_0") for n, p in enumerate(parameters)]}


@pytest.mark.parametrize(
    "sizes", [(10,), (6, 1), (37, 5, 129)], ids=["ranks of padding", "empty ranks", "odd sizes"]
)
@pytest.mark.parametrize("strategy", ["v1", "v2", "stage2", "stage3"])
@pytest.mark.parametrize("through_native", [False, True])
def test_fewer_elements_than_ranks_want(tmp_path, sizes, strategy, through_native):
    cells = one_cell(*(trained(f"vector{size}", (size,)) for size in sizes))
    job = UNKNOWN.but(strategy=strategy, segment_size=2)
    assert_chain(tmp_path, cells, [job.but(sharding=n) for n in (8, 4, 3, 8)], through_native)


@pytest.mark.parametrize("through_native", [False, True])
def test_buffers_keep_their_shapes(tmp_path, through_native):
    shapes = [(), (1,), (4,), (0,), (2, 1, 3)]
    buffers = [Parameter(f"buffer{n}", "", coded("b", n, shape)) for n, shape in enumerate(shapes)]
    counter = Parameter("counter", "", np.array(2**40 + 1, "i8"))
    cells = one_cell(trained("first", (9, 5)), *buffers, counter, trained("last", (3, 4, 5)))
    steps = [
        {"sharding": 8, "strategy": "v2"},
        {"sharding": 2},
        {},
        {"sharding": 8, "strategy": "v2"},
    ]
    assert_chain(tmp_path, cells, [UNKNOWN.but(**step) for step in steps], through_native)


def test_static_name_that_starts_another(tmp_path):
    cells = one_cell(*(trained(f"p{n}", (4, 6), "linear_1.w_0" + n) for n in ("", "_1", "_1_0")))
    steps = [UNKNOWN.but(sharding=2), UNKNOWN.but(sharding=2, strategy="stage2"), UNKNOWN]
    assert_chain(tmp_path, cells, steps)


def test_adapters_in_a_known_model_are_never_dropped_or_guessed(tmp_path):
    cells = llama.cells(llama.coded_parameters(Job()), Job())
    adapter = "llama.layers.0.self_attn.q_proj.lora_A"
    cells[0, 0].insert(2, trained(adapter, (24, 2), "lo_ra_linear_0.w_1"))
    assert_chain(tmp_path, cells, [Job(sharding=2), Job(sharding=3, strategy="v2"), Job()])
    assert adapter in refusal(tmp_path / "source", tmp_path / "out", "--tp", 2)
