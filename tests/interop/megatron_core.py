"""Save and resume Megatron-Core torch_dist checkpoints of a Llama-shaped GPTModel with real ranks
on CPU.

    python megatron_core.py save tp2-pp2 OUT --config config.json [--optimizer FORMAT]
    python megatron_core.py resume tp1-dp2 CKPT OUT --config config.json [--expect
        expected.safetensors]

The topology joins any of tp<N>, pp<N> and dp<N> with dashes. The model, optimizer, writer and
loader are Megatron's. Older packages lack its training code, so the folder name, the pointer file
and the common state (`args`, `iteration`, ...) are put together here; megatron_training.py uses the
real thing. The shims are in megatron_cpu.py.
"""

import argparse
import itertools
import math
import os
import re

import torch_common as common  # before torch: it sets the environment

# isort: split
import torch
import torch.distributed as dist

VOCAB_MULTIPLE = 8  # make_vocab_size_divisible_by; the usual 128 would dwarf a tiny model
GLOBAL_BATCH = 12  # samples per step, which is what the scheduler counts
PADDING = 0.25  # fills the vocabulary rows that are padding, since real runs do not leave them zero


def megatron_shard(name, tensors, config, first_layer, tp, tp_rank, padding):
    """This rank's shard of the Megatron parameter `name`, cut from whole Hugging Face `tensors`."""

    def cut(tensor, axis):
        return tensor.chunk(tp, axis)[tp_rank]

    if name == "decoder.final_layernorm.weight":
        return tensors["model.norm.weight"]
    if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        table = tensors[
            "lm_head.weight" if name.startswith("output") else "model.embed_tokens.weight"
        ]
        return cut(
            torch.nn.functional.pad(
                table, (0, 0, 0, -len(table) % (VOCAB_MULTIPLE * tp)), value=padding
            ),
            0,
        )
    number, kind = re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)\.weight", name).groups()

    def layer(part):
        return tensors[f"model.layers.{first_layer + int(number)}.{part}.weight"]

    if (
        kind == "self_attention.linear_qkv"
    ):  # for each KV group: its query heads, its key head, its value head
        groups = [
            layer(f"self_attn.{x}_proj").unflatten(0, (config["num_key_value_heads"], -1))
            for x in "qkv"
        ]
        return cut(torch.cat(groups, 1).flatten(0, 1), 0)
    if kind == "mlp.linear_fc1":
        return torch.cat([cut(layer("mlp.gate_proj"), 0), cut(layer("mlp.up_proj"), 0)])
    if kind in ("self_attention.linear_proj", "mlp.linear_fc2"):
        return cut(layer("mlp.down_proj" if kind.startswith("mlp") else "self_attn.o_proj"), 1)
    return layer(
        {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "post_attention_layernorm"}[
            kind
        ]
    )


def padded_vocab(args):
    return args.model["vocab_size"] + -args.model["vocab_size"] % (VOCAB_MULTIPLE * args.tp)


def settings(args):
    """The model and topology under the names Megatron uses for them."""
    m = args.model
    return {
        "num_layers": m["num_hidden_layers"],
        "hidden_size": m["hidden_size"],
        "kv_channels": m["head_dim"],
        "ffn_hidden_size": m["intermediate_size"],
        "num_attention_heads": m["num_attention_heads"],
        "num_query_groups": m["num_key_value_heads"],
        "normalization": "RMSNorm",
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": True,
        "params_dtype": torch.bfloat16,
        "tensor_model_parallel_size": args.tp,
        "pipeline_model_parallel_size": args.pp,
    }


