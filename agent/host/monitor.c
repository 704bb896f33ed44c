#include "agent/host/monitor.h"

#include <errno.h>
#include <linux/neighbour.h>
#include <string.h>

#include "lib/base/hash_index.h"
#include "lib/base/timer.h"
#include "weft/link.h"

#define GROUPS                                                                             \
	(RTMGRP_LINK | RTMGRP_NEIGH | RTMGRP_TC | RTMGRP_IPV4_IFADDR | RTMGRP_IPV4_ROUTE | \
	 RTMGRP_IPV6_IFADDR | RTMGRP_IPV6_ROUTE | RTMGRP_IPV4_RULE | 1 << (RTNLGRP_IPV6_RULE - 1))

struct next_hop {
	uint8_t key[sizeof(int) + sizeof(struct ip_addr)]; /* the link, then the address */
	uint8_t mac[MAC_SIZE];
	struct hash_node node;
};

struct monitor {
	struct netlink *events;
	struct event *readable;
	const struct snapshot *snapshot;
	struct monitor_handler handler;
	struct monitor_batch pending;
	struct hash_index next_hops;
};

static size_t find_disturbed(const struct monitor_batch *batch, int ifindex)
{
	size_t i = 0;

	while (i < batch->disturbed.count && batch->disturbed.items[i] != ifindex)
		i++;
	return i;
}

static void disturb(struct monitor *monitor, int ifindex)
{
	struct monitor_batch *batch = &monitor->pending;

	if (ifindex <= 0 || find_disturbed(batch, ifindex) < batch->disturbed.count)
		return;
	if (!array_push(batch->disturbed.items, batch->disturbed.count, ifindex))
		batch->lost = true;
}

static void on_link(struct monitor *monitor, const struct link_info *link, bool deleted)
{
	static const uint8_t ours[MAC_SIZE] = GATEWAY_MAC;
	struct monitor_batch *batch = &monitor->pending;
	size_t position = find_disturbed(batch, link->ifindex);

	/* A link that goes down takes its IPv4 routes with it, unannounced. */
	if (memcmp(link->mac, ours, MAC_SIZE) != 0) {
		batch->snapshot_stale = true;
		batch->next_hops_moved |= snapshot_uplink(monitor->snapshot, link->ifindex) != NULL;
	}

	if (!deleted) {
		disturb(monitor, link->ifindex);
		return;
	}
	if (position < batch->disturbed.count)
		batch->disturbed.items[position] = batch->disturbed.items[--batch->disturbed.count];
	monitor->handler.link_gone(link->ifindex, monitor->handler.context);
}

static void note_routing_change(struct monitor_batch *batch)
{
	batch->snapshot_stale = true;
	batch->routes_changed = true;
	batch->next_hops_moved = true;
}

static void on_route(struct monitor *monitor, const struct route_info *route, bool deleted)
{
	if (route->protocol == RTPROT_WEFT) {
		if (deleted)
			disturb(monitor, route->ifindex);
	} else if (route->table != RT_TABLE_LOCAL &&
		   (addr_is_v4(&route->dst.addr) || !addr_is_link_local(&route->dst.addr))) {
		note_routing_change(&monitor->pending);
	}
}

/* Returns whether a MAC that connections may have cached has changed or is no longer known. */
static bool note_next_hop(struct monitor *monitor, const struct neighbour_info *neighbour,
			  bool deleted)
{
	struct next_hop *known, hop = {};
	bool moved;

	memcpy(hop.key, &neighbour->ifindex, sizeof(int));
	memcpy(hop.key + sizeof(int), &neighbour->addr, sizeof(neighbour->addr));
	known = hash_find(&monitor->next_hops, hop.key, sizeof(hop.key));
	if (deleted || neighbour->state == NUD_NONE ||
	    neighbour->state & (NUD_INCOMPLETE | NUD_FAILED | NUD_NOARP)) {
		moved = known;
		if (known)
			hash_remove(&monitor->next_hops, known);
		free(known);
		return moved;
	}

	moved = known && memcmp(known->mac, neighbour->mac, MAC_SIZE) != 0;
	if (!known) {
		known = malloc(sizeof(*known));
		if (!known)
			return true;
		*known = hop;
		hash_add(&monitor->next_hops, known, node, key);
	}
	memcpy(known->mac, neighbour->mac, MAC_SIZE);
	return moved;
}

