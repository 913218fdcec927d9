"""A worker whose jobs call reshard.torch.save. PYTHONPATH must have the package."""

import copy
import json
import logging
import os
import resource
import signal
import threading
from pathlib import Path

from torch_ranks import on_ranks  # isort: skip

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch_loading import (
    OPTIMIZERS,
    Net,
    build,
    local,
    parallelize,
    poison,
    require_same,
    require_same_job,
    sharded,
    take_step,
    whole,
)
from worker import answer_calls

import reshard
import reshard.torch
from reshard.torch import _save


def mapped(state, function):
    if isinstance(state, dict):
        return {key: mapped(value, function) for key, value in state.items()}
    if isinstance(state, list):
        return [mapped(value, function) for value in state]
    return function(state) if torch.is_tensor(state) else copy.deepcopy(state)


def state_of(model, optimizers):
    if not optimizers:
        return {"model": get_model_state_dict(model)}
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizers), strict=True))


def require_same_state(got, want, where="the state"):
    assert isinstance(got, torch.Tensor if torch.is_tensor(want) else type(want)), where
    if torch.is_tensor(want):
        require_same(got, want, where)
    elif isinstance(want, dict):
        assert got.keys() == want.keys(), where
        for key in want:
            require_same_state(got[key], want[key], f"{where}.{key}")
    elif isinstance(want, list):
        for index, pair in enumerate(zip(got, want, strict=True)):
            require_same_state(*pair, f"{where}.{index}")
    else:
        assert got == want, where


def spoil(state):
    """Changes every tensor and setting of a job's state in place."""
    mapped(state, lambda tensor: local(tensor).fill_(77))


def require_stock_load(path, model, optimizers, expected):
    state = state_of(model, optimizers)
    spoil(state)
    dcp.load(state, checkpoint_id=path)
    require_same_state(state, expected)


def failure(future):
    error = future.exception()
    return error and f"{type(error).__name__}: {error}"


# ---- Models of transformers. ----


def llama_job(config, way, lr):
    torch.manual_seed(0)
    model = parallelize(build(config), way)
    groups = [[p for p in model.parameters() if (p.dim() > 1) == wide] for wide in (True, False)]
    groups = [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}]
    return model, torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.9 + lr), foreach=False)


def save_llama(folder, config, way):
    """The state is spoilt as soon as `save` returns, and the job communicates meanwhile."""
    model, optimizer = llama_job(config, way, lr=0.01)
    for step in range(2):
        tokens = (torch.arange(12).reshape(2, 6) + step) % 11
        with torch.compiler.set_stance("force_eager"):
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
    state = state_of(model, [optimizer])
    expected = mapped(state, whole)
    future = reshard.torch.save(f"{folder}/saved", model, optimizer, step=2)
    spoil(state)
    optimizer.param_groups[0]["lr"] = 5.0
    for round_number in range(20 * dist.is_initialized()):
        total = torch.tensor([round_number])
        dist.all_reduce(total)
        assert total == round_number * dist.get_world_size()
    report = future.result()
    assert report["has_optimizer"]
    assert '"optimizer": optimizer_state' in report["resume_with"]
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save(expected, f"{folder}/expected.pt")
    return report["notes"]


def load_llama(folder, config, way):
    expected = torch.load(f"{folder}/expected.pt")
    model, optimizer = llama_job(config, way, lr=0.03)
    require_stock_load(f"{folder}/saved", model, [optimizer], expected)
    model, optimizer = llama_job(config, way, lr=0.03)
    assert reshard.torch.load(f"{folder}/saved", poison(model), optimizer)["step"] == 2
    require_same_state(state_of(model, [optimizer]), expected)


def load_otherwise(folder):
    """Without a job to give the keys, and as an export."""
    import transformers

    expected = torch.load(f"{folder}/expected.pt")
    dcp_to_torch_save(f"{folder}/saved", f"{folder}/whole.pt")
    require_same_state(torch.load(f"{folder}/whole.pt"), expected | {"step": 2})
    reshard.convert(f"{folder}/saved", f"{folder}/hf", to="hf")
    exported = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/hf")
    require_same_state(dict(exported.state_dict()), dict(expected["model"]))
    return json.loads(Path(f"{folder}/saved/config.json").read_text())["architectures"]


def save_adapters(folder, config):
    def job():
        lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        torch.manual_seed(0)
        model = sharded(peft.get_peft_model(build(config), lora))
        return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    model, optimizer = job()
    expected = mapped(state_of(model, [optimizer]), whole)
    reshard.torch.save(f"{folder}/saved", model, optimizer).result()
    require_stock_load(f"{folder}/saved", model, [optimizer], expected)
    model, optimizer = job()
    reshard.torch.load(f"{folder}/saved", poison(model), optimizer)
    require_same_state(state_of(model, [optimizer]), expected)


# ---- Models without a family. ----


