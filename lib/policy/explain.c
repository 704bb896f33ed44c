/* Follows each path of a query as the dataplane would, and writes down what happens as JSON. */
#include "lib/policy/explain.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/policy/egress_gateway.h"
#include "lib/policy/explain_targets.h"
#include "lib/policy/gateway_ranges.h"
#include "lib/base/addr.h"

#define WIRESERVER 0xa83f8110 /* 168.63.129.16 */
#define WIRESERVER_PLUGIN_PORT 32526
#define IMDS 0xa9fea9fe /* 169.254.169.254 */
#define HTTP_PORT 80
#define ECHO_REQUEST_V4 8
#define ECHO_REQUEST_V6 128

#define TEXT_SIZE 640

/* A question about two large workloads must not hold up the agent's loop. */
#define SOURCES_MAX 200
#define PATHS_MAX 5000

struct report {
	const struct explain_query *query;
	const struct scenario *scenario;
	const struct gateway_ranges *gateways;
	cJSON *notes;
	const char *reason; /* of the first drop */
	bool audited;
};

struct path {
	const struct target *to;
	struct connection connection;
	cJSON *json;
	const char *reason; /* a name from drop.h, or NULL while it passes */
	const struct gateway_range *gateway[DIRECTION_COUNT]; /* that the end is behind, or NULL */
	bool to_itself;
	bool audited;
};

static const char *const tier_names[] = { "Admin", "NetworkPolicy", "Baseline" };

static const char *const outcome_names[] = {
	[OUTCOME_NOT_REACHED] = "NotReached",
	[OUTCOME_NOT_SELECTED] = "NotSelected",
	[OUTCOME_NO_MATCH] = "NoMatch",
	[OUTCOME_ACCEPT] = "Accept",
	[OUTCOME_DENY] = "Deny",
	[OUTCOME_PASS] = "Pass",
	[OUTCOME_ISOLATED] = "Isolated",
};

PRINTF(2, 3) static void note(struct report *report, const char *format, ...)
{
	char text[TEXT_SIZE];
	const cJSON *other;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	cJSON_ArrayForEach(other, report->notes) {
		if (strcmp(other->valuestring, text) == 0)
			return;
	}
	cJSON_AddItemToArray(report->notes, cJSON_CreateString(text));
}

static void add_name(cJSON *json, const char *field, const struct kube_object *object)
{
	char text[TEXT_SIZE];

	snprintf(text, sizeof(text), "%s/%s", object->namespace, object->name);
	cJSON_AddStringToObject(json, field, text);
}

static void add_target(struct report *report, cJSON *parent, const char *field,
		       const struct target *target)
{
	const struct kube_pod *pod = target->host_pod ?: target->end.owner.pod;
	cJSON *json = cJSON_AddObjectToObject(parent, field);

	if (pod)
		add_name(json, "pod", &pod->meta);
	if (target->host_pod)
		cJSON_AddBoolToObject(json, "hostNetwork", true);
	if (!addr_is_unset(&target->end.addr))
		cJSON_AddStringToObject(json, "address", addr_text(&target->end.addr));
	if (target->port)
		cJSON_AddNumberToObject(json, "port", target->port);
	if (target_node(target)[0])
		cJSON_AddStringToObject(json, "node", target_node(target));

	if (target->end.owner.unknown && !pod && !report->query->settings->shared_pod_ranges)
		cJSON_AddBoolToObject(json, "unknownPod", true);
	if (target->end.owner.unknown && !pod)
		note(report,
		     "No pod is known to hold %s, so it matches every selector that denies and none that allows.",
		     addr_text(&target->end.addr));
	if (target->stale && pod)
		note(report,
		     "Pod %s/%s still has its last good rules, which may decide otherwise: see weft status.",
		     pod->meta.namespace, pod->meta.name);
}

