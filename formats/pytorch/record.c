/* Recording a state tree, and declaring what it holds beside the slots. */
#include "tree.h"

#include "checkpoint/losses.h"

#include <ctype.h>
#include <fnmatch.h>

#define CLIENT_STATE "client-state"

/* A kind of state that a trainer saves beside the model and the optimizer. */
typedef struct kind {
    const char *name;  /* for --drop; NULL for what needs no declaration */
    const char *words; /* a key with one of these words is of this kind */
    const char *what;
    bool is_bulky; /* as large as the model, so never put into the run state */
    bool is_of_model;
} kind;

static const kind plain = {0};
static const kind step_count = {0};
static const kind random_state = {0};
static const kind named_kinds[] = {
    {.name = RS_EMA,
     .words = RS_TREE_AVERAGE_WORDS,
     .what = "an average of the weights",
     .is_bulky = true},
    {.name = "dataloader",
     .words = "dataloader dataloaders loader sampler dataset",
     .what = "the data loader's position"},
    {.name = "scheduler", .words = "scheduler schedulers", .what = "the scheduler's state"},
    {.name = "scaler", .words = "scaler", .what = "the loss scaler's state"},
};
static const kind optimizer = {
    .name = RS_STATE_OPTIMIZER, .what = "an optimizer that is only carried", .is_bulky = true};
static const kind step_counts = {.name = RS_TREE_STEP_COUNTS,
                                 .what = "step counts that differ between parameters"};
static const kind copy = {
    .name = "model-copy", .what = "another copy of the weights", .is_bulky = true};
static const kind other_weights = {.name = "other-weights",
                                   .what = "weights outside the model's root",
                                   .is_bulky = true,
                                   .is_of_model = true};
static const kind rival = {.name = "other-weights", .is_bulky = true, .is_of_model = true};
static const kind unknown_type = {
    .name = "other-weights", .what = "tensors of a type that is only carried", .is_of_model = true};
static const kind extra_state = {.name = "extra-state", .what = "the extra state of modules"};
static const kind client_state = {.name = CLIENT_STATE, .what = "the trainer's own entries"};

/* All the entries of one kind. */
typedef struct state_summary {
    const kind *kind;
    const char *example;
    size_t count;
    rs_extra_state state;
} state_summary;

typedef struct recorder {
    rs_tree_reader *r;
    rs_dcp_keeper keeper;
    rs_kept_copies copies;
    RS_ARRAY(state_summary) summaries;
} recorder;

bool rs_tree_is_per_rank(const char *key) {
    for (const char *at = strstr(key, "rank"); at; at = strstr(at + 1, "rank")) {
        const char *after = at + strlen("rank");
        if (isdigit((unsigned char)after[*after == '_' || *after == '.']))
            return true;
    }
    return false;
}

/* A count of steps beside the optimizer is translated, as long as it is the optimizer's. */
static rs_status take_step(bool *is_step, rs_tree_reader *r, const rs_state_entry *entry,
                           rs_arena *header) {
    const char *leaf = strrchr(entry->key, '.') ? strrchr(entry->key, '.') + 1 : entry->key;
    rs_torch_archive archive;
    rs_error unreadable;
    int64_t step;
    *is_step = false;
    if (!rs_matches_any("step global_step iteration iter_num", leaf, 0))
        return RS_OK;
    rs_status status = rs_state_open(&archive, &r->tree, entry, header, &unreadable);
    if (status == RS_OK)
        status = rs_torch_count(&step, &archive, archive.root, entry->key, &unreadable);
    if (status == RS_EIO || status == RS_ENOMEM)
        return rs_fail(r->err, status, "%s", unreadable.message);
    if (status == RS_OK && r->metadata->run.step == RS_UNKNOWN && r->optimizers.count > 0)
        r->metadata->run.step = step;
    *is_step = status == RS_OK && step == r->metadata->run.step;
    return RS_OK;
}

/* A tensor outside the model is a copy if its key ends in the name of one of the model's. */
static rs_status classify_tensor(const kind **out, rs_tree_reader *r, const char *key) {
    *out = rs_ends_with(key, ".weight") || rs_ends_with(key, ".bias") ? &other_weights : *out;
    for (const char *dot = strchr(key, '.'); dot; dot = strchr(dot + 1, '.')) {
        const rs_stored_tensor *weight;
        RS_TRY(rs_tree_find_weight(&weight, r, dot + 1));
        *out = weight ? &copy : *out;
    }
    return RS_OK;
}

/* A generator's state is named as one, and if it is a tensor it holds bytes. A key that only has
 * the word "random", such as random_projection, is the job's own state. */
static bool is_random_state(const rs_state_entry *entry) {
    return (!entry->is_tensor || entry->dtype == RS_U8) &&
           rs_matches_any("*rng *rng.* *rng_state* *rng_rank* *random_state*", entry->key,
                          FNM_CASEFOLD);
}

