/* Writing parsed values back. Each is made as its own pickle made it: first the value, which then
 * enters the memo, and then its items and state, which may refer to it. */
#include "pickle_internal.h"

#include <stdio.h>

#define DEEPEST_NESTING 1000
#define FIRST_PROTOCOL_OF_PYTHON_3 3
#define FIRST_PROTOCOL_WITH_DOTTED_NAMES 4

static const rs_py_making *making_of(const rs_py *value) {
    static const rs_py_making plain;
    return value->making ? value->making : &plain;
}

/* ---- Values without children. ---- */

/* The opcode and the length that come before the bytes of a string or of a large integer. */
static void put_length(rs_text *pickle, rs_opcode made_by, uint64_t size) {
    bool is_long = size > UINT32_MAX;
    switch (made_by) {
    case OP_LONG1:
    case OP_SHORT_BINSTRING:
        rs_pickle_operand(pickle, made_by, size, 1);
        break;
    case OP_LONG4:
    case OP_BINSTRING:
        rs_pickle_operand(pickle, made_by, size, 4);
        break;
    case OP_BYTEARRAY8:
        rs_pickle_operand(pickle, made_by, size, 8);
        break;
    case OP_SHORT_BINUNICODE:
    case OP_BINUNICODE:
    case OP_BINUNICODE8:
        rs_pickle_operand(pickle, is_long ? OP_BINUNICODE8 : OP_BINUNICODE, size, is_long ? 8 : 4);
        break;
    default:
        rs_pickle_operand(pickle, is_long ? OP_BINBYTES8 : OP_BINBYTES, size, is_long ? 8 : 4);
    }
}

static rs_status put_bytes(rs_pickle_copier *c, const rs_py *value, rs_error *err) {
    put_length(c->pickle, value->opcode, value->bytes.size);
    if (value->bytes.data) {
        rs_text_append(c->pickle, value->bytes.data, value->bytes.size);
        return RS_OK;
    }
    char block[16 * 1024];
    for (uint64_t done = 0; done < value->bytes.size; done += sizeof block) {
        uint64_t size = rs_min(sizeof block, value->bytes.size - done);
        RS_TRY(rs_file_read(block, c->file, value->bytes.offset + done, size, err));
        rs_text_append(c->pickle, block, size);
    }
    return RS_OK;
}

/* Python resolves a name by the protocol in force, which any PROTO opcode sets. */
static void put_global(rs_text *pickle, const rs_py *global) {
    int module_length = (int)strcspn(global->text, " ");
    const char *name = global->text + module_length + 1;
    int ours = pickle->size > 1 ? pickle->bytes[1] : 0;
    int theirs = global->protocol ? global->protocol : ours;
    bool switches = (theirs < FIRST_PROTOCOL_OF_PYTHON_3 && ours >= FIRST_PROTOCOL_OF_PYTHON_3) ||
                    (theirs > ours && ours < FIRST_PROTOCOL_WITH_DOTTED_NAMES && strchr(name, '.'));
    if (switches)
        rs_pickle_operand(pickle, OP_PROTO, theirs, 1);
    rs_pickle_opcode(pickle, OP_GLOBAL);
    rs_text_printf(pickle, "%.*s\n%s\n", module_length, global->text, name);
    if (switches)
        rs_pickle_operand(pickle, OP_PROTO, ours, 1);
}

/* ---- Containers and calls. ---- */

static rs_status put_children(rs_pickle_copier *c, const rs_py *container, rs_error *err) {
    RS_EACH (child, container->children)
        RS_TRY(rs_pickle_copy(c, *child, err));
    return RS_OK;
}

static rs_status put_call(rs_pickle_copier *c, const rs_py *call, rs_error *err) {
    if (call->opcode != OP_BINPERSID)
        RS_TRY(rs_pickle_copy(c, call->object.callable, err));
    RS_TRY(rs_pickle_copy(c, call->object.arguments, err));
    if (call->opcode == OP_NEWOBJ_EX)
        RS_TRY(rs_pickle_copy(c, making_of(call)->keywords, err));
    rs_pickle_opcode(c->pickle, call->opcode ? call->opcode : OP_REDUCE);
    return RS_OK;
}

