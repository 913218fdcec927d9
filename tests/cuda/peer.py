"""Times PyTorch on a tied Llama: bf16 autocast, fused AdamW, and one dcp.async_save.

    peer.py CONFIG DEVICE LENGTH BATCH MICRO_BATCH STEPS FOLDER

It needs only torch. It prints the parameters, the median tokens/s, the milliseconds for which the
save blocks, and the seconds until it is written.
"""

import json
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn import functional


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.heads = [config["num_attention_heads"], *[config["num_key_value_heads"]] * 2]
        self.head_size = width // self.heads[0]
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.qkv = nn.Linear(width, sum(self.heads) * self.head_size, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 2 * inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, stream, cos, sin):
        def rotate(x):
            first, second = x.chunk(2, -1)
            return x * cos.to(x.dtype) + torch.cat([-second, first], -1) * sin.to(x.dtype)

        heads = self.qkv(self.norms[0](stream)).unflatten(-1, (-1, self.head_size))
        q, k, v = heads.transpose(1, 2).split(self.heads, 1)
        mixed = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        stream = stream + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norms[1](stream)).chunk(2, -1)
        return stream + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, config, length):
        super().__init__()
        self.embedding = nn.Embedding(config["vocab_size"], config["hidden_size"])
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(config["hidden_size"])
        size = self.layers[0].head_size
        rates = 10000 ** -(torch.arange(0, size, 2) / size)
        self.angles = torch.outer(torch.arange(length), rates).repeat(1, 2)

    def forward(self, tokens):
        """The mean loss of tokens (batch, length + 1)."""
        stream = self.embedding(tokens[:, :-1])
        cos, sin = self.angles.cos(), self.angles.sin()
        for layer in self.layers:
            stream = layer(stream, cos, sin)
        logits = functional.linear(self.norm(stream), self.embedding.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main(config_path, device, length, batch, micro_batch, steps, folder):
    config = json.loads(Path(config_path).read_text())
    with torch.device(device):
        model = Llama(config, length)
        tokens = torch.randint(config["vocab_size"], (batch, length + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step():
        start = time.perf_counter()
        for some in tokens.split(micro_batch):
            with torch.autocast(device, torch.bfloat16):
                loss = model(some) * len(some) / batch
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite().item()  # also waits for the device
        return time.perf_counter() - start

    rate = batch * length / statistics.median(step() for _ in range(steps))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    warnings.filterwarnings("ignore", "torch.distributed is")
    start = time.perf_counter()
    future = dcp.async_save(state, checkpoint_id=folder, no_dist=True)
    blocked = time.perf_counter() - start
    future.result()
    parameters = sum(p.numel() for p in model.parameters())
    print(parameters, rate, 1e3 * blocked, time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:7]), sys.argv[7])
