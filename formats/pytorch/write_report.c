/* What the report says of a state tree: how its job resumes, and what that job must do. */
#include "writer.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/attachments.h"
#include "checkpoint/losses.h"
#include "family/adapters.h"

#include <stdio.h>

/* dcp.load fails on any key that its job has and the checkpoint lacks. */
static rs_status report_absent_keys(rs_tree_writer *w) {
    const char *absent = w->average || rs_same(w->model, string_of(w->job, "average", NULL))
                             ? NULL
                             : string_of(w->job, "average", NULL);
    const char *of_rank = NULL;
    size_t count = absent != NULL;
    if (w->target->drops_training)
        return RS_OK;
    RS_JSON_EACH (entry, rs_json_get(w->job, "others")) {
        if (rs_json_get(entry.value, "root"))
            continue;
        if (rs_map_get(&w->written, entry.key) == RS_NONE && count++ == 0)
            absent = entry.key;
        if (rs_tree_is_per_rank(entry.key) && !rs_json_get(entry.value, "state"))
            of_rank = entry.key;
    }
    if (of_rank && w->target->reference->layout.topology.sharding !=
                       w->target->metadata.layout.topology.sharding)
        RS_TRY(
            rs_note_action(&w->target->report.notes, w->err,
                           "random states such as '%s' belong to the old ranks; leave them out of "
                           "the state that the job loads",
                           of_rank));
    if (!absent)
        return RS_OK;
    if (!rs_same(w->profile->format, RS_DCP_FORMAT))
        return rs_note_action(&w->target->report.notes, w->err,
                              "the job must do without '%s'%s, which the source does not have",
                              absent, count > 1 ? " and other entries" : "");
    return rs_note_action(
        &w->target->report.notes, w->err,
        "leave '%s'%s out of the state that the job loads, as dcp.load fails on a "
        "missing key",
        absent, count > 1 ? " and the other entries that are not written" : "");
}

/* A weight that has a master is stored as that master, so a cast of it would change nothing. */
rs_status rs_tree_check_masters(rs_plan *target, rs_error *err) {
    const rs_model *model = &target->metadata.model;
    size_t masters = 0;
    RS_EACH (param, model->params) {
        const rs_param *before = &target->source->model.params.items[param - model->params.items];
        rs_dtype dtype = param->slots[RS_WEIGHT].dtype;
        if (!rs_param_has(param, RS_MASTER))
            continue;
        if (dtype == target->request->dtype && dtype != before->slots[RS_WEIGHT].dtype &&
            dtype != param->slots[RS_MASTER].dtype)
            return rs_fail(err, RS_EUSAGE,
                           "--dtype %s cannot apply to '%s': %s stores a trained weight once, in "
                           "its master's %s. Leave --dtype out, or add --weights-only",
                           rs_dtype_name(dtype), param->name, target->metadata.format,
                           rs_dtype_name(param->slots[RS_MASTER].dtype));
        masters++;
    }
    if (masters == 0)
        return RS_OK;
    return rs_note(&target->report.notes, err,
                   "%zu weight(s) are stored as their masters, since FSDP2 keeps no 16-bit copy",
                   masters);
}

/* DCP has no place for the batch size, so the job's own setting decides. */
static rs_status report_batch(rs_plan *target, rs_error *err) {
    const rs_run_state *run = &target->source->run;
    int64_t batch = 0;
    RS_JSON_EACH (format, run->by_format)
        if (batch <= 0)
            rs_json_integer(&batch, rs_json_get(format.value, "global_batch_size"));
    if (batch <= 0 && run->step > 0 && run->consumed_samples % run->step == 0)
        batch = run->consumed_samples / run->step;
    if (batch <= 0 || target->drops_training)
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "keep the run's global batch of %" PRId64 " samples", batch);
}

static void put_root(rs_text *text, const char *root, const char *value) {
    rs_json_writer literal = {.text = text}; /* Python reads JSON's strings */
    rs_label name = {""};
    snprintf(name.text, sizeof name.text, "%.*s", (int)rs_max(strlen(root), 1) - 1, root);
    if (root[0])
        rs_json_put_string(&literal, NULL, name.text);
    rs_text_printf(text, root[0] ? ": %s" : "**%s", value);
}

