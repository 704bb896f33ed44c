#include "agent/policy/audit.h"

#include <string.h>

#include "lib/base/array.h"
#include "lib/base/text.h"

#define LISTED_MAX 10
#define AUDITED_KINDS (KUBE_BIT(KUBE_NAMESPACE) | KUBE_POLICY_KINDS)
#define NAME_SIZE 400

ARRAY(object_list, const struct kube_object *);

const char *audit_why_ignored(const struct policy_settings *settings,
			      const struct kube_object *object)
{
	const struct kube_policy *policy = kube_as_policy(object);
	const char *audit = labels_get(&object->annotations, AUDIT_ANNOTATION);

	if (!audit || strcmp(audit, "false") == 0 || settings->audit_all)
		return NULL;
	if (policy && policy->tier != KUBE_TIER_NAMESPACE)
		return "enforced, since " AUDIT_ANNOTATION " does not apply to this kind";
	if (!object_asks_audit(object))
		return "enforced, since " AUDIT_ANNOTATION " must be \"true\" or \"false\"";
	if (!settings->audit_annotations)
		return "enforced, since " AUDIT_ANNOTATION " needs policy.auditAnnotations";
	return NULL;
}

static const char *describe(char out[NAME_SIZE], const struct kube_object *object)
{
	snprintf(out, NAME_SIZE, "%s %s%s%s", kube_kinds[object->kind].name, object->namespace,
		 object->namespace[0] ? "/" : "", object->name);
	return out;
}

/* Every node lists the same ones, so that kubectl weft status can say each once. */
static int compare_objects(const void *left, const void *right)
{
	const struct kube_object *a = *(const struct kube_object *const *)left;
	const struct kube_object *b = *(const struct kube_object *const *)right;
	int order =
		a->kind != b->kind ? ORDER(a->kind, b->kind) : strcmp(a->namespace, b->namespace);

	return order ? order : strcmp(a->name, b->name);
}

static void report_ignored(const struct object_list *list, const struct policy_settings *settings,
			   struct status *status)
{
	static const char remedy[] =
		"Remove the annotation, or see Dry runs in the policy reference.";
	char name[NAME_SIZE];

	for (size_t i = 0; i < list->count && i < LISTED_MAX; i++)
		status_problem(status, remedy, "%s: %s", describe(name, list->items[i]),
			       audit_why_ignored(settings, list->items[i]));
	if (list->count > LISTED_MAX)
		status_problem(status, remedy, AUDIT_ANNOTATION " is ignored on %zu more objects",
			       list->count - LISTED_MAX);
}

static void report_honoured(const struct object_list *list, struct status *status)
{
	cJSON *notes = cJSON_AddArrayToObject(status_fields(status), "notes");
	char name[NAME_SIZE], text[2 * NAME_SIZE];

	for (size_t i = 0; notes && i < list->count && i <= LISTED_MAX; i++) {
		if (i < LISTED_MAX)
			snprintf(text, sizeof(text),
				 "%s: a dry run, not enforced, since it has " AUDIT_ANNOTATION,
				 describe(name, list->items[i]));
		else
			snprintf(text, sizeof(text), "%zu more objects are dry runs",
				 list->count - i);
		cJSON_AddItemToArray(notes, cJSON_CreateString(text));
	}
}

void audit_report(const struct store *store, const struct policy_settings *settings,
		  struct status *status)
{
	struct object_list ignored = {}, honoured = {};

	/* With policy.auditAll no annotation changes anything, and that is a problem of its own. */
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT && !settings->audit_all; kind++) {
		if (!(KUBE_BIT(kind) & AUDITED_KINDS))
			continue;
		for (const struct kube_object *object = store_first(store, kind); object;
		     object = store_next(object)) {
			if (audit_why_ignored(settings, object))
				array_push(ignored.items, ignored.count, object);
			else if (object_asks_audit(object))
				array_push(honoured.items, honoured.count, object);
		}
	}
	array_sort(ignored.items, ignored.count, compare_objects);
	array_sort(honoured.items, honoured.count, compare_objects);
	report_ignored(&ignored, settings, status);
	report_honoured(&honoured, status);
	free(ignored.items);
	free(honoured.items);
}
