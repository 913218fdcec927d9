/* The files beside the weights of a job and of its base, and which of them the tuned model gets. */
#include "merger.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/attachments.h"
#include "checkpoint/losses.h"
#include "checkpoint/source.h"
#include "family/adapters.h"
#include "family/known_names.h"
#include "family/wrappers.h"
#include "store/folder.h"

#define ADAPTER_FILES "adapter_model.safetensors adapter_model.bin"
#define VOCABULARY_FILES                                                                           \
    "tokenizer.json tokenizer.[0-9]*.json *.model *.model.v[0-9]* *.tiktoken *.spm *.bpe "         \
    "bpe.codes tekken.json *vocab*.json vocab*.txt dict.txt merges.txt"
#define CARD "README.md"
#define TEMPLATE_FILES "chat_template* additional_chat_templates/*"
#define PROCESSOR_TEMPLATE "chat_template.json"

/* ---- Adapters in files of their own. ---- */

const rs_attachment *rs_adapters_file(const rs_metadata *metadata) {
    const rs_attachment *found = NULL;
    RS_EACH (file, metadata->attachments) /* sorted, so safetensors win, as they do in PEFT */
        if (rs_matches_any(ADAPTER_FILES, file->name, 0))
            found = file;
    return found;
}

const rs_attachment *rs_unread_adapters(const rs_metadata *metadata) {
    const rs_attachment *file = rs_adapters_file(metadata);
    return file && rs_same(file->state, RS_STATE_ADAPTERS) && file->belonging == RS_OF_MODEL ? file
                                                                                             : NULL;
}

static const rs_param *find_present(const rs_metadata *metadata, const char *name) {
    size_t index = metadata ? rs_map_get(&metadata->model.by_name, name) : RS_NONE;
    const rs_param *param = index == RS_NONE ? NULL : &metadata->model.params.items[index];
    return param && !rs_param_is_absent(param) ? param : NULL;
}

rs_status rs_find_frozen_layer(const char **out, const rs_metadata *file, const rs_metadata *job,
                               const rs_metadata *base, rs_error *err) {
    json_object *config;
    RS_TRY(rs_adapter_config_find(&config, job, err));
    RS_EACH (param, file->model.params) {
        RS_TRY(rs_plain_name(out, param->name, file->arena, err));
        const rs_param *of_base = find_present(base, *out);
        if (!rs_param_is_absent(param) && !rs_is_tuning_name(*out) &&
            !rs_adapter_config_saves(config, *out) && !find_present(job, *out) &&
            !(of_base && rs_shape_equal(&of_base->shape, &param->shape)))
            return RS_OK;
    }
    *out = NULL;
    return RS_OK;
}

rs_status rs_merge_check_files(const rs_metadata *job, const rs_metadata *base, rs_error *err) {
    const rs_attachment *own = rs_unread_adapters(base);
    bool is_jobs = own == NULL;
    RS_EACH (file, job->files) {
        if (is_jobs || !rs_ends_with((*file)->path, own->name))
            continue;
        is_jobs = rs_same((*file)->path, own->file->path);
        if (!is_jobs)
            RS_TRY(rs_files_equal(&is_jobs, *file, own->file, err));
    }
    if (is_jobs)
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "the base has other adapters in %s. Convert it --to " RS_CANONICAL
                   " first, which merges them, "
                   "or with --drop adapters if the job was trained without them",
                   own->name);
}

rs_status rs_merge_check_unread(const rs_metadata *folder, rs_disk *disk, rs_error *err) {
    json_object *config;
    RS_TRY(rs_adapter_config_find(&config, folder, err));
    const char *base = rs_json_string(rs_json_get(config, "base_model_name_or_path"));
    if (!base || !base[0] || rs_path_is_same(disk, base, folder->path))
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "%s has a model beside %s, which tunes %.200s, so that model may have it merged "
                   "in already. If so, give --drop adapters; if not, give the untuned model, which "
                   "may be this folder, as --base",
                   folder->path, rs_unread_adapters(folder)->name, base);
}

/* ---- The tuned model's files. ---- */