static cJSON *add_policy(cJSON *list, const struct applied_policy *applied)
{
	const struct kube_object *object = &applied->policy->meta;
	cJSON *json = cJSON_CreateObject();

	cJSON_AddStringToObject(json, "kind", kube_kinds[object->kind].name);
	if (object->namespace[0])
		cJSON_AddStringToObject(json, "namespace", object->namespace);
	cJSON_AddStringToObject(json, "name", object->name);
	if (applied->policy->tier != KUBE_TIER_NAMESPACE)
		cJSON_AddNumberToObject(json, "priority", applied->policy->priority);
	cJSON_AddItemToArray(list, json);
	return json;
}

/* The rule that matched, or else every policy of the tier that applies. */
static void add_policies(cJSON *list, const struct evaluation *evaluation, enum kube_tier tier)
{
	const struct tier_result *result = &evaluation->tiers[tier];

	if (result->applied) {
		const struct kube_rule *rule = &result->applied->rules.items[result->rule];
		cJSON *json = add_policy(list, result->applied);

		cJSON_AddNumberToObject(json, "rule",
					kube_rule_index(&result->applied->rules, result->rule));
		if (rule->place)
			cJSON_AddStringToObject(json, "rulePath", rule->place);
		if (rule->name[0])
			cJSON_AddStringToObject(json, "ruleName", rule->name);
		return;
	}
	for (size_t i = 0; i < evaluation->policies.count; i++) {
		const struct applied_policy *applied = &evaluation->policies.items[i];

		if (applied->policy->tier == tier && (!i || applied->policy != applied[-1].policy))
			add_policy(list, applied);
	}
}

static const struct selector *pods_of(const struct applied_policy *applied)
{
	return &applied->policy->specs[applied->spec].subject.pods;
}

static void add_terms(cJSON *list, const struct selector *selector)
{
	static const char *const operators[] = { [SELECTOR_IN] = "In",
						 [SELECTOR_NOT_IN] = "NotIn",
						 [SELECTOR_EXISTS] = "Exists",
						 [SELECTOR_DOES_NOT_EXIST] = "DoesNotExist" };

	for (size_t i = 0; i < selector->count; i++) {
		const struct selector_term *term = &selector->terms[i];
		cJSON *json = cJSON_CreateObject();

		cJSON_AddStringToObject(json, "key", term->key);
		cJSON_AddStringToObject(json, "operator", operators[term->op]);
		if (term->value_count)
			cJSON_AddItemToObject(
				json, "values",
				cJSON_CreateStringArray(term->values, (int)term->value_count));
		cJSON_AddItemToArray(list, json);
	}
}

/*
 * Says which pods a further policy can select without isolating any. An enforced policy tells that
 * best, and among those the one with the shortest selector.
 */
static void add_isolation(cJSON *side, const struct policy_settings *settings,
			  const struct applied_policies *policies)
{
	const struct applied_policy *best = NULL;
	bool best_is_dry_run = false;
	cJSON *json;

	for (size_t i = 0; i < policies->count; i++) {
		const struct applied_policy *applied = &policies->items[i];
		bool dry_run = policy_is_dry_run(settings, applied->policy);

		if (!applied->isolates || (best && dry_run > best_is_dry_run) ||
		    (best && dry_run == best_is_dry_run &&
		     pods_of(applied)->count >= pods_of(best)->count))
			continue;
		best = applied;
		best_is_dry_run = dry_run;
	}
	if (!best)
		return;
	json = cJSON_AddObjectToObject(side, "isolation");
	cJSON_AddStringToObject(json, "kind", kube_kinds[best->policy->meta.kind].name);
	cJSON_AddBoolToObject(json, "dryRun", best_is_dry_run);
	add_terms(cJSON_AddArrayToObject(json, "matchExpressions"), pods_of(best));
}

