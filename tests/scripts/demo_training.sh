#!/usr/bin/env bash
# Trains a small model on the licence, reshards it half way, and goes on with another topology.
# Run from the top of the repository, after a build.
set -euo pipefail

runs=build/demo-training
half=100

heading() {
    printf '\n# %s\n' "$1"
}

show() {
    printf '$ %s\n' "$*" >&2
    "$@"
}

every_tenth_step() {
    awk '$2 + 0 == 1 || ($2 + 0) % 10 == 0 { print; fflush() }'
}

rm -rf "$runs"

heading "Train a small Llama on this repository's licence: 2 ranks, sharding v1, bf16"
show build/reshard-train --model tests/data/small-llama.json --data LICENSE --output "$runs/first" \
    --steps $((2 * half)) --stop-at $half --seq-len 64 --global-batch 16 --lr 3e-3 \
    --warmup-steps 10 --sharding 2 --save-every 50 | every_tenth_step

heading "Reshard its checkpoint into PaddleNLP's format, for a pipeline of 2 with sharding v2"
show build/reshard convert "$runs/first" "$runs/resharded" --to paddle --pp 2 --strategy v2

heading "Resume from that on a third topology: tensor parallel 2, sharding stage 3 of degree 2"
show build/reshard-train --resume "$runs/resharded" --data LICENSE --output "$runs/second" \
    --tp 2 --sharding 2 --strategy stage3 --segment-size 10000 | every_tenth_step

heading "The loss, as the mean of each 10 steps"
cat "$runs/first/metrics.jsonl" "$runs/second/metrics.jsonl" | awk -F '[:,]' -v half=$half '
    { sum += $4 }
    $2 % 10 == 0 {
        mean[$2 + 0] = sum / 10
        bar = sprintf("%*s", 12 * sum / 10 + 1, "")
        gsub(/ /, $2 <= half ? "=" : "#", bar)
        printf "%4d  %.3f  %s\n", $2, sum / 10, bar
        if ($2 == half) print "      -- resharded --"
        sum = 0
    }
    END {
        if (NR != 2 * half || mean[half + 10] > mean[half] || mean[2 * half] > mean[half + 10]) {
            print "FAILED: the curve does not go on"
            exit 1
        }
    }'
