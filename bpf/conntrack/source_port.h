/*
 * Choosing a new flow's source port, like netfilter's search for a unique tuple. A port is claimed
 * by inserting the reply entry, which fails if another flow has the same reply tuple. Start at
 * port_claim().
 */
#pragma once

#include "bpf/conntrack/migrate.h"

#define PORT_UNPRIVILEGED 1024
#define PORT_PRIVILEGED_MIN 600
#define PORT_AZURE_HOST 65330
#define PORT_AZURE_RDMA 4791

/*
 * Attempt 0 assumes that the client's own port is free, and attempt 1 removes a finished flow that
 * has it. Later attempts pick a random port, and grow more willing to take it from another flow.
 */
enum port_attempt {
	ATTEMPT_RANDOM = 2,
	ATTEMPT_EVICTING = 6, /* may evict a flow that is idle and not established */
	ATTEMPT_URGENT = 40,  /* even if it was active a moment ago */
	ATTEMPT_LAST = 80,    /* even a small sender's, and ignores TIME_WAIT */
	ATTEMPT_COUNT = 96,
};

#define ATTEMPT_GROUP 8
#define PORT_IDLE_NS (2 * NS_PER_SECOND)
#define PORT_IDLE_CLOSED_NS NS_PER_SECOND
#define PORT_IDLE_URGENT_NS (NS_PER_SECOND / 16)

WEFT_INLINE bool port_is_excluded(const struct node_state *node, __be16 port)
{
	__u16 number = bpf_ntohs(port);

	return (number >= node->node_port_min && number <= node->node_port_max) ||
	       number == PORT_AZURE_HOST || number == PORT_AZURE_RDMA || port == node->tunnel_port;
}

/* The host's socket that would receive packets with this tuple, or NULL. The caller releases it. */
WEFT_INLINE struct bpf_sock *host_socket_find(struct __sk_buff *skb, const struct tuple *in,
					      __u8 proto)
{
	struct bpf_sock_tuple tuple = {};
	__u32 size;

	if (addr_is_v4(&in->saddr)) {
		tuple.ipv4.saddr = in->saddr.word[3];
		tuple.ipv4.daddr = in->daddr.word[3];
		tuple.ipv4.sport = in->sport;
		tuple.ipv4.dport = in->dport;
		size = sizeof(tuple.ipv4);
	} else {
		*(struct tuple *)&tuple.ipv6 = *in;
		size = sizeof(tuple.ipv6);
	}
	if (proto == IPPROTO_TCP)
		return bpf_skc_lookup_tcp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
	return bpf_sk_lookup_udp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
}

WEFT_INLINE bool port_has_socket(struct __sk_buff *skb, const struct conn_key *key)
{
	struct bpf_sock *socket = host_socket_find(skb, &key->tuple, key->proto);

	if (!socket)
		return false;
	bpf_sk_release(socket);
	return true;
}

/*
 * For a Service whose backend is on the host network: whether the translated SYN would match a
 * socket that is already connected. A direct connection to that backend has no entries, so
 * inserting the reply entry would not detect it.
 */
SUBPROG weft_port_collides_on_host(struct __sk_buff *skb)
{
	const struct packet *pkt = packet_state();
	const struct conn_value *orig;
	struct bpf_sock *socket;
	__u32 state;

	if (!pkt || !is_syn(&pkt->head))
		return false;
	orig = &pkt->flow.orig;
	if (orig->via != VIA_STACK || !(orig->flags & CONN_SERVICE))
		return false;
	socket = host_socket_find(skb, &orig->out, IPPROTO_TCP);
	if (!socket)
		return false;
	state = socket->state;
	bpf_sk_release(socket);
	return state != BPF_TCP_LISTEN && state != BPF_TCP_TIME_WAIT;
}

/* NFS servers trust privileged ports, so a port is replaced only by one of its own kind. */
WEFT_INLINE __be16 port_random(const struct conn_key *key)
{
	__u32 random = bpf_get_prandom_u32();

	if (bpf_ntohs(key->tuple.sport) < PORT_UNPRIVILEGED && proto_has_ports(key->proto))
		return bpf_htons(PORT_PRIVILEGED_MIN +
				 random % (PORT_UNPRIVILEGED - PORT_PRIVILEGED_MIN));
	return bpf_htons(PORT_UNPRIVILEGED + random % (65536 - PORT_UNPRIVILEGED));
}

/* Whether a reservation keeps this packet from using the tuple. */
SUBPROG weft_port_is_reserved(struct __sk_buff *skb, const struct conn_key *reply_key,
			      __u32 attempt)
{
	struct reservation reservation = {}, mine = { .kind = RESERVED_IN_USE };
	const struct packet *pkt = packet_state();

	if (!pkt || !weft_reservation_read(reply_key, &reservation))
		return false;
	if (reservation.kind != RESERVED_IN_USE && (attempt >= ATTEMPT_LAST || !is_syn(&pkt->head)))
		return false;
	mine.origin = reservation_origin(&pkt->head.key);
	if (is_syn(&pkt->head))
		weft_tcp_fill_reservation(skb, &mine);
	return !reservation_admits(&reservation, &mine);
}

