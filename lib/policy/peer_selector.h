/*
 * A peer selector is one test that rules apply to the other end of a connection, such as "is it
 * among these peers?". Rules that apply the same test share one selector. All that the rules can
 * know about an address is the list of selectors that it matches.
 */
#pragma once

#include "lib/base/hash_index.h"
#include "lib/policy/select.h"

/* The numbers are part of the ids in the kernel's tables, so new kinds go at the end. */
enum peer_selector_kind {
	SELECT_PEERS,	    /* is it among a rule's peers? */
	SELECT_NAMED_PORT,  /* which port has it under this name? The value is PORT_MATCH(). */
	SELECT_UNKNOWN_POD, /* might it be a pod whose labels are not known? */

	/* The reconciler supplies the matches of these two. Their value names a peer class. */
	SELECT_INHERITED, /* which class did the previous agent give it? */
	SELECT_PINNED,	  /* as which class must one outdated rule set go on seeing it? */
};

#define PORT_MATCH(protocol, port) ((uint64_t)(protocol) << 16 | (port))

/* The pointers are interned, or NULL. */
struct peer_selector_key {
	const struct kube_peer *peers;
	const char *name; /* of the port, or of the namespace that the peers are relative to */
	uint32_t peer_count;
	enum peer_selector_kind kind;
	uint64_t pin; /* tells one SELECT_PINNED from another */
};

struct peer_selector {
	struct hash_node node;
	struct peer_selector_key key;
	uint64_t digest;
	uint32_t references;
	bool has_pods, has_nodes, has_networks;
	bool has_outside; /* some of its networks leave out pods and nodes */
	bool restricts; /* a Deny or Pass rule has used it, so a missed match could widen access */

	/* Set through classify.h. */
	bool active;
	uint32_t indexed_parts;

	/* The reconciler's. */
	uint32_t users; /* rule sets that need it to be active */
	bool ready;	/* every address has been tested against it, and has its class */
	bool failed;	/* some address that it matters to has found no room */
};

struct match {
	struct peer_selector *selector;
	uint64_t value;
};

/* In the order of match_compare(). */
ARRAY(matches, struct match);

/* Finds the selector in a table, or adds it. Either way it takes a reference. */
struct peer_selector *peer_selector_get(struct hash_index *table,
					const struct peer_selector_key *key);
void peer_selector_put(struct hash_index *table, struct peer_selector *selector);

/* Appends the matches that follow from the owner's labels and ports, unsorted. */
void peer_selector_test(struct peer_selector *selector, const struct ip_owner *owner,
			struct matches *out);

/* Whether any pod of the owner's namespace could match. */
bool peer_selector_reaches(const struct peer_selector *selector, const struct ip_owner *owner);

int match_compare(const void *left, const void *right);
void matches_add(struct matches *matches, struct peer_selector *selector, uint64_t value);

/* Returns a match of this selector, or NULL. */
const struct match *matches_find(const struct matches *matches,
				 const struct peer_selector *selector);

/* The id of a peer class is made from this. */
uint64_t matches_digest(const struct matches *matches);

/* Steps through the selectors on which two lists differ. `at` starts as zeroes. NULL ends it. */
struct peer_selector *matches_next_difference(const struct matches *a, const struct matches *b,
					      size_t at[2]);
