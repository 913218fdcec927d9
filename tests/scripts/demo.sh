#!/usr/bin/env bash
# Converts a checkpoint that PaddleNLP saved on 4 ranks for a job of 8, and compares the result
# with what PaddleNLP itself saved on those 8. Run from the top of the repository, after a build.
set -euo pipefail

samples=tests/data/paddle-hybrid/llama
source=$samples/sharding4-v1
paddles=$samples/tp2-pp2-sharding2-v2
ours=build/demo

heading() {
    printf '\n# %s\n' "$1"
}

show() {
    printf '$ %s\n' "$*" >&2
    "$@"
}

fingerprint() {
    show build/reshard verify "$1" --json | grep -o '"fingerprint": *"[^"]*"'
}

rank_files() {
    (cd "$1" && printf '%s\n' model_state.*.pdparams optimizer.*.pdopt)
}

# same COMMAND: prints its output for our checkpoint, and fails unless Paddle's gives the same.
same() {
    local got expected
    got=$("$1" "$ours")
    expected=$("$1" "$paddles")
    if [[ $got != "$expected" ]]; then
        printf 'FAILED. Ours:\n%s\nPaddle:\n%s\n' "$got" "$expected" >&2
        exit 1
    fi
    printf '%s\n' "$got"
}

rm -rf "$ours"

heading "A small Llama, trained and saved by PaddleNLP on 4 ranks with sharding v1"
show build/reshard inspect "$source"

heading "Convert it for 8 ranks: tensor parallel 2, pipeline 2, sharding v2 of degree 2"
show build/reshard convert "$source" "$ours" --tp 2 --pp 2 --sharding 2 --strategy v2

heading "PaddleNLP saved the same training run on those 8 ranks. Compare every tensor with it"
show build/reshard diff "$ours" "$paddles"

heading "Both have this fingerprint"
same fingerprint

heading "Both have these rank files"
same rank_files

printf '\n%s matches what PaddleNLP saved, bit for bit in every tensor.\n' "$ours"
