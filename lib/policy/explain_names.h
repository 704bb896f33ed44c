/* Looks up what a name in a query stands for: an address, a Service, a pod or a workload's pods. */
#pragma once

#include "lib/policy/explain.h"

/* Exactly one of the last three is set. */
struct lookup {
	const char *text;
	struct ip_addr addr;
	const struct kube_service *service;
	ARRAY(, const struct kube_pod *) pods; /* sorted by name */
};

/* `out` starts as zeroes, and needs clearing after a failure too. */
int lookup_name(const struct store *store, const char *text, struct lookup *out,
		struct parse_error *error);

static inline void auto_lookup_clear(struct lookup *lookup)
{
	free(lookup->pods.items);
}
