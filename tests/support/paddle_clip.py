"""Makes up the state of ClipGradByAdaptiveNorm for a hybrid Llama checkpoint, from its names."""

import re
import zlib

import numpy as np

from support import paddle_files

EMBEDDING = "llama.embed_tokens.weight"
SETTINGS = {"clip_ratio": 1.03, "beta": 0.98, "epsilon": 1e-8, "start_clip_steps": 1, "steps": 2}


def entry_of(name):
    """The same for a parameter under its plain and its pipeline names."""
    code = zlib.crc32(name.encode())
    norm = np.array([(1 + code % 1000) / 1e5], "f4")
    return {"norm_value": ("eager_tmp_1", norm), "clip_times": code % 7}


def optimizer_files(folder):
    """In the order of PaddleNLP's ranks: pp, sharding, and fastest tp."""

    def position(path):
        at = dict(re.findall(r"(tp|pp|shard)(\d+)", path.name))
        return [int(at.get(axis, 0)) for axis in ("pp", "shard", "tp")]

    return sorted(folder.glob("*.pdopt"), key=position)


def names_of(folder, optimizer):
    """From structured names to static ones."""
    at = dict(re.findall(r"(tp|pp)(\d+)", optimizer.name))
    if (folder / "model_meta.json").exists():
        cells = paddle_files.load(folder / "model_meta.json")["sharding_metas"]
        return cells[f"tp{at.get('tp', '00')}_pp{at.get('pp', '00')}"]["structure_name_mapping"]
    weights = optimizer.name.replace("optimizer", "model_state").replace("pdopt", "pdparams")
    return paddle_files.load(folder / weights)[paddle_files.NAME_TABLE]


def state_of_ranks(folder):
    """Each rank has an entry for the parameters that it has moments for."""
    states = []
    is_tied = paddle_files.load(folder / "config.json").get("tie_word_embeddings")
    for path in optimizer_files(folder):
        keys = [key for key in paddle_files.load(path) if "_moment1" in key]
        state = {}
        for name, static in names_of(folder, path).items():
            if any(key.startswith(f"{static}_") for key in keys):
                state.setdefault(
                    static, entry_of(EMBEDDING if is_tied and "lm_head" in name else name)
                )
        states.append(state | SETTINGS | {"shard_clip": False})
    return states


def add_state(folder, in_scheduler=False):
    states = state_of_ranks(folder)
    for rank, (path, state) in enumerate(zip(optimizer_files(folder), states, strict=True)):
        if in_scheduler:
            with paddle_files.editing(path) as optimizer:
                optimizer["LR_Scheduler"]["adaptive_norm"] = state
        else:
            suffix = f"_{rank}" if len(states) > 1 else ""
            paddle_files.save(folder / f"adaptivenorm_clip_state{suffix}.pth", state)
    if in_scheduler:
        with paddle_files.editing(folder / "scheduler.pdparams") as scheduler:
            scheduler["adaptive_norm"] = states[0]


def plain(states):
    def value(item):
        if not isinstance(item, dict):
            return item
        norm = item["norm_value"][1]
        return norm.dtype.name, norm.tolist(), item["clip_times"]

    return [{key: value(item) for key, item in state.items()} for state in states]


def read_state(folder, in_scheduler=False):
    if in_scheduler:
        files = map(paddle_files.load, optimizer_files(folder))
        return plain(file["LR_Scheduler"]["adaptive_norm"] for file in files)
    paths = sorted(folder.glob("adaptivenorm*"), key=lambda path: (len(path.name), path.name))
    return plain(map(paddle_files.load, paths))
