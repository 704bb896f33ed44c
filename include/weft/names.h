/*
 * The tables of policy by DNS name. The dataplane reads each answer before the pod does, and keeps
 * what it said: which name had which addresses. A new connection that the rules do not allow by
 * its address is then tried by those names. So what is stored is independent of any policy, and
 * stays valid when policies change.
 */
#pragma once

#include "weft/addr.h"

/* ---- weft_dns: one value; written by the agent ---- */

#define NAME_DOMAIN_MAX 64

struct name_settings {
	__u64 salt;	   /* random, so that nobody can make two names or automata collide */
	__u32 grace_ticks; /* how long a record outlasts its TTL, or its last use */
	__u8 learn_always; /* also for pods that have no name rule yet */
	__u8 domain_size;  /* of the cluster's domain, which starts with a dot */
	__u8 pad[2];
	char domain[NAME_DOMAIN_MAX];
	__u64 reserved[6];
};
ASSERT_SIZE(name_settings, 128);

/* ---- weft_resolvers: a __u32 by the struct ip_addr that pods send their queries to ---- */

enum resolver_kind {
	RESOLVER_ADDRESS, /* trusted unless a Service, as by externalIPs, has taken the address */
	RESOLVER_SERVICE,
};

/* ---- weft_dns_counts: an array of __u64 on each CPU ---- */

/* X(name, label in metrics) */
#define NAME_COUNTS(X)                \
	X(LEARNED, "learned")         \
	X(UNTRUSTED, "untrusted")     \
	X(UNSOLICITED, "unsolicited") \
	X(MALFORMED, "malformed")     \
	X(INCOMPLETE, "incomplete")   \
	X(NO_ROOM, "no_room")         \
	X(EVICTED, "evicted")

enum name_count {
#define X(name, label) NAME_##name,
	NAME_COUNTS(X)
#undef X
	NAME_COUNT_KINDS,
};

struct name_counts {
	__u64 count[16];
};

/* ---- What the dataplane writes. Every key has the pod's link. ---- */

struct name_key {
	__u32 bits; /* always the whole key */
	__u32 ifindex;
	__u64 id;
};

WEFT_INLINE struct name_key name_key_of(__u32 ifindex, __u64 id)
{
	return (struct name_key){ 8 * (sizeof(ifindex) + sizeof(id)), ifindex, id };
}

/*
 * weft_names: by the name's salted hash. The text is in lower case, and has no final dot. It is a
 * trie, which takes no memory while empty. A hash table of its size would take 2 MiB.
 */
#define NAME_TEXT_MAX 253

struct dns_name {
	union {
		char text[256];
		__u64 word[32];
	};
	__u32 size;
	__u32 pad;
};

/*
 * weft_grants: by the number of a bucket. Each pod has the same fixed range of buckets, and a full
 * bucket replaces one of its own records. That is the pod's quota, and it needs no bookkeeping.
 *
 * Most buckets hold addresses. The rest list the pod's keys in weft_names and weft_streams, whose
 * entries are deleted along with their records.
 */
#define GRANT_WAYS 16
#define ADDRESS_BUCKETS 216
#define NAME_BUCKETS 32
#define STREAM_BUCKETS 8
#define GRANT_BUCKETS (ADDRESS_BUCKETS + NAME_BUCKETS + STREAM_BUCKETS)

/* The tables' default sizes give this many pods their whole quota. */
#define NAME_PODS_MAX 256

struct grant {
	struct ip_addr addr; /* unset in the record of a name or a stream */
	__u64 id;	     /* of the name or the stream; 0 in an unused record */
	__u32 expires_tick;
	__u32 used;    /* the bucket's clock when it was last written */
	__u32 matched; /* which rules the name matched then, or 0; it only guides eviction */
	__u32 trusted; /* 0 if only a namespace's policy vouches for the resolver */
};
ASSERT_SIZE(grant, 40);

struct grant_bucket {
	__u32 lock; /* a struct bpf_spin_lock */
	__u32 clock;
	struct grant way[GRANT_WAYS];
};

WEFT_INLINE __u64 name_mix(__u64 hash, __u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15ULL;
	hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93ULL;
	return hash ^ hash >> 29;
}

WEFT_INLINE __u64 name_mix_addr(__u64 hash, const struct ip_addr *addr)
{
	hash = name_mix(hash, addr->word[0] | (__u64)addr->word[1] << 32);
	return name_mix(hash, addr->word[2] | (__u64)addr->word[3] << 32);
}

WEFT_INLINE __u32 address_bucket(__u64 salt, const struct ip_addr *addr)
{
	return (__u32)name_mix_addr(salt, addr) % ADDRESS_BUCKETS;
}

/*
 * weft_queries: by the number of a page. Each has buckets with the fingerprints of the pod's latest
 * UDP queries. A query goes to page 0 unless its bucket there is full of recent ones. Then it
 * replaces the oldest in a bucket of another page, so only a busy pod has those pages.
 */
#define QUERY_PAGES 16
#define QUERY_BUCKETS 31
#define QUERY_WAYS 16
#define QUERY_TICKS 30

/*
 * ---- weft_patterns: automata, in chunks of an array of cells; written by the agent ----
 * An automaton reads a name from its end. A state is an index, and the cell at the state plus a
 * symbol holds the next state if it is marked with that symbol. State 0 matches nothing.
 */

#define CHUNK_CELLS 256

struct chunk_key {
	__u32 automaton;
	__u32 index;
};

struct pattern_chunk {
	__u32 cell[CHUNK_CELLS];
};

enum automaton_header {
	CELL_START, /* the first state */
	CELL_INDEX, /* a hash table of struct name_match, with linear probing and no wrapping */
	CELL_INDEX_MASK, /* applies to half of a pattern's id */
	AUTOMATON_HEADER_CELLS = 4,
};

#define SYMBOL_END 1	  /* leads to a list of struct name_match, not to a state */
#define SYMBOL_WILDCARD 2 /* for any symbol but the dot that has no cell of its own */
#define SYMBOL_DOT 3
#define SYMBOL_COUNT 42

#define CELL(symbol, next) ((__u32)(symbol) << 24 | (next))
#define CELL_SYMBOL(cell) ((cell) >> 24)
#define CELL_NEXT(cell) ((cell)&0xffffff)

/* 0 for a byte that no pattern matches. */
WEFT_INLINE __u32 name_symbol(__u8 byte)
{
	if (byte >= 'a' && byte <= 'z')
		return byte - 'a' + 6;
	if (byte >= '0' && byte <= '9')
		return byte - '0' + 32;
	return byte == '.' ? SYMBOL_DOT : byte == '-' ? 4 : byte == '_' ? 5 : 0;
}

/* Two cells, at an even index. A list ends with a rule of 0, or after NAME_MATCHES_MAX. */
struct name_match {
	__u32 rule;    /* its enum rule_variant, and these flags */
	__u32 pattern; /* a hash of the pattern's text; even, and never 0 */
};

#define MATCH_CLUSTER_WIDE (1U << 31)
#define MATCH_QUERY (1U << 30)	 /* it allows a query, and not a connection */
#define MATCH_OUTSIDE (1U << 29) /* it allows no pod and no node */
#define MATCH_VARIANT(rule) ((rule) & (MATCH_OUTSIDE - 1))
#define NAME_MATCHES_MAX 128
