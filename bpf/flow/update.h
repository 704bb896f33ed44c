/*
 * The slow path for a packet that has an entry: the first of a tick, the first after the tables
 * changed, or one that changes TCP's state. Start at weft_conn_update().
 */
#pragma once

#include "bpf/conntrack/ended.h"
#include "bpf/conntrack/migrate.h"
#include "bpf/flow/revalidate.h"

/* A datagram flow that is still in use this long after its start gets the longer timeout. */
#define DATAGRAM_STREAM_NS (2 * NS_PER_SECOND)

/*
 * A TCP connection keeps its backend after the Service drops it. UDP flows, and attempts to
 * connect, follow the Service, as they do when kube-proxy clears stale conntrack entries.
 */
WEFT_INLINE bool must_check_backend(const struct packet *pkt, const struct conn_value *orig)
{
	const struct conn_key *key = &pkt->head.key;

	if (pkt->conn.flags & CONN_REPLY ||
	    (key->scope == SCOPE_HOST && !(orig->flags & CONN_SERVICE)))
		return false;
	return is_syn_or_init(&pkt->head) || key->proto == IPPROTO_UDP ||
	       (key->proto == IPPROTO_SCTP && orig->phase == PHASE_OPENING);
}

/* Brings this direction's entry up to the current generation. */
SUBPROG weft_update_revalidate(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct conn_value *conn, *reverse, *orig, *reply;
	struct packet *pkt = packet_state();
	const struct conn_value *resolved;
	struct conn_key reverse_key;
	struct flow *flow;
	bool verdict_changed;
	int why;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	conn = bpf_map_lookup_elem(&weft_conns, &pkt->head.key);
	reverse = conn ? conn_find_reverse(&reverse_key, &pkt->head.key, conn) : NULL;
	if (!reverse)
		return OUTCOME_ABSENT;

	flow_clear(flow);
	if (conn->flags & CONN_REPLY) {
		flow->key = reverse_key;
		orig = reverse;
		reply = conn;
		resolved = &flow->reply;
	} else {
		flow->key = pkt->head.key;
		orig = conn;
		reply = reverse;
		resolved = &flow->orig;
	}
	conn_copy_forwarding(&flow->orig, orig);
	flow->orig.orig.start_ns = orig->orig.start_ns;
	flow->reply.reply.name_pattern = reply->reply.name_pattern;
	why = flow_revalidate(skb, pkt, must_check_backend(pkt, orig));
	if (why)
		return is_syn_or_init(&pkt->head) ? OUTCOME_ABSENT : why;
	if (egress_route_changed(orig, &flow->orig))
		return OUTCOME_ABSENT;

	conn->peer = resolved->peer;
	conn->flags = (conn->flags & ~CONN_CAPTURE) | (resolved->flags & CONN_CAPTURE);
	conn->flags = (conn->flags & ~CONN_DNS_RULE) | (resolved->flags & CONN_DNS_RULE);
	reply->reply.name_pattern = flow->reply.reply.name_pattern;
	if (conn->via == VIA_POD)
		mac_copy(conn->mac, resolved->mac);
	conn->generation = pkt->generation;

	verdict_changed = DECISION_VERDICT(orig->orig.egress ^ pkt->egress) ||
			  DECISION_VERDICT(orig->orig.ingress ^ pkt->ingress);
	orig->orig.egress = pkt->egress;
	orig->orig.ingress = pkt->ingress;
	if (verdict_changed)
		weft_report_update(&flow->key, orig, reply);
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
 * The quota was checked at the SYN. The handshake's last ACK is checked against twice the quota,
 * which stops only a client that started a great many handshakes at once.
 */
WEFT_INLINE int update_tcp(const struct packet *pkt, const struct conn_usage *usage,
			   struct conn_value *conn, struct conn_value *reverse, __u32 gso_size)
{
	const struct headers *head = &pkt->head;

	if (head->traits & TRAIT_LATER_FRAGMENT)
		return 0;
	if (tcp_ends_handshake(head, conn, reverse)) {
		if (!quota_admits(usage, &conn->owner, 2))
			return DROP_CONNECTION_QUOTA_EXCEEDED;
		conn->state |= STATE_CONNECTED;
	}
	if (head->tcp_flags & TCP_RST) {
		tcp_note_reset(head, conn, reverse);
	} else {
		bool recovering = health_note(pkt, conn, reverse, gso_size);

		tcp_note(head, conn, reverse, pkt->tick);
		conn->awaited |= recovering * AWAITED_RECOVERY;
	}
	conn->phase = tcp_phase(conn, reverse);
	conn->state = (conn->state & STATE_CONNECTED) |
		      (tcp_is_established(conn->phase) ? STATE_ESTABLISHED : 0);
	return 0;
}

WEFT_INLINE void update_datagram(const struct packet *pkt, const struct conn_usage *usage,
				 struct conn_value *conn, __u64 age_ns)
{
	conn->awaited = 0;
	conn->phase = datagram_phase(conn, age_ns);
	if (conn->phase == PHASE_OPEN && !conn->state)
		conn->state = quota_stream_state(usage, &conn->owner, pkt->head.key.proto);
}

/* Updates the phase and state of both entries. The lock orders the two directions' CPUs. */
SUBPROG weft_update_state(struct conn_value *conn, struct conn_value *reverse, __u64 age_ns,
			  __u32 gso_size)
{
	const struct conn_usage *usage = usage_get();
	const struct packet *pkt = packet_state();
	struct conn_queue *queue;
	__u8 before, after;
	int why = 0;

	if (!conn || !reverse || !pkt || !usage || !(queue = queue_get(conn->owner.sender)))
		return DROP_IMPOSSIBLE;
	bpf_spin_lock(&queue->lock);
	before = conn->state;
	if (!(before & STATE_DYING)) {
		if (pkt->head.key.proto == IPPROTO_TCP)
			why = update_tcp(pkt, usage, conn, reverse, gso_size);
		else
			update_datagram(pkt, usage, conn, age_ns);
		reverse->phase = conn->phase;
		reverse->state = conn->state;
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

/* A server that closed first enters TIME_WAIT at the client's FIN, so its tuple is reserved. */
WEFT_INLINE bool server_enters_time_wait(const struct conn_key *key, const struct conn_value *orig,
					 const struct conn_value *reply)
{
	return (reply->sent & (SENT_FIN | SENT_FIN_FIRST)) == (SENT_FIN | SENT_FIN_FIRST) &&
	       (orig->sent & (SENT_FIN | SENT_RST)) == SENT_FIN && conn_can_collide(key, orig);
}

SUBPROG weft_update_time_wait(struct __sk_buff *skb, const struct conn_key *reply_key)
{
	const struct packet *pkt = packet_state();
	struct reservation reservation = {};

	if (!pkt)
		return 0;
	reservation.origin = reservation_origin(&pkt->head.key);
	weft_tcp_fill_reservation(skb, &reservation);
	return weft_reservation_write(reply_key, &reservation);
}

/* Updates the state and the clocks of both entries. `key` is the original entry's. */
WEFT_INLINE int update_entries(const struct __sk_buff *skb, const struct node_state *node,
			       struct packet *pkt, const struct conn_key *key,
			       struct conn_value *orig, struct conn_value *reply,
			       const bool is_reply)
{
	__u32 last_tick = conn_last_tick(orig, reply);
	__u64 now_ns = bpf_ktime_get_ns();
	__u64 age_ns = now_ns - orig->orig.start_ns;
	int why = is_reply ? weft_update_state(reply, orig, age_ns, skb->gso_size)
			   : weft_update_state(orig, reply, age_ns, skb->gso_size);

	/* From the SYN to the handshake's last ACK is a whole round trip, on either node. */
	if (!is_reply && orig->state & STATE_CONNECTED && reply->sent & SENT_SYN &&
	    !reply->reply.handshake_us)
		reply->reply.handshake_us = age_ns / 1000 ?: 1;
	if (orig->orig.queue == QUEUE_ESTABLISHED && !(orig->state & STATE_ESTABLISHED))
		weft_queue_push(key, orig);
	reply->reply.last_ns = now_ns;
	if (report_is_due(node, orig->orig.start_ns, last_tick, pkt->tick))
		weft_report_update(key, orig, reply);
	return why;
}

/* Fills pkt->conn, and refreshes the entry's next hop and MTU once a tick. */
WEFT_INLINE void update_next_hop(struct __sk_buff *skb, struct packet *pkt, struct conn_value *conn,
				 bool revalidated)
{
	bool new_tick = conn->seen_tick != pkt->tick;

	conn_copy_forwarding(&pkt->conn, conn);
	if ((conn->via != VIA_UPLINK && conn->via != VIA_TUNNEL) ||
	    (conn->mtu && !new_tick && !revalidated) || weft_next_hop_resolve(skb, false))
		return;
	conn->ifindex = pkt->conn.ifindex;
	conn->mtu = pkt->conn.mtu;
	mac_copy(conn->mac, pkt->conn.mac);
	/* One packet a tick uses the neighbour table, so that the kernel confirms the MAC. */
	pkt->probe_neighbour = new_tick && !is_link_local(&conn->out.daddr);
}

WEFT_INLINE bool conn_is_over(const struct node_state *node, const struct packet *pkt,
			      const struct conn_value *conn, const struct conn_value *reverse)
{
	return (is_syn(&pkt->head) && conn->phase >= PHASE_CLOSING) ||
	       conn_is_expired(node, pkt->head.key.proto, conn, reverse, pkt->tick);
}

/*
 * A closed connection is kept in case its last ACK is lost, and the FIN is sent again. That cannot
 * happen once the ACK enters the pod that awaits it, unless the pod is a gateway and passes it on.
 * Removing the entries now, while they are in the CPU's cache, costs far less than the sweep would.
 */
WEFT_INLINE bool conn_ends_here(const struct packet *pkt, const struct conn_value *conn,
				const struct conn_value *reverse)
{
	return tcp_was_last_ack(conn, reverse) && conn_enters_pod(conn) &&
	       endpoint_find(&pkt->conn.out.daddr);
}

SUBPROG weft_update_remove(void)
{
	struct packet *pkt = packet_state();

	if (pkt)
		weft_conn_remove(&pkt->head.key, REMOVE_ALWAYS);
	return OUTCOME_ABSENT;
}

WEFT_INLINE int update_check_tunnel(const struct packet *pkt, const struct conn_value *conn)
{
	if (pkt->head.key.scope != SCOPE_TUNNEL)
		return 0;
	if (came_by_egress_hop(pkt) || takes_egress_gateway(conn))
		return weft_egress_check_hop(conn);
	if (conn->generation == pkt->generation && conn_has_tunnel_peer(conn, pkt->outer_source))
		return 0;
	return tunnel_source_fits(pkt) ? 0 : DROP_TUNNEL_SOURCE_MISMATCH;
}

/* Fills pkt->conn. OUTCOME_ABSENT means that there is no connection, so one must be created. */
SUBPROG weft_conn_update(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct conn_value *conn, *reverse;
	struct conn_key reverse_key;
	bool revalidated;
	int why;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	why = migrate_flow(&pkt->head.key);
	if (why)
		return why;
	conn = bpf_map_lookup_elem(&weft_conns, &pkt->head.key);
	if (!conn)
		return OUTCOME_ABSENT;
	why = update_check_tunnel(pkt, conn);
	if (why)
		return why == OUTCOME_ABSENT ? weft_update_remove() : why;
	reverse = conn_find_reverse(&reverse_key, &pkt->head.key, conn);
	if (!reverse && conn->flags & CONN_REPLY && conn_is_being_created(conn, pkt->tick))
		return OUTCOME_ABSENT;
	if (!reverse || conn_is_over(node, pkt, conn, reverse))
		return weft_update_remove();

	revalidated = conn->generation != pkt->generation || is_syn_or_init(&pkt->head);
	if (revalidated) {
		conn_copy_forwarding(&pkt->conn, conn);
		why = weft_update_revalidate(skb);
		if (why)
			return why == OUTCOME_ABSENT ? weft_update_remove() : why;
	}

	update_next_hop(skb, pkt, conn, revalidated);
	conn_add_packet(conn, frame_size(skb, &pkt->head));
	if (conn->flags & CONN_REPLY) {
		why = update_entries(skb, node, pkt, &reverse_key, reverse, conn, true);
	} else {
		why = update_entries(skb, node, pkt, &pkt->head.key, conn, reverse, false);
		if (server_enters_time_wait(&pkt->head.key, conn, reverse))
			weft_update_time_wait(skb, &reverse_key);
	}
	if (conn_ends_here(pkt, conn, reverse)) {
		weft_ended_note(&pkt->head.key);
		weft_ended_note(&reverse_key);
		weft_update_remove();
	}
	return why;
}
