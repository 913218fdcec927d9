"""The real PyTorch, DeepSpeed and Megatron resume from our output.

Each script checks what it loaded, bit for bit, and then that its next step equals plain AdamW's.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from support import DATA, hub, logical, samples, slow
from support.job import Job
from support.program import convert, report, reshard
from support.torch_files import config_of, expected_of

HERE = Path(__file__).parent
SCRIPTS = {
    "dcp": "torch_dcp.py",
    "deepspeed": "deepspeed_zero.py",
    "megatron": "megatron_training.py",
}
OVERRIDE = "--flags=--override-opt-param-scheduler"
ROUND_ROBIN = ["--zero", '{"round_robin_gradients": true}']
ALIGNED = ["--zero", '{"parameter_alignment": true}']
BF16_OPTIMIZER = ["--engine", '{"data_types": {"grad_accum_dtype": "fp32"}}']
FROZEN = ["--freeze", r"layers\.0\.(mlp\.up_proj|input_layernorm)"]


def case(source, flags, topology, *options, marks=slow):
    name = f"{source} to {flags.split()[0]} {topology}"
    return pytest.param(source, flags, topology, options, id=name, marks=marks)


CASES = [
    case("deepspeed/zero3-dp4", "deepspeed --sharding 2 --strategy stage2", "zero2-dp2", marks=()),
    case("deepspeed/zero2-dp3-round-robin", "dcp --sharding 3", "dp2", marks=()),
    case("megatron/tp2-dp2-buckets", "megatron --tp 1 --pp 2", "tp1-pp2", marks=()),
    case("megatron/tp2-pp2-legacy", "deepspeed --sharding 2 --strategy stage3", "zero3-dp2"),
    case("megatron/tp2-dp2-buckets-v0.16", "dcp", "dp2"),
    case("deepspeed/zero3-dp4", "megatron --tp 2", "tp2", OVERRIDE, marks=()),
    case("dcp/dp3", "megatron", "dp2", OVERRIDE),
    case("dcp/dp3", "deepspeed --sharding 2", "zero3-dp2"),
    case("dcp/dp2", "deepspeed --sharding 3 --strategy v1 --dtype bf16", "zero1-dp3"),
    case(
        "dcp/dp2",
        "dcp --sharding 1 --roots app.model,app.optim",
        "dp3",
        "--roots",
        "app.model,app.optim",
    ),
    case("dcp/tied-frozen/dp2", "deepspeed --sharding 3 --dtype bf16", "zero3-dp3", *FROZEN),
    case("deepspeed/tied-frozen/zero3-dp4", "dcp", "dp2", *FROZEN),
    case(
        "deepspeed/tied-frozen/zero3-dp4",
        "deepspeed --sharding 1 --strategy stage2",
        "zero2-dp1",
        *FROZEN,
    ),
    case("deepspeed/zero2-dp3-round-robin", "deepspeed --sharding 2", "zero2-dp2", *ROUND_ROBIN),
    case("deepspeed/zero2-dp2-aligned", "deepspeed --sharding 3", "zero2-dp3", *ALIGNED),
    case(
        "deepspeed/zero3-dp4", "deepspeed --sharding 2 --strategy v1", "zero1-dp2", *BF16_OPTIMIZER
    ),
    case(
        "deepspeed/zero3-dp3-subgroups",
        "deepspeed --sharding 1",
        "zero3-dp1",
        "--zero",
        '{"sub_group_size": 500}',
    ),
]


def resume(python, name, topology, checkpoint, *options):
    """Gives the checkpoint that the framework saves one step later."""
    out = checkpoint.parent / "resumed"
    said = python("torch", HERE / SCRIPTS[name], "resume", topology, checkpoint, out, *options)
    assert "loaded state against --expect" in said
    return out


@pytest.mark.parametrize(("source", "flags", "topology", "options"), CASES)
def test_resumes(python, tmp_path, source, flags, topology, options):
    ours = convert(DATA / source, tmp_path / "ours", *config_of(source), "--to", *flags.split())
    checks = [*config_of(source), "--expect", expected_of(source)]
    saved = resume(python, flags.split()[0], topology, ours, *checks, *options)
    assert report("inspect", saved)["run"]["step"] == 4


@slow
def test_from_paddlenlp_to_deepspeed_and_back(python, paddlenlp, tmp_path):
    source = samples.FOLDER / "llama/tp2-pp2-sharding2-v2"
    sizes = json.loads((source / "config.json").read_text()) | {"head_dim": 6}
    config = ["--config", tmp_path / "config.json"]
    config[1].write_text(json.dumps(sizes))
    config += ["--beta2", 0.999]
    job = tmp_path / "job"
    python("torch", HERE / "deepspeed_zero.py", "save", "zero2-dp2", job, *config, "--steps", 1)
    state = {k: a for k, a in logical.expected("llama").items() if not k.endswith("_pow")}
    expected = hub.store(tmp_path / "expected.safetensors", hub.from_arrays(state), {"step": "2"})
    ours = convert(source, tmp_path / "ours", "--like", job)
    checks = ["--expect", expected, "--lr", 0.0098]  # where its schedule had got to
    checks += ["--weight-decay", 0]  # Paddle's, and not that of the reference
    saved = resume(python, "deepspeed", "zero2-dp2", ours, *config, *checks)

    paddle = Job(tp=2)
    back = convert(saved, tmp_path / "back", "--config", source / "config.json", *paddle.flags())
    paddlenlp(paddle, "resume", back, out=tmp_path / "last")
    before = logical.read(convert(saved, tmp_path / "before.safetensors"))
    after = logical.read(convert(tmp_path / "last", tmp_path / "after.safetensors"))
    for name in (key for key in before if "/" not in key):
        # That script's gradient is the weight, and its AdamW has Paddle's default betas.
        gradient = (before[name].astype("<u4") << 16).view("<f4").astype(float)
        first = 0.9 * before[name + "/moment1"] + 0.1 * gradient
        second = 0.999 * before[name + "/moment2"] + 0.001 * gradient**2
        np.testing.assert_allclose(after[name + "/moment1"], first, rtol=1e-4, atol=1e-7)
        np.testing.assert_allclose(after[name + "/moment2"], second, rtol=1e-4)
        update = first / (1 - 0.9**4) / (np.sqrt(second / (1 - 0.999**4)) + 1e-8)
        change = before[name + "/master"] - after[name + "/master"]
        np.testing.assert_allclose(change, 0.0098 * update, rtol=1e-3, atol=1e-6)


@slow
def test_transformers_loads_each_export(python, tmp_path):
    sources = ["dcp/dp3", "deepspeed/zero3-dp4", "megatron/tp2-dp2-buckets"]
    for source in sources:
        config = [] if "megatron" in source else config_of(source)
        convert(DATA / source, tmp_path / source, "--to", "hf", "--dtype", "bf16", *config)
    folders = [tmp_path / source for source in sources]
    python("torch", HERE / "torch_load.py", "exports", expected_of(sources[1]), *folders)


@slow
def test_zero_to_fp32_reads_our_files(python, tmp_path):
    source = "deepspeed/tied-frozen/zero2-dp2"
    folders = [
        convert(DATA / source, tmp_path / stage, "--sharding", 3, "--strategy", stage)
        for stage in ("stage2", "stage3")
    ]
    python("torch", HERE / "torch_load.py", "masters", expected_of(source), *folders)


@slow
def test_our_files_load_with_weights_only(python, tmp_path):
    """DeepSpeed's own optimizer files name its classes, so they do not load that way either."""
    for name in SCRIPTS:
        convert(DATA / "deepspeed/zero2-dp2", tmp_path / name, "--to", name, *config_of("dcp/dp2"))
    python("torch", HERE / "torch_load.py", "restricted", tmp_path)


@slow
@pytest.mark.parametrize("name", ["deepspeed", "dcp"])
def test_pytorch_loads_past_4_gib(python, tmp_path, name):
    """One tensor is larger than 4 GiB, and the others lie beyond it. Writes 9 GiB."""
    config = json.loads(config_of("dcp/dp2")[1].read_text())
    config |= {"vocab_size": 2**26, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--weights-only", "--dtype", "fp32"]
    reshard("synth", tmp_path / "config.json", tmp_path / "expected.safetensors", *flags)
    ours = convert(tmp_path / "expected.safetensors", tmp_path / "ours", "--to", name)
    python("torch", HERE / "torch_load.py", name, ours, tmp_path / "expected.safetensors")
    (ours / "reshard.json").unlink()  # so that we check the zip's own CRCs
    reshard("diff", ours, tmp_path / "expected.safetensors")
