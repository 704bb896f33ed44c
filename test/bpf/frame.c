#include "test/bpf/frame.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/util.h"
#include "test/bpf/check.h"
#include "weft/events.h"
#include "weft/link.h"

enum family frame_family;
uint16_t frame_port;

static const struct {
	const char *name;
	const char *addr[FAMILY_COUNT];
} hosts[] = {
	{ "a", { "10.244.1.2", "fd00:244:1::2" } }, /* pods of this node */
	{ "b", { "10.244.1.3", "fd00:244:1::3" } },
	{ "vacant", { "10.244.1.9", "fd00:244:1::9" } },
	{ "c", { "10.244.2.2", "fd00:244:2::2" } }, /* pods of n2 */
	{ "d", { "10.244.2.3", "fd00:244:2::3" } },
	{ "n1", { "10.224.0.11", "fd00:224::11" } }, /* this node */
	{ "n2", { "10.224.0.12", "fd00:224::12" } },
	{ "n3", { "10.224.0.13", "fd00:224::13" } },
	{ "router", { "10.224.0.1", "fd00:224::1" } },
	{ "x", { "10.225.0.4", "fd00:225::4" } }, /* outside the cluster */
	{ "y", { "10.225.0.5", "fd00:225::5" } },
	{ "twin1", { "10.225.0.9", "fd00:225::94" } }, /* see test_tcp.c */
	{ "twin2", { "10.225.0.99", "fd00:225::f0" } },
	{ "nowhere", { "192.0.2.1", "2001:db8::1" } }, /* has no route */
	{ "svc", { "10.96.0.10", "fd00:96::10" } },
	{ "svc2", { "10.96.0.20", "fd00:96::20" } },
	{ "lb", { "10.227.0.1", "fd00:227::1" } },
	{ "any", { "0.0.0.0", "::" } },
	{ "loopback", { "127.0.0.1", "::1" } },
	{ "everyone", { "224.0.0.1", "ff02::1" } },
};

/* Type and code for each family. */
static const struct icmp_kind {
	const char *name;
	uint8_t number[FAMILY_COUNT][2];
} icmp_kinds[] = {
	{ "ping", { { 8, 0 }, { 128, 0 } } },	   { "pong", { { 0, 0 }, { 129, 0 } } },
	{ "toobig", { { 3, 4 }, { 2, 0 } } },	   { "refused", { { 3, 3 }, { 1, 4 } } },
	{ "prohibited", { { 3, 13 }, { 1, 1 } } }, { "expired", { { 11, 0 }, { 3, 0 } } },
	{ "redirect", { { 5, 1 }, { 137, 0 } } },
};

struct recipe {
	char proto[16];
	struct tuple tuple;
	char words[256]; /* with a space at each end */
	const char *quoted;
	const void *payload; /* or NULL for a pattern */
	size_t payload_size;
	bool v6;
};

static struct ip_addr host_in(const char *name, enum family family)
{
	struct ip_addr addr;

	for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
		if (!strcmp(hosts[i].name, name))
			name = hosts[i].addr[family];
	if (addr_parse(name, &addr))
		fail_msg("no host is named %s", name);
	return addr;
}

struct ip_addr host_named(const char *name)
{
	return host_in(name, frame_family);
}

__be32 host_v4(const char *name)
{
	return host_in(name, FAMILY_V4).word[3];
}

static void parse_end(char *text, struct ip_addr *addr, __be16 *port)
{
	char *colon = strchr(text, ':');

	*port = 0;
	if (colon) {
		*colon++ = '\0';
		*port = htons(*colon == '$' ? frame_port : strtoul(colon, NULL, 10));
	}
	*addr = host_named(text);
}

static void recipe_read(struct recipe *recipe, const char *description)
{
	const char *quoted = strstr(description, " : ");
	char source[64], destination[64];
	int used = 0;

	assert_int_equal(sscanf(description, "%15s %63s > %63s%n", recipe->proto, source,
				destination, &used),
			 3);
	parse_end(source, &recipe->tuple.saddr, &recipe->tuple.sport);
	parse_end(destination, &recipe->tuple.daddr, &recipe->tuple.dport);
	snprintf(recipe->words, sizeof(recipe->words), " %.*s ",
		 quoted ? (int)(quoted - description) - used : 200, description + used);
	recipe->quoted = quoted ? quoted + 3 : NULL;
	recipe->v6 = !addr_is_v4(&recipe->tuple.saddr);
}

