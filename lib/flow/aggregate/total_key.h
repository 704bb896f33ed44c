/* Which records belong to the same one of the day's totals. */
#pragma once

#include "lib/flow/record/flow.h"

uint32_t total_key_hash(const struct flow *flow);
bool total_key_equal(const struct flow *a, const struct flow *b);
