/* What the rest of the agent asks of the Service module. */
#pragma once

#include "weft/addr.h"

struct services;

/* Interned strings that last until the event loop's next turn. */
struct service_name {
	const char *ns;
	const char *name;
	const char *port_name; /* "" for an unnamed port */
};

/*
 * Names the Service that a client meant by this destination. An address that no frontend has is
 * tried as a NodePort if node_address is set. A hostPort belongs to no Service.
 */
bool services_lookup(const struct services *services, const struct ip_addr *addr, __be16 port,
		     __u8 proto, bool node_address, struct service_name *out);
