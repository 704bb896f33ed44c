#include "agent/fabric/jumbo_probes.h"

#include <errno.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>

#include "lib/policy/must.h"
#include "lib/base/timer.h"

#define PEERS_PER_TICK 50
#define MESSAGES_PER_TURN 256
#define HEADERS_SIZE (sizeof(struct iphdr) + sizeof(struct udphdr))

/* A node is given up after this many ticks, which a restart of its agent does not take. */
#define PATIENCE_TICKS 10
#define MISSES_MIN 3

/* A later format needs other kinds. */
enum message_kind {
	MESSAGE_PROBE = 1,
	MESSAGE_ANSWER = 2,
};

/* A probe is padded with zeroes. */
struct message {
	uint64_t nonce; /* the prober's, so that nothing that has not seen a probe can answer it */
	__be32 kind;
	__be16 arrived; /* the size of the probe's IP packet */
	__be16 mtu;
};

static int compare_peers(const void *left, const void *right)
{
	const struct jumbo_peer *a = left, *b = right;

	return ORDER(a->addr, b->addr);
}

struct jumbo_peer *jumbo_peer_find(const struct jumbo_probes *probes, __be32 addr)
{
	struct jumbo_peer key = { .addr = addr };

	if (!probes->peers.count)
		return NULL;
	return bsearch(&key, probes->peers.items, probes->peers.count, sizeof(key), compare_peers);
}

static unsigned int round_ticks(const struct jumbo_probes *probes)
{
	return probes->peers.count / PEERS_PER_TICK + 1;
}

static unsigned int misses_max(const struct jumbo_probes *probes)
{
	return MAX(MISSES_MIN, PATIENCE_TICKS / round_ticks(probes));
}

unsigned int jumbo_probes_patience(const struct jumbo_probes *probes)
{
	return (misses_max(probes) + 2) * round_ticks(probes);
}

bool jumbo_peer_is_narrow(const struct jumbo_probes *probes, const struct jumbo_peer *peer)
{
	return peer->willing && peer->missed > misses_max(probes);
}

static void set_confirmed(struct jumbo_probes *probes, struct jumbo_peer *peer, bool confirmed)
{
	probes->changed |= peer->confirmed != confirmed;
	peer->confirmed = confirmed;
}

static void note_answer(struct jumbo_probes *probes, struct jumbo_peer *peer,
			const struct message *answer)
{
	peer->unheard = 0;
	peer->willing = probes->mtu && ntohs(answer->mtu) >= probes->mtu;
	if (peer->willing && ntohs(answer->arrived) != probes->mtu)
		return;
	peer->missed = 0;
	set_confirmed(probes, peer, peer->willing);
}

/* A message that cannot be sent is one that gets no answer. */
static void send_message(const struct jumbo_probes *probes, __be32 peer, struct message message,
			 size_t padding)
{
	static char zeroes[UINT16_MAX];
	struct sockaddr_in to = { AF_INET, htons(JUMBO_PROBE_PORT), { peer }, {} };
	struct iovec parts[] = { { &message, sizeof(message) }, { zeroes, padding } };
	struct msghdr header = { &to, sizeof(to), parts, ARRAY_SIZE(parts), NULL, 0, 0 };

	sendmsg(event_get_fd(probes->reader), &header, 0);
}

static void read_messages(evutil_socket_t fd, short what, void *context)
{
	struct jumbo_probes *probes = context;

	for (int turn = 0; turn < MESSAGES_PER_TURN; turn++) {
		struct sockaddr_in from = {};
		socklen_t from_size = sizeof(from);
		struct jumbo_peer *peer;
		struct message message;
		ssize_t size = recvfrom(fd, &message, sizeof(message), MSG_TRUNC,
					(struct sockaddr *)&from, &from_size);

		if (size < 0)
			return;
		peer = jumbo_peer_find(probes, from.sin_addr.s_addr);
		if (!peer || (size_t)size < sizeof(message))
			continue;
		if (message.kind == htonl(MESSAGE_ANSWER) && message.nonce == probes->nonce)
			note_answer(probes, peer, &message);
		else if (message.kind == htonl(MESSAGE_PROBE))
			send_message(probes, peer->addr,
				     (struct message){ message.nonce, htonl(MESSAGE_ANSWER),
						       htons(size + HEADERS_SIZE),
						       htons(probes->mtu) },
				     0);
	}
}

