/* The pickle stack machine, which here builds inert values. It never recurses, and its memory is
 * proportional to the opcodes that it reads. */
#include "pickle_internal.h"

#include "store/framing.h"
#include "store/lfs.h"
#include "window.h"

#define DEEPEST_STACK (UINT64_C(1) << 24)
#define MOST_OPEN_MARKS 4096
#define LARGEST_MEMO (UINT64_C(1) << 27)
/* Picklers number the memo in order, so an index far ahead would only waste memory. */
#define MEMO_SLACK 256
#define LONGEST_STRING (64 * RS_MIB)
#define LONGEST_GLOBAL 1024
/* Calls of tuple and set copy their argument, which the memo can supply again and again. */
#define MOST_COPIED_ITEMS (UINT64_C(1) << 24)
/* A long pickle without a memo, such as our own .metadata, repeats a few names millions of times.
 */
#define RECENT_NAMES 1024
#define LONG_PICKLE RS_MIB

typedef struct parser {
    rs_window window;
    uint64_t begin; /* of the pickle in the file */
    uint64_t end;
    bool is_embedded;
    uint8_t protocol;
    uint8_t opcode;
    uint64_t opcode_offset;
    const char *const *allowed;
    RS_ARRAY(rs_py *) stack;
    rs_indices marks;       /* heights of the stack */
    RS_ARRAY(rs_py *) memo; /* NULL where nothing was put */
    size_t memo_entries;
    uint64_t copied_items;
    rs_py **recent;   /* (RECENT_NAMES) strings and globals by their hash, in a long pickle */
    rs_arena *arena;  /* for the values */
    rs_arena scratch; /* for the stack, the marks and the memo */
    rs_error *err;
} parser;

static rs_status locate(const parser *p) {
    return rs_wrap(p->err, "cannot read the pickle %s: byte %" PRIu64, p->window.file->path,
                   p->opcode_offset);
}

#define refuse(p, status, ...)                                                                     \
    (rs_error_set((p)->err, status, __VA_ARGS__), (void)locate(p), status)

/* ---- The stack. ---- */

static rs_status push(parser *p, rs_py *value) {
    if (p->stack.count == DEEPEST_STACK)
        return refuse(p, RS_EUNSUPPORTED, "its stack passes the limit of %" PRIu64 " values",
                      DEEPEST_STACK);
    RS_PUSH(p->stack, value, &p->scratch, p->err);
    return RS_OK;
}

static rs_status make(rs_py **out, parser *p, rs_py value) {
    RS_NEW(*out, 1, p->arena, p->err);
    **out = value;
    return RS_OK;
}

static rs_status making_of(rs_py_making **out, parser *p, rs_py *value) {
    if (!value->making)
        RS_NEW(value->making, 1, p->arena, p->err);
    *out = value->making;
    return RS_OK;
}

static rs_status push_new(parser *p, rs_py value) {
    rs_py *made;
    value.opcode = p->opcode;
    RS_TRY(make(&made, p, value));
    return push(p, made);
}

/* Pushes a string or a global, which is a recent value again if that is equal. Copies the text. */
static rs_status push_name(parser *p, rs_py value) {
    rs_py *none = NULL;
    rs_py **recent = &none;
    if (p->recent && p->memo_entries == 0)
        recent = &p->recent[rs_hash_name(value.text) % RECENT_NAMES];
    if (*recent && (*recent)->kind == value.kind && (*recent)->opcode == p->opcode &&
        rs_same((*recent)->text, value.text))
        return push(p, *recent);
    char *text;
    size_t size = strlen(value.text) + 1;
    RS_NEW(text, size, p->arena, p->err);
    value.text = memcpy(text, value.text, size);
    value.opcode = p->opcode;
    RS_TRY(make(recent, p, value));
    return push(p, *recent);
}

static size_t values_above_mark(const parser *p) {
    return p->stack.count - (p->marks.count ? p->marks.items[p->marks.count - 1] : 0);
}

