/* The average command: opens all sources, and writes their mean as convert writes one. */
#include "command.h"

#include "checkpoint/average.h"
#include "checkpoint/quantised.h"
#include "family/adapters.h"
#include "registry/run_folder.h"
#include "store/folder.h"
#include "tensor/derived.h"

/* DeepSpeed's and Megatron's steps have no config of the model, but their run folder may. */
static rs_status load_run_config(json_object **out, rs_command *command, const char *folder) {
    const char *path;
    rs_path_kind kind;
    rs_file *file;
    RS_TRY(rs_path_join(&path, folder, "config.json", command->arena, command->err));
    RS_TRY(rs_path_kind_of(&kind, command->disk, path, command->err));
    if (kind != RS_PATH_FILE || command->options->open.config_path)
        return RS_OK;
    RS_TRY(rs_file_open(&file, command->disk, path, command->err));
    RS_TRY(rs_json_load(out, file, command->arena, command->err));
    *out = rs_json_get(*out, "model_type") ? *out : NULL;
    return RS_OK;
}

/* With --last: the run folder's newest checkpoints, from the newest back. */
static rs_status list_last(json_object **config, rs_command *command) {
    size_t count = command->options->last;
    const char *folder = command->sources.items[0];
    rs_open_options options = rs_command_open_options(command);
    rs_run_entries saves;
    if (command->sources.count > 1)
        return rs_fail(command->err, RS_EUSAGE, "--last takes one run folder, and not %zu sources",
                       command->sources.count);
    RS_TRY(rs_run_folder_newest(&saves, command->notes, folder, count, &options, command->disk,
                                command->err));
    command->sources = (rs_names){0};
    for (size_t i = 0; i < count; i++)
        RS_PUSH(command->sources, saves.items[i].path, command->arena, command->err);
    return load_run_config(config, command, folder);
}

static rs_status choose_factors(double **out, rs_command *command) {
    const rs_options *options = command->options;
    size_t count = command->sources.count;
    if (count < 2 && !options->last)
        return rs_fail(command->err, RS_EUSAGE,
                       "a mean needs two sources or more, or a run folder with --last N");
    if (options->factors.count > 0 && options->factors.count != count)
        return rs_fail(command->err, RS_EUSAGE, "--weights has %zu number(s) for %zu sources",
                       options->factors.count, count);
    RS_NEW(*out, count, command->arena, command->err);
    for (size_t i = 0; i < count; i++)
        (*out)[i] = options->factors.count > 0 ? options->factors.items[i] : 1;
    return RS_OK;
}

/* A source may be a run folder in which the choice is in doubt, and may be opened twice. */
static rs_status keep_actions(rs_command *command, const rs_notes *notes) {
    RS_EACH (action, notes->actions) {
        bool is_known = false;
        RS_EACH (known, command->notes->actions)
            is_known |= rs_same(*known, *action);
        if (!is_known)
            RS_TRY(rs_note_action(command->notes, command->err, "%s", *action));
    }
    return RS_OK;
}

/* Leaves the sources that are open already as they are. */
static rs_status open_sources(rs_checkpoints *sources, rs_command *command, json_object *config) {
    const rs_options *given = command->options;
    rs_open_options options = rs_command_open_options(command);
    options.fallback_config = config;
    rs_notes notes = {.arena = command->arena};
    options.notes = &notes;
    for (size_t i = 0; i < sources->count; i++) {
        const rs_metadata **source = &sources->items[i];
        if (*source)
            continue;
        RS_TRY(rs_command_open_source(source, command, command->sources.items[i], options));
        if (!given->last)
            RS_TRY(keep_actions(command, &notes));
        RS_TRY(rs_command_protect(command, (*source)->path));
        RS_TRY(rs_dequantise_source(source, &given->request, options.rules_path, command->disk,
                                    command->arena, command->err));
    }
    return RS_OK;
}

