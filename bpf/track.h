/*
 * A packet of a known connection that needs more than its own entry: the first of a tick, the
 * first after the tables changed, or one that moves TCP's state.
 */
#pragma once

#include "conn.h"
#include "review.h"

/* A datagram flow that is still in use this long after its start gets the longer timeout. */
#define DATAGRAM_STREAM_NS (2 * NS_PER_SECOND)

WEFT_INLINE void track_report(const struct node_state *node, struct packet *pkt,
			      const struct conn_key *key, const struct conn_value *forward,
			      const struct conn_value *reply)
{
	struct flow_event *event = &pkt->event.flow;

	if (!(node->flags & NODE_REPORT_FLOWS))
		return;
	event_describe_conn(event, EVENT_UPDATE, key, forward, reply);
	event->time_ns = bpf_ktime_get_ns();
	report_send(event, sizeof(*event));
}

/* Open TCP connections outlive their backend's draining. Everything else follows the Service. */
WEFT_INLINE bool track_is_choosing(const struct packet *pkt, const struct conn_value *forward)
{
	const struct conn_key *key = &pkt->head.key;

	if (pkt->conn.flags & CONN_REPLY ||
	    (key->scope == SCOPE_HOST && !(forward->flags & CONN_SERVICE)))
		return false;
	return starts_afresh(&pkt->head) || key->proto == IPPROTO_UDP ||
	       (key->proto == IPPROTO_SCTP && forward->phase == PHASE_OPENING);
}

/* Brings this direction's entry up to the current generation. */
STAGE weft_track_review(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct conn_value *conn, *twin, *forward;
	struct packet *pkt = packet_state();
	const struct conn_value *planned;
	struct conn_key twin_key;
	struct plan *plan;
	bool verdict_moved;
	int why;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	conn = bpf_map_lookup_elem(&weft_conns, &pkt->head.key);
	twin = conn ? conn_twin(&twin_key, &pkt->head.key, conn) : NULL;
	if (!twin)
		return OUTCOME_ABSENT;

	plan_clear(plan);
	if (conn->flags & CONN_REPLY) {
		plan->key = twin_key;
		forward = twin;
		planned = &plan->reply;
	} else {
		plan->key = pkt->head.key;
		forward = conn;
		planned = &plan->forward;
	}
	conn_copy_way(&plan->forward, forward);
	why = weft_review(skb, track_is_choosing(pkt, forward));
	if (why)
		return starts_afresh(&pkt->head) ? OUTCOME_ABSENT : why;

	conn->peer = planned->peer;
	conn->flags = (conn->flags & ~CONN_CAPTURE) | (planned->flags & CONN_CAPTURE);
	if (conn->via == VIA_POD)
		mac_copy(conn->mac, planned->mac);
	conn->generation = pkt->generation;

	verdict_moved = DECISION_VERDICT(forward->forward.egress ^ pkt->egress) ||
			DECISION_VERDICT(forward->forward.ingress ^ pkt->ingress);
	forward->forward.egress = pkt->egress;
	forward->forward.ingress = pkt->ingress;
	if (verdict_moved)
		track_report(node, pkt, &plan->key, forward, forward == conn ? twin : conn);
	return 0;
}

/* A frame of Ethernet's least size may end in padding. */
WEFT_INLINE bool wants_an_ack(const struct __sk_buff *skb, const struct headers *head)
{
	return head->tcp_flags & TCP_FIN ||
	       (skb->len > head->payload_off && frame_size(skb, head) > ETH_ZLEN);
}

WEFT_INLINE __u8 tcp_phase(const struct __sk_buff *skb, const struct headers *head,
			   struct conn_value *conn, const struct conn_value *twin)
{
	bool resent = conn->sent & SENT_FIN && wants_an_ack(skb, head);
	bool is_reply = conn->flags & CONN_REPLY;
	__u8 flags = head->tcp_flags;
	__u8 phase = conn->phase;

	/* Sequence numbers are not tracked, so a sender that carries on disproves its reset. */
	if (flags & TCP_RST)
		conn->sent |= SENT_RST;
	else
		conn->sent &= ~SENT_RST;
	if (flags & TCP_FIN)
		conn->sent |= SENT_FIN;

	if ((conn->sent | twin->sent) & SENT_RST)
		return PHASE_CLOSED;
	/* Retransmissions soon come further apart than a closed connection is kept. */
	if (conn->sent & twin->sent & SENT_FIN)
		return resent || phase == PHASE_RESENDING ? PHASE_RESENDING : PHASE_CLOSED;
	/* One side alone cannot move a connection out of its quota and its short timeout. */
	if (phase == PHASE_OPENING)
		return is_reply ? PHASE_ANSWERED : phase;
	if (phase == PHASE_ANSWERED && (is_reply || (flags & (TCP_SYN | TCP_ACK)) != TCP_ACK))
		return phase;
	if (phase == PHASE_CLOSED && !twin->packets)
		return phase;
	return (conn->sent | twin->sent) & SENT_FIN ? PHASE_CLOSING : PHASE_OPEN;
}

WEFT_INLINE __u8 datagram_phase(const struct conn_value *conn, __u64 age_ns)
{
	if (conn->phase == PHASE_OPENING)
		return conn->flags & CONN_REPLY ? PHASE_ANSWERED : PHASE_OPENING;
	return age_ns > DATAGRAM_STREAM_NS ? PHASE_OPEN : conn->phase;
}

