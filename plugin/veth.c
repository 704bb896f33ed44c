#include "plugin/veth.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/if_link.h>
#include <linux/sockios.h>
#include <linux/veth.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "lib/base/file.h"
#include "weft/link.h"

#define SETTLE_TIMEOUT_MS 10000
#define SETTLE_PAUSE_MIN_US 50
#define SETTLE_PAUSE_MAX_US 20000

/* For a second interface's routes. It is above the default metric of both families. */
#define SECONDARY_METRIC 2048

static const uint8_t gateway_mac[MAC_SIZE] = GATEWAY_MAC;

struct ip_addr veth_gateway(enum family family)
{
	struct ip_addr gateway = {};

	addr_parse(family == FAMILY_V4 ? GATEWAY_V4_TEXT : GATEWAY_V6_TEXT, &gateway);
	return gateway;
}

/* Asks the socket, because the plugin may run without /proc. */
static bool is_host_netns(const struct veth *veth)
{
	AUTO(close) int host_fd = ioctl(netlink_fd(veth->host), SIOCGSKNS);
	struct stat host, pod;

	return host_fd >= 0 && !fstat(host_fd, &host) && !fstat(veth->netns_fd, &pod) &&
	       host.st_dev == pod.st_dev && host.st_ino == pod.st_ino;
}