/* The condition on which this attempt may remove the flow whose entry `reply` has the port. */
WEFT_INLINE enum removal port_removal_rule(const struct flow *flow, const struct conn_value *reply,
					   __u32 attempt)
{
	const struct conn_usage *usage = usage_get();
	__u64 idle_ns = bpf_ktime_get_ns() - reply->reply.last_ns;
	__u64 needed_ns = PORT_IDLE_NS;
	const __s32 *counts;

	if (!usage || (attempt >= ATTEMPT_RANDOM && attempt < ATTEMPT_EVICTING))
		return REMOVE_IF_EXPIRED;
	if (!(reply->flags & CONN_REPLY))
		return REMOVE_IF_CLOSED;
	/* A new SYN could overtake the last ACK, or meet a FIN that is resent. */
	if (reply->phase == PHASE_CLOSED)
		return idle_ns > PORT_IDLE_CLOSED_NS || attempt >= ATTEMPT_URGENT
			       ? REMOVE_IF_CLOSED
			       : REMOVE_IF_EXPIRED;

	counts = usage->counts.sender_evictable;
	if (attempt < ATTEMPT_RANDOM ||
	    (attempt < ATTEMPT_LAST &&
	     2 * counts[reply->owner.sender % SENDERS] < counts[flow->orig.owner.sender % SENDERS]))
		return REMOVE_IF_EXPIRED;
	if (attempt >= ATTEMPT_URGENT)
		needed_ns = PORT_IDLE_URGENT_NS;
	else if (flow->key.proto == IPPROTO_TCP && reply->phase == PHASE_ANSWERED)
		needed_ns = half_open_ns(reply);
	return idle_ns > needed_ns ? REMOVE_IF_EVICTABLE : REMOVE_IF_EXPIRED;
}

/*
 * Frees the reply key that the new flow wants, if its occupant may be removed. OUTCOME_PASS means
 * that another CPU is creating this very flow, from either end, and has taken the key for that.
 */
WEFT_INLINE int port_free(const struct packet *pkt, __u32 attempt)
{
	const struct flow *flow = &pkt->flow;
	const struct conn_value *occupant;

	if (old_table_has(&flow->reply_key))
		return OUTCOME_AGAIN;
	occupant = attempt ? bpf_map_lookup_elem(&weft_conns, &flow->reply_key) : NULL;
	if (!occupant)
		return 0;
	if (conn_is_being_created(occupant, pkt->tick) &&
	    conn_has_reverse_key(occupant, &flow->reply_key, &flow->key))
		return OUTCOME_PASS;
	return weft_conn_remove(&flow->reply_key, port_removal_rule(flow, occupant, attempt))
		       ? 0
		       : OUTCOME_AGAIN;
}

/* OUTCOME_AGAIN means that the port is taken. */
SUBPROG weft_port_try(struct __sk_buff *skb, __u32 attempt)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct tuple *out;
	struct flow *flow;
	bool translated;
	int error; /* not long: before Linux 6.4, map helpers do not extend its sign */

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	out = &flow->orig.out;
	out->sport = attempt < ATTEMPT_RANDOM ? flow->key.tuple.sport : port_random(&flow->key);
	conn_reverse_key(&flow->reply_key, &flow->key, &flow->orig);
	if (!tuple_equal(out, &flow->key.tuple)) {
		flow->orig.flags |= CONN_NAT;
		flow->reply.flags |= CONN_NAT;
	}
	translated = attempt >= ATTEMPT_RANDOM || !addr_equal(&out->saddr, &flow->key.tuple.saddr);
	if ((translated || (is_syn(&pkt->head) && conn_can_collide(&flow->key, &flow->orig))) &&
	    weft_port_is_reserved(skb, &flow->reply_key, attempt))
		return OUTCOME_AGAIN;

	error = port_free(pkt, attempt);
	if (error)
		return error == OUTCOME_PASS ? 0 : error;
	if (translated && (flow->key.proto == IPPROTO_TCP || flow->key.proto == IPPROTO_UDP) &&
	    (port_is_excluded(node, out->sport) || port_has_socket(skb, &flow->reply_key)))
		return OUTCOME_AGAIN;
	if (weft_port_collides_on_host(skb))
		return OUTCOME_AGAIN;
	error = bpf_map_update_elem(&weft_conns, &flow->reply_key, &flow->reply, BPF_NOEXIST);
	if (error == -EEXIST)
		return OUTCOME_AGAIN;
	return error ? DROP_CT_MAP_INSERTION_FAILED : 0;
}

SUBPROG weft_port_try_group(struct __sk_buff *skb, __u32 first)
{
	int why = OUTCOME_AGAIN;

	for (__u32 i = 0; i < ATTEMPT_GROUP && why == OUTCOME_AGAIN; i++)
		why = weft_port_try(skb, first + i);
	return why;
}

/* Inserts the reply entry, with another source port if the client's own would be ambiguous. */
WEFT_INLINE int port_claim(struct __sk_buff *skb, const struct headers *head)
{
	int why = weft_port_try(skb, 0);

	if (why == OUTCOME_AGAIN)
		why = weft_port_try(skb, 1);
	if (why != OUTCOME_AGAIN)
		return why;
	if (!proto_has_ports(head->key.proto) && !(head->traits & TRAIT_ECHO_REQUEST))
		return DROP_NO_MAPPING_FOR_NAT_MASQUERADE;
	for (__u32 first = ATTEMPT_RANDOM; first < ATTEMPT_COUNT; first += ATTEMPT_GROUP) {
		why = weft_port_try_group(skb, first);
		if (why != OUTCOME_AGAIN)
			return why;
	}
	return DROP_NO_MAPPING_FOR_NAT_MASQUERADE;
}
