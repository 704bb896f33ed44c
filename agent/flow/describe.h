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

/*
 * Reduces the health in the event's record to what no earlier record of the connection had. False
 * if the event says nothing of health.
 */
bool describe_keep_unreported(const struct flow_event *event, size_t size, struct flow *flow);
