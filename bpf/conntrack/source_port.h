/* The source port of a new flow, which is claimed by inserting the reply entry. */
#pragma once

#include "bpf/conntrack/migrate.h"

#define PORT_UNPRIVILEGED 1024
#define PORT_PRIVILEGED_MIN 600
#define PORT_AZURE_HOST 65330
#define PORT_AZURE_RDMA 4791

/*
 * The first attempt assumes that the client's port is free, and the second looks at who has it. The
 * rest draw one at random, and the more of them fail, the less they spare.
 */
enum port_attempt {
	ATTEMPT_DRAWN = 2,
	ATTEMPT_EVICTING = 6, /* takes the port of a flow that is idle and not established */
	ATTEMPT_HASTY = 40,   /* that flow may have been active a moment ago */
	ATTEMPT_LAST = 80,    /* it may be any sender's, and the peer may be in TIME_WAIT */
	ATTEMPT_COUNT = 96,
};

#define ATTEMPT_GROUP 8
#define PORT_IDLE_NS (2 * NS_PER_SECOND)
#define PORT_IDLE_CLOSED_NS NS_PER_SECOND
#define PORT_IDLE_HASTY_NS (NS_PER_SECOND / 16)

WEFT_INLINE bool port_is_reserved(const struct node_state *node, __be16 port)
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

/* A client's direct connection to a backend on this host has no entries to show its tuple. */
STAGE weft_port_joins_connection(struct __sk_buff *skb)
{
	const struct packet *pkt = packet_state();
	const struct conn_value *forward;
	struct bpf_sock *socket;
	__u32 state;

	if (!pkt || !is_syn(&pkt->head))
		return false;
	forward = &pkt->plan.forward;
	if (forward->via != VIA_STACK || !(forward->flags & CONN_SERVICE))
		return false;
	socket = host_socket_find(skb, &forward->out, IPPROTO_TCP);
	if (!socket)
		return false;
	state = socket->state;
	bpf_sk_release(socket);
	return state != BPF_TCP_LISTEN && state != BPF_TCP_TIME_WAIT;
}

/* NFS servers trust only privileged ports, so those stay so, and no other becomes one. */
WEFT_INLINE __be16 port_draw(const struct conn_key *key)
{
	__u32 random = bpf_get_prandom_u32();

	if (bpf_ntohs(key->tuple.sport) < PORT_UNPRIVILEGED && proto_has_ports(key->proto))
		return bpf_htons(PORT_PRIVILEGED_MIN +
				 random % (PORT_UNPRIVILEGED - PORT_PRIVILEGED_MIN));
	return bpf_htons(PORT_UNPRIVILEGED + random % (65536 - PORT_UNPRIVILEGED));
}

/* Whether the peer or the host is known to be using the planned tuple. */
STAGE weft_port_is_held(struct __sk_buff *skb, const struct conn_key *reply_key, __u32 attempt)
{
	struct tuple_hold hold = {}, mine = { .kind = HOLD_IN_USE };
	const struct packet *pkt = packet_state();

	if (!pkt || !weft_hold_read(reply_key, &hold))
		return false;
	if (hold.kind != HOLD_IN_USE && (attempt >= ATTEMPT_LAST || !is_syn(&pkt->head)))
		return false;
	mine.origin = hold_origin(&pkt->head.key);
	if (is_syn(&pkt->head))
		weft_tcp_describe(skb, &mine);
	return !hold_admits(&hold, &mine);
}

