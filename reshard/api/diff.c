/* The diff command: pair the slots of two checkpoints, and compare their values. */
#include "command.h"

#include "checkpoint/losses.h"
#include "tensor/optimizers.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>

#define MOST_LINES 10

/* A slot in which the two sides differ. */
typedef struct slot_difference {
    size_t order; /* of the parameter, for the report */
    const char *name;
    const char *slot;
    const char *problem; /* NULL if it is the values that differ */
    const rs_shape *shape;
    rs_difference values;
    double first[2];
} slot_difference;

typedef struct diff_state {
    rs_command *command;
    rs_metadata *a;
    rs_metadata *b;
    rs_regions by_role[RS_MAX_SLOTS]; /* a pass each: one stored slot can serve in two roles */
    RS_ARRAY(slot_difference) findings;
    size_t compared;
    rs_pass pass;                /* the current one */
    slot_difference *of_regions; /* (its regions) */
    pthread_mutex_t lock;        /* guards of_regions */
} diff_state;

/* ---- Structure: which slots to compare, and which differ before any value is read. ---- */

static rs_status add_problem(diff_state *d, size_t order, const char *name, const char *slot,
                             const char *problem) {
    slot_difference found = {.order = order, .name = name, .slot = slot};
    RS_TRY(rs_arena_printf(&found.problem, d->command->arena, d->command->err, "%s", problem));
    RS_PUSH(d->findings, found, d->command->arena, d->command->err);
    return RS_OK;
}

static rs_slot slot_or_none(const rs_param *param, int slot) {
    return slot >= 0 ? param->slots[slot] : (rs_slot){0};
}

/* A slot of -1 is one that the side lacks. */
static rs_status pair_slots(diff_state *d, rs_region region, int role, const char *slot_name) {
    const rs_param *param = &d->a->model.params.items[region.param];
    rs_slot a = slot_or_none(param, region.slot);
    rs_slot b = slot_or_none(&d->b->model.params.items[region.other_param], region.other_slot);
    char problem[2 * sizeof(rs_label) + 32] = "";
    const rs_shape *in_a = a.shape ? a.shape : &param->shape;
    const rs_shape *in_b = b.shape ? b.shape : &param->shape;
    region.rect = rs_shape_rect(in_a);
    if (a.dtype == RS_NO_DTYPE && b.dtype == RS_NO_DTYPE)
        return RS_OK;
    d->compared++;
    if (a.dtype == RS_NO_DTYPE || b.dtype == RS_NO_DTYPE)
        snprintf(problem, sizeof problem, "only in %s", a.dtype == RS_NO_DTYPE ? "B" : "A");
    else if (a.dtype != b.dtype || a.is_scalar != b.is_scalar)
        snprintf(problem, sizeof problem, "%s in A, %s in B", rs_dtype_name(a.dtype),
                 rs_dtype_name(b.dtype));
    else if (!rs_shape_equal(in_a, in_b))
        snprintf(problem, sizeof problem, "shape %s in A, %s in B", rs_shape_label(in_a).text,
                 rs_shape_label(in_b).text);
    else if (a.bits != b.bits)
        snprintf(problem, sizeof problem, "%.9g in A, %.9g in B",
                 rs_element_value(&a.bits, a.dtype), rs_element_value(&b.bits, b.dtype));
    else if (!a.is_scalar)
        RS_PUSH(d->by_role[role], region, d->command->arena, d->command->err);
    return problem[0] ? add_problem(d, region.param, param->name, slot_name, problem) : RS_OK;
}

/* An fp32 weight without a master is compared with the other side's master. */
static rs_status pair_weights(diff_state *d, rs_region region) {
    const rs_param *a = &d->a->model.params.items[region.param];
    const rs_param *b = &d->b->model.params.items[region.other_param];
    rs_region masters = region;
    masters.slot = rs_param_master_slot(a);
    masters.other_slot = rs_param_master_slot(b);
    bool is_crossed = masters.slot + masters.other_slot == RS_WEIGHT + RS_MASTER &&
                      masters.slot >= 0 && masters.other_slot >= 0;
    bool are_both_derived = a->slots[RS_WEIGHT].origin == RS_MASTER &&
                            b->slots[RS_WEIGHT].origin == RS_MASTER &&
                            a->slots[RS_WEIGHT].dtype == b->slots[RS_WEIGHT].dtype;
    bool is_weights_only = d->command->options->request.is_weights_only;
    if (!is_crossed && (is_weights_only || !are_both_derived))
        RS_TRY(pair_slots(d, region, RS_WEIGHT, "weight"));
    bool has_master = masters.slot == RS_MASTER || masters.other_slot == RS_MASTER;
    if (is_crossed || (has_master && !is_weights_only))
        RS_TRY(pair_slots(d, masters, RS_MASTER, "master"));
    return RS_OK;
}

