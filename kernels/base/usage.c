#include "base/usage.h"

enum {
    HELP_COLUMN = 34,
    LINE_WIDTH = 100
};

/* ---- What all forms share. ---- */

/* For each ASCII character, what stands for it in an output format; NULL for itself. */
typedef const char *const escape_table[128];

static escape_table roff_escapes = {['\\'] = "\\e", ['-'] = "\\-", ['\''] = "\\(aq"};
static escape_table markdown_escapes = {['<'] = "\\<"};
static escape_table zsh_escapes = {['\''] = "'\\''", ['['] = "(", [']'] = ")"};

static void append_escaped(rs_text *text, const char *string, escape_table escapes) {
    for (; *string; string++) {
        const char *escape = (unsigned char)*string < 128 ? escapes[(unsigned char)*string] : NULL;
        rs_text_append(text, escape ? escape : string, escape ? strlen(escape) : 1);
    }
}

static void append_replacing(rs_text *text, const char *string, char from, const char *to) {
    for (; *string; string++)
        rs_text_append(text, *string == from ? to : string, *string == from ? strlen(to) : 1);
}

/* A string that lives in the text's arena. If memory runs out, the text records that. */
static const char *finish(rs_text *text, const rs_text *part) {
    text->failed |= part->failed;
    return rs_text_string(part);
}

/* Only a switch that is on by default shows its --no- form. */
static bool shows_negation(const rs_option *option) {
    return option->is_negatable && rs_same(option->default_value, "true");
}

/* "--tp N" */
static const char *flag_of(rs_text *text, const rs_option *option) {
    rs_text flag = {.arena = text->arena};
    rs_text_printf(&flag, "--%s%s", shows_negation(option) ? "[no-]" : "", option->name);
    if (option->value)
        rs_text_printf(&flag, " %s", option->value);
    return finish(text, &flag);
}

/* The help with the option's choices, its default and its star. */
static const char *meaning_of(rs_text *text, const rs_usage *usage, const rs_option *option) {
    rs_text meaning = {.arena = text->arena};
    rs_text_printf(&meaning, "%s%s", option->help, option->words ? ": one of " : "");
    if (option->words)
        append_replacing(&meaning, option->words, '|', ", ");
    if (option->default_value)
        rs_text_printf(&meaning, " (default: %s)",
                       shows_negation(option) ? "on" : option->default_value);
    if (option->flags & usage->starred)
        rs_text_printf(&meaning, " *");
    return finish(text, &meaning);
}

/* "reshard convert" and then `rest`. `usage` is the program or one of its commands. */
static const char *invocation_of(rs_text *text, const rs_usage *program, const rs_usage *usage,
                                 const char *rest) {
    rs_text line = {.arena = text->arena};
    if (usage != program)
        rs_text_printf(&line, "%s ", program->name);
    rs_text_printf(&line, "%s %s", usage->name, rest);
    return finish(text, &line);
}

static bool starts_section(const rs_option_list *list, const rs_option_entry *entry) {
    return entry == list->items || !rs_same(entry[-1].section, entry->section);
}

/* Adds the entries of `from` whose names the list does not have yet. */
static void add_distinct(rs_option_list *list, const rs_option_list *from) {
    RS_EACH_OPTION (entry, from)
        if (!rs_option_list_find(list, entry->option->name))
            rs_option_list_insert(list, *entry);
}

/* ---- --help. ---- */

/* Appends `words` to a line that has `indent` characters, and ends the last line. */
static void append_wrapped(rs_text *text, const char *words, size_t indent) {
    for (const char *at = words; *at; at += *at == ' ') {
        size_t length = rs_first_line(at, " ", LINE_WIDTH - indent, false);
        if (at != words)
            rs_text_printf(text, "\n%*s", (int)indent, "");
        rs_text_append(text, at, length);
        at += length;
    }
    rs_text_printf(text, "\n");
}

void rs_usage_help(rs_text *text, const rs_usage *program, const rs_usage *command) {
    const rs_usage *usage = command ? command : program;
    rs_text_printf(text, "%s.\n\nUsage: %s [OPTIONS]\n\n", usage->summary,
                   invocation_of(text, program, usage, usage->operands));
    for (size_t i = 0; i < usage->command_count; i++)
        rs_text_printf(text, "  %-8s %-11s %s\n%s", usage->commands[i].name,
                       usage->commands[i].operands, usage->commands[i].summary,
                       i + 1 == usage->command_count ? "\n" : "");
    if (usage->description) {
        append_wrapped(text, usage->description, 0);
        rs_text_printf(text, "\n");
    }
    rs_option_list options = {0};
    add_distinct(&options, &usage->options);
    RS_EACH_OPTION (entry, &options) {
        if (starts_section(&options, entry))
            rs_text_printf(text, "%s%s:\n", entry == options.items ? "" : "\n", entry->section);
        rs_text_printf(text, "  %-*s ", HELP_COLUMN - 3, flag_of(text, entry->option));
        append_wrapped(text, meaning_of(text, usage, entry->option), HELP_COLUMN);
        if (entry->option->keys) {
            rs_text keys = {.arena = text->arena};
            rs_text_printf(&keys, "[%s]", entry->option->keys);
            rs_text_printf(text, "%*s", HELP_COLUMN, "");
            append_wrapped(text, finish(text, &keys), HELP_COLUMN);
        }
    }
    rs_text_printf(text, "%sExample:\n  %s\n", options.count ? "\n" : "",
                   invocation_of(text, program, usage, usage->example));
}

