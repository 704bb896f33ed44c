/* Who a flow is charged to, and how much of the connection table each of them may hold. */
#pragma once

#include "bpf/base/maps.h"

/*
 * A client may hold this many established connections for each one that is still free, which is
 * at most 7/8 of the table. A server's share is larger, so that one greedy client does not close
 * it to the others.
 */
#define CLIENT_SHARE 7
#define SERVER_SHARE 31

/*
 * A client that reuses its source ports makes one-off UDP exchanges look like streams. So only this
 * many are protected from eviction, which leaves half of the source ports to any one server.
 */
#define STREAMS_MAX 32768
#define STREAM_SHARE 3

WEFT_INLINE bool is_outside_source(const struct conn_key *key, enum route_kind source_kind)
{
	return key->scope == SCOPE_UPLINK && source_kind == ROUTE_OUTSIDE;
}

WEFT_INLINE __u16 sender_of_pod(__u32 ifindex)
{
	return SENDER_POD + ifindex % (SENDERS - SENDER_POD);
}

/* The source's kind matters only for a flow from an uplink. */
WEFT_INLINE __u16 sender_of(const struct conn_key *key, enum route_kind source_kind)
{
	__u32 hash;

	if (scope_is_pod(key->scope))
		return sender_of_pod(key->scope);
	if (key->scope == SCOPE_HOST)
		return SENDER_HOST;
	hash = backend_hash(&key->tuple.saddr, 0);
	if (is_outside_source(key, source_kind))
		return SENDER_OUTSIDE + hash % SENDER_OUTSIDE_COUNT;
	return SENDER_CLUSTER + hash % (SENDER_POD - SENDER_CLUSTER);
}

/* The outside as a whole has a server's share. The host's own probes reach a pod that is full. */
WEFT_INLINE void owner_of(struct conn_owner *owner, const struct conn_key *key,
			  const struct conn_value *forward, enum route_kind source_kind)
{
	__u32 link = forward->forwarded_from ?: key->scope;

	owner->sender = forward->forwarded_from ? sender_of_pod(link) : sender_of(key, source_kind);
	if (scope_is_pod(link))
		owner->client = HOLDER_CLIENT_POD + link % HOLDER_POD_COUNT;
	else if (key->scope == SCOPE_HOST)
		owner->client = HOLDER_HOST;
	else
		owner->client = HOLDER_ADDRESS + backend_hash(&key->tuple.saddr, 0) %
							 (HOLDER_CLIENT_POD - HOLDER_ADDRESS);

	if (is_outside_source(key, source_kind))
		owner->server = HOLDER_OUTSIDE;
	else if (forward->via == VIA_POD && !(forward->flags & CONN_FROM_NODE))
		owner->server = HOLDER_SERVER_POD + forward->ifindex % HOLDER_POD_COUNT;
	else
		owner->server = HOLDER_NONE;
}

/* The flows that the table has room for beside the established ones. */
WEFT_INLINE __s32 usage_room(const struct conn_usage *usage)
{
	return usage->capacity - usage->counts.established;
}

/* Whether the owner's shares, times `leeway`, have room for another established connection. */
WEFT_INLINE bool usage_admits(const struct conn_usage *usage, const struct conn_owner *owner,
			      const int leeway)
{
	const __s32 *held = usage->counts.held;
	__s64 room = (__s64)usage_room(usage) * leeway;

	return held[owner->client % HOLDERS] < CLIENT_SHARE * room &&
	       (owner->server == HOLDER_NONE ||
		held[owner->server % HOLDERS] < SERVER_SHARE * room);
}

/* The state that a lasting flow of a protocol other than TCP can have now. */
WEFT_INLINE __u8 usage_stream_state(const struct conn_usage *usage, const struct conn_owner *owner,
				    __u8 proto)
{
	__s32 limit = usage->capacity < 2 * STREAMS_MAX ? usage->capacity / 2 : STREAMS_MAX;
	const struct conn_counts *counts = &usage->counts;

	if (!usage_admits(usage, owner, 1))
		return 0;
	if (proto != IPPROTO_UDP)
		return STATE_ESTABLISHED;
	if (counts->sender_streams[owner->sender % SENDERS] >=
	    STREAM_SHARE * (limit - counts->streams))
		return 0;
	return STATE_ESTABLISHED | STATE_STREAM;
}

WEFT_INLINE __s32 nearly(__s32 count)
{
	return count - (count >> 4);
}

/* Counts a flow in, with a change of 1, or out, with -1. */
STAGE weft_usage_add(const struct conn_owner *owner, __u32 state, __s32 change)
{
	struct conn_usage *usage = usage_get();
	__s32 floor;

	if (!usage || !owner)
		return 0;
	counts_add(&usage->counts, owner, state, change);
	floor = nearly(usage->counts.sender_evictable[owner->sender % SENDERS]);
	if (floor > usage->largest_floor) {
		usage->largest_floor = floor;
		usage->largest_sender = owner->sender;
	}
	return 0;
}
