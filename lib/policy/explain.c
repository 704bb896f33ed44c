/* Follows each path of a query as the dataplane would, and writes down what happens as JSON. */
#include "lib/policy/explain.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/policy/explain_targets.h"
#include "lib/base/addr.h"

#define WIRESERVER 0xa83f8110 /* 168.63.129.16 */
#define WIRESERVER_PLUGIN_PORT 32526
#define IMDS 0xa9fea9fe /* 169.254.169.254 */
#define HTTP_PORT 80

#define TEXT_SIZE 640

struct report {
	const struct explain_query *query;
	const struct itinerary *itinerary;
	cJSON *notes;
	const char *reason; /* of the first drop */
	bool audited;
};

struct path {
	const struct target *to;
	struct connection connection;
	cJSON *json;
	const char *reason; /* a name from drop.h, or NULL while it passes */
	bool to_itself;
	bool audited;
};

static const char *const layer_names[] = { "Admin", "NetworkPolicy", "Baseline" };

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
	const struct kube_pod *pod = target->host_pod ?: target->end.party.pod;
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

	if (target->end.party.unknown && !pod)
		note(report,
		     "No pod is known to hold %s, so it matches every selector that denies and none that allows.",
		     addr_text(&target->end.addr));
	if (target->stale && pod)
		note(report,
		     "Pod %s/%s still has its last good rules, which may decide otherwise: see weft status.",
		     pod->meta.namespace, pod->meta.name);
}

static cJSON *add_policy(cJSON *list, const struct source *source)
{
	const struct kube_object *object = source->object;
	cJSON *json = cJSON_CreateObject();

	cJSON_AddStringToObject(json, "kind", kube_kinds[object->kind].name);
	if (object->namespace[0])
		cJSON_AddStringToObject(json, "namespace", object->namespace);
	cJSON_AddStringToObject(json, "name", object->name);
	if (source->layer != LAYER_NAMESPACE)
		cJSON_AddNumberToObject(json, "priority", source->priority);
	cJSON_AddItemToArray(list, json);
	return json;
}

/* The rule that matched, or else every policy of the layer that applies. */
static void add_policies(cJSON *list, const struct judgement *judgement, enum layer layer)
{
	const struct layer_result *result = &judgement->layers[layer];

	if (result->source) {
		const struct kube_rule *rule = &result->source->rules.items[result->rule];
		cJSON *json = add_policy(list, result->source);

		cJSON_AddNumberToObject(json, "rule", result->rule);
		if (rule->name[0])
			cJSON_AddStringToObject(json, "ruleName", rule->name);
		return;
	}
	for (size_t i = 0; i < judgement->sources.count; i++) {
		if (judgement->sources.items[i].layer == layer)
			add_policy(list, &judgement->sources.items[i]);
	}
}