static bool has_word(const struct recipe *recipe, const char *word)
{
	char spaced[32];

	snprintf(spaced, sizeof(spaced), " %s ", word);
	return strstr(recipe->words, spaced);
}

static uint32_t number_of(const struct recipe *recipe, const char *key, uint32_t fallback)
{
	const char *found = strstr(recipe->words, key);

	return found ? strtoul(found + strlen(key), NULL, 10) : fallback;
}

static void put16(uint8_t *at, uint16_t value)
{
	at[0] = value >> 8;
	at[1] = value;
}

static void put32(uint8_t *at, uint32_t value)
{
	put16(at, value >> 16);
	put16(at + 2, value);
}

static uint32_t sum_bytes(uint32_t sum, const void *data, size_t size)
{
	for (size_t i = 0; i < size; i++)
		sum += ((const uint8_t *)data)[i] << (i % 2 ? 0 : 8);
	return sum;
}

static uint16_t checksum(uint32_t sum)
{
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	return ~sum;
}

static uint16_t transport_checksum(const struct tuple *tuple, uint8_t proto, const uint8_t *l4,
				   size_t size)
{
	uint32_t sum = 0;

	if (proto != IPPROTO_ICMP) {
		sum = sum_bytes(proto + size, addr_bytes(&tuple->saddr), addr_size(&tuple->saddr));
		sum = sum_bytes(sum, addr_bytes(&tuple->daddr), addr_size(&tuple->daddr));
	}
	return checksum(sum_bytes(sum, l4, size));
}

/* Bit by bit over the whole packet, and so independent of the dataplane's arithmetic. */
static void put_sctp_checksum(uint8_t *l4, size_t size)
{
	uint32_t crc = UINT32_MAX;

	for (size_t bit = 0; bit < 8 * size; bit++)
		crc = crc >> 1 ^ ((crc ^ l4[bit / 8] >> bit % 8) & 1 ? 0x82f63b78 : 0);
	for (size_t i = 0; i < sizeof(crc); i++)
		l4[8 + i] = ~crc >> 8 * i;
}

struct transport {
	uint8_t proto;
	size_t size;
	size_t check_off; /* 0 for none */
	size_t quoted_check_off;
	uint8_t bytes[FRAME_MAX];
};

static void build_tcp(struct transport *l4, const struct recipe *recipe)
{
	uint8_t flags = 0;

	for (const char *letter = recipe->words; *letter; letter++)
		flags |= (*letter == 'S' ? TCP_SYN : 0) | (*letter == 'A' ? TCP_ACK : 0) |
			 (*letter == 'F' ? TCP_FIN : 0) | (*letter == 'R' ? TCP_RST : 0) |
			 (*letter == 'P' ? 0x08 : 0) | (*letter == 'U' ? 0x20 : 0);
	l4->proto = IPPROTO_TCP;
	l4->size = 20;
	l4->check_off = 16;
	put32(l4->bytes + 4, number_of(recipe, "seq=", flags & TCP_SYN ? 1000 : 1001));
	put32(l4->bytes + 8, number_of(recipe, "ack=", flags & TCP_ACK ? 1001 : 0));
	if (number_of(recipe, "ts=", 0)) {
		memcpy(l4->bytes + l4->size, (uint8_t[]){ 2, 4, 5, 180, 1, 1, 8, 10 }, 8);
		put32(l4->bytes + l4->size + 8, number_of(recipe, "ts=", 0));
		l4->size += 16;
	}
	l4->bytes[12] = l4->size / 4 << 4;
	l4->bytes[13] = flags;
	put16(l4->bytes + 14, number_of(recipe, "win=", flags & TCP_RST ? 0 : 512));
}

static void build_icmp(struct transport *l4, const struct recipe *recipe,
		       const struct icmp_kind *kind)
{
	struct frame quoted;
	size_t size;

	l4->proto = recipe->v6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP;
	l4->size = 8;
	l4->check_off = 2;
	memset(l4->bytes, 0, l4->size);
	memcpy(l4->bytes, kind->number[recipe->v6], 2);
	put16(l4->bytes + 4, ntohs(recipe->tuple.sport | recipe->tuple.dport));
	put16(l4->bytes + 6, number_of(recipe, "mtu=", 0));
	if (!recipe->quoted)
		return;
	frame_build(&quoted, recipe->quoted, 64);
	size = quoted.size - ETHERNET_SIZE;
	size = size > FRAME_QUOTE_MAX ? FRAME_QUOTE_MAX : size;
	memcpy(l4->bytes + 8, quoted.bytes + ETHERNET_SIZE, size);
	l4->size += size;
	l4->quoted_check_off = 8 + quoted.l4_off - ETHERNET_SIZE;
	l4->quoted_check_off += recipe->quoted[0] == 't' ? 16 : recipe->quoted[0] == 'u' ? 6 : 2;
}

