"""A storage reader with which dcp.load takes a checkpoint of any format and topology."""

import dataclasses
import io
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from reshard._errors import UsageError
from reshard._library import PathLike
from reshard._loading import Run, Source, listed, together
from reshard._options import Option
from reshard._shards import Shard, alone, long_dtype_name
from reshard.torch._carried import carried_value, set_tensor
from reshard.torch._optimizer import describe_difference, divide_group
from reshard.torch._save import wait_for_save
from reshard.torch._state import job_of, slot_name
from reshard.torch._targets import TensorTargets

_SETTINGS = "param_groups"
# Adam without state goes on as with zeros in these.
_ADAMS_STATE = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}


class _Entries(dict[str, Any]):
    """The checkpoint's weights. Any other key may be a job's name for something in it, which only
    the whole state dict shows. So the planner is told that there is such an entry, of no shape."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> Any:
        return dcp.BytesStorageMetadata()


class _Key(NamedTuple):
    root: tuple[Any, ...]
    section: str
    """An optimizer's "state" or "param_groups"; empty for an entry of a model or of the run."""
    owner: str
    """A parameter's name, or a group's number."""
    leaf: str


def _parse(path: tuple[Any, ...]) -> _Key:
    """Takes apart the path of an entry in get_state_dict's dicts, nested or flattened."""
    if len(path) >= 3 and path[-3] in ("state", _SETTINGS):
        return _Key(path[:-3], path[-3], str(path[-2]), str(path[-1]))
    section, _, rest = str(path[-1]).partition(".")
    if section in ("state", _SETTINGS) and "." in rest:
        return _Key(path[:-1], section, *rest.rsplit(".", 1))
    return _Key(path[:-1], "", str(path[-1]), "")


class _Request:
    """The entries of one state dict, and what the checkpoint has for them."""

    def __init__(self, source: Source, planner: Any) -> None:
        self.source = source
        self.planner = planner
        self.entries: Mapping[str, Any] = planner.state_dict
        paths = getattr(planner, "mappings", None) or {}
        stored = {tensor["name"] for tensor in source.info["tensors"]}
        self.keys = {
            key: _Key((), "", key, "") if key in stored else _parse(paths.get(key, (key,)))
            for key in self.entries
        }
        self.found: dict[str, Any] = {}
        self.missing: list[str] = []
        self.targets = TensorTargets()
        self.values: dict[str, Any] = {}  # of the entries that are no slots

    def questions(self) -> list[Shard]:
        """An empty shard for each name, with the largest shape that its entries have."""
        shapes: dict[str, tuple[int, ...]] = {}
        for key, (_, section, owner, leaf) in self.keys.items():
            value = self.entries[key]
            shape = tuple(getattr(value, "shape", ()))
            for name in map(str, value) if (section, leaf) == (_SETTINGS, "params") else [owner]:
                shapes[name] = max(shapes.get(name, ()), shape, key=math.prod)
        return [
            Shard(name, "weight", "fp32", shape, [0] * len(shape), [0] * len(shape), 0)
            for name, shape in shapes.items()
        ]

    def _plan_carried(self, key: str) -> None:
        own = self.entries[key]
        try:
            value = self.values[key] = carried_value(self.source, key)
        except KeyError:
            self.missing.append(key)
            return
        if isinstance(own, torch.Tensor) and own.shape != getattr(value, "shape", ()):
            raise UsageError(f"{key!r} has another shape than {list(own.shape)} in the checkpoint")

    def _plan_tensors(self) -> None:
        roots: dict[tuple[str, str], str] = {}
        others = self.source.tree.get("others", {})
        for key, (root, section, owner, leaf) in self.keys.items():
            value, found = self.entries[key], self.found.get(owner)
            is_average = any("ema" in re.split("[^a-z]", str(part).lower()) for part in root)
            slot = slot_name(leaf) if section else "ema" if is_average else "weight"
            if section == _SETTINGS:
                continue
            is_idle = found and found["groups"] and found["slots"].keys() <= {"weight", "master"}
            if not section and key in others and not others[key].get("counts"):
                self._plan_carried(key)
            elif is_idle and leaf in _ADAMS_STATE:
                self.values[key] = 0
            elif found and leaf == "step":
                self.values[key] = self.source.step_of(owner, found)
            elif not section and others.get(key, {}).get("counts"):
                self.values[key] = self.source.run["step"]
            elif not section and not found and self.source.run.get(owner) is not None:
                self.values[key] = self.source.run[owner]
            elif not found or slot not in found["slots"] or not isinstance(value, torch.Tensor):
                self.missing.append(key)
            elif roots.setdefault((owner, slot), key) != key:
                raise UsageError(
                    f"{roots[owner, slot]!r} and {key!r} would both get the {slot} of {owner!r}; "
                    "load one model at a time"
                )
            else:
                self.targets.add_tensor(owner, slot, value)

    def _plan_settings(self) -> None:
        """A setting that the checkpoint does not have stays as it is."""
        groups: dict[tuple[Any, ...], dict[str, str]] = defaultdict(dict)
        for key, (root, section, owner, leaf) in self.keys.items():
            if section == _SETTINGS:
                groups[root, owner][leaf] = key
        settings = [{leaf: self.entries[key] for leaf, key in g.items()} for g in groups.values()]
        for ((_, owner), keys), group in zip(groups.items(), settings, strict=True):
            names = list(map(str, group.get("params", [owner])))
            members = [(name, self.found.get(name)) for name in names]
            parts = divide_group(self.source, group, members, settings)
            if len(parts) > 1:
                raise UsageError(
                    f"{describe_difference(self.source, parts, names)}. Give the job the same "
                    'groups, or give drop="groups" to keep the job\'s values'
                )
            self.values |= {keys[leaf]: new for leaf, new in parts[0][0].items() if leaf in keys}

    def plan(self) -> None:
        self._plan_tensors()
        self._plan_settings()
        if self.missing and not getattr(self.planner, "allow_partial_load", False):
            raise UsageError(f"{self.source.path} has nothing for {listed(self.missing)}")
        self.targets.begin(self.found)

    def finish(self) -> None:
        self.targets.end()
        for key, value in self.values.items():
            if isinstance(self.entries[key], torch.Tensor):
                set_tensor(self.entries[key], key, value)
                continue
            pickled = io.BytesIO()
            torch.save(value, pickled)
            pickled.seek(0)
            index, none = dcp.MetadataIndex(key), torch.Size((0,))
            item = ReadItem(LoadItemType.BYTE_IO, index, none, index, none, none)
            self.planner.load_bytes(item, pickled)


