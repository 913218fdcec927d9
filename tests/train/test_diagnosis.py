"""The trace, the timers and the watchdog."""

import collections
import json
import os
import re
import signal
import subprocess

import pytest

from support.training import (
    assert_all_end,
    descendants,
    environment_for,
    finish,
    metrics_of,
    refusal,
    start,
    train,
    wait_until,
    write_config,
)

STEPS = 6
RUN = f"--steps {STEPS} --seq-len 32 --micro-batch 1 --overlap"
UNBALANCED = "--pp 3 --vpp 2 --sharding 2 --strategy v2 --accumulate 7 --bucket-mb 0.02"


def traced(folder, *flags, **options):
    """A run, and its spans by rank and step, in the order of their beginnings."""
    config = write_config(folder, num_hidden_layers=6, tie_word_embeddings=True)
    trace = folder / "trace.json"
    run = train(folder / "run", "--model", config, RUN, "--trace", trace, *flags, **options)
    spans = collections.defaultdict(list)
    for event in sorted(json.loads(trace.read_text()), key=lambda event: event.get("ts", 0)):
        if event["ph"] == "X":
            spans[event["pid"], event["args"]["step"]].append(event)
    return run, spans


def passes(spans):
    return [span for span in spans if re.fullmatch(r"[FB]\d+[a-z]", span["name"])]


def overlapped(spans):
    return [span for span in spans if span["tid"] == 1]


def end(span):
    return span["ts"] + span["dur"]


def assert_overlaps(spans, rank):
    """In one step, at least: a busy machine may start the second thread late."""
    steps = [spans[rank, step] for step in range(1, STEPS + 1)]
    assert any(overlapped(step)[0]["ts"] < end(passes(step)[-1]) for step in steps)
    assert len({len(overlapped(step)) for step in steps}) == 1


def test_the_trace_and_timers_of_an_unbalanced_step(tmp_path):
    run, spans = traced(tmp_path, UNBALANCED, "--timers")
    assert " ".join(span["name"] for span in passes(spans[0, 2])) == (
        "F0a F1a F2a F3a F0b F1b F2b F3b F4a B0b F5a B1b F6a B2b F4b B3b F5b B0a F6b B1a B2a B3a "
        "B4b B5b B6b B4a B5a B6a"
    )
    # The ranks share a clock: a micro-batch reaches a stage after it has left the one before.
    first = [passes(spans[rank, 2])[0] for rank in range(3)]
    assert end(first[0]) <= first[1]["ts"] <= end(first[1]) <= first[2]["ts"]
    for rank in range(6):
        assert_overlaps(spans, rank)
        assert {span["name"] for span in overlapped(spans[rank, 1])} == {"reduce-scatter sharding"}
    # The middle stage has no tied bucket, so all its gradients are summed beside the passes.
    assert sum(s["args"]["bytes"] for s in overlapped(spans[1, 3])) == run.bytes_of("gradients")[1]

    lines = [json.loads(line) for line in (run.output / "timers.jsonl").read_text().splitlines()]
    timers = {(line.pop("rank"), line.pop("step")): line for line in lines}
    assert set(timers) == set(spans) == {(r, s) for r in range(6) for s in range(STEPS + 1)}
    assert set(timers[2, 0]) == {"connect world", "connect pp", "connect ends", "connect sharding"}
    assert {"read-data", "allreduce_shared_weight_gradients"} < set(timers[2, 1])
    assert "send_forward_send_backward_recv_forward_recv_backward" in timers[1, 1]
    assert 0 < timers[2, 1]["products"] < timers[2, 1]["forward-backward"]
    backwards = sum(span["dur"] for span in passes(spans[4, 3]) if span["name"][0] == "B")
    assert timers[4, 3]["backward_step"] == pytest.approx(backwards / 1000, abs=0.015)


def test_overlap_without_a_pipeline_and_the_variable_that_turns_it_off(tmp_path_factory):
    flags = "--dp 2 --accumulate 2 --seq-len 256"
    expected, spans = traced(tmp_path_factory.mktemp("on"), flags)
    assert_overlaps(spans, 0)
    sums = overlapped(spans[0, 2])
    assert len(sums) > 5
    assert sum(span["args"]["bytes"] for span in sums) == expected.bytes_of("gradients")[0]
    assert sums[0]["ts"] >= passes(spans[0, 2])[-1]["ts"], "no bucket is complete before"

    environment = environment_for(["--dp"]) | {"PADDLE_DEBUG_HANG": "1"}
    run, spans = traced(tmp_path_factory.mktemp("off"), flags, env=environment)
    assert "--overlap is off" in run.stderr
    assert not any(overlapped(step) for step in spans.values())
    assert run.curve == expected.curve


def test_a_trace_that_cannot_be_written_is_refused(tmp_path):
    flags = ("--model", write_config(tmp_path), RUN, "--trace")
    assert "cannot write" in refusal(tmp_path / "run", *flags, tmp_path / "absent/trace.json")


def test_the_watchdog_names_a_rank_that_has_stopped(tmp_path):
    flags = ("--model", write_config(tmp_path), "--steps 1000000 --seq-len 64 --pp 2 --timeout 3")
    process = start(tmp_path / "run", *flags, stdout=subprocess.DEVNULL)
    wait_until(lambda: metrics_of(tmp_path / "run"), process)
    family = descendants(process.pid)
    os.kill(family[-1], signal.SIGSTOP)
    run = finish(process, tmp_path / "run")
    assert run.status == 2
    report = r"rank 0: waited 3 s for rank 1 in (exchange on the pp|all-reduce on the \w+) group"
    assert re.search(report, run.stderr), run.stderr
    assert_all_end(family)
