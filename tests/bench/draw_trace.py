"""Draws the quickest step of a trace from reshard-train as SVG.

python3 tests/bench/draw_trace.py trace.json > docs/train/pipeline.svg
"""

import collections
import html
import json
import re
import sys
from pathlib import Path
from typing import Any

Event = dict[str, Any]

WIDTH, MARGIN, ROW = 1100, 70, 34
# By direction, for even and odd chunks.
COLOURS = {"F": ("#9ecae1", "#4a98d0"), "B": ("#fdd0a2", "#f59140")}
WAITING = "#dddddd"


def quickest_step(events: list[Event]) -> list[Event]:
    steps = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X" and re.match(r"[FB]\d|send_|recv_", event["name"]):
            steps[event["args"]["step"]].append(event)
    return min(steps.values(), key=lambda step: end_of(step) - begin_of(step))


def begin_of(step: list[Event]) -> int:
    return min(int(event["ts"]) for event in step if event["name"].startswith("F"))


def end_of(step: list[Event]) -> int:
    return max(int(event["ts"] + event["dur"]) for event in step)


def label(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {more}>{html.escape(words)}</text>'


def draw_span(event: Event, begin: int, scale: float) -> str:
    name = event["name"]
    left = MARGIN + max(event["ts"] - begin, 0) * scale
    width = MARGIN + (event["ts"] + event["dur"] - begin) * scale - left
    top = 10 + ROW * event["pid"]
    is_pass = name[0] in COLOURS
    colour = COLOURS[name[0]][(ord(name[-1]) - ord("a")) % 2] if is_pass else WAITING
    box = (
        f'<rect x="{left:.1f}" y="{top}" width="{max(width, 0):.1f}" height="{ROW - 6}" '
        f'fill="{colour}" stroke="white" stroke-width="0.5"/>'
    )
    words = label(left + width / 2, top + 18, name, 'text-anchor="middle" font-size="8"')
    return box + words * is_pass


def draw(step: list[Event]) -> str:
    begin, end = begin_of(step), end_of(step)
    ranks = 1 + max(event["pid"] for event in step)
    height = ROW * ranks + 32
    scale = (WIDTH - MARGIN - 10) / (end - begin)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        *(label(8, 29 + ROW * rank, f"rank {rank}") for rank in range(ranks)),
        # Passes come last, so that no exchange covers their names.
        *(draw_span(e, begin, scale) for e in sorted(step, key=lambda e: e["name"][0] in COLOURS)),
        label(MARGIN, height - 8, "0"),
        label(WIDTH - 10, height - 8, f"{(end - begin) / 1000:.1f} ms", 'text-anchor="end"'),
        "</svg>",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(draw(quickest_step(json.loads(Path(sys.argv[1]).read_text()))))
