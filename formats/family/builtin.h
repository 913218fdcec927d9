/* The files of builtin/ and data/, which the build embeds. */
#ifndef RS_FAMILY_BUILTIN_H
#define RS_FAMILY_BUILTIN_H

typedef struct rs_builtin_family {
    const char *name; /* the file's, without ".json" */
    const char *text;
} rs_builtin_family;

/* Ends with a NULL name. */
extern const rs_builtin_family rs_builtin_families[];

/* The texts of data/classes.json and data/fp8_layers.json. */
extern const char rs_builtin_classes[];
extern const char rs_builtin_fp8_layers[];

#endif
