#include "lib/kube/manifest/load.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/decode/decode.h"
#include "lib/kube/manifest/files.h"
#include "lib/kube/manifest/merge.h"
#include "lib/kube/manifest/other_kinds.h"
#include "lib/kube/manifest/workload.h"

#define TEXT_SIZE 640

struct entry {
	struct hash_node node;
	cJSON *json;
	char key[];
};

static void entry_free(void *entry)
{
	cJSON_Delete(((struct entry *)entry)->json);
	free(entry);
}

static void auto_manifest_clear(struct manifest *manifest)
{
	manifest_clear(manifest);
}

static int no_memory(struct parse_error *error)
{
	return parse_fail(error, -ENOMEM, 0, "out of memory");
}

bool loader_note(struct loader *loader, const char *format, ...)
{
	char text[TEXT_SIZE];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	if (!loader->notes)
		loader->notes = cJSON_CreateArray();
	return loader->notes && cJSON_AddItemToArray(loader->notes, cJSON_CreateString(text));
}

static cJSON *member(const cJSON *object, const char *key)
{
	return cJSON_GetObjectItemCaseSensitive(object, key);
}

static bool put_entry(struct hash_index *index, const char *key, const cJSON *json)
{
	struct entry *entry = hash_find_string(index, key);

	if (!entry) {
		entry = calloc(1, sizeof(*entry) + strlen(key) + 1);
		if (!entry)
			return false;
		memcpy(entry->key, key, strlen(key));
		hash_add_string(index, entry, node, key);
	}
	cJSON_Delete(entry->json);
	entry->json = cJSON_Duplicate(json, true);
	return entry->json || !json;
}

static const char *format_key(char out[TEXT_SIZE], const char *kind, const char *namespace,
			      const char *name)
{
	snprintf(out, TEXT_SIZE, "%.60s/%.253s/%.253s", kind, namespace, name);
	return out;
}

static const char *key_of(char out[TEXT_SIZE], const struct manifest_document *document)
{
	return format_key(out, document->kind,
			  json_string(document->json, "metadata.namespace", ""),
			  json_string(document->json, "metadata.name", ""));
}

/* Leaves a namespace that is not a string for the decoder to refuse. */
static bool set_namespace(const struct loader *loader, cJSON *json, bool namespaced)
{
	cJSON *metadata = member(json, "metadata");

	if (!cJSON_IsObject(metadata) || (namespaced && json_get(metadata, "namespace") &&
					  *json_string(metadata, "namespace", "another type")))
		return true;
	cJSON_DeleteItemFromObjectCaseSensitive(metadata, "namespace");
	return !namespaced ||
	       cJSON_AddStringToObject(metadata, "namespace", loader->namespace ?: "default");
}

/* The pods of two workloads of one name and different kinds must not replace each other. */
static bool rename_if_taken(const struct manifest *pods, cJSON *pod, const char *kind)
{
	const char *namespace = json_string(pod, "metadata.namespace", "");
	const char *name = json_string(pod, "metadata.name", "");
	char other_name[TEXT_SIZE];

	for (size_t i = 0; i < pods->count; i++) {
		const struct kube_pod *other = kube_as_pod(pods->objects[i]);

		if (strcmp(other->meta.name, name) != 0 ||
		    strcmp(other->meta.namespace, namespace) != 0 ||
		    strcmp(other->workload_kind, kind) == 0)
			continue;
		snprintf(other_name, sizeof(other_name), "%s-%s", name,
			 workload_kinds[workload_kind_named(kind)].short_name);
		return cJSON_SetValuestring(member(member(pod, "metadata"), "name"), other_name);
	}
	return true;
}

static int add_template_pods(struct loader *loader, enum workload_kind kind, const cJSON *json,
			     struct parse_error *error)
{
	size_t count = workload_pod_count(kind, json);
	int err = 0;

	for (size_t i = 0; i < count && !err; i++) {
		AUTO(cJSON_Delete) cJSON *pod = workload_make_pod(kind, json, i);

		if (!pod ||
		    !rename_if_taken(&loader->template_pods, pod, workload_kinds[kind].name))
			return no_memory(error);
		err = manifest_add_json(&loader->template_pods, KUBE_POD, pod, error);
	}
	if (count == WORKLOAD_PODS_MAX &&
	    !loader_note(loader, "Only the first %zu pods of %s were made.", count,
			 json_string(json, "metadata.name", "")))
		return no_memory(error);
	return err;
}

/* `kind` is negative for a workload. */
static bool remember(struct loader *loader, const struct manifest_document *document, int kind)
{
	const cJSON *namespace = json_get(document->json, "metadata.namespace");
	char key[TEXT_SIZE];

	if (hash_find_string(&loader->documents, key_of(key, document)) &&
	    !loader_note(loader, "%s:%u: %s %s was defined before, and only the last one counts.",
			 document->file, yaml_line(document->json), document->kind,
			 json_string(document->json, "metadata.name", "")))
		return false;
	if ((kind < 0 || kind == KUBE_POD || kind == KUBE_SERVICE) && cJSON_IsString(namespace) &&
	    !put_entry(&loader->changed_namespaces, namespace->valuestring, NULL))
		return false;
	return put_entry(&loader->documents, key, document->json);
}

