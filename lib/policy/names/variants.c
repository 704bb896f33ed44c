#include "lib/policy/names/variants.h"

#include "lib/policy/digest.h"
#include "weft/routes.h"

/* A change to the automaton's cells needs a new number, so that old ones get other ids. */
#define AUTOMATON_FORMAT 1

/* A rule's names of destinations, or one of its ports that has names of queries. */
struct name_rule {
	const struct set_rule *rule;
	const struct kube_rule_port *port; /* NULL for destinations */
};

ARRAY(name_rules, struct name_rule);
ARRAY(set_rules, struct set_rule);

static bool names_destinations(const struct kube_rule *rule)
{
	for (size_t i = 0; i < rule->peer_count; i++) {
		if (rule->peers[i].domain_count)
			return true;
	}
	return false;
}

/* The index in this list, from VARIANT_FIRST_RULE on, is the variant. The caller frees it. */
static struct name_rules list_rules(const struct rule_set *set)
{
	struct name_rules list = {};

	for (size_t i = 0; set->direction == EGRESS && i < set->rules.count; i++) {
		const struct set_rule *rule = &set->rules.items[i];

		if (rule->action != KUBE_ACCEPT)
			continue;
		if (names_destinations(rule->rule))
			must_push(&list, { .rule = rule });
		for (size_t j = 0; j < rule->rule->port_count; j++) {
			if (rule->rule->ports[j].query_count)
				must_push(&list, { rule, &rule->rule->ports[j] });
		}
	}
	return list;
}

static void add_patterns(const struct kube_name_pattern *patterns, size_t count, uint32_t rule,
			 struct rule_patterns *out)
{
	for (size_t i = 0; i < count; i++)
		must_push(out, { name_glob_of(&patterns[i]), rule });
}

void set_names_list_patterns(const struct rule_set *set, struct rule_patterns *out)
{
	struct name_rules list = list_rules(set);

	for (size_t i = 0; i < list.count; i++) {
		const struct kube_rule_port *port = list.items[i].port;
		const struct set_rule *rule = list.items[i].rule;
		uint32_t word =
			(VARIANT_FIRST_RULE + i) | (rule->cluster_wide ? MATCH_CLUSTER_WIDE : 0);

		if (port && port_filters_queries(port))
			add_patterns(port->queries, port->query_count, word | MATCH_QUERY, out);
		if (!port && names_are_outside(rule->rule->peers))
			word |= MATCH_OUTSIDE;
		for (size_t j = 0; !port && j < rule->rule->peer_count; j++)
			add_patterns(rule->rule->peers[j].domains,
				     rule->rule->peers[j].domain_count, word, out);
	}
	free(list.items);
}

static uint16_t flags_of(const struct name_rule *rule)
{
	if (!rule->port)
		return ENDPOINT_NAME_RULES;
	return ENDPOINT_DNS_RULES | (port_filters_queries(rule->port) ? ENDPOINT_DNS_FILTER : 0);
}

struct set_names set_names_of(const struct rule_set *set, uint64_t salt)
{
	struct set_names names = { .digest = digest_number(salt, AUTOMATON_FORMAT) };
	struct name_rules list = list_rules(set);
	struct rule_patterns patterns = {};

	set_names_list_patterns(set, &patterns);
	for (size_t i = 0; i < patterns.count; i++) {
		const struct rule_pattern *pattern = &patterns.items[i];

		names.digest = digest_number(digest_text(names.digest, pattern->glob.rest),
					     (uint64_t)pattern->glob.kind << 32 | pattern->rule);
	}
	names.automaton = patterns.count ? (uint32_t)names.digest ?: 1 : 0;
	for (size_t i = 0; i < list.count; i++) {
		const struct name_rule *rule = &list.items[i];

		names.flags |= flags_of(rule);
		names.digest = digest_number(names.digest, rule->rule - set->rules.items);
		names.digest = digest_number(
			names.digest, rule->port ? rule->port - rule->rule->rule->ports : -1);
	}
	free(list.items);
	free(patterns.items);
	return names;
}

/* ---- Entries ---- */

struct variants {
	const struct rule_set *set;
	uint32_t class_id;
	const struct matches *matches;
	struct name_rules list;
	struct set_rules restricting; /* the set's rules that deny or pass */
	struct rule_entries *out;
};

/* Compiles `set` as if it had only these rules, and frees them. */
static void compile_variant(const struct variants *variants, struct rule_set set,
			    struct set_rules rules, uint32_t variant)
{
	size_t first = variants->out->count;

	set.rules.items = rules.items;
	set.rules.count = rules.count;
	rule_set_compile(&set, variants->class_id, variants->matches, variants->out);
	for (size_t i = first; i < variants->out->count; i++)
		variants->out->items[i].key.variant = variant;
	free(rules.items);
}

