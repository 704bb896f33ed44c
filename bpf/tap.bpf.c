// SPDX-License-Identifier: (GPL-2.0-only OR BSD-2-Clause)
/*
 * The tap. It is an object of its own, loaded only with flows.http.enabled and attached only to the
 * veths of pods that opted in. It sees packets as the pod does, and lets each pass unchanged.
 *
 * It follows TCP connections from their SYN-ACK, and copies their payload to the agent, less the
 * bodies that tap/bodies.h finds. The agent puts the pieces in order and parses them.
 */
#include "bpf/tap/bodies.h"

#define IPV4_FRAGMENT_BITS 0x3fff
#define TLS_HANDSHAKE 0x16

/* Until the client's first bytes say otherwise, enough is copied for TLS's two hellos. */
#define CLIENT_HELLO_LIMIT (20 << 10)
#define SERVER_HELLO_LIMIT (4 << 10)

/* From this much, the agent can tell why it does not understand a connection. */
#define SAMPLE_LIMIT 32
#define NO_LIMIT (1ULL << 62)

struct segment {
	struct tap_key key;
	__u32 seq, ack;
	__u32 payload_off, size;
	__u8 flags;
};

/* Headers are nearly always in the packet's linear part, where reading them needs no call. */
WEFT_INLINE int load_header(struct __sk_buff *skb, __u64 offset, void *header, const __u32 size)
{
	const __u8 *at = (const __u8 *)(long)skb->data + offset;

	if (at + size > (const __u8 *)(long)skb->data_end)
		return bpf_skb_load_bytes(skb, offset, header, size);
	__builtin_memcpy(header, (const __u32 *)at, size);
	return 0;
}

/* Fills in the addresses, and returns the TCP header's offset, or 0 for anything but TCP. */
WEFT_INLINE __u32 parse_ip(struct __sk_buff *skb, struct tuple *tuple, __u32 *frame_size)
{
	struct ipv6hdr ip6;
	struct iphdr ip;

	if (skb->protocol == bpf_htons(ETH_P_IP)) {
		if (load_header(skb, ETH_HLEN, &ip, sizeof(ip)) || ip.protocol != IPPROTO_TCP ||
		    ip.frag_off & bpf_htons(IPV4_FRAGMENT_BITS))
			return 0;
		tuple->saddr = addr_from_v4(ip.saddr);
		tuple->daddr = addr_from_v4(ip.daddr);
		*frame_size = ETH_HLEN + bpf_ntohs(ip.tot_len);
		return ETH_HLEN + ip.ihl * 4;
	}
	if (skb->protocol != bpf_htons(ETH_P_IPV6) ||
	    load_header(skb, ETH_HLEN, &ip6, sizeof(ip6)) || ip6.nexthdr != IPPROTO_TCP)
		return 0;
	__builtin_memcpy(&tuple->saddr, &ip6.saddr, sizeof(tuple->saddr));
	__builtin_memcpy(&tuple->daddr, &ip6.daddr, sizeof(tuple->daddr));
	*frame_size = ETH_HLEN + sizeof(ip6) + bpf_ntohs(ip6.payload_len);
	return ETH_HLEN + sizeof(ip6);
}

WEFT_INLINE bool parse_segment(struct __sk_buff *skb, struct segment *segment, const bool to_pod)
{
	__u32 frame_size = 0, tcp_off;
	struct tuple tuple;
	struct tcphdr tcp;

	tcp_off = parse_ip(skb, &tuple, &frame_size);
	if (!tcp_off || load_header(skb, tcp_off, &tcp, sizeof(tcp)))
		return false;
	tuple.sport = tcp.source;
	tuple.dport = tcp.dest;
	if (to_pod)
		tuple_reverse(&segment->key.tuple, &tuple);
	else
		segment->key.tuple = tuple;
	segment->key.ifindex = skb->ifindex;
	segment->seq = bpf_ntohl(tcp.seq);
	segment->ack = bpf_ntohl(tcp.ack_seq);
	segment->flags = ((const __u8 *)&tcp)[13];
	segment->payload_off = tcp_off + tcp.doff * 4;

	/* A short frame may be padded, and a GSO packet may be too long for its length field. */
	if (skb->gso_size)
		frame_size = skb->len;
	segment->size = frame_size - segment->payload_off;
	return frame_size >= segment->payload_off && frame_size <= skb->len;
}

/* Counts a connection that cannot be read, and notes it so that it is counted once. */
WEFT_INLINE void ignore_connection(const struct segment *segment)
{
	struct tap_connection ignored = {};

	ignored.streams[TAP_CLIENT].first_seq = segment->seq + 1 + segment->size;
	if (!bpf_map_update_elem(&weft_tap_conns, &segment->key, &ignored, BPF_ANY))
		__sync_fetch_and_add(&weft_tap_counters.midstream, 1);
}

