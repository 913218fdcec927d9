/* Parses the arguments, runs one command of the public API, and prints its report. */
#include "command_line.h"
#include "terminal.h"

#include "api/options.h"
#include "base/suggestion.h"
#include "base/usage.h"

#include <malloc.h>
#include <stdio.h>
#include <sys/resource.h>

enum {
    EXIT_CLEAN = 0,
    EXIT_FOUND = 1,
    EXIT_FAILED = 2
};

typedef struct command {
    const char *name;
    const char *operands; /* with "..." if a checkpoint may be given as several folders */
    const char *summary;
    const char *description;
    const char *example;
    rs_status (*with_one_path)(rs_report **, const char *, const rs_options *, rs_error *);
    rs_status (*with_two_paths)(rs_report **, const char *, const char *, const rs_options *,
                                rs_error *);
    rs_status (*with_sources)(rs_report **, const char *const *, size_t, const char *,
                              const rs_options *, rs_error *);
    bool is_shared; /* among the ranks of reshard-mpi */
} command;

static const command commands[] = {
    {.name = "convert",
     .operands = "SRC... DST",
     .summary = "Rewrite a checkpoint for another topology or format",
     .description =
         "Whatever is not given stays as in the source, where the target can express it.",
     .example = "checkpoint-1000 out --tp 2 --pp 2 --sharding 4 --strategy v2",
     .with_two_paths = rs_convert,
     .is_shared = true},
    {.name = "average",
     .operands = "SRC... DST",
     .summary = "Write the mean of the weights of several checkpoints",
     .description = "Masters are averaged where a source has them. Whatever is not given stays as "
                    "in the first source.",
     .example = "checkpoint-900 checkpoint-1000 out --to hf",
     .with_sources = rs_average,
     .is_shared = true},
    {.name = "inspect",
     .operands = "CKPT...",
     .summary = "Say what a checkpoint holds, from its headers",
     .example = "checkpoint-1000 --tensors",
     .with_one_path = rs_inspect},
    {.name = "verify",
     .operands = "CKPT...",
     .summary = "Read and check a whole checkpoint, and give its fingerprint",
     .example = "checkpoint-1000",
     .with_one_path = rs_verify},
    {.name = "diff",
     .operands = "A B",
     .summary = "Compare two checkpoints bit for bit, whatever their formats and topologies",
     .example = "checkpoint-1000 out",
     .with_two_paths = rs_diff},
    {.name = "synth",
     .operands = "CONFIG DST",
     .summary = "Write a made-up training state for a model's config.json",
     .example = "config.json trial --to paddle --sharding 8",
     .with_two_paths = rs_synth},
    {.name = "families",
     .operands = "[FAMILY]",
     .summary = "List the built-in model families, or print one's rules to start from",
     .example = "llama",
     .with_one_path = rs_families},
};

/* One run of the program. */
typedef struct invocation {
    rs_usage program;
    rs_usage usages[RS_COUNT(commands)];
    const sharing *together;
    const command *command;
    rs_names operands;
    const char *paths[2];
    const char *first_extra_folder; /* the first operand that became --also, or NULL */
    rs_options *options;
    bool wants_json;
    bool wants_help;
    bool has_findings; /* diff found a difference, or verify found damage */
    rs_arena arena;
    rs_text output; /* what is printed in place of a report, such as the help */
} invocation;

/* The options that the library does not have. */
static const rs_option own_options[] = {
    {.section = "The report",
     .name = "json",
     .help = "print the report as JSON",
     .parse = rs_parse_switch,
     .offset = offsetof(invocation, wants_json)},
    {.name = "help",
     .help = "print the command's options instead",
     .parse = rs_parse_switch,
     .offset = offsetof(invocation, wants_help)},
    {0},
};

