/* The tc programs: one for each direction of each kind of link, but for two that share one. */
#pragma once

#include "bpf/hooks/pod.h"
#include "bpf/hooks/tunnel.h"
#include "bpf/hooks/uplink.h"

/* Neither hook is busy, and verifying a program is a sixth of the agent's start. */
WEFT_INLINE int from_host(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();

	return node && skb->ifindex == node->tunnel_ifindex ? to_tunnel(skb) : to_pod(skb);
}

/* TC_ACT_OK keeps a packet from the filters behind, among which are the programs being replaced. */
#define TC_PROGRAM(hook)                                                                          \
	SEC("tc")                                                                                 \
	int weft_##hook(struct __sk_buff *skb)                                                    \
	{                                                                                         \
		const struct node_state *node = node_get();                                       \
		__u32 handover = node ? *(volatile const __u32 *)&node->handover : HANDOVER_NONE; \
		int action;                                                                       \
                                                                                                  \
		if (handover == HANDOVER_STANDBY)                                                 \
			return TC_ACT_UNSPEC;                                                     \
		action = hook(skb);                                                               \
		return action == TC_ACT_UNSPEC && handover == HANDOVER_EXCLUSIVE ? TC_ACT_OK      \
										 : action;        \
	}

TC_PROGRAM(from_pod)
TC_PROGRAM(from_host)
TC_PROGRAM(from_tunnel)
TC_PROGRAM(from_uplink)
TC_PROGRAM(to_uplink)
