/* Lines for the user. Control characters in them are escaped. */
#ifndef RS_TRAIN_LOG_CONSOLE_H
#define RS_TRAIN_LOG_CONSOLE_H

#include "comm/group.h"

/* Both print one line, and only on the group's first rank: progress and notices to stderr, results
 * to stdout. */
void rs_print_status(const rs_group *group, const char *format, ...) RS_PRINTF(2);
void rs_print_result(const rs_group *group, const char *format, ...) RS_PRINTF(2);

/* The same to stderr, in lines that fit a terminal: what the user must know or do, and a routine
 * remark. */
void rs_print_warning(const rs_group *group, const char *format, ...) RS_PRINTF(2);
void rs_print_note(const rs_group *group, const char *format, ...) RS_PRINTF(2);

#endif
