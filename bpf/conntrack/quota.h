/* Whose limits a flow counts against, and how many established connections each may have. */
#pragma once

#include "bpf/base/maps.h"

/*
 * A client may have this many established connections for each slot that is not established, which
 * comes to at most 7/8 of the table. A server's share is larger, so that one greedy client cannot
 * lock the others out of it.
 */
#define CLIENT_SHARE 7
#define SERVER_SHARE 31

/*
 * A stream is a UDP flow that lasts. A client that reuses its source ports makes one-off exchanges
 * look like streams, so only this many are protected from eviction. That leaves half of the source
 * ports free toward any one server.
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

/*
 * All outside clients together count as one server, which caps their total. Connections from the
 * host do not count against the server, so that the kubelet's probes reach a pod that is at its
 * quota.
 */
WEFT_INLINE void owner_of(struct conn_owner *owner, const struct conn_key *key,
			  const struct conn_value *orig, enum route_kind source_kind)
{
	__u32 link = orig->forwarded_from ?: key->scope;

	owner->sender = orig->forwarded_from ? sender_of_pod(link) : sender_of(key, source_kind);
	if (scope_is_pod(link))
		owner->client = BUCKET_CLIENT_POD + link % BUCKET_POD_COUNT;
	else if (key->scope == SCOPE_HOST)
		owner->client = BUCKET_HOST;
	else
		owner->client = BUCKET_ADDRESS + backend_hash(&key->tuple.saddr, 0) %
							 (BUCKET_CLIENT_POD - BUCKET_ADDRESS);

	if (is_outside_source(key, source_kind))
		owner->server = BUCKET_OUTSIDE;
	else if (orig->via == VIA_POD && !(orig->flags & CONN_FROM_NODE))
		owner->server = BUCKET_SERVER_POD + orig->ifindex % BUCKET_POD_COUNT;
	else
		owner->server = BUCKET_NONE;
}

/* The part of the table, in flows, that established connections do not occupy. */
WEFT_INLINE __s32 quota_room(const struct conn_usage *usage)
{
	return usage->capacity - usage->counts.established;
}

/* Whether both ends' quotas, multiplied by `factor`, allow another established connection. */
WEFT_INLINE bool quota_admits(const struct conn_usage *usage, const struct conn_owner *owner,
			      const int factor)
{
	const __s32 *bucket_established = usage->counts.bucket_established;
	__s64 room = (__s64)quota_room(usage) * factor;

	return bucket_established[owner->client % QUOTA_BUCKETS] < CLIENT_SHARE * room &&
	       (owner->server == BUCKET_NONE ||
		bucket_established[owner->server % QUOTA_BUCKETS] < SERVER_SHARE * room);
}

/* The enum conn_state for a lasting flow that is not TCP: established, if the quotas allow. */
WEFT_INLINE __u8 quota_stream_state(const struct conn_usage *usage, const struct conn_owner *owner,
				    __u8 proto)
{
	__s32 limit = usage->capacity < 2 * STREAMS_MAX ? usage->capacity / 2 : STREAMS_MAX;
	const struct conn_counts *counts = &usage->counts;

	if (!quota_admits(usage, owner, 1))
		return 0;
	if (proto != IPPROTO_UDP)
		return STATE_ESTABLISHED;
	if (counts->sender_streams[owner->sender % SENDERS] >=
	    STREAM_SHARE * (limit - counts->streams))
		return 0;
	return STATE_ESTABLISHED | STATE_STREAM;
}

WEFT_INLINE __s32 fifteen_sixteenths(__s32 count)
{
	return count - (count >> 4);
}

/* Adds a flow to the counts if `change` is 1, and takes it out if that is -1. */
SUBPROG weft_usage_add(const struct conn_owner *owner, __u32 state, __s32 change)
{
	struct conn_usage *usage = usage_get();
	__s32 floor;

	if (!usage || !owner)
		return 0;
	counts_add(&usage->counts, owner, state, change);
	floor = fifteen_sixteenths(usage->counts.sender_evictable[owner->sender % SENDERS]);
	if (floor > usage->largest_floor) {
		usage->largest_floor = floor;
		usage->largest_sender = owner->sender;
	}
	return 0;
}
