/*
 * Connection entries: finding the other direction's, expiry, and removal.
 *
 * A connection is two entries, each of which gives the other's key. The reply entry is inserted
 * first and deleted last, and the CPU that deletes the original entry reports the end. Nothing here
 * uses the packet's state, because the sweep calls it too.
 */
#pragma once

#include "bpf/conntrack/health.h"
#include "bpf/conntrack/quota.h"

/* An entry used this recently is in active use, or is still waiting for its reverse entry. */
#define RECENT_TICKS 2

/* The condition on which weft_conn_remove() removes a flow. An expired flow is always removed. */
enum removal {
	REMOVE_IF_EXPIRED,
	REMOVE_IF_CLOSED,
	REMOVE_IF_EVICTABLE,
	REMOVE_IF_EVICTABLE_OR_BUSY, /* also a busy datagram flow that is not established */
	REMOVE_IF_POD_GONE, /* the pod that this entry leads to, or is forwarded from, has gone */
	REMOVE_ALWAYS,
};

/* Whether `reverse`, which may be NULL, is the other direction of the entry `conn` at `key`. */
WEFT_INLINE bool conn_is_reverse(const struct conn_value *reverse, const struct conn_key *key,
				 const struct conn_value *conn)
{
	const struct tuple *in = &key->tuple;

	return reverse && (reverse->flags ^ conn->flags) & CONN_REPLY &&
	       reverse->out.sport == in->dport && reverse->out.dport == in->sport &&
	       addr_equal(&reverse->out.saddr, &in->daddr) &&
	       addr_equal(&reverse->out.daddr, &in->saddr);
}

/* Also sets *reverse_key. NULL if the other entry is gone, or is now another connection's. */
WEFT_INLINE struct conn_value *conn_find_reverse(struct conn_key *reverse_key,
						 const struct conn_key *key,
						 const struct conn_value *conn)
{
	struct conn_value *reverse;

	conn_reverse_key(reverse_key, key, conn);
	reverse = bpf_map_lookup_elem(&weft_conns, reverse_key);
	return conn_is_reverse(reverse, key, conn) ? reverse : NULL;
}

/* Whether `other` is the key of the other direction of the entry `conn` at `key`. */
WEFT_INLINE bool conn_has_reverse_key(const struct conn_value *conn, const struct conn_key *key,
				      const struct conn_key *other)
{
	struct conn_key reverse_key;

	conn_reverse_key(&reverse_key, key, conn);
	return reverse_key.scope == other->scope && tuple_equal(&reverse_key.tuple, &other->tuple);
}

WEFT_INLINE bool conn_is_recent(const struct conn_value *conn, __u32 now)
{
	return (__s32)(now - conn->seen_tick) < RECENT_TICKS;
}

/* For an entry without a reverse entry: whether another CPU may be about to insert that. */
WEFT_INLINE bool conn_is_being_created(const struct conn_value *conn, __u32 now)
{
	return conn->phase <= PHASE_ANSWERED && !(conn->state & STATE_DYING) &&
	       conn_is_recent(conn, now);
}

/* Whether another flow could leave this node with the same tuple. */
WEFT_INLINE bool conn_can_collide(const struct conn_key *key, const struct conn_value *orig)
{
	return orig->flags & CONN_NAT || scope_is_pod(key->scope) || key->scope == SCOPE_HOST;
}

WEFT_INLINE __u32 conn_last_tick(const struct conn_value *conn, const struct conn_value *reverse)
{
	return (__s32)(conn->seen_tick - reverse->seen_tick) > 0 ? conn->seen_tick
								 : reverse->seen_tick;
}

WEFT_INLINE bool conn_is_expired(const struct node_state *node, __u8 proto,
				 const struct conn_value *conn, const struct conn_value *reverse,
				 __u32 now)
{
	__u64 timeout = conn_timeout(proto == IPPROTO_TCP, conn->phase);
	__s32 idle = now - conn_last_tick(conn, reverse);

	if ((conn->awaited | reverse->awaited) & AWAITED_ACK &&
	    idle > (__s32)node->timeout_ticks[TIMEOUT_TCP_UNACKNOWLEDGED])
		return true;
	barrier_var(timeout);
	return timeout >= TIMEOUT_COUNT || idle > (__s32)node->timeout_ticks[timeout] ||
	       conn->state & STATE_DYING;
}

