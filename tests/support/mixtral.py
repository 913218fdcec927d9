"""How PaddleNLP stores a Mixtral under expert parallelism; see paddle_model.py."""

import collections
import re
import shutil

import numpy as np

from support import llama, paddle_model
from support.paddle_files import editing
from support.paddle_model import trained

EXPERT = re.compile(r"(?<=\.experts\.)\d+")
SPLIT_AXES = {"embed_tokens": 0, "o_proj": 0, "w2": 0, "w1": 1, "w3": 1, "lm_head": 1}
KINDS = {"embed_tokens": "embedding", "lm_head": "mixtral_lm_head"}


def coded_parameters(job):
    """A Llama's, with an fp32 router and experts for each MLP."""
    parameters = []
    for parameter in llama.coded_parameters(job):
        name = parameter.name.replace("llama.", "mixtral.")
        if ".mlp." not in name:
            parameters.append(parameter.but(name=name))
        elif "gate_proj" in name:
            moe = name.replace("mlp.gate_proj.weight", "block_sparse_moe")
            router = trained(f"{moe}.gate.weight", (job.hidden, job.experts), dtype=np.float32)
            parameters.append(router)
            wide = job.hidden, job.ffn
            for expert in range(job.experts):
                for layer, shape in ("w1", wide), ("w2", wide[::-1]), ("w3", wide):
                    parameters.append(trained(f"{moe}.experts.{expert}.{layer}.weight", shape))
    return parameters


def part_of(parameter, rank, job):
    name = llama.module(parameter)
    axis = SPLIT_AXES.get(name, 1 if name.endswith("_proj") else None)
    if axis is None or job.tp == 1:
        return parameter
    part = llama.combine(lambda a: np.split(a, job.tp, axis)[rank].copy(), parameter)
    return part.but(split=True)


def stage_of(parameter, job):
    return llama.stage_of(parameter.but(name=parameter.name.replace("mixtral.", "llama.")), job)


def with_static_names(cell):
    built = collections.Counter()
    for parameter in cell:
        name = llama.module(parameter)
        kind = KINDS.get(name, "create_parameter" if name.endswith("norm") else "linear")
        yield parameter.but(static=f"{kind}_{built[kind]}.w_0")
        built[kind] += 1


def of_expert_rank(parameters, rank, job, local):
    each, own = job.experts // job.ep, []
    for parameter in parameters:
        found = EXPERT.search(parameter.name)
        if not found:
            own.append(parameter)
        elif int(found[0]) // each == rank:
            number = int(found[0]) % each if local else found[0]
            own.append(parameter.but(name=EXPERT.sub(str(number), parameter.name)))
        if job.tp > 1 and llama.module(own[-1]) == "w3" and llama.module(own[-2]) == "w2":
            own[-2:] = own[-1], own[-2]  # a split expert builds w3 first
    return own


def cells(parameters, job):
    return {
        (rank, stage): list(
            with_static_names(
                part_of(p, rank, job) for p in parameters if stage_of(p, job) == stage
            )
        )
        for rank in range(job.tp)
        for stage in range(job.pp)
    }


def keep_experts_only(folder, own, job):
    for rank, cell in own.items():
        experts = tuple(p.static for p in cell if EXPERT.search(p.name))
        for shard in range(job.sharding):
            name = paddle_model.file_name("optimizer", "pdopt", job, *rank, shard)
            with editing(folder / name) as state:
                masters = state.pop("master_weights", {})
                kept = {key: value for key, value in state.items() if key.startswith(experts)}
                state.clear()
                state["master_weights"] = {k: v for k, v in masters.items() if k in experts}
                state.update(kept)


def write(folder, job, parameters=None, local=False):
    """Each expert rank writes as a dense job would, but for the end of its files' names."""
    parameters = parameters or coded_parameters(job)
    folder.mkdir()
    for rank in reversed(range(job.ep)):
        own = cells(of_expert_rank(parameters, rank, job, local), job)
        part = paddle_model.write(folder / "part", own, job)
        if rank > 0:
            keep_experts_only(part, own, job)
        for file in part.iterdir():
            stem = file.stem
            if job.ep > 1 and stem.startswith(("model_state", "optimizer")):
                stem += f"{'_' if '.' in stem else '.'}moe{rank:02}"
            file.rename(folder / (stem + file.suffix))
        shutil.rmtree(part)
    with editing(folder / "config.json") as config:
        config["num_local_experts"] = job.experts
    return folder
