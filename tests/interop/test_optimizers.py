"""PyTorch and DeepSpeed go on from our output with Muon, SGD and Adafactor, on other ranks."""

from pathlib import Path

from support.program import convert

SCRIPT = Path(__file__).with_name("torch_optimizers.py")
# By the job that saved and the job that resumes.
CHANGES = {
    "muon:muon": "--to dcp",
    "muon-apart:muon-apart": "--to dcp",
    "muon-apart:muon": "--like {}/muon",
    "muon:muon-apart": "--like {}/muon-apart",
    "sgd:sgd": "--to dcp",
    "adafactor:adafactor": "--like {}/adafactor",
    "missed-steps:missed-steps": "--like {}/missed-steps",
    "zero1-muon:zero2-muon": "--to deepspeed --strategy stage2",
    "zero2-muon:zero2-muon": "--to deepspeed",
    "zero2-muon-offload:zero2-muon-offload": "--to deepspeed",
    "zero2-muon:zero2-muon-offload": "--like {}/zero2-muon-offload",
    "zero3-muon:zero3-muon": "--to deepspeed",
    "zero3-muon:zero2-muon": "--to deepspeed --strategy stage2",
    "zero2-muon:zero3-muon": "--like {}/zero3-muon",
    "muon:zero2-muon": "--to deepspeed --strategy stage2",
    "muon:zero3-muon": "--like {}/zero3-muon",
    "zero2-muon:muon": "--to dcp",
    "sgd:zero2-sgd": "--to deepspeed --strategy stage2",
    "zero2-sgd:sgd": "--to dcp",
}


def test_each_job_takes_the_same_next_step(python, tmp_path):
    python("torch", SCRIPT, "save", 2, tmp_path)
    for pair, flags in CHANGES.items():
        archive = convert(tmp_path / pair.split(":")[0], tmp_path / f"{pair}.h5")
        convert(archive, tmp_path / pair, "--sharding", 4, *flags.format(tmp_path).split())
    assert python("torch", SCRIPT, "resume", 4, tmp_path, *CHANGES).count("resumed ") == len(
        CHANGES
    )