/* A run's step is compared once, so this is only for a parameter that has its own on a side. */
static rs_status compare_steps(diff_state *d, size_t index) {
    const char *name = d->a->model.params.items[index].name;
    int64_t a = rs_run_parameter_step(&d->a->run, name, rs_run_optimizer_step(&d->a->run));
    int64_t b = rs_run_parameter_step(&d->b->run, name, rs_run_optimizer_step(&d->b->run));
    bool is_own = rs_json_get(d->a->run.parameter_steps, name) ||
                  rs_json_get(d->b->run.parameter_steps, name);
    if (!is_own || a == b || a == RS_UNKNOWN || b == RS_UNKNOWN)
        return RS_OK;
    char problem[64];
    snprintf(problem, sizeof problem, "%" PRId64 " in A, %" PRId64 " in B", a, b);
    return add_problem(d, index, name, "step", problem);
}

static rs_status pair_optimizer(diff_state *d, rs_region region) {
    const rs_model *a = &d->a->model;
    const rs_model *b = &d->b->model;
    for (region.slot = RS_MOMENT1; region.slot < a->slot_count; region.slot++) {
        region.other_slot = rs_model_find_slot(b, a->slot_names[region.slot]);
        if (region.slot != RS_BETA1_POW && region.slot != RS_BETA2_POW)
            RS_TRY(pair_slots(d, region, region.slot, a->slot_names[region.slot]));
    }
    region.slot = -1;
    for (region.other_slot = RS_STANDARD_SLOTS; region.other_slot < b->slot_count;
         region.other_slot++)
        if (rs_model_find_slot(a, b->slot_names[region.other_slot]) < 0)
            RS_TRY(pair_slots(d, region, 0, b->slot_names[region.other_slot]));
    return compare_steps(d, region.param);
}

static const char *absence(const rs_model *other, const char *name, bool is_in_a) {
    size_t index = rs_map_get(&other->by_name, name);
    if (index == RS_NONE)
        return is_in_a ? "only in A" : "only in B";
    if (!rs_same(other->params.items[index].name, name))
        return is_in_a ? "tied in B only" : "tied in A only";
    return NULL;
}

static rs_status pair_param(diff_state *d, size_t index) {
    const rs_param *param = &d->a->model.params.items[index];
    const char *missing = absence(&d->b->model, param->name, true);
    if (missing)
        return add_problem(d, index, param->name, NULL, missing);
    rs_region region = rs_whole_region(&d->a->model, index, RS_WEIGHT);
    region.other_param = rs_map_get(&d->b->model.by_name, param->name);
    const rs_shape *other = &d->b->model.params.items[region.other_param].shape;
    if (!rs_shape_equal(&param->shape, other)) {
        char problem[2 * sizeof(rs_label) + 32];
        snprintf(problem, sizeof problem, "shape %s in A, %s in B",
                 rs_shape_label(&param->shape).text, rs_shape_label(other).text);
        return add_problem(d, index, param->name, NULL, problem);
    }
    if (rs_rect_area(region.rect) == 0) /* an empty tensor has no values to compare */
        return RS_OK;
    RS_TRY(pair_weights(d, region));
    return d->command->options->request.is_weights_only ? RS_OK : pair_optimizer(d, region);
}

static rs_status pair_all(diff_state *d) {
    for (size_t index = 0; index < d->a->model.params.count; index++)
        RS_TRY(pair_param(d, index));
    RS_EACH (param, d->b->model.params) {
        const char *missing = absence(&d->a->model, param->name, false);
        if (missing)
            RS_TRY(add_problem(d, RS_NONE, param->name, NULL, missing));
    }
    return RS_OK;
}

/* ---- Values. ---- */

static void record(diff_state *d, const rs_tile_part *part, const rs_matrix sides[2],
                   rs_difference found) {
    slot_difference *known = &d->of_regions[part->region - d->pass.regions.items];
    uint64_t row = part->rect.row + found.row;
    uint64_t col = part->rect.col + found.col;
    pthread_mutex_lock(&d->lock);
    if (known->values.count == 0 || row < known->values.row ||
        (row == known->values.row && col < known->values.col)) {
        known->values.row = row;
        known->values.col = col;
        for (int i = 0; i < 2; i++)
            known->first[i] =
                rs_element_value(rs_matrix_at(&sides[i], found.row, found.col), sides[i].dtype);
    }
    known->values.count += found.count;
    known->values.largest = fmax(known->values.largest, found.largest);
    pthread_mutex_unlock(&d->lock);
}

