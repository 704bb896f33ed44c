#include "lib/flow/aggregate/observations.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "lib/base/addr.h"
#include "lib/base/array.h"
#include "lib/base/log.h"

#define LABELS_MAX 256

struct connection_key {
	struct tuple tuple;
	uint32_t proto;
};

/* All that the nodes at both ends have said about one connection. */
struct observed_connection {
	struct connection_key key;
	struct observed_peer *ends[2];
	bool local[2]; /* the node of that end has reported it */
	bool passed, dropped, answered;
	bool exempt; /* from policy, as traffic from a node to its own pod */
	struct observed_connection *next;
	struct hash_node node;
};

/* These differ between a workload's pods, or change when it is rolled out. */
static const char *const unstable_labels[] = {
	"pod-template-hash",
	"pod-template-generation",
	"controller-revision-hash",
	"controller-uid",
	"job-name",
	"rollouts-pod-template-hash",
	"statefulset.kubernetes.io/pod-name",
	"apps.kubernetes.io/pod-index",
	"batch.kubernetes.io/controller-uid",
	"batch.kubernetes.io/job-name",
	"batch.kubernetes.io/job-completion-index",
	"app.kubernetes.io/version",
	"helm.sh/chart",
	"topology.kubernetes.io/region",
	"topology.kubernetes.io/zone",
	NULL,
};

static struct flow_name *stable_name(const struct flow_name *pod)
{
	const char *items[2 * LABELS_MAX];
	struct name_spec spec = {
		.kind = NAME_POD,
		.namespace = pod->namespace,
		.name = *pod->workload ? pod->workload : pod->name,
		.items = items,
	};

	for (size_t i = 0; i + 1 < pod->item_count && spec.item_count < ARRAY_SIZE(items); i += 2) {
		if (flow_word_index(unstable_labels, pod->items[i]) >= 0)
			continue;
		items[spec.item_count++] = pod->items[i];
		items[spec.item_count++] = pod->items[i + 1];
	}
	return flow_name_new(&spec);
}

static char *key_of(const struct flow_name *pods, const struct ip_addr *addr)
{
	char *key = NULL;
	size_t size;
	FILE *text = open_memstream(&key, &size);

	if (!text)
		return NULL;
	fprintf(text, pods ? "%s" : "~%s", pods ? pods->namespace : addr_text(addr));
	for (size_t i = 0; pods && i < pods->item_count; i++)
		fprintf(text, "\n%s", pods->items[i]);
	if (fclose(text))
		free(take(key));
	return key;
}

static struct observed_peer *peer_of(struct observations *observations, struct flow_name *name,
				     const struct ip_addr *addr)
{
	bool is_pod = flow_name_kind(name) == NAME_POD && *name->namespace;
	AUTO(flow_name_unref)
	struct flow_name *own = is_pod ? stable_name(name) : flow_name_ref(name);
	AUTO(free) char *key = is_pod && !own ? NULL : key_of(is_pod ? own : NULL, addr);
	struct observed_peer *peer;

	if (!key)
		return NULL;
	peer = hash_find_string(&observations->peer_index, key);
	if (!peer) {
		peer = calloc(1, sizeof(*peer) + strlen(key) + 1);
		if (!peer)
			return NULL;
		memcpy(peer->key, key, strlen(key));
		if (!is_pod)
			peer->addr = *addr;
		hash_add_string(&observations->peer_index, peer, node, key);
		LL_PREPEND(observations->peers, peer);
	}
	if (!peer->name)
		peer->name = take(own);
	return peer;
}

/* Other pods at the same address mean that the tuple has been reused. */
static bool contradicts(const struct observed_peer *known, const struct observed_peer *seen)
{
	return known != seen && peer_is_pods(known) && peer_is_pods(seen);
}

static struct observed_connection *connection_of(struct observations *observations,
						 const struct flow *flow,
						 struct observed_peer *const ends[2])
{
	const struct connection_key key = { flow->tuple, flow->proto };
	struct observed_connection *connection =
		hash_find(&observations->by_tuple, &key, sizeof(key));

	if (connection && !contradicts(connection->ends[0], ends[0]) &&
	    !contradicts(connection->ends[1], ends[1]))
		return connection;
	if (connection)
		hash_remove(&observations->by_tuple, connection);
	connection = calloc(1, sizeof(*connection));
	if (!connection)
		return NULL;
	*connection = (struct observed_connection){ .key = key, .ends = { ends[0], ends[1] } };
	hash_add(&observations->by_tuple, connection, node, key);
	LL_PREPEND(observations->connections, connection);
	return connection;
}