/* Whether nothing lies between this node and the receiver that could lose or reorder packets. */
WEFT_INLINE bool conn_enters_pod(const struct conn_value *conn)
{
	return conn->via == VIA_POD && !(conn->flags & CONN_CAPTURE);
}

/*
 * Whether the packet may take the fast path: the entry has been used in this tick, the tables have
 * not changed since it was validated, and the packet cannot change the connection's state.
 */
WEFT_INLINE bool conn_is_current(const struct conn_value *conn, const struct headers *head,
				 __u32 tick, __u32 generation)
{
	if (conn->seen_tick != tick || conn->generation != generation || conn->awaited ||
	    has_syn_fin_or_rst(head))
		return false;
	if (head->key.proto == IPPROTO_TCP)
		return conn->phase >= PHASE_OPEN &&
		       (conn->phase < PHASE_CLOSED ||
			(conn->phase == PHASE_CLOSED && !conn_enters_pod(conn))) &&
		       health_is_uneventful(conn, head);
	return conn->phase != PHASE_OPENING || !(conn->flags & CONN_REPLY);
}

/* Whether a tunnelled packet comes from the node that the entry expects. */
WEFT_INLINE bool conn_has_tunnel_peer(const struct conn_value *conn, __be32 outer_source)
{
	return conn->via != VIA_TUNNEL && outer_source && conn->peer == outer_source;
}

WEFT_INLINE void conn_add_packet(struct conn_value *conn, __u32 bytes)
{
	__sync_fetch_and_add(&conn->packets, 1);
	__sync_fetch_and_add(&conn->bytes, bytes);
}

/* The fast path's only writes. The sequence numbers are stored for UDP too, but never read. */
WEFT_INLINE void conn_note_packet(struct conn_value *conn, const struct headers *head, __u32 bytes)
{
	conn->next_seq = tcp_data_end(head);
	conn->ack = bpf_ntohl(head->tcp_ack);
	conn_add_packet(conn, bytes);
}

/* Copies the forwarding part of an entry: see struct conn_value. */
WEFT_INLINE void conn_copy_forwarding(struct conn_value *to, const struct conn_value *from)
{
	__builtin_memcpy(to, from, offsetof(struct conn_value, packets));
}

WEFT_INLINE enum event_end conn_end_reason(const struct conn_value *orig,
					   const struct conn_value *reply, bool expired)
{
	__u8 sent = orig->sent | reply->sent;

	/* A reset after both FINs is only the answer to a late segment. */
	if (sent & SENT_RST && !(orig->sent & reply->sent & SENT_FIN))
		return END_RESET;
	if (sent & SENT_FIN)
		return END_FIN;
	if (!expired)
		return END_REPLACED;
	return orig->phase == PHASE_OPENING ? END_UNANSWERED : END_IDLE;
}

/* Deletes the original entry, and reports the end. False if another CPU got there first. */
WEFT_INLINE bool conn_delete(const struct node_state *node, const struct conn_key *key,
			     const struct conn_value *orig, const struct conn_value *reply,
			     bool expired)
{
	struct health_event *event = NULL;
	enum event_end end;

	if (node->flags & NODE_REPORT_FLOWS) {
		event = bpf_ringbuf_reserve(&weft_events, sizeof(*event), 0);
		if (!event)
			report_lost();
	}
	if (!event)
		return !(int)bpf_map_delete_elem(&weft_conns, key);

	/* Fill the event first, because a deleted entry's memory is reused at once. */
	end = conn_end_reason(orig, reply, expired);
	event_describe_conn(&event->flow, EVENT_END, key, orig, reply);
	event->flow.reason = end;
	event->flow.time_ns = reply->reply.last_ns;
	health_describe(event, orig, reply, health_failure(orig, reply, end));
	if ((int)bpf_map_delete_elem(&weft_conns, key)) {
		bpf_ringbuf_discard(event, BPF_RB_NO_WAKEUP);
		return false;
	}
	bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
	return true;
}

/*
 * Counts an eviction, and reserves the tuple of a handshake that the server may still hold, until
 * the host has answered its next SYN-ACK with a reset. A server that has retransmitted is not using
 * SYN cookies, so its tuple stays reserved for one SYN-ACK more, in case that reset is lost. A
 * longer reservation would let a flood reserve most source ports.
 */
