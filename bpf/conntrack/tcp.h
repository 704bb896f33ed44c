/*
 * TCP state tracking. Each entry keeps the sequence and acknowledgement numbers of its direction's
 * latest segment. A reset, a FIN or the handshake's last ACK is checked against them, so that a
 * forged one cannot change the state. Such a segment is still forwarded, and left for the endpoint
 * to judge.
 *
 * Throughout, `conn` is the entry of the segment's direction, and `reverse` is the other.
 */
#pragma once

#include "bpf/base/packet.h"
#include "bpf/conntrack/reservation.h"

/* The most unacknowledged bytes that are plausible. */
#define TCP_FLIGHT_MAX (1U << 26)
#define TCP_HANDSHAKE_FLIGHT_MAX (1U << 16)

#define TCP_OPTION_END 0
#define TCP_OPTION_NOP 1
#define TCP_OPTION_TIMESTAMP 8
#define TCP_OPTIONS_MAX 10

/* The sequence number that follows the segment's data. */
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
				 const struct conn_value *reverse)
{
	__u32 flight = conn->next_seq - reverse->ack;

	if (!(reverse->sent & SENT_SEQ))
		return conn->sent & SENT_SEQ && conn->next_seq - seq <= 1;
	if (flight > TCP_FLIGHT_MAX || !(conn->sent & SENT_SEQ))
		flight = 0;
	return seq - reverse->ack + 1 <= flight + 1;
}

/* The ACK must match the server's sequence number, which a spoofing client never saw. */
WEFT_INLINE bool tcp_ends_handshake(const struct headers *head, const struct conn_value *conn,
				    const struct conn_value *reverse)
{
	__u32 flight_max = reverse->sent & SENT_SYN ? TCP_HANDSHAKE_FLIGHT_MAX : TCP_FLIGHT_MAX;

	if (conn->state & STATE_CONNECTED || conn->flags & CONN_REPLY ||
	    (head->tcp_flags & (TCP_SYN | TCP_ACK | TCP_RST)) != TCP_ACK)
		return false;
	if (reverse->awaited & AWAITED_SEQ)
		return conn->phase == PHASE_ANSWERED;
	return (reverse->sent & (SENT_SEQ | SENT_RST)) == SENT_SEQ &&
	       reverse->next_seq - bpf_ntohl(head->tcp_ack) <= flight_max;
}

/* A FIN out of order counts only once the receiver acknowledges it. */
WEFT_INLINE void tcp_note_fin(const struct headers *head, struct conn_value *conn,
			      struct conn_value *reverse)
{
	__u32 seq = bpf_ntohl(head->tcp_seq);

	if (!(reverse->sent & SENT_FIN) || bpf_ntohl(head->tcp_ack) != reverse->fin_seq)
		conn->sent |= SENT_FIN_FIRST;
	/* With Fast Open, a server may finish before the client has acknowledged anything. */
	if (tcp_is_expected(seq, conn, reverse) || !((conn->sent | reverse->sent) & SENT_SEQ) ||
	    (!(conn->state & STATE_CONNECTED) && seq == conn->next_seq)) {
		conn->fin_seq = tcp_end(head);
		conn->sent |= SENT_FIN;
	} else if (tcp_end(head) - reverse->ack <= TCP_FLIGHT_MAX) {
		conn->fin_seq = tcp_end(head);
		reverse->awaited |= AWAITED_FIN_ACK;
	}
}

/* Notes what a segment other than a reset says about both directions. */
WEFT_INLINE void tcp_note(const struct headers *head, struct conn_value *conn,
			  struct conn_value *reverse, __u32 tick)
{
	__u32 ack = bpf_ntohl(head->tcp_ack);

	if (conn->sent & reverse->sent & SENT_FIN && tcp_wants_ack(head))
		conn->sent |= SENT_RETRANSMIT;
	if (head->tcp_flags & TCP_FIN && !(conn->sent & SENT_FIN))
		tcp_note_fin(head, conn, reverse);

	conn->awaited &= AWAITED_FIN_ACK;
	if (conn->awaited && (__s32)(ack - reverse->fin_seq) >= 0) {
		conn->awaited = 0;
		if (ack == reverse->fin_seq)
			reverse->sent |= SENT_FIN;
	}
	if (reverse->seen_tick != tick && tcp_wants_ack(head))
		reverse->awaited |= AWAITED_ACK;

