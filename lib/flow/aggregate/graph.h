/*
 * Sums of traffic between parties. A connection's records carry running totals, and come from the
 * nodes at both of its ends; each byte is counted once. A connection that one node let out and the
 * other dropped counts only as drops.
 */
#pragma once

#include <uthash.h>

#include "tools/cli/flow/input.h"

#define PARTY_ID_SIZE 600
#define TALLY_WINDOW_S 30

/* A pod, a workload, a node, a Service without backends, or something outside. */
struct party {
	enum name_kind kind;
	struct flow_name *name; /* of its first member; NULL for an address or a group */
	const char *label;	/* the part of `id` after any namespace */
	size_t index;		/* in order of appearance */
	UT_hash_handle hh;
	char id[]; /* "shop/cart", "node/aks-0", "svc/shop/db", "example.com" */
};

struct amounts {
	double connections;
	double bytes[2]; /* forward and reply */
	double count;	 /* of dropped packets, or of failed DNS answers */
};

enum edge_kind {
	EDGE_FORWARDED,
	EDGE_AUDIT,
	EDGE_DROPPED,
	EDGE_DNS_FAILURE, /* the destination is the name that was asked for */
};

struct edge_key {
	struct party *source;
	struct party *destination;
	uint32_t port;
	uint16_t reason; /* enum drop, or an rcode */
	uint8_t proto;
	uint8_t kind; /* enum edge_kind */
};

struct edge {
	struct edge_key key;
	struct amounts total;
	struct flow_name *service;
	struct flow_name *policies; /* that deny it */
	struct amounts *seconds;    /* in a sliding tally, the shares of the window's seconds */
	uint64_t used_ns;
	UT_hash_handle hh;
};

/* Zero it, then set the first two members. */
struct tally {
	bool by_workload; /* also groups the nodes, and outside addresses beyond the first few */
	bool sliding;	  /* totals cover only the last TALLY_WINDOW_S */

	struct party *parties;
	struct edge *edges;
	struct connection *connections;
	size_t outside_count;
	size_t party_count;
	uint64_t begin_ns; /* the time of the first record */
	uint64_t end_ns;
};

void tally_destroy(struct tally *tally);

/* Fits struct feed's on_record, with the tally as its context. Logs its failures. */
int tally_add(const struct feed_record *record, void *context);

/* Moves the end of the span forward. */
void tally_advance(struct tally *tally, uint64_t time_ns);

/* What the totals are divided by to give rates: at least 1. */
double tally_seconds(const struct tally *tally);

/* Whether anything is left of it. */
bool edge_is_live(const struct edge *edge);

/* "8080/TCP" or "ICMP". Returns out. */
#define EDGE_PORT_SIZE 24
char *edge_port_format(char out[EDGE_PORT_SIZE], const struct edge *edge);
#define edge_port_text(edge) edge_port_format((char[EDGE_PORT_SIZE]){ 0 }, edge)

/* Its ends, port, verdict, totals and rates. NULL without memory. */
cJSON *edge_to_json(const struct edge *edge, double seconds);
