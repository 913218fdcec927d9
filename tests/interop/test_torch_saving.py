"""Real PyTorch jobs call reshard.torch.save. The judges are stock dcp.load and get_state_dict."""

import json
import subprocess

import pytest

from support import DATA, s3, slow
from support.installation import needs_plain_build
from support.program import report

pytestmark = needs_plain_build

LLAMA = DATA / "deepspeed/config.json"
TIED = DATA / "deepspeed/tied-frozen/config.json"


@pytest.fixture
def job(torch_saving, tmp_path):
    def run(name, ranks, **arguments):
        return torch_saving("run", job=name, ranks=ranks, folder=tmp_path, **arguments)

    return run


@pytest.mark.parametrize(
    ("config", "saver", "loader"),
    [
        (TIED, (3, "fsdp"), (2, "tp")),
        (LLAMA, (4, "fsdp tp"), (3, "fsdp")),
        pytest.param(LLAMA, (2, "ddp"), (1, "fsdp"), marks=slow),
        pytest.param(TIED, (0, ""), (4, "fsdp"), marks=slow),
        pytest.param(LLAMA, (1, "fsdp"), (2, "ddp"), marks=slow),
        pytest.param(LLAMA, (2, "tp"), (4, "fsdp tp"), marks=slow),
        pytest.param(TIED, (4, "hsdp wrapped"), (0, ""), marks=slow),
    ],
)
def test_other_ranks_load_the_state_as_it_was_when_save_returned(
    job, tmp_path, config, saver, loader
):
    notes = job("save_llama", saver[0], config=config, way=saver[1])
    assert "from a copy" not in str(notes), "every rank writes its own file"
    job("load_llama", loader[0], config=config, way=loader[1])
    assert job("load_otherwise", 0) == [["LlamaForCausalLM"]]
    sizes = [path.stat().st_size for path in (tmp_path / "saved").glob("*.distcp")]
    assert len(sizes) == max(saver[0], 1)
    assert min(sizes) > max(sizes) / 4, "replicas are spread"


def test_every_optimizer_is_saved(job, tmp_path):
    for failures in job("save_optimizers", 3):
        assert not any(failures)
    job("load_optimizers", 2)


def test_odd_tensors_and_other_state_are_saved(job):
    job("save_odd", 3)
    job("load_odd", 0)


def test_a_step_that_is_not_the_optimizers_count_is_kept_beside_it(job):
    later = dict.fromkeys(("later", "native", "again"), 2000)
    assert job("save_steps", 0) == [later | {"unsaid": 2, "weights": 5}]


def test_an_adam_that_has_not_stepped_is_saved_as_zeros(job):
    job("save_before_a_step", 2)


def test_the_stages_of_a_pipeline_are_joined(job):
    job("save_stages", 2)


@slow
def test_a_model_with_adapters_is_saved(job):
    job("save_adapters", 2, config=LLAMA)


def test_a_failure_reaches_every_ranks_future(job, tmp_path):
    expected = {
        "exists": "--force",
        "no folder": "file",
        "placement": "has the placement Partial",
        "shape": "on rank 2",
        "step": "rank 2: its model, topology or step",
        "path": "Error: ",
        "meta": "is on the meta device",
        "no replicas": "ranks 0 and 2 have different values for 'weight'",
        "option": "threads",
        "full": "File too large",
    }
    for outcomes in job("fail", 3):
        for case, message in outcomes.items():
            assert expected[case] in message if case in expected else message is None, case
    assert {path.name for path in tmp_path.iterdir()} - {"b.partial"} == {"file", "kept", "last"}


def test_a_rank_that_saves_alone_says_that_it_waits(job, tmp_path):
    assert job("come_late", 2) == [None, None]
    assert "all 2 ranks of the group must call" in (tmp_path / "log").read_text()


def test_a_save_outlives_the_jobs_process_group(job, tmp_path):
    with pytest.raises(AssertionError, match=r"0\.json"):  # the ranks left without a result
        job("leave_early", 2)
    assert [json.loads(path.read_text()) for path in tmp_path.glob("outcome*")] == [None, None]
    assert report("verify", tmp_path / "second")["ok"]


@slow
def test_a_script_that_ends_finishes_its_save_and_shows_a_failure(python_of, site, tmp_path):
    script = (
        "import torch, reshard.torch\n"
        "for path in ('saved', 'saved', 'last'):\n"
        "    reshard.torch.save(path, torch.nn.Linear(4096, 4096))\n"
    )
    result = subprocess.run(
        [python_of("torch"), "-c", script],
        env={"PYTHONPATH": site},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"saving {tmp_path}/saved failed" in result.stderr
    assert report("verify", tmp_path / "last")["ok"]


@slow
def test_a_save_goes_to_a_bucket(job, bucket, tmp_path):
    environment = s3.environment(bucket.proxy.url)
    for refused, again in job("save_to_bucket", 2, url=bucket / "saved", environment=environment):
        assert "not that of rank 0" in refused
        assert "--force" in again
    assert not bucket.open_uploads()
    bucket.download("saved", tmp_path / "saved")
    job("load_downloaded", 1)


@slow
def test_memory_and_descriptors_stay_flat(job):
    """Each save has 6 MiB on each rank."""
    for grown_bytes, grown_files in job("save_often", 2):
        assert grown_bytes < 6 * 2**20
        assert grown_files == 0
