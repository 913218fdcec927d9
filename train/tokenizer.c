#include "tokenizer.h"

#include "base/text.h"
#include "store/folder.h"

#include <fnmatch.h>
#include <unistd.h>

/* A vocabulary beyond this is not one of bytes and a few special tokens. */
#define MAX_BYTE_VOCABULARY 1024

/* ---- Files. ---- */

static const char *const vocabularies[] = {
    "tokenizer.json", "tokenizer.model", "sentencepiece.bpe.model",
    "spiece.model",   "vocab.json",      "vocab.txt",
    "tekken.json",    "qwen.tiktoken"};

bool rs_is_tokenizer_file(const char *name) {
    static const char others[] =
        "tokenizer_config.json tokenization_*.py merges.txt *.tiktoken special_tokens_map.json "
        "added_tokens.json chat_template.jinja chat_template.json";
    for (size_t i = 0; i < RS_COUNT(vocabularies); i++)
        if (rs_same(name, vocabularies[i]))
            return true;
    return rs_matches_any(others, name, FNM_PERIOD);
}

/* Sets `*found` to the folder if that has the file, unless it is set already. */
static rs_status find_file(const char **found, const char *folder, const char *name, rs_disk *disk,
                           rs_arena *arena, rs_error *err) {
    const char *path;
    struct stat status;
    if (*found)
        return RS_OK;
    RS_TRY(rs_path_join(&path, folder, name, arena, err));
    RS_TRY(rs_path_status(&status, disk, path, true, err));
    if (status.st_mode != 0)
        *found = folder;
    return RS_OK;
}

rs_status rs_tokenizer_find(rs_tokenizer *tokenizer, const char *path, rs_disk *disk,
                            rs_arena *arena, rs_error *err) {
    rs_path_kind kind = RS_PATH_ABSENT;
    if (path)
        RS_TRY(rs_path_kind_of(&kind, disk, path, err));
    const char *folder = kind == RS_PATH_FOLDER ? path : NULL;
    if (kind == RS_PATH_FILE) {
        const char *parent;
        RS_TRY(rs_path_parent(&parent, path, arena, err));
        if (rs_ends_with(path, "config.json"))
            folder = parent;
        else if (!rs_ends_with(path, ".json"))
            RS_TRY(find_file(&folder, parent, "config.json", disk, arena, err));
    }
    if (!folder)
        return RS_OK;
    for (size_t i = 0; i < RS_COUNT(vocabularies); i++)
        RS_TRY(find_file(&tokenizer->folder, folder, vocabularies[i], disk, arena, err));
    return find_file(&tokenizer->config_folder, folder, "tokenizer_config.json", disk, arena, err);
}

rs_status rs_tokenizer_init(rs_tokenizer *out, const char *name, rs_disk *disk, rs_arena *arena,
                            rs_error *err) {
    *out = (rs_tokenizer){0};
    RS_TRY(rs_tokenizer_find(out, name, disk, arena, err));
    out->is_named_folder = out->folder != NULL;
    out->name = out->folder ? out->folder : name;
    return RS_OK;
}

/* ---- Refusing text. ---- */

/* A tokenizer.json is used as it is: transformers rebuilds some, and then splits text otherwise. */
static rs_status put_command(rs_text *text, const rs_data *data, const char *folder,
                             const char *tokens, rs_error *err) {
    const char *file;
    RS_TRY(rs_arena_printf(&file, text->arena, err, "%s/tokenizer.json", folder));
    bool has_file = access(file, F_OK) == 0;
    const char *const arguments[] = {has_file ? file : folder, data->path, tokens};
    rs_text_printf(
        text,
        "python3 -c 'import sys, numpy, %s; m, i, o = sys.argv[1:]; "
        "s = open(i, encoding=\"utf-8-sig\").read(); %snumpy.array(%s, \"<u%d\").tofile(o)'",
        has_file ? "tokenizers" : "transformers",
        has_file ? "t = tokenizers.Tokenizer.from_file(m); t.no_truncation(); "
                 : "t = transformers.AutoTokenizer.from_pretrained(m); ",
        has_file ? "t.encode(s).ids" : "t(s).input_ids", data->vocabulary > 65536 ? 4 : 2);
    for (size_t i = 0; i < RS_COUNT(arguments); i++) {
        rs_text_printf(text, " ");
        rs_text_shell_word(text, arguments[i]);
    }
    return rs_text_check(text, err);
}

rs_status rs_tokenizer_check_data(const rs_tokenizer *tokenizer, const rs_data *data,
                                  bool may_know_words, rs_arena *arena, rs_error *err) {
    const char *folder = tokenizer->name ? tokenizer->name : tokenizer->folder;
    bool has_words =
        (tokenizer->config_folder || may_know_words) && data->vocabulary > MAX_BYTE_VOCABULARY;
    if (!rs_data_is_text(data) || !(folder || has_words))
        return RS_OK;
    rs_text command = {.arena = arena};
    const char *tokens;
    RS_TRY(rs_arena_printf(&tokens, arena, err, "%s.bin", data->path));
    RS_TRY(put_command(&command, data, folder ? folder : "TOKENIZER", tokens, err));
    return rs_fail(err, RS_EUSAGE,
                   "%s is text, which would be read as a byte to a token, but the model %s. Give "
                   "--bytes to read bytes, or --data %s after this command: %s",
                   data->path, folder ? "has a tokenizer" : "was trained with a tokenizer", tokens,
                   command.bytes);
}
