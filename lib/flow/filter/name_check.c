/*
 * To test an object against a term, this makes up a record with that object in every role, and
 * runs the term's own test on it. So the check cannot disagree with the filter.
 */
#include "lib/flow/filter/name_check.h"

#include <stdio.h>
#include <string.h>

#include "lib/flow/filter/terms.h"

#define SPELLINGS_MAX 5000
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
	{ "policy", "policy", KUBE_POLICY_KINDS },
	{ "node-name", "node", KUBE_BIT(KUBE_NODE) },
	{ "node-label", "node with the labels", KUBE_BIT(KUBE_NODE) },
};

/* NULL for a term that names no object. */
static const struct checked_kind *find_kind(const struct term *term)
{
	/* Reserved labels stand for nodes and the outside, so no pod has them. */
	if (term->labels && strstr(term->value, "reserved:"))
		return NULL;
	for (size_t i = 0; i < ARRAY_SIZE(checked_kinds); i++)
		if (strcmp(checked_kinds[i].term, term->kind->name) == 0)
			return &checked_kinds[i];
	return NULL;
}

/* Whether this node knows only some of the objects that the term may name. */
static bool is_partial(const struct name_check *check, const struct term *term)
{
	return check->local_pods_only && find_kind(term)->kinds == KUBE_BIT(KUBE_POD);
}

/* Unlike flow_name_of_object(), this copies no text, which matters for 100,000 pods. */
static bool object_matches(const struct name_check *check, const struct kube_object *object)
{
	const struct kube_pod *pod = object->kind == KUBE_POD ? kube_as_pod(object) : NULL;
	union {
		struct flow_name name;
		char bytes[sizeof(struct flow_name) + NAME_LABEL_ITEMS_MAX * sizeof(char *)];
	} room;
	struct flow_name *name = &room.name;
	const struct flow flow = { .names = { name, name, name, name } };

	*name = (struct flow_name){
		.kind = object->kind == KUBE_SERVICE ? NAME_SERVICE : NAME_POD,
		.namespace = object->kind == KUBE_NAMESPACE ? object->name : object->namespace,
		.name = object->name,
		.workload_kind = pod && pod->workload_kind ? pod->workload_kind : "",
		.workload = pod && pod->workload_name ? pod->workload_name : "",
	};
	if (KUBE_BIT(object->kind) & KUBE_POLICY_KINDS) {
		name->items[1] = object->namespace;
		name->items[2] = object->name;
		name->item_count = POLICY_ITEMS;
	} else {
		name->item_count = flow_name_label_items(name->items, object);
	}
	return filter_term_occurs(check->filter, check->term, &flow, object->name, name);
}

/* Returns NULL after the last. If the one before has changed or gone, its kind starts again. */
static const struct kube_object *next_object(struct name_check *check)
{
	AUTO(kube_object_unref) const struct kube_object *last = take(check->object);
	const struct kube_object *next = last ? store_next(last) : NULL;

	if (last && !next &&
	    store_get(check->store, last->kind, last->namespace, last->name) != last)
		check->kinds |= KUBE_BIT(last->kind);
	for (; !next && check->kinds; check->kinds &= check->kinds - 1)
		next = store_first(check->store, __builtin_ctz(check->kinds));
	check->object = next ? kube_object_ref(next) : NULL;
	return next;
}

static bool is_considered(const struct name_check *check, const struct kube_object *object)
{
	return !check->local_pods_only || object->kind != KUBE_POD ||
	       strcmp(kube_as_pod(object)->node, check->node) == 0;
}

static void end_term(struct name_check *check)
{
	name_check_destroy(check);
	check->stage = CHECK_NEXT_TERM;
	check->term++;
}

static cJSON *report_known(struct name_check *check)
{
	cJSON *line = cJSON_CreateObject();

	cJSON_AddNumberToObject(line, "term", (double)check->term);
	cJSON_AddTrueToObject(line, "remembered");
	end_term(check);
	return line;
}

static cJSON *report_unknown(struct name_check *check, const struct term *term)
{
	cJSON *line = cJSON_CreateObject();
	char text[900];

	snprintf(text, sizeof(text), "there is no %s \"%.100s\"%s", find_kind(term)->noun,
		 term->value, is_partial(check, term) ? PARTIAL_NOTE : "");
	if (check->nearest.best)
		text_append(text, sizeof(text), "; did you mean %s?", check->suggestion);
	cJSON_AddNumberToObject(line, "term", (double)check->term);
	cJSON_AddStringToObject(line, "unknown", text);
	if (term->negated)
		cJSON_AddTrueToObject(line, "negated");
	end_term(check);
	return line;
}

static cJSON *search_store(struct name_check *check, const struct term *term)
{
	const struct kube_object *object = next_object(check);

	if (!object) {
		check->stage = CHECK_HISTORY;
		check->cursor = check->history->next;
	} else if (is_considered(check, object) && object_matches(check, object)) {
		/* The other nodes do not know this node's pods, so they will call it unknown. */
		if (is_partial(check, term))
			return report_known(check);
		end_term(check);
	}
	return NULL;
}

static cJSON *search_history(struct name_check *check, const struct term *term)
{
	const struct flow *flow = history_get(check->history, --check->cursor);

	if (flow && filter_term_occurs(check->filter, check->term, flow, check->node, NULL))
		return report_known(check);
	if (!flow) {
		check->stage = CHECK_SPELLING;
		check->kinds = term->labels ? 0 : find_kind(term)->kinds;
		check->nearest = (struct nearest){ .word = term->name };
		check->offered = 0;
	}
	return NULL;
}

/* Namespaces are not compared, since the same name in another one is the likeliest meaning. */
static cJSON *search_spellings(struct name_check *check, const struct term *term)
{
	const struct kube_object *object = next_object(check);
	const char *namespace, *name;

	if (!object || check->offered == SPELLINGS_MAX)
		return report_unknown(check, term);
	if (!is_considered(check, object))
		return NULL;
	namespace = object->namespace;
	name = object->name;
	if (strcmp(term->kind->name, "workload") == 0) {
		namespace = "";
		name = kube_as_pod(object)->workload_name ?: "";
	}
	check->offered++;
	nearest_offer(&check->nearest, name);
	if (check->nearest.best == name) {
		/* The object may be gone by the time that the search ends. */
		snprintf(check->suggestion, sizeof(check->suggestion), "%s%s%s", namespace,
			 *namespace ? "/" : "", name);
		check->nearest.best = check->suggestion;
	}
	return NULL;
}

bool name_check_step(struct name_check *check, cJSON **finding)
{
	const struct term *term = filter_term(check->filter, check->term);

	*finding = NULL;
	if (!term)
		return false;
	if (check->stage == CHECK_STORE) {
		*finding = search_store(check, term);
	} else if (check->stage == CHECK_HISTORY) {
		*finding = search_history(check, term);
	} else if (check->stage == CHECK_SPELLING) {
		*finding = search_spellings(check, term);
	} else if (find_kind(term) && store_synced(check->store, find_kind(term)->kinds) &&
		   !store_awaits_pods(check->store, POD_NEED_FLOWS)) {
		check->stage = CHECK_STORE;
		check->kinds = find_kind(term)->kinds;
	} else {
		end_term(check);
	}
	return true;
}

void name_check_destroy(struct name_check *check)
{
	if (check->object)
		kube_object_unref(take(check->object));
}