/* A source without a config is opened again with another's, so that all have the same names. */
static rs_status share_config(rs_checkpoints *sources, rs_command *command) {
    const rs_metadata *described = NULL;
    RS_EACH (source, *sources)
        described = !described && (*source)->model.config ? *source : described;
    if (!described)
        return RS_OK;
    RS_EACH (source, *sources) {
        if ((*source)->model.config)
            continue;
        RS_TRY(rs_note_action(command->notes, command->err,
                              "check that %s, which has no config, was trained with that of %s",
                              (*source)->path, described->path));
        *source = NULL;
    }
    return open_sources(sources, command, described->model.config);
}

/* The mean of two products is not the product of the means, so sources that hold both adapters and
 * their base are merged first. Only jobs that all have adapters may keep them, for a target that
 * can. */
static rs_status merge_sources(rs_checkpoints *sources, rs_command *command) {
    const char *name = command->options->format;
    const rs_format *target;
    const rs_format *merging;
    bool are_all_tuned = true;
    RS_TRY(rs_format_named(&target, name ? name : sources->items[0]->format, command->err));
    RS_TRY(rs_format_named(&merging, RS_CANONICAL, command->err));
    RS_EACH (source, *sources)
        are_all_tuned &= rs_model_is_tuned(&(*source)->model);
    RS_EACH (source, *sources)
        RS_TRY(rs_command_merge_own_base(source, command, are_all_tuned ? target : merging));
    return RS_OK;
}

/* Stored ones, and not those that only hold a merged weight before it is rounded. */
static bool has_masters(const rs_metadata *source) {
    RS_EACH (param, rs_metadata_stored(source)->model.params)
        if (rs_param_has(param, RS_MASTER))
            return true;
    return false;
}

static rs_status report_sources(rs_command *command, const rs_checkpoints *sources,
                                const double *factors) {
    rs_json_writer *json = &command->json;
    double total = 0;
    for (size_t i = 0; i < sources->count; i++)
        total += factors[i];
    rs_json_begin_array(json, "sources");
    for (size_t i = 0; i < sources->count; i++) {
        const rs_metadata *source = sources->items[i];
        bool takes_masters = has_masters(source) && !command->options->takes_ema;
        rs_json_begin_object(json, NULL);
        rs_json_put_string(json, "path", source->path);
        rs_json_put_real(json, "weight", factors[i] / total);
        rs_json_end_object(json);
        RS_TRY(rs_note(command->notes, command->err, "%.4g of the mean is the %s of %s",
                       factors[i] / total, takes_masters ? "masters" : "weights", source->path));
    }
    rs_json_end_array(json);
    return RS_OK;
}

static rs_status average(rs_command *command) {
    const rs_metadata *mean;
    double *factors;
    json_object *config = NULL;
    for (size_t i = 0; i < command->options->source_count; i++)
        RS_PUSH(command->sources, command->options->sources[i], command->arena, command->err);
    if (command->options->last)
        RS_TRY(list_last(&config, command));
    RS_TRY(choose_factors(&factors, command));
    rs_checkpoints sources = {.count = command->sources.count};
    RS_NEW(sources.items, sources.count, command->arena, command->err);
    RS_TRY(open_sources(&sources, command, config));
    RS_TRY(share_config(&sources, command));
    RS_TRY(merge_sources(&sources, command));
    RS_TRY(report_sources(command, &sources, factors));
    RS_TRY(rs_average_sources(&mean, &sources, factors, command->notes, command->err));
    RS_TRY(rs_command_read_job(command, mean));
    return rs_command_write(command, mean);
}

rs_status rs_average(rs_report **out, const char *const *sources, size_t count,
                     const char *destination, const rs_options *options, rs_error *err) {
    rs_options own = options ? *options : (rs_options){0};
    *out = NULL;
    if (count == 0)
        return rs_fail(err, RS_EUSAGE, "a mean needs sources");
    if (own.open.further_folders.count > 0)
        return rs_fail(err, RS_EUSAGE, "average takes each source as one folder, and no --also");
    own.request.is_weights_only = true;
    own.sources = sources;
    own.source_count = count;
    return rs_command_run(out, average, sources[0], destination, &own, err);
}
