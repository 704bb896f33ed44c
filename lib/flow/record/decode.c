/* Reads records from JSON, which may come from any file. Absent or malformed fields stay zero. */
#include "lib/flow/record/flow.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/flow/record/dns.h"
#include "lib/base/addr.h"
#include "lib/base/json.h"

#define LABELS_MAX 256
#define POLICIES_MAX 64

static const char *text_of(const cJSON *item)
{
	return cJSON_IsString(item) ? item->valuestring : "";
}

static const cJSON *first_of(const cJSON *json, const char *path)
{
	return cJSON_GetArrayItem(json_get(json, path), 0);
}

static uint8_t get_word(const cJSON *json, const char *path, const char *const *words,
			uint8_t fallback)
{
	int index = flow_word_index(words, json_string(json, path, ""));

	return index < 0 ? fallback : index;
}

static bool has_label(const cJSON *end, const char *label)
{
	const cJSON *item;

	cJSON_ArrayForEach(item, json_get(end, "labels"))
		if (strcmp(text_of(item), label) == 0)
			return true;
	return false;
}

/* Cilium adds labels of its own, which no pod has. */
static bool is_pod_label(const char *text)
{
	return strncmp(text, "k8s:", 4) == 0 && strncmp(text, "k8s:io.cilium.", 14) != 0 &&
	       strncmp(text, "k8s:io.kubernetes.pod.namespace=", 32) != 0;
}

static struct flow_name *read_pod(const cJSON *end)
{
	const cJSON *workload = first_of(end, "workloads");
	const char *items[2 * LABELS_MAX];
	struct name_spec spec = {
		.kind = NAME_POD,
		.namespace = json_string(end, "namespace", ""),
		.name = json_string(end, "pod_name", ""),
		.workload_kind = json_string(workload, "kind", ""),
		.workload = json_string(workload, "name", ""),
		.items = items,
	};
	struct flow_name *name;
	const cJSON *item;

	cJSON_ArrayForEach(item, json_get(end, "labels")) {
		char *value;

		if (!is_pod_label(text_of(item)) || spec.item_count == ARRAY_SIZE(items) ||
		    !(value = strdup(item->valuestring + 4)))
			continue;
		items[spec.item_count++] = strsep(&value, "=");
		items[spec.item_count++] = value;
	}
	name = flow_name_new(&spec);
	for (size_t i = 0; i < spec.item_count; i += 2)
		free((char *)items[i]);
	return name;
}

static struct flow_name *read_end(const cJSON *json, const char *key, const char *names_key)
{
	const cJSON *end = json_get(json, key);
	struct name_spec spec = { .name = json_string(end, "node_name", "") };

	if (json_get(end, "pod_name") || json_get(end, "namespace") ||
	    has_label(end, "k8s:io.kubernetes.pod.namespace"))
		return read_pod(end);
	if (has_label(end, "reserved:host"))
		spec.kind = NAME_HOST;
	else if (has_label(end, "reserved:remote-node"))
		spec.kind = NAME_NODE;
	else if (!*(spec.name = text_of(first_of(json, names_key))))
		return NULL;
	return flow_name_new(&spec);
}

static struct flow_name *read_service(const cJSON *service)
{
	if (!service)
		return NULL;
	return flow_name_new(
		&(struct name_spec){ .kind = NAME_SERVICE,
				     .namespace = json_string(service, "namespace", ""),
				     .name = json_string(service, "name", "") });
}

static struct flow_name *read_policies(const cJSON *list)
{
	const char *items[POLICY_ITEMS * POLICIES_MAX];
	struct name_spec spec = { .kind = NAME_POLICIES, .items = items };
	char rules[POLICIES_MAX][12];
	const cJSON *policy;