static void build_header(struct transport *l4, const struct recipe *recipe)
{
	memcpy(l4->bytes, &recipe->tuple.sport, 4);
	for (size_t i = 0; i < ARRAY_SIZE(icmp_kinds); i++)
		if (!strcmp(recipe->proto, icmp_kinds[i].name))
			build_icmp(l4, recipe, &icmp_kinds[i]);
	if (!strcmp(recipe->proto, "tcp")) {
		build_tcp(l4, recipe);
	} else if (!strcmp(recipe->proto, "udp")) {
		l4->proto = IPPROTO_UDP;
		l4->size = 8;
		l4->check_off = has_word(recipe, "nosum") ? 0 : 6;
	} else if (!l4->proto) {
		l4->proto = strcmp(recipe->proto, "sctp") ? IPPROTO_GRE : IPPROTO_SCTP;
		put16(l4->bytes + 6, number_of(recipe, "tag=", 0));
		l4->size = 12;
	}
}

static size_t cut_of(const struct recipe *recipe)
{
	return number_of(recipe, "cut=", 32);
}

static bool is_middle(const struct recipe *recipe)
{
	return number_of(recipe, "end=", 0);
}

/* Without a payload, a fragment is one half of a datagram of 64 bytes. */
static void build_transport(struct transport *l4, const struct recipe *recipe)
{
	bool fragment = has_word(recipe, "first") || has_word(recipe, "later");
	size_t ip_size = recipe->v6 ? 40 : 20;
	size_t size;

	build_header(l4, recipe);
	size = fragment ? 64
			: number_of(recipe, "size=", ip_size + l4->size) - ip_size +
				  number_of(recipe, "data=", 0);
	if (recipe->payload) {
		memcpy(l4->bytes + l4->size, recipe->payload, recipe->payload_size);
		size = l4->size += recipe->payload_size;
	}
	for (; l4->size < size; l4->size++)
		l4->bytes[l4->size] = l4->size * 7;
	if (l4->proto == IPPROTO_UDP)
		put16(l4->bytes + 4, size);
	if (l4->proto == IPPROTO_SCTP && !has_word(recipe, "nosum"))
		put_sctp_checksum(l4->bytes, size);
	if (l4->check_off) {
		uint16_t check = transport_checksum(&recipe->tuple, l4->proto, l4->bytes, size);

		put16(l4->bytes + l4->check_off,
		      !check && l4->proto == IPPROTO_UDP ? 0xffff : check);
	}
	if (fragment)
		l4->size = has_word(recipe, "first")
				   ? cut_of(recipe)
				   : number_of(recipe, "end=", size) - cut_of(recipe);
	if (has_word(recipe, "later"))
		memmove(l4->bytes, l4->bytes + cut_of(recipe), l4->size);
}

static size_t build_ipv4(uint8_t *ip, const struct recipe *recipe, const struct transport *l4,
			 uint8_t ttl)
{
	size_t size = has_word(recipe, "options") || has_word(recipe, "routed") ? 28 : 20;

	ip[0] = 0x40 | size / 4;
	put16(ip + 2, size + l4->size);
	put16(ip + 6, has_word(recipe, "nodf") ? 0 : 0x4000);
	if (has_word(recipe, "first") || has_word(recipe, "later")) {
		put16(ip + 4, 7);
		put16(ip + 6, has_word(recipe, "first")
				      ? 0x2000
				      : cut_of(recipe) / 8 | 0x2000 * is_middle(recipe));
	}
	ip[8] = ttl;
	ip[9] = l4->proto;
	memcpy(ip + 12, addr_bytes(&recipe->tuple.saddr), 4);
	memcpy(ip + 16, addr_bytes(&recipe->tuple.daddr), 4);
	/* A no-op, then a loose source route or a request to record the route. */
	if (size > 20)
		memcpy(ip + 20, (uint8_t[]){ 1, has_word(recipe, "routed") ? 131 : 7, 7, 4 }, 4);
	put16(ip + 10, checksum(sum_bytes(0, ip, size)));
	return size;
}

