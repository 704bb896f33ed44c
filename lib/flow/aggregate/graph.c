#include "lib/flow/aggregate/graph.h"

#include <assert.h>
#include <errno.h>
#include <math.h>
#include <netinet/in.h>
#include <string.h>
#include <utlist.h>

#include "lib/flow/record/dns.h"
#include "lib/base/addr.h"
#include "lib/base/log.h"

#define OUTSIDE_PARTIES_MAX 40
#define EDGES_MAX 200000

/* How far apart two nodes may date the start of one connection. */
#define SKEW_NS (2 * NS_PER_S)

/* A sliding tally forgets what has been silent for this long. */
#define FORGET_NS (300 * NS_PER_S)

/* The packet as it crosses between the nodes, which both of them know. */
struct connection_key {
	struct tuple tuple;
	uint32_t proto;
};

/* Connections that had the same key hang off the first, newest first. */
struct connection {
	struct connection_key key;
	struct edge *edge; /* NULL while only a drop has been seen */
	struct {
		uint32_t node;
		uint64_t start_ns;
	} views[2];
	size_t view_count;
	uint64_t used_ns;
	uint64_t reported[2];
	struct amounts amounts;
	struct amounts counted; /* what the edge holds of them */
	bool stopped;
	struct connection *next;
	UT_hash_handle hh;
};

static bool is_outside(const struct tally *tally, const struct flow_name *name)
{
	return tally->by_workload && flow_name_kind(name) == NAME_WORLD;
}

static void format_id(char id[PARTY_ID_SIZE], const struct tally *tally,
		      const struct flow_name *name, const struct ip_addr *addr)
{
	enum name_kind kind = flow_name_kind(name);

	if (kind == NAME_POD)
		snprintf(id, PARTY_ID_SIZE, "%s/%s", name->namespace,
			 tally->by_workload && *name->workload ? name->workload : name->name);
	else if (kind == NAME_SERVICE)
		snprintf(id, PARTY_ID_SIZE, "svc/%s/%s", name->namespace, name->name);
	else if ((kind == NAME_HOST || kind == NAME_NODE) && tally->by_workload)
		snprintf(id, PARTY_ID_SIZE, "nodes");
	else if (kind == NAME_HOST || kind == NAME_NODE)
		snprintf(id, PARTY_ID_SIZE, "node/%s", *name->name ? name->name : addr_text(addr));
	else
		snprintf(id, PARTY_ID_SIZE, "%s", name ? name->name : addr_text(addr));
}

static struct party *party_of(struct tally *tally, struct flow_name *name,
			      const struct ip_addr *addr, bool is_source)
{
	char id[PARTY_ID_SIZE];
	struct party *party;
	const char *slash;

	format_id(id, tally, name, addr);
	HASH_FIND_STR(tally->parties, id, party);
	if (is_outside(tally, name) &&
	    ((is_source && !name) || (!party && tally->outside_count++ >= OUTSIDE_PARTIES_MAX))) {
		snprintf(id, sizeof(id), is_source ? "outside clients" : "other destinations");
		name = NULL;
		HASH_FIND_STR(tally->parties, id, party);
	}
	if (party)
		return party;
	party = calloc(1, sizeof(*party) + strlen(id) + 1);
	if (!party)
		return NULL;
	memcpy(party->id, id, strlen(id));
	party->kind = flow_name_kind(name) == NAME_HOST ? NAME_NODE : flow_name_kind(name);
	party->name = flow_name_ref(name);
	slash = party->kind == NAME_POD || party->kind == NAME_SERVICE ? strrchr(party->id, '/')
								       : NULL;
	party->label = slash ? slash + 1 : party->id;
	party->index = tally->party_count++;
	HASH_ADD_KEYPTR(hh, tally->parties, party->id, strlen(party->id), party);
	return party;
}

/* A reply is turned round, so that an edge always runs from client to server. */
static struct edge_key key_of(struct tally *tally, const struct flow *flow, enum edge_kind kind)
{
	bool reply = flow->flags & FLOW_REPLY;
	const struct tuple *tuple = &flow->tuple;
	struct flow_name *client = flow->names[reply ? FLOW_DESTINATION : FLOW_SOURCE];
	struct flow_name *server = flow->names[reply ? FLOW_SOURCE : FLOW_DESTINATION];
	struct edge_key key = { .proto = flow->proto, .kind = kind };

