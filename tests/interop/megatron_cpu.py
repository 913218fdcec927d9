"""Shims that let Megatron-Core run without a GPU. Import this first.

None decides a name, a shape, an offset or a weight or optimizer tensor in the files. Shim 6 mends
the step count on loading, and shim 7 supplies a stand-in CUDA generator state; the rest answer
questions about the device.
"""

import contextlib
import sys
import types
import typing
import warnings

import torch
import typing_extensions

warnings.filterwarnings(
    "ignore", module="megatron"
)  # a page of notices that Transformer Engine and Apex are absent


def on_cpu(factory):
    def create(*args, **kwargs):
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def cuda_type(tensor, *args, real=torch.Tensor.type, **kwargs):
    result = real(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


# 1. Megatron names two decorators on import. Python 3.11 lacks the first, which only informs type
# checkers. Recent PyTorch has dropped the second, which Megatron replaces with torch.compile.
typing.override = typing_extensions.override
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function
torch._dynamo.config.disable = True  # nothing here is worth compiling

# Core 0.21 imports the SOAP optimizer from a module that is newer than any release of its package.
with contextlib.suppress(ImportError):  # only Muon needs that package
    from emerging_optimizers import soap

    sys.modules["emerging_optimizers.legacy_soap"] = soap

import megatron.core.tensor_parallel as tensor_parallel  # noqa: E402

# 2. The current device is the CPU, and there is nothing to wait for.
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *args: None
# 3. Tensors asked for on "cuda" stay on the CPU.
torch.tensor, torch.zeros = on_cpu(torch.tensor), on_cpu(torch.zeros)
torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
# 4. The optimizers recognise parameters by strings such as "torch.cuda.BFloat16Tensor".
torch.Tensor.type = cuda_type
# 5. Attention forks the CUDA generator for dropout, which is off.
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()


def mend_step(inner):
    """6. Make a distributed optimizer restore the step of torch's AdamW. Affects loading only.

    The fused optimizers used on GPUs count steps per group, as the files do; torch's counts per
    parameter. Unmended, the load asks each parameter for a step no file has, or keeps a stale one,
    and makes them all share one counter.
    """
    load, place = inner.load_state_dict, inner._set_main_param_and_optimizer_states

    def load_state_dict(state):
        step = float(state["optimizer"]["param_groups"][0]["step"])
        inner._set_main_param_and_optimizer_states = lambda p, values: place(
            p, {**values, "step": torch.tensor(step)}
        )
        load(state)
        for entry in inner.optimizer.state.values():
            entry["step"] = torch.tensor(step)

    inner.load_state_dict = load_state_dict


def for_training_loop():
    """7. The further questions that `megatron.training` puts to the device."""
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda *args: types.SimpleNamespace(major=8, minor=0)
    torch.cuda.Stream = lambda *args, **kwargs: types.SimpleNamespace(
        wait_stream=lambda other: None
    )
    torch.cuda.current_stream = torch.cuda.Stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.cuda.memory_allocated = torch.cuda.max_memory_allocated = lambda *args: 0
    torch.cuda.memory_reserved = torch.cuda.max_memory_reserved = lambda *args: 0
    # The one stored value that is not real: 16 zero bytes, the size of a CUDA generator's state.
    torch.cuda.get_rng_state = lambda *args: torch.zeros(16, dtype=torch.uint8)
    torch.cuda.set_rng_state = lambda *args: None


def for_latent_attention():
    """8. MLA gives its attention two head sizes, which the local class does not take. It and the
    prediction layers also ask whether objects are of classes of Transformer Engine's.
    """
    from megatron.core.transformer import multi_latent_attention, multi_token_prediction
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    real = DotProductAttention.__init__

    def create(self, *args, k_channels=None, v_channels=None, **kwargs):
        real(self, *args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = self.num_attention_heads_per_partition * v_channels

    DotProductAttention.__init__ = create
    multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
    multi_latent_attention.QuantizedTensor = ()
    # YaRN fills a cache as it is built, and that is keyed by a CUDA device.
    multi_latent_attention.YarnRotaryEmbedding._get_cached_emb = lambda rope, length, offset, *_: (
        rope._get_emb_and_scale(length, offset)
    )