class Trainer:
    def __init__(self, args):
        self.args, m = args, args.model
        mpu.initialize_model_parallel(args.tp, args.pp)
        config = TransformerConfig(
            **settings(args),
            layernorm_epsilon=m["rms_norm_eps"],
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            use_cpu_initialization=True,
            pipeline_dtype=torch.bfloat16,
        )
        self.model = GPTModel(
            config,
            get_gpt_layer_local_spec(normalization="RMSNorm"),
            padded_vocab(args),
            m["max_position_embeddings"],
            position_embedding_type="rope",
            parallel_output=False,
            rotary_base=m["rope_theta"],
            pre_process=mpu.is_pipeline_first_stage(),
            post_process=mpu.is_pipeline_last_stage(),
        ).bfloat16()
        for parameter, shard in self.shards(common.initial_weights(args), PADDING).items():
            parameter.data.copy_(shard)
        distributed = args.optimizer != "plain"
        self.ddp = DistributedDataParallel(
            config,
            DistributedDataParallelConfig(
                use_distributed_optimizer=distributed,
                grad_reduce_in_fp32=True,
                check_for_nan_in_grad=False,
                overlap_grad_reduce=bool(args.bucket_size),
                bucket_size=args.bucket_size,
            ),
            self.model,
        )
        beta1, beta2 = common.ADAM["betas"]
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(
                lr=common.ADAM["lr"],
                adam_beta1=beta1,
                adam_beta2=beta2,
                adam_eps=common.ADAM["eps"],
                clip_grad=0.0,
                min_lr=0.0,
                weight_decay=common.WEIGHT_DECAY,
                bf16=True,
                params_dtype=torch.bfloat16,
                use_distributed_optimizer=distributed,
            ),
            [self.ddp],
        )
        self.inner = self.optimizer.chained_optimizers[0]
        self.scheduler = (
            OptimizerParamScheduler(  # constant rates; it is what turns decay off for the norms
                self.optimizer,
                0.0,
                common.ADAM["lr"],
                0.0,
                0,
                1000 * GLOBAL_BATCH,
                "constant",
                common.WEIGHT_DECAY,
                common.WEIGHT_DECAY,
                1000 * GLOBAL_BATCH,
                "constant",
            )
        )

    def shards(self, tensors, padding):
        groups = self.model.pg_collection
        place = groups.pp.rank() * len(self.model.decoder.layers), self.args.tp, groups.tp.rank()
        return {
            parameter: megatron_shard(name, tensors, self.args.model, *place, padding)
            for name, parameter in self.model.named_parameters()
        }

    def step(self, n):
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        c = {
            name: common.coefficient(name, shape, n)
            for name, shape in common.shapes(self.args.model).items()
        }
        sum(
            (shard * p.float().square()).sum() / 2 for p, shard in self.shards(c, 0.0).items()
        ).backward()
        self.ddp.finish_grad_sync()
        self.optimizer.step()
        self.scheduler.step(GLOBAL_BATCH)

    def state(self):
        """Number every element of the Hugging Face model, shard the numbers, and send each value
        home by its number.
        """
        shapes = common.shapes(self.args.model)
        sizes = [math.prod(shape) for shape in shapes.values()]

        def split(flat):
            return {
                name: part.view(shapes[name])
                for name, part in zip(shapes, flat.split(sizes), strict=True)
            }

        parts = []
        for parameter, index in self.shards(split(torch.arange(sum(sizes))), -1).items():
            index = index.flatten()
            parts.append(("", index, parameter.detach().float()))
            if (
                self.args.optimizer != "plain"
            ):  # this rank owns only a range of the parameter, or none of it
                if parameter not in self.inner.model_param_gbuf_map:
                    continue
                owned = self.inner._get_model_param_range_map(parameter)["param"]
                index = index[owned.start : owned.end]
            parts.append(("/master", index, parameter.main_param.detach()))
            moments = self.inner.optimizer.state[parameter.main_param]
            parts += [(suffix, index, moments[key]) for suffix, key in common.MOMENTS.items()]
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(
            everyone, [(s, index.numpy(), values.numpy()) for s, index, values in parts]
        )
        flat = {
            suffix: torch.full((sum(sizes) + 1,), math.nan)
            for suffix in ("", "/master", *common.MOMENTS)
        }
        for suffix, index, values in itertools.chain(*everyone):
            flat[suffix][index] = torch.from_numpy(
                values
            ).flatten()  # padding lands in the spare last element
        return {
            name + suffix: tensor if suffix else tensor.bfloat16()
            for suffix, values in flat.items()
            for name, tensor in split(values[:-1]).items()
        }

    def sharded(self, metadata, loading):
        metadata = {
            **metadata,
            "dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True),
        }
        state = {"model": self.model.sharded_state_dict(metadata=metadata)}
        return {
            **state,
            "optimizer": self.optimizer.sharded_state_dict(
                state, is_loading=loading, metadata=metadata
            ),
        }

    def save(self, folder, step):
        args, m = self.args, self.args.model
        metadata = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
        if args.optimizer != "plain":
            metadata["distrib_optim_sharding_type"] = args.optimizer
        recorded = argparse.Namespace(
            **settings(args),
            norm_epsilon=m["rms_norm_eps"],
            swiglu=True,
            group_query_attention=True,
            position_embedding_type="rope",
            rotary_base=m["rope_theta"],
            vocab_size=m["vocab_size"],
            max_position_embeddings=m["max_position_embeddings"],
            padded_vocab_size=padded_vocab(args),
            make_vocab_size_divisible_by=VOCAB_MULTIPLE,
            untie_embeddings_and_output_weights=True,
            data_parallel_size=args.dp,
            use_distributed_optimizer=args.optimizer != "plain",
            ckpt_format="torch_dist",
            overlap_grad_reduce=bool(args.bucket_size),
            ddp_bucket_size=args.bucket_size,
            transformer_impl="local",
        )
        path = os.path.join(folder, f"iter_{step:07d}")
        os.makedirs(path, exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(
            {
                **self.sharded(metadata, False),
                "args": recorded,
                "checkpoint_version": 3.0,
                "iteration": step,
                "opt_param_scheduler": self.scheduler.state_dict(),
            },
            path,
            content_metadata=metadata,
        )
        if dist.get_rank() == 0:
            with open(os.path.join(folder, "latest_checkpointed_iteration.txt"), "w") as file:
                file.write(str(step))

    def prepare_load(self):
        from megatron_cpu import mend_step

        self.step(
            1
        )  # over torch's AdamW, Megatron needs state to load into; NaN weights make all of it NaN
        if self.args.optimizer != "plain":
            mend_step(self.inner)

    def load(self, folder):
        with open(os.path.join(folder, "latest_checkpointed_iteration.txt")) as file:
            path = os.path.join(folder, f"iter_{int(file.read()):07d}")
        self.prepare_load()
        state = dist_checkpointing.load(
            self.sharded(dist_checkpointing.load_content_metadata(path) or {}, True), path
        )
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return state["iteration"]


def add_options(parser):
    parser.add_argument(
        "--optimizer",
        default="fully_reshardable",
        choices=["fully_reshardable", "dp_reshardable", "plain"],
        help="how the distributed optimizer is saved; plain is the non-distributed optimizer",
    )
    parser.add_argument(
        "--bucket-size",
        type=int,
        help="split the gradient buffer into buckets of this many elements",
    )


def command_line(doc, add_options=add_options):
    options = common.command_line(doc, add_options)
    if not re.fullmatch(r"[tpd]p\d+(-[tpd]p\d+)*", options.topology):
        raise SystemExit("the topology must look like tp2-pp2")
    if options.model["tie_word_embeddings"] or options.freeze != "^$":
        raise SystemExit("this oracle has no tied or frozen parameters")
    vars(options).update(
        {"tp": 1, "pp": 1, "dp": 1, **{x[:2]: int(x[2:]) for x in options.topology.split("-")}}
    )
    return options


if (
    __name__ == "__main__"
):  # the writer spawns a helper that imports this file, so the slow imports stay in here
    options = command_line(__doc__)
    from megatron.core import dist_checkpointing
    from megatron.core import parallel_state as mpu
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.transformer import TransformerConfig

    common.launch(
        options.tp * options.pp * options.dp, lambda: common.drive(options, Trainer(options))
    )