rs_status rs_drop_adapter_card(rs_metadata *metadata, rs_notes *notes, rs_error *err) {
    const rs_attachment *card = rs_metadata_attachment(metadata, CARD);
    const char *text;
    if (!card)
        return RS_OK;
    RS_TRY(rs_attachment_read(&text, card, metadata->arena, err));
    const char *label = strstr(text, rs_known_adapter_card_label[0]);
    const char *end = strstr(text, "\n---"); /* of the YAML at its head */
    if (!label || !end || label > end)
        return RS_OK;
    rs_metadata_detach(metadata, CARD);
    return rs_note(notes, err, CARD " is the adapters' model card, and stays behind");
}

static bool has_file(const rs_metadata *metadata, const char *patterns) {
    RS_EACH (file, metadata->attachments)
        if (file->belonging == RS_OF_MODEL && rs_matches_any(patterns, file->name, 0))
            return true;
    return false;
}

/* A tokenizer is saved as a set of files, which differs between versions of transformers. One of
 * the base's that the job's set lacks would override the job's tokens or template. The base's
 * model card is of another model. */
static bool is_superseded(const rs_metadata *job, const char *name) {
    bool has_tokenizer = has_file(job, RS_TOKENIZER_CONFIG);
    if (rs_same(name, CARD))
        return true;
    if (rs_matches_any(TEMPLATE_FILES, name, 0))
        return has_file(job, TEMPLATE_FILES) ||
               (has_tokenizer && !rs_same(name, PROCESSOR_TEMPLATE));
    if (rs_matches_any("special_tokens_map.json added_tokens.json", name, 0))
        return has_tokenizer;
    return has_tokenizer && !strchr(name, '/') && rs_matches_any(VOCABULARY_FILES, name, 0) &&
           has_file(job, VOCABULARY_FILES);
}

static rs_status leave_behind(rs_metadata *tuned, const rs_metadata *job, const rs_attachment *file,
                              rs_notes *notes, rs_error *err) {
    if (rs_ends_with(file->name, "/" RS_ADAPTER_CONFIG_NAME))
        return rs_note(
            notes, err,
            "%s/%.*s is another adapter, and is not merged; give that folder to merge it",
            job->path, (int)(strrchr(file->name, '/') - file->name), file->name);
    if (!rs_attachment_has_weights(file))
        return RS_OK;
    return rs_metadata_declare(
        tuned, (rs_extra_state){.name = RS_STATE_OTHER_WEIGHTS, .is_of_model = true}, err,
        "the tensors in %s, which may be a second model or a head", file->name);
}

static rs_status add_states(rs_metadata *tuned, const rs_metadata *from, rs_error *err) {
    RS_EACH (state, from->extra_states)
        if (!rs_same(state->name, RS_STATE_ADAPTERS))
            RS_PUSH(tuned->extra_states, *state, tuned->arena, err);
    return RS_OK;
}

rs_status rs_merge_files(rs_metadata *tuned, const rs_metadata *job, const rs_merge *merge,
                         rs_error *err) {
    memset(&tuned->attachments, 0, sizeof tuned->attachments);
    memset(&tuned->extra_states, 0, sizeof tuned->extra_states);
    RS_TRY(add_states(tuned, job, err));
    RS_EACH (file, job->attachments) {
        if (file->belonging != RS_OF_MODEL)
            RS_TRY(leave_behind(tuned, job, file, merge->notes, err));
        else if (!rs_same(file->state, RS_STATE_ADAPTERS))
            RS_PUSH(tuned->attachments, *file, tuned->arena, err);
    }
    RS_TRY(rs_drop_adapter_card(tuned, merge->notes, err));
    if (!merge->base)
        return RS_OK;
    RS_EACH (file, merge->base->attachments)
        if (file->belonging == RS_OF_MODEL && !rs_same(file->state, RS_STATE_ADAPTERS) &&
            !rs_metadata_attachment(tuned, file->name) && !is_superseded(job, file->name))
            RS_PUSH(tuned->attachments, *file, tuned->arena, err);
    return add_states(tuned, merge->base, err);
}
