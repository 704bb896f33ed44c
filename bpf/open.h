/* A flow's first packet: deciding about it, and making its two entries. */
#pragma once

#include "nat.h"
#include "port.h"
#include "socket_frontend.h"
#include "uplink_filter.h"

WEFT_INLINE bool may_be_frontend(const struct packet *pkt)
{
	if (pkt->hook == HOOK_TO_POD || pkt->hook == HOOK_TO_TUNNEL)
		return false;
	return !plan_is_outside(&pkt->plan) || !endpoint_find(&pkt->head.key.tuple.daddr);
}

WEFT_INLINE int open_decide(struct __sk_buff *skb, struct packet *pkt)
{
	int why = weft_plan_source();

	if (pkt->head.key.scope == SCOPE_TUNNEL &&
	    (why || pkt->plan.reply.peer != pkt->outer_source))
		return DROP_TUNNEL_SOURCE_MISMATCH;
	if (why)
		return why;
	if (may_be_frontend(pkt)) {
		why = weft_plan_service();
		if (why == OUTCOME_AGAIN)
			why = weft_plan_service();
		if (why)
			return why == OUTCOME_AGAIN ? DROP_STALE_OR_UNROUTABLE_IP : why;
	}
	why = weft_socket_move(skb) ?: weft_plan_route(skb) ?: weft_plan_policy();
	return why ?: weft_plan_nat() ?: weft_socket_source(skb);
}

/* The count to raise once the entries exist, or NULL if there can be none. */
WEFT_INLINE __s32 *quota_find(__u32 account)
{
	__s32 *used = bpf_map_lookup_elem(&weft_quotas, &account);
	__s32 zero = 0;

	if (used)
		return used;
	/* This also fails when another CPU has just made the entry. */
	bpf_map_update_elem(&weft_quotas, &account, &zero, BPF_NOEXIST);
	return bpf_map_lookup_elem(&weft_quotas, &account);
}

WEFT_INLINE bool quota_is_spent(const struct node_state *node, const struct plan *plan,
				const __s32 *unanswered, const __s32 *tentative)
{
	bool is_pod = scope_is_pod(plan->key.scope) || plan->forward.flags & CONN_FROM_REMOTE_POD;

	if (tentative && node->tentative_quota && *tentative >= (__s32)node->tentative_quota)
		return true;
	return unanswered && *unanswered >= (__s32)(is_pod ? node->pod_quota : node->shared_quota);
}

WEFT_INLINE void open_fill(struct __sk_buff *skb, struct packet *pkt)
{
	struct conn_value *forward = &pkt->plan.forward;
	struct conn_value *reply = &pkt->plan.reply;

	forward->generation = pkt->generation;
	forward->seen_tick = pkt->tick;
	forward->flags |= CONN_TENTATIVE;
	forward->packets = 1;
	forward->bytes = frame_size(skb, &pkt->head);
	forward->forward.start_ns = bpf_ktime_get_ns();
	forward->forward.egress = pkt->egress;
	forward->forward.ingress = pkt->ingress;
	if (pkt->head.tcp_flags & TCP_RST) {
		forward->sent = SENT_RST;
		forward->phase = PHASE_CLOSED;
	}

	tuple_reverse(&reply->out, &pkt->head.key.tuple);
	reply->generation = pkt->generation;
	reply->seen_tick = pkt->tick;
	reply->flags |= CONN_REPLY | (forward->flags & (CONN_SERVICE | CONN_FROM_NODE));
	reply->phase = forward->phase;
	reply->reply.last_ns = forward->forward.start_ns;

	/* Replies leave by the same uplink, or reach the stack by it, to pass its source filter. */
	if (on_uplink(pkt) && !reply->ifindex)
		reply->ifindex = skb->ifindex;
	if (pkt->hook == HOOK_FROM_UPLINK)
		bpf_skb_load_bytes(skb, ETH_ALEN, reply->mac, ETH_ALEN);
}

WEFT_INLINE void open_report(struct __sk_buff *skb, const struct node_state *node,
			     struct packet *pkt)
{
	const struct frontend_key *dialled = NULL;
	struct counters *counters = counters_get();
	struct flow_event *event = &pkt->event.flow;

	if (counters)
		counters->connections++;
	if (!(node->flags & NODE_REPORT_FLOWS))
		return;
	event_describe_conn(event, EVENT_START, &pkt->plan.key, &pkt->plan.forward,
			    &pkt->plan.reply);
	event_add_headers(event, &pkt->head);
	event->time_ns = event->start_ns;
	if (event->flags & CONN_FROM_NODE)
		dialled = frontend_dialled(skb, &pkt->plan.key);
	if (!dialled) {
		report_send(event, sizeof(*event));
		return;
	}
	((struct dialled_event *)event)->frontend = *dialled;
	report_send(event, sizeof(struct dialled_event));
}

/* OUTCOME_AGAIN means that another CPU has just opened the same flow. */
STAGE weft_open_insert(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	__s32 *unanswered, *tentative;
	struct plan *plan;
	__u32 account;
	int error; /* not long: before Linux 6.4, map helpers do not extend its sign */
	int why;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	if (plan->key.scope == SCOPE_TUNNEL && plan->source_kind == ROUTE_PODS)
		plan->forward.flags |= CONN_FROM_REMOTE_POD;
	account = quota_account(&plan->key, plan->forward.flags);
	unanswered = quota_find(account);
	tentative = quota_find(account | ACCOUNT_TENTATIVE);
	if (quota_is_spent(node, plan, unanswered, tentative))
		return DROP_CONNECTION_QUOTA_EXCEEDED;
	open_fill(skb, pkt);
	why = port_claim(skb, &pkt->head);
	if (why)
		return why;

	error = bpf_map_update_elem(&weft_conns, &plan->key, &plan->forward, BPF_NOEXIST);
	if (error) {
		bpf_map_delete_elem(&weft_conns, &plan->reply_key);
		return error == -EEXIST ? OUTCOME_AGAIN : DROP_CT_MAP_INSERTION_FAILED;
	}
	if (unanswered && plan->forward.phase == PHASE_OPENING)
		__sync_fetch_and_add(unanswered, 1);
	if (tentative)
		__sync_fetch_and_add(tentative, 1);
	open_report(skb, node, pkt);
	return 0;
}

STAGE weft_open(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	if (on_uplink(pkt) && !weft_uplink_wants(skb))
		return OUTCOME_PASS;
	plan_from_packet(skb, pkt);
	pkt->egress = 0;
	pkt->ingress = 0;
	why = open_decide(skb, pkt) ?: weft_open_insert(skb);
	conn_copy_way(&pkt->conn, &pkt->plan.forward);
	return why;
}
