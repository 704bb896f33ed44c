/*
 * Judges one connection at one pod straight from the policies, keeping the reasons. It shares the
 * selectors with the compiler but none of its classes, so each is a check on the other.
 */
#pragma once

#include "lib/policy/select.h"
#include "weft/maps.h"

/* One end of a connection. */
struct end {
	struct party party;
	struct ip_addr addr; /* unset for a pod that has none yet */
};

struct connection {
	struct end from, to;
	enum family family;
	uint8_t protocol;
	uint16_t port; /* 0 for a protocol without ports */
};

enum outcome {
	OUTCOME_NOT_REACHED,
	OUTCOME_NOT_SELECTED, /* no policy of the layer applies to the pod */
	OUTCOME_NO_MATCH,
	OUTCOME_ACCEPT,
	OUTCOME_DENY,
	OUTCOME_PASS,
	OUTCOME_ISOLATED,
};

struct layer_result {
	enum outcome outcome;
	const struct source *source; /* with `rule`, what matched; else NULL */
	size_t rule;
};

struct judgement {
	enum verdict verdict;
	enum layer decider; /* LAYER_COUNT if nothing had a say */
	enum enforcement enforcement;
	struct layer_result layers[LAYER_COUNT];
	struct sources sources;
	bool lacked_address; /* a block was tried on a pod that has no address */
};

/* For a pod's end: `from` on egress, `to` on ingress. The caller frees out->sources.items. */
void evaluate(const struct store *store, const struct policy_settings *settings,
	      const struct connection *connection, enum direction direction, struct judgement *out);

/* Whoever the store has at an address. In a pod range, nobody means a pod that is not known. */
struct end end_at(const struct store *store, const struct policy_settings *settings,
		  const struct ip_addr *addr);
