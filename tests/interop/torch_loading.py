"""A worker whose jobs call reshard.torch.load and its Reader. PYTHONPATH must have the package."""

import copy
import functools
import json
import warnings
from pathlib import Path

from torch_ranks import on_ranks  # isort: skip

import peft
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from worker import answer_calls

import reshard
import reshard.torch
from reshard.torch import _targets

transformers.LlamaForCausalLM, transformers.Qwen2ForCausalLM  # noqa: B018 (imported before the forks)
warnings.filterwarnings("ignore", message=".*(was divided|single process|may not have complete)")

MOMENTS = {"moment1": "exp_avg", "moment2": "exp_avg_sq"}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def require_same(got, want, what):
    got, want = whole(got), whole(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    assert torch.equal(*(t.reshape(-1).contiguous().view(torch.uint8) for t in (got, want))), what


def poison(model):
    for parameter in model.parameters():
        local(parameter).fill_(float("nan"))
    return model


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (reshard.Error, dcp.CheckpointException) as error:
        return f"{type(error).__name__}: {error}"
    return None


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


# ---- Models of transformers. ----


def build(config):
    settings = json.loads(Path(config).read_text()) | {"dtype": "float32"}
    config = transformers.AutoConfig.for_model(**settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def parallelize(model, way):
    """`way` has words: ddp, fsdp, hsdp, tp (on all ranks, or with fsdp on 2), and wrapped."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    layers = model.model.layers
    mesh = None
    if "tp" in way:
        tp = 2 if "fsdp" in way else ranks
        both = mesh_of(ranks // tp, tp)
        plan = {f"mlp.{x}_proj": ColwiseParallel(use_local_output=False) for x in ("gate", "up")}
        plan["mlp.down_proj"] = RowwiseParallel()
        if model.config.num_key_value_heads % tp == 0:
            plan |= {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
            plan["self_attn.o_proj"] = RowwiseParallel()
        for layer in layers:
            parallelize_module(layer, both["inner"], plan, src_data_rank=None)
        mesh = both["outer"]
    if "hsdp" in way:
        mesh = mesh_of(2, ranks // 2)
    if "wrapped" in way:
        for index, layer in enumerate(layers):
            layers[index] = checkpoint_wrapper(layer)
    if "fsdp" in way or "hsdp" in way:
        for module in [*layers, model]:
            fully_shard(module, mesh=mesh or mesh_of(ranks))
    if "ddp" in way:
        model = nn.parallel.DistributedDataParallel(model)
    return torch.compile(model, backend="eager", disable=False) if "wrapped" in way else model


def by_plain_name(model):
    def plain(name):
        name = name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
        return name.removeprefix("module.")

    return {plain(name): parameter for name, parameter in model.named_parameters()}


def load_by_reader(path, model, optimizer, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    weights, moments = get_state_dict(model, optimizer, options=options)
    state = {"app": {"net": weights, "adam": moments}, "step": -1}
    dcp.load(state, storage_reader=reshard.torch.Reader(path))
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["app"]["net"],
        optim_state_dict=state["app"]["adam"],
        options=options,
    )
    return state


def resume_one(sample, way, runs_model):
    """Loads a sample into a job whose own settings are all wrong, and takes a step. Plain AdamW
    takes the same from the expected state, with the same gradients. They are the job's own if it
    `runs_model`, and else the plain model's, which saves the ranks much communication."""
    expected = load_file(sample["expected"])
    reference = build(sample["config"])
    model = copy.deepcopy(reference)
    for parameter in model.parameters():  # so that PyTorch itself shows which rank holds what
        parameter.data = torch.arange(float(parameter.numel())).view_as(parameter)
    adam = []
    for (name, parameter), own in zip(
        reference.named_parameters(), model.parameters(), strict=True
    ):
        parameter.data = expected.get(f"{name}/master", expected[name]).float()
        if not own.requires_grad_(f"{name}/moment1" in expected).requires_grad:
            continue
        decay = sample["decay"] * (parameter.dim() > 1)
        adam.append(torch.optim.AdamW([parameter], **sample["adam"], weight_decay=decay))
        adam[-1].state[parameter] = {key: expected[f"{name}/{s}"] for s, key in MOMENTS.items()}
        adam[-1].state[parameter]["step"] = torch.tensor(float(sample["step"]))

    model = parallelize(model, way)
    own = by_plain_name(model)
    places = {name: local(parameter).long() for name, parameter in own.items()}
    poison(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() > 1], "weight_decay": 0.7}]
    groups.append({"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0})
    optimizer = torch.optim.AdamW(
        trained if "ungrouped" in way else groups, lr=0.5, betas=(0.1, 0.2), eps=0.3
    )
    if "reader" in way:
        run = load_by_reader(sample["path"], model, optimizer, flat="flat" in way)
    else:
        run = reshard.torch.load(sample["path"], model, optimizer)
    assert run["step"] == sample["step"]

    tokens = torch.arange(12).reshape(2, 6)
    reference_loss = reference(input_ids=tokens, labels=tokens).loss
    reference_loss.backward()
    if runs_model:
        with torch.compiler.set_stance("force_eager"):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        torch.testing.assert_close(loss, reference_loss)
    states = {parameter: state for one in adam for parameter, state in one.state.items()}
    for name, parameter in reference.named_parameters():
        if parameter in states and runs_model:
            parameter.grad = whole(own[name].grad)
        elif parameter in states:
            own[name].grad = torch.empty_like(own[name])
            local(own[name].grad).copy_(parameter.grad.take(places[name]))
    for one in [optimizer, *adam]:
        one.step()
    for name, parameter in reference.named_parameters():
        require_same(local(own[name]), parameter.take(places[name]), name)
        for key, value in states.get(parameter, {}).items():
            wanted = value if key == "step" else value.take(places[name])
            require_same(local(optimizer.state[own[name]][key]), wanted, f"{key} of {name}")


def resume(samples, way):
    if "device" in way:  # the path that a GPU's tensors take
        _targets.is_host_memory = lambda _: False
    for sample in samples:
        try:
            resume_one(sample, way, runs_model=sample is samples[0])
        except Exception as error:
            raise RuntimeError(sample["path"]) from error
    return len(samples)


def load_published(folder):
    """transformers' own loader says where each tensor of a folder belongs in its live model."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = poison(copy.deepcopy(reference))
    fully_shard(model, mesh=mesh_of(dist.get_world_size()))
    assert reshard.torch.load(folder, model)["step"] is None
    for name, value in reference.state_dict().items():
        require_same(model.state_dict()[name], value, name)
    return {name: list(value.shape) for name, value in reference.state_dict().items()}


def publish(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model.save_pretrained(folder)


def resume_adapters(folder):
    expected = load_file(f"{folder}/expected.safetensors")
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"])
    model = peft.get_peft_model(build(f"{folder}/config.json"), lora)
    head = model.get_output_embeddings().weight
    head.data = head.data.T.contiguous().T  # which a load would fill through a stand-in
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    reshard.torch.load(f"{folder}/checkpoint-3", model, optimizer)
    for name, parameter in model.named_parameters():
        plain = name.removeprefix("base_model.model.").replace(".default", "")
        if not parameter.requires_grad:
            require_same(parameter, before[name], name)
            continue
        require_same(parameter, expected.get(f"{plain}/master", expected[plain]), name)
        require_same(optimizer.state[parameter]["exp_avg_sq"], expected[f"{plain}/moment2"], name)
    return len(optimizer.state)


# ---- Models without a family. ----


class Net(nn.Module):
    """On 3 ranks, `pair` leaves one rank empty. `idle` never gets a gradient."""

    def __init__(self, width=7, ties=True):
        super().__init__()
        torch.manual_seed(1)
        self.embed = nn.Embedding(11, width)
        self.module = nn.Linear(width, width)
        self.pair = nn.Linear(width, 2)
        self.idle = nn.Linear(3, 3, bias=False)
        self.head = nn.Linear(width, 11, bias=False)
        if ties:
            self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))


def muon_and_adam(net):
    matrices = [p for p in net.parameters() if p.dim() == 2]
    vectors = [p for p in net.parameters() if p.dim() == 1]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(vectors, lr=0.01)]


def plain(kind, **settings):
    return lambda net: [kind(net.parameters(), lr=0.01, **settings)]


OPTIMIZERS = {
    "amsgrad": plain(torch.optim.Adam, amsgrad=True, weight_decay=0.1),
    "fused": plain(torch.optim.AdamW, fused=True),
    "sgd": plain(torch.optim.SGD, momentum=0.9),
    "stateless": plain(torch.optim.SGD),
    "adafactor": plain(torch.optim.Adafactor),
    "nadam": plain(torch.optim.NAdam),
    "rmsprop": plain(torch.optim.RMSprop, centered=True, momentum=0.5),
    "adagrad": plain(torch.optim.Adagrad),
    "muon": muon_and_adam,
}


def take_step(net, optimizers, step):
    """The bias of `pair` misses the first step."""
    torch.manual_seed(step)
    for name, parameter in net.named_parameters():
        gradient = torch.randn(parameter.shape)
        if isinstance(parameter, DTensor):
            gradient = distribute_tensor(
                gradient, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        is_idle = name == "idle.weight" or (name, step) == ("pair.bias", 1)
        parameter.grad = None if is_idle else gradient
    net.seen += 1
    for optimizer in optimizers:
        optimizer.step()


def sharded(net):
    return fully_shard(net, mesh=mesh_of(dist.get_world_size()))


def save_with_dcp(folder, net, optimizers):
    weights, moments = get_state_dict(net, optimizers) if optimizers else (net.state_dict(), None)
    dcp.save({"model": weights} | ({"optim": moments} if moments else {}), checkpoint_id=folder)


def require_same_job(net, optimizers, reference, of_reference):
    for name, value in reference.state_dict().items():
        require_same(local(net.state_dict()[name]), local(value), name)
    for own, theirs in zip(optimizers, of_reference, strict=True):
        own, theirs = own.state_dict(), theirs.state_dict()
        assert own["param_groups"] == theirs["param_groups"]
        assert own["state"].keys() == theirs["state"].keys()
        for index, state in theirs["state"].items():
            assert own["state"][index].keys() == state.keys()
            for key, value in state.items():
                require_same(
                    local(own["state"][index][key]), local(value), f"{key} of parameter {index}"
                )


def resume_optimizers(folder):
    """Each goes on as the job that saved it does, whether it has stepped before the load or not."""
    for kind, make in OPTIMIZERS.items():
        # PyTorch's Adafactor and Muon cannot step on these DTensors.
        prepare = (lambda net: net) if kind in ("adafactor", "muon") else sharded
        saver = prepare(Net())
        savers = make(saver)
        for step in (1, 2):
            take_step(saver, savers, step)
        weights = saver.state_dict()
        names = {parameter: name for name, parameter in saver.named_parameters()}
        state = {"model": weights}
        for number, one in enumerate(savers):
            state[f"optimizer{number or ''}"] = {
                "state": {names[parameter]: value for parameter, value in one.state.items()},
                "param_groups": [
                    group | {"params": [names[parameter] for parameter in group["params"]]}
                    for group in one.param_groups
                ],
            }
        dcp.save(state, checkpoint_id=f"{folder}/{kind}")
        take_step(saver, savers, 3)
        for has_stepped in (False, True):
            net = prepare(Net())
            optimizers = make(net)
            if has_stepped:
                take_step(net, optimizers, 9)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = 5.0
            try:
                reshard.torch.load(f"{folder}/{kind}", poison(net), optimizers)
                take_step(net, optimizers, 3)
                require_same_job(net, optimizers, saver, savers)
            except Exception as error:
                raise RuntimeError(kind) from error
    return list(OPTIMIZERS)


def refuse(folder):
    """The messages for jobs that do not fit a checkpoint. None of them may change."""
    saver = sharded(Net())
    adam = [torch.optim.AdamW(saver.parameters())]
    for step in (2, 3):
        take_step(saver, adam, step)
    save_with_dcp(f"{folder}/trained", saver, adam)
    save_with_dcp(f"{folder}/weights", saver, [])
    reshard.torch.save(
        f"{folder}/part", saver, torch.optim.AdamW(saver.pair.parameters()), 1
    ).result()
    save_with_dcp(f"{folder}/untied", sharded(Net(ties=False)), [])

    def attempt(net, make=None, path="trained", prepare=sharded, **options):
        net = poison(prepare(net))
        optimizer = make(net.parameters()) if make else None
        message = refusal(reshard.torch.load, f"{folder}/{path}", net, optimizer, **options)
        is_untouched = all(local(parameter).isnan().all() for parameter in net.parameters())
        assert not message or path == "untied" or is_untouched, message
        assert not (message and optimizer and optimizer.state), message
        return message

    def changed(**modules):
        net = Net()
        for name, module in modules.items():
            setattr(net, name, module)
        return net

    is_last = dist.get_rank() == dist.get_world_size() - 1
    return {
        "fits": attempt(Net(), torch.optim.AdamW),
        "missing": attempt(changed(extra=nn.Linear(3, 3))),
        "left over": attempt(changed(pair=None)),
        "dropped": attempt(changed(pair=None), drop="pair.*"),
        "shape": attempt(Net(width=6)),
        "on one rank": attempt(Net(width=6 if is_last else 7), prepare=lambda net: net),
        "path on one rank": attempt(Net(), path="absent" if is_last else "trained"),
        "two checkpoints": attempt(Net(), path="weights" if is_last else "trained"),
        "frozen": attempt(Net(), lambda members: torch.optim.AdamW(list(members)[1:])),
        "no optimizer": attempt(Net(), torch.optim.AdamW, path="weights"),
        "algorithm": attempt(Net(), torch.optim.RAdam),
        "tied": attempt(Net(), path="untied"),
        "untrained": attempt(Net(), torch.optim.AdamW, path="part"),
        "state dict": refusal(reshard.torch.load, f"{folder}/trained", Net().state_dict()),
        "option": attempt(Net(), dialects="hf"),
        "meta": refusal(reshard.torch.load, f"{folder}/trained", Net().to("meta")),
        "reader": refusal(
            dcp.load,
            {"x": torch.zeros(3)},
            storage_reader=reshard.torch.Reader(f"{folder}/trained"),
        ),
    }


def divide_groups(path, config):
    """A scheduler has a rate for each group, so it must not find that they have changed."""
    model = build(config)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    message = refusal(reshard.torch.load, path, model, optimizer)
    reshard.torch.load(path, model, optimizer, drop="groups")
    return message, [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]


def load_odd_layouts(folder):
    """Shards that are strided, and tensors that are not rows in memory or of the stored type."""
    torch.manual_seed(0)
    shapes = {"rows": (12, 5), "columns": (3, 12), "filter": (4, 3, 2, 2), "narrow": (5, 4)}
    stored = {name: torch.randn(shape) for name, shape in shapes.items()}
    if dist.get_rank() == 0:
        save_file(stored, f"{folder}/odd.safetensors")
    dist.barrier()
    mesh = mesh_of(dist.get_world_size())
    zeros = {name: torch.zeros(shape) for name, shape in shapes.items()}
    net = nn.ParameterDict(
        {
            "rows": distribute_tensor(zeros["rows"], mesh, [_StridedShard(0, split_factor=2)]),
            "columns": distribute_tensor(
                zeros["columns"], mesh, [_StridedShard(1, split_factor=2)]
            ),
            "filter": zeros["filter"].to(memory_format=torch.channels_last),
            "narrow": distribute_tensor(zeros["narrow"].bfloat16(), mesh, [Shard(1)]),
        }
    )
    reshard.torch.load(f"{folder}/odd.safetensors", net)
    for name, value in stored.items():
        require_same(net[name], value.to(net[name].dtype), name)


# ---- Scripts as people write them. ----


def stepped(model, optimizer, steps=2):
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return model, optimizer


def pair():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


def warnings_of(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments, **options)
    return [str(warning.message) for warning in caught]


class CountsInGroups(torch.optim.Optimizer):
    """Keeps its state as Apex's FusedAdam does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8})

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                self.state[parameter] = {k: torch.rand_like(parameter) for k in MOMENTS.values()}


def count_in_groups(folder):
    """The count after each load, between optimizers that count in groups and that do not."""
    counts = []
    for number, saver in enumerate((CountsInGroups, torch.optim.AdamW)):
        net = pair()
        _, optimizer = stepped(net, saver(net.parameters()), steps=3)
        reshard.torch.save(f"{folder}/{number}", net, optimizer, step=50).result()
        state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": 50}
        torch.save(state, f"{folder}/{number}.pt")
        for path in (f"{folder}/{number}", f"{folder}/{number}.pt"):
            for steps in (0, 1):
                _, own = stepped(net, CountsInGroups(net.parameters()), steps)
                reshard.torch.load(path, net, own)
                counts.append(own.param_groups[0]["step"])
            reshard.torch.load(path, net, own := torch.optim.AdamW(net.parameters()))
            counts.append(own.state[net[0].bias]["step"].item())
    return counts


def number_in_another_order(folder):
    net = pair()
    members = [*net[1].parameters(), *net[0].parameters()]
    _, optimizer = stepped(net, torch.optim.AdamW(members))
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/a.pt")
    return refusal(reshard.torch.load, f"{folder}/a.pt", net, torch.optim.AdamW(members))


def fine_tune(folder):
    """The job has a new layer and one of another shape, and trains one that was frozen."""
    saver = Net()
    _, adam = stepped(saver, torch.optim.AdamW([saver.embed.weight, *saver.pair.parameters()]))
    reshard.torch.save(f"{folder}/saved", saver, adam).result()
    net = poison(Net())
    net.pair, net.extra = nn.Linear(7, 5), nn.Linear(2, 2)
    expected = copy.deepcopy(saver.state_dict() | net.pair.state_dict(prefix="pair."))
    expected |= copy.deepcopy(net.extra.state_dict(prefix="extra."))
    optimizer = torch.optim.AdamW(net.parameters())
    drop = ["pair.*", "extra.*", "module.*", "idle.weight"]
    reshard.torch.load(f"{folder}/saved", net, optimizer, drop=drop)
    for name, value in net.state_dict().items():
        require_same(value, expected[name], name)
    assert list(map(id, optimizer.state)) == [id(net.embed.weight)]


class Counter(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("step", torch.randint(10**6, ()))
        self.notes = {"seen": {"rows": torch.rand(()).item()}, "sizes": [1, 2]}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def load_own_saves(folder, config):
    """Models that are not what their config says, or have names that mean something else too."""

    def changed(change):
        model = build(config)
        change(model)
        return model

    builders = {
        "pruned": lambda: changed(lambda m: m.model.layers.pop(1)),
        "new head": lambda: changed(lambda m: setattr(m, "lm_head", nn.Linear(18, 3))),
        "untied": lambda: changed(lambda m: setattr(m.config, "tie_word_embeddings", True)),
        "frequencies": lambda: changed(
            lambda m: m.model.rotary_emb.register_buffer("inv_freq", torch.rand(2))
        ),
        "module": lambda: nn.ModuleDict({"module": pair()}),
        "counter": lambda: nn.Sequential(Counter()),
        "step": Counter,
        "one value": lambda: nn.Linear(3, 1),
    }
    for case, make in builders.items():
        saver, net = make(), make()
        _, adam = stepped(saver, torch.optim.NAdam(saver.parameters()))
        optimizer = torch.optim.NAdam(net.parameters())
        reshard.torch.save(f"{folder}/saved", saver, adam, step=2, force=True)  # with no wait
        reshard.torch.load(f"{folder}/saved", net, optimizer)
        torch.testing.assert_close(net.state_dict(), saver.state_dict(), rtol=0, atol=0, msg=case)
        states = [one.state_dict()["state"] for one in (optimizer, adam)]
        torch.testing.assert_close(*states, rtol=0, atol=0, msg=case)
    return len(builders)


def load_into_other_heads(folder, config):
    """The refusal for a model with the same shapes, and half as many heads of twice the size."""
    saver = build(config)
    reshard.torch.save(f"{folder}/saved", saver).result()
    settings = saver.config.to_dict()
    settings["head_dim"] *= 2
    settings["num_attention_heads"] //= 2
    settings["num_key_value_heads"] //= 2
    Path(f"{folder}/config.json").write_text(json.dumps(settings))
    net = poison(build(f"{folder}/config.json"))
    message = refusal(reshard.torch.load, f"{folder}/saved", net)
    assert all(parameter.isnan().all() for parameter in net.parameters())
    reshard.torch.load(f"{folder}/saved", net, drop="heads")
    torch.testing.assert_close(net.state_dict(), saver.state_dict(), rtol=0, atol=0)
    return message


def resume_schedule(folder):
    """The next rates of a schedule that is made after the load, and of the one that went on."""
    net = pair()
    adam, optimizer = (torch.optim.AdamW(net.parameters()) for _ in range(2))
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 0.1, 20)
    stepped(net, adam)
    reshard.torch.save(f"{folder}/saved", net, adam).result()
    schedule.step()
    reshard.torch.load(f"{folder}/saved", net, optimizer)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20, last_epoch=0)
    return [one.param_groups[0]["lr"] for one in (optimizer, adam)]


def read_other_entries(folder):
    """Each key gets its own entry, whatever else is called "step"."""
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters())
    take_step(net, [optimizer], 2)
    weights, moments = get_state_dict(net, optimizer)
    others = {"step": 7, "data": {"step": 3, "order": torch.randperm(5)}, "rates": [0.5, 0.25]}
    dcp.save({"model": weights, "optim": moments} | others, checkpoint_id=folder)
    state = {"step": 0, "data": {"step": 0, "order": torch.zeros(5).long()}, "rates": [0.0]}
    own = Net()
    state["model"], state["optim"] = get_state_dict(own, torch.optim.AdamW(own.parameters()))
    dcp.load(state, storage_reader=reshard.torch.Reader(folder))
    torch.testing.assert_close({key: state[key] for key in others}, others, rtol=0, atol=0)
    idle = state["optim"]["state"]["idle.weight"]
    assert not any(value.any() for value in idle.values())


