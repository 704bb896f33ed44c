/*
 * Decodes CiliumNetworkPolicy and CiliumClusterwideNetworkPolicy into the one rule model. What
 * cannot be read or enforced never widens access, and leaves an error or a remark on the policy.
 *
 * A definition of these kinds may keep fields that Weft does not know, and ignoring one could
 * widen a rule. So an unknown field is a fault even in an object from the API server.
 */
#include <stdio.h>
#include <string.h>

#include "lib/kube/decode/cilium.h"

/* ---- Items ---- */

static bool has_items(struct decoder *d, const cJSON *mapping, const char *key)
{
	const cJSON *list = decode_array(d, mapping, key);

	return list && list->child;
}

static void check_item_keys(struct cilium_reader *r, const cJSON *item)
{
	const char *const *const keys[2][2] = {
		{ WORDS(CILIUM_INGRESS_PEERS, "fromRequires", "toPorts", "icmps", "authentication"),
		  WORDS(CILIUM_INGRESS_PEERS, "fromRequires", "toPorts", "icmps") },
		{ WORDS(CILIUM_EGRESS_PEERS, "toRequires", "toPorts", "icmps", "authentication",
			"toFQDNs"),
		  WORDS(CILIUM_EGRESS_PEERS, "toRequires", "toPorts", "icmps") },
	};

	if (!cJSON_IsNull(item))
		decode_is_mapping(r->d, item);
	decode_only(r->d, item, keys[r->egress][r->deny]);
	if (has_items(r->d, item, "toPorts") && has_items(r->d, item, "icmps"))
		decode_fail(r->d, item, "toPorts and icmps need an item each");
}

static bool needs_authentication(struct cilium_reader *r, const cJSON *item)
{
	const cJSON *authentication = decode_mapping(r->d, item, "authentication");

	decode_only(r->d, authentication, WORDS("mode"));
	if (!decode_enum(r->d, authentication, "mode",
			 WORDS("disabled", "required", "test-always-fail")))
		return false;
	cilium_remark(r, true, "Weft has no mutual authentication, so this allows nothing");
	return true;
}

/* A requirement narrows what other policies allow, so only a deny is sure not to widen. */
static void add_requirement(struct cilium_reader *r, const cJSON *item, struct kube_rule *rule,
			    struct decode_list *rules)
{
	const char *key = r->egress ? "toRequires" : "fromRequires";

	if (!has_items(r->d, item, key))
		return;
	cilium_remark(r, true, "%s, which Cilium 1.19 removed, denies every pod", key);
	rule->action = KUBE_DENY;
	cilium_set_only_peer(r->d, rule, KUBE_PEER_PODS);
	decode_list_push(r->d, rules, rule);
}

/*
 * Adds a rule for each kind of port. Traffic that Cilium would put through a check that Weft lacks
 * gets no rule if the policy isolates, and otherwise a rule that denies it.
 */
static void add_rules(struct cilium_reader *r, const cJSON *item, bool isolates,
		      struct kube_rule *rule, struct decode_list *rules)
{
	bool has_ports = has_items(r->d, item, "toPorts") || has_items(r->d, item, "icmps");
	bool authenticated = needs_authentication(r, item);

	cilium_read_peers(r, item, has_ports, rule);
	for (enum cilium_ports kind = 0; kind < (has_ports ? PORTS_KIND_COUNT : 1); kind++) {
		bool unchecked = authenticated || kind == PORTS_OF_PROXY;

		cilium_read_ports(r, item, kind, rule);
		if ((has_ports && !rule->port_count) || (unchecked && isolates))
			continue;
		rule->action = r->deny || unchecked ? KUBE_DENY : KUBE_ACCEPT;
		if (rule->action == KUBE_DENY || !r->allows_nothing)
			decode_list_push(r->d, rules, rule);
	}
	rule->ports = NULL;
	rule->port_count = 0;
}

/* A faulty item allows nothing, or if it is a deny, denies everything. */
static void add_item(struct cilium_reader *r, const cJSON *item, uint32_t index, bool isolates,
		     struct decode_list *rules)
{
	unsigned int faults = r->d->faults;
	size_t count = rules->count;
	struct kube_rule rule;

	memset(&rule, 0, sizeof(rule));
	rule.name = decode_intern(r->d, "");
	rule.place = decode_intern(r->d, r->place);
	rule.index = index;
	rule.binds_host = r->deny && !r->egress;
	check_item_keys(r, item);
	add_rules(r, item, isolates, &rule, rules);
	if (r->d->faults != faults) {
		rules->count = count;
		rule.action = r->deny ? KUBE_DENY : KUBE_ACCEPT;
		cilium_set_only_peer(r->d, &rule, KUBE_PEER_UNKNOWN);
		decode_list_push(r->d, rules, &rule);
	}
	add_requirement(r, item, &rule, rules);
}

