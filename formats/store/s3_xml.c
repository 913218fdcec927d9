/* A server's answers, as trees of elements. */
#include "s3.h"

#include <expat.h>

typedef struct builder {
    XML_Parser parser;
    rs_arena *arena;
    rs_xml *open;
} builder;

static void begin_element(void *state, const char *name, const char **attributes) {
    builder *b = state;
    rs_xml *element = rs_arena_alloc(b->arena, 1, sizeof *element);
    rs_error ignored;
    (void)attributes;
    if (!element || rs_arena_printf(&element->name, b->arena, &ignored, "%s", name) != RS_OK) {
        XML_StopParser(b->parser, XML_FALSE);
        return;
    }
    element->text.arena = b->arena;
    element->parent = b->open;
    *(b->open->last ? &b->open->last->next : &b->open->first) = element;
    b->open->last = element;
    b->open = element;
}

static void end_element(void *state, const char *name) {
    builder *b = state;
    (void)name;
    if (b->open->text.failed)
        XML_StopParser(b->parser, XML_FALSE);
    if (b->open->parent)
        b->open = b->open->parent;
}

static void add_text(void *state, const char *text, int size) {
    builder *b = state;
    rs_text_append(&b->open->text, text, size);
}

/* No answer of S3 has one, and its entities could grow without bound. */
static void refuse_doctype(void *state, const char *name, const char *system, const char *public,
                           int has_subset) {
    (void)name, (void)system, (void)public, (void)has_subset;
    XML_StopParser(((builder *)state)->parser, XML_FALSE);
}

rs_xml *rs_xml_parse(const char *bytes, size_t size, rs_arena *arena) {
    rs_xml *document = rs_arena_alloc(arena, 1, sizeof *document);
    size_t blanks = strspn(bytes, " \t\r\n"); /* which keep a slow answer's connection alive */
    builder b = {
        .parser = document ? XML_ParserCreate(NULL) : NULL, .arena = arena, .open = document};
    if (!b.parser)
        return NULL;
    XML_SetUserData(b.parser, &b);
    XML_SetElementHandler(b.parser, begin_element, end_element);
    XML_SetCharacterDataHandler(b.parser, add_text);
    XML_SetStartDoctypeDeclHandler(b.parser, refuse_doctype);
    bool is_whole = XML_Parse(b.parser, bytes + blanks, (int)(size - blanks), 1) == XML_STATUS_OK;
    XML_ParserFree(b.parser);
    return is_whole ? document->first : NULL;
}

const char *rs_xml_text(const rs_xml *element, const char *name) {
    if (element)
        RS_XML_EACH (child, element, name)
            return rs_text_string(&child->text);
    return "";
}
