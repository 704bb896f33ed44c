/* The source port of a new flow, which is claimed by inserting the reply entry. */
#pragma once

#include "conn.h"

#define PORT_TRIES 96
#define PORT_TRIES_BEFORE_REUSE 12 /* then a closed connection gives up its port early */
#define PORT_UNPRIVILEGED 1024
#define PORT_PRIVILEGED_MIN 600
#define PORT_AZURE_HOST 65330
#define PORT_AZURE_RDMA 4791

WEFT_INLINE bool port_is_reserved(const struct node_state *node, __be16 port)
{
	__u16 number = bpf_ntohs(port);

	return (number >= node->node_port_min && number <= node->node_port_max) ||
	       number == PORT_AZURE_HOST || number == PORT_AZURE_RDMA || port == node->tunnel_port;
}

/* Whether a socket of the host would receive the packets of this key. */
WEFT_INLINE bool port_has_socket(struct __sk_buff *skb, const struct conn_key *key)
{
	const struct tuple *in = &key->tuple;
	struct bpf_sock_tuple tuple = {};
	struct bpf_sock *socket;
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
	if (key->proto == IPPROTO_TCP)
		socket = bpf_skc_lookup_tcp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
	else
		socket = bpf_sk_lookup_udp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
	if (!socket)
		return false;
	bpf_sk_release(socket);
	return true;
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

/* The first attempt keeps the client's port. OUTCOME_AGAIN means that the port is taken. */
STAGE weft_port_try(struct __sk_buff *skb, __u32 attempt)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct tuple *out;
	struct plan *plan;
	int error; /* not long: before Linux 6.4, map helpers do not extend its sign */

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	out = &plan->forward.out;
	if (attempt)
		out->sport = port_draw(&plan->key);
	conn_twin_key(&plan->reply_key, &plan->key, &plan->forward);
	if (!tuple_equal(out, &plan->key.tuple)) {
		plan->forward.flags |= CONN_NAT;
		plan->reply.flags |= CONN_NAT;
	}
	if ((plan->key.proto == IPPROTO_TCP || plan->key.proto == IPPROTO_UDP) &&
	    (attempt || !addr_equal(&out->saddr, &plan->key.tuple.saddr)) &&
	    (port_is_reserved(node, out->sport) || port_has_socket(skb, &plan->reply_key)))
		return OUTCOME_AGAIN;

	error = bpf_map_update_elem(&weft_conns, &plan->reply_key, &plan->reply, BPF_NOEXIST);
	if (error == -EEXIST &&
	    conn_retire(&plan->reply_key, attempt && attempt < PORT_TRIES_BEFORE_REUSE
						  ? RETIRE_EXPIRED
						  : RETIRE_CLOSED))
		error = bpf_map_update_elem(&weft_conns, &plan->reply_key, &plan->reply,
					    BPF_NOEXIST);
	if (error == -EEXIST)
		return OUTCOME_AGAIN;
	return error ? DROP_CT_MAP_INSERTION_FAILED : 0;
}

/* Inserts the reply entry, with another source port if the client's own would be ambiguous. */
WEFT_INLINE int port_claim(struct __sk_buff *skb, const struct headers *head)
{
	int why = weft_port_try(skb, 0);

	if (why != OUTCOME_AGAIN)
		return why;
	if (!proto_has_ports(head->key.proto) && !(head->traits & TRAIT_ECHO_REQUEST))
		return DROP_NO_MAPPING_FOR_NAT_MASQUERADE;
	for (__u32 attempt = 1; attempt < PORT_TRIES; attempt++) {
		why = weft_port_try(skb, attempt);
		if (why != OUTCOME_AGAIN)
			return why;
	}
	return DROP_NO_MAPPING_FOR_NAT_MASQUERADE;
}
