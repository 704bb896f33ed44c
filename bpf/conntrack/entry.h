/*
 * A connection is two entries, each of which gives the other's key. The reply is inserted first
 * and deleted last, and whoever deletes the forward entry reports the end. Nothing here uses the
 * packet's state, because the sweep calls it too.
 */
#pragma once

#include "bpf/base/report.h"
#include "bpf/conntrack/queue.h"
#include "bpf/conntrack/quota.h"
#include "bpf/conntrack/tcp.h"

/* An entry this young may be waiting for its twin, or belongs to a stream that is in use. */
#define YOUNG_TICKS 2

/* Which flows a caller wants ended. An expired one ends in every case. */
enum retire {
	RETIRE_EXPIRED,
	RETIRE_CLOSED,
	RETIRE_EVICTABLE,
	RETIRE_EVICTABLE_IN_USE, /* even a stream that is not established, but is busy */
	RETIRE_ABANDONED, /* the pod that this entry leads to, or is forwarded from, has gone */
	RETIRE_ALWAYS,
};

WEFT_INLINE bool conn_is_twin(const struct conn_value *twin, const struct conn_key *key,
			      const struct conn_value *conn)
{
	const struct tuple *in = &key->tuple;

	return twin && (twin->flags ^ conn->flags) & CONN_REPLY && twin->out.sport == in->dport &&
	       twin->out.dport == in->sport && addr_equal(&twin->out.saddr, &in->daddr) &&
	       addr_equal(&twin->out.daddr, &in->saddr);
}

/* Also sets *twin_key. NULL if the other entry is gone, or is now another connection's. */
WEFT_INLINE struct conn_value *conn_twin(struct conn_key *twin_key, const struct conn_key *key,
					 const struct conn_value *conn)
{
	struct conn_value *twin;

	conn_twin_key(twin_key, key, conn);
	twin = bpf_map_lookup_elem(&weft_conns, twin_key);
	return conn_is_twin(twin, key, conn) ? twin : NULL;
}

/* Whether the twin of the entry at `key` belongs at `other`. */
WEFT_INLINE bool conn_leads_to(const struct conn_value *conn, const struct conn_key *key,
			       const struct conn_key *other)
{
	struct conn_key twin_key;

	conn_twin_key(&twin_key, key, conn);
	return twin_key.scope == other->scope && tuple_equal(&twin_key.tuple, &other->tuple);
}

WEFT_INLINE bool conn_is_young(const struct conn_value *conn, __u32 now)
{
	return (__s32)(now - conn->seen_tick) < YOUNG_TICKS;
}

/* Whether an entry that has no twin may be about to get one from another CPU. */
WEFT_INLINE bool conn_is_being_opened(const struct conn_value *conn, __u32 now)
{
	return conn->phase <= PHASE_ANSWERED && !(conn->state & STATE_ENDED) &&
	       conn_is_young(conn, now);
}

/* Whether another flow could leave this node with the same tuple. */
WEFT_INLINE bool conn_can_clash(const struct conn_key *key, const struct conn_value *forward)
{
	return forward->flags & CONN_NAT || scope_is_pod(key->scope) || key->scope == SCOPE_HOST;
}

WEFT_INLINE __u32 conn_last_tick(const struct conn_value *conn, const struct conn_value *twin)
{
	return (__s32)(conn->seen_tick - twin->seen_tick) > 0 ? conn->seen_tick : twin->seen_tick;
}

WEFT_INLINE bool conn_is_expired(const struct node_state *node, __u8 proto,
				 const struct conn_value *conn, const struct conn_value *twin,
				 __u32 now)
{
	__u64 timeout = conn_timeout(proto == IPPROTO_TCP, conn->phase);
	__s32 idle = now - conn_last_tick(conn, twin);

	if ((conn->awaited | twin->awaited) & AWAITED_ACK &&
	    idle > (__s32)node->timeout_ticks[TIMEOUT_TCP_UNACKNOWLEDGED])
		return true;
	barrier_var(timeout);
	return timeout >= TIMEOUT_COUNT || idle > (__s32)node->timeout_ticks[timeout] ||
	       conn->state & STATE_ENDED;
}

