"""The trainer against transformers, PyTorch's AdamW, TensorBoard and PaddleNLP."""

import dataclasses
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.linalg import norm
from safetensors import safe_open

from support import samples
from support.hub import SMOL
from support.job import Job
from support.program import convert, fingerprint
from support.training import (
    FAMILIES,
    LARGE,
    TEXT,
    evaluate,
    large,
    refusal,
    state_of,
    train,
    write_config,
)

# Cached bytecode, threads that do not spin, and a malloc that keeps what is freed.
QUICKER = {
    "PYTHONDONTWRITEBYTECODE": "",
    "OMP_WAIT_POLICY": "passive",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "100000000000",
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
# PyTorch's grouped products need rows of whole 16 bytes.
MIXTRAL = {
    "intermediate_size": 44,
    "model_type": "mixtral",
    "num_local_experts": 4,
    "router_aux_loss_coef": 0.5,
}
VARIANTS = {
    "mixtral": MIXTRAL | {"output_router_logits": True},
    "top 3": MIXTRAL | {"num_experts_per_tok": 3},
    "biases": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 32},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "rms_norm_eps": 0.01},
    "mistral": {"model_type": "mistral", "head_dim": 10, "num_key_value_heads": 6},
    "llama3": {"head_dim": 16, "rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}},
    "yarn": FAMILIES["qwen3"] | {"rope_scaling": YARN_ROPE},
    "yarn unrounded": {
        "head_dim": 16,
        "rope_parameters": YARN_ROPE
        | {"truncate": False, "beta_fast": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5},
    },
    "dynamic": {"max_position_embeddings": 16, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "both rope keys": {
        "rope_theta": 77.0,
        "rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0},
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "no layer slides": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 8,
        "rope_theta": 100.0,
    },
    **FAMILIES,
    # A key's bias has a gradient only where RoPE turns, and Adam magnifies the noise elsewhere.
    "ernie biases": FAMILIES["ernie4_5"] | {"use_bias": True, "rope_theta": 100.0},
    "normalised": FAMILIES["qwen3_moe"]
    | {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2},
}
SCHEDULE = {"learning_rate": 0.01, "max_steps": 9, "warmup_ratio": 0.3, "decay_steps": 8}


@dataclasses.dataclass
class Training:
    folder: Path
    model: Path
    tokens: Path
    length: int = 37
    batch: int = 3
    steps: int = 10
    warmup: int = 2
    schedule: str = "cosine"
    lr: float = 3e-3
    decay: float = 0.1

    def job(self):
        self.folder.mkdir(exist_ok=True)
        (self.folder / "job.json").write_text(json.dumps(vars(self), default=str))
        return self.folder / "job.json"

    def run(self, name, *more):
        flags = (
            f"--seq-len {self.length} --global-batch {self.batch} --steps {self.steps} "
            f"--warmup-steps {self.warmup} --schedule {self.schedule} --lr {self.lr} "
            f"--weight-decay {self.decay} --no-shuffle --precision fp32"
        )
        return train(self.folder / name, "--model", self.model, "--data", self.tokens, flags, *more)

    @property
    def curve(self):
        return json.loads((self.folder / "curve.json").read_text())


@pytest.fixture(scope="module")
def oracle(python_of):
    def run(*arguments):
        script = Path(__file__).with_name("transformers_training.py")
        words = [str(word) for word in (python_of("torch"), script, *arguments)]
        environment = os.environ | QUICKER
        result = subprocess.run(words, capture_output=True, text=True, env=environment, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="module")
def paddles_rates(python_of):
    script = Path(__file__).with_name("paddle_rates.py")
    words = [python_of("paddleformers"), script, json.dumps(SCHEDULE | {"min_lr": 1e-3})]
    return json.loads(subprocess.check_output(words, text=True).splitlines()[-1])


@pytest.fixture(scope="module")
def variants(oracle, tmp_path_factory):
    trainings = {}
    for name, changes in VARIANTS.items():
        folder = tmp_path_factory.mktemp(name)
        (folder / "model").mkdir()
        write_config(folder / "model", **changes)
        np.frombuffer(TEXT.read_bytes(), "u1").astype("<u2").tofile(folder / "tokens.bin")
        schedule = "linear" if name == "linear" else "cosine"
        trainings[name] = Training(
            folder, folder / "model", folder / "tokens.bin", schedule=schedule
        )
    oracle("fresh", *(training.model for training in trainings.values()))
    oracle("train", *(training.job() for training in trainings.values()))
    return trainings


@pytest.fixture
def smol(oracle, tmp_path):
    model = oracle("fetch", SMOL, TEXT, tmp_path / "tokens.bin").strip()
    if not model:
        pytest.skip(f"the hub does not serve {SMOL}")
    yield Training(tmp_path, Path(model), tmp_path / "tokens.bin", length=48, batch=2, lr=1e-4)
    shutil.rmtree(tmp_path)  # gigabytes


@pytest.fixture
def untrained(variants, tmp_path):
    small = variants["llama3"]
    tokens = shutil.copy(small.tokens, tmp_path)
    return Training(tmp_path, small.model, Path(tokens), length=48, batch=2)


def opened(path):
    """Reads a tensor at a time. The native checkpoint of one rank is one file."""
    return safe_open(next(path.glob("*.safetensors")) if path.is_dir() else path, "np")


def assert_same_gradients(training, *flags):
    """With no memory and no clipping, the first moment is the gradient."""
    run = training.run(f"gradients{''.join(flags)}", "--stop-at 1 --beta1 0 --clip 0", *flags)
    whole = (
        convert(run.last, run.output / "whole.safetensors", "--to", "safetensors")
        if flags
        else run.last
    )
    state, expected = opened(whole), opened(training.folder / "gradients.safetensors")
    assert run.column("loss")[0] == pytest.approx(training.curve[0][0], rel=1e-5)
    errors = {}
    for name in (key for key in list(state.keys()) if "/" not in key):
        wanted = expected.get_tensor(name)
        size = max(norm(wanted), 1e-30)  # an expert may get no token
        errors[name] = norm(state.get_tensor(f"{name}/moment1") - wanted) / size
    print("largest relative error of a gradient:", max(errors.values()))
    assert set(errors) == set(expected.keys())
    assert {name: error for name, error in errors.items() if not error < 2e-4} == {}


def assert_same_steps(training):
    run = training.run("steps")
    print("loss, norm, lr:", abs(np.subtract(list(run.curve.values()), training.curve)).max(0))
    np.testing.assert_allclose(list(run.curve.values()), training.curve, rtol=1e-4, atol=1e-12)
    state, expected = opened(run.last), opened(training.folder / "weights.safetensors")
    errors = {
        name: norm(state.get_tensor(name) - expected.get_tensor(name)) / change
        for name, change in json.loads((training.folder / "changes.json").read_text()).items()
    }
    print("largest error of a tensor, as a share of its change:", max(errors.values()))
    assert {name: error for name, error in errors.items() if not error < 1e-3} == {}


@pytest.mark.parametrize("name", VARIANTS)
def test_small_models_train_as_in_pytorch(variants, name):
    assert_same_gradients(variants[name])
    assert_same_steps(variants[name])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mixtral", "--ep 2 --pp 2"),
        ("mixtral", "--exact"),
        ("biases", "--exact"),
        ("qwen3", "--tp 3"),
        ("qwen3_moe", "--exact --tp 2"),
        ("ernie biases", "--tp 2"),
    ],
)
def test_other_ways_to_compute_give_pytorchs_gradients(variants, name, flags):
    assert_same_gradients(variants[name], flags)


