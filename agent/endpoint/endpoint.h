/*
 * Endpoints: the sandboxes on this node that Weft connects. One lives exactly as long as the host
 * end of its veth pair. This module is the only writer of weft_endpoints. Those from before a
 * restart are present once it has opened, so a later module lists them and then subscribes.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "agent/ipam/ipam.h"
#include "lib/service/host_port.h"
#include "weft/maps.h"

struct endpoints;
struct kube_pod;

/* Read-only outside this module, and valid until observers have heard of its removal. */
struct endpoint {
	char *container_id;
	char *interface;     /* inside the sandbox */
	char *network;	     /* the CNI network's name */
	char *pod_namespace; /* these three are empty, never NULL, if the runtime gave none */
	char *pod_name;
	char *pod_uid;
	char host_interface[16];
	struct pod_addrs addrs;
	struct endpoint_value value; /* as in weft_endpoints: ifindex, MAC, rule sets and flags */
	struct port_mapping *ports;
	size_t port_count;
	int64_t created; /* Unix time, in seconds */

	/* Its Pod as of the last change of labels or ports, even once deleted. May be NULL. */
	const struct kube_pod *last_pod;
	bool rebuilt; /* from the kernel, for want of a record; until its Pod is found */
};

/* Each gives NULL if there is none. Of a pod's several sandboxes, the newest is found. */
const struct endpoint *endpoint_by_addr(const struct endpoints *endpoints,
					const struct ip_addr *addr);
const struct endpoint *endpoint_by_ifindex(const struct endpoints *endpoints, uint32_t ifindex);
const struct endpoint *endpoint_by_pod(const struct endpoints *endpoints, const char *pod_namespace,
				       const char *pod_name);

/* The store's Pod for this very sandbox, or NULL. */
const struct kube_pod *pods_find(const struct endpoints *endpoints,
				 const struct endpoint *endpoint);

/* Oldest first: pass NULL to start; NULL comes after the last. */
const struct endpoint *endpoint_next(const struct endpoints *endpoints,
				     const struct endpoint *previous);
size_t endpoint_count(const struct endpoints *endpoints);

/*
 * False while an endpoint that lost its record waits for its Pod to say which host ports it has.
 * If it has any, observers then hear ENDPOINT_ADDED for it.
 */
bool endpoint_ports_are_known(const struct endpoints *endpoints);

/* Sets the enum endpoint_flag bits under mask to those of flags, for open connections too. */
int endpoint_set_flags(struct endpoints *endpoints, const struct endpoint *endpoint, uint16_t mask,
		       uint16_t flags);

enum endpoint_change {
	ENDPOINT_ADDED,	  /* its maps are written, and the CNI ADD has not yet been answered */
	ENDPOINT_REMOVED, /* lookups no longer find it; it is freed after the call */
};

/* The caller owns an observer, and keeps it alive until it unsubscribes. */
struct endpoint_observer {
	void (*changed)(const struct endpoint *endpoint, enum endpoint_change change,
			void *context);
	void *context;
	struct endpoint_observer *next;
};

void endpoint_subscribe(struct endpoints *endpoints, struct endpoint_observer *observer);
void endpoint_unsubscribe(struct endpoints *endpoints, struct endpoint_observer *observer);