/* True if the entry alone says all that this packet needs. */
WEFT_INLINE bool conn_is_current(const struct conn_value *conn, const struct headers *head,
				 __u32 tick, __u32 generation)
{
	if (conn->seen_tick != tick || conn->generation != generation || conn->awaited ||
	    moves_tcp_state(head))
		return false;
	if (head->key.proto == IPPROTO_TCP)
		return conn->phase >= PHASE_OPEN && conn->phase <= PHASE_CLOSED;
	return conn->phase != PHASE_OPENING || !(conn->flags & CONN_REPLY);
}

WEFT_INLINE bool conn_knows_sender(const struct conn_value *conn, __be32 outer_source)
{
	return conn->via != VIA_TUNNEL && outer_source && conn->peer == outer_source;
}

WEFT_INLINE void conn_add_packet(struct conn_value *conn, __u32 bytes)
{
	__sync_fetch_and_add(&conn->packets, 1);
	__sync_fetch_and_add(&conn->bytes, bytes);
}

/* For a packet whose entry is current. Only TCP's numbers are ever read. */
WEFT_INLINE void conn_count(struct conn_value *conn, const struct headers *head, __u32 bytes)
{
	conn->next_seq = tcp_data_end(head);
	conn->ack = bpf_ntohl(head->tcp_ack);
	conn_add_packet(conn, bytes);
}

WEFT_INLINE void conn_copy_way(struct conn_value *to, const struct conn_value *from)
{
	__builtin_memcpy(to, from, offsetof(struct conn_value, packets));
}

WEFT_INLINE enum event_end conn_end_reason(const struct conn_value *forward,
					   const struct conn_value *reply, bool expired)
{
	__u8 sent = forward->sent | reply->sent;

	/* A reset that follows both FINs only answers a straggler. */
	if (sent & SENT_RST && !(forward->sent & reply->sent & SENT_FIN))
		return END_RESET;
	if (sent & SENT_FIN)
		return END_FIN;
	if (!expired)
		return END_REPLACED;
	return forward->phase == PHASE_OPENING ? END_UNANSWERED : END_IDLE;
}

/* Deletes the forward entry, and reports the end. False if another CPU got there first. */
WEFT_INLINE bool conn_delete(const struct node_state *node, const struct conn_key *key,
			     const struct conn_value *forward, const struct conn_value *reply,
			     bool expired)
{
	struct flow_event *event = NULL;

	if (node->flags & NODE_REPORT_FLOWS) {
		event = bpf_ringbuf_reserve(&weft_events, sizeof(*event), 0);
		if (!event)
			report_lost();
	}
	if (!event)
		return !(int)bpf_map_delete_elem(&weft_conns, key);

	/* Described first, because a deleted entry's memory is reused at once. */
	event_describe_conn(event, EVENT_END, key, forward, reply);
	event->reason = conn_end_reason(forward, reply, expired);
	event->time_ns = reply->reply.last_ns;
	if ((int)bpf_map_delete_elem(&weft_conns, key)) {
		bpf_ringbuf_discard(event, BPF_RB_NO_WAKEUP);
		return false;
	}
	bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
	return true;
}

/*
 * Counts an eviction. A server that has resent its SYN-ACK sent no cookie, and may keep the
 * half-open connection for a minute, so its tuple is held.
 */