static void describe_program(invocation *call) {
    call->program = (rs_usage){
        .name = "reshard",
        .operands = "COMMAND ARGUMENTS",
        .summary = "Convert sharded training checkpoints, bit for bit",
        .description =
            "`reshard COMMAND --help` lists a command's options, and `reshard --version` gives the "
            "version. Under mpirun or srun, reshard-mpi takes the same arguments and converts on "
            "many hosts. The exit status is 0 on success, 1 if diff finds a difference or verify "
            "finds damage, and 2 on failure.",
        .example = "convert checkpoint-1000 out --tp 2 --pp 2 --sharding 4 --strategy v2",
        .commands = call->usages,
        .command_count = RS_COUNT(commands),
    };
    for (size_t i = 0; i < RS_COUNT(commands); i++) {
        rs_usage *usage = &call->usages[i];
        *usage = (rs_usage){.name = commands[i].name,
                            .operands = commands[i].operands,
                            .summary = commands[i].summary,
                            .description = commands[i].description,
                            .example = commands[i].example};
        rs_list_command_options(&usage->options, usage->name);
        rs_option_list_add(&usage->options, own_options, 0, call);
    }
}

/* ---- Arguments. ---- */

static rs_status find_command(invocation *call, const char *name, rs_error *err) {
    rs_suggestion meant = {.typed = name};
    for (size_t i = 0; i < RS_COUNT(commands); i++) {
        call->command = &commands[i];
        if (rs_same(commands[i].name, name))
            return RS_OK;
        rs_suggestion_consider(&meant, commands[i].name);
    }
    rs_suggestion_consider(&meant, "--version");
    rs_suggestion_consider(&meant, "--help");
    if (meant.best)
        return rs_fail(err, RS_EUSAGE, "there is no command '%s'; did you mean '%s'?", name,
                       meant.best);
    return rs_fail(err, RS_EUSAGE,
                   "there is no command '%s'; see 'reshard --help', or start with one, as in: "
                   "reshard %s",
                   name, call->program.example);
}

/* Where a checkpoint is given as several folders, all but the first count as --also. */
static rs_status take_operands(invocation *call, rs_names operands, rs_error *err) {
    const command *c = call->command;
    size_t wanted = c->with_one_path ? 1 : 2;
    if (operands.count == 0 && c->operands[0] == '[')
        return RS_OK;
    if (operands.count < wanted || (operands.count > wanted && !strstr(c->operands, "...")))
        return rs_fail(err, RS_EUSAGE, "%s takes %s, as in: reshard %s %s", c->name, c->operands,
                       c->name, c->example);
    call->paths[0] = operands.items[0];
    call->paths[1] = operands.items[operands.count - 1];
    call->operands = operands;
    if (c->with_sources)
        return RS_OK;
    call->first_extra_folder = operands.count > wanted ? operands.items[1] : NULL;
    for (size_t i = 1; i <= operands.count - wanted; i++)
        RS_TRY(rs_options_set(call->options, "also", operands.items[i], err));
    return RS_OK;
}

/* argv[0] is the command's name. */
static rs_status parse_arguments(invocation *call, const rs_usage *usage, int argc, char **argv,
                                 rs_error *err) {
    const char *title;
    rs_arguments arguments;
    rs_names operands = {0};
    RS_TRY(rs_arena_printf(&title, &call->arena, err, "reshard %s", usage->name));
    RS_TRY(rs_option_scan(&arguments, &usage->options, title, argc, argv, &call->arena, err));
    RS_TRY(rs_options_new(&call->options, err));
    RS_EACH (argument, arguments) {
        const rs_option *option = argument->option;
        if (!option)
            RS_PUSH(operands, argument->text, &call->arena, err);
        else if (rs_option_list_find(&usage->options, option->name)->values == call)
            RS_TRY(rs_option_store(call, option, argument->text, &call->arena, err));
        else
            RS_TRY(rs_options_set(call->options, option->name, argument->text, err));
    }
    return call->wants_help ? RS_OK : take_operands(call, operands, err);
}

