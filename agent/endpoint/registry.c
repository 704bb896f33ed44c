/* The sandboxes in memory: their indexes and their observers. */
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "agent/endpoint/internal.h"

struct sandbox *sandbox_register(struct endpoints *endpoints, struct endpoint *endpoint)
{
	struct sandbox *sandbox = calloc(1, sizeof(*sandbox));

	if (!sandbox)
		return NULL;
	sandbox->endpoint = *endpoint;
	sandbox->owner = endpoints;
	sandbox->state = SANDBOX_WAITING;
	*endpoint = (struct endpoint){};
	DL_APPEND(endpoints->sandboxes, sandbox);
	hash_add(&endpoints->by_ifindex, sandbox, by_ifindex, endpoint.value.ifindex);
	return sandbox;
}

void sandbox_index_addrs(struct sandbox *sandbox)
{
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		struct sandbox_addr *entry = &sandbox->by_addr[family];

		entry->addr = sandbox->endpoint.addrs.addr[family];
		if (addr_is_unset(&entry->addr))
			continue;
		entry->sandbox = sandbox;
		hash_add(&sandbox->owner->by_addr, entry, node, addr);
	}
}

void sandbox_unindex_addrs(struct sandbox *sandbox)
{
	struct endpoints *endpoints = sandbox->owner;

	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		struct sandbox_addr *entry = &sandbox->by_addr[family];

		if (take(entry->sandbox))
			hash_remove(&endpoints->by_addr, entry);
	}
}

void sandbox_unregister(struct sandbox *sandbox)
{
	struct endpoints *endpoints = sandbox->owner;

	sandbox_unindex_addrs(sandbox);
	hash_remove(&endpoints->by_ifindex, sandbox);
	DL_DELETE(endpoints->sandboxes, sandbox);
	endpoint_clear(&sandbox->endpoint);
	free(sandbox);
}

struct sandbox *sandbox_by_name(const struct endpoints *endpoints, const char *host_interface)
{
	struct sandbox *sandbox;

	DL_FOREACH(endpoints->sandboxes, sandbox) {
		if (strcmp(sandbox->endpoint.host_interface, host_interface) == 0)
			break;
	}
	return sandbox;
}

struct sandbox *sandbox_by_ifindex(const struct endpoints *endpoints, uint32_t ifindex)
{
	return hash_find(&endpoints->by_ifindex, &ifindex, sizeof(ifindex));
}

void sandbox_mark(struct sandbox *sandbox, enum sandbox_task task)
{
	sandbox->tasks |= task;
	reconciler_mark(sandbox->owner->reconciler);
}

void sandboxes_mark(struct endpoints *endpoints, enum sandbox_task task)
{
	struct sandbox *sandbox;

	DL_FOREACH(endpoints->sandboxes, sandbox)
		sandbox_mark(sandbox, task);
}

char *sandbox_name_format(char out[SANDBOX_NAME_SIZE], const struct endpoint *endpoint)
{
	if (endpoint->pod_name[0])
		snprintf(out, SANDBOX_NAME_SIZE, "%s/%s", endpoint->pod_namespace,
			 endpoint->pod_name);
	else
		snprintf(out, SANDBOX_NAME_SIZE, "%s", endpoint->host_interface);
	return out;
}

static bool is_visible(const struct sandbox *sandbox)
{
	return sandbox && sandbox->state != SANDBOX_DISCONNECTED;
}

const struct endpoint *endpoint_by_addr(const struct endpoints *endpoints,
					const struct ip_addr *addr)
{
	struct sandbox_addr *entry = hash_find(&endpoints->by_addr, addr, sizeof(*addr));

	return entry ? &entry->sandbox->endpoint : NULL;
}

const struct endpoint *endpoint_by_ifindex(const struct endpoints *endpoints, uint32_t ifindex)
{
	const struct sandbox *sandbox = sandbox_by_ifindex(endpoints, ifindex);

	return is_visible(sandbox) ? &sandbox->endpoint : NULL;
}

const struct endpoint *endpoint_by_pod(const struct endpoints *endpoints, const char *pod_namespace,
				       const char *pod_name)
{
	const struct endpoint *endpoint = NULL;
	const struct endpoint *newest = NULL;

	while ((endpoint = endpoint_next(endpoints, endpoint))) {
		if (strcmp(endpoint->pod_name, pod_name) == 0 &&
		    strcmp(endpoint->pod_namespace, pod_namespace) == 0)
			newest = endpoint;
	}
	return newest;
}

const struct endpoint *endpoint_next(const struct endpoints *endpoints,
				     const struct endpoint *previous)
{
	const struct sandbox *sandbox =
		previous ? ((const struct sandbox *)previous)->next : endpoints->sandboxes;

	while (sandbox && !is_visible(sandbox))
		sandbox = sandbox->next;
	return sandbox ? &sandbox->endpoint : NULL;
}

size_t endpoint_count(const struct endpoints *endpoints)
{
	const struct endpoint *endpoint = NULL;
	size_t count = 0;

	while ((endpoint = endpoint_next(endpoints, endpoint)))
		count++;
	return count;
}

void endpoint_subscribe(struct endpoints *endpoints, struct endpoint_observer *observer)
{
	LL_APPEND(endpoints->observers, observer);
}

void endpoint_unsubscribe(struct endpoints *endpoints, struct endpoint_observer *observer)
{
	if (endpoints->observers)
		LL_DELETE(endpoints->observers, observer);
}

void sandbox_announce(const struct sandbox *sandbox, enum endpoint_change change)
{
	struct endpoint_observer *observer, *next;

	LL_FOREACH_SAFE(sandbox->owner->observers, observer, next)
		observer->changed(&sandbox->endpoint, change, observer->context);
}
