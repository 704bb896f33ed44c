/* Writes records as JSON. Every field that Hubble has keeps its name there, capitals included. */
#include "lib/flow/record/flow.h"

#include <inttypes.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/flow/record/dns.h"
#include "lib/base/addr.h"

/* The numbers of Cilium's monitor messages and reserved identities. */
enum {
	MONITOR_DROP = 1,
	MONITOR_TRACE = 4,
	MONITOR_L7 = 129
};
enum {
	IDENTITY_HOST = 1,
	IDENTITY_WORLD = 2,
	IDENTITY_REMOTE_NODE = 6
};

#define LABEL_TEXT_SIZE 2100

/* The key must be a literal, because it is not copied. */
static cJSON *add(cJSON *object, const char *key, cJSON *value)
{
	if (cJSON_AddItemToObjectCS(object, key, value))
		return value;
	cJSON_Delete(value);
	return NULL;
}

static void add_text(cJSON *object, const char *key, const char *text)
{
	if (*text)
		add(object, key, cJSON_CreateString(text));
}

/* A double would round large counts. */
static void add_count(cJSON *object, const char *key, uint64_t count)
{
	char digits[24];

	snprintf(digits, sizeof(digits), "%" PRIu64, count);
	add(object, key, cJSON_CreateRaw(digits));
}

static void add_time(cJSON *object, const char *key, uint64_t time_ns)
{
	char text[FLOW_TIME_SIZE];

	add_text(object, key, flow_time_format(text, time_ns));
}

/* Appends to a list, which it makes on first use. */
static cJSON *push(cJSON *object, const char *key, cJSON *value)
{
	cJSON *list = cJSON_GetObjectItemCaseSensitive(object, key);

	if (cJSON_AddItemToArray(list ? list : add(object, key, cJSON_CreateArray()), value))
		return value;
	cJSON_Delete(value);
	return NULL;
}

static void push_label(cJSON *object, const char *key, const char *value)
{
	char text[LABEL_TEXT_SIZE];

	snprintf(text, sizeof(text), "k8s:%s%s%s", key, *value ? "=" : "", value);
	push(object, "labels", cJSON_CreateString(text));
}

static void add_reserved(cJSON *object, unsigned int identity, const char *label)
{
	add_count(object, "identity", identity);
	push(object, "labels", cJSON_CreateString(label));
}

static void add_end(cJSON *json, const char *key, const char *names_key,
		    const struct flow_name *name)
{
	cJSON *end = add(json, key, cJSON_CreateObject());

	if (flow_name_kind(name) == NAME_WORLD) {
		add_reserved(end, IDENTITY_WORLD, "reserved:world");
		if (name)
			push(json, names_key, cJSON_CreateString(name->name));
		return;
	}
	if (name->kind != NAME_POD) {
		if (name->kind == NAME_HOST)
			add_reserved(end, IDENTITY_HOST, "reserved:host");
		else
			add_reserved(end, IDENTITY_REMOTE_NODE, "reserved:remote-node");
		add_text(end, "node_name", name->name);
		return;
	}
	add_text(end, "namespace", name->namespace);
	for (size_t i = 0; i + 1 < name->item_count; i += 2)
		push_label(end, name->items[i], name->items[i + 1]);
	push_label(end, "io.kubernetes.pod.namespace", name->namespace);
	add_text(end, "pod_name", name->name);
	if (*name->workload) {
		cJSON *workload = push(end, "workloads", cJSON_CreateObject());

		add_text(workload, "name", name->workload);
		add_text(workload, "kind", name->workload_kind);
	}
}

static void add_network(cJSON *json, const struct flow *flow)
{
	cJSON *ip = add(json, "IP", cJSON_CreateObject());

	add_text(ip, "source", addr_text(&flow->tuple.saddr));
	if (!addr_equal(&flow->tuple.saddr, &flow->other.saddr))
		add_text(ip, "source_xlated", addr_text(&flow->other.saddr));
	add_text(ip, "destination", addr_text(&flow->tuple.daddr));
	add_text(ip, "ipVersion", family_name(addr_family(&flow->tuple.saddr)));
	if (flow->flags & FLOW_ENCRYPTED)
		add(ip, "encrypted", cJSON_CreateTrue());
}

static void add_transport(cJSON *json, const struct flow *flow)
{
	cJSON *l4, *header, *flags;

	if (flow->proto == IPPROTO_ICMP || flow->proto == IPPROTO_ICMPV6) {
		l4 = add(json, "l4", cJSON_CreateObject());
		header = add(l4, flow->proto == IPPROTO_ICMP ? "ICMPv4" : "ICMPv6",
			     cJSON_CreateObject());
		add_count(header, "type", flow->icmp_type);
		add_count(header, "code", flow->icmp_code);
		return;
	}
	if (!flow_has_ports(flow)) {
		add_count(json, "ip_protocol", flow->proto);
		return;
	}
	l4 = add(json, "l4", cJSON_CreateObject());
	header = cJSON_AddObjectToObject(l4, proto_text(flow->proto));
	add_count(header, "source_port", ntohs(flow->tuple.sport));
	add_count(header, "destination_port", ntohs(flow->tuple.dport));
	if (flow->proto != IPPROTO_TCP || !flow->tcp_flags)
		return;
	flags = add(header, "flags", cJSON_CreateObject());
	for (size_t bit = 0; flow_tcp_flags[bit]; bit++)
		if (flow->tcp_flags & 1 << bit)
			add(flags, flow_tcp_flags[bit], cJSON_CreateTrue());
}

