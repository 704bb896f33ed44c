#include "lib/flow/aggregate/observations.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/text.h"
#include "lib/policy/names/pattern.h"

#define DNS_PORT 53

/* A pod is a new peer when its labels change. */
static char *key_of(const struct flow_name *pod, const struct ip_addr *addr)
{
	uint32_t hashes[2] = {};

	if (!pod)
		return strdup(addr_text(addr));
	for (size_t i = 0; i < pod->item_count; i++) {
		hashes[1] = hash_bytes(pod->items[i], strlen(pod->items[i]));
		hashes[0] = hash_bytes(hashes, sizeof(hashes));
	}
	return text_printf("%s/%s/%s/%x", pod->namespace, pod->workload, pod->name, hashes[0]);
}

static struct observed_peer *find_or_add(struct observations *observations,
					 const struct flow_name *pod, const struct ip_addr *addr)
{
	AUTO(free) char *key = key_of(pod, addr);
	struct observed_peer *peer = key ? hash_find_string(&observations->peers, key) : NULL;

	if (peer || !key)
		return peer;
	peer = calloc(1, sizeof(*peer) + strlen(key) + 1);
	if (!peer)
		return NULL;
	memcpy(peer->key, key, strlen(key));
	if (!pod)
		peer->addr = *addr;
	peer->leader = peer;
	hash_add_string(&observations->peers, peer, node, key);
	return peer;
}

static struct observed_peer *peer_of(struct observations *observations, struct flow_name *name,
				     const struct ip_addr *addr)
{
	struct observed_peer *peer = find_or_add(observations, NULL, addr);

	if (peer && flow_name_kind(name) == NAME_POD && *name->namespace) {
		peer->was_a_pods = true;
		peer = find_or_add(observations, name, addr);
	}
	if (peer && !peer->name)
		peer->name = flow_name_ref(name);
	return peer;
}

/* Another pod at the same address means that the tuple has been reused. */
static bool contradicts(const struct observed_peer *known, const struct observed_peer *seen)
{
	return peer_is_pods(known) && peer_is_pods(seen) && known->name->hash != seen->name->hash;
}

static struct observed_connection *add_connection(struct observations *observations,
						  const struct flow *flow,
						  struct observed_peer *const ends[2])
{
	struct observed_connection *connection = calloc(1, sizeof(*connection));

	if (!connection || !array_push(observations->connections.items,
				       observations->connections.count, connection)) {
		free(connection);
		return NULL;
	}
	*connection = (struct observed_connection){ .key = { flow->tuple, flow->proto },
						    .ends = { ends[0], ends[1] } };
	return connection;
}

static struct observed_connection *connection_of(struct observations *observations,
						 const struct flow *flow,
						 struct observed_peer *const ends[2])
{
	const struct connection_key key = { flow->tuple, flow->proto };
	struct observed_connection *connection =
		hash_find(&observations->by_tuple, &key, sizeof(key));

	ends[0]->is_recent = ends[1]->is_recent = true;
	if (connection && !contradicts(connection->ends[0], ends[0]) &&
	    !contradicts(connection->ends[1], ends[1]))
		return connection;
	if (connection)
		hash_remove(&observations->by_tuple, connection);
	connection = add_connection(observations, flow, ends);
	if (connection)
		hash_add(&observations->by_tuple, connection, node, key);
	return connection;
}

/* Both policy languages take a name of two or more labels that start and end with no - or _. */
static bool is_domain(const struct flow_name *name)
{
	char text[NAME_TEXT_MAX + 1];

	if (!name || name->kind != NAME_WORLD || !name_normalize(text, name->name))
		return false;
	for (const char *at = text; *at; at++) {
		if (strchr("-_", *at) && (at == text || at[-1] == '.' || at[1] == '.' || !at[1]))
			return false;
	}
	return strchr(text, '.');
}

static void update_connection(struct observed_connection *connection, const struct flow *flow,
			      struct observed_peer *const ends[2])
{
	bool dropped = flow->event == EVENT_DROP, ingress = flow->flags & FLOW_INGRESS;
	const bool local[2] = { !ingress, dropped ? ingress : flow->via == VIA_POD };

	/* A node may see a new pod's packets before it has heard of the pod, or of its labels. */
	for (size_t i = 0; i < 2; i++) {
		if (peer_is_pods(ends[i]) &&
		    (!peer_is_pods(connection->ends[i]) || ends[i]->name->item_count))
			connection->ends[i] = ends[i];
		connection->local[i] |= local[i];
	}
	if (!connection->domain && is_domain(flow->names[FLOW_DESTINATION]))
		connection->domain = flow_name_ref(flow->names[FLOW_DESTINATION]);
	connection->passed |= !dropped;
	connection->answered |= flow->packets[1] > 0;
	if (dropped)
		connection->failure = flow_word(flow_drops, flow->reason);
	if (!connection->failure && flow->event == EVENT_END && flow->proto == IPPROTO_TCP &&
	    flow->reason == END_UNANSWERED)
		connection->failure = "no answer";
	connection->from_node |= flow_name_kind(flow->names[FLOW_SOURCE]) == NAME_HOST &&
				 (local[1] || (dropped && peer_is_pods(ends[1])));
	connection->is_dns |=
		ntohs(flow->tuple.dport) == DNS_PORT || ntohs(flow->other.dport) == DNS_PORT;
}

