/* Addresses, prefixes and protocols as text, and prefix arithmetic. Nothing here logs. */
#pragma once

#include <stdint.h>

#include "weft/addr.h"

#define ADDR_TEXT_SIZE 46
#define PREFIX_TEXT_SIZE 50
#define ADDR_PORT_TEXT_SIZE 54
#define PROTO_TEXT_SIZE 8

/* Returns 0 or -EINVAL. */
int addr_parse(const char *text, struct ip_addr *out);

/* These return out. An IPv6 address with a port is in brackets. */
char *addr_format(char out[ADDR_TEXT_SIZE], const struct ip_addr *addr);
char *addr_port_format(char out[ADDR_PORT_TEXT_SIZE], const struct ip_addr *addr, __be16 port);
char *prefix_format(char out[PREFIX_TEXT_SIZE], const struct ip_prefix *prefix);

/* The text lasts until the end of the enclosing block. */
#define addr_text(addr) addr_format((char[ADDR_TEXT_SIZE]){ 0 }, addr)
#define addr_port_text(addr, port) addr_port_format((char[ADDR_PORT_TEXT_SIZE]){ 0 }, addr, port)
#define prefix_text(prefix) prefix_format((char[PREFIX_TEXT_SIZE]){ 0 }, prefix)
#define proto_text(proto) proto_format((char[PROTO_TEXT_SIZE]){ 0 }, proto)

/* Numeric order, as for qsort(). */
int addr_compare(const struct ip_addr *a, const struct ip_addr *b);

/* 169.254.0.0/16 or fe80::/10 */
bool addr_is_link_local(const struct ip_addr *addr);

/* To and from the kernel's form: AF_INET with 4 bytes, or AF_INET6 with 16. */
struct ip_addr addr_from_bytes(int af, const void *bytes);
const void *addr_bytes(const struct ip_addr *addr);
unsigned int addr_size(const struct ip_addr *addr);
int addr_af(const struct ip_addr *addr);

/* "IPv4" or "IPv6" */
const char *family_name(enum family family);

/* "ADDRESS/LENGTH", with the host bits cleared. Returns 0 or -EINVAL. */
int prefix_parse(const char *text, struct ip_prefix *out);

/* The same, but a bare address is taken as a prefix of one. */
int prefix_parse_or_addr(const char *text, struct ip_prefix *out);

/* length is as people write it, 0 to 32 for IPv4. Host bits are cleared. */
struct ip_prefix prefix_make(const struct ip_addr *addr, unsigned int length);
struct ip_prefix prefix_of_addr(const struct ip_addr *addr);

/* The length as people write it. */
unsigned int prefix_length(const struct ip_prefix *prefix);
enum family prefix_family(const struct ip_prefix *prefix);

/* Families never mix here: ::/0 holds no IPv4 address, although a trie would match one. */
bool prefix_contains(const struct ip_prefix *prefix, const struct ip_addr *addr);
bool prefix_covers(const struct ip_prefix *outer, const struct ip_prefix *inner);
bool prefix_overlaps(const struct ip_prefix *a, const struct ip_prefix *b);
bool prefix_equal(const struct ip_prefix *a, const struct ip_prefix *b);

/* By address, then shortest first. */
int prefix_compare(const struct ip_prefix *a, const struct ip_prefix *b);

/* How many addresses it holds, or UINT64_MAX if that is more. */
uint64_t prefix_size(const struct ip_prefix *prefix);

/* The address at an offset, and the reverse. -ERANGE if outside, or beyond 64 bits. */
int prefix_addr_at(const struct ip_prefix *prefix, uint64_t offset, struct ip_addr *out);
int prefix_offset_of(const struct ip_prefix *prefix, const struct ip_addr *addr, uint64_t *out);

/* Block number index, of this length as people write it, within a range. -ERANGE if outside. */
int prefix_subnet(const struct ip_prefix *range, unsigned int length, uint64_t index,
		  struct ip_prefix *out);

/* tcp, udp, sctp, icmp or icmpv6, in any case. Returns 0 or -EINVAL. */
int proto_parse(const char *text, uint8_t *out);

/* "TCP", "UDP", "SCTP", "ICMP", "ICMPv6", or the number. Returns out. */
char *proto_format(char out[PROTO_TEXT_SIZE], uint8_t proto);