	cJSON_ArrayForEach(policy, list) {
		char *rule;

		if (spec.item_count == ARRAY_SIZE(items))
			break;
		rule = rules[spec.item_count / POLICY_ITEMS];
		snprintf(rule, sizeof(rules[0]), "%u", (unsigned int)json_count(policy, "rule"));
		items[spec.item_count++] = json_string(policy, "kind", "");
		items[spec.item_count++] = json_string(policy, "namespace", "");
		items[spec.item_count++] = json_string(policy, "name", "");
		items[spec.item_count++] = json_get(policy, "rule") ? rule : "";
	}
	return spec.item_count ? flow_name_new(&spec) : NULL;
}

static void read_names(struct flow *flow, const cJSON *json)
{
	const cJSON *egress = json_get(json, "egress_denied_by");
	const cJSON *ingress = json_get(json, "ingress_denied_by");
	bool reply = flow->flags & FLOW_REPLY;

	flow->flags |= (egress ? FLOW_EGRESS_DENIED : 0) | (ingress ? FLOW_INGRESS_DENIED : 0);
	flow->names[FLOW_SOURCE] = read_end(json, "source", "source_names");
	flow->names[FLOW_DESTINATION] = read_end(json, "destination", "destination_names");
	flow->names[FLOW_SERVICE] =
		read_service(json_get(json, reply ? "source_service" : "destination_service"));
	flow->names[FLOW_EGRESS_POLICIES] =
		read_policies(egress ? egress : json_get(json, "egress_allowed_by"));
	flow->names[FLOW_INGRESS_POLICIES] =
		read_policies(ingress ? ingress : json_get(json, "ingress_allowed_by"));
}

static void read_dns(struct flow *flow, const cJSON *dns)
{
	const cJSON *cname = first_of(dns, "cnames"), *ip = first_of(dns, "ips"), *type;
	const char *items[2 * DNS_ANSWERS_MAX];
	struct name_spec spec = { .kind = NAME_DNS,
				  .name = json_string(dns, "query", ""),
				  .items = items };

	cJSON_ArrayForEach(type, json_get(dns, "rrtypes")) {
		uint16_t number = dns_type_parse(text_of(type));
		const cJSON **data = number == ns_t_cname ? &cname : &ip;
		bool has_data = number == ns_t_cname || number == ns_t_a || number == ns_t_aaaa;

		if (spec.item_count == ARRAY_SIZE(items))
			break;
		items[spec.item_count++] = text_of(type);
		items[spec.item_count++] = has_data ? text_of(*data) : "";
		if (has_data && *data)
			*data = (*data)->next;
	}
	flow->dns_type = dns_type_parse(text_of(first_of(dns, "qtypes")));
	flow->dns_rcode = json_count(dns, "rcode");
	flow->dns_ttl = json_count(dns, "ttl");
	flow->names[FLOW_MESSAGE] = flow_name_new(&spec);
}

static void read_http(struct flow *flow, const cJSON *l7)
{
	flow->event = EVENT_HTTP;
	flow->http_status = json_count(l7, "http.code");
	/* Hubble writes 64-bit numbers as strings. */
	flow->duration_ns = json_count(l7, "latency_ns")
				    ?: strtoull(json_string(l7, "latency_ns", ""), NULL, 10);
	flow->names[FLOW_MESSAGE] = flow_name_of_http(json_string(l7, "http.protocol", ""),
						      json_string(l7, "http.method", ""),
						      json_string(l7, "http.url", ""));
}

static void read_transport(struct flow *flow, const cJSON *json)
{
	const cJSON *header = first_of(json, "l4");
	const char *name = header && header->string ? header->string : "";

	if (proto_parse(strcmp(name, "ICMPv4") == 0 ? "icmp" : name, &flow->proto) < 0)
		flow->proto = json_count(json, "ip_protocol");
	flow->tuple.sport = htons(json_count(header, "source_port"));
	flow->tuple.dport = htons(json_count(header, "destination_port"));
	flow->icmp_type = json_count(header, "type");
	flow->icmp_code = json_count(header, "code");
	for (size_t bit = 0; flow_tcp_flags[bit]; bit++)
		if (json_bool(json_get(header, "flags"), flow_tcp_flags[bit], false))
			flow->tcp_flags |= 1 << bit;
}

