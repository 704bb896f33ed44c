/* Turns the dataplane's events into records. */
#pragma once

#include "agent/flow/naming.h"

/*
 * Fills `out`, with its times still on CLOCK_MONOTONIC, and learns from DNS answers. Returns false,
 * with nothing to release, for an event that makes no record, such as a packet on port 53 that is
 * not DNS.
 */
bool describe_event(struct naming *naming, const struct flow_event *event, size_t size,
		    struct flow *out);
