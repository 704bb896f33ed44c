/* What every file of the dataplane needs: kernel types, result codes and verifier workarounds. */
#pragma once

#include <linux/bpf.h>
#include <linux/errno.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/tcp.h>
#include <linux/udp.h>
#include <stddef.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "weft/events.h"
#include "weft/link.h"

/*
 * A global BPF function, which the verifier checks once and not at each call. Before Linux 6.2 a
 * pointer argument cannot be used as a map key, so these functions copy it to the stack, or call
 * packet_state() again. Calls may nest only eight deep, and both eviction and the search for a
 * source port reach that depth.
 */
#define SUBPROG __noinline int

#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct {                                              \
		__uint(type, BPF_MAP_TYPE_##kind);            \
		__uint(max_entries, entries);                 \
		__uint(map_flags, flags);                     \
		__type(key, key_type);                        \
		__type(value, value_type);                    \
	} name SEC(".maps")

#define INT32_MAX 0x7fffffff
#define AF_INET 2
#define AF_INET6 10
#define NS_PER_SECOND 1000000000ULL

/* In skb->tc_index, which survives forwarding: this pod's packet is not to be masqueraded. */
#define INDEX_KEEPS_SOURCE 0x7765

/* A step returns 0 to go on, an enum drop, or one of these. Callers keep it in `why`. */
enum outcome {
	OUTCOME_PASS = DROP_SLOTS, /* let the kernel carry on with the packet */
	OUTCOME_REDIRECTED,
	OUTCOME_CONSUMED, /* nobody needs the packet, or clones have taken its place */
	OUTCOME_ABSENT,	  /* no usable table entry */
	OUTCOME_AGAIN,	  /* lost a race with another CPU or with the agent */
};

/* Reads data or data_end. In C, clang would merge the reads in ways that the verifier refuses. */
#define CONTEXT_POINTER(context, field)                                                     \
	({                                                                                  \
		void *pointer_;                                                             \
		asm volatile("%0 = *(u32 *)(%1 + %2)"                                       \
			     : "=r"(pointer_)                                               \
			     : "r"(context), "i"(offsetof(__typeof__(*(context)), field))); \
		pointer_;                                                                   \
	})

/* A tick is a little over a second: see TICK_SHIFT. */
WEFT_INLINE __u32 tick_now(void)
{
	return bpf_ktime_get_coarse_ns() >> TICK_SHIFT;
}

/* The smaller of two numbers below 2^63, with no branch for the verifier to explore. */
WEFT_INLINE __u64 min_branchless(__u64 a, __u64 b)
{
	__u64 mask = (__s64)(b - a) >> 63;

	barrier_var(mask);
	return a ^ ((a ^ b) & mask);
}

WEFT_INLINE void mac_copy(void *to, const void *from)
{
	__builtin_memcpy(__builtin_assume_aligned(to, 2), __builtin_assume_aligned(from, 2),
			 ETH_ALEN);
}

WEFT_INLINE bool mac_is_unset(const __u8 *mac)
{
	const __u16 *half = (const __u16 *)mac;

	return !(half[0] | half[1] | half[2]);
}

WEFT_INLINE bool mac_equal(const __u8 *a, const __u8 *b)
{
	const __u16 *left = (const __u16 *)a, *right = (const __u16 *)b;

	return !((left[0] ^ right[0]) | (left[1] ^ right[1]) | (left[2] ^ right[2]));
}

/* Stores a constant byte by byte. With memcpy(), clang would put it in a .rodata map. */
#define MAC_SET(to, ...)                                                                    \
	do {                                                                                \
		const __u8 mac_[ETH_ALEN] = __VA_ARGS__;                                    \
		_Pragma("unroll") for (int i_ = 0; i_ < ETH_ALEN; i_++)(to)[i_] = mac_[i_]; \
	} while (0)

WEFT_INLINE bool tuple_equal(const struct tuple *a, const struct tuple *b)
{
	return a->sport == b->sport && a->dport == b->dport && addr_equal(&a->saddr, &b->saddr) &&
	       addr_equal(&a->daddr, &b->daddr);
}

WEFT_INLINE bool proto_has_ports(__u8 proto)
{
	return proto == IPPROTO_TCP || proto == IPPROTO_UDP || proto == IPPROTO_SCTP;
}

WEFT_INLINE bool scope_is_pod(__u32 scope)
{
	return scope < SCOPE_TUNNEL;
}

/* Proves to the verifier that a size is between 1 and max. Any other size becomes max. */
#define verifier_bound(size, max)                          \
	({                                                 \
		__u64 less_ = (__u64)(size)-1;             \
		asm volatile("if %0 < %1 goto +1; %0 = %2" \
			     : "+r"(less_)                 \
			     : "i"(max), "i"((max)-1));    \
		less_ + 1;                                 \
	})

/* fe80::/10 */
WEFT_INLINE bool is_link_local(const struct ip_addr *addr)
{
	return (addr->word[0] & bpf_htonl(0xffc00000)) == bpf_htonl(0xfe800000);
}
