#include "checkpoint/file_names.h"

#include "checkpoint/format.h"

/* Names that are conventions of the whole field, or reshard's own. */
/* NOLINTBEGIN(bugprone-suspicious-missing-comma): long lists continue on the next line. */
static const char *const common_names[RS_FILE_ROLE_COUNT] = {
    [RS_FILE_LOG] = ".* *.log log.txt logs log runs wandb tensorboard *tfevents* nohup.out slurm-* "
                    "args.json __pycache__ metrics.jsonl timers.jsonl",
    [RS_FILE_MODEL] = "README.md LICEN[CS]E* NOTICE* USE_POLICY* tokenizer* *_tokenizer *.model "
                      "*.model.v[0-9]* *.tiktoken *.spm *.bpe bpe.codes tekken.json *.jinja "
                      "*vocab*.json vocab*.txt dict.txt merges.txt",
    [RS_FILE_TEXT] = "*.py *.md *.sh *.txt *.yaml *.yml *.toml *config.json",
    [RS_FILE_EMA] = "ema ema[._-]* *[._-]ema *[._-]ema[._-]*",
    [RS_FILE_OPTIMIZER] = "optimizer optimizer[._-]* optim optim[._-]* master_weights*",
    [RS_FILE_SCHEDULER] = "lr_scheduler*",
    [RS_FILE_DATALOADER] = "*dataloader* *data_loader*",
    [RS_FILE_WEIGHTS] = "consolidated* *.gguf *.onnx *.tflite onnx openvino coreml metal original",
    [RS_FILE_STEP_FOLDER] = "checkpoint-[0-9]* abandoned-[0-9]*",
    [RS_FILE_TENSORS] = "*.safetensors",
    [RS_FILE_MARK_OF_SAVE] = "reshard.json",
};
/* NOLINTEND(bugprone-suspicious-missing-comma) */

bool rs_file_has_role(const rs_format *const *formats, const char *name, rs_file_role role) {
    const char *slash = strrchr(name, '/');
    const char *last = slash ? slash + 1 : name;
    for (const rs_format *const *format = formats; *format; format++)
        if (rs_matches_any((*format)->file_names[role], last, 0))
            return true;
    return rs_matches_any(common_names[role], last, 0);
}