static void add_translation(cJSON *json, const struct flow *flow)
{
	const struct tuple *real = &flow->tuple, *other = &flow->other;
	bool source = !addr_equal(&real->saddr, &other->saddr) || real->sport != other->sport;
	bool destination = !addr_equal(&real->daddr, &other->daddr) || real->dport != other->dport;
	cJSON *nat;

	if (!source && !destination)
		return;
	nat = add(json, "translation", cJSON_CreateObject());
	if (source) {
		add_text(nat, "source", addr_text(&other->saddr));
		add_count(nat, "source_port", ntohs(other->sport));
	}
	if (destination) {
		add_text(nat, "original_destination", addr_text(&other->daddr));
		add_count(nat, "original_destination_port", ntohs(other->dport));
	}
}

static void add_dns(cJSON *dns, const struct flow *flow)
{
	const struct flow_name *message = flow->names[FLOW_MESSAGE];

	add_text(dns, "query", message->name);
	push(dns, "qtypes", cJSON_CreateString(dns_type_text(flow->dns_type)));
	if (flow->dns_rcode)
		add_count(dns, "rcode", flow->dns_rcode);
	if (flow->dns_ttl)
		add_count(dns, "ttl", flow->dns_ttl);
	for (size_t i = 0; i + 1 < message->item_count; i += 2) {
		const char *type = message->items[i], *data = message->items[i + 1];

		push(dns, "rrtypes", cJSON_CreateString(type));
		if (*data)
			push(dns, strcmp(type, "CNAME") == 0 ? "cnames" : "ips",
			     cJSON_CreateString(data));
	}
}

static void add_http(cJSON *http, const struct flow *flow)
{
	const struct flow_name *message = flow->names[FLOW_MESSAGE];

	if (flow->http_status)
		add_count(http, "code", flow->http_status);
	add_text(http, "method", message->items[MESSAGE_METHOD]);
	add_text(http, "url", message->name);
	add_text(http, "protocol", message->items[MESSAGE_VERSION]);
}

static void add_message(cJSON *json, const struct flow *flow)
{
	const struct flow_name *message = flow->names[FLOW_MESSAGE];
	cJSON *l7 = add(json, "l7", cJSON_CreateObject());

	add_text(l7, "type", flow->flags & FLOW_REPLY ? "RESPONSE" : "REQUEST");
	if (message->kind == NAME_HTTP) {
		if (flow->duration_ns)
			add_count(l7, "latency_ns", flow->duration_ns);
		add_http(add(l7, "http", cJSON_CreateObject()), flow);
	} else if (message->kind == NAME_TLS) {
		cJSON *tls = add(l7, "tls", cJSON_CreateObject());

		add_text(tls, "server_name", message->name);
		add_text(tls, "version", message->items[MESSAGE_VERSION]);
	} else {
		add_dns(add(l7, "dns", cJSON_CreateObject()), flow);
	}
}

static void add_policies(cJSON *json, const char *key, const struct flow_name *policies)
{
	for (size_t i = 0; policies && i < policies->item_count; i += POLICY_ITEMS) {
		cJSON *policy = push(json, key, cJSON_CreateObject());

		add_text(policy, "name", policies->items[i + 2]);
		add_text(policy, "namespace", policies->items[i + 1]);
		add_text(policy, "kind", policies->items[i]);
		if (*policies->items[i + 3])
			add_count(policy, "rule", strtoul(policies->items[i + 3], NULL, 10));
	}
}

static void add_health(cJSON *connection, const struct flow *flow)
{
	for (size_t reply = 0; reply < 2; reply++) {
		const struct tcp_counts *counts = &flow->tcp[reply];

		if (counts->retransmits)
			add_count(connection, reply ? "reply_retransmits" : "retransmits",
				  counts->retransmits);
		if (counts->zero_windows)
			add_count(connection, reply ? "reply_zero_windows" : "zero_windows",
				  counts->zero_windows);
	}
	add_text(connection, "failure", flow_word(flow_failures, flow->failure));
	add_text(connection, "nearest_to", flow_word(flow_nearest_ends, flow->nearest));
}

static void add_connection(cJSON *json, const struct flow *flow)
{
	cJSON *connection = add(json, "connection", cJSON_CreateObject());

	add_time(connection, "start_time", flow->start_ns);
	add_count(connection, "duration_us", flow->duration_ns / 1000);
	add_count(connection, "packets", flow->packets[0]);
	add_count(connection, "bytes", flow->bytes[0]);
	add_count(connection, "reply_packets", flow->packets[1]);
	add_count(connection, "reply_bytes", flow->bytes[1]);
	if (flow->handshake_us)
		add_count(connection, "handshake_rtt_us", flow->handshake_us);
	add_health(connection, flow);
	if (flow->event == EVENT_END)
		add_text(connection, "end", flow_word(flow_ends, flow->reason));
}