static void note_caveats(struct report *report, const struct evaluation *evaluation)
{
	if (evaluation->lacked_address && !report->scenario->name[0])
		note(report,
		     "A pod has no address here, so only a block of every address matches it.");
	for (size_t i = 0; i < evaluation->policies.count; i++) {
		const struct applied_policy *applied = &evaluation->policies.items[i];
		const struct kube_object *object = &applied->policy->meta;

		if (evaluation->enforcement == ENFORCED && object_asks_audit(object))
			note(report, "%s asks for a dry run, but is judged as enforced.",
			     object->name);
		for (size_t j = 0; j < applied->policy->remark_count; j++) {
			if (applied->policy->remarks[j].differs)
				note(report, "%s differs from Cilium in %s.", object->name,
				     applied->policy->remarks[j].text);
		}
		for (size_t j = 0; j < applied->rules.count; j++) {
			if (rule_is_unsupported(&applied->rules.items[j]))
				note(report,
				     "%s has a rule with a peer that Weft does not support, which fails closed.",
				     object->name);
		}
	}
}

static const char *verdict_name(bool dropped, bool audited)
{
	if (dropped)
		return "DROPPED";
	return audited ? "AUDIT" : "FORWARDED";
}

/* Why policy has no say at this end, or NULL. */
static const char *exemption(const struct report *report, const struct path *path,
			     enum direction direction)
{
	const struct target *subject = direction == EGRESS ? &report->scenario->from : path->to;

	if (path->gateway[direction] && path->gateway[direction]->pod)
		return NULL;
	if (!subject->end.owner.namespace)
		return subject->host_pod ? "policy does not apply to a hostNetwork pod"
					 : "not a pod";
	if (path->to_itself && !report->scenario->service)
		return "traffic to a pod's own address never leaves it";
	return NULL;
}

static void evaluate_end(struct report *report, struct path *path, enum direction direction)
{
	cJSON *json =
		cJSON_AddObjectToObject(path->json, direction == EGRESS ? "egress" : "ingress");
	const char *exempt = exemption(report, path, direction);
	struct evaluation evaluation = { .verdict = VERDICT_ALLOW, .decider = KUBE_TIER_COUNT };
	const struct kube_pod *gateway =
		path->gateway[direction] ? path->gateway[direction]->pod : NULL;
	struct connection connection = path->connection;
	cJSON *tiers, *deciders;
	bool dropped;

	if (gateway)
		(direction == EGRESS ? &connection.from : &connection.to)->owner =
			owner_of_pod(report->query->store, gateway->meta.namespace, gateway);
	if (!exempt)
		evaluate(report->query->store, report->query->settings, &connection, direction,
			 &evaluation);
	if (!exempt && path->connection.from_own_node && evaluation.verdict == VERDICT_ALLOW) {
		exempt = "a node always reaches its own pods";
		applied_policies_clear(&evaluation.policies);
		evaluation = (struct evaluation){ .decider = KUBE_TIER_COUNT };
	}
	if (path->to_itself && evaluation.verdict == VERDICT_ISOLATED) {
		exempt = "isolation does not keep a pod from itself behind a Service";
		evaluation.verdict = VERDICT_ALLOW;
		evaluation.decider = KUBE_TIER_COUNT;
	}
	dropped = evaluation.verdict >= VERDICT_ISOLATED;
	if (dropped && !path->reason)
		path->reason = evaluation.verdict == VERDICT_DENY ? "POLICY_DENY" : "POLICY_DENIED";
	path->audited |= evaluation.verdict == VERDICT_AUDIT;

	cJSON_AddStringToObject(json, "verdict",
				verdict_name(dropped, evaluation.verdict == VERDICT_AUDIT));
	if (exempt)
		cJSON_AddStringToObject(json, "exempt", exempt);
	deciders = cJSON_AddArrayToObject(json, "decidedBy");
	if (evaluation.decider != KUBE_TIER_COUNT)
		add_policies(deciders, &evaluation, evaluation.decider);
	tiers = cJSON_AddArrayToObject(json, "tiers");
	for (int tier = 0; evaluation.tiers[0].outcome && tier < KUBE_TIER_COUNT; tier++) {
		cJSON *item = cJSON_CreateObject();

		cJSON_AddStringToObject(item, "tier", tier_names[tier]);
		cJSON_AddStringToObject(item, "outcome",
					outcome_names[evaluation.tiers[tier].outcome]);
		add_policies(cJSON_AddArrayToObject(item, "policies"), &evaluation, tier);
		cJSON_AddItemToArray(tiers, item);
	}
	add_isolation(json, report->query->settings, &evaluation.policies);
	note_caveats(report, &evaluation);
	applied_policies_clear(&evaluation.policies);
}

