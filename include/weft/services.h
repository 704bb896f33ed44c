/*
 * The tables of Services and host ports. A frontend is an address, port and protocol that clients
 * connect to, such as a ClusterIP's. A backend is an endpoint that serves it.
 */
#pragma once

#include "weft/addr.h"

/* The host reaches frontends at its own addresses through `lo`, whose index is always 1. */
#define LOOPBACK_IFINDEX 1

/* ---- weft_frontends ---- */

/*
 * A NodePort, or a hostPort without a hostIP, has addr_wildcard() as its address. An entry with
 * port and protocol 0 and no backends refuses the ports of a ClusterIP that no other entry names.
 */
struct frontend_key {
	struct ip_addr addr;
	__be16 port;
	__u8 proto;
	__u8 pad;
};
ASSERT_SIZE(frontend_key, 20);

enum frontend_flag {
	FRONTEND_CLUSTER_IP = 1 << 0,  /* ignored if the host itself has the address */
	FRONTEND_HOST_PORT = 1 << 1,   /* as a wildcard: every local address, but no other node's */
	FRONTEND_KEEP_SOURCE = 1 << 2, /* outside clients of a local backend keep their address */
	FRONTEND_DROP_INSIDE = 1 << 3, /* with no inside backends, drop instead of refusing */
	FRONTEND_DROP_OUTSIDE = 1 << 4, /* the same for outside backends */
};

/* Names entries 0 to count - 1 of weft_backends. A set never changes while a frontend uses it. */
struct backend_set {
	__u32 id;
	__u32 count;
};

#define BACKEND_SET_MAX 65535

struct frontend_value {
	struct backend_set inside;  /* for this node's pods and host */
	struct backend_set outside; /* for whatever arrives by an uplink or the tunnel */
	__u32 affinity_id; /* shared by a Service port's frontends, and the same after a restart */
	__u32 affinity_seconds; /* 0 for no affinity */
	__u32 source_set;	/* in weft_sources; 0 admits every client */
	__u16 flags;		/* enum frontend_flag */
	/* The number of backends after each set that keep their flows but get no new ones. */
	__u16 draining;
};
ASSERT_SIZE(frontend_value, 32);

/* ---- weft_backends: a set, and then its draining backends, in rising order of hash ---- */

struct backend_key {
	__u32 set;
	__u32 slot;
};

struct backend_value {
	struct ip_addr addr;
	__be16 port;
	__u16 pad;
	__u32 hash; /* backend_hash() */
};
ASSERT_SIZE(backend_value, 24);

WEFT_INLINE __u32 hash_mix(__u32 a, __u32 b)
{
	__u64 x = ((__u64)a << 32 | b) * 0x9e3779b97f4a7c15ULL;

	x ^= x >> 32;
	return (x * 0xd6e8feb86659fd93ULL) >> 32;
}

/* Has no secret, because every node must rank backends alike. */
WEFT_INLINE __u32 backend_hash(const struct ip_addr *addr, __be16 port)
{
	return hash_mix(hash_mix(hash_mix(addr->word[0], addr->word[1]), addr->word[2] ^ port),
			addr->word[3]);
}

/* ---- weft_sources: trie of loadBalancerSourceRanges; the value is one unused byte ---- */

struct source_key {
	__u32 bits; /* 32 for the set, plus the prefix's bits */
	__u32 set;
	struct ip_addr addr;
};

/* ---- weft_affinity: written by the dataplane ---- */

struct affinity_key {
	struct ip_addr client;
	__u32 id;
};

struct affinity_value {
	struct ip_addr addr;
	__be16 port;
	__u16 pad;
	__u32 expires_seconds; /* CLOCK_MONOTONIC */
};

/*
 * ---- weft_sockets: written by the dataplane ----
 *
 * Maps an unconnected UDP socket of the host and a backend to the frontend_key that the socket sent
 * to, so that replies can be shown as coming from the frontend.
 */

struct socket_key {
	__u64 cookie;
	struct ip_addr backend;
	__be16 port;
	/* If set, the entry is the inverse: the key has a frontend, and the value its backend. */
	__u16 is_choice;
	__u16 pad[2];
};
ASSERT_SIZE(socket_key, 32);

/* ---- weft_connected: the same for connected UDP, by __u64 cookie, and never evicted ---- */

struct connected_value {
	struct frontend_key frontend;
	struct ip_addr backend;
	__be16 port;
	__u16 pad;
};
ASSERT_SIZE(connected_value, 40);
