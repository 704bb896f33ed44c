#include "agent/flow/describe.h"

#include <netinet/icmp6.h>
#include <netinet/in.h>
#include <netinet/ip_icmp.h>

/* Over TCP, a length precedes the message, in the same segment or in one of its own. */
static int parse_payload(struct dns_message *out, const struct flow_event *event, size_t size)
{
	const uint8_t *payload = (const uint8_t *)(event + 1);

	size -= sizeof(*event);
	if (event->key.proto != IPPROTO_TCP)
		return dns_parse(out, payload, size);
	if (size > NS_INT16SZ && dns_parse(out, payload + NS_INT16SZ, size - NS_INT16SZ) == 0)
		return 0;
	return dns_parse(out, payload, size);
}

static bool is_denial(uint32_t decision)
{
	return DECISION_VERDICT(decision) != VERDICT_ALLOW;
}

static void describe_verdict(const struct flow_event *event, struct flow *flow)
{
	bool dropped = event->type == EVENT_DROP;
	uint32_t scope = event->key.scope;
	bool arrived = scope == SCOPE_UPLINK || scope == SCOPE_TUNNEL ||
		       (scope == SCOPE_HOST && event->via == VIA_POD);

	if (dropped)
		flow->verdict = FLOW_DROPPED;
	else if (DECISION_VERDICT(event->egress) == VERDICT_AUDIT ||
		 DECISION_VERDICT(event->ingress) == VERDICT_AUDIT)
		flow->verdict = FLOW_AUDIT;

	if (flow->verdict != FLOW_FORWARDED && is_denial(event->egress))
		flow->flags |= FLOW_EGRESS_DENIED;
	if (flow->verdict != FLOW_FORWARDED && is_denial(event->ingress))
		flow->flags |= FLOW_INGRESS_DENIED;

	/* The direction is that of the connection's first packet, or of a policy that denied it. */
	if (event->flags & CONN_REPLY) {
		flow->flags |= FLOW_REPLY;
		arrived = !arrived && event->via != VIA_POD;
	}
	if (!(flow->flags & FLOW_EGRESS_DENIED) && (arrived || flow->flags & FLOW_INGRESS_DENIED))
		flow->flags |= FLOW_INGRESS;
}

static struct flow_name *name_policies(struct naming *naming, uint32_t decision, bool denied)
{
	/* A denial may have been overridden, as when a pod connects to itself. */
	if (is_denial(decision) != denied)
		return NULL;
	return flow_name_ref(naming_policies(naming, decision));
}

static bool involves_service(const struct flow_event *event)
{
	return event->flags & CONN_SERVICE || event->type == EVENT_DROP;
}

static void describe_names(struct naming *naming, const struct flow_event *event, struct flow *flow)
{
	uint64_t when = flow_is_connection(flow) ? event->start_ns : event->time_ns;
	const struct tuple *real = &flow->tuple, *other = &flow->other;
	struct flow_name **names = flow->names;

	names[FLOW_SOURCE] = flow_name_ref(naming_address(naming, &real->saddr, when));
	names[FLOW_DESTINATION] = flow_name_ref(naming_address(naming, &real->daddr, when));
	if (!names[FLOW_DESTINATION])
		names[FLOW_DESTINATION] = flow_name_ref(
			naming_domain(naming, names[FLOW_SOURCE], &real->daddr, when));
	else if (!names[FLOW_SOURCE] && flow->flags & FLOW_REPLY)
		names[FLOW_SOURCE] = flow_name_ref(
			naming_domain(naming, names[FLOW_DESTINATION], &real->saddr, when));

	if (!names[FLOW_DESTINATION] && flow->flags & FLOW_EGRESS_DENIED)
		names[FLOW_DESTINATION] = naming_learned(naming, &real->saddr, &real->daddr);

	if (involves_service(event) && flow->flags & FLOW_REPLY)
		names[FLOW_SERVICE] = flow_name_ref(
			naming_service(naming, &other->saddr, other->sport, flow->proto, when));
	else if (involves_service(event))
		names[FLOW_SERVICE] = flow_name_ref(
			naming_service(naming, &other->daddr, other->dport, flow->proto, when));

	names[FLOW_EGRESS_POLICIES] =
		name_policies(naming, event->egress, flow->flags & FLOW_EGRESS_DENIED);
	names[FLOW_INGRESS_POLICIES] =
		name_policies(naming, event->ingress, flow->flags & FLOW_INGRESS_DENIED);
}

static bool describe_dns(struct naming *naming, const struct flow_event *event, size_t size,
			 struct flow *flow)
{
	struct dns_message message;

	if (parse_payload(&message, event, size) < 0)
		return false;

	/* Only an answer on a connection that the pod opened is believed. */
	if (message.response != !!(event->flags & CONN_REPLY)) {
		flow_name_unref(message.text);
		return false;
	}
	describe_names(naming, event, flow);
	flow->names[FLOW_MESSAGE] = message.text;
	flow->dns_type = message.type;
	flow->dns_rcode = message.rcode;
	flow->dns_ttl = message.ttl;
	if (message.response && flow_name_kind(flow->names[FLOW_DESTINATION]) == NAME_POD)
		naming_learn_dns(naming, flow->names[FLOW_DESTINATION], &message, event->time_ns);
	return true;
}

