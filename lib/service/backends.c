#include "lib/service/backends.h"

#include <errno.h>

enum hint {
	HINT_NODE = 1 << 0,
	HINT_ZONE = 1 << 1,
};

/* 0 if the slice does not have the port. */
static uint16_t slice_port(const struct kube_slice *slice, const struct kube_service_port *port)
{
	for (size_t i = 0; i < slice->port_count; i++) {
		if (slice->ports[i].name == port->name &&
		    slice->ports[i].protocol == port->protocol)
			return slice->ports[i].port;
	}
	return 0;
}

static int list_endpoints(struct backends *out, const struct backend_query *query)
{
	const struct kube_object *service = &query->service->meta;

	for (const struct kube_slice *slice =
		     store_first_slice(query->store, service->namespace, service->name);
	     slice; slice = store_next_slice(slice)) {
		uint16_t port = slice->family == query->family ? slice_port(slice, query->port) : 0;

		for (size_t i = 0; port && i < slice->endpoint_count; i++) {
			if (!array_push(out->items, out->count, { &slice->endpoints[i], port, 0 }))
				return -ENOMEM;
		}
	}
	return 0;
}

static bool has_hint(const struct kube_endpoint *endpoint, size_t first, size_t count,
		     const char *name)
{
	for (size_t i = first; i < first + count; i++) {
		if (endpoint->hints[i] == name)
			return true;
	}
	return false;
}

/* The kinds of hint by which the endpoint is meant for the query's node. */
static unsigned int matching_hints(const struct kube_endpoint *endpoint,
				   const struct backend_query *query)
{
	unsigned int hints = 0;

	if (has_hint(endpoint, endpoint->zone_hint_count, endpoint->node_hint_count, query->node))
		hints |= HINT_NODE;
	if (has_hint(endpoint, 0, endpoint->zone_hint_count, query->zone))
		hints |= HINT_ZONE;
	return hints;
}

/*
 * The kind of hint to obey, or 0. A kind counts only if every ready endpoint has such a hint, and
 * at least one of those matches. Node hints come before zone hints.
 */
static unsigned int usable_hint(const struct backends *backends, const struct backend_query *query)
{
	unsigned int complete = HINT_NODE | HINT_ZONE, matching = 0;

	for (size_t i = 0; i < backends->count; i++) {
		const struct kube_endpoint *endpoint = backends->items[i].endpoint;

		if (!endpoint->ready)
			continue;
		if (!endpoint->node_hint_count)
			complete &= ~HINT_NODE;
		if (!endpoint->zone_hint_count)
			complete &= ~HINT_ZONE;
		matching |= matching_hints(endpoint, query);
	}
	return complete & matching & HINT_NODE ? HINT_NODE : complete & matching;
}

static bool is_local(const struct kube_endpoint *endpoint, const struct backend_query *query)
{
	return query->node && endpoint->node == query->node;
}

/* Returns every role that it gave. */
static unsigned int assign_ready(struct backends *backends, const struct backend_query *query)
{
	unsigned int hint = usable_hint(backends, query), given = 0;

	for (size_t i = 0; i < backends->count; i++) {
		struct backend *backend = &backends->items[i];

		if (!backend->endpoint->ready)
			continue;
		if (!hint || hint & matching_hints(backend->endpoint, query))
			backend->roles = BACKEND_CLUSTER;
		else
			backend->roles = BACKEND_KEEPS_FLOWS;
		if (is_local(backend->endpoint, query))
			backend->roles |= BACKEND_LOCAL | BACKEND_LOCAL_READY;
		given |= backend->roles;
	}
	return given;
}

static void assign_terminating(struct backends *backends, const struct backend_query *query,
			       unsigned int vacant_roles)
{
	for (size_t i = 0; i < backends->count; i++) {
		struct backend *backend = &backends->items[i];

		if (!backend->endpoint->serving || !backend->endpoint->terminating)
			continue;
		backend->roles |= BACKEND_KEEPS_FLOWS | (vacant_roles & BACKEND_CLUSTER);
		if (is_local(backend->endpoint, query))
			backend->roles |= vacant_roles & BACKEND_LOCAL;
	}
}

int service_backends(struct backends *out, const struct backend_query *query)
{
	int error = list_endpoints(out, query);

	if (!error)
		assign_terminating(out, query, ~assign_ready(out, query));
	return error;
}
