"""Makes and loads models with the real transformers, for test_huggingface.py.

Each line of standard input is a JSON request, [function, arguments], and gets one line in reply.
Install with requirements-torch.txt.
"""

import json
import os
import sys
import traceback

import safetensors.torch
import torch
import torch_jobs
import transformers
from published import download


def make(folder, config, dtype="float32", **saving):
    """Saves a model in which no two values agree, so that biases and norms matter too."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=getattr(torch, dtype)
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.3)
    model.save_pretrained(folder, **saving)


def load(folder, tokens):
    """What loading complains of, and the logits for some tokens."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    with torch.no_grad():
        logits = model.float()(torch.tensor([tokens])).logits[0]
    return {
        "complaints": {kind: sorted(map(str, keys)) for kind, keys in info.items() if keys},
        "names_its_class": model.config.architectures == [type(model).__name__],
        "logits": logits.tolist(),
    }


def cast(source, target, dtype):
    tensors = safetensors.torch.load_file(source)
    safetensors.torch.save_file(
        {k: v.to(getattr(torch, dtype)) for k, v in tensors.items()}, target
    )


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print is no reply
    torch.set_num_threads(1)
    offered = (make, download, load, cast, torch_jobs.train, torch_jobs.resume)
    functions = {function.__name__: function for function in offered}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            reply = {"result": functions[name](**arguments)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
