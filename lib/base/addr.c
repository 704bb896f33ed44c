#include "lib/base/addr.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"

static unsigned __int128 to_number(const struct ip_addr *addr)
{
	unsigned __int128 number = 0;

	for (size_t i = 0; i < ARRAY_SIZE(addr->word); i++)
		number = number << 32 | ntohl(addr->word[i]);
	return number;
}

static struct ip_addr from_number(unsigned __int128 number)
{
	struct ip_addr addr;

	for (size_t i = ARRAY_SIZE(addr.word); i-- > 0; number >>= 32)
		addr.word[i] = htonl((uint32_t)number);
	return addr;
}

static unsigned __int128 host_mask(unsigned int bits)
{
	return bits >= ADDR_BITS ? 0 : ~(unsigned __int128)0 >> bits;
}

static unsigned int offset_bits(const struct ip_addr *addr)
{
	return addr_is_v4(addr) ? ADDR_V4_OFFSET_BITS : 0;
}

int addr_parse(const char *text, struct ip_addr *out)
{
	int af = strchr(text, ':') ? AF_INET6 : AF_INET;
	struct in6_addr bytes;

	if (inet_pton(af, text, &bytes) != 1)
		return -EINVAL;
	*out = addr_from_bytes(af, &bytes);
	return 0;
}

char *addr_format(char out[ADDR_TEXT_SIZE], const struct ip_addr *addr)
{
	inet_ntop(addr_af(addr), addr_bytes(addr), out, ADDR_TEXT_SIZE);
	return out;
}

char *addr_port_format(char out[ADDR_PORT_TEXT_SIZE], const struct ip_addr *addr, __be16 port)
{
	snprintf(out, ADDR_PORT_TEXT_SIZE, addr_is_v4(addr) ? "%s:%u" : "[%s]:%u", addr_text(addr),
		 ntohs(port));
	return out;
}

char *prefix_format(char out[PREFIX_TEXT_SIZE], const struct ip_prefix *prefix)
{
	snprintf(out, PREFIX_TEXT_SIZE, "%s/%u", addr_text(&prefix->addr),
		 (uint8_t)prefix_length(prefix));
	return out;
}

int addr_compare(const struct ip_addr *a, const struct ip_addr *b)
{
	return memcmp(a, b, sizeof(*a));
}

bool addr_is_link_local(const struct ip_addr *addr)
{
	if (addr_is_v4(addr))
		return ntohl(addr->word[3]) >> 16 == 0xa9fe;
	return ntohl(addr->word[0]) >> 22 == 0xfe80 >> 6;
}

struct ip_addr addr_from_bytes(int af, const void *bytes)
{
	struct ip_addr addr = addr_wildcard(FAMILY_V4);

	if (af == AF_INET)
		memcpy(&addr.word[3], bytes, sizeof(addr.word[3]));
	else
		memcpy(&addr, bytes, sizeof(addr));
	return addr;
}

const void *addr_bytes(const struct ip_addr *addr)
{
	return addr_is_v4(addr) ? &addr->word[3] : addr->word;
}

unsigned int addr_size(const struct ip_addr *addr)
{
	return addr_is_v4(addr) ? sizeof(struct in_addr) : sizeof(struct in6_addr);
}

int addr_af(const struct ip_addr *addr)
{
	return addr_is_v4(addr) ? AF_INET : AF_INET6;
}

const char *family_name(enum family family)
{
	return family == FAMILY_V4 ? "IPv4" : "IPv6";
}

int prefix_parse(const char *text, struct ip_prefix *out)
{
	const char *slash = strchr(text, '/');
	char head[ADDR_TEXT_SIZE] = "";
	struct ip_addr addr;
	int64_t length;

	if (!slash || (size_t)(slash - text) >= sizeof(head) || slash[1] == '-')
		return -EINVAL;
	memcpy(head, text, (size_t)(slash - text));

	/* The length of a range in ::ffff:0:0/96 could be meant for either family. */
	if (addr_parse(head, &addr) || (addr_is_v4(&addr) && strchr(head, ':')))
		return -EINVAL;
	if (text_parse_int(slash + 1, 0, ADDR_BITS - offset_bits(&addr), &length))
		return -EINVAL;

	*out = prefix_make(&addr, (unsigned int)length);
	return 0;
}