def trained_net(kind, is_sharded=True):
    """PyTorch's Adafactor and Muon cannot step on these DTensors."""
    net = Net()
    net.idle.weight.requires_grad_(False)  # dcp.load asks for the state of all that are trained
    net = sharded(net) if is_sharded and kind not in ("adafactor", "muon") else net
    optimizers = OPTIMIZERS[kind](net)
    for step in (1, 2):
        take_step(net, optimizers, step)
    return net, optimizers


def save_optimizers(folder):
    """The saves follow each other without a wait, from one buffer."""
    futures = []
    for kind in OPTIMIZERS:
        net, optimizers = trained_net(kind)
        expected = mapped(state_of(net, optimizers), whole)
        futures.append(reshard.torch.save(f"{folder}/{kind}", net, optimizers, step=2))
        assert all(future.done() or future.result() for future in futures[:-1])
        if dist.get_rank() == 0:
            torch.save(expected, f"{folder}/{kind}.pt")
    return [failure(future) for future in futures]


def load_optimizers(folder):
    for kind in OPTIMIZERS:
        expected = torch.load(f"{folder}/{kind}.pt")
        try:
            require_stock_load(f"{folder}/{kind}", *trained_net(kind), expected)
            net, optimizers = trained_net(kind)
            spoil(state_of(net, optimizers))
            assert reshard.torch.load(f"{folder}/{kind}", net, optimizers)["step"] == 2
            require_same_state(state_of(net, optimizers), expected)
        except Exception as error:
            raise RuntimeError(kind) from error