	if (kind == EDGE_DNS_FAILURE)
		server = flow->names[FLOW_MESSAGE];
	else if (!server && !reply && addr_equal(&tuple->daddr, &flow->other.daddr))
		server = flow->names[FLOW_SERVICE];
	key.source = party_of(tally, client, reply ? &tuple->daddr : &tuple->saddr, true);
	key.destination = party_of(tally, server, reply ? &tuple->saddr : &tuple->daddr, false);
	if (flow_has_ports(flow))
		key.port = ntohs(reply ? tuple->sport : tuple->dport);
	key.reason = kind == EDGE_DROPPED ? flow->reason : flow->dns_rcode;
	return key;
}

static struct edge *edge_of(struct tally *tally, const struct flow *flow, enum edge_kind kind)
{
	struct edge_key key = key_of(tally, flow, kind);
	struct edge *edge;

	if (!key.source || !key.destination)
		return NULL;
	HASH_FIND(hh, tally->edges, &key, sizeof(key), edge);
	if (!edge) {
		edge = calloc(1, sizeof(*edge) +
					 tally->sliding * TALLY_WINDOW_S * sizeof(struct amounts));
		if (!edge)
			return NULL;
		edge->key = key;
		edge->seconds = tally->sliding ? (struct amounts *)(edge + 1) : NULL;
		HASH_ADD(hh, tally->edges, key, sizeof(key), edge);
	}
	if (!edge->service)
		edge->service = flow_name_ref(flow->names[FLOW_SERVICE]);
	if (!edge->policies && flow->flags & (FLOW_EGRESS_DENIED | FLOW_INGRESS_DENIED))
		edge->policies = flow_name_ref(
			flow->names[flow->flags & FLOW_EGRESS_DENIED ? FLOW_EGRESS_POLICIES
								     : FLOW_INGRESS_POLICIES]);
	edge->used_ns = tally->end_ns;
	return edge;
}

static void amounts_add(struct amounts *sum, const struct amounts *more, double factor)
{
	sum->connections += factor * more->connections;
	sum->bytes[0] += factor * more->bytes[0];
	sum->bytes[1] += factor * more->bytes[1];
	sum->count += factor * more->count;
}

static void edge_add(const struct tally *tally, struct edge *edge, const struct amounts *more,
		     double factor)
{
	amounts_add(&edge->total, more, factor);
	if (edge->seconds)
		amounts_add(&edge->seconds[tally->end_ns / NS_PER_S % TALLY_WINDOW_S], more,
			    factor);
	edge->used_ns = tally->end_ns;
}

static uint32_t hash_of(const char *text)
{
	unsigned int hash;

	HASH_VALUE(text, strlen(text), hash);
	return hash;
}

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

static struct connection *connection_of(struct tally *tally, const struct feed_record *record)
{
	const struct flow *flow = &record->flow;
	const struct connection_key key = { { flow->other.saddr, flow->tuple.daddr,
					      flow->other.sport, flow->tuple.dport },
					    flow->proto };
	bool dropped = flow->event == EVENT_DROP;
	uint32_t node = hash_of(record->node);
	struct connection *newest, *connection;

	HASH_FIND(hh, tally->connections, &key, sizeof(key), newest);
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
		HASH_DEL(tally->connections, newest);
	HASH_ADD(hh, tally->connections, key, sizeof(key), connection);
	return connection;
}

/* Of a connection that began before the span, only the share of its life within the span. */
static double share_within(const struct tally *tally, const struct flow *flow)
{
	uint64_t from_ns = tally->end_ns - (uint64_t)(tally_seconds(tally) * NS_PER_S);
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
	connection->amounts.connections = 1;
}