static rs_status classify(const kind **out, rs_tree_reader *r, const rs_state_entry *entry) {
    *out = &plain;
    if (rs_tree_within_optimizer(r, entry->key)) {
        if (r->unread || (r->steps_differ && rs_ends_with(entry->key, ".step")))
            *out = r->unread ? &optimizer : &step_counts;
        return RS_OK;
    }
    if (rs_tree_is_of_model(r, entry)) {
        if (entry->dtype == RS_NO_DTYPE) /* any other is a buffer that the model rebuilds */
            *out = entry->is_tensor ? &unknown_type : &extra_state;
        return RS_OK;
    }
    *out = &rival;
    RS_EACH (root, r->rivals)
        if (entry->is_tensor && rs_starts_with(entry->key, *root))
            return RS_OK;
    for (const kind *named = named_kinds; named < named_kinds + RS_COUNT(named_kinds); named++) {
        *out = named;
        if (rs_tree_has_word(entry->key, named->words))
            return RS_OK;
    }
    bool is_step;
    RS_TRY_IN_SCRATCH(header, take_step(&is_step, r, entry, &header));
    *out = is_step ? &step_count : &client_state;
    if (is_random_state(entry))
        *out = &random_state;
    return entry->is_tensor ? classify_tensor(out, r, entry->key) : RS_OK;
}

/* Whether a scheduler's entry follows from the step, so that a tool can make its own. */
static rs_status check_position(bool *is_position, rs_tree_reader *r, const rs_state_entry *entry,
                                rs_arena *header) {
    const char *leaf = strrchr(entry->key, '.') ? strrchr(entry->key, '.') + 1 : entry->key;
    int64_t step = r->metadata->run.step;
    rs_torch_archive archive;
    rs_error unreadable;
    rs_status status = entry->is_tensor
                           ? RS_EUNSUPPORTED
                           : rs_state_open(&archive, &r->tree, entry, header, &unreadable);
    *is_position = status == RS_OK && (rs_schedule_entry_is_position(leaf, archive.root, step) ||
                                       rs_schedule_is_position(archive.root, step));
    return status == RS_EIO || status == RS_ENOMEM ? (*r->err = unreadable).status : RS_OK;
}

static rs_status add_to_summary(recorder *rec, const kind *of, const rs_state_entry *entry,
                                bool is_portable) {
    const char *key = entry->key;
    const char *format = rec->r->metadata->format;
    bool is_position = false;
    if (rs_same(of->name, "scheduler"))
        RS_TRY_IN_SCRATCH(header, check_position(&is_position, rec->r, entry, &header));
    state_summary *summary = NULL;
    RS_EACH (earlier, rec->summaries)
        summary = earlier->kind == of ? earlier : summary;
    if (!summary) {
        rs_extra_state state = {.name = of->name,
                                .format = format,
                                .is_portable = true,
                                .is_of_model = of->is_of_model};
        if (is_position)
            RS_TRY(rs_arena_printf(&state.format, rec->r->metadata->arena, rec->r->err,
                                   "%s," RS_SCHEDULE_MAKERS, format));
        RS_PUSH(rec->summaries, ((state_summary){.kind = of, .example = key, .state = state}),
                rec->r->scratch, rec->r->err);
        summary = &rec->summaries.items[rec->summaries.count - 1];
    }
    summary->count++;
    summary->state.format = is_position ? summary->state.format : format;
    summary->state.is_portable &= is_portable;
    if (!summary->state.is_per_rank && rs_tree_is_per_rank(key)) {
        summary->state.is_per_rank = true;
        summary->example = key;
    }
    return RS_OK;
}

static rs_status put_path(rs_json_writer *json, const rs_state_entry *entry, rs_arena *scratch,
                          rs_error *err) {
    json_object *path = NULL;
    if (entry->path)
        RS_TRY(rs_py_to_json(&path, entry->path, scratch, err));
    rs_json_put_value(json, "path", path);
    return RS_OK;
}

static rs_status put_other(recorder *rec, const rs_state_entry *entry) {
    rs_tree_reader *r = rec->r;
    rs_json_writer *json = rec->keeper.json;
    bool is_of_optimizer = rs_tree_within_optimizer(r, entry->key);
    bool is_of_model = rs_tree_is_of_model(r, entry);
    const kind *of;
    RS_TRY(classify(&of, r, entry));
    if (r->source->options->skips_optimizer && !is_of_model && !of->is_of_model)
        return RS_OK;
    bool is_portable = !of->is_bulky || (r->average && rs_same(of->name, RS_EMA) &&
                                         rs_shape_elements(&entry->shape) <= 1); /* its count */
    rs_json_begin_object(json, entry->key);
    RS_TRY_IN_SCRATCH(scratch, put_path(json, entry, &scratch, r->err));
    RS_TRY(entry->record ? rs_dcp_keep(&is_portable, &rec->keeper, entry, r->err)
                         : rs_kept_add(&is_portable, &rec->copies, r, entry));
    if (entry->part > 0)
        rs_json_put_integer(json, "part", (int64_t)entry->part);
    if (of == &step_count && !entry->is_tensor)
        rs_json_put_bool(json, "counts", true);
    if (!of->name && !is_portable)
        of = &client_state;
    if (is_of_model || is_of_optimizer)
        rs_json_put_string(json, "root", is_of_model ? "model" : "optimizer");
    if (of->name)
        rs_json_put_string(json, "state", of->name);
    rs_json_end_object(json);
    return of == &plain || of == &step_count ? RS_OK : add_to_summary(rec, of, entry, is_portable);
}