def warn(path, config):
    """The warnings for a job that is exact, one in bf16, and one whose buffers are arbitrary."""

    def load(model):
        optimizer = torch.optim.AdamW(model.parameters())
        return warnings_of(reshard.torch.load, path, model, optimizer, drop="settings")

    emptied = build(config)
    for buffer in emptied.buffers():
        buffer.zero_()
    return [load(model) for model in (build(config), build(config).bfloat16(), emptied)]


def decay_of_adam(path, config):
    model = build(config)
    reshard.torch.load(path, model, optimizer := torch.optim.Adam(model.parameters()))
    return [group["decoupled_weight_decay"] for group in optimizer.param_groups]


class Lookahead:
    def __init__(self, optimizer):
        self.optimizer, self.param_groups, self.state = optimizer, optimizer.param_groups, {}


def refuse_wrappers(folder):
    """The messages of load and save for what keeps its state where they would not find it."""
    reshard.torch.save(f"{folder}/saved", Net()).result()
    net = Net()
    jobs = {
        "FullyShardedDataParallel": [
            FullyShardedDataParallel(Net(), device_id=torch.device("cpu"))
        ],
        "ZeroRedundancyOptimizer": [
            net,
            ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam),
        ],
        "Lookahead": [net, Lookahead(torch.optim.Adam(net.parameters()))],
    }
    return {
        name: [
            refusal(reshard.torch.load, f"{folder}/saved", *job),
            refusal(reshard.torch.save(f"{folder}/refused", *job).result),
        ]
        for name, job in jobs.items()
    }


# ---- Checksums. ----


def large(columns=False):
    """One tensor of 12 MiB, of which each rank gets some rows or columns."""
    torch.manual_seed(0)
    net = nn.Linear(1024, 3072, bias=False)
    if columns:
        mesh = mesh_of(dist.get_world_size())
        parallelize_module(net, mesh, RowwiseParallel())
    return net


def save_large(folder):
    dcp.save({"model": large().state_dict()}, checkpoint_id=folder)


def load_large(paths, way):
    """For each path: the refusal, and the bytes that this rank read for each that it holds."""
    ranks = dist.get_world_size()
    net = large(columns=way == "columns")
    if way != "columns":
        shape = (2, ranks // 2) if way == "replicas" else (1, ranks)
        fully_shard(net, mesh=mesh_of(*shape))
    outcomes = []
    for path in paths:
        before = bytes_read()
        message = refusal(reshard.torch.load, path, poison(net))
        outcomes.append((message, (bytes_read() - before) / local(net.weight).nbytes))
        if message is None:
            require_same(net.weight, large().weight, path)
    return outcomes


def run(job, ranks, **arguments):
    return on_ranks(ranks, lambda: globals()[job](**arguments))


if __name__ == "__main__":
    answer_calls({"run": run})
