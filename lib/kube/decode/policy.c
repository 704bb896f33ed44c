/*
 * Decodes NetworkPolicy and ClusterNetworkPolicy into the one rule model, struct kube_policy. What
 * cannot be read fails closed: a faulty rule allows nothing, and a faulty subject selects at least
 * the pods that it might have meant.
 */
#include <netinet/in.h>
#include <string.h>

#include "lib/kube/decode/decoder.h"
#include "lib/base/addr.h"

#define PRIORITY_MAX 1000

/* ---- Rules that fail closed ---- */

static void set_only_peer(struct decoder *d, struct kube_rule *rule, decode_item_fn *read)
{
	struct decode_list list = decode_list_start(d, sizeof(*rule->peers));

	decode_list_add(d, &list, NULL, read);
	rule->peers = decode_list_end(d, &list, &rule->peer_count);
	rule->ports = NULL;
	rule->port_count = 0;
}

/* A peer that matches no pod: its label must have one of an empty list of values. */
static bool make_nobody(struct decoder *d, const cJSON *value, void *item)
{
	size_t mark = d->held_count;
	struct selector_term term = { .key = decode_intern(d, "weft.io/unreadable-rule") };
	struct kube_peer *peer = item;

	peer->kind = KUBE_PEER_PODS;
	peer->same_namespace = true;
	peer->selector.terms = decode_seal(d, mark, &term, sizeof(term));
	peer->selector.count = 1;
	return true;
}

static bool make_unknown(struct decoder *d, const cJSON *value, void *item)
{
	((struct kube_peer *)item)->kind = KUBE_PEER_UNKNOWN;
	return true;
}

/* ---- NetworkPolicy ---- */

static void read_ip_block(struct decoder *d, const cJSON *block, struct kube_peer *peer)
{
	peer->kind = KUBE_PEER_NETWORK;
	decode_only(d, block, WORDS("cidr", "except"));
	if (!decode_require(d, block, "cidr") ||
	    !decode_prefix_item(d, decode_member(d, block, "cidr"), &peer->cidr))
		return;
	peer->except = decode_items(d, block, "except", sizeof(*peer->except), decode_prefix_item,
				    &peer->except_count);
	for (size_t i = 0; d->from_file && i < peer->except_count; i++) {
		if (!prefix_covers(&peer->cidr, &peer->except[i]))
			decode_fail(d, decode_member(d, block, "except"), "%s is not within %s",
				    prefix_text(&peer->except[i]), prefix_text(&peer->cidr));
	}
}

static bool read_peer(struct decoder *d, const cJSON *value, void *item)
{
	const cJSON *block = decode_mapping(d, value, "ipBlock");
	bool pods = decode_member(d, value, "podSelector");
	bool namespaces = decode_member(d, value, "namespaceSelector");
	struct kube_peer *peer = item;

	decode_is_mapping(d, value);
	decode_only(d, value, WORDS("podSelector", "namespaceSelector", "ipBlock"));
	if (!block == !(pods || namespaces)) {
		decode_fail(d, value, "needs either an ipBlock, or selectors ({} selects all)");
	} else if (block) {
		read_ip_block(d, block, peer);
	} else {
		peer->kind = KUBE_PEER_PODS;
		peer->same_namespace = !namespaces;
		peer->namespaces = decode_selector(d, value, "namespaceSelector");
		peer->selector = decode_selector(d, value, "podSelector");
	}
	return true;
}

