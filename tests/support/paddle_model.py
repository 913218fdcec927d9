"""A second, plain implementation of how PaddleNLP lays out a checkpoint.

It builds inputs and expected results that no sample covers. cli/test_paddle_model.py holds it to
the real samples. A cell is the list of parameters of one tensor-parallel rank on one stage, and
`cells` is {(tp rank, stage): cell}.
"""

import dataclasses
import math
import zlib

import numpy as np

from support.paddle_files import NAME_TABLE, load, save

BF16 = np.dtype("u2")
DTYPE_CODES = {BF16: 16, np.dtype("f2"): 15, np.dtype("f4"): 10, np.dtype("i8"): 9}
BUFFER_DTYPE_ORDER = [BF16, np.dtype("f2"), np.dtype("f4")]
SCHEDULER = {"last_epoch": 2, "last_lr": 0.0098}
ALIGNMENT = 256


@dataclasses.dataclass
class Parameter:
    name: str
    static: str
    weight: np.ndarray
    # "master", and accumulators by the ends of their keys. Empty unless the optimizer knows it.
    state: dict = dataclasses.field(default_factory=dict)
    aliases: tuple = ()
    split: bool = False
    # Frozen, but in the optimizer's list as the Trainer does by default: v1 gives it an owner.
    listed: bool = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def is_scalar(slot):
    return slot.endswith("pow_acc_0")


