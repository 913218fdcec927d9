#!/usr/bin/env bash
# Trains a small model on the licence, reshards it half way, and goes on with another topology. In
# exact mode, that must end in the same bits as a run that never stopped.
# Run from the top of the repository, after a build.
set -euo pipefail

runs=build/demo-training
half=50
fresh=(--model tests/data/small-llama.json --data LICENSE --exact --steps $((2 * half))
    --seq-len 64 --global-batch 16 --lr 3e-3 --warmup-steps 10 --dropout 0.05)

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

# The step, the loss and the gradient norm, to the last digit.
curve() {
    for run; do
        awk -F '[:,]' '{ print $2, $4, $6 }' "$runs/$run/metrics.jsonl"
    done
}

fingerprint() {
    build/reshard verify "$runs/$1" --json | sed -n 's/.*"fingerprint": *"\([^"]*\)".*/\1/p'
}

rm -rf "$runs"

heading "Train a small Llama on this repository's licence: 2 ranks, sharding v1, bf16"
show build/reshard-train "${fresh[@]}" --output "$runs/first" --stop-at $half --sharding 2 \
    --save-every 25 | every_tenth_step

heading "Reshard its checkpoint into PaddleNLP's format, for a pipeline of 2 with sharding v2"
show build/reshard convert "$runs/first" "$runs/resharded" --to paddle --pp 2 --strategy v2

heading "Resume from that on a third topology: tensor parallel 2, sharding stage 3 of degree 2"
show build/reshard-train --resume "$runs/resharded" --data LICENSE --output "$runs/second" \
    --tp 2 --sharding 2 --strategy stage3 --segment-size 10000 | every_tenth_step

heading "For comparison, train on one rank without stopping"
show build/reshard-train "${fresh[@]}" --output "$runs/unbroken" | tail -n 1

heading "The loss, as the mean of each 10 steps"
curve first second | awk -v half=$half '
    { sum += $2 }
    $1 % 10 == 0 {
        bar = sprintf("%*s", 12 * sum / 10 + 1, "")
        gsub(/ /, $1 <= half ? "=" : "#", bar)
        printf "%4d  %.3f  %s\n", $1, sum / 10, bar
        if ($1 == half) print "      -- resharded --"
        sum = 0
    }'

heading "The fingerprints of all weights and optimizer state"
resharded=$(fingerprint second)
unbroken=$(fingerprint unbroken)
printf 'resharded  %s\nunbroken   %s\n' "$resharded" "$unbroken"
if [[ -z $unbroken || $resharded != "$unbroken" || $(curve first second) != "$(curve unbroken)" ]]; then
    echo "FAILED: the two runs differ"
    exit 1
fi
echo "The same, as are the loss and the gradient norm of all $((2 * half)) steps."