static void on_neighbour(struct monitor *monitor, const struct neighbour_info *neighbour,
			 bool deleted)
{
	if (snapshot_uplink(monitor->snapshot, neighbour->ifindex))
		monitor->pending.next_hops_moved |= note_next_hop(monitor, neighbour, deleted);
	else if (deleted)
		disturb(monitor, neighbour->ifindex);
}

static bool is_filter_change(const struct nlmsghdr *message)
{
	uint16_t type = message->nlmsg_type;

	return (type == RTM_DELQDISC || type == RTM_DELTFILTER || type == RTM_NEWTFILTER) &&
	       mnl_nlmsg_get_payload_len(message) >= sizeof(struct tcmsg);
}

static int on_message(const struct nlmsghdr *message, void *context)
{
	struct monitor *monitor = context;
	struct neighbour_info neighbour;
	struct address_info address;
	struct route_info route;
	struct link_info link;

	if (link_parse(message, &link) == 0)
		on_link(monitor, &link, message->nlmsg_type == RTM_DELLINK);
	else if (route_parse(message, &route) == 0)
		on_route(monitor, &route, message->nlmsg_type == RTM_DELROUTE);
	else if (neighbour_parse(message, &neighbour) == 0)
		on_neighbour(monitor, &neighbour, message->nlmsg_type == RTM_DELNEIGH);
	else if (address_parse(message, &address) == 0)
		monitor->pending.snapshot_stale = true;
	else if (message->nlmsg_type == RTM_NEWRULE || message->nlmsg_type == RTM_DELRULE)
		note_routing_change(&monitor->pending);
	else if (is_filter_change(message))
		disturb(monitor,
			((const struct tcmsg *)mnl_nlmsg_get_payload(message))->tcm_ifindex);
	return 0;
}

static void on_readable(evutil_socket_t fd, short what, void *context)
{
	struct monitor *monitor = context;
	struct monitor_batch *batch = &monitor->pending;

	if (netlink_read_events(monitor->events, on_message, monitor))
		batch->lost = true;

	if (batch->lost || batch->snapshot_stale || batch->next_hops_moved ||
	    batch->disturbed.count)
		monitor->handler.batch_waiting(monitor->handler.context);
}

struct monitor_batch monitor_take_batch(struct monitor *monitor)
{
	struct monitor_batch batch = monitor->pending;

	monitor->pending = (struct monitor_batch){};
	return batch;
}

static int learn_neighbour(const struct neighbour_info *neighbour, void *context)
{
	struct monitor *monitor = context;

	if (snapshot_uplink(monitor->snapshot, neighbour->ifindex))
		note_next_hop(monitor, neighbour, false);
	return 0;
}

int monitor_learn_neighbours(struct monitor *monitor, struct netlink *netlink)
{
	hash_clear(&monitor->next_hops, free);
	return neighbour_each(netlink, learn_neighbour, monitor);
}

int monitor_open(struct monitor **out, struct event_base *base, const struct snapshot *snapshot,
		 const struct monitor_handler *handler)
{
	AUTO(monitor_close) struct monitor *monitor = calloc(1, sizeof(*monitor));
	int err = monitor ? netlink_subscribe(&monitor->events, GROUPS) : -ENOMEM;

	if (err)
		return err;

	monitor->snapshot = snapshot;
	monitor->handler = *handler;
	monitor->readable = event_new(base, netlink_fd(monitor->events), EV_READ | EV_PERSIST,
				      on_readable, monitor);
	if (!monitor->readable || event_add(monitor->readable, NULL))
		return -ENOMEM;

	*out = take(monitor);
	return 0;
}

void monitor_close(struct monitor *monitor)
{
	if (!monitor)
		return;
	timer_free(monitor->readable);
	netlink_close(monitor->events);
	hash_clear(&monitor->next_hops, free);
	free(monitor->pending.disturbed.items);
	free(monitor);
}
