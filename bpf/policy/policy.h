/*
 * What a flow may reach: Azure's metadata endpoints, and then network policy. Each node checks only
 * its own pods, so egress is checked on the client's node and ingress on the server's.
 * weft/policy.h describes the tables.
 */
#pragma once

#include "bpf/dns/connect.h"
#include "bpf/net/parse.h"

#define WIRESERVER_ADDR 0xa83f8110 /* 168.63.129.16 */
#define WIRESERVER_PORT 80
#define WIRESERVER_AGENT_PORT 32526
#define IMDS_ADDR 0xa9fea9fe /* 169.254.169.254 */

/* On AKS the host's firewall blocks these, but redirected packets never pass through netfilter. */
WEFT_INLINE int platform_blocks(const struct tuple *out, __u8 proto, bool no_imds)
{
	__be32 daddr = out->daddr.word[3];

	if (!addr_is_v4(&out->daddr))
		return 0;
	if (daddr == bpf_htonl(WIRESERVER_ADDR) && proto == IPPROTO_TCP &&
	    (out->dport == bpf_htons(WIRESERVER_PORT) ||
	     out->dport == bpf_htons(WIRESERVER_AGENT_PORT)))
		return DROP_WIRESERVER_BLOCKED;
	return daddr == bpf_htonl(IMDS_ADDR) && no_imds ? DROP_IMDS_BLOCKED : 0;
}

WEFT_INLINE int platform_check(const struct flow *flow, const struct node_state *node)
{
	if (flow->orig.flags & CONN_FROM_NODE)
		return 0;
	return platform_blocks(&flow->orig.out, flow->key.proto,
			       flow->client.ifindex ? flow->client.flags & ENDPOINT_NO_IMDS
						    : node->flags & NODE_BLOCK_IMDS);
}

/* What the rules take as the flow's port: ICMP's type, or 0 if it has neither. */
WEFT_INLINE __be16 policy_port(const struct flow *flow)
{
	const struct tuple *tuple = &flow->key.tuple;
	bool v4 = flow->key.proto == IPPROTO_ICMP;

	if (!v4 && flow->key.proto != IPPROTO_ICMPV6)
		return proto_has_ports(flow->key.proto) ? flow->orig.out.dport : 0;
	if (!tuple->dport)
		return v4 ? bpf_htons(ICMP4_ECHO_REQUEST) : bpf_htons(ICMP6_ECHO_REQUEST);
	if (!tuple->sport)
		return v4 ? bpf_htons(ICMP4_ECHO_REPLY) : bpf_htons(ICMP6_ECHO_REPLY);
	return tuple->sport & bpf_htons(ICMP_TYPE_PORT - 1);
}

/* A node reaches its own pods unless a rule denies that very node. Returns a DECISION(). */
WEFT_INLINE __u32 policy_decide_for_host(__u32 set, __u8 proto, __be16 port)
{
	struct rule_key key = {
		.bits = RULE_BITS_PORT, .set = set, .peer_class = CLASS_HOST, .proto = proto
	};
	const __u32 *decision;

	if (set == RULE_SET_NONE)
		return DECISION(VERDICT_ALLOW, 0);
	__builtin_memcpy(key.port, &port, sizeof(port));
	decision = bpf_map_lookup_elem(&weft_rules, &key);
	return decision ? *decision : DECISION(VERDICT_ALLOW, 0);
}

/* Looks a peer and a port up in a pod's rule set, and returns a DECISION(). */
WEFT_INLINE __u32 policy_decide(__u32 set, const struct ip_addr *peer, __u8 proto, __be16 port)
{
	struct rule_key key;

	if (set == RULE_SET_NONE)
		return DECISION(VERDICT_ALLOW, 0);
	rule_key_fill(&key, set, peer, proto, port);
	return rules_find(&key);
}

/* The same for an outside client that has the address of the node that forwarded it. */
WEFT_INLINE __u32 policy_decide_for_forwarded(__u32 set, const struct ip_addr *node, __u8 proto,
					      __be16 port)
{
	const __u32 *decision;
	struct rule_key key;

	if (set == RULE_SET_NONE)
		return DECISION(VERDICT_ALLOW, 0);
	rule_key_fill(&key, set, node, proto, port);
	key.variant = addr_is_v4(node) ? VARIANT_FORWARDED_V4 : VARIANT_FORWARDED_V6;
	decision = rules_lookup(&key);
	if (decision)
		return *decision;
	rule_key_fill(&key, set, node, proto, port);
	return rules_find(&key);
}

/* A pod that reaches itself through a Service. */
WEFT_INLINE bool flow_is_hairpin(const struct flow *flow)
{
	return flow->client.ifindex && flow->client.ifindex == flow->server.ifindex;
}

/* Stores the decision for reports, and returns the drop that it calls for, if any. */
WEFT_INLINE int policy_enforce(__u32 *out, __u32 decision, bool hairpin)
{
	enum verdict verdict = DECISION_VERDICT(decision);

	if (hairpin && verdict != VERDICT_DENY) {
		*out = verdict == VERDICT_ALLOW ? decision : DECISION(VERDICT_ALLOW, 0);
		return 0;
	}
	*out = decision;
	if (verdict == VERDICT_DENY)
		return DROP_POLICY_DENY;
	return verdict == VERDICT_ISOLATED ? DROP_POLICY_DENIED : 0;
}

/*
 * Policy sees the backend behind a Service, and the client before any source NAT. An end that is
 * not a local pod has RULE_SET_NONE, which allows everything.
 */
SUBPROG weft_flow_check_policy(void)
{
	struct packet *pkt = packet_state();
	struct flow *flow;
	__u32 decision;
	__be16 port;
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	port = policy_port(flow);
	decision = policy_decide(flow->client.egress_set, &flow->orig.out.daddr, flow->key.proto,
				 port);
	decision = flow_decide_names(flow, port, decision);
	why = policy_enforce(&pkt->egress, decision, flow_is_hairpin(flow));
	if (why)
		return why;
	if (flow->orig.flags & CONN_FROM_NODE)
		decision = policy_decide_for_host(flow->server.ingress_set, flow->key.proto, port);
	else if (flow->orig.from_world)
		decision = policy_decide_for_forwarded(
			flow->server.ingress_set, &flow->key.tuple.saddr, flow->key.proto, port);
	else
		decision = policy_decide(flow->server.ingress_set, &flow->key.tuple.saddr,
					 flow->key.proto, port);
	return policy_enforce(&pkt->ingress, decision, flow_is_hairpin(flow));
}
