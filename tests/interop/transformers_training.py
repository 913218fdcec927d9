"""What transformers and PyTorch compute, for the trainer to be compared with.

    transformers_training.py fetch NAME TEXT OUT   download a model, and tokenize TEXT for it
    transformers_training.py fresh MODEL...        give folders with a config.json random weights
    transformers_training.py train JOB.json...     train in fp32, with the loss in fp64
    transformers_training.py evaluate JOB.json...  only write evaluation.json, as train does too
    transformers_training.py scalars FOLDER        print what TensorBoard reads there

fetch prints the model's folder, or nothing if the hub does not serve it.
A job leaves curve.json beside itself, and after more than one step the first step's
gradients.safetensors, the last one's weights.safetensors, and how far each moved in changes.json.
"""

import json
import sys
from pathlib import Path

import numpy as np


def fetch(name, text, out):
    from published import download
    from tokenizers import Tokenizer

    folder = download(name)
    if folder is None:
        return
    ids = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(Path(text).read_text()).ids
    np.array(ids, "<u2").tofile(out)
    print(folder)


def fresh(*folders):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    for folder in folders:
        written = Path(folder, "config.json").read_text()
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        for parameter in model.parameters():  # so that norms and biases matter
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        Path(folder, "config.json").write_text(written)


def as_in_checkpoints(tensors, config):
    """In memory, transformers stacks the experts, and fuses gate with up."""
    module, gate, up, down = ("mlp", "gate_proj", "up_proj", "down_proj")
    if config.model_type == "mixtral":
        module, gate, up, down = ("block_sparse_moe", "w1", "w3", "w2")
    named = {}
    for name, tensor in tensors.items():
        layer, _, rest = name.partition(".mlp.")
        if rest == "gate.weight":
            named[f"{layer}.{module}.{rest}"] = tensor
        elif rest.startswith("experts."):
            parts = (down,) if rest == "experts.down_proj" else (gate, up)
            for number, expert in enumerate(tensor):
                for part, values in zip(parts, expert.chunk(len(parts)), strict=True):
                    named[f"{layer}.{module}.experts.{number}.{part}.weight"] = values.clone()
        else:
            named[name] = tensor
    return named


def balancing_loss(model, inputs):
    """That of batches of one sequence."""
    if not getattr(model.config, "output_router_logits", False):
        return 0
    losses = [model(input_ids=row[None], use_cache=False).aux_loss for row in inputs]
    return model.config.router_aux_loss_coef * sum(losses) / len(losses)


def load_and_evaluate(job, folder):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    tokens = torch.from_numpy(np.fromfile(job["tokens"], "<u2").astype(np.int64))
    samples = tokens.unfold(0, job["length"] + 1, job["length"])
    total = 0
    with torch.no_grad():
        for batch in samples.split(32):
            logits = model(input_ids=batch[:, :-1], use_cache=False).logits.flatten(0, 1)
            targets = batch[:, 1:].flatten()
            total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    count = len(samples) * job["length"]
    (folder / "evaluation.json").write_text(json.dumps({"loss": total / count, "tokens": count}))
    return model, samples


def run_job(job, folder):
    import torch
    import transformers
    from safetensors.torch import save_file

    model, samples = load_and_evaluate(job, folder)
    parameters = dict(model.train().named_parameters())
    groups = [
        {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": job["decay"]},
        {"params": [p for p in parameters.values() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=job["lr"], fused=True)
    schedule = transformers.get_scheduler(job["schedule"], optimizer, job["warmup"], job["steps"])
    start = as_in_checkpoints(
        {name: p.data.clone() for name, p in parameters.items()}, model.config
    )
    curve = []
    for step in range(job["steps"]):
        batch = samples[(step * job["batch"] + torch.arange(job["batch"])) % len(samples)]
        logits = model(input_ids=batch[:, :-1], use_cache=False).logits
        # Over a large vocabulary, PyTorch's fp32 softmax alone moves gradients by 6e-4.
        logits = logits.flatten(0, 1).double()
        loss = torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten())
        loss = loss + balancing_loss(model, batch[:, :-1])
        loss.backward()
        if step == 0 and job["steps"] > 1:
            gradients = as_in_checkpoints(
                {name: p.grad for name, p in parameters.items()}, model.config
            )
            save_file(gradients, folder / "gradients.safetensors")
        norm = sum(p.grad.square().sum().double() for p in parameters.values()).sqrt()
        torch.nn.utils.clip_grads_with_norm_(parameters.values(), 1.0, norm.float())
        curve.append((loss.item(), norm.item(), schedule.get_last_lr()[0]))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    (folder / "curve.json").write_text(json.dumps(curve))
    if job["steps"] > 1:
        weights = as_in_checkpoints({name: p.data for name, p in parameters.items()}, model.config)
        save_file(weights, folder / "weights.safetensors")
        changes = {name: (weight - start[name]).norm().item() for name, weight in weights.items()}
        (folder / "changes.json").write_text(json.dumps(changes))


def train(*paths):
    for path in map(Path, paths):
        run_job(json.loads(path.read_text()), path.parent)


def evaluate(*paths):
    for path in map(Path, paths):
        load_and_evaluate(json.loads(path.read_text()), path.parent)


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(folder).Reload()
    tags = events.Tags()["scalars"]
    print(json.dumps({tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags}))


if __name__ == "__main__":
    commands = {command.__name__: command for command in (fetch, fresh, train, evaluate, scalars)}
    commands[sys.argv[1]](*sys.argv[2:])
