/*
 * The health of TCP connections: counting retransmissions and zero windows, and reporting them.
 *
 * The fast path takes only a segment that follows its predecessor and has an open window, so all
 * counting happens on the slow path, under the lock that guards the connection's state.
 */
#pragma once

#include "bpf/base/report.h"
#include "bpf/conntrack/queue.h"
#include "bpf/conntrack/tcp.h"

/* No client waits this long for its first SYN to be answered without sending another. */
#define FIRST_SYN_WAIT_TICKS 4

WEFT_INLINE bool health_is_uneventful(const struct conn_value *conn, const struct headers *head)
{
	return bpf_ntohl(head->tcp_seq) == conn->next_seq && head->tcp_window;
}

/*
 * Linux sends keep-alives and window probes with no data. Other systems send one byte: the last
 * that was acknowledged, or the first that the closed window has no room for.
 */
WEFT_INLINE bool health_is_probe(const struct headers *head, const struct conn_value *reverse)
{
	__u32 end = tcp_end(head);

	return end - bpf_ntohl(head->tcp_seq) == 1 && !has_syn_fin_or_rst(head) &&
	       (end == reverse->ack || reverse->sent & SENT_ZERO_WINDOW);
}

/*
 * Counts the segments in the `behind` sequence numbers with which the packet begins. Nothing is
 * lost between a local sender and Weft, so what fills a gap of such a sender was only overtaken on
 * another CPU. From a remote sender, it replaces a segment that the network lost.
 */
WEFT_INLINE void health_count_retransmits(const struct headers *head, struct tcp_health *health,
					  __u32 behind, __u32 gso_size)
{
	__u32 data = tcp_data_end(head) - bpf_ntohl(head->tcp_seq);
	__u32 repeated = min_branchless(behind, data ?: 1);
	__u32 late = min_branchless(repeated, health->skipped);
	__u32 segments;

	health->skipped -= late;
	if (head->key.scope != SCOPE_UPLINK && head->key.scope != SCOPE_TUNNEL)
		repeated -= late;
	if (!repeated)
		return;
	segments = gso_size ? (repeated - 1) / gso_size + 1 : 1;
	health->total.retransmits += segments;
	health->unreported.retransmits += segments;
}

/*
 * A gap may come from a forged segment, after which all real ones would look like retransmissions.
 * So the highest sequence number is kept past the tick only if no gap is left below it.
 */
WEFT_INLINE void health_note_sequence(const struct packet *pkt, struct conn_value *conn,
				      const struct conn_value *reverse, __u32 gso_size)
{
	const struct headers *head = &pkt->head;
	struct tcp_health *health = &conn->health;
	__u32 highest = conn->next_seq + health->lag;
	__s32 behind = highest - bpf_ntohl(head->tcp_seq);
	__s32 lag = highest - tcp_end(head);
	bool doubted = health->skipped && conn->seen_tick != pkt->tick;

	if (behind + TCP_FLIGHT_MAX > 2 * TCP_FLIGHT_MAX || (head->tcp_flags & TCP_SYN && lag)) {
		health->lag = 0;
		health->skipped = !!(conn->state & STATE_CONNECTED);
		return;
	}
	if (behind > 0 && tcp_wants_ack(head) && !health_is_probe(head, reverse))
		health_count_retransmits(head, health, behind, gso_size);
	if (doubted)
		health->skipped = 0;
	if (behind < 0)
		health->skipped -= behind;
	health->lag = lag > 0 && !doubted ? lag : 0;
}

/* Call it before tcp_note(). Returns whether the direction's next packet must be seen too. */
WEFT_INLINE bool health_note(const struct packet *pkt, struct conn_value *conn,
			     const struct conn_value *reverse, __u32 gso_size)
{
	if (conn->sent & SENT_SEQ)
		health_note_sequence(pkt, conn, reverse, gso_size);
	if (pkt->head.tcp_window || !(conn->state & STATE_CONNECTED)) {
		conn->sent &= ~SENT_ZERO_WINDOW;
		return conn->health.lag;
	}
	if (!(conn->sent & SENT_ZERO_WINDOW)) {
		conn->health.total.zero_windows++;
		conn->health.unreported.zero_windows++;
	}
	conn->sent |= SENT_ZERO_WINDOW;
	return true;
}