static bool is_api_server(const struct observations *observations, const struct ip_addr *addr,
			  uint16_t port)
{
	for (size_t i = 0; i < observations->api_server.count; i++) {
		const struct api_endpoint *endpoint = &observations->api_server.items[i];

		if (endpoint->port == port && addr_equal(&endpoint->addr, addr))
			return true;
	}
	return false;
}

int observations_add_api_server(struct observations *observations, const struct ip_addr *addr,
				uint16_t port)
{
	if (is_api_server(observations, addr, port))
		return 0;
	return array_push(observations->api_server.items, observations->api_server.count,
			  { *addr, port })
		       ? 0
		       : -ENOMEM;
}

/*
 * A total cannot be matched with the other node's drops connection by connection. So what the
 * client's node let out to a pod counts only if it was answered, or the server's node delivered it.
 */
static void judge_total(struct observed_connection *connection, const struct total *total)
{
	const struct flow *flow = &total->flow;

	if (flow->event == EVENT_DROP) {
		if (flow->reason == DROP_POLICY_DENIED || flow->reason == DROP_POLICY_DENY)
			connection->time_ns = total->packet_ns;
		return;
	}
	connection->answered = total->answered_ns;
	connection->failure = NULL;
	if (!total->answered_ns && ((flow->proto == IPPROTO_TCP && total->settled) ||
				    (!connection->local[1] && peer_is_pods(connection->ends[1]))))
		connection->failure = "no answer";
	else if (total->answered_ns && !connection->local[1])
		connection->time_ns = total->answered_ns;
	else
		connection->time_ns = total->packet_ns;
}

/* `total` is NULL for a single record. */
static int add(struct observations *observations, const struct flow *flow,
	       const struct total *total)
{
	const struct flow_name *service = flow->names[FLOW_SERVICE];
	struct observed_connection *connection = NULL;
	struct observed_peer *ends[2];

	if (flow_is_l7(flow) || flow->flags & FLOW_REPLY || addr_is_unset(&flow->tuple.saddr) ||
	    addr_is_unset(&flow->tuple.daddr))
		return 0;
	ends[0] = peer_of(observations, flow->names[FLOW_SOURCE], &flow->tuple.saddr);
	ends[1] = peer_of(observations, flow->names[FLOW_DESTINATION], &flow->tuple.daddr);
	if (ends[0] && ends[1])
		connection = total ? add_connection(observations, flow, ends)
				   : connection_of(observations, flow, ends);
	if (!connection)
		return -ENOMEM;
	update_connection(connection, flow, ends);
	if (total)
		judge_total(connection, total);

	if (flow->event == EVENT_DROP || !service || strcmp(service->namespace, "default") != 0 ||
	    strcmp(service->name, "kubernetes") != 0)
		return 0;
	return observations_add_api_server(observations, &flow->tuple.daddr,
					   ntohs(flow->tuple.dport));
}

int observations_add(struct observations *observations, const struct flow *flow)
{
	return add(observations, flow, NULL);
}

/* A rule for an unnamed pod's address would admit whichever pod gets that address next. */
int observations_add_total(struct observations *observations, const struct total *total)
{
	return total->unnamed_pod ? 0 : add(observations, &total->flow, total);
}

int peer_compare(const struct observed_peer *a, const struct observed_peer *b)
{
	if (!a || !b)
		return ORDER(!a, !b);
	if (a->workload && b->workload)
		return strcmp(a->workload->key, b->workload->key);
	return ORDER(!a->workload, !b->workload) ?: addr_compare(&a->addr, &b->addr);
}

static int compare_pods(const void *left, const void *right)
{
	const struct observed_peer *const *a = left, *const *b = right;

	return peer_compare(*a, *b);
}

static int group_pods(struct observations *observations, struct workloads *workloads)
{
	AUTO(free) struct observed_peer **pods = NULL;
	size_t count = 0;

	hash_for_each(struct observed_peer, peer, &observations->peers) {
		if (!peer_is_pods(peer))
			continue;
		peer->workload = workloads_find(workloads, peer->name);

		/* The cluster's objects know better than a day-old pod which labels are in use. */
		if (peer->workload && (!peer->must_exist ||
				       (peer->workload->declared && !peer->workload->pods.count)))
			peer->workload = workloads_add_pod(workloads, peer->name);
		if (!peer->workload || !array_push(pods, count, peer))
			return -ENOMEM;
	}
	array_sort(pods, count, compare_pods);
	for (size_t i = 1; i < count; i++) {
		if (pods[i]->workload == pods[i - 1]->workload)
			pods[i]->leader = pods[i - 1]->leader;
	}
	return 0;
}

