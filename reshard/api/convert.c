/* The convert command: open, plan, write and report. */
#include "command.h"

#include "base/clock.h"
#include "checkpoint/losses.h"
#include "checkpoint/quantised.h"
#include "engine/balance.h"
#include "engine/conversion.h"
#include "engine/masters.h"
#include "engine/replace.h"
#include "engine/weight_copies.h"
#include "family/adapters.h"
#include "family/model_class.h"
#include "family/names.h"
#include "store/folder.h"

static bool has_suffix(const char *path, const char *suffix) {
    return suffix && rs_ends_with(path, suffix);
}

/* --to, or else what the destination's name suggests, or else NULL. */
static const char *named_format(const rs_options *options, const char *destination) {
    for (const rs_format *const *format = rs_formats; *format && !options->format; format++)
        if (has_suffix(destination, (*format)->suffix) ||
            has_suffix(destination, (*format)->other_suffix))
            return (*format)->name;
    return options->format;
}

static rs_status choose_format(rs_conversion *c, const rs_command *command) {
    const char *name = named_format(command->options, c->destination);
    if (!name)
        name = c->like ? c->like->format : c->source->format;
    return rs_format_named(&c->format, name, command->err);
}

/* Whether a target in the source's format is to have the source's own tensors. */
static bool keeps_layout_of_source(const rs_options *options) {
    return !options->like && !options->request.job.path && !options->request.dialect &&
           !options->open.rules_path;
}

rs_status rs_command_read_job(rs_command *command, const rs_metadata *source) {
    const char *path = command->options->request.job.path;
    rs_error *err = command->err;
    rs_options *options;
    json_object *file;
    if (!path)
        return RS_OK;
    RS_TRY(rs_job_load(&file, path, command->disk, command->arena, err));
    RS_NEW(options, 1, command->arena, err);
    *options = *command->options;
    options->request.job.file = file;
    const char *asked = named_format(options, command->paths[1]);
    rs_job_reader reader = {.request = &options->request,
                            .format = asked,
                            .source = source,
                            .has_like = options->like != NULL,
                            .notes = command->notes,
                            .arena = command->arena,
                            .err = err};
    const rs_format *const *format = rs_formats;
    while (*format && !((*format)->is_job && (*format)->is_job(&reader)))
        format++;
    if (!*format)
        return rs_fail(err, RS_EUSAGE,
                       "%s is not the file of a job that --args knows: the arguments of PaddleNLP "
                       "or PaddleFormers, or a DeepSpeed config",
                       path);
    RS_TRY((*format)->read_job(&reader));
    if (asked && !rs_same(asked, reader.format))
        return rs_fail(err, RS_EUSAGE,
                       "the job of %s loads format %s, and not %s; leave out --args or --to", path,
                       reader.format, asked);
    options->format = reader.format;
    command->options = options;
    return RS_OK;
}

static rs_status open_like(rs_conversion *c, rs_command *command) {
    rs_open_options options = {
        .rules_path = command->options->open.rules_path,
        .fallback_config = c->source->model.config,
        .is_like = true,
        .reads_no_tensors = true,
        .trusts_replicas = true,
        .format_options = command->options->open.format_options,
        .shares_options = true,
    };
    rs_metadata *like;
    if (rs_metadata_open(&like, command->options->like, &options, command->disk, command->arena,
                         command->err) != RS_OK)
        return rs_wrap(command->err, "--like");
    c->like = like;
    return RS_OK;
}