static bool read_port(struct decoder *d, const cJSON *value, void *item)
{
	const cJSON *number = decode_member(d, value, "port");
	int end = decode_int(d, value, "endPort", 1, UINT16_MAX);
	struct kube_rule_port *port = item;

	decode_is_mapping(d, value);
	decode_only(d, value, WORDS("protocol", "port", "endPort"));
	port->protocol = decode_protocol(d, value);
	port->name = decode_intern(d, json_string(number, "", ""));
	if (!number) {
		port->last = UINT16_MAX;
	} else if (!cJSON_IsString(number)) {
		port->first = decode_int(d, value, "port", 1, UINT16_MAX);
		port->last = end ?: port->first;
	} else if (!port->name[strspn(port->name, "0123456789")]) {
		decode_fail(d, number, "a port's name needs a letter; write a number unquoted");
	}
	if (end && (!port->first || end < port->first))
		decode_fail(d, value, "endPort needs a numeric port that is not above it");
	return true;
}

static bool read_rule(struct decoder *d, const cJSON *value, const char *peers,
		      struct kube_rule *rule)
{
	unsigned int faults = d->faults;

	/* A bare "-" is an empty rule to the API server too. */
	if (!cJSON_IsNull(value))
		decode_is_mapping(d, value);
	decode_only(d, value, WORDS(peers, "ports"));
	rule->name = decode_intern(d, "");
	rule->action = KUBE_ACCEPT;
	rule->peers =
		decode_items(d, value, peers, sizeof(*rule->peers), read_peer, &rule->peer_count);
	rule->ports =
		decode_items(d, value, "ports", sizeof(*rule->ports), read_port, &rule->port_count);
	if (d->faults != faults)
		set_only_peer(d, rule, make_nobody);
	return true;
}

static bool read_ingress_rule(struct decoder *d, const cJSON *value, void *item)
{
	return read_rule(d, value, "from", item);
}

static bool read_egress_rule(struct decoder *d, const cJSON *value, void *item)
{
	return read_rule(d, value, "to", item);
}

static struct kube_rules read_rules(struct decoder *d, const cJSON *spec, const char *key,
				    decode_item_fn *read)
{
	struct kube_rules rules;

	rules.items = decode_items(d, spec, key, sizeof(*rules.items), read, &rules.count);
	return rules;
}

static void read_policy_types(struct decoder *d, const cJSON *spec, struct kube_policy_spec *policy)
{
	const cJSON *types = decode_array(d, spec, "policyTypes");
	const cJSON *egress = decode_array(d, spec, "egress");
	const cJSON *type;

	if (!types || !types->child) {
		policy->isolates_ingress = true;
		policy->isolates_egress = egress && egress->child;
	}
	cJSON_ArrayForEach(type, types) {
		if (decode_choice(d, type, WORDS("Ingress", "Egress")))
			policy->isolates_egress = true;
		else
			policy->isolates_ingress = true;
	}
}

static void read_only_spec(struct decoder *d, const cJSON *spec, decode_item_fn *read,
			   struct kube_policy *policy)
{
	struct decode_list list = decode_list_start(d, sizeof(*policy->specs));

	decode_list_add(d, &list, spec, read);
	policy->specs = decode_list_end(d, &list, &policy->spec_count);
}

static bool read_spec(struct decoder *d, const cJSON *spec, void *item)
{
	struct kube_policy_spec *policy = item;

	decode_only(d, spec, WORDS("podSelector", "policyTypes", "ingress", "egress"));
	read_policy_types(d, spec, policy);
	if (d->faults)
		policy->isolates_ingress = policy->isolates_egress = true;
	policy->subject.pods = decode_selector(d, spec, "podSelector");
	if (d->faults)
		return true;

	if (policy->isolates_ingress)
		policy->ingress = read_rules(d, spec, "ingress", read_ingress_rule);
	if (policy->isolates_egress)
		policy->egress = read_rules(d, spec, "egress", read_egress_rule);
	return true;
}

void decode_policy(struct decoder *d, struct kube_object *object)
{
	const cJSON *spec = decode_mapping(d, d->root, "spec");
	struct kube_policy *policy = (struct kube_policy *)object;

	decode_only(d, d->root, WORDS("apiVersion", "kind", "metadata", "spec", "status"));
	policy->tier = KUBE_TIER_NAMESPACE;
	read_only_spec(d, spec, read_spec, policy);
}

