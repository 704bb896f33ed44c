/*
 * The newest records, within a fixed number of bytes that covers their names too. Records are
 * numbered from 0. A reader holds only a number, so it can fall behind but never hold anything up.
 */
#pragma once

#include "lib/flow/record/flow.h"

struct history {
	struct flow *ring;
	size_t capacity;
	size_t next_slot;
	uint64_t first; /* the number of the oldest record */
	uint64_t next;
	size_t name_bytes;
	size_t name_budget;
};

/* Returns 0 or -ENOMEM. */
int history_init(struct history *history, size_t budget);
void history_destroy(struct history *history);

/* Takes over the record's references, and forgets old records to make room. */
void history_add(struct history *history, const struct flow *flow);

/* NULL if the record has been forgotten or is yet to come. */
const struct flow *history_get(const struct history *history, uint64_t number);
