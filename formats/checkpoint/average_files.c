/* The files beside the weights of a mean's sources, of which it can have only one version. */
#include "averaging.h"

#include "checkpoint/attachments.h"
#include "checkpoint/losses.h"
#include "checkpoint/source.h"
#include "checkpoint/vocabulary.h"
#include "tensor/derived.h"

#define OTHER_TOKENIZERS "other-tokenizers"
#define MOST_NAMED 4
/* Tools copy these as they are, but write those in JSON in several ways. */
#define PLAIN_VOCABULARIES                                                                         \
    "*.model *.model.v[0-9]* *.spm *.tiktoken vocab*.txt dict.txt tekken.json"

/* Two versions of one file. */
typedef struct versions {
    const char *name;
    const rs_metadata *sources[2];
    rs_file *files[2];
} versions;

/* An embedding's row means its token, so rows of different tokens have no mean. A token that only
 * one source has takes a row that the other does not use. */
static rs_status compare_vocabularies(rs_metadata *mean, const versions *pair, rs_arena *scratch,
                                      rs_error *err) {
    rs_extra_state loss = {.name = OTHER_TOKENIZERS, .is_of_model = true};
    rs_names tokens[2] = {{0}, {0}};
    bool is_read = rs_matches_any(RS_JSON_VOCABULARIES, pair->name, 0);
    for (size_t i = 0; is_read && i < 2; i++)
        RS_TRY(rs_vocabulary_read(&tokens[i], &is_read, pair->files[i], scratch, err));
    if (!is_read)
        return rs_metadata_declare(mean, loss, err, "the %s of %s, which is not that of %s",
                                   pair->name, pair->sources[1]->path, pair->sources[0]->path);
    for (size_t id = 0; id < rs_min(tokens[0].count, tokens[1].count); id++)
        if (tokens[0].items[id] && tokens[1].items[id] &&
            !rs_same(tokens[0].items[id], tokens[1].items[id]))
            return rs_metadata_declare(
                mean, loss, err, "the %s of %s, whose token %zu is '%.60s' where %s has '%.60s'",
                pair->name, pair->sources[1]->path, id, tokens[1].items[id], pair->sources[0]->path,
                tokens[0].items[id]);
    return RS_OK;
}

/* Whether all sources have the file of that name, with the same bytes. */
static rs_status compare_file(bool *is_shared, rs_metadata *mean, const rs_checkpoints *sources,
                              const char *name, rs_error *err) {
    bool is_vocabulary = rs_matches_any(RS_JSON_VOCABULARIES " " PLAIN_VOCABULARIES, name, 0);
    versions pair = {.name = name};
    *is_shared = true;
    RS_EACH (source, *sources) {
        const rs_attachment *own = rs_metadata_attachment(*source, name);
        size_t place = pair.files[0] != NULL;
        bool is_same = own != NULL;
        if (own) {
            pair.sources[place] = *source;
            pair.files[place] = own->file;
        }
        if (own && place == 1)
            RS_TRY(rs_files_equal(&is_same, pair.files[0], pair.files[1], err));
        if (own && !is_same && is_vocabulary && !rs_metadata_state(mean, OTHER_TOKENIZERS))
            RS_TRY_IN_SCRATCH(scratch, compare_vocabularies(mean, &pair, &scratch, err));
        *is_shared &= is_same;
    }
    return RS_OK;
}

/* Such tensors are not averaged, and no one source's would fit the mean. */
static rs_status leave_out_weights(rs_metadata *mean, const char *name, rs_error *err) {
    __typeof__(mean->attachments) kept = {0};
    RS_EACH (attachment, mean->attachments)
        if (!rs_same(attachment->name, name))
            RS_PUSH(kept, *attachment, mean->arena, err);
    mean->attachments = kept;
    return rs_metadata_declare(
        mean, (rs_extra_state){.name = RS_STATE_OTHER_WEIGHTS, .is_of_model = true}, err,
        "the tensors in %s, which differ between the sources and cannot be averaged", name);
}

rs_status rs_average_check_files(rs_metadata *mean, const rs_checkpoints *sources, rs_notes *notes,
                                 rs_arena *scratch, rs_error *err) {
    bool is_job = rs_metadata_was_trained(mean); /* whose unknown files are not exported */
    rs_text others = {.arena = scratch};
    size_t count = 0;
    rs_map seen = {0};
    RS_EACH (source, *sources) {
        RS_EACH (file, (*source)->attachments) {
            bool has_weights = rs_attachment_has_weights(file);
            bool is_wanted = file->belonging == RS_OF_MODEL ||
                             (file->belonging == RS_OF_USER && (has_weights || !is_job));
            bool is_shared;
            if (!is_wanted || file->state || rs_map_get(&seen, file->name) != RS_NONE)
                continue;
            RS_TRY(rs_map_put(&seen, file->name, 0, scratch, err));
            RS_TRY(compare_file(&is_shared, mean, sources, file->name, err));
            if (!is_shared && has_weights)
                RS_TRY(leave_out_weights(mean, file->name, err));
            else if (!is_shared && count++ < MOST_NAMED)
                rs_text_printf(&others, "%s%s", count > 1 ? ", " : "", file->name);
        }
    }
    if (count > MOST_NAMED)
        rs_text_printf(&others, " and %zu more", count - MOST_NAMED);
    RS_TRY(rs_text_check(&others, err));
    if (count == 0)
        return RS_OK;
    return rs_note(notes, err, "the mean has only the files of %s, though the sources differ in %s",
                   sources->items[0]->path, others.bytes);
}
