#include "tools/cli/flow/words.h"

#include <inttypes.h>
#include <netinet/in.h>

#include "lib/base/addr.h"
#include "tools/cli/core/cli.h"

#define append(cell, ...) text_append(cell, FLOW_WORDS_SIZE, __VA_ARGS__)

static void append_end(char *cell, const struct flow *flow, const struct flow_name *name,
		       const struct ip_addr *addr, __be16 port)
{
	if (!name || !*name->name) {
		append(cell, "%s",
		       flow_has_ports(flow) ? addr_port_text(addr, port) : addr_text(addr));
		return;
	}
	if (name->kind == NAME_SERVICE || name->kind == NAME_HOST || name->kind == NAME_NODE)
		append(cell, name->kind == NAME_SERVICE ? "svc/" : "node/");
	append(cell, "%s%s%s", name->namespace, *name->namespace ? "/" : "", name->name);
	if (flow_has_ports(flow))
		append(cell, ":%u", ntohs(port));
}

static void append_policies(char *cell, const char *side, const struct flow_name *policies,
			    bool denied)
{
	for (size_t i = 0; policies && i < policies->item_count; i += POLICY_ITEMS) {
		const char *namespace = policies->items[i + 1];

		if (!i)
			append(cell, ", %s %s by", side, denied ? "denied" : "allowed");
		append(cell, " %s%s%s", namespace, *namespace ? "/" : "", policies->items[i + 2]);
	}
}

static void append_counts(char *cell, const struct flow *flow)
{
	char duration[DURATION_TEXT_SIZE];

	if (flow->event == EVENT_END)
		append(cell, "%s end (%s) after", proto_text(flow->proto),
		       flow->failure ? flow_word(flow_failures, flow->failure)
				     : flow_word(flow_ends, flow->reason));
	else
		append(cell, "%s open for", proto_text(flow->proto));
	append(cell, " %s, sent %s, received %s, packets %" PRIu64 "/%" PRIu64,
	       text_format_duration(duration, flow->duration_ns / NS_PER_MS),
	       bytes_text(flow->bytes[0]), bytes_text(flow->bytes[1]), flow->packets[0],
	       flow->packets[1]);
	if (flow->handshake_us)
		append(cell, ", handshake %.2f ms", flow->handshake_us / 1000.0);
	if (flow->tcp[0].retransmits || flow->tcp[1].retransmits)
		append(cell, ", retransmits %u/%u", flow->tcp[0].retransmits,
		       flow->tcp[1].retransmits);
	if (flow->tcp[0].zero_windows || flow->tcp[1].zero_windows)
		append(cell, ", zero windows %u/%u", flow->tcp[0].zero_windows,
		       flow->tcp[1].zero_windows);
}

void flow_words_detail(char cell[FLOW_WORDS_SIZE], const struct flow *flow, bool numeric)
{
	const struct tuple *real = &flow->tuple, *other = &flow->other;
	const struct flow_name *service = numeric ? NULL : flow->names[FLOW_SERVICE];
	char summary[FLOW_SUMMARY_SIZE];

	*cell = '\0';
	if (flow->event == EVENT_DROP)
		append(cell, "%s (%s)", flow_word(flow_drops, flow->reason),
		       flow_summary(summary, flow));
	else if (flow->event == EVENT_START && flow_has_ports(flow))
		append(cell, "%s start", proto_text(flow->proto));
	else if (flow->start_ns && flow->event != EVENT_START)
		append_counts(cell, flow);
	else
		append(cell, "%s", flow_summary(summary, flow));
	if (flow->event != EVENT_START && flow->event != EVENT_DROP)
		return;

	if (!(flow->flags & FLOW_REPLY) && !addr_equal(&real->daddr, &other->daddr)) {
		append(cell, ", via ");
		append_end(cell, flow, service, &other->daddr, other->dport);
	}
	if (!addr_equal(&real->saddr, &other->saddr)) {
		append(cell, ", as ");
		append_end(cell, flow, NULL, &other->saddr, other->sport);
	}
	append_policies(cell, "egress", flow->names[FLOW_EGRESS_POLICIES],
			flow->flags & FLOW_EGRESS_DENIED);
	append_policies(cell, "ingress", flow->names[FLOW_INGRESS_POLICIES],
			flow->flags & FLOW_INGRESS_DENIED);
}

void flow_words_end(char cell[FLOW_WORDS_SIZE], const struct flow *flow, bool client, bool numeric)
{
	const struct tuple *tuple = &flow->tuple;
	bool reply = flow->flags & FLOW_REPLY, sender = client != reply;
	const struct flow_name *name = flow->names[sender ? FLOW_SOURCE : FLOW_DESTINATION];

	if (!name && !client && !reply && addr_equal(&tuple->daddr, &flow->other.daddr))
		name = flow->names[FLOW_SERVICE];
	*cell = '\0';
	append_end(cell, flow, numeric ? NULL : name, sender ? &tuple->saddr : &tuple->daddr,
		   sender ? tuple->sport : tuple->dport);
}
