"""Real PyTorch jobs load checkpoints in place. The judges are the samples' expected states, plain
optimizers in one process, and the jobs that saved."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from support import DATA, hub, logical, samples, slow, tool_saves
from support.installation import needs_plain_build
from support.program import convert

pytestmark = needs_plain_build

TORCH_RECIPE = {"step": 3, "decay": 0.1, "adam": {"lr": 0.01, "betas": [0.9, 0.95]}}
PADDLE_RECIPE = {"step": 2, "decay": 0.0, "adam": {"lr": 0.01}}
# One of each kind of layout, for the default run.
FEW = (
    "zero3-dp3-subgroups",
    "tied-frozen/zero2-dp2",
    "megatron/tp2-dp2-buckets",
    "llama-fused/tp2",
    "paddle-flex/llama/tp2-sharding2-v2",
    "trainer-plain/checkpoint-3",
)


@pytest.fixture(scope="module")
def job(torch_loading):
    return lambda name, ranks, **arguments: torch_loading("run", job=name, ranks=ranks, **arguments)


def torch_samples():
    for pattern in ("deepspeed/[zu]*", "deepspeed/tied-frozen/zero*", "megatron/tp*"):
        for path in sorted(DATA.glob(pattern)):
            expected = path.with_name("expected.safetensors")
            yield path, path.with_name("config.json"), expected, TORCH_RECIPE


def write_state(state, path):
    bf16 = {key: a.view(ml_dtypes.bfloat16) for key, a in state.items() if a.itemsize == 2}
    save_file({key: np.ascontiguousarray(a) for key, a in (state | bf16).items()}, path)
    return path


def paddle_samples(folder):
    for name in filter(lambda name: name.startswith("llama"), samples.JOBS):
        family = samples.family(name)
        expected = write_state(logical.expected(family), folder / f"{family}.safetensors")
        config = samples.FOLDER / family / "single/config.json"
        rate = 0.01 * (100 - 2) / 100  # on a linear schedule
        yield samples.FOLDER / name, config, expected, PADDLE_RECIPE | {"adam": {"lr": rate}}
    for pattern in (
        "paddle-flex/llama/*p2*",
        "paddle-unified/llama/*2*",
        "paddle-unified/qwen2/*2*",
    ):
        for path in sorted(DATA.glob(pattern)):
            stored = logical.read(path.with_name("expected.safetensors"))
            state = {key: array.T if "_proj" in key else array for key, array in stored.items()}
            expected = write_state(state, folder / f"formers-{path.parent.name}.safetensors")
            config = path / "config.json" if "unified" in pattern else path.with_name("config.json")
            yield path, config, expected, PADDLE_RECIPE


def trainer_samples(folder):
    """Their whole states are checked against the hashes that the live jobs took."""
    for name in filter(lambda name: name.startswith("trainer"), tool_saves.SAVES):
        path = tool_saves.SAVES[name]
        expected = tool_saves.whole_state(path, name, folder / f"{name}.safetensors")
        recipe = {"step": 3, "decay": 0.1, "adam": {"lr": tool_saves.expected(name)["next_lr"]}}
        yield path, path.with_name("config.json"), expected, recipe


@pytest.fixture(scope="module")
def every_sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    found = [*torch_samples(), *paddle_samples(folder), *trainer_samples(folder)]
    return [
        {"path": path, "config": config, "expected": expected} | recipe
        for path, config, expected, recipe in found
    ]


def chosen(every_sample, endings):
    found = [sample for sample in every_sample if str(sample["path"]).endswith(endings)]
    assert len(found) == len(endings)
    return found


@pytest.mark.parametrize(("ranks", "way"), [(3, "fsdp"), (4, "fsdp tp")])
def test_next_step_is_plain_adamws(job, every_sample, ranks, way):
    assert job("resume", ranks, samples=chosen(every_sample, FEW), way=way) == [len(FEW)] * ranks


@slow
@pytest.mark.parametrize(
    ("ranks", "way"),
    [*((ranks, way) for way in ("fsdp", "tp") for ranks in (1, 2, 3, 4)), (4, "fsdp tp")],
)
def test_next_step_is_plain_adamws_for_every_sample(job, every_sample, ranks, way):
    assert len(every_sample) > 50
    assert job("resume", ranks, samples=every_sample, way=way) == [len(every_sample)] * ranks


@pytest.mark.parametrize(
    ("ranks", "way"),
    [
        (0, "ungrouped"),
        (2, "ddp wrapped"),
        (2, "fsdp wrapped device"),
        (3, "tp"),
        (2, "fsdp reader"),
        pytest.param(2, "tp reader flat", marks=slow),
        pytest.param(4, "hsdp", marks=slow),
    ],
)
def test_other_kinds_of_job(job, every_sample, ranks, way):
    few = chosen(every_sample, ("deepspeed/zero2-dp4", "llama-tied/pp2-sharding2-v1"))
    assert set(job("resume", ranks, samples=few, way=way)) == {2}


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name in ("mixtral", "gpt2") else slow) for name in hub.CONFIGS],
)
def test_published_folder_fills_the_live_model(job, tmp_path, family):
    job("publish", 0, config=hub.CONFIGS[family], folder=tmp_path)
    shapes, _ = job("load_published", 2, folder=tmp_path)
    if family == "mixtral":
        assert len(shapes["model.layers.0.mlp.experts.gate_up_proj"]) == 3


@pytest.mark.parametrize("variant", ["plain", "zero3"])
def test_adapters_leave_their_base_model_alone(job, variant):
    assert job("resume_adapters", 0, folder=DATA / "peft" / variant)[0] > 0


def test_every_optimizer_goes_on_as_the_job_that_saved_it(job, tmp_path):
    assert "adafactor" in job("resume_optimizers", 3, folder=tmp_path)[0]


def test_strided_shards_and_odd_tensors(job, tmp_path):
    job("load_odd_layouts", 3, folder=tmp_path)


def test_what_does_not_fit_is_refused_on_every_rank(job, tmp_path):
    expected = {
        "missing": "the checkpoint lacks 'extra.weight', 'extra.bias'",
        "left over": "no place for 'pair.",
        "shape": "'embed.weight' has the shape [11, 6], but [11, 7] in the checkpoint",
        "on one rank": "'embed.weight' has the shape [11, 6]",
        "path on one rank": "absent does not exist",
        "two checkpoints": "is not the checkpoint that rank 0 has opened",
        "frozen": "no place for the moment1 of 'embed.weight'",
        "no optimizer": "has no optimizer state",
        "algorithm": "with radam, but",
        "tied": "the model ties 'head.weight' to 'embed.weight'",
        "untrained": "the job trains 'embed.weight', 'module.weight', 'module.bias', 'idle.",
        "state dict": "give a torch.nn.Module",
        "option": "did you mean 'dialect'?",
        "meta": "is on the meta device",
        "reader": "has nothing for 'x'",
    }
    for messages in job("refuse", 2, folder=tmp_path):
        assert messages.pop("fits") is None
        assert messages.pop("dropped") is None
        assert messages.keys() == expected.keys()
        for case, words in expected.items():
            assert words in (messages[case] or ""), (case, messages[case])
            assert "UsageError" in messages[case]


def test_groups_are_not_divided_under_a_scheduler(job):
    folder = DATA / "deepspeed"
    ((message, groups),) = job(
        "divide_groups", 0, path=folder / "zero2-dp2", config=folder / "config.json"
    )
    assert "weight_decay=0.1 for 'model.embed_tokens.weight' and 0.0 for" in message
    assert groups == [[0.01, 0.5]]


def test_an_optimizer_that_counts_in_its_groups_gets_the_count(job, tmp_path):
    assert job("count_in_groups", 0, folder=tmp_path) == [[3] * 12]


def test_numbered_state_is_refused_if_the_job_has_another_order(job, tmp_path):
    (message,) = job("number_in_another_order", 0, folder=tmp_path)
    assert "has '1.weight' where the model's order has '0.weight'" in message


def test_drop_leaves_alone_what_does_not_fit(job, tmp_path):
    job("fine_tune", 0, folder=tmp_path)


def test_a_job_loads_whatever_it_has_saved(job, tmp_path):
    assert job("load_own_saves", 0, folder=tmp_path, config=DATA / "deepspeed/config.json") == [8]


def test_another_number_of_heads_is_refused(job, tmp_path):
    config = DATA / "huggingface/llama/config.json"
    (message,) = job("load_into_other_heads", 0, folder=tmp_path, config=config)
    assert message.startswith("UsageError: the model's config contradicts")
    assert "num_attention_heads is 2, but the checkpoint was saved with 4" in message


def test_a_scheduler_can_resume_after_the_load(job, tmp_path):
    ((resumed, expected),) = job("resume_schedule", 0, folder=tmp_path)
    assert resumed == expected


def test_the_reader_gives_each_key_its_own_entry(job, tmp_path):
    job("read_other_entries", 0, folder=tmp_path)


def test_rounded_state_and_arbitrary_buffers_are_warned_of(job):
    folder = DATA / "deepspeed"
    ((exact, (rounded,), (emptied,)),) = job(
        "warn", 0, path=folder / "zero2-dp2", config=folder / "config.json"
    )
    assert exact == []
    assert "so they were rounded" in rounded
    assert "the frequencies of 'model.rotary_emb'" in emptied


def test_adam_takes_over_the_decay_of_adamw(job):
    path = samples.FOLDER / "llama/single"
    assert job("decay_of_adam", 0, path=path, config=path / "config.json") == [[True]]


def test_wrappers_that_hide_state_are_refused(job, tmp_path):
    for outcomes in job("refuse_wrappers", 2, folder=tmp_path):
        assert len(outcomes) == 3
        for name, messages in outcomes.items():
            assert all(text.startswith(f"UnsupportedError: {name} keeps") for text in messages)
    assert not (tmp_path / "refused").exists()


@pytest.fixture(scope="module")
def large(job, tmp_path_factory):
    """DCP's one zip entry, and reshard's blocks: each whole, and with a flipped bit."""
    folder = tmp_path_factory.mktemp("large")
    job("save_large", 0, folder=folder / "dcp")
    convert(folder / "dcp", folder / "native", "--to", "native")
    paths = []
    for name in ("dcp", "native"):
        paths += [folder / name, shutil.copytree(folder / name, folder / f"flipped-{name}")]
        file = max(paths[-1].iterdir(), key=lambda path: path.stat().st_size)
        content = bytearray(file.read_bytes())
        content[len(content) * 5 // 12] ^= 1
        file.write_bytes(content)
    return paths


@pytest.mark.parametrize(("ranks", "way"), [(2, "rows"), (3, "columns"), (4, "replicas")])
def test_ranks_check_together_what_none_reads_whole(job, large, ranks, way):
    for outcomes in job("load_large", ranks, paths=large, way=way):
        for message, ratio in outcomes[0::2]:
            assert message is None
            assert 1 <= ratio < 1.05
        for message, _ in outcomes[1::2]:
            assert message.startswith("CorruptError")
            assert "do not match their checksum" in message
