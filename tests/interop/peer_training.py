"""Times PyTorch and transformers on the CPU: bf16 autocast or fp32, fused AdamW, random tokens.

    peer_training.py MODEL bf16|fp32 THREADS BATCH LENGTH STEPS

Prints the model's folder, the tokens in a step and the seconds of each step, as JSON. Where PyTorch
has no fast bf16, a whole batch in bf16 takes minutes, so it makes two steps on a short sequence.
"""

import json
import sys
import time

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

SHORT_LENGTH = 64


def main(name, precision, threads, batch, length, steps):
    if precision == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        batch, length, steps = 1, SHORT_LENGTH, 2
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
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
