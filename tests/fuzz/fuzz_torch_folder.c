/* Whole checkpoints of PyTorch DCP, DeepSpeed and Megatron. */
#include "edits.h"

static fuzz_sample samples[] = {
    {.folder = "torch/strided"},
    {.folder = "torch/boxes"},
    {.folder = "torch/zero0-bf16"},
    {.folder = "dcp/dp2", .config = "dcp/config.json"},
    {.folder = "deepspeed/zero1-dp2", .config = "deepspeed/config.json"},
    {.folder = "deepspeed/zero2-dp3-round-robin", .config = "deepspeed/config.json"},
    {.folder = "deepspeed/zero3-dp3-subgroups", .config = "deepspeed/config.json"},
    {.folder = "deepspeed/tied-frozen/zero3-dp4"},
    {.folder = "deepspeed/universal-from-zero3"},
    {.folder = "megatron/tp1"},
    {.folder = "megatron/tp2-dp2-buckets"},
    {.folder = "megatron/tp2-dp2-buckets-v0.16"},
    {.folder = "megatron/tp2-dp2-legacy"},
    {.folder = "megatron-layouts/tied-vpp-legacy"},
    {.folder = "megatron-layouts/mixtral-pp2-ep2-buckets"},
    {.folder = "tools/trainer-plain/checkpoint-3"},
    {.folder = "tools/trainer-fsdp2-full/checkpoint-3"},
    {.folder = "tools/lightning-modelparallel/last.ckpt"},
    {.folder = "tools/lightning-deepspeed/last.ckpt"},
    {.folder = "muon/zero2"},
    {.folder = "dcp-trees/adafactor"},
    {.folder = "dcp-trees/adafactor", .format = "native"},
    {.folder = "dcp-trees/ema"},
    {.folder = "tools/verl-fsdp1"},
    {.folder = "tools/verl-fsdp2"},
    {.folder = "tools/torchtitan-0.4/step-3", .config = "tools/torchtitan-0.4/config.json"},
    {.folder = "peft/plain/checkpoint-3", .config = "peft/plain/config.json"},
    {.folder = "fully_sharded_model_space", .is_packed = true},
    {.folder = "dp_zero_gather_scatter", .is_packed = true},
    {.folder = "fsdp_dtensor", .is_packed = true},
    {.folder = "remainders-buckets", .is_packed = true},
    {.folder = "muon", .is_packed = true},
    {.folder = "deepseek/ep2", .is_packed = true},
    {.folder = "deepseek-no-mtp/buckets", .is_packed = true},
    {.folder = "megatron-more/critic"},
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    return fuzz_checkpoint(data, size, samples, RS_COUNT(samples));
}