static void read_translation(struct flow *flow, const cJSON *nat)
{
	flow->other = flow->tuple;
	if (addr_parse(json_string(nat, "source", ""), &flow->other.saddr) == 0)
		flow->other.sport = htons(json_count(nat, "source_port"));
	if (addr_parse(json_string(nat, "original_destination", ""), &flow->other.daddr) == 0)
		flow->other.dport = htons(json_count(nat, "original_destination_port"));
}

static void read_connection(struct flow *flow, const cJSON *connection)
{
	if (flow_time_parse(json_string(connection, "start_time", ""), &flow->start_ns) < 0)
		flow->start_ns = 0;
	flow->duration_ns = json_count(connection, "duration_us") * 1000;
	flow->packets[0] = json_count(connection, "packets");
	flow->bytes[0] = json_count(connection, "bytes");
	flow->packets[1] = json_count(connection, "reply_packets");
	flow->bytes[1] = json_count(connection, "reply_bytes");
	flow->handshake_us = json_count(connection, "handshake_rtt_us");
	flow->tcp[0].retransmits = json_count(connection, "retransmits");
	flow->tcp[0].zero_windows = json_count(connection, "zero_windows");
	flow->tcp[1].retransmits = json_count(connection, "reply_retransmits");
	flow->tcp[1].zero_windows = json_count(connection, "reply_zero_windows");
	flow->failure = get_word(connection, "failure", flow_failures, FAILURE_NONE);
	flow->nearest = get_word(connection, "nearest_to", flow_nearest_ends, 0);
	flow->reason = get_word(connection, "end", flow_ends, END_IDLE);
}

int flow_from_json(struct flow *out, const cJSON *json)
{
	const cJSON *dns = json_get(json, "l7.dns");
	struct flow flow = {};

	if (flow_time_parse(json_string(json, "time", ""), &flow.time_ns) < 0 ||
	    addr_parse(json_string(json, "IP.source", "::"), &flow.tuple.saddr) < 0 ||
	    addr_parse(json_string(json, "IP.destination", "::"), &flow.tuple.daddr) < 0)
		return -EINVAL;

	if (json_bool(json, "IP.encrypted", false))
		flow.flags |= FLOW_ENCRYPTED;
	flow.verdict = get_word(json, "verdict", flow_verdicts, FLOW_FORWARDED);
	flow.via = get_word(json, "trace_observation_point", flow_points, VIA_STACK);
	if (json_bool(json, "is_reply", false))
		flow.flags |= FLOW_REPLY;
	if (strcmp(json_string(json, "traffic_direction", ""), "INGRESS") == 0)
		flow.flags |= FLOW_INGRESS;
	read_transport(&flow, json);
	read_translation(&flow, json_get(json, "translation"));
	read_names(&flow, json);

	if (flow.verdict == FLOW_DROPPED) {
		flow.event = EVENT_DROP;
		flow.reason = get_word(json, "drop_reason_desc", flow_drops, DROP_NONE);
		if (dns)
			read_dns(&flow, dns);
	} else if (dns) {
		flow.event = EVENT_DNS;
		read_dns(&flow, dns);
	} else if (json_get(json, "l7.http")) {
		read_http(&flow, json_get(json, "l7"));
	} else if (json_get(json, "l7.tls")) {
		flow.event = EVENT_TLS;
		flow.names[FLOW_MESSAGE] =
			flow_name_of_tls(json_string(json, "l7.tls.version", ""),
					 json_string(json, "l7.tls.server_name", ""));
	} else {
		flow.event = get_word(json, "event", flow_events, EVENT_UPDATE);
		if (!flow_is_connection(&flow))
			flow.event = EVENT_UPDATE;
		read_connection(&flow, json_get(json, "connection"));
	}
	*out = flow;
	return 0;
}
