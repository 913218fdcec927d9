#!/usr/bin/env bash
# Checks and measures the CUDA back end on this machine's GPUs. It needs only bash, awk and
# coreutils, since it also runs in the folder of `./run gpu --pack`. It goes on after a failed check.
#
# Usage: gpu.sh [PREFIX RESHARD [--small]]
#   PREFIX   of the programs kernels, groups, train and bandwidth (default: packed ones beside this)
#   --small  only train and time, at sizes that suit the emulation, with PyTorch on the CPU
# PYTHON (default python3) may have PyTorch, which is then timed too, and lends its CUDA libraries.
# PEAK_TFLOPS is the GPU's stated bf16 peak. Checkpoints of 35 GB go to TMPDIR for a moment.
set -uo pipefail

here=$(dirname "$0")
prefix=${1:-$here/packed.}
reshard=${2:-$here/reshard}
is_small=${3:-}
python=${PYTHON:-python3}
work=$(mktemp -d) || exit
trap 'rm -rf "$work"' EXIT
failures=()

# Only our programs get these folders: PyTorch must not load the libraries of the pack.
libraries=${LD_LIBRARY_PATH:-}
[[ ${1:-} ]] || libraries=$here/lib${libraries:+:$libraries}
while read -r folder; do
    echo "Also looking for CUDA's libraries in $folder"
    libraries+=${libraries:+:}$folder
done < <("$python" -c '
import nvidia, pathlib
for root in map(pathlib.Path, nvidia.__path__):
    for file in [*root.glob("*/lib/libcublas.so*"), *root.glob("*/lib/libnccl.so*")]:
        print(file.parent)' 2>/dev/null)

ours() {
    LD_LIBRARY_PATH=$libraries "$@"
}

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# check COMMAND...: runs it in a subshell, so that `fail` ends only this check.
check() {
    ("$@") || failures+=("$*")
}

# config NAME WIDTH LAYERS HEADS KEY-VALUE-HEADS VOCABULARY [MORE JSON]
config() {
    cat >"$work/$1.json" <<EOF
{"hidden_size": $2, "intermediate_size": $((4 * $2)), "num_hidden_layers": $3,
 "num_attention_heads": $4, "num_key_value_heads": $5, "vocab_size": $6,
 ${7:-\"model_type\": \"llama\"}}
EOF
}

# train RUN MODEL FLAG...
train() {
    ours "${prefix}train" --output "$work/$1" --model "$work/$2.json" --data "$work/text" \
        "${@:3}" >"$work/log" 2>&1 || fail "training $1: $(cat "$work/log")"
}

# column RUN KEY: its value at each step.
column() {
    awk -F "\"$2\": *" '{ split($2, rest, /[,}]/); print rest[1] }' "$work/$1/metrics.jsonl"
}

fingerprint() {
    ours "$reshard" verify "$work/$1" --json |
        awk -F '"fingerprint": *"' 'NF > 1 { split($2, rest, "\""); print rest[1] }'
}

# follows_cpu MODEL PRECISION TOLERANCE [FLAG...]
follows_cpu() {
    local name="$1 in $2${4:+ with ${*:4}}" key
    [[ -d $work/cpu-$1-$2 ]] || train "cpu-$1-$2" "$1" "${short[@]}" --precision "$2"
    rm -rf "$work/gpu"
    train gpu "$1" "${short[@]}" --precision "$2" --device cuda "${@:4}"
    for key in loss grad_norm; do
        paste <(column "cpu-$1-$2" $key) <(column gpu $key) |
            awk -v most="$3" -v what="  $name: $key" '
                { error = ($2 - $1) / $1; error = error < 0 ? -error : error
                  good += NF == 2 && error <= most; if (error > worst) worst = error }
                END { printf "%s within %.1e of the CPU\n", what, worst; exit !(NR && good == NR) }' ||
            fail "$name does not follow the CPU within $3"
    done
}

# same_state WHAT CHECKPOINT CHECKPOINT
same_state() {
    local first second
    first=$(fingerprint "$2")
    second=$(fingerprint "$3")
    [[ -n $first && $first == "$second" ]] || fail "$1: the fingerprints are $first and $second"
    echo "  $1: the same fingerprint, $first"
}

saves_and_resumes() {
    local flags=("${short[@]}" --device cuda)
    train whole dense "${flags[@]}" --save-every 1 --keep 9
    train halves dense "${flags[@]}" --stop-at 2
    same_state "a save beside training, and one at a stop" {whole,halves}/checkpoint-2
    train halves dense "${flags[@]}" --resume auto
    same_state "a resumed run, and one that never stopped" whole halves
}

is_exact() {
    local flags=("${short[@]}" --device cuda --exact)
    train exact experts "${flags[@]}" --micro-batch 2
    train exact-again experts "${flags[@]}" --micro-batch 1 --tp "$ranks"
    same_state "--exact with other micro-batches, on $ranks GPUs" exact exact-again
}

check_training() {
    echo "Training against the CPU"
    check follows_cpu dense fp32 1e-3
    check follows_cpu dense bf16 3e-2 --release-grads
    check follows_cpu experts fp32 1e-3
    if ((ranks > 1)); then
        check follows_cpu dense fp32 1e-3 --tp 2
        check follows_cpu dense fp32 1e-3 --pp 2
        check follows_cpu dense fp32 1e-3 --sharding 2 --overlap
    fi
    if ((ranks > 1 && gpus >= 4)); then # NCCL's own sums, and two communicators at once
        check follows_cpu dense fp32 1e-3 --sharding 4 --strategy v2
        check follows_cpu dense fp32 1e-3 --tp 2 --sharding 2 --overlap
    fi
    echo "Saving and resuming"
    check saves_and_resumes
    check is_exact
}

measure_kernels() {
    ours "${prefix}bandwidth" "$divisor" | tee "$work/bandwidth"
}

# NVIDIA's figure for dense bf16 products with fp32 sums, in TFLOP/s, if we know it.
stated_peak() {
    case $(head -n 1 "$work/bandwidth") in
    *GB200*) echo 2500 ;;
    *B200*) echo 2250 ;;
    *H[128]00*NVL*) echo 835 ;;
    *H[18]00*PCIe*) echo 756 ;;
    *H[128]00*) echo 989 ;;
    *A[18]00[\ -]*) echo 312 ;;
    *L40S*) echo 362 ;;
    esac
}