static const rs_metadata *turn_to_b(const rs_pass *pass, rs_tile *tile) {
    RS_EACH (part, *tile) {
        part->param = part->region->other_param;
        part->slot = part->region->other_slot;
    }
    return pass->other;
}

/* Points the tile at the second buffer, loads B into it, and compares the two buffers. */
static rs_status compare_tile(void *state, rs_tile *tile, rs_thread *thread, rs_error *err) {
    diff_state *d = state;
    ptrdiff_t shift = rs_second_tile_shift(tile, thread);
    turn_to_b(&d->pass, tile);
    RS_EACH (part, *tile)
        part->values.data += shift;
    RS_TRY(rs_tile_load(d->b, tile, thread, err));
    RS_EACH (part, *tile) {
        rs_matrix sides[2] = {part->values, part->values};
        sides[0].data -= shift;
        rs_difference found = rs_matrix_compare(&sides[0], &sides[1]);
        if (found.count > 0)
            record(d, part, sides, found);
    }
    return RS_OK;
}

static rs_status compare_role(diff_state *d, int role) {
    rs_command *command = d->command;
    d->pass = (rs_pass){.source = d->a,
                        .other = d->b,
                        .regions = d->by_role[role],
                        .policy = rs_open_policy(&command->options->open),
                        .needs_second_tile = true,
                        .visit = compare_tile,
                        .second_load = turn_to_b,
                        .state = d};
    RS_NEW(d->of_regions, d->pass.regions.count, command->arena, command->err);
    RS_TRY(rs_pass_run(&d->pass, &command->options->resources, command->err));
    RS_TRY(rs_pass_finish_checks(&(rs_pass){.source = d->b}, command->err));
    RS_EACH (region, d->pass.regions) {
        slot_difference found = d->of_regions[region - d->pass.regions.items];
        found.order = region->param;
        found.name = d->a->model.params.items[region->param].name;
        found.shape = rs_slot_shape(&d->a->model.params.items[region->param], region->slot);
        found.slot = d->a->model.slot_names[role];
        if (found.values.count > 0)
            RS_PUSH(d->findings, found, command->arena, command->err);
    }
    return RS_OK;
}

/* ---- The report. ---- */

static rs_shape first_index(const slot_difference *found) {
    rs_shape index = {.ndim = found->shape->ndim};
    uint64_t flat = found->values.row * rs_shape_cols(found->shape) + found->values.col;
    for (int axis = index.ndim; axis-- > 0; flat /= found->shape->dims[axis])
        index.dims[axis] = flat % found->shape->dims[axis];
    return index;
}

static void report_finding(rs_command *command, const slot_difference *found, bool has_line) {
    rs_json_writer *json = &command->json;
    char text[sizeof(rs_label) + 192];
    rs_json_begin_object(json, NULL);
    rs_json_put_string(json, "tensor", found->name);
    rs_json_put_string(json, "slot", found->slot);
    rs_json_put_string(json, "problem", found->problem ? found->problem : "values differ");
    if (!found->problem) {
        rs_shape index = first_index(found);
        rs_json_put_integer(json, "count", (int64_t)found->values.count);
        rs_json_put_shape(json, "index", &index);
        if (isfinite(found->values.largest))
            rs_json_put_real(json, "largest_error", found->values.largest);
        else
            rs_json_put_string(json, "largest_error", NULL);
        snprintf(text, sizeof text,
                 "%" PRIu64 " of %" PRIu64 " differ, first at %s (%.9g in A, %.9g in B); largest "
                 "error %.3g",
                 found->values.count, rs_shape_elements(found->shape), rs_shape_label(&index).text,
                 found->first[0], found->first[1], found->values.largest);
    }
    rs_json_end_object(json);
    if (has_line)
        rs_say(command, "  %s%s%s: %s", found->name, found->slot ? "/" : "",
               found->slot ? found->slot : "", found->problem ? found->problem : text);
}