static rs_status require(parser *p, size_t count) {
    if (!p->stack.items || values_above_mark(p) < count)
        return refuse(p, RS_ECORRUPT, "an opcode lacks its operands");
    return RS_OK;
}

/* The value that has `above` others above it. */
static rs_status peek(rs_py **out, parser *p, size_t above) {
    RS_TRY(require(p, above + 1));
    *out = p->stack.items[p->stack.count - 1 - above];
    return RS_OK;
}

static rs_status pop(rs_py **out, parser *p) {
    RS_TRY(peek(out, p, 0));
    p->stack.count--;
    return RS_OK;
}

static rs_status open_mark(parser *p) {
    if (p->marks.count == MOST_OPEN_MARKS)
        return refuse(p, RS_EUNSUPPORTED, "it is nested more than %d deep", MOST_OPEN_MARKS);
    RS_PUSH(p->marks, p->stack.count, &p->scratch, p->err);
    return RS_OK;
}

/* Removes the newest mark, and counts the values that were above it. They stay on the stack. */
static rs_status close_mark(size_t *count, parser *p) {
    if (p->marks.count == 0)
        return refuse(p, RS_ECORRUPT, "an opcode lacks its mark");
    *count = values_above_mark(p);
    p->marks.count--;
    return RS_OK;
}

/* POP takes a mark as it takes a value. A call that it takes has set the state of the object below.
 */
static rs_status discard(parser *p, bool to_mark) {
    size_t count = 1;
    if (to_mark || values_above_mark(p) == 0)
        RS_TRY(close_mark(&count, p));
    p->stack.count -= count;
    if (to_mark || count == 0 || p->stack.count == 0)
        return RS_OK;
    rs_py *call = p->stack.items[p->stack.count];
    rs_py *below = p->stack.items[p->stack.count - 1];
    if (call->kind != RS_PY_OBJECT || rs_py_at(call->object.arguments, 0) != below)
        return RS_OK;
    rs_py_making *making;
    RS_TRY(making_of(&making, p, below));
    making->setter = call;
    return RS_OK;
}

/* ---- The memo. ---- */

static rs_status memo_put(parser *p, uint64_t index) {
    rs_py *value;
    RS_TRY(peek(&value, p, 0));
    if (index >= LARGEST_MEMO || index > p->memo_entries + MEMO_SLACK)
        return refuse(p, RS_EUNSUPPORTED, "memo index %" PRIu64 " passes the limit", index);
    while (p->memo.count <= index)
        RS_PUSH(p->memo, NULL, &p->scratch, p->err);
    p->memo_entries += p->memo.items[index] == NULL;
    p->memo.items[index] = value;
    return RS_OK;
}

static rs_status memo_get(parser *p, uint64_t index) {
    if (index >= p->memo.count || !p->memo.items[index])
        return refuse(p, RS_ECORRUPT, "memo entry %" PRIu64 " was never stored", index);
    p->memo.items[index]->is_shared = true;
    return push(p, p->memo.items[index]);
}

/* ---- Scalars. ---- */

static rs_status push_integer(parser *p, int64_t integer) {
    return push_new(p, (rs_py){.kind = RS_PY_INT, .integer = integer});
}

/* The `size` bytes that were just passed, left in the file. */
static rs_py passed_bytes(const parser *p, uint64_t size) {
    return (rs_py){.kind = RS_PY_BYTES,
                   .bytes = {.offset = p->window.position - size, .size = size},
                   .opcode = p->opcode};
}

static rs_status push_huge_integer(parser *p, uint64_t size) {
    rs_py call = {.kind = RS_PY_OBJECT};
    rs_py_making *making;
    RS_TRY(making_of(&making, p, &call));
    RS_TRY(make(&making->call, p, passed_bytes(p, size)));
    RS_TRY(make(&call.object.callable, p, (rs_py){.kind = RS_PY_GLOBAL, .text = "builtins int"}));
    RS_TRY(make(&call.object.arguments, p, (rs_py){.kind = RS_PY_TUPLE, .children = {0}}));
    call.object.state = NULL;
    return push_new(p, call);
}

