#include "lib/flow/aggregate/graph.h"

#include <errno.h>
#include <math.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "lib/base/addr.h"
#include "lib/base/log.h"

/* With by_workload, outside addresses past this many share one vertex. */
#define OUTSIDE_VERTICES_MAX 40
#define EDGES_MAX 200000

/* How far apart two nodes may date the start of one connection. */
#define SKEW_NS (2 * NS_PER_S)

/* A sliding graph forgets what has been silent for this long. */
#define FORGET_NS (300 * NS_PER_S)

/* The packet as it crosses between the nodes, which both of them know. */
struct connection_key {
	struct tuple tuple;
	uint32_t proto;
};

/* Only the newest connection with a key is in the table. Older ones follow it in `next`. */
struct connection {
	struct connection_key key;
	struct edge *edge; /* NULL while only a drop has been seen */
	struct {
		uint32_t node; /* a hash of its name */
		uint64_t start_ns;
	} views[2]; /* from the nodes that have reported it */
	size_t view_count;
	uint64_t used_ns;
	uint64_t reported[2]; /* the highest byte counts so far */
	uint32_t reported_health[HEALTH_COUNTS];
	struct amounts amounts;
	struct amounts counted; /* how much of `amounts` is in the edge */
	bool dropped;
	struct connection *next;
	struct hash_node node;
};

static void format_id(char id[VERTEX_ID_SIZE], const struct flow_graph *graph,
		      const struct flow_name *name, const struct ip_addr *addr)
{
	enum name_kind kind = flow_name_kind(name);

	if (!name)
		addr_format(id, addr);
	else if (kind == NAME_POD)
		snprintf(id, VERTEX_ID_SIZE, "%s/%s", name->namespace,
			 graph->by_workload && *name->workload ? name->workload : name->name);
	else if (kind == NAME_SERVICE)
		snprintf(id, VERTEX_ID_SIZE, "svc/%s/%s", name->namespace, name->name);
	else if ((kind == NAME_HOST || kind == NAME_NODE) && graph->by_workload)
		snprintf(id, VERTEX_ID_SIZE, "nodes");
	else if (kind == NAME_HOST || kind == NAME_NODE)
		snprintf(id, VERTEX_ID_SIZE, "node/%s", *name->name ? name->name : addr_text(addr));
	else
		snprintf(id, VERTEX_ID_SIZE, "%s", name->name);
}

static bool is_api_server(const struct flow_graph *graph, const struct ip_addr *addr, __be16 port)
{
	for (size_t i = 0; i < graph->api_server_count; i++)
		if (graph->api_server[i].port == port &&
		    addr_equal(&graph->api_server[i].addr, addr))
			return true;
	return false;
}

/* Its Service shows where it is, also for the clients that go there directly. */
void graph_learn_api_server(struct flow_graph *graph, const struct flow *flow)
{
	const struct flow_name *service = flow->names[FLOW_SERVICE];
	const struct tuple *tuple = &flow->tuple;

	if (!service || flow->flags & FLOW_REPLY || strcmp(service->name, "kubernetes") != 0 ||
	    strcmp(service->namespace, "default") != 0 ||
	    is_api_server(graph, &tuple->daddr, tuple->dport) ||
	    graph->api_server_count == GRAPH_API_ADDRESSES_MAX)
		return;
	graph->api_server[graph->api_server_count].addr = tuple->daddr;
	graph->api_server[graph->api_server_count++].port = tuple->dport;
}

/* Returns the name for the vertex, which is NULL for a group. A reply is turned round. */
static struct flow_name *choose_id(char id[VERTEX_ID_SIZE], const struct flow_graph *graph,
				   const struct flow *flow, bool client, bool unnamed_pod)
{
	bool reply = flow->flags & FLOW_REPLY, sender = client != reply;
	const struct ip_addr *addr = sender ? &flow->tuple.saddr : &flow->tuple.daddr;
	struct flow_name *name = flow->names[sender ? FLOW_SOURCE : FLOW_DESTINATION];
	const char *group = NULL;

	if (!name && !client && !reply && addr_equal(addr, &flow->other.daddr))
		name = flow->names[FLOW_SERVICE];
	format_id(id, graph, name, addr);
	if (!client && graph->by_workload &&
	    is_api_server(graph, addr, sender ? flow->tuple.sport : flow->tuple.dport))
		group = VERTEX_API_SERVER;
	else if (!graph->by_workload || flow_name_kind(name) != NAME_WORLD)
		return name;
	else if (!name && unnamed_pod)
		group = VERTEX_UNNAMED_PODS;
	else if (!name && client)
		group = "outside clients";
	else if (graph->outside_count >= OUTSIDE_VERTICES_MAX &&
		 !hash_find_string(&graph->vertices, id))
		group = client ? "outside clients" : "other destinations";
	if (group)
		snprintf(id, VERTEX_ID_SIZE, "%s", group);
	return group ? NULL : name;
}

