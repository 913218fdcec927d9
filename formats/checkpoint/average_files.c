/* The files beside the weights of a mean's sources, of which it can have only one version. */
#include "averaging.h"

#include "checkpoint/attachments.h"
#include "checkpoint/losses.h"
#include "checkpoint/source.h"
#include "tensor/derived.h"

#define OTHER_TOKENIZERS "other-tokenizers"
#define MOST_NAMED 4
#define MOST_TOKENS (1 << 24)
/* Tools write the first kind in several ways, and copy the second as it is. */
#define JSON_VOCABULARIES "tokenizer.json *vocab*.json added_tokens.json"
#define PLAIN_VOCABULARIES                                                                         \
    "*.model *.model.v[0-9]* *.spm *.tiktoken vocab*.txt dict.txt tekken.json"

/* `tokens` is indexed by id, and has NULL for an id without a token. */
static rs_status put_token(rs_names *tokens, int64_t id, const char *token, rs_arena *arena,
                           rs_error *err) {
    if (!token || id < 0 || id >= MOST_TOKENS)
        return RS_OK;
    while (tokens->count <= (size_t)id)
        RS_PUSH(*tokens, NULL, arena, err);
    return rs_arena_printf(&tokens->items[id], arena, err, "%s", token);
}

/* A vocabulary maps tokens to ids, or for Unigram lists [token, score]. Only the tokens outlive
 * `scratch`, since a large tokenizer's tree takes over 100 MB. */
static rs_status read_tokens(rs_names *out, rs_file *file, rs_arena *arena, rs_arena *scratch,
                             rs_error *err) {
    json_object *root;
    int64_t id;
    RS_TRY(rs_json_load(&root, file, scratch, err));
    const json_object *vocabulary = rs_json_get(rs_json_get(root, "model"), "vocab");
    const json_object *added = rs_json_get(root, "added_tokens");
    RS_JSON_EACH (member, vocabulary ? vocabulary : root)
        if (json_object_is_type(member.value, json_type_int) && rs_json_integer(&id, member.value))
            RS_TRY(put_token(out, id, member.key, arena, err));
    for (size_t i = 0; i < rs_json_length(vocabulary); i++)
        RS_TRY(put_token(out, (int64_t)i, rs_json_string(rs_json_at(rs_json_at(vocabulary, i), 0)),
                         arena, err));
    for (size_t i = 0; i < rs_json_length(added); i++)
        if (rs_json_integer(&id, rs_json_get(rs_json_at(added, i), "id")))
            RS_TRY(put_token(out, id, rs_json_string(rs_json_get(rs_json_at(added, i), "content")),
                             arena, err));
    return RS_OK;
}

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
    bool is_read = rs_matches_any(JSON_VOCABULARIES, pair->name, 0);
    for (size_t i = 0; is_read && i < 2; i++) {
        rs_arena tree = {0};
        rs_status status = read_tokens(&tokens[i], pair->files[i], scratch, &tree, err);
        rs_arena_free(&tree);
        if (status == RS_EIO || status == RS_ENOMEM)
            return status;
        is_read = status == RS_OK;
    }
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
    bool is_vocabulary = rs_matches_any(JSON_VOCABULARIES " " PLAIN_VOCABULARIES, name, 0);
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