median_rate() {
    column timed tokens_per_s | sort -g | awk '{ at[NR] = $1 } END { print at[int((NR + 1) / 2)] }'
}

# Both time the model "timed", on `batch` sequences of `length` tokens.
measure_training() {
    local peak=${PEAK_TFLOPS:-$(stated_peak)} parameters
    train timed timed --device cuda --seq-len "$length" --global-batch "$batch" --steps "$steps" \
        --micro-batch "$micro_batch" --save-every $((steps - 2))
    rm -r "$work"/timed/checkpoint-*
    parameters=$(awk '/parameters in/ { print $2 }' "$work/log")
    echo "Training $parameters parameters in bf16 on one GPU, $batch x $length tokens in a step"
    # The products of a token, forward and backward, with the causal half of attention.
    awk -v rate="$(median_rate)" -v peak="$peak" \
        -v flops=$((6 * (parameters + timed[1] * length * timed[0]))) '
        /TFLOP.s of cuBLAS/ { cublas = $NF }
        END {
            done = rate * flops / 1e12
            printf "  %.0f tokens/s (median), %.4g model TFLOP/s\n", rate, done
            if (cublas) printf "  %.1f%% of what cuBLAS reaches here\n", 100 * done / cublas
            if (peak) printf "  model FLOP utilisation: %.1f%% of the stated %s TFLOP/s\n", 100 * done / peak, peak
            else print "  for the utilisation, set PEAK_TFLOPS to the stated bf16 peak of this GPU" }' \
        "$work/bandwidth"
    column timed save_stall_ms | awk '{ sum += $1 } END { printf "  a save pauses it for %.1f ms\n", sum }'
}

measure_pytorch() {
    "$python" "$here/peer.py" "$work/timed.json" "$torch_device" "$length" "$batch" \
        "$micro_batch" "$steps" "$work/peer" >"$work/peer.log" || fail "PyTorch's run"
    awk -v ours="$(median_rate)" 'END {
        printf "PyTorch on %s parameters, eager, with bf16 autocast and fused AdamW\n", $1
        printf "  %.0f tokens/s (median); ours is %.2f times that\n", $2, ours / $2
        printf "  async_save pauses it for %.1f ms, and has written after %.1f s\n", $3, $4 }' \
        "$work/peer.log"
}

seq 100000 >"$work/text"
if [[ $is_small ]]; then
    short=(--steps 3 --seq-len 8 --global-batch 2 --lr 1e-3) width=16 divisor=512
    timed=(16 1 2 1 256) length=8 batch=1 micro_batch=1 steps=4 torch_device=cpu
else
    short=(--steps 6 --seq-len 160 --global-batch 4 --lr 1e-3) width=128 divisor=1
    timed=(2048 16 32 8 128256) length=2048 batch=16 micro_batch=4 steps=20 # Llama 3.2 1B
    torch_device=cuda
    echo "Each kernel against its reference"
    check ours "${prefix}kernels"
fi
config dense $width 2 4 2 256
config experts $width 1 4 2 256 '"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2'
config timed "${timed[@]}" '"model_type": "llama", "tie_word_embeddings": true'

echo "Kernel speeds"
check measure_kernels
gpus=$(awk '{ print $1; exit }' "$work/bandwidth")
[[ $gpus ]] || fail "no GPU could be opened"
ranks=1
if ((gpus > 1)) && [[ -x ${prefix}groups ]]; then
    ranks=2
else
    echo "NCCL is not checked: that takes two GPUs, and a build with MPI"
fi
if ((ranks > 1)) && [[ ! $is_small ]]; then
    echo "NCCL against MPI"
    check ours "${prefix}groups" 2
    ((gpus == 2)) || check ours "${prefix}groups" "$gpus"
fi
check_training
check measure_training
if "$python" -c "import torch; torch.zeros(1, device='$torch_device')" 2>/dev/null; then
    check measure_pytorch
else
    echo "PyTorch is not timed: $python has none for this GPU. Set PYTHON to one that has."
fi
if ((${#failures[@]})); then
    printf 'Failed: %s\n' "${failures[@]}"
    exit 1
fi
echo "All checks passed."
