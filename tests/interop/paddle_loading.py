"""A worker in which PaddleFormers' Trainer resumes through reshard.paddle.load, in place of its own
loader. PYTHONPATH must have the package."""

import os
import sys

import paddle_formers as oracle
from worker import answer_calls

import reshard.paddle


def run(words):
    sys.argv[1:] = map(str, words)
    folder = os.getcwd()
    try:
        oracle.main()
    finally:
        os.chdir(folder)


def save(options, steps, out):
    run(["save", "--format", "flex", "--steps", steps, *options, out])


def resume(options, own, source, out, as_device=False):
    """The Trainer takes its step and schedule from `own`, and all tensors from `source`. Until the
    load, its weights and any optimizer state that it makes are NaN."""

    def load(trainer, folder):
        if as_device:  # the path that a GPU's tensors take
            reshard.paddle._is_host_memory = lambda _: False
        run = reshard.paddle.load(source, trainer.model, trainer.optimizer)
        assert run["step"] == 2
        trainer._load_scheduler(folder)

    oracle.Trainer._load_flex_checkpoint = load
    run(["resume", "--format", "flex", *options, own, out])


if __name__ == "__main__":
    answer_calls({"save": save, "resume": resume})