static rs_status put_tensor(rs_json_writer *json, rs_tree_reader *r, const rs_state_entry *entry) {
    const rs_model *model = &r->metadata->model;
    const rs_tree_use *use = &r->uses[entry - r->tree.entries.items];
    rs_json_begin_object(json, entry->key);
    rs_json_put_string(json, "param",
                       rs_shard_param(&r->metadata->layout.shards.items[use->shard], model)->name);
    rs_json_put_string(json, "slot", model->slot_names[use->slot]);
    RS_TRY_IN_SCRATCH(scratch, put_path(json, entry, &scratch, r->err));
    rs_json_end_object(json);
    return RS_OK;
}

static rs_status declare(rs_tree_reader *r, const state_summary *summary) {
    const char *more = summary->count > 1 ? " and others" : "";
    if (summary->kind == &random_state)
        return rs_note(&r->source->notes, r->err,
                       "random states ('%s'%s) are restored only from this format",
                       summary->example, more);
    if (summary->kind == &rival) {
        int length = (int)strlen(r->model) - 1;
        RS_TRY(rs_note(
            &r->source->notes, r->err,
            "'%.*s' is read as the model, though '%s' may be the model's too; --model-root chooses",
            length, r->model, summary->example));
        return rs_metadata_declare(r->metadata, summary->state, r->err,
                                   "a second model ('%s'%s), which nothing tells from the one "
                                   "under '%.*s' unless --model-root names one",
                                   summary->example, more, length, r->model);
    }
    if (summary->kind == &optimizer)
        return rs_metadata_declare(r->metadata, summary->state, r->err, "%s, as %s", optimizer.what,
                                   r->unread);
    return rs_metadata_declare(r->metadata, summary->state, r->err, "%s ('%s'%s)",
                               summary->kind->what, summary->example, more);
}

rs_status rs_tree_record(rs_tree_reader *r) {
    rs_json_writer json = {.arena = r->scratch};
    recorder rec = {.r = r, .keeper = {.dcp = &r->tree, .json = &json, .scratch = r->scratch}};
    rec.keeper.large = &r->kept->large;
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "model", r->model);
    rs_json_put_string(&json, "optimizer", r->optimizers.items ? r->optimizers.items[0] : NULL);
    if (r->optimizers.count > 1) {
        rs_json_begin_array(&json, "optimizers");
        RS_EACH (root, r->optimizers)
            rs_json_put_string(&json, NULL, *root);
        rs_json_end_array(&json);
    }
    if (r->average)
        rs_json_put_string(&json, "average", r->average);
    if (r->rivals.count > 0)
        rs_json_put_string(&json, "rival", r->rivals.items[0]);
    if (r->is_root_chosen)
        rs_json_put_string(&json, "chosen_root", r->model);
    rs_json_put_string(&json, "profile", r->profile->name);
    if (r->metadata->layout.dialect)
        rs_json_put_string(&json, "dialect", r->metadata->layout.dialect);
    if (r->optimizers.count > 0)
        rs_json_put_bool(&json, "by_position", r->is_by_position);
    rs_json_put_integer(&json, "ranks", r->metadata->layout.topology.sharding);
    rs_json_put_bool(&json, "flat", r->is_flat);
    rs_json_put_bool(&json, "listed", r->is_listed);
    rs_json_put_bool(&json, "old_classes", r->tree.has_old_classes);
    rs_json_begin_object(&json, "tensors");
    RS_EACH (entry, r->tree.entries) {
        if (!r->uses[entry - r->tree.entries.items].is_slot)
            continue;
        RS_TRY(put_tensor(&json, r, entry));
        RS_TRY(rs_kept_add(NULL, &rec.copies, r, entry));
    }
    rs_json_end_object(&json);
    rs_json_begin_object(&json, "others");
    for (size_t i = 0; i < r->tree.entries.count; i++)
        if (!r->uses[i].is_slot)
            RS_TRY(put_other(&rec, &r->tree.entries.items[i]));
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    RS_EACH (summary, rec.summaries)
        RS_TRY(declare(r, summary));
    RS_TRY(rs_kept_attach(&rec.copies, r));
    return rs_torch_keep_own(r->metadata, &json, r->err);
}
