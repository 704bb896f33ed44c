/*
 * TCP's state. Each entry keeps the numbers of its direction's latest segment, against which a
 * reset, a FIN or the end of a handshake is checked. No segment is dropped for its numbers: one
 * that is not plausible goes on, and only leaves the state as it is.
 */
#pragma once

#include "bpf/base/packet.h"
#include "bpf/conntrack/reservation.h"

/* No more than this is believed to be in flight. */
#define TCP_FLIGHT_MAX (1U << 26)
#define TCP_HANDSHAKE_FLIGHT_MAX (1U << 16)

#define TCP_OPTION_END 0
#define TCP_OPTION_NOP 1
#define TCP_OPTION_TIMESTAMP 8
#define TCP_OPTIONS_MAX 10

/* The number that follows the segment's data. */
WEFT_INLINE __u32 tcp_data_end(const struct headers *head)
{
	return bpf_ntohl(head->tcp_seq) + head->ip_size + head->l3_off - head->payload_off;
}

/* The same, counting a SYN or a FIN. */
WEFT_INLINE __u32 tcp_end(const struct headers *head)
{
	return tcp_data_end(head) + (head->tcp_flags & TCP_FIN) +
	       (head->tcp_flags & TCP_SYN) / TCP_SYN;
}

WEFT_INLINE bool tcp_wants_ack(const struct headers *head)
{
	return tcp_end(head) != bpf_ntohl(head->tcp_seq);
}

/*
 * Whether the receiver could be expecting this number: it lies between what the receiver has
 * acknowledged and what the sender has sent. One less is allowed, for a reset that follows a FIN.
 */
WEFT_INLINE bool tcp_is_expected(__u32 seq, const struct conn_value *conn,
				 const struct conn_value *twin)
{
	__u32 flight = conn->next_seq - twin->ack;

	if (!(twin->sent & SENT_NUMBERS))
		return conn->sent & SENT_NUMBERS && conn->next_seq - seq <= 1;
	if (flight > TCP_FLIGHT_MAX || !(conn->sent & SENT_NUMBERS))
		flight = 0;
	return seq - twin->ack + 1 <= flight + 1;
}

/* Only a client that has heard the server can acknowledge its numbers. */
WEFT_INLINE bool tcp_ends_handshake(const struct headers *head, const struct conn_value *conn,
				    const struct conn_value *twin)
{
	__u32 flight_max = twin->sent & SENT_SYN ? TCP_HANDSHAKE_FLIGHT_MAX : TCP_FLIGHT_MAX;

	if (conn->state & STATE_CONNECTED || conn->flags & CONN_REPLY ||
	    (head->tcp_flags & (TCP_SYN | TCP_ACK | TCP_RST)) != TCP_ACK)
		return false;
	if (twin->awaited & AWAITED_NUMBERS)
		return conn->phase == PHASE_ANSWERED;
	return (twin->sent & (SENT_NUMBERS | SENT_RST)) == SENT_NUMBERS &&
	       twin->next_seq - bpf_ntohl(head->tcp_ack) <= flight_max;
}

/* A FIN out of order counts only once the receiver acknowledges it. */
WEFT_INLINE void tcp_note_fin(const struct headers *head, struct conn_value *conn,
			      struct conn_value *twin)
{
	__u32 seq = bpf_ntohl(head->tcp_seq);

	if (!(twin->sent & SENT_FIN) || bpf_ntohl(head->tcp_ack) != twin->fin_seq)
		conn->sent |= SENT_FIN_FIRST;
	/* With Fast Open, a server may finish before the client has acknowledged anything. */
	if (tcp_is_expected(seq, conn, twin) || !((conn->sent | twin->sent) & SENT_NUMBERS) ||
	    (!(conn->state & STATE_CONNECTED) && seq == conn->next_seq)) {
		conn->fin_seq = tcp_end(head);
		conn->sent |= SENT_FIN;
	} else if (tcp_end(head) - twin->ack <= TCP_FLIGHT_MAX) {
		conn->fin_seq = tcp_end(head);
		twin->awaited |= AWAITED_FIN_ACK;
	}
}

/* Notes what a segment other than a reset says about both directions. */
WEFT_INLINE void tcp_note(const struct headers *head, struct conn_value *conn,
			  struct conn_value *twin, __u32 tick)
{
	__u32 ack = bpf_ntohl(head->tcp_ack);

	if (conn->sent & twin->sent & SENT_FIN && tcp_wants_ack(head))
		conn->sent |= SENT_AGAIN;
	if (head->tcp_flags & TCP_FIN && !(conn->sent & SENT_FIN))
		tcp_note_fin(head, conn, twin);

