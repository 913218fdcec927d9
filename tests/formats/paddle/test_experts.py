"""Expert parallelism in the hybrid format."""

import itertools

import pytest

from support import logical, mixtral, paddle_model, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint, editing
from support.program import convert, refusal, report, reshard

JOBS = samples.EXPERT_JOBS
TWELVE = Job(model="mixtral", layers=2, hidden=8, ffn=6, vocab=10, experts=12)
V2 = {"sharding": 2, "strategy": "v2"}


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(JOBS, 2)))
def test_samples_convert_to_each_other(source, target, tmp_path):
    out = convert(samples.FOLDER / source, tmp_path / "out", *JOBS[target].flags())
    assert_same_checkpoint(out, samples.FOLDER / target)


@pytest.mark.parametrize("sample", JOBS)
def test_our_model_of_paddle_gives_the_samples(sample, tmp_path):
    parameters = paddle_model.read_single(samples.FOLDER / "mixtral/single")
    built = mixtral.write(tmp_path / "built", JOBS[sample], parameters)
    assert_same_checkpoint(built, samples.FOLDER / sample)


@pytest.mark.parametrize(
    ("others", "local"),
    [
        ({}, False),
        ({}, True),
        ({"tp": 2}, False),
        ({"pp": 2}, True),
        ({"sharding": 2}, True),
        (V2 | {"plain": True}, True),
        (V2 | {"tp": 2, "pp": 2}, False),
    ],
    ids=str,
)
def test_experts_keep_their_identity(others, local, tmp_path):
    source = mixtral.write(tmp_path / "source", TWELVE.but(ep=2), local=local)
    for number, job in enumerate([TWELVE.but(ep=4, **others), TWELVE, TWELVE.but(ep=3, **others)]):
        source = convert(source, tmp_path / f"out{number}", *job.flags())
        expected = mixtral.write(tmp_path / f"expected{number}", job, local=local)
        assert_same_checkpoint(source, expected)
        reshard("diff", expected, tmp_path / "source")


def test_logical_numbers_are_global_and_the_router_stays_fp32(tmp_path):
    source = mixtral.write(tmp_path / "source", TWELVE.but(ep=4, **V2), local=True)
    state = logical.read(convert(source, tmp_path / "out.safetensors"))
    for parameter in mixtral.coded_parameters(TWELVE):
        name = parameter.name.replace("mixtral.", "model.")
        if "moe" in name:
            assert state[name].dtype == parameter.weight.dtype
            assert (parameter.weight == state[name].T).all()
            assert (parameter.state["moment2_0"] == state[f"{name}/moment2"].T).all()


def test_numbering_that_no_file_shows_is_global_and_reported(tmp_path):
    source = mixtral.write(tmp_path / "source", TWELVE.but(ep=2, **V2), local=True)
    job = TWELVE.but(ep=2)
    notes = report("convert", source, tmp_path / "out", *job.flags())["notes"]
    assert any("globally" in note for note in notes)
    assert_same_checkpoint(tmp_path / "out", mixtral.write(tmp_path / "global", job))
    local = mixtral.write(tmp_path / "local", job, local=True)
    assert_same_checkpoint(convert(source, tmp_path / "like", "--like", local), local)


def test_sharding_changes_without_a_family(tmp_path):
    jobs = TWELVE.but(ep=2, sharding=2), TWELVE.but(ep=2, sharding=3, strategy="v2")
    source, expected = (mixtral.write(tmp_path / job.strategy, job) for job in jobs)
    for folder in source, expected:
        with editing(folder / "config.json") as config:
            config["model_type"] = "unknown"
    assert_same_checkpoint(convert(source, tmp_path / "out", *jobs[1].sharding_flags()), expected)


def test_dense_replicas_are_compared(tmp_path):
    source = samples.copy("mixtral/ep2", tmp_path / "source")
    with editing(source / "model_state.moe01.pdparams") as weights:
        weights["mixtral.layers.0.block_sparse_moe.gate.weight"][1, 2] += 1
    message = refusal(source, tmp_path / "out", "--ep", 1)
    assert "gate.weight" in message
    assert "model_state.moe01.pdparams" in message


@pytest.mark.parametrize(
    ("copied", "replaced"),
    [("model_state.moe02", "model_state.moe01"), ("model_state.moe00", "model_state.moe03")],
)
def test_file_of_another_expert_rank(copied, replaced, tmp_path):
    source = mixtral.write(tmp_path / "source", TWELVE.but(ep=4))
    (source / f"{replaced}.pdparams").write_bytes((source / f"{copied}.pdparams").read_bytes())
    assert replaced in refusal(source, tmp_path / "out", "--ep", 2)


def test_last_expert_rank_is_missing(tmp_path):
    source = samples.copy("mixtral/ep2", tmp_path / "source")
    for file in source.glob("*.moe01.*"):
        file.unlink()
    assert "moe01" in refusal(source, tmp_path / "out", "--ep", 1)
    (source / "training_args.bin").unlink()
    assert "experts.2" in refusal(source, tmp_path / "out", "--ep", 1)


def test_single_rank_that_names_its_experts(tmp_path):
    source = samples.copy("mixtral/single", tmp_path / "source")
    for name in "model_state.pdparams", "optimizer.pdopt":
        (source / name).rename(source / name.replace(".", ".moe00."))
    out = convert(source, tmp_path / "out", "--ep", 2)
    assert_same_checkpoint(out, samples.FOLDER / "mixtral/ep2")


def test_degree_must_divide_the_experts(tmp_path):
    message = refusal(samples.FOLDER / "mixtral/ep2", tmp_path / "out", "--ep", 3)
    assert "ep can be 1, 2, 4" in message
