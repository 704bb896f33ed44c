/*
 * Finding a Service's frontend and choosing one of its backends, for tc and the socket hooks alike.
 * frontend_find() and service_choose() are the two entry points.
 */
#pragma once

#include "bpf/base/maps.h"

/* Rendezvous hashing runs over this many neighbours on the ring of backend hashes. */
#define RING_CANDIDATES 32
#define HASH_COLLISIONS_MAX 4

struct service_client {
	struct ip_addr addr;
	__u32 hash;
	bool outside;
	bool consistent; /* the same hash must give the same backend, on any node */
};

/* Whether a NodePort or hostPort, whose key has the wildcard address, is served at `addr`. */
WEFT_INLINE bool serves_wildcard(__u32 frontend_flags, const struct ip_addr *addr, bool any_node)
{
	struct route_value route = route_find(addr);

	if (frontend_flags & FRONTEND_HOST_PORT)
		return route.kind == ROUTE_LOCAL || addr_is_loopback(addr);
	return route.flags & ROUTE_NODE_PORTS && (any_node || route.kind == ROUTE_LOCAL);
}

/*
 * Tries the exact address and port, then a NodePort or hostPort, and then the entry that refuses a
 * ClusterIP's other ports. With `any_node`, other nodes' NodePorts match too. The result is a copy,
 * because the agent may replace the entry at any time.
 */
WEFT_INLINE bool frontend_find(struct frontend_value *out, const struct ip_addr *addr, __be16 port,
			       __u8 proto, bool any_node)
{
	struct frontend_key key = { .addr = *addr, .port = port, .proto = proto };
	const struct frontend_value *found = bpf_map_lookup_elem(&weft_frontends, &key);

	if (!found) {
		key.addr = addr_wildcard(addr_family(addr));
		found = bpf_map_lookup_elem(&weft_frontends, &key);
		if (found) {
			*out = *found;
			if (serves_wildcard(out->flags, addr, any_node))
				return true;
		}
		key = (struct frontend_key){ .addr = *addr };
		found = bpf_map_lookup_elem(&weft_frontends, &key);
		if (!found)
			return false;
	}
	*out = *found;
	return !(out->flags & FRONTEND_CLUSTER_IP) || route_find(addr).kind != ROUTE_LOCAL;
}

WEFT_INLINE const struct backend_value *backend_at(__u32 set, __u32 slot)
{
	struct backend_key key = { .set = set, .slot = slot };

	return bpf_map_lookup_elem(&weft_backends, &key);
}

/* A binary search from `slot` for the first backend whose hash is at least `hash`, or `count`. */
SUBPROG weft_ring_find(__u32 set, __u32 slot, __u32 count, __u32 hash)
{
	for (__u32 step = (BACKEND_SET_MAX + 1) / 2; step; step /= 2) {
		const struct backend_value *backend;
		__u32 probe = slot + step - 1;

		/* Hides the bounds, whose every combination the verifier would otherwise walk. */
		if ((__s64)((__u64)probe - count) >= 0)
			continue;
		backend = backend_at(set, probe);
		if (backend)
			slot += step & -(__u32)(((__u64)backend->hash - hash) >> 63);
	}
	return slot;
}

SUBPROG weft_ring_score(__u32 set, __u32 slot, __u32 hash)
{
	const struct backend_value *backend = backend_at(set, slot);

	return backend ? hash_mix(backend->hash, hash) >> 1 : 0;
}

/*
 * Consistent hashing: returns the slot of the candidate with the highest score for this client.
 * Adding or removing a backend moves few of the other backends' flows, and unlike Maglev it needs
 * no table but the set itself.
 */
SUBPROG weft_ring_choose(__u32 set, __u32 count, __u32 hash)
{
	__u32 first = count > RING_CANDIDATES ? weft_ring_find(set, 0, count, hash) : 0;
	__u64 best = 0;

	if (count < 2)
		return 0;
	for (__u32 i = 0; i < RING_CANDIDATES && i < count; i++) {
		__u32 slot = (first + i) % count;
		__u64 ranked = (__u64)(__u32)weft_ring_score(set, slot, hash) << 16 | slot;

		/* The larger of the two, with no branch for the verifier to explore. */
		best ^= (best ^ ranked) & -((best - ranked) >> 63);
	}
	return best & BACKEND_SET_MAX;
}

