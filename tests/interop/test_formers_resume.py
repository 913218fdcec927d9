"""The real Trainers resume from our unified and flex checkpoints, and PaddleNLP from our
conversion of theirs. Each next save must equal an unbroken run's, bit for bit."""

import itertools
import os
from pathlib import Path

import pytest

from support import logical, ports, slow, structured
from support.job import Job
from support.paddle_files import assert_same_checkpoint, assert_same_facts, load
from support.program import convert

ORACLE = Path(__file__).with_name("paddle_formers.py")
ENVIRONMENTS = {
    "paddlenlp": "paddle",
    "paddleformers": "paddleformers",
    "paddleformers-deprecated": "paddleformers",
    "paddleformers-0.4": "paddleformers-0.4",
}
SHARDED_IO = '{"save_to_hf":true,"save_sharded_model":true,"load_sharded_model":true}'

thorough = pytest.mark.skipif(
    "RESHARD_LARGE" not in os.environ,
    reason="takes a quarter of an hour, and PaddleFormers 0.4: set RESHARD_LARGE=1",
)


def more(*values):
    return pytest.param(*values, marks=thorough)


@pytest.fixture(scope="module")
def trainer(python):
    """Runs the oracle with the Trainer of a dialect, and gives the checkpoint that it saves."""

    def start(dialect, command, form, options, *paths):
        with ports.block() as port:
            words = ["--format", form, "--first-port", port, *options.split()]
            python(ENVIRONMENTS[dialect], ORACLE, command, *words, *paths)
        return paths[-1]

    return start


@pytest.fixture(scope="module")
def unbroken(paddlenlp, tmp_path_factory):
    """What PaddleNLP saves, by step. A sample would not do: last bits vary by processor."""
    folder = tmp_path_factory.mktemp("unbroken")
    jobs = {2: Job(tp=2, sharding=2, strategy="v2"), 3: Job(), 4: Job()}
    return {n: paddlenlp(j, "--steps", n, "save", out=folder / str(n)) for n, j in jobs.items()}


def topology_flags(options):
    """Those of the oracle's options that reshard has too."""
    words = options.split()
    pairs = [pair for pair in itertools.pairwise(words) if pair[0] in ("--tp", "--pp")]
    return ["--tp", 1, *itertools.chain(*pairs), *["--fuse", "qkv,ffn"] * ("--fuse" in words)]


def facts(checkpoint, exported):
    """Our reader is checked against the samples, and no writer of these formats takes part."""
    return logical.facts(logical.read(convert(checkpoint, exported)))


@pytest.mark.parametrize(
    ("dialect", "form", "options"),
    [
        ("paddleformers", "flex", "--pp 2"),
        ("paddlenlp", "unified", "--tp 2 --fuse"),
        more("paddleformers", "flex", "--tp 2 --sharding 2 --strategy v2"),
        more("paddleformers", "unified", "--sharding 2 --strategy v2"),
        more("paddleformers", "unified", ""),
        more("paddleformers-0.4", "unified", "--tp 2 --sharding 2 --strategy v2 --fuse"),
    ],
)
def test_run_passes_through_another_trainer(
    trainer, unbroken, paddlenlp, tmp_path, dialect, form, options
):
    job = Job()
    sizes = f"--decay --layers {job.layers} --hidden {job.hidden} --heads {job.heads}"
    sizes += f" --kv-heads {job.kv_heads} --ffn {job.ffn} --vocab {job.vocab}"
    flags = ["--to", f"paddle-{form}", "--dialect", dialect, *topology_flags(options)]
    ours = convert(unbroken[2], tmp_path / "ours", *flags)
    theirs = trainer(dialect, "resume", form, f"{sizes} {options}", ours, tmp_path / "theirs")
    (tmp_path / "config.json").write_bytes((unbroken[2] / "config.json").read_bytes())
    assert_same_facts(
        facts(theirs, tmp_path / "a.safetensors"), facts(unbroken[3], tmp_path / "b.safetensors")
    )

    back = convert(theirs, tmp_path / "back", *job.flags())
    resumed = paddlenlp(job, "resume", back, out=tmp_path / "resumed")
    assert_same_checkpoint(resumed, unbroken[4])