/* Whether a container is made from its items, and not filled afterwards. */
static bool is_made_whole(const rs_py *value) {
    return value->kind == RS_PY_TUPLE ||
           (value->kind == RS_PY_LIST && (making_of(value)->call || value->opcode == OP_FROZENSET));
}

static rs_status open_whole(rs_pickle_copier *c, const rs_py *value, rs_error *err) {
    const rs_py *call = making_of(value)->call;
    if (call)
        RS_TRY(rs_pickle_copy(c, call->object.callable, err));
    if (call && value->kind == RS_PY_LIST)
        rs_pickle_opcode(c->pickle, OP_EMPTY_LIST);
    rs_pickle_opcode(c->pickle, OP_MARK);
    return RS_OK;
}

static void close_whole(rs_text *pickle, const rs_py *value) {
    const rs_py *call = making_of(value)->call;
    rs_pickle_opcode(pickle, value->kind == RS_PY_TUPLE ? OP_TUPLE
                             : call                     ? OP_APPENDS
                                                        : OP_FROZENSET);
    if (call) {
        rs_pickle_opcode(pickle, OP_TUPLE1);
        rs_pickle_opcode(pickle, OP_REDUCE);
    }
}

static rs_opcode filler_of(const rs_py *container) {
    if (container->kind == RS_PY_DICT)
        return OP_SETITEMS;
    return container->opcode == OP_EMPTY_SET ? OP_ADDITEMS : OP_APPENDS;
}

/* Adds a container's children to the value on the stack. */
static rs_status fill(rs_pickle_copier *c, const rs_py *container, rs_error *err) {
    if (rs_py_length(container) == 0)
        return RS_OK;
    rs_pickle_opcode(c->pickle, OP_MARK);
    RS_TRY(put_children(c, container, err));
    rs_pickle_opcode(c->pickle, filler_of(container));
    return RS_OK;
}

/* Puts a value on the stack, without what is added to it afterwards. */
static rs_status create(rs_pickle_copier *c, const rs_py *value, rs_error *err) {
    if (is_made_whole(value)) {
        RS_TRY(open_whole(c, value, err));
        RS_TRY(put_children(c, value, err));
        close_whole(c->pickle, value);
        return RS_OK;
    }
    if (making_of(value)->call)
        return create(c, making_of(value)->call, err);
    switch (value->kind) {
    case RS_PY_BOOL:
        rs_pickle_bool(c->pickle, value->integer != 0);
        return RS_OK;
    case RS_PY_INT:
        rs_pickle_integer(c->pickle, value->integer);
        return RS_OK;
    case RS_PY_FLOAT:
        rs_pickle_real(c->pickle, value->real);
        return RS_OK;
    case RS_PY_STRING:
        put_length(c->pickle, value->opcode ? value->opcode : OP_BINUNICODE, strlen(value->text));
        rs_text_append(c->pickle, value->text, strlen(value->text));
        return RS_OK;
    case RS_PY_BYTES:
        return put_bytes(c, value, err);
    case RS_PY_GLOBAL:
        put_global(c->pickle, value);
        return RS_OK;
    case RS_PY_OBJECT:
        return put_call(c, value, err);
    case RS_PY_LIST:
        rs_pickle_opcode(c->pickle, value->opcode == OP_EMPTY_SET ? OP_EMPTY_SET : OP_EMPTY_LIST);
        return RS_OK;
    default:
        rs_pickle_opcode(c->pickle, value->kind == RS_PY_DICT ? OP_EMPTY_DICT : OP_NONE);
        return RS_OK;
    }
}

static rs_status put_state(rs_pickle_copier *c, const rs_py *state, rs_error *err) {
    if (!state)
        return RS_OK;
    RS_TRY(rs_pickle_copy(c, state, err));
    rs_pickle_opcode(c->pickle, OP_BUILD);
    return RS_OK;
}