WEFT_INLINE bool backend_in_slots(__u32 set, __u32 first, __u32 end, const struct ip_addr *addr,
				  __be16 port)
{
	__u32 hash = backend_hash(addr, port);
	__u32 slot = weft_ring_find(set, first, end, hash);

	for (__u32 i = 0; i < HASH_COLLISIONS_MAX && slot + i < end; i++) {
		const struct backend_value *backend = backend_at(set, slot + i);

		if (!backend || backend->hash != hash)
			break;
		if (backend->port == port && addr_equal(&backend->addr, addr))
			return true;
	}
	return false;
}

WEFT_INLINE bool backend_in_set(struct backend_set set, const struct ip_addr *addr, __be16 port)
{
	return backend_in_slots(set.id, 0, set.count, addr, port);
}

/* Whether a flow that already has this backend may keep it. */
WEFT_INLINE bool backend_keeps_flows(const struct frontend_value *frontend, bool outside,
				     const struct ip_addr *addr, __be16 port)
{
	struct backend_set set = outside ? frontend->outside : frontend->inside;

	return backend_in_set(set, addr, port) ||
	       (frontend->draining &&
		backend_in_slots(set.id, set.count, set.count + frontend->draining, addr, port));
}

/* Checks loadBalancerSourceRanges. */
WEFT_INLINE bool frontend_admits(const struct frontend_value *frontend,
				 const struct ip_addr *client)
{
	struct source_key key;

	if (!frontend->source_set)
		return true;
	key = (struct source_key){ 32 + ADDR_BITS, frontend->source_set, *client };
	return bpf_map_lookup_elem(&weft_sources, &key);
}

/* Outside clients, whose addresses can be forged, do not get the last eighth of the table. */
WEFT_INLINE bool affinity_store(const struct affinity_key *key, const struct affinity_value *value,
				bool known, bool outside)
{
	struct conn_usage *usage = usage_get();

	if (!usage ||
	    (!known && outside &&
	     usage->affinities >= (__s32)(usage->affinity_capacity - usage->affinity_capacity / 8)))
		return false;
	if ((int)bpf_map_update_elem(&weft_affinity, key, value, BPF_ANY))
		return false;
	if (!known)
		__sync_fetch_and_add(&usage->affinities, 1);
	return true;
}

/*
 * Chooses a backend: the client's last one under session affinity, and otherwise by the client's
 * hash. OUTCOME_AGAIN means that the agent has replaced the set since the frontend was read.
 */
WEFT_INLINE int service_choose(struct affinity_value *out, const struct frontend_value *frontend,
			       const struct service_client *client)
{
	struct backend_set set = client->outside ? frontend->outside : frontend->inside;
	struct affinity_key key = { .client = client->addr, .id = frontend->affinity_id };
	const struct backend_value *backend;
	bool known = false;
	__u32 now = 0;

	if (!frontend_admits(frontend, &client->addr))
		return DROP_DENIED_BY_LB_SRC_RANGE_CHECK;
	if (!set.count)
		return DROP_SERVICE_BACKEND_NOT_FOUND;

	if (frontend->affinity_seconds) {
		struct affinity_value *last = bpf_map_lookup_elem(&weft_affinity, &key);

		known = last;
		now = bpf_ktime_get_coarse_ns() / NS_PER_SECOND;
		if (last && last->expires_seconds >= now &&
		    backend_in_set(set, &last->addr, last->port)) {
			last->expires_seconds = now + frontend->affinity_seconds;
			*out = *last;
			return 0;
		}
	}

	backend = backend_at(set.id, client->consistent
					     ? weft_ring_choose(set.id, set.count, client->hash)
					     : client->hash % set.count);
	if (!backend)
		return OUTCOME_AGAIN;
	*out = (struct affinity_value){ backend->addr, backend->port, 0,
					now + frontend->affinity_seconds };
	if (!frontend->affinity_seconds || affinity_store(&key, out, known, client->outside))
		return 0;

	/* The affinity table is full, so hash the client's address to keep it on one backend. */
	backend = backend_at(set.id,
			     weft_ring_choose(set.id, set.count, backend_hash(&client->addr, 0)));
	if (!backend)
		return OUTCOME_AGAIN;
	out->addr = backend->addr;
	out->port = backend->port;
	return 0;
}
