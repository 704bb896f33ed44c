/* This node's pod addresses: the blocks that it holds, and which addresses in them are in use. */
#pragma once

#include "agent/ipam/pool.h"
#include "lib/base/listener.h"

struct ipam;

/* One address of each family that the node serves. The others are unset. */
struct pod_addrs {
	struct ip_addr addr[FAMILY_COUNT];
};

/*
 * Takes all of a pod's addresses or none. -EAGAIN while a block is awaited: listeners hear when to
 * ask again. Otherwise -ENOSPC if the pool is full, and -EADDRNOTAVAIL if the node has no block.
 * Each sets a sentence in *why, which lasts until the next call.
 */
int ipam_allocate(struct ipam *ipam, const struct addr_judge *judge, struct pod_addrs *out,
		  const char **why);

/* What ipam_allocate() would return. It takes nothing, and a pool that can grow counts as 0. */
int ipam_probe(struct ipam *ipam, const struct addr_judge *judge, const char **why);

/* Marks the addresses of a pod from before a restart as taken, before or after blocks are known. */
int ipam_restore(struct ipam *ipam, const struct pod_addrs *addrs);

/* A freed address is reused last. */
void ipam_release(struct ipam *ipam, const struct pod_addrs *addrs);

/* Whether a sandbox of Weft's had the address, and none has it now. */
bool ipam_was_freed(const struct ipam *ipam, const struct ip_addr *addr);

/* Whether an address in use is known to lie in a block that another node holds. */
bool ipam_is_lost(const struct ipam *ipam, const struct ip_addr *addr);

/* The listener hears when blocks come or go, and when a claim fails. */
void ipam_listen(struct ipam *ipam, struct listener *listener);