int prefix_parse_or_addr(const char *text, struct ip_prefix *out)
{
	struct ip_addr addr;

	if (addr_parse(text, &addr))
		return prefix_parse(text, out);
	*out = prefix_of_addr(&addr);
	return 0;
}

struct ip_prefix prefix_make(const struct ip_addr *addr, unsigned int length)
{
	unsigned int bits = length + offset_bits(addr);

	return (struct ip_prefix){ bits, from_number(to_number(addr) & ~host_mask(bits)) };
}

struct ip_prefix prefix_of_addr(const struct ip_addr *addr)
{
	return (struct ip_prefix){ ADDR_BITS, *addr };
}

unsigned int prefix_length(const struct ip_prefix *prefix)
{
	return prefix->bits - offset_bits(&prefix->addr);
}

enum family prefix_family(const struct ip_prefix *prefix)
{
	return addr_family(&prefix->addr);
}

bool prefix_contains(const struct ip_prefix *prefix, const struct ip_addr *addr)
{
	return prefix_family(prefix) == addr_family(addr) &&
	       !((to_number(&prefix->addr) ^ to_number(addr)) & ~host_mask(prefix->bits));
}

bool prefix_covers(const struct ip_prefix *outer, const struct ip_prefix *inner)
{
	return outer->bits <= inner->bits && prefix_contains(outer, &inner->addr);
}

bool prefix_overlaps(const struct ip_prefix *a, const struct ip_prefix *b)
{
	return prefix_covers(a, b) || prefix_covers(b, a);
}

bool prefix_equal(const struct ip_prefix *a, const struct ip_prefix *b)
{
	return a->bits == b->bits && addr_equal(&a->addr, &b->addr);
}

int prefix_compare(const struct ip_prefix *a, const struct ip_prefix *b)
{
	int order = addr_compare(&a->addr, &b->addr);

	return order ? order : (int)a->bits - (int)b->bits;
}

uint64_t prefix_size(const struct ip_prefix *prefix)
{
	return prefix->bits <= 64 ? UINT64_MAX : (uint64_t)host_mask(prefix->bits) + 1;
}

int prefix_addr_at(const struct ip_prefix *prefix, uint64_t offset, struct ip_addr *out)
{
	if (offset > host_mask(prefix->bits))
		return -ERANGE;
	*out = from_number(to_number(&prefix->addr) | offset);
	return 0;
}

int prefix_offset_of(const struct ip_prefix *prefix, const struct ip_addr *addr, uint64_t *out)
{
	unsigned __int128 offset = to_number(addr) & host_mask(prefix->bits);

	if (!prefix_contains(prefix, addr) || offset > UINT64_MAX)
		return -ERANGE;
	*out = (uint64_t)offset;
	return 0;
}

int prefix_subnet(const struct ip_prefix *range, unsigned int length, uint64_t index,
		  struct ip_prefix *out)
{
	unsigned int bits = length + offset_bits(&range->addr);
	unsigned __int128 offset;

	if (length > ADDR_BITS || bits > ADDR_BITS || bits < range->bits)
		return -ERANGE;
	if (bits - range->bits < 64 && index >> (bits - range->bits))
		return -ERANGE;

	offset = bits ? (unsigned __int128)index << (ADDR_BITS - bits) : 0;
	*out = (struct ip_prefix){ bits, from_number(to_number(&range->addr) | offset) };
	return 0;
}

static const struct {
	uint8_t number;
	const char *name;
} protocols[] = {
	{ IPPROTO_TCP, "TCP" },	  { IPPROTO_UDP, "UDP" },	{ IPPROTO_SCTP, "SCTP" },
	{ IPPROTO_ICMP, "ICMP" }, { IPPROTO_ICMPV6, "ICMPv6" },
};

int proto_parse(const char *text, uint8_t *out)
{
	for (size_t i = 0; i < ARRAY_SIZE(protocols); i++) {
		if (strcasecmp(text, protocols[i].name) == 0) {
			*out = protocols[i].number;
			return 0;
		}
	}
	return -EINVAL;
}

char *proto_format(char out[PROTO_TEXT_SIZE], uint8_t proto)
{
	snprintf(out, PROTO_TEXT_SIZE, "%u", proto);
	for (size_t i = 0; i < ARRAY_SIZE(protocols); i++)
		if (protocols[i].number == proto)
			snprintf(out, PROTO_TEXT_SIZE, "%s", protocols[i].name);
	return out;
}
