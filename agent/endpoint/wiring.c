/* The kernel's side of a sandbox: its table entries, programs, host link, routes and neighbours. */
#include <errno.h>
#include <linux/neighbour.h>
#include <stdio.h>
#include <string.h>

#include "agent/endpoint/internal.h"
#include "agent/host/host.h"
#include "lib/base/log.h"
#include "weft/cni.h"

#define ALIAS_SIZE 256

static int explain(char why[WHY_SIZE], int err, const char *action, const struct sandbox *sandbox)
{
	snprintf(why, WHY_SIZE, "cannot %s %s: %s", action, sandbox->endpoint.host_interface,
		 err == -ENOSPC ? "the table is full" : strerror(-err));
	return err;
}

static int ifindex_of(const struct sandbox *sandbox)
{
	return (int)sandbox->endpoint.value.ifindex;
}

/* The sandbox's addresses in turn. Pass NULL to start. */
static const struct ip_addr *next_addr(const struct sandbox *sandbox, const struct ip_addr *addr)
{
	const struct ip_addr *all = sandbox->endpoint.addrs.addr;

	for (addr = addr ? addr + 1 : all; addr < all + FAMILY_COUNT; addr++) {
		if (!addr_is_unset(addr))
			return addr;
	}
	return NULL;
}

bool wiring_is_ours(const struct link_info *link)
{
	return strcmp(link->kind, "veth") == 0 && strlen(link->name) == HOST_INTERFACE_LENGTH &&
	       strncmp(link->name, HOST_INTERFACE_PREFIX, strlen(HOST_INTERFACE_PREFIX)) == 0;
}

int wiring_get_link(struct endpoints *endpoints, const struct endpoint *endpoint,
		    struct link_info *out)
{
	int err = link_get(endpoints->netlink, (int)endpoint->value.ifindex, out);

	if (!err && (!wiring_is_ours(out) || strcmp(out->name, endpoint->host_interface) != 0))
		return -ENODEV;
	return err;
}

int wiring_write_entries(struct sandbox *sandbox, const struct endpoint_value *value)
{
	const struct ip_addr *addr = NULL;

	while ((addr = next_addr(sandbox, addr))) {
		int err = table_put(sandbox->owner->agent->datapath, TABLE_ENDPOINTS, addr, value);

		if (err)
			return err;
	}
	sandbox->endpoint.value = *value;
	return 0;
}

/* The alias names the pod for `ip link`, and for an agent that has lost the record. */
static int start_link(struct sandbox *sandbox, uint32_t mtu)
{
	struct netlink *netlink = sandbox->owner->netlink;
	const char *alias = sandbox_name(&sandbox->endpoint);
	int err = link_skip_link_local(netlink, ifindex_of(sandbox));
	struct nlmsghdr *message;
	struct ifinfomsg *header;

	if (err)
		return err;
	message = link_begin(netlink, ifindex_of(sandbox));
	header = mnl_nlmsg_get_payload(message);
	header->ifi_change = header->ifi_flags = IFF_UP;
	if (mtu)
		mnl_attr_put_u32(message, IFLA_MTU, mtu);
	if (sandbox->endpoint.pod_name[0] && strlen(alias) < ALIAS_SIZE)
		mnl_attr_put(message, IFLA_IFALIAS, strlen(alias), alias);
	return netlink_send(netlink, NULL, NULL);
}

static int add_route(struct sandbox *sandbox, const struct ip_addr *addr)
{
	struct route_info route = {
		.dst = prefix_of_addr(addr),
		.source = *host_addr(sandbox->owner->agent->host, addr_family(addr)),
		.ifindex = ifindex_of(sandbox),
	};
	int err = route_add(sandbox->owner->netlink, &route);

	if (err != -EINVAL)
		return err;

	/* The node's address is tentative, or has just been taken away. */
	route.source = (struct ip_addr){};
	return route_add(sandbox->owner->netlink, &route);
}

static int add_neighbour(struct sandbox *sandbox, const struct ip_addr *addr)
{
	struct neighbour_info neighbour = { .ifindex = ifindex_of(sandbox), .addr = *addr };

	memcpy(neighbour.mac, sandbox->endpoint.value.mac, MAC_SIZE);
	return neighbour_add(sandbox->owner->netlink, &neighbour);
}

int wiring_connect(struct sandbox *sandbox, uint32_t mtu, char why[WHY_SIZE])
{
	struct datapath *datapath = sandbox->owner->agent->datapath;
	const struct ip_addr *addr = NULL;
	int err = wiring_write_entries(sandbox, &sandbox->endpoint.value);

	if (err)
		return explain(why, err, "write the weft_endpoints entry of", sandbox);

	/* Connections of the address's last owner must be checked again before the link is up. */
	datapath_commit(datapath);
	err = datapath_attach(datapath, ATTACH_POD, ifindex_of(sandbox));
	if (err)
		return explain(why, err, "attach the dataplane to", sandbox);
	err = start_link(sandbox, mtu);
	if (err)
		return explain(why, err, "bring up", sandbox);

	while (!err && (addr = next_addr(sandbox, addr))) {
		err = add_neighbour(sandbox, addr);
		if (!err)
			err = add_route(sandbox, addr);
	}
	return err ? explain(why, err, "add the host's route by", sandbox) : 0;
}

