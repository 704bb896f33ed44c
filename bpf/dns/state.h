/* The maps of policy by name, which weft/names.h describes, and the state of the current packet. */
#pragma once

#include "bpf/base/maps.h"
#include "bpf/base/packet.h"
#include "bpf/dns/reader.h"

struct locked_bucket {
	struct bpf_spin_lock lock;
	__u32 clock;
	struct grant way[GRANT_WAYS];
};
_Static_assert(sizeof(struct locked_bucket) == sizeof(struct grant_bucket), "weft_grants");

#define SEGMENTS_KEPT 4

/* A pod's TCP connection to a resolver, or a fragmented answer that is on its way to a pod. */
struct dns_stream {
	struct bpf_spin_lock lock;
	__u32 busy;	  /* a CPU is reading a packet of it */
	__u32 start;	  /* the pod's first sequence number, or the fragments' id */
	__u32 query_next; /* the position of the next byte in each direction */
	__u32 answer_next;
	__u32 asked;
	__u32 answered;
	bool is_open;	  /* the resolver's first position is known */
	bool off_track;	  /* the resolver has been sent bytes that were not read, or the reverse */
	bool has_answers; /* the resolver has sent data */
	__u8 segments;	  /* counts those of the pod that have data */
	__u64 segment_hash[SEGMENTS_KEPT];
	struct dns_reader queries;
	struct dns_reader answers;
};

struct query_page {
	struct bpf_spin_lock lock;
	__u8 oldest[QUERY_BUCKETS];
	__u64 way[QUERY_BUCKETS][QUERY_WAYS]; /* 48 bits of a fingerprint, above 16 of a tick */
};

MAP(weft_dns, ARRAY, __u32, struct name_settings, 1, BPF_F_MMAPABLE);
MAP(weft_dns_counts, PERCPU_ARRAY, __u32, struct name_counts, 1, 0);
MAP(weft_resolvers, HASH, struct ip_addr, __u32, 256, SPARSE);
MAP(weft_patterns, HASH, struct chunk_key, struct pattern_chunk, 32768, SPARSE);
MAP(weft_grants, HASH, struct name_key, struct locked_bucket, NAME_PODS_MAX *GRANT_BUCKETS, SPARSE);
MAP(weft_names, LPM_TRIE, struct name_key, struct dns_name, NAME_PODS_MAX *NAME_BUCKETS *GRANT_WAYS,
    SPARSE);
MAP(weft_streams, HASH, struct name_key, struct dns_stream,
    NAME_PODS_MAX *STREAM_BUCKETS *GRANT_WAYS, SPARSE);
MAP(weft_queries, HASH, struct name_key, struct query_page, NAME_PODS_MAX *QUERY_PAGES, SPARSE);

_Static_assert(sizeof(struct dns_stream) <= sizeof(zeroes) &&
		       sizeof(struct query_page) <= sizeof(zeroes),
	       "new entries are copied from `zeroes`");

/* What the rules are asked about a name, and the best answer so far. */
struct name_trial {
	struct rule_key key;
	__u32 automaton;
	__u32 excluded; /* flags of a struct name_match that disqualify it */
	__u32 required;
	__u32 pattern; /* only this one counts, unless it is 0 */
	__u32 decision;
	__u32 deciding_pattern;
};

/* How the pod is told that its query was dropped. */
enum refusal {
	REFUSE_SILENTLY,
	REFUSE_WITH_ANSWER,
	REFUSE_WITH_RESET,
};

#define REFUSED_MAX 4

struct dns_work {
	struct endpoint_value pod;
	struct name_trial trial;
	__u32 tick;
	__u32 grace_ticks;
	__u64 salt;
	__u64 flow_id; /* of the tuple as the pod sees it */
	__u64 stream_id;
	struct name_digest digest;
	struct grant grant;
	struct name_key key;
	__u64 evicted_id;
	struct dns_name name;
	__u8 bytes[256];

	bool is_trusted;
	bool is_solicited;
	__u8 refusal; /* enum refusal */
	bool is_filtered;
	__u32 allowed; /* queries in this packet */
	__u32 refused;
	__u32 refused_off[REFUSED_MAX]; /* where each starts in the packet */
	__u32 messages;			/* answers that have ended in this packet */
	__u32 alias_label;		/* where the alias has its next length byte */

	struct dns_reader datagram;
	struct dns_input input;
};

MAP(weft_dns_work, PERCPU_ARRAY, __u32, struct dns_work, 1, 0);

WEFT_INLINE struct dns_work *dns_work(void)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(&weft_dns_work, &zero);
}

WEFT_INLINE const struct name_settings *name_settings(void)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(&weft_dns, &zero);
}

/* Returns 0, for callers that give up. */
WEFT_INLINE int dns_count(const enum name_count what)
{
	__u32 zero = 0;
	struct name_counts *counts = bpf_map_lookup_elem(&weft_dns_counts, &zero);

	if (counts)
		counts->count[what]++;
	return 0;
}

/* Sets work->key to one of the pod's entries. */
WEFT_INLINE const struct name_key *pod_key(struct dns_work *work, __u64 id)
{
	work->key = name_key_of(work->pod.ifindex, id);
	return &work->key;
}

/*
 * Entries come from a small cache on each CPU, which an interrupt refills. A large answer can empty
 * it faster than that, so an insert is tried again.
 */
#define CREATE_TRIES 4

WEFT_INLINE void *entry_get(void *map, const struct name_key *key, const void *initial)
{
	void *value = bpf_map_lookup_elem(map, key);

	for (int i = 0; i < CREATE_TRIES && !value; i++) {
		bpf_map_update_elem(map, key, initial, BPF_NOEXIST);
		value = bpf_map_lookup_elem(map, key);
	}
	return value;
}
