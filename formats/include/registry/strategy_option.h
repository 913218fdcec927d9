/* The option --strategy, which the converter and the trainer share. */
#ifndef RS_REGISTRY_STRATEGY_OPTION_H
#define RS_REGISTRY_STRATEGY_OPTION_H

#include "base/option.h"

/* rs_parse_word, but it also takes every format's own words, such as ZeRO-1. */
rs_option_parser rs_parse_strategy;

#endif