/* ---- The man page. ---- */

static void append_roff(rs_text *text, const char *before, const char *string, const char *after) {
    rs_text_printf(text, "%s", before);
    append_escaped(text, string, roff_escapes);
    rs_text_printf(text, "%s", after);
}

static void print_man_section(rs_text *text, const rs_usage *program, const rs_usage *usage) {
    append_roff(text, "\\fB", invocation_of(text, program, usage, usage->operands),
                "\\fR [OPTIONS]\n");
    append_roff(text, ".PP\n\\&", usage->summary, ".\n");
    if (usage->description)
        append_roff(text, "\\&", usage->description, "\n");
    append_roff(text, ".PP\nExample:\n.nf\n  ", invocation_of(text, program, usage, usage->example),
                "\n.fi\n");
    rs_option_list options = {0};
    add_distinct(&options, &usage->options);
    RS_EACH_OPTION (entry, &options) {
        if (starts_section(&options, entry))
            append_roff(text, ".SS ", entry->section, "\n");
        append_roff(text,
                    shows_negation(entry->option) ? ".TP\n\\fB\\-\\-[no\\-]" : ".TP\n\\fB\\-\\-",
                    entry->option->name, "\\fR");
        if (entry->option->value)
            append_roff(text, " \\fI", entry->option->value, "\\fR");
        append_roff(text, "\n\\&", meaning_of(text, usage, entry->option), "\n");
        if (entry->option->keys)
            append_roff(text, ".br\n[", entry->option->keys, "]\n");
    }
}

static void print_man(rs_text *text, const rs_usage *program, const char *version) {
    rs_text_printf(text, ".TH %s 1 \"\" \"reshard %s\"\n", program->name, version);
    append_roff(text, ".SH NAME\n", program->name, " \\- ");
    append_roff(text, "", program->summary, "\n.SH DESCRIPTION\n");
    print_man_section(text, program, program);
    for (size_t i = 0; i < program->command_count; i++) {
        append_roff(text, ".SH ", program->commands[i].name, "\n");
        print_man_section(text, program, &program->commands[i]);
    }
    rs_text_printf(text, ".SH \"SEE ALSO\"\nThe manual, in share/doc/reshard.\n");
}

/* ---- The reference in Markdown. ---- */

/* "convert, synth": the commands that take an option. Empty for a program without commands. */
static const char *commands_of(rs_text *text, const rs_usage *program, const rs_option *option) {
    rs_text names = {.arena = text->arena};
    const char *separator = "";
    for (size_t i = 0; i < program->command_count; i++) {
        if (rs_option_list_find(&program->commands[i].options, option->name)) {
            rs_text_printf(&names, "%s%s", separator, program->commands[i].name);
            separator = ", ";
        }
    }
    return finish(text, &names);
}

/* An option's line names its commands only if they are not `usual`, those of its section. */
static void print_markdown_option(rs_text *text, const rs_usage *program, const rs_option *option,
                                  const char *usual) {
    rs_text_printf(text, "- `%s`: ", flag_of(text, option));
    append_escaped(text, meaning_of(text, program, option), markdown_escapes);
    const char *commands = commands_of(text, program, option);
    if (!rs_same(commands, usual))
        rs_text_printf(text, " [%s]", commands);
    if (option->keys) {
        rs_text_printf(text, " [`");
        append_replacing(text, option->keys, ' ', "`, `");
        rs_text_printf(text, "`]");
    }
    rs_text_printf(text, "\n");
}

/* An option that several commands take is listed once. */
static void print_markdown(rs_text *text, const rs_usage *program) {
    rs_text_printf(text,
                   "# Options of %s\n\n"
                   "<!-- Made from the option tables by `%s --generate markdown`. -->\n\n```\n",
                   program->name, program->name);
    rs_option_list options = {0};
    size_t count = program->commands ? program->command_count : 1;
    for (size_t i = 0; i < count; i++) {
        const rs_usage *usage = program->commands ? &program->commands[i] : program;
        rs_text_printf(text, "%s [OPTIONS]\n",
                       invocation_of(text, program, usage, usage->operands));
        add_distinct(&options, &usage->options);
    }
    rs_text_printf(text, "```\n\n");
    append_wrapped(text, program->description ? program->description : program->summary, 0);
    const char *usual = "";
    RS_EACH_OPTION (entry, &options) {
        if (starts_section(&options, entry)) {
            rs_text_printf(text, "\n## %s\n\n", entry->section);
            usual = commands_of(text, program, entry->option);
            if (*usual)
                rs_text_printf(text, "For %s, or the commands in brackets:\n\n", usual);
        }
        print_markdown_option(text, program, entry->option, usual);
    }
}

