/*
 * A flow's first packet, which netfilter calls NEW. flow_resolve() decides what happens to the
 * flow, and the rest of the file stores that decision as two entries. Start at weft_conn_create().
 */
#pragma once

#include "bpf/conntrack/ended.h"
#include "bpf/conntrack/host_flows.h"
#include "bpf/flow/snat.h"
#include "bpf/flow/uplink_filter.h"
#include "bpf/service/dnat.h"
#include "bpf/service/socket_frontend.h"

/* An insert into a full table is tried this often, with an eviction before each retry. */
#define INSERT_TRIES 8

/* A packet that is already on its way to a pod or a gateway is never addressed to a Service. */
WEFT_INLINE bool may_be_frontend(const struct packet *pkt)
{
	if (pkt->hook == HOOK_TO_POD || pkt->hook == HOOK_TO_TUNNEL || came_by_egress_hop(pkt))
		return false;
	return !flow_is_from_outside(&pkt->flow) || !endpoint_find(&pkt->head.key.tuple.daddr);
}

/*
 * The steps in order. DNAT comes before routing and policy, which therefore see the backend. SNAT
 * comes last, so that policy sees the real client.
 */
WEFT_INLINE int flow_resolve(struct __sk_buff *skb, struct packet *pkt)
{
	int why = weft_flow_check_source();

	if (pkt->head.key.scope == SCOPE_TUNNEL &&
	    (why || pkt->flow.reply.peer != pkt->outer_source))
		return DROP_TUNNEL_SOURCE_MISMATCH;
	if (why)
		return why;
	if (may_be_frontend(pkt)) {
		why = weft_flow_dnat();
		if (why == OUTCOME_AGAIN)
			why = weft_flow_dnat();
		if (why)
			return why == OUTCOME_AGAIN ? DROP_STALE_OR_UNROUTABLE_IP : why;
	}
	why = weft_socket_failover(skb);
	if (why)
		return why;
	why = weft_flow_route(skb);
	if (why)
		return egress_explain_drop(why);
	why = weft_flow_check_policy();
	if (why)
		return why;
	why = weft_flow_snat();
	if (why)
		return why;
	return weft_loopback_snat(skb);
}

/* Completes both entries with their clocks, counters, TCP state and owner. */
SUBPROG weft_create_fill(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct conn_value *orig, *reply;

	if (!pkt || !node)
		return 0;
	orig = &pkt->flow.orig;
	reply = &pkt->flow.reply;
	orig->generation = pkt->generation;
	orig->seen_tick = pkt->tick;
	orig->packets = 1;
	orig->bytes = frame_size(skb, &pkt->head);
	orig->orig.start_ns = bpf_ktime_get_ns();
	orig->orig.egress = pkt->egress;
	orig->orig.ingress = pkt->ingress;
	if (pkt->head.tcp_flags & TCP_RST) {
		orig->sent = SENT_RST;
		orig->phase = PHASE_CLOSED;
		orig->awaited = AWAITED_AFTER_RST;
	} else {
		orig->sent = SENT_SEQ | (is_syn(&pkt->head) ? SENT_SYN : 0);
	}
	orig->next_seq = tcp_end(&pkt->head);
	orig->ack = bpf_ntohl(pkt->head.tcp_ack);
	if (pkt->flow.key.scope == SCOPE_HOST)
		orig->forwarded_from = pkt->flow.client.ifindex;
	owner_of(&orig->owner, &pkt->flow.key, orig, pkt->flow.source_kind);

	tuple_reverse(&reply->out, &pkt->head.key.tuple);
	reply->generation = pkt->generation;
	reply->seen_tick = pkt->tick;
	reply->flags |=
		CONN_REPLY | (orig->flags & (CONN_SERVICE | CONN_FROM_NODE | CONN_EGRESS_GATEWAY));
	reply->phase = orig->phase;
	reply->owner = orig->owner;
	reply->reply.last_ns = orig->orig.start_ns;
	orig->encrypted |= was_decrypted(skb, node);
	reply->encrypted = was_decrypted(skb, node);

	/* Replies use the same uplink, outward or into the stack, to satisfy rp_filter. */
	if (on_uplink(pkt) && !reply->ifindex)
		reply->ifindex = skb->ifindex;
	if (pkt->hook == HOOK_FROM_UPLINK)
		bpf_skb_load_bytes(skb, ETH_ALEN, reply->mac, ETH_ALEN);
	return 0;
}

WEFT_INLINE void create_report(struct __sk_buff *skb, const struct node_state *node,
			       struct packet *pkt)
{
	const struct frontend_key *frontend = NULL;
	struct counters *counters = counters_get();
	struct flow_event *event = &pkt->event.flow;

	if (counters)
		counters->connections++;
	if (!(node->flags & NODE_REPORT_FLOWS))
		return;
	event_describe_conn(event, EVENT_START, &pkt->flow.key, &pkt->flow.orig, &pkt->flow.reply);
	event_add_headers(event, &pkt->head);
	event->time_ns = event->start_ns;
	if (event->flags & CONN_FROM_NODE)
		frontend = socket_frontend_find(skb, &pkt->flow.key);
	if (!frontend) {
		report_send(event, sizeof(*event));
		return;
	}
	((struct socket_lb_event *)event)->frontend = *frontend;
	report_send(event, sizeof(struct socket_lb_event));
}

