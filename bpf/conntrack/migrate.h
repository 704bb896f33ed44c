/*
 * Draining the connection table that this one replaced, after an upgrade or a change of size. A
 * flow moves when its next packet comes, or when the agent's sweep gets to it. Without an old
 * table, the verifier removes all of this from the programs.
 */
#pragma once

#include "bpf/conntrack/evict.h"

/* The loader sets this to the format of the old table's entries. */
const volatile __u32 weft_old_format;

/* Slot 0 refers to the old table until the agent has seen it empty. */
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
	__builtin_memcpy(&conn->orig, (const void *)old + CONN_V1_SAME_SIZE,
			 CONN_V1_SIZE - CONN_V1_SAME_SIZE);
	conn->flags = (conn->flags & CONN_V1_FLAGS) | CONN_KEEPS_SOURCE;
	conn->awaited = AWAITED_SEQ;
}

/* Works out the owner and the state, which format 1 did not record. */
SUBPROG weft_migrate_format_1(const struct conn_key *key, struct conn_value *orig)
{
	const struct conn_usage *usage = usage_get();
	struct ip_addr source;

	if (weft_old_format != 1 || !usage || !key || !orig)
		return 0;
	source = key->tuple.saddr;
	owner_of(&orig->owner, key, orig, route_find(&source).kind);
	barrier(); /* or clang would drop bounds on the owner that Linux 6.1 cannot work out */
	if (key->proto == IPPROTO_TCP && tcp_is_established(orig->phase))
		orig->state = STATE_CONNECTED | STATE_ESTABLISHED;
	else if (key->proto != IPPROTO_TCP && orig->phase == PHASE_OPEN)
		orig->state = quota_stream_state(usage, &orig->owner, key->proto);
	return 0;
}

/*
 * Inserts the reply entry and then the original one, as for a new flow, and only then deletes the
 * old pair. If several CPUs do this for one flow at once, the one that inserts the original wins.
 */
WEFT_INLINE int migrate_pair(void *table, const struct conn_key *key, const struct conn_value *orig,
			     const struct conn_key *reply_key, const struct conn_value *reply)
{
	struct conn_owner owner;
	struct conn_value conn;
	__u8 state;
	int error;

	conn_from_old(&conn, orig);
	weft_migrate_format_1(key, &conn);
	owner = conn.owner;
	state = conn.state;

	conn_from_old(&conn, reply);
	conn.owner = owner;
	conn.state = state;
	error = bpf_map_update_elem(&weft_conns, reply_key, &conn, BPF_NOEXIST);
	if (error && error != -EEXIST)
		return DROP_CT_MAP_INSERTION_FAILED;

	conn_from_old(&conn, orig);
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
SUBPROG weft_migrate(const struct conn_key *wanted)
{
	const struct conn_value *conn, *reverse;
	struct conn_key key, reverse_key;
	void *table = old_table();

	if (!table || !wanted)
		return 0;
	key = *wanted;
	conn = bpf_map_lookup_elem(table, &key);
	if (!conn)
		return 0;
	conn_reverse_key(&reverse_key, &key, conn);
	reverse = bpf_map_lookup_elem(table, &reverse_key);
	if (!conn_is_reverse(reverse, &key, conn)) {
		if (!conn_is_recent(conn, tick_now()))
			bpf_map_delete_elem(table, &key);
		return 0;
	}
	if (conn->flags & CONN_REPLY)
		return migrate_pair(table, &reverse_key, reverse, &key, conn);
	return migrate_pair(table, &key, conn, &reverse_key, reverse);
}

/* The same, making room for it if the new table is the smaller. */
WEFT_INLINE int migrate_flow(const struct conn_key *key)
{
	if (!old_table_has(key))
		return 0;
	weft_make_room(SENDER_HOST, false);
	if (!weft_migrate(key))
		return 0;
	weft_make_room(SENDER_HOST, true);
	return weft_migrate(key);
}