/* The rule with one port, or with every peer in place of its names. `model` must outlast it. */
static struct set_rule narrow(const struct name_rule *named, struct kube_rule *model)
{
	struct set_rule rule = *named->rule;

	if (!named->port) {
		rule.peers = NULL;
		return rule;
	}
	*model = *rule.rule;
	model->ports = named->port;
	model->port_count = 1;
	rule.rule = model;
	return rule;
}

/* `before` is the number of restricting rules that precede it. */
static void compile_rule(const struct variants *variants, size_t index, size_t before)
{
	struct set_rules rules = {};
	struct kube_rule model;

	for (size_t i = 0; i <= variants->restricting.count; i++) {
		if (i == before)
			must_push(&rules, narrow(&variants->list.items[index], &model));
		if (i < variants->restricting.count)
			must_push(&rules, variants->restricting.items[i]);
	}
	compile_variant(variants, *variants->set, rules, VARIANT_FIRST_RULE + index);
}

/* Only a rule that denies or passes can make a rule by name treat two classes differently. */
static bool class_may_be_restricted(const struct variants *variants)
{
	for (size_t i = 0; variants->restricting.count && i < variants->matches->count; i++) {
		if (variants->matches->items[i].selector->restricts)
			return true;
	}
	return !variants->matches->count;
}

static void compile_rules(const struct variants *variants)
{
	const struct set_rule *passed = variants->set->rules.items;
	bool restricted = class_may_be_restricted(variants);
	size_t before = 0;

	for (size_t i = 0; i < variants->list.count; i++) {
		const struct name_rule *named = &variants->list.items[i];

		for (; passed < named->rule; passed++)
			before += passed->action != KUBE_ACCEPT;
		if (named->port ? port_filters_queries(named->port) : restricted)
			compile_rule(variants, i, before);
	}
}

/* Compiles rules that accept, so that the variant allows just what they match. */
static void compile_test(const struct variants *variants, struct set_rules rules, uint32_t variant)
{
	struct rule_set set = *variants->set;

	set.enforcement = ENFORCED;
	set.isolation = set.isolation ?: 1;
	compile_variant(variants, set, rules, variant);
}

static void compile_resolvers(const struct variants *variants, uint32_t variant)
{
	AUTO(free) struct kube_rule *models = must(calloc(variants->list.count, sizeof(*models)));
	struct set_rules rules = {};

	for (size_t i = 0; i < variants->list.count; i++) {
		const struct name_rule *named = &variants->list.items[i];

		if (named->port && (variant == VARIANT_RESOLVERS || named->rule->cluster_wide))
			must_push(&rules, narrow(named, &models[i]));
	}
	compile_test(variants, rules, variant);
}

static void compile_outside(const struct variants *variants)
{
	static const struct kube_rule model = { .action = KUBE_ACCEPT };
	struct set_rules rules = {};

	must_push(&rules, { &model, variants->set->outside, KUBE_TIER_NAMESPACE, KUBE_ACCEPT,
			    .all_traffic = true });
	compile_test(variants, rules, VARIANT_OUTSIDE);
}

static void compile_unfiltered(const struct variants *variants)
{
	struct rule_set set = *variants->set;
	size_t first = variants->out->count;

	set.omits_filters = true;
	rule_set_compile(&set, variants->class_id, variants->matches, variants->out);
	for (size_t i = first; i < variants->out->count; i++)
		variants->out->items[i].key.variant = VARIANT_UNFILTERED;
}

void set_names_compile(const struct rule_set *set, const struct set_names *names, uint32_t class_id,
		       const struct matches *matches, struct rule_entries *out)
{
	struct variants variants = { set, class_id, matches, .out = out };

	if (!names->flags)
		return;
	variants.list = list_rules(set);
	for (size_t i = 0; i < set->rules.count; i++) {
		if (set->rules.items[i].action != KUBE_ACCEPT)
			must_push(&variants.restricting, set->rules.items[i]);
	}
	if (class_id == CLASS_ANY && names->automaton)
		must_push(out, { { .bits = RULE_BITS_CLASS, .variant = VARIANT_AUTOMATON },
				 names->automaton });
	if (names->flags & ENDPOINT_DNS_FILTER)
		compile_unfiltered(&variants);
	if (names->flags & ENDPOINT_DNS_RULES) {
		compile_resolvers(&variants, VARIANT_RESOLVERS);
		compile_resolvers(&variants, VARIANT_CLUSTER_RESOLVERS);
	}
	if (set->outside)
		compile_outside(&variants);
	compile_rules(&variants);
	free(variants.list.items);
	free(variants.restricting.items);
}