/* ---- Shell completion. ---- */

typedef void branch_printer(rs_text *text, const rs_option_list *options);

/* The branches of a `case` on the first argument: one for each command, or one for any word. */
static void print_branches(rs_text *text, const rs_usage *program, branch_printer *print) {
    size_t count = program->commands ? program->command_count : 1;
    for (size_t i = 0; i < count; i++) {
        const rs_usage *usage = program->commands ? &program->commands[i] : program;
        rs_option_list options = {0};
        add_distinct(&options, &usage->options);
        rs_text_printf(text, "    %s)\n", program->commands ? usage->name : "*");
        print(text, &options);
        rs_text_printf(text, "        ;;\n");
    }
}

/* Bash gives the current word in $2, and the one before it in $3. With no words to offer, it
 * completes paths. */
static void print_bash_branch(rs_text *text, const rs_option_list *options) {
    rs_text_printf(text, "        case $3 in\n");
    RS_EACH_OPTION (entry, options) {
        const char *words = rs_option_words(entry->option);
        if (!entry->option->value)
            continue;
        rs_text_printf(text, "        --%s) words='", entry->option->name);
        append_replacing(text, words ? words : "", '|', " ");
        rs_text_printf(text, "' ;;\n");
    }
    rs_text_printf(text, "        *) [[ $2 != -* ]] || words='");
    RS_EACH_OPTION (entry, options) {
        rs_text_printf(text, " --%s", entry->option->name);
        if (shows_negation(entry->option))
            rs_text_printf(text, " --no-%s", entry->option->name);
    }
    rs_text_printf(text, "' ;;\n        esac\n");
}

static void print_bash(rs_text *text, const rs_usage *program) {
    rs_text name = {.arena = text->arena};
    append_replacing(&name, program->name, '-', "_");
    const char *function = finish(text, &name);
    rs_text_printf(text, "_%s() {\n    local words=\n    ((COMP_CWORD > 1)) || words='", function);
    for (size_t i = 0; i < program->command_count; i++)
        rs_text_printf(text, " %s", program->commands[i].name);
    rs_text_printf(text, "'\n    [[ $words ]] || case ${COMP_WORDS[1]} in\n");
    print_branches(text, program, print_bash_branch);
    rs_text_printf(text,
                   "    esac\n    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$2\")\n}\n"
                   "complete -o default -F _%s %s\n",
                   function, program->name);
}

/* "name[description]", inside single quotes that the caller opens and closes. */
static void append_zsh_item(rs_text *text, const char *name, const char *description) {
    rs_text_printf(text, "%s[", name);
    append_escaped(text, description, zsh_escapes);
    rs_text_printf(text, "]");
}

static void print_zsh_branch(rs_text *text, const rs_option_list *options) {
    rs_text_printf(text, "        _arguments \\\n");
    RS_EACH_OPTION (entry, options) {
        const rs_option *option = entry->option;
        rs_text_printf(text, "            '*--");
        append_zsh_item(text, option->name, option->help);
        if (rs_option_words(option)) {
            rs_text_printf(text, ":value:(");
            append_replacing(text, rs_option_words(option), '|', " ");
            rs_text_printf(text, ")");
        } else if (option->value) {
            rs_text_printf(text, ":value:_files");
        }
        rs_text_printf(text, "' \\\n");
        if (shows_negation(option))
            rs_text_printf(text, "            '*--no-%s[the opposite of --%s]' \\\n", option->name,
                           option->name);
    }
    rs_text_printf(text, "            '*:path:_files'\n");
}

static void print_zsh(rs_text *text, const rs_usage *program) {
    rs_text_printf(text, "#compdef %s\n", program->name);
    if (program->commands) {
        rs_text_printf(text, "((CURRENT > 2)) || { _values command");
        for (size_t i = 0; i < program->command_count; i++) {
            rs_text_printf(text, " '");
            append_zsh_item(text, program->commands[i].name, program->commands[i].summary);
            rs_text_printf(text, "'");
        }
        rs_text_printf(text, "; return; }\n");
    }
    rs_text_printf(text, "case $words[2] in\n");
    print_branches(text, program, print_zsh_branch);
    rs_text_printf(text, "esac\n");
}

rs_status rs_usage_generate(rs_text *text, const rs_usage *program, const char *kind,
                            const char *version, rs_error *err) {
    if (rs_same(kind, "man"))
        print_man(text, program, version);
    else if (rs_same(kind, "markdown"))
        print_markdown(text, program);
    else if (rs_same(kind, "bash"))
        print_bash(text, program);
    else if (rs_same(kind, "zsh"))
        print_zsh(text, program);
    else
        return rs_fail(err, RS_EUSAGE, "--generate takes one of man, markdown, bash, zsh");
    return rs_text_check(text, err);
}
