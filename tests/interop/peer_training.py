"""Times PyTorch and transformers on the CPU: bf16 autocast, fused AdamW, random tokens.

    peer_training.py MODEL THREADS BATCH LENGTH STEPS

Prints the model's folder and the seconds of each step, as JSON.
"""

import json
import sys
import time

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM


def main(name, threads, batch, length, steps):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step():
        start = time.perf_counter()
        tokens = torch.randint(model.config.vocab_size, (batch, length))
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    print(json.dumps({"folder": folder, "seconds": [step() for _ in range(steps)]}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
