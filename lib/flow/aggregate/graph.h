/*
 * Adds flow records up into a graph of who talks to whom, for weft top and weft map.
 *
 * A connection's records carry running totals, and come from the nodes at both of its ends, but
 * each byte is counted once. A connection that one node let out and the other dropped counts only
 * as drops.
 */
#pragma once

#include "lib/base/hash_index.h"
#include "lib/flow/aggregate/totals.h"

#define VERTEX_ID_SIZE 600
#define GRAPH_WINDOW_S 30
#define GRAPH_API_ADDRESSES_MAX 16

#define VERTEX_API_SERVER "API server"
#define VERTEX_UNNAMED_PODS "unnamed pods"

/* A pod, a workload, a node, a Service without backends, or something outside. */
struct vertex {
	enum name_kind kind;
	struct flow_name *name; /* of its first member; NULL for an address or a group */
	const char *label;	/* the part of `id` after any namespace */
	size_t references;	/* from edges */
	bool listed;		/* scratch for graph_to_json() */
	struct hash_node node;
	char id[]; /* "shop/cart", "node/aks-0", "svc/shop/db", "example.com" */
};

struct amounts {
	double connections;
	double bytes[2]; /* forward and reply */
	double count;	 /* of dropped packets, or of failed DNS answers */
	double health[HEALTH_COUNTS];
};

enum edge_kind {
	EDGE_FORWARDED,
	EDGE_AUDIT,
	EDGE_DROPPED,
	EDGE_DNS_FAILURE, /* the destination is the name that was asked for */
};

/* An edge runs from the client to the server. */
struct edge_key {
	struct vertex *source;
	struct vertex *destination;
	uint32_t port;
	uint16_t reason; /* enum drop, or an rcode */
	uint8_t proto;
	uint8_t kind; /* enum edge_kind */
};

enum edge_view {
	VIEW_CLIENT,
	VIEW_SERVER,
	VIEW_BETWEEN,
	VIEW_COUNT,
};

/* What totals add to an edge. */
struct edge_views {
	double sums[VIEW_COUNT][4]; /* bytes, reply bytes, connections and the recent rate */
	double bytes_per_second;    /* recently */
	uint64_t last_ns;
};

struct edge {
	struct edge_key key;
	struct amounts total;
	struct flow_name *service;
	struct flow_name *policies; /* those that deny it */
	struct amounts *seconds;    /* in a sliding graph, what each second added */
	struct edge_views *views;   /* NULL unless totals were added */
	uint64_t used_ns;
	struct hash_node node;
	struct edge *prev, *next;
};

/* Zero it, then set the first two members. */
struct flow_graph {
	bool by_workload; /* one vertex for a workload's pods, and one for all nodes */
	bool sliding;	  /* totals cover only the last GRAPH_WINDOW_S */

	struct edge *edges; /* a list, in order of appearance; callers may sort it */
	struct hash_index edge_index;
	struct hash_index vertices;
	struct hash_index connections;
	size_t outside_count; /* of vertices for addresses and names outside the cluster */
	uint64_t begin_ns;    /* the time of the first record */
	uint64_t end_ns;
	struct {
		struct ip_addr addr;
		__be16 port;
	} api_server[GRAPH_API_ADDRESSES_MAX];
	size_t api_server_count;
};

void graph_destroy(struct flow_graph *graph);

/* The node is the one that made the record. Logs its failures. */
int graph_add(struct flow_graph *graph, const struct flow *flow, const char *node);

/* Tells it that time has passed, which moves a sliding window. */
void graph_advance(struct flow_graph *graph, uint64_t time_ns);

/* The time that the totals cover, but at least 1, so that they can be divided by it. */
double graph_seconds(const struct flow_graph *graph);

/* False if its traffic has left the window, or has turned out to be drops. */
bool edge_has_traffic(const struct edge *edge);

/* The id of the vertex that the graph has, or would have, for the flow's client or server. */
void graph_vertex_id(char id[VERTEX_ID_SIZE], const struct flow_graph *graph,
		     const struct flow *flow, bool client);

/* ---- graph_totals.c ---- */

/* For a graph by workload, after its last record. Logs its failure. */
int graph_add_totals(struct flow_graph *graph, const struct totals_list *list);

/* These two in graph.c are for it. The edge is NULL without memory. */
void graph_learn_api_server(struct flow_graph *graph, const struct flow *flow);
struct edge *graph_edge_of(struct flow_graph *graph, const struct flow *flow, bool unnamed_pod);

/* ---- graph_json.c ---- */

/* "8080/TCP" or "ICMP". Returns out. */
#define EDGE_PORT_SIZE 24
char *edge_port_format(char out[EDGE_PORT_SIZE], const struct edge *edge);
#define edge_port_text(edge) edge_port_format((char[EDGE_PORT_SIZE]){ 0 }, edge)

/* Its ends, port, verdict, totals and rates. NULL without memory. */
cJSON *edge_to_json(const struct edge *edge, double seconds);

/* Adds "nodes" and "edges" to an object, leaving out DNS failures. False without memory. */
bool graph_to_json(struct flow_graph *graph, cJSON *object);