static int skip_document(struct loader *loader, const struct manifest_document *document,
			 struct parse_error *error)
{
	int err = other_kind_check_spelling(document, error);

	if (err || !other_kind_is_policy(document))
		return err;
	if (!loader_note(loader,
			 "%s:%u: %s %s (%s) was left out, because Weft does not enforce it.",
			 document->file, yaml_line(document->json), document->kind,
			 json_string(document->json, "metadata.name", ""),
			 *document->api_version ? document->api_version : "no apiVersion"))
		return no_memory(error);
	return 0;
}

int loader_add_document(void *context, const struct manifest_document *document,
			struct parse_error *error)
{
	int workload = manifest_workload_kind(document);
	int kind = manifest_kind(document, error);
	struct loader *loader = context;

	if (kind == -ENOENT && workload < 0)
		return skip_document(loader, document, error);
	if (kind < 0 && workload < 0)
		return kind;
	if (!set_namespace(loader, document->json, kind < 0 || kube_kinds[kind].namespaced) ||
	    !remember(loader, document, kind))
		return no_memory(error);
	if (kind < 0)
		return add_template_pods(loader, workload, document->json, error);
	return manifest_add_json(&loader->defined, kind, document->json, error);
}

/* A workload in the files is taken to have been rolled out, so its present pods are gone. */
static bool is_replaced(const struct loader *loader, const struct kube_pod *pod)
{
	char key[TEXT_SIZE];

	return pod && hash_find_string(&loader->documents,
				       format_key(key, pod->workload_kind, pod->meta.namespace,
						  pod->workload_name));
}

int loader_add_live(void *context, const struct manifest_document *object,
		    struct parse_error *error)
{
	struct loader *loader = context;
	AUTO(kube_object_unref) const struct kube_object *decoded = NULL;
	char key[TEXT_SIZE];
	const struct entry *applied = hash_find_string(&loader->documents, key_of(key, object));
	int workload = manifest_workload_kind(object);
	int kind = manifest_kind(object, error);
	int err;

	if (workload >= 0)
		return applied ? 0 : add_template_pods(loader, workload, object->json, error);
	if (kind < 0)
		return kind;
	if (applied && !merge_live_fields(applied->json, object->json, kind))
		return no_memory(error);
	if (applied)
		return manifest_add_json(&loader->defined, kind, applied->json, error);

	err = kube_decode(&decoded, kind, object->json, DECODE_API, error);
	if (err || is_replaced(loader, kube_as_pod(decoded)))
		return err;
	return manifest_add(&loader->live, decoded) ? no_memory(error) : 0;
}

/* Where the files change pods or Services, a Service's selector says more than its old slices. */
static void remove_outdated_slices(const struct loader *loader, struct store *store)
{
	for (size_t i = 0; i < loader->live.count; i++) {
		const struct kube_slice *slice = kube_as_slice(loader->live.objects[i]);
		const struct kube_service *service;

		if (!slice || !hash_find_string(&loader->changed_namespaces, slice->meta.namespace))
			continue;
		service = store_service(store, slice->meta.namespace, slice->service);
		if (service && service->selector.count)
			store_remove(store, KUBE_SLICE, slice->meta.namespace, slice->meta.name);
	}
	store_flush(store);
}

int loader_fill(struct loader *loader, struct store *store, struct parse_error *error)
{
	const struct manifest *all[] = { &loader->template_pods, &loader->live, &loader->defined };

	if (manifest_apply(store, all, ARRAY_SIZE(all)) < 0)
		return no_memory(error);
	remove_outdated_slices(loader, store);
	return 0;
}

void loader_clear(struct loader *loader)
{
	cJSON_Delete(loader->notes);
	hash_clear(&loader->documents, entry_free);
	hash_clear(&loader->changed_namespaces, entry_free);
	manifest_clear(&loader->live);
	manifest_clear(&loader->template_pods);
	manifest_clear(&loader->defined);
	*loader = (struct loader){};
}

int store_load_paths(struct store *store, const char *const *paths, size_t count,
		     struct parse_error *error)
{
	AUTO(loader_clear) struct loader loader = {};
	int err = 0;

	for (size_t i = 0; !err && i < count; i++)
		err = manifest_visit_path(paths[i], loader_add_document, &loader, error);
	return err ? err : loader_fill(&loader, store, error);
}

int store_load_text(struct store *store, const char *text, struct parse_error *error)
{
	AUTO(manifest_clear) struct manifest manifest = {};
	int err = manifest_parse(&manifest, text, strlen(text), error);

	for (size_t i = 0; !err && i < manifest.count; i++) {
		if (store_put(store, manifest.objects[i]))
			err = no_memory(error);
	}
	store_flush(store);
	return err;
}
