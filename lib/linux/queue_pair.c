#include "lib/linux/queue_pair.h"

#include <errno.h>
#include <linux/if_link.h>
#include <linux/pkt_sched.h>
#include <linux/veth.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define PREFIX "weftq"
#define BUCKET_HANDLE TC_H_MAKE(1 << 16, 0)
#define BANDS_HANDLE TC_H_MAKE(2 << 16, 0)

/* The largest that a veth allows, since a packet from outside may exceed the pod's MTU. */
#define QUEUE_MTU 65535

/* With an address from the start, udev does not invent one. */
static const uint8_t queue_mac[MAC_SIZE] = { 0xee, 0x77, 0x65, 0x66, 0x74, 0x03 };

/* weftqi12 queues what goes into the pod whose veth has ifindex 0x12, and weftqe12 what leaves. */
static const char *name_of(char name[IF_NAMESIZE], uint32_t owner, size_t end)
{
	snprintf(name, IF_NAMESIZE, PREFIX "%c%x", "ie"[end], owner);
	return name;
}

uint32_t queue_pair_owner(const struct link_info *link)
{
	if (strcmp(link->kind, "veth") != 0 || strncmp(link->name, PREFIX, strlen(PREFIX)) != 0 ||
	    memcmp(link->mac, queue_mac, MAC_SIZE) != 0)
		return 0;
	return (uint32_t)strtoul(link->name + strlen(PREFIX "i"), NULL, 16);
}

int queue_pair_find(struct netlink *netlink, uint32_t owner, struct queue_pair *out)
{
	char name[IF_NAMESIZE];
	struct link_info link;
	int err = link_find(netlink, name_of(name, owner, 0), &link);

	if (!err)
		*out = (struct queue_pair){ { link.ifindex, link.peer } };
	return err;
}

static void put_end(struct nlmsghdr *message, uint32_t owner, size_t end, uint32_t length)
{
	char name[IF_NAMESIZE];

	mnl_attr_put_strz(message, IFLA_IFNAME, name_of(name, owner, end));
	mnl_attr_put(message, IFLA_ADDRESS, MAC_SIZE, queue_mac);
	mnl_attr_put_u32(message, IFLA_MTU, QUEUE_MTU);
	mnl_attr_put_u32(message, IFLA_TXQLEN, length);
	mnl_attr_put_u32(message, IFLA_NUM_TX_QUEUES, 1);
	mnl_attr_put_u32(message, IFLA_NUM_RX_QUEUES, 1);
}

int queue_pair_create(struct netlink *netlink, uint32_t owner, uint32_t length)
{
	struct nlmsghdr *message = link_begin(netlink, 0);
	struct nlattr *info, *data, *peer;

	put_end(message, owner, 0, length);
	info = mnl_attr_nest_start(message, IFLA_LINKINFO);
	mnl_attr_put_strz(message, IFLA_INFO_KIND, "veth");
	data = mnl_attr_nest_start(message, IFLA_INFO_DATA);
	peer = mnl_attr_nest_start(message, VETH_INFO_PEER);
	mnl_nlmsg_put_extra_header(message, sizeof(struct ifinfomsg));
	put_end(message, owner, 1, length);
	mnl_attr_nest_end(message, peer);
	mnl_attr_nest_end(message, data);
	mnl_attr_nest_end(message, info);
	return netlink_send(netlink, NULL, NULL);
}

int queue_pair_start(struct netlink *netlink, const struct queue_pair *pair)
{
	for (size_t end = 0; end < QUEUE_PAIR_ENDS; end++) {
		struct link_info link;
		int err = link_get(netlink, pair->ifindex[end], &link);

		if (!err && link.flags & IFF_UP)
			continue;
		if (!err)
			err = link_skip_link_local(netlink, link.ifindex);
		if (!err)
			err = link_set_up(netlink, link.ifindex, true);
		if (err)
			return err;
	}
	return 0;
}

static struct nlmsghdr *qdisc_begin(struct netlink *netlink, int ifindex, uint32_t parent,
				    uint32_t handle, const char *kind)
{
	struct nlmsghdr *message = netlink_begin(
		netlink, RTM_NEWQDISC, NLM_F_CREATE | NLM_F_REPLACE, sizeof(struct tcmsg));

	*(struct tcmsg *)mnl_nlmsg_get_payload(message) = (struct tcmsg){
		.tcm_ifindex = ifindex,
		.tcm_parent = parent,
		.tcm_handle = handle,
	};
	mnl_attr_put_strz(message, TCA_KIND, kind);
	return message;
}

/* With a limit of 0, the bucket makes no queue of its own and leaves the bands in place. */
int queue_set_rate(struct netlink *netlink, int ifindex, uint64_t bytes_per_second,
		   uint32_t burst_bytes)
{
	const struct tc_tbf_qopt bucket = {
		.rate = { .linklayer = TC_LINKLAYER_ETHERNET,
			  .rate = (uint32_t)MIN(bytes_per_second, UINT32_MAX) },
	};
	struct nlmsghdr *message = qdisc_begin(netlink, ifindex, TC_H_ROOT, BUCKET_HANDLE, "tbf");
	struct nlattr *options = mnl_attr_nest_start(message, TCA_OPTIONS);
	int err;

	mnl_attr_put(message, TCA_TBF_PARMS, sizeof(bucket), &bucket);
	mnl_attr_put_u64(message, TCA_TBF_RATE64, bytes_per_second);
	mnl_attr_put_u32(message, TCA_TBF_BURST, burst_bytes);
	mnl_attr_nest_end(message, options);
	err = netlink_send(netlink, NULL, NULL);
	if (err)
		return err;
	qdisc_begin(netlink, ifindex, TC_H_MAKE(BUCKET_HANDLE, 1), BANDS_HANDLE, "pfifo_fast");
	return netlink_send(netlink, NULL, NULL);
}
