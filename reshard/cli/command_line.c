/* Arguments in, a report out. */
#include "command_line.h"
#include "terminal.h"

#include "base/suggestion.h"

#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

enum {
    EXIT_CLEAN = 0,
    EXIT_FOUND = 1,
    EXIT_FAILED = 2
};

typedef struct command {
    const char *name;
    const char *operands;
    const char *summary;
    const char *example;
    rs_status (*with_one)(rs_report **, const char *, const rs_options *, rs_error *);
    rs_status (*with_two)(rs_report **, const char *, const char *, const rs_options *, rs_error *);
} command;

static const command commands[] = {
    {"convert", "SRC... DST", "Rewrite a checkpoint for another topology or format",
     "checkpoint-1000 out --tp 2 --pp 2 --sharding 4 --strategy v2", NULL, rs_convert},
    {"inspect", "CKPT...", "Say what a checkpoint holds, from its headers",
     "checkpoint-1000 --tensors", rs_inspect, NULL},
    {"verify", "CKPT...", "Read and check a whole checkpoint, and give its fingerprint",
     "checkpoint-1000", rs_verify, NULL},
    {"diff", "A B", "Compare two checkpoints bit for bit, whatever their formats and topologies",
     "checkpoint-1000 out", NULL, rs_diff},
    {"synth", "CONFIG DST", "Write a made-up training state for a model's config.json",
     "config.json trial --to paddle --sharding 8", NULL, rs_synth},
    {0},
};

typedef struct invocation {
    const command *command;
    const char *operands[2];
    int operand_count;
    const char *further; /* the first operand that became --also, or NULL */
    rs_options *options;
    bool wants_json;
    converter *convert;
} invocation;

/* ---- Help. ---- */

static void print_usage(FILE *stream) {
    fputs("reshard converts sharded training checkpoints, bit for bit.\n\n"
          "Usage: reshard COMMAND ARGUMENTS [OPTIONS]\n\n",
          stream);
    for (const command *c = commands; c->name; c++)
        fprintf(stream, "  %-8s %-11s %s\n", c->name, c->operands, c->summary);
    fprintf(
        stream,
        "\nExample:\n  reshard %s %s\n\n"
        "'reshard COMMAND --help' lists a command's options, and --version gives the version.\n"
        "Under mpirun or srun, reshard-mpi takes the same arguments and converts on many hosts.\n"
        "Exit status: 0; 1 if diff finds a difference or verify finds damage; 2 on failure.\n",
        commands[0].name, commands[0].example);
}

static void print_help(const command *c) {
    printf("%s.\n\nUsage: reshard %s %s [OPTIONS]\n\n", c->summary, c->name, c->operands);
    const rs_option_info *option;
    for (size_t i = 0; (option = rs_option_at(c->name, i)); i++) {
        char usage[RS_LONGEST_NAME];
        snprintf(usage, sizeof usage, "%s %s", option->name, option->value ? option->value : "");
        printf("  --%-29s %s\n", usage, option->help);
    }
    printf("  --%-29s %s\n", "json", "print the report as JSON");
    if (c->with_two == rs_convert)
        puts("\nWhatever is not given stays as in the source, where the target can express it.");
    printf("\nExample:\n  reshard %s %s\n", c->name, c->example);
}

/* ---- Arguments. Each step returns an exit status, or CONTINUE. ---- */

#define CONTINUE (-1)

static const rs_synonym synonyms[] = {
    {"tensor", "tp"},      {"pipeline", "pp"},    {"virtual", "vpp"},    {"expert", "ep"},
    {"data", "dp"},        {"zero", "strategy"},  {"format", "to"},      {"overwrite", "force"},
    {"world", "sharding"}, {"ranks", "sharding"}, {"jobs", "threads"},   {"precision", "dtype"},
    {"info", "inspect"},   {"show", "inspect"},   {"check", "verify"},   {"compare", "diff"},
    {"merge", "convert"},  {"split", "convert"},  {"export", "convert"}, {NULL, NULL},
};

static int find_command(invocation *call, const char *name) {
    rs_suggestion meant = {.typed = name, .synonyms = synonyms};
    for (call->command = commands; call->command->name; call->command++) {
        if (strcmp(call->command->name, name) == 0)
            return CONTINUE;
        rs_suggestion_consider(&meant, call->command->name);
    }
    rs_suggestion_consider(&meant, "--version");
    rs_suggestion_consider(&meant, "--help");
    if (meant.best)
        print_error("there is no command '%s'; did you mean '%s'?", name, meant.best);
    else
        print_error("there is no command '%s'; see 'reshard --help', or start with one, as in: "
                    "reshard %s %s",
                    name, commands[0].name, commands[0].example);
    return EXIT_FAILED;
}

static const rs_option_info *find_option(const command *c, const char *name) {
    rs_suggestion meant = {.typed = name, .synonyms = synonyms};
    const rs_option_info *option;
    rs_suggestion_consider(&meant, "json");
    rs_suggestion_consider(&meant, "help");
    for (size_t i = 0; (option = rs_option_at(c->name, i)); i++) {
        if (strcmp(option->name, name) == 0)
            return option;
        rs_suggestion_consider(&meant, option->name);
    }
    if (meant.best)
        print_error("%s has no option --%s; did you mean --%s?", c->name, name, meant.best);
    else
        print_error("%s has no option --%s; see 'reshard %s --help'", c->name, name, c->name);
    return NULL;
}

