/* An object is tried by the term's own test, on a record that is made to show it. */
#include "lib/flow/filter/name_check.h"

#include <stdio.h>
#include <string.h>

#include "lib/kube/store/store.h"
#include "agent/flow/naming.h"
#include "lib/flow/filter/terms.h"
#include "lib/base/text.h"

#define SUGGESTIONS_TRIED 5000
#define PARTIAL_NOTE " on any node that was asked, and flows.nameRemotePods is off"

static const struct checked_kind {
	const char *term;
	const char *noun;
	unsigned int kinds;
} checked_kinds[] = {
	{ "namespace", "namespace", KUBE_BIT(KUBE_NAMESPACE) },
	{ "pod", "pod", KUBE_BIT(KUBE_POD) },
	{ "workload", "workload", KUBE_BIT(KUBE_POD) },
	{ "label", "pod with the labels", KUBE_BIT(KUBE_POD) },
	{ "service", "Service", KUBE_BIT(KUBE_SERVICE) },
	{ "policy", "policy", KUBE_BIT(KUBE_POLICY) | KUBE_BIT(KUBE_CLUSTER_POLICY) },
	{ "node-name", "node", KUBE_BIT(KUBE_NODE) },
	{ "node-label", "node with the labels", KUBE_BIT(KUBE_NODE) },
};

static const struct checked_kind *find_kind(const struct term *term)
{
	/* These stand for nodes and the outside, which no pod's labels describe. */
	if (term->labels && strstr(term->value, "reserved:"))
		return NULL;
	for (size_t i = 0; i < ARRAY_SIZE(checked_kinds); i++)
		if (strcmp(checked_kinds[i].term, term->kind->name) == 0)
			return &checked_kinds[i];
	return NULL;
}

static void describe_object(struct flow_name *name, const struct kube_object *object)
{
	const struct kube_pod *pod = object->kind == KUBE_POD ? kube_as_pod(object) : NULL;

	name->kind = object->kind == KUBE_SERVICE ? NAME_SERVICE : NAME_POD;
	name->namespace = object->kind == KUBE_NAMESPACE ? object->name : object->namespace;
	name->name = object->name;
	name->workload_kind = pod && pod->workload_kind ? pod->workload_kind : "";
	name->workload = pod && pod->workload_name ? pod->workload_name : "";
	name->item_count = 0;
	if (object->kind == KUBE_POLICY || object->kind == KUBE_CLUSTER_POLICY) {
		name->items[1] = object->namespace;
		name->items[2] = object->name;
		name->item_count = POLICY_ITEMS;
		return;
	}
	for (size_t i = 0; i < object->labels.count && i < NAMING_LABELS_MAX; i++) {
		name->items[name->item_count++] = object->labels.items[i].key;
		name->items[name->item_count++] = object->labels.items[i].value;
	}
}

static struct flow_name *blank_name(void)
{
	return calloc(1, sizeof(struct flow_name) + sizeof(char *) * 2 * NAMING_LABELS_MAX);
}

struct flow_name *flows_node_labels(const struct flows *flows)
{
	const struct kube_node *node = store_node(flows->agent->store, flows->origin.node);
	AUTO(free) struct flow_name *name = node ? blank_name() : NULL;

	if (!name)
		return NULL;
	describe_object(name, &node->meta);
	return flow_name_new(&(struct name_spec){
		.kind = NAME_POD, .items = name->items, .item_count = name->item_count });
}

struct suggestion {
	struct nearest nearest;
	const char *namespace;
	size_t tried;
};

/* A pod or Service of that very name in another namespace is the likeliest meaning. */
static void suggest(struct suggestion *suggestion, const struct term *term,
		    const struct flow_name *name)
{
	bool is_workload = strcmp(term->kind->name, "workload") == 0;
	bool is_scoped = !is_workload && strcmp(term->kind->name, "namespace") != 0;
	const char *before = suggestion->nearest.best;

	if (term->labels || suggestion->tried++ >= SUGGESTIONS_TRIED)
		return;
	nearest_offer(&suggestion->nearest, is_workload ? name->workload : name->name);
	if (suggestion->nearest.best != before)
		suggestion->namespace = is_scoped ? name->namespace : "";
}