	/*
	 * A reset is forgotten if its sender goes on sending. It is also forgotten if its receiver
	 * acknowledges another number, which is a challenge ACK or a segment that crossed the
	 * reset.
	 */
	if (reverse->sent & SENT_RST && conn->state & STATE_CONNECTED && ack != reverse->next_seq) {
		reverse->sent &= ~SENT_RST;
		reverse->awaited |= AWAITED_ACK;
	}
	conn->sent =
		(conn->sent & ~SENT_RST) | SENT_SEQ | (head->tcp_flags & TCP_SYN ? SENT_SYN : 0);
	if (reverse->sent & SENT_RST)
		conn->awaited |= AWAITED_AFTER_RST;
	conn->next_seq = tcp_end(head);
	conn->ack = ack;
}

WEFT_INLINE void tcp_note_reset(const struct headers *head, struct conn_value *conn,
				struct conn_value *reverse)
{
	__u32 seq = bpf_ntohl(head->tcp_seq);

	if (conn->state & STATE_ESTABLISHED && !tcp_is_expected(seq, conn, reverse))
		return;
	conn->sent |= SENT_RST;
	conn->next_seq = seq;
	conn->awaited |= AWAITED_AFTER_RST;
	reverse->awaited |= AWAITED_AFTER_RST;
}

/*
 * Whether all that this direction sent is acknowledged. The second FIN of a connection need not be,
 * so that the last ACK can take the fast path.
 */
WEFT_INLINE bool tcp_has_delivered(const struct conn_value *conn, const struct conn_value *reverse)
{
	return conn->fin_seq - reverse->ack <= !(conn->sent & SENT_FIN_FIRST);
}

WEFT_INLINE __u8 tcp_phase(const struct conn_value *conn, const struct conn_value *reverse)
{
	__u8 either = conn->sent | reverse->sent;

	if (either & SENT_RST)
		return PHASE_CLOSED;
	if (!(conn->state & STATE_CONNECTED))
		return conn->sent & reverse->sent & SENT_SEQ ? PHASE_ANSWERED : PHASE_OPENING;
	if (!(conn->sent & reverse->sent & SENT_FIN))
		return either & SENT_FIN ? PHASE_CLOSING : PHASE_OPEN;
	/* Retransmissions soon come further apart than a closed connection is kept. */
	if (either & SENT_RETRANSMIT || !tcp_has_delivered(conn, reverse) ||
	    !tcp_has_delivered(reverse, conn))
		return PHASE_LAST_ACK;
	return PHASE_CLOSED;
}

/* Whether the segment just noted is the last ACK of a close in which nothing was resent. */
WEFT_INLINE bool tcp_was_last_ack(const struct conn_value *conn, const struct conn_value *reverse)
{
	return conn->phase == PHASE_CLOSED && !((conn->sent | reverse->sent) & SENT_RST) &&
	       !(reverse->sent & SENT_FIN_FIRST) && conn->next_seq == conn->fin_seq &&
	       conn->ack == reverse->fin_seq;
}

WEFT_INLINE bool tcp_is_established(enum conn_phase phase)
{
	return phase == PHASE_OPEN || phase == PHASE_CLOSING || phase == PHASE_LAST_ACK;
}

/*
 * Records the segment's sequence number and timestamp. For a FIN, that is what a peer in TIME_WAIT
 * remembers. For a SYN, it is what that peer compares them with.
 */
SUBPROG weft_tcp_fill_reservation(struct __sk_buff *skb, struct reservation *out)
{
	const struct packet *pkt = packet_state();
	__u32 off;

	if (!pkt || !out)
		return 0;
	out->kind = RESERVED_TIME_WAIT;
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
			out->kind = RESERVED_TIME_WAIT_TIMESTAMP;
			out->timestamp = bpf_ntohl(option.timestamp);
			break;
		}
		/* With no branch, so that the verifier follows one path and not a thousand. */
		off += 1 + ((option.size - 1) & (__s32)(TCP_OPTION_NOP - option.kind) >> 31);
	}
	return 0;
}