static int enter_netns(struct call *call, struct veth *veth)
{
	veth->netns_fd = open(call->netns_path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	if (veth->netns_fd < 0 && (errno == ENOENT || errno == ESRCH))
		return call_fail(call, CNI_UNKNOWN_CONTAINER,
				 "the network namespace %s (CNI_NETNS) does not exist",
				 call->netns_path);
	if (veth->netns_fd < 0)
		return call_fail(call, CNI_BAD_VARIABLE, "cannot open CNI_NETNS %s: %s",
				 call->netns_path, strerror(errno));
	if (is_host_netns(veth))
		return call_fail(call, CNI_BAD_VARIABLE,
				 "CNI_NETNS %s is the host's own network namespace",
				 call->netns_path);
	if (!setns(veth->netns_fd, CLONE_NEWNET))
		return 0;
	if (errno == EINVAL)
		return call_fail(call, CNI_BAD_VARIABLE, "CNI_NETNS %s is not a network namespace",
				 call->netns_path);
	return call_fail(call, CNI_FAILED, "cannot enter the network namespace %s: %s",
			 call->netns_path, strerror(errno));
}

static int open_socket(struct call *call, struct netlink **out)
{
	int err = netlink_open(out, NETLINK_ROUTE);

	return err ? call_fail(call, CNI_FAILED, "cannot open netlink: %s", strerror(-err)) : 0;
}

int veth_open(struct call *call, struct veth *veth)
{
	int code = open_socket(call, &veth->host);

	if (!code)
		code = enter_netns(call, veth);
	return code ? code : open_socket(call, &veth->pod);
}

void veth_close(struct veth *veth)
{
	netlink_close(veth->host);
	netlink_close(veth->pod);
	if (veth->netns_fd >= 0)
		close(veth->netns_fd);
}

/* By default the kernel would allocate a queue for every CPU, and use one. */
static void put_end(struct nlmsghdr *message, const char *name, const uint8_t *mac)
{
	mnl_attr_put_strz(message, IFLA_IFNAME, name);
	mnl_attr_put_u32(message, IFLA_NUM_TX_QUEUES, 1);
	mnl_attr_put_u32(message, IFLA_NUM_RX_QUEUES, 1);
	if (mac)
		mnl_attr_put(message, IFLA_ADDRESS, MAC_SIZE, mac);
}

/* The pod's end is created in its namespace: moving it there would cost an RCU wait. */
static int request_pair(const struct call *call, struct veth *veth)
{
	struct nlmsghdr *message = link_begin(veth->host, 0);
	struct nlattr *info, *data, *peer;

	put_end(message, call->host_interface, gateway_mac);
	info = mnl_attr_nest_start(message, IFLA_LINKINFO);
	mnl_attr_put_strz(message, IFLA_INFO_KIND, "veth");
	data = mnl_attr_nest_start(message, IFLA_INFO_DATA);
	peer = mnl_attr_nest_start(message, VETH_INFO_PEER);
	mnl_nlmsg_put_extra_header(message, sizeof(struct ifinfomsg));
	put_end(message, call->interface, call->has_mac ? call->mac : NULL);
	mnl_attr_put_u32(message, IFLA_NET_NS_FD, veth->netns_fd);
	mnl_attr_nest_end(message, peer);
	mnl_attr_nest_end(message, data);
	mnl_attr_nest_end(message, info);
	return netlink_send(veth->host, NULL, NULL);
}

int veth_create(struct call *call, struct veth *veth)
{
	struct link_info other;
	int err = request_pair(call, veth);

	if (err == -EEXIST && !link_find(veth->pod, call->interface, &other))
		return call_fail(
			call, CNI_BAD_VARIABLE,
			"the interface name %s (CNI_IFNAME) is in use: it already exists in %s",
			call->interface, call->netns_path);
	if (err == -EEXIST) {
		/* The container's previous namespace, whose DEL never came, still has its pair. */
		if (!link_find(veth->host, call->host_interface, &other))
			link_delete(veth->host, other.ifindex);
		err = request_pair(call, veth);
	}
	if (err)
		return call_fail(call, CNI_FAILED, "cannot create the veth pair %s: %s",
				 call->host_interface, netlink_strerror(veth->host, err));

	err = link_find(veth->host, call->host_interface, &veth->host_link);
	if (!err)
		err = link_find(veth->pod, call->interface, &veth->pod_link);
	if (!err)
		return 0;
	if (veth->host_link.ifindex)
		link_delete(veth->host, veth->host_link.ifindex);
	return call_fail(call, CNI_FAILED, "cannot find the new veth pair %s: %s",
			 call->host_interface, strerror(-err));
}

static int add_address(struct veth *veth, const struct ip_addr *addr)
{
	const struct address_info address = {
		.ifindex = veth->pod_link.ifindex,
		.prefix = prefix_of_addr(addr),
		.flags = addr_is_v4(addr) ? 0 : IFA_F_NODAD,
	};
	char path[sizeof("/proc/sys/net/ipv6/conf//disable_ipv6") + IF_NAMESIZE];
	int err = address_add(veth->pod, &address);

	if (err != -EACCES || addr_is_v4(addr))
		return err;

	/* Some hosts and runtimes start every namespace with IPv6 turned off. */
	snprintf(path, sizeof(path), "/proc/sys/net/ipv6/conf/%s/disable_ipv6",
		 veth->pod_link.name);
	return file_write_in_place(path, "0") ? err : address_add(veth->pod, &address);
}

static int add_routes(struct veth *veth, enum family family, uint32_t metric)
{
	const struct ip_addr everywhere = addr_wildcard(family);
	struct neighbour_info gateway = { .ifindex = veth->pod_link.ifindex,
					  .addr = veth_gateway(family) };
	const struct route_info to_gateway = {
		.dst = prefix_of_addr(&gateway.addr),
		.ifindex = gateway.ifindex,
		.metric = metric,
	};
	const struct route_info by_gateway = {
		.dst = prefix_make(&everywhere, 0),
		.gateway = gateway.addr,
		.ifindex = gateway.ifindex,
		.metric = metric,
	};
	int err = family == FAMILY_V4 ? route_add(veth->pod, &to_gateway) : 0;

	memcpy(gateway.mac, gateway_mac, MAC_SIZE);
	if (!err)
		err = neighbour_add(veth->pod, &gateway);
	return err ? err : route_add(veth->pod, &by_gateway);
}

/* A default route that the sandbox already has, by another interface, keeps its place. */
static int choose_metric(struct veth *veth, const struct ip_addr *addr)
{
	struct ip_addr far = {};
	struct route_info route;

	addr_parse(addr_is_v4(addr) ? "192.0.2.1" : "2001:db8::1", &far);
	if (route_lookup(veth->pod, &far, &route) || route.type != RTN_UNICAST)
		return 0;
	return SECONDARY_METRIC + veth->pod_link.ifindex;
}

static bool is_running(struct netlink *netlink, int ifindex)
{
	struct link_info link;

	return !link_get(netlink, ifindex, &link) && link.flags & IFF_RUNNING;
}

/* The kernel starts a link's queue, and makes an IPv6 address local, from work queues. */
static bool has_settled(struct veth *veth, const struct pod_network *network)
{
	const struct ip_addr *v6 = &network->addr[FAMILY_V6];
	struct route_info route;

	if (!is_running(veth->host, veth->host_link.ifindex) ||
	    !is_running(veth->pod, veth->pod_link.ifindex))
		return false;
	return addr_is_unset(v6) ||
	       (!route_lookup(veth->pod, v6, &route) && route.type == RTN_LOCAL);
}

static int settle(struct call *call, struct veth *veth, const struct pod_network *network)
{
	uint64_t deadline_ms = monotonic_ms() + SETTLE_TIMEOUT_MS;
	unsigned int pause_us = SETTLE_PAUSE_MIN_US;

	while (!has_settled(veth, network)) {
		if (monotonic_ms() > deadline_ms)
			return call_fail(call, CNI_TRY_AGAIN, "the veth pair %s did not come up",
					 call->host_interface);
		usleep(pause_us);
		if (pause_us < SETTLE_PAUSE_MAX_US)
			pause_us *= 2;
	}
	return 0;
}

int veth_configure(struct call *call, struct veth *veth, struct pod_network *network)
{
	int ifindex = veth->pod_link.ifindex;
	int err = link_set_sizes(veth->pod, ifindex, network->mtu, network->gso_max_size);

	if (!err)
		err = link_skip_link_local(veth->pod, ifindex);
	if (!err)
		err = link_set_up(veth->pod, ifindex, true);
	if (err)
		return call_fail(call, CNI_FAILED, "cannot bring up %s with MTU %u: %s",
				 call->interface, network->mtu, netlink_strerror(veth->pod, err));

	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		const struct ip_addr *addr = &network->addr[family];

		if (addr_is_unset(addr))
			continue;
		network->metric[family] = choose_metric(veth, addr);
		err = add_address(veth, addr);
		if (!err)
			err = add_routes(veth, family, network->metric[family]);
		if (err)
			return call_fail(call, CNI_FAILED,
					 "cannot give %s the address %s and its routes: %s",
					 call->interface, addr_text(addr),
					 netlink_strerror(veth->pod, err));
	}
	return settle(call, veth, network);
}
