"""What loading inside a job is for any framework: rs_load, and failures that reach every rank."""

import fnmatch
import gc
import json
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char, c_void_p
from dataclasses import dataclass, field
from typing import Any

from reshard._checkpoint import Handle, numpy_dtype
from reshard._errors import BY_STATUS, Error, UsageError
from reshard._library import PathLike, call, library
from reshard._options import Option, c_options
from reshard._shards import CopyFunction, Job, Shard, declare

Run = dict[str, Any]

_KINDS: tuple[type[Exception], ...] = (Error, *BY_STATUS.values())


def _sum(job: Job, words: Sequence[int]) -> tuple[int, ...]:
    buffer = bytearray(struct.pack(f"{len(words)}q", *words))
    job.add_up(memoryview(buffer))
    return struct.unpack(f"{len(words)}q", buffer)


@contextmanager
def together(job: Job) -> Iterator[None]:
    """Runs a step that does not communicate. If it fails on any rank, it fails on all."""
    failure = None
    try:
        yield
    except Exception as own:
        failure = own
    kind = _KINDS.index(type(failure)) if type(failure) in _KINDS else 0
    message = b"" if failure is None else (str(failure) or repr(failure)).encode(errors="replace")
    sizes = _sum(job, [len(message) * (rank == job.rank) for rank in range(job.ranks)])
    first = next((rank for rank, size in enumerate(sizes) if size), None)
    if first is None:
        return
    kind, *text = _sum(job, [kind, *message] if job.rank == first else [0] * (1 + sizes[first]))
    raise failure or _KINDS[kind](f"rank {first}: {bytes(text).decode()}")