@pytest.mark.parametrize("name", VARIANTS)
def test_evaluation_gives_transformers_loss(variants, name):
    training = variants[name]
    result = evaluate(training.model, training.tokens, f"--seq-len {training.length}")
    expected = json.loads((training.folder / "evaluation.json").read_text())
    assert result == expected | {"loss": pytest.approx(expected["loss"], abs=1e-5)}


def test_smollm2_is_evaluated_as_by_transformers_and_shows_swapped_heads(oracle, smol):
    np.fromfile(smol.tokens, "<u2")[300:397].tofile(smol.tokens)
    oracle("evaluate", smol.job())
    expected = json.loads((smol.folder / "evaluation.json").read_text())
    result = evaluate(smol.model, smol.tokens, f"--seq-len {smol.length}")
    assert result == expected | {"loss": pytest.approx(expected["loss"], abs=1e-4)}

    swapped = shutil.copytree(smol.model, smol.folder / "swapped")
    with (swapped / "model.safetensors").open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        begin = 8 + size + header["model.layers.0.self_attn.v_proj.weight"]["data_offsets"][0]
        file.seek(begin)
        first, second = file.read(64 * 576 * 2), file.read(64 * 576 * 2)
        file.seek(begin)
        file.write(second + first)
    loss = evaluate(swapped, smol.tokens, f"--seq-len {smol.length}")["loss"]
    print("loss:", result["loss"], "transformers:", expected["loss"], "swapped:", loss)
    assert loss > result["loss"] + 0.1


@pytest.mark.skipif(not LARGE, reason="takes up to two minutes: set RESHARD_LARGE=1")
def test_smollm2_trains_as_in_pytorch(oracle, smol):
    oracle("train", smol.job())
    assert_same_gradients(smol)
    assert_same_steps(smol)


@pytest.mark.parametrize(("model", "lr"), [("smol", 5e-5), ("untrained", 3e-3)])
def test_transformers_measures_our_loss_after_a_bf16_fine_tune_at_tp_3(oracle, request, model, lr):
    training = request.getfixturevalue(model)
    np.fromfile(training.tokens, "<u2")[300:397].tofile(training.tokens)  # one batch
    flags = f"--precision bf16 --tp 3 --warmup-steps 0 --lr {lr} --stop-at 5 --save-every 4"
    run = training.run("run", flags)
    exported = convert(run.output / "checkpoint-4", training.folder / "exported", "--to", "hf")
    oracle("train", dataclasses.replace(training, model=exported, steps=1).job())
    losses = run.column("loss")
    print("our losses:", losses, "transformers:", training.curve[0][0])
    assert losses[4] == pytest.approx(training.curve[0][0], abs=0.01)
    assert losses[4] < losses[3] - 0.05, "the check could not tell one step from the next"


