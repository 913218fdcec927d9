#include "base/text.h"

#include "base/size.h"

#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>

/* Room for `size` more bytes and the NUL, or NULL. */
static char *extend(rs_text *text, size_t size) {
    char *bytes = NULL;
    if (!text->failed && size < SIZE_MAX - text->size)
        bytes = rs_arena_grow(text->arena, text->bytes, &text->capacity, text->size + size + 1, 1);
    if (!bytes) {
        text->failed = true;
        return NULL;
    }
    text->bytes = bytes;
    text->size += size;
    bytes[text->size] = '\0';
    return bytes + text->size - size;
}

void rs_text_append(rs_text *text, const void *bytes, size_t size) {
    char *end = extend(text, size);
    if (end && size)
        memcpy(end, bytes, size);
}

void rs_text_printf(rs_text *text, const char *format, ...) {
    va_list args;
    va_start(args, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *end = extend(text, size);
    if (!end)
        return;
    va_start(args, format);
    vsnprintf(end, size + 1, format, args);
    va_end(args);
}

size_t rs_utf8_length(const char *string) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)string;
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xC0 || bytes[0] > 0xF4)
        return 0;
    size_t length = 2 + (bytes[0] >= 0xE0) + (bytes[0] >= 0xF0);
    uint32_t code = bytes[0] & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3F);
    }
    bool is_surrogate = code >= 0xD800 && code < 0xE000;
    return code < smallest[length] || code > 0x10FFFF || is_surrogate ? 0 : length;
}

bool rs_is_utf8(const char *string) {
    for (size_t length; *string; string += length) {
        length = rs_utf8_length(string);
        if (length == 0)
            return false;
    }
    return true;
}

size_t rs_printable_length(const char *string) {
    const unsigned char *bytes = (const unsigned char *)string;
    bool is_control = bytes[0] < 0x20 || bytes[0] == 0x7F || (bytes[0] == 0xC2 && bytes[1] < 0xA0);
    return is_control ? 0 : rs_utf8_length(string);
}

void rs_text_printable(rs_text *text, const char *string) {
    while (*string) {
        size_t length = rs_printable_length(string);
        if (length == 0) {
            rs_text_printf(text, "\\x%02x", (unsigned char)*string++);
            continue;
        }
        rs_text_append(text, string, length);
        string += length;
    }
}

void rs_text_shell_word(rs_text *text, const char *string) {
    static const char harmless[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%";
    bool needs_quotes = string[0] == '\0' || string[strspn(string, harmless)] != '\0';
    rs_text_append(text, "'", needs_quotes);
    for (; *string; string++)
        if (*string == '\'')
            rs_text_printf(text, "'\\''");
        else
            rs_text_append(text, string, 1);
    rs_text_append(text, "'", needs_quotes);
}

rs_status rs_text_check(const rs_text *text, rs_error *err) {
    return text->failed ? rs_out_of_memory(err) : RS_OK;
}

bool rs_matches_any(const char *patterns, const char *string, int flags) {
    for (const char *at = patterns; at && *at; at += strspn(at, " ")) {
        rs_label pattern;
        int length = (int)strcspn(at, " ");
        snprintf(pattern.text, sizeof pattern.text, "%.*s", length, at);
        if (fnmatch(pattern.text, string, flags) == 0)
            return true;
        at += length;
    }
    return false;
}

const char *rs_names_find(const rs_names *names, const char *patterns) {
    RS_EACH (name, *names)
        if (rs_matches_any(patterns, *name, 0))
            return *name;
    return NULL;
}

bool rs_list_has(const char *list, char separator, const char *word) {
    for (const char *at = list; at && *at;) {
        const char *end = strchrnul(at, separator);
        if ((size_t)(end - at) == strlen(word) && rs_starts_with(at, word))
            return true;
        at = end + (*end != '\0');
    }
    return false;
}

size_t rs_first_line(const char *text, const char *gap, size_t room, bool is_code) {
    size_t length = 0;
    char quote = '\0';
    size_t at = 0;
    for (; text[at] && (length == 0 || at <= room); at++) {
        if (is_code && text[at] == '\\' && quote != '\'' && text[at + 1])
            at++;
        else if (is_code && (quote ? text[at] == quote : text[at] == '\'' || text[at] == '"'))
            quote = (char)(quote ? '\0' : text[at]);
        else if (!quote && at > 0 && rs_starts_with(text + at, gap))
            length = at;
    }
    return length == 0 || (!text[at] && at <= room) ? at : length;
}
