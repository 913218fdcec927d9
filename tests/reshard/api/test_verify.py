"""What verify finds, convert --verify, and checkpoints that lie in several folders."""

import shutil

import numpy as np
import pytest

from support import llama, samples
from support.job import Job
from support.paddle_files import assert_same_checkpoint, editing
from support.program import convert, fingerprint, refusal, report, reshard

pytestmark = pytest.mark.every_case


def faults(checkpoint):
    result = report("verify", checkpoint, status=1)
    assert not result["ok"]
    return result["faults"]


def assert_one_each(found, *expected):
    """Each of `expected` is the words of exactly one fault."""
    assert len(found) == len(expected), found
    for words in expected:
        assert sum(all(word in fault for word in words) for fault in found) == 1, (words, found)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_values_are_judged_but_still_converted(tmp_path, dtype):
    job = Job(dtype=dtype, sharding=2, strategy="v2", plain=True)
    parameters = llama.coded_parameters(job)
    embedding, q, k, v = parameters[:4]
    embedding.state["moment1_0"][3, :2] = [np.nan, -np.inf]
    q.state["moment2_0"][0, :3] = [-1e-30, -0.0, -1.0]
    k.weight.view("u2")[5, 5] ^= 4
    v.state["master"][1, 1] = np.inf
    v.weight.view("u2")[1, 1] = 0x7F80 if dtype == "bf16" else 0x7C00
    source = llama.write(tmp_path / "source", job, parameters)
    assert_one_each(
        faults(source),
        ("moment1", "embed_tokens", "2 value(s) are NaN", "optimizer.shard00.pdopt"),
        ("moment2", "layers.0.self_attn.q_proj", "2 value(s) are negative"),
        ("weight", "layers.0.self_attn.k_proj", "1 value(s)", "round", "model_state.pdparams"),
        ("weight of", "v_proj", "infinite"),
        ("master of", "v_proj", "infinite"),
    )
    target = Job(dtype=dtype, tp=2)
    out = convert(source, tmp_path / "out", *target.flags(), "--replicas", "first")
    assert_same_checkpoint(out, llama.write(tmp_path / "expected", target, parameters))


def test_every_missing_and_stale_file_is_listed(tmp_path):
    source = samples.copy("llama/pp4-sharding2-v2", tmp_path / "source")
    gone = ["optimizer.pp01_shard00.pdopt", "model_state.pp03_shard01.pdparams"]
    (source / gone[0]).rename(source / "optimizer.pp04_shard00.pdopt")
    (source / gone[1]).unlink()
    assert_one_each(faults(source), (gone[0],), (gone[1],), ("optimizer.pp04_shard00.pdopt",))


def test_every_file_from_another_step_is_listed(tmp_path):
    source = samples.copy("llama/pp4-sharding2-v2", tmp_path / "source")
    names = ["optimizer.pp01_shard00.pdopt", "optimizer.pp03_shard01.pdopt"]
    for name in names:
        with editing(source / name) as optimizer:
            optimizer["LR_Scheduler"]["last_epoch"] = 7
    assert_one_each(faults(source), *((name, "step 7") for name in names))


def test_every_differing_replica_is_listed(tmp_path):
    source = samples.copy("llama/tp2", tmp_path / "source")
    with editing(source / "optimizer.tp01.pdopt") as optimizer:
        for slot in "moment1", "moment2":
            optimizer[f"create_parameter_0.w_0_fp32_master_0_{slot}_0"][1][2] *= 2
    assert_one_each(faults(source), ("moment1", "optimizer.tp01"), ("moment2", "optimizer.tp01"))


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_checksums_are_checked_beside_a_missing_file(tmp_path):
    out = convert(samples.FOLDER / "llama/sharding4-v1", tmp_path / "out", "--to", "native")
    first, second, third, _ = sorted(out.glob("*.safetensors"))
    flip_last_byte(first)
    flip_last_byte(third)
    assert_one_each(faults(out), (first.name, "weight of 'llama."), (third.name, "checksum"))
    second.unlink()
    assert_one_each(faults(out), (first.name,), (second.name, "missing"), (third.name,))


@pytest.mark.parametrize(
    "flags",
    [
        ["--tp", 2, "--pp", 2],
        ["--to", "native", "--dtype", "fp32"],
        ["--to", "safetensors", "--dtype", "fp16"],
        ["--to", "hf"],
        ["--weights-only", "--dtype", "fp32"],
    ],
    ids=str,
)
@pytest.mark.parametrize("sample", ["llama/sharding2-v2", "llama-fp32/single", "gpt/tp2"])
def test_convert_reads_its_result_back(tmp_path, sample, flags):
    result = report("convert", samples.FOLDER / sample, tmp_path / "out", *flags, "--verify")
    assert any(fingerprint(tmp_path / "out") in note for note in result["notes"])


def test_convert_discards_a_result_with_another_fingerprint(tmp_path):
    """The sharded variant has no place for a weight that is not its rounded master."""
    source = samples.copy("llama/single", tmp_path / "source")
    with editing(source / "model_state.pdparams") as weights:
        weights["lm_head.weight"][0, 0] ^= 4
    flags = ["--sharding", 2, "--verify", "--replicas", "first"]
    assert "fingerprint" in refusal(source, tmp_path / "out", *flags)


@pytest.fixture
def nodes(tmp_path):
    """Each stage's files on a disk of its own, and the small files on both."""
    folders = [samples.copy("llama/pp2-sharding2-v1", tmp_path / f"node{i}") for i in range(2)]
    for stage, folder in enumerate(folders):
        for path in folder.glob(f"*pp0{1 - stage}*"):
            path.unlink()
    return folders


def test_several_folders_are_one_checkpoint(tmp_path, nodes):
    assert "pp01" in refusal(nodes[0], tmp_path / "out")
    reshard("convert", *nodes, tmp_path / "out", *Job(tp=2).flags())
    assert_same_checkpoint(tmp_path / "out", samples.FOLDER / "llama/tp2")
    assert report("verify", *nodes[::-1])["fingerprint"] == fingerprint(tmp_path / "out")
    assert "being read" in reshard("convert", *nodes, "--force", nodes[1], status=2).stderr


def test_folders_of_two_checkpoints_are_refused(tmp_path, nodes):
    name = "optimizer.pp00_shard01.pdopt"
    shutil.copy(nodes[0] / name, nodes[1])
    reshard("verify", *nodes)
    flip_last_byte(nodes[1] / name)
    assert f"node1/{name}" in reshard("convert", *nodes, tmp_path / "out", status=2).stderr


def test_folders_of_two_steps_are_refused(nodes):
    with editing(nodes[1] / "trainer_state.json") as state:
        state["global_step"] += 1
    assert "different steps" in reshard("inspect", *nodes, status=2).stderr
