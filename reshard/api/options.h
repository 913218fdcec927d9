/* The converter's option table, for the command line. */
#ifndef RS_API_OPTIONS_H
#define RS_API_OPTIONS_H

#include "base/option.h"

/* Adds the options of a command such as "convert". They are set with rs_options_set. */
void rs_list_command_options(rs_option_list *list, const char *command);

#endif
