/* The one address type of the dataplane and the programs. IPv4 is held as ::ffff:a.b.c.d. */
#pragma once

#include <stdbool.h>

/* The CLI also builds for systems that have no Linux headers. */
#if defined(__linux__) || defined(__bpf__)
#include <linux/types.h>
#else
typedef unsigned char __u8;
typedef unsigned short __u16, __be16;
typedef unsigned int __u32, __be32;
typedef unsigned long long __u64;
#endif

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Weft needs a little-endian machine");
#define CONSTANT_HTONL(value) __builtin_bswap32(value)

#define WEFT_INLINE static inline __attribute__((always_inline))

#define ASSERT_SIZE(type, size) _Static_assert(sizeof(struct type) == (size), #type)

enum family {
	FAMILY_V4,
	FAMILY_V6,
	FAMILY_COUNT,
};

struct ip_addr {
	__be32 word[4];
};

/* Laid out as a trie key. The length counts all 128 bits, so an IPv4 /24 has 120. */
struct ip_prefix {
	__u32 bits;
	struct ip_addr addr;
};

#define ADDR_BITS 128
#define ADDR_V4_OFFSET_BITS 96

WEFT_INLINE struct ip_addr addr_from_v4(__be32 v4)
{
	return (struct ip_addr){ { 0, 0, CONSTANT_HTONL(0xffff), v4 } };
}

WEFT_INLINE bool addr_is_v4(const struct ip_addr *addr)
{
	return !(addr->word[0] | addr->word[1] | (addr->word[2] ^ CONSTANT_HTONL(0xffff)));
}

WEFT_INLINE enum family addr_family(const struct ip_addr *addr)
{
	return addr_is_v4(addr) ? FAMILY_V4 : FAMILY_V6;
}

WEFT_INLINE bool addr_equal(const struct ip_addr *a, const struct ip_addr *b)
{
	return !((a->word[0] ^ b->word[0]) | (a->word[1] ^ b->word[1]) | (a->word[2] ^ b->word[2]) |
		 (a->word[3] ^ b->word[3]));
}

/* All zeroes, which stands for "no address" in either family. */
WEFT_INLINE bool addr_is_unset(const struct ip_addr *addr)
{
	return !(addr->word[0] | addr->word[1] | addr->word[2] | addr->word[3]);
}

/* 0.0.0.0 or :: */
WEFT_INLINE struct ip_addr addr_wildcard(enum family family)
{
	return (struct ip_addr){ { 0, 0, family == FAMILY_V4 ? CONSTANT_HTONL(0xffff) : 0, 0 } };
}

WEFT_INLINE bool addr_is_loopback(const struct ip_addr *addr)
{
	if (addr_is_v4(addr))
		return (addr->word[3] & CONSTANT_HTONL(0xff000000)) == CONSTANT_HTONL(0x7f000000);
	return !(addr->word[0] | addr->word[1] | addr->word[2] |
		 (addr->word[3] ^ CONSTANT_HTONL(1)));
}
