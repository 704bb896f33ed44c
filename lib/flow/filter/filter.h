/*
 * Flow filters. A filter is a list of terms, each named after a flag of weft flows, such as
 * pod=cart. A record passes if it matches at least one term of every name, and no negated term.
 */
#pragma once

#include "lib/flow/record/flow.h"
#include "lib/base/json.h"

#define FILTER_TERMS_MAX 64
#define FILTER_VALUE_MAX 1024

/* X(name, letter, value, help). Each also has a from- and a to- form. */
#define FILTERS_OF_ENDS(X)                                                                \
	X("pod", 0, "[NS/]PREFIX", "pods whose name starts so")                           \
	X("namespace", 'n', "NS", "pods and Services in this namespace")                  \
	X("all-namespaces", 'A', NULL, "any pod; names without a namespace match in all") \
	X("label", 'l', "SELECTOR", "pods with these labels: app=web,tier in (a,b)")      \
	X("workload", 0, "[KIND/]NAME", "pods of this workload")                          \
	X("service", 0, "[NS/]PREFIX", "Services whose name starts so")                   \
	X("ip", 0, "ADDRESS|CIDR", "addresses, before or after translation")              \
	X("port", 0, "PORT", "this port, before or after translation")                    \
	X("fqdn", 0, "PATTERN", "DNS names and queries: *.example.com")                   \
	X("identity", 0, "KIND", "world, host or remote-node")

#define FILTERS_OF_FLOWS(X)                                                                    \
	X("verdict", 0, "VERDICT", "FORWARDED, DROPPED or AUDIT")                              \
	X("drop-reason-desc", 0, "REASON", "drops for this reason: POLICY_DENIED")             \
	X("type", 't', "TYPE",                                                                 \
	  "start, update, end, drop, dns, http, tls, trace, l7, policy-verdict")               \
	X("protocol", 0, "PROTOCOL", "tcp, udp, sctp, icmp, icmpv4, icmpv6, dns, http or tls") \
	X("http-status", 0, "CODE", "HTTP responses with this status: 404, or 5+ for 5xx")     \
	X("http-method", 0, "METHOD", "HTTP with this method")                                 \
	X("http-path", 0, "REGEX", "HTTP whose path matches")                                  \
	X("http-url", 0, "REGEX", "HTTP whose URL matches")                                    \
	X("http-header", 0, "NAME:VALUE", "refused, because headers are never recorded")       \
	X("tls-server-name", 0, "PATTERN", "TLS handshakes for these names: *.example.com")    \
	X("tcp-flags", 0, "FLAGS", "all of these TCP flags: SYN,ACK")                          \
	X("traffic-direction", 0, "DIRECTION", "ingress or egress")                            \
	X("policy", 0, "[NS/]NAME", "allowed or denied by this policy")                        \
	X("node-name", 0, "PATTERN", "seen on these nodes")                                    \
	X("node-label", 0, "SELECTOR", "seen on nodes with these labels")                      \
	X("snat-ip", 0, "ADDRESS|CIDR", "with the source translated to these addresses")       \
	X("ip-version", 0, "4|6", "this address family")                                       \
	X("ipv4", '4', NULL, "IPv4")                                                           \
	X("ipv6", '6', NULL, "IPv6")

struct filter;

/* NULL without memory. An empty filter passes everything. */
struct filter *filter_new(void);
void filter_free(struct filter *filter);
DEFINE_AUTO(struct filter *, filter_free)

/* A name may start with "not-". Returns 0, -EINVAL, -E2BIG or -ENOMEM, and says why. */
int filter_add(struct filter *filter, const char *name, const char *value,
	       struct parse_error *error);

/* Records of lost events always pass, since the lost events might have. */
bool filter_matches(const struct filter *filter, const struct flow *flow, const char *node);

/* Whether it tests the node's labels, which records do not hold. */
bool filter_needs_node(const struct filter *filter);

/* Whether it passes either all or none of the records that make up one of the day's totals. */
bool filter_suits_totals(const struct filter *filter);

/* Gives it those labels, in a name of kind NAME_POD. Takes over the reference. */
void filter_set_node(struct filter *filter, struct flow_name *labels);

/* In the order that they were added; NULL past the last. */
const struct term *filter_term(const struct filter *filter, size_t index);

/* Whether that one term matches the record, ignoring its not-, from- or to-. */
bool filter_term_occurs(const struct filter *filter, size_t index, const struct flow *flow,
			const char *node, const struct flow_name *node_labels);
