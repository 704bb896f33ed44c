#include "agent/host/monitor.h"

#include <errno.h>
#include <event2/event.h>
#include <linux/neighbour.h>
#include <string.h>
#include <uthash.h>

#include "weft/link.h"

/* A dying link loses its routes and filters first. Waiting this long tells that from damage. */
#define SETTLE_US 50000

#define GROUPS                                                                             \
	(RTMGRP_LINK | RTMGRP_NEIGH | RTMGRP_TC | RTMGRP_IPV4_IFADDR | RTMGRP_IPV4_ROUTE | \
	 RTMGRP_IPV6_IFADDR | RTMGRP_IPV6_ROUTE | RTMGRP_IPV4_RULE | 1 << (RTNLGRP_IPV6_RULE - 1))

struct next_hop {
	uint8_t key[sizeof(int) + sizeof(struct ip_addr)]; /* the link, then the address */
	uint8_t mac[MAC_SIZE];
	UT_hash_handle hh;
};

struct watch {
	struct netlink *events;
	struct event *readable;
	struct event *settled;
	const struct survey *survey;
	struct watch_handler handler;
	struct watch_batch pending;
	struct next_hop *next_hops;
};

static size_t find_disturbed(const struct watch_batch *batch, int ifindex)
{
	size_t i = 0;

	while (i < batch->disturbed_count && batch->disturbed[i] != ifindex)
		i++;
	return i;
}

static void disturb(struct watch *watch, int ifindex)
{
	struct watch_batch *batch = &watch->pending;
	int *list;

	if (ifindex <= 0 || find_disturbed(batch, ifindex) < batch->disturbed_count)
		return;
	list = reallocarray(batch->disturbed, batch->disturbed_count + 1, sizeof(*list));
	if (!list) {
		batch->lost = true;
		return;
	}
	list[batch->disturbed_count++] = ifindex;
	batch->disturbed = list;
}

static void on_link(struct watch *watch, const struct link_info *link, bool deleted)
{
	static const uint8_t ours[MAC_SIZE] = GATEWAY_MAC;
	struct watch_batch *batch = &watch->pending;
	size_t position = find_disturbed(batch, link->ifindex);

	/* A link that goes down takes its IPv4 routes with it, unannounced. */
	if (memcmp(link->mac, ours, MAC_SIZE) != 0) {
		batch->survey_stale = true;
		batch->next_hops_moved |= survey_uplink(watch->survey, link->ifindex) != NULL;
	}

	if (!deleted) {
		disturb(watch, link->ifindex);
		return;
	}
	if (position < batch->disturbed_count)
		batch->disturbed[position] = batch->disturbed[--batch->disturbed_count];
	watch->handler.link_gone(link->ifindex, watch->handler.context);
}

static void note_routing_change(struct watch_batch *batch)
{
	batch->survey_stale = true;
	batch->routes_changed = true;
	batch->next_hops_moved = true;
}

static void on_route(struct watch *watch, const struct route_info *route, bool deleted)
{
	if (route->protocol == RTPROT_WEFT) {
		if (deleted)
			disturb(watch, route->ifindex);
	} else if (route->table != RT_TABLE_LOCAL &&
		   (addr_is_v4(&route->dst.addr) || !addr_is_link_local(&route->dst.addr))) {
		note_routing_change(&watch->pending);
	}
}

/* Returns whether a MAC that connections may have cached has changed or is no longer known. */
static bool note_next_hop(struct watch *watch, const struct neighbour_info *neighbour, bool deleted)
{
	struct next_hop *known, hop = {};
	bool moved;

	memcpy(hop.key, &neighbour->ifindex, sizeof(int));
	memcpy(hop.key + sizeof(int), &neighbour->addr, sizeof(neighbour->addr));
	HASH_FIND(hh, watch->next_hops, hop.key, sizeof(hop.key), known);
	if (deleted || neighbour->state == NUD_NONE ||
	    neighbour->state & (NUD_INCOMPLETE | NUD_FAILED | NUD_NOARP)) {
		moved = known;
		if (known)
			HASH_DEL(watch->next_hops, known);
		free(known);
		return moved;
	}

	moved = known && memcmp(known->mac, neighbour->mac, MAC_SIZE) != 0;
	if (!known) {
		known = malloc(sizeof(*known));
		if (!known)
			return true;
		*known = hop;
		HASH_ADD(hh, watch->next_hops, key, sizeof(known->key), known);
	}
	memcpy(known->mac, neighbour->mac, MAC_SIZE);
	return moved;
}

