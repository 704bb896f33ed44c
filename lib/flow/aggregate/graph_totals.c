/*
 * Adds totals to a graph. Each node on a connection's path counts it, and there are no tuples left
 * to match. So the clients' nodes, the servers' nodes and those between are summed apart, and an
 * edge gets the largest sum, which is right whichever nodes were heard.
 */
#include <errno.h>
#include <math.h>

#include "lib/base/log.h"
#include "lib/flow/aggregate/graph.h"

static bool is_seen_from(const struct flow *flow, enum edge_view view)
{
	bool by_client = !(flow->flags & FLOW_INGRESS);
	bool by_server =
		flow->via == VIA_POD || flow_name_kind(flow->names[FLOW_DESTINATION]) == NAME_HOST;

	if (view == VIEW_BETWEEN)
		return !by_client && !by_server;
	return view == VIEW_CLIENT ? by_client : by_server;
}

static bool is_also_denied(const struct flow_graph *graph, const struct edge *edge)
{
	struct edge_key key = edge->key;

	key.kind = EDGE_DROPPED;
	key.reason = DROP_POLICY_DENIED;
	if (hash_find(&graph->edge_index, &key, sizeof(key)))
		return true;
	key.reason = DROP_POLICY_DENY;
	return hash_find(&graph->edge_index, &key, sizeof(key));
}

static void add_to_view(struct edge *edge, enum edge_view view, const struct total *total)
{
	double *sums = edge->views->sums[view];

	for (size_t i = 0; i < 2; i++) {
		sums[i] += (double)total->counts[TOTAL_BYTES + i];
		edge->total.bytes[i] = fmax(edge->total.bytes[i], sums[i]);
	}
	sums[2] += (double)total->counts[TOTAL_CONNECTIONS];
	edge->total.connections = fmax(edge->total.connections, sums[2]);
	sums[3] += (double)total->bytes_per_second;
	edge->views->bytes_per_second = fmax(edge->views->bytes_per_second, sums[3]);
}

static int add_total(struct flow_graph *graph, const struct total *total)
{
	const struct flow *flow = &total->flow;
	bool dropped = flow->event == EVENT_DROP;
	uint64_t last_ns = total->packet_ns;
	struct edge *edge;

	/* The node of that pod has the same connections, with the name. */
	if (total->unnamed_pod && !dropped)
		return 0;
	edge = graph_edge_of(graph, flow, total->unnamed_pod);
	if (!edge || (!edge->views && !(edge->views = calloc(1, sizeof(*edge->views)))))
		return -ENOMEM;

	/* What one node let out and the other denied is no traffic. */
	if (!dropped && !is_seen_from(flow, VIEW_SERVER) && is_also_denied(graph, edge))
		last_ns = total->answered_ns;
	if (!last_ns)
		return 0;
	if (last_ns > edge->views->last_ns)
		edge->views->last_ns = last_ns;
	edge->total.count += (double)total->counts[TOTAL_DROPS];
	for (size_t i = 0; i < HEALTH_COUNTS; i++)
		edge->total.health[i] += (double)total->counts[TOTAL_HEALTH + i];
	for (enum edge_view view = 0; view < VIEW_COUNT && !dropped; view++)
		if (is_seen_from(flow, view))
			add_to_view(edge, view, total);
	return 0;
}

int graph_add_totals(struct flow_graph *graph, const struct totals_list *list)
{
	int error = 0;

	if (!graph->begin_ns || (list->span.from_ns && list->span.from_ns < graph->begin_ns))
		graph->begin_ns = list->span.from_ns;
	graph_advance(graph, list->span.to_ns);
	for (size_t i = 0; i < list->count; i++)
		graph_learn_api_server(graph, &list->items[i].flow);
	for (int drops = 1; drops >= 0; drops--)
		for (size_t i = 0; i < list->count && !error; i++)
			if ((list->items[i].flow.event == EVENT_DROP) == drops)
				error = add_total(graph, &list->items[i]);
	return error ? fail_errno(error, "cannot add up the flows") : 0;
}
