/*
 * Finds the names in a filter that are probably mistyped: those that no object in the cluster has.
 * A user may well ask for a pod that has been deleted, so the history is searched for them too.
 */
#pragma once

#include "lib/base/text.h"
#include "lib/flow/filter/filter.h"
#include "lib/flow/history/history.h"
#include "lib/kube/store/store.h"

/* Set the first five members and zero the rest. The store and history may change between steps. */
struct name_check {
	const struct filter *filter;
	const struct store *store;
	const struct history *history;
	const char *node;
	bool local_pods_only; /* the pods of other nodes are not to be considered */

	size_t term;
	enum {
		CHECK_NEXT_TERM,
		CHECK_STORE,
		CHECK_HISTORY,
		CHECK_SPELLING, /* looks for a similar name to suggest */
	} stage;
	unsigned int kinds;		  /* of the objects that remain to be searched */
	const struct kube_object *object; /* the last one searched; holds a reference */
	uint64_t cursor;		  /* the last record searched */
	struct nearest nearest;
	size_t offered;
	char suggestion[512];
};

/*
 * Examines one object or record, and returns false once every term has been checked. *finding is
 * NULL or one of these, which the caller frees:
 *
 *	{"term": N, "unknown": MESSAGE}		with "negated": true if the term is
 *	{"term": N, "remembered": true}		the name is real, whatever other nodes say
 */
bool name_check_step(struct name_check *check, cJSON **finding);

/* For a check that may be unfinished. */
void name_check_destroy(struct name_check *check);
