"""PaddleFormers 1.x's own MoE classes as judges of our files, on a CPU.

Each line of standard input is a JSON request, [function, arguments], and gets one line in reply.
"""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
import types
from pathlib import Path

import paddle_formers as oracle  # sets up the environment, so it comes first

# isort: split
import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import build_sharded_state_dict
from worker import answer_calls

# The modules import PaddleFleet, which has no CPU build. No class that is built here uses it.
provider = type("Provider", (), {"transform_rules": {}})
sys.modules["paddleformers.transformers.gpt_provider"] = types.SimpleNamespace(
    GPTModelProvider=provider
)
sys.modules["paddlefleet_ops"] = types.SimpleNamespace(is_deep_ep_available=lambda: False)
STEMS = {
    "deepseek_v3": "DeepseekV3",
    "glm4_moe": "Glm4Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_next": "Qwen3Next",
}
CLASSES = {kind: getattr(oracle.models, stem + "ForCausalLM") for kind, stem in STEMS.items()}


def read_config(path, **changes):
    settings = json.loads(Path(path).read_text())
    config = CLASSES[settings["model_type"]].config_class(**settings)
    config.update(changes)
    return config


def cpu_class(config):
    name = CLASSES[config.model_type].__name__
    return getattr(oracle.models, name + "Deprecated", CLASSES[config.model_type])


def shim_collectives():
    """The parallel layers call collectives in forms that the CPU build lacks."""

    def reduced(tensor, group=None, **_):
        dist.all_reduce(tensor, group=group)
        return tensor

    def gathered(tensor, group=None, axis=-1, **_):
        parts = []
        dist.all_gather(parts, tensor.contiguous(), group=group)
        return paddle.concat(parts, axis=axis)

    mp_ops._c_identity = dist.collective._c_identity = lambda tensor, **_: tensor
    mp_ops._mp_allreduce = reduced
    mp_ops._c_concat = dist.collective._c_concat = gathered
    sequence_parallel_utils.all_gather = lambda tensor, *_, **__: gathered(tensor, axis=0)
    sequence_parallel_utils.reduce_scatter = lambda tensor, *_, **__: reduced(tensor.clone()).chunk(
        dist.get_world_size()
    )[dist.get_rank()]


def shim_initialisers():
    """Qwen3-Next draws A_log in bf16, which has no CPU kernels. Loading replaces the values."""
    log = paddle.log
    paddle.Tensor.uniform_ = paddle.Tensor.log_ = lambda self, *_, **__: self
    paddle.log = lambda x, *rest: log(x.astype("float32"), *rest).astype(x.dtype)


def fill_with_nan(model):
    for tensor in model.state_dict().values():
        paddle.assign(paddle.full(tensor.shape, float("nan")).astype(tensor.dtype), tensor)


@contextlib.contextmanager
def ranks(run, tp, port, **settings):
    """Runs a function on each rank, in a scratch folder that stays for the body."""
    usual = {"pp": 1, "sharding": 1, "strategy": "v1", "decay": False, "args": "{}", "steps": 1}
    job = argparse.Namespace(
        **usual | {"format": "flex", "tp": tp, "first_port": port, "timeout": 180} | settings
    )

    def rank(_):
        oracle.shim_cpu(port)
        arguments = oracle.training_arguments(job)
        if tp == 1 and job.format == "flex":
            dist.fleet.init(is_collective=True)  # the flex loader asks for the topology
        run(arguments, {oracle.TP: tp, "tensor_parallel_rank": arguments.tensor_parallel_rank})

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        assert oracle.launch(job, rank), [log.read_text()[-2500:] for log in Path().glob("*.log")]
        yield


def logits(folder, tokens, tp, port):
    """The forward pass of the model that a flex checkpoint and its config describe."""

    def run(_, degrees):
        shim_collectives()
        config = read_config(f"{folder}/config.json", tensor_parallel_output=False, **degrees)
        config._attn_implementation = "sdpa" if config.model_type == "qwen3_next" else "eager"
        config.fuse_rms_norm = False
        if config.model_type == "deepseek_v3" and tp > 1:
            config.update({"sequence_parallel": True, "max_sequence_length": len(tokens)})
        model = cpu_class(config)(config)
        model.eval()
        fill_with_nan(model)
        dist.load_state_dict(model.sharded_state_dict(), f"{folder}/model_state")
        with paddle.no_grad():
            output = model(paddle.to_tensor([tokens]), use_cache=False, return_dict=True)
        np.save(f"logits{dist.get_rank()}", output.logits.reshape([len(tokens), -1]).numpy())

    with ranks(run, tp, port):
        return np.load("logits0.npy").tolist()


def train(original, config, out, steps, tp, port, form="flex", resume=None):
    """Trains from a Hugging Face folder as paddle_formers.py does, up to a step, and saves."""

    def run(arguments, degrees):
        shim_initialisers()
        settings = read_config(config, dtype="bfloat16", **degrees)
        model = cpu_class(settings).from_pretrained(
            "hf", config=settings, dtype="bfloat16", load_checkpoint_format="flex_checkpoint"
        )
        if resume:
            oracle.poison_new_optimizer_state()
            fill_with_nan(model)
        data = [{"input_ids": np.zeros(4, "int64")}] * 256
        trainer = oracle.ElementwiseTrainer(model=model, args=arguments, train_dataset=data)
        trainer.add_callback(oracle.SaveAndStop(steps))
        trainer.train(resume_from_checkpoint=resume)

    with tempfile.TemporaryDirectory() as copies:
        hf = shutil.copytree(original, f"{copies}/hf")  # the loader writes into it

        def run_beside_copy(*given):
            with contextlib.suppress(FileExistsError):
                os.symlink(hf, "hf")
            run(*given)

        with ranks(run_beside_copy, tp, port, format=form, steps=steps):
            shutil.copytree(f"run/checkpoint-{steps}", out)


def mapped(original, folder, shapes, grouped, port):
    """The names of a flex checkpoint's tensors that differ from what Paddle's AOA engine makes of
    the original, by the statements of the class that is built on PaddleFleet."""

    def run(*_):
        config = read_config(f"{folder}/config.json", moe_expert_fusion=grouped)
        statements = CLASSES[config.model_type]._gen_aoa_config(config)
        ours, theirs = (
            {name: paddle.full(shape, float("nan")) for name, shape in shapes.items()}
            for _ in range(2)
        )
        dist.load_state_dict(build_sharded_state_dict(ours, None, ""), f"{folder}/model_state")
        dist.load_state_dict(
            build_sharded_state_dict(theirs, None, ""),
            shutil.copytree(original, "hf"),
            aoa_config=statements,
            safetensors=True,
        )
        wrong = [name for name in ours if not np.array_equal(ours[name], theirs[name])]
        Path("wrong.json").write_text(json.dumps(wrong))

    with ranks(run, 1, port):
        return json.loads(Path("wrong.json").read_text())


def main():
    functions = {"logits": logits, "train": train, "mapped": mapped}
    answer_calls(functions)


if __name__ == "__main__":
    main()
