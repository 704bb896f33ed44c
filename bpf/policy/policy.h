/* What a flow may reach: the platform's blocks, then network policy at both local ends. */
#pragma once

#include "bpf/base/maps.h"
#include "bpf/base/packet.h"

#define WIRESERVER_ADDR 0xa83f8110 /* 168.63.129.16 */
#define WIRESERVER_PORT 80
#define WIRESERVER_AGENT_PORT 32526
#define IMDS_ADDR 0xa9fea9fe /* 169.254.169.254 */

/* The host's own firewall does this on AKS, but redirected packets never meet it. */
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

WEFT_INLINE int platform_check(const struct plan *plan, const struct node_state *node)
{
	if (plan->forward.flags & CONN_FROM_NODE)
		return 0;
	return platform_blocks(&plan->forward.out, plan->key.proto,
			       plan->client.ifindex ? plan->client.flags & ENDPOINT_NO_IMDS
						    : node->flags & NODE_BLOCK_IMDS);
}

WEFT_INLINE __u32 peer_class(const struct ip_addr *peer)
{
	const __u32 *found = bpf_map_lookup_elem(&weft_peers, peer);
	struct ip_prefix key;

	if (found)
		return *found;
	key = (struct ip_prefix){ .bits = ADDR_BITS, .addr = *peer };
	found = bpf_map_lookup_elem(&weft_prefixes, &key);
	return found ? *found : CLASS_ANY;
}

WEFT_INLINE __u32 policy_decide(__u32 set, const struct ip_addr *peer, __u8 proto, __be16 port)
{
	struct rule_key key = { .bits = RULE_BITS_PORT, .set = set, .proto = proto };
	const __u32 *decision;

	if (set == RULE_SET_NONE)
		return DECISION(VERDICT_ALLOW, 0);
	if (proto_has_ports(proto))
		__builtin_memcpy(key.port, &port, sizeof(port));
	key.peer_class = peer_class(peer);
	decision = bpf_map_lookup_elem(&weft_rules, &key);
	if (!decision && key.peer_class != CLASS_ANY) {
		key.peer_class = CLASS_ANY;
		decision = bpf_map_lookup_elem(&weft_rules, &key);
	}
	return decision ? *decision : DECISION(VERDICT_ISOLATED, 0);
}

WEFT_INLINE bool plan_is_hairpin(const struct plan *plan)
{
	return plan->client.ifindex && plan->client.ifindex == plan->server.ifindex;
}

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

/* Policy sees the backend behind a Service, and the client before any source NAT. */
STAGE weft_plan_policy(void)
{
	struct packet *pkt = packet_state();
	struct plan *plan;
	__u32 decision;
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	decision = policy_decide(plan->client.egress_set, &plan->forward.out.daddr, plan->key.proto,
				 plan->forward.out.dport);
	why = policy_enforce(&pkt->egress, decision, plan_is_hairpin(plan));
	if (why || plan->forward.flags & CONN_FROM_NODE)
		return why;
	decision = policy_decide(plan->server.ingress_set, &plan->key.tuple.saddr, plan->key.proto,
				 plan->forward.out.dport);
	return policy_enforce(&pkt->ingress, decision, plan_is_hairpin(plan));
}