void wiring_remove_entries(struct sandbox *sandbox)
{
	struct endpoints *endpoints = sandbox->owner;
	const struct ip_addr *addr = NULL;

	while ((addr = next_addr(sandbox, addr))) {
		int err = table_delete(endpoints->agent->datapath, TABLE_ENDPOINTS, addr);

		if (err)
			log_errno(err, "cannot remove %s from weft_endpoints", addr_text(addr));
	}
}

void wiring_disconnect(struct sandbox *sandbox)
{
	struct endpoints *endpoints = sandbox->owner;
	struct link_info link;

	if (!wiring_get_link(endpoints, &sandbox->endpoint, &link) && link.flags & IFF_UP)
		link_set_up(endpoints->netlink, link.ifindex, false);
	wiring_remove_entries(sandbox);
}

static int counted(struct sandbox *sandbox, enum repair what, int err)
{
	if (!err)
		host_count_repair(sandbox->owner->agent->host, what,
				  what == REPAIR_TABLE ? table_name(TABLE_ENDPOINTS)
						       : sandbox->endpoint.host_interface);
	return err;
}

static int repair_entries(struct sandbox *sandbox)
{
	struct datapath *datapath = sandbox->owner->agent->datapath;
	const struct ip_addr *addr = NULL;
	struct endpoint_value value;
	int err;

	while ((addr = next_addr(sandbox, addr))) {
		if (table_get(datapath, TABLE_ENDPOINTS, addr, &value) ||
		    memcmp(&value, &sandbox->endpoint.value, sizeof(value)) != 0)
			break;
	}
	if (!addr)
		return 0;

	err = wiring_write_entries(sandbox, &sandbox->endpoint.value);
	return counted(sandbox, REPAIR_TABLE, err);
}

static int repair_path(struct sandbox *sandbox, const struct ip_addr *addr)
{
	struct netlink *netlink = sandbox->owner->netlink;
	struct neighbour_info neighbour;
	struct route_info route;
	int err = 0;

	if (neighbour_get(netlink, ifindex_of(sandbox), addr, &neighbour) ||
	    neighbour.state != NUD_PERMANENT ||
	    memcmp(neighbour.mac, sandbox->endpoint.value.mac, MAC_SIZE) != 0)
		err = counted(sandbox, REPAIR_NEIGHBOUR, add_neighbour(sandbox, addr));
	if (!err && (route_lookup(netlink, addr, &route) || route.ifindex != ifindex_of(sandbox)))
		err = counted(sandbox, REPAIR_ROUTE, add_route(sandbox, addr));
	return err;
}

static int repair_link(struct sandbox *sandbox, const struct link_info *link, char why[WHY_SIZE])
{
	struct datapath *datapath = sandbox->owner->agent->datapath;
	const struct ip_addr *addr = NULL;
	int err = repair_entries(sandbox);

	if (err)
		return explain(why, err, "put back the weft_endpoints entry of", sandbox);
	if (!datapath_is_attached(datapath, ATTACH_POD, link->ifindex))
		err = counted(sandbox, REPAIR_FILTER,
			      datapath_attach(datapath, ATTACH_POD, link->ifindex));
	if (err)
		return explain(why, err, "put back the BPF program on", sandbox);
	if (!(link->flags & IFF_UP))
		err = counted(sandbox, REPAIR_LINK, start_link(sandbox, 0));
	if (err)
		return explain(why, err, "bring up", sandbox);

	while (!err && (addr = next_addr(sandbox, addr)))
		err = repair_path(sandbox, addr);
	return err ? explain(why, err, "put back the host's route by", sandbox) : 0;
}

int wiring_repair(struct sandbox *sandbox, char why[WHY_SIZE])
{
	struct link_info link;
	int err = wiring_get_link(sandbox->owner, &sandbox->endpoint, &link);

	if (err)
		return explain(why, err, "read the link", sandbox);
	if (sandbox->state != SANDBOX_CONNECTED)
		return 0;

	/* If the link was deleted during the repair, the error can be anything. */
	err = repair_link(sandbox, &link, why);
	if (err && wiring_get_link(sandbox->owner, &sandbox->endpoint, &link) == -ENODEV)
		return -ENODEV;
	return err;
}

void wiring_renew_routes(struct sandbox *sandbox)
{
	const struct ip_addr *addr = NULL;

	/* A failure leaves the old route, or else wiring_repair() reports it. */
	while (sandbox->state == SANDBOX_CONNECTED && (addr = next_addr(sandbox, addr)))
		add_route(sandbox, addr);
}

int wiring_prune_entry(const void *key, const void *value, void *context)
{
	struct endpoints *endpoints = context;
	const struct sandbox *sandbox = (const void *)endpoint_by_addr(endpoints, key);

	if (sandbox && sandbox->state == SANDBOX_CONNECTED)
		return 0;
	endpoints->pruned_any = true;
	return table_delete(endpoints->agent->datapath, TABLE_ENDPOINTS, key);
}
