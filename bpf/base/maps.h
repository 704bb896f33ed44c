/*
 * The maps, and their simplest lookups. The headers in include/weft describe keys and values. The
 * agent sets most of the sizes when it loads the programs.
 */
#pragma once

#include "bpf/base/common.h"

#define SPARSE BPF_F_NO_PREALLOC

MAP(weft_node, ARRAY, __u32, struct node_state, 1, BPF_F_MMAPABLE);
MAP(weft_counters, PERCPU_ARRAY, __u32, struct counters, 1, 0);
MAP(weft_endpoints, HASH, struct ip_addr, struct endpoint_value, 4096, SPARSE);
MAP(weft_routes, LPM_TRIE, struct ip_prefix, struct route_value, 65536, SPARSE);
MAP(weft_gateways, LPM_TRIE, struct ip_prefix, struct gateway_value, 4096, SPARSE);
MAP(weft_egress, LPM_TRIE, struct egress_key, struct egress_choice, 262144, SPARSE);
MAP(weft_exits, HASH, struct egress_choice, struct egress_exit, 1024, SPARSE);
MAP(weft_shapers, HASH, __u32, struct shaper_value, 1024, SPARSE);
MAP(weft_encrypted, LPM_TRIE, struct ip_prefix, struct route_value, 1048576, SPARSE);
MAP(weft_machines, LPM_TRIE, struct ip_prefix, struct machine_value, 65536, SPARSE);
MAP(weft_jumbo, LPM_TRIE, struct ip_prefix, struct route_value, 1048576, SPARSE);
MAP(weft_links, HASH, __u32, struct node_uplink, 1024, SPARSE);
MAP(weft_frontends, HASH, struct frontend_key, struct frontend_value, 65536, SPARSE);
MAP(weft_backends, HASH, struct backend_key, struct backend_value, 262144, SPARSE);
MAP(weft_sources, LPM_TRIE, struct source_key, __u8, 65536, SPARSE);
MAP(weft_affinity, HASH, struct affinity_key, struct affinity_value, 65536, SPARSE);
MAP(weft_sockets, LRU_HASH, struct socket_key, struct frontend_key, 8192, 0);
MAP(weft_connected, HASH, __u64, struct connected_value, 8192, SPARSE);
MAP(weft_peers, HASH, struct ip_addr, __u32, 131072, SPARSE);
MAP(weft_prefixes, LPM_TRIE, struct ip_prefix, __u32, 65536, SPARSE);
MAP(weft_rules, LPM_TRIE, struct rule_key, __u32, 1048576, SPARSE);
MAP(weft_conns, HASH, struct conn_key, struct conn_value, 262144, SPARSE);
MAP(weft_usage, ARRAY, __u32, struct conn_usage, 1, BPF_F_MMAPABLE);
MAP(weft_queues, ARRAY, __u32, struct conn_queue, SENDERS, 0);
/* The eviction queues' keys, and reserved tuples. weft/eviction.h describes both maps. */
MAP(weft_tickets, HASH, struct queue_page_key, struct queue_page, 1, SPARSE);
MAP(weft_holds, HASH, __u32, struct reservation_block, 1, SPARSE);
MAP(weft_fragments, LRU_HASH, struct fragment_key, struct fragment_value, 4096, 0);
MAP(weft_fragments2, LRU_HASH, struct fragment_key, struct fragment_value, 1024, 0);
MAP(weft_frag_copy, HASH, __u32, struct fragment_copy, FRAGMENT_COPIES_MAX, SPARSE);
MAP(weft_path_mtu, LRU_HASH, __be32, struct path_mtu, 2048, 0);

/* The frontend that a TCP socket of the host connected to. The kernel frees it with the socket. */
MAP(weft_tcp_peers, SK_STORAGE, int, struct frontend_key, 0, SPARSE);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 20);
} weft_events SEC(".maps");

/* The initial value for map entries that are too large to build on the stack. */
static const union {
	struct queue_page page;
	struct reservation_block block;
	struct fragment_copy copy;
} zeroes;

WEFT_INLINE struct conn_usage *usage_get(void)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(&weft_usage, &zero);
}

WEFT_INLINE struct node_state *node_get(void)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(&weft_node, &zero);
}

/* The loader sets this. The verifier then skips the code of these features, and removes it. */
const volatile __u32 weft_omitted_features;

WEFT_INLINE bool has_feature(enum feature feature)
{
	return !(weft_omitted_features & feature);
}

/*
 * For a feature's SUBPROGs, which return at once without it. Before Linux 6.8 they are verified
 * even if no call to them can be reached.
 */
WEFT_INLINE struct node_state *node_with(enum feature feature)
{
	return has_feature(feature) ? node_get() : NULL;
}

WEFT_INLINE bool node_encrypts(const struct node_state *node)
{
	return has_feature(FEATURE_ENCRYPTION) && node->encryption;
}

WEFT_INLINE bool node_is_overlay(const struct node_state *node)
{
	return node->tunnel_ifindex && !(node->flags & NODE_VNET);
}

WEFT_INLINE struct counters *counters_get(void)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(&weft_counters, &zero);
}

WEFT_INLINE const struct endpoint_value *endpoint_find(const struct ip_addr *addr)
{
	return bpf_map_lookup_elem(&weft_endpoints, addr);
}

WEFT_INLINE struct route_value route_find(const struct ip_addr *addr)
{
	struct ip_prefix key = { .bits = ADDR_BITS, .addr = *addr };
	const struct route_value *route = bpf_map_lookup_elem(&weft_routes, &key);

	return route ? *route : (struct route_value){ .kind = ROUTE_OUTSIDE };
}

/* An uplink is a NIC that carries the cluster's traffic. NULL for any other link. */
WEFT_INLINE const struct node_uplink *uplink_slot(const struct node_state *node, __u32 ifindex)
{
	if (!ifindex)
		return NULL;
#pragma unroll
	for (int i = 0; i < UPLINKS_MAX; i++)
		if (node->uplink[i].ifindex == ifindex)
			return &node->uplink[i];
	return NULL;
}

/* An uplink, or else another of the host's links that has the uplinks' programs. */
WEFT_INLINE const struct node_uplink *uplink_find(const struct node_state *node, __u32 ifindex)
{
	const struct node_uplink *uplink = uplink_slot(node, ifindex);
	__u32 key;

	if (uplink)
		return uplink;
	key = ifindex;
	uplink = bpf_map_lookup_elem(&weft_links, &key);
	if (!uplink)
		return NULL;
	/* Otherwise clang may add an offset before the test, which the verifier refuses. */
	barrier_var(uplink);
	return uplink;
}

/* The address in `pair` that has the same family as `other`. It avoids a variable offset. */
WEFT_INLINE const struct ip_addr *addr_of_family(const struct ip_addr pair[FAMILY_COUNT],
						 const struct ip_addr *other)
{
	const struct ip_addr *chosen = &pair[FAMILY_V4];

	if (!addr_is_v4(other)) {
		barrier_var(chosen);
		chosen++;
	}
	return chosen;
}
