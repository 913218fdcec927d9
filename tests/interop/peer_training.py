"""Times PyTorch and transformers on the CPU: bf16 autocast or fp32, fused AdamW, random tokens.

    peer_training.py MODEL bf16|fp32|products THREADS BATCH LENGTH STEPS

Prints the model's folder, the tokens in a step and the seconds of each step, as JSON. Where PyTorch
has no fast bf16, a whole batch in bf16 takes minutes, so it makes two steps on a short sequence.
`products` gives the FLOPs of a step's linear layers, and the rate at which oneDNN alone makes their
forward products, with weights that it has packed beforehand.
"""

import json
import statistics
import sys
import time

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

SHORT_LENGTH = 64


def time_products(model, tokens, rounds):
    """Without the instructions, oneDNN emulates bf16 at a fifth of its rate in fp32."""
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    weights = [m.weight.data.to(dtype) for m in model.modules() if isinstance(m, torch.nn.Linear)]
    inputs = {w.shape[1]: torch.randn(tokens, w.shape[1], dtype=dtype) for w in weights}
    packed = [torch.ops.mkldnn._reorder_linear_weight(w, tokens) for w in weights]
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        for w in packed:
            torch.ops.mkldnn._linear_pointwise(inputs[w.shape[1]], w, None, "none", [], "")
        seconds.append(time.perf_counter() - start)
    flops = 2 * tokens * sum(w.numel() for w in weights)
    rate = flops / statistics.median(seconds[1:])
    return {"step_flops": 3 * flops, "rate": rate, "dtype": str(dtype).removeprefix("torch.")}


def main(name, precision, threads, batch, length, steps):
    if precision == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        batch, length, steps = 1, SHORT_LENGTH, 2
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    if precision == "products":
        print(json.dumps(time_products(model, batch * length, steps)))
        return
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step():
        start = time.perf_counter()
        tokens = torch.randint(model.config.vocab_size, (batch, length))
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    seconds = [step() for _ in range(steps)]
    print(json.dumps({"folder": folder, "tokens": batch * length, "seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
