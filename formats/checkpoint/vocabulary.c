#include "checkpoint/vocabulary.h"

#include <stdlib.h>

#define MOST_TOKENS (1 << 24)

static rs_status put_token(rs_names *tokens, int64_t id, const char *token, rs_arena *arena,
                           rs_error *err) {
    if (!token || id < 0 || id >= MOST_TOKENS)
        return RS_OK;
    while (tokens->count <= (size_t)id)
        RS_PUSH(*tokens, NULL, arena, err);
    return rs_arena_printf(&tokens->items[id], arena, err, "%s", token);
}

/* A vocabulary maps tokens to ids, or for Unigram lists [token, score]. */
static rs_status put_tokens(rs_names *out, const json_object *root, rs_arena *arena,
                            rs_error *err) {
    const json_object *vocabulary = rs_json_get(rs_json_get(root, "model"), "vocab");
    const json_object *added = rs_json_get(root, "added_tokens");
    int64_t id;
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

/* Only the tokens outlive `tree`, which takes over 100 MB for a large tokenizer. */
static rs_status read_file(rs_names *out, rs_file *file, rs_arena *arena, rs_arena *tree,
                           rs_error *err) {
    const char *text;
    json_object *root;
    RS_TRY(rs_file_read_all(&text, file, tree, err));
    /* Some vocabularies have a NUL, which the parser refuses. It becomes the symbol for one. */
    for (char *at = (char *)text; (at = strstr(at, "\\u0000"));)
        at[2] = '2', at[3] = '4';
    RS_TRY(rs_json_parse(&root, text, file->size, tree, err));
    if (!rs_ends_with(file->path, "tokenizer_config.json"))
        return put_tokens(out, root, arena, err);
    RS_JSON_EACH (member, rs_json_get(root, "added_tokens_decoder"))
        RS_TRY(put_token(out, strtoll(member.key, NULL, 10),
                         rs_json_string(rs_json_get(member.value, "content")), arena, err));
    return RS_OK;
}

rs_status rs_vocabulary_read(rs_names *tokens, bool *is_read, rs_file *file, rs_arena *arena,
                             rs_error *err) {
    rs_arena tree = {0};
    rs_status status = read_file(tokens, file, arena, &tree, err);
    rs_arena_free(&tree);
    *is_read = status == RS_OK;
    return status == RS_EIO || status == RS_ENOMEM ? status : RS_OK;
}
