/* Whole checkpoints in Paddle's formats, Hugging Face's and our own. */
#include "edits.h"

static fuzz_sample samples[] = {
    {.folder = "paddle-hybrid/llama-fp32/sharding2-v1"},
    {.folder = "paddle-hybrid/llama-tied/pp2-sharding2-v1"},
    {.folder = "paddle-hybrid/llama/sharding2-v2-plain"},
    {.folder = "paddle-hybrid/llama/sharding2-stage3"},
    {.folder = "paddle-hybrid/llama-lora/tp2"},
    {.folder = "paddle-hybrid/gpt/tp2"},
    {.folder = "paddle-hybrid/mixtral/ep2-sharding2-v2"},
    {.folder = "paddle-hybrid/mixtral/tp2-ep2-sharding2-v1"},
    {.folder = "paddle-unified/llama/sharding2-v2"},
    {.folder = "paddle-unified/qwen2/tp2-pp2"},
    {.folder = "paddle-flex/ernie-tied/tp2-sharding2-v2",
     .config = "paddle-flex/ernie-tied/config.json"},
    {.folder = "paddle-flex/plain/paddle-3.0.0"},
    {.folder = "paddle-flex/plain/paddle-3.3.1-safetensors"},
    {.folder = "huggingface/gpt2"},
    {.folder = "huggingface/llama"},
    {.folder = "huggingface/qwen3_moe"},
    {.folder = "paddle-hybrid/mixtral/ep2-sharding2-v2", .format = "native"},
    {.folder = "paddle-hybrid/llama-lora/tp2-pp2", .format = "native"},
    {.folder = "paddle-hybrid/llama-fp32/single", .format = "safetensors"},
    {.folder = "paddle-hybrid/llama-fp32/sharding2-v1", .format = "paddle-flex"},
    {.folder = "paddle-flex/nested"},
    {.folder = "paddle-variants/plain-nested/checkpoint"},
    {.folder = "paddle-variants/plain-protocol2/checkpoint"},
    {.folder = "paddle-variants/stage1-tensor-fusion/checkpoint"},
    {.folder = "paddle-variants/unified-ignore-merge/checkpoint"},
    {.folder = "paddle-variants/unified-lora/checkpoint"},
    {.folder = "paddle-variants/unified-quant-o1/checkpoint"},
    {.folder = "paddle-variants/adamw-mini/checkpoint"},
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    return fuzz_checkpoint(data, size, samples, RS_COUNT(samples));
}
