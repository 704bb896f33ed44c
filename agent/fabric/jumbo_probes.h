/*
 * Finds out which nodes take jumbo frames. A network may drop them in silence, so each node is sent
 * one, again and again, and its agent answers with the size that arrived and the size that it
 * takes.
 *
 * Ticks are counted and not time, so that an agent that stalls gives up on no node.
 */
#pragma once

#include "agent/core/agent.h"
#include "agent/fabric/route_plan.h"
#include "lib/base/array.h"

#define JUMBO_TICK_MS 1000

struct jumbo_peer {
	__be32 addr;
	bool confirmed;	      /* it has lately answered a probe of the full size */
	bool willing;	      /* it has lately said that it takes that size */
	unsigned int missed;  /* probes of the full size that have had no answer, in a row */
	unsigned int unheard; /* the same for probes of any size */
};

struct jumbo_probes {
	struct agent *agent;
	uint32_t mtu; /* that this node takes; with 0 it only answers */
	bool changed; /* set when a peer's `confirmed` changes */

	struct event *reader;
	uint64_t nonce;
	ARRAY(, struct jumbo_peer) peers; /* in order of address */
	size_t next;
};

/* Returns 0 or a negative errno. It may be called again after either. */
int jumbo_probes_open(struct jumbo_probes *probes);
void jumbo_probes_close(struct jumbo_probes *probes);

/* Follows the store's Nodes. One that is new here starts as confirmed if `known` has it. */
int jumbo_probes_follow(struct jumbo_probes *probes, const struct route_list *known);

/* Probes the next few nodes. */
void jumbo_probes_tick(struct jumbo_probes *probes);

/* After so many ticks, every other node has noticed a change of this one's answers. */
unsigned int jumbo_probes_patience(const struct jumbo_probes *probes);

struct jumbo_peer *jumbo_peer_find(const struct jumbo_probes *probes, __be32 addr);

/* Whether small probes reach a willing node, and those of the full size do not. */
bool jumbo_peer_is_narrow(const struct jumbo_probes *probes, const struct jumbo_peer *peer);
