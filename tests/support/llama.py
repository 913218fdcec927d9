"""How PaddleNLP's Llama fuses, splits, stages and names its parameters; see paddle_model.py."""

import collections

import numpy as np

from support import paddle_model
from support.paddle_model import is_scalar, trained

EMBEDDING, NORM, HEAD = "llama.embed_tokens.weight", "llama.norm.weight", "lm_head.weight"
ROW_PARALLEL = ("o_proj", "down_proj")


def coded_parameters(job):
    """Whole and unfused, in construction order, with linear weights as [in, out]."""
    hidden, kv = job.hidden, job.hidden // job.heads * job.kv_heads
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden, kv),
        "self_attn.v_proj": (hidden, kv),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (hidden, job.ffn),
        "mlp.up_proj": (hidden, job.ffn),
        "mlp.down_proj": (job.ffn, hidden),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {EMBEDDING: (job.vocab, hidden)}
    for number in range(job.layers):
        shapes |= {f"llama.layers.{number}.{name}.weight": layer[name] for name in layer}
    shapes[NORM] = (hidden,)
    if not job.tie:
        shapes[HEAD] = (hidden, job.vocab)
    dtype = {"bf16": paddle_model.BF16, "fp16": np.float16, "fp32": np.float32}[job.dtype]
    return [trained(name, shape, dtype=dtype) for name, shape in shapes.items()]


def module(parameter):
    return parameter.name.split(".")[-2]


def combine(function, *parameters):
    """Applies `function` to the weights, and to each slot that is shaped like them."""
    first = parameters[0]
    state = {
        slot: array if is_scalar(slot) else function(*(p.state[slot] for p in parameters))
        for slot, array in first.state.items()
    }
    return first.but(weight=function(*(p.weight for p in parameters)), state=state)


def split_axis(parameter, job):
    name = module(parameter)
    if job.tp == 1 or not name.endswith(("_proj", "embed_tokens", "lm_head")):
        return None
    if name in ("embed_tokens", "lm_head"):
        return None if job.vocab % job.tp else int(name == "lm_head" and not job.tie)
    if name in ("k_proj", "v_proj") and job.kv_heads % job.tp:
        return None
    return int(name not in ROW_PARALLEL)


def part_of(parameter, rank, job):
    axis = split_axis(parameter, job)
    if axis is None:
        return parameter
    return combine(lambda a: np.split(a, job.tp, axis)[rank].copy(), parameter).but(split=True)


def fuse(parameters, modules, fused_module, groups):
    """The columns of a fused matrix go group by group, each with its columns of every part."""

    def join(*arrays):
        by_group = zip(*(np.hsplit(array, groups) for array in arrays), strict=True)
        return np.hstack([columns for group in by_group for columns in group])

    for index, parameter in enumerate(parameters):
        if module(parameter) == modules[0]:
            fused = combine(join, *parameters[index : index + len(modules)])
            yield fused.but(name=parameter.name.replace(modules[0], fused_module))
        elif module(parameter) not in modules:
            yield parameter


def stage_of(parameter, job):
    words = parameter.name.split(".")
    ends = {EMBEDDING: 0, NORM: job.layers + 1, HEAD: job.layers + 2}
    item = int(words[2]) + 1 if words[1] == "layers" else ends[parameter.name]
    if job.layers % job.pp == 0:
        layer = min(max(item - 1, 0), job.layers - 1)
        return layer // (job.layers // (job.pp * job.vpp)) % job.pp
    short, longer = divmod(job.layers + 3, job.pp)
    stages = [s for s in range(job.pp) for _ in range(short + (s >= job.pp - longer))]
    return stages[item]


def kind(parameter, job):
    name = module(parameter)
    if name == "lm_head":
        return "llama_lm_head_pipe" if job.pp > 1 else "llama_lm_head"
    if not name.endswith("_proj"):
        return "embedding" if name == "embed_tokens" else "create_parameter"
    if job.sequence_parallel and parameter.split:
        return ("row" if name in ROW_PARALLEL else "column") + "_sequence_parallel_linear"
    return "linear"


def with_static_names(cell, job):
    built = collections.Counter()
    for parameter in cell:
        layer = kind(parameter, job)
        yield parameter.but(static=f"{layer}_{built[layer]}.w_0")
        built[layer] += 1


def cells(parameters, job):
    embedding, *rest = parameters
    if job.tie and job.pp > 1:
        parameters = [embedding.but(name=HEAD), *parameters]
    elif job.tie:
        parameters = [embedding.but(aliases=(HEAD,)), *rest]
    result = {}
    for rank in range(job.tp):
        own = [part_of(parameter, rank, job) for parameter in parameters]
        if job.fuse_qkv:
            groups = job.kv_heads // job.tp
            own = list(fuse(own, ("q_proj", "k_proj", "v_proj"), "qkv_proj", groups))
        if job.fuse_ffn:
            own = list(fuse(own, ("gate_proj", "up_proj"), "gate_up_fused_proj", 1))
        for stage in range(job.pp):
            cell = [parameter for parameter in own if stage_of(parameter, job) == stage]
            result[rank, stage] = list(with_static_names(cell, job))
    return result


def write(folder, job, parameters=None):
    return paddle_model.write(folder, cells(parameters or coded_parameters(job), job), job)
