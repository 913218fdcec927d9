#!/usr/bin/env python3
"""Write and resume unified and flex checkpoints with the real Trainers, on CPU.

    paddle_formers.py save   --format FORMAT [options] OUT        train --steps steps, save into OUT
    paddle_formers.py resume --format FORMAT [options] CKPT OUT   load CKPT, train one step, save

The installed library is the Trainer: PaddleFormers 1.x, PaddleFormers 0.4 or PaddleNLP. Every
topology starts from the same weights and minimises sum(p*p)/2 without clipping, so all reach the
same logical state bit for bit (keep --sharding a power of two). Before a resume all state is set
to NaN, so whatever the loader skips makes the run fail. `--expected FILE` (one rank only) dumps
the state from memory, not from the files.
Paddle's rendezvous store listens on every interface while a run of several ranks lasts.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import traceback
import types
import zlib

os.environ.update(
    OMP_NUM_THREADS="1", PADDLE_DISTRI_BACKEND="gloo", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1"
)
import ml_dtypes
import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import tensor_fusion_helper
from safetensors.numpy import save_file

NLP = importlib.util.find_spec("paddleformers") is None
models, training = (
    importlib.import_module(("paddlenlp." if NLP else "paddleformers.") + m)
    for m in ("transformers", "trainer")
)
Trainer, TrainingArguments = training.Trainer, training.TrainingArguments
FORMERS_1 = "tensor_model_parallel_size" in TrainingArguments.__dataclass_fields__
TP, PP, SHARDING = (
    ("tensor_model_parallel_size", "pipeline_model_parallel_size", "sharding_parallel_size")
    if FORMERS_1
    else ("tensor_parallel_degree", "pipeline_parallel_degree", "sharding_parallel_degree")
)
CLASSES = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3-moe": "Qwen3Moe",
    "ernie": "Ernie4_5",
    "ernie-moe": "Ernie4_5_Moe",
}


def shim_cpu(first_port):
    """Supply what the CPU wheel lacks. None of this chooses a name or a layout."""
    tensor_fusion_helper.__current_device_type__ = (
        "gpu"  # no CPU entry in its table: use the GPU's 256 B alignment
    )
    paddle.device.synchronize = lambda *a, **k: None
    paddle.Tensor.cuda = lambda self, *a, **k: (
        self.detach().clone()
    )  # the flex loader stages shards on "the GPU"
    paddle.Tensor.pin_memory = paddle.Tensor.cpu = paddle.Tensor.cuda  # the EMA needs real copies
    dist.ParallelEnv._device_id = 0
    adamw, make_group, stores = paddle._C_ops.adamw_, dist.collective._new_process_group_impl, []

    def group_with_own_store(backend, store, rank, size, name, *args, **kwargs):
        """Gloo groups overwrite each other's addresses in a shared store: give each its own."""
        if rank == 0:
            store.set("port" + name, str(free_port(first_port)))
        stores.append(
            paddle.base.core.TCPStore(
                "127.0.0.1", int(store.get("port" + name)), rank == 0, size, 120
            )
        )
        return make_group(backend, stores[-1], rank, size, name, *args, **kwargs)

    def adamw_bf16(p, grad, lr, m1, m2, m2max, b1, b2, master, *rest):
        """The CPU kernel is fp32 only: run it on the master, then round into the parameter."""
        if any(
            t is not None and t.size != p.size for t in (m1, m2, master)
        ):  # the kernel would not notice
            raise SystemExit(f"NOT LOADED (optimizer state of the wrong size): {p.name}")
        if master is None:
            return adamw(p, grad, lr, m1, m2, m2max, b1, b2, master, *rest)
        out = adamw(
            master,
            grad.astype("float32"),
            lr,
            m1,
            m2,
            m2max,
            b1,
            b2,
            None,
            *rest[:-3],
            False,
            *rest[-2:],
        )
        paddle.assign(master.astype(p.dtype), p)
        return out

    def reduce_scatter(out, full, op=dist.ReduceOp.SUM, group=None, sync_op=True):
        """Gloo has no reduce_scatter: reduce everything and keep this rank's part."""
        total = full.clone()
        task = dist.all_reduce(total, op=op, group=group)
        paddle.assign(total.reshape([group.nranks, -1])[group.rank], out)
        return task

    def add_bf16(x, y):
        """The EMA adds bf16 weights, for which there is no CPU kernel."""
        if x.dtype != paddle.bfloat16 or not paddle.is_tensor(y):
            return add(x, y)
        return add(x.astype("float32"), y.astype("float32")).astype(x.dtype)

    add, paddle.Tensor.__add__ = paddle.Tensor.__add__, add_bf16
    all_reduce = dist.stream.all_reduce  # Gloo has no calculation stream
    dist.stream.all_reduce = lambda *a, **k: all_reduce(*a, **{**k, "use_calc_stream": False})
    paddle._C_ops.adamw_, dist.reduce_scatter = adamw_bf16, reduce_scatter
    dist.collective._new_process_group_impl = group_with_own_store