/* Two's complement, in `size` bytes. */
static rs_status read_long(parser *p, uint64_t size) {
    uint64_t bits;
    if (size > sizeof bits) {
        RS_TRY(rs_window_skip(&p->window, size, p->err));
        return push_huge_integer(p, size);
    }
    RS_TRY(rs_window_number(&bits, &p->window, size, p->err));
    uint64_t sign = size ? UINT64_C(1) << (8 * size - 1) : 0;
    return push_integer(p, (int64_t)((bits ^ sign) - sign));
}

static rs_status push_real(parser *p, uint64_t big_endian) {
    uint64_t bits = __builtin_bswap64(big_endian);
    rs_py value = {.kind = RS_PY_FLOAT};
    memcpy(&value.real, &bits, sizeof bits);
    return push_new(p, value);
}

/* The next `size` bytes, followed by a NUL. */
static rs_status read_payload(const char **out, parser *p, uint64_t size) {
    char *bytes;
    RS_NEW(bytes, size + 1, p->arena, p->err);
    *out = bytes;
    return rs_window_read(bytes, &p->window, size, p->err);
}

static rs_status read_string(parser *p, uint64_t size) {
    RS_TRY(rs_file_check_range(p->window.file, p->window.position, size, p->err));
    bool is_encoded = !p->is_embedded && p->stack.count > 0 &&
                      rs_py_role_of(p->stack.items[p->stack.count - 1]) == RS_PY_ENCODES;
    if (size > (is_encoded ? RS_PY_INLINE_BYTES : LONGEST_STRING)) {
        RS_TRY(rs_window_skip(&p->window, size, p->err));
        return push_new(p, passed_bytes(p, size));
    }
    rs_py value = {.kind = RS_PY_STRING};
    if (!is_encoded && size < LONGEST_GLOBAL) {
        char text[LONGEST_GLOBAL];
        RS_TRY(rs_window_read(text, &p->window, size, p->err));
        text[size] = '\0';
        value.text = text;
        return strlen(text) == size ? push_name(p, value) : push_new(p, passed_bytes(p, size));
    }
    RS_TRY(read_payload(&value.text, p, size));
    if (is_encoded) { /* a short one may be shared with a key, so it stays a string */
        rs_py_making *making;
        RS_TRY(making_of(&making, p, &value));
        RS_TRY(make(&making->call, p, passed_bytes(p, size)));
    }
    return push_new(p, strlen(value.text) == size ? value : passed_bytes(p, size));
}

static rs_status read_bytes(parser *p, uint64_t size) {
    rs_py value = {.kind = RS_PY_BYTES, .bytes = {p->window.position, size, NULL}};
    if (size <= RS_PY_INLINE_BYTES)
        RS_TRY(read_payload(&value.bytes.data, p, size));
    else
        RS_TRY(rs_window_skip(&p->window, size, p->err));
    return push_new(p, value);
}

/* ---- Containers. ---- */

static rs_status append_children(parser *p, rs_py *container, rs_py *const *items, size_t count) {
    size_t total = container->children.count + count;
    rs_py **grown = rs_arena_grow(p->arena, container->children.items,
                                  &container->children.capacity, total, sizeof(rs_py *));
    if (!grown)
        return rs_out_of_memory(p->err);
    memcpy(grown + container->children.count, items, count * sizeof(rs_py *));
    container->children.items = grown;
    container->children.count = total;
    return RS_OK;
}

/* Moves the top `count` values into a container. */
static rs_status move_into(parser *p, rs_py *container, size_t count) {
    if (count == 0)
        return RS_OK;
    RS_TRY(require(p, count));
    p->stack.count -= count;
    return append_children(p, container, p->stack.items + p->stack.count, count);
}

static rs_status collect(parser *p, rs_py_kind kind, size_t count) {
    rs_py container = {.kind = kind, .children = {0}};
    RS_TRY(move_into(p, &container, count));
    return push_new(p, container);
}

