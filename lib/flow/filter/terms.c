/* Each kind of term is a row of one table: how to read its value, and how to test a record. */
#include "lib/flow/filter/terms.h"

#include <errno.h>
#include <fnmatch.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "lib/flow/filter/filter.h"
#include "lib/flow/filter/regex.h"
#include "lib/base/addr.h"
#include "lib/base/text.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789.-"
#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define REGEX_EXPECTED "a regular expression of at most 128 characters and classes"

enum {
	TYPE_TRACE = EVENT_TLS + 1,
	TYPE_L7,
	TYPE_POLICY_VERDICT
};
enum {
	PROTOCOL_ICMP = 5,
	PROTOCOL_DNS
};

static const char *const types[] = { "start", "update", "end", "drop",		 "dns", "http",
				     "tls",   "trace",	"l7",  "policy-verdict", NULL };
static const char *const protocols[] = { "tcp",	 "udp", "sctp", "icmpv4", "icmpv6",
					 "icmp", "dns", "http", "tls",	  NULL };
static const char *const identities[] = { "world", "pod", "host", "remote-node", NULL };
static const char *const directions[] = { "egress", "ingress", NULL };
static const char *const versions[] = { "4", "6", "v4", "v6", NULL };

/* ---- Values ---- */

static bool made_of(const char *text, const char *characters)
{
	return text[strspn(text, characters)] == '\0';
}

static int parse_scoped(struct term *term, const char *scope_characters)
{
	const char *slash = strchr(term->value, '/');

	if (slash) {
		term->name = slash + 1;
		term->scope = strndup(term->value, slash - term->value);
		if (!term->scope)
			return -ENOMEM;
		if (!made_of(term->scope, scope_characters) || (!*term->scope && !*term->name))
			return -EINVAL;
	}
	return made_of(term->name, NAME_CHARACTERS) ? 0 : -EINVAL;
}

static int parse_namespaced(struct term *term)
{
	return parse_scoped(term, NAME_CHARACTERS);
}

static int parse_workload(struct term *term)
{
	return parse_scoped(term, NAME_CHARACTERS LETTERS);
}

static int parse_namespace(struct term *term)
{
	return made_of(term->value, NAME_CHARACTERS) ? 0 : -EINVAL;
}

static int parse_pattern(struct term *term)
{
	size_t size = strlen(term->value);

	if (size > 1 && term->value[size - 1] == '.')
		term->value[size - 1] = '\0';
	return made_of(term->value, NAME_CHARACTERS LETTERS "_*") ? 0 : -EINVAL;
}

static int parse_labels(struct term *term)
{
	return label_query_parse(&term->labels, term->value);
}

static int parse_prefix(struct term *term)
{
	return prefix_parse_or_addr(term->value, &term->prefix);
}

static int parse_port(struct term *term)
{
	int64_t port;

	if (text_parse_int(term->value, 1, UINT16_MAX, &port) < 0)
		return -EINVAL;
	term->number = htons(port);
	return 0;
}

static int parse_tcp_flags(struct term *term)
{
	for (char *rest = term->value; rest;) {
		int bit = flow_word_index(flow_tcp_flags, strsep(&rest, ","));

		if (rest)
			rest[-1] = ',';
		if (bit < 0)
			return -EINVAL;
		term->number |= 1 << bit;
	}
	return 0;
}

static int parse_regex(struct term *term)
{
	return regex_parse(&term->regex, term->value);
}

/* Three digits, or one or two and a plus sign. */
static int parse_status(struct term *term)
{
	const char *text = term->value;

	term->number = (int)strspn(text, "0123456789");
	if (*text < '1' || *text > '5' || term->number > 3)
		return -EINVAL;
	return strcmp(text + term->number, term->number == 3 ? "" : "+") == 0 ? 0 : -EINVAL;
}

static int parse_method(struct term *term)
{
	return made_of(term->value, NAME_CHARACTERS LETTERS "_") ? 0 : -EINVAL;
}

static int refuse(struct term *term)
{
	return -EINVAL;
}

/* ---- Tests of one end ---- */

static const struct flow_name *end_of(const struct subject *subject, enum name_kind kind)
{
	const struct flow *flow = subject->flow;
	const struct flow_name *name = flow->names[subject->side];

	if (kind == NAME_SERVICE) {
		bool serves = (subject->side == FLOW_SOURCE) == !!(flow->flags & FLOW_REPLY);

		return serves ? flow->names[FLOW_SERVICE] : NULL;
	}
	return name && name->kind == kind ? name : NULL;
}

/* As with kubectl, a bare name is in "default" unless a namespace flag says otherwise. */
static bool has_prefix(const struct term *term, const struct subject *subject, enum name_kind kind)
{
	const struct flow_name *name = end_of(subject, kind);
	const char *scope = term->scope ?: subject->names_namespaces ? "" : "default";

	return name && (!*scope || strcmp(scope, name->namespace) == 0) &&
	       strncmp(name->name, term->name, strlen(term->name)) == 0;
}

