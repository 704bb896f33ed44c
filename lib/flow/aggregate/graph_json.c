/* The graph of traffic as JSON, which is also what the service map's page reads. */
#include <math.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/flow/aggregate/graph.h"
#include "lib/flow/record/dns.h"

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
	char text[VERTEX_ID_SIZE];

	snprintf(text, sizeof(text), "%s%s%s", namespace, *namespace ? "/" : "", name);
	if (key)
		cJSON_AddStringToObject(to, key, text);
	else if (to)
		cJSON_AddItemToArray(to, cJSON_CreateString(text));
}

static void add_health(cJSON *edge, const double health[HEALTH_COUNTS])
{
	static const char *const names[HEALTH_HANDSHAKE_US] = {
		[HEALTH_RETRANSMITS] = "retransmits",
		[HEALTH_REPLY_RETRANSMITS] = "replyRetransmits",
		[HEALTH_ZERO_WINDOWS] = "zeroWindows",
		[HEALTH_REPLY_ZERO_WINDOWS] = "replyZeroWindows",
		[HEALTH_RESETS] = "resets",
		[HEALTH_FAILED_CONNECTS] = "failedConnects",
		[HEALTH_HANDSHAKES] = "handshakes",
	};
	cJSON *json = cJSON_AddObjectToObject(edge, "health");

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		cJSON_AddNumberToObject(json, names[i], fmax(0, round(health[i])));
	if (health[HEALTH_HANDSHAKES] > 0.5)
		cJSON_AddNumberToObject(
			json, "handshakeSeconds",
			round(health[HEALTH_HANDSHAKE_US] / health[HEALTH_HANDSHAKES]) / 1e6);
}

cJSON *edge_to_json(const struct edge *edge, double seconds)
{
	static const char *const verdicts[] = { "FORWARDED", "AUDIT", "DROPPED" };
	const struct amounts *total = &edge->total;
	const struct edge_key *key = &edge->key;
	cJSON *json = cJSON_CreateObject(), *policies;
	char time[FLOW_TIME_SIZE];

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
	if (edge->views && edge->views->last_ns)
		cJSON_AddStringToObject(json, "lastSeen",
					flow_time_format(time, edge->views->last_ns));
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
	if (edge->views)
		cJSON_AddNumberToObject(json, "recentBytesPerSecond",
					edge->views->bytes_per_second);
	if (key->proto == IPPROTO_TCP)
		add_health(json, total->health);
	return json;
}

static const char *kind_of(const struct vertex *vertex)
{
	if (vertex->name && vertex->kind == NAME_POD)
		return *vertex->name->workload_kind ? vertex->name->workload_kind : "Pod";
	if (strcmp(vertex->id, VERTEX_API_SERVER) == 0)
		return "ControlPlane";
	if (strcmp(vertex->id, VERTEX_UNNAMED_PODS) == 0)
		return "Pod";
	if (vertex->kind == NAME_WORLD)
		return "Outside";
	return vertex->kind == NAME_SERVICE ? "Service" : "Node";
}

static void add_vertex(cJSON *list, struct vertex *vertex)
{
	cJSON *json;

	if (vertex->listed)
		return;
	vertex->listed = true;
	json = cJSON_CreateObject();
	cJSON_AddStringToObject(json, "id", vertex->id);
	cJSON_AddStringToObject(json, "name", vertex->label);
	cJSON_AddStringToObject(json, "namespace", vertex->name ? vertex->name->namespace : "");
	cJSON_AddStringToObject(json, "kind", kind_of(vertex));
	cJSON_AddItemToArray(list, json);
}

bool graph_to_json(struct flow_graph *graph, cJSON *object)
{
	cJSON *nodes = cJSON_AddArrayToObject(object, "nodes");
	cJSON *edges = cJSON_AddArrayToObject(object, "edges");

	if (!nodes || !edges)
		return false;
	hash_for_each(struct vertex, vertex, &graph->vertices)
		vertex->listed = false;
	for (const struct edge *edge = graph->edges; edge; edge = edge->next) {
		if (edge->key.kind == EDGE_DNS_FAILURE || !edge_has_traffic(edge))
			continue;
		add_vertex(nodes, edge->key.source);
		add_vertex(nodes, edge->key.destination);
		cJSON_AddItemToArray(edges, edge_to_json(edge, graph_seconds(graph)));
	}
	return true;
}