@pytest.mark.parametrize(
    ("dialect", "model", "saved", "resumed"),
    [
        ("paddleformers", "ernie-moe --shared-experts 1 --tie", "unified", "flex --tp 2"),
        more("paddleformers", "ernie-moe", "flex --tp 2", "flex --tp 4"),
        more("paddleformers", "ernie-moe", "flex --tp 2", "unified --sharding 2"),
        more("paddleformers", "ernie --tie", "flex --tp 2 --sharding 2 --strategy v2", "flex"),
        more("paddleformers", "llama --tie", "unified", "flex --tp 2 --pp 2"),
        more("paddleformers-deprecated", "qwen2", "unified", "flex --tp 2"),
        more("paddleformers-deprecated", "qwen3", "flex --tp 2", "unified"),
        more("paddleformers-0.4", "qwen2 --tie", "unified", "unified --tp 2 --pp 2"),
        more("paddleformers-0.4", "qwen3", "unified", "unified --tp 2"),
        more("paddleformers-0.4", "qwen3-moe", "unified", "unified --sharding 2"),
        more("paddleformers-0.4", "ernie-moe --shared-experts 1", "unified", "hybrid"),
        more("paddleformers-0.4", "ernie", "unified", "hybrid --tp 2"),
    ],
)
def test_trainer_resumes_on_another_topology(trainer, tmp_path, dialect, model, saved, resumed):
    def start(command, job, *paths):
        form, _, options = job.partition(" ")
        return trainer(dialect, command, form, f"--model {model} {options}", *paths)

    expected = tmp_path / "expected.safetensors"
    whole = start("save", f"unified --steps 3 --expected {expected}", tmp_path / "unbroken")
    (tmp_path / "config.json").write_bytes((whole / "config.json").read_bytes())
    source = start("save", saved, tmp_path / "source")
    form = "paddle" if "hybrid" in resumed else f"paddle-{resumed.split()[0]}"
    ours = convert(source, tmp_path / "ours", "--to", form, *topology_flags(resumed))
    theirs = start("resume", resumed, ours, tmp_path / "theirs")

    job = structured.SAMPLE_JOB.but(
        tie=load(whole / "config.json").get("tie_word_embeddings", True)
    )
    assert_same_facts(
        structured.exported_facts(convert(theirs, tmp_path / "theirs.safetensors")),
        structured.logical_facts(logical.read(expected), job),
    )


@slow
def test_average_of_the_weights_goes_on(trainer, tmp_path):
    def start(command, options, *paths):
        average = '--layers 1 --args {"zcc_save_ema_coef":0.9,"zcc_ema_interval":1}'
        return trainer("paddleformers", command, "flex", f"{average} {options}", *paths)

    def average(checkpoint):
        tensors = structured.read_distributed(checkpoint / "ema_state")
        return logical.facts({key: array for key, array, _ in tensors})

    source = start("save", "--sharding 2 --strategy v2", tmp_path / "source")
    ours = convert(source, tmp_path / "ours", "--sharding", 2, "--strategy", "v1")
    resumed = start("resume", "--sharding 2", ours, tmp_path / "resumed")
    unbroken = start("save", "--sharding 2 --steps 3", tmp_path / "unbroken")
    assert_same_facts(average(resumed), average(unbroken))


@pytest.mark.parametrize(
    ("dialect", "form", "arguments"),
    [
        more("paddlenlp", "unified", '{"unified_checkpoint_config":"skip_save_model_weight"}'),
        more("paddleformers", "hybrid", SHARDED_IO),
    ],
)
def test_variant_resumes_in_its_own_job(trainer, tmp_path, dialect, form, arguments):
    def start(command, options, *paths):
        options = f"--layers 1 --sharding 2 --args {arguments} {options}"
        return trainer(dialect, command, form, options, *paths)

    source = start("save", "", tmp_path / "source")
    ours = convert(source, tmp_path / "ours", "--strategy", "v2", "--sharding", 2)
    resumed = start("resume", "--strategy v2", ours, tmp_path / "resumed")
    unbroken = start("save", "--steps 3", tmp_path / "unbroken")
    assert_same_facts(
        facts(resumed, tmp_path / "a.safetensors"), facts(unbroken, tmp_path / "b.safetensors")
    )
