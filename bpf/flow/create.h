/* A flow's first packet: deciding about it, and making its two entries. */
#pragma once

#include "bpf/conntrack/host_flows.h"
#include "bpf/flow/snat.h"
#include "bpf/flow/uplink_filter.h"
#include "bpf/service/socket_frontend.h"

/* A full table is given this many chances to make room. */
#define INSERT_TRIES 8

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

STAGE weft_open_fill(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	struct conn_value *forward, *reply;

	if (!pkt)
		return 0;
	forward = &pkt->plan.forward;
	reply = &pkt->plan.reply;
	forward->generation = pkt->generation;
	forward->seen_tick = pkt->tick;
	forward->packets = 1;
	forward->bytes = frame_size(skb, &pkt->head);
	forward->forward.start_ns = bpf_ktime_get_ns();
	forward->forward.egress = pkt->egress;
	forward->forward.ingress = pkt->ingress;
	if (pkt->head.tcp_flags & TCP_RST) {
		forward->sent = SENT_RST;
		forward->phase = PHASE_CLOSED;
		forward->awaited = AWAITED_DISPROOF;
	} else {
		forward->sent = SENT_NUMBERS;
	}
	forward->next_seq = tcp_end(&pkt->head);
	forward->ack = bpf_ntohl(pkt->head.tcp_ack);
	if (pkt->plan.key.scope == SCOPE_HOST)
		forward->forwarded_from = pkt->plan.client.ifindex;
	owner_of(&forward->owner, &pkt->plan.key, forward, pkt->plan.source_kind);

	tuple_reverse(&reply->out, &pkt->head.key.tuple);
	reply->generation = pkt->generation;
	reply->seen_tick = pkt->tick;
	reply->flags |= CONN_REPLY | (forward->flags & (CONN_SERVICE | CONN_FROM_NODE));
	reply->phase = forward->phase;
	reply->owner = forward->owner;
	reply->reply.last_ns = forward->forward.start_ns;

	/* Replies leave by the same uplink, or reach the stack by it, to pass its source filter. */
	if (on_uplink(pkt) && !reply->ifindex)
		reply->ifindex = skb->ifindex;
	if (pkt->hook == HOOK_FROM_UPLINK)
		bpf_skb_load_bytes(skb, ETH_ALEN, reply->mac, ETH_ALEN);
	return 0;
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

/*
 * Another CPU has taken the forward key in the meantime. If it planned another translation,
 * OUTCOME_AGAIN says to use its entries. If it planned the same, OUTCOME_PASS says to send the
 * packet as planned.
 *
 * When both ends send their first packets at once, each CPU's reply entry has the other's forward
 * key. The one whose key hashes lower then takes its own back, and gets 0.
 */
STAGE weft_open_settle_race(void)
{
	const struct packet *pkt = packet_state();
	const struct conn_value *theirs, *mine;
	const struct plan *plan;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	theirs = bpf_map_lookup_elem(&weft_conns, &plan->key);
	if (!theirs || !conn_leads_to(theirs, &plan->key, &plan->reply_key)) {
		bpf_map_delete_elem(&weft_conns, &plan->reply_key);
		return OUTCOME_AGAIN;
	}
	mine = bpf_map_lookup_elem(&weft_conns, &plan->reply_key);
	if (!mine || !(mine->flags & theirs->flags & CONN_REPLY) ||
	    key_hash(&plan->key, 0) > key_hash(&plan->reply_key, 0))
		return OUTCOME_PASS;
	return (int)bpf_map_update_elem(&weft_conns, &plan->key, &plan->forward, BPF_ANY)
		       ? OUTCOME_PASS
		       : 0;
}

/* OUTCOME_AGAIN means that another CPU has just opened the same flow. */
STAGE weft_open_insert(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct plan *plan;
	int why; /* not long: before Linux 6.4, map helpers do not extend the sign of an error */

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	why = port_claim(skb, &pkt->head);
	if (why)
		return why;

	weft_queue_push(&plan->key, &plan->forward);
	why = bpf_map_update_elem(&weft_conns, &plan->key, &plan->forward, BPF_NOEXIST);
	if (why && why != -EEXIST) {
		bpf_map_delete_elem(&weft_conns, &plan->reply_key);
		return DROP_CT_MAP_INSERTION_FAILED;
	}
	if (why)
		why = weft_open_settle_race();
	if (why)
		return why == OUTCOME_PASS ? 0 : why;
	weft_usage_add(&plan->forward.owner, 0, 1);
	open_report(skb, node, pkt);
	return 0;
}

/* Only TCP is refused for its share. Other flows pass, and merely stay evictable. */
WEFT_INLINE int open_admit(struct __sk_buff *skb, struct packet *pkt)
{
	const struct conn_owner *owner = &pkt->plan.forward.owner;
	const struct conn_usage *usage = usage_get();
	int why = DROP_CT_MAP_INSERTION_FAILED;

	if (!usage)
		return DROP_IMPOSSIBLE;
	if (pkt->plan.key.proto == IPPROTO_TCP && !usage_admits(usage, owner, 1))
		return usage_room(usage) > 0 ? DROP_CONNECTION_QUOTA_EXCEEDED : why;

	for (int failed = 0; failed < INSERT_TRIES && why == DROP_CT_MAP_INSERTION_FAILED;
	     failed++) {
		if (failed || table_is_crowded(usage))
			weft_make_room(owner->sender, failed);
		why = weft_open_insert(skb);
	}
	weft_queue_trim(owner->sender);
	weft_queue_trim(QUEUE_ESTABLISHED);
	return why;
}

WEFT_INLINE bool uplink_needs_entries(struct __sk_buff *skb, const struct packet *pkt)
{
	const struct headers *head = &pkt->head;

	if (pkt->hook == HOOK_TO_UPLINK &&
	    (!host_flow_has_socket(skb, head) || moves_tcp_state(head) || weft_old_format) &&
	    weft_host_flow(skb))
		return true;
	return weft_uplink_wants(skb);
}

STAGE weft_open(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	if (on_uplink(pkt) && !uplink_needs_entries(skb, pkt))
		return OUTCOME_PASS;
	plan_from_packet(skb, pkt);
	pkt->egress = 0;
	pkt->ingress = 0;
	why = open_decide(skb, pkt);
	if (!why) {
		weft_open_fill(skb);
		why = open_admit(skb, pkt);
	}
	conn_copy_way(&pkt->conn, &pkt->plan.forward);
	return why;
}