static int add_to_connection(struct tally *tally, const struct feed_record *record)
{
	struct connection *connection = connection_of(tally, record);
	const struct flow *flow = &record->flow;
	struct amounts due = {};

	if (!connection)
		return -ENOMEM;
	connection->used_ns = tally->end_ns;
	if (flow->event == EVENT_DROP) {
		connection->stopped = true;
	} else {
		bool audited = flow->verdict == FLOW_AUDIT;

		take_totals(connection, flow, connection->edge ? 1 : share_within(tally, flow));

		/* Either node may be the one that knows of an audit, or of the Service. */
		if (connection->edge && audited && connection->edge->key.kind != EDGE_AUDIT) {
			edge_add(tally, take(connection->edge), &connection->counted, -1);
			connection->counted = due;
		}
		if (!connection->edge)
			connection->edge =
				edge_of(tally, flow, audited ? EDGE_AUDIT : EDGE_FORWARDED);
		if (!connection->edge)
			return -ENOMEM;
		if (!connection->edge->service)
			connection->edge->service = flow_name_ref(flow->names[FLOW_SERVICE]);
	}
	if (!connection->edge)
		return 0;
	if (!connection->stopped || connection->reported[1])
		due = connection->amounts;
	edge_add(tally, connection->edge, &due, 1);
	edge_add(tally, connection->edge, &connection->counted, -1);
	connection->counted = due;
	return 0;
}

static int add_one(struct tally *tally, const struct flow *flow, enum edge_kind kind)
{
	struct edge *edge = edge_of(tally, flow, kind);

	if (!edge)
		return -ENOMEM;
	edge_add(tally, edge, &(struct amounts){ .count = 1 }, 1);
	return 0;
}

