"""transformers' own quantising and dequantising, for transformers_worker.py."""

import contextlib
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import safetensors.torch
import torch
import transformers
from transformers.integrations import finegrained_fp8, mxfp4
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer


def save(folder, tensors, config):
    Path(folder).mkdir()
    safetensors.torch.save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(config))


@contextlib.contextmanager
def fresh_experts():
    """The loader wraps these methods again for each layer, until they are too deep to call."""
    experts = finegrained_fp8.FP8Experts
    with mock.patch.multiple(experts, __init__=experts.__init__, forward=experts.forward):
        yield


def compare_as_on_gpu(original, coded):
    """Loads a model into fp8 modules, which a CPU's loader would not build. Gives its complaints,
    the tensors that are far from the original's, and the modules that have codes."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(original).architectures[0])
    expected = kind.from_pretrained(original).state_dict()
    with fresh_experts(), mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model, info = kind.from_pretrained(coded, output_loading_info=True)
    state, far, with_codes = model.state_dict(), [], set()
    for name, wanted in expected.items():
        got = state[name].float()
        if state[name].dtype == torch.float8_e4m3fn:
            with_codes.add(name.removesuffix(".weight").rpartition(".")[2])
            got *= state[f"{name}_scale_inv"].repeat_interleave(128, -1).repeat_interleave(128, -2)
        if not torch.allclose(got, wanted.float(), rtol=0.07, atol=1e-4):
            far.append(name)
    complaints = {kind: sorted(map(str, keys)) for kind, keys in info.items() if keys}
    return {"complaints": complaints, "far": far, "with_codes": " ".join(sorted(with_codes))}


def quantise(folder, target):
    """Quantises the tensors of the modules that transformers would replace, as it does on a GPU."""
    settings = transformers.FineGrainedFP8Config()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    finegrained_fp8.replace_with_fp8_linear(model, get_keys_to_not_convert(model), settings)
    modules = dict(model.named_modules())
    operation = finegrained_fp8.Fp8Quantize(SimpleNamespace(quantization_config=settings))
    tensors = {}
    for name, value in safetensors.torch.load_file(f"{folder}/model.safetensors").items():
        is_linear = isinstance(modules.get(name.removesuffix(".weight")), finegrained_fp8.FP8Linear)
        is_converted = is_linear or ".experts." in name
        tensors |= operation.convert({name: value}) if is_converted else {name: value}
    config = json.loads(Path(folder, "config.json").read_text())
    save(target, tensors, config | {"quantization_config": settings.to_dict()})


def dequantise_every_code(coded, expected, dtype):
    """Saves all 256 fp8 codes and all pairs of fp4 codes under many scales, and their values."""
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    codes = torch.arange(256, dtype=torch.uint8)
    fp8 = codes.repeat(256, 64).view(torch.float8_e4m3fn)
    exponents = torch.arange(256).clamp(max=254).to(torch.uint8)
    scales = {
        "fp32": torch.exp(20 * torch.randn(2, 128)),
        "bytes": exponents.view(2, 128),
        "e8m0": exponents.clone().view(2, 128).view(torch.float8_e8m0fnu),
    }
    operation = finegrained_fp8.Fp8Dequantize(None)
    tensors, values = {}, {}
    for name, scale in scales.items():
        tensors |= {f"{name}.weight": fp8.clone(), f"{name}.weight_scale_inv": scale}
        values[f"{name}.weight"] = operation._dequantize_one(fp8, scale, dtype)
    blocks = codes.repeat(256).view(2, 128, 16, 16)
    block_scales = exponents.repeat_interleave(16).view(2, 128, 16)
    tensors |= {"down_proj_blocks": blocks, "down_proj_scales": block_scales}
    values["down_proj"] = mxfp4.convert_moe_packed_tensors(blocks, block_scales, dtype=dtype)
    save(coded, tensors, {"model_type": "new", "quantization_config": {"quant_method": "fp8"}})
    save(expected, values, {})


def pack_experts(folder, target):
    """Replaces the experts of a gpt-oss by random MXFP4."""
    torch.manual_seed(0)
    tensors = safetensors.torch.load_file(f"{folder}/model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 125, shape, dtype=torch.uint8)
    config = json.loads(Path(folder, "config.json").read_text())
    save(target, tensors, config | {"quantization_config": {"quant_method": "mxfp4"}})


def ignored_on_cpu(coded):
    """The stored tensors that the loader leaves out where it dequantises."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(coded).architectures[0])
    return sorted(kind.from_pretrained(coded, output_loading_info=True)[1]["unexpected_keys"])


OFFERED = (compare_as_on_gpu, ignored_on_cpu, quantise, dequantise_every_code, pack_experts)