/* A pod's late packet to a probe that its node has closed looks like a connection to the node. */
static bool is_probe(const struct observations *observations,
		     const struct observed_connection *connection)
{
	const struct tuple *tuple = &connection->key.tuple;
	const struct connection_key key = {
		{ tuple->daddr, tuple->saddr, tuple->dport, tuple->sport }, connection->key.proto
	};
	const struct observed_connection *reverse =
		hash_find(&observations->by_tuple, &key, sizeof(key));

	return connection->from_node || (key.proto == IPPROTO_TCP && reverse && reverse->from_node);
}

static bool is_gone(const struct observed_peer *peer)
{
	return peer->must_exist && !peer->workload->declared;
}

static int add_links(struct observations *observations,
		     const struct observed_connection *connection)
{
	struct observed_link link = {
		.from = connection->ends[0]->leader,
		.to = connection->ends[1]->leader,
		.failure = connection->passed && connection->answered ? NULL : connection->failure,
		.time_ns = connection->time_ns,
		.proto = connection->key.proto,
		.port = ntohs(connection->key.tuple.dport),
	};

	for (size_t i = 0; i < 2; i++) {
		const struct observed_peer *end = connection->ends[i];

		end->leader->is_subject |=
			connection->local[i] && peer_is_pods(end) && !is_gone(end);
		if (is_gone(end)) {
			link.failure = "one end no longer exists";
			link.time_ns = 0;
		}
	}
	if (!link.failure && !link.time_ns)
		link.time_ns = UINT64_MAX;
	if (link.proto != IPPROTO_TCP && link.proto != IPPROTO_UDP && link.proto != IPPROTO_SCTP) {
		observations->portless_count += !link.failure;
		return 0;
	}
	if (!link.port)
		return 0;
	if (link.proto == IPPROTO_TCP && is_api_server(observations, &link.to->addr, link.port))
		link.to = NULL;
	if (observations->by_name && connection->domain && !link.failure && !peer_is_pods(link.to))
		link.domain = connection->domain->name;
	if (!array_push(observations->links.items, observations->links.count, link))
		return -ENOMEM;

	/* A resolver asks again over TCP on the rare day that an answer is too large for UDP. */
	if (!connection->is_dns || link.proto != IPPROTO_UDP || link.failure)
		return 0;
	link.proto = IPPROTO_TCP;
	return array_push(observations->links.items, observations->links.count, link) ? 0 : -ENOMEM;
}

static int compare_ends(const struct observed_link *a, const struct observed_link *b)
{
	if (a->domain || b->domain)
		return peer_compare(a->from, b->from) ?: ORDER(!b->domain, !a->domain) ?: a->port - b->port ?: a->proto - b->proto ?: strcasecmp(a->domain, b->domain);
	return peer_compare(a->from, b->from) ?:
		       peer_compare(a->to, b->to) ?: a->port - b->port ?: a->proto - b->proto;
}

/*
 * Among links with the same ends, one that worked comes first, unless only a total has it and a
 * policy has denied it since.
 */
static int compare_links(const void *left, const void *right)
{
	const struct observed_link *a = left, *b = right;

	return compare_ends(a, b) ?: ORDER(b->time_ns, a->time_ns) ?: strcmp(a->failure ?: "", b->failure ?: "");
}

int observations_make_links(struct observations *observations, struct workloads *workloads)
{
	int err = group_pods(observations, workloads);
	struct observed_link *links;
	size_t count = 0;

	for (size_t i = 0; i < observations->connections.count && !err; i++) {
		if (!is_probe(observations, observations->connections.items[i]))
			err = add_links(observations, observations->connections.items[i]);
	}
	links = observations->links.items;
	array_sort(links, observations->links.count, compare_links);
	for (size_t i = 0; i < observations->links.count; i++) {
		if (!count || compare_ends(&links[count - 1], &links[i]))
			links[count++] = links[i];
	}
	observations->links.count = count;
	return err;
}

static void peer_free(void *peer)
{
	flow_name_unref(((struct observed_peer *)peer)->name);
	free(peer);
}

void observations_destroy(struct observations *observations)
{
	hash_clear(&observations->by_tuple, NULL);
	hash_clear(&observations->peers, peer_free);
	for (size_t i = 0; i < observations->connections.count; i++) {
		flow_name_unref(observations->connections.items[i]->domain);
		free(observations->connections.items[i]);
	}
	free(observations->connections.items);
	free(observations->api_server.items);
	free(observations->links.items);
}
