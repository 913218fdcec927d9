"""Loading a model and its optimizers in place."""

import contextlib
import json
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from reshard._errors import UnsupportedError, UsageError
from reshard._library import PathLike
from reshard._loading import Run, Source, collector_paused, together
from reshard._options import Option
from reshard.torch._carried import carried_value, extra_state, set_tensor
from reshard.torch._optimizer import OptimizerPlan, check_order
from reshard.torch._save import wait_for_save
from reshard.torch._state import (
    Model,
    config_of,
    configured_module,
    job_of,
    model_entries,
    optimizers_of,
    parameter_names,
    stages_of,
)
from reshard.torch._targets import TensorTargets


class _ModelState:
    def __init__(self, stages: list[torch.nn.Module]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.aliases: dict[str, list[str]] = {}
        self.objects: list[tuple[torch.nn.Module, str, str]] = []  # stage, key and name
        # By stage, the entries that a module has made for its state dict, and must be handed back.
        self.made: dict[torch.nn.Module, dict[str, Any]] = defaultdict(dict)
        module = configured_module(stages)
        self.config = None if module is None else json.dumps(config_of(module))
        first_names: dict[int, str] = {}
        own = {stage: set(map(id, [*stage.parameters(), *stage.buffers()])) for stage in stages}
        entries = list(model_entries(stages))
        # The library takes that start of all names for DDP's, and reads them without it.
        is_wrapped = all(name.startswith("module.") for _, _, name, _ in entries)
        for stage, key, given, value in entries:
            name = given.removeprefix("module.") if is_wrapped else given
            if not isinstance(value, torch.Tensor):
                self.objects += [] if value is None else [(stage, key, name)]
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

    def find_objects(self, source: Source) -> None:
        for stage, key, name in () if source.drops("extra-state") else self.objects:
            try:
                self.made[stage][key] = extra_state(source, name)
            except KeyError:
                raise UnsupportedError(
                    f"{name!r} of the model is no tensor, and cannot be loaded from {source.path}. "
                    'To leave such state as it is, give drop="extra-state"'
                ) from None

    def find_rebuilt(self, source: Source, found: Mapping[str, Any]) -> dict[str, Any]:
        """A family passes over buffers that its models compute, such as rotary frequencies. A job
        that has one in its state dict gets the saved values, since it may have changed them."""
        values = {}
        for name in self.tensors.keys() - found.keys():
            key, own = source.tree.get("model", "") + name, self.tensors[name]
            if source.tree.get("others", {}).get(key, {}).get("shape") == list(own.shape):
                with contextlib.suppress(KeyError):
                    values[name] = carried_value(source, key)
        return values

    def left_out(self, source: Source, found: Mapping[str, Any]) -> set[str]:
        """The tensors that do not fit the checkpoint, and that `drop` names."""
        return {
            name
            for name, tensor in self.tensors.items()
            if found.get(name, {}).get("shape") != list(tensor.shape)
            and any(map(source.drops_tensor, [name, *self.aliases[name]]))
        }


def _warn_of_rotary_buffers(stages: list[torch.nn.Module]) -> None:
    """No checkpoint has the frequencies that transformers' rotary embeddings compute as they are
    built. After to_empty they are arbitrary bytes, with which a model still runs."""
    for name, module in (pair for stage in stages for pair in stage.named_modules()):
        own = {key: value for key, value in module._buffers.items() if key.endswith("inv_freq")}
        if not own or "config" not in vars(module) or module._modules:
            continue
        try:
            with torch.device("cpu"):
                new = type(module)(module.config)
            # They may be cast to 16 bits, and dynamic scaling changes all but the original.
            is_right = any(
                torch.allclose(value.float().cpu(), getattr(new, key).float(), 0.02, 1e-4)
                for key, value in own.items()
            )
        except Exception:  # it is built in some other way
            continue
        if not is_right:
            warnings.warn(
                f"the frequencies of {name!r} are not those of its config, and no checkpoint has "
                "them. After to_empty, build that module again before the model runs",
                stacklevel=4,
            )
            return


@collector_paused()
def load(
    path: PathLike, model: Model, optimizer: Any = None, *, group: Any = None, **options: Option
) -> Run:
    """Loads a checkpoint of any format and topology into a model and its optimizer, in place.

    All ranks of `group` call it, and all raise if one fails. A tensor that is missing, left over or
    of another shape is refused before anything is changed, unless `drop` names it. `model` and
    `optimizer` may be lists. Takes the options of `reshard.open`, and `drop` and `dialect`. Waits
    for a save of this process. Returns the run, with its "step".
    """
    wait_for_save()
    job = job_of(group)
    targets = TensorTargets()
    with together(job):
        stages = stages_of(model)
        state = _ModelState(stages)
        optimizers = optimizers_of(optimizer)
        names = parameter_names(state.tensors, optimizers)
        for name, tensor in state.tensors.items():
            targets.add_tensor(name, "weight", tensor, state.aliases[name])
    source = Source(path, job, {"dialect": "hf"} | options, state.config)
    if source.drops("optimizer"):
        optimizers = []
    found = source.describe(targets.shards)
    with together(job):
        state.find_objects(source)
        if optimizers:
            source.require_optimizer()
            check_order(source, optimizers, names, list(state.tensors))
        rebuilt = state.find_rebuilt(source, found)
        left_out = state.left_out(source, found)
        found = {name: tensor for name, tensor in found.items() if name not in left_out}
        plans = [OptimizerPlan(one, source, names, found) for one in optimizers]
        for plan in plans:
            for parameter, slot, tensor in plan.tensors():
                targets.add_tensor(names[parameter], slot, tensor, state.aliases[names[parameter]])
        targets.begin(found, left_out)
    source.fill(targets)
    with together(job):
        targets.end()
        for name, value in rebuilt.items():
            set_tensor(state.tensors[name], name, value)
        for stage, entries in state.made.items():
            stage.load_state_dict(entries, strict=False)
        for plan in plans:
            plan.apply()
        _warn_of_rotary_buffers(stages)
    return source.run
