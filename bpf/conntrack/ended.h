/*
 * The keys of connections that have just ended at their last ACK. A segment that was reordered or
 * duplicated behind that ACK would otherwise start a flow, or be reported as denied by policy.
 *
 * A slot holds the sum of a key's fingerprint and the tick at which it ended.
 */
#pragma once

#include "bpf/base/packet.h"
#include "bpf/conntrack/reservation.h"

#define ENDED_TICKS 2

SUBPROG weft_ended_note(const struct conn_key *key)
{
	const struct packet *pkt = packet_state();
	struct conn_usage *usage = usage_get();
	__u64 hash;

	if (!key || !pkt || !usage)
		return 0;
	hash = key_hash(key, 0);
	usage->ended[hash % ENDED_SLOTS] = (hash >> 32) + pkt->tick;
	return 0;
}

/* Whether the packet, which has no entry, belongs to such a connection. */
SUBPROG weft_ended_has_packet(void)
{
	const struct conn_usage *usage = usage_get();
	const struct packet *pkt = packet_state();
	__u64 hash;

	if (!pkt || !usage)
		return false;
	hash = key_hash(&pkt->head.key, 0);
	return (__u32)(hash >> 32) + pkt->tick - usage->ended[hash % ENDED_SLOTS] < ENDED_TICKS;
}