void graph_vertex_id(char id[VERTEX_ID_SIZE], const struct flow_graph *graph,
		     const struct flow *flow, bool client)
{
	choose_id(id, graph, flow, client, false);
}

static struct vertex *vertex_of(struct flow_graph *graph, const char *id, struct flow_name *name)
{
	struct vertex *vertex = hash_find_string(&graph->vertices, id);

	if (vertex)
		return vertex;
	graph->outside_count += flow_name_kind(name) == NAME_WORLD;
	vertex = calloc(1, sizeof(*vertex) + strlen(id) + 1);
	if (!vertex)
		return NULL;
	memcpy(vertex->id, id, strlen(id));
	vertex->kind = flow_name_kind(name) == NAME_HOST ? NAME_NODE : flow_name_kind(name);
	vertex->name = flow_name_ref(name);
	vertex->label = vertex->id;
	if ((vertex->kind == NAME_POD || vertex->kind == NAME_SERVICE) && strchr(id, '/'))
		vertex->label = strrchr(vertex->id, '/') + 1;
	hash_add_string(&graph->vertices, vertex, node, id);
	return vertex;
}

static struct edge_key key_of(struct flow_graph *graph, const struct flow *flow,
			      enum edge_kind kind, bool unnamed_pod)
{
	bool reply = flow->flags & FLOW_REPLY;
	const struct tuple *tuple = &flow->tuple;
	struct edge_key key = { .proto = flow->proto, .kind = kind };
	char id[VERTEX_ID_SIZE];
	struct flow_name *name = choose_id(id, graph, flow, true, unnamed_pod);

	key.source = vertex_of(graph, id, name);
	name = choose_id(id, graph, flow, false, unnamed_pod);
	if (kind == EDGE_DNS_FAILURE) {
		name = flow->names[FLOW_MESSAGE];
		format_id(id, graph, name, &tuple->saddr);
	}
	key.destination = vertex_of(graph, id, name);
	if (flow_has_ports(flow))
		key.port = ntohs(reply ? tuple->sport : tuple->dport);
	key.reason = kind == EDGE_DROPPED ? flow->reason : flow->dns_rcode;
	return key;
}

static struct edge *edge_of(struct flow_graph *graph, const struct flow *flow, enum edge_kind kind,
			    bool unnamed_pod)
{
	struct edge_key key = key_of(graph, flow, kind, unnamed_pod);
	struct edge *edge;

	if (!key.source || !key.destination)
		return NULL;
	edge = hash_find(&graph->edge_index, &key, sizeof(key));
	if (!edge) {
		edge = calloc(1, sizeof(*edge) +
					 graph->sliding * GRAPH_WINDOW_S * sizeof(struct amounts));
		if (!edge)
			return NULL;
		edge->key = key;
		edge->seconds = graph->sliding ? (struct amounts *)(edge + 1) : NULL;
		key.source->references++;
		key.destination->references++;
		hash_add(&graph->edge_index, edge, node, key);
		DL_APPEND(graph->edges, edge);
	}
	if (!edge->service)
		edge->service = flow_name_ref(flow->names[FLOW_SERVICE]);
	if (!edge->policies && flow->flags & (FLOW_EGRESS_DENIED | FLOW_INGRESS_DENIED))
		edge->policies = flow_name_ref(
			flow->names[flow->flags & FLOW_EGRESS_DENIED ? FLOW_EGRESS_POLICIES
								     : FLOW_INGRESS_POLICIES]);
	edge->used_ns = graph->end_ns;
	return edge;
}

struct edge *graph_edge_of(struct flow_graph *graph, const struct flow *flow, bool unnamed_pod)
{
	enum edge_kind kind = flow->verdict == FLOW_AUDIT ? EDGE_AUDIT : EDGE_FORWARDED;

	return edge_of(graph, flow, flow->event == EVENT_DROP ? EDGE_DROPPED : kind, unnamed_pod);
}

static void amounts_add(struct amounts *sum, const struct amounts *more, double factor)
{
	sum->connections += factor * more->connections;
	sum->bytes[0] += factor * more->bytes[0];
	sum->bytes[1] += factor * more->bytes[1];
	sum->count += factor * more->count;
	for (size_t i = 0; i < HEALTH_COUNTS; i++)
		sum->health[i] += factor * more->health[i];
}