def narrow(master, dtype):
    if dtype != BF16:
        return master.astype(dtype)
    bits = master.view("u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(BF16)


def coded(name, slot, shape):
    """fp32 values that differ by name, slot and index. Neighbours differ in bf16 too."""
    index = np.arange(math.prod(shape), dtype="u8")
    mixed = (zlib.crc32(f"{name}/{slot}".encode()) + index * 0x12345F) % 2**26
    return (0x3C000000 + mixed).astype("u4").view("f4").reshape(shape)


def trained(name, shape, static="", dtype=BF16, slots=("moment1_0", "moment2_0")):
    master = coded(name, "master", shape)
    state = {slot: coded(name, slot, shape) for slot in slots}
    state["beta1_pow_acc_0"] = np.array([0.9**3], "f4")
    state["beta2_pow_acc_0"] = np.array([0.999**3], "f4")
    if dtype != np.float32:
        state["master"] = master
    return Parameter(name, static, narrow(master, dtype), state)


# ---- Sharding: each function gives {static name: {shard: range of the padded tensor, or None}}.


def round_up(size, unit):
    return -(-size // unit) * unit


def whole_tensors(known, job):
    order = sorted(known, key=lambda p: -p.weight.size) if job.strategy == "v1" else known
    loads, placed = [0] * job.sharding, {}
    for parameter in order:
        owner = loads.index(min(loads))
        loads[owner] += parameter.weight.size
        placed[parameter.static] = {owner: None}
    return placed


def buffers(known, job):
    for dtype in BUFFER_DTYPE_ORDER:
        buffer = []
        for parameter in (p for p in known if p.weight.dtype == dtype):
            buffer.append(parameter)
            if sum(p.weight.nbytes for p in buffer) >= (job.buffer_mb or 256) * 2**20:
                yield buffer
                buffer = []
        yield buffer


def buffer_slices(known, job):
    placed = {}
    for buffer in buffers(known, job):
        sizes = [
            round_up(p.weight.size, job.sharding * ALIGNMENT // p.weight.itemsize) for p in buffer
        ]
        per_rank, at = sum(sizes) // job.sharding, 0
        for parameter, size in zip(buffer, sizes, strict=True):
            ranges = {
                shard: range(max(shard * per_rank - at, 0), min((shard + 1) * per_rank - at, size))
                for shard in range(job.sharding)
            }
            placed[parameter.static] = {shard: part for shard, part in ranges.items() if part}
            at += size
    return placed


def equal_slices(known, job):
    placed = {}
    for parameter in known:
        size = parameter.weight.size
        aligned = round_up(size, ALIGNMENT // parameter.weight.itemsize)
        per_rank = round_up(aligned, job.sharding) // job.sharding
        sliced = size > (job.segment_size or 2**20)
        placed[parameter.static] = {
            shard: range(shard * per_rank, (shard + 1) * per_rank) if sliced else None
            for shard in range(job.sharding)
        }
    return placed


def place(known, job):
    if job.sharding == 1 or job.strategy in ("v1", "stage2"):
        return whole_tensors(known, job)
    return buffer_slices(known, job) if job.strategy == "v2" else equal_slices(known, job)


# ---- Files.


def cut(array, part):
    if part is None:
        return array
    return np.pad(array.ravel(), (0, part.stop))[part.start : part.stop].copy()


def optimizer_file(known, placed, shard, job):
    tensors, masters = {}, {}
    for parameter in (p for p in known if shard in placed[p.static]):
        part = placed[parameter.static][shard]
        key = ("slice@" if part and job.strategy == "stage3" else "") + parameter.static
        base = key
        if "master" in parameter.state:
            base = parameter.static + ("_fp32_master_0" if job.strategy in ("v1", "v2") else "")
            masters[key] = (base, cut(parameter.state["master"], part))
        for slot, array in parameter.state.items():
            if slot != "master":
                tensors[f"{base}_{slot}"] = array if is_scalar(slot) else cut(array, part)
    if masters:
        pairs = {key: (key, array) for key, array in tensors.items()}
        return {**pairs, "master_weights": masters, "LR_Scheduler": SCHEDULER}
    return {**tensors, "LR_Scheduler": SCHEDULER, NAME_TABLE: {key: key for key in tensors}}


def by_name(parameters):
    own = {parameter.name: parameter for parameter in parameters}
    return own | {alias: parameter for parameter in parameters for alias in parameter.aliases}


def weights_file(parameters):
    named = by_name(parameters)
    table = {name: parameter.static for name, parameter in named.items()}
    return {name: parameter.weight for name, parameter in named.items()} | {NAME_TABLE: table}


def weights_of_shard(cell, placed, shard, job):
    known = [parameter.static for parameter in cell if parameter.state]
    for parameter in cell:
        if parameter.static not in placed:
            owner = 0
        elif parameter.state and parameter.weight.dtype == BF16:
            continue  # the loader rounds the master
        elif job.strategy == "v1":
            (owner,) = placed[parameter.static]
        else:
            owner = known.index(parameter.static) % job.sharding
        if owner == shard:
            yield parameter


def cell_meta(cell, placed, job):
    named = by_name(cell)
    owners = {static: min(shards) for static, shards in placed.items()}
    return {
        "param2rank": owners if job.strategy == "v1" else {},
        "structure_name_mapping": {name: p.static for name, p in named.items()},
        "param_meta": {
            name: [p.weight.shape, DTYPE_CODES[p.weight.dtype], p.split]
            for name, p in named.items()
        },
        "sharding_strategy": "Sharding" + job.strategy.upper(),
        "enable_overlap": False,
    }


def file_name(stem, extension, job, tp, stage, shard=None):
    parts = [f"tp{tp:02}"] * (job.tp > 1) + [f"pp{stage:02}"] * (job.pp > 1)
    if shard is not None and job.sharding > 1:
        parts.append(f"shard{shard:02}")
    return ".".join(filter(None, [stem, "_".join(parts), extension]))


def write_cell(folder, cell, rank, job):
    known = [p for p in cell if p.state or (p.listed and job.strategy == "v1")]
    placed = place(known, job)
    for shard in range(job.sharding):
        optimizer = optimizer_file(known, placed, shard, job)
        save(folder / file_name("optimizer", "pdopt", job, *rank, shard), optimizer)
        if job.sharded_variant:
            weights = weights_file(list(weights_of_shard(cell, placed, shard, job)))
            save(folder / file_name("model_state", "pdparams", job, *rank, shard), weights)
    if not job.sharded_variant:
        save(folder / file_name("model_state", "pdparams", job, *rank), weights_file(cell))
    return cell_meta(cell, placed, job)


def config(job):
    return {
        "model_type": job.model,
        "dtype": {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}[job.dtype],
        "vocab_size": job.vocab,
        "hidden_size": job.hidden,
        "intermediate_size": job.ffn,
        "num_hidden_layers": job.layers,
        "num_attention_heads": job.heads,
        "num_key_value_heads": job.kv_heads,
        "tie_word_embeddings": job.tie,
        "tensor_parallel_degree": job.tp,
        "fuse_attention_qkv": job.fuse_qkv,
        "fuse_attention_ffn": job.fuse_ffn,
    }


def write(folder, cells, job):
    folder.mkdir()
    metas = {
        f"tp{tp:02}_pp{stage:02}": write_cell(folder, cell, (tp, stage), job)
        for (tp, stage), cell in cells.items()
    }
    if job.sharded_variant:
        degrees = {"pp": job.pp, "mp": job.tp, "sharding": job.sharding, "vpp": 1}
        parallel = {f"{kind}_degree": degree for kind, degree in degrees.items()}
        save(folder / "model_meta.json", {"parallel_config": parallel, "sharding_metas": metas})
    save(folder / "config.json", config(job))
    save(folder / "scheduler.pdparams", SCHEDULER)
    save(folder / "trainer_state.json", {"global_step": SCHEDULER["last_epoch"]})
    return folder


def read_single(folder):
    """The parameters of a checkpoint of one rank. A tied head is left out."""
    weights, optimizer = load(folder / "model_state.pdparams"), load(folder / "optimizer.pdopt")
    masters = optimizer.get("master_weights", {})
    parameters = {}
    for name, static in weights[NAME_TABLE].items():
        base, master = masters.get(static, (static, None))
        state = {
            key.removeprefix(base + "_"): value[1] if masters else value
            for key, value in optimizer.items()
            if key.startswith(base + "_")
        }
        if master is not None:
            state["master"] = master
        parameters.setdefault(static, Parameter(name, static, weights[name], state))
    return list(parameters.values())