static void note_caveats(struct report *report, const struct judgement *judgement)
{
	if (judgement->lacked_address)
		note(report,
		     "A pod has no address here, so only a block of every address matches it.");
	for (size_t i = 0; i < judgement->sources.count; i++) {
		const struct source *source = &judgement->sources.items[i];
		const struct kube_object *object = source->object;

		if (judgement->enforcement == ENFORCED && object_asks_audit(object))
			note(report, "%s asks for a dry run, but is judged as enforced.",
			     object->name);
		for (size_t j = 0; j < source->rules.count; j++) {
			if (rule_is_unsupported(&source->rules.items[j]))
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
	const struct target *from = &report->itinerary->from;
	const struct target *subject = direction == EGRESS ? from : path->to;

	if (!subject->end.party.namespace)
		return subject->host_pod ? "policy does not apply to a hostNetwork pod"
					 : "not a pod";
	if (path->to_itself && !report->itinerary->service)
		return "traffic to a pod's own address never leaves it";
	if (!from->end.party.namespace && target_node(from)[0] &&
	    target_node(from) == target_node(path->to))
		return "a node always reaches its own pods";
	return NULL;
}

static void judge(struct report *report, struct path *path, enum direction direction)
{
	cJSON *json =
		cJSON_AddObjectToObject(path->json, direction == EGRESS ? "egress" : "ingress");
	const char *exempt = exemption(report, path, direction);
	struct judgement judgement = { .verdict = VERDICT_ALLOW, .decider = LAYER_COUNT };
	cJSON *tiers, *deciders;
	bool dropped;

	if (!exempt)
		evaluate(report->query->store, report->query->settings, &path->connection,
			 direction, &judgement);
	if (path->to_itself && judgement.verdict == VERDICT_ISOLATED) {
		exempt = "isolation does not keep a pod from itself behind a Service";
		judgement.verdict = VERDICT_ALLOW;
		judgement.decider = LAYER_COUNT;
	}
	dropped = judgement.verdict >= VERDICT_ISOLATED;
	if (dropped && !path->reason)
		path->reason = judgement.verdict == VERDICT_DENY ? "POLICY_DENY" : "POLICY_DENIED";
	path->audited |= judgement.verdict == VERDICT_AUDIT;

	cJSON_AddStringToObject(json, "verdict",
				verdict_name(dropped, judgement.verdict == VERDICT_AUDIT));
	if (exempt)
		cJSON_AddStringToObject(json, "exempt", exempt);
	deciders = cJSON_AddArrayToObject(json, "decidedBy");
	if (judgement.decider != LAYER_COUNT)
		add_policies(deciders, &judgement, judgement.decider);
	tiers = cJSON_AddArrayToObject(json, "tiers");
	for (int layer = 0; judgement.layers[0].outcome && layer < LAYER_COUNT; layer++) {
		cJSON *tier = cJSON_CreateObject();

		cJSON_AddStringToObject(tier, "tier", layer_names[layer]);
		cJSON_AddStringToObject(tier, "outcome",
					outcome_names[judgement.layers[layer].outcome]);
		add_policies(cJSON_AddArrayToObject(tier, "policies"), &judgement, layer);
		cJSON_AddItemToArray(tiers, tier);
	}
	note_caveats(report, &judgement);
	free(judgement.sources.items);
}

static bool addr_is(const struct ip_addr *addr, uint32_t v4)
{
	return addr_is_v4(addr) && addr->word[3] == htonl(v4);
}

static const char *platform_block(const struct policy_settings *settings,
				  const struct connection *connection)
{
	const char *namespace = connection->from.party.namespace;

	if (!namespace)
		return NULL;
	if (addr_is(&connection->to.addr, WIRESERVER) && connection->protocol == IPPROTO_TCP &&
	    (connection->port == HTTP_PORT || connection->port == WIRESERVER_PLUGIN_PORT))
		return "WIRESERVER_BLOCKED";
	if (addr_is(&connection->to.addr, IMDS) && namespace_loses_imds(settings, namespace))
		return "IMDS_BLOCKED";
	return NULL;
}

/* An address that a Service holds has been replaced by its backends already. */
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

static bool admits_source(const struct itinerary *itinerary)
{
	const struct kube_service *service = itinerary->service;

	if (!itinerary->by_load_balancer || !service->source_range_count ||
	    addr_is_unset(&itinerary->from.end.addr))
		return true;
	for (size_t i = 0; i < service->source_range_count; i++) {
		if (prefix_contains(&service->source_ranges[i], &itinerary->from.end.addr))
			return true;
	}
	return false;
}

/* A node that passes an outside client on to another node's backend lends it its own address. */
static void follow_source_nat(struct report *report, struct path *path)
{
	const struct itinerary *itinerary = report->itinerary;
	const struct kube_node *entry = itinerary->entry_node;

	if (!itinerary->external || itinerary->service->external_local ||
	    itinerary->from.end.party.namespace || target_node(&itinerary->from)[0])
		return;
	if (!entry) {
		note(report,
		     "When the client enters by another node than the backend's, policy sees that node's address instead.");
	} else if (entry->meta.name != target_node(path->to)) {
		path->connection.from =
			(struct end){ { .node = entry }, entry->internal_ip[itinerary->family] };
		note(report, "Backends on other nodes see the address of %s, not the client's.",
		     entry->meta.name);
	}
}

static cJSON *follow(struct report *report, const struct target *to)
{
	const struct itinerary *itinerary = report->itinerary;
	const struct end *from = &itinerary->from.end;
	struct path path = {
		.to = to,
		.connection = { *from, to->end, itinerary->family, itinerary->protocol, to->port },
		.json = cJSON_CreateObject(),
		.to_itself = from->party.pod && from->party.pod == to->end.party.pod,
	};

	add_target(report, path.json, "destination", to);
	path.reason = admits_source(itinerary)
			      ? platform_block(report->query->settings, &path.connection)
			      : "DENIED_BY_LB_SRC_RANGE_CHECK";
	if (!path.reason && is_unallocated(report->query->store, &to->end.addr))
		path.reason = "SERVICE_NOT_FOUND";
	judge(report, &path, EGRESS);
	follow_source_nat(report, &path);
	judge(report, &path, INGRESS);

	cJSON_AddStringToObject(path.json, "verdict", verdict_name(path.reason, path.audited));
	if (path.reason)
		cJSON_AddStringToObject(path.json, "reason", path.reason);
	report->reason = report->reason ?: path.reason;
	report->audited |= path.audited && !path.reason;
	return path.json;
}

static cJSON *write_report(struct report *report)
{
	const struct itinerary *itinerary = report->itinerary;
	cJSON *json = cJSON_CreateObject(), *paths = cJSON_CreateArray();

	for (size_t i = 0; i < itinerary->to.count; i++)
		cJSON_AddItemToArray(paths, follow(report, &itinerary->to.items[i]));
	if (!itinerary->to.count)
		report->reason = "SERVICE_BACKEND_NOT_FOUND";

	cJSON_AddStringToObject(json, "verdict", verdict_name(report->reason, false));
	if (report->reason)
		cJSON_AddStringToObject(json, "reason", report->reason);
	cJSON_AddBoolToObject(json, "audit", report->audited);
	add_target(report, json, "source", &itinerary->from);
	if (itinerary->service)
		add_name(json, "service", &itinerary->service->meta);
	cJSON_AddStringToObject(json, "family", family_name(itinerary->family));
	cJSON_AddStringToObject(json, "protocol", proto_text(itinerary->protocol));
	if (itinerary->port)
		cJSON_AddNumberToObject(json, "port", itinerary->port);
	cJSON_AddItemToObject(json, "paths", paths);
	cJSON_AddItemToObject(json, "notes", report->notes);
	return json;
}

int explain(const struct explain_query *query, cJSON **out, struct parse_error *error)
{
	struct itinerary itinerary;
	int err = itinerary_resolve(query, &itinerary, error);

	if (!err)
		*out = must(write_report(&(struct report){
			.query = query, .itinerary = &itinerary, .notes = cJSON_CreateArray() }));
	free(itinerary.to.items);
	return err;
}