static void update_connection(struct observed_connection *connection, const struct flow *flow,
			      struct observed_peer *const ends[2])
{
	bool dropped = flow->event == EVENT_DROP, ingress = flow->flags & FLOW_INGRESS;
	const bool local[2] = { !ingress, dropped ? ingress : flow->via == VIA_POD };

	/* A node may see a new pod's packets before it has heard of the pod. */
	for (size_t i = 0; i < 2; i++) {
		if (peer_is_pods(ends[i]))
			connection->ends[i] = ends[i];
		connection->local[i] |= local[i];
	}
	connection->passed |= !dropped;
	connection->answered |= flow->packets[1] > 0;
	connection->dropped |= dropped || (flow->event == EVENT_END && flow->proto == IPPROTO_TCP &&
					   flow->reason == END_UNANSWERED);
	connection->exempt |= flow_name_kind(flow->names[FLOW_SOURCE]) == NAME_HOST && local[1];
}

int observations_add(struct observations *observations, const struct flow *flow)
{
	struct observed_connection *connection = NULL;
	struct observed_peer *ends[2];

	if (flow->event == EVENT_DNS || flow->flags & FLOW_REPLY ||
	    addr_is_unset(&flow->tuple.saddr) || addr_is_unset(&flow->tuple.daddr))
		return 0;
	if (!observations->begin_ns || flow->time_ns < observations->begin_ns)
		observations->begin_ns = flow->time_ns;
	if (flow->time_ns > observations->end_ns)
		observations->end_ns = flow->time_ns;

	ends[0] = peer_of(observations, flow->names[FLOW_SOURCE], &flow->tuple.saddr);
	ends[1] = peer_of(observations, flow->names[FLOW_DESTINATION], &flow->tuple.daddr);
	if (ends[0] && ends[1])
		connection = connection_of(observations, flow, ends);
	if (!connection)
		return fail(-ENOMEM, "out of memory");
	update_connection(connection, flow, ends);
	return 0;
}

static int compare_peers(const struct observed_peer *a, const struct observed_peer *b)
{
	return a == b ? 0 : strcmp(a->key, b->key);
}

static int compare_rules(const void *left, const void *right)
{
	const struct observed_rule *a = left, *b = right;

	return compare_peers(a->subject, b->subject) ?:
		       a->egress - b->egress ?:
		       compare_peers(a->peer, b->peer) ?: a->port - b->port ?: a->proto - b->proto;
}

static void add_rules(struct observations *observations,
		      const struct observed_connection *connection)
{
	uint32_t proto = connection->key.proto;

	if (!connection->passed || (connection->dropped && !connection->answered) ||
	    connection->exempt)
		return;
	if (proto != IPPROTO_TCP && proto != IPPROTO_UDP && proto != IPPROTO_SCTP) {
		observations->portless_count++;
		return;
	}
	for (size_t i = 0; i < 2 && connection->key.tuple.dport; i++) {
		/* A remote end counts too, since its peer may have other pods on this node. */
		if (!connection->ends[i]->is_subject)
			continue;
		observations->rules[observations->rule_count++] = (struct observed_rule){
			.subject = connection->ends[i],
			.peer = connection->ends[!i],
			.egress = i == 0,
			.proto = proto,
			.port = ntohs(connection->key.tuple.dport),
		};
	}
}

int observations_make_rules(struct observations *observations)
{
	const struct observed_connection *connection;
	size_t count = 0;

	LL_FOREACH(observations->connections, connection) {
		count++;
		for (size_t i = 0; i < 2; i++)
			connection->ends[i]->is_subject |=
				connection->local[i] && peer_is_pods(connection->ends[i]);
	}
	observations->rules = calloc(2 * count + 1, sizeof(*observations->rules));
	if (!observations->rules)
		return fail(-ENOMEM, "out of memory");
	LL_FOREACH(observations->connections, connection)
		add_rules(observations, connection);

	array_sort_unique(observations->rules, observations->rule_count, compare_rules);
	LL_SORT(observations->peers, compare_peers);
	return 0;
}

void observations_destroy(struct observations *observations)
{
	struct observed_connection *connection, *next;
	struct observed_peer *peer, *next_peer;

	hash_clear(&observations->by_tuple, NULL);
	hash_clear(&observations->peer_index, NULL);
	LL_FOREACH_SAFE(observations->connections, connection, next)
		free(connection);
	LL_FOREACH_SAFE(observations->peers, peer, next_peer) {
		flow_name_unref(peer->name);
		free(peer);
	}
	free(observations->rules);
}