static void edge_add(const struct flow_graph *graph, struct edge *edge, const struct amounts *more,
		     double factor)
{
	amounts_add(&edge->total, more, factor);
	if (edge->seconds)
		amounts_add(&edge->seconds[graph->end_ns / NS_PER_S % GRAPH_WINDOW_S], more,
			    factor);
	edge->used_ns = graph->end_ns;
}

/* If this is the other node's first report of the connection, it is noted as a second view. */
static bool is_same_connection(struct connection *connection, uint32_t node, uint64_t start_ns)
{
	uint64_t first_ns = connection->views[0].start_ns;

	for (size_t i = 0; i < connection->view_count; i++)
		if (connection->views[i].node == node && connection->edge)
			return connection->views[i].start_ns == start_ns;
	if (connection->view_count == ARRAY_SIZE(connection->views) ||
	    (first_ns > start_ns ? first_ns - start_ns : start_ns - first_ns) > SKEW_NS)
		return false;
	if (connection->views[0].node == node)
		connection->view_count = 0;
	connection->views[connection->view_count].node = node;
	connection->views[connection->view_count++].start_ns = start_ns;
	return true;
}

static struct connection *connection_of(struct flow_graph *graph, const struct flow *flow,
					const char *node_name)
{
	const struct connection_key key = { { flow->other.saddr, flow->tuple.daddr,
					      flow->other.sport, flow->tuple.dport },
					    flow->proto };
	bool dropped = flow->event == EVENT_DROP;
	uint32_t node = hash_bytes(node_name, strlen(node_name));
	struct connection *newest = hash_find(&graph->connections, &key, sizeof(key));
	struct connection *connection;

	LL_FOREACH(newest, connection)
		if (dropped || is_same_connection(connection, node, flow->start_ns))
			return connection;
	connection = calloc(1, sizeof(*connection));
	if (!connection)
		return NULL;
	*connection = (struct connection){
		.key = key,
		.views = { { node, dropped ? flow->time_ns : flow->start_ns } },
		.view_count = 1,
		.next = newest,
	};
	if (newest)
		hash_remove(&graph->connections, newest);
	hash_add(&graph->connections, connection, node, key);
	return connection;
}

/* The fraction of a connection's life that lies within the time that the graph covers. */
static double share_within(const struct flow_graph *graph, const struct flow *flow)
{
	uint64_t from_ns = graph->end_ns - (uint64_t)(graph_seconds(graph) * NS_PER_S);
	uint64_t last_ns = flow->start_ns + flow->duration_ns;

	if (flow->start_ns >= from_ns)
		return 1;
	return last_ns > from_ns ? (double)(last_ns - from_ns) / (double)flow->duration_ns : 0;
}

static void take_totals(struct connection *connection, const struct flow *flow, double share)
{
	for (size_t i = 0; i < 2; i++) {
		if (flow->bytes[i] <= connection->reported[i])
			continue;
		connection->amounts.bytes[i] +=
			share * (double)(flow->bytes[i] - connection->reported[i]);
		connection->reported[i] = flow->bytes[i];
	}
	for (size_t i = 0; i < HEALTH_COUNTS; i++) {
		uint32_t count = flow_health(flow, i);

		if (count <= connection->reported_health[i])
			continue;
		connection->amounts.health[i] +=
			(health_accrues(i) ? share : 1) * (count - connection->reported_health[i]);
		connection->reported_health[i] = count;
	}
	connection->amounts.connections = 1;
}

static int add_to_connection(struct flow_graph *graph, const struct flow *flow, const char *node)
{
	struct connection *connection = connection_of(graph, flow, node);
	struct amounts due = {};

	if (!connection)
		return -ENOMEM;
	connection->used_ns = graph->end_ns;
	if (flow->event == EVENT_DROP) {
		connection->dropped = true;
	} else {
		bool audited = flow->verdict == FLOW_AUDIT;

		take_totals(connection, flow, connection->edge ? 1 : share_within(graph, flow));

		/* Either node may be the one that knows of an audit, or of the Service. */
		if (connection->edge && audited && connection->edge->key.kind != EDGE_AUDIT) {
			edge_add(graph, take(connection->edge), &connection->counted, -1);
			connection->counted = due;
		}
		if (!connection->edge)
			connection->edge = graph_edge_of(graph, flow, false);
		if (!connection->edge)
			return -ENOMEM;
		if (!connection->edge->service)
			connection->edge->service = flow_name_ref(flow->names[FLOW_SERVICE]);
	}
	if (!connection->edge)
		return 0;
	/* A connection that was dropped and never answered carried no traffic. */
	if (!connection->dropped || connection->reported[1])
		due = connection->amounts;
	edge_add(graph, connection->edge, &due, 1);
	edge_add(graph, connection->edge, &connection->counted, -1);
	connection->counted = due;
	return 0;
}

