/*
 * The health of a TCP connection, in a form that can be added up.
 *
 * Every node on a connection's path reports what it saw, but only the node nearest to a sender sees
 * all that it sent. So each count is left to one node: see enum flow_nearest.
 */
#pragma once

#include "lib/flow/record/flow.h"

enum health_count {
	HEALTH_RETRANSMITS, /* segments, from the client */
	HEALTH_REPLY_RETRANSMITS,
	HEALTH_ZERO_WINDOWS, /* times that the client closed its window */
	HEALTH_REPLY_ZERO_WINDOWS,
	HEALTH_RESETS,
	HEALTH_FAILED_CONNECTS,
	HEALTH_HANDSHAKES,
	HEALTH_HANDSHAKE_US, /* their sum, so the mean is this divided by HEALTH_HANDSHAKES */
	HEALTH_COUNTS,
};

/*
 * A running total of the connection, or 0 if another node answers for it. So the connection's count
 * is the highest in any of its records, and totals from different nodes may be added.
 */
uint32_t flow_health(const struct flow *flow, enum health_count count);
