/*
 * What load balancers' probes are told, in kube-proxy's words. The agent keeps its answers in a
 * file, for the next agent and for `weft serve-health`.
 */
#pragma once

#include "lib/base/array.h"
#include "lib/base/json.h"
#include "lib/http/listener.h"

#define HEALTH_RECORD_NAME "health.json"
#define HEALTH_RECORD_VERSION 1

struct service_health {
	const char *namespace;
	const char *name;
	uint16_t port;
	uint32_t local_endpoints;
	bool listening;	    /* the agent had the port, and not kube-proxy */
	const cJSON *links; /* the ifindexes of those endpoints that are Weft's pods */
};

/* The strings and links belong to `json`. */
struct health_record {
	cJSON *json;
	const char *address; /* of the node's own port; "" unless the agent had it */
	bool node_leaving;
	ARRAY(, struct service_health) services;
};

/* Fills a zeroed record. Returns 0, -EBADMSG or the errno of reading, and does not log. */
int health_record_load(struct health_record *record, const char *path);
void health_record_clear(struct health_record *record);
#define auto_health_record_clear health_record_clear

void health_answer_node(const char *path, bool leaving, time_t updated,
			struct http_listener_reply *reply);
void health_answer_service(const char *namespace, const char *name, uint32_t local_endpoints,
			   struct http_listener_reply *reply);