static void on_neighbour(struct watch *watch, const struct neighbour_info *neighbour, bool deleted)
{
	if (survey_uplink(watch->survey, neighbour->ifindex))
		watch->pending.next_hops_moved |= note_next_hop(watch, neighbour, deleted);
	else if (deleted)
		disturb(watch, neighbour->ifindex);
}

static bool is_filter_change(const struct nlmsghdr *message)
{
	uint16_t type = message->nlmsg_type;

	return (type == RTM_DELQDISC || type == RTM_DELTFILTER || type == RTM_NEWTFILTER) &&
	       mnl_nlmsg_get_payload_len(message) >= sizeof(struct tcmsg);
}

static int on_message(const struct nlmsghdr *message, void *context)
{
	struct watch *watch = context;
	struct neighbour_info neighbour;
	struct address_info address;
	struct route_info route;
	struct link_info link;

	if (link_parse(message, &link) == 0)
		on_link(watch, &link, message->nlmsg_type == RTM_DELLINK);
	else if (route_parse(message, &route) == 0)
		on_route(watch, &route, message->nlmsg_type == RTM_DELROUTE);
	else if (neighbour_parse(message, &neighbour) == 0)
		on_neighbour(watch, &neighbour, message->nlmsg_type == RTM_DELNEIGH);
	else if (address_parse(message, &address) == 0)
		watch->pending.survey_stale = true;
	else if (message->nlmsg_type == RTM_NEWRULE || message->nlmsg_type == RTM_DELRULE)
		note_routing_change(&watch->pending);
	else if (is_filter_change(message))
		disturb(watch, ((const struct tcmsg *)mnl_nlmsg_get_payload(message))->tcm_ifindex);
	return 0;
}

static void on_readable(evutil_socket_t fd, short what, void *context)
{
	struct watch *watch = context;
	struct watch_batch *batch = &watch->pending;

	if (netlink_read_events(watch->events, on_message, watch))
		batch->lost = true;

	if ((batch->lost || batch->survey_stale || batch->next_hops_moved ||
	     batch->disturbed_count) &&
	    !evtimer_pending(watch->settled, NULL))
		evtimer_add(watch->settled, &(struct timeval){ .tv_usec = SETTLE_US });
}

static void on_settled(evutil_socket_t fd, short what, void *context)
{
	struct watch *watch = context;
	struct watch_batch batch = watch->pending;

	watch->pending = (struct watch_batch){};
	watch->handler.batch(&batch, watch->handler.context);
	free(batch.disturbed);
}

static void forget_next_hops(struct watch *watch)
{
	struct next_hop *hop = watch->next_hops;

	HASH_CLEAR(hh, watch->next_hops);
	while (hop) {
		struct next_hop *next = hop->hh.next;

		free(hop);
		hop = next;
	}
}

static int learn_neighbour(const struct neighbour_info *neighbour, void *context)
{
	struct watch *watch = context;

	if (survey_uplink(watch->survey, neighbour->ifindex))
		note_next_hop(watch, neighbour, false);
	return 0;
}

int watch_learn_neighbours(struct watch *watch, struct netlink *netlink)
{
	forget_next_hops(watch);
	return neighbour_each(netlink, learn_neighbour, watch);
}

int watch_open(struct watch **out, struct event_base *base, const struct survey *survey,
	       const struct watch_handler *handler)
{
	AUTO(watch_close) struct watch *watch = calloc(1, sizeof(*watch));
	int err = watch ? netlink_subscribe(&watch->events, GROUPS) : -ENOMEM;

	if (err)
		return err;

	watch->survey = survey;
	watch->handler = *handler;
	watch->settled = evtimer_new(base, on_settled, watch);
	watch->readable = event_new(base, netlink_fd(watch->events), EV_READ | EV_PERSIST,
				    on_readable, watch);
	if (!watch->settled || !watch->readable || event_add(watch->readable, NULL))
		return -ENOMEM;

	*out = take(watch);
	return 0;
}

void watch_close(struct watch *watch)
{
	if (!watch)
		return;
	if (watch->readable)
		event_free(watch->readable);
	if (watch->settled)
		event_free(watch->settled);
	netlink_close(watch->events);
	forget_next_hops(watch);
	free(watch->pending.disturbed);
	free(watch);
}
