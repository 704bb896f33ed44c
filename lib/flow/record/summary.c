/* A record in one line for people: the Summary field of its JSON. */
#include <inttypes.h>
#include <netinet/in.h>
#include <stdio.h>

#include "lib/base/addr.h"
#include "lib/base/text.h"
#include "lib/flow/record/dns.h"

static void summarize_dns(char *out, const struct flow *flow)
{
	const struct flow_name *message = flow->names[FLOW_MESSAGE];
	bool reply = flow->flags & FLOW_REPLY;

	snprintf(out, FLOW_SUMMARY_SIZE, "DNS %s %s %s", reply ? "Answer" : "Query", message->name,
		 dns_type_text(flow->dns_type));
	if (!reply)
		return;
	if (flow->dns_rcode || !message->item_count)
		text_append(out, FLOW_SUMMARY_SIZE, " %s",
			    flow->dns_rcode ? dns_rcode_name(flow->dns_rcode) : "NODATA");
	for (size_t i = 1; i < message->item_count; i += 2)
		text_append(out, FLOW_SUMMARY_SIZE, " %s",
			    *message->items[i] ? message->items[i] : message->items[i - 1]);
}

static void summarize_payload(char *out, const struct flow *flow)
{
	const struct flow_name *message = flow->names[FLOW_MESSAGE];
	const char *version = message->items[MESSAGE_VERSION];

	if (message->kind == NAME_TLS)
		snprintf(out, FLOW_SUMMARY_SIZE, "%s handshake%s%s",
			 *version ? version : "Unanswered TLS", *message->name ? " for " : "",
			 message->name);
	else if (flow->flags & FLOW_REPLY)
		snprintf(out, FLOW_SUMMARY_SIZE, "%s %u %" PRIu64 "ms (%s %s)", version,
			 flow->http_status, (uint64_t)(flow->duration_ns / NS_PER_MS),
			 message->items[MESSAGE_METHOD], message->name);
	else
		snprintf(out, FLOW_SUMMARY_SIZE, "%s %s %s", version,
			 message->items[MESSAGE_METHOD], message->name);
}

char *flow_summary(char out[FLOW_SUMMARY_SIZE], const struct flow *flow)
{
	const char *separator = " Flags: ";

	if (flow->names[FLOW_MESSAGE]) {
		(flow_is_payload(flow) ? summarize_payload : summarize_dns)(out, flow);
		return out;
	}
	if (flow->proto == IPPROTO_ICMP || flow->proto == IPPROTO_ICMPV6) {
		snprintf(out, FLOW_SUMMARY_SIZE, "%s type %u code %u", proto_text(flow->proto),
			 flow->icmp_type, flow->icmp_code);
		return out;
	}
	snprintf(out, FLOW_SUMMARY_SIZE, "%s", proto_text(flow->proto));
	for (size_t bit = 0; flow->proto == IPPROTO_TCP && flow_tcp_flags[bit]; bit++) {
		if (flow->tcp_flags & 1 << bit) {
			text_append(out, FLOW_SUMMARY_SIZE, "%s%s", separator, flow_tcp_flags[bit]);
			separator = ", ";
		}
	}
	return out;
}
