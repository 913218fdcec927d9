"""Conversions of a synthetic Llama against the faster of cp and direct dd."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import harness
from harness import MIB, PROGRAM, Command, Config, Run, Settings, run, spread, verdict

MOST_READS = 1.05  # of each needed byte
FEWEST_READS = 0.9  # below this, the kernel has not counted them
MOST_COMPRESSING = 2  # of a plain archive's time
BARE = ", bare I/O"
MPI_PROGRAM = PROGRAM.with_name("reshard-mpi")
MPIRUN = "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n"
PYTORCH_WAYS = Path(__file__).with_name("pytorch_ways.py")


@dataclass(frozen=True)
class Case:
    flags: str
    least_ratio: float | None = 1.0
    most_mib: int = 320
    most_reads: float | None = MOST_READS
    mpi_ranks: int = 0  # all on this host; the peak memory is then that of the largest
    command: str = "convert {source}"
    copies: bool = True  # so the result is compared with the source
    pytorch_job: str = ""  # of pytorch_ways.py, which then runs in reshard's place
    plain_case: str = ""  # the same without compression, which may be at most twice as fast
    times_bare_io: bool = False  # beside it, for one that reads and writes unequal amounts

    def arguments(self, source: Path, target: Path) -> list[object]:
        words = [word.format(source=source) for word in self.command.split()]
        return [*words, target, "--json", *self.flags.split()]


@dataclass(frozen=True)
class Source:
    maker: str | Callable[[Path, Path], None]  # flags of `reshard synth`, or (config, source)
    cases: dict[str, Case]
    model: Callable[[float], Config] = harness.model_of_size


def model_with_512_mib_tensor(_gigabytes: float) -> Config:
    return harness.llama(2048, 1024, 65536, 1) | {"tie_word_embeddings": True}


def saved_by_a_tool(flags: str) -> Callable[[Path, Path], None]:
    """A tool's own save has no manifest, whose checksums would spare or add work."""

    def make(config: Path, source: Path) -> None:
        run(PROGRAM, "synth", config, source, *flags.split())
        (source / "reshard.json").unlink()

    return make


def make_paddle_save(config: Path, source: Path) -> None:
    trainers = source.with_name("trainers")
    run(PROGRAM, "synth", config, trainers, "--to", "paddle", "--plain")
    source.mkdir()
    (trainers / "model_state.pdparams").rename(source / "model.pdparams")
    (trainers / "optimizer.pdopt").rename(source / "model.pdopt")
    shutil.rmtree(trainers)


def make_verl(config: Path, source: Path) -> None:
    model = source.with_name("model")
    run(PROGRAM, "synth", config, model, "--to", "hf", "--dtype", "fp32")
    run(harness.python_of("torch"), PYTORCH_WAYS, "verl", model, source)
    shutil.rmtree(model)


FROM_A_TOOL = Case("--to native --sharding 2", 0.9)
SOURCES = [
    Source(
        "--to paddle --tp 2 --sharding 2 --strategy v1",
        {
            "v1 to v2": Case("--strategy v2"),
            "TP 2 to 4": Case("--tp 4"),
            "TP 2 to 1": Case("--tp 1"),
            "PP 1 to 2": Case("--pp 2"),
            "transposing": Case("--to safetensors", 0.8),
            "casting export": Case("--to hf --dtype fp16", 0.8, copies=False),
            "to HDF5": Case("--to hdf5", 0.6),
            "to HDF5, compressed": Case("--to hdf5 --compress", None, plain_case="to HDF5"),
            "TP 2 to 4, MPI": Case("--tp 4", None, mpi_ranks=2),
        },
    ),
    Source("--to paddle --sharding 4 --strategy v2", {"v2 to v1": Case("--strategy v1")}),
    Source(
        "--to deepspeed --sharding 4 --strategy stage3",
        {"ZeRO-3 to ZeRO-2": Case("--strategy stage2")},
    ),
    Source(saved_by_a_tool("--to torch"), {"from a Trainer": FROM_A_TOOL}),
    Source("--to torch-file", {"from torch.save": FROM_A_TOOL}),
    Source(make_verl, {"from verl": FROM_A_TOOL}),
    Source(
        saved_by_a_tool("--to dcp --dialect torchtitan --sharding 4"),
        {"from torchtitan": FROM_A_TOOL},
    ),
    Source(make_paddle_save, {"from paddle.save": FROM_A_TOOL}),
    Source("--to hdf5", {"from HDF5": Case("--to paddle --sharding 4", 0.6)}),
    Source(
        "--to paddle --sharding 2 --strategy v2",
        # Small tiles read more of their edges.
        {"--memory 32M": Case("--to safetensors --memory 32M", None, 64, most_reads=None)},
        model_with_512_mib_tensor,
    ),
]


def commands_for(
    name: str, cases: dict[str, Case], source: Path, target: Path, cache: str
) -> list[Command]:
    if name == "cp":  # a reflink would move no data
        return [["cp", "-r", "--reflink=never", source, target]]
    if name == "dd":
        flags = "bs=16M", "iflag=direct", "oflag=direct"
        files = enumerate(harness.files_of(source))
        return [
            ["mkdir", target],
            *(["dd", f"if={f}", f"of={target}/{i}", *flags] for i, f in files),
        ]
    case = cases[name.removesuffix(BARE)]
    if name.endswith(BARE):
        conversion = [PROGRAM, *case.arguments(source, target)]
        return [harness.bare_io(conversion, source, target, cache)]
    if case.pytorch_job:
        return [[harness.python_of("torch"), PYTORCH_WAYS, case.pytorch_job, source, target]]
    program = [*MPIRUN, case.mpi_ranks, MPI_PROGRAM] if case.mpi_ranks else [PROGRAM]
    return [[*program, *case.arguments(source, target)]]


