/*
 * The wire between two nodes' NICs, and the work that Azure's NICs do in hardware. It runs on the
 * core that is being measured, so it adds up its own time, which weft-load subtracts.
 *
 * The fabric's ports have no TSO, so a node receives packets of the MTU, and pays to merge them.
 * hv_netvsc and MANA segment and checksum plain TCP, but neither for TCP in a tunnel. A veth cannot
 * tell the two apart. So a tunnelled GSO packet first crosses `fallback`, a veth without offloads,
 * and the time for that stays in the count.
 */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/pkt_cls.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "tools/bench/wire.h"

/* Segments that are further apart than this had a node's work between them. */
#define BACK_TO_BACK_NS 1000

const volatile struct wire_end ends[2];
const volatile __u32 fallback;

struct wire_time spent;

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} last_segment SEC(".maps");

struct frame {
	struct ethhdr eth;
	struct iphdr ip;
	struct udphdr udp;
} __attribute__((packed, aligned(2)));

static __always_inline struct frame *frame_of(const struct __sk_buff *skb)
{
	struct frame *frame = (void *)(long)skb->data;

	if ((void *)(frame + 1) > (void *)(long)skb->data_end ||
	    frame->eth.h_proto != bpf_htons(ETH_P_IP))
		return NULL;
	return frame;
}

/* At the ingress of both ports. What is not for the other node is left to the fabric's routes. */
SEC("tc")
int wire_from_node(struct __sk_buff *skb)
{
	__u64 began = bpf_ktime_get_ns();
	const volatile struct wire_end *to = skb->ifindex == ends[0].port ? &ends[1] : &ends[0];
	const struct frame *frame = frame_of(skb);
	__u32 port = to->port;
	__u8 macs[sizeof(to->macs)];
	__u16 network;
	int tunnelled;

	if (!frame)
		return TC_ACT_UNSPEC;
	network = bpf_ntohl(frame->ip.daddr) >> 16;
	if (network != WIRE_NODES && network != WIRE_PODS)
		return TC_ACT_UNSPEC;
	tunnelled = skb->gso_size && frame->ip.protocol == IPPROTO_UDP;
	for (unsigned int i = 0; i < sizeof(macs); i++)
		macs[i] = to->macs[i];
	bpf_skb_store_bytes(skb, 0, macs, sizeof(macs), 0);

	/* Unlike a redirect, this returns only when the packet is segmented and in the NIC's ring.
	 */
	if (!tunnelled)
		bpf_clone_redirect(skb, port, 0);
	__sync_fetch_and_add(&spent.ns, bpf_ktime_get_ns() - began);
	return tunnelled ? (int)bpf_redirect(fallback, 0) : TC_ACT_STOLEN;
}

/* At the far end of `fallback`, for each segment of a tunnelled packet. */
SEC("tc")
int wire_from_fallback(struct __sk_buff *skb)
{
	__u32 zero = 0;
	__u64 *last = bpf_map_lookup_elem(&last_segment, &zero);
	const struct frame *frame = frame_of(skb);
	__u64 now = bpf_ktime_get_ns();
	int first;

	if (!frame || !last)
		return TC_ACT_SHOT;
	if (now - *last < BACK_TO_BACK_NS)
		__sync_fetch_and_add(&spent.ns, now - *last);
	*last = now;

	first = frame->eth.h_dest[4] == ends[0].macs[4] && frame->eth.h_dest[5] == ends[0].macs[5];
	/* The receiving NIC vouches for the outer checksum if there is one, and never for the
	 * inner. */
	if (frame->udp.check)
		bpf_csum_level(skb, BPF_CSUM_LEVEL_INC);
	return (int)bpf_redirect(first ? ends[0].port : ends[1].port, 0);
}
