/* The training loop. */
#include "base/clock.h"
#include "log/console.h"
#include "log/profile.h"
#include "optimizer.h"
#include "trainer.h"

#include <stdio.h>

/* The previous save copies the state during the passes, and must finish that before the update. */
static rs_status take_step(rs_metrics *metrics, rs_train_context *t, rs_error *err) {
    rs_counts *done = &t->done;
    rs_global_batch batch = {.step = done->steps,
                             .position = done->samples,
                             .samples = rs_batch_size(t->options, done->steps)};
    rs_step_result outcome;
    RS_TRY(rs_stepper_run(&outcome, &t->stepper, batch, err));
    double start = rs_seconds();
    rs_saves_await_snapshot(t->saves);
    *metrics = (rs_metrics){
        .step = done->steps + 1,
        .loss = outcome.loss,
        .grad_norm = outcome.gradient_norm,
        .lr = rs_learning_rate(t->options, rs_schedule_step(*done)),
        .save_stall_ms = 1e3 * (rs_seconds() - start),
    };
    double begin = rs_profile_clock(t->state.profile);
    rs_clipper_decide(&t->clipper, &t->stepper.norms);
    rs_optimizer_update(&t->state, &t->clipper, metrics->lr, done->adam_steps);
    rs_sharding_gather_weights(&t->state);
    rs_state_release_gradients(&t->state);
    rs_profile_add(t->state.profile, "optimizer-step", begin);
    done->steps++;
    done->adam_steps++;
    done->samples += (int64_t)batch.samples;
    return RS_OK;
}

static rs_status log_step(const rs_train_context *t, const rs_metrics *m, rs_error *err) {
    rs_print_result(t->world.group,
                    "step %*" PRId64 "/%" PRId64
                    "  loss %.4f  grad norm %.3f  lr %.2e  %.0f tokens/s",
                    snprintf(NULL, 0, "%" PRId64, t->options->steps), m->step, t->options->steps,
                    m->loss, m->grad_norm, m->lr, m->tokens_per_s);
    if (m->is_evaluated)
        rs_print_result(t->world.group, "held-out loss %.4f after step %" PRId64, m->eval_loss,
                        m->step);
    RS_TRY(rs_profile_flush(t->state.profile, m->step, err));
    return rs_agree(t->world.group, t->log ? rs_log_write(t->log, m, err) : RS_OK, err);
}

/* A step's metrics are written before its save starts, so that no checkpoint lacks them. The pause
 * for starting a save therefore counts towards the next step. Evaluation counts towards none. */
static rs_status run_steps(rs_train_context *t, const atomic_bool *wants_stop, rs_error *err) {
    const rs_train_options *o = t->options;
    double start = rs_seconds();
    double pause = 0;
    for (bool is_last = false; !is_last;) {
        rs_metrics metrics;
        RS_TRY(take_step(&metrics, t, err));
        double end = rs_seconds();
        metrics.step_ms = 1e3 * (end - start);
        metrics.save_stall_ms += 1e3 * pause;
        metrics.tokens_per_s =
            (double)(rs_batch_size(o, metrics.step - 1) * o->seq_len) / (end - start);
        metrics.is_evaluated =
            o->eval_data && (metrics.step == o->stop_at ||
                             (o->eval_every > 0 && metrics.step % o->eval_every == 0));
        if (metrics.is_evaluated)
            RS_TRY(rs_stepper_evaluate(&metrics.eval_loss, &t->stepper, &t->held_out, err));
        start = rs_seconds();
        RS_TRY(log_step(t, &metrics, err));
        RS_TRY(rs_saves_check(t->saves, err));
        is_last = metrics.step == o->stop_at;
        if (!is_last && rs_count_members(t->world.group, *wants_stop) > 0) {
            rs_print_status(t->world.group, "asked to stop: saving step %" PRId64, metrics.step);
            is_last = true;
        }
        pause = rs_seconds();
        bool is_due = o->save_every > 0 && metrics.step % o->save_every == 0;
        if (is_last || (is_due && o->sync_save))
            RS_TRY(rs_saves_write(t->saves, t->done, err));
        else if (is_due)
            RS_TRY(rs_saves_begin(t->saves, t->done, err));
        pause = rs_seconds() - pause;
    }
    return RS_OK;
}

rs_status rs_train_run(rs_train_context *t, const atomic_bool *wants_stop, rs_error *err) {
    if (t->needs_initial_save)
        RS_TRY(rs_saves_write(t->saves, t->done, err));
    if (t->done.steps < t->options->stop_at)
        return run_steps(t, wants_stop, err);
    rs_print_warning(t->world.group,
                     "step %" PRId64 " is reached already; raise --steps or --stop-at to go on",
                     t->options->stop_at);
    return RS_OK;
}