/* Adds the top `count` values to the container below them. An instance of an unknown class may be
 * a container too. */
static rs_status extend(parser *p, rs_py_kind kind, size_t count) {
    rs_py *container;
    RS_TRY(peek(&container, p, count));
    if (kind == RS_PY_DICT && count % 2 != 0)
        return refuse(p, RS_ECORRUPT, "a key lacks its value");
    if (container->kind == kind)
        return move_into(p, container, count);
    if (container->kind != RS_PY_OBJECT || rs_py_role_of_call(container) != RS_PY_UNKNOWN)
        return refuse(p, RS_ECORRUPT, "items are added to a value that cannot take them");
    rs_py_making *making;
    RS_TRY(making_of(&making, p, container));
    rs_py **added = kind == RS_PY_DICT ? &making->pairs : &making->items;
    if (!*added)
        RS_TRY(make(added, p, (rs_py){.kind = kind, .children = {0}}));
    return move_into(p, *added, count);
}

static rs_status apply_to_marked(parser *p, rs_status (*apply)(parser *, rs_py_kind, size_t),
                                 rs_py_kind kind) {
    size_t count;
    RS_TRY(close_mark(&count, p));
    return apply(p, kind, count);
}

/* ---- Globals and calls. ---- */

static rs_status push_global(parser *p, const char *module, const char *name) {
    if (!module || !name || strnlen(module, LONGEST_GLOBAL) == LONGEST_GLOBAL ||
        strnlen(name, LONGEST_GLOBAL) == LONGEST_GLOBAL)
        return refuse(p, RS_ECORRUPT, "the name of a global is malformed");
    char text[2 * LONGEST_GLOBAL];
    char *space = stpcpy(text, module);
    *space = ' ';
    stpcpy(space + 1, name);
    rs_py global = {.kind = RS_PY_GLOBAL, .text = text, .protocol = p->protocol};
    if (rs_py_check_global(&global, p->allowed, p->err) != RS_OK)
        return locate(p);
    return push_name(p, global);
}

static rs_status read_line(char line[LONGEST_GLOBAL], parser *p) {
    for (size_t i = 0; i < LONGEST_GLOBAL; i++) {
        RS_TRY(rs_window_read(&line[i], &p->window, 1, p->err));
        if (line[i] == '\0')
            break;
        if (line[i] == '\n') {
            line[i] = '\0';
            return RS_OK;
        }
    }
    return refuse(p, RS_ECORRUPT, "the name of a global is malformed");
}

static rs_status read_global(parser *p) {
    char module[LONGEST_GLOBAL];
    char name[LONGEST_GLOBAL];
    RS_TRY(read_line(module, p));
    RS_TRY(read_line(name, p));
    return push_global(p, module, name);
}

static rs_status pop_global(parser *p) {
    rs_py *name;
    rs_py *module;
    RS_TRY(pop(&name, p));
    RS_TRY(pop(&module, p));
    return push_global(p, rs_py_string(module), rs_py_string(name));
}

/* Replaces tuple(), tuple(items), set() or set(items) with its result. */
static rs_status fold_sequence(parser *p, rs_py *call, rs_py_kind kind) {
    const rs_py *source = rs_py_at(call->object.arguments, 0);
    if (source && source->kind != RS_PY_TUPLE && source->kind != RS_PY_LIST)
        return RS_OK;
    size_t count = rs_py_length(source);
    p->copied_items += count;
    if (p->copied_items > MOST_COPIED_ITEMS)
        return refuse(p, RS_EUNSUPPORTED, "its calls copy more than %" PRIu64 " items",
                      MOST_COPIED_ITEMS);
    *call = (rs_py){.kind = kind, .children = {0}};
    return source && count ? append_children(p, call, source->children.items, count) : RS_OK;
}

