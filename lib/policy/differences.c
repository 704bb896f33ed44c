#include "lib/policy/differences.h"

#include <stdio.h>

#include "lib/policy/select.h"

#define TEXT_SIZE 256

static void add(cJSON **list, const char *text)
{
	if (!*list)
		*list = must(cJSON_CreateArray());
	cJSON_AddItemToArray(*list, must(cJSON_CreateString(text)));
}

static const char *unsupported_part(const struct kube_rule *rule)
{
	bool has_names = false;

	for (size_t i = 0; i < rule->peer_count; i++)
		has_names |= rule->peers[i].kind == KUBE_PEER_DOMAINS;
	if (has_names && rule->action != KUBE_ACCEPT)
		return "domainNames with another action than Accept";
	for (size_t i = 0; has_names && i < rule->port_count; i++) {
		if (port_filters_queries(&rule->ports[i]))
			return "rules.dns for resolvers that toFQDNs names";
	}
	return NULL;
}

static void add_rules(cJSON **list, const char *field, const struct kube_rules *rules)
{
	for (size_t i = 0; i < rules->count; i++) {
		const struct kube_rule *rule = &rules->items[i];
		const char *part = unsupported_part(rule);
		char place[32], text[TEXT_SIZE];

		if (!part)
			continue;
		snprintf(place, sizeof(place), "%s[%zu]", field, i);
		snprintf(text, sizeof(text),
			 "%s has %s, which Weft does not support: the rule fails closed, and %s",
			 rule->place ?: place, part,
			 rule->action == KUBE_ACCEPT ? "accepts nothing" : "denies everything");
		add(list, text);
	}
}

cJSON *policy_differences(const struct kube_policy *policy)
{
	cJSON *list = NULL;

	for (size_t i = 0; i < policy->remark_count; i++) {
		if (policy->remarks[i].differs)
			add(&list, policy->remarks[i].text);
	}
	for (size_t i = 0; i < policy->spec_count; i++)
		add_rules(&list, "egress", &policy->specs[i].egress);
	return list;
}