/* A client at most doubles its wait after each SYN, so a longer silence means that it gave up. */
WEFT_INLINE bool health_client_gave_up(const struct conn_value *orig, __u32 now)
{
	__s32 tried = orig->seen_tick - (__u32)(orig->orig.start_ns >> TICK_SHIFT);

	return orig->phase == PHASE_OPENING && orig->sent & SENT_SYN &&
	       (__s32)(now - orig->seen_tick) > 2 * tried + FIRST_SYN_WAIT_TICKS;
}

WEFT_INLINE enum tcp_failure health_failure(const struct conn_value *orig,
					    const struct conn_value *reply, enum event_end end)
{
	if (end == END_RESET && orig->state & STATE_CONNECTED)
		return orig->sent & SENT_RST ? FAILURE_CLIENT_RESET : FAILURE_SERVER_RESET;
	if (!(orig->sent & SENT_SYN))
		return FAILURE_NONE;
	if (end == END_UNANSWERED)
		return FAILURE_UNANSWERED;
	return end == END_RESET && reply->sent & SENT_RST ? FAILURE_REFUSED : FAILURE_NONE;
}

WEFT_INLINE void health_describe(struct health_event *event, const struct conn_value *orig,
				 const struct conn_value *reply, enum tcp_failure failure)
{
	event->total[0] = orig->health.total;
	event->total[1] = reply->health.total;
	event->unreported[0] = orig->health.unreported;
	event->unreported[1] = reply->health.unreported;
	event->failure = failure;
	event->connect_reported = reply->reply.connect_reported;
}

/*
 * Sends EVENT_UPDATE. If the ring is full, the counts stay unreported for a later event. The lock
 * keeps two CPUs from reporting the same ones.
 */
SUBPROG weft_report_update(const struct conn_key *key, struct conn_value *orig,
			   struct conn_value *reply)
{
	const struct node_state *node = node_get();
	struct health_event *event;
	struct conn_queue *queue;
	bool gave_up;

	if (!key || !orig || !reply || !node || !(node->flags & NODE_REPORT_FLOWS) ||
	    !(queue = queue_get(orig->owner.sender)))
		return 0;
	event = bpf_ringbuf_reserve(&weft_events, sizeof(*event), 0);
	if (!event) {
		report_lost();
		return 0;
	}
	event_describe_conn(&event->flow, EVENT_UPDATE, key, orig, reply);
	event->flow.time_ns = bpf_ktime_get_ns();
	gave_up = health_client_gave_up(orig, tick_now());

	bpf_spin_lock(&queue->lock);
	health_describe(event, orig, reply, gave_up ? FAILURE_UNANSWERED : FAILURE_NONE);
	orig->health.unreported = (struct tcp_counts){};
	reply->health.unreported = (struct tcp_counts){};
	reply->reply.connect_reported |= gave_up || event->flow.handshake_us;
	bpf_spin_unlock(&queue->lock);
	bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
	return 0;
}

/*
 * Whether the sweep should report a connection. Otherwise a packet does, once a period, but one
 * that has fallen silent may send no more.
 */
WEFT_INLINE bool health_is_overdue(const struct node_state *node, const struct conn_value *orig,
				   const struct conn_value *reply, __u32 now)
{
	__u32 age = now - (__u32)(orig->orig.start_ns >> TICK_SHIFT);

	if (orig->phase == PHASE_OPENING)
		return !reply->reply.connect_reported && health_client_gave_up(orig, now);
	return (__s32)age >= (__s32)node->report_ticks &&
	       (conn_has_unreported(orig) || conn_has_unreported(reply));
}