static bool addr_is(const struct ip_addr *addr, uint32_t v4)
{
	return addr_is_v4(addr) && addr->word[3] == htonl(v4);
}

static const char *platform_block(const struct policy_settings *settings,
				  const struct connection *connection)
{
	const char *namespace = connection->from.owner.namespace;

	if (!namespace)
		return NULL;
	if (addr_is(&connection->to.addr, WIRESERVER) && connection->protocol == IPPROTO_TCP &&
	    (connection->port == HTTP_PORT || connection->port == WIRESERVER_PLUGIN_PORT))
		return "WIRESERVER_BLOCKED";
	if (addr_is(&connection->to.addr, IMDS) && namespace_loses_imds(settings, namespace))
		return "IMDS_BLOCKED";
	return NULL;
}

/* Whether it is in a ServiceCIDR but unused. A Service's own address never gets this far. */
static bool is_unallocated(const struct store *store, const struct ip_addr *addr)
{
	const struct kube_object *object = store_first(store, KUBE_SERVICE_CIDR);

	for (; object; object = store_next(object)) {
		const struct kube_service_cidr *ranges = kube_as_service_cidr(object);

		for (size_t i = 0; i < ranges->cidr_count; i++)
			if (prefix_contains(&ranges->cidrs[i], addr))
				return !store_node_by_addr(store, addr) &&
				       !store_pod_by_addr(store, addr);
	}
	return false;
}

static bool admits_source(const struct scenario *scenario)
{
	const struct kube_service *service = scenario->service;

	if (!scenario->by_load_balancer || !service->source_range_count ||
	    addr_is_unset(&scenario->from.end.addr))
		return true;
	for (size_t i = 0; i < service->source_range_count; i++) {
		if (prefix_contains(&service->source_ranges[i], &scenario->from.end.addr))
			return true;
	}
	return false;
}

static bool has_cilium_policies(const struct store *store)
{
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		if (KUBE_BIT(kind) & KUBE_CILIUM_POLICY_KINDS && store_first(store, kind))
			return true;
	}
	return false;
}

/* A node that forwards an outside client to another node's backend applies source NAT. */
static void follow_source_nat(struct report *report, struct path *path)
{
	const struct scenario *scenario = report->scenario;
	const struct kube_node *entry = scenario->entry_node;
	bool tunnelled = !report->query->settings->shared_pod_ranges;

	if (!scenario->external || scenario->service->external_local ||
	    scenario->from.end.owner.namespace || target_node(&scenario->from)[0])
		return;
	if (!entry) {
		note(report,
		     "When the client enters by another node than the backend's, policy sees that node's address instead.");
	} else if (entry->meta.name != target_node(path->to)) {
		path->connection.from = (struct flow_end){ { .node = entry },
							   entry->internal_ip[scenario->family] };
		note(report, "Backends on other nodes see the address of %s, not the client's.",
		     entry->meta.name);
		path->connection.forwarded = tunnelled;
	} else {
		return;
	}
	if (tunnelled && has_cilium_policies(report->query->store))
		note(report,
		     "To Cilium's policies a forwarded client is the world, at no particular address.");
}

/* No pod is given a range that overlaps the cluster's addresses. */
static const struct gateway_range *gateway_of(struct report *report, const struct flow_end *end)
{
	for (size_t i = 0; i < report->gateways->count; i++) {
		const struct gateway_range *range = &report->gateways->items[i];

		if (!prefix_contains(&range->prefix, &end->addr) || end->owner.namespace ||
		    end->owner.node || end->owner.unknown)
			continue;
		if (range->pod)
			note(report, "%s is behind the gateway %s/%s, whose rules apply to it.",
			     addr_text(&end->addr), range->namespace, range->pod->meta.name);
		else
			note(report, "No pod is the gateway for %s.", prefix_text(&range->prefix));
		return range;
	}
	return NULL;
}

