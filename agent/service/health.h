/*
 * The ports that load balancers probe, with kube-proxy's answers. A port that another process
 * holds is left to it, and taken over within HEALTH_RETRY_MS of becoming free. The answers are
 * kept in a file, from which `weft serve-health` answers on the same ports, and the next agent
 * until it has read the Services itself.
 */
#pragma once

#include "agent/core/agent.h"
#include "agent/service/proxy.h"

#define HEALTH_RETRY_MS 250

struct health_port {
	struct health_port *prev, *next;
	const struct owner *owner; /* NULL while the answer is an earlier agent's */
	const char *namespace;	   /* interned, like the name */
	const char *name;
	uint32_t restored_endpoints;
	uint16_t number;
	struct http_listener *listener;
	uint64_t first_try_ms;
	int error; /* of the last try */
	bool reported;
};

/* Zero it, then set the first two members. */
struct health {
	struct agent *agent;
	const char *address; /* of the node's own port; "" for none */
	struct http_listener *listener;
	int error; /* of the last try; -EADDRINUSE is taken for kube-proxy */
	struct health_port *ports;
	size_t unbound_count;
	time_t updated;	  /* when the tables last changed */
	bool was_leaving; /* what an earlier agent knew of the Node */
	char *saved;	  /* the file's text, or NULL if that is unknown */
	int save_error;
};

/* The port of an address as http_listener_open() takes it, 0 for "", or -EINVAL. */
int health_address_port(const char *address);

/* Follows a change of owner->health_port. */
void health_follow(struct health *health, const struct owner *owner, uint16_t old_port);

/*
 * Listens on the ports that it does not hold yet, and returns whether it gained any. Call it only
 * while the tables can serve.
 */
bool health_bind(struct health *health);

/* Restores an earlier agent's answers, until health_follow() or health_drop_restored() replaces
 * them. */
void health_restore(struct health *health);
void health_drop_restored(struct health *health);

/* If the file is missing, this also has the next health_save() write it. */
bool health_record_is_lost(struct health *health);

/* Writes the answers down if they have changed. Logs. */
int health_save(struct health *health);

void health_status(const struct health *health, struct status *status);
void health_clear(struct health *health);
