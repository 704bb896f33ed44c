/*
 * Keeps the Service tables equal to what Services and hostPorts ask for. A change marks one owner,
 * and only marked owners are compiled again. It has no clock and no event loop of its own.
 */
#pragma once

#include "agent/service/tables.h"
#include "agent/endpoint/endpoint.h"
#include "lib/base/hash_index.h"
#include "lib/service/compile.h"

/* Interned. The endpoint is set for a pod's hostPorts, and NULL for a Service. */
struct owner_key {
	const char *namespace;
	const char *name;
	const struct endpoint *endpoint;
};

/* A Service, or a pod with hostPorts. Read-only outside the proxy, like the structs below. */
struct owner {
	struct hash_node node;
	struct owner_key key;
	struct claim *claims;
	struct owner *next_marked;
	char *problem; /* why the tables do not hold all that it asks for, or NULL */
	int64_t rank;  /* among claims of one kind, the lowest wins */
	uint32_t local_endpoints;
	uint16_t health_port;
	bool marked;
	bool retry; /* the problem is a refused write, which may succeed later */
	bool gone;
};

/* An owner's request for a frontend. Several owners may claim the same one, and one wins. */
struct claim {
	struct claim *next; /* of the same owner */
	struct claim *next_on_frontend;
	struct owner *owner;
	struct frontend *frontend;
	const char *port_name; /* interned, or NULL */
	enum frontend_kind kind;
	bool active; /* it is the frontend's claim that was last written, or tried */
	bool wanted; /* by the plan that is being applied */
};

/* Called from within proxy_run() and proxy_add_endpoint(). Neither may be NULL. */
struct proxy_hooks {
	/* owner->problem appeared, changed or became NULL. */
	void (*problem)(const struct owner *owner, void *context);
	/* owner->health_port changed. */
	void (*health_port)(const struct owner *owner, uint16_t old_port, void *context);
	void *context;
};

struct proxy {
	const struct store *store;
	struct service_tables *tables;
	struct proxy_hooks hooks;
	struct service_node node;
	struct hash_index owners;
	struct owner *marked, **marked_tail;
	size_t problem_count;
	size_t retry_count;
	bool missed; /* memory ran out while marking */
	bool synced; /* every owner has been updated once, and the tables have been pruned */
};

int proxy_new(struct proxy **out, const struct store *store, struct service_tables *tables,
	      const struct proxy_hooks *hooks);

/* The tables still point to the freed claims, so close them next. */
void proxy_free(struct proxy *proxy);
DEFINE_AUTO(struct proxy *, proxy_free)

/* The strings need not be interned. Marks every Service if anything differs. */
int proxy_set_node(struct proxy *proxy, const struct service_node *node);

/* Takes a Service or an EndpointSlice that was added, replaced or removed; also NULL. */
void proxy_mark(struct proxy *proxy, const struct kube_object *object);

/* Marks the owners whose writes were refused. */
void proxy_retry(struct proxy *proxy);

/*
 * Updates up to `limit` marked owners, and says whether work is left. Call it only once the store
 * has synced: the first time that none is left, it removes the frontends that nobody asks for.
 */
bool proxy_run(struct proxy *proxy, unsigned int limit);

/* hostPorts are written at once if `now` is set, and otherwise by proxy_run(). */
int proxy_add_endpoint(struct proxy *proxy, const struct endpoint *endpoint, bool now);
void proxy_remove_endpoint(struct proxy *proxy, const struct endpoint *endpoint);

/* The active claim of exactly this frontend, or NULL. */
const struct claim *proxy_active_claim(const struct proxy *proxy, const struct frontend_key *key);
