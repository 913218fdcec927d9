"""Runs the Megatron scripts of this folder, each in a fork of one process that has their imports.

Each line of standard input is a JSON request, ["run", {"words": [script, arguments...]}], and gets
one line in reply.
"""

import json
import os
import runpy
import sys
import tempfile
import traceback

import torch_common  # noqa: F401  before torch: it sets the environment


def run(words):
    with tempfile.TemporaryFile("w+") as log:
        if (child := os.fork()) == 0:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            sys.argv, status = list(words), 0
            try:
                runpy.run_path(words[0], run_name="__main__")
            except BaseException:
                traceback.print_exc()
                status = 1
            sys.stdout.flush()
            os._exit(status)
        failed = os.waitpid(child, 0)[1]
        log.seek(0)
        return {"error": log.read()[-5000:]} if failed else {"result": log.read()}


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print is no reply
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    import megatron_cpu

    megatron_cpu.for_training_loop()
    import megatron.training.training  # noqa: F401

    for line in sys.stdin:
        print(json.dumps(run(**json.loads(line)[1])), file=replies, flush=True)