def bytes_moved(timed: Run, source_bytes: int) -> float:
    """The mean of the bytes read and written, which for a copy is its size. What is read twice
    counts once."""
    if not timed.output:
        return source_bytes
    report = json.loads(timed.output)
    return float(min(report["bytes_read"], source_bytes) + report["bytes_written"]) / 2


def measure(
    cases: dict[str, Case], source: Path, cache: str, settings: Settings
) -> dict[str, list[Run]]:
    target = settings.scratch / "target"
    runs: dict[str, list[Run]] = defaultdict(list)
    bare = [name + BARE for name, case in cases.items() if case.times_bare_io]
    for name in harness.in_turns(["cp", "dd", *cases, *bare], settings.rounds):
        commands = commands_for(name, cases, source, target, cache)
        runs[name].append(harness.run_to_disk(commands, source, target, cache))
        is_last = len(runs[name]) == settings.rounds and cache == settings.caches[-1]
        if is_last and name in cases and cases[name].copies:
            run(PROGRAM, "diff", source, target)
        harness.remove(target)
    return runs


def judge_reads(name: str, case: Case, runs: list[Run], source: Path) -> str:
    plan = run(PROGRAM, *case.arguments(source, source.with_name("plan")), "--dry-run")
    reads = max(r.disk_bytes_read for r in runs) / json.loads(plan.output)["bytes_read"]
    if case.most_reads is None:
        return f"reads {reads:.2f}"
    is_met = FEWEST_READS <= reads <= case.most_reads
    return f"reads {reads:.2f} {verdict(name, is_met, f'{case.most_reads}')}"


def compare_times(name: str, case: Case, runs: dict[str, list[Run]]) -> list[str]:
    seconds = {other: median(r.seconds for r in runs[other]) for other in runs}
    if case.times_bare_io:
        return [f"{seconds[name + BARE] / seconds[name]:.2f} of bare I/O"]
    if case.plain_case not in runs:
        return []
    times = seconds[name] / seconds[case.plain_case]
    own, plain = (json.loads(runs[n][0].output)["bytes_written"] for n in (name, case.plain_case))
    judged = verdict(name, times <= MOST_COMPRESSING, f"{MOST_COMPRESSING}")
    return [f"{times:.2f} of the plain time {judged}", f"{own / plain:.2f} of its size"]


def report(
    cases: dict[str, Case], runs: dict[str, list[Run]], source: Path, cache: str
) -> dict[str, float]:
    size = harness.size_of(source)
    rates = {name: [bytes_moved(r, size) / r.seconds / 1e9 for r in runs[name]] for name in runs}
    best = max(median(rates["cp"]), median(rates["dd"]))
    ratios = {name: median(rates[name]) / best for name in cases if not cases[name].pytorch_job}
    for name in "cp", "dd":
        print(f"  {cache} {name:19} {spread(rates[name])} GB/s")
    for name, case in cases.items():
        peak = max(r.peak_bytes for r in runs[name]) / MIB
        seconds = spread([r.seconds for r in runs[name]])
        if case.pytorch_job:
            print(f"  {cache} {name:19} {seconds} s, with its start  {peak:.0f} MiB", flush=True)
            continue
        words = [f"  {cache} {name:19} {spread(rates[name])} GB/s", f"{ratios[name]:.2f} of a copy"]
        if case.least_ratio:
            words.append(verdict(name, ratios[name] >= case.least_ratio, f"{case.least_ratio}"))
        words += compare_times(name, case, runs)
        words.append(f"{peak:.0f} MiB {verdict(name, peak <= case.most_mib, f'{case.most_mib}')}")
        if not case.copies:
            words.append(f"{seconds} s")
        if cache == "cold":
            words.append(judge_reads(name, case, runs[name], source))
        print(*words, sep="  ", flush=True)
    return ratios


def each_source(
    source: Path,
    settings: Settings,
    among: Container[str] | None = None,
    kinds: list[Source] = SOURCES,
) -> Iterator[dict[str, Case]]:
    """Makes each source in turn at that path, and yields those of its cases that are asked for."""
    for kind in kinds:
        cases = {
            name: case
            for name, case in kind.cases.items()
            if re.search(settings.only, name) and (among is None or name in among)
        }
        if not cases:
            continue
        config = harness.write_config(settings.scratch, kind.model(settings.gigabytes))
        if isinstance(kind.maker, str):
            run(PROGRAM, "synth", config, source, *kind.maker.split())
        else:
            kind.maker(config, source)
        print(f"{harness.size_of(source) / 1e9:.2f} GB, for: {'; '.join(cases)}", flush=True)
        yield cases
        harness.remove(source)


def main(settings: Settings, kinds: list[Source] = SOURCES) -> dict[str, dict[str, float]]:
    """Returns the ratios, by cache and case."""
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    source = settings.scratch / "source"
    for cases in each_source(source, settings, kinds=kinds):
        for cache in settings.caches:
            ratios[cache] |= report(cases, measure(cases, source, cache, settings), source, cache)
    return ratios
