#include "lib/policy/explain_names.h"

#include <errno.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/text.h"
#include "lib/kube/manifest/workload.h"

struct name {
	const char *kind; /* as in a manifest, or NULL for a pod or any workload */
	const char *namespace;
	const char *name;
};

static const char *kind_named(const char *word)
{
	int workload = workload_kind_named(word);

	if (workload >= 0)
		return workload_kinds[workload].name;
	if (strcmp(word, "svc") == 0 || strcasecmp(word, "service") == 0)
		return "Service";
	return strcmp(word, "po") == 0 || strcasecmp(word, "pod") == 0 ? "Pod" : NULL;
}

bool explain_is_kind(const char *word)
{
	return kind_named(word);
}

/* Cuts the text into its parts. Returns false unless it is [KIND/]NAMESPACE/NAME. */
static bool split_name(char *text, struct name *out)
{
	const char *first = strsep(&text, "/");
	const char *second = strsep(&text, "/");

	if (!text) {
		*out = (struct name){ NULL, first, second };
		return *first && second && *second;
	}
	*out = (struct name){ kind_named(first), second, text };
	return out->kind && *second && *text && !strchr(text, '/');
}

static bool is_kind(const struct name *name, const char *kind)
{
	return name->kind && strcmp(name->kind, kind) == 0;
}

static int report_missing(const struct store *store, enum kube_kind kind, const struct name *name,
			  struct parse_error *error)
{
	bool is_workload = kind == KUBE_POD && !is_kind(name, "Pod");
	const char *what = name->kind ?: "Pod or workload";
	struct nearest nearest = { .word = name->name };

	for (const struct kube_object *other = store_first_in(store, kind, name->namespace); other;
	     other = store_next_in(other)) {
		if (strcmp(other->name, name->name) != 0)
			nearest_offer(&nearest, other->name);
		if (is_workload && strcmp(kube_as_pod(other)->workload_name, name->name) != 0)
			nearest_offer(&nearest, kube_as_pod(other)->workload_name);
	}
	if (nearest.best && *nearest.best)
		return parse_fail(error, -ENOENT, 0, "there is no %s %s/%s; did you mean %s/%s?",
				  what, name->namespace, name->name, name->namespace, nearest.best);
	return parse_fail(error, -ENOENT, 0, "there is no %s %s/%s%s", what, name->namespace,
			  name->name, is_workload ? ", or it has no pod now" : "");
}

static bool has_ended(const struct kube_pod *pod)
{
	return pod->phase == KUBE_SUCCEEDED || pod->phase == KUBE_FAILED;
}

static int compare_pods(const void *left, const void *right)
{
	const struct kube_pod *const *a = left, *const *b = right;

	return strcmp((*a)->meta.name, (*b)->meta.name);
}

static int find_workload(const struct store *store, const struct name *name, struct lookup *out,
			 struct parse_error *error)
{
	for (const struct kube_object *object = store_first_in(store, KUBE_POD, name->namespace);
	     object; object = store_next_in(object)) {
		const struct kube_pod *pod = kube_as_pod(object);

		if (has_ended(pod) || strcmp(pod->workload_name, name->name) != 0 ||
		    (name->kind && !is_kind(name, pod->workload_kind)))
			continue;
		if (out->pods.count && out->pods.items[0]->workload_kind != pod->workload_kind)
			return parse_fail(error, -EINVAL, 0,
					  "%s is both a %s and a %s: write KIND/NAMESPACE/NAME",
					  out->text, out->pods.items[0]->workload_kind,
					  pod->workload_kind);
		must_push(&out->pods, pod);
	}
	array_sort(out->pods.items, out->pods.count, compare_pods);
	return out->pods.count ? 0 : report_missing(store, KUBE_POD, name, error);
}

/* A pod that was made from a workload's template has the workload's name, and no uid. */
static bool stands_for_workload(const struct kube_pod *pod)
{
	return !*pod->meta.uid && pod->workload_name == pod->meta.name;
}

int lookup_name(const struct store *store, const char *text, struct lookup *out,
		struct parse_error *error)
{
	AUTO(free) char *copy = must(strdup(text));
	const struct kube_pod *pod;
	struct name name;

	out->text = text;
	if (addr_parse(text, &out->addr) == 0 && !addr_is_unset(&out->addr))
		return 0;
	if (!split_name(copy, &name))
		return parse_fail(
			error, -EINVAL, 0,
			"\"%s\": expected NAMESPACE/NAME, KIND/NAMESPACE/NAME, a name with -n, or an address",
			text);
	if (is_kind(&name, "Service")) {
		out->service = store_service(store, name.namespace, name.name);
		return out->service ? 0 : report_missing(store, KUBE_SERVICE, &name, error);
	}

	pod = store_pod(store, name.namespace, name.name);
	if (!is_kind(&name, "Pod") && (name.kind || !pod || stands_for_workload(pod)))
		return find_workload(store, &name, out, error);
	if (!pod)
		return report_missing(store, KUBE_POD, &name, error);
	if (has_ended(pod))
		return parse_fail(error, -ENOENT, 0, "pod %s has ended, and has no network", text);
	must_push(&out->pods, pod);
	return 0;
}
