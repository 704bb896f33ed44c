/*
 * Draining the connection table that this one replaced, after an upgrade or a change of size. A
 * flow moves when its next packet comes, or when the agent's sweep gets to it. Without an old
 * table, the verifier removes all of this from the programs.
 */
#pragma once

#include "bpf/conntrack/evict.h"

/* The loader sets this to the format of the old table's entries. */
const volatile __u32 weft_old_format;

/* Holds the old table until the agent has seen it empty. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(
		values, struct {
			__uint(type, BPF_MAP_TYPE_HASH);
			__uint(max_entries, 1);
			__uint(key_size, sizeof(struct conn_key));
			__uint(value_size, sizeof(struct conn_value));
		});
} weft_old_conns SEC(".maps");

WEFT_INLINE void *old_table(void)
{
	__u32 zero = 0;

	return weft_old_format ? bpf_map_lookup_elem(&weft_old_conns, &zero) : NULL;
}

WEFT_INLINE bool old_table_has(const struct conn_key *key)
{
	void *table = old_table();

	return table && bpf_map_lookup_elem(table, key);
}

/* Format 1 has no sequence numbers. Each direction's are learned from its next packet. */
WEFT_INLINE void conn_from_old(struct conn_value *conn, const struct conn_value *old)
{
	if (weft_old_format != 1) {
		*conn = *old;
		return;
	}
	__builtin_memset(conn, 0, sizeof(*conn));
	__builtin_memcpy(conn, old, CONN_V1_SAME_SIZE);
	__builtin_memcpy(&conn->forward, (const void *)old + CONN_V1_SAME_SIZE,
			 CONN_V1_SIZE - CONN_V1_SAME_SIZE);
	conn->flags = (conn->flags & CONN_V1_FLAGS) | CONN_KEEPS_SOURCE;
	conn->awaited = AWAITED_NUMBERS;
}

/* Works out what format 1 did not record. */
STAGE weft_adopt_place(const struct conn_key *key, struct conn_value *forward)
{
	const struct conn_usage *usage = usage_get();
	struct ip_addr source;

	if (weft_old_format != 1 || !usage || !key || !forward)
		return 0;
	source = key->tuple.saddr;
	owner_of(&forward->owner, key, forward, route_find(&source).kind);
	barrier(); /* or clang would drop bounds on the owner that Linux 6.1 cannot work out */
	if (key->proto == IPPROTO_TCP && tcp_is_established(forward->phase))
		forward->state = STATE_CONNECTED | STATE_ESTABLISHED;
	else if (key->proto != IPPROTO_TCP && forward->phase == PHASE_OPEN)
		forward->state = usage_stream_state(usage, &forward->owner, key->proto);
	return 0;
}

/*
 * Inserts the reply entry and then the forward one, as a new flow does, and only then deletes the
 * old pair. Several CPUs may do this for one flow at once: whoever inserts the forward entry wins.
 */
WEFT_INLINE int adopt_pair(void *table, const struct conn_key *key,
			   const struct conn_value *forward, const struct conn_key *reply_key,
			   const struct conn_value *reply)
{
	struct conn_owner owner;
	struct conn_value conn;
	__u8 state;
	int error;

	conn_from_old(&conn, forward);
	weft_adopt_place(key, &conn);
	owner = conn.owner;
	state = conn.state;

	conn_from_old(&conn, reply);
	conn.owner = owner;
	conn.state = state;
	error = bpf_map_update_elem(&weft_conns, reply_key, &conn, BPF_NOEXIST);
	if (error && error != -EEXIST)
		return DROP_CT_MAP_INSERTION_FAILED;

	conn_from_old(&conn, forward);
	conn.owner = owner;
	conn.state = state;
	weft_queue_push(key, &conn);
	error = bpf_map_update_elem(&weft_conns, key, &conn, BPF_NOEXIST);
	if (error && error != -EEXIST)
		return DROP_CT_MAP_INSERTION_FAILED;
	if (!error)
		weft_usage_add(&owner, state, 1);
	bpf_map_delete_elem(table, key);
	bpf_map_delete_elem(table, reply_key);
	return 0;
}

/* Moves the flow that has this key in either direction, if the old table has one. */
STAGE weft_adopt(const struct conn_key *wanted)
{
	const struct conn_value *conn, *twin;
	struct conn_key key, twin_key;
	void *table = old_table();

	if (!table || !wanted)
		return 0;
	key = *wanted;
	conn = bpf_map_lookup_elem(table, &key);
	if (!conn)
		return 0;
	conn_twin_key(&twin_key, &key, conn);
	twin = bpf_map_lookup_elem(table, &twin_key);
	if (!conn_is_twin(twin, &key, conn)) {
		if (!conn_is_young(conn, tick_now()))
			bpf_map_delete_elem(table, &key);
		return 0;
	}
	if (conn->flags & CONN_REPLY)
		return adopt_pair(table, &twin_key, twin, &key, conn);
	return adopt_pair(table, &key, conn, &twin_key, twin);
}

/* The same, making room for it if the new table is the smaller. */
WEFT_INLINE int migrate_flow(const struct conn_key *key)
{
	if (!old_table_has(key))
		return 0;
	weft_make_room(SENDER_HOST, false);
	if (!weft_adopt(key))
		return 0;
	weft_make_room(SENDER_HOST, true);
	return weft_adopt(key);
}
