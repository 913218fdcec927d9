/* reshard-train. Its manual is in docs/train/. */
#include "evaluate.h"
#include "log/console.h"
#include "reshard.h"
#include "settings.h"
#include "trainer.h"

#include <signal.h>
#include <stdio.h>

#define FAILED 2

static atomic_bool wants_stop;

static void ask_to_stop(int signal_number) {
    (void)signal_number;
    wants_stop = true;
}

/* A write that passes the file size limit, or a closed pipe, must not end the run in silence. */
static void handle_signals(void) {
    struct sigaction action = {.sa_handler = ask_to_stop, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGUSR1, &action, NULL);
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
}

/* Prints the file that `--generate KIND` asks for if `kind` is not NULL, or else --help or
 * --version. */
static rs_status print_usage(const rs_train_context *trainer, const char *kind, rs_error *err) {
    rs_text text = {.arena = trainer->arena};
    rs_usage usage;
    rs_train_usage(&usage);
    if (kind)
        RS_TRY(rs_usage_generate(&text, &usage, kind, rs_version(), err));
    else if (trainer->options->help)
        rs_usage_help(&text, &usage, NULL);
    else
        rs_text_printf(&text, "reshard-train %s\n", rs_version());
    if (trainer->world.group->rank == 0)
        fputs(rs_text_string(&text), stdout);
    return rs_text_check(&text, err);
}

static rs_status run(int *exit_status, rs_train_context *trainer, char **argv, rs_error *err) {
    rs_train_options *options = trainer->options;
    if (rs_same(argv[1], "--generate"))
        return print_usage(trainer, argv[2] ? argv[2] : "", err);
    rs_follow_launcher();
    if (rs_is_under_launcher())
        RS_TRY(rs_mpi_join(&trainer->world, trainer->arena, err));
    RS_TRY(rs_agree(trainer->world.group,
                    rs_train_options_parse(options, argv, trainer->arena, err), err));
    if (options->help || options->version)
        return print_usage(trainer, NULL, err);
    if (options->evaluate) {
        signal(SIGTERM, SIG_DFL); /* there is nothing to save */
        signal(SIGUSR1, SIG_DFL);
        return rs_evaluate(options, &trainer->world, trainer->arena, err);
    }
    if (!rs_is_under_launcher()) {
        rs_topology topology;
        RS_TRY(rs_resolve_topology(&topology, options, 0, err));
        if (rs_topology_ranks(&topology) > 1)
            return rs_launch(exit_status, (int)rs_topology_ranks(&topology), argv, trainer->arena,
                             err);
    }
    RS_TRY(rs_train_prepare(trainer, err));
    return rs_train_run(trainer, &wants_stop, err);
}

int main(int argc, char **argv) {
    (void)argc;
    rs_arena arena = {0};
    rs_train_options options;
    rs_train_context trainer = {.arena = &arena,
                                .options = &options,
                                .world = {.group = rs_group_alone(), .ranks_on_host = 1}};
    rs_error err;
    int exit_status = 0;
    handle_signals();
    if (run(&exit_status, &trainer, argv, &err) != RS_OK) {
        rs_print_status(trainer.world.group, "%s", err.message);
        exit_status = FAILED;
    }
    rs_arena_free(&arena); /* a save that is under way is finished first */
    return exit_status;
}