/* Updates and ends carry no packet headers. An ICMP connection's ports tell its type. */
static void infer_headers(struct flow *flow)
{
	if (flow->proto == IPPROTO_ICMP && flow->tuple.sport)
		flow->icmp_type = ICMP_ECHO;
	if (flow->proto == IPPROTO_ICMPV6 && flow->tuple.sport)
		flow->icmp_type = ICMP6_ECHO_REQUEST;
	if (flow->icmp_type && flow->tuple.sport && flow->tuple.dport)
		flow->icmp_type = ntohs(flow->tuple.sport) - ICMP_TYPE_PORT;
	if (flow->proto == IPPROTO_TCP && flow->event == EVENT_END && flow->reason == END_FIN)
		flow->tcp_flags = TCP_FIN;
	if (flow->proto == IPPROTO_TCP && flow->event == EVENT_END && flow->reason == END_RESET)
		flow->tcp_flags = TCP_RST;
}

/* Whether the connection is tracked nowhere nearer to its client, on this node or another. */
static bool is_nearest_to_client(const struct flow_event *event, const struct flow *flow)
{
	if (event->key.scope < SCOPE_TUNNEL || event->flags & CONN_FROM_NODE)
		return true;
	return event->key.scope != SCOPE_TUNNEL &&
	       flow_name_kind(flow->names[FLOW_SOURCE]) == NAME_WORLD;
}

/* Another node tracks a connection to its own address only if that came tunnelled or encrypted. */
static bool is_nearest_to_server(const struct flow_event *event, const struct flow *flow)
{
	enum name_kind server = flow_name_kind(flow->names[FLOW_DESTINATION]);

	if (event->via == VIA_STACK)
		return server == NAME_HOST || event->key.scope == SCOPE_HOST;
	if (event->via == VIA_UPLINK)
		return server != NAME_POD && !(server == NAME_NODE && event->encrypted);
	return event->via == VIA_POD;
}

/* After an upgrade from format 1, the ring may still hold events without health. */
static const struct health_event *health_of(const struct flow_event *event, size_t size)
{
	if ((event->type != EVENT_UPDATE && event->type != EVENT_END) ||
	    event->key.proto != IPPROTO_TCP || size < sizeof(struct health_event))
		return NULL;
	return (const struct health_event *)event;
}

static void describe_health(const struct health_event *health, struct flow *flow)
{
	flow->tcp[0] = health->total[0];
	flow->tcp[1] = health->total[1];
	flow->failure = health->failure;
	flow->nearest = (is_nearest_to_client(&health->flow, flow) ? NEAREST_CLIENT : 0) |
			(is_nearest_to_server(&health->flow, flow) ? NEAREST_SERVER : 0);
}

bool describe_keep_unreported(const struct flow_event *event, size_t size, struct flow *flow)
{
	const struct health_event *health = health_of(event, size);

	if (!health)
		return false;
	flow->tcp[0] = health->unreported[0];
	flow->tcp[1] = health->unreported[1];
	if (health->connect_reported) {
		flow->handshake_us = 0;
		if (flow->failure == FAILURE_REFUSED || flow->failure == FAILURE_UNANSWERED)
			flow->failure = FAILURE_NONE;
	}
	return true;
}

bool describe_event(struct naming *naming, const struct flow_event *event, size_t size,
		    struct flow *out)
{
	const struct tuple *in = &event->key.tuple;

	if (event->type > EVENT_DNS)
		return false;
	*out = (struct flow){
		.time_ns = event->time_ns,
		.start_ns = event->start_ns,
		.packets = { event->packets[0], event->packets[1] },
		.bytes = { event->bytes[0], event->bytes[1] },
		.tuple = { in->saddr, event->out.daddr, in->sport, event->out.dport },
		.other = { event->out.saddr, in->daddr, event->out.sport, in->dport },
		.handshake_us = event->handshake_us,
		.event = event->type,
		.reason = event->reason,
		.flags = event->encrypted ? FLOW_ENCRYPTED : 0,
		.via = event->via,
		.proto = event->key.proto,
		.tcp_flags = event->tcp_flags,
		.icmp_type = event->icmp_type,
		.icmp_code = event->icmp_code,
	};
	describe_verdict(event, out);
	if (event->type == EVENT_DNS)
		return describe_dns(naming, event, size, out);

	if (event->type == EVENT_DROP && size > sizeof(*event) &&
	    describe_dns(naming, event, size, out))
		return true;
	if (flow_is_connection(out) && event->time_ns > event->start_ns)
		out->duration_ns = event->time_ns - event->start_ns;
	if (event->type == EVENT_UPDATE || event->type == EVENT_END)
		infer_headers(out);
	describe_names(naming, event, out);
	if (health_of(event, size))
		describe_health(health_of(event, size), out);
	return true;
}
