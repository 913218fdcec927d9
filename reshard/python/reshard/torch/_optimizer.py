"""An optimizer's settings and state as a checkpoint has them, made without changing the job's."""

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from reshard._errors import UsageError
from reshard._loading import Source, listed
from reshard._shards import long_dtype_name
from reshard.torch._state import slot_name, state_key

Group = dict[str, Any]
Found = Mapping[str, Any]

# These choose an implementation or list the members, so they stay the job's.
_OWN_KEYS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
# PyTorch's schedulers add these, and one that resumes after the load needs them.
_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
# A job's optimizer that lacks one of these settings behaves as with this value.
_BUILT_IN = {"bias_correction": True, "amsgrad": False, "maximize": False}
_KINDS = {
    "Adam": "adam",
    "AdamW": "adam",
    "Muon": "muon",
    "SGD": "sgd",
    "Adafactor": "adafactor",
    "NAdam": "nadam",
    "RAdam": "radam",
    "Adamax": "adamax",
    "RMSprop": "rmsprop",
    "Adagrad": "adagrad",
    "Adadelta": "adadelta",
}
_NOT_STATE = {"weight", "master", "ema", "beta1_pow", "beta2_pow"}


# ---- Settings. ----


def _plain(value: Any) -> Any:
    if isinstance(value, dict) and "__tuple__" in value:
        return tuple(map(_plain, value["__tuple__"]))
    return value


def _saved_settings(source: Source, index: int, group: Group) -> Group:
    """What a saved group says of the settings that the job's group has."""
    saved = source.run["groups"][index]
    for key, value in _BUILT_IN.items():
        if key not in group and bool(saved.get(key, value)) != value:
            raise UsageError(
                f"{source.path} was trained with {key}={saved[key]}, which the job's optimizer "
                'does not have. To keep the job\'s settings, give drop="settings"'
            )
    keys = (group.keys() | (_SCHEDULER_KEYS if "initial_lr" in saved else set())) - _OWN_KEYS
    settings = {key: _plain(saved[key]) for key in keys & saved.keys()}
    return {
        key: tuple(value) if isinstance(group.get(key), tuple) else value
        for key, value in settings.items()
    }


def _run_settings(source: Source, group: Group, decays: bool) -> Group:
    """For a checkpoint without groups: what it says of the whole run."""
    run = source.run
    settings = {"lr": source.rate(), "eps": run.get("epsilon")}
    if "betas" in group and ("beta1" in run or "beta2" in run):
        settings["betas"] = (
            run.get("beta1", group["betas"][0]),
            run.get("beta2", group["betas"][1]),
        )
    if "weight_decay" in run:
        settings["weight_decay"] = run["weight_decay"] if decays else 0.0
        settings["decoupled_weight_decay"] = True  # a run's is AdamW's, also for a job with Adam
    if "initial_lr" in group:
        settings["initial_lr"] = run.get("learning_rate")
    return {key: value for key, value in settings.items() if key in group and value is not None}


def divide_group(
    source: Source, group: Group, members: Iterable[tuple[str, Found | None]], groups: list[Group]
) -> list[tuple[Group, list[int]]]:
    """The settings that a checkpoint has for the members of one of the job's `groups`: pairs of
    settings and the members' positions, of which there is one if all agree."""
    positions = list(enumerate(members))
    everyone = [position for position, _ in positions]
    if source.drops("settings"):
        return [({}, everyone)]
    has_groups = bool(source.run.get("groups"))
    # The trainers that record no groups decay matrices only. A job may draw that line itself.
    if not has_groups and len({bool(other.get("weight_decay")) for other in groups}) > 1:
        return [(_run_settings(source, group, bool(group.get("weight_decay"))), everyone)]
    parts: list[tuple[Group, list[int]]] = []
    part_of: dict[int, int] = {}
    ungrouped: list[int] = []
    for position, (name, found) in positions:
        saved = [] if not found else found["groups"] if has_groups else [found["ndim"] > 1]
        for index in set(saved) - part_of.keys():
            settings = (
                _saved_settings(source, index, group)
                if has_groups
                else _run_settings(source, group, decays=index)
            )
            if all(settings != known for known, _ in parts):
                parts.append((settings, []))
            part_of[index] = [known for known, _ in parts].index(settings)
        own = {part_of[index] for index in saved}
        if len(own) > 1 and not source.drops("groups"):
            raise UsageError(
                f"{name!r} joins parameters that had different settings in {source.path}. To keep "
                'the job\'s values of those, give drop="groups"'
            )
        (parts[own.pop()][1] if own else ungrouped).append(position)
    if len(parts) > 1 and not source.drops("groups"):
        parts[0][1].extend(ungrouped)
        return parts
    common = parts[0][0] if parts else {}
    for settings, _ in parts:
        common = {key: value for key, value in common.items() if settings.get(key) == value}
    return [(common, everyone)]


def describe_difference(
    source: Source, parts: list[tuple[Group, list[int]]], names: list[str]
) -> str:
    (first, some), (second, others) = parts[:2]
    key = min(key for key in first | second if first.get(key) != second.get(key))
    return (
        f"{source.path} has {key}={first.get(key)} for {names[some[0]]!r} and {second.get(key)} "
        f"for {names[others[0]]!r}, which are in one group of the job's optimizer"
    )