/*
 * Another CPU has inserted the original key in the meantime. If it chose another translation,
 * OUTCOME_AGAIN says to use its entries. If it chose the same, OUTCOME_PASS says to send the packet
 * as resolved.
 *
 * When both ends send their first packets at once, each CPU's reply entry has the other's original
 * key. The CPU whose key hashes lower then overwrites the entry at that key, and gets 0.
 */
SUBPROG weft_create_resolve_clash(void)
{
	const struct packet *pkt = packet_state();
	const struct conn_value *theirs, *mine;
	const struct flow *flow;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	theirs = bpf_map_lookup_elem(&weft_conns, &flow->key);
	if (!theirs || !conn_has_reverse_key(theirs, &flow->key, &flow->reply_key)) {
		bpf_map_delete_elem(&weft_conns, &flow->reply_key);
		return OUTCOME_AGAIN;
	}
	mine = bpf_map_lookup_elem(&weft_conns, &flow->reply_key);
	if (!mine || !(mine->flags & theirs->flags & CONN_REPLY) ||
	    key_hash(&flow->key, 0) > key_hash(&flow->reply_key, 0))
		return OUTCOME_PASS;
	return (int)bpf_map_update_elem(&weft_conns, &flow->key, &flow->orig, BPF_ANY)
		       ? OUTCOME_PASS
		       : 0;
}

/* Inserts both entries. OUTCOME_AGAIN means that another CPU has just created the same flow. */
SUBPROG weft_create_insert(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct flow *flow;
	int why; /* not long: before Linux 6.4, map helpers do not extend the sign of an error */

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	why = port_claim(skb, &pkt->head);
	if (why)
		return why;

	weft_queue_push(&flow->key, &flow->orig);
	why = bpf_map_update_elem(&weft_conns, &flow->key, &flow->orig, BPF_NOEXIST);
	if (why && why != -EEXIST) {
		bpf_map_delete_elem(&weft_conns, &flow->reply_key);
		return DROP_CT_MAP_INSERTION_FAILED;
	}
	if (why)
		why = weft_create_resolve_clash();
	if (why)
		return why == OUTCOME_PASS ? 0 : why;
	weft_usage_add(&flow->orig.owner, 0, 1);
	create_report(skb, node, pkt);
	return 0;
}

/* Only TCP is refused for its quota. Other flows over their quota pass, but stay evictable. */
WEFT_INLINE int create_within_quota(struct __sk_buff *skb, struct packet *pkt)
{
	const struct conn_owner *owner = &pkt->flow.orig.owner;
	const struct conn_usage *usage = usage_get();
	int why = DROP_CT_MAP_INSERTION_FAILED;

	if (!usage)
		return DROP_IMPOSSIBLE;
	if (pkt->flow.key.proto == IPPROTO_TCP && !quota_admits(usage, owner, 1))
		return quota_room(usage) > 0 ? DROP_CONNECTION_QUOTA_EXCEEDED : why;

	for (int failed = 0; failed < INSERT_TRIES && why == DROP_CT_MAP_INSERTION_FAILED;
	     failed++) {
		if (failed || table_is_nearly_full(usage))
			weft_make_room(owner->sender, failed);
		why = weft_create_insert(skb);
	}
	weft_queue_trim(owner->sender);
	weft_queue_trim(QUEUE_ESTABLISHED);
	return why;
}

WEFT_INLINE bool uplink_packet_is_ours(struct __sk_buff *skb, const struct packet *pkt)
{
	const struct headers *head = &pkt->head;

	if (pkt->hook == HOOK_TO_UPLINK &&
	    (!host_flow_has_socket(skb, head) || has_syn_fin_or_rst(head) || weft_old_format) &&
	    weft_host_flow_reserve(skb))
		return true;
	return weft_uplink_needs_tracking(skb);
}

/* Fills pkt->conn. OUTCOME_PASS means that the flow is the host's own, and is not tracked. */
SUBPROG weft_conn_create(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	if (on_uplink(pkt) && !uplink_packet_is_ours(skb, pkt))
		return OUTCOME_PASS;
	if (is_midstream(&pkt->head) && weft_ended_has_packet())
		return OUTCOME_CONSUMED;
	why = may_be_egress_probe(pkt) ? weft_egress_probe(skb) : OUTCOME_ABSENT;
	if (why != OUTCOME_ABSENT)
		return why;
	flow_from_packet(skb, pkt);
	pkt->egress = 0;
	pkt->ingress = 0;
	why = flow_resolve(skb, pkt);
	if (!why) {
		weft_create_fill(skb);
		why = create_within_quota(skb, pkt);
	}
	conn_copy_forwarding(&pkt->conn, &pkt->flow.orig);
	return why;
}
