/*
 * Bandwidth limits. These programs are attached only to limited pods, so others pay nothing.
 *
 *   from the pod:  weft_shape_out -> queue -> weft_shape_done -> the pod's veth again -> from_pod()
 *   to the pod:    to_pod() -> weft_shape_in -> queue -> weft_shape_done -> the pod's veth again
 *
 * The queue is the kernel's token bucket over a pfifo_fast. As in fq_codel, a flow that has nothing
 * waiting goes ahead of those that have, so a request does not wait behind a download and no flow
 * is reordered. Such packets get at most half of the rate while others wait.
 */
#pragma once

#include <linux/if_packet.h>
#include <linux/pkt_sched.h>

#include "bpf/flow/pipeline.h"

#define PRIORITY_SEGMENTS_MAX 2
#define PRIORITY_COST_MIN 128
#define PRIORITY_BYTES_MAX (SHAPER_PRIORITY_MAX * PRIORITY_COST_MIN)

/* In the queue, skb->mark is the shaper's key and this bit, and skb->tc_index the packet's number.
 */
#define MARK_PRIORITY 1

enum band {
	BAND_ORDINARY,
	BAND_PRIORITY,
	BAND_FULL,
};

/* A pod's packet that has been through the queue. The pod's own marks end at its veth. */
WEFT_INLINE __u32 shaped_mark(const struct node_state *node)
{
	return node->handled_mark ^ 1;
}

WEFT_INLINE __u32 segments_of(const struct __sk_buff *skb)
{
	return skb->gso_segs ?: 1;
}

/* The caller holds the lock. */
WEFT_INLINE enum band shaper_admit(struct shaper_value *shaper, __u32 *flow_tail, __u32 segments,
				   __u32 size, __u32 tick)
{
	__u32 cost = size > PRIORITY_COST_MIN ? size : PRIORITY_COST_MIN;
	__u32 waiting = shaper->tail - shaper->head;

	if (!waiting || (__s32)(tick - shaper->moved_tick) > (__s32)shaper->config.stall_ticks) {
		shaper->head = shaper->tail;
		shaper->moved_tick = tick;
		shaper->priority_spent = 0;
	} else if (*flow_tail - shaper->head - 1 >= waiting && segments <= PRIORITY_SEGMENTS_MAX &&
		   shaper->priority_spent + cost <= PRIORITY_BYTES_MAX) {
		shaper->priority_spent += cost;
		return BAND_PRIORITY;
	} else if (waiting >= shaper->config.limit) {
		return BAND_FULL;
	}
	shaper->tail += segments;
	*flow_tail = shaper->tail;
	return BAND_ORDINARY;
}

/* A packet for the pod has been translated already, and so is reported as the pod would see it. */
WEFT_INLINE int shaper_drop(struct __sk_buff *skb, const struct node_state *node,
			    const enum shaper_direction direction)
{
	struct packet *pkt = packet_state();

	if (!pkt)
		return TC_ACT_SHOT;
	packet_begin(pkt, node, direction == SHAPER_EGRESS ? HOOK_FROM_POD : HOOK_TO_POD);
	packet_parse(skb, pkt, direction == SHAPER_EGRESS ? skb->ifindex : SCOPE_HOST);
	packet_clear_forwarding(pkt);
	if (direction == SHAPER_INGRESS)
		pkt->conn.via = VIA_POD;
	report_drop(skb, pkt, DROP_BANDWIDTH_EXCEEDED);
	return TC_ACT_SHOT;
}

WEFT_INLINE int shaper_enqueue(struct __sk_buff *skb, const struct node_state *node,
			       const enum shaper_direction direction)
{
	__u32 key = shaper_key(skb->ifindex, direction);
	struct shaper_value *shaper = bpf_map_lookup_elem(&weft_shapers, &key);
	__u32 segments = segments_of(skb), size = skb->len, tick = tick_now();
	__u32 *flow_tail, number;
	enum band band;

	if (!shaper || skb->protocol == bpf_htons(ETH_P_ARP) ||
	    (direction == SHAPER_INGRESS && skb->ingress_ifindex == shaper->config.exit))
		return TC_ACT_UNSPEC;
	flow_tail = &shaper->flow_tail[bpf_get_hash_recalc(skb) % SHAPER_FLOWS];
	bpf_spin_lock(&shaper->lock);
	number = shaper->tail;
	band = shaper_admit(shaper, flow_tail, segments, size, tick);
	bpf_spin_unlock(&shaper->lock);
	if (band == BAND_FULL)
		return shaper_drop(skb, node, direction);

	skb->mark = key << 1 | (band == BAND_PRIORITY ? MARK_PRIORITY : 0);
	skb->tc_index = (__u16)number;
	skb->priority = band == BAND_PRIORITY ? TC_PRIO_INTERACTIVE : TC_PRIO_BESTEFFORT;
	return bpf_redirect(shaper->config.entrance, 0);
}

/* Segments of one packet all carry its number. A gap means that the kernel dropped some. */
WEFT_INLINE void shaper_note_release(struct shaper_value *shaper, const struct __sk_buff *skb)
{
	__u32 segments = segments_of(skb), size = skb->len, number = skb->tc_index;
	__u32 tick = tick_now(), waiting;
	__s16 gap;

	bpf_spin_lock(&shaper->lock);
	waiting = shaper->tail - shaper->head;
	gap = number - shaper->head;
	if (gap > 0)
		segments += gap;
	shaper->head += segments < waiting ? segments : waiting;
	shaper->priority_spent -= size < shaper->priority_spent ? size : shaper->priority_spent;
	shaper->moved_tick = tick;
	bpf_spin_unlock(&shaper->lock);
}

/* At the ingress of a pod's veth, before from_pod(). */
SEC("tc")
int weft_shape_out(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();

	if (!node || skb->mark == node->handled_mark)
		return TC_ACT_UNSPEC;
	if (skb->mark != shaped_mark(node))
		return shaper_enqueue(skb, node, SHAPER_EGRESS);
	skb->mark = 0;
	return TC_ACT_UNSPEC;
}

/* At the egress of a pod's veth, after to_pod(), so that what policy denies uses no bandwidth. */
SEC("tc")
int weft_shape_in(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();

	return node ? shaper_enqueue(skb, node, SHAPER_INGRESS) : TC_ACT_UNSPEC;
}

/* At the ingress of both ends of the queue. It also releases what a lifted limit left behind. */
SEC("tc")
int weft_shape_done(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	__u32 key = skb->mark >> 1, pod = key >> 1;
	struct shaper_value *shaper;

	if (!node || !pod)
		return TC_ACT_SHOT;
	shaper = bpf_map_lookup_elem(&weft_shapers, &key);
	if (shaper && !(skb->mark & MARK_PRIORITY))
		shaper_note_release(shaper, skb);
	skb->tc_index = 0;
	if (key == shaper_key(pod, SHAPER_EGRESS)) {
		skb->mark = shaped_mark(node);
		return bpf_redirect(pod, BPF_F_INGRESS);
	}
	if (!fits_veth(skb, node)) {
		/* The queue's end has taken the pod's MAC for another host's. */
		bpf_skb_change_type(skb, PACKET_HOST);
		skb->mark = 0;
		return bpf_redirect_peer(pod, 0);
	}
	skb->mark = node->handled_mark;
	return bpf_redirect(pod, 0);
}