class Odd(nn.Module):
    """Strided shards, other layouts and types, adapters of its own, and state that is no tensor."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for name, shape, placement in (
            ("rows", (12, 5), _StridedShard(0, split_factor=2)),
            ("columns", (3, 12), _StridedShard(1, split_factor=2)),
            ("experts", (2, 3, 7), Shard(2)),
        ):
            values = distribute_tensor(torch.randn(shape).bfloat16(), mesh, [placement])
            self.register_parameter(name, nn.Parameter(values))
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.conv.lora_A = nn.Linear(3, 1, bias=False)
        self.conv.lora_B = nn.Linear(1, 3, bias=False)
        self.register_buffer("angles", torch.randn(5, dtype=torch.complex64))
        self.register_buffer("mask", torch.rand(4, 4) > 0.5)
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.register_buffer("of_rank", torch.full((3,), dist.get_rank()))
        self.notes = {"scale": (1.5, "x"), "history": [torch.ones(2), None]}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def save_odd(folder):
    net = Odd()
    optimizer = torch.optim.AdamW(net.parameters(), lr=torch.tensor(0.25), foreach=False)
    expected = mapped(state_of(net, [optimizer]), whole)
    future = reshard.torch.save(f"{folder}/odd", net, optimizer)
    net.notes["scale"] = None
    optimizer.param_groups[0]["lr"].fill_(3)
    future.result()
    if dist.get_rank() == 0:
        torch.save(expected, f"{folder}/odd.pt")


def load_odd(folder):
    dcp_to_torch_save(f"{folder}/odd", f"{folder}/whole.pt")
    require_same_state(torch.load(f"{folder}/whole.pt"), torch.load(f"{folder}/odd.pt"))
    assert reshard.verify(f"{folder}/odd")["ok"]


def save_steps(folder):
    """The loop's step is not the optimizer's count, which must survive conversions."""
    net, optimizers = trained_net("fused", is_sharded=False)
    reshard.torch.save(f"{folder}/later", net, optimizers, step=2000).result()
    reshard.torch.save(f"{folder}/unsaid", net, optimizers).result()
    reshard.torch.save(f"{folder}/weights", net, step=5).result()
    reshard.convert(f"{folder}/later", f"{folder}/native", to="native")
    reshard.convert(f"{folder}/native", f"{folder}/again", to="dcp", sharding=2)
    steps = {"weights": reshard.torch.load(f"{folder}/weights", Net())["step"]}
    for name in ("later", "unsaid", "native", "again"):
        other, others = trained_net("fused", is_sharded=False)
        take_step(other, others, 9)
        steps[name] = reshard.torch.load(f"{folder}/{name}", other, others)["step"]
        require_same_job(other, others, net, optimizers)
    return steps


def save_before_a_step(folder):
    net = sharded(Net())
    optimizer = torch.optim.AdamW(net.parameters(), amsgrad=True)
    reshard.torch.save(f"{folder}/new", net, optimizer, step=0).result()
    assert not optimizer.state
    expected = mapped(state_of(net, [optimizer]), whole)
    expected["optimizer"]["state"] = mapped(expected["optimizer"]["state"], torch.zeros_like)
    require_stock_load(f"{folder}/new", net, [optimizer], expected)


def save_stages(folder):
    """Each rank has other layers, as in a pipeline."""
    torch.manual_seed(0)
    layers = {str(rank): nn.Linear(3, 3) for rank in range(dist.get_world_size())}
    own = nn.ModuleDict({str(dist.get_rank()): layers[str(dist.get_rank())]})
    own.register_buffer(f"seen{dist.get_rank()}", torch.ones(2))
    optimizer = torch.optim.SGD(own.parameters(), lr=1 + dist.get_rank(), momentum=0.5)
    own[str(dist.get_rank())](torch.ones(3)).sum().backward()
    optimizer.step()
    expected = mapped(state_of(own, [optimizer]), whole)
    reshard.torch.save(f"{folder}/stages", own, optimizer).result()
    spoil(state_of(own, [optimizer]))
    optimizer.param_groups[0]["lr"] = 9
    reshard.torch.load(f"{folder}/stages", own, optimizer)
    require_same_state(state_of(own, [optimizer]), expected)


# ---- Failures, and the ends of processes. ----


def large():
    torch.manual_seed(0)
    return sharded(nn.Linear(1024, 1024))


def fail(folder):
    is_last = dist.get_rank() == dist.get_world_size() - 1
    net, save = large(), reshard.torch.save
    mesh = net.weight.device_mesh
    unreduced = nn.ParameterList([DTensor.from_local(torch.ones(2), mesh, [Partial()])])
    Path(f"{folder}/file").touch()
    drifted, cut = nn.Linear(9, 9), nn.Linear(9, 9)
    if is_last:
        drifted.weight.data *= 1.001
        cut.reset_parameters()
    outcomes = {
        "first": failure(save(f"{folder}/kept", net)),
        "exists": failure(save(f"{folder}/kept", net)),
        "forced": failure(save(f"{folder}/kept", net, force=True)),
        "no folder": failure(save(f"{folder}/file/a", net)),
        "placement": failure(save(f"{folder}/a", unreduced if is_last else net)),
        "shape": failure(save(f"{folder}/a", nn.Linear(3, 3 + is_last))),
        "step": failure(save(f"{folder}/a", net, step=1 + is_last)),
        "path": failure(save(f"{folder}/{'b' if is_last else 'a'}", net)),
        "meta": failure(save(f"{folder}/a", nn.Linear(3, 3, device="meta"))),
        "no replicas": failure(save(f"{folder}/a", cut)),
        "drifted": failure(save(f"{folder}/last", drifted)),
        "option": failure(save(f"{folder}/a", net, threads=0 if is_last else 1)),
    }
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096 if is_last else limits[0], limits[1]))
    outcomes["full"] = failure(save(f"{folder}/kept", net, force=True))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert reshard.verify(f"{folder}/kept")["ok"]
    outcomes["last"] = failure(save(f"{folder}/last", net, force=True))
    return outcomes


def come_late(folder):
    """Rank 1 saves only once rank 0 has logged that it waits."""
    log = Path(f"{folder}/log")
    if dist.get_rank() == 0:
        _save._SECONDS_BEFORE_WARNING = 0
        logging.getLogger("reshard").addHandler(logging.FileHandler(log, delay=True))
    while dist.get_rank() > 0 and not log.exists():
        threading.Event().wait(0.01)
    return failure(reshard.torch.save(f"{folder}/saved", Net()))


def leave_early(folder):
    """Rank 0 has destroyed its process group before the others have begun to save."""
    net = large()
    reshard.torch.save(f"{folder}/first", net).result()
    signal_file = Path(f"{folder}/destroyed")
    if dist.get_rank() > 0:
        while not signal_file.exists():
            threading.Event().wait(0.01)
    future = reshard.torch.save(f"{folder}/second", net)
    if dist.get_rank() == 0:
        dist.destroy_process_group()
        signal_file.touch()
    outcome = failure(future)
    Path(f"{folder}/outcome{os.getpid()}").write_text(json.dumps(outcome))
    os._exit(0)


def save_to_bucket(folder, url, environment):
    """Each rank's file has several parts. A failure on one rank comes first."""
    os.environ.update(environment)
    torch.manual_seed(0)
    net = sharded(nn.Linear(4096, 3072))
    refused = failure(reshard.torch.save(url, net, step=dist.get_rank()))
    expected = mapped(state_of(net, []), whole)
    reshard.torch.save(url, net, step=3).result()
    assert reshard.torch.load(url, poison(net))["step"] == 3
    require_same_state(state_of(net, []), expected)
    if dist.get_rank() == 0:
        torch.save(expected, f"{folder}/expected.pt")
    return refused, failure(reshard.torch.save(url, net))


def load_downloaded(folder):
    expected = torch.load(f"{folder}/expected.pt")
    require_stock_load(f"{folder}/saved", sharded(nn.Linear(4096, 3072)), [], expected)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def save_often(folder):
    """What the saves after the tenth have added to memory and to the open files."""
    net = large()
    optimizer = torch.optim.AdamW(net.parameters())
    marks = []
    for number in range(40):
        reshard.torch.save(f"{folder}/saved", net, optimizer, step=0, force=True).result()
        if number in (9, 39):
            marks.append((resident_bytes(), len(os.listdir("/proc/self/fd"))))
    return [after - before for before, after in zip(*marks, strict=True)]


def run(job, ranks, **arguments):
    return on_ranks(ranks, lambda: globals()[job](**arguments))


if __name__ == "__main__":
    answer_calls({"run": run})
