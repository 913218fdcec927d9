/* How every reshard function reports failure. Part of the public API. */
#ifndef RESHARD_STATUS_H
#define RESHARD_STATUS_H

/* Says who is at fault. */
typedef enum rs_status {
    RS_OK = 0,
    RS_EUSAGE = 1,       /* the request cannot be met as it stands */
    RS_ECORRUPT = 2,     /* the input is damaged, incomplete or contradicts itself */
    RS_EUNSUPPORTED = 3, /* the input is valid, but cannot be handled exactly */
    RS_EIO = 4,          /* the operating system refused */
    RS_ENOMEM = 5,
    RS_ECANCELLED = 6, /* the progress callback asked to stop */
} rs_status;

/* Filled in by a function that fails. The message may quote names from the input unescaped. */
typedef struct rs_error {
    rs_status status;
    char message[2048];
} rs_error;

#endif
