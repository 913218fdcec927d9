#!/usr/bin/env bash
# Checks and measures the CUDA back end on this machine's GPUs. It needs only bash, awk and
# coreutils, since it also runs in the folder of `./run gpu --pack`.
#
# Usage: gpu.sh [PREFIX RESHARD [--small]]
#   PREFIX   of the programs kernels, groups, train and bandwidth (default: packed ones beside this)
#   --small  only train and time, at sizes that suit the emulation
# PEAK_TFLOPS is the GPU's bf16 peak. Checkpoints of 10 GB go to TMPDIR for a moment.
set -euo pipefail

prefix=${1:-$(dirname "$0")/packed.}
reshard=${2:-$(dirname "$0")/reshard}
is_small=${3:-}
[[ ${1:-} ]] || export LD_LIBRARY_PATH=${prefix%packed.}lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# config NAME WIDTH LAYERS HEADS VOCABULARY [MORE JSON]: the feed-forward width is 3 times WIDTH.
config() {
    cat >"$work/$1.json" <<EOF
{"hidden_size": $2, "intermediate_size": $((3 * $2)), "num_hidden_layers": $3,
 "num_attention_heads": $4, "num_key_value_heads": $(($4 / 2)), "vocab_size": $5,
 ${6:-\"model_type\": \"llama\"}}
EOF
}

# train RUN MODEL FLAG...
train() {
    "${prefix}train" --output "$work/$1" --model "$work/$2.json" --data "$work/text" \
        "${@:3}" >"$work/log" 2>&1 || fail "training $1: $(cat "$work/log")"
}

# column RUN KEY: its value at each step.
column() {
    awk -F "\"$2\": *" '{ split($2, rest, /[,}]/); print rest[1] }' "$work/$1/metrics.jsonl"
}

fingerprint() {
    "$reshard" verify "$work/$1" --json |
        awk -F '"fingerprint": *"' 'NF > 1 { split($2, rest, "\""); print rest[1] }'
}

# follows_cpu MODEL PRECISION TOLERANCE [FLAG...]
follows_cpu() {
    local name="$1 in $2${4:+ with ${*:4}}" key
    [[ -d $work/cpu-$1-$2 ]] || train "cpu-$1-$2" "$1" "${short[@]}" --precision "$2"
    train gpu "$1" "${short[@]}" --precision "$2" --device cuda "${@:4}"
    for key in loss grad_norm; do
        paste <(column "cpu-$1-$2" $key) <(column gpu $key) |
            awk -v most="$3" -v what="  $name: $key" '
                { error = ($2 - $1) / $1; error = error < 0 ? -error : error
                  good += NF == 2 && error <= most; if (error > worst) worst = error }
                END { printf "%s within %.1e of the CPU\n", what, worst; exit !(NR && good == NR) }' ||
            fail "$name does not follow the CPU within $3"
    done
    rm -r "$work/gpu"
}

# same_state WHAT CHECKPOINT CHECKPOINT
same_state() {
    local first second
    first=$(fingerprint "$2")
    second=$(fingerprint "$3")
    [[ -n $first && $first == "$second" ]] || fail "$1: the fingerprints are $first and $second"
    echo "  $1: the same fingerprint, $first"
}

check_training() {
    echo "Training against the CPU"
    follows_cpu dense fp32 1e-3
    follows_cpu dense bf16 3e-2
    follows_cpu experts fp32 1e-3
    if ((ranks > 1)); then
        follows_cpu dense fp32 1e-3 --tp 2
        follows_cpu dense fp32 1e-3 --pp 2
        follows_cpu dense fp32 1e-3 --sharding 2 --overlap
    fi
    if ((ranks > 1 && gpus >= 4)); then # two communicators at once
        follows_cpu dense fp32 1e-3 --tp 2 --sharding 2 --overlap
    fi
    echo "Saving and resuming"
    local flags=("${short[@]}" --device cuda)
    train whole dense "${flags[@]}" --save-every 1 --keep 9
    train halves dense "${flags[@]}" --stop-at 2
    same_state "a save beside training, and one at a stop" {whole,halves}/checkpoint-2
    train halves dense "${flags[@]}" --resume auto
    same_state "a resumed run, and one that never stopped" whole halves
    train exact experts "${flags[@]}" --exact --micro-batch 2
    train exact-again experts "${flags[@]}" --exact --micro-batch 1 --tp "$ranks"
    same_state "--exact with other micro-batches, on $ranks GPUs" exact exact-again
}

# measure_training WIDTH LAYERS HEADS VOCABULARY LENGTH BATCH STEPS
measure_training() {
    local peak=${PEAK_TFLOPS:-$(awk 'END { print $NF }' "$work/bandwidth")}
    # The products of a token, forward and backward, with the causal half of attention.
    local flops=$((6 * ($2 * (12 * $1 * $1 + $5 * $1) + $4 * $1)))
    config timed "${@:1:4}"
    train timed timed --device cuda --seq-len "$5" --global-batch "$6" --steps "$7" \
        --micro-batch $((($6 + 3) / 4)) --save-every $(($7 - 2))
    echo "Training $2 layers of width $1 in bf16 on one GPU, $6 x $5 tokens in a step"
    column timed tokens_per_s | sort -g | awk -v flops=$flops -v peak="$peak" '{ at[NR] = $1 } END {
        rate = at[int((NR + 1) / 2)]
        printf "  %.0f tokens/s (median), %.4g model TFLOP/s\n", rate, rate * flops / 1e12
        printf "  model FLOP utilisation: %.1f%% of %s TFLOP/s\n", rate * flops / 1e10 / peak, peak }'
    column timed save_stall_ms | awk '{ sum += $1 } END { printf "  a save pauses it for %.1f ms\n", sum }'
}

seq 100000 >"$work/text"
if [[ $is_small ]]; then
    short=(--steps 3 --seq-len 8 --global-batch 2 --lr 1e-3) width=16 divisor=512
    timed=(16 1 2 256 8 1 4)
else
    short=(--steps 6 --seq-len 160 --global-batch 4 --lr 1e-3) width=128 divisor=1
    timed=(2048 4 16 32000 2048 16 30)
    echo "Each kernel against its reference"
    "${prefix}kernels" || exit
fi
config dense $width 2 4 256
config experts $width 1 4 256 '"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2'

echo "Kernel speeds"
"${prefix}bandwidth" $divisor | tee "$work/bandwidth"
gpus=$(awk '{ print $1; exit }' "$work/bandwidth")
ranks=1
if ((gpus > 1)) && [[ -x ${prefix}groups ]]; then
    ranks=2
else
    echo "NCCL is not checked: that takes two GPUs, and a build with MPI"
fi
if ((ranks > 1)) && [[ ! $is_small ]]; then
    echo "NCCL against MPI"
    "${prefix}groups" 2
    ((gpus == 2)) || "${prefix}groups" "$gpus"
fi
check_training
measure_training "${timed[@]}"
echo "All checks passed."