/* `keywords` may be NULL. */
static rs_status pop_call(parser *p, rs_py *keywords) {
    rs_py call = {.kind = RS_PY_OBJECT, .object = {0}, .opcode = p->opcode};
    RS_TRY(pop(&call.object.arguments, p));
    RS_TRY(pop(&call.object.callable, p));
    if (call.object.arguments->kind != RS_PY_TUPLE)
        return refuse(p, RS_ECORRUPT, "the arguments of a call are not a tuple");
    rs_py value = call;
    rs_py_role role = rs_py_role_of_call(&call);
    if (role == RS_PY_MAKES_TUPLE || role == RS_PY_MAKES_SET)
        RS_TRY(fold_sequence(p, &value, role == RS_PY_MAKES_TUPLE ? RS_PY_TUPLE : RS_PY_LIST));
    else if (role == RS_PY_MAKES_DICT && rs_py_length(call.object.arguments) == 0)
        value = (rs_py){.kind = RS_PY_DICT, .children = {0}};
    else if (role == RS_PY_MAKES_SCALAR)
        rs_py_fold_scalar(&value);
    if (value.kind == RS_PY_OBJECT && !keywords)
        return push_new(p, value);
    rs_py_making *making;
    RS_TRY(making_of(&making, p, &value));
    if (value.kind == RS_PY_OBJECT)
        making->keywords = keywords;
    else
        RS_TRY(make(&making->call, p, call));
    return push_new(p, value);
}

static rs_status pop_persistent_id(parser *p) {
    rs_py call = {.kind = RS_PY_OBJECT, .object = {0}};
    RS_TRY(pop(&call.object.arguments, p));
    if (!p->is_embedded || call.object.arguments->kind != RS_PY_TUPLE)
        return refuse(p, RS_ECORRUPT, "opcode 0x%02x is damaged or not supported", OP_BINPERSID);
    RS_TRY(make(&call.object.callable, p, (rs_py){.kind = RS_PY_GLOBAL, .text = RS_PY_PERSISTENT}));
    return push_new(p, call);
}

/* An OrderedDict can have attributes beside its items. */
static rs_status set_state(parser *p) {
    rs_py *state;
    rs_py *target;
    RS_TRY(pop(&state, p));
    RS_TRY(peek(&target, p, 0));
    if (target->kind == RS_PY_DICT) {
        rs_py_making *making;
        RS_TRY(making_of(&making, p, target));
        making->state = state;
        return RS_OK;
    }
    if (target->kind != RS_PY_OBJECT || target->object.state)
        return refuse(p, RS_ECORRUPT, "state is given to a value that cannot take it");
    target->object.state = state;
    return RS_OK;
}

/* ---- Opcodes. ---- */

/* The bytes of the number that follows an opcode: a value, a length or an index. */
static const uint8_t operand_sizes[256] = {
    [OP_BININT1] = 1,        [OP_BININT2] = 2,     [OP_BININT] = 4,
    [OP_BINFLOAT] = 8,       [OP_LONG1] = 1,       [OP_LONG4] = 4,
    [OP_PROTO] = 1,          [OP_FRAME] = 8,       [OP_SHORT_BINUNICODE] = 1,
    [OP_BINUNICODE] = 4,     [OP_BINUNICODE8] = 8, [OP_SHORT_BINSTRING] = 1,
    [OP_SHORT_BINBYTES] = 1, [OP_BINBYTES] = 4,    [OP_BINBYTES8] = 8,
    [OP_BYTEARRAY8] = 8,     [OP_BINSTRING] = 4,   [OP_BINGET] = 1,
    [OP_LONG_BINGET] = 4,    [OP_BINPUT] = 1,      [OP_LONG_BINPUT] = 4,
};

