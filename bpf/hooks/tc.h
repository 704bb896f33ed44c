/* The entry points of the tc programs. Each calls the function of the same name without weft_. */
#pragma once

#include "bpf/hooks/pod.h"
#include "bpf/hooks/tunnel.h"
#include "bpf/hooks/uplink.h"

/*
 * These two hooks share a program. Neither is busy, and verifying one more program would add a
 * sixth to the agent's start-up time.
 */
WEFT_INLINE int from_host(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();

	return node && skb->ifindex == node->tunnel_ifindex ? to_tunnel(skb) : to_pod(skb);
}

/*
 * During a handover the old programs are attached behind these. TC_ACT_UNSPEC passes a packet on to
 * them, and TC_ACT_OK keeps it from them.
 */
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
