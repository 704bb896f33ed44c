/* For weft-flood: a relay that passes on bare buffers, and sinks that count and drop them. */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/pkt_cls.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

__u64 returned;
__u32 ifindex;

SEC("xdp")
int flood_relay(struct xdp_md *ctx)
{
	return (int)bpf_redirect(ifindex, 0);
}

static __always_inline bool count_if_udp(const struct ethhdr *eth, const void *end)
{
	const struct iphdr *ip = (const void *)(eth + 1);

	if ((const void *)(ip + 1) > end || eth->h_proto != bpf_htons(ETH_P_IP) ||
	    ip->protocol != IPPROTO_UDP)
		return false;
	returned++;
	return true;
}

SEC("tc")
int flood_sink_tc(struct __sk_buff *skb)
{
	return count_if_udp((void *)(long)skb->data, (void *)(long)skb->data_end) ? TC_ACT_SHOT
										  : TC_ACT_UNSPEC;
}

SEC("xdp")
int flood_sink_xdp(struct xdp_md *ctx)
{
	return count_if_udp((void *)(long)ctx->data, (void *)(long)ctx->data_end) ? XDP_DROP
										  : XDP_PASS;
}