/* ---- ClusterNetworkPolicy ---- */

/* For a mapping that must have exactly one of these keys: returns that member. */
static const cJSON *read_union(struct decoder *d, const cJSON *value, const char *const *keys)
{
	const cJSON *member = decode_is_mapping(d, value) ? value->child : NULL;

	decode_only(d, value, keys);
	for (; member && !member->next && !cJSON_IsNull(member) && *keys; keys++) {
		if (strcmp(member->string, *keys) == 0)
			return member;
	}
	decode_fail(d, value, "needs exactly one field that Weft knows");
	return NULL;
}

static bool is(const cJSON *member, const char *key)
{
	return member && strcmp(member->string, key) == 0;
}

/* `namespaces` or `pods`, as a subject or a peer has them. */
static void read_pod_set(struct decoder *d, const cJSON *value, struct selector *namespaces,
			 struct selector *pods)
{
	const cJSON *both = decode_mapping(d, value, "pods");

	decode_only(d, both, WORDS("namespaceSelector", "podSelector"));
	*namespaces = both ? decode_selector(d, both, "namespaceSelector")
			   : decode_selector(d, value, "namespaces");
	*pods = decode_selector(d, both, "podSelector");
}

static bool read_network(struct decoder *d, const cJSON *value, void *item)
{
	struct kube_peer *peer = item;

	peer->kind = KUBE_PEER_NETWORK;
	return decode_prefix_item(d, value, &peer->cidr);
}

static bool read_domain_name(struct decoder *d, const cJSON *value, void *item)
{
	return decode_name_pattern(d, value, KUBE_NAMES_STANDARD, item);
}

static bool read_cluster_peer(struct decoder *d, const cJSON *value, void *item)
{
	struct kube_peer *peer = item;

	if (is(value->child, "nodes")) {
		peer->kind = KUBE_PEER_NODES;
		peer->selector = decode_selector(d, value, "nodes");
	} else if (is(value->child, "domainNames")) {
		peer->kind = KUBE_PEER_DOMAINS;
		peer->domains = decode_items(d, value, "domainNames", sizeof(*peer->domains),
					     read_domain_name, &peer->domain_count);
	} else {
		peer->kind = KUBE_PEER_PODS;
		read_pod_set(d, value, &peer->namespaces, &peer->selector);
	}
	return true;
}

static void read_cluster_peers(struct decoder *d, const cJSON *value, const char *key,
			       const char *const *kinds, struct kube_rule *rule)
{
	struct decode_list list = decode_list_start(d, sizeof(*rule->peers));
	const cJSON *peers = decode_array(d, value, key);
	const cJSON *peer;

	cJSON_ArrayForEach(peer, peers) {
		const cJSON *member = read_union(d, peer, kinds);

		if (is(member, "networks"))
			decode_list_add_each(d, &list, decode_array(d, peer, "networks"),
					     read_network);
		else if (member)
			decode_list_add(d, &list, peer, read_cluster_peer);
	}
	rule->peers = decode_list_end(d, &list, &rule->peer_count);
	if (!rule->peer_count)
		decode_fail(d, value, "\"%s\" needs at least one peer", key);
}

static void read_destination_port(struct decoder *d, const cJSON *value,
				  struct kube_rule_port *port)
{
	const cJSON *member = read_union(d, value, WORDS("number", "range"));

	if (is(member, "number")) {
		port->first = port->last = decode_int(d, value, "number", 1, UINT16_MAX);
	} else if (decode_is_mapping(d, member)) {
		decode_only(d, member, WORDS("start", "end"));
		port->first = decode_int(d, member, "start", 1, UINT16_MAX);
		port->last = decode_int(d, member, "end", 1, UINT16_MAX);
		if (!port->first || port->last < port->first)
			decode_fail(d, member, "needs a start, and an end that is not below it");
	}
}

