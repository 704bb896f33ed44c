/*
 * Tests the tunnel to each other node in both directions, with a small packet and with one of the
 * pod MTU.
 *
 * A probe is a tunnelled ping to the other node's host from the first address of this node's block,
 * which no pod gets. So no policy applies, and the other node tunnels the answer back. The
 * dataplane here drops that answer, but a packet socket sees it first.
 */
#include <arpa/inet.h>
#include <linux/filter.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/ip_icmp.h>
#include <poll.h>
#include <string.h>

#include "lib/base/addr.h"
#include "tools/node/doctor/doctor.h"
#include "weft/link.h"

#define PEERS_MAX 250
#define ROUNDS 4
#define ROUND_MS 750
#define FAILURES_SHOWN 10
#define OUTER_SIZE 28 /* IPv4 and UDP */

struct __attribute__((packed)) probe {
	__be32 vxlan_flags;
	__be32 vxlan_vni;
	struct ether_header ethernet;
	struct iphdr ip;
	struct icmphdr icmp;
};

enum probe_size {
	PROBE_SMALL,
	PROBE_FULL,
	PROBE_SIZES,
};

struct peer {
	const char *name;
	__be32 addr;
	bool answered[PROBE_SIZES];
};

struct prober {
	int sender, receiver;
	__be32 source;
	uint16_t port, id;
	size_t mtu;
	struct peer peers[PEERS_MAX];
	size_t count, left_out, awaited;
};

static void auto_prober_close(struct prober *prober)
{
	auto_close(&prober->sender);
	auto_close(&prober->receiver);
}

/* The first IPv4 address, or the start of the first IPv4 block, in a list. 0 if there is none. */
static __be32 first_v4(const cJSON *list)
{
	struct ip_prefix prefix;
	const cJSON *item;

	cJSON_ArrayForEach(item, list)
		if (cJSON_IsString(item) && prefix_parse_or_addr(item->valuestring, &prefix) == 0 &&
		    prefix_family(&prefix) == FAMILY_V4)
			return prefix.addr.word[3];
	return 0;
}

static void list_peers(struct prober *prober, const cJSON *nodes)
{
	const cJSON *node;

	cJSON_ArrayForEach(node, json_get(nodes, "nodes")) {
		__be32 addr = first_v4(json_get(node, "addresses"));

		if (json_bool(node, "local", false))
			prober->source = first_v4(json_get(node, "blocks"));
		else if (addr && prober->count == PEERS_MAX)
			prober->left_out++;
		else if (addr)
			prober->peers[prober->count++] =
				(struct peer){ json_string(node, "name", "?"), addr, { false } };
	}
	prober->awaited = prober->count * PROBE_SIZES;
}

static int open_sockets(struct prober *prober)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_B | BPF_ABS, offsetof(struct iphdr, protocol)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, IPPROTO_UDP, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, OUTER_SIZE + offsetof(struct probe, ip.daddr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ntohl(prober->source), 0, 1),
		BPF_STMT(BPF_RET | BPF_K, OUTER_SIZE + sizeof(struct probe)),
		BPF_STMT(BPF_RET | BPF_K, 0),
	};
	struct sock_fprog filter = { ARRAY_SIZE(code), code };

	/* Only a socket for every protocol sees packets before tc does. */
	prober->receiver = socket(AF_PACKET, SOCK_DGRAM | SOCK_CLOEXEC, htons(ETH_P_ALL));
	if (prober->receiver < 0 ||
	    setsockopt(prober->receiver, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)))
		return -errno;

	prober->sender = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (prober->sender < 0 || setsockopt(prober->sender, IPPROTO_IP, IP_MTU_DISCOVER,
					     &(int){ IP_PMTUDISC_PROBE }, sizeof(int)))
		return -errno;
	return 0;
}

static uint16_t checksum(const void *data, size_t size)
{
	uint32_t sum = 0;
	uint16_t word;

	for (size_t i = 0; i < size; i += sizeof(word)) {
		memcpy(&word, (const char *)data + i, sizeof(word));
		sum += word;
	}
	sum = (sum & 0xffff) + (sum >> 16);
	return (uint16_t) ~(sum + (sum >> 16));
}

/* The padding is zeroes, which leave the ICMP checksum as it is. */
static void send_probe(const struct prober *prober, size_t index, enum probe_size size)
{
	static char packet[sizeof(struct probe) + UINT16_MAX];
	size_t length = size == PROBE_FULL ? prober->mtu : sizeof(struct iphdr) + ICMP_MINLEN;
	__be32 peer = prober->peers[index].addr;
	struct sockaddr_in to = { AF_INET, htons(prober->port), { peer }, { 0 } };
	struct iphdr ip = { .version = 4,
			    .ihl = 5,
			    .tot_len = htons(length),
			    .ttl = IPDEFTTL,
			    .protocol = IPPROTO_ICMP,
			    .saddr = prober->source,
			    .daddr = peer };
	struct icmphdr icmp = { .type = ICMP_ECHO,
				.un.echo = { prober->id, htons(index * PROBE_SIZES + size) } };
	struct probe probe = { .vxlan_flags = htonl(1 << 27),
			       .vxlan_vni = htonl(TUNNEL_VNI << 8),
			       .ethernet = { GATEWAY_MAC, { 2 }, htons(ETHERTYPE_IP) } };

	ip.check = checksum(&ip, sizeof(ip));
	icmp.checksum = checksum(&icmp, sizeof(icmp));
	probe.ip = ip;
	probe.icmp = icmp;
	memcpy(packet, &probe, sizeof(probe));
	(void)sendto(prober->sender, packet, offsetof(struct probe, ip) + length, 0,
		     (struct sockaddr *)&to, sizeof(to));
}

