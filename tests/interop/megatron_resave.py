"""Has Megatron load a checkpoint and save it again unchanged, in another topology or layout.

    python megatron_resave.py resume tp2-pp2 CKPT OUT --config config.json [--flags=...]

Unlike megatron_training.py it knows no parameter's name, so it takes virtual stages, experts,
biases and tied embeddings. With --tokens it takes the weights alone, and also writes their logits,
computed in fp32, to OUT/logits.json. A config with num_labels gives a critic, of which it also
takes the weights alone.
"""

import json
import os

import torch_common as common  # before torch: it sets the environment

# isort: split
import megatron_training
import torch


def build(args):
    flags = megatron_training.megatron_flags(args)
    if args.model["tie_word_embeddings"]:
        flags.remove("--untie-embeddings-and-output-weights")
    if "--quick-geglu" in flags:  # gpt-oss, which has biases too
        flags = [flag for flag in flags if flag not in ("--swiglu", "--disable-bias-linear")]
    if "--multi-latent-attention" in flags:
        flags.remove("--group-query-attention")
    return megatron_training.set_up([*flags, "--ckpt-format", "torch_dist"])


def give_state(optimizer, chunks):
    """One step gives the optimizer state to load into, all of it NaN."""
    for chunk in chunks:
        sum(p.float().sum() * float("nan") for p in chunk.parameters()).backward()
        chunk.finish_grad_sync()
    optimizer.step()
    for inner in optimizer.chained_optimizers:
        if hasattr(inner, "gbuf_ranges"):  # it is distributed
            megatron_cpu.mend_step(inner)


@torch.no_grad()
def write_logits(model, tokens, path):
    length = len(tokens)
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    model.float().eval()
    rope = model.rotary_pos_emb  # whose cache is keyed by a CUDA device
    rope._get_cached_emb = lambda length, offset, *_: rope._get_emb_and_scale(length, offset)
    inputs = torch.tensor([tokens]), torch.arange(length)[None], future
    logits = model(*inputs, runtime_gather_output=True)
    if torch.distributed.get_rank() == 0:
        with open(path, "w") as file:
            json.dump(logits[0].tolist(), file)


def resave(args):
    run, chunks, optimizer, scheduler = build(args)
    if labels := args.model.get("num_labels"):
        size = args.model["hidden_size"], labels
        head = torch.nn.Linear(*size, bias=False, dtype=torch.bfloat16)
        chunks[0].module.module.output_layer = head
    if args.tokens or labels:
        optimizer = scheduler = None
    else:
        give_state(optimizer, chunks)
    run.checkpoint.load = args.checkpoint
    step, _ = checkpointing.load_checkpoint(
        chunks, optimizer, scheduler, restore_training_state=True
    )
    run.checkpoint.load = None
    parsed = global_vars.get_args()
    run.checkpoint.ckpt_format = parsed.ckpt_format = args.format
    parsed.use_dist_ckpt = args.format != "torch"
    os.chdir(os.path.dirname(args.out))
    checkpointing.save_checkpoint(
        step,
        chunks,
        optimizer,
        scheduler,
        0,
        preprocess_common_state_dict_fn=training.preprocess_common_state_dict,
    )
    if args.tokens:
        write_logits(chunks[0].module.module, args.tokens, os.path.join(args.out, "logits.json"))


def add_options(parser):
    megatron_training.add_options(parser)
    parser.add_argument("--tokens", type=json.loads, help="a list")


if __name__ == "__main__":
    options = common.command_line(__doc__, add_options)
    degrees = {word[:2]: int(word[2:]) for word in options.topology.split("-")}
    vars(options).update({"tp": 1, "pp": 1, "dp": 1} | degrees)
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # the argument checks insist on it
    import megatron_cpu

    megatron_cpu.for_training_loop()
    megatron_cpu.for_latent_attention()
    from megatron.training import checkpointing, global_vars, training

    common.launch(options.tp * options.pp * options.dp, lambda: resave(options))
