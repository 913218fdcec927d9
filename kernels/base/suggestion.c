#include "base/suggestion.h"

#include "base/size.h"
#include "base/text.h"

#define FAR ((size_t)-1)

/* How many letters must be added, removed or changed. */
static size_t edits(const char *typed, const char *known) {
    size_t row[RS_LONGEST_NAME];
    size_t length = strlen(known);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (size_t i = 0; typed[i]; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t changed = diagonal + (typed[i] != known[j - 1]);
            diagonal = row[j];
            row[j] = rs_min(changed, rs_min(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

/* A typing error is closer than a name that only begins in the same way. */
static size_t distance(const char *typed, const char *known) {
    size_t tolerance = 1 + strlen(typed) / 4;
    size_t common = rs_min(strlen(typed), strlen(known));
    size_t found = edits(typed, known);
    if (found <= tolerance)
        return found;
    return common >= 2 && strncmp(typed, known, common) == 0 ? tolerance + 1 : FAR;
}

void rs_suggestion_consider(rs_suggestion *s, const char *known) {
    size_t found = distance(s->typed, known);
    if (found < (s->best ? s->distance : FAR)) {
        s->best = known;
        s->distance = found;
    }
}
