#include "checkpoint/options.h"

#include "checkpoint/format.h"

const rs_option *rs_format_option(const rs_format *format, const char *name) {
    for (const rs_option *option = format->options; option && option->name; option++)
        if (rs_same(option->name, name))
            return option;
    return NULL;
}

rs_status rs_format_parse_options(const void **out, const rs_format *format,
                                  const rs_given_options *given, rs_arena *arena, rs_error *err) {
    *out = NULL;
    if (!format->options)
        return RS_OK;
    void *values = rs_arena_alloc(arena, 1, format->options_size);
    if (!values)
        return rs_out_of_memory(err);
    *out = values;
    RS_TRY(rs_option_store_defaults(values, format->options, arena, err));
    RS_EACH (each, *given) {
        const rs_option *option = rs_format_option(format, each->name);
        if (option)
            RS_TRY(rs_option_store(values, option, each->text, arena, err));
    }
    return RS_OK;
}
