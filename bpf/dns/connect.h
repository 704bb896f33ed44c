/* Policy by name, for a flow: the names that its pod has learned for its destination. */
#pragma once

#include "bpf/dns/grants.h"
#include "bpf/dns/match.h"

WEFT_INLINE bool trial_allows(const struct name_trial *trial)
{
	return DECISION_VERDICT(trial->decision) == VERDICT_ALLOW;
}

/* A resolver that only a namespace's policy vouches for must not open a cluster-wide rule. */
WEFT_INLINE void trial_trust(struct name_trial *trial, bool trusted)
{
	trial->excluded &= ~MATCH_CLUSTER_WIDE;
	trial->excluded |= trusted ? 0 : MATCH_CLUSTER_WIDE;
}

/* Copies a record into work->grant, if it is for the flow's destination and lasts until `tick`. */
SUBPROG weft_grant_read(__u32 number, __u32 way, __u32 tick)
{
	const struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();
	struct locked_bucket *bucket;
	const struct ip_addr *daddr;
	__u64 index = way;

	if (!pkt || !work || !(bucket = bpf_map_lookup_elem(&weft_grants, pod_key(work, number))))
		return OUTCOME_ABSENT;
	daddr = &pkt->flow.orig.out.daddr;
	barrier_var(index);
	bpf_spin_lock(&bucket->lock);
	work->grant = bucket->way[index % GRANT_WAYS];
	bpf_spin_unlock(&bucket->lock);
	if (!work->grant.id)
		return OUTCOME_ABSENT;
	return addr_equal(&work->grant.addr, daddr) && (__s32)(work->grant.expires_tick - tick) >= 0
		       ? 0
		       : OUTCOME_AGAIN;
}

/* Sets work->grant.matched. The trial may improve. */
WEFT_INLINE bool grant_allows(struct dns_work *work)
{
	const struct dns_name *name =
		bpf_map_lookup_elem(&weft_names, pod_key(work, work->grant.id));

	work->grant.matched = weft_name_walk(name, work->trial.automaton);
	trial_trust(&work->trial, work->grant.trusted);
	weft_trial_matches(work->grant.matched);
	return trial_allows(&work->trial);
}

/* A connection keeps the pattern that allowed it, so it outlives the record. */
WEFT_INLINE bool pattern_allows(struct name_trial *trial, __u32 kept)
{
	__u32 slot = kept / 2 & cell_at(trial->automaton, CELL_INDEX_MASK);

	trial->pattern = kept & ~1U;
	trial_trust(trial, kept & 1);
	weft_trial_matches(cell_at(trial->automaton, CELL_INDEX) + 2 * slot);
	trial->pattern = 0;
	return trial_allows(trial);
}

/* Use renews a record, for a client that keeps an address for good. */
WEFT_INLINE void grant_renew(struct dns_work *work, __u32 number)
{
	work->grant.expires_tick = work->tick + work->grace_ticks;
	if (weft_name_keep())
		weft_grant_put(number);
}

/* Prepares the trial of the flow in pkt->flow. */
SUBPROG weft_flow_begin_trial(__u32 port)
{
	const struct name_settings *settings = name_settings();
	struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();
	struct flow *flow;

	if (!pkt || !work || !settings)
		return 0;
	flow = &pkt->flow;
	work->pod = flow->client;
	work->tick = pkt->tick;
	work->salt = settings->salt;
	work->grace_ticks = settings->grace_ticks;
	work->trial.pattern = 0;
	rule_key_fill(&work->trial.key, flow->client.egress_set, &flow->orig.out.daddr,
		      flow->key.proto, port);
	return 0;
}

/*
 * Returns the better of `decision` and what the rules say by name. A connection that is checked
 * again needs only a record that was valid when it began.
 */
SUBPROG weft_flow_decide_by_name(__u32 decision)
{
	struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();
	__u32 number, tick, kept;

	if (!pkt || !work)
		return decision;
	weft_trial_automaton();
	work->trial.decision = decision;
	work->trial.required = 0;
	work->trial.excluded = MATCH_QUERY;
	if (weft_trial_verdict(VARIANT_OUTSIDE) != VERDICT_ALLOW)
		work->trial.excluded |= MATCH_OUTSIDE;
	kept = work->trial.deciding_pattern = pkt->flow.reply.reply.name_pattern;
	if (kept && pattern_allows(&work->trial, kept))
		return work->trial.decision;
	tick = pkt->flow.orig.orig.start_ns >> TICK_SHIFT;
	/* The start was read from a finer clock than the tick that judged it. */
	tick = tick ? tick - 1 : pkt->tick;
	number = address_bucket(work->salt, &pkt->flow.orig.out.daddr);
	for (__u32 way = 0; way < GRANT_WAYS; way++) {
		int why = weft_grant_read(number, way, tick);

		if (why == OUTCOME_ABSENT)
			break;
		if (why || !grant_allows(work))
			continue;
		if (!pkt->flow.orig.orig.start_ns)
			grant_renew(work, number);
		break;
	}
	pkt->flow.reply.reply.name_pattern = work->trial.deciding_pattern;
	return work->trial.decision;
}

/* Takes the egress decision by address, and returns the final one. */
WEFT_INLINE __u32 flow_decide_names(struct flow *flow, __be16 port, __u32 decision)
{
	flow->orig.flags &= ~CONN_DNS_RULE;
	if (!(flow->client.flags & (ENDPOINT_NAME_RULES | ENDPOINT_DNS_RULES)))
		return decision;
	weft_flow_begin_trial(port);
	if (flow->client.flags & ENDPOINT_DNS_RULES &&
	    weft_trial_verdict(VARIANT_RESOLVERS) == VERDICT_ALLOW) {
		flow->orig.flags |= CONN_DNS_RULE;
		flow->reply.flags |= CONN_DNS_RULE;
	}
	if (flow->client.flags & ENDPOINT_NAME_RULES && DECISION_VERDICT(decision) != VERDICT_ALLOW)
		return weft_flow_decide_by_name(decision);
	return decision;
}