static bool match_pod(const struct term *term, const struct subject *subject)
{
	return has_prefix(term, subject, NAME_POD);
}

static bool match_service(const struct term *term, const struct subject *subject)
{
	return has_prefix(term, subject, NAME_SERVICE);
}

static bool match_namespace(const struct term *term, const struct subject *subject)
{
	const struct flow_name *pod = end_of(subject, NAME_POD);
	const struct flow_name *service = end_of(subject, NAME_SERVICE);

	return (pod && strcmp(pod->namespace, term->value) == 0) ||
	       (service && strcmp(service->namespace, term->value) == 0);
}

static bool match_any_namespace(const struct term *term, const struct subject *subject)
{
	return end_of(subject, NAME_POD) || end_of(subject, NAME_SERVICE);
}

static bool match_label(const struct term *term, const struct subject *subject)
{
	return label_query_matches(term->labels, subject->flow->names[subject->side]);
}

static bool match_workload(const struct term *term, const struct subject *subject)
{
	const struct flow_name *pod = end_of(subject, NAME_POD);

	return pod && (!*term->name || strcmp(pod->workload, term->name) == 0) &&
	       (!term->scope || !*term->scope || strcasecmp(pod->workload_kind, term->scope) == 0);
}

static bool match_ip(const struct term *term, const struct subject *subject)
{
	const struct flow *flow = subject->flow;

	if (subject->side == FLOW_SOURCE)
		return prefix_contains(&term->prefix, &flow->tuple.saddr) ||
		       prefix_contains(&term->prefix, &flow->other.saddr);
	return prefix_contains(&term->prefix, &flow->tuple.daddr) ||
	       prefix_contains(&term->prefix, &flow->other.daddr);
}

static bool match_port(const struct term *term, const struct subject *subject)
{
	const struct flow *flow = subject->flow;

	if (!flow_has_ports(flow))
		return false;
	if (subject->side == FLOW_SOURCE)
		return flow->tuple.sport == term->number || flow->other.sport == term->number;
	return flow->tuple.dport == term->number || flow->other.dport == term->number;
}

static bool match_fqdn(const struct term *term, const struct subject *subject)
{
	const struct flow_name *domain = end_of(subject, NAME_WORLD);
	const struct flow_name *message = flow_message(subject->flow, NAME_DNS);
	char pattern[FILTER_VALUE_MAX + 2];

	if (domain && fnmatch(term->value, domain->name, FNM_CASEFOLD) == 0)
		return true;
	if (!message || term->sides != (SIDE_SOURCE | SIDE_DESTINATION))
		return false;
	snprintf(pattern, sizeof(pattern), "%s.", term->value);
	return fnmatch(pattern, message->name, FNM_CASEFOLD) == 0;
}

static bool match_identity(const struct term *term, const struct subject *subject)
{
	return (int)flow_name_kind(subject->flow->names[subject->side]) == term->number;
}

/* ---- Tests of the whole record ---- */

static bool match_verdict(const struct term *term, const struct subject *subject)
{
	return subject->flow->verdict == term->number;
}

static bool match_reason(const struct term *term, const struct subject *subject)
{
	return subject->flow->event == EVENT_DROP && subject->flow->reason == term->number;
}

static bool match_type(const struct term *term, const struct subject *subject)
{
	const struct flow *flow = subject->flow;

	if (term->number == TYPE_TRACE)
		return flow_is_connection(flow);
	if (term->number == TYPE_POLICY_VERDICT)
		return (flow->event == EVENT_START || flow->event == EVENT_DROP) &&
		       (flow->names[FLOW_EGRESS_POLICIES] || flow->names[FLOW_INGRESS_POLICIES]);
	return term->number == TYPE_L7 ? flow_is_l7(flow) : flow->event == term->number;
}

static bool match_protocol(const struct term *term, const struct subject *subject)
{
	static const uint8_t numbers[] = { IPPROTO_TCP, IPPROTO_UDP, IPPROTO_SCTP, IPPROTO_ICMP,
					   IPPROTO_ICMPV6 };
	const struct flow *flow = subject->flow;

	if (term->number >= PROTOCOL_DNS)
		return flow->event == EVENT_DNS + term->number - PROTOCOL_DNS;
	if (term->number == PROTOCOL_ICMP)
		return flow->proto == IPPROTO_ICMP || flow->proto == IPPROTO_ICMPV6;
	return flow->proto == numbers[term->number];
}

static bool match_tcp_flags(const struct term *term, const struct subject *subject)
{
	return subject->flow->proto == IPPROTO_TCP &&
	       (subject->flow->tcp_flags & term->number) == term->number;
}

/* A connection between two pods of one node has one record, which stands for both directions. */
static bool match_direction(const struct term *term, const struct subject *subject)
{
	const struct flow *flow = subject->flow;

	if (!term->number)
		return !(flow->flags & FLOW_INGRESS);
	return flow->flags & FLOW_INGRESS || (flow_is_connection(flow) && flow->via == VIA_POD);
}

