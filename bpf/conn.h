/*
 * A connection is two entries, each of which gives the other's key. The reply is inserted first
 * and deleted last, and whoever deletes the forward entry reports the end. Nothing here uses the
 * packet's state, because the sweep calls it too.
 */
#pragma once

#include "report.h"

/* A reply entry this young may be waiting for its forward entry. */
#define ORPHAN_GRACE_TICKS 2

enum retire {
	RETIRE_EXPIRED,
	RETIRE_CLOSED, /* or expired */
	RETIRE_ALWAYS,
};

/* Also sets *twin_key. NULL if the other entry is gone, or is now another connection's. */
WEFT_INLINE struct conn_value *conn_twin(struct conn_key *twin_key, const struct conn_key *key,
					 const struct conn_value *conn)
{
	const struct tuple *in = &key->tuple;
	struct conn_value *twin;

	conn_twin_key(twin_key, key, conn);
	twin = bpf_map_lookup_elem(&weft_conns, twin_key);
	if (!twin || !((twin->flags ^ conn->flags) & CONN_REPLY) || twin->out.sport != in->dport ||
	    twin->out.dport != in->sport || !addr_equal(&twin->out.saddr, &in->daddr) ||
	    !addr_equal(&twin->out.daddr, &in->saddr))
		return NULL;
	return twin;
}

WEFT_INLINE __u32 conn_last_tick(const struct conn_value *conn, const struct conn_value *twin)
{
	return (__s32)(conn->seen_tick - twin->seen_tick) > 0 ? conn->seen_tick : twin->seen_tick;
}

WEFT_INLINE bool conn_is_expired(const struct node_state *node, __u8 proto, __u8 phase,
				 __u32 last_tick, __u32 now)
{
	__u64 timeout = conn_timeout(proto == IPPROTO_TCP, phase);

	barrier_var(timeout);
	return timeout >= TIMEOUT_COUNT ||
	       (__s32)(now - last_tick) > (__s32)node->timeout_ticks[timeout];
}

/* True if the entry alone says all that this packet needs. */
WEFT_INLINE bool conn_is_current(const struct conn_value *conn, const struct headers *head,
				 __u32 tick, __u32 generation)
{
	if (conn->seen_tick != tick || conn->generation != generation || moves_tcp_state(head))
		return false;
	if (conn->flags & CONN_REPLY)
		return conn->phase != PHASE_OPENING;
	return conn->phase != PHASE_ANSWERED || head->key.proto != IPPROTO_TCP;
}

WEFT_INLINE bool conn_knows_sender(const struct conn_value *conn, __be32 outer_source)
{
	return conn->via != VIA_TUNNEL && outer_source && conn->peer == outer_source;
}

WEFT_INLINE void conn_count(struct conn_value *conn, const struct headers *head, __u32 bytes)
{
	__sync_fetch_and_add(&conn->packets, 1);
	__sync_fetch_and_add(&conn->bytes, bytes);
}

WEFT_INLINE void conn_copy_way(struct conn_value *to, const struct conn_value *from)
{
	__builtin_memcpy(to, from, offsetof(struct conn_value, packets));
}

/* Races can leave a quota's count slightly off. The agent's sweep sets it right. */
WEFT_INLINE void quota_release(__u32 account)
{
	__s32 *used = bpf_map_lookup_elem(&weft_quotas, &account);

	if (used)
		__sync_fetch_and_add(used, -1);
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

struct conn_pair {
	const struct conn_key *key;
	const struct conn_value *forward;
	const struct conn_key *reply_key;
	const struct conn_value *reply;
};

WEFT_INLINE void conn_remove(const struct node_state *node, const struct conn_pair *pair,
			     bool expired)
{
	__u32 account = quota_account(pair->key, pair->forward->flags);
	bool unanswered = pair->forward->phase == PHASE_OPENING;
	bool tentative = pair->forward->flags & CONN_TENTATIVE;
	struct flow_event *event = NULL;
	bool won;

	/* Described first, because a deleted entry's memory is reused at once. */
	if (node->flags & NODE_REPORT_FLOWS) {
		event = bpf_ringbuf_reserve(&weft_events, sizeof(*event), 0);
		if (!event)
			report_lost();
	}
	if (event) {
		event_describe_conn(event, EVENT_END, pair->key, pair->forward, pair->reply);
		event->reason = conn_end_reason(pair->forward, pair->reply, expired);
		event->time_ns = pair->reply->reply.last_ns;
	}

	won = !bpf_map_delete_elem(&weft_conns, pair->key);
	if (won) {
		bpf_map_delete_elem(&weft_conns, pair->reply_key);
		if (unanswered)
			quota_release(account);
		if (tentative)
			quota_release(account | ACCOUNT_TENTATIVE);
	}
	if (!event)
		return;
	if (won)
		bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
	else
		bpf_ringbuf_discard(event, BPF_RB_NO_WAKEUP);
}

/* Ends the connection that has this key in either direction. Returns whether the key is free. */
static __noinline int conn_retire(const struct conn_key *key, enum retire when)
{
	const struct conn_value *conn = bpf_map_lookup_elem(&weft_conns, key);
	const struct node_state *node = node_get();
	const struct conn_value *twin;
	__u32 now = tick_now();
	struct conn_key twin_key;
	bool expired;

	if (!conn || !node)
		return true;
	twin = conn_twin(&twin_key, key, conn);
	if (!twin) {
		if (when != RETIRE_ALWAYS && (__s32)(now - conn->seen_tick) < ORPHAN_GRACE_TICKS)
			return false;
		bpf_map_delete_elem(&weft_conns, key);
		return true;
	}

	expired = conn_is_expired(node, key->proto, conn->phase, conn_last_tick(conn, twin), now);
	if (!expired && when != RETIRE_ALWAYS &&
	    (when != RETIRE_CLOSED || conn->phase != PHASE_CLOSED))
		return false;
	if (conn->flags & CONN_REPLY)
		conn_remove(node, &(struct conn_pair){ &twin_key, twin, key, conn }, expired);
	else
		conn_remove(node, &(struct conn_pair){ key, conn, &twin_key, twin }, expired);
	return true;
}
