"""Loading a model and its optimizers in place."""

from collections import defaultdict
from typing import Any

import torch

from reshard._errors import UnsupportedError, UsageError
from reshard._library import PathLike
from reshard._loading import Run, Source, collector_paused, together
from reshard._options import Option
from reshard.torch._optimizer import OptimizerPlan
from reshard.torch._state import Model, job_of, model_entries, optimizers_of, parameter_names
from reshard.torch._targets import TensorTargets


class _ModelState:
    def __init__(self, model: Model) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.aliases: dict[str, list[str]] = {}
        self.objects: list[str] = []
        # By stage, the entries that a module has made for its state dict, and must be handed back.
        self.made: dict[torch.nn.Module, dict[str, torch.Tensor]] = defaultdict(dict)
        self.config: str | None = None
        first_names: dict[int, str] = {}
        own: dict[torch.nn.Module, set[int]] = {}
        for stage, key, name, value in model_entries(model):
            if stage not in own:
                own[stage] = set(map(id, [*stage.parameters(), *stage.buffers()]))
                self.config = self.config or _config_of(stage)
            if not isinstance(value, torch.Tensor):
                self.objects += [] if value is None else [name]
                continue
            if id(value) not in own[stage]:
                value = self.made[stage][key] = value.detach().clone()
            first = first_names.setdefault(id(value), name)
            if first != name:
                self.aliases[first].append(name)
            elif self.tensors.setdefault(name, value) is value:
                self.aliases.setdefault(name, [])
            else:
                raise UsageError(f"two tensors of the model are called {name!r}")


def _config_of(model: torch.nn.Module) -> str | None:
    """The config.json of a model of transformers, inside any wrappers."""
    for module in model.modules():
        config = getattr(module, "config", None)
        if config is not None and hasattr(config, "to_json_string"):
            return str(config.to_json_string(use_diff=False))
    return None


@collector_paused()
def load(
    path: PathLike, model: Model, optimizer: Any = None, *, group: Any = None, **options: Option
) -> Run:
    """Loads a checkpoint of any format and topology into a model and its optimizer, in place.

    All ranks of `group` call it, and all raise if one fails. A tensor that is missing, left over or
    of another shape is refused before anything is changed. `model` and `optimizer` may be lists.
    Takes the options of `reshard.open`, and `drop` and `dialect`. Returns the run, with its "step".
    """
    job = job_of(group)
    targets = TensorTargets()
    with together(job):
        state = _ModelState(model)
        optimizers = optimizers_of(optimizer)
        names = parameter_names(state.tensors, optimizers)
        for name, tensor in state.tensors.items():
            targets.add_tensor(name, "weight", tensor, state.aliases[name])
    source = Source(path, job, {"dialect": "hf"} | options, state.config)
    if source.drops("optimizer"):
        optimizers = []
    found = source.describe(targets.shards)
    with together(job):
        if state.objects and not source.drops("extra-state"):
            raise UnsupportedError(
                f"{state.objects[0]!r} of the model is no tensor, so it cannot be loaded. To leave "
                'such state as it is, give drop="extra-state"'
            )
        if optimizers:
            source.require_optimizer()
        plans = [OptimizerPlan(one, source, names, found) for one in optimizers]
        for plan in plans:
            for parameter, slot, tensor in plan.tensors():
                targets.add_tensor(names[parameter], slot, tensor, state.aliases[names[parameter]])
        targets.begin()
    source.fill(targets)
    with together(job):
        targets.end()
        for stage, entries in state.made.items():
            stage.load_state_dict(entries, strict=False)
        for plan in plans:
            plan.apply()
    return source.run