# ---- State. ----


def check_order(
    source: Source,
    optimizers: Sequence[torch.optim.Optimizer],
    names: Mapping[torch.Tensor, str],
    in_model_order: Sequence[str],
) -> None:
    """A state dict that only numbers its parameters is read as if each group had the model's order.
    A group of the job that has the same shapes in another order is evidence against that."""
    saved = source.run.get("groups", ()) if source.tree.get("by_position") else ()
    sizes = {len(group["params"]) for group in saved if "param_names" not in group}
    if not sizes:
        return
    places = {name: place for place, name in enumerate(in_model_order)}
    for own in (group["params"] for one in optimizers for group in one.param_groups):
        pairs = list(zip(own, sorted(own, key=lambda one: places[names[one]]), strict=True))
        moved = [(names[one], names[other]) for one, other in pairs if one is not other]
        if moved and len(own) in sizes and all(one.shape == other.shape for one, other in pairs):
            raise UsageError(
                f"{source.path} numbers its optimizer's parameters, and the job's optimizer has "
                f"{moved[0][0]!r} where the model's order has {moved[0][1]!r}, so either may own "
                "that state. Load the model alone and call the optimizer's load_state_dict, or "
                "give the optimizer the model's order if the saved one had that"
            )


class _Probe(NamedTuple):
    state: Group
    group: Group


def _probe(optimizer: torch.optim.Optimizer, group: Group, like: torch.Tensor) -> _Probe | None:
    """What a copy of the optimizer has for a small parameter after its first step, or None if it
    cannot take such a step."""
    parameter = torch.ones(tuple(range(2, 2 + like.dim())), dtype=like.dtype, device=like.device)
    parameter.requires_grad_(parameter.is_floating_point()).grad = torch.ones_like(parameter)
    trial = object.__new__(type(optimizer))
    # A scheduler and hooks attach to the optimizer's own `step`, and must not hear of this one.
    vars(trial).update(
        (key, OrderedDict() if key.endswith("_hooks") else value)
        for key, value in vars(optimizer).items()
        if key != "step"
    )
    trial.state = defaultdict(dict)
    trial.param_groups = []
    settings = {
        key: copy.deepcopy(value) if torch.is_tensor(value) else value  # a step may change it
        for key, value in group.items()
        if key != "param_names"
    }
    try:
        # Adagrad makes its state as it is given parameters.
        trial.add_param_group(settings | {"params": [parameter]})
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trial.step()
    except Exception:
        return None
    state = {key: value for key, value in trial.state[parameter].items() if value is not None}
    return _Probe(state, trial.param_groups[0])


def _state_slots(found: Found) -> dict[str, Found]:
    return {key: slot for key, slot in found["slots"].items() if key not in _NOT_STATE}


def _group_state(
    source: Source, group: Group, probe: _Probe, members: list[tuple[str, Found]]
) -> Group:
    """What an optimizer adds to a group as it steps. Apex's and Transformer Engine's FusedAdam
    count their steps there, and not for each parameter."""
    trained = [(name, found) for name, found in members if _state_slots(found)]
    indices = [index for _, found in members for index in found["groups"]]
    saved = source.run["groups"][indices[0]] if indices else {}
    state = {key: _plain(saved[key]) for key in (probe.group.keys() - group.keys()) & saved.keys()}
    if "step" in probe.group and "step" not in probe.state:
        counts = {source.step_of(name, found): name for name, found in trained}
        if len(counts) > 1 and not source.drops("step-counts"):
            raise UsageError(
                f"{listed(list(counts.values()))} have taken different numbers of steps in "
                f"{source.path}, but the job's optimizer has one count for their group. To give "
                'it the highest, give drop="step-counts"'
            )
        state["step"] = max(counts, default=0)
    return {
        key: torch.full_like(probe.group[key], value)
        if key not in group and torch.is_tensor(probe.group[key])
        else value
        for key, value in state.items()
    }


def _dtype_of(slot: Found) -> Any:
    return getattr(torch, long_dtype_name(slot["dtype"]))


def _new_value(
    parameter: torch.Tensor, stored: Found | None, example: Any, old: Any
) -> torch.Tensor:
    """A tensor for one slot: `old` if that fits, or else one like the probe's `example`."""
    shape = (stored or {}).get("shape", parameter.shape)
    if isinstance(example, torch.Tensor):
        dtype, device = example.dtype, example.device
        if example.shape == tuple(range(2, 2 + parameter.dim())):
            shape = parameter.shape
    else:
        dtype = _dtype_of(stored) if stored else parameter.dtype
        device = parameter.device
    shape = torch.Size(shape)
    if isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (shape, dtype):
        return old
    if shape == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if not shape:
        return torch.empty((), dtype=dtype, device=device)
    return parameter.detach().new_empty(shape, dtype=dtype)


