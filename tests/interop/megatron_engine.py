"""Stand-ins on a CPU for the GPU libraries that Megatron's and Megatron-Bridge's models ask for.

Those for Transformer Engine are Megatron's own local layers under its class and parameter names.
So Megatron's layer specs, and its sharded_state_dict, still decide every key, shape and cut.
Import this before megatron.bridge, whose classes derive from them.
"""

import importlib.abc
import importlib.machinery
import sys
from unittest import mock

import megatron_cpu
import torch
import transformers.generation.utils  # noqa: F401  whose annotations name what the shims replace

megatron_cpu.for_training_loop()

import megatron.core.extensions.transformer_engine_spec_provider  # noqa: E402
import megatron.core.models.gpt.experimental_attention_variant_module_specs  # noqa: E402
import megatron.core.models.gpt.gpt_layer_specs  # noqa: E402
import megatron.core.ssm.mamba_mixer  # noqa: E402
from megatron.core.models.common.embeddings import RotaryEmbedding  # noqa: E402
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint  # noqa: E402


def add_norm(module, prefix, config, size):
    for name in ["weight"] + ["bias"] * (config.normalization == "LayerNorm"):
        values = torch.zeros(size, dtype=config.params_dtype)
        module.register_parameter(prefix + name, torch.nn.Parameter(values))


def normalise(x, weight, bias, config):
    weight = weight + config.layernorm_zero_centered_gamma
    if bias is None:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, config.layernorm_epsilon)
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, config.layernorm_epsilon)


class WithExtraState:
    """Every module of Transformer Engine has a key for its fp8 state."""

    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        pass


class TENorm(WithExtraState, torch.nn.Module):
    def __init__(self, config, hidden_size, *_, **__):
        super().__init__()
        self.config = config
        add_norm(self, "", config, hidden_size)

    def forward(self, x):
        return normalise(x, self.weight, getattr(self, "bias", None), self.config)


class TEColumnParallelLinear(ColumnParallelLinear):
    pass


class TERowParallelLinear(RowParallelLinear):
    pass


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, config=config, **options)
        add_norm(self, "layer_norm_", config, input_size)
        for name in "weight", "bias":  # Transformer Engine registers them after the norm
            self._parameters[name] = self._parameters.pop(name)

    def forward(self, x):
        bias = getattr(self, "layer_norm_bias", None)
        return super().forward(normalise(x, self.layer_norm_weight, bias, self.config))


class TELinear(WithExtraState, torch.nn.Linear):
    """Megatron asks for this class only for layers that every rank has whole."""

    def __init__(self, input_size, output_size, *, config, bias, parallel_mode, **_):
        super().__init__(input_size, output_size, bias, dtype=config.params_dtype)
        self.parallel_mode = parallel_mode

    def forward(self, x):
        return super().forward(x), None


class TEDotProductAttention(WithExtraState, DotProductAttention):
    def __init__(self, *arguments, k_channels=None, v_channels=None, **options):
        super().__init__(*arguments, **options)
        if v_channels:
            self.hidden_size_per_partition = self.num_attention_heads_per_partition * v_channels

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(
            state, prefix, {"softmax_offset": 0}, sharded_offsets
        )


class MambaNorm(torch.nn.Module):
    """Mamba's gated norm, with only its weight, which Megatron cuts."""

    def __init__(self, size, *, dtype, **_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(size, dtype=dtype))

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets)


def uncached(rope, length, offset=0, *_):
    return rope._get_emb_and_scale(length, offset)


def replace(**values):
    """Megatron's modules import these names from one another, so each has its own binding."""
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            vars(module).update({key: values[key] for key in values.keys() & vars(module).keys()})


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives empty packages for those that Megatron-Bridge imports but its mappings do not use."""

    NAMES = ("diffusers", "modelopt", "omegaconf", "torchvision", "transformer_engine")

    def find_spec(self, name, *_):
        importer = sys._getframe(1)
        while "importlib" in importer.f_code.co_filename:
            importer = importer.f_back
        if name.split(".")[0] in self.NAMES and "megatron/bridge" in importer.f_code.co_filename:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {}) if name[0].isupper() else mock.MagicMock()

        module.__getattr__ = attribute


engine = megatron.core.extensions.transformer_engine
engine.TENorm.__new__ = lambda _, *a, **k: TENorm(*a, **k)  # for the specs that hold it already
replace(**{name: value for name, value in globals().items() if name.startswith("TE")})
for specs in ("gpt_layer_specs", "experimental_attention_variant_module_specs"):
    vars(sys.modules[f"megatron.core.models.gpt.{specs}"]).update(
        HAVE_TE=True,
        TESpecProvider=megatron.core.extensions.transformer_engine_spec_provider.TESpecProvider,
    )
megatron.core.extensions.transformer_engine_spec_provider.is_te_min_version = lambda *_: True
megatron.core.transformer.moe.moe_layer.te_checkpoint = None  # Bridge names it; Core dropped it
replace(HAVE_FLA=True, HAVE_MAMBA_SSM=True, LayerNormImpl=TENorm)
replace(is_inference_column_parallel_linear=lambda layer: False, ExtendedRMSNorm=MambaNorm)
replace(QuantizedTensor=())
replace(warn_process_group_deprecation=lambda *_, **__: None)  # which needs Python 3.12
RotaryEmbedding._get_cached_emb = uncached  # the cache is keyed by a CUDA device
torch.cuda.Stream = torch.cuda.current_stream = mock.MagicMock
torch.ones = megatron_cpu.on_cpu(torch.ones)  # for attention's masks
sys.meta_path.append(Absent())