	conn->awaited &= AWAITED_FIN_ACK;
	if (conn->awaited && (__s32)(ack - twin->fin_seq) >= 0) {
		conn->awaited = 0;
		if (ack == twin->fin_seq)
			twin->sent |= SENT_FIN;
	}
	if (twin->seen_tick != tick && tcp_wants_ack(head))
		twin->awaited |= AWAITED_ACK;

	/*
	 * A reset is disproved if its sender carries on. It is in doubt if its receiver asks for
	 * another number: that is a challenge, or a segment that crossed the reset.
	 */
	if (twin->sent & SENT_RST && conn->state & STATE_CONNECTED && ack != twin->next_seq) {
		twin->sent &= ~SENT_RST;
		twin->awaited |= AWAITED_ACK;
	}
	conn->sent = (conn->sent & ~SENT_RST) | SENT_NUMBERS |
		     (head->tcp_flags & TCP_SYN ? SENT_SYN : 0);
	if (twin->sent & SENT_RST)
		conn->awaited |= AWAITED_DISPROOF;
	conn->next_seq = tcp_end(head);
	conn->ack = ack;
}

WEFT_INLINE void tcp_note_reset(const struct headers *head, struct conn_value *conn,
				struct conn_value *twin)
{
	__u32 seq = bpf_ntohl(head->tcp_seq);

	if (conn->state & STATE_ESTABLISHED && !tcp_is_expected(seq, conn, twin))
		return;
	conn->sent |= SENT_RST;
	conn->next_seq = seq;
	conn->awaited |= AWAITED_DISPROOF;
	twin->awaited |= AWAITED_DISPROOF;
}

/* An answer to the other end's FIN does not wait for its own ACK, which can then take the fast
 * path. */
WEFT_INLINE bool tcp_has_delivered(const struct conn_value *conn, const struct conn_value *twin)
{
	return conn->fin_seq - twin->ack <= !(conn->sent & SENT_FIN_FIRST);
}

WEFT_INLINE __u8 tcp_phase(const struct conn_value *conn, const struct conn_value *twin)
{
	__u8 either = conn->sent | twin->sent;

	if (either & SENT_RST)
		return PHASE_CLOSED;
	if (!(conn->state & STATE_CONNECTED))
		return conn->sent & twin->sent & SENT_NUMBERS ? PHASE_ANSWERED : PHASE_OPENING;
	if (!(conn->sent & twin->sent & SENT_FIN))
		return either & SENT_FIN ? PHASE_CLOSING : PHASE_OPEN;
	/* Retransmissions soon come further apart than a closed connection is kept. */
	if (either & SENT_AGAIN || !tcp_has_delivered(conn, twin) || !tcp_has_delivered(twin, conn))
		return PHASE_LAST_ACK;
	return PHASE_CLOSED;
}

WEFT_INLINE bool tcp_is_established(enum conn_phase phase)
{
	return phase == PHASE_OPEN || phase == PHASE_CLOSING || phase == PHASE_LAST_ACK;
}

/* Describes the packet as a peer in TIME_WAIT would remember it, or would judge it as a SYN. */
STAGE weft_tcp_describe(struct __sk_buff *skb, struct tuple_hold *out)
{
	const struct packet *pkt = packet_state();
	__u32 off;

	if (!pkt || !out)
		return 0;
	out->kind = HOLD_TIME_WAIT;
	out->seq = is_syn(&pkt->head) ? bpf_ntohl(pkt->head.tcp_seq) : tcp_end(&pkt->head);
	out->expires_tick = pkt->tick + TIME_WAIT_TICKS;
	off = pkt->head.l4_off + sizeof(struct tcphdr);

	for (int i = 0; i < TCP_OPTIONS_MAX; i++) {
		struct {
			__u8 kind;
			__u8 size;
			__be32 timestamp;
		} __attribute__((packed, aligned(2))) option;

		if ((__s32)(pkt->head.payload_off - off) < (__s32)sizeof(option) ||
		    bpf_skb_load_bytes(skb, off, &option, sizeof(option)) ||
		    option.kind == TCP_OPTION_END)
			break;
		if (option.kind == TCP_OPTION_TIMESTAMP) {
			out->kind = HOLD_TIME_WAIT_TIMESTAMP;
			out->timestamp = bpf_ntohl(option.timestamp);
			break;
		}
		/* With no branch, so that the verifier follows one path and not a thousand. */
		off += 1 + ((option.size - 1) & (__s32)(TCP_OPTION_NOP - option.kind) >> 31);
	}
	return 0;
}