/* Whether this node can speak only for its own part of what a term may name. */
static bool is_partial(const struct flows *flows, const struct term *term)
{
	return !flows->names_remote_pods && find_kind(term)->kinds == KUBE_BIT(KUBE_POD);
}

static bool is_in_cluster(const struct flows *flows, const struct filter *filter, size_t index,
			  struct suggestion *suggestion)
{
	const struct term *term = filter_term(filter, index);
	AUTO(free) struct flow_name *name = blank_name();
	const struct flow flow = { .names = { name, name, name, name } };
	const struct store *store = flows->agent->store;
	unsigned int kinds = find_kind(term)->kinds;
	bool partial = is_partial(flows, term);

	if (!name || !store_synced(store, kinds))
		return true;
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		const struct kube_object *object =
			kinds & KUBE_BIT(kind) ? store_first(store, kind) : NULL;

		for (; object; object = store_next(object)) {
			if (partial && strcmp(kube_as_pod(object)->node, flows->origin.node) != 0)
				continue;
			describe_object(name, object);
			if (filter_term_occurs(filter, index, &flow, object->name, name))
				return true;
			if (suggestion)
				suggest(suggestion, term, name);
		}
	}
	return false;
}

static cJSON *report_unknown(const struct flows *flows, const struct filter *filter, size_t index)
{
	const struct term *term = filter_term(filter, index);
	struct suggestion found = { .nearest.word = term->name };
	char hint[600] = "", text[900];
	cJSON *line;

	if (is_in_cluster(flows, filter, index, &found))
		return NULL;
	if (found.nearest.best)
		snprintf(hint, sizeof(hint), "; did you mean %s%s%s?", found.namespace,
			 *found.namespace ? "/" : "", found.nearest.best);
	snprintf(text, sizeof(text), "there is no %s \"%.100s\"%s%s", find_kind(term)->noun,
		 term->value, is_partial(flows, term) ? PARTIAL_NOTE : "", hint);
	line = cJSON_CreateObject();
	cJSON_AddNumberToObject(line, "term", (double)index);
	cJSON_AddStringToObject(line, "unknown", text);
	if (term->negated)
		cJSON_AddTrueToObject(line, "negated");
	return line;
}

/* This overrules other nodes' doubts. */
static cJSON *report_known(size_t index)
{
	cJSON *line = cJSON_CreateObject();

	cJSON_AddNumberToObject(line, "term", (double)index);
	cJSON_AddTrueToObject(line, "remembered");
	return line;
}

/* Returns whether the search for this term is over. */
static bool search_history(struct doubt_search *search, const struct flows *flows,
			   const struct filter *filter, cJSON **out)
{
	for (size_t scanned = 0; scanned < SLICE_SCANNED; scanned++) {
		const struct flow *flow = history_get(&flows->history, --search->cursor);

		if (!flow) {
			*out = report_unknown(flows, filter, search->term);
			return true;
		}
		if (filter_term_occurs(filter, search->term, flow, flows->origin.node, NULL)) {
			*out = report_known(search->term);
			return true;
		}
	}
	return false;
}

bool doubt_step(struct doubt_search *search, const struct flows *flows, const struct filter *filter,
		cJSON **out)
{
	const struct term *term = filter_term(filter, search->term);

	*out = NULL;
	if (!term)
		return false;
	if (search->in_history) {
		search->in_history = !search_history(search, flows, filter, out);
	} else if (find_kind(term)) {
		search->in_history = !is_in_cluster(flows, filter, search->term, NULL);
		if (!search->in_history && is_partial(flows, term))
			*out = report_known(search->term);
		search->cursor = flows->history.next;
	}
	search->term += !search->in_history;
	return true;
}