static rs_status run_with_operand(parser *p, rs_opcode opcode, uint64_t operand) {
    switch (opcode) {
    case OP_BININT1:
    case OP_BININT2:
    case OP_BININT:
        return push_integer(p, (int32_t)operand);
    case OP_LONG1:
    case OP_LONG4:
        return read_long(p, operand);
    case OP_BINFLOAT:
        return push_real(p, operand);
    case OP_SHORT_BINUNICODE:
    case OP_BINUNICODE:
    case OP_BINUNICODE8:
    case OP_SHORT_BINSTRING:
    case OP_BINSTRING:
        return read_string(p, operand);
    case OP_SHORT_BINBYTES:
    case OP_BINBYTES:
    case OP_BINBYTES8:
    case OP_BYTEARRAY8:
        return read_bytes(p, operand);
    case OP_BINGET:
    case OP_LONG_BINGET:
        return memo_get(p, operand);
    case OP_BINPUT:
    case OP_LONG_BINPUT:
        return memo_put(p, operand);
    case OP_FRAME:
        return rs_file_check_range(p->window.file, p->window.position, operand, p->err);
    default: /* PROTO */
        if (operand < 2 || operand > 5)
            return refuse(p, RS_EUNSUPPORTED, "its protocol is %" PRIu64 ", not 2 to 5", operand);
        p->protocol = operand;
        return RS_OK;
    }
}

static rs_status run_on_container(parser *p, rs_opcode opcode) {
    switch (opcode) {
    case OP_EMPTY_TUPLE:
        return collect(p, RS_PY_TUPLE, 0);
    case OP_TUPLE1:
    case OP_TUPLE2:
    case OP_TUPLE3:
        return collect(p, RS_PY_TUPLE, opcode - OP_TUPLE1 + 1);
    case OP_TUPLE:
        return apply_to_marked(p, collect, RS_PY_TUPLE);
    case OP_EMPTY_LIST:
    case OP_EMPTY_SET:
        return collect(p, RS_PY_LIST, 0);
    case OP_FROZENSET:
        return apply_to_marked(p, collect, RS_PY_LIST);
    case OP_APPEND:
        return extend(p, RS_PY_LIST, 1);
    case OP_APPENDS:
    case OP_ADDITEMS:
        return apply_to_marked(p, extend, RS_PY_LIST);
    case OP_EMPTY_DICT:
        return collect(p, RS_PY_DICT, 0);
    case OP_SETITEM:
        return extend(p, RS_PY_DICT, 2);
    case OP_SETITEMS:
        return apply_to_marked(p, extend, RS_PY_DICT);
    default:
        return refuse(p, RS_ECORRUPT, "opcode 0x%02x is damaged or not supported", opcode);
    }
}

static rs_status run(parser *p, rs_opcode opcode) {
    if (operand_sizes[opcode] > 0) {
        uint64_t operand;
        RS_TRY(rs_window_number(&operand, &p->window, operand_sizes[opcode], p->err));
        return run_with_operand(p, opcode, operand);
    }
    switch (opcode) {
    case OP_MARK:
        return open_mark(p);
    case OP_POP:
    case OP_POP_MARK:
        return discard(p, opcode == OP_POP_MARK);
    case OP_MEMOIZE:
        return memo_put(p, p->memo_entries);
    case OP_NONE:
        return push_new(p, (rs_py){.kind = RS_PY_NONE});
    case OP_NEWTRUE:
    case OP_NEWFALSE:
        return push_new(p, (rs_py){.kind = RS_PY_BOOL, .integer = opcode == OP_NEWTRUE});
    case OP_GLOBAL:
        return read_global(p);
    case OP_STACK_GLOBAL:
        return pop_global(p);
    case OP_REDUCE:
    case OP_NEWOBJ:
        return pop_call(p, NULL);
    case OP_NEWOBJ_EX: {
        rs_py *keywords;
        RS_TRY(pop(&keywords, p));
        return pop_call(p, keywords);
    }
    case OP_BINPERSID:
        return pop_persistent_id(p);
    case OP_BUILD:
        return set_state(p);
    default:
        return run_on_container(p, opcode);
    }
}

