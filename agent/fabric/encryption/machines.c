/*
 * With VNet addresses, pods may share a subnet with other machines, and only the nodes' Leases say
 * which is which. The dataplane drops what the host sends to an unknown address there, and notes
 * the attempt in weft_machines. No pod gets an address before it is in a Lease, so an agent that is
 * up to date can vouch for any other. That lapses within seconds, unless the machine answers.
 */
#include <dirent.h>
#include <errno.h>
#include <netinet/in.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/fabric/encryption/internal.h"
#include "lib/azure/addr_list.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"
#include "lib/policy/must.h"

/* Well within the second after which TCP repeats a SYN. */
#define POLL_MS 200
#define VOUCH_TICKS 3
#define DNS_PORT 53

/* For this long, TCP may go on sending to a pod whose Node has been deleted. */
#define DEPARTED_MS (16 * 60 * 1000)

DEFINE_AUTO(DIR *, closedir)

struct review {
	struct encryption *encryption;
	uint32_t tick;
	bool up_to_date;
};

static bool is_up_to_date(const struct encryption *encryption)
{
	const struct kube_session *session = cluster_session(encryption->agent->cluster);

	return encryption->planned && !encryption->must_plan && !encryption->problem[0] &&
	       !encryption->must_write_peers && !encryption->table.writing &&
	       (!session || (watch_open_for_ms(&session->watches[KUBE_LEASE]) &&
			     watch_open_for_ms(&session->watches[KUBE_NODE])));
}

/* Gives the port, or 0 if the descriptor is no socket with a peer. It need not have connected. */
static uint16_t peer_of(int fd, struct ip_addr *addr)
{
	struct sockaddr_in6 v6 = {};
	struct sockaddr_in v4 = {};

	if (!getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &v6, &(socklen_t){ sizeof(v6) }) &&
	    v6.sin6_family == AF_INET6) {
		memcpy(addr, &v6.sin6_addr, sizeof(*addr));
		return ntohs(v6.sin6_port);
	}
	if (getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &v4, &(socklen_t){ sizeof(v4) }) ||
	    v4.sin_family != AF_INET)
		return 0;
	*addr = addr_from_v4(v4.sin_addr.s_addr);
	return ntohs(v4.sin_port);
}

/*
 * An agent that is behind can catch up only if it reaches the API server and its resolver, which
 * are whatever its own sockets call. A resolver on the host hides its upstream, so while the agent
 * waits for one, any address that is sent a query may be that.
 */
static bool agent_is_calling(const struct ip_addr *addr, bool queried)
{
	AUTO(closedir) DIR *folder = opendir("/proc/self/fd");
	const struct dirent *entry;
	bool found = false;

	while (folder && !found && (entry = readdir(folder))) {
		struct ip_addr peer;
		uint16_t port = peer_of((int)strtol(entry->d_name, NULL, 10), &peer);

		found = port && (addr_equal(&peer, addr) ||
				 (queried && port == DNS_PORT &&
				  (addr_is_loopback(&peer) || addr_is_link_local(&peer))));
	}
	return found;
}

static bool has_departed(const struct machines *machines, const struct ip_addr *addr)
{
	char text[ADDR_TEXT_SIZE];

	addr_format(text, addr);
	for (size_t i = 0; i < machines->departed.count; i++)
		if (addr_list_has(machines->departed.items[i].addresses, text))
			return true;
	return false;
}

static int review_entry(const void *key, const void *value, void *context)
{
	const struct review *review = context;
	struct encryption *encryption = review->encryption;
	struct datapath *datapath = encryption->agent->datapath;
	const struct ip_prefix *prefix = key;
	struct machine_value machine = *(const struct machine_value *)value;
	bool wanted = machine.wanted_tick + VOUCH_TICKS >= review->tick;

	if (route_list_find(&encryption->table.wanted, prefix) ||
	    (!wanted && machine.open_until_tick < review->tick))
		return table_delete(datapath, TABLE_MACHINES, key);
	if (!wanted || machine.open_until_tick > review->tick + VOUCH_TICKS)
		return 0;
	encryption->machines.must_review = true;
	if (machine.open_until_tick == review->tick + VOUCH_TICKS ||
	    !((review->up_to_date && !has_departed(&encryption->machines, &prefix->addr)) ||
	      agent_is_calling(&prefix->addr, machine.queried_tick + VOUCH_TICKS >= review->tick)))
		return 0;
	machine.open_until_tick = review->tick + VOUCH_TICKS;
	return table_put(datapath, TABLE_MACHINES, key, &machine);
}

static void forget_departed(struct machines *machines, uint64_t now_ms)
{
	for (size_t i = machines->departed.count; i--;) {
		if (machines->departed.items[i].until_ms > now_ms)
			continue;
		free(machines->departed.items[i].addresses);
		machines->departed.items[i] = machines->departed.items[--machines->departed.count];
	}
}

/* The table is read only after a drop, and while the agent is vouching for an address. */
static void on_poll(evutil_socket_t fd, short what, void *context)
{
	struct encryption *encryption = context;
	struct datapath *datapath = encryption->agent->datapath;
	struct machines *machines = &encryption->machines;
	struct review review = { encryption, clock_ns(CLOCK_MONOTONIC) >> TICK_SHIFT,
				 is_up_to_date(encryption) };
	struct counters counters;
	int more = 0;

	forget_departed(machines, monotonic_ms());
	if (!datapath_counters(datapath, &counters) &&
	    counters.drop_packets[DROP_NO_ENCRYPTION_KEY] != machines->drops) {
		machines->drops = counters.drop_packets[DROP_NO_ENCRYPTION_KEY];
		machines->must_review = true;
	}
	if (machines->must_review || machines->cursor.started) {
		machines->must_review &= machines->cursor.started;
		more = table_scan(datapath, TABLE_MACHINES, &machines->cursor, review_entry,
				  &review);
	}
	if (more < 0 && more != machines->error)
		log_errno(more, "cannot update weft_machines");
	machines->error = more;
	timer_arm(machines->timer, more > 0 ? 1 : POLL_MS);
}

void machines_start(struct encryption *encryption)
{
	encryption->machines.timer =
		must(evtimer_new(encryption->agent->base, on_poll, encryption));
	timer_arm(encryption->machines.timer, 0);
}

void machines_stop(struct machines *machines)
{
	timer_free(machines->timer);
	forget_departed(machines, UINT64_MAX);
	free(machines->departed.items);
}

void machines_note_departure(struct machines *machines, const struct kube_lease *lease)
{
	struct key_lease content;

	if (machines->timer && lease && !key_lease_read(lease, &content))
		must(array_push(machines->departed.items, machines->departed.count,
				{ must(strdup(content.addresses)), monotonic_ms() + DEPARTED_MS }));
}
