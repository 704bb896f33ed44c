/*
 * Packets from short descriptions, in either family:
 *
 *	tcp a:40000 > svc:80 S		flags are S, A, F, R, P, U; also ts=, win= and data=
 *	udp a:5 > c:6 size=1500 nodf	also ttl=, seq=, ack=, nosum, first, later, options, routed
 *	ping a:7 > x			and pong, gre, sctp (an INIT, unless it has a tag=)
 *	toobig router > n1 mtu=1300 : tcp n1:5 > x:80 A		and refused, prohibited, expired
 *
 * Unless told otherwise, both ends of a TCP connection start at 1000 and send no data.
 * With the word "world", the tunnel marks the packet as an outside client's.
 * Hosts are named in frame.c. The port "$" is frame_port.
 */
#pragma once

#include <stddef.h>

#include "lib/base/addr.h"
#include "weft/maps.h"

#define FRAME_MAX 3000
#define FRAME_QUOTE_MAX 128
#define ETHERNET_SIZE 14
#define TUNNEL_PORT 8472

struct frame {
	size_t size;
	size_t l4_off;
	size_t quoted_check_off; /* of an ICMP error that quotes TCP or UDP; otherwise 0 */
	struct tuple tuple;
	bool from_world;
	uint8_t bytes[FRAME_MAX];
};

extern enum family frame_family;
extern uint16_t frame_port;

/* A name, in frame_family, or an address. */
struct ip_addr host_named(const char *name);
__be32 host_v4(const char *name);

/* The MACs are left as zeroes. */
void frame_build(struct frame *frame, const char *description, uint8_t default_ttl);

/* The same with a payload. cut= is where its datagram is divided, and end= ends a middle part. */
void frame_build_with(struct frame *frame, const char *description, const void *payload,
		      size_t size);

/* Wraps a frame in VXLAN, as the node named `from` would. */
void frame_wrap(struct frame *frame, const char *from, const char *to, uint16_t source_port);

/* Whether the checksum of an ICMP message is right. */
bool frame_icmp_sums(const struct frame *frame);