STAGE weft_note_eviction(const struct conn_key *key, const struct conn_key *reply_key,
			 const struct conn_value *reply)
{
	struct tuple_hold hold = { .kind = HOLD_HALF_OPEN };
	struct counters *counters = counters_get();
	struct conn_usage *usage = usage_get();

	if (!key || !reply_key || !reply || !counters || !usage)
		return 0;
	if (reply->phase == PHASE_CLOSED) {
		counters->evictions[EVICTION_FINISHED]++;
		return 0;
	}
	usage->last_evicted = key->tuple.saddr;
	if (key->proto != IPPROTO_TCP && reply->phase != PHASE_OPENING) {
		counters->evictions[EVICTION_ANSWERED]++;
		return 0;
	}
	counters->evictions[EVICTION_UNANSWERED]++;
	if (reply->phase == PHASE_ANSWERED && reply->flags & CONN_NAT && reply->packets > 1) {
		hold.expires_tick = tick_now() + TIME_WAIT_TICKS;
		hold.origin = hold_origin(key);
		weft_hold_write(reply_key, &hold);
	}
	return 0;
}

/* Stops the flow's state from changing, and gives it. False if an eviction has come too late. */
WEFT_INLINE bool conn_freeze(struct conn_value *forward, struct conn_value *reply, bool evicting,
			     __u8 *state)
{
	struct conn_queue *queue = queue_get(forward->owner.sender);
	bool allowed;

	if (!queue)
		return false;
	bpf_spin_lock(&queue->lock);
	*state = forward->state;
	allowed = !evicting || !(*state & STATE_ESTABLISHED);
	if (allowed) {
		forward->state |= STATE_ENDED;
		reply->state |= STATE_ENDED;
	}
	bpf_spin_unlock(&queue->lock);
	return allowed;
}

WEFT_INLINE bool conn_remove(const struct node_state *node, const struct conn_key *key,
			     struct conn_value *forward, const struct conn_key *reply_key,
			     struct conn_value *reply, enum retire why)
{
	struct conn_owner owner = forward->owner;
	__u8 state;

	if (!conn_freeze(forward, reply, why == RETIRE_EVICTABLE, &state))
		return false;
	if (why == RETIRE_EVICTABLE)
		weft_note_eviction(key, reply_key, reply);
	if (conn_delete(node, key, forward, reply, why <= RETIRE_EVICTABLE)) {
		bpf_map_delete_elem(&weft_conns, reply_key);
		weft_usage_add(&owner, state, -1);
	}
	return true;
}

WEFT_INLINE bool conn_may_end(const struct conn_value *conn, const struct conn_value *twin,
			      enum retire when, __u32 now)
{
	const struct endpoint_value *pod;

	switch (when) {
	case RETIRE_CLOSED:
		return conn->phase == PHASE_CLOSED;
	case RETIRE_EVICTABLE:
		/* A stream that found no room among the established is spared while it is in use.
		 */
		return conn->phase != PHASE_OPEN ||
		       (!conn_is_young(conn, now) && !conn_is_young(twin, now));
	case RETIRE_ABANDONED:
		pod = endpoint_find(&conn->out.daddr);
		if (conn->via != VIA_POD)
			return conn->forwarded_from;
		return !pod || pod->ifindex != conn->ifindex;
	default:
		return when != RETIRE_EXPIRED;
	}
}

/* Ends the connection that has this key in either direction. Returns whether the key is free. */
STAGE weft_retire(const struct conn_key *wanted, __u32 when)
{
	const struct node_state *node = node_get();
	struct conn_value *conn, *twin;
	struct conn_key key, twin_key;
	__u32 now = tick_now();

	if (!wanted || !node)
		return true;
	key = *wanted;
	conn = bpf_map_lookup_elem(&weft_conns, &key);
	if (!conn)
		return true;
	twin = conn_twin(&twin_key, &key, conn);
	if (!twin) {
		if (when != RETIRE_ALWAYS && conn_is_young(conn, now))
			return false;
		bpf_map_delete_elem(&weft_conns, &key);
		return true;
	}

	if (conn_is_expired(node, key.proto, conn, twin, now))
		when = RETIRE_EXPIRED;
	else if (!conn_may_end(conn, twin, when, now))
		return false;
	else if (when == RETIRE_EVICTABLE_IN_USE)
		when = RETIRE_EVICTABLE;
	if (conn->flags & CONN_REPLY)
		return conn_remove(node, &twin_key, twin, &key, conn, when);
	return conn_remove(node, &key, conn, &twin_key, twin, when);
}
