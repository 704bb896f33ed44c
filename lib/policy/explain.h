/* Whether one pod or address reaches another, and why: the answer behind `weft explain`. */
#pragma once

#include "lib/base/json.h"
#include "lib/policy/names/learned.h"
#include "lib/policy/select.h"

struct explain_query {
	const struct store *store;
	const struct policy_settings *settings;
	const struct local_pods *local_pods; /* a running agent's; NULL for manifests alone */
	const struct egress_view *egress;    /* the same */
	const cJSON *gateways;		     /* that setting of the agents, or NULL */

	const char *from; /* an address, or [KIND/]NAMESPACE/NAME of a pod or a workload */
	const char *to;	  /* the same, svc/NAMESPACE/NAME, or a DNS name */
	const char *port; /* "80", "53/udp" or "icmp" */
	bool ipv6;	  /* where both ends have both families */

	/* A running agent's: appends what the local pod at an address has looked up. May be NULL.
	 */
	void (*list_learned)(void *context, const struct ip_addr *pod, struct learned_names *out);
	void *context;

	const cJSON *notes; /* a list to start the answer's notes with, or NULL */
};

/* Whether a word can be the KIND of a name: "svc", "pod", "deploy" and so on. */
bool explain_is_kind(const char *word);

/* Whether a destination is meant as a DNS name: it has a dot, and is no address or NS/NAME. */
bool explain_is_dns_name(const char *text);

/* The caller frees *out. -EINVAL or -ENOENT if the query makes no sense, with the cause. */
int explain(const struct explain_query *query, cJSON **out, struct parse_error *error);