/* Once a family fits, the reader's remark that none does is out of date. */
static rs_status dequantise(rs_conversion *c, rs_command *command) {
    const char *misfit = c->source->model.misfit;
    rs_names *remarks = &command->notes->remarks;
    size_t kept = 0;
    /* Rules would take gpt-oss's interleaved experts apart, only for this target to join them. */
    RS_TRY(choose_format(c, command));
    bool keeps_tensors = rs_same(rs_config_quantisation(c->source->model.config), "mxfp4") &&
                         rs_same(c->format->name, RS_CANONICAL) && !command->options->like &&
                         !c->source->model.family && !c->request->dialect;
    RS_TRY(rs_dequantise_source(&c->source, c->request, command->options->open.rules_path,
                                keeps_tensors ? NULL : command->disk, command->arena,
                                command->err));
    RS_EACH (remark, *remarks)
        if (!misfit || !c->source->model.family || !rs_starts_with(*remark, misfit))
            remarks->items[kept++] = *remark;
    remarks->count = kept;
    return RS_OK;
}

typedef struct needs {
    uint64_t memory;       /* of this program */
    uint64_t largest_rank; /* the state of the job's fullest rank */
} needs;

/* The target as its job has it, with the degrees that were asked for though they change no file. */
static rs_metadata as_in_job(const rs_plan *target) {
    const rs_topology *asked = &target->request->topology;
    rs_metadata job = target->metadata;
    rs_topology *topology = &job.layout.topology;
    rs_error ignored;
    if (!(target->format->cut_by_loader & RS_HAS_TP) || !job.model.family)
        return job;
    topology->tp = asked->tp > 0 ? asked->tp : topology->tp;
    topology->pp = asked->pp > 0 ? asked->pp : topology->pp;
    topology->ep = asked->ep > 0 ? asked->ep : topology->ep;
    if (asked->sharding > 0 && !job.layout.scheme)
        topology->sharding = asked->sharding;
    if (target->request->strategy && topology->sharding > 1)
        topology->strategy = target->request->strategy - 1;
    return rs_topology_check(topology, &ignored) == RS_OK ? job : target->metadata;
}

/* Planning is over, so its memory is measured. Writing adds its own to what the plan holds. */
static rs_status estimate_needs(needs *out, const rs_conversion *c, rs_command *command) {
    rs_metadata job = as_in_job(&c->target);
    rs_rank_bytes ranks;
    RS_TRY(rs_conversion_memory(&out->memory, c, &command->options->resources, command->err));
    rs_memory_use planning = rs_memory_since(command->memory_at_start);
    out->memory += planning.now ? planning.now : command->arena->held_bytes;
    out->memory = rs_max(out->memory, planning.peak);
    RS_TRY(rs_count_rank_bytes(&ranks, &job, command->arena, command->err));
    out->largest_rank = 0;
    RS_EACH (bytes, ranks)
        out->largest_rank = rs_max(out->largest_rank, *bytes);
    return RS_OK;
}

static void report_json(rs_command *command, const rs_conversion *c, needs needed, double seconds) {
    rs_json_writer *json = &command->json;
    const rs_plan *target = &c->target;
    rs_json_put_string(json, "source", c->source->path);
    rs_json_put_string(json, "destination", c->destination);
    rs_json_put_string(json, "format", c->format->name);
    rs_topology_to_json(json, "topology", &target->metadata.layout.topology);
    rs_json_put_string(json, "sharding_scheme", rs_layout_scheme(&target->metadata.layout));
    rs_json_put_bool(json, "dry_run", command->options->is_dry_run);
    rs_json_begin_array(json, "files");
    RS_EACH (file_plan, target->file_plans) {
        rs_json_begin_object(json, NULL);
        rs_json_put_string(json, "name", c->format->suffix ? c->destination : (*file_plan)->name);
        rs_json_put_integer(json, "bytes", (int64_t)rs_file_plan_size(*file_plan));
        rs_json_end_object(json);
    }
    rs_json_end_array(json);
    rs_json_put_integer(json, "bytes_read", (int64_t)c->bytes_read);
    rs_json_put_integer(json, "bytes_written", (int64_t)c->bytes_written);
    rs_json_put_integer(json, "memory", (int64_t)needed.memory);
    rs_json_put_integer(json, "largest_rank", (int64_t)needed.largest_rank);
    rs_json_put_real(json, "seconds", seconds);
    rs_json_put_string(json, "resume_with", target->report.resume_with.bytes);
}

