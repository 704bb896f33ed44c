/* SYNs that belong to no socket, so that their handshakes never finish. */
#include <err.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>

#include "traffic.h"

#define HOP_LIMIT 64

static uint32_t sum_words(const void *data, size_t size)
{
	const uint8_t *bytes = data;
	uint32_t sum = 0;

	for (size_t i = 0; i < size; i += 2)
		sum += bytes[i] << 8 | bytes[i + 1];
	return sum;
}

static struct tcphdr syn_header(const struct tuple *tuple, const struct ip_addr *address)
{
	struct tcphdr tcp = {
		.source = htons(tuple->source_port),
		.dest = htons(tuple->port),
		.seq = mrand48(),
		.doff = sizeof(tcp) / 4,
		.syn = 1,
		.window = htons(UINT16_MAX),
	};
	uint32_t sum = IPPROTO_TCP + sizeof(tcp) + sum_words(&tcp, sizeof(tcp));

	sum += sum_words(addr_bytes(&tuple->source), addr_size(address));
	sum += sum_words(addr_bytes(address), addr_size(address));
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	tcp.check = htons(~sum);
	return tcp;
}

static void syn_send(int fd, const struct tuple *tuple, const struct ip_addr *address)
{
	union endpoint local = endpoint_make(&tuple->source, 0), peer = endpoint_make(address, 0);
	struct tcphdr tcp = syn_header(tuple, address);
	/* The kernel fills in the length and the checksum of an IPv4 header. */
	struct ip v4 = {
		.ip_v = 4,
		.ip_hl = sizeof(v4) / 4,
		.ip_ttl = HOP_LIMIT,
		.ip_p = IPPROTO_TCP,
		.ip_src = local.v4.sin_addr,
		.ip_dst = peer.v4.sin_addr,
	};
	struct ip6_hdr v6 = {
		.ip6_flow = htonl(6 << 28),
		.ip6_plen = htons(sizeof(tcp)),
		.ip6_nxt = IPPROTO_TCP,
		.ip6_hlim = HOP_LIMIT,
		.ip6_src = local.v6.sin6_addr,
		.ip6_dst = peer.v6.sin6_addr,
	};
	struct iovec parts[] = { { &v4, sizeof(v4) }, { &tcp, sizeof(tcp) } };
	struct msghdr packet = {
		.msg_name = &peer,
		.msg_namelen = sizeof(peer),
		.msg_iov = parts,
		.msg_iovlen = ARRAY_SIZE(parts),
	};

	if (addr_af(address) == AF_INET6)
		parts[0] = (struct iovec){ &v6, sizeof(v6) };
	if (sendmsg(fd, &packet, 0) < 0)
		err(1, "send a SYN to %s", addr_text(address));
}

void syn_run(const struct options *options)
{
	AUTO(close) int fd = socket(addr_af(&options->address), SOCK_RAW, IPPROTO_RAW);
	struct pace pace = pace_start(options);

	if (fd < 0)
		err(1, "raw socket");
	while (!pace_is_done(&pace)) {
		for (int64_t due = pace_due(&pace); due > 0; due--) {
			struct tuple tuple = tuple_of_flow(options, pace.sent);

			syn_send(fd, &tuple, &options->address);
			pace_count(&pace);
		}
		pace_sleep();
	}
	putchar('{');
	pace_print(&pace);
}