/* A SYN that nobody answers takes no entry. One with data, of TCP Fast Open, is not followed. */
WEFT_INLINE void on_syn(struct tap_state *state, const struct segment *segment,
			const struct tap_connection *known, const bool to_pod)
{
	struct tap_connection connection = { .pod_side = to_pod ? TAP_CLIENT : TAP_SERVER };

	if (!(segment->flags & TCP_ACK)) {
		if (segment->size)
			ignore_connection(segment);
		return;
	}
	if (known && known->streams[TAP_CLIENT].first_seq == segment->ack)
		return;
	connection.id = (__u64)bpf_get_smp_processor_id() << 48 | ++state->connections;
	connection.streams[TAP_CLIENT].first_seq = segment->ack;
	connection.streams[TAP_CLIENT].limit = CLIENT_HELLO_LIMIT;
	connection.streams[TAP_SERVER].first_seq = segment->seq + 1;
	connection.streams[TAP_SERVER].limit = SERVER_HELLO_LIMIT;
	bpf_map_update_elem(&weft_tap_conns, &segment->key, &connection, BPF_ANY);
}

WEFT_INLINE void set_limits(struct tap_connection *connection, __u32 first_word)
{
	__u8 first = first_word;
	bool may_be_http1 = first >= 'A' && first <= 'Z' && first_word != WORD('P', 'R', 'I', ' ');

	if (first == TLS_HANDSHAKE)
		return;
	connection->streams[TAP_CLIENT].limit = may_be_http1 ? NO_LIMIT : SAMPLE_LIMIT;
	connection->streams[TAP_SERVER].limit = may_be_http1 ? NO_LIMIT : SAMPLE_LIMIT;
}

/* Negative before the stream's first byte. */
WEFT_INLINE __s64 offset_of(const struct tap_stream *stream, __u32 seq)
{
	return stream->end + (__s32)(seq - stream->first_seq - (__u32)stream->end);
}

WEFT_INLINE void on_payload(struct __sk_buff *skb, struct tap_state *state,
			    const struct segment *segment, struct tap_connection *connection,
			    struct tap_stream *stream, const struct tap_stream *other)
{
	__s64 start = offset_of(stream, segment->seq), acked = offset_of(other, segment->ack);
	__u32 first_word = 0;

	if (start < 0)
		return;
	state->start = state->unsent = start;
	state->end = start + segment->size;
	state->payload_off = segment->payload_off;
	state->loaded = 0;
	state->event.acked = acked < 0 ? 0 : acked;
	state->event.time_ns = 0;
	if ((__u64)start < stream->limit) {
		bpf_skb_load_bytes(skb, segment->payload_off, &first_word,
				   verifier_bound(segment->size < 4 ? segment->size : 4, 4));
		if (!start && state->event.side == TAP_CLIENT)
			set_limits(connection, first_word);
		state->limit = stream->limit;

		/* A segment that is sent again, or comes late, is rare enough to copy whole. */
		if ((__u64)start >= stream->end)
			skip_bodies(skb, state, stream, first_word);
		else if (stream->after_head && state->end > stream->end)
			stream->wanted = 0;
		weft_tap_send(skb, state, state->end);
	}
	if (state->end > stream->end)
		stream->end = state->end;
}

WEFT_INLINE void on_close(struct tap_state *state, const struct tap_connection *connection)
{
	struct tap_event *event = &state->event;

	event->time_ns = bpf_ktime_get_ns();
	event->side = TAP_CLIENT;
	event->offset = connection->streams[TAP_CLIENT].end;
	event->acked = connection->streams[TAP_SERVER].end;
	if (connection->id && (event->offset || event->acked))
		weft_tap_output(state, 0);
	bpf_map_delete_elem(&weft_tap_conns, &event->key);
}

WEFT_INLINE void tap(struct __sk_buff *skb, const bool to_pod)
{
	struct tap_connection *connection;
	struct tap_stream *stream, *other;
	struct segment segment;
	struct tap_state *state;
	__u32 zero = 0;

	if (!parse_segment(skb, &segment, to_pod) ||
	    (!segment.size && !(segment.flags & (TCP_SYN | TCP_FIN | TCP_RST))))
		return;
	state = bpf_map_lookup_elem(&weft_tap_state, &zero);
	if (!state)
		return;
	connection = bpf_map_lookup_elem(&weft_tap_conns, &segment.key);
	if (segment.flags & TCP_SYN) {
		on_syn(state, &segment, connection, to_pod);
		return;
	}
	if (!connection) {
		if (!(segment.flags & (TCP_FIN | TCP_RST)))
			ignore_connection(&segment);
		return;
	}

	state->event.id = connection->id;
	state->event.key = segment.key;
	state->event.pod_side = connection->pod_side;
	state->event.side = connection->pod_side ^ to_pod;
	stream = &connection->streams[state->event.side & 1];
	other = &connection->streams[~state->event.side & 1];
	if (segment.size && !(segment.flags & TCP_RST))
		on_payload(skb, state, &segment, connection, stream, other);
	if (segment.flags & TCP_FIN)
		stream->finished = true;
	if (segment.flags & TCP_RST || (stream->finished && other->finished))
		on_close(state, connection);
}

/* Before Weft's other programs. A pod's packet has no mark until one of them sends it round again.
 */
SEC("tc")
int weft_tap_out(struct __sk_buff *skb)
{
	if (!skb->mark)
		tap(skb, false);
	return TC_ACT_UNSPEC;
}

/* After Weft's other programs, so it sees only what the pod receives. */
SEC("tc")
int weft_tap_in(struct __sk_buff *skb)
{
	tap(skb, true);
	return TC_ACT_UNSPEC;
}

char weft_licence[] SEC("license") = "Dual BSD/GPL";
