"""Starts the real PaddleNLP from a folder of weights, as its training scripts do, on CPU.

It also runs paddle_hybrid.py, whose imports cost more than a run.

Each line of standard input is a JSON request, [function, arguments], and gets one line in reply.
Install with requirements-paddle.txt.
"""

import argparse
import dataclasses
import functools
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import paddle_hybrid as oracle  # sets up the environment, so it comes first

# isort: split
import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddlenlp import transformers
from paddlenlp.trainer import PdArgumentParser, TrainingArguments
from paddlenlp.transformers.configuration_utils import LlmMetaConfig, llmmetaclass
from worker import answer_calls


@dataclasses.dataclass
@llmmetaclass
class JobArguments(TrainingArguments):
    pass


@dataclasses.dataclass
class ModelArguments:
    """With the defaults of PaddleNLP's pretraining script."""

    model_name_or_path: str = ""
    continue_training: bool = False
    fuse_attention_qkv: bool = None
    fuse_attention_ffn: bool = None


def install_shims():
    @oracle.wrap(paddle, "where")  # PaddleNLP's Mixtral expects columns, as older Paddle gave.
    def _(where, condition, *choices):
        found = where(condition, *choices)
        return found if choices else [indices.reshape([-1, 1]) for indices in found]

    # The tensor-parallel layers call collectives in forms that the CPU build lacks.
    def all_reduce(tensor, group, **_):
        dist.all_reduce(tensor, group=group)
        return tensor

    def concat(tensor, group):
        parts = []
        dist.all_gather(parts, tensor, group=group)
        return paddle.concat(parts, axis=-1)

    mp_ops._c_identity = dist.collective._c_identity = lambda tensor, **_: tensor
    mp_ops._mp_allreduce = all_reduce
    mp_ops._c_concat = dist.collective._c_concat = concat


def build_model(job, options):
    config = transformers.AutoConfig.from_pretrained(options.model_name_or_path)
    LlmMetaConfig.set_llm_config(config, job)
    config.tensor_parallel_output = False
    for key in "fuse_attention_qkv", "fuse_attention_ffn":
        if getattr(options, key) is not None:
            setattr(config, key, getattr(options, key))
    is_pipeline = job.pipeline_parallel_degree > 1
    auto = getattr(transformers, "AutoModelForCausalLM" + "Pipe" * is_pipeline)
    dtype = "bfloat16" if job.bf16 else "float32"
    if not options.continue_training:
        return auto.from_config(config, dtype=dtype)
    return auto.from_pretrained(options.model_name_or_path, config=config, dtype=dtype)


def forward(model, job, tokens):
    """The stages take turns, and hand their output on through files."""
    inputs = paddle.to_tensor([tokens])
    if job.pipeline_parallel_degree <= 1:
        output = model(inputs)
        return output[0] if isinstance(output, tuple) else output
    for stage in range(job.pipeline_parallel_degree):
        if stage == job.pipeline_parallel_rank:
            handover = f"from{{}}_{job.tensor_parallel_rank}"
            output = model(paddle.load(handover.format(stage - 1)) if stage else inputs)
            paddle.save(output, handover.format(stage))
        dist.barrier()
    return output


def run_rank(rank, world, port, flags, tokens, save_to):
    oracle.join_job(rank, world, port)
    oracle.install_shims(argparse.Namespace(keep_fp32=None, ep=1), port)
    install_shims()
    job, options = PdArgumentParser((JobArguments, ModelArguments)).parse_args_into_dataclasses(
        [*flags, "--output_dir", "run", "--device", "cpu", "--report_to", "none"]
    )
    model = build_model(job, options)
    model.eval()
    result = {"names": {key: value.name for key, value in model.state_dict().items()}}
    with paddle.no_grad():
        output = forward(model, job, tokens)
    if rank == world - 1:
        result["logits"] = output[0].astype("float32").tolist()
    if save_to:
        model.save_pretrained(save_to)
    Path(f"rank{rank}.json").write_text(json.dumps(result))
    if world > 1:
        dist.barrier()