SUBPROG weft_count_eviction(const struct conn_key *key, const struct conn_key *reply_key,
			    const struct conn_value *reply)
{
	struct reservation reservation = { .kind = RESERVED_HALF_OPEN };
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
	if (reply->phase != PHASE_ANSWERED || !(reply->flags & CONN_NAT))
		return 0;
	reservation.expires_tick =
		(reply->reply.last_ns + half_open_ns(reply) * (reply->packets > 1 ? 3 : 1)) >>
		TICK_SHIFT;
	reservation.origin = reservation_origin(key);
	if (reservation.expires_tick > tick_now())
		weft_reservation_write(reply_key, &reservation);
	return 0;
}

/*
 * Stops the flow's state from changing, and sets *state to what it was. Refuses an eviction if the
 * flow has become established in the meantime.
 */
WEFT_INLINE bool conn_mark_dying(struct conn_value *orig, struct conn_value *reply, bool evicting,
				 __u8 *state)
{
	struct conn_queue *queue = queue_get(orig->owner.sender);
	bool allowed;

	if (!queue)
		return false;
	bpf_spin_lock(&queue->lock);
	*state = orig->state;
	allowed = !evicting || !(*state & STATE_ESTABLISHED);
	if (allowed) {
		orig->state |= STATE_DYING;
		reply->state |= STATE_DYING;
	}
	bpf_spin_unlock(&queue->lock);
	return allowed;
}

WEFT_INLINE bool conn_remove_pair(const struct node_state *node, const struct conn_key *key,
				  struct conn_value *orig, const struct conn_key *reply_key,
				  struct conn_value *reply, enum removal why)
{
	struct conn_owner owner = orig->owner;
	__u8 state;

	if (!conn_mark_dying(orig, reply, why == REMOVE_IF_EVICTABLE, &state))
		return false;
	if (why == REMOVE_IF_EVICTABLE)
		weft_count_eviction(key, reply_key, reply);
	if (conn_delete(node, key, orig, reply, why <= REMOVE_IF_EVICTABLE)) {
		bpf_map_delete_elem(&weft_conns, reply_key);
		weft_usage_add(&owner, state, -1);
	}
	return true;
}

WEFT_INLINE bool conn_may_remove(const struct conn_value *conn, const struct conn_value *reverse,
				 enum removal when, __u32 now)
{
	const struct endpoint_value *pod;

	switch (when) {
	case REMOVE_IF_CLOSED:
		return conn->phase == PHASE_CLOSED;
	case REMOVE_IF_EVICTABLE:
		/* A datagram stream over its quota is evictable, but spared while busy. */
		return conn->phase != PHASE_OPEN ||
		       (!conn_is_recent(conn, now) && !conn_is_recent(reverse, now));
	case REMOVE_IF_POD_GONE:
		pod = endpoint_find(&conn->out.daddr);
		if (conn->via != VIA_POD)
			return conn->forwarded_from;
		return !pod || pod->ifindex != conn->ifindex;
	default:
		return when != REMOVE_IF_EXPIRED;
	}
}

/*
 * Removes the connection that has this key in either direction, if the enum removal `when` allows
 * it. Returns whether the key is now free.
 */
SUBPROG weft_conn_remove(const struct conn_key *wanted, __u32 when)
{
	const struct node_state *node = node_get();
	struct conn_value *conn, *reverse;
	struct conn_key key, reverse_key;
	__u32 now = tick_now();

	if (!wanted || !node)
		return true;
	key = *wanted;
	conn = bpf_map_lookup_elem(&weft_conns, &key);
	if (!conn)
		return true;
	reverse = conn_find_reverse(&reverse_key, &key, conn);
	if (!reverse) {
		if (when != REMOVE_ALWAYS && conn_is_recent(conn, now))
			return false;
		bpf_map_delete_elem(&weft_conns, &key);
		return true;
	}

	if (conn_is_expired(node, key.proto, conn, reverse, now))
		when = REMOVE_IF_EXPIRED;
	else if (!conn_may_remove(conn, reverse, when, now))
		return false;
	else if (when == REMOVE_IF_EVICTABLE_OR_BUSY)
		when = REMOVE_IF_EVICTABLE;
	if (conn->flags & CONN_REPLY)
		return conn_remove_pair(node, &reverse_key, reverse, &key, conn, when);
	return conn_remove_pair(node, &key, conn, &reverse_key, reverse, when);
}
