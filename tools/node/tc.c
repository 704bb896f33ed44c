#include "tools/node/tc.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/if_ether.h>
#include <linux/pkt_sched.h>

#include "weft/link.h"

#define INGRESS TC_H_MAKE(TC_H_CLSACT, TC_H_MIN_INGRESS)
#define EGRESS TC_H_MAKE(TC_H_CLSACT, TC_H_MIN_EGRESS)

static struct nlmsghdr *begin(struct netlink *netlink, uint16_t type, uint16_t flags,
			      struct tcmsg header)
{
	struct nlmsghdr *message = netlink_begin(netlink, type, flags, sizeof(header));

	*(struct tcmsg *)mnl_nlmsg_get_payload(message) = header;
	return message;
}

/* Gets or deletes one of Weft's filters. */
static int request_filter(struct netlink *netlink, uint16_t type, int ifindex, uint32_t hook,
			  uint32_t handle)
{
	const struct tcmsg header = {
		.tcm_ifindex = ifindex,
		.tcm_parent = hook,
		.tcm_handle = handle,
		.tcm_info = TC_H_MAKE(FILTER_PRIORITY << 16, htons(ETH_P_ALL)),
	};

	mnl_attr_put_strz(begin(netlink, type, 0, header), TCA_KIND, "bpf");
	return netlink_send(netlink, NULL, NULL);
}

bool tc_has_filters(struct netlink *netlink, int ifindex)
{
	return !request_filter(netlink, RTM_GETTFILTER, ifindex, INGRESS, FILTER_USUAL) &&
	       !request_filter(netlink, RTM_GETTFILTER, ifindex, EGRESS, FILTER_USUAL);
}

static int count_message(const struct nlmsghdr *message, void *context)
{
	++*(int *)context;
	return 0;
}

/* Counts the filters of any owner in both directions, or returns a negative errno. */
static int count_filters(struct netlink *netlink, int ifindex)
{
	int count = 0, err = 0;

	for (uint32_t hook = INGRESS; !err && hook <= EGRESS; hook++) {
		begin(netlink, RTM_GETTFILTER, NLM_F_DUMP,
		      (struct tcmsg){ .tcm_ifindex = ifindex, .tcm_parent = hook });
		err = netlink_send(netlink, count_message, &count);
	}
	return err ?: count;
}

int tc_remove_filters(struct netlink *netlink, int ifindex)
{
	const struct tcmsg qdisc = { .tcm_ifindex = ifindex,
				     .tcm_parent = TC_H_CLSACT,
				     .tcm_handle = TC_H_MAKE(TC_H_CLSACT, 0) };
	int count = count_filters(netlink, ifindex);

	if (count <= 0)
		return count;
	for (uint32_t hook = INGRESS; hook <= EGRESS; hook++) {
		for (uint32_t handle = FILTER_USUAL; handle <= FILTER_AHEAD_AGAIN; handle++) {
			int err = request_filter(netlink, RTM_DELTFILTER, ifindex, hook, handle);

			/* EINVAL: the link has no clsact, or the filter is of another kind. */
			if (err && err != -ENOENT && err != -EINVAL)
				return err;
		}
	}
	if (count_filters(netlink, ifindex))
		return 0;
	mnl_attr_put_strz(begin(netlink, RTM_DELQDISC, 0, qdisc), TCA_KIND, "clsact");
	return netlink_send(netlink, NULL, NULL);
}