static void report_losses(rs_command *command, const rs_plan *target) {
    if (target->report.losses.count > 0)
        rs_say(command, "Dropped, as asked:");
    rs_json_begin_array(&command->json, "dropped");
    RS_EACH (loss, target->report.losses) {
        rs_json_begin_object(&command->json, NULL);
        rs_json_put_string(&command->json, "name", loss->name);
        rs_json_put_string(&command->json, "what", loss->what);
        rs_json_end_object(&command->json);
        rs_say_wrapped(command, "  - ", "%s", loss->what);
    }
    rs_json_end_array(&command->json);
}

static void report_computed(rs_command *command, const rs_conversion *c) {
    rs_json_writer *json = &command->json;
    if (c->computed.count > 0)
        rs_say(command, "Computed, not copied:");
    rs_json_begin_array(json, "computed");
    RS_EACH (computed, c->computed) {
        rs_json_begin_object(json, NULL);
        rs_json_put_string(json, "operation", computed->operation->name);
        rs_json_put_bool(json, "exact", computed->is_exact);
        rs_json_begin_array(json, "tensors");
        RS_EACH (name, computed->tensors)
            rs_json_put_string(json, NULL, *name);
        rs_json_end_array(json);
        rs_json_end_object(json);
        rs_say_wrapped(command, "  - ", "%zu tensor(s), such as '%s', are %s%s",
                       computed->tensors.count, computed->tensors.items[0],
                       computed->operation->phrase, computed->is_exact ? ", exactly" : "");
    }
    rs_json_end_array(json);
}

/* What the user must do comes first, then what was given up, and last what needs no reading. */
static void report(rs_command *command, const rs_conversion *c, needs needed, double seconds) {
    const rs_metadata *target = &c->target.metadata;
    bool is_dry_run = command->options->is_dry_run;
    size_t files = c->target.file_plans.count + !c->format->suffix;
    report_json(command, c, needed, seconds);
    rs_say_wrapped(command, "", "%s %s: %s", is_dry_run ? "Would write" : "Wrote", c->destination,
                   rs_metadata_label(target).text);
    if (c->target.report.resume_with.size > 0) {
        rs_say(command, "%s with:", rs_model_is_trained(&target->model) ? "Resume" : "Start");
        rs_say_command(command, c->target.report.resume_with.bytes);
    }
    rs_say_actions(command, &c->target.report.notes);
    report_losses(command, &c->target);
    report_computed(command, c);
    rs_say(command, "Details:");
    if (!c->source->provide || c->source->files.count > 0)
        rs_say_wrapped(command, "  from ", "%s: %s", c->source->path,
                       rs_metadata_label(c->source).text);
    if (target->run.step != RS_UNKNOWN)
        rs_say(command, "  at step %" PRId64, target->run.step);
    if (is_dry_run)
        rs_say(command, "  %zu file(s), %s; %s to read, in about %s of memory", files,
               rs_bytes_label(c->bytes_written).text, rs_bytes_label(c->bytes_read).text,
               rs_bytes_label(needed.memory).text);
    else
        rs_say(command, "  %zu file(s), %s in %.2f s (%s/s)", files,
               rs_bytes_label(c->bytes_written).text, seconds,
               rs_bytes_label((uint64_t)((double)c->bytes_written / seconds)).text);
    if (is_dry_run)
        rs_say(command, "  the largest rank will hold %s of weights and optimizer state",
               rs_bytes_label(needed.largest_rank).text);
    rs_say_notes(command, &c->target.report.notes);
}

/* Whether it has parameters that the rules would drop. */
static bool has_dropped_tensors(const rs_metadata *metadata) {
    const rs_map *dropped = &rs_layout_recipes(&metadata->layout)->dropped;
    RS_EACH (param, metadata->model.params)
        if (rs_map_get(dropped, param->name) != RS_NONE)
            return true;
    return false;
}

/* Whether PEFT's copy of a module, such as the head or the embedding, is a parameter by itself. A
 * state that records no ties, as DCP's, has it so even if the job shared one copy between them. */
