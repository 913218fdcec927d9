"""Makes and loads models with the real transformers, for test_huggingface.py.

Each line of standard input is a JSON request, [function, arguments], and gets one line in reply.
Install with requirements-torch.txt.
"""

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch_jobs
import transformers
import transformers_quantised
from published import download
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from worker import answer_calls


def make(folder, config, dtype="float32", loader="AutoModelForCausalLM", **saving):
    """Saves a model in which no two values agree, so that biases and norms matter too."""
    torch.manual_seed(0)
    model = getattr(transformers, loader).from_config(
        transformers.AutoConfig.for_model(**config), dtype=getattr(torch, dtype)
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.3)
    model.save_pretrained(folder, **saving)


def class_of(folder):
    return getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])


def outputs(model, tokens):
    """The logits, or else the first thing that the class gives."""
    with torch.no_grad():
        return model.float().eval()(torch.tensor([tokens]))[0][0].tolist()


def load(folder, tokens):
    """What loading in the config's class complains of, and its outputs for some tokens."""
    model, info = class_of(folder).from_pretrained(folder, output_loading_info=True)
    return {
        "complaints": {kind: sorted(map(str, keys)) for kind, keys in info.items() if keys},
        "logits": outputs(model, tokens),
    }


def save_wrapped(folder, target, tokens, words=None):
    """Saves a job's raw state_dict with DCP, and gives its model's outputs. The model is compiled,
    has checkpointed layers, and is the `model` of another module, as under Lightning."""
    model = class_of(folder).from_pretrained(folder)
    if words:
        model.resize_token_embeddings(words, mean_resizing=False)
    expected = outputs(model, tokens)
    apply_activation_checkpointing(model, check_fn=lambda m: type(m).__name__.endswith("MLP"))
    job = torch.nn.ModuleDict({"model": torch.compile(model)})
    state = dict(job.named_parameters(remove_duplicate=False))
    dcp.save({"model": {name: value.data for name, value in state.items()}}, checkpoint_id=target)
    return expected


def cast(source, target, dtype):
    tensors = safetensors.torch.load_file(source)
    safetensors.torch.save_file(
        {k: v.to(getattr(torch, dtype)) for k, v in tensors.items()}, target
    )


def main():
    torch.set_num_threads(1)
    offered = (make, download, load, save_wrapped, cast, torch_jobs.train, torch_jobs.resume)
    offered += transformers_quantised.OFFERED
    answer_calls({function.__name__: function for function in offered})


if __name__ == "__main__":
    main()
