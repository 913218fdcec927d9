"""Random models through chains of random topologies and formats.

Every value is a function of (tensor, slot, index), and every Paddle step is compared with files
that support/paddle_model.py lays out from those values, with no help from reshard.
RESHARD_SEEDS sets the number of chains.
"""

import os
import random

import pytest

from support import llama
from support.job import Job
from support.paddle_files import assert_same_checkpoint
from support.program import convert, fingerprint, reshard

SEEDS = range(int(os.environ.get("RESHARD_SEEDS", "12")))


def divisors(*numbers):
    return [d for d in range(1, min(numbers) + 1) if all(n % d == 0 for n in numbers)]


def random_model(draw):
    heads = draw.choice([1, 2, 4, 6, 12])
    return Job(
        layers=draw.randint(1, 9),
        hidden=heads * draw.choice([2, 3, 8, 19]),
        heads=heads,
        kv_heads=draw.choice(divisors(heads)),
        ffn=heads * draw.randint(1, 30),
        vocab=draw.choice([draw.randint(1, 300), heads * draw.randint(1, 40)]),
        tie=draw.random() < 0.4,
        dtype=draw.choice(["bf16", "bf16", "fp16", "fp32"]),
    )


def random_job(draw, model):
    tp = draw.choice(divisors(model.heads)[:4])
    pp = draw.choice([1, draw.randint(1, min(model.layers + 3, 5))])
    vpp = draw.choice(divisors(model.layers // pp)) if pp > 2 and model.layers % pp == 0 else 1
    strategies = ["v1", "v2"] + ["stage2"] * (pp == 1) + ["stage3"] * (pp * tp == 1)
    sharding = draw.choice([1, 2, 3, 7])
    strategy = draw.choice(strategies) if sharding > 1 else "v1"
    return model.but(
        tp=tp,
        pp=pp,
        vpp=vpp,
        sharding=sharding,
        strategy=strategy,
        plain=draw.random() < 0.3,
        buffer_mb=draw.choice([None, 1 / 4096, 1 / 64]),
        segment_size=draw.choice([None, 1, 200]),
        fuse_qkv=model.kv_heads % tp == 0 and draw.random() < 0.5,
        fuse_ffn=draw.random() < 0.5,
        sequence_parallel=tp > 1 and draw.random() < 0.3,
    )


def random_resources(draw):
    """So little memory that even these tensors are cut into several tiles."""
    return ["--memory", draw.choice(["64K", "200K", "256M"]), "--threads", draw.choice([1, 3])]


def random_detour(draw, model, source, target):
    if draw.random() < 0.5:
        return convert(source, target, "--to", "safetensors", *random_resources(draw))
    job = random_job(draw, model)
    return convert(source, target, *job.native_flags(), *random_resources(draw))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_chain(tmp_path, seed):
    draw = random.Random(seed)
    model = random_model(draw)
    first = current = llama.write(tmp_path / "source", random_job(draw, model))
    for step in range(3):
        if draw.random() < 0.5:
            current = random_detour(draw, model, current, tmp_path / f"detour{step}")
        job = random_job(draw, model)
        current = convert(current, tmp_path / f"got{step}", *job.flags(), *random_resources(draw))
        assert_same_checkpoint(current, llama.write(tmp_path / f"expected{step}", job))
    reshard("diff", first, current, *random_resources(draw))
    assert fingerprint(first) == fingerprint(current)