def start(flags, world, port, tokens, save_to=None):
    """For each rank the static names of its parameters, and for the last the logits too."""
    port = oracle.free_port(port)
    run = functools.partial(
        run_rank, world=world, port=port, flags=flags, tokens=tokens, save_to=save_to
    )
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        oracle.run_children({f"rank{r}": functools.partial(run, r) for r in range(world)})
        return [json.loads(Path(f"rank{r}.json").read_text()) for r in range(world)]


def train(words):
    sys.argv[1:] = map(str, words)
    oracle.main()


def read_arguments(path):
    """What the real classes make of a training_args.bin."""
    with open(path, "rb") as file:
        args = pickle.load(file)
    return {
        "degrees": [args.tensor_parallel_degree, args.sharding_parallel_degree],
        "stages": [stage.value for stage in args.sharding],
        "options": args.sharding_parallel_config,
        "batch": [args.train_batch_size, args.gradient_accumulation_steps, args.dataset_world_size],
    }


def script(layout, path, resume=None, steps=2):
    """Trains a small network without a Trainer, and saves it in one of the usual ways."""

    def run():
        paddle.seed(2 if resume else 1)
        nn = paddle.nn
        model = nn.Sequential(nn.Linear(70, 90), nn.BatchNorm1D(90), nn.Linear(90, 3))
        rate = paddle.optimizer.lr.StepDecay(0.1, 1)
        kind = paddle.optimizer.Momentum if layout == "momentum" else paddle.optimizer.Adam
        optimizer = kind(rate, parameters=model.parameters())
        inputs = paddle.arange(280.0).sin().reshape([4, 70])

        def step():
            model(inputs).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
            rate.step()

        def both():
            state = optimizer.state_dict()
            if layout == "distributed":
                del state["LR_Scheduler"]
            return {"model": model.state_dict(), "optimizer": state}

        if layout == "distributed":
            step()  # the loader fills the tensors that exist
            state = {f"{a}.{b}": each for a, part in both().items() for b, each in part.items()}
            if resume:
                dist.load_state_dict(state, resume)
        elif resume and layout == "nested":
            state = paddle.load(f"{resume}/last.pdparams")
            assert state["epoch"] == 7
        elif resume:
            files = {"model": "final.pdparams", "optimizer": "final.pdopt"}
            state = {key: paddle.load(f"{resume}/{name}") for key, name in files.items()}
        if resume and layout != "distributed":
            assert model.set_state_dict(state["model"]) == ([], [])
            optimizer.set_state_dict(state["optimizer"])
        for _ in range(steps):
            step()
        if layout == "distributed":
            dist.save_state_dict(both(), path)
        elif layout == "nested":
            paddle.save(both() | {"epoch": 7}, f"{path}/last.pdparams")
        elif layout == "protocol 2":
            paddle.save(model.state_dict(), f"{path}/final.pdparams", protocol=2)
            paddle.save(optimizer.state_dict(), f"{path}/final.pdopt", protocol=2)
        else:
            high_level = paddle.Model(model)
            high_level.prepare(optimizer)
            high_level.save(f"{path}/final")

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        oracle.run_children({"script": run})


def resave_clip_state(path):
    """As a job loads the state of adaptive clipping, and saves it again."""
    state = paddle.load(path)
    norms = [entry["norm_value"] for entry in state.values() if isinstance(entry, dict)]
    assert all(isinstance(norm, paddle.Tensor) and norm.shape == [1] for norm in norms)
    paddle.save(state, path)
    return len(norms)


def main():
    functions = {"start": start, "train": train, "arguments": read_arguments, "script": script}
    answer_calls(functions | {"resave_clip_state": resave_clip_state})


if __name__ == "__main__":
    main()
