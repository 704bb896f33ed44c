/*
 * The entry point of the tc hooks. They share nearly all of their code, and the kernel verifies and
 * compiles each program whole, so a program for each would make the agent's start four times as
 * costly.
 */
#pragma once

#include "bpf/hooks/pod.h"
#include "bpf/hooks/tunnel.h"
#include "bpf/hooks/uplink.h"

WEFT_INLINE int run_hook(struct __sk_buff *skb)
{
	/* The kernel sets this from the filter before each run. */
	enum hook hook = skb->tc_classid;

	/* After TC_ACT_OK it would be copied to skb->tc_index. */
	skb->tc_classid = 0;
	switch (hook) {
	case HOOK_FROM_POD:
		return from_pod(skb);
	case HOOK_FROM_UPLINK:
		return from_uplink(skb);
	case HOOK_FROM_TUNNEL:
		return from_tunnel(skb);
	case HOOK_TO_POD:
		return to_pod(skb);
	case HOOK_TO_UPLINK:
		return to_uplink(skb);
	case HOOK_TO_TUNNEL:
		return to_tunnel(skb);
	default:
		return TC_ACT_UNSPEC;
	}
}

/* It is read again after the hook, since keeping it would take stack that the hooks need. */
WEFT_INLINE enum handover_stage handover_stage(void)
{
	const struct node_state *node = node_get();

	return node ? *(volatile const __u32 *)&node->handover : HANDOVER_NONE;
}

/*
 * During a handover the old programs are attached behind this one. TC_ACT_UNSPEC passes a packet on
 * to them, and TC_ACT_OK keeps it from them.
 */
SEC("tc")
int weft_tc(struct __sk_buff *skb)
{
	int action;

	if (handover_stage() == HANDOVER_STANDBY)
		return TC_ACT_UNSPEC;
	action = run_hook(skb);
	if (action == TC_ACT_UNSPEC && handover_stage() == HANDOVER_EXCLUSIVE)
		return TC_ACT_OK;
	return action;
}