static void probe(struct jumbo_probes *probes, struct jumbo_peer *peer)
{
	struct message message = { .nonce = probes->nonce, .kind = htonl(MESSAGE_PROBE) };

	if (++peer->missed > misses_max(probes))
		set_confirmed(probes, peer, false);
	if (++peer->unheard > misses_max(probes)) {
		peer->willing = false;
		peer->missed = 0;
	}
	if (!peer->confirmed || peer->missed > 1)
		send_message(probes, peer->addr, message, 0);
	send_message(probes, peer->addr, message, probes->mtu - HEADERS_SIZE - sizeof(message));
}

void jumbo_probes_tick(struct jumbo_probes *probes)
{
	size_t count = probes->mtu && probes->reader ? probes->peers.count : 0;

	for (size_t i = 0; i < MIN(count, PEERS_PER_TICK); i++)
		probe(probes, &probes->peers.items[probes->next++ % count]);
}

int jumbo_probes_follow(struct jumbo_probes *probes, const struct route_list *known)
{
	const struct kube_object *object = store_first(probes->agent->store, KUBE_NODE);
	typeof(probes->peers) peers = {};

	for (; object; object = store_next(object)) {
		const struct ip_addr *addr = &kube_as_node(object)->internal_ip[FAMILY_V4];
		const struct jumbo_peer *before = jumbo_peer_find(probes, addr->word[3]);
		struct ip_prefix single = prefix_of_addr(addr);
		struct jumbo_peer peer = { .addr = addr->word[3] };

		if (!peer.addr || strcmp(object->name, probes->agent->node_name) == 0 ||
		    store_node_by_addr(probes->agent->store, addr) != kube_as_node(object))
			continue;
		peer.confirmed = peer.willing = route_list_find(known, &single);
		if (before)
			peer = *before;
		if (!array_push(peers.items, peers.count, peer)) {
			free(peers.items);
			return -ENOMEM;
		}
	}
	array_sort(peers.items, peers.count, compare_peers);
	free(probes->peers.items);
	probes->peers = peers;
	return 0;
}

int jumbo_probes_open(struct jumbo_probes *probes)
{
	const struct sockaddr_in any = { AF_INET, htons(JUMBO_PROBE_PORT), {}, {} };
	AUTO(close) int fd = -1;

	if (probes->reader)
		return 0;
	fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	/* A probe forbids fragments, whatever the kernel believes about the path. */
	if (fd < 0 ||
	    setsockopt(fd, IPPROTO_IP, IP_MTU_DISCOVER, &(int){ IP_PMTUDISC_PROBE }, sizeof(int)) ||
	    bind(fd, (const struct sockaddr *)&any, sizeof(any)) ||
	    getrandom(&probes->nonce, sizeof(probes->nonce), 0) < 0)
		return -errno;

	/* Agents that start together would otherwise all probe the same nodes at once. */
	probes->next = (uint16_t)probes->nonce;
	probes->reader = must(event_new(probes->agent->base, take_fd(&fd), EV_READ | EV_PERSIST,
					read_messages, probes));
	event_add(probes->reader, NULL);
	return 0;
}

void jumbo_probes_close(struct jumbo_probes *probes)
{
	int fd = probes->reader ? event_get_fd(probes->reader) : -1;

	timer_free(take(probes->reader));
	auto_close(&fd);
	free(take(probes->peers.items));
	probes->peers.count = 0;
}