static void add_event_type(cJSON *json, const struct flow *flow)
{
#define X(name, number, meaning) number,
	static const uint16_t drop_numbers[] = { 0, DROP_REASONS(X) };
#undef X
	static const uint8_t trace_points[] = {
		[VIA_STACK] = 3, [VIA_POD] = 0, [VIA_TUNNEL] = 4, [VIA_UPLINK] = 11
	};
	cJSON *type = add(json, "event_type", cJSON_CreateObject());

	if (flow->event == EVENT_DROP) {
		unsigned int reason = flow->reason < DROP_COUNT ? flow->reason : DROP_NONE;

		add_count(type, "type", MONITOR_DROP);
		add_count(type, "sub_type", drop_numbers[reason]);
		add_count(json, "drop_reason", drop_numbers[reason]);
		add_text(json, "drop_reason_desc", flow_drops[reason]);
		return;
	}
	add_count(type, "type", flow_is_l7(flow) ? MONITOR_L7 : MONITOR_TRACE);
	if (flow->via >= ARRAY_SIZE(trace_points))
		return;
	if (!flow_is_l7(flow) && trace_points[flow->via])
		add_count(type, "sub_type", trace_points[flow->via]);
	add_text(json, "trace_observation_point", flow_points[flow->via]);
}

static void add_names(cJSON *json, const struct flow *flow)
{
	const struct flow_name *service = flow->names[FLOW_SERVICE];

	add_end(json, "source", "source_names", flow->names[FLOW_SOURCE]);
	add_end(json, "destination", "destination_names", flow->names[FLOW_DESTINATION]);
	if (service) {
		cJSON *object = add(
			json, flow->flags & FLOW_REPLY ? "source_service" : "destination_service",
			cJSON_CreateObject());

		add_text(object, "name", service->name);
		add_text(object, "namespace", service->namespace);
	}
	add_policies(json,
		     flow->flags & FLOW_EGRESS_DENIED ? "egress_denied_by" : "egress_allowed_by",
		     flow->names[FLOW_EGRESS_POLICIES]);
	add_policies(json,
		     flow->flags & FLOW_INGRESS_DENIED ? "ingress_denied_by" : "ingress_allowed_by",
		     flow->names[FLOW_INGRESS_POLICIES]);
}

/* A version 8 UUID: the agent's random instance, then the record's number. */
static void add_uuid(cJSON *json, uint64_t instance, uint64_t number)
{
	char text[40];

	snprintf(text, sizeof(text), "%08x-%04x-8%03x-8%03x-%012" PRIx64,
		 (unsigned int)(instance >> 32), (unsigned int)(instance >> 16 & 0xffff),
		 (unsigned int)(instance & 0xfff), (unsigned int)(number >> 48 & 0xfff),
		 number & 0xffffffffffff);
	add_text(json, "uuid", text);
}

cJSON *flow_loss_to_json(const char *source, uint64_t count, const char *node, uint64_t time_ns)
{
	cJSON *line = cJSON_CreateObject();
	cJSON *lost = add(line, "lost_events", cJSON_CreateObject());

	add_text(lost, "source", source);
	add_count(lost, "num_events_lost", count);
	add_text(line, "node_name", node);
	add_time(line, "time", time_ns);
	return line;
}

cJSON *flow_to_json(const struct flow *flow, const struct flow_origin *origin, uint64_t number)
{
	char summary[FLOW_SUMMARY_SIZE];
	cJSON *line, *json;

	if (flow->event == EVENT_LOST)
		return flow_loss_to_json("PERF_EVENT_RING_BUFFER", flow->packets[0], origin->node,
					 flow->time_ns);
	line = cJSON_CreateObject();
	json = add(line, "flow", cJSON_CreateObject());
	add_time(json, "time", flow->time_ns);
	add_uuid(json, origin->instance, number);
	add_text(json, "event", flow_word(flow_events, flow->event));
	add_text(json, "verdict", flow_word(flow_verdicts, flow->verdict));
	add_network(json, flow);
	add_transport(json, flow);
	add_translation(json, flow);
	add_names(json, flow);
	add_text(json, "Type", flow_is_l7(flow) ? "L7" : "L3_L4");
	add_text(json, "node_name", origin->node);
	add_event_type(json, flow);
	add_text(json, "traffic_direction", flow->flags & FLOW_INGRESS ? "INGRESS" : "EGRESS");
	add(json, "is_reply", cJSON_CreateBool(flow->flags & FLOW_REPLY));
	if (flow->names[FLOW_MESSAGE])
		add_message(json, flow);
	if (flow_is_connection(flow))
		add_connection(json, flow);
	add_text(json, "Summary", flow_summary(summary, flow));
	add_text(line, "node_name", origin->node);
	add_time(line, "time", flow->time_ns);
	return line;
}
