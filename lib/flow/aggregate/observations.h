/*
 * Turns flow records into the links that a policy must allow, for weft policy suggest.
 *
 * The pods of one workload form one peer. A peer is a subject, and gets a policy, only if some
 * record comes from the node of one of its pods: the other peers' traffic is known only in part.
 */
#pragma once

#include "lib/flow/aggregate/workloads.h"
#include "lib/flow/aggregate/totals.h"

/* A pod or an address. Once the links are made, one pod of each workload stands for them all. */
struct observed_peer {
	struct flow_name *name; /* the pod's; or an address's, or NULL */
	struct ip_addr addr;	/* unset for a pod */
	bool was_a_pods;	/* some other record has a pod at this address */
	bool is_subject;
	bool is_recent;	 /* a record has it, and not only a total */
	bool must_exist; /* set by the caller: its links count only if the cluster has its workload
			  */

	struct workload *workload;
	struct observed_peer *leader; /* the pod that stands for the workload */
	struct hash_node node;
	char key[];
};

struct connection_key {
	struct tuple tuple;
	uint32_t proto;
};

/* All that the nodes at both ends have said about one connection. */
struct observed_connection {
	struct connection_key key;
	struct observed_peer *ends[2];
	bool local[2]; /* the node of that end has reported it */
	bool passed, answered;
	bool from_node; /* to a pod of that node, as a kubelet's probe is; policy never stops it */
	bool is_dns;
	struct flow_name *domain; /* under which the client looked the destination up */
	const char *failure;
	uint64_t time_ns; /* of a total: when it last worked or was denied; else 0 */
	struct hash_node node;
};

/* All the connections from one peer to one port of another. */
struct observed_link {
	struct observed_peer *from, *to; /* `to` is NULL for the API server */
	const char *failure; /* NULL if any of them worked, else a drop reason or "no answer" */
	const char *domain;  /* with `by_name`: what a rule is to name in place of `to`; or NULL */
	uint64_t time_ns;    /* among links with the same ends, the newest decides */
	uint8_t proto;
	uint16_t port;
};

struct api_endpoint {
	struct ip_addr addr;
	uint16_t port;
};

/* All zeroes is an empty one. */
struct observations {
	bool by_name; /* links to the world go by the DNS names that their clients looked up */
	struct hash_index peers;
	ARRAY(, struct observed_connection *) connections;
	struct hash_index by_tuple; /* the newest connection with each */
	ARRAY(, struct api_endpoint) api_server;

	/* Set by observations_make_links(), sorted by source, destination and port. Those with
	 * a domain come last of their source's, by port. */
	ARRAY(, struct observed_link) links;
	size_t portless_count; /* connections of protocols that a NetworkPolicy cannot name */
};

static inline bool peer_is_pods(const struct observed_peer *peer)
{
	return peer && addr_is_unset(&peer->addr);
}

/* Workloads come first, then addresses, and then the API server. */
int peer_compare(const struct observed_peer *a, const struct observed_peer *b);

/* These return 0 or -ENOMEM. */
int observations_add(struct observations *observations, const struct flow *flow);
int observations_add_total(struct observations *observations, const struct total *total);
int observations_add_api_server(struct observations *observations, const struct ip_addr *addr,
				uint16_t port);
int observations_make_links(struct observations *observations, struct workloads *workloads);

void observations_destroy(struct observations *observations);