@pytest.mark.skipif(not LARGE, reason="takes a minute, and 6 GB: set RESHARD_LARGE=1")
def test_exact_mode_takes_smollm2_through_three_topologies(smol):
    flags = "--exact --precision bf16 --global-batch 4 --seq-len 32 --warmup-steps 0 --steps 3"
    alone = smol.run("alone", flags, "--dropout 0.1")
    expected = fingerprint(alone.last)
    shutil.rmtree(alone.last)
    first = smol.run("first", flags, "--dropout 0.1 --tp 3 --stop-at 2")
    topology = "--pp 2 --sharding 2 --strategy v2 --micro-batch 1"
    second = train(smol.folder / "second", "--resume", first.last, "--data", smol.tokens, topology)
    assert first.curve | second.curve == alone.curve
    assert fingerprint(second.last) == expected


def test_the_printed_command_tokenizes_text_for_smollm2(python_of, smol, tmp_path):
    text = shutil.copy(TEXT, tmp_path / "the text.txt")
    message = refusal(tmp_path / "run", "--model", smol.model, "--data", text, "--steps 1")
    command = message[message.index("python3 -c") :].replace("python3", str(python_of("torch")), 1)
    subprocess.run(command, shell=True, check=True, env=os.environ | QUICKER)
    assert Path(f"{text}.bin").read_bytes() == smol.tokens.read_bytes()


@pytest.mark.parametrize("name", ["linear", "cosine", "constant", "constant_with_warmup"])
def test_an_arguments_file_gives_paddleformers_rates(paddles_rates, tmp_path, name):
    arguments = SCHEDULE | {"lr_scheduler_type": name, "min_lr": 1e-3 * (name == "cosine")}
    (tmp_path / "args.json").write_text(json.dumps(arguments))
    model = ("--model", write_config(tmp_path), "--seq-len 8")
    run = train(tmp_path / "run", *model, "--args", tmp_path / "args.json")
    assert run.column("lr") == pytest.approx(paddles_rates[name])


def test_tensorboard_reads_one_curve_across_a_resume(oracle, tmp_path):
    flags = "--steps 6 --seq-len 16 --save-every 2 --lr 1e-3"
    run = train(tmp_path / "run", "--model", write_config(tmp_path), flags)
    run = train(run.output, "--resume", run.output / "checkpoint-2", "--lr 1e-2 --stop-at 5")
    scalars = json.loads(oracle("scalars", run.output / "tensorboard"))
    for key in ("loss", "grad_norm", "lr", "tokens_per_s"):
        np.testing.assert_allclose(scalars[key], list(enumerate(run.column(key), 1)), rtol=1e-6)


@pytest.mark.parametrize(
    "job",
    [
        Job(layers=6, tie=True, pp=3, vpp=2, sharding=2, strategy="v2", overlap=True),
        large(Job(layers=6, pp=3, vpp=2, sharding=2, strategy="v2")),
        large(Job(tp=2, sharding=2, strategy="v2")),
        Job(sharding=2, strategy="stage3"),
    ],
    ids=["overlapping pipeline", "pipeline", "v2", "stage3"],
)
def test_paddlenlp_resumes_our_save(paddlenlp, tmp_path, job):
    """The script's gradient is the weight, so its next moments show all that it loaded."""
    (np.arange(2000) * 7 % 42).astype("<u2").tofile(tmp_path / "tokens.bin")
    flags = (
        f"--tp {job.tp} --sharding {job.sharding} --strategy {job.strategy} --pp {job.pp} "
        f"--vpp {job.vpp} --overlap={int(job.overlap)} --save-format paddle"
    )
    config = json.loads((samples.FOLDER / "llama/single/config.json").read_text())
    config |= {"num_hidden_layers": job.layers, "tie_word_embeddings": job.tie}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = ("--model", tmp_path / "config.json", "--steps 3 --seq-len 16")
    run = train(tmp_path / "run", *model, "--lr 1e-2 --data", tmp_path / "tokens.bin", flags)
    resumed = paddlenlp(job, "resume", run.last, out=tmp_path / "checkpoint-4")

    assert json.loads((resumed / "trainer_state.json").read_text())["global_step"] == 4
    before, after = state_of(run.last), state_of(resumed)
    assert set(before) == set(after)
    for name in (key for key in before if "/" not in key):
        weight = (before[name].astype("<u4") << 16).view("<f4")
        for slot, beta, term in (("moment1", 0.9, weight), ("moment2", 0.999, weight**2)):
            expected = beta * before[f"{name}/{slot}"] + (1 - beta) * term
            np.testing.assert_allclose(after[f"{name}/{slot}"], expected, rtol=1e-4, atol=1e-8)