static int set_option(invocation *call, const char *name, const char *value) {
    rs_error err;
    if (rs_options_set(call->options, name, value, &err) == RS_OK)
        return CONTINUE;
    print_error("%s", err.message);
    return EXIT_FAILED;
}

/* Takes "--name", "--name=value" or "--name value", and moves *argument to the last word used. */
static int take_option(invocation *call, char ***argument) {
    char name[RS_LONGEST_NAME];
    const char *word = **argument + strspn(**argument, "-");
    const char *equals = strchr(word, '=');
    const char *value = equals ? equals + 1 : NULL;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
    if (strcmp(word, "help") == 0 || strcmp(word, "h") == 0) {
        print_help(call->command);
        return EXIT_CLEAN;
    }
    if (strcmp(name, "json") == 0) {
        call->wants_json = true;
        if (value)
            print_error("--json takes no value");
        return value ? EXIT_FAILED : CONTINUE;
    }
    const rs_option_info *option = find_option(call->command, name);
    if (!option)
        return EXIT_FAILED;
    const char *next = (*argument)[1];
    if (option->value && !value && next && strncmp(next, "--", 2) != 0)
        value = *++*argument;
    return set_option(call, name, value);
}

/* Where a command takes several folders, all but the first count as --also. */
static int take_operand(invocation *call, const char *operand) {
    int wanted = call->command->with_two ? 2 : 1;
    if (call->operand_count < wanted || !strstr(call->command->operands, "...")) {
        call->operands[call->operand_count++ > 0] = operand;
        return CONTINUE;
    }
    const char *further = wanted == 2 ? call->operands[1] : operand;
    call->further = call->further ? call->further : further;
    call->operands[1] = operand;
    return set_option(call, "also", further);
}

static int parse_arguments(invocation *call, char **argument) {
    const command *c = call->command;
    int wanted = c->with_two ? 2 : 1;
    bool takes_options = true;
    int status = CONTINUE;
    for (; *argument && status == CONTINUE; argument++) {
        if (takes_options && strcmp(*argument, "--") == 0)
            takes_options = false;
        else if (takes_options && (*argument)[0] == '-')
            status = take_option(call, &argument);
        else
            status = take_operand(call, *argument);
    }
    if (status != CONTINUE || call->operand_count == wanted)
        return status;
    print_error("%s takes %s, as in: reshard %s %s", c->name, c->operands, c->name, c->example);
    return EXIT_FAILED;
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

static int run(const invocation *call) {
    const command *c = call->command;
    progress shown = {0};
    rs_report *report;
    rs_error err;
    raise_file_limit();
    catch_interrupts();
    rs_options_set_progress(call->options, show_progress, &shown);
    converter *with_two = c->with_two == rs_convert ? call->convert : c->with_two;
    rs_status status =
        with_two ? with_two(&report, call->operands[0], call->operands[1], call->options, &err)
                 : c->with_one(&report, call->operands[0], call->options, &err);
    clear_progress(&shown);
    if (status != RS_OK) {
        print_error("%s", err.message);
        if (call->further && status == RS_EIO && strstr(err.message, call->further))
            print_error("'%s' was taken as another folder of %s; look for a stray word, or a flag "
                        "without its --",
                        call->further, call->operands[0]);
        return EXIT_FAILED;
    }
    fputs(call->wants_json ? rs_report_json(report) : rs_report_text(report), stdout);
    bool is_clean = rs_report_is_clean(report);
    rs_report_free(report);
    return is_clean ? EXIT_CLEAN : EXIT_FOUND;
}

/* `name` may be NULL. */
static int help(const char *name) {
    invocation call = {0};
    if (!name)
        print_usage(stdout);
    else if (find_command(&call, name) == CONTINUE)
        print_help(call.command);
    else
        return EXIT_FAILED;
    return EXIT_CLEAN;
}

static int dispatch(int argc, char **argv, converter *convert) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_FAILED;
    }
    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help"))
        return help(argv[2]);
    if (strcmp(argv[1], "--version") == 0) {
        printf("reshard %s\n%s", rs_version(), RESHARD_BUILT_WITHOUT);
        return EXIT_CLEAN;
    }
    invocation call = {.convert = convert};
    rs_error err;
    int status = find_command(&call, argv[1]);
    if (status == CONTINUE && rs_options_new(&call.options, &err) != RS_OK) {
        print_error("%s", err.message);
        return EXIT_FAILED;
    }
    if (status == CONTINUE)
        status = parse_arguments(&call, argv + 2);
    if (status == CONTINUE)
        status = run(&call);
    rs_options_free(call.options);
    return status;
}

int run_command_line(int argc, char **argv, converter *convert) {
    int status = dispatch(argc, argv, convert);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    print_error("cannot write the report to standard output");
    return EXIT_FAILED;
}