/* Which flows may lose their port to this attempt, given the one that has it. */
WEFT_INLINE enum retire port_yields(const struct plan *plan, const struct conn_value *reply,
				    __u32 attempt)
{
	const struct conn_usage *usage = usage_get();
	__u64 idle_ns = bpf_ktime_get_ns() - reply->reply.last_ns;
	__u64 needed_ns = PORT_IDLE_NS;
	const __s32 *counts;

	if (!usage || (attempt >= ATTEMPT_DRAWN && attempt < ATTEMPT_EVICTING))
		return RETIRE_EXPIRED;
	if (!(reply->flags & CONN_REPLY))
		return RETIRE_CLOSED;
	/* A new SYN could overtake the last ACK, or meet a FIN that is resent. */
	if (reply->phase == PHASE_CLOSED)
		return idle_ns > PORT_IDLE_CLOSED_NS || attempt >= ATTEMPT_HASTY ? RETIRE_CLOSED
										 : RETIRE_EXPIRED;

	counts = usage->counts.sender_evictable;
	if (attempt < ATTEMPT_DRAWN ||
	    (attempt < ATTEMPT_LAST && 2 * counts[reply->owner.sender % SENDERS] <
					       counts[plan->forward.owner.sender % SENDERS]))
		return RETIRE_EXPIRED;
	if (attempt >= ATTEMPT_HASTY)
		needed_ns = PORT_IDLE_HASTY_NS;
	else if (plan->key.proto == IPPROTO_TCP && reply->phase == PHASE_ANSWERED)
		needed_ns = half_open_ns(reply);
	return idle_ns > needed_ns ? RETIRE_EVICTABLE : RETIRE_EXPIRED;
}

/*
 * Frees the planned reply key if its flow may go. OUTCOME_PASS means that another CPU is opening
 * this very flow, from either end, and has the key for that.
 */
WEFT_INLINE int port_clear(const struct packet *pkt, __u32 attempt)
{
	const struct plan *plan = &pkt->plan;
	const struct conn_value *holder;

	if (old_table_has(&plan->reply_key))
		return OUTCOME_AGAIN;
	holder = attempt ? bpf_map_lookup_elem(&weft_conns, &plan->reply_key) : NULL;
	if (!holder)
		return 0;
	if (conn_is_being_opened(holder, pkt->tick) &&
	    conn_leads_to(holder, &plan->reply_key, &plan->key))
		return OUTCOME_PASS;
	return weft_retire(&plan->reply_key, port_yields(plan, holder, attempt)) ? 0
										 : OUTCOME_AGAIN;
}

/* OUTCOME_AGAIN means that the port is taken. */
STAGE weft_port_try(struct __sk_buff *skb, __u32 attempt)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct tuple *out;
	struct plan *plan;
	bool translated;
	int error; /* not long: before Linux 6.4, map helpers do not extend its sign */

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	out = &plan->forward.out;
	out->sport = attempt < ATTEMPT_DRAWN ? plan->key.tuple.sport : port_draw(&plan->key);
	conn_twin_key(&plan->reply_key, &plan->key, &plan->forward);
	if (!tuple_equal(out, &plan->key.tuple)) {
		plan->forward.flags |= CONN_NAT;
		plan->reply.flags |= CONN_NAT;
	}
	translated = attempt >= ATTEMPT_DRAWN || !addr_equal(&out->saddr, &plan->key.tuple.saddr);
	if ((translated || (is_syn(&pkt->head) && conn_can_clash(&plan->key, &plan->forward))) &&
	    weft_port_is_held(skb, &plan->reply_key, attempt))
		return OUTCOME_AGAIN;

	error = port_clear(pkt, attempt);
	if (error)
		return error == OUTCOME_PASS ? 0 : error;
	if (translated && (plan->key.proto == IPPROTO_TCP || plan->key.proto == IPPROTO_UDP) &&
	    (port_is_reserved(node, out->sport) || port_has_socket(skb, &plan->reply_key)))
		return OUTCOME_AGAIN;
	if (weft_port_joins_connection(skb))
		return OUTCOME_AGAIN;
	error = bpf_map_update_elem(&weft_conns, &plan->reply_key, &plan->reply, BPF_NOEXIST);
	if (error == -EEXIST)
		return OUTCOME_AGAIN;
	return error ? DROP_CT_MAP_INSERTION_FAILED : 0;
}

STAGE weft_port_try_group(struct __sk_buff *skb, __u32 first)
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
	for (__u32 first = ATTEMPT_DRAWN; first < ATTEMPT_COUNT; first += ATTEMPT_GROUP) {
		why = weft_port_try_group(skb, first);
		if (why != OUTCOME_AGAIN)
			return why;
	}
	return DROP_NO_MAPPING_FOR_NAT_MASQUERADE;
}