class Reader(StorageReader):
    """The `storage_reader` of dcp.load, for the state dicts that get_state_dict gives.

    They may lie under any keys. Any other key gets the entry that a DCP folder has under it, or
    else that member of the run, such as "step". As with any reader, what the state dict does not
    ask for is left out. `group` is the process group that dcp.load is given. Takes the options of
    `load`.
    """

    def __init__(self, path: PathLike, *, group: Any = None, **options: Option) -> None:
        self._path = path
        self._group = group
        self._options: dict[str, Option] = {"dialect": "hf"} | options
        self._source: Source | None = None

    def _open(self) -> Source:
        if self._source is None:
            wait_for_save()
            self._source = Source(self._path, alone(), self._options)
        return self._source

    @property
    def run(self) -> Run:
        """What `load` returns."""
        return self._open().run

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id is not None:
            self._path, self._source = checkpoint_id, None

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        entries = _Entries()
        for tensor in self._open().info["tensors"]:
            size = torch.Size(tensor["shape"])
            dtype = getattr(torch, long_dtype_name(tensor["slots"]["weight"]))
            entries[tensor["name"]] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(dtype=dtype),
                size,
                [dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)],
            )
        return dcp.Metadata(entries)

    def set_up_storage_reader(self, *_: Any, **__: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """The library plans the reads itself, so the items need not travel."""
        return dataclasses.replace(plan, items=[])

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return [dataclasses.replace(plan, storage_data=len(plans)) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        source = self._open()
        # Ranks that may not be those of the group check their checksums each on its own.
        is_group = dist.is_initialized() and plan.storage_data == dist.get_world_size(self._group)
        source.job = job_of(self._group) if is_group else alone()
        with together(source.job):
            request = _Request(source, planner)
            questions = request.questions()
        request.found = source.describe(questions)
        with together(source.job):
            request.plan()
        source.fill(request.targets, drop="*")
        request.finish()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return True