/* Any item isolates its direction, even one that denies, unless enableDefaultDeny says not to. */
static struct kube_rules read_direction(struct cilium_reader *r, const cJSON *spec,
					const char *prefix, bool *isolates)
{
	const char *keys[] = { r->egress ? "egress" : "ingress",
			       r->egress ? "egressDeny" : "ingressDeny" };
	const cJSON *default_deny = decode_mapping(r->d, spec, "enableDefaultDeny");
	struct decode_list list = decode_list_start(r->d, sizeof(struct kube_rule));
	unsigned int faults = r->d->faults;
	bool has_any = has_items(r->d, spec, keys[0]);
	struct kube_rules rules;

	has_any |= has_items(r->d, spec, keys[1]);
	*isolates = decode_bool(r->d, default_deny, keys[0], true) && has_any;
	if (r->d->faults != faults)
		*isolates = r->allows_nothing = true;
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
		const cJSON *items = decode_array(r->d, spec, keys[i]), *item;
		uint32_t index = 0;

		r->deny = i;
		cJSON_ArrayForEach(item, items) {
			snprintf(r->place, sizeof(r->place), "%s%s[%u]", prefix, keys[i], index);
			add_item(r, item, index++, *isolates, &list);
		}
	}
	rules.items = decode_list_end(r->d, &list, &rules.count);
	return rules;
}

/* ---- Specs ---- */

/* In a namespaced policy, Cilium overwrites this one label with the policy's own namespace. */
static struct cilium_selector read_endpoint_selector(struct cilium_reader *r, const cJSON *value)
{
	AUTO(cJSON_Delete) cJSON *copy = NULL;
	const char *key = "k8s:" CILIUM_NAMESPACE_KEY;
	struct cilium_selector selector = decode_cilium_selector(r->d, value);

	if (!r->namespaced || !decode_member(r->d, json_get(value, "matchLabels"), key))
		return selector;
	copy = cJSON_Duplicate(value, true);
	r->d->out_of_memory |= !copy;
	cJSON_DeleteItemFromObjectCaseSensitive(
		cJSON_GetObjectItemCaseSensitive(copy, "matchLabels"), key);
	return decode_cilium_selector(r->d, copy);
}

/* Returns whether it can select a pod. */
static bool read_subject(struct cilium_reader *r, const cJSON *spec, struct pod_selector *out)
{
	const cJSON *endpoints = decode_member(r->d, spec, "endpointSelector");
	struct cilium_selector selector;

	if (!endpoints == !decode_member(r->d, spec, "nodeSelector"))
		decode_fail(r->d, spec, "needs either an endpointSelector or a nodeSelector");
	else if (!endpoints)
		cilium_remark(r, true, "Weft has no host firewall, so this is not enforced");
	if (!endpoints)
		return false;
	selector = read_endpoint_selector(r, decode_mapping(r->d, spec, "endpointSelector"));
	cilium_check_selector(r, &selector);
	if (selector.no_pod && !r->namespaced && cilium_selects_reserved(&selector, "ingress"))
		cilium_remark(r, true,
			      "this selects Cilium's own ingress proxy, and no pod in its place");
	r->allows_nothing = selector.names_cluster;
	*out = selector.pods;
	return !selector.no_pod;
}

/* `prefix` starts the places of its items. */
static void add_spec(struct cilium_reader *r, const cJSON *value, const char *prefix,
		     struct decode_list *specs)
{
	unsigned int faults = r->d->faults;
	struct kube_policy_spec spec;

	memset(&spec, 0, sizeof(spec));
	snprintf(r->place, sizeof(r->place), "%s%s", prefix,
		 json_get(value, "endpointSelector") ? "endpointSelector" : "nodeSelector");
	if (!decode_is_mapping(r->d, value))
		return;
	decode_only(r->d, value,
		    WORDS("endpointSelector", "nodeSelector", "ingress", "ingressDeny", "egress",
			  "egressDeny", "enableDefaultDeny", "description", "labels", "log"));
	decode_only(r->d, decode_mapping(r->d, value, "enableDefaultDeny"),
		    WORDS("ingress", "egress"));
	if (!read_subject(r, value, &spec.subject))
		return;
	r->allows_nothing |= r->d->faults != faults;
	r->egress = false;
	spec.ingress = read_direction(r, value, prefix, &spec.isolates_ingress);
	r->egress = true;
	spec.egress = read_direction(r, value, prefix, &spec.isolates_egress);
	decode_list_push(r->d, specs, &spec);
}

static void keep_remarks(struct cilium_reader *r, struct kube_policy *policy)
{
	struct decode_list list = decode_list_start(r->d, sizeof(*policy->remarks));

	for (size_t i = 0; i < r->remark_count; i++) {
		struct kube_remark remark;

		memset(&remark, 0, sizeof(remark));
		remark.text = decode_intern(r->d, r->remarks[i].text);
		remark.differs = r->remarks[i].differs;
		decode_list_push(r->d, &list, &remark);
	}
	policy->remarks = decode_list_end(r->d, &list, &policy->remark_count);
}

void decode_cilium_policy(struct decoder *d, struct kube_object *object)
{
	struct cilium_reader reader = { d, .namespaced = kube_kinds[object->kind].namespaced };
	struct kube_policy *policy = (struct kube_policy *)object;
	struct decode_list list = decode_list_start(d, sizeof(*policy->specs));
	const cJSON *specs = decode_array(d, d->root, "specs"), *spec;
	unsigned int index = 0;

	decode_only(d, d->root, WORDS("apiVersion", "kind", "metadata", "spec", "specs", "status"));
	d->knows_every_key = true;
	policy->tier = KUBE_TIER_NAMESPACE;
	add_spec(&reader, decode_member(d, d->root, "spec"), "", &list);
	cJSON_ArrayForEach(spec, specs) {
		char prefix[PLACE_SIZE / 2];

		snprintf(prefix, sizeof(prefix), "specs[%u].", index++);
		add_spec(&reader, spec, prefix, &list);
	}
	policy->specs = decode_list_end(d, &list, &policy->spec_count);
	keep_remarks(&reader, policy);
}