static int by_order(const void *left, const void *right) {
    const slot_difference *a = left;
    const slot_difference *b = right;
    if (a->order != b->order)
        return rs_compare_u64(a->order, b->order);
    int order = strcmp(a->name, b->name);
    return order || !a->slot || !b->slot ? order : strcmp(a->slot, b->slot);
}

static void report(diff_state *d) {
    rs_command *command = d->command;
    int64_t steps[] = {d->a->run.step, d->b->run.step};
    bool compares_steps = !command->options->request.is_weights_only;
    bool are_steps_known = steps[0] != RS_UNKNOWN && steps[1] != RS_UNKNOWN;
    bool steps_differ = compares_steps && are_steps_known && steps[0] != steps[1];
    bool is_equal = d->findings.count == 0 && !steps_differ;
    command->report->is_clean = is_equal;
    rs_json_put_bool(&command->json, "equal", is_equal);
    rs_json_put_bool(&command->json, "steps_differ", steps_differ);
    rs_json_put_integer(&command->json, "compared", (int64_t)d->compared);
    if (is_equal)
        rs_say_wrapped(command, "", "%s and %s are equal, bit for bit, in %zu tensors", d->a->path,
                       d->b->path, d->compared);
    else
        rs_say_wrapped(command, "", "A (%s) and B (%s) differ in %zu tensor(s)", d->a->path,
                       d->b->path, d->findings.count);
    if (steps_differ)
        rs_say(command, "  step: %" PRId64 " in A, %" PRId64 " in B", steps[0], steps[1]);
    else if (compares_steps && steps[0] != steps[1])
        rs_say(command, "  only one records a step, so the step is not compared");
    for (int side = 0; side < 2 && compares_steps; side++)
        RS_EACH (state, (side ? d->b : d->a)->extra_states)
            if (!rs_same(state->name, RS_STATE_STEP_COUNTS) ||
                !(side ? d->b : d->a)->run.parameter_steps)
                rs_say_wrapped(command, "  not compared: ", "%s of %c", state->what, "AB"[side]);
    RS_SORT(d->findings, by_order);
    rs_json_begin_array(&command->json, "differences");
    for (size_t i = 0; i < d->findings.count; i++)
        report_finding(command, &d->findings.items[i], i < MOST_LINES);
    rs_json_end_array(&command->json);
    if (d->findings.count > MOST_LINES)
        rs_say(command, "  and %zu more; --json lists all", d->findings.count - MOST_LINES);
}

/* A side without a config borrows the other's. */
static rs_status open_both(diff_state *d) {
    rs_command *command = d->command;
    rs_open_options options = rs_command_open_options(command);
    rs_status first = rs_command_open(&d->a, command, command->paths[0]);
    if (first != RS_OK && first != RS_EUSAGE)
        return first;
    options.fallback_config = first == RS_OK ? d->a->model.config : NULL;
    RS_TRY(rs_metadata_open(&d->b, command->paths[1], &options, command->disk, command->arena,
                            command->err));
    if (first == RS_OK && (d->a->model.config || !d->b->model.config))
        return RS_OK;
    options.fallback_config = d->b->model.config;
    return rs_metadata_open(&d->a, command->paths[0], &options, command->disk, command->arena,
                            command->err);
}

/* A side that gives only its weights must not pass for equal state. */
static rs_status refuse_unread(const rs_metadata *metadata, rs_command *command) {
    const rs_extra_state *unread = rs_metadata_state(metadata, RS_STATE_OPTIMIZER);
    if (!unread || unread->format || command->options->request.is_weights_only)
        return RS_OK;
    return rs_fail(command->err, RS_EUNSUPPORTED,
                   "cannot compare %s of %s; give --weights-only to compare the weights",
                   unread->what, metadata->path);
}

static rs_status diff(rs_command *command) {
    diff_state d = {.command = command, .lock = PTHREAD_MUTEX_INITIALIZER};
    RS_TRY(open_both(&d));
    RS_TRY(rs_refuse_foreign_options(&command->options->open.format_options, d.a->format,
                                     d.b->format, command->err));
    RS_TRY(refuse_unread(d.a, command));
    RS_TRY(refuse_unread(d.b, command));
    RS_TRY(pair_all(&d));
    for (int role = 0; role < RS_MAX_SLOTS; role++)
        if (d.by_role[role].count > 0)
            RS_TRY(compare_role(&d, role));
    report(&d);
    return RS_OK;
}

rs_status rs_diff(rs_report **out, const char *a, const char *b, const rs_options *options,
                  rs_error *err) {
    return rs_command_run(out, diff, a, b, options, err);
}