/* A VNet does not carry a gateway's range between nodes, unless a route table says so. */
static bool is_confined(const struct report *report, const struct gateway_range *range,
			const struct target *other)
{
	return report->query->settings->shared_pod_ranges && !range->routed &&
	       target_node(other) != range->pod->node;
}

/* Finds the ends that are behind gateways. Returns a drop reason or NULL. */
static const char *follow_gateways(struct report *report, struct path *path)
{
	const struct gateway_range *from = gateway_of(report, &report->scenario->from.end);
	const struct gateway_range *to = gateway_of(report, &path->to->end);
	const struct target *source = &report->scenario->from;

	path->gateway[EGRESS] = from;
	path->gateway[INGRESS] = to;
	if (from && !from->pod)
		return "INVALID_SOURCE_IP";
	if (to && (!to->pod || (!from && is_confined(report, to, source))))
		return "STALE_OR_UNROUTABLE_IP";
	if (to && !source->end.owner.namespace)
		path->connection.from_own_node =
			target_node(source)[0] && target_node(source) == to->pod->node;
	if (from && is_confined(report, from, path->to))
		path->connection.from = flow_end_at(report->query->store, report->query->settings,
						    &from->pod->ip[report->scenario->family]);
	return NULL;
}

/* The name that was asked about, and those under which the source has looked the address up. */
static void add_dns_names(struct report *report, const cJSON *destination, const struct target *to)
{
	const struct scenario *scenario = report->scenario;
	cJSON *json = (cJSON *)destination, *list = NULL;

	if (scenario->name[0])
		cJSON_AddStringToObject(json, "name", scenario->name);
	if (scenario->name[0] && addr_is_unset(&to->end.addr)) {
		note(report,
		     "This assumes that a trusted resolver gives the pod an address for %s outside the cluster, which only a block of every address matches.",
		     scenario->name);
		return;
	}
	for (size_t i = 0; i < scenario->names.count; i++) {
		if (!addr_equal(&scenario->names.items[i].addr, &to->end.addr))
			continue;
		list = list ?: cJSON_AddArrayToObject(json, "learnedNames");
		cJSON_AddItemToArray(list, cJSON_CreateString(scenario->names.items[i].name));
	}
}

/* A name is of no use to a pod that cannot look it up. */
static void note_lookup(struct report *report)
{
	const struct explain_query *query = report->query;
	const struct scenario *scenario = report->scenario;

	if (scenario->name[0] && scenario->from.end.owner.namespace &&
	    !may_look_up(query->store, query->settings, &scenario->from.end.owner, scenario->name))
		note(report, "No rule lets the pod ask a resolver for %s, so its lookup fails.",
		     scenario->name);
}

static cJSON *follow(struct report *report, const struct target *to)
{
	const struct scenario *scenario = report->scenario;
	const struct flow_end *from = &scenario->from.end;
	struct path path = {
		.to = to,
		.connection = { *from, to->end, scenario->family, scenario->protocol, to->port,
				.names = scenario->names },
		.json = cJSON_CreateObject(),
		.to_itself = from->owner.pod && from->owner.pod == to->end.owner.pod,
	};

	if (!scenario->port)
		path.connection.port =
			scenario->family == FAMILY_V4 ? ECHO_REQUEST_V4 : ECHO_REQUEST_V6;
	path.connection.from_own_node = !from->owner.namespace && target_node(&scenario->from)[0] &&
					target_node(&scenario->from) == target_node(to);
	add_target(report, path.json, "destination", to);
	add_dns_names(report, json_get(path.json, "destination"), to);
	path.reason = admits_source(scenario)
			      ? platform_block(report->query->settings, &path.connection)
			      : "DENIED_BY_LB_SRC_RANGE_CHECK";
	if (!path.reason && is_unallocated(report->query->store, &to->end.addr))
		path.reason = "SERVICE_NOT_FOUND";
	if (!path.reason)
		path.reason = follow_gateways(report, &path);
	evaluate_end(report, &path, EGRESS);
	follow_source_nat(report, &path);
	evaluate_end(report, &path, INGRESS);
	if (!path.reason && !to->end.owner.pod && !path.gateway[INGRESS])
		path.reason = egress_explain(report->query->store, report->query->settings,
					     report->query->egress, &from->owner, &to->end.addr,
					     path.json);

	cJSON_AddStringToObject(path.json, "verdict", verdict_name(path.reason, path.audited));
	if (path.reason)
		cJSON_AddStringToObject(path.json, "reason", path.reason);
	report->reason = report->reason ?: path.reason;
	report->audited |= path.audited && !path.reason;
	return path.json;
}