WEFT_INLINE bool report_is_due(const struct node_state *node, __u64 start_ns, __u32 last_tick,
			       __u32 now)
{
	__u32 period = node->report_ticks;
	__u32 start = start_ns >> TICK_SHIFT;
	__s32 before = last_tick - start;
	__s32 age = now - start;

	return period && age > 0 && age / period > (before > 0 ? before / period : 0);
}

/* An answer alone, be it a SYN-ACK, a reset or one datagram, is what a flood gets too. */
WEFT_INLINE void track_release(const struct conn_key *key, struct conn_value *forward, __u8 was)
{
	__u32 account = quota_account(key, forward->flags);

	if (was == PHASE_OPENING)
		quota_release(account);
	if (forward->flags & CONN_TENTATIVE &&
	    (forward->phase == PHASE_OPEN || forward->phase == PHASE_CLOSING)) {
		forward->flags &= ~CONN_TENTATIVE;
		quota_release(account | ACCOUNT_TENTATIVE);
	}
}

/* Counts the packet, and moves the phase and the clocks of both entries. */
WEFT_INLINE void track_advance(const struct __sk_buff *skb, const struct node_state *node,
			       struct packet *pkt, const struct conn_key *key,
			       struct conn_value *forward, struct conn_value *reply,
			       const bool is_reply)
{
	struct conn_value *conn = is_reply ? reply : forward;
	__u32 last_tick = conn_last_tick(forward, reply);
	__u64 now_ns = bpf_ktime_get_ns();
	__u64 age_ns = now_ns - forward->forward.start_ns;
	__u8 was = forward->phase;
	__u8 phase;

	if (key->proto == IPPROTO_TCP)
		phase = tcp_phase(skb, &pkt->head, conn, is_reply ? forward : reply);
	else
		phase = datagram_phase(conn, age_ns);
	if (phase != conn->phase) {
		forward->phase = phase;
		reply->phase = phase;
		track_release(key, forward, was);
		/* From the SYN to the last step: a whole round trip, at either end's node. */
		if (was == PHASE_ANSWERED && phase != PHASE_CLOSED && key->proto == IPPROTO_TCP)
			reply->reply.handshake_us = age_ns / 1000 ?: 1;
	}
	conn->seen_tick = pkt->tick;
	reply->reply.last_ns = now_ns;
	if (report_is_due(node, forward->forward.start_ns, last_tick, pkt->tick))
		track_report(node, pkt, key, forward, reply);
}

WEFT_INLINE void track_hop(struct __sk_buff *skb, struct packet *pkt, struct conn_value *conn,
			   bool reviewed)
{
	bool new_tick = conn->seen_tick != pkt->tick;

	conn_copy_way(&pkt->conn, conn);
	if ((conn->via != VIA_UPLINK && conn->via != VIA_TUNNEL) ||
	    (conn->mtu && !new_tick && !reviewed) || weft_hop_resolve(skb, false))
		return;
	conn->ifindex = pkt->conn.ifindex;
	conn->mtu = pkt->conn.mtu;
	mac_copy(conn->mac, pkt->conn.mac);
	/* A cached MAC alone would never make the kernel check that the neighbour still has it. */
	pkt->probe_neighbour = new_tick && !is_link_local(&conn->out.daddr);
}

WEFT_INLINE bool track_is_over(const struct node_state *node, const struct packet *pkt,
			       const struct conn_value *conn, const struct conn_value *twin)
{
	return (is_syn(&pkt->head) && conn->phase >= PHASE_CLOSING) ||
	       conn_is_expired(node, pkt->head.key.proto, conn->phase, conn_last_tick(conn, twin),
			       pkt->tick);
}

STAGE weft_track_end(void)
{
	struct packet *pkt = packet_state();

	if (pkt)
		conn_retire(&pkt->head.key, RETIRE_ALWAYS);
	return OUTCOME_ABSENT;
}

/* Leaves the way in the packet's state. OUTCOME_ABSENT means that the packet starts a flow. */
STAGE weft_track(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct conn_value *conn, *twin;
	struct conn_key twin_key;
	bool reviewed;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	conn = bpf_map_lookup_elem(&weft_conns, &pkt->head.key);
	if (!conn)
		return OUTCOME_ABSENT;
	if ((conn->generation != pkt->generation || !conn_knows_sender(conn, pkt->outer_source)) &&
	    !tunnel_source_fits(pkt))
		return DROP_TUNNEL_SOURCE_MISMATCH;
	twin = conn_twin(&twin_key, &pkt->head.key, conn);
	if (!twin || track_is_over(node, pkt, conn, twin))
		return weft_track_end();

	reviewed = conn->generation != pkt->generation || starts_afresh(&pkt->head);
	if (reviewed) {
		int why;

		conn_copy_way(&pkt->conn, conn);
		why = weft_track_review(skb);
		if (why)
			return why == OUTCOME_ABSENT ? weft_track_end() : why;
	}

	track_hop(skb, pkt, conn, reviewed);
	conn_count(conn, &pkt->head, frame_size(skb, &pkt->head));
	if (conn->flags & CONN_REPLY)
		track_advance(skb, node, pkt, &twin_key, twin, conn, true);
	else
		track_advance(skb, node, pkt, &pkt->head.key, conn, twin, false);
	return 0;
}