static int add_one(struct flow_graph *graph, const struct flow *flow, enum edge_kind kind)
{
	struct edge *edge = edge_of(graph, flow, kind, false);

	if (!edge)
		return -ENOMEM;
	edge_add(graph, edge, &(struct amounts){ .count = 1 }, 1);
	return 0;
}

int graph_add(struct flow_graph *graph, const struct flow *flow, const char *node)
{
	bool reply = flow->flags & FLOW_REPLY;
	int error = 0;

	if (graph->edge_index.count > EDGES_MAX)
		return fail(-E2BIG, "more than %d kinds of traffic: add a filter", EDGES_MAX);
	if (!graph->begin_ns || flow->time_ns < graph->begin_ns)
		graph->begin_ns = flow->time_ns;
	graph_advance(graph, flow->time_ns);
	graph_learn_api_server(graph, flow);

	if (flow->event == EVENT_DROP)
		error = add_one(graph, flow, EDGE_DROPPED);
	if (flow->event == EVENT_DNS && flow->dns_rcode && !(flow->flags & FLOW_INGRESS))
		error = add_one(graph, flow, EDGE_DNS_FAILURE);
	if (!error && !flow_is_l7(flow) && !reply)
		error = add_to_connection(graph, flow, node);
	return error ? fail_errno(error, "cannot add up the flows") : 0;
}

/* Drops the part of a chain that was last used before the limit. */
static void prune_chain(struct connection **link, uint64_t limit_ns)
{
	while (*link) {
		struct connection *connection = *link;

		if (connection->used_ns >= limit_ns) {
			link = &connection->next;
			continue;
		}
		*link = connection->next;
		free(connection);
	}
}

static void vertex_free(void *entry)
{
	struct vertex *vertex = entry;

	flow_name_unref(vertex->name);
	free(vertex);
}

static void vertex_unref(struct flow_graph *graph, struct vertex *vertex)
{
	if (--vertex->references)
		return;
	hash_remove(&graph->vertices, vertex);
	vertex_free(vertex);
}

/* An edge is used whenever one of its connections is, so none is left pointing at a freed one. */
static void prune(struct flow_graph *graph, uint64_t limit_ns)
{
	struct edge *edge, *next_edge;

	hash_for_each(struct connection, connection, &graph->connections) {
		prune_chain(&connection->next, limit_ns);
		if (connection->used_ns >= limit_ns)
			continue;
		if (connection->next) {
			connection->edge = NULL;
			continue;
		}
		hash_remove(&graph->connections, connection);
		free(connection);
	}
	DL_FOREACH_SAFE(graph->edges, edge, next_edge) {
		if (edge->used_ns >= limit_ns)
			continue;
		DL_DELETE(graph->edges, edge);
		hash_remove(&graph->edge_index, edge);
		vertex_unref(graph, edge->key.source);
		vertex_unref(graph, edge->key.destination);
		flow_name_unref(edge->service);
		flow_name_unref(edge->policies);
		free(edge->views);
		free(edge);
	}
}

void graph_advance(struct flow_graph *graph, uint64_t time_ns)
{
	uint64_t from = graph->end_ns / NS_PER_S, to = time_ns / NS_PER_S;

	if (time_ns <= graph->end_ns)
		return;
	graph->end_ns = time_ns;
	if (!graph->sliding || from == to)
		return;
	for (struct edge *edge = graph->edges; edge; edge = edge->next) {
		for (uint64_t second = from + 1; second <= to && second <= from + GRAPH_WINDOW_S;
		     second++)
			edge->seconds[second % GRAPH_WINDOW_S] = (struct amounts){};
		edge->total = (struct amounts){};
		for (size_t i = 0; i < GRAPH_WINDOW_S; i++)
			amounts_add(&edge->total, &edge->seconds[i], 1);
	}
	if (from / GRAPH_WINDOW_S != to / GRAPH_WINDOW_S && time_ns > FORGET_NS)
		prune(graph, time_ns - FORGET_NS);
}

void graph_destroy(struct flow_graph *graph)
{
	prune(graph, UINT64_MAX);
	hash_clear(&graph->vertices, vertex_free);
}

double graph_seconds(const struct flow_graph *graph)
{
	double seconds = graph->begin_ns ? (double)(graph->end_ns - graph->begin_ns) / NS_PER_S : 0;

	return fmax(1, graph->sliding ? fmin(seconds, GRAPH_WINDOW_S) : seconds);
}

bool edge_has_traffic(const struct edge *edge)
{
	const struct amounts *total = &edge->total;

	return total->connections > 0.5 || total->count > 0.5 ||
	       total->bytes[0] + total->bytes[1] > 0.5;
}
