#include "suggestion.h"

#include <string.h>

#define FAR ((size_t)-1)

/* How other programs begin the names of our commands and options. */
static const struct {
    const char *theirs;
    const char *ours;
} synonyms[] = {
    {"tensor", "tp"},      {"pipeline", "pp"},    {"virtual", "vpp"},    {"expert", "ep"},
    {"data", "dp"},        {"zero", "strategy"},  {"format", "to"},      {"overwrite", "force"},
    {"world", "sharding"}, {"ranks", "sharding"}, {"jobs", "threads"},   {"precision", "dtype"},
    {"info", "inspect"},   {"show", "inspect"},   {"check", "verify"},   {"compare", "diff"},
    {"merge", "convert"},  {"split", "convert"},  {"export", "convert"},
};

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

/* How many letters must be added, removed or changed. */
static size_t edits(const char *typed, const char *known) {
    size_t row[LONGEST_NAME];
    size_t length = strlen(known);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (size_t i = 0; typed[i]; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t changed = diagonal + (typed[i] != known[j - 1]);
            diagonal = row[j];
            row[j] = least(changed, least(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

/* A slip of the finger is closer than a synonym, a part of the name, or a longer name. */
static size_t distance(const char *typed, const char *known) {
    size_t tolerance = 1 + strlen(typed) / 4;
    size_t common = least(strlen(typed), strlen(known));
    size_t found = edits(typed, known);
    if (found <= tolerance)
        return found;
    for (size_t i = 0; i < sizeof synonyms / sizeof *synonyms; i++)
        if (strcmp(synonyms[i].ours, known) == 0 && strstr(typed, synonyms[i].theirs) == typed)
            return tolerance + 1;
    return common >= 2 && strncmp(typed, known, common) == 0 ? tolerance + 2 : FAR;
}

void consider(suggestion *s, const char *known) {
    size_t found = distance(s->typed, known);
    if (found < (s->best ? s->distance : FAR)) {
        s->best = known;
        s->distance = found;
    }
}