static bool has_own_head(const rs_model *model) {
    RS_EACH (param, model->params)
        if (!param->is_dropped && param->aliases.count == 0 &&
            rs_name_has(param->name, RS_SAVED_MODULE, RS_AT_COMPONENT))
            return true;
    return false;
}

rs_status rs_command_write(rs_command *command, const rs_metadata *source) {
    const rs_options *options = command->options;
    rs_error *err = command->err;
    double start = rs_seconds();
    rs_conversion c = {.source = source,
                       .request = &options->request,
                       .policy = rs_open_policy(&options->open),
                       .transport = options->transport,
                       .can_continue = true};
    rs_open_options reopening = {.rules_path = options->open.rules_path,
                                 .fallback_config = source->model.config,
                                 .keeps_dropped = has_dropped_tensors(source),
                                 .has_own_head = has_own_head(&source->model),
                                 .is_own_output = true};
    c.verify_with = options->verifies ? &reopening : NULL;
    RS_TRY(rs_path_trim(&c.destination, command->paths[1], command->arena, err));
    RS_TRY(dequantise(&c, command));
    if (options->like)
        RS_TRY(open_like(&c, command));
    RS_TRY(rs_refuse_foreign_options(&options->open.format_options, source->format,
                                     c.like ? c.like->format : NULL, err));
    RS_TRY(choose_format(&c, command));
    RS_TRY(rs_command_merge_own_base(&c.source, command, c.format));
    RS_TRY(rs_command_protect(command, source->path));
    if (c.like)
        RS_TRY(rs_command_protect(command, c.like->path));
    RS_EACH (folder, options->open.further_folders)
        RS_TRY(rs_command_protect(command, *folder));
    RS_TRY(rs_check_replaceable(c.destination, source, command->disk, command->arena, err));
    RS_TRY(rs_conversion_plan(&c, command->arena, err));
    if (rs_path_is_bucket(c.destination) && c.target.report.resume_with.size > 0)
        RS_TRY(rs_note_action(
            &c.target.report.notes, err,
            "download the checkpoint and name that copy, unless the job can read s3://"));
    needs needed;
    RS_TRY(estimate_needs(&needed, &c, command));
    if (!options->is_dry_run) {
        if (!c.policy.trusts_replicas && (!c.transport || c.transport->group.rank == 0)) {
            RS_TRY(rs_sample_masters(source, &options->resources, err));
            RS_TRY(rs_compare_weight_copies(&c, options->open.rules_path, command->disk,
                                            &options->resources, err));
        }
        RS_TRY(rs_conversion_run(&c, options->replaces, command->disk, &options->resources, err));
    }
    report(command, &c, needed, rs_seconds() - start);
    return RS_OK;
}

static rs_status convert(rs_command *command) {
    const rs_options *given = command->options;
    const rs_format *format = NULL;
    const rs_metadata *source;
    rs_open_options options = rs_command_open_options(command);
    if (given->format)
        RS_TRY(rs_format_named(&format, given->format, command->err));
    options.may_skip_optimizer = true;
    options.reads_no_tensors = given->is_dry_run;
    options.target_format = named_format(given, command->paths[1]);
    options.keeps_dropped = keeps_layout_of_source(given);
    options.wants_weights_only |= (format && rs_format_can(format, RS_WEIGHTS_ONLY)) ||
                                  rs_request_drops(&given->request, RS_STATE_OPTIMIZER);
    RS_TRY(rs_command_open_source(&source, command, command->paths[0], options));
    if (options.trusts_replicas)
        RS_TRY(rs_note(command->notes, command->err,
                       "of each replica the first copy is taken, unchecked"));
    RS_TRY(rs_command_read_job(command, source));
    return rs_command_write(command, source);
}

rs_status rs_convert(rs_report **out, const char *source, const char *destination,
                     const rs_options *options, rs_error *err) {
    return rs_command_run(out, convert, source, destination, options, err);
}