static cJSON *write_report(struct report *report)
{
	const struct scenario *scenario = report->scenario;
	cJSON *json = cJSON_CreateObject(), *paths = cJSON_CreateArray();

	for (size_t i = 0; i < scenario->to.count; i++)
		cJSON_AddItemToArray(paths, follow(report, &scenario->to.items[i]));
	note_lookup(report);
	if (!scenario->to.count)
		report->reason = "SERVICE_BACKEND_NOT_FOUND";

	cJSON_AddStringToObject(json, "verdict", verdict_name(report->reason, false));
	if (report->reason)
		cJSON_AddStringToObject(json, "reason", report->reason);
	cJSON_AddBoolToObject(json, "audit", report->audited);
	add_target(report, json, "source", &scenario->from);
	if (scenario->service)
		add_name(json, "service", &scenario->service->meta);
	cJSON_AddStringToObject(json, "family", family_name(scenario->family));
	cJSON_AddStringToObject(json, "protocol", proto_text(scenario->protocol));
	if (scenario->port)
		cJSON_AddNumberToObject(json, "port", scenario->port);
	cJSON_AddItemToObject(json, "paths", paths);
	cJSON_AddItemToObject(json, "notes", report->notes);
	return json;
}

static cJSON *start_notes(const struct explain_query *query)
{
	return must(query->notes ? cJSON_Duplicate(query->notes, true) : cJSON_CreateArray());
}

static void note_sources(cJSON *answer, const char *workload, size_t count, size_t checked,
			 size_t dropped)
{
	struct report report = { .notes = cJSON_GetObjectItemCaseSensitive(answer, "notes") };

	if (checked < count)
		note(&report, "Only %zu of the %zu pods of %s were checked.", checked, count,
		     workload);
	if (checked > 1)
		note(&report, "Of %zu pods of %s, %zu are dropped. This is the answer for %s.",
		     checked, workload, dropped, json_string(answer, "source.pod", ""));
}

/* For a workload, the answer is that of the first of its pods to be dropped, if any is. */
int explain(const struct explain_query *query, cJSON **out, struct parse_error *error)
{
	size_t count = 1, checked = 0, dropped = 0, paths = 0;
	AUTO(gateway_ranges_clear) struct gateway_ranges gateways = {};
	AUTO(cJSON_Delete) cJSON *answer = NULL;

	if (gateway_ranges_parse(&gateways, query->gateways, error))
		return -EINVAL;
	gateway_ranges_choose(&gateways, query->store);
	for (; checked < count && checked < SOURCES_MAX && paths < PATHS_MAX; checked++) {
		struct scenario scenario;
		int err = scenario_resolve(query, checked, &scenario, error);
		struct report report = { .query = query,
					 .scenario = &scenario,
					 .gateways = &gateways };
		AUTO(cJSON_Delete) cJSON *json = NULL;

		if (!err) {
			report.notes = start_notes(query);
			json = must(write_report(&report));
		}
		free(scenario.to.items);
		free(scenario.names.items);
		if (err)
			return err;
		if (!answer || (report.reason && !dropped)) {
			cJSON_Delete(answer);
			answer = take(json);
		}
		dropped += report.reason != NULL;
		count = scenario.source_count;
		paths += scenario.to.count;
	}
	note_sources(answer, query->from, count, checked, dropped);
	*out = take(answer);
	return 0;
}