@contextmanager
def collector_paused() -> Iterator[None]:
    """A load makes several objects for each tensor, and no cycles. Python would look for cycles in
    the whole job's objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def listed(names: Sequence[str]) -> str:
    """The first few, for a message."""
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if names[8:] else "")


@dataclass(frozen=True, slots=True)
class Strided:
    """Values in host memory, and where they belong in a flattened shard."""

    host: memoryview
    shape: tuple[int, int]
    strides: tuple[int, int]
    first: int


@dataclass
class Targets:
    """Shards to fill. Those that are not in host memory have a function that copies into them."""

    shards: list[Shard] = field(default_factory=list)
    copies: dict[int, Callable[[Strided], None]] = field(default_factory=dict)

    def add(self, shard: Shard, copy: Callable[[Strided], None] | None = None) -> None:
        if copy is not None:
            self.copies[len(self.shards)] = copy
        self.shards.append(shard)


class Source:
    """A checkpoint that all ranks of a job have opened.

    `config` is the JSON text of the model's own, for a checkpoint that has none.
    """

    def __init__(
        self, path: PathLike, job: Job, options: Mapping[str, Option], config: str | None = None
    ) -> None:
        self.job = job
        self.options = dict(options)
        with together(job):
            self._handle = self._open(path, config)
        self.info = self._handle.report()
        self.path: str = self.info["path"]
        self.run: Run = {"step": None, **self.info["run"], "other_state": self.info["other_state"]}
        # What formats/pytorch/tree.h records of a tree of state dicts; empty for other formats.
        self.tree: Mapping[str, Any] = self.run.get("by_format", {}).get(self.info["format"], {})
        drop = options.get("drop") or []
        lists = [drop] if isinstance(drop, str) else drop
        self._drops = ",".join(map(str, lists)).split(",")  # type: ignore[arg-type]

    def _open(self, path: PathLike, config: str | None) -> Handle:
        """A model may differ from what its config says, so an unfitting config is left out."""
        failure = None
        for assumed in ({"model_config": config}, {}) if config else ({},):
            try:
                with c_options("load", self.options | assumed) as options:
                    return Handle(path, options)
            except Error as error:
                failure = failure or error
        assert failure
        raise failure

    def drops(self, name: str) -> bool:
        """Whether the option `drop` accepts the loss of the state of that name."""
        return name in self._drops

    def drops_tensor(self, name: str) -> bool:
        return any(name == drop or fnmatch.fnmatchcase(name, drop) for drop in self._drops)

    def _call(self, shards: Any, **changes: Option) -> dict[str, Any]:
        report = c_void_p()
        with c_options("load", self.options | changes) as options:
            try:
                call(
                    library.rs_load,
                    report,
                    self._handle,
                    shards,
                    len(shards),
                    byref(self.job),
                    options,
                )
            except Error as error:
                if self.job.failures:
                    raise self.job.failures[0] from error
                raise
        try:
            return dict(json.loads(library.rs_report_json(report)))
        finally:
            library.rs_report_free(report)

    def describe(self, shards: Sequence[Shard]) -> dict[str, Any]:
        """Collective. For each name that is found: its "shape", "slots", "step" and "groups"."""
        with together(self.job):
            declared = declare(shards)
        return dict(self._call(declared, dry_run=True)["tensors"])

    def fill(self, targets: Targets, **changes: Option) -> None:
        """Collective. Changes no shard unless all names and shapes fit."""
        failures: list[BaseException] = []

        def copy(
            index: int | None, first: int, step: int, stride: int, host: int, rows: int, cols: int
        ) -> bool:
            try:
                size = rows * cols * numpy_dtype(targets.shards[index or 0].dtype).itemsize
                values = memoryview((c_char * size).from_address(host)).cast("B")
                targets.copies[index or 0](Strided(values, (rows, cols), (step, stride), first))
            except BaseException as failure:
                failures.append(failure)
            return not failures

        with together(self.job):
            declared = declare(targets.shards)
        function = CopyFunction(copy)
        for index in targets.copies:
            declared[index].values, declared[index].copy = index, function
        try:
            self.run["bytes_read"] = self._call(declared, **changes)["bytes_read"]
        except Error as error:
            if failures:
                raise failures[0] from error
            raise

    # ---- The optimizer. ----

    def require_optimizer(self) -> None:
        """Refuses a checkpoint of weights. One from before the first step has no state to lose."""
        unread = [state for state in self.info["other_state"] if state["name"] == "optimizer"]
        has_state = self.info["slots"].keys() - {"weight", "master", "ema"}
        if has_state or (not unread and (self.run.get("groups") or self.run["step"] == 0)):
            return
        lack = f"has {unread[0]['what']}" if unread else "has no optimizer state"
        advice = "to start afresh, load the model alone"
        advice += ", or do that and call the optimizer's load_state_dict" if unread else ""
        raise UsageError(f"{self.path} {lack}; {advice}")

    def step_of(self, name: str, found: Mapping[str, Any]) -> int:
        """The count behind the bias correction of a tensor that `describe` has found."""
        step = found.get("step", self.run["step"] if self.drops("step-counts") else None)
        if step is not None:
            return int(step)
        if self.run["step"] is None:
            raise UsageError(f"{self.path} records no step, which the state of {name!r} needs")
        raise UsageError(
            f"in {self.path}, {name!r} has no single count of its optimizer's steps. To give it "
            'that of the run, give drop="step-counts"'
        )

    def kind_of(self, found: Mapping[str, Any]) -> str | None:
        """The algorithm that trained a tensor, such as "adam", if that is known."""
        for optimizer in self.run.get("optimizers", ()):
            if not optimizer["groups"] or set(optimizer["groups"]) & set(found["groups"]):
                return None if optimizer["kind"] == "other" else str(optimizer["kind"])
        return "adam" if "moment2" in found["slots"] and not found["groups"] else None

    def check_kind(self, name: str, found: Mapping[str, Any], own: str | None) -> None:
        saved = self.kind_of(found)
        if own and saved and own != saved and not self.drops("algorithm"):
            raise UsageError(
                f"the job trains {name!r} with {own}, but {self.path} has the state of {saved} for "
                "it; give the job the same optimizer, or load the model alone"
            )

    def rate(self) -> float | None:
        """The learning rate that the schedule has got to."""
        groups = self.run.get("groups") or [{}]
        rates = [self.run.get("scheduler", {}).get("last_lr"), groups[0].get("lr")]
        rates.append(self.run.get("learning_rate"))
        return next((rate for rate in rates if isinstance(rate, int | float)), None)
