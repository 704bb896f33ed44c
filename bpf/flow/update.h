/*
 * A packet of a known connection that needs more than its own entry: the first of a tick, the
 * first after the tables changed, or one that moves TCP's state.
 */
#pragma once

#include "bpf/conntrack/migrate.h"
#include "bpf/flow/revalidate.h"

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
	why = review(skb, pkt, track_is_choosing(pkt, forward));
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

/*
 * A handshake is admitted at its SYN. Its last step has twice the share, which stops only a client
 * that began a great many at once.
 */
WEFT_INLINE int track_tcp(const struct packet *pkt, const struct conn_usage *usage,
			  struct conn_value *conn, struct conn_value *twin)
{
	const struct headers *head = &pkt->head;

	if (head->traits & TRAIT_LATER_FRAGMENT)
		return 0;
	if (tcp_ends_handshake(head, conn, twin)) {
		if (!usage_admits(usage, &conn->owner, 2))
			return DROP_CONNECTION_QUOTA_EXCEEDED;
		conn->state |= STATE_CONNECTED;
	}
	if (head->tcp_flags & TCP_RST)
		tcp_note_reset(head, conn, twin);
	else
		tcp_note(head, conn, twin, pkt->tick);
	conn->phase = tcp_phase(conn, twin);
	conn->state = (conn->state & STATE_CONNECTED) |
		      (tcp_is_established(conn->phase) ? STATE_ESTABLISHED : 0);
	return 0;
}

WEFT_INLINE void track_datagram(const struct packet *pkt, const struct conn_usage *usage,
				struct conn_value *conn, __u64 age_ns)
{
	conn->awaited = 0;
	conn->phase = datagram_phase(conn, age_ns);
	if (conn->phase == PHASE_OPEN && !conn->state)
		conn->state = usage_stream_state(usage, &conn->owner, pkt->head.key.proto);
}

/* Moves the phase and state of both entries, under a lock: each direction has its own CPU. */
STAGE weft_track_state(struct conn_value *conn, struct conn_value *twin, __u64 age_ns)
{
	const struct conn_usage *usage = usage_get();
	const struct packet *pkt = packet_state();
	struct conn_queue *queue;
	__u8 before, after;
	int why = 0;

	if (!conn || !twin || !pkt || !usage || !(queue = queue_get(conn->owner.sender)))
		return DROP_IMPOSSIBLE;
	bpf_spin_lock(&queue->lock);
	before = conn->state;
	if (!(before & STATE_ENDED)) {
		if (pkt->head.key.proto == IPPROTO_TCP)
			why = track_tcp(pkt, usage, conn, twin);
		else
			track_datagram(pkt, usage, conn, age_ns);
		twin->phase = conn->phase;
		twin->state = conn->state;
		conn->seen_tick = pkt->tick;
	}
	barrier();
	after = conn->state;
	bpf_spin_unlock(&queue->lock);

	if ((before ^ after) & STATE_ESTABLISHED) {
		weft_usage_add(&conn->owner, before, -1);
		weft_usage_add(&conn->owner, after, 1);
	}
	return why;
}

/* After the client's FIN, a server that closed first goes to TIME_WAIT with these numbers. */
STAGE weft_track_time_wait(struct __sk_buff *skb, const struct conn_key *reply_key)
{
	const struct packet *pkt = packet_state();
	struct tuple_hold hold = {};

	if (!pkt)
		return 0;
	hold.origin = hold_origin(&pkt->head.key);
	weft_tcp_describe(skb, &hold);
	return weft_hold_write(reply_key, &hold);
}

/* Moves the state and the clocks of both entries. `key` is the forward entry's. */
WEFT_INLINE int track_advance(const struct node_state *node, struct packet *pkt,
			      const struct conn_key *key, struct conn_value *forward,
			      struct conn_value *reply, const bool is_reply)
{
	__u32 last_tick = conn_last_tick(forward, reply);
	__u64 now_ns = bpf_ktime_get_ns();
	__u64 age_ns = now_ns - forward->forward.start_ns;
	int why = is_reply ? weft_track_state(reply, forward, age_ns)
			   : weft_track_state(forward, reply, age_ns);

	/* From the SYN to the last step: a whole round trip, at either end's node. */
	if (!is_reply && forward->state & STATE_CONNECTED && !reply->reply.handshake_us)
		reply->reply.handshake_us = age_ns / 1000 ?: 1;
	if (forward->forward.queue == QUEUE_ESTABLISHED && !(forward->state & STATE_ESTABLISHED))
		weft_queue_push(key, forward);
	reply->reply.last_ns = now_ns;
	if (report_is_due(node, forward->forward.start_ns, last_tick, pkt->tick))
		track_report(node, pkt, key, forward, reply);
	return why;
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
	       conn_is_expired(node, pkt->head.key.proto, conn, twin, pkt->tick);
}

STAGE weft_track_end(void)
{
	struct packet *pkt = packet_state();

	if (pkt)
		weft_retire(&pkt->head.key, RETIRE_ALWAYS);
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
	int why;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	why = migrate_flow(&pkt->head.key);
	if (why)
		return why;
	conn = bpf_map_lookup_elem(&weft_conns, &pkt->head.key);
	if (!conn)
		return OUTCOME_ABSENT;
	if ((conn->generation != pkt->generation || !conn_knows_sender(conn, pkt->outer_source)) &&
	    !tunnel_source_fits(pkt))
		return DROP_TUNNEL_SOURCE_MISMATCH;
	twin = conn_twin(&twin_key, &pkt->head.key, conn);
	if (!twin && conn->flags & CONN_REPLY && conn_is_being_opened(conn, pkt->tick))
		return OUTCOME_ABSENT;
	if (!twin || track_is_over(node, pkt, conn, twin))
		return weft_track_end();

	reviewed = conn->generation != pkt->generation || starts_afresh(&pkt->head);
	if (reviewed) {
		conn_copy_way(&pkt->conn, conn);
		why = weft_track_review(skb);
		if (why)
			return why == OUTCOME_ABSENT ? weft_track_end() : why;
	}

	track_hop(skb, pkt, conn, reviewed);
	conn_add_packet(conn, frame_size(skb, &pkt->head));
	if (conn->flags & CONN_REPLY)
		return track_advance(node, pkt, &twin_key, twin, conn, true);
	why = track_advance(node, pkt, &pkt->head.key, conn, twin, false);
	if ((twin->sent & (SENT_FIN | SENT_FIN_FIRST)) == (SENT_FIN | SENT_FIN_FIRST) &&
	    (conn->sent & (SENT_FIN | SENT_RST)) == SENT_FIN &&
	    conn_can_clash(&pkt->head.key, conn))
		weft_track_time_wait(skb, &twin_key);
	return why;
}
