#!/usr/bin/env bash
# Usage: fuzz.sh [SECONDS [TARGET...]]
# Runs each libFuzzer target, by default all for ten minutes each, under ASan and UBSan. Inputs that
# reach new code gather in build-fuzz/corpus, and those that fail in build-fuzz/findings.
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-600}
targets=("${@:2}")
((${#targets[@]})) || targets=(folder torch_folder file rules)

# seed TARGET FOLDER: fills the folder from the project's samples.
seed() {
    local data=tests/data files=() sample command
    case $1 in
    *folder)
        for sample in {0..31}; do
            for command in {0..11}; do
                printf '%b' "\\x$(printf %02x "$sample")\\x$(printf %02x "$command")" 01234567 \
                    >"$2/$sample-$command"
            done
        done
        ;;
    file)
        files=("$data"/paddle-hybrid/{llama-lora,mixtral}/single/*.pd* "$data"/torch/boxes/.metadata
            "$data"/torch/strided/* "$data"/deepspeed/universal-from-zero2/*/zero/model.norm*/*
            "$data"/huggingface/{gpt2,llama}/* "$data"/paddle-flex/plain/*/*.safetensors)
        ;;
    rules) files=(formats/family/builtin/*.json) ;;
    esac
    ((${#files[@]} == 0)) || cp --backup=numbered "${files[@]}" "$2"
}

CC=clang cmake -S . -B build-fuzz --log-level=WARNING -DCMAKE_C_FLAGS_RELEASE=-O1 \
    -DRESHARD_TRAINER=OFF -DRESHARD_SANITIZE=fuzzer-no-link,address,undefined
cmake --build build-fuzz --parallel "$(getconf _NPROCESSORS_ONLN)" --target "${targets[@]/#/fuzz.}"
mkdir -p build-fuzz/findings

for target in "${targets[@]}"; do
    corpus=build-fuzz/corpus/$target
    [[ -d $corpus ]] || { mkdir -p "$corpus" && seed "$target" "$corpus"; }
    longest=16384
    [[ $target != *folder ]] || longest=34
    "build-fuzz/bin/fuzz.$target" "$corpus" "tests/fuzz/corpus/$target" -max_len="$longest" \
        -max_total_time="$seconds" -len_control=0 -timeout=60 -rss_limit_mb=3072 -print_final_stats=1 \
        -artifact_prefix="build-fuzz/findings/$target-"
done