static bool read_protocol(struct decoder *d, const cJSON *value, void *item)
{
	const cJSON *member =
		read_union(d, value, WORDS("tcp", "udp", "sctp", "destinationNamedPort"));
	const cJSON *destination = decode_mapping(d, member, "destinationPort");
	struct kube_rule_port *port = item;

	port->name = decode_string(d, value, "destinationNamedPort");
	if (is(member, "destinationNamedPort")) {
		if (!*port->name)
			decode_fail(d, member, "is empty");
		return true;
	}
	if (!decode_is_mapping(d, member))
		return false;
	decode_only(d, member, WORDS("destinationPort"));
	proto_parse(member->string, &port->protocol);
	port->last = UINT16_MAX;
	if (destination)
		read_destination_port(d, destination, port);
	return true;
}

static bool read_cluster_rule(struct decoder *d, const cJSON *value, const char *peers,
			      const char *const *kinds, struct kube_rule *rule)
{
	unsigned int faults = d->faults;

	decode_is_mapping(d, value);
	decode_only(d, value, WORDS("name", "action", peers, "protocols"));
	rule->action = decode_enum(d, value, "action", WORDS("Accept", "Deny", "Pass"));
	if (!*decode_text(d, value, "action"))
		decode_fail(d, value, "\"action\" is missing");
	if (d->faults != faults)
		rule->action = KUBE_DENY;
	rule->name = decode_string(d, value, "name");
	read_cluster_peers(d, value, peers, kinds, rule);
	rule->ports = decode_items(d, value, "protocols", sizeof(*rule->ports), read_protocol,
				   &rule->port_count);
	/* Drafts of this version had these in place of "protocols". Ignoring one would widen. */
	if (decode_member(d, value, "ports") || decode_member(d, value, "match"))
		decode_fail(d, value, "comes from a CRD that is older than v0.2.0");
	if (d->faults != faults || (d->deny_only && rule->action == KUBE_ACCEPT))
		set_only_peer(d, rule, make_unknown);
	else if (d->deny_only)
		rule->action = KUBE_DENY;
	return true;
}

static bool read_cluster_ingress_rule(struct decoder *d, const cJSON *value, void *item)
{
	return read_cluster_rule(d, value, "from", WORDS("namespaces", "pods"), item);
}

static bool read_cluster_egress_rule(struct decoder *d, const cJSON *value, void *item)
{
	return read_cluster_rule(d, value, "to",
				 WORDS("namespaces", "pods", "nodes", "networks", "domainNames"),
				 item);
}

static bool read_cluster_spec(struct decoder *d, const cJSON *spec, void *item)
{
	const cJSON *subject = decode_mapping(d, spec, "subject");
	struct kube_policy_spec *policy = item;

	read_union(d, subject, WORDS("namespaces", "pods"));
	read_pod_set(d, subject, &policy->subject.namespaces, &policy->subject.pods);
	d->deny_only = d->faults;

	policy->ingress = read_rules(d, spec, "ingress", read_cluster_ingress_rule);
	policy->egress = read_rules(d, spec, "egress", read_cluster_egress_rule);
	return true;
}

void decode_cluster_policy(struct decoder *d, struct kube_object *object)
{
	const cJSON *spec = decode_mapping(d, d->root, "spec");
	struct kube_policy *policy = (struct kube_policy *)object;

	decode_require(d, d->root, "spec");
	decode_only(d, spec, WORDS("tier", "priority", "subject", "ingress", "egress"));
	decode_require(d, spec, "tier");
	decode_require(d, spec, "priority");
	decode_require(d, spec, "subject");
	policy->tier = KUBE_TIER_ADMIN;
	if (decode_enum(d, spec, "tier", WORDS("Admin", "Baseline")))
		policy->tier = KUBE_TIER_BASELINE;
	policy->priority = decode_int(d, spec, "priority", 0, PRIORITY_MAX);
	read_only_spec(d, spec, read_cluster_spec, policy);
}
