/*
 * Policy's one answer to a failed allocation: the process ends. A change that could not be recorded
 * would leave the tables wrong for good. They stay in force across a restart, and the next agent
 * reconciles them.
 */
#pragma once

#include <stdlib.h>

#include "lib/base/array.h"
#include "lib/base/log.h"

static inline void *must(const void *allocated)
{
	if (!allocated) {
		log_error("out of memory while compiling network policy");
		abort();
	}
	return (void *)allocated;
}

/* Appends to an ARRAY(). */
#define must_push(array, ...) must(array_push((array)->items, (array)->count, __VA_ARGS__))