/* ---- Running. ---- */

/* The more files can stay open, the fewer have to be synced and opened again. */
static void raise_file_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static rs_status call_library(rs_report **report, const invocation *call, rs_error *err) {
    const command *c = call->command;
    if (c->with_sources)
        return c->with_sources(report, call->operands.items, call->operands.count - 1,
                               call->paths[1], call->options, err);
    if (c->with_two_paths)
        return c->with_two_paths(report, call->paths[0], call->paths[1], call->options, err);
    return c->with_one_path(report, call->paths[0], call->options, err);
}

static rs_status run_command(invocation *call, rs_error *err) {
    const sharing *together = call->command->is_shared ? call->together : NULL;
    progress shown = {0};
    rs_report *report = NULL;
    raise_file_limit();
    catch_interrupts();
    rs_options_set_progress(call->options, show_progress, &shown);
    if (together)
        together->join(call->options);
    rs_status status = call_library(&report, call, err);
    if (together)
        status = together->agree(status, err);
    clear_progress(&shown);
    if (status != RS_OK)
        rs_report_free(report);
    RS_TRY(status);
    fputs(call->wants_json ? rs_report_json(report) : rs_report_text(report), stdout);
    call->has_findings = !rs_report_is_clean(report);
    rs_report_free(report);
    return RS_OK;
}

static rs_status dispatch(invocation *call, int argc, char **argv, rs_error *err) {
    if (argc < 2 || rs_same(argv[1], "--help") || rs_same(argv[1], "-h")) {
        rs_usage_help(&call->output, &call->program, NULL);
    } else if (rs_same(argv[1], "--version")) {
        rs_text_printf(&call->output, "reshard %s\n%s", rs_version(), RESHARD_BUILT_WITHOUT);
    } else if (rs_same(argv[1], "--generate")) {
        /* A name after the kind gives reshard-mpi its files without starting MPI. */
        call->program.name = argc > 3 ? argv[3] : call->program.name;
        return rs_usage_generate(&call->output, &call->program, argv[2], rs_version(), err);
    } else {
        RS_TRY(find_command(call, argv[1], err));
        const rs_usage *usage = &call->usages[call->command - commands];
        RS_TRY(parse_arguments(call, usage, argc - 1, argv + 1, err));
        if (!call->wants_help)
            return run_command(call, err);
        rs_usage_help(&call->output, &call->program, usage);
    }
    return rs_text_check(&call->output, err);
}

bool is_shared_command(const char *name) {
    for (size_t i = 0; i < RS_COUNT(commands); i++)
        if (rs_same(commands[i].name, name))
            return commands[i].is_shared;
    return false;
}

/* glibc reserves 64 MiB of address space for each thread's heap, which under `ulimit -v` would
 * leave none for the work. */
static void spare_address_space(void) {
#ifdef M_ARENA_MAX
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
        mallopt(M_ARENA_MAX, 1);
#endif
}

int run_command_line(int argc, char **argv, const sharing *together) {
    spare_address_space();
    invocation call = {.together = together, .output = {.arena = &call.arena}};
    rs_error err;
    describe_program(&call);
    rs_status status = dispatch(&call, argc, argv, &err);
    if (status == RS_OK)
        fputs(rs_text_string(&call.output), argc < 2 ? stderr : stdout);
    else
        print_error("%s", err.message);
    const char *folder = call.first_extra_folder;
    if (status == RS_EIO && folder && strstr(err.message, folder))
        print_error("'%s' was taken as another folder of %s; look for a stray word, or a flag "
                    "without its --",
                    folder, call.paths[0]);
    rs_options_free(call.options);
    rs_arena_free(&call.arena);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        print_error("cannot write the report to standard output");
        return EXIT_FAILED;
    }
    if (status != RS_OK || argc < 2)
        return EXIT_FAILED;
    return call.has_findings ? EXIT_FOUND : EXIT_CLEAN;
}
