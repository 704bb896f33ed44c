/* weft_egress: for each local pod, the destinations that it reaches by a gateway, and by which. */
#include <errno.h>
#include <string.h>

#include "agent/egress/internal.h"
#include "agent/host/vnet.h"
#include "lib/base/intern.h"
#include "lib/base/log.h"

static struct ip_prefix prefix_of(const struct egress_key *key)
{
	return (struct ip_prefix){ key->bits - EGRESS_SOURCE_BITS, key->destination };
}

static int compare_rules(const void *left, const void *right)
{
	const struct egress_key *a = left, *b = right;
	struct ip_prefix first = prefix_of(a), second = prefix_of(b);

	return a->source != b->source ? ORDER(a->source, b->source)
				      : prefix_compare(&first, &second);
}

static const struct egress_rule *rule_find(const struct pod_rules *pod,
					   const struct egress_key *key)
{
	if (!pod->rules.count)
		return NULL;
	return bsearch(key, pod->rules.items, pod->rules.count, sizeof(*pod->rules.items),
		       compare_rules);
}

static struct pod_rules *record_of(struct egress *egress, uint32_t ifindex)
{
	for (size_t i = egress->pods.count; i--;)
		if (egress->pods.items[i].ifindex == ifindex)
			return &egress->pods.items[i];
	return must(array_push(egress->pods.items, egress->pods.count, { .ifindex = ifindex }));
}

static int restore_rule(const void *key, const void *value, void *egress)
{
	const struct egress_rule rule = { *(const struct egress_key *)key,
					  *(const struct egress_choice *)value };
	struct pod_rules *pod = record_of(egress, rule.key.source >> 1);

	return array_push(pod->rules.items, pod->rules.count, rule) ? 0 : -ENOMEM;
}

int rules_restore(struct egress *egress)
{
	int err = table_each(egress->agent->datapath, TABLE_EGRESS, restore_rule, egress);

	for (size_t i = 0; i < egress->pods.count; i++)
		array_sort(egress->pods.items[i].rules.items, egress->pods.items[i].rules.count,
			   compare_rules);
	return err;
}

/* A policy that has no plan yet has no gateway, until the step that is about to make one. */
static struct egress_choice choose(struct egress *egress, const struct endpoint *endpoint,
				   const struct kube_egress_policy *policy)
{
	struct egress_plan *plan = plan_find(egress, policy->meta.name);
	const struct egress_candidate *chosen = NULL;

	if (plan) {
		probes_use(egress, plan);
		chosen = egress_choose(&plan->candidates, endpoint->pod_namespace,
				       endpoint->pod_name);
	}
	return (struct egress_choice){ egress_policy_id(policy),
				       chosen ? candidate_address(egress, chosen) : 0 };
}

/* A pod keeps its policies while it shuts down, even if its Pod has been deleted by force. */
static void plan_rules(struct egress *egress, const struct endpoint *endpoint,
		       struct pod_rules *out)
{
	const struct agent *agent = egress->agent;
	const struct kube_pod *pod = pods_find(agent->endpoints, endpoint);
	const struct kube_egress_policy *policy = NULL;
	struct policy_settings settings = {};
	struct egress_ranges ranges = {};
	struct egress_choice choice = {};
	struct ip_owner owner;
	const char *namespace;

	if (!endpoint->pod_namespace[0] || egress->view.disabled)
		return;
	namespace = intern_find(endpoint->pod_namespace) ?: endpoint->pod_namespace;
	owner = owner_of_pod(agent->store, namespace, pod ? pod : endpoint->last_pod);
	settings.pod_range_count = vnet_pod_ranges(agent, &settings.pod_ranges);
	egress_ranges_compile(agent->store, &settings, &owner,
			      store_node(agent->store, agent->node_name), &ranges);
	for (size_t i = 0; i < ranges.count; i++) {
		const struct ip_prefix *prefix = &ranges.items[i].prefix;
		struct egress_rule rule = { .key = {
						    .bits = EGRESS_SOURCE_BITS + prefix->bits,
						    .source = egress_source(out->ifindex,
									    prefix_family(prefix)),
						    .destination = prefix->addr,
					    } };

		if (ranges.items[i].policy && ranges.items[i].policy != policy) {
			policy = ranges.items[i].policy;
			choice = choose(egress, endpoint, policy);
		}
		if (ranges.items[i].policy)
			rule.choice = choice;
		must(array_push(out->rules.items, out->rules.count, rule));
	}
	free(ranges.items);
}

static bool is_written(const struct egress *egress, const struct pod_rules *held,
		       const struct egress_rule *rule)
{
	const struct egress_rule *known = rule_find(held, &rule->key);
	struct egress_choice choice;

	if (!known || memcmp(&known->choice, &rule->choice, sizeof(choice)) != 0)
		return false;
	return !egress->checking ||
	       (!table_get(egress->agent->datapath, TABLE_EGRESS, &rule->key, &choice) &&
		memcmp(&choice, &rule->choice, sizeof(choice)) == 0);
}

static void remove_others(struct datapath *datapath, const struct pod_rules *held,
			  const struct pod_rules *wanted)
{
	for (size_t i = 0; i < held->rules.count; i++)
		if (!rule_find(wanted, &held->rules.items[i].key))
			table_delete(datapath, TABLE_EGRESS, &held->rules.items[i].key);
}

/*
 * Narrow ranges are written first and removed last, so that an address whose way does not change
 * never matches the wrong entry in between.
 */
static int write_rules(const struct egress *egress, const struct pod_rules *held,
		       const struct pod_rules *wanted)
{
	struct datapath *datapath = egress->agent->datapath;

	for (size_t i = wanted->rules.count; i--;) {
		const struct egress_rule *rule = &wanted->rules.items[i];
		int err = is_written(egress, held, rule)
				  ? 0
				  : table_put(datapath, TABLE_EGRESS, &rule->key, &rule->choice);

		if (err)
			return err;
	}
	remove_others(datapath, held, wanted);
	return 0;
}

static int set_closed(const struct egress *egress, const struct endpoint *endpoint, bool closed)
{
	if (!endpoint)
		return 0;
	return endpoint_set_flags(egress->agent->endpoints, endpoint, ENDPOINT_EGRESS_CLOSED,
				  closed ? ENDPOINT_EGRESS_CLOSED : 0);
}

void rules_apply(struct egress *egress, uint32_t ifindex)
{
	const struct endpoint *endpoint = endpoint_by_ifindex(egress->agent->endpoints, ifindex);
	struct pod_rules *held = record_of(egress, ifindex), wanted = { .ifindex = ifindex };
	const struct pod_rules none = {};
	int err;

	if (endpoint)
		plan_rules(egress, endpoint, &wanted);
	err = wanted.rules.count ? egress->load_error : 0;
	if (!err)
		err = write_rules(egress, held, &wanted);
	set_closed(egress, endpoint, err);

	/* A closed pod needs no entries, and the room may let the next attempt or pod succeed. */
	if (err) {
		if (!held->closed && !egress->load_error)
			log_errno(err, "%s/%s cannot reach the outside: cannot write weft_egress",
				  endpoint->pod_namespace, endpoint->pod_name);
		remove_others(egress->agent->datapath, held, &none);
		remove_others(egress->agent->datapath, &wanted, &none);
		wanted.rules.count = 0;
		wanted.closed = true;
	}
	free(held->rules.items);
	*held = wanted;
	if (!held->rules.count && !held->closed)
		*held = egress->pods.items[--egress->pods.count];
}