def poison_new_optimizer_state():
    """Moments and beta powers are born NaN, so only the loader can give them usable values."""
    add = paddle.optimizer.Optimizer._add_accumulator
    paddle.optimizer.Optimizer._add_accumulator = lambda *a, **k: add(
        *a, **{**k, "fill_value": float("nan")}
    )


def make_config(a):
    extra = (
        {
            "moe_num_experts": 4,
            "moe_k": 2,
            "moe_intermediate_size": a.ffn // 2,
            "moe_layer_start_index": 1,
            "moe_layer_end_index": a.layers - 1,
            "moe_num_shared_experts": a.shared_experts,
            "num_nextn_predict_layers": 0,
            "moe_group": "mp" if a.tp > 1 else "dummy",
        }
        if a.model == "ernie-moe"
        else {}
    )
    if a.model == "qwen3-moe":
        extra = {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": a.ffn // 2,
            "mlp_only_layers": [0],
        }
    return getattr(models, CLASSES[a.model] + "Config")(
        vocab_size=a.vocab,
        hidden_size=a.hidden,
        intermediate_size=a.ffn,
        num_hidden_layers=a.layers,
        num_attention_heads=a.heads,
        num_key_value_heads=a.kv_heads,
        head_dim=a.hidden // a.heads,
        max_position_embeddings=32,
        tie_word_embeddings=a.tie,
        dtype="bfloat16",
        **extra,
    )


