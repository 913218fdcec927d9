"""What the scripts here share: a tiny Llama, its data, ranks on CPU, and the expected state.

A *state* is a dict of whole tensors under Hugging Face names: `<name>`, `<name>/master` (only
for 16-bit weights), `<name>/moment1` and `<name>/moment2`. Any other tensor of the optimizer is
`<name>/<its own key>`.
"""

import argparse
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import random

os.environ.update(
    OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1"
)

import functools
import operator

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "a": {
        "vocab_size": 64,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    "b": {
        "vocab_size": 50,
        "hidden_size": 24,
        "intermediate_size": 20,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    },
}
TYPES = {
    "llama": {"architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5},
    "gemma3_text": {"architectures": ["Gemma3ForCausalLM"], "head_dim": 8},
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
    },
}
BATCH = 6  # sequences in a step, over all ranks
SLOTS = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}


def parser(doc, variants):
    p = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    p.add_argument("verb", choices=["save", "resume"])
    p.add_argument("variant", choices=variants)
    p.add_argument("folder", help="save: the sample to make; resume: the sample to compare with")
    p.add_argument("checkpoint", nargs="?", help="resume: what to load")
    p.add_argument("--ranks", type=int, default=2)
    p.add_argument("--size", choices=SIZES, default="a")
    p.add_argument("--layers", type=int, default=2)
    p.add_argument("--type", choices=TYPES, default="llama")
    p.add_argument("--seed", type=int, default=1)
    p.add_argument("--steps", type=int, default=3)
    p.add_argument("--tied", action="store_true")
    p.add_argument("--port", type=int, default=29600)
    return p


def config(args):
    return AutoConfig.for_model(
        args.type,
        **SIZES[args.size],
        **TYPES[args.type],
        num_hidden_layers=args.layers,
        max_position_embeddings=32,
        initializer_range=0.2,
        use_cache=False,
        tie_word_embeddings=args.tied,
    )


def llama(args):
    """A resume starts from other weights, so that whatever is not loaded shows."""
    torch.manual_seed(args.seed + 1000 * (args.verb == "resume"))
    return AutoModelForCausalLM.from_config(config(args))


def sequences(args):
    """48 sequences. The first token of each is its index."""
    tokens = torch.randint(48, (48, 8), generator=torch.Generator().manual_seed(args.seed))
    tokens[:, 0] = torch.arange(48)
    return tokens


def batch(args, step):
    """This rank's share of the step's sequences; steps count from 0."""
    return sequences(args)[step * BATCH : (step + 1) * BATCH][rank() :: args.ranks]


def groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0},
    ]


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone().contiguous()


def torch_state(model, *optimizers):
    out = {}
    for name, parameter in model.named_parameters():
        out[name] = whole(parameter)
        for optimizer in optimizers:
            for key, value in optimizer.state.get(parameter, {}).items():
                if key != "step" and torch.is_tensor(value):
                    out[f"{name}/{SLOTS.get(key, key)}"] = whole(value)
    return out


def import_deepspeed():
    """gloo replaces the shared-memory all-reduce, which would be compiled on first use."""
    os.environ["TORCHDYNAMO_DISABLE"] = (
        "1"  # DeepSpeed would otherwise load the compiler, which is slow
    )
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def flat_state(zero, p):
    """ZeRO 1 and 2: a weight's state lies at its own offset in its group's flat buffer."""
    index = next(i for i, members in enumerate(zero.bit16_groups) if any(q is p for q in members))
    flat, out = zero.single_partition_of_fp32_groups[index], {}
    for key, part in {"master": flat.detach(), **zero.optimizer.state[flat]}.items():
        if (
            key == "momentum_buffer"
        ):  # Muon's is not cut: a rank has the whole of each matrix that it has a part of
            members = zero.params_in_partition[index]
            mine = [
                piece
                for q, piece in zip(members, part.split([q.numel() for q in members]), strict=False)
                if q is p
            ]
            copies = functools.reduce(operator.iadd, gather(mine), [])
            assert all(torch.equal(copy, copies[0]) for copy in copies)
            out[key] = copies[0].view(p.shape)
        elif key != "step":
            out[key] = torch.cat(gather(part))[p.storage_offset() :][: p.numel()].view(p.shape)
    return out


def zero_state(model, engine):
    """The live state of a 16-bit ZeRO engine."""
    deepspeed, out, zero = import_deepspeed(), {}, engine.optimizer
    for name, p in model.named_parameters():
        with deepspeed.zero.GatheredParameters([p]):
            out[name] = whole(p)
        if not p.requires_grad:
            continue
        if engine.zero_optimization_stage() < 3:
            slots = flat_state(zero, p)
        else:
            keys = ["momentum_buffer"] if getattr(p, "use_muon", False) else SLOTS
            slots = {key: deepspeed.utils.safe_get_full_optimizer_state(p, key) for key in keys}
            slots["master"] = deepspeed.utils.safe_get_full_fp32_param(p)
        out.update({f"{name}/{SLOTS.get(key, key)}": whole(value) for key, value in slots.items()})
    return out


def record(args, state, facts):
    """save: write the expected state, and facts about the next step. resume: compare with both."""
    if rank():
        return
    tensors, notes = (
        os.path.join(args.folder, name) for name in ("expected.safetensors", "expected.json")
    )
    if args.verb == "save":
        config(args).save_pretrained(args.folder)
        save_file(state, tensors)
        with open(notes, "w") as file:
            print(json.dumps(facts), file=file)
        return
    expected = load_file(tensors)

    def exact(source, key):  # an fp32 weight is its own master
        return source.get(key + "/master", source.get(key))

    keys = [key for key in expected if not key.endswith("/master")]
    if any("lora_" in key for key in keys):  # whose job builds its own base, in its own type
        keys = [key for key in keys if "lora_" in key]
    wrong = [
        key
        for key in keys
        if key not in state or not torch.equal(exact(state, key), exact(expected, key))
    ]
    print(f"RESULT {len(keys) - len(wrong)} of {len(keys)} tensors equal", *wrong[:3])
    with open(notes) as file:
        print("RESULT expected", file.read().strip())
    print("RESULT resumed ", json.dumps(facts), flush=True)


def launch(args, work, group=True):
    """Run work(args) on each rank. With `group`, gloo is set up first."""

    def start(index):
        if group:
            os.environ.update(
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(args.port),
                RANK=str(index),
                LOCAL_RANK=str(index),
                WORLD_SIZE=str(args.ranks),
                LOCAL_WORLD_SIZE=str(args.ranks),
            )
            dist.init_process_group("gloo")
        random.seed(args.seed)
        work(args)
        gather(None)

    if args.verb == "save":
        os.makedirs(args.folder)
    gc.freeze()  # or each rank's first collection copies the whole heap
    running = [
        multiprocessing.get_context("fork").Process(target=start, args=(i,))
        for i in range(args.ranks)
    ]
    for process in running:
        process.start()
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running])
        if any(process.exitcode for process in running):
            for process in running:
                process.terminate()
            raise SystemExit("FAILED: a rank ended with an error")
        running = [process for process in running if process.exitcode is None]