/* Up to its last argument, which is the path. */
static const char *call_for_whole_path(const rs_tree_writer *w) {
    const rs_plan *target = w->target;
    if (w->tool) /* only Lightning's files stay a tool's without their training state */
        return "Module.load_from_checkpoint(";
    if (target->format->suffix)
        return "torch.load(";
    if (!target->drops_training)
        return "accelerator.load_state(";
    if (rs_metadata_attachment(target->source, RS_ADAPTER_CONFIG_NAME) &&
        rs_model_lacks_base(&target->metadata.model))
        return "peft.PeftModel.from_pretrained(base_model, ";
    return w->parts[0].container == RS_IN_SAFETENSORS ? "transformers.AutoModel.from_pretrained("
                                                      : "accelerator.load_state(";
}

static void report_load_call(rs_tree_writer *w) {
    const rs_plan *target = w->target;
    rs_text *text = &w->target->report.resume_with;
    if (w->tool && !target->drops_training) {
        rs_tool_say_resume(w->tool, w->target);
        return;
    }
    if (w->tool || !rs_same(w->profile->format, RS_DCP_FORMAT) || w->parts[0].name) {
        rs_text_printf(text, "%s", call_for_whole_path(w));
        rs_json_put_string(&(rs_json_writer){.text = text}, NULL, target->metadata.path);
        rs_text_printf(text, ")");
        return;
    }
    bool is_per_rank = false;
    RS_EACH (state, target->source->extra_states)
        is_per_rank |= state->is_per_rank && rs_plan_keeps(target, state->name);
    rs_text_printf(text, "dcp.load({");
    put_root(text, w->model, "model_state");
    if (rs_model_is_trained(&target->metadata.model) ||
        rs_tree_keeps_state(target, RS_STATE_OPTIMIZER)) {
        rs_text_printf(text, ", ");
        put_root(text, w->optimizer, "optimizer_state");
        const json_object *roots = rs_json_get(w->job, "optimizers");
        for (size_t i = 1; rs_json_string(rs_json_at(roots, i)); i++) {
            rs_text_printf(text, ", ");
            put_root(text, rs_json_string(rs_json_at(roots, i)), "optimizer_state");
            rs_text_printf(text, "_%zu", i + 1);
        }
    }
    rs_text_printf(text, "}, checkpoint_id=");
    rs_json_put_string(&(rs_json_writer){.text = text}, NULL, target->metadata.path);
    rs_text_printf(text, ")  # between get_state_dict and set_state_dict, on %s",
                   is_per_rank ? "as many ranks as saved it" : "any number of ranks");
}

/* One file has no room for others. Those that hold state are declared, and so refused. An unknown
 * file may hold state too, so only an export leaves it behind unasked, and none leaves weights. */
static rs_status report_files_left(rs_plan *target, rs_error *err) {
    RS_TRY(rs_plan_note_random_states(target, err));
    RS_EACH (attachment, target->source->attachments)
        if (!attachment->state && (rs_attachment_has_weights(attachment) ||
                                   (attachment->belonging == RS_OF_USER && !target->is_export)))
            return rs_plan_lose(target, RS_STATE_FILES, err,
                                "files such as %s, as the target is one file", attachment->name);
    RS_EACH (attachment, target->source->attachments)
        if (attachment->belonging != RS_OF_READER && !attachment->state)
            return rs_note(&target->report.notes, err,
                           "files such as %s stay behind, as the target is one file",
                           attachment->name);
    return RS_OK;
}

rs_status rs_tree_report(rs_tree_writer *w) {
    rs_plan *target = w->target;
    rs_error *err = w->err;
    RS_TRY(rs_tree_check_masters(target, err));
    RS_TRY(report_batch(target, err));
    if (w->profile->tool == &rs_tool_torchtitan) {
        RS_TRY(rs_torchtitan_report(target, w->job, &w->written, err));
    } else {
        RS_TRY(report_absent_keys(w));
        report_load_call(w);
    }
    return target->format->suffix ? report_files_left(target, err) : RS_OK;
}