def write_hf_weights(a, folder):
    """The initial weights, unfused and [out, in] as in Hugging Face; each seeded by its name."""
    h, kv = a.hidden, a.hidden // a.heads * a.kv_heads
    shapes = {"model.embed_tokens.weight": (a.vocab, h), "model.norm.weight": (h,)}
    if not a.tie:
        shapes["lm_head.weight"] = (a.vocab, h)
    for i in range(a.layers):
        layer = {
            "input_layernorm": (h,),
            "post_attention_layernorm": (h,),
            "self_attn.q_proj": (h, h),
            "self_attn.k_proj": (kv, h),
            "self_attn.v_proj": (kv, h),
            "self_attn.o_proj": (h, h),
        }
        mlps = {"mlp": a.ffn}
        if a.model == "qwen2":
            shapes.update(
                {
                    f"model.layers.{i}.self_attn.{x}_proj.bias": (n,)
                    for x, n in zip("qkv", (h, kv, kv), strict=True)
                }
            )
        if a.model.startswith("qwen3"):
            layer.update({f"self_attn.{x}_norm": (h // a.heads,) for x in "qk"})
        if a.model.endswith("-moe") and i > 0:
            mlps, layer["mlp.gate"] = {f"mlp.experts.{e}": a.ffn // 2 for e in range(4)}, (4, h)
        if a.model == "ernie-moe" and i > 0:
            if a.shared_experts:
                mlps["mlp.shared_experts"] = a.ffn // 2 * a.shared_experts
            shapes[f"model.layers.{i}.mlp.moe_statics.e_score_correction_bias"] = (1, 4)
        for m, f in mlps.items():
            layer.update(
                {m + ".gate_proj": (f, h), m + ".up_proj": (f, h), m + ".down_proj": (h, f)}
            )
        shapes.update({f"model.layers.{i}.{k}.weight": s for k, s in layer.items()})

    def draw(key, shape):
        return np.random.RandomState([a.seed, zlib.crc32(key.encode())]).standard_normal(shape)

    os.makedirs(folder)
    weights = {k: draw(k, s).astype(ml_dtypes.bfloat16) for k, s in shapes.items()}
    is_paddle_layout = NLP or (not FORMERS_1 and a.model == "llama")
    if is_paddle_layout:  # these want their own prefix, [in, out] matrices and bf16 as uint16
        weights = {
            k.replace("model.", a.model + "."): (w if "embed" in k else w.T).copy().view("uint16")
            for k, w in weights.items()
        }
    save_file(
        weights,
        folder + "/model.safetensors",
        metadata={"format": "np" if is_paddle_layout else "pt"},
    )


def require_finite(model, when):
    bad = [
        k
        for k, p in model.state_dict().items()
        if not np.isfinite(p.astype("float32").numpy()).all()
    ]
    if bad:
        raise SystemExit(f"NOT LOADED ({when}): {bad}")


class ElementwiseTrainer(Trainer):
    def training_step(self, model, inputs, *_, **__):
        require_finite(self.model, "weight")
        loss = (
            sum(
                (p.astype("float32") ** 2).sum()
                for p in self.model.parameters()
                if not p.stop_gradient
            )
            / 2
        )
        loss.backward()
        return loss.detach()

    def _save_checkpoint(self, *a, **k):
        require_finite(
            self.model, "master weight, moment or beta power"
        )  # a NaN in any has reached the weight
        super()._save_checkpoint(*a, **k)


def dump_expected(trainer, path):
    state, out = trainer.optimizer.state_dict(), {}
    for name, p in trainer.model.state_dict().items():
        out[name] = p.numpy().view(ml_dtypes.bfloat16) if p.dtype == paddle.bfloat16 else p.numpy()
        master = state["master_weights"].get(p.name)
        if master is not None:
            out[name + "/master"] = master.numpy()
        for m in () if p.stop_gradient else ("moment1", "moment2"):
            out[f"{name}/{m}"] = state[f"{p.name if master is None else master.name}_{m}_0"].numpy()
    save_file({k: np.ascontiguousarray(v) for k, v in out.items()}, path)


class SaveAndStop(training.TrainerCallback):
    def __init__(self, last_step):
        self.last_step = last_step

    def on_step_end(self, args, state, control, **_):
        control.should_save = control.should_training_stop = state.global_step == self.last_step


def training_arguments(a):
    fmt = "sharding_io" if a.format == "hybrid" else a.format + "_checkpoint"
    options = {
        TP: a.tp,
        PP: a.pp,
        SHARDING: a.sharding,
        "sharding": "stage1" if a.sharding > 1 else "",
    }
    v2 = a.strategy == "v2" and a.sharding > 1
    options.update(
        {"split_param": v2}
        if FORMERS_1
        else {"sharding_parallel_config": "split_param" if v2 else ""}
    )
    options.update(
        {"unified_checkpoint": True}
        if NLP
        else {
            "save_checkpoint_format": fmt,
            "load_checkpoint_format": fmt,
            "save_rng_states": False,
        }
    )
    if a.format == "hybrid":
        options["save_to_hf"] = False  # or the weights are not saved as .pdparams
    options.update(json.loads(a.args))
    return TrainingArguments(
        output_dir="run",
        logging_dir="log",
        report_to=[],
        device="cpu",
        bf16=True,
        fp16_opt_level="O2",
        amp_master_grad=True,
        max_steps=100 if a.decay else a.steps,
        save_steps=1000,
        learning_rate=0.01,
        weight_decay=0.0,
        lr_scheduler_type="linear" if a.decay else "constant",
        max_grad_norm=0.0,
        per_device_train_batch_size=1,
        ignore_data_skip=True,
        skip_profile_timer=True,
        **options,
    )


def run_rank(a):
    shim_cpu(a.first_port)
    # Qwen's Deprecated classes use nothing of PaddleFleet, but their module imports it.
    provider = types.SimpleNamespace(GPTModelProvider=type("Provider", (), {}))
    sys.modules["paddleformers.transformers.gpt_provider"] = provider
    args = training_arguments(a)
    if a.ckpt and a.format == "flex" and args.world_size == 1:
        dist.fleet.init(
            is_collective=True
        )  # the flex loader asks for the topology even on one rank
    config = make_config(a)
    config.update({TP: a.tp, PP: a.pp, "tensor_parallel_rank": args.tensor_parallel_rank})
    if a.fuse:
        config.update({"fuse_attention_qkv": True, "fuse_attention_ffn": True})
    name = CLASSES[a.model] + "ForCausalLM" + ("Pipe" if a.pp > 1 else "")
    needs_fleet = FORMERS_1 and a.model.startswith("qwen")  # PaddleFleet has no CPU build
    cls = getattr(models, name + "Deprecated" * needs_fleet)
    model = cls.from_pretrained(
        "hf", config=config, dtype="bfloat16", **({} if NLP else {"convert_from_hf": True})
    )
    if a.ckpt:
        poison_new_optimizer_state()
        for p in model.state_dict().values():
            paddle.assign(paddle.full(p.shape, float("nan")).astype(p.dtype), p)
    data = [{"input_ids": np.zeros(4, "int64")}] * 256
    trainer = ElementwiseTrainer(model=model, args=args, train_dataset=data)
    trainer.add_callback(SaveAndStop(a.steps))
    trainer.train(resume_from_checkpoint=a.ckpt)
    if a.expected:
        dump_expected(trainer, a.expected)


def free_port(first):
    for port in range(first + os.getpid() * 37 % 900, first + 1000):
        with socket.socket() as s:
            try:
                s.bind(("127.0.0.1", port))
                return port
            except OSError:
                pass
    raise SystemExit("no free port")


def launch(a, run_rank=run_rank):
    """Fork one process per rank, as importing Paddle is slow. True if all succeed."""
    world, port, ranks = a.tp * a.pp * a.sharding, free_port(a.first_port), {}
    ends = [f"127.0.0.1:{port + r}" for r in range(world)]
    for r in range(world):
        pid = os.fork()
        if pid:
            ranks[pid] = r
            continue
        log = os.open(f"rank{r}.log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2), signal.alarm(a.timeout)
        os.environ.update(FLAGS_selected_gpus=str(r))
        if world > 1:
            os.environ.update(
                PADDLE_TRAINER_ID=str(r),
                PADDLE_RANK_IN_NODE=str(r),
                PADDLE_TRAINERS_NUM=str(world),
                PADDLE_LOCAL_SIZE=str(world),
                PADDLE_CURRENT_ENDPOINT=ends[r],
                PADDLE_MASTER=ends[0],
                PADDLE_TRAINER_ENDPOINTS=",".join(ends),
            )
            dist.parallel._global_parallel_env = (
                None  # forget the single-process view cached at import
            )
        try:
            run_rank(a)
            if world > 1:
                dist.barrier()
        except BaseException:
            traceback.print_exc(), sys.stderr.flush(), os._exit(1)
        os._exit(0)
    while ranks:
        pid, status = os.wait()
        r = ranks.pop(pid, None)
        if status and r is not None:
            for other in ranks:
                os.kill(other, signal.SIGKILL), os.waitpid(other, 0)
            with open(f"rank{r}.log", errors="replace") as log:
                print(f"rank {r} failed ({status}):\n{log.read()[-3000:]}", file=sys.stderr)
            return False
    return True


def parse_arguments():
    p = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    p.add_argument("command", choices=["save", "resume"])
    p.add_argument("paths", nargs="+", type=os.path.abspath, metavar="[CKPT] OUT")
    p.add_argument("--format", choices=["unified", "flex", "hybrid"], required=True)
    p.add_argument("--strategy", choices=["v1", "v2"], default="v1")
    p.add_argument("--model", choices=CLASSES, default="llama")
    p.add_argument("--tie", action="store_true", help="share lm_head with the embedding")
    p.add_argument(
        "--fuse",
        action="store_true",
        help="PaddleNLP: fuse qkv and gate/up (ERNIE in 1.2 always does)",
    )
    p.add_argument("--decay", action="store_true", help="use the schedule of paddle_hybrid.py")
    p.add_argument("--args", default="{}", help="further TrainingArguments, as JSON")
    p.add_argument("--expected", type=os.path.abspath, help="write the final logical state here")
    p.add_argument("--logs", type=os.path.abspath, help="keep the ranks' logs in this folder")
    for name, default in {
        "tp": 1,
        "pp": 1,
        "sharding": 1,
        "steps": 2,
        "seed": 1,
        "vocab": 24,
        "hidden": 32,
        "ffn": 40,
        "layers": 2,
        "heads": 8,
        "kv_heads": 4,
        "shared_experts": 0,
        "first_port": 22000,
        "timeout": 180,
    }.items():
        p.add_argument("--" + name.replace("_", "-"), type=int, default=default)
    a = p.parse_args()
    if NLP and a.format == "flex":
        p.error("PaddleNLP has no flex checkpoint")
    a.ckpt, out = a.paths[0] if a.command == "resume" else None, a.paths[-1]
    if (
        len(a.paths) != 1 + bool(a.ckpt)
        or os.path.exists(out)
        or (a.expected and a.tp * a.pp * a.sharding > 1)
    ):
        p.error("give [CKPT] OUT, with OUT not yet existing; --expected needs a single rank")
    return a, out


def main():
    a, out = parse_arguments()
    if a.ckpt:
        a.steps = paddle.load(a.ckpt + "/scheduler.pdparams")["last_epoch"] + 1
    with tempfile.TemporaryDirectory() as work:
        os.chdir(
            work
        )  # relative paths only, because the Trainer pickles its arguments into the checkpoint
        write_hf_weights(a, "hf")
        ok = launch(a)
        if a.logs:
            shutil.copytree(
                ".", a.logs, ignore=shutil.ignore_patterns("hf", "run"), dirs_exist_ok=True
            )
        if not ok:
            raise SystemExit(1)
        shutil.copytree(f"run/checkpoint-{a.steps}", out)
    print(f"{a.command}: step {a.steps} written to {out}")


if __name__ == "__main__":
    main()
