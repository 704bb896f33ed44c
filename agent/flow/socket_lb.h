/*
 * The node's own connections to a Service are translated at the socket, so their packets show only
 * the backend. Their first event says what was dialled, and this keeps it for the later ones.
 */
#pragma once

#include <stddef.h>

#include "weft/events.h"

#define DIALLED_SLOTS 2048

/* All zeroes is an empty one. A new connection may take an older one's slot. */
struct dialled {
	struct dialled_slot {
		__u64 start_ns;
		__be16 source_port;
		struct frontend_key frontend;
	} slots[DIALLED_SLOTS];
};

/* Returns the event, or a copy in *scratch that reads as if the dataplane had translated it. */
const struct flow_event *dialled_restore(struct dialled *dialled, const struct flow_event *event,
					 size_t size, struct flow_event *scratch);