static bool match_policy(const struct term *term, const struct subject *subject)
{
	for (size_t slot = FLOW_EGRESS_POLICIES; slot <= FLOW_INGRESS_POLICIES; slot++) {
		const struct flow_name *list = subject->flow->names[slot];

		for (size_t i = 0; list && i < list->item_count; i += POLICY_ITEMS)
			if ((!term->scope || strcmp(list->items[i + 1], term->scope) == 0) &&
			    strcmp(list->items[i + 2], term->name) == 0)
				return true;
	}
	return false;
}

static bool match_node(const struct term *term, const struct subject *subject)
{
	return fnmatch(term->value, subject->node, FNM_CASEFOLD) == 0;
}

static bool match_node_label(const struct term *term, const struct subject *subject)
{
	return subject->node_labels && label_query_matches(term->labels, subject->node_labels);
}

static bool match_snat(const struct term *term, const struct subject *subject)
{
	const struct flow *flow = subject->flow;

	return !addr_equal(&flow->tuple.saddr, &flow->other.saddr) &&
	       prefix_contains(&term->prefix, &flow->other.saddr);
}

static bool match_version(const struct term *term, const struct subject *subject)
{
	return (int)addr_family(&subject->flow->tuple.saddr) == term->number % FAMILY_COUNT;
}

static bool match_status(const struct term *term, const struct subject *subject)
{
	char status[8];

	if (subject->flow->event != EVENT_HTTP)
		return false;
	snprintf(status, sizeof(status), "%03u", subject->flow->http_status);
	return strncmp(status, term->value, term->number) == 0;
}

static bool match_method(const struct term *term, const struct subject *subject)
{
	const struct flow_name *http = flow_message(subject->flow, NAME_HTTP);

	return http && strcasecmp(http->items[MESSAGE_METHOD], term->value) == 0;
}

static bool match_path(const struct term *term, const struct subject *subject)
{
	const struct flow_name *http = flow_message(subject->flow, NAME_HTTP);
	const char *host = http ? strstr(http->name, "://") : NULL;

	if (!host)
		return false;
	host += strlen("://");
	return regex_matches(term->regex, host + strcspn(host, "/"));
}

static bool match_url(const struct term *term, const struct subject *subject)
{
	const struct flow_name *http = flow_message(subject->flow, NAME_HTTP);

	return http && regex_matches(term->regex, http->name);
}

static bool match_server_name(const struct term *term, const struct subject *subject)
{
	const struct flow_name *tls = flow_message(subject->flow, NAME_TLS);

	return tls && *tls->name && fnmatch(term->value, tls->name, FNM_CASEFOLD) == 0;
}

const struct term_kind term_kinds[] = {
	{ "pod", true, match_pod, parse_namespaced, "[NAMESPACE/]NAME in lower case", NULL },
	{ "service", true, match_service, parse_namespaced, "[NAMESPACE/]NAME in lower case",
	  NULL },
	{ "namespace", true, match_namespace, parse_namespace, "a name in lower case", NULL },
	{ "all-namespaces", true, match_any_namespace, NULL, NULL, NULL },
	{ "label", true, match_label, parse_labels, "a selector such as app=web,tier in (a,b)",
	  NULL },
	{ "workload", true, match_workload, parse_workload, "[KIND/]NAME", NULL },
	{ "ip", true, match_ip, parse_prefix, "an address or a CIDR", NULL },
	{ "port", true, match_port, parse_port, "a port from 1 to 65535", NULL },
	{ "fqdn", true, match_fqdn, parse_pattern, "a domain name, in which * matches anything",
	  NULL },
	{ "identity", true, match_identity, .words = identities },
	{ "verdict", false, match_verdict, .words = flow_verdicts },
	{ "drop-reason-desc", false, match_reason, .words = flow_drops },
	{ "type", false, match_type, .words = types },
	{ "protocol", false, match_protocol, .words = protocols },
	{ "http-status", false, match_status, parse_status, "a status such as 404, 40+ or 5+",
	  NULL },
	{ "http-method", false, match_method, parse_method, "a method such as GET", NULL },
	{ "http-path", false, match_path, parse_regex, REGEX_EXPECTED, NULL },
	{ "http-url", false, match_url, parse_regex, REGEX_EXPECTED, NULL },
	{ "http-header", false, NULL, refuse, "another filter, since Weft records no headers",
	  NULL },
	{ "tls-server-name", false, match_server_name, parse_pattern,
	  "a domain name, in which * matches anything", NULL },
	{ "tcp-flags", false, match_tcp_flags, parse_tcp_flags, "TCP flags such as SYN,ACK", NULL },
	{ "traffic-direction", false, match_direction, .words = directions },
	{ "policy", false, match_policy, parse_namespaced, "[NAMESPACE/]NAME in lower case", NULL },
	{ "node-name", false, match_node, parse_pattern, "a name, in which * matches anything",
	  NULL },
	{ "node-label", false, match_node_label, parse_labels, "a selector such as agentpool=web",
	  NULL },
	{ "snat-ip", false, match_snat, parse_prefix, "an address or a CIDR", NULL },
	{ "ip-version", false, match_version, .words = versions },
	{},
};