static void receive_answer(struct prober *prober)
{
	char packet[OUTER_SIZE + sizeof(struct probe)];
	struct probe answer;
	size_t number;
	bool *answered;

	if (recv(prober->receiver, packet, sizeof(packet), MSG_DONTWAIT) != sizeof(packet))
		return;
	memcpy(&answer, packet + OUTER_SIZE, sizeof(answer));
	number = ntohs(answer.icmp.un.echo.sequence);
	if (answer.ip.protocol != IPPROTO_ICMP || answer.icmp.type != ICMP_ECHOREPLY ||
	    answer.icmp.un.echo.id != prober->id || number >= prober->count * PROBE_SIZES)
		return;

	answered = &prober->peers[number / PROBE_SIZES].answered[number % PROBE_SIZES];
	prober->awaited -= !*answered;
	*answered = true;
}

static void receive_answers(struct prober *prober, uint64_t wait_ms)
{
	struct pollfd readable = { prober->receiver, POLLIN, 0 };
	uint64_t deadline = monotonic_ms() + wait_ms;

	for (uint64_t now; prober->awaited && (now = monotonic_ms()) < deadline;)
		if (poll(&readable, 1, (int)(deadline - now)) > 0)
			receive_answer(prober);
}

static void run_round(struct prober *prober)
{
	for (size_t i = 0; i < prober->count; i++) {
		for (enum probe_size size = 0; size < PROBE_SIZES; size++)
			if (!prober->peers[i].answered[size])
				send_probe(prober, i, size);
		receive_answers(prober, 2);
	}
	receive_answers(prober, ROUND_MS);
}

static void report_peer(cJSON *findings, const struct prober *prober, const struct peer *peer)
{
	struct ip_addr addr = addr_from_v4(peer->addr);

	if (!peer->answered[PROBE_SMALL])
		finding_failed(
			findings, "peers",
			"Check that the node is up and its agent has run, and that security "
			"groups allow the port both ways. Open it rather than choose another, "
			"which interrupts traffic: see docs/guides/upgrade.md.",
			"%s (%s) does not answer through the tunnel on UDP port %u", peer->name,
			addr_text(&addr), prober->port);
	else
		finding_failed(findings, "mtu",
			       "Set the mtu key to what the network between nodes carries, then "
			       "restart the pods.",
			       "%s (%s) answers small packets, but not those of %zu bytes",
			       peer->name, addr_text(&addr), prober->mtu + TUNNEL_OVERHEAD);
}

static void report(cJSON *findings, const struct prober *prober)
{
	size_t failures = 0;

	for (size_t i = 0; i < prober->count; i++)
		if (!prober->peers[i].answered[PROBE_FULL] && failures++ < FAILURES_SHOWN)
			report_peer(findings, prober, &prober->peers[i]);

	if (failures > FAILURES_SHOWN)
		finding_failed(findings, "peers", "With so many, suspect this node.",
			       "%zu more nodes fail too", failures - FAILURES_SHOWN);
	if (!failures)
		finding_ok(findings, "peers",
			   "%zu of %zu answer %zu-byte packets through the tunnel", prober->count,
			   prober->count, prober->mtu + TUNNEL_OVERHEAD);
	if (prober->left_out)
		finding_skipped(findings, "peers", "%zu more nodes were not tried",
				prober->left_out);
}

void check_peers(cJSON *findings, const cJSON *status, const cJSON *nodes)
{
	AUTO(prober_close) struct prober prober = { .sender = -1, .receiver = -1 };
	int err;

	prober.port = (uint16_t)json_number(status, "modules.tunnel.port", 0);
	prober.mtu = (uint16_t)json_number(status, "modules.host.podMTU", 0);
	prober.id = (uint16_t)(clock_ns(CLOCK_MONOTONIC) >> 8);
	list_peers(&prober, nodes);
	if (!prober.count) {
		finding_skipped(findings, "peers", "there is no other node");
		return;
	}
	if (!prober.port || !prober.source) {
		finding_skipped(findings, "peers", "probes need a tunnel and an IPv4 block");
		return;
	}

	err = open_sockets(&prober);
	if (err) {
		finding_skipped(findings, "peers", "probes need CAP_NET_RAW (%s)", strerror(-err));
		return;
	}
	for (int round = 0; round < ROUNDS && prober.awaited; round++)
		run_round(&prober);
	report(findings, &prober);
}