static rs_status finish(rs_py **out, parser *p) {
    uint64_t trailing = p->end - p->window.position;
    if (p->stack.count != 1 || p->marks.count != 0)
        return refuse(p, RS_ECORRUPT, "it stops without exactly one finished value");
    if (trailing > 0)
        return refuse(p, RS_ECORRUPT, "%" PRIu64 " trailing bytes follow its end", trailing);
    return pop(out, p);
}

static rs_status parse(rs_py **out, parser *p) {
    if (!p->is_embedded && p->end > LONG_PICKLE)
        RS_NEW(p->recent, RECENT_NAMES, &p->scratch, p->err);
    for (;;) {
        uint8_t opcode;
        p->opcode_offset = p->window.position;
        RS_TRY(rs_window_read(&opcode, &p->window, 1, p->err));
        if (p->window.position > p->end)
            return refuse(p, RS_ECORRUPT, "it runs past its end");
        if (p->opcode_offset == p->begin && opcode != OP_PROTO)
            return rs_fail(p->err, RS_ECORRUPT,
                           "%s is not a pickle of protocol 2 to 5: its first byte is 0x%02x",
                           p->window.file->path, opcode);
        if (opcode == OP_STOP)
            return finish(out, p);
        p->opcode = opcode;
        RS_TRY(run(p, opcode));
    }
}

static rs_status parse_and_free(rs_py **out, parser *p) {
    p->window.position = p->begin;
    p->window.limit = p->end;
    p->window.arena = &p->scratch;
    rs_status status = parse(out, p);
    rs_arena_free(&p->scratch);
    return status;
}

rs_status rs_pickle_load(rs_py **out, rs_file *file, const char *const *allowed, rs_arena *arena,
                         rs_error *err) {
    RS_TRY(rs_lfs_refuse_pointer(file, err));
    parser p = {
        .window.file = file, .end = file->size, .allowed = allowed, .arena = arena, .err = err};
    return parse_and_free(out, &p);
}

rs_status rs_pickle_load_embedded(rs_py **out, rs_file *file, uint64_t offset, uint64_t size,
                                  rs_arena *arena, rs_error *err) {
    RS_TRY(rs_file_check_range(file, offset, size, err));
    parser p = {.window.file = file,
                .begin = offset,
                .end = offset + size,
                .is_embedded = true,
                .arena = arena,
                .err = err};
    return parse_and_free(out, &p);
}

/* Whether an opcode's operand is the length of the bytes that follow it. */
static bool has_payload(uint8_t opcode) {
    static const bool payloads[256] = {
        [OP_LONG1] = true,      [OP_LONG4] = true,          [OP_SHORT_BINUNICODE] = true,
        [OP_BINUNICODE] = true, [OP_BINUNICODE8] = true,    [OP_SHORT_BINSTRING] = true,
        [OP_BINSTRING] = true,  [OP_SHORT_BINBYTES] = true, [OP_BINBYTES] = true,
        [OP_BINBYTES8] = true,  [OP_BYTEARRAY8] = true,
    };
    return payloads[opcode];
}

rs_status rs_pickle_scan(rs_file *view, rs_arena *scratch, rs_error *err) {
    rs_window window = {.file = view, .limit = view->size, .arena = scratch};
    char payload[RS_PY_INLINE_BYTES];
    uint8_t opcode;
    RS_TRY(rs_hold_framing(view, scratch, err));
    RS_TRY(rs_window_read(&opcode, &window, 1, err));
    if (opcode != OP_PROTO)
        return RS_OK;
    while (opcode != OP_STOP) {
        uint64_t size;
        RS_TRY(rs_window_number(&size, &window, operand_sizes[opcode], err));
        if (has_payload(opcode))
            RS_TRY(size <= sizeof payload ? rs_window_read(payload, &window, size, err)
                                          : rs_window_skip(&window, size, err));
        for (int lines = opcode == OP_GLOBAL ? 2 : 0; lines > 0; lines -= payload[0] == '\n')
            RS_TRY(rs_window_read(payload, &window, 1, err));
        RS_TRY(rs_window_read(&opcode, &window, 1, err));
    }
    return RS_OK;
}
