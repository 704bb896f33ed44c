/* Finds other software's tc programs that see a link's packets before Weft's do. */
#include <errno.h>
#include <linux/pkt_sched.h>

#include "agent/datapath/internal.h"
#include "lib/linux/netlink.h"

/* BPF_TCX_INGRESS and BPF_TCX_EGRESS of Linux 6.6, which older headers lack. */
#define TCX_INGRESS 46
#define TCX_EGRESS 47

static bool has_tcx_program(int ifindex, int hook)
{
	__u32 count = 0;

	return !bpf_prog_query(ifindex, (enum bpf_attach_type)hook, 0, NULL, NULL, &count) && count;
}

static int stop_at_earlier_filter(const struct nlmsghdr *message, void *context)
{
	const struct tcmsg *header = mnl_nlmsg_get_payload(message);

	return TC_H_MAJ(header->tcm_info) >> 16 < FILTER_PRIORITY ? -EEXIST : 0;
}

/* Filters that cannot be listed count as earlier ones. */
static bool has_earlier_filter(int ifindex, uint32_t hook)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	struct tcmsg *header;

	if (netlink_open(&netlink, NETLINK_ROUTE))
		return true;
	header = mnl_nlmsg_get_payload(
		netlink_begin(netlink, RTM_GETTFILTER, NLM_F_DUMP, sizeof(*header)));
	header->tcm_ifindex = ifindex;
	header->tcm_parent = TC_H_MAKE(TC_H_CLSACT, hook);
	return netlink_send(netlink, stop_at_earlier_filter, NULL);
}

bool datapath_is_preceded(int ifindex)
{
	return has_tcx_program(ifindex, TCX_INGRESS) || has_tcx_program(ifindex, TCX_EGRESS) ||
	       has_earlier_filter(ifindex, TC_H_MIN_INGRESS) ||
	       has_earlier_filter(ifindex, TC_H_MIN_EGRESS);
}