static size_t build_ipv6(uint8_t *ip, const struct recipe *recipe, const struct transport *l4,
			 uint8_t ttl)
{
	uint8_t *next = ip + 6;
	size_t size = 40;

	ip[0] = 0x60;
	ip[7] = ttl;
	memcpy(ip + 8, &recipe->tuple.saddr, 32);
	if (has_word(recipe, "options") || has_word(recipe, "routed")) {
		*next = has_word(recipe, "routed") ? IPPROTO_ROUTING : IPPROTO_DSTOPTS;
		next = ip + size;
		size += 8;
	}
	if (has_word(recipe, "first") || has_word(recipe, "later")) {
		*next = IPPROTO_FRAGMENT;
		next = ip + size;
		put16(ip + size + 2,
		      has_word(recipe, "first") ? 1 : cut_of(recipe) | is_middle(recipe));
		put32(ip + size + 4, 7);
		size += 8;
	}
	*next = l4->proto;
	put16(ip + 4, size - 40 + l4->size);
	return size;
}

static void build(struct frame *frame, const char *description, uint8_t default_ttl,
		  const void *payload, size_t payload_size)
{
	uint8_t *ip = frame->bytes + ETHERNET_SIZE;
	struct transport l4 = {};
	struct recipe recipe = { .payload = payload, .payload_size = payload_size };
	uint8_t ttl;

	recipe_read(&recipe, description);
	ttl = number_of(&recipe, "ttl=", default_ttl);
	build_transport(&l4, &recipe);
	memset(frame, 0, sizeof(*frame));
	put16(frame->bytes + 12, recipe.v6 ? 0x86dd : 0x0800);
	frame->l4_off =
		ETHERNET_SIZE + (recipe.v6 ? build_ipv6 : build_ipv4)(ip, &recipe, &l4, ttl);
	memcpy(frame->bytes + frame->l4_off, l4.bytes, l4.size);
	frame->size = frame->l4_off + l4.size;
	frame->quoted_check_off = l4.quoted_check_off ? frame->l4_off + l4.quoted_check_off : 0;
	frame->tuple = recipe.tuple;
	frame->from_world = has_word(&recipe, "world");
}

void frame_build(struct frame *frame, const char *description, uint8_t default_ttl)
{
	build(frame, description, default_ttl, NULL, 0);
}

void frame_build_with(struct frame *frame, const char *description, const void *payload,
		      size_t size)
{
	build(frame, description, 64, payload, size);
}

void frame_wrap(struct frame *frame, const char *from, const char *to, uint16_t source_port)
{
	static const uint8_t macs[] = { 0xee, 0x77, 0x65, 0x66, 0x74, 0x01,
					0xee, 0x77, 0x65, 0x66, 0x74, 0x02 };
	struct recipe recipe = { .tuple = { host_in(from, FAMILY_V4), host_in(to, FAMILY_V4), 0,
					    0 } };
	struct transport l4 = { .proto = IPPROTO_UDP, .size = 16 + frame->size };
	uint8_t *udp = frame->bytes + ETHERNET_SIZE + 20;

	memmove(frame->bytes + TUNNEL_OVERHEAD, frame->bytes, frame->size);
	memset(frame->bytes, 0, TUNNEL_OVERHEAD);
	memcpy(frame->bytes + TUNNEL_OVERHEAD, macs, sizeof(macs));
	frame->bytes[TUNNEL_OVERHEAD + 11] |= frame->from_world;
	put16(frame->bytes + 12, 0x0800);
	build_ipv4(frame->bytes + ETHERNET_SIZE, &recipe, &l4, 64);
	put16(udp, source_port);
	put16(udp + 2, TUNNEL_PORT);
	put16(udp + 4, l4.size);
	put32(udp + 8, 0x08000000);
	put32(udp + 12, TUNNEL_VNI << 8);
	frame->size += TUNNEL_OVERHEAD;
	frame->l4_off += TUNNEL_OVERHEAD;
	if (frame->quoted_check_off)
		frame->quoted_check_off += TUNNEL_OVERHEAD;
}

bool frame_icmp_sums(const struct frame *frame)
{
	uint8_t proto = addr_is_v4(&frame->tuple.saddr) ? IPPROTO_ICMP : IPPROTO_ICMPV6;

	return !transport_checksum(&frame->tuple, proto, frame->bytes + frame->l4_off,
				   frame->size - frame->l4_off);
}
