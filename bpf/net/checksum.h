/* Internet checksums. Sums are kept in 64 bits and in network order, and folded at the end. */
#pragma once

#include "bpf/base/common.h"

WEFT_INLINE __u16 sum_fold(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}

/* The size is a multiple of four. */
WEFT_INLINE __u32 sum_of(const void *data, __u32 size)
{
	return bpf_csum_diff(NULL, 0, (__be32 *)data, size, 0);
}

WEFT_INLINE __u64 sum_of_addr(const struct ip_addr *addr)
{
	return (__u64)addr->word[0] + addr->word[1] + addr->word[2] + addr->word[3];
}

/* What a sum changes by when the addresses change. IPv4's ::ffff: prefix cancels out. */
WEFT_INLINE __u32 delta_of_addrs(const struct tuple *from, const struct tuple *to)
{
	__u16 old = sum_fold(sum_of_addr(&from->saddr) + sum_of_addr(&from->daddr));

	return sum_fold(sum_of_addr(&to->saddr) + sum_of_addr(&to->daddr) + (__u16)~old);
}

WEFT_INLINE __u32 delta_of_ports(const struct tuple *from, const struct tuple *to)
{
	return (__u32)(__u16)~from->sport + (__u16)~from->dport + to->sport + to->dport;
}

WEFT_INLINE __sum16 checksum_adjust(__sum16 check, __u32 delta)
{
	return ~sum_fold((__u64)(__u16)~check + delta);
}

/* The pseudo-header of either family. The prefix of an IPv4 address sums to zero. */
WEFT_INLINE __u32 sum_of_pseudo(const struct tuple *tuple, __u8 proto, __u16 length)
{
	return sum_fold(sum_of_addr(&tuple->saddr) + sum_of_addr(&tuple->daddr) + bpf_htons(proto) +
			bpf_htons(length));
}