int tally_add(const struct feed_record *record, void *context)
{
	const struct flow *flow = &record->flow;
	struct tally *tally = context;
	bool reply = flow->flags & FLOW_REPLY;
	int error = 0;

	if (HASH_COUNT(tally->edges) > EDGES_MAX)
		return fail(-E2BIG, "more than %d kinds of traffic: add a filter", EDGES_MAX);
	if (!tally->begin_ns || flow->time_ns < tally->begin_ns)
		tally->begin_ns = flow->time_ns;
	tally_advance(tally, flow->time_ns);

	if (flow->event == EVENT_DROP)
		error = add_one(tally, flow, EDGE_DROPPED);
	if (flow->event == EVENT_DNS && flow->dns_rcode && !(flow->flags & FLOW_INGRESS))
		error = add_one(tally, flow, EDGE_DNS_FAILURE);
	if (!error && flow->event != EVENT_DNS && !reply)
		error = add_to_connection(tally, record);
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

static void prune_parties(struct tally *tally)
{
	struct party *party, *next;

	HASH_ITER(hh, tally->parties, party, next)
		party->index = SIZE_MAX;
	tally->party_count = 0;
	for (const struct edge *edge = tally->edges; edge; edge = edge->hh.next)
		edge->key.source->index = edge->key.destination->index = 0;
	HASH_ITER(hh, tally->parties, party, next) {
		if (party->index != SIZE_MAX) {
			party->index = tally->party_count++;
			continue;
		}
		assert(tally->parties);
		HASH_DEL(tally->parties, party);
		flow_name_unref(party->name);
		free(party);
	}
}

/* An edge is used whenever one of its connections is, so none is left pointing at a freed one. */
static void prune(struct tally *tally, uint64_t limit_ns)
{
	struct connection *connection, *next_connection;
	struct edge *edge, *next_edge;

	HASH_ITER(hh, tally->connections, connection, next_connection) {
		prune_chain(&connection->next, limit_ns);
		if (connection->used_ns >= limit_ns)
			continue;
		if (connection->next) {
			connection->edge = NULL;
			continue;
		}
		assert(tally->connections);
		HASH_DEL(tally->connections, connection);
		free(connection);
	}
	HASH_ITER(hh, tally->edges, edge, next_edge) {
		if (edge->used_ns >= limit_ns)
			continue;
		assert(tally->edges);
		HASH_DEL(tally->edges, edge);
		flow_name_unref(edge->service);
		flow_name_unref(edge->policies);
		free(edge);
	}
	prune_parties(tally);
}

void tally_advance(struct tally *tally, uint64_t time_ns)
{
	uint64_t from = tally->end_ns / NS_PER_S, to = time_ns / NS_PER_S;

	if (time_ns <= tally->end_ns)
		return;
	tally->end_ns = time_ns;
	if (!tally->sliding || from == to)
		return;
	for (struct edge *edge = tally->edges; edge; edge = edge->hh.next) {
		for (uint64_t second = from + 1; second <= to && second <= from + TALLY_WINDOW_S;
		     second++)
			edge->seconds[second % TALLY_WINDOW_S] = (struct amounts){};
		edge->total = (struct amounts){};
		for (size_t i = 0; i < TALLY_WINDOW_S; i++)
			amounts_add(&edge->total, &edge->seconds[i], 1);
	}
	if (from / TALLY_WINDOW_S != to / TALLY_WINDOW_S && time_ns > FORGET_NS)
		prune(tally, time_ns - FORGET_NS);
}

void tally_destroy(struct tally *tally)
{
	prune(tally, UINT64_MAX);
}

double tally_seconds(const struct tally *tally)
{
	double seconds = tally->begin_ns ? (double)(tally->end_ns - tally->begin_ns) / NS_PER_S : 0;

	return fmax(1, tally->sliding ? fmin(seconds, TALLY_WINDOW_S) : seconds);
}

bool edge_is_live(const struct edge *edge)
{
	const struct amounts *total = &edge->total;

	return total->connections > 0.5 || total->count > 0.5 ||
	       total->bytes[0] + total->bytes[1] > 0.5;
}

char *edge_port_format(char out[EDGE_PORT_SIZE], const struct edge *edge)
{
	if (edge->key.port)
		snprintf(out, EDGE_PORT_SIZE, "%u/%s", edge->key.port, proto_text(edge->key.proto));
	else
		proto_format(out, edge->key.proto);
	return out;
}

static void add_qualified(cJSON *to, const char *key, const char *namespace, const char *name)
{
	char text[PARTY_ID_SIZE];

	snprintf(text, sizeof(text), "%s%s%s", namespace, *namespace ? "/" : "", name);
	if (key)
		cJSON_AddStringToObject(to, key, text);
	else if (to)
		cJSON_AddItemToArray(to, cJSON_CreateString(text));
}

cJSON *edge_to_json(const struct edge *edge, double seconds)
{
	static const char *const verdicts[] = { "FORWARDED", "AUDIT", "DROPPED" };
	const struct amounts *total = &edge->total;
	const struct edge_key *key = &edge->key;
	cJSON *json = cJSON_CreateObject(), *policies;

	cJSON_AddStringToObject(json, "source", key->source->id);
	if (key->kind == EDGE_DNS_FAILURE) {
		cJSON_AddStringToObject(json, "query", key->destination->id);
		cJSON_AddStringToObject(json, "rcode", dns_rcode_name(key->reason));
		cJSON_AddNumberToObject(json, "count", total->count);
		return json;
	}
	cJSON_AddStringToObject(json, "destination", key->destination->id);
	cJSON_AddStringToObject(json, "port", edge_port_text(edge));
	cJSON_AddStringToObject(json, "verdict", verdicts[key->kind]);
	if (edge->service)
		add_qualified(json, "service", edge->service->namespace, edge->service->name);
	policies = edge->policies ? cJSON_AddArrayToObject(json, "deniedBy") : NULL;
	for (size_t i = 0; policies && i < edge->policies->item_count; i += POLICY_ITEMS)
		add_qualified(policies, NULL, edge->policies->items[i + 1],
			      edge->policies->items[i + 2]);
	if (key->kind == EDGE_DROPPED) {
		cJSON_AddStringToObject(json, "reason", flow_word(flow_drops, key->reason));
		cJSON_AddNumberToObject(json, "packets", total->count);
		return json;
	}
	cJSON_AddNumberToObject(json, "connections", fmax(0, round(total->connections)));
	cJSON_AddNumberToObject(json, "bytes", fmax(0, round(total->bytes[0])));
	cJSON_AddNumberToObject(json, "replyBytes", fmax(0, round(total->bytes[1])));
	cJSON_AddNumberToObject(json, "bytesPerSecond",
				fmax(0, round((total->bytes[0] + total->bytes[1]) / seconds)));
	return json;
}