class OptimizerPlan:
    """What an optimizer is to become. Nothing of it changes before `apply`, except that the load
    fills those of its state tensors that can stay."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        source: Source,
        names: Mapping[torch.Tensor, str],
        found: Mapping[str, Found],
    ) -> None:
        self._optimizer = optimizer
        self._source = source
        self._parts: list[tuple[Group, list[tuple[Group, list[int]]]]] = []
        self._state: dict[torch.Tensor, Group] = {}
        self._warnings: list[str] = []
        self._untrained: list[str] = []
        self._rounded: list[str] = []
        for group in optimizer.param_groups:
            own = [names[parameter] for parameter in group["params"]]
            members = [(name, found.get(name)) for name in own]
            for name, tensor in members:
                if tensor is not None:
                    source.check_kind(name, tensor, _KINDS.get(type(optimizer).__name__))
            parts = divide_group(source, group, members, optimizer.param_groups)
            if len(parts) > 1:
                self._allow_dividing(describe_difference(source, parts, own))
            self._parts.append((group, parts))
            for settings, positions in parts:
                stored = [(group["params"][position], *members[position]) for position in positions]
                self._plan_part(group, settings, [one for one in stored if one[2] is not None])
        if self._untrained:
            raise UsageError(
                f"the job trains {listed(self._untrained)}, for which {source.path} has no "
                "optimizer state. Freeze them, or give their names or shell patterns as drop= to "
                "start their state afresh"
            )
        if self._rounded:
            self._warnings.append(
                f"{source.path} has the masters or the optimizer's state of "
                f"{listed(self._rounded)} in more bits than the job keeps, so they were rounded. "
                "To go on exactly, give the job fp32 parameters"
            )

    def _plan_part(self, group: Group, settings: Group, members: list[Any]) -> None:
        """`members` has the parameter, its name and what was found of it. Adds to `settings`."""
        probes: dict[tuple[Any, ...], _Probe | None] = {}
        for parameter, name, found in members:
            kind = (parameter.dim(), parameter.dtype, parameter.device)
            if kind not in probes:
                probes[kind] = _probe(self._optimizer, group | settings, parameter)
            probe = probes[kind]
            self._plan_state(parameter, name, found, probe.state if probe else None)
        if probe := next(filter(None, probes.values()), None):
            named = [(name, found) for _, name, found in members]
            settings |= _group_state(self._source, group, probe, named)

    def _allow_dividing(self, difference: str) -> None:
        if hasattr(self._optimizer.step, "_wrapped_by_lr_sched"):
            raise UsageError(
                f"{difference}. Give the job the same groups, or make its scheduler after the "
                'load, which then divides the group; or give drop="groups" to keep its values'
            )
        self._warnings.append(f"{difference}, so that group was divided")

    def _plan_state(
        self, parameter: torch.Tensor, name: str, found: Found, probe: Group | None
    ) -> None:
        """A key that the checkpoint lacks gets a tensor too, for the load to refuse by name."""
        source = self._source
        slots = _state_slots(found)
        if not slots:
            is_idle = found["groups"] or source.run["step"] == 0 or not parameter.requires_grad
            if not is_idle and probe != {} and not source.drops_tensor(name):
                self._untrained.append(name)
            self._state[parameter] = {}
            return
        old = self._optimizer.state.get(parameter, {})
        if probe is None:
            probe = dict.fromkeys(old or [*map(state_key, slots), "step"])
        state = self._state[parameter] = {}
        for key, example in probe.items():
            if key != "step":
                stored = slots.get(slot_name(key))
                state[key] = _new_value(parameter, stored, example, old.get(key))
                continue
            step = source.step_of(name, found)
            example = old.get(key, torch.zeros(())) if example is None else example
            is_tensor = isinstance(example, torch.Tensor)
            state[key] = torch.full_like(example, step) if is_tensor else type(example)(step)
        held = {slot_name(key): value for key, value in state.items()}
        held = {"master": parameter} | held
        if any(
            _dtype_of(stored).itemsize > held[slot].element_size() and held[slot].element_size() < 4
            for slot, stored in found["slots"].items()
            if slot in held
        ):
            self._rounded.append(name)

    def tensors(self) -> Iterator[tuple[torch.Tensor, str, torch.Tensor]]:
        """Each tensor to load, with its parameter and slot."""
        for parameter, state in self._state.items():
            for key, value in state.items():
                if key != "step":
                    yield parameter, slot_name(key), value

    def apply(self) -> None:
        optimizer = self._optimizer
        for parameter, state in self._state.items():
            optimizer.state.pop(parameter, None)
            if state:
                optimizer.state[parameter] = state
        for group, parts in self._parts:
            before = dict(group)
            for number, (settings, positions) in enumerate(parts):
                part = dict(before) if number else group
                for key in before.keys() & {"params", "param_names"} if len(parts) > 1 else ():
                    part[key] = [before[key][position] for position in sorted(positions)]
                for key, value in settings.items():
                    old = before.get(key)
                    if isinstance(old, torch.Tensor):  # a captured or compiled step holds on to it
                        value = (old.clone() if number else old).fill_(value)
                    part[key] = value
                if number:
                    optimizer.param_groups.append(part)
        for warning in self._warnings:
            warnings.warn(warning, stacklevel=4)