static rs_status complete(rs_pickle_copier *c, const rs_py *value, rs_error *err) {
    const rs_py_making *making = making_of(value);
    if (!is_made_whole(value))
        RS_TRY(fill(c, value, err));
    RS_TRY(fill(c, making->items, err));
    RS_TRY(fill(c, making->pairs, err));
    RS_TRY(put_state(c, value->kind == RS_PY_OBJECT ? value->object.state : making->state, err));
    if (making->setter) {
        RS_TRY(put_call(c, making->setter, err));
        rs_pickle_opcode(c->pickle, OP_POP);
    }
    return RS_OK;
}

/* ---- The memo. ---- */

static rs_label address_of(const rs_py *value) {
    rs_label address;
    snprintf(address.text, sizeof address.text, "%p", (const void *)value);
    return address;
}

static size_t recall(const rs_pickle_copier *c, const rs_py *value) {
    return value->is_shared ? rs_map_get(&c->memo, address_of(value).text) : RS_NONE;
}

static rs_status remember(rs_pickle_copier *c, const rs_py *value, rs_error *err) {
    const char *address;
    if (!value->is_shared || recall(c, value) != RS_NONE)
        return RS_OK;
    rs_pickle_operand(c->pickle, OP_LONG_BINPUT, c->memo.count, 4);
    RS_TRY(rs_arena_printf(&address, c->arena, err, "%s", address_of(value).text));
    return rs_map_put(&c->memo, address, c->memo.count, c->arena, err);
}

/* A tuple that is inside one of its own items is made while they are, and that one counts. */
static rs_status put_value(rs_pickle_copier *c, const rs_py *value, rs_error *err) {
    if (recall(c, value) == RS_NONE) {
        RS_TRY(create(c, value, err));
        if (recall(c, value) == RS_NONE) {
            RS_TRY(remember(c, value, err));
            return complete(c, value, err);
        }
        rs_pickle_opcode(c->pickle, OP_POP);
    }
    rs_pickle_operand(c->pickle, OP_LONG_BINGET, recall(c, value), 4);
    return RS_OK;
}

rs_status rs_pickle_copy(rs_pickle_copier *copier, const rs_py *value, rs_error *err) {
    static const rs_py none = {.kind = RS_PY_NONE};
    bool is_written = false;
    if (copier->depth == DEEPEST_NESTING)
        return rs_fail(err, RS_EUNSUPPORTED, "pickled values are nested more than %d deep",
                       DEEPEST_NESTING);
    copier->depth++;
    rs_status status = RS_OK;
    if (value && copier->replace)
        status = copier->replace(&is_written, copier, value, err);
    if (status == RS_OK && !is_written)
        status = put_value(copier, value ? value : &none, err);
    copier->depth--;
    return status == RS_OK ? rs_text_check(copier->pickle, err) : status;
}

rs_status rs_pickle_open_like(rs_pickle_copier *copier, const rs_py *container, rs_error *err) {
    if (container && is_made_whole(container))
        return open_whole(copier, container, err);
    if (container)
        RS_TRY(create(copier, container, err));
    if (!container || container->kind == RS_PY_OBJECT)
        rs_pickle_opcode(copier->pickle, OP_EMPTY_DICT);
    rs_pickle_opcode(copier->pickle, OP_MARK);
    return RS_OK;
}

rs_status rs_pickle_close_like(rs_pickle_copier *copier, const rs_py *container, rs_error *err) {
    if (!container) {
        rs_pickle_end_dict(copier->pickle);
    } else if (container->kind == RS_PY_OBJECT) {
        rs_pickle_end_object(copier->pickle);
    } else if (is_made_whole(container)) {
        close_whole(copier->pickle, container);
    } else {
        rs_pickle_opcode(copier->pickle, filler_of(container));
        return put_state(copier, making_of(container)->state, err);
    }
    return RS_OK;
}
